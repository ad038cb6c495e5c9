"""A path over C, on which each fit starts from the one before."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.kernels.rows import as_array

M = TypeVar("M")


def c_path(fit: Callable[..., M], X: Any, y: Any, Cs: Any) -> M:
    """The machines for each C in turn, stacked as `jax.vmap` would stack them.

    Small steps in C make the fits after the first cheap. It composes with `jit`, `vmap` and `grad`.

    Args:
        fit: A kernel machine's `fit_*` function with its kernel and settings bound. It is called as
            `fit(X, y, C=..., init=...)`.

    Examples:
        >>> from functools import partial
        >>> from jaxsvm import fit_svc, kernels
        >>> path = c_path(partial(fit_svc, kernels.Linear()), [[0], [2]], [0, 1], [0.125, 0.25, 10])
        >>> path.margin.tolist()
        [8.0, 4.0, 2.0]
    """
    Cs = as_array(Cs, "Cs")
    if Cs.ndim != 1 or not len(Cs):
        raise ValueError(f"Cs must be a vector of one value or more, got shape {Cs.shape}.")

    def follow(earlier: M, C: Array) -> tuple[M, M]:
        machine = fit(X, y, C=C, init=earlier)
        return machine, machine

    # A machine of zeros is a cold start, and lets one compiled fit serve every C.
    shapes = jax.eval_shape(lambda C: fit(X, y, C=C), Cs[0])
    return lax.scan(follow, jax.tree.map(jnp.zeros_like, shapes), Cs)[1]
