"""What happens to a subclass of `Kernel`: it becomes a frozen dataclass and a pytree.

A kernel that runs code from outside this package also carries *closures*. A function such as
`lambda x: x @ W` hides W from JAX: a compiled program would keep the first W that it met, and a
derivative in W could not pass through the solver. A `Closure` holds such values as leaves, and the
traced function as static data, so `jit` compiles anew only if the code has changed. `capture.py`
gives a kernel its closures when a fit begins.

`jax.closure_convert` would not do. It leaves concrete values hidden, and remembers its first trace.
"""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jaxsvm.kernels.rows import Rows
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.pytrees import pytree

_FORMULAS = "pair", "prepare", "gram", "diagonal"
# These hold only for the exact formulas that they were written for.
_HOOKS = {"_runs_in_numpy", "_less_constant", "_features"}
# These are quicker ways to compute one `pair`, or facts about it.
_SHORTCUTS = {"prepare", "gram", "diagonal", "shift_invariant", "_keeps_sparse", *_HOOKS}


@dataclass(frozen=True)
class _Trace:
    """A traced function. Two traces are equal if they compute the same from equal constants."""

    text: str = field(repr=False)
    inner_constants: tuple[bytes, ...] = field(repr=False)  # Those inside the user's own `jit`.
    signature: Any = field(compare=False, repr=False)
    jaxpr: Jaxpr = field(compare=False, repr=False)  # Its first inputs are the constants.
    outputs: Any = field(compare=False, repr=False)  # Their shapes, as a pytree.


@pytree
@dataclass(frozen=True, eq=False)
class Closure:
    """A function, with the values that it read from outside when it was traced."""

    constants: list[Values]
    trace: _Trace = field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> Self:
        """Trace the function on arguments of which only the shapes and dtypes matter."""
        # JAX caches a trace by its function, so it is given a new one.
        traced, outputs = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(
            *arguments
        )
        constants, jaxpr = [*map(_stored, traced.consts)], traced.jaxpr
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        text, inner = re.sub(r" at 0x\w+", "", str(jaxpr)), tuple(_inner_constants(jaxpr))
        return cls(constants, _Trace(text, inner, _signature(arguments), jaxpr, outputs))

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Compute function(*arguments) with the values that were captured.

        For other shapes or dtypes the function is traced again. It then reads its values in the
        same order, so each captured one takes the place of its counterpart.
        """
        trace, constants = self.trace, self.constants
        if _signature(arguments) != trace.signature:
            fresh = self.of(function, *arguments)
            trace, constants = fresh.trace, _counterparts(self.constants, fresh.constants)
        constants = [*map(_restored, constants, trace.jaxpr.invars)]
        results = jax.core.eval_jaxpr(trace.jaxpr, [], *constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(trace.outputs), results)


class KernelNode:
    """The part of `Kernel` that flattens it, copies it and compares it by value."""

    # Closures are kept in slots, so that no file, pickle or `vars` holds them.
    __slots__ = "__dict__", "__weakref__", "_captured", "_closures"

    def _flatten(self) -> tuple[tuple[Any, ...], Any]:
        """Return the values of the traced fields, and those of the static fields."""
        traced, static = _field_names(type(self))
        return tuple(getattr(self, n) for n in traced), tuple(getattr(self, n) for n in static)

    @classmethod
    def _unflatten(cls, layout: Any, children: Any) -> Self:
        traced, static = _field_names(cls)
        return cls(**dict(zip(traced + static, (*children, *layout), strict=True)))

    def _held(self) -> dict[str, Closure]:
        """Return the closure of each of the user's functions, by the function's name."""
        return getattr(self, "_closures", {})

    def _holding(self, closures: dict[str, Closure]) -> Self:
        """Give the closures to a kernel that has just been built, and return that kernel."""
        object.__setattr__(self, "_closures", closures)
        return self

    def _without_closures(self) -> Self:
        def holds_them(node: object) -> bool:
            return isinstance(node, dict) and any(type(part) is Closure for part in node.values())

        return jax.tree.map(lambda node: {} if holds_them(node) else node, self, is_leaf=holds_them)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the fields, and share the closures, which never change."""
        copied = copy(self)
        vars(copied).update(deepcopy(vars(copied), memo))
        for slot in "_closures", "_captured":
            if hasattr(self, slot):
                object.__setattr__(copied, slot, getattr(self, slot))
        return copied

    def __eq__(self, other: object) -> bool:
        return self._value() == other._value() if isinstance(other, KernelNode) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._value())

    def _value(self) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(self._without_closures())
        return structure, *((np.shape(leaf), *np.ravel(leaf).tolist()) for leaf in leaves)


def set_up(cls: type[KernelNode], root: type) -> None:
    """Make a new subclass of `root`, which is `Kernel`, a dataclass and a pytree."""
    for name in _outdated(cls, root):
        setattr(cls, name, vars(root)[name])
    for name in _FORMULAS:
        method = inspect.getattr_static(cls, name)
        is_new = method is not vars(root)[name] and not hasattr(method, "_plain")
        if is_new and is_user_class(_definers(cls, name)[0]):
            setattr(cls, name, _with_closure(name, method))
    dataclasses.dataclass(frozen=True, eq=False)(cls)
    if is_user_class(cls) or cls._flatten is not KernelNode._flatten:
        _register_with_closures(cls)
    else:
        pytree(cls)


