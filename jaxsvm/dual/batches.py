"""Many long pairs of classes in one compiled program, which also computes their rows of K.

Most pairs of classes are far apart, and need a tenth of their matrix. So SMO runs on the variables
whose rows of K are known, and the rows of the worst other violators are added next, until none is
left. The rows are in float32, and the program is compiled for the kernel and the pairs' length.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.dual import loops
from jaxsvm.dual.algorithm import State, working_set
from jaxsvm.dual.certificate import rechecked_batch
from jaxsvm.dual.layout import ONE_DEVICE
from jaxsvm.dual.optimality import violating, violations
from jaxsvm.dual.problem import Budget, Problem
from jaxsvm.dual.smo import Block
from jaxsvm.gram.accelerated import Accelerated, accelerated
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows, float_dtype, take
from jaxsvm.runtime.arrays import Values, at, marked_first, matmul, padded, put
from jaxsvm.runtime.compiling import program
from jaxsvm.runtime.hardware import cpu
from jaxsvm.runtime.workers import in_shares, stop_if_abandoned

_PROBLEMS = 16  # The most problems in one compiled call.
_CALL_WORK = 2**27  # Steps times variables after which a call returns, so that Ctrl-C is heard.
_NEW_ROWS = 64  # The rows of K that are computed at a time.
_FINEST = 1e-4  # A lower tolerance needs K in float64.


class _Found(NamedTuple):
    """The result of one problem, or those of several along a first axis."""

    coef: Values
    k_beta: Values
    multipliers: Values
    steps: Values
    gap: Values
    diagonal: Values  # The diagonal of K.


class _Round(NamedTuple):
    matrix: Array  # K in the rows that are known. The other rows may hold anything.
    known: Array  # A mask. Only these variables move, and only they are in the gradient.
    coef: Array
    negative_gradient: Array  # The multipliers have been subtracted from it.
    multipliers: Array
    steps: Array
    changed: Array  # Whether the last round made progress.


def solve(
    problem: Problem,
    state: State,
    budget: Budget,
    deadline: float,
    progress: Callable[[int, float], None],
) -> tuple[State, np.ndarray]:
    """Run SMO on a feasible batch. Return the new state, and an error bound on each row's Kβ."""
    rows = accelerated(problem.rows, np.float32 if budget.tol.min() >= _FINEST else np.float64)
    assert isinstance(rows, Accelerated)
    bare = replace(problem.with_rows(None, rows.index.astype(np.uint32)), layout=ONE_DEVICE)
    given = bare, state.coef, budget.tol, budget.max_steps.astype(np.int32)

    def of_share(share: slice) -> list[_Found]:
        found, first = [], share.start
        while first < share.stop:
            stop_if_abandoned()
            some = slice(first, min(first + _PROBLEMS, share.stop))
            *own, steps = jax.tree.map(lambda a, k=some: padded(a[..., k], _PROBLEMS).T, given)
            batch = *own, steps * (time.monotonic() <= deadline)
            n, solved = _solve_some(rows.kernel, rows.padded_rows, batch, some.stop - first)
            found.append(_Found._make(np.asarray(part)[: int(n)] for part in solved))
            first += int(n)
        return found

    parts = [part for share in in_shares(of_share, len(budget.tol), np.inf) for part in share]
    found = _Found._make(np.concatenate(leaves).T for leaves in zip(*parts, strict=True))._asdict()
    diagonal = found.pop("diagonal")
    state = state._replace(**found).ended(found["gap"], budget.tol)
    progress(int(state.steps.sum()), state.gap.max())
    return rechecked_batch(problem, state, diagonal, np.finfo(rows.dtype).eps, budget.tol)


@partial(program, device=cpu)
def _solve_some(kernel: Kernel, rows: Rows, batch: tuple, n: int) -> tuple[Array, _Found]:
    """Solve up to n problems in turn, in one matrix. Return their number and their results."""
    problems, coef, tol, max_steps = batch
    size = coef.shape[1]

    def going(carried: tuple) -> Array:
        k, found, _ = carried
        return (k < n) & (found.steps.sum() < _CALL_WORK // size)

    def solve_next(carried: tuple) -> tuple:
        k, found, matrix = carried
        problem, *rest = jax.tree.map(lambda leaf: leaf[k], batch)
        matrix, own = _solve_one(matrix, problem.with_rows(kernel, take(rows, problem.rows)), *rest)
        return k + 1, jax.tree.map(lambda whole, one: whole.at[k].set(one), found, own), matrix

    blank = _Found(coef, coef, problems.totals, 0 * max_steps, tol, coef)
    first = jnp.array(0), blank, jnp.zeros((size, size), float_dtype(rows))
    return lax.while_loop(going, solve_next, first)[:2]


def _solve_one(
    matrix: Array, problem: Problem, coef: Array, tol: Array, max_steps: Array
) -> tuple[Array, _Found]:
    """Compute the rows of the worst violators, optimise all variables with rows, and repeat."""
    kernel, rows, dtype, size = problem.kernel, problem.rows, matrix.dtype, len(coef)
    diagonal = kernel.diagonal(rows).astype(dtype)

    def going(old: _Round) -> Array:
        gap = violations(problem, old.coef, old.negative_gradient).gap
        improves = (gap > tol / 2) & (old.steps < max_steps) & old.changed
        return improves | (~old.known & (old.coef != 0)).any()

    def next_round(old: _Round) -> _Round:
        found, unknown = violations(problem, old.coef, old.negative_gradient), ~old.known
        # A warm start gets the rows of its support vectors first, and takes no step before that.
        lacking, starting = unknown & violating(problem, found), unknown & (old.coef != 0)
        others = found._replace(up=found.up & unknown, low=found.low & unknown)
        new = working_set(problem, others, jnp.zeros(0, np.int32), _NEW_ROWS)
        new = jnp.where(starting.any(), marked_first(starting, _NEW_ROWS), new)
        entries = kernel.gram(take(rows, new), rows).astype(dtype)
        matrix, known = put(old.matrix, new, entries), put(old.known, new, True)
        centred = old.negative_gradient - problem.spread(found.middle)
        centred -= matmul(at(old.coef, new).astype(dtype), entries)

        # Solving much further than the variables without rows allow would be wasted.
        goal = jnp.maximum(tol / 4, found.gap / jnp.where(lacking.any(), 10, 200)).astype(dtype)
        lower, upper = (jnp.where(known, end, old.coef) for end in (problem.lower, problem.upper))
        block = Block(matrix, diagonal, lower, upper, problem.members)
        left = (max_steps - old.steps) * ~starting.any()
        coef, centred, steps = loops.on_cpu(block, old.coef, centred, goal, left)
        multipliers, changed = old.multipliers + found.middle, (lacking | starting).any()
        steps, changed = old.steps + steps, changed | (steps > 0)
        return _Round(matrix, known, coef, centred, multipliers, steps, changed)

    first = jnp.zeros(size, bool), coef, problem.linear.astype(dtype), 0 * problem.totals
    last = lax.while_loop(going, next_round, _Round(matrix, *first, 0 * max_steps, jnp.array(True)))
    k_beta = problem.linear - problem.spread(last.multipliers) - last.negative_gradient
    gap = violations(problem, last.coef, last.negative_gradient).gap.astype(float)
    found = last.coef, k_beta, last.multipliers, last.steps, gap, diagonal.astype(float)
    return last.matrix, _Found(*found)
