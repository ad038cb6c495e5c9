"""The linear kernel as K = ZZᵀ, for which the solver keeps w = Zᵀβ itself.

With unscaled columns the terms of Kβ are many orders of magnitude larger than their sum, and even
the last digit of β can spoil f. But f = Zw has no such cancellation, and a Newton system in w does
not feel the scales of the columns. It has a row for each feature, however many variables are free.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxsvm.dual.newton import Direction
from jaxsvm.dual.problem import Problem
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.kernels.vectors import squares
from jaxsvm.runtime.arrays import Values, matmul

_MOST_FEATURES = 1024
_SUM_ROUNDING = 4  # In units of eps, the error of a long sum beside the sizes of its terms.


def are_few(features: Values | None, n_rows: float) -> bool:
    """Whether there is a matrix of features, whose system is no larger than that of the rows."""
    if features is None or isinstance(features, SparseRows):
        return False
    return 0 < features.shape[1] <= min(n_rows, _MOST_FEATURES)


@dataclass(frozen=True)
class FeatureSpace:
    """f = Z · weights."""

    problem: Problem
    features: Values  # Z, with a row for each row of the problem. On the host it may be sparse.
    sizes: Values  # |Z|
    diagonal: Values  # k(row, row) for each row.

    @classmethod
    def of(cls, problem: Problem, features: Values) -> Self:
        return cls(problem, features, abs(features), squares(features))

    @property
    def width(self) -> int:
        return self.features.shape[1]

    @property
    def eps(self) -> float:
        return float(np.finfo(self.diagonal.dtype).eps)

    @property
    def rounding(self) -> float:
        """That of βᵀKβ, as if it came from the entries of K. It is the square of the error in w."""
        return (64 * self.eps) ** 2

    def weights_of(self, coef: Values) -> Values:
        return self._total(matmul(self.problem.by_row(coef), self.features))

    def times(self, weights: Values) -> Values:
        return matmul(self.features, weights)

    def doubt(self, weights: Values, coef: Values) -> Values:
        """For each row, how far f may be from Kβ, beyond what the last digits of Z could cause."""
        terms = self._total(matmul(abs(self.problem.by_row(coef)), self.sizes)) + abs(weights)
        excess = abs(weights - self.weights_of(coef)) - _SUM_ROUNDING * self.eps * terms
        return matmul(self.sizes, self.problem.xp.maximum(excess, 0))

    def noise(self, weights: Values) -> Values:
        """For each row, the rounding error of f."""
        return self.eps * matmul(self.sizes, abs(weights))

    def direction(
        self, weights: Values, coef: Values, responses: Values, excess: Values, damping: Values
    ) -> Direction:
        problem, layout, xp, n = self.problem, self.problem.layout, self.problem.xp, len(weights)
        by_row = problem.by_row(xp.concatenate([coef[None], problem.members * responses]).T)
        sums = self._total(matmul(by_row.T, self.features))
        gram = layout.weighted_gram(self.features, problem.by_row(responses))
        gram = self._total(gram) + xp.eye(n, dtype=gram.dtype)
        corner = xp.diag(problem.sums(responses) + damping)
        hessian = xp.block([[gram, sums[1:].T], [sums[1:], corner]])
        # Where few variables are free, rounding may hide the identity beside their large rows.
        hessian += 4 * len(hessian) ** 0.5 * self.eps * xp.diag(hessian.diagonal())
        downhill = xp.concatenate([sums[0] - weights, excess])
        step = layout.agreed(layout.solve_positive(hessian, downhill[:, None])[:, 0])
        values = problem.by_variable(self.times(step[:n])) + problem.spread(step[n:])
        squared_norm = matmul(step[:n], step[:n])
        return Direction(step[:n], step[n:], values, squared_norm, matmul(downhill, step))

    def _total(self, own: Values) -> Values:
        """The sum over all devices."""
        return self.problem.layout.sum(own[None])
