"""The resumable block solver: a state and a budget in, a better state out."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.dual.gram import Cache, Gram, cache_for, fits_one_block, gram_of
from jaxsvm.dual.optimality import Violations, solution_of, violations
from jaxsvm.dual.problem import Budget, Problem, Solution, Status
from jaxsvm.dual.rounds import block_size, improve_block
from jaxsvm.dual.state import RUNNING, State, start
from jaxsvm.kernels.product import marked_first

_STEP_COST = 2048  # a pair update takes about as long as this many kernel entries
_WAKING_COST = 2**23  # and the bookkeeping of waking the sleepers as this many


def solve(problem: Problem, init: Array, budget: Budget, cache_size: float) -> Solution:
    """Solve from `init` to the end. This has no derivative; `derivative.implicit` adds one.

    Under `vmap` the lanes run in turn: batched, each would last as long as the slowest, and run
    both sides of every branch.
    """

    @jax.custom_batching.sequential_vmap
    def run(problem: Problem, init: Array, budget: Budget) -> Solution:
        gram = gram_of(problem)
        state, _, _ = advance(
            problem, gram, start(problem, init), cache_for(gram, cache_size), budget
        )
        return solution_of(problem, state)

    return run(*lax.stop_gradient((problem, init, budget)))


def advance(
    problem: Problem,
    gram: Gram,
    state: State,
    cache: Cache,
    budget: Budget,
    work: Array | float = jnp.inf,
) -> tuple[State, Cache, Array]:
    """Iterate until the state ends, or about `work` kernel entries' worth of time has passed.

    Where it pauses has no effect on the result. The work that is left is returned too.
    """

    def unfinished(carry: tuple[State, Cache, Array]) -> Array:
        state, _, left = carry
        return (state.status == RUNNING) & (left > 0)

    def iterate(carry: tuple[State, Cache, Array]) -> tuple[State, Cache, Array]:
        state, cache, left = carry
        state, cache, cost = _iterate(problem, gram, state, cache, budget)
        return state, cache, left - cost

    return lax.while_loop(
        unfinished, iterate, (state, cache, jnp.asarray(work, state.effort.dtype))
    )


def _iterate(
    problem: Problem, gram: Gram, old: State, cache: Cache, budget: Budget
) -> tuple[State, Cache, Array]:
    """Pass one block of changes to the field: a round's to the awake, or owed ones to sleepers."""
    layout, size = gram.layout, block_size(problem)

    def pay_owed() -> tuple[State, Array, Array]:
        rows = marked_first(old.owed != 0, size)
        return old, rows, layout.get(old.owed, rows)

    state, rows, change = lax.cond(
        old.waking, pay_owed, lambda: improve_block(problem, gram, old, budget)
    )
    wanted = jnp.where(old.waking, problem.by_row(problem.live) & ~old.awake, old.awake)
    owed = jnp.where(old.waking, layout.put(old.owed, rows, 0), layout.add(old.owed, rows, change))
    entries = layout.sum(wanted).astype(change.dtype) * (change != 0).sum()
    cost = entries + size**2 + _STEP_COST * (state.steps - old.steps).astype(change.dtype)
    cache, field_change = gram.product(cache, wanted, rows, change)
    state = state._replace(field=state.field + field_change, owed=owed, effort=old.effort + cost)
    # Cached rows are whole, so putting rows to sleep would save nothing.
    shrinks = cache is None and not fits_one_block(problem)
    still_waking = old.waking & (layout.sum(owed != 0) > 0)
    state = lax.cond(
        still_waking, lambda: state, lambda: _review(problem, gram, state, budget, shrinks)
    )
    return state, cache, cost


