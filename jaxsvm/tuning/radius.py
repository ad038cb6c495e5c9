"""The radius-margin bound on the leave-one-out error."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.dual.problem import Budget
from jaxsvm.kernels.wrappers import Prepared, prepared_rows
from jaxsvm.machines.fitting import CACHE_SIZE, solved
from jaxsvm.machines.machine import Machine, per_machine
from jaxsvm.machines.restoring import require_rows
from jaxsvm.machines.svc import Classifier


def radius_margin(machine: Classifier, *, cache_size: float = CACHE_SIZE) -> Array:
    """Compute the radius-margin bound R²‖w‖² of a binary classifier.

    R is the radius of the smallest ball around the rows that have weight, in the kernel's feature
    space. For a hard margin with an intercept, leave-one-out makes at most 4 R²‖w‖² errors.

    The squared hinge is a hard margin for K + diag(1 / (2 C · weight)), so both R and w are taken
    with that matrix. Then ‖w‖² is twice the machine's objective.

    For the plain hinge and for nu, both are taken with K alone, and ‖w‖ is 2 / `margin`. That is a
    bound only if no row has slack. It falls to 0 with C, so tune C with the squared hinge.

    The function composes with `jit`, `vmap` and `grad`. Derivatives reach the kernel's parameters,
    C and X.

    Parameters
    ----------
    machine : Classifier
        A binary kernel classifier. It may be a stack that `vmap` returned, or an estimator's
        `machine_`.
    cache_size : float, default=1000
        The working memory in MB for finding each ball, which is a QP like the fit's. It is static.

    Returns
    -------
    bound : Array of shape ()
        R²‖w‖², which is not divided by the number of rows. It is NaN if the fit or the ball did not
        converge.

    References
    ----------
    - Chapelle, Vapnik, Bousquet and Mukherjee (2002). Choosing multiple parameters for support
      vector machines. Machine Learning 46, 131-159.

    Examples
    --------
    >>> from jaxsvm import fit_svc, kernels
    >>> machine = fit_svc(kernels.Linear(), [[0.0], [1.0], [3.0]], [-1, -1, 1], C=10)
    >>> round(float(radius_margin(machine)), 3)
    2.25
    """
    require_rows(machine, "radius_margin")
    if not isinstance(machine, Classifier):
        raise TypeError(
            "radius_margin needs a binary kernel classifier, such as fit_svc's or an estimator's "
            f"machine_, got {type(machine).__name__}."
        )
    return _compiled(cache_size)(machine)


@cache
def _compiled(cache_size: float) -> Callable[[Machine], Array]:
    return per_machine(partial(_bound, cache_size=cache_size))


def _bound(machine: Classifier, cache_size: float) -> Array:
    ball, plain = _smallest_ball(machine, cache_size), machine.problem.diagonal is None
    # An objective's error is only the square of the coefficients' error.
    squared_norm = machine._squared_norm() if plain else 2 * machine.dual_objective
    bound = 2 * ball.dual_objective * squared_norm
    return bound * jnp.where(machine.converged & ball.converged, 1, jnp.nan)


def _smallest_ball(machine: Classifier, cache_size: float) -> Machine:
    """Solve for R², the maximum of Σ β H_ii − βᵀHβ over β ≥ 0 with Σβ = 1: twice the objective."""
    problem = machine.problem
    live, dtype = problem.live, problem.linear.dtype
    # A constant in K does not change R, so a flat kernel may keep its digits as it does in the fit.
    rows = prepared_rows(problem.kernel, problem.rows)
    problem = problem.with_rows(Prepared(problem.kernel), rows)
    problem = replace(problem, rows=problem.prepared())
    similarities = problem.kernel.diagonal(problem.rows).astype(dtype)
    heights = similarities if problem.diagonal is None else similarities + problem.diagonal
    problem = replace(
        problem,
        linear=heights / 2,
        lower=jnp.zeros_like(heights),
        upper=jnp.where(live, jnp.inf, jnp.zeros_like(heights)),
        totals=jnp.ones(1, dtype),
        group=None,
    )
    # The largest distance from any one row lies between R and 2 R, so it gives `tol` its scale.
    first = problem.layout.largest(heights, live)
    start = first.astype(dtype)
    distances = heights + (start * heights).sum() - 2 * problem.k_beta(start, live, first)
    scale, eps = problem.layout.max(distances, live & ~first), jnp.finfo(dtype).eps
    tol = jnp.maximum(eps**0.5 * scale, 256 * eps * problem.layout.max(abs(heights), live))
    budget = Budget(lax.stop_gradient(tol), None)
    solution = solved(Machine, problem, start, budget, cache_size, jnp.array(False))
    return Machine(problem, solution, None)
