"""The estimators' method for short problems: SMO on all variables, with rows of K on demand.

It takes one problem, or a batch whose problems share their rows, as the pairs of classes do. The
host computes some rows of K in float64, and one compiled call optimises the variables that have
theirs. The rows of the worst other violators are added next, until none is left. So a fit computes
little more than the rows of its support vectors, and a small one makes a single call.
"""

import time
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from jaxsvm.dual import chunked, smo
from jaxsvm.dual.algorithm import RUNNING, State
from jaxsvm.dual.certificate import worst_gap
from jaxsvm.dual.feasible import ranks_in_rows
from jaxsvm.dual.problem import Budget, Problem, Status
from jaxsvm.dual.recheck import rounding_bound
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.gram.table import CHUNK, RowTable
from jaxsvm.kernels.distances import cancellation
from jaxsvm.runtime.arrays import put
from jaxsvm.runtime.ordering import pieces

_FIRST_ROWS = 128  # Of each problem. A later round may add as many, or one per support vector.
_SPARE_ROWS = 32  # A round adds so many rows that nearly violate, which often saves the next.
# The nanoseconds that all rounds take in Python: a fixed part, and a part for each variable.
_ROUNDS_COST, _VARIABLE_COST = 4e6, 200


class Packing(NamedTuple):
    """The place of each variable in the (problems, length) arrays of the compiled program.

    The table's columns are cut into tiles, and a problem gets a chunk of places for each tile in
    which it has a row. A row's second variable, as in regression, lies in a second such chunk.
    """

    rows: HostRows  # Those of the table.
    used: np.ndarray  # (problems, variables) A mask of the variables that are not removed.
    places: np.ndarray  # The flat place of each of those.
    tiles: np.ndarray  # (problems, chunks) The tile of each chunk.

    @classmethod
    def of(cls, problem: Problem, shared_rows: HostRows | None) -> Self | None:
        """Pack a problem, or a batch on these shared rows. Return None if it is too long."""
        rows = problem.rows if shared_rows is None else shared_rows
        n_tiles, columns = pieces(len(rows), CHUNK), np.arange(len(rows))
        if shared_rows is not None:
            columns = shared_rows.by_index(columns).take(problem.rows.index, mode="clip")
        if problem.row_map is not None:
            columns = problem.row_map + n_tiles * CHUNK * ranks_in_rows(problem)
        used = np.atleast_2d(((problem.lower != 0) | (problem.upper != 0)).T)
        owners, columns = used.nonzero()[0], np.atleast_2d(columns.T)[used]
        tiles = columns // CHUNK
        present = np.zeros((len(used), tiles.max(initial=0) + 1), bool)
        present[owners, tiles] = True
        chunks = present.cumsum(1)
        n_chunks = max(chunks.max(), 1)
        places = (owners * n_chunks + chunks[owners, tiles] - 1 - tiles) * CHUNK + columns
        tiles = (~present).argsort(1, kind="stable")[:, :n_chunks] % n_tiles
        return cls(rows, used, places, tiles) if n_chunks * CHUNK <= chunked.PLACES else None

    def packed(self, per_variable: np.ndarray) -> np.ndarray:
        """Move each variable's value to its place. The other places get 0."""
        values = np.zeros(self.tiles.size * CHUNK, per_variable.dtype)
        values[self.places] = per_variable.T.reshape(self.used.shape)[self.used]
        return values.reshape(len(self.used), -1)

    def unpacked(self, values: np.ndarray, like: np.ndarray) -> np.ndarray:
        """Undo `packed`, into the shape of `like`."""
        per_variable = np.zeros(self.used.shape)
        per_variable[self.used] = values.take(self.places)
        return per_variable.T.reshape(like.shape)

    def by_place(self, per_column: np.ndarray) -> np.ndarray:
        """Give each place the value of its column in the table."""
        return per_column.reshape(-1, CHUNK)[self.tiles].reshape(len(self.used), -1)


def solve(
    problem: Problem,
    packing: Packing,
    state: State,
    budget: Budget,
    deadline: float,
    progress: Callable[[int, float], None],
) -> tuple[State, np.ndarray]:
    """Go on from a feasible state. Return the new one, and an error bound on each row's Kβ.

    The new state has converged only if Kβ, computed from scratch, shows that within the bound.
    """
    with RowTable.of(packing.rows) as table:
        found = _rounds(problem, table, packing, state.coef, budget, deadline, progress)
    by_place = found.coef, found.k_beta, packing.by_place(table.diagonal)
    coef, k_beta, diagonal = (packing.unpacked(values, state.coef) for values in by_place)
    if problem.row_map is not None:
        k_beta, diagonal = (
            put(state.k_beta, problem.row_map, k_beta),
            table.diagonal[: len(problem.rows)],
        )
    error = rounding_bound(diagonal, problem.by_row(coef), problem.rows.by_row(cancellation))
    state = state._replace(coef=coef, k_beta=k_beta, steps=found.steps.reshape(state.steps.shape))
    gap = worst_gap(problem, state, error)
    status = np.where(gap <= budget.tol, np.int32(Status.CONVERGED), np.int32(Status.OUT_OF_STEPS))
    return state._replace(
        status=np.where(state.status == RUNNING, status, state.status), gap=gap
    ), error


