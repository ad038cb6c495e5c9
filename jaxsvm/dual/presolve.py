"""A smaller problem with the same optimum: without removed variables, and with duplicates merged.

Categorical data and resampled data have many duplicate rows.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from jaxsvm.dual.problem import Problem, Solution
from jaxsvm.kernels.matrix import Matrix, is_sparse, row_sums
from jaxsvm.kernels.rows import take

_COMPARED = 2**16  # The entries of duplicate rows that are compared at a time.


class Presolve(NamedTuple):
    """The map from a problem's variables to those of its smaller, equivalent problem.

    Variables that differ only in the size of their bounds affect the QP only through their sum. So
    the first can stand for all, with the sum of their bounds. A variable is never merged if it has
    a term on the diagonal, or if its bounds exclude 0.
    """

    kept: np.ndarray  # The variables of the smaller problem.
    used: np.ndarray  # The variables that are not removed.
    place: np.ndarray  # For each used variable, its position in the smaller problem.
    rows: np.ndarray  # The row of each kept variable.

    @classmethod
    def of(cls, problem: Problem, row_ids: np.ndarray) -> Self:
        """Find the variables to drop and to merge. Rows with equal `row_ids` are duplicates."""
        removed = (problem.lower == 0) & (problem.upper == 0)
        used = np.flatnonzero(~removed) if not removed.all() else np.arange(1)
        rows = used if problem.row_map is None else problem.row_map[used]
        _, first_rows, inverse = np.unique(row_ids, return_index=True, return_inverse=True)
        if len(first_rows) == len(row_ids):
            return cls(used, used, np.arange(len(used)), rows)
        rows, own = first_rows[inverse[rows]], problem.take(used)
        apart = (own.lower > 0) | (own.upper < 0) | (own.diagonal is not None and own.diagonal != 0)
        apart = np.where(apart, used, -1) if apart.any() else None
        traits = rows, own.linear, own.lower == 0, own.upper == 0, own.group, apart
        first = first_equal(np.column_stack([trait for trait in traits if trait is not None]))
        is_first = first == np.arange(len(used))
        return cls(used[is_first], used, (is_first.cumsum() - 1)[first], rows[is_first])

    def summed(self, values: np.ndarray) -> np.ndarray:
        """Add up the values of the variables that are merged.

        The sums are pairwise, since the rounding of a running sum can make the largest nu
        infeasible.
        """
        order = self.place.argsort(kind="stable")
        starts = self.place[order].searchsorted(np.arange(len(self.kept)))
        return np.add.reduceat(values[self.used[order]], starts)

    def smaller(self, problem: Problem) -> Problem:
        rows, row_map = self.rows, None
        if problem.row_map is not None:
            rows, row_map = np.unique(rows, return_inverse=True)
        return replace(
            problem.take(self.kept),
            rows=take(problem.rows, rows),
            row_map=row_map,
            lower=self.summed(problem.lower),
            upper=self.summed(problem.upper),
        )

    def restored(self, problem: Problem, smaller: Problem, solution: Solution) -> Solution:
        """Return the whole problem's solution. Each merged β fills its duplicates in turn."""
        coef, margin_set = np.zeros(problem.size), np.zeros(problem.size, bool)
        lower, upper, left = problem.lower, problem.upper, solution.coef.copy()
        # Rounding must not leave the last duplicate of a bounded sum free.
        at_upper, free = (left == smaller.upper)[self.place], smaller.free(left)[self.place]
        coef[self.used] = np.where(at_upper, upper[self.used], lower[self.used])
        alone = np.bincount(self.place)[self.place] == 1
        coef[self.used[alone]] = left[self.place[alone]]
        for i, k in zip(self.used[free & ~alone], self.place[free & ~alone], strict=True):
            coef[i] = min(max(left[k], lower[i]), upper[i])
            left[k] -= coef[i]
        # Only the first duplicate is in the margin set, so in the derivative it moves for all.
        margin_set[self.kept] = solution.margin_set
        return solution._replace(coef=coef, margin_set=margin_set)


def first_equal(table: Matrix) -> np.ndarray:
    """Return, for each row, the index of the first row that equals it.

    Sorting whole rows would be slow, so a scalar key for each row is sorted instead.
    """
    with np.errstate(all="ignore"):
        if is_sparse(table):
            keys = row_sums(table, table.data * np.cos(table.indices))
        else:
            table = table.reshape(len(table), -1)
            keys = np.einsum("ij,j->i", table, np.cos(np.arange(table.shape[1])))
    first, inverse = np.unique(keys, return_index=True, return_inverse=True)[1:]
    first = first[inverse]
    later = np.flatnonzero(first != np.arange(len(first)))
    # Unlike rows may share a key. They are compared a few at a time, which stays in the cache.
    for some in np.array_split(later, len(later) * table.size // (len(first) * _COMPARED) + 1):
        unlike = some[(table[some] != table[first[some]]).sum(1) > 0]
        first[unlike] = unlike
    return first
