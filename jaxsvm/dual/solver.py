"""The resumable block solver: a state and a budget in, a better state out."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.dual.gram import Cache, Gram, block_size, cache_for, fits_one_block, gram_of
from jaxsvm.dual.optimality import solution_of
from jaxsvm.dual.problem import Budget, Problem, Solution
from jaxsvm.dual.review import review
from jaxsvm.dual.rounds import improve_block
from jaxsvm.dual.sharing import SOLUTION_AXES, lane_by_lane, on_shards
from jaxsvm.dual.state import RUNNING, State, start
from jaxsvm.kernels.ordering import alternating, pieces

STEP_COST = 2048  # a pair update takes about as long as this many kernel entries


def solve(problem: Problem, init: Array, budget: Budget, cache_size: float) -> Solution:
    """Solve from `init` to the end. This has no derivative; `derivative.implicit` adds one."""

    def run(problem: Problem, init: Array, budget: Budget) -> Solution:
        gram = gram_of(problem)
        state, _, _ = advance(
            problem, gram, start(problem, init), cache_for(gram, cache_size), budget
        )
        return solution_of(problem, state)

    @jax.custom_batching.custom_vmap
    def sharded(problem: Problem, init: Array, budget: Budget) -> Solution:
        return on_shards(run, problem, init, budget, axes=(0, None), out_axes=SOLUTION_AXES)

    sharded.def_vmap(partial(lane_by_lane, sharded, cache_size))
    return sharded(*lax.stop_gradient((problem, init, budget)))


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
    layout, size = problem.layout, block_size(problem)

    def pay_owed() -> tuple[State, Array, Array]:
        own = alternating(old.owed, pieces(size, layout.parts))
        rows = layout.queued(own, len(old.owed), size)
        return old, rows, layout.get(old.owed, rows)

    state, rows, change = lax.cond(
        old.waking, pay_owed, lambda: improve_block(problem, gram, old, budget)
    )
    wanted = jnp.where(old.waking, problem.by_row(problem.live) & ~old.awake, old.awake)
    debts = old.owed.at[rows]
    owed = jnp.where(old.waking, debts.set(0, mode="drop"), debts.add(change, mode="drop"))
    entries = layout.sum(wanted).astype(change.dtype) * (change != 0).sum()
    cost = entries + size**2 + STEP_COST * (state.steps - old.steps).astype(change.dtype)
    cache, field_change = gram.product(cache, wanted, rows, change)
    state = state._replace(field=state.field + field_change, owed=owed, effort=old.effort + cost)
    # Cached rows are whole, so putting rows to sleep would save nothing.
    shrinks = cache is None and not fits_one_block(problem)
    still_waking = old.waking & (layout.sum(owed != 0) > 0)
    state = lax.cond(
        still_waking, lambda: state, lambda: review(problem, gram, state, budget, shrinks)
    )
    return state, cache, cost
