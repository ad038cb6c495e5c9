"""The costs and tolerances that several formulations share."""

from jaxsvm.dual.problem import Problem
from jaxsvm.runtime.arrays import Values, namespace


def costs_of(C: Values, weights: Values) -> Values:
    """Return C · weight, with no NaN in value or derivative where C = inf meets a weight of 0."""
    xp = namespace(C, weights)
    hard = xp.isposinf(C)
    costs = xp.where(xp.isfinite(C) | (weights != 0) & ~hard, C, 0) * weights
    return xp.where(hard & (weights != 0), xp.where(weights > 0, xp.inf, weights), costs)


def squared_costs(C: Values, weights: Values) -> tuple[Values, Values]:
    """Return a squared loss's bounds, which are infinite, and its diagonal, 1 / (2 C · weight).

    A row without weight keeps the bound 2 C · weight, which is the rate at which it would enter.
    """
    costs = costs_of(C, weights)
    xp, soft = namespace(costs), namespace(costs).isfinite(costs) & (costs > 0)
    diagonal = xp.where(soft, 0.5 / xp.where(soft, costs, 1), costs == 0)
    return xp.where(costs > 0, xp.inf, 2 * costs), diagonal


def tol_for_targets(tol: Values, problem: Problem, targets: Values, live: Values) -> Values:
    """Scale `tol` down if the targets span less than 1.

    The gap is in the units of y, so for small targets any f would otherwise be within `tol`.
    """
    xp = namespace(targets, live)
    spread = xp.where(live, targets, -xp.inf).max() - xp.where(live, targets, xp.inf).min()
    reachable = 256 * xp.finfo(targets.dtype).eps * abs(problem.linear).max()
    return xp.where(spread > 0, xp.minimum(tol, xp.maximum(tol * spread, reachable)), tol)
