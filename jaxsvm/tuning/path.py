"""A path over C, on which each fit starts from the one before."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.kernels.rows import as_array

M = TypeVar("M")


def c_path(fit: Callable[..., M], X: Any, y: Any, Cs: Any) -> M:
    """Fit a machine for each C in turn, each starting from the solution before it.

    Small steps in C make the fits after the first cheap. The function composes with `jit`, `vmap`
    and `grad`.

    Parameters
    ----------
    fit : callable
        A kernel machine's `fit_*` function with its kernel and settings bound. It is called as
        `fit(X, y, C=..., init=...)`.
    X : array-like, sparse matrix or pytree of arrays
        The n_samples training rows.
    y : array-like of shape (n_samples,)
        The labels or targets.
    Cs : array-like of shape (n_values,)
        The values of C, in the order in which to fit them.

    Returns
    -------
    machines : machine
        The machines, stacked along a leading axis as `jax.vmap` would stack them.

    References
    ----------
    - DeCoste and Wagstaff (2000). Alpha seeding for support vector machines. ACM SIGKDD Conference
      on Knowledge Discovery and Data Mining.

    Examples
    --------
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
