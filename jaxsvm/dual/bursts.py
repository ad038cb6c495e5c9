"""The solver driven from Python in short bursts, to a gap that holds in float64.

Between bursts Python can show progress and answer Ctrl-C. The problems come as lanes: they share a
kernel and rows, and all their other arrays have a leading axis. x64 must be on.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.dual.gram import Cache, Gram, MixedGram, cache_for, gram_of
from jaxsvm.dual.optimality import solution_of
from jaxsvm.dual.problem import Budget, Problem, Solution, Status, default_max_steps
from jaxsvm.dual.solver import advance
from jaxsvm.dual.state import RUNNING, State, failed, reopen, start

_BURST_SECONDS = 0.25
_FIRST_WORK = 2e7  # kernel entries, before the speed is known
_RECHECKS = 2
_PROBED = 128  # rows of each of two kinds

Progress = Callable[[int, float], None]  # told the steps and the gap


def solve_in_bursts(
    problems: Problem,
    init: Any,
    tol: float,
    max_steps: int,
    cache_size: float,
    progress: Progress | None = None,
) -> Solution:
    """Solve each lane, in float32 blocks as far as they go. The result holds NumPy arrays.

    Recomputing all of the gap in float64 would cost as much as the fit. So the rounding error is
    measured on a few rows, and only a lane where it could take the gap past 2 × `tol` pays.
    """
    problems = jax.device_put(problems)
    gram, states, cache = _begin(problems, init, cache_size)

    def run(states: State, steps: int) -> State:
        nonlocal cache
        budget, work = Budget(np.float64(tol), np.int32(steps)), _FIRST_WORK
        while (np.asarray(states.status) == RUNNING).any():
            began = time.perf_counter()
            states, cache = jax.block_until_ready(
                _burst(problems, gram, states, cache, budget, np.float64(work))
            )
            work *= min(8, _BURST_SECONDS / (time.perf_counter() - began))
            if progress and steps:
                progress(
                    int(np.sum(jax.device_get(states.steps))), np.max(jax.device_get(states.gap))
                )
        return states

    if isinstance(gram, MixedGram):
        # A problem that float32 makes wander must leave steps for float64.
        first_states = states
        states = run(states, min(max_steps, default_max_steps(init.shape[1]) // 10))
        gram = replace(gram, precise=jax.device_put(np.True_))
        if failed(np.asarray(states.status)).any():
            states = first_states
    states = run(states, max_steps)

    probed = np.asarray(_probed_rows(problems, gram))
    for rechecks in range(_RECHECKS + 1):
        fresh = run(_reopen(problems, states, probed), 0)
        worst_gap = np.asarray(_worst_gap(problems, gram, states, fresh))
        status = np.asarray(states.status)
        doubted = (status == Status.CONVERGED) & ~(worst_gap <= 2 * tol)
        again = doubted | (status == Status.OUT_OF_STEPS) & (rechecks == 0)
        if rechecks == _RECHECKS or not again.any():
            break
        states = run(_reopen(problems, states, again[:, None] | np.zeros_like(probed)), max_steps)

    solution = jax.device_get(_solutions(problems, states))
    return solution._replace(
        status=np.where(doubted, np.int32(Status.OUT_OF_STEPS), status),
        gap=np.where(doubted, worst_gap, solution.gap),
    )


def over_lanes(function: Callable[..., Any], problems: Problem, *arguments: Any) -> Any:
    """function(problem, *arguments) for each lane in turn, stacked."""
    return lax.map(
        lambda lane: function(_joined(problems, lane[0]), *lane[1:]), (_own(problems), *arguments)
    )


def _own(problems: Problem) -> Problem:
    """What differs between the lanes."""
    return replace(problems, kernel=None, rows=None)  # type: ignore[arg-type]


def _joined(problems: Problem, own: Problem) -> Problem:
    return replace(own, kernel=problems.kernel, rows=problems.rows)


@partial(jax.jit, static_argnames="cache_size")
def _begin(problems: Problem, init: Array, cache_size: float) -> tuple[Gram, State, Cache]:
    gram = gram_of(problems, mixed=True)
    return gram, over_lanes(start, problems, init), cache_for(gram, cache_size)


@partial(jax.jit, donate_argnames="cache")
def _burst(
    problems: Problem, gram: Gram, states: State, cache: Cache, budget: Budget, work: Array
) -> tuple[State, Cache]:
    def advance_lane(shared: tuple[Cache, Array], lane: tuple[Problem, State]) -> tuple[Any, State]:
        (cache, work), (own, state) = shared, lane
        state, cache, work = advance(_joined(problems, own), gram, state, cache, budget, work)
        return (cache, work), state

    (cache, _), states = lax.scan(advance_lane, (cache, work), (_own(problems), states))
    return states, cache


@jax.jit
def _probed_rows(problems: Problem, gram: Gram) -> Array:
    """Evenly spaced rows, and the largest ones, whose kernel entries are rounded worst."""
    tiled = gram.exact if isinstance(gram, MixedGram) else None

    def choose(problem: Problem) -> Array:
        live = problem.by_row(problem.live)
        if tiled is None:
            return live
        floats = (leaf for leaf in jax.tree.leaves(tiled.rows) if leaf.dtype.kind == "f")
        sizes = sum(((leaf**2).reshape(len(leaf), -1).sum(1) for leaf in floats), tiled.diagonal)
        spaced = live & (jnp.cumsum(live) % (live.sum() // _PROBED + 1) == 0)
        return gram.layout.put(spaced, gram.layout.top(sizes, live, _PROBED), True)

    return over_lanes(choose, problems)


@jax.jit
def _reopen(problems: Problem, states: State, doubted: Array) -> State:
    return over_lanes(reopen, problems, states, doubted)


@jax.jit
def _worst_gap(problems: Problem, gram: Gram, states: State, fresh: State) -> Array:
    """The gap, if its two ends were each twice as wrong as the worst row that was recomputed."""
    measured = abs(fresh.field - states.field).max(1)
    # Float64 has its own rounding, which recomputing in float64 repeats instead of revealing.
    terms = over_lanes(Problem.by_row, problems, states.coef) * gram.diagonal
    unseen = jnp.finfo(terms.dtype).eps * jnp.linalg.norm(terms, axis=1)
    return states.gap + 4 * measured + unseen


@jax.jit
def _solutions(problems: Problem, states: State) -> Solution:
    return over_lanes(solution_of, problems, states)
