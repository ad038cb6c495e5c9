"""SMO on many problems of one block, with rows of K computed only once their variables may move.

Most pairs of classes are far apart, and need a tenth of their matrix.
"""

import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.dual import loops
from jaxsvm.dual.algorithm import working_set
from jaxsvm.dual.layout import ONE_DEVICE
from jaxsvm.dual.optimality import violating, violations
from jaxsvm.dual.problem import Budget, Problem
from jaxsvm.dual.smo import Block
from jaxsvm.gram.accelerated import Accelerated
from jaxsvm.gram.programs import program
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows, float_dtype, take
from jaxsvm.runtime.arrays import Values, at, matmul, padded, put
from jaxsvm.runtime.devices import cpu
from jaxsvm.runtime.ordering import marked_first
from jaxsvm.runtime.workers import in_shares, stop_if_abandoned

_PLACES = 16  # The problems in one compiled call.
_CALL_WORK = 2**27  # Steps times variables, after which it starts no more, so that Ctrl-C is heard.
_NEW = 64  # The rows that are computed at a time.


class Found(NamedTuple):
    """For a batch, each has a last axis over the problems."""

    coef: Values
    k_beta: Values
    diagonal: Values  # Of K.
    levels: Values
    steps: Values
    gap: Values


_Carried = tuple[Array, Found, Array]  # The next problem, the results so far, and the matrix.


class _State(NamedTuple):
    matrix: Array  # K in the rows that are known. The others hold anything.
    known: Array  # A mask. Only these variables move, and only they are in the gradient.
    coef: Array
    negative_gradient: Array  # Less the levels.
    levels: Array
    steps: Array
    changed: Array  # Whether the last turn got anywhere.


def solve_batch(
    problem: Problem, rows: Accelerated, coef: np.ndarray, budget: Budget, deadline: float
) -> Found:
    """From feasible coefficients, on all cores. Kβ has the rounding errors of the rows' dtype."""
    bare = replace(problem.with_rows(None, rows.index.astype(np.uint32)), layout=ONE_DEVICE)
    most = np.minimum(budget.max_steps, 2 * _CALL_WORK // problem.size)
    given = bare, coef, budget.tol, most.astype(np.int32)

    def of_share(share: slice) -> list[Found]:
        found, first = [], share.start
        while first < share.stop:
            stop_if_abandoned()
            some = slice(first, min(first + _PLACES, share.stop))
            *own, steps = jax.tree.map(lambda a, some=some: padded(a[..., some], _PLACES).T, given)
            batch = *own, steps * (time.monotonic() <= deadline)
            n, solved = _solve_some(rows.kernel, rows.roomy, batch, some.stop - first)
            found.append(Found._make(np.asarray(part)[: int(n)].T for part in solved))
            first += int(n)
        return found

    parts = [part for share in in_shares(of_share, coef.shape[1], np.inf) for part in share]
    return Found._make(np.concatenate(leaves, -1) for leaves in zip(*parts, strict=True))


@partial(program, device=cpu)
def _solve_some(kernel: Kernel, table: Rows, batch: tuple, n: int) -> tuple[Array, Found]:
    """How many of the first n it solved, and their results. They take turns with one matrix."""
    problems, coef, tol, max_steps = batch
    size = coef.shape[1]

    def going(carried: _Carried) -> Array:
        k, found, _ = carried
        return (k < n) & (found.steps.sum() < _CALL_WORK // size)

    def solve(carried: _Carried) -> _Carried:
        k, found, matrix = carried
        problem, coef, tol, max_steps = jax.tree.map(lambda leaf: leaf[k], batch)
        problem = problem.with_rows(kernel, take(table, problem.rows))
        matrix, own = _solve(problem, coef, tol, max_steps, matrix)
        return k + 1, jax.tree.map(lambda all_, one: all_.at[k].set(one), found, own), matrix

    blank = Found(coef, coef, coef, problems.totals, 0 * max_steps, tol)
    first = jnp.array(0), blank, jnp.zeros((size, size), float_dtype(table))
    return lax.while_loop(going, solve, first)[:2]


def _solve(
    problem: Problem, coef: Array, tol: Array, max_steps: Array, matrix: Array
) -> tuple[Array, Found]:
    """Compute the rows of the worst violators, optimise all variables with rows, and repeat."""
    kernel, rows, dtype, size = problem.kernel, problem.rows, matrix.dtype, len(coef)
    diagonal, none = kernel.diagonal(rows).astype(dtype), jnp.zeros(0, np.int32)

    def going(state: _State) -> Array:
        gap = violations(problem, state.coef, state.negative_gradient).gap
        improves = (gap > tol / 2) & (state.steps < max_steps) & state.changed
        return improves | (~state.known & (state.coef != 0)).any()

    def turn(state: _State) -> _State:
        found, unknown = violations(problem, state.coef, state.negative_gradient), ~state.known
        lacking, starting = unknown & violating(problem, found), unknown & (state.coef != 0)
        others = found._replace(up=found.up & unknown, low=found.low & unknown)
        new = working_set(problem, others, none, _NEW)
        new = jnp.where(starting.any(), marked_first(starting, _NEW), new)
        entries = kernel.gram(take(rows, new), rows).astype(dtype)
        matrix, known = put(state.matrix, new, entries), put(state.known, new, True)
        centred = state.negative_gradient - problem.spread(found.middle)
        centred -= matmul(at(state.coef, new).astype(dtype), entries)

        # Solving much further than the variables without rows allow would be wasted.
        goal = jnp.maximum(tol / 4, found.gap / jnp.where(lacking.any(), 10, 200)).astype(dtype)
        left = (max_steps - state.steps) * ~starting.any()
        lower, upper = (jnp.where(known, end, state.coef) for end in (problem.lower, problem.upper))
        block = Block(matrix, diagonal, lower, upper, problem.members)
        coef, centred, steps = loops.for_estimators(block, state.coef, centred, goal, left)
        changed = (steps > 0) | (lacking | starting).any()
        levels = state.levels + found.middle
        return _State(matrix, known, coef, centred, levels, state.steps + steps, changed)

    first = jnp.zeros(size, bool), coef, problem.linear.astype(dtype), 0 * problem.totals
    last = lax.while_loop(going, turn, _State(matrix, *first, 0 * max_steps, jnp.array(True)))
    k_beta = problem.linear - problem.spread(last.levels) - last.negative_gradient
    gap = violations(problem, last.coef, last.negative_gradient).gap.astype(float)
    return last.matrix, Found(
        last.coef, k_beta, diagonal.astype(float), last.levels, last.steps, gap
    )
