"""A feasible starting point near any given coefficients."""

import jax.numpy as jnp
from jax import Array

from jaxsvm.dual.problem import Problem


def carry_over(earlier: Problem, coef: Array, problem: Problem) -> Array:
    """An earlier problem's coefficients, stretched as much as the bounds that held them were.

    After a change in C, this keeps the bounded variables bounded and the sums balanced.
    """
    bound = jnp.where(coef > 0, problem.upper, problem.lower)
    held = (coef != 0) & ~earlier.free(coef) & problem.live & jnp.isfinite(bound)
    old, new = (jnp.where(held, abs(values), 0).sum() for values in (coef, bound))
    stretched = coef * jnp.where(old > 0, new / old, 1)
    return jnp.where(held, bound, stretched)


def project(problem: Problem, coef: Array) -> tuple[Array, Array]:
    """Coefficients within the bounds and with the right sums, and whether any exist.

    The sums are mended by moving as few variables as possible, free ones first. The Euclidean
    projection would move them all, and make every row a support vector.
    """
    rounding = 64 * jnp.finfo(coef.dtype).eps
    coef = jnp.clip(jnp.where(jnp.isfinite(coef), coef, 0), problem.lower, problem.upper)
    for bound in problem.lower, problem.upper:
        # Rescaling leaves a bounded variable a rounding error short, where it would count as free.
        coef = jnp.where(abs(coef - bound) <= rounding * abs(coef), bound, coef)
    coef = _fill(problem, coef, _shortfall(problem, coef), problem.free(coef))
    coef = _fill(problem, coef, _shortfall(problem, coef), problem.live)
    lowest, highest = problem.sums(problem.lower), problem.sums(problem.upper)
    slack = rounding * abs(problem.totals)
    reachable = (lowest <= problem.totals + slack) & (problem.totals - slack <= highest)
    return coef, reachable.all() & (problem.layout.sum(~(problem.lower <= problem.upper)) == 0)


def _shortfall(problem: Problem, coef: Array) -> Array:
    """What each group's sum lacks, where that is more than rounding."""
    shortfall = problem.totals - problem.sums(coef)
    rounding = 2 * jnp.finfo(coef.dtype).eps * problem.sums(abs(coef))
    return jnp.where(abs(shortfall) > rounding, shortfall, 0)


def _fill(problem: Problem, coef: Array, shortfall: Array, movable: Array) -> Array:
    """Push the movable variables to their bounds, one after another, until nothing is lacking."""
    lacking = problem.spread(shortfall)
    bound = jnp.where(lacking > 0, problem.upper, problem.lower)
    room = jnp.where(movable, abs(bound - coef), 0)
    offered = jnp.minimum(room, abs(lacking))
    running = problem.layout.cumsum(problem.members * offered)
    given_before = (problem.members * running).sum(0) - offered
    given = jnp.clip(abs(lacking) - given_before, 0, offered)
    return jnp.where(movable & (given == room), bound, coef + jnp.sign(lacking) * given)