def _review(problem: Problem, gram: Gram, state: State, budget: Budget, shrinks: bool) -> State:
    """Decide what comes next: another round, waking the sleepers, or the end."""
    layout, live = gram.layout, problem.by_row(problem.live)
    awake = jnp.where(state.waking, live, state.awake)
    sleepers = layout.sum(live & ~awake)
    state = state._replace(
        awake=awake,
        last_field=jnp.where(sleepers == 0, state.field, state.last_field),
        owed=jnp.where(sleepers == 0, 0, state.owed),
        effort=jnp.where(sleepers == 0, 0, state.effort),
    )
    state, unbounded = _follow_ray(problem, gram, state)
    found = violations(problem, state, layout)
    broken = layout.sum(problem.live & ~jnp.isfinite(found.ascent)) > 0
    floor = jnp.maximum(state.attainable, _resolution(problem, gram, state, found))
    stopped = (found.gap <= jnp.maximum(budget.tol, floor)) | (state.steps >= budget.max_steps)
    status = jnp.select(
        [broken, unbounded, ~stopped | (sleepers > 0), found.gap <= budget.tol],
        [Status.NON_FINITE, Status.INFEASIBLE, RUNNING, Status.CONVERGED],
        Status.OUT_OF_STEPS,
    )
    # Rows put to sleep by mistake make rounds futile, so wake them whenever that is cheap
    # beside the rounds since they last woke.
    debt = sleepers.astype(state.effort.dtype) * layout.sum(state.owed != 0)
    waking = (sleepers > 0) & (stopped | (state.effort > 2 * debt + _WAKING_COST))
    state = state._replace(
        waking=waking, gap=jnp.where(broken, jnp.nan, found.gap), status=status.astype(jnp.int32)
    )
    return _shrink(problem, state, found, ~stopped & ~waking) if shrinks else state


def _shrink(problem: Problem, state: State, found: Violations, allowed: Array) -> State:
    """Put to sleep the rows whose variables are at a bound and in no violating pair."""
    useful = found.can_rise & (found.ascent >= problem.spread(found.lowest))
    useful |= found.can_fall & (found.ascent <= problem.spread(found.highest))
    dozing = allowed & state.awake & ~problem.by_row(useful | (found.can_rise & found.can_fall))
    return state._replace(
        awake=state.awake & ~dozing, field=jnp.where(dozing, state.last_field, state.field)
    )


def _resolution(problem: Problem, gram: Gram, state: State, found: Violations) -> Array:
    """The gap below which violations are only rounding."""
    violating = found.can_rise & (found.ascent >= problem.spread(found.lowest))
    sizes = abs(problem.linear) + abs(problem.by_variable(state.field))
    resolution = 2 * jnp.finfo(sizes.dtype).eps * gram.layout.max(sizes, violating)
    terms = problem.by_row(state.coef) * gram.diagonal
    excess = gram.rounding - jnp.finfo(sizes.dtype).eps
    return resolution + excess * jnp.sqrt(gram.layout.sum(terms**2))


def _follow_ray(problem: Problem, gram: Gram, state: State) -> tuple[State, Array]:
    """With a hard margin, stretch β to its best multiple, and tell whether there is none.

    Any multiple of β is then feasible, and the best is pᵀβ / βᵀKβ. When the classes overlap, pairs
    alone make β grow linearly; this makes it grow geometrically, until βᵀKβ is lost in rounding.
    """
    total = gram.layout.sum
    has_end = sum(jnp.isfinite(b) & (b != 0) for b in (problem.lower, problem.upper)) > 0
    if problem.diagonal is not None:
        has_end |= problem.diagonal != 0
    is_cone = (total(has_end) == 0) & (problem.totals == 0).all()

    coef = problem.by_row(state.coef)
    linear, quadratic = total(problem.linear * state.coef), total(coef * state.field)
    mass = total(abs(coef) * jnp.sqrt(abs(gram.diagonal)))
    rising = is_cone & (linear > 0)
    unbounded = rising & (quadratic <= gram.rounding * mass**2)
    scale = jnp.where(rising & ~unbounded & (linear > 1.25 * quadratic), linear / quadratic, 1)
    stretched = {
        name: scale * getattr(state, name) for name in ("coef", "field", "last_field", "owed")
    }
    return state._replace(**stretched), unbounded
