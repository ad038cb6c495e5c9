"""The derivative of a solution, from the optimality conditions rather than the solver's steps."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxsvm.dual.algorithm import failed
from jaxsvm.dual.bordered import solve_bordered
from jaxsvm.dual.problem import Problem, Solution


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def implicit(cache_size: float, problem: Problem, solution: Solution, tol: Array) -> Solution:
    """The solution itself, made a differentiable function of the problem that it solves."""
    return solution


@partial(implicit.defjvp, symbolic_zeros=True)
def _implicit_jvp(
    cache_size: float, primals: tuple[Problem, Solution, Array], tangents: tuple[Problem, Any, Any]
) -> tuple[Solution, Solution]:
    """Those on the margin, F, keep p − Hβ at their multiplier; the rest move with their bounds:

        H_FF dβ_F + db = d(p − Hβ)_F with β_F held still,   Σ dβ = d totals.

    The rule calls `implicit` again, which gives derivatives of every order.
    """
    (problem, _, tol), d_problem = primals, tangents[0]
    solution = implicit(cache_size, *primals)
    coef, anchors = solution.coef, solution.anchors
    any_free = solution.pinned
    free = anchors & problem.spread(any_free)
    d_lower, d_upper, d_totals = map(_dense, (d_problem.lower, d_problem.upper, d_problem.totals))
    d_bounded = jnp.where(
        problem.live & ~free, jnp.where(coef == problem.upper, d_upper, d_lower), 0
    )

    def negative_gradient(problem: Problem, coef: Array) -> Array:
        return problem.negative_gradient(coef, problem.k_beta(coef, anchors, solution.involved))

    d_negative_gradient = _tangent(negative_gradient, (problem, coef), (d_problem, d_bounded))
    d_sums = jnp.where(any_free, d_totals - problem.sums(d_bounded), 0)
    d_free, d_multipliers = solve_bordered(
        problem, free, any_free, jnp.where(free, d_negative_gradient, 0), d_sums, tol, cache_size
    )
    # A group with no free variable takes its multiplier from the ends of an interval, and those
    # feel the other group's free variables.
    if problem.group is not None:
        d_negative_gradient -= problem.by_variable(problem.k_beta(d_free, anchors & ~free, free))
    d_multipliers = jnp.where(any_free, d_multipliers, problem.means(d_negative_gradient, anchors))

    # A failed fit has no derivative. Every input has a part in this NaN, so reverse mode sees it.
    inputs = sum(tangent.sum() for tangent in _moving(d_problem).values())
    flaw = jnp.where(failed(solution.status), jnp.nan, jnp.zeros_like(solution.gap)) * inputs
    d_solution = jax.tree.map(_zero_tangent, solution)._replace(
        coef=d_bounded + d_free + flaw, multipliers=d_multipliers + flaw
    )
    return solution, d_solution


def _tangent(function: Any, primals: tuple, tangents: tuple) -> Array:
    """`jax.jvp` along only the leaves that move, so that an X held still costs nothing."""
    leaves, structure = jax.tree.flatten(primals)
    moving = _moving(tangents)

    def of_moving(moved: dict[int, Array]) -> Array:
        return function(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | moved).values()))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


def _moving(tangents: Any) -> dict[int, Array]:
    """The leaves that are not known to be 0, by position."""
    leaves = enumerate(jax.tree.leaves(tangents))
    return {i: t for i, t in leaves if type(t) is not SymbolicZero and t.dtype != jax.dtypes.float0}


def _dense(tangent: Any) -> Array:
    return jnp.zeros(tangent.shape, tangent.dtype) if type(tangent) is SymbolicZero else tangent


def _zero_tangent(primal: Array) -> Any:
    if jnp.issubdtype(primal.dtype, jnp.floating):
        return jnp.zeros_like(primal)
    return np.zeros(primal.shape, jax.dtypes.float0)
