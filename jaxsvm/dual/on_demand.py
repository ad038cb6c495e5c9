"""SMO on many problems of one block, with rows of K computed only once their variables may move.

Most pairs of classes are far apart, and need a tenth of their matrix.
"""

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
from jaxsvm.dual.problem import Problem
from jaxsvm.dual.smo import Block
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.accelerated import Accelerated
from jaxsvm.kernels.ordering import marked_first
from jaxsvm.kernels.programs import program
from jaxsvm.kernels.rows import Rows, float_dtype, take
from jaxsvm.runtime.arrays import Values, at, matmul, padded, put
from jaxsvm.runtime.devices import cpu
from jaxsvm.runtime.workers import in_shares, stop_if_abandoned

_PLACES = 16  # The problems in one compiled call.
_NEW = 64  # The rows that are computed at a time.


class Found(NamedTuple):
    """For a batch, each has a last axis over the problems."""

    coef: Values
    k_beta: Values
    diagonal: Values  # Of K.
    levels: Values
    steps: Values
    gap: Values


class _State(NamedTuple):
    matrix: Array  # K in the rows that are known. The others hold anything.
    known: Array  # A mask. Only these variables move, and only they are in the gradient.
    coef: Array
    negative_gradient: Array  # Less the levels.
    levels: Array
    steps: Array
    changed: Array  # Whether the last turn got anywhere.


def solve_batch(
    problem: Problem, rows: Accelerated, coef: np.ndarray, tol: np.ndarray, max_steps: np.ndarray
) -> Found:
    """From feasible coefficients, on all cores. Kβ has the rounding errors of the rows' dtype."""
    bare = replace(problem.with_rows(None, rows.index.astype(np.uint32)), layout=ONE_DEVICE)
    given = bare, coef, tol, max_steps.astype(np.int32)

    def of_share(share: slice) -> list[Found]:
        found = []
        for first in range(share.start, share.stop, _PLACES):
            stop_if_abandoned()
            n = min(_PLACES, share.stop - first)
            own = jax.tree.map(lambda a, k=first, n=n: padded(a[..., k : k + n], _PLACES).T, given)
            solved = _solve_some(rows.kernel, rows.roomy, own, n)
            found.append(Found._make(np.asarray(part)[:n].T for part in solved))
        return found

    parts = [part for share in in_shares(of_share, len(tol), np.inf) for part in share]
    return Found._make(np.concatenate(leaves, -1) for leaves in zip(*parts, strict=True))


@partial(program, device=cpu)
def _solve_some(kernel: Kernel, table: Rows, batch: tuple, n: int) -> Found:
    """The first n problems. They take turns with one matrix, since clearing it would be slow."""
    problems, coef, tol, max_steps = batch

    def solve(k: Array, carried: tuple[Array, Found]) -> tuple[Array, Found]:
        problem, coef, tol, max_steps = jax.tree.map(lambda leaf: leaf[k], batch)
        problem = problem.with_rows(kernel, take(table, problem.rows))
        matrix, found = _solve(problem, coef, tol, max_steps, carried[0])
        return matrix, jax.tree.map(lambda all_, own: all_.at[k].set(own), carried[1], found)

    matrix = jnp.zeros((coef.shape[1],) * 2, float_dtype(table))
    return lax.fori_loop(
        0, n, solve, (matrix, Found(coef, coef, coef, problems.totals, max_steps, tol))
    )[1]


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
        coef, centred, steps = loops.on_cpu(block, state.coef, centred, goal, left)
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