def is_user_class(cls: type) -> bool:
    """Tell whether a class comes from outside this package, and so may read global arrays."""
    return not cls.__module__.startswith("jaxsvm.")


def user_methods(cls: type[KernelNode]) -> dict[str, Callable[..., Any]]:
    """Return the formulas that a user wrote for `cls`, as functions of a kernel and rows."""
    methods = {name: getattr(cls, name) for name in _FORMULAS}
    return {name: method._plain for name, method in methods.items() if hasattr(method, "_plain")}


def _definers(cls: type, name: str) -> list[type]:
    """List the classes that define an attribute of `cls`, beginning with the one that counts."""
    return [base for base in cls.__mro__ if name in vars(base)]


def _outdated(cls: type, root: type) -> set[str]:
    """Find the inherited attributes that were written for a formula which `cls` has replaced.

    A subclass of `RBF` with a new `pair` must not keep the Gaussian's `gram`, for example.
    """
    outdated = set()
    for formula in _FORMULAS:
        author, *replaced = _definers(cls, formula)
        # A formula of `root` is only a default, but a class's own `pair` redefines the kernel.
        if set(replaced) - {root} or (formula == "pair" and author is cls):
            older = set(cls.__mro__[cls.__mro__.index(author) + 1 :]) - {root}
            dependent = _SHORTCUTS if formula == "pair" else _HOOKS
            outdated |= {name for name in dependent if _definers(cls, name)[0] in older}
    return outdated


def _with_closure(name: str, method: Any) -> Callable[..., Any]:
    """Wrap a user's method so that it reads the values captured for it, if there are any."""

    def plain(kernel: KernelNode, *rows: Rows, **options: Any) -> Any:
        return method.__get__(kernel, type(kernel))(*rows, **options)

    @wraps(method)
    def called(kernel: KernelNode, *rows: Rows, **options: Any) -> Any:
        if options or name not in kernel._held():
            return plain(kernel, *rows, **options)
        return kernel._held()[name](plain, kernel._without_closures(), *rows)

    vars(called)["_plain"] = plain
    return called


def _field_names(cls: Any) -> tuple[list[str], list[str]]:
    """Return the names of the traced fields, and those of the static fields."""
    fields = [field for field in dataclasses.fields(cls) if field.init]
    static = [field.name for field in fields if field.metadata.get("static")]
    return [field.name for field in fields if field.name not in static], static


def _register_with_closures(cls: type[KernelNode]) -> None:
    """Register a class that runs a user's code as a pytree, whose last child is its closures.

    The fields are looked up at each call, because joblib's workers get a class before its fields.
    """

    def flatten(kernel: KernelNode) -> tuple[tuple[Any, ...], Any]:
        children, layout = kernel._flatten()
        return (*children, kernel._held()), (cls, layout)

    def with_keys(kernel: KernelNode) -> tuple[list[Any], Any]:
        children, layout = flatten(kernel)
        keys = map(jax.tree_util.GetAttrKey, [*_field_names(cls)[0], "_closures"])
        return list(zip(keys, children, strict=True)), layout

    def unflatten(layout: Any, children: Any) -> KernelNode:
        *fields, closures = children
        return cls._unflatten(layout[1], fields)._holding(closures)

    jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, flatten)


def _stored(constant: Values) -> Values:
    """Convert a constant to an array of plain numbers, and copy it if it is NumPy's.

    JAX gives a NumPy array the dtype of its first use for as long as any trace holds it. If our
    trace held the user's array in float64, the user's own code would fail on it in float32.
    """
    if jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(constant)
    return constant if isinstance(constant, jax.Array) else np.array(constant)


def _restored(constant: Values, variable: Any) -> jax.Array:
    """Cast a constant back to the dtype of its trace, since a fit casts all leaves to one dtype."""
    if jnp.issubdtype(dtype := variable.aval.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(constant, dtype=dtype)
    return jnp.asarray(constant, dtype)


def _signature(arguments: Any) -> tuple[Any, ...]:
    """Describe what a trace depends on, besides the function. On a mesh, no two are equal."""
    leaves, structure = jax.tree.flatten(jax.tree.map(_shape, arguments))
    place = None if jax.sharding.get_abstract_mesh().empty else object()
    return structure, leaves, jnp.result_type(float), place


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(jnp.result_type(leaf), allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(np.shape(leaf), dtype)


def _counterparts(captured: list[Values], fresh: list[Values]) -> list[Values]:
    """Return the captured constants, except those that the function built for other shapes."""
    if len(captured) != len(fresh):
        return fresh
    return [
        old if old.shape == new.shape else new for old, new in zip(captured, fresh, strict=True)
    ]


def _inner_constants(jaxpr: Jaxpr) -> Iterator[bytes]:
    """Yield the arrays that nested programs hold, which a jaxpr's text leaves out."""
    for equation in jaxpr.eqns:
        for parameter in jax.tree.leaves([*equation.params.values()]):
            for constant in getattr(parameter, "consts", ()):
                with jax.ensure_compile_time_eval():
                    numbers = np.asarray(_stored(constant))
                yield numbers.tobytes()
            if isinstance(inner := getattr(parameter, "jaxpr", parameter), Jaxpr):
                yield from _inner_constants(inner)
