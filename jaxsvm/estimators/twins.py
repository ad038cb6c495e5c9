"""Repeated rows, solved for as one. Categorical data and resampled data have many."""

from dataclasses import replace
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxsvm.dual.problem import Problem, Solution
from jaxsvm.kernels.rows import Rows, Values, count


class Twins(NamedTuple):
    """Variables with the same row, target and group, which the objective sees only as their sum.

    So the first can stand for all, with the sum of their bounds, and the optimum stays the same.
    """

    first: np.ndarray  # for each variable, the first of its twins
    rows: np.ndarray  # the rows of those that are first

    @classmethod
    def of(cls, problem: Problem, rows: Rows) -> Self:
        n = count(rows)
        parts = jax.tree.leaves((rows, problem.linear, problem.group))
        first = _first_equal([part.reshape(n, -1) for part in parts])
        copies = len(problem.linear) // n
        variables = copies * first[:, None] + np.arange(copies)
        return cls(variables.ravel(), np.flatnonzero(first == np.arange(n)))

    @property
    def places(self) -> np.ndarray:
        return np.flatnonzero(self.first == np.arange(len(self.first)))

    def summed(self, values: np.ndarray) -> np.ndarray:
        """Pairwise, since the rounding of a running sum can make the largest nu infeasible."""
        order, sums = self.first.argsort(kind="stable"), np.zeros(len(values))
        starts = self.first[order].searchsorted(self.places)
        sums[self.places] = np.add.reduceat(values[order], starts)
        return sums

    def merged(self, problem: Problem) -> Problem:
        return replace(problem, lower=self.summed(problem.lower), upper=self.summed(problem.upper))

    def shared(self, problem: Problem, solution: Solution) -> Solution:
        """Each sum fills its twins in turn, which leaves few support vectors."""
        merged, first, left = self.merged(problem), self.first, solution.coef.copy()
        # Rounding must not leave the last twin of a bounded sum free.
        coef: Values = np.where((left == merged.upper)[first], problem.upper, problem.lower)
        for i in np.flatnonzero(merged.free(left)[first]):
            coef[i] = min(max(left[first[i]], problem.lower[i]), problem.upper[i])
            left[first[i]] -= coef[i]
        # The first twin stays the anchor, so in the derivative it moves for them all.
        return solution._replace(coef=coef)


def _first_equal(tables: list[np.ndarray]) -> np.ndarray:
    """For each row, the first that is equal in all tables. Sorting whole rows would be slow."""
    random = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        keys = sum(np.einsum("ij,j->i", table, random.random(table.shape[1])) for table in tables)
    first, kinds = np.unique(keys, return_index=True, return_inverse=True)[1:]
    first = first[kinds]
    later = np.flatnonzero(first != np.arange(len(first)))
    for table in tables:
        unlike = later[(table[later] != table[first[later]]).any(1)]
        first[unlike] = unlike
    return first
