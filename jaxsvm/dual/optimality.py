"""The optimality conditions: how far a state is from them, and the solution that it stands for."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsvm.dual.gram import Gram
from jaxsvm.dual.layout import Layout
from jaxsvm.dual.problem import Problem, Solution, Status
from jaxsvm.dual.state import State

_WIDEST_TIE = 1e-8  # relative; past this, a loose `tol` would put ordinary rows on the margin


class Violations(NamedTuple):
    """At the optimum, no variable that can rise has a steeper ascent than one that can fall."""

    ascent: Array  # p − Hβ
    can_rise: Array
    can_fall: Array
    highest: Array  # in each group, the ascent of the best variable to raise
    lowest: Array  # and of the best to lower

    @property
    def gap(self) -> Array:
        return jnp.maximum((self.highest - self.lowest).max(), 0)

    @property
    def middle(self) -> Array:
        """In each group, a level that tends to its multiplier."""
        middle = (self.highest + self.lowest) / 2
        return jnp.where(jnp.isfinite(middle), middle, 0)


def violations(problem: Problem, state: State) -> Violations:
    """The violations among the variables that are awake."""
    ascent = problem.ascent(state.coef, state.field)
    awake = problem.by_variable(state.awake)
    can_rise = awake & (state.coef < problem.upper)
    can_fall = awake & (state.coef > problem.lower)
    highest = problem.layout.max(ascent, problem.members & can_rise)
    lowest = -problem.layout.max(-ascent, problem.members & can_fall)
    return Violations(ascent, can_rise, can_fall, highest, lowest)


def near_violation(problem: Problem, found: Violations, band: Array | float = 0) -> Array:
    """A mask of the variables that are in a violating pair, or within `band` of it."""
    rising = found.can_rise & (found.ascent >= problem.spread(found.lowest) - band)
    return rising | found.can_fall & (found.ascent <= problem.spread(found.highest) + band)


def field_noise(problem: Problem, state: State, gram: Gram) -> Array:
    """About how far the field moves when each kernel entry has a random relative error of 1."""
    return jnp.sqrt(problem.layout.sum((problem.by_row(state.coef) * gram.diagonal) ** 2))


def solution_of(problem: Problem, state: State) -> Solution:
    """Read an ended state.

    A multiplier is the mean ascent of its group's variables on the margin. With none, any value
    between two ends is optimal, and it is their midpoint, or the only end that there is.
    """
    ascent, free = problem.ascent(state.coef, state.field), problem.free(state.coef)
    can_rise = problem.members & (state.coef < problem.upper)
    can_fall = problem.members & (state.coef > problem.lower)
    ends = _largest(ascent, can_rise, problem.layout) | _largest(-ascent, can_fall, problem.layout)
    anchors = jnp.where(problem.spread(problem.counts(free) > 0), free, ends)
    multipliers = jnp.where(
        state.status == Status.NON_FINITE, jnp.nan, problem.means(ascent, anchors)
    )
    on_margin = free | _tied(problem, state, ascent, multipliers)
    pinned = problem.counts(on_margin) > 0
    anchors = jnp.where(problem.spread(pinned), on_margin, ends)
    return Solution(state.coef, multipliers, anchors, state.status, state.steps, state.gap, pinned)


def _tied(problem: Problem, state: State, ascent: Array, multipliers: Array) -> Array:
    """A mask of the variables whose ascent cannot be told from their multiplier.

    Repeated or collinear rows make β one optimum of many, and the solver likes those that are at
    the bounds. A row that is free in another optimum is tied in this one.
    """
    sizes = abs(problem.linear) + abs(problem.by_variable(state.field))
    band = jnp.minimum(16 * state.gap, _WIDEST_TIE * sizes) + 2 * jnp.finfo(sizes.dtype).eps * sizes
    return problem.live & (abs(ascent - problem.spread(multipliers)) <= band)


def _largest(values: Array, masks: Array, layout: Layout) -> Array:
    """A mask of the one largest value within each of the masks."""
    masked = jnp.where(masks, values, -jnp.inf)
    index = jnp.where(layout.leads(masked.max(1)), masked.argmax(1), -1)
    return (masks & (jnp.arange(len(values)) == index[:, None])).any(0)
