"""One round of the solver: choose a block of the worst violators, and optimise it."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.dual.gram import BLOCK, Gram, block_size, fits_one_block
from jaxsvm.dual.launch import THREADS, ascend_in_one_launch
from jaxsvm.dual.layout import at
from jaxsvm.dual.optimality import Violations, violations
from jaxsvm.dual.pairs import Block, Indexing, ascend_pairs
from jaxsvm.dual.problem import Budget, Problem
from jaxsvm.dual.state import State
from jaxsvm.kernels import hardware

_STEPS_PER_ROUND = 20 * BLOCK


def improve_block(
    problem: Problem, gram: Gram, state: State, budget: Budget
) -> tuple[State, Array, Array]:
    """The state with better coefficients, and the rows and changes that its field still lacks."""
    layout, found = problem.layout, violations(problem, state)
    # Measured from the middle, the ascent keeps its digits in float32 however small the gap.
    centred = found.ascent - problem.spread(found.middle)
    index = _working_set(problem, found, centred, state.kept)
    rows = index if problem.row_map is None else at(problem.row_map, index, len(state.owed))

    movable = found.can_rise | found.can_fall
    wanted = problem.lower, problem.upper, state.coef, jnp.where(movable, centred, 0)
    lower, upper, coef, ascent = (layout.get(values, index) for values in wanted)
    members = layout.get(problem.members, index)
    # Solving a block much further than the rest of the problem is wasted. One that holds all that
    # can move stops only to be centred again, and a few steps past `tol` settle which rows are
    # free, on which the derivative depends.
    holds_all = layout.sum(at(movable, index)) == layout.sum(movable)
    tol = jnp.where(
        holds_all,
        jnp.maximum(budget.tol / 10, found.gap / 200),
        jnp.maximum(budget.tol / 2, found.gap / 5),
    )
    max_steps = jnp.minimum(_STEPS_PER_ROUND, budget.max_steps - state.steps)

    def optimise(hessian: Array) -> tuple[Array, Array, Array]:
        if problem.diagonal is not None:
            hessian += jnp.diag(layout.get(problem.diagonal, index).astype(hessian.dtype))
        block = Block(hessian, jnp.diag(hessian), lower, upper, list(members))
        return _optimised(
            block, coef, ascent.astype(hessian.dtype), tol.astype(hessian.dtype), max_steps
        )

    new_coef, steps, progressed = layout.agreed(gram.on_block(rows, optimise))
    state = state._replace(
        coef=state.coef.at[index].set(new_coef, mode="drop"),
        steps=state.steps + steps,
        attainable=jnp.where(progressed, state.attainable, found.gap),
    )
    if not fits_one_block(problem):
        free = (lower < new_coef) & (new_coef < upper)
        state = state._replace(kept=index[jnp.argsort(~free, stable=True)[: len(state.kept)]])
    return state, rows.astype(index.dtype), new_coef - coef


def _optimised(
    block: Block, coef: Array, ascent: Array, tol: Array, max_steps: Array
) -> tuple[Array, Array, Array]:
    """The coefficients, the number of steps, and whether the objective improved."""
    if hardware.current().one_launch and len(coef) >= THREADS:
        new_coef, new_ascent, steps = ascend_in_one_launch(block, coef, ascent, tol, max_steps)
    else:
        new_coef, new_ascent, steps = ascend_pairs(block, coef, ascent, tol, max_steps, Indexing())
    progressed = ((new_coef - coef) * (ascent + new_ascent)).sum() > 0
    # NaN in the block stalls its pairs, and would then never reach the field.
    live = block.lower < block.upper
    sound = lax.cond(
        progressed,
        lambda: True,
        lambda: jnp.isfinite(block.hessian).all(where=live[:, None] & live),
    )
    return jnp.where(sound | ~live, new_coef, jnp.nan), steps, progressed


def _working_set(problem: Problem, found: Violations, centred: Array, kept: Array) -> Array:
    """Half of the last block, which stops zigzags, and the worst other violators of each group."""
    n = len(centred)
    if fits_one_block(problem):
        index = jnp.arange(block_size(problem), dtype=jnp.int32)
        return jnp.where(at(problem.live, index), index, n)

    kept = jnp.where(at(found.can_rise | found.can_fall, kept), kept, n)
    share = (block_size(problem) - len(kept)) // (2 * len(problem.totals))
    unused, picks = jnp.ones(n, bool).at[kept].set(False, mode="drop"), []
    for members in problem.members:
        for scores, movable in (centred, found.can_rise), (-centred, found.can_fall):
            picks.append(problem.layout.top(scores, members & movable & unused, share))
            unused = unused.at[picks[-1]].set(False, mode="drop")
    return jnp.concatenate([*picks, kept])
