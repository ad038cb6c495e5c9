"""One round of the solver: choose a block of the worst violators, and optimise it."""

import jax.numpy as jnp
from jax import Array

from jaxsvm.dual.gram import BLOCK, Gram, block_size, fits_one_block
from jaxsvm.dual.layout import Layout
from jaxsvm.dual.optimality import Violations, violations
from jaxsvm.dual.pairs import Block, ascend_pairs
from jaxsvm.dual.problem import Budget, Problem
from jaxsvm.dual.state import State

_STEPS_PER_ROUND = 20 * BLOCK


def improve_block(
    problem: Problem, gram: Gram, state: State, budget: Budget
) -> tuple[State, Array, Array]:
    """The state with better coefficients, and the rows and changes that its field still lacks."""
    layout = gram.layout
    found = violations(problem, state, layout)
    # Measured from the middle, the ascent keeps its digits in float32 however small the gap.
    centred = found.ascent - problem.spread(found.middle)
    index = _working_set(problem, found, centred, state.kept, layout)
    rows = index if problem.row_map is None else layout.get(problem.row_map, index, len(state.owed))

    lower, upper, coef, members = (
        layout.get(values, index)
        for values in (problem.lower, problem.upper, state.coef, problem.members)
    )
    movable = found.can_rise | found.can_fall
    ascent = layout.get(jnp.where(movable, centred, 0), index)
    # Solving a block much further than the rest of the problem is wasted. One that holds all that
    # can move stops only to be centred again, and a few steps past `tol` settle which rows are
    # free, on which the derivative depends.
    holds_all = layout.get(movable, index).sum() == layout.sum(movable)
    tol = jnp.where(
        holds_all,
        jnp.maximum(budget.tol / 10, found.gap / 200),
        jnp.maximum(budget.tol / 2, found.gap / 5),
    )
    max_steps = jnp.minimum(_STEPS_PER_ROUND, budget.max_steps - state.steps)

    def optimise(hessian: Array) -> tuple[Array, Array, Array]:
        if problem.diagonal is not None:
            hessian += jnp.diag(layout.get(problem.diagonal, index).astype(hessian.dtype))
        return ascend_pairs(Block(hessian, lower, upper, members), coef, ascent, tol, max_steps)

    new_coef, steps, progressed = gram.on_block(rows, optimise)
    state = state._replace(
        coef=layout.put(state.coef, index, new_coef),
        steps=state.steps + steps,
        attainable=jnp.where(progressed, state.attainable, found.gap),
    )
    if not fits_one_block(problem):
        free = (lower < new_coef) & (new_coef < upper)
        state = state._replace(kept=index[jnp.argsort(~free, stable=True)[: len(state.kept)]])
    return state, rows.astype(index.dtype), new_coef - coef


def _working_set(
    problem: Problem, found: Violations, centred: Array, kept: Array, layout: Layout
) -> Array:
    """Half of the last block, which stops zigzags, and the worst other violators of each group."""
    n = len(centred)
    if fits_one_block(problem):
        index = jnp.arange(block_size(problem), dtype=jnp.int32)
        return jnp.where(layout.get(problem.live, index), index, n)

    kept = jnp.where(layout.get(found.can_rise | found.can_fall, kept), kept, n)
    share = (block_size(problem) - len(kept)) // (2 * len(problem.totals))
    unused, picks = layout.put(jnp.ones(n, bool), kept, False), []
    for members in problem.members:
        for scores, movable in (centred, found.can_rise), (-centred, found.can_fall):
            picks.append(layout.top(scores, members & movable & unused, share))
            unused = layout.put(unused, picks[-1], False)
    return jnp.concatenate([*picks, kept])
