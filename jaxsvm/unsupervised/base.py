"""What the methods share: the loop that drives them, and sums of the kernel over the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.kernels import Kernel, Precomputed
from jaxsvm.kernels.product import product
from jaxsvm.kernels.rows import Rows, Values
from jaxsvm.kernels.vectors import matmul

State = TypeVar("State", bound=Any)


@dataclass(frozen=True, eq=False)
class Sums:
    """The functions x ↦ Σ coef · k(x − origin, row), one for each column of `dual_coef`."""

    kernel: Kernel
    rows: Rows
    origin: Any
    dual_coef: Values


def iterate(step: Callable[..., State], state: State, *arguments: Any) -> State:
    """Take steps while any of `state.going` holds. Unless it is traced, Ctrl-C can come between."""
    if isinstance(state.going, jax.core.Tracer):
        return lax.while_loop(lambda s: s.going.any(), lambda s: step(s, *arguments), state)
    while jax.device_get(state.going).any():
        state = step(state, *arguments)
    return state


def times(kernel: Kernel, rows: Rows, live: Array, matrix: Array) -> Array:
    """K @ matrix, where K is 0 outside the live rows and columns."""
    if type(kernel) is Precomputed:
        return jnp.where(live[:, None], matmul(rows, live[:, None] * matrix), 0)
    prepared = kernel.prepare(rows)
    return product(kernel, prepared, prepared, matrix, wanted=live, columns=live)
