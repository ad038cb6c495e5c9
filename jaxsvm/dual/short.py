"""The estimators' method for short problems: the whole of K, and SMO on all variables.

It takes one problem, or a batch whose problems share their rows, as the pairs of classes do. The
host computes K in float64 from half of its entries, and one compiled call optimises the variables.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from jaxsvm.dual import chunked, smo
from jaxsvm.dual.algorithm import State
from jaxsvm.dual.certificate import rounding_bound, worst_gap
from jaxsvm.dual.feasible import ranks_in_rows
from jaxsvm.dual.problem import Budget, Problem
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.gram.table import CHUNK, table_of
from jaxsvm.kernels.distances import cancellation
from jaxsvm.runtime.arrays import pieces, put

_SMALL_CHUNK = 8  # The places in a chunk whose columns are gathered.
_GATHERING = 1.25  # How many times as long such a place takes as one of consecutive columns.
_MANY = 200  # More problems than this repay a program of their own.


class Packing(NamedTuple):
    """The place of each variable in the (problems, length) arrays of the compiled program.

    The table's columns are cut into tiles, and a problem gets a chunk of places for each tile in
    which it has a row. A row's second variable, as in regression, lies in a second such chunk.
    Many tiny problems would be nearly all padding, so their variables lie next to each other.
    """

    rows: HostRows  # The rows of the table.
    used: np.ndarray  # (problems, variables) A mask of the variables that are not removed.
    places: np.ndarray  # The flat place of each used variable.
    columns: np.ndarray  # (problems, length) The column of the table for each place.
    chunk: int = CHUNK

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
        n_chunks, ranks = max(chunks.max(), 1), used.cumsum(1)[used] - 1
        length = pieces(ranks.max(initial=0) + 1, _SMALL_CHUNK) * _SMALL_CHUNK
        if len(used) > _MANY and _GATHERING * length < n_chunks * CHUNK:
            places, listed = owners * length + ranks, np.zeros((len(used), length), np.uint32)
            listed.ravel()[places] = columns
            return cls(rows, used, places, listed, _SMALL_CHUNK)
        places = (owners * n_chunks + chunks[owners, tiles] - 1 - tiles) * CHUNK + columns
        tiles = (~present).argsort(1, kind="stable")[:, :n_chunks] % n_tiles
        columns = (CHUNK * tiles[..., None] + np.arange(CHUNK)).astype(np.uint32)
        fits = n_chunks * CHUNK <= chunked.PLACES
        return cls(rows, used, places, columns.reshape(len(used), -1)) if fits else None

    def packed(self, per_variable: np.ndarray) -> np.ndarray:
        """Move each variable's value to its place. The other places get 0."""
        values = np.zeros(self.columns.size, per_variable.dtype)
        values[self.places] = per_variable.T.reshape(self.used.shape)[self.used]
        return values.reshape(len(self.used), -1)

    def unpacked(self, values: np.ndarray, like: np.ndarray) -> np.ndarray:
        """Undo `packed`, into the shape of `like`."""
        per_variable = np.zeros(self.used.shape)
        per_variable[self.used] = values.take(self.places)
        return per_variable.T.reshape(like.shape)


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
    packed, unpacked, column = packing.packed, packing.unpacked, packing.columns
    coef, negative_gradient = packed(state.coef), packed(problem.linear)
    added = None if problem.diagonal is None else packed(problem.diagonal)
    group = None if problem.group is None else packed(problem.group.astype(np.int32))
    # Half of the tolerance is left for rounding.
    tol, max_steps = np.atleast_1d(budget.tol / 2, budget.max_steps)

    with table_of(packing.rows, deadline, column[coef != 0]) as (table, matrix):
        diagonal, row = matrix.diagonal().copy(), column.clip(max=len(matrix) - 1)
        block = smo.Block(
            chunked.Hessian(row * matrix.shape[1], column, added),
            diagonal[row] if added is None else diagonal[row] + added,
            packed(problem.lower),
            packed(problem.upper),
            [None] * len(problem.totals),
        )
        optimise = partial(chunked.optimise, table, packing.chunk, block, group, coef)
        if coef.any():
            k_beta = optimise(coef, tol, 0 * max_steps).k_beta
            negative_gradient -= k_beta if added is None else k_beta + added * coef
        max_steps = max_steps * (time.monotonic() <= deadline)
        found = optimise(negative_gradient, tol, max_steps)

    coef, k_beta = unpacked(found.coef, state.coef), unpacked(found.k_beta, state.coef)
    if problem.row_map is not None:
        k_beta = put(state.k_beta, problem.row_map, k_beta)
    if coef.ndim > 1:
        diagonal = unpacked(diagonal[row], coef)
    error = rounding_bound(diagonal, problem.by_row(coef), problem.rows.by_row(cancellation))
    state = state._replace(coef=coef, k_beta=k_beta, steps=found.steps.reshape(state.steps.shape))
    gap = worst_gap(problem, state, error)
    progress(int(found.steps.sum()), gap.max())
    return state.ended(gap, budget.tol), error
