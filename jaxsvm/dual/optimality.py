"""The optimality (KKT) conditions: how far coefficients are from them, and their multipliers.

A variable is in I_up if it can rise, and in I_low if it can fall. At the optimum, no variable in
I_up has a larger negative gradient than one of its group in I_low [1]_. Without groups, 0 is
in both sets, since a variable can then move by itself.

References
----------
.. [1] Keerthi, Shevade, Bhattacharyya and Murthy (2001). Improvements to Platt's SMO algorithm for
   SVM classifier design. Neural Computation 13, 637-649.
"""

from typing import NamedTuple

import numpy as np

from jaxsvm.dual.problem import Problem, Solution, Status
from jaxsvm.runtime.arrays import Values, namespace

_WIDEST_TIE = 1e-8  # Relative. Past this, a loose `tol` would put ordinary rows on the margin.


class Violations(NamedTuple):
    negative_gradient: Values  # p − Hβ, less any estimate of each group's multiplier.
    up: Values  # A mask of I_up.
    low: Values  # A mask of I_low.
    highest: Values  # For each group, the largest negative gradient in I_up.
    lowest: Values  # For each group, the smallest in I_low.
    middle: Values  # For each group, the midpoint of those two, which tends to its multiplier.

    @property
    def gap(self) -> Values:
        """The maximal KKT violation."""
        return namespace(self.highest).maximum((self.highest - self.lowest).max(0), 0)


def violations(
    problem: Problem,
    coef: Values,
    negative_gradient: Values,
    active: Values = None,
    error: Values = None,
) -> Violations:
    """Find the KKT violations among all variables, or among those of the `active` rows.

    Given an `error` bound on each variable's gradient, the gap is the largest that it may be.
    """
    up, low = coef < problem.upper, coef > problem.lower
    if active is not None:
        active = problem.by_variable(active)
        up, low = up & active, low & active
    most, least = negative_gradient, negative_gradient
    if error is not None:
        most, least = most + error, least - error
    xp, largest = problem.xp, problem.layout.max
    if not len(problem.totals):
        highest, lowest = largest(most, up).clip(min=0), -largest(-least, low).clip(min=0)
        return Violations(negative_gradient, up, low, highest[None], lowest[None], problem.totals)
    highest, lowest = problem.maxima(most, up), -problem.maxima(-least, low)
    middle = (highest + lowest) / 2
    middle = xp.where(xp.isfinite(middle), middle, 0)
    return Violations(negative_gradient, up, low, highest, lowest, middle)


def violating(problem: Problem, found: Violations, band: Values = 0) -> Values:
    """Mark the variables that are in a violating pair, or within `band` of being in one."""
    rising = found.up & (found.negative_gradient >= problem.spread(found.lowest) - band)
    return rising | found.low & (found.negative_gradient <= problem.spread(found.highest) + band)


def k_beta_noise(problem: Problem, coef: Values, diagonal: Values) -> Values:
    """Estimate how far Kβ moves when each entry of K has a random relative error of 1."""
    return problem.layout.sum((problem.by_row(coef) * diagonal) ** 2) ** 0.5


def solution_of(
    problem: Problem,
    coef: Values,
    k_beta: Values,
    estimates: Values,
    status: Values,
    steps: Values,
    gap: Values,
) -> Solution:
    """Build the `Solution` of these coefficients, by refining the `estimates` of the multipliers.

    A multiplier is the mean negative gradient of its group's free variables. With no free variable,
    any value in an interval is optimal, so the multiplier is the midpoint, or the only finite end.
    """
    xp, free = problem.xp, problem.free(coef)
    values = problem.negative_gradient(coef, k_beta, estimates)
    ends = xp.zeros_like(free)
    for sign, room in (1, coef < problem.upper), (-1, coef > problem.lower):
        ends |= problem.layout.largest(sign * values[:, None], problem.by_group(room)).any(1)
    margin_set = xp.where(problem.spread(problem.counts(free) > 0), free, ends)
    means = problem.means(values, margin_set)
    multipliers = xp.where(status == Status.NON_FINITE, np.nan, estimates + means)

    # Repeated or collinear rows make β one optimum of many, and the solver favours optima at the
    # bounds. A variable that is free in another optimum ties with its multiplier in this one.
    sizes = abs(problem.by_variable(k_beta))
    band = xp.minimum(16 * gap, _WIDEST_TIE * (abs(problem.linear) + sizes))
    band += 4 * xp.finfo(sizes.dtype).eps * sizes
    on_margin = free | problem.live & (abs(values - problem.spread(means)) <= band)
    pinned = problem.counts(on_margin) > 0
    margin_set = xp.where(problem.spread(pinned, True), on_margin, ends)
    return Solution(coef, multipliers, margin_set, status, steps, gap, pinned)
