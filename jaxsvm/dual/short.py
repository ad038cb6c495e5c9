"""The estimators' method for short problems: SMO on all variables, with rows of K on demand.

It takes one problem, or a batch whose problems share their rows, as the pairs of classes do. The
host computes some rows of K in float64, and one compiled call optimises the variables whose rows
are known. The next round adds the rows of the worst other violators, until none is left. So a fit
computes little more than the rows of its support vectors, and a small fit makes a single call.
"""

import time
from collections.abc import Callable
from itertools import count
from typing import NamedTuple, Self

import numpy as np

from jaxsvm.dual import chunked, smo
from jaxsvm.dual.algorithm import RUNNING, State
from jaxsvm.dual.certificate import rounding_bound, worst_gap
from jaxsvm.dual.feasible import ranks_in_rows
from jaxsvm.dual.problem import Budget, Problem, Status
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.gram.table import CHUNK, RowTable
from jaxsvm.kernels.distances import cancellation
from jaxsvm.runtime.arrays import pieces, put

_FIRST_ROWS = 128  # About how many rows of K each problem starts with.
_SPARE_ROWS = 32  # A round adds this many rows that nearly violate, which often saves a round.
_USUAL_SHARE = 0.25  # The share of the rows that a fit is expected to need, before it starts.
# The nanoseconds that all rounds take in Python: a fixed part, and a part for each variable.
_ROUNDS_COST, _VARIABLE_COST = 2.5e6, 200


class Packing(NamedTuple):
    """The place of each variable in the (problems, length) arrays of the compiled program.

    The table's columns are cut into tiles, and a problem gets a chunk of places for each tile in
    which it has a row. A row's second variable, as in regression, lies in a second such chunk.
    """

    rows: HostRows  # The rows of the table.
    used: np.ndarray  # (problems, variables) A mask of the variables that are not removed.
    places: np.ndarray  # The flat place of each used variable.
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
    """Run SMO from a feasible state. Return the new state, and an error bound on each row's Kβ.

    The state counts as converged only if Kβ, computed from scratch, gives a gap within `tol`
    despite that error.
    """
    with RowTable.of(packing.rows) as table:
        rounds = _Rounds(problem, packing, table, state.coef, budget)
        k_beta = packing.unpacked(rounds.run(deadline, progress), state.coef)
    coef, diagonal = packing.unpacked(rounds.coef, state.coef), table.diagonal[: len(packing.rows)]
    if problem.row_map is not None:
        k_beta = put(state.k_beta, problem.row_map, k_beta)
    if coef.ndim > 1:
        diagonal = packing.unpacked(packing.by_place(table.diagonal), coef)
    error = rounding_bound(diagonal, problem.by_row(coef), problem.rows.by_row(cancellation))
    state = state._replace(coef=coef, k_beta=k_beta, steps=rounds.steps.reshape(state.steps.shape))
    gap = worst_gap(problem, state, error)
    status = np.where(gap <= budget.tol, np.int32(Status.CONVERGED), np.int32(Status.OUT_OF_STEPS))
    status = np.where(state.status == RUNNING, status, state.status)
    return state._replace(status=status, gap=gap), error


