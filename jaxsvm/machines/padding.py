"""Padding of the rows to one of a few lengths, so that a new number of rows compiles nothing.

A fit appends rows of weight 0, and cuts them off the machine that it returns. A machine's method
pads the machine and the new rows, and cuts its result. Under `jit` nothing is padded, since the
caller's program is compiled for its exact shapes anyway.

JAX's own padding and slicing would compile for each length. So arrays are resized by a primitive
of this package's, which runs in NumPy and which `grad`, `jvp` and `vmap` can pass through.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.dual.problem import PER_VARIABLE, Problem, Solution
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.base import is_encoded
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import Rows, count
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.kernels.wrappers import is_users
from jaxsvm.runtime.arrays import Values, namespace, power_of_two
from jaxsvm.runtime.compiling import bounded_jit

_FEWEST_ROWS, _FEWEST_QUERIES = 64, 8  # The shortest padded lengths, to fit on and to predict.
_POWERS_OF_TWO = 256  # Above this length there are two padded lengths per doubling, to waste less.


def padded_length(n: int, least: int = _FEWEST_ROWS) -> int:
    """Round n up to one of 64, 128, 256, 384, 512, 768, 1024, 1536 …"""
    whole = power_of_two(max(n, least))
    return 3 * whole // 4 if whole > _POWERS_OF_TWO and 4 * n <= 3 * whole else whole


def is_eager(*arguments: Any) -> bool:
    """Tell whether a call with these arguments is outside `jit` and any mesh."""
    # Under `jit` even a constant is traced. Under a bare `grad` or `vmap` it is not.
    if isinstance(jax.device_put(False), jax.core.Tracer):
        return False
    arrays = (leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, Array))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in arrays)
    return all(mesh.empty for mesh in meshes)


def can_pad(layout: Layout, kernel: Kernel, rows: Rows, *others: Any) -> bool:
    """Tell whether these training rows can be padded, in a call with these other arguments."""
    if layout != ONE_DEVICE or not is_eager(kernel, rows, others):
        return False
    # A precomputed matrix gains columns too, which must not hide a wrong shape or reach a user's
    # kernel.
    square = getattr(rows, "shape", None) == (count(rows),) * 2
    return not holds_precomputed(kernel) or (square and not is_users(kernel))


@dataclass(frozen=True)
class Resizing:
    """A change in the number of training rows, to apply to each array that has an axis for them."""

    old: int
    new: int
    square: bool = False  # Whether the rows are a precomputed matrix, with a column for each row.
    variables: int | None = None  # The new number of variables. By default it follows the rows.

    @classmethod
    def padding(cls, kernel: Kernel, rows: Rows) -> Self:
        """Return the change from these rows to their padded length."""
        return cls(count(rows), padded_length(count(rows)), holds_precomputed(kernel))

    def inverse(self, variables: int | None = None) -> Self:
        return replace(self, old=self.new, new=self.old, variables=variables)

    def rows(self, rows: Rows, length: int | None = None) -> Rows:
        """Resize training rows, or new ones to this `length`. The last row serves as padding."""

        def of_leaf(leaf: Values) -> Values:
            leaf = resized(leaf, self.new, 1, None) if self.square and leaf.ndim == 2 else leaf
            return resized(leaf, length or self.new, 0, None)

        return jax.tree.map(of_leaf, rows)

    def per_row(self, values: Values, axis: int = -1, fill: int = 0) -> Values:
        return resized(values, self.new, axis, fill)

    def per_variable(self, values: Values, fill: int = 0) -> Values:
        """Resize the last axis. A new variable has bounds of 0, which remove it from the QP."""
        each, others = divmod(values.shape[-1], self.old)
        length = padded_length(values.shape[-1]) if others else each * self.new
        return resized(values, self.variables or length, -1, fill)

    def problem(self, problem: Problem | None) -> Any:
        if problem is None:
            return None
        terms = self.terms({name: getattr(problem, name) for name in PER_VARIABLE})
        return replace(problem, rows=self.rows(problem.rows), **terms)

    def terms(self, terms: dict[str, Values]) -> dict[str, Values]:
        """Resize the terms of a QP, or the arguments from which a formulation states them."""

        def of_term(name: str, values: Values) -> Values:
            if values is None or not values.ndim or name == "totals":
                return values
            if name in PER_VARIABLE:
                return self.per_variable(values, self.new - 1 if name == "row_map" else 0)
            return self.per_row(values)

        return {name: of_term(name, values) for name, values in terms.items()}

    def solution(self, solution: Solution) -> Solution:
        coef, margin_set = map(self.per_variable, (solution.coef, solution.margin_set))
        return solution._replace(coef=coef, margin_set=margin_set)


def call_padded(method: Callable[..., Array], machine: Any, *queries: Rows) -> Array:
    """Call method(machine, *queries) on padded arrays where possible, and cut its result to size.

    The result has a first axis over the `queries`, if there are any. Otherwise it may have a last
    axis over the training rows.
    """
    pads = can_pad(machine.layout, machine.kernel, machine.rows, machine, queries)
    if not pads or machine.status.shape or not _can_pad_queries(queries, machine.rows):
        return method(machine, *queries)
    resizing = Resizing.padding(machine.kernel, machine.rows)
    if queries:
        padded = resizing.rows(queries, padded_length(count(queries), _FEWEST_QUERIES))
        return resized(method(machine._resized(resizing), *padded), count(queries), 0)
    if resizing.new in getattr(getattr(machine, "binaries", None), "status", np.empty(())).shape:
        return method(machine)  # An axis over these binary machines would be taken for the rows.
    values = method(machine._resized(resizing))
    return resizing.inverse().per_row(values) if values.shape[-1:] == (resizing.new,) else values


def _can_pad_queries(queries: tuple[Rows, ...], training: Rows) -> bool:
    """Tell whether the queries have valid shapes. An error must show invalid shapes unpadded."""

    def row_shape(rows: Rows) -> Any:
        if isinstance(rows, SparseRows):
            return (rows.width,)
        return jax.tree.map(lambda leaf: leaf.shape[1:], rows)

    if not queries:
        return True
    lengths, rows = {leaf.shape[:1] for leaf in jax.tree.leaves(queries)}, queries[0].rows
    alike = is_encoded(rows) or row_shape(rows) == row_shape(training)
    return alike and len(lengths) == 1 and count(rows) > 0


def map_padded(function: Callable[[Array], Array], values: Array) -> Array:
    """Call a function that treats each row of `values` by itself, on padded rows where possible."""
    if not (len(values) and is_eager(values)):
        return function(values)
    padded = resized(values, padded_length(len(values), _FEWEST_QUERIES), 0)
    return resized(function(padded), len(values), 0)


def resized(values: Values, length: int, axis: int, fill: int | None = 0) -> Values:
    """Cut an axis to `length`, or extend it with `fill`, or with its last entry if that is None."""
    if values.shape[axis] == length:
        return values
    resize = _resize.bind if isinstance(values, jax.core.Tracer) else _evaluate
    return resize(values, length=length, axis=axis % values.ndim, fill=fill)


def _formula(values: Values, *, length: int, axis: int, fill: int | None) -> Values:
    xp, before = namespace(values), (slice(None),) * axis
    if length <= values.shape[axis]:
        return values[*before, :length]
    last = values[*before, -1:]
    last = last if fill is None else xp.full_like(last, fill)
    return xp.concatenate([values, last.repeat(length - values.shape[axis], axis)], axis)


_compiled = bounded_jit(_formula, static_argnames=("length", "axis", "fill"))


def _evaluate(values: Values, **options: Any) -> Values:
    if not isinstance(values, Array):
        return _formula(np.asarray(values), **options)
    if any(device.platform != "cpu" for device in values.devices()):
        # A tiny program for each length costs less than a trip to the host at each call.
        return _compiled(values, **options)
    result = _formula(np.asarray(values), **options)
    return jax.device_put(result, values.sharding if values.committed else None)


def _abstract(values: Any, *, length: int, axis: int, fill: int | None) -> Any:
    shape = *values.shape[:axis], length, *values.shape[axis + 1 :]
    return jax.core.ShapedArray(shape, values.dtype)


def _batched(arrays: list[Array], axes: list[int], *, axis: int, **options: Any) -> Any:
    return _resize.bind(*arrays, axis=axis + (axis >= axes[0]), **options), axes[0]


def _transposed(cotangent: Any, values: Any, *, axis: int, **_: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None]
    return [resized(cotangent, values.aval.shape[axis], axis)]


_resize = Primitive("jaxsvm_resize")
_resize.def_impl(_evaluate)
_resize.def_abstract_eval(_abstract)
mlir.register_lowering(_resize, mlir.lower_fun(_formula, multiple_results=False))
batching.primitive_batchers[_resize] = _batched
# No result depends on the values in the padding, so its tangents are 0 whatever fills it.
ad.defjvp(_resize, lambda tangent, _, length, axis, fill: resized(tangent, length, axis))
ad.primitive_transposes[_resize] = _transposed
