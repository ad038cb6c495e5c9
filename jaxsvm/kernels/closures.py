"""Closure conversion: the values that a user's function reads from outside become arguments.

A function such as `lambda x: x @ W` hides W from JAX. A compiled program would keep the first W
that it met, and a derivative in W could not pass through the solver. A `Closure` holds such values
as leaves, and the traced function as static data, so `jit` compiles anew only if the code changed.

`jax.closure_convert` would not do. It leaves concrete values hidden, and remembers its first trace.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.pytrees import pytree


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


def _stored(constant: Values) -> Values:
    """The constant as an array of plain numbers, which is a copy if it is NumPy's.

    JAX gives a NumPy array the dtype of its first use for as long as any trace holds it. If ours
    held the user's array in float64, the user's own code would fail on it in float32.
    """
    if jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(constant)
    return constant if isinstance(constant, jax.Array) else np.array(constant)


def _restored(constant: Values, variable: Any) -> jax.Array:
    """The constant in the dtype of its trace, since a fit casts all leaves to that of its rows."""
    if jnp.issubdtype(dtype := variable.aval.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(constant, dtype=dtype)
    return jnp.asarray(constant, dtype)


def _signature(arguments: Any) -> tuple[Any, ...]:
    """What a trace depends on, besides the function. On a mesh, no two are taken for equal."""
    leaves, structure = jax.tree.flatten(jax.tree.map(_shape, arguments))
    place = None if jax.sharding.get_abstract_mesh().empty else object()
    return structure, leaves, jax.enable_x64.value, place


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(jnp.result_type(leaf), allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(np.shape(leaf), dtype)


def _counterparts(captured: list[Values], fresh: list[Values]) -> list[Values]:
    """The captured constants, but for those that the function built to suit other shapes."""
    if len(captured) != len(fresh):
        return fresh
    return [
        old if old.shape == new.shape else new for old, new in zip(captured, fresh, strict=True)
    ]


def _inner_constants(jaxpr: Jaxpr) -> Iterator[bytes]:
    """The arrays that nested programs hold, which the text leaves out."""
    for equation in jaxpr.eqns:
        for parameter in equation.params.values():
            for constant in getattr(parameter, "consts", ()):
                with jax.ensure_compile_time_eval():
                    numbers = np.asarray(_stored(constant))
                yield numbers.tobytes()
        for inner in jaxprs_in_params(equation.params):
            yield from _inner_constants(inner)
