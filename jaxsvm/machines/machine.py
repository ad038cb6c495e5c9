"""A fitted kernel machine: f(x) = Σ β k(x, row) + b, with its diagnostics."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.dual.layout import Layout
from jaxsvm.dual.problem import Problem, Solution, Status
from jaxsvm.kernels import Kernel, Linear
from jaxsvm.kernels.rows import Rows, as_rows, cast, check_like, count, float_dtype, unseen
from jaxsvm.kernels.sparse import SparseRows, in_form_of
from jaxsvm.kernels.vectors import matmul

M = TypeVar("M", bound=Any)


def per_lane(method: Callable[..., Array]) -> Callable[..., Array]:
    """Compile a method, and let it serve the stack of machines that `vmap` returns."""

    def mapped(machine: Any, *arguments: Any) -> Array:
        def one(machine: Any) -> Array:
            return method(machine, *arguments)

        for _ in machine.status.shape:
            one = jax.vmap(one)
        return machine.layout.whole(one(machine))

    @jax.jit
    @wraps(method)
    def compiled(machine: Any, *arguments: Any) -> Array:
        return machine.layout.entered(mapped)(machine, *arguments)

    @wraps(method)
    def called(machine: Any, *arguments: Any) -> Array:
        return compiled(unseen(machine), *machine.layout.adopted(arguments))

    return called


class Outcome:
    """How a fit ended."""

    @property
    def status(self) -> Array:
        raise NotImplementedError

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED.value

    def __repr__(self) -> str:
        shown = (
            f"{name}={getattr(self, name)}" for name in ("kernel", "converged", "steps", "gap")
        )
        return f"{type(self).__name__}({', '.join(shown)})"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Machine(Outcome):
    """What a `fit_*` function returns: a pytree that can be compiled, vmapped and differentiated.

    A failed fit is a machine too: check `converged`. The fields are internal.
    """

    problem: Problem
    solution: Solution
    origin: Any  # subtracted from every row, where that leaves the model unchanged, or None

    moves_with_rows: ClassVar[bool] = True  # whether a linear machine follows a shift of the rows

    @classmethod
    def of(cls, problem: Problem, solution: Solution, origin: Any, tol: Any) -> Self:
        return cls(problem, solution, origin)

    @classmethod
    def scaled_tol(cls, tol: Any, problem: Problem, sample_gram: Callable[[], Any]) -> Any:
        """The gap to reach. `sample_gram` gives the kernel on some rows that have weight."""
        return tol

    @classmethod
    def scale(cls, problem: Problem, solution: Solution) -> Any:
        """For each of a stack, a size that the gap must be well below for f to mean anything."""
        return np.inf

    def decision_function(self, X: Any) -> Array:
        """f(x) for each row of X. It costs only the support vectors."""
        machine, rows = with_new_rows(self, X)
        return machine._decision_function(rows)

    @property
    def kernel(self) -> Kernel:
        return self.problem.kernel

    @property
    def rows(self) -> Rows:
        return self.problem.rows

    @property
    def layout(self) -> Layout:
        return self.problem.layout

    @property
    def dual_coef(self) -> Array:
        """The signed coefficient β of each training row."""
        return self.solution.coef

    @property
    def offset(self) -> Array:
        """The intercept for rows from which the origin has been subtracted."""
        return self.solution.multipliers[..., 0]

    @property
    def intercept(self) -> Array:
        """b in f(x) = Σ β k(x, row) + b."""
        offset = self.offset
        if type(self.kernel) is Linear and self.origin is not None:
            return offset - (self.coef * self.origin.reshape(*offset.shape, -1)).sum(-1)
        return offset

    @property
    def coef(self) -> Array:
        """w in f(x) = w·x + b, for the `Linear` kernel."""
        return linear_coef(self.kernel, self.problem.rows, self.dual_coef[..., None, :])[..., 0, :]

    @property
    def status(self) -> Array:
        """How the fit ended, to compare with `Status`."""
        return self.solution.status

    @property
    def steps(self) -> Array:
        """The number of pair updates."""
        return self.solution.steps

    @property
    def gap(self) -> Array:
        """The largest violation of the optimality conditions, in the units of `tol`."""
        return self.solution.gap

    @property
    def support(self) -> Array:
        """A mask of the training rows whose coefficient is not 0."""
        return self.dual_coef != 0

    @property
    def free(self) -> Array:
        """A mask of the support vectors strictly inside their bounds."""
        return self.problem.free(self.solution.coef)

    @property
    def bounded(self) -> Array:
        """A mask of the support vectors at their bound."""
        return self.support & ~self.free

    @property
    @per_lane
    def dual_objective(self) -> Array:
        """The objective that the solver maximised, pᵀβ − ½ βᵀHβ."""
        problem, coef, involved = self.problem, self.solution.coef, self.solution.involved
        field = problem.field(coef, involved, involved)
        return (coef * (problem.linear + problem.ascent(coef, field))).sum() / 2

    @classmethod
    def variables(cls, dual_coef: Array, problem: Problem) -> Array:
        """The inverse of `dual_coef`: a start for the solver."""
        return dual_coef

    @property
    def _involved(self) -> Array:
        """A mask of the training rows whose coefficient, or its derivative, may not be 0."""
        return self.problem.by_row(self.solution.involved)

    def _field(self, wanted: Array) -> Array:
        """Σ β k at the wanted training rows. The solver's own copy has no derivative."""
        return self._sums(self.kernel.prepare(self.rows), wanted)

    def _squared_norm(self) -> Array:
        return jnp.maximum((self.dual_coef * self._field(self._involved)).sum(), 0)

    @per_lane
    def _decision_function(self, X: Rows) -> Array:
        return self._sums(prepare_new(self.kernel, X, self.problem.rows, self.origin)) + self.offset

    def _sums(self, new: Rows, wanted: Array | None = None) -> Array:
        return self.layout.product(
            self.kernel,
            new,
            self.kernel.prepare(self.rows),
            self.dual_coef,
            wanted=jnp.ones(count(new), bool) if wanted is None else wanted,
            columns=self._involved,
        )


def with_new_rows(machine: M, X: Any) -> tuple[M, Rows]:
    """An estimator's origin has digits that JAX would round away, so NumPy subtracts that one."""
    origin = machine.origin
    if type(X) is type(origin) is np.ndarray and X.shape[1:] == origin.shape:
        return replace(machine, origin=None), as_rows(X - origin)
    return machine, machine.kernel._rows(X)


def prepare_new(kernel: Kernel, X: Rows, training: Rows, origin: Array | None) -> Rows:
    X = in_form_of(X, training)
    if not kernel._reads_text:
        check_like(X, training)
    X = cast(X, float_dtype(training))
    return kernel.prepare(X if origin is None else X - origin)


def linear_coef(kernel: Kernel, rows: Rows, dual_coef: Array) -> Array:
    """Σ β row for each row of coefficients."""
    if type(kernel) is not Linear:
        raise AttributeError("Only a machine with the Linear kernel has a coef.")
    if isinstance(rows, SparseRows):

        def add_up(indices: Array, values: Array, coef: Array) -> Array:
            return jnp.zeros(rows.width, coef.dtype).at[indices].add(coef[:, None] * values)

        entries = rows.indices[..., None, :, :], rows.values[..., None, :, :]
        return jnp.vectorize(add_up, signature="(n,k),(n,k),(n)->(d)")(*entries, dual_coef)
    return matmul(dual_coef, rows.reshape(*dual_coef.shape[:-2], dual_coef.shape[-1], -1))
