"""A machine's solved QPs, such as those of all pairs of classes, laid end to end.

One NumPy operation then serves them all, however many and however uneven they are.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import numpy as np
from scipy import sparse

from jaxsvm.dual.problem import Problem, Solution
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.pairs import OneAgainstOne
from jaxsvm.machines.quantile import QuantileRegressor, Quantiles
from jaxsvm.machines.stack import Stack


class SolvedQPs(NamedTuple):
    """Each array has an entry for each variable. The variables are in the order of their QPs."""

    qp: np.ndarray  # The number of the variable's QP.
    row: np.ndarray  # Its position among the training rows.
    group: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    diagonal: np.ndarray | None
    coef: np.ndarray
    margin_set: np.ndarray
    # The arguments of the statement that differ between the QPs. Each is a pair's labels or a QP's
    # quantile.
    y: np.ndarray | None
    quantile: np.ndarray | None

    @classmethod
    def of(cls, machine: Machine | Stack) -> Self:
        joined = jax.tree.map(lambda *parts: np.concatenate(parts), *_parts(machine))
        order = joined.qp.argsort(kind="stable")
        return jax.tree.map(lambda leaf: leaf[order], joined)

    @property
    def starts(self) -> np.ndarray:
        """The first variable of each QP, and then the number of variables."""
        return np.r_[0, np.bincount(self.qp).cumsum()]

    @property
    def involved(self) -> np.ndarray:
        """A mask of the variables that are not 0, or may leave 0 if the problem changes."""
        return (self.coef != 0) | self.margin_set

    def by_row(self, values: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
        """Sum each QP's values over the variables of each row, into a (rows, QPs) matrix."""
        used = values != 0
        return sparse.csr_array((values[used], (self.row[used], self.qp[used])), shape)


def _parts(machine: Machine | Stack) -> Iterator[SolvedQPs]:
    if isinstance(machine, OneAgainstOne):
        # Pairs of like size are gathered together, which needs little padding.
        members, sizes = machine.class_members(), machine.pair_sizes()
        ranks = np.frexp(sizes)[1]
        for numbers in (np.flatnonzero(ranks == rank) for rank in np.unique(ranks)):
            pair = machine.pair(members, numbers, sizes[numbers].max())
            problem = machine.pair_problem(pair, machine.kernel, None)
            found = _listed(numbers, pair.rows, problem, machine.pair_solution(pair), pair.signs)
            exists = pair.rows < len(machine.labels)
            yield jax.tree.map(lambda leaf, exists=exists: leaf[exists], found)
        return
    rows = np.arange(machine.rows.shape[0])
    for k, one in enumerate(machine.unstacked() if isinstance(machine, Quantiles) else [machine]):
        assert isinstance(one, Machine)
        quantile = one.quantile if isinstance(one, QuantileRegressor) else None
        yield _listed(k, one.problem.by_variable(rows), one.problem, one.solution, None, quantile)


def _listed(
    number: int | np.ndarray,
    rows: np.ndarray,
    problem: Problem,
    solution: Solution,
    y: np.ndarray | None,
    quantile: np.ndarray | None = None,
) -> SolvedQPs:
    group = 0 if problem.group is None else problem.group
    terms = group, problem.lower, problem.upper, problem.diagonal
    found = SolvedQPs._make((number, rows, *terms, solution.coef, solution.margin_set, y, quantile))
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, rows.shape), found)
