"""What the solver does between rounds: stop, shrink, or wake the rows that it put to sleep."""

import jax.numpy as jnp
from jax import Array

from jaxsvm.dual.gram import Gram
from jaxsvm.dual.optimality import Violations, field_noise, near_violation, violations
from jaxsvm.dual.problem import Budget, Problem, Status
from jaxsvm.dual.state import RUNNING, State

_WAKING_COST = 2**23  # the bookkeeping of waking the sleepers, in kernel entries
_WORTH_SHRINKING = 0.7  # the share of the rows that may stay awake
_OVERSHOOT = 16  # how many times its best multiple a warm start may be


def review(problem: Problem, gram: Gram, state: State, budget: Budget, shrinks: bool) -> State:
    """Decide what comes next: another round, waking the sleepers, or the end."""
    layout, live = problem.layout, problem.by_row(problem.live)
    awake = jnp.where(state.waking, live, state.awake)
    sleepers = layout.sum(live & ~awake)
    state = state._replace(
        awake=awake,
        last_field=jnp.where(sleepers == 0, state.field, state.last_field),
        owed=jnp.where(sleepers == 0, 0, state.owed),
        effort=jnp.where(sleepers == 0, 0, state.effort),
    )
    state, unbounded = _follow_ray(problem, gram, state)
    found = violations(problem, state)
    broken = layout.sum(problem.live & ~jnp.isfinite(found.ascent)) > 0
    floor = jnp.maximum(state.attainable, _resolution(problem, gram, state, found))
    stopped = (found.gap <= jnp.fmax(budget.tol, floor)) | (state.steps >= budget.max_steps)
    status = jnp.select(
        [broken, unbounded, ~stopped | (sleepers > 0), found.gap <= budget.tol],
        [Status.NON_FINITE, Status.INFEASIBLE, RUNNING, Status.CONVERGED],
        Status.OUT_OF_STEPS,
    )
    # Rows put to sleep by mistake make rounds futile, so wake them whenever that is cheap
    # beside the rounds since they last woke.
    debt = sleepers.astype(state.effort.dtype) * layout.sum(state.owed != 0)
    waking = (sleepers > 0) & (stopped | (state.effort > 3 * debt + _WAKING_COST))
    state = state._replace(
        waking=waking, gap=jnp.where(broken, jnp.nan, found.gap), status=status.astype(jnp.int32)
    )
    return _shrink(problem, state, found, ~stopped & ~waking) if shrinks else state


def _shrink(problem: Problem, state: State, found: Violations, allowed: Array) -> State:
    """Put to sleep the rows whose variables are at a bound and in no violating pair.

    A few sleepers would save less than it costs to wake them.
    """
    needed, total = problem.by_row(near_violation(problem, found)), problem.layout.sum
    allowed &= total(needed) < _WORTH_SHRINKING * total(problem.by_row(problem.live))
    dozing = allowed & state.awake & ~needed
    return state._replace(
        awake=state.awake & ~dozing, field=jnp.where(dozing, state.last_field, state.field)
    )


def _resolution(problem: Problem, gram: Gram, state: State, found: Violations) -> Array:
    """The gap below which violations are only rounding: of the field, of β, or of narrow blocks."""
    sizes = 2 * (abs(problem.linear) + abs(problem.by_variable(state.field)))
    sizes += problem.free(state.coef) * abs(state.coef * problem.by_variable(gram.diagonal))
    eps = jnp.finfo(sizes.dtype).eps
    own = eps * problem.layout.max(sizes, near_violation(problem, found))
    return own + (gram.rounding - eps) * field_noise(problem, state, gram)


def _follow_ray(problem: Problem, gram: Gram, state: State) -> tuple[State, Array]:
    """Move β to its best multiple, pᵀβ / βᵀHβ, where that helps, and tell whether there is none.

    With a hard margin any multiple is feasible. When the classes overlap, pairs alone make β grow
    linearly; stretching makes it grow geometrically, until βᵀKβ is lost in rounding. And a warm
    start that is far too large is shrunk, or its rounding errors would outlive it.
    """
    total = problem.layout.sum
    diagonal = jnp.zeros_like(state.coef) if problem.diagonal is None else problem.diagonal
    bounds = jnp.stack([problem.lower, problem.upper])
    has_end = (jnp.isfinite(bounds) & (bounds != 0)).any(0) | (diagonal != 0)
    excludes_zero = (problem.lower > 0) | (problem.upper < 0)
    can_shrink = (total(excludes_zero) == 0) & (problem.totals == 0).all()

    coef = problem.by_row(state.coef)
    linear = jnp.maximum(total(problem.linear * state.coef), 0)
    quadratic = total(coef * state.field) + total(diagonal * state.coef**2)
    mass = total(abs(coef) * jnp.sqrt(abs(gram.diagonal)))
    rising = can_shrink & (total(has_end) == 0) & (linear > 0)
    unbounded = rising & (quadratic <= gram.rounding * mass**2)
    too_small = rising & ~unbounded & (linear > 1.25 * quadratic)
    too_large = can_shrink & (state.steps == 0) & (quadratic > _OVERSHOOT * linear)
    scale = jnp.where(too_small | too_large, linear / quadratic, 1)
    stretched = {
        name: scale * getattr(state, name) for name in ("coef", "field", "last_field", "owed")
    }
    return state._replace(**stretched), unbounded