def _rounds(
    problem: Problem,
    table: RowTable,
    packing: Packing,
    coef: np.ndarray,
    budget: Budget,
    deadline: float,
    progress: Callable[[int, float], None],
) -> chunked.Result:
    """Add rows and optimise, in turn."""
    vectors = problem.lower, problem.upper, coef, problem.linear
    lower, upper, coef, gradient = map(packing.packed, vectors)
    column = packing.by_place(np.arange(table.width, dtype=np.uint32))
    diagonal, ridge = packing.by_place(table.diagonal), None
    if problem.diagonal is not None:
        ridge = packing.packed(problem.diagonal)
        gradient, diagonal = gradient - ridge * coef, diagonal + ridge
    group = None if problem.group is None else packing.packed(problem.group.astype(np.int32))
    members = [None] * len(problem.totals)
    tol, left = np.atleast_1d(budget.tol / 2, budget.max_steps)

    def optimised(goal: np.ndarray, max_steps: np.ndarray, recomputes: bool) -> chunked.Result:
        """Run SMO on the variables whose rows are known. The others stay at 0."""
        hessian, known = (
            chunked.Hessian(packing.by_place(table.starts), column, ridge),
            packing.by_place(table.known),
        )
        block = smo.Block(
            hessian, diagonal, np.where(known, lower, 0), np.where(known, upper, 0), members
        )
        return chunked.optimise(
            table.entries, block, group, coef, gradient, goal, max_steps, recomputes=recomputes
        )

    # The first rows are an even sample. The golden ratio keeps it out of step with the labels.
    wanted = np.arange(len(table.rows)) * 0.618034 % 1 < _FIRST_ROWS / coef.shape[1]
    wanted = np.flatnonzero(wanted)
    steps, goal = np.zeros(len(coef), np.int32), np.maximum(tol, abs(gradient).max(1) / 10)
    cheap = _ROUNDS_COST + _VARIABLE_COST * coef.size
    if coef.any():
        table.compute(column[coef != 0] if table.cost_of_rest() > cheap else None)
        gradient = gradient - optimised(tol, steps, True).k_beta
    while True:
        complete = table.cost_of_rest() <= cheap
        table.compute(None if complete else wanted)
        cheap /= 1.5
        left = left * (time.monotonic() <= deadline)
        found = optimised(tol if complete else goal, left, complete)
        coef, gradient, steps, left = (
            found.coef,
            found.negative_gradient,
            steps + found.steps,
            left - found.steps,
        )
        progress(int(found.steps.sum()), goal.max())
        if complete:
            return found._replace(steps=steps)
        known = packing.by_place(table.known)
        excess = _excess(gradient, coef < upper, coef > lower, known, group, len(members))
        counts = (excess > goal[:, None] / 2).sum(1) * (left > 0)
        if not (counts.any() or ((goal > tol) & (left > 0)).any()):
            return optimised(tol, 0 * left, True)._replace(steps=steps)
        most = np.maximum(np.count_nonzero(coef, 1), _FIRST_ROWS // 2)
        wanted = column[
            _largest(excess, np.minimum(counts + np.minimum(counts, _SPARE_ROWS), most))
        ]
        # Solving much further than the variables without rows allow would be wasted.
        goal = np.where(counts > _SPARE_ROWS, np.maximum(tol, excess.max(1) / 10), tol)


def _excess(
    gradient: np.ndarray,
    up: np.ndarray,
    low: np.ndarray,
    known: np.ndarray,
    group: np.ndarray | None,
    n_groups: int,
) -> np.ndarray:
    """Measure how far each variable without a row violates optimality. The others get −inf.

    `up` and `low` are masks of I_up and I_low. The `known` variables set each group's multiplier.
    """
    rising, falling = np.where(up, gradient, -np.inf), np.where(low, gradient, np.inf)
    for k in range(n_groups):
        members = True if group is None else group == k
        own = known & members
        middle = (
            rising.max(1, where=own, initial=-np.inf) + falling.min(1, where=own, initial=np.inf)
        ) / 2
        shift = np.where(np.isfinite(middle), middle, 0)[:, None] * members
        rising, falling = rising - shift, falling - shift
    return np.where(known, -np.inf, np.maximum(rising, -falling))


def _largest(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Mark each problem's largest values, as many as its count, and any that tie with those."""
    least = np.sort(values, 1)[np.arange(len(values)), -counts.clip(1, values.shape[1])]
    return (values >= least[:, None]) & (values > -np.inf) & (counts > 0)[:, None]
