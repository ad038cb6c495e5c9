"""What every `fit_*` function does around its own statement of the programme."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvm.dual.derivative import implicit
from jaxsvm.dual.feasible import carry_over
from jaxsvm.dual.problem import Budget, Problem, Solution, default_max_steps
from jaxsvm.dual.solver import solve
from jaxsvm.kernels import Kernel, Linear
from jaxsvm.kernels.rows import Rows, as_array, as_rows, cast, count, float_dtype
from jaxsvm.machines.machine import Machine

CACHE_SIZE = 1000  # MB

Init = tuple[Problem | None, Array]  # coefficients, and the problem that they solved


class Inputs:
    """A function's arguments, checked for shape and cast to the dtype of X."""

    def __init__(self, kernel: Kernel, X: Any) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError(f"kernel must be a Kernel, such as kernels.RBF(0.5), got {kernel!r}.")
        rows = as_rows(X)
        self.n, self.dtype = count(rows), float_dtype(rows)
        if self.n == 0:
            raise ValueError("X has no rows.")
        self.kernel, self.rows = cast((kernel, rows), self.dtype)

    def number(self, name: str, value: ArrayLike) -> Array:
        if np.ndim(value) != 0:
            raise ValueError(
                f"{name} must be one number, got shape {np.shape(value)}. Use jax.vmap for several."
            )
        return jnp.asarray(value, self.dtype)

    def per_row(self, name: str, values: Any) -> Array:
        array = as_array(values, name)
        if array.shape != (self.n,):
            raise ValueError(
                f"{name} must have shape {(self.n,)}, one per row of X, got {array.shape}."
            )
        return array.astype(self.dtype)

    def weights(self, sample_weight: Any) -> Array:
        return self.per_row(
            "sample_weight", np.ones(self.n) if sample_weight is None else sample_weight
        )

    def budget(self, tol: ArrayLike, max_steps: ArrayLike | None) -> Budget:
        limit = default_max_steps(self.n) if max_steps is None else max_steps
        if not isinstance(limit, jax.Array):
            limit = np.minimum(limit, np.iinfo(np.int32).max)
        return Budget(self.number("tol", tol), jnp.asarray(limit, jnp.int32))

    def init(self, init: Any) -> Init:
        if isinstance(init, Machine):
            return init.problem, self.per_row("init", init.dual_coef)
        return None, self.per_row("init", np.zeros(self.n) if init is None else init)


def origin_of(kernel: Kernel, rows: Rows, weights: Any) -> Any:
    """The mean of the rows that have weight, if moving it to 0 leaves the model unchanged.

    Far from the origin, a·b keeps few digits of what tells rows apart. NumPy in gives NumPy out.
    """
    movable = kernel.shift_invariant or type(kernel) is Linear
    if not movable or not isinstance(rows, jax.Array | np.ndarray):
        return None
    kept = (weights > 0).astype(weights.dtype)
    return (kept @ rows.reshape(len(rows), -1)).reshape(rows.shape[1:]) / kept.sum().clip(min=1)


def centred(kernel: Kernel, rows: Rows, weights: Array) -> tuple[Rows, Array | None]:
    """The rows to solve with, and their origin. A removed row may have held NaN."""

    def filled(leaf: Array) -> Array:
        removed = (weights == 0).reshape(-1, *[1] * (leaf.ndim - 1))
        return jnp.where(removed & ~jnp.isfinite(leaf), leaf[weights.argmax()], leaf)

    rows = jax.tree.map(filled, rows)
    origin = lax.stop_gradient(origin_of(kernel, rows, weights))
    return rows if origin is None else rows - origin, origin


def solved(problem: Problem, init: Init, budget: Budget, cache_size: float) -> Solution:
    """The problem's solution, with its derivative."""
    earlier, coef = init
    if earlier is not None:
        coef = carry_over(*lax.stop_gradient((earlier, coef, problem)))
    return implicit(cache_size, problem, solve(problem, coef, budget, cache_size), budget.tol)
