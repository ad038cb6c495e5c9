"""A feasible starting point near any given coefficients."""

import numpy as np

from jaxsvm.dual.problem import Problem
from jaxsvm.runtime.arrays import Values

_ROUNDING = 64  # In units of eps, the relative error that is taken for rounding.


def carry_over(earlier: Problem, coef: Values, problem: Problem) -> Values:
    """Rescale an earlier problem's coefficients by as much as their active bounds have changed.

    After a change in C, this keeps the bounded variables bounded and the sums balanced.
    """
    xp = problem.xp
    bound = xp.where(coef == earlier.upper, problem.upper, problem.lower)
    held = (coef != 0) & ~earlier.free(coef) & problem.live & xp.isfinite(bound)
    old, new = (xp.where(held, abs(values), 0).sum(0) for values in (coef, bound))
    return xp.where(held, bound, coef * xp.where(old > 0, new / old, 1))


def carry_over_by_row(earlier: Problem, coef: np.ndarray, problem: Problem) -> np.ndarray:
    """Apply `carry_over` on the host, where rows may since have been appended or removed.

    The k-th variable of a row takes over from the k-th that the row had. Any other starts at 0.
    """
    old, new = (_names(own, max(earlier.size, problem.size)) for own in (earlier, problem))
    order = old.argsort()
    places = order.take(old.searchsorted(new, sorter=order), mode="clip")
    return carry_over(earlier.take(places), np.where(old[places] == new, coef[places], 0), problem)


def _names(problem: Problem, stride: int) -> np.ndarray:
    """Number each variable by its row and its rank, in a way that other rows do not affect."""
    return problem.rows_of(np.arange(problem.size)) * stride + ranks_in_rows(problem)


def ranks_in_rows(problem: Problem) -> np.ndarray:
    """For each variable, count the earlier variables of the same row."""
    rows = problem.rows_of(np.arange(problem.size))
    order, ranks = rows.argsort(kind="stable"), np.empty_like(rows)
    ranks[order] = np.arange(len(rows)) - rows[order].searchsorted(rows[order])
    return ranks


def project(problem: Problem, coef: Values) -> tuple[Values, Values]:
    """Move `coef` within the bounds and to the right sums. Also tell whether that is possible.

    The sums are corrected by moving as few variables as possible, free ones first. The Euclidean
    projection would move them all, and make every row a support vector.
    """
    xp = problem.xp
    rounding = _ROUNDING * xp.finfo(coef.dtype).eps
    coef = xp.clip(xp.where(xp.isfinite(coef), coef, 0), problem.lower, problem.upper)
    for bound in problem.lower, problem.upper:
        # Rescaling leaves a bounded variable a rounding error short, where it would count as free.
        coef = xp.where(abs(coef - bound) <= rounding * abs(coef), bound, coef)

    def mend(state: tuple[Values, Values]) -> tuple[Values, Values]:
        turn, coef = state
        return turn + 1, _fill(problem, coef, problem.free(coef) | (turn > 0) & problem.live)

    def lacks(state: tuple[Values, Values]) -> Values:
        return (state[0] < 2) & (problem.sums(state[1]) != problem.totals).any()

    coef = problem.layout.backend.while_loop(lacks, mend, (0, coef))[1]
    return coef, reachable(problem).all(0)


def reachable(problem: Problem) -> Values:
    """Tell, for each group, whether its bounds allow its total."""
    lowest, highest = problem.sums(problem.lower), problem.sums(problem.upper)
    slack = _ROUNDING * problem.xp.finfo(lowest.dtype).eps * abs(problem.totals)
    return (lowest <= problem.totals + slack) & (problem.totals - slack <= highest)


def _fill(problem: Problem, coef: Values, movable: Values) -> Values:
    """Push the movable variables to their bounds, one after another, until no sum falls short."""
    xp, shortfall = problem.xp, problem.totals - problem.sums(coef)
    rounding = 2 * xp.finfo(coef.dtype).eps * problem.sums(abs(coef))
    lacking = problem.spread(xp.where(abs(shortfall) > rounding, shortfall, 0))
    bound = xp.where(lacking > 0, problem.upper, problem.lower)
    room = xp.where(movable, abs(bound - coef), 0)
    offered = xp.minimum(room, abs(lacking))
    own = problem.by_group(movable)
    running = (own * problem.layout.cumsum(own * offered[:, None])).sum(1)
    given = xp.clip(abs(lacking) - (running - offered), 0, offered)
    return xp.where(movable & (given == room), bound, coef + xp.sign(lacking) * given)
