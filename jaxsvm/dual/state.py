"""The solver's state: all that is needed to resume it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsvm.dual.feasible import project
from jaxsvm.dual.gram import block_size
from jaxsvm.dual.problem import Problem, Status
from jaxsvm.kernels.rows import Values, count

RUNNING = -1  # the status of a state that has not ended


class State(NamedTuple):
    """Coefficients, and the field Kβ that they induce on the rows.

    Only rows that are awake have their field kept up to date. A sleeping row has the field of
    some earlier coefficients, and is brought up to date when the solver wakes all rows. Shrinking,
    a warm start and a recheck in float64 are all cases of that.
    """

    coef: Array
    field: Array
    awake: Array
    last_field: Array  # the field when all rows were last awake
    owed: Array  # the change in β since then, by row, less what the sleepers have received
    waking: Array  # whether the sleepers are being brought up to date
    effort: Array  # kernel entries evaluated since all rows were last awake
    kept: Array  # the half of the last block that stays for the next
    gap: Array
    attainable: Array  # a gap at which a round was seen to make no progress
    steps: Array
    status: Array


def start(problem: Problem, init: Array) -> State:
    """A state whose coefficients are `init` made feasible, and whose field is still to compute."""
    coef, feasible = project(problem, init)
    n, zero = count(problem.rows), jnp.zeros((), coef.dtype)
    numbers = [problem.lower, problem.upper, problem.totals]
    status = jnp.select(
        [problem.layout.sum(jnp.isnan(jnp.concatenate(numbers))) > 0, ~feasible],
        [Status.NON_FINITE, Status.INFEASIBLE],
        RUNNING,
    )
    return State(
        coef=coef,
        field=jnp.zeros(n, coef.dtype),
        awake=jnp.zeros(n, bool),
        last_field=jnp.zeros(n, coef.dtype),
        owed=problem.by_row(coef),
        waking=jnp.array(True),
        effort=zero,
        kept=jnp.full(block_size(problem) // 2, len(coef), jnp.int32),
        gap=zero + jnp.inf,
        attainable=zero,
        steps=jnp.zeros((), jnp.int32),
        status=status.astype(jnp.int32),
    )


def failed(status: Values) -> Values:
    """Whether the coefficients are no answer at all, rather than a rough one."""
    return (status == Status.INFEASIBLE.value) | (status == Status.NON_FINITE.value)


def reopen(problem: Problem, state: State, doubted: Array) -> State:
    """An ended state set running again, to compute the field of the doubted rows from scratch."""
    return state._replace(
        field=jnp.where(doubted, 0, state.field),
        awake=state.awake & ~doubted,
        owed=problem.by_row(state.coef),
        waking=jnp.array(True),
        attainable=jnp.zeros_like(state.attainable),
        status=jnp.where(failed(state.status), state.status, RUNNING),
    )
