"""The solver driven from Python in short bursts, to a gap that holds in float64.

Between bursts Python can show progress and answer Ctrl-C. The problems come as lanes, of which
there is one unless they fit in one block, and x64 must be on. On a mesh, every array here has
a first axis over the devices.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxsvm.dual.gram import Cache, Gram, MixedGram, StoredGram, cache_for, fits_one_block, gram_of
from jaxsvm.dual.lanes import over_lanes, with_shared
from jaxsvm.dual.layout import Function, Layout
from jaxsvm.dual.optimality import solution_of
from jaxsvm.dual.probe import probed_rows, stored_gap, worst_gap
from jaxsvm.dual.problem import Budget, Problem, Solution, Status, default_max_steps
from jaxsvm.dual.sharing import SOLUTION_AXES, as_shard, axes_of, joined, parted
from jaxsvm.dual.solver import advance
from jaxsvm.dual.state import RUNNING, State, failed, reopen, start

_BURST_SECONDS = 0.25
_FIRST_WORK = 2e7  # kernel entries, before the speed is known
_RECHECKS = 2

Progress = Callable[[int, float], None]  # told the steps and the gap


def solve_in_bursts(
    problems: Problem,
    init: Any,
    tol: np.ndarray,
    max_steps: np.ndarray,
    cache_size: float,
    progress: Progress,
    deadline: float,
) -> Solution:
    """Solve each lane within its own limits, in float32 blocks as far as they go, into NumPy.

    A lane whose gap may then be past 2 × `tol` has its field recomputed, and goes on in float64.
    Past the `deadline`, on the clock of `time.monotonic`, no lane takes another step.
    """
    layout, first_steps = problems.layout, default_max_steps(problems.size) // 10
    problems, init = parted(layout, (axes_of(problems), 0), (problems, init))
    problems, gram, states, cache = _begin(layout, cache_size, problems, init)

    def run(states: State, steps: np.ndarray) -> State:
        nonlocal cache
        work = _FIRST_WORK
        while (np.asarray(states.status) == RUNNING).any():
            began = time.perf_counter()
            budget = Budget(tol, (steps * (time.monotonic() < deadline)).astype(np.int32))
            states, cache = _burst(
                layout, problems, gram, states, cache, budget=budget, work=np.float64(work)
            )
            states.status.block_until_ready()
            work *= min(8, _BURST_SECONDS / (time.perf_counter() - began))
            if steps.any():
                taken = int(np.asarray(states.steps).sum()) // layout.devices
                progress(taken, np.asarray(states.gap).max())
        return states

    def judge(states: State) -> tuple[Solution, np.ndarray]:
        """The solutions, and a bound on their gaps. A sample of rows often gives one low enough."""
        if isinstance(gram, StoredGram):
            return jax.tree.map(np.asarray, _stored_verdict(layout, problems, states, gram))
        for thorough in False, True:
            probed, probing = _probe(layout, problems, states, gram, tol=tol[0], thorough=thorough)
            found = _verdict(layout, problems, states, run(probing, 0 * max_steps), probed, gram)
            solution, worst = jax.tree.map(np.asarray, found)
            if (worst <= 2 * tol).all():
                break
        return solution, worst

    if isinstance(gram, MixedGram):
        # A problem that float32 makes wander must leave steps for float64.
        first_states = states
        states = run(states, np.minimum(max_steps, first_steps))
        gram = replace(gram, precise=np.ones(np.shape(gram.precise), bool))
        if failed(np.asarray(states.status)).any():
            states = first_states
    states = run(states, max_steps)

    for rechecks in range(_RECHECKS + 1):
        solution, worst = judge(states)
        status = solution.status
        doubted = (status == Status.CONVERGED) & ~(worst <= 2 * tol)
        again = doubted | (status == Status.OUT_OF_STEPS) & (rechecks == 0)
        if rechecks == _RECHECKS or not again.any() or time.monotonic() > deadline:
            break
        all_rows = again[..., None] | np.zeros(states.field.shape, bool)
        states = run(_reopen(layout, problems, states, all_rows), max_steps)

    solution = solution._replace(
        status=np.where(doubted, np.int32(Status.OUT_OF_STEPS), status),
        gap=np.where(doubted, worst, solution.gap),
    )
    return joined(layout, SOLUTION_AXES, solution)


def _on_each_device(function: Function) -> Function:
    """The function, with a layout for its first argument."""

    def mapped(layout: Layout, *own: Any, **common: Any) -> Any:
        return layout.each(function)(*own, **common)

    return mapped


@partial(jax.jit, static_argnames="cache_size")
def _begin(layout: Layout, cache_size: float, problems: Problem, init: Array) -> Any:
    return layout.each(partial(_first_state, cache_size))(problems, init)


def _first_state(
    cache_size: float, problems: Problem, init: Array
) -> tuple[Problem, Gram, State, Cache]:
    """The problems come back too, as the quickest way to put them on the device.

    From here on only the Gram matrix needs the kernel and the rows, so its diagonal stands in for
    them. That spares a copy, and lets all problems of one block share their other programs.
    """
    problems = as_shard(problems, jax.tree.leaves(problems.rows)[0].shape[1])
    if fits_one_block(problems):
        gram = over_lanes(gram_of, problems)
    else:
        rows = jax.tree.map(itemgetter(0), problems.rows)
        gram = gram_of(replace(problems, rows=rows), mixed=True)
    problems = with_shared(problems, None, gram.diagonal.reshape(len(init), -1))
    return problems, gram, over_lanes(start, problems, init), cache_for(gram, cache_size)


@partial(jax.jit, donate_argnums=4)
@_on_each_device
def _burst(
    problems: Problem, gram: Gram, states: State, cache: Cache, budget: Budget, work: Array
) -> tuple[State, Cache]:
    def advance_lane(shared: tuple[Cache, Array], lane: tuple[Any, ...]) -> tuple[Any, State]:
        (cache, work), (problem, state, stored, budget) = shared, lane
        state, cache, work = advance(problem, stored or gram, state, cache, budget, work)
        return (cache, work), state

    stored = gram if isinstance(gram, StoredGram) else None
    (cache, _), states = lax.scan(advance_lane, (cache, work), (problems, states, stored, budget))
    return states, cache


@jax.jit
@_on_each_device
def _probe(
    problems: Problem, states: State, gram: MixedGram, tol: Array, thorough: Array
) -> tuple[Array, State]:
    choose = partial(probed_rows, gram=gram, tol=tol, thorough=thorough)
    probed = over_lanes(choose, problems, states)
    return probed, over_lanes(reopen, problems, states, probed)


@jax.jit
@_on_each_device
def _verdict(
    problems: Problem, states: State, fresh: State, probed: Array, gram: Gram
) -> tuple[Solution, Array]:
    worst = over_lanes(partial(worst_gap, gram=gram), problems, states, fresh, probed)
    return over_lanes(solution_of, problems, states), worst


@jax.jit
@_on_each_device
def _stored_verdict(problems: Problem, states: State, gram: StoredGram) -> tuple[Solution, Array]:
    worst = over_lanes(stored_gap, problems, states, gram)
    return over_lanes(solution_of, problems, states), worst


_reopen = jax.jit(_on_each_device(partial(over_lanes, reopen)))