class _Rounds:
    """The packed problems, solved in rounds that add rows of K and then run SMO."""

    def __init__(
        self, problem: Problem, packing: Packing, table: RowTable, coef: np.ndarray, budget: Budget
    ) -> None:
        self.packing, self.table, packed = packing, table, packing.packed
        self.lower, self.upper = packed(problem.lower), packed(problem.upper)
        self.coef, self.negative_gradient = packed(coef), packed(problem.linear)
        self.column = packing.by_place(np.arange(table.width, dtype=np.uint32))
        self.diagonal, self.added = packing.by_place(table.diagonal), None
        if problem.diagonal is not None:
            self.added = packed(problem.diagonal)
            self.diagonal += self.added
            self.negative_gradient -= self.added * self.coef
        self.group = None if problem.group is None else packed(problem.group.astype(np.int32))
        self.n_groups = len(problem.totals)
        # Half of the tolerance is left for the variables without rows, and for rounding.
        self.tol, self.max_steps = np.atleast_1d(budget.tol / 2, budget.max_steps)
        self.steps = np.zeros(len(self.coef), np.int32)

    def run(self, deadline: float, progress: Callable[[int, float], None]) -> np.ndarray:
        """Take rounds until no variable violates optimality, and return Kβ."""
        table, n, tol = self.table, len(self.table.rows), self.tol
        support = self.column[self.coef != 0]
        complete = self._completes(max(_USUAL_SHARE * n, len(np.unique(support))))
        if not complete:
            # The first rows are a sample, which the golden ratio keeps out of step with the labels.
            sample = np.arange(n) * 0.618034 % 1 < _FIRST_ROWS / self.coef.shape[1]
            table.compute(np.r_[support, np.flatnonzero(sample)])
        if len(support):
            k_beta = self._optimise(tol, steps=False, recomputes=True)
            self.negative_gradient = self.negative_gradient - k_beta
        goal = np.maximum(tol, abs(self.negative_gradient).max(1) / 10)
        for number in count():
            before, in_time = self.steps.sum(), time.monotonic() <= deadline
            k_beta = self._optimise(tol if complete else goal, in_time, recomputes=complete)
            progress(int(self.steps.sum() - before), goal.max())
            if complete:
                break
            excess, running = self._excess(), in_time & (self.steps < self.max_steps)
            violating = (excess > goal[:, None] / 2) & running[:, None]
            if not (violating.any() or (running & (goal > tol)).any()):
                return self._optimise(tol, steps=False, recomputes=True)
            # About as many rows are needed in the end as violate after the first round.
            foresees = number == 0 and deadline == np.inf
            complete = foresees and self._completes(len(np.unique(self.column[violating])))
            counts = violating.sum(1)
            most = np.maximum(np.count_nonzero(self.coef, 1), _FIRST_ROWS // 2)
            table.compute(
                self.column[
                    _largest(excess, np.minimum(counts + np.minimum(counts, _SPARE_ROWS), most))
                ]
            )
            # Solving much further than the variables without rows allow would be wasted.
            goal = np.where(counts > _SPARE_ROWS, np.maximum(tol, excess.max(1) / 10), tol)
        return k_beta

    def _completes(self, n_needed: float) -> bool:
        """Compute all of K if that is quicker than rounds for `n_needed` rows. Tell if it was."""
        if pays := self.table.time_saved(n_needed) < _ROUNDS_COST + _VARIABLE_COST * self.coef.size:
            self.table.compute_all()
        return pays

    def _optimise(self, tol: np.ndarray, steps: bool, recomputes: bool) -> np.ndarray:
        """Take SMO steps, if asked to, on the variables whose rows are known. Return Kβ."""
        known, starts = map(self.packing.by_place, (self.table.known, self.table.starts))
        bounds = np.where(known, self.lower, 0), np.where(known, self.upper, 0)
        hessian = chunked.Hessian(starts, self.column, self.added)
        block = smo.Block(hessian, self.diagonal, *bounds, [None] * self.n_groups)
        start = self.coef, self.negative_gradient, tol, steps * (self.max_steps - self.steps)
        found = chunked.optimise(self.table.entries, block, self.group, *start, recomputes)
        self.coef, self.negative_gradient = found.coef, found.negative_gradient
        self.steps += found.steps
        return found.k_beta

    def _excess(self) -> np.ndarray:
        """Measure how far each variable without a row violates optimality. The others get −inf.

        The variables that have rows set the multiplier of each group.
        """
        rising = np.where(self.coef < self.upper, self.negative_gradient, -np.inf)
        falling = np.where(self.coef > self.lower, self.negative_gradient, np.inf)
        known = self.packing.by_place(self.table.known)
        for group in range(self.n_groups):
            members = True if self.group is None else self.group == group
            highest = np.where(known & members, rising, -np.inf).max(1)
            middle = (highest + np.where(known & members, falling, np.inf).min(1)) / 2
            shift = np.where(np.isfinite(middle), middle, 0)[:, None] * members
            rising, falling = rising - shift, falling - shift
        return np.where(known, -np.inf, np.maximum(rising, -falling))


def _largest(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Mark each problem's largest values, as many as its count, and any that tie with those."""
    least = np.sort(values, 1)[np.arange(len(values)), -counts.clip(1, values.shape[1])]
    return (values >= least[:, None]) & (values > -np.inf) & (counts > 0)[:, None]
