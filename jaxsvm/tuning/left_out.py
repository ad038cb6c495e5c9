"""The leave-one-out error of a least-squares SVM, which has a closed form [1]_.

It is smooth, costs one inverse, and nearly agrees with an SVM on which kernel is good. So tuning
takes its early steps on this loss, with a sample of the rows.

References
----------
.. [1] Cawley (2006). Leave-one-out cross-validation based model selection criteria for weighted
   LS-SVMs. International Joint Conference on Neural Networks, 1661-1668.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import blas, lapack

from jaxsvm.gram.gradients import gram_with_pullback
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.precomputed import holds_precomputed

SAMPLE = 512  # Rows. The time of an inverse grows with their cube.
_TAIL = 0.005  # The share of the values at each end that may be wild.
_FEWEST = 16  # The rows that a sample takes from a rare class, if there is room.
_PERFECT = 1e-6  # A mean squared error that is as good as 0, for targets of about 1.


def tamed(values: np.ndarray) -> np.ndarray:
    """The values, clipped as far past their bulk as that is wide, so wild ones set no scale."""
    tail = min(math.ceil(_TAIL * len(values)), (len(values) - 1) // 2)
    low, high = np.sort(values)[[tail, -1 - tail]]
    reach = high - low or np.inf
    return values.clip(low - reach, high + reach)


class Examples(NamedTuple):
    """Rows with a column of standardised targets, or a column of ±1 for each class."""

    rows: Matrix
    targets: np.ndarray
    weights: np.ndarray
    codes: np.ndarray | None  # Each row's class, if there are classes.

    @classmethod
    def of(cls, rows: Matrix, y: np.ndarray, weights: np.ndarray, labelled: bool) -> Self:
        if not labelled:
            y = tamed(y)
            return cls(rows, ((y - y.mean()) / (y.std() or 1))[:, None], weights, None)
        codes = np.unique(y, return_inverse=True)[1]
        classes = np.arange(codes.max() + 1) if codes.max() > 1 else np.ones(1)
        return cls(rows, np.where(codes[:, None] == classes, 1.0, -1.0), weights, codes)

    def take(self, index: np.ndarray, kernel: Kernel | None = None) -> Self:
        """Some of the rows. Those of a precomputed kernel keep only their own columns."""
        rows = self.rows[index][:, index] if holds_precomputed(kernel) else self.rows[index]
        codes = None if self.codes is None else self.codes[index]
        return type(self)(rows, self.targets[index], self.weights[index], codes)

    def sample(self, among: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
        """The positions of some random rows, with a few of every class."""
        order = random.permutation(among)
        if self.codes is None or len(order) <= size:
            return order[:size]
        codes = self.codes[order]
        by_class, sizes = codes.argsort(kind="stable"), np.bincount(codes)
        ranks = np.empty(len(order), int)
        ranks[by_class] = np.arange(len(order)) - (sizes.cumsum() - sizes).repeat(sizes)
        return order[np.minimum(ranks, _FEWEST).argsort(kind="stable")[:size]]

    def constant_error(self) -> float:
        """The mean squared error of the best constant."""
        errors = self.targets - np.average(self.targets, 0, self.weights)
        return np.average((errors**2).sum(1), weights=self.weights)


class LeftOut(NamedTuple):
    errors: np.ndarray  # Each row's squared error had it been left out.
    rms: float  # The root of their weighted mean. It is NaN if K is indefinite.
    share: float  # That mean, over the best constant's.
    gradient: Callable[[], tuple[Kernel, float]]  # Of the share, in the kernel and in log ridge.


def left_out(kernel: Kernel, ridge: float, examples: Examples) -> LeftOut:
    """For the f that minimises ridge · ‖w‖² + Σ weight · (target − f(x))², with an intercept.

    With P the inverse of K + ridge / weight on the vectors that add up to 0, the coefficients are
    P · targets, and a row's residual is its coefficient over its entry on the diagonal of P.
    """
    rows, targets, weights, codes = examples
    gram, pull = gram_with_pullback(kernel, rows, rows)
    ridges, shares = ridge * weights.mean() / weights, weights / weights.sum()
    inverse = _constrained_inverse(gram, ridges)
    diagonal = inverse.diagonal()[:, None]
    residuals = (coef := inverse @ targets) / diagonal
    # A value beyond its class's margin is no error.
    felt = residuals if codes is None else residuals * (residuals * targets > 0)
    errors = (felt**2).sum(1)
    mean, unit = shares @ errors + _PERFECT, examples.constant_error() + _PERFECT

    def gradient() -> tuple[Kernel, float]:
        by_coef = 2 * shares[:, None] * felt / (unit * diagonal)
        scaled = inverse * np.sqrt((by_coef * felt).sum(1))
        by_gram = scaled @ scaled.T
        by_gram -= (inverse @ by_coef) @ coef.T
        return pull(by_gram), by_gram.diagonal() @ ridges

    return LeftOut(errors, mean**0.5, mean / unit, gradient)


def like_least_squares(ridge: float, rms: float) -> tuple[float, float]:
    """C and epsilon for an SVM like the least-squares one, whose coefficients are error / ridge."""
    return rms / ridge, rms / 2


def _constrained_inverse(gram: np.ndarray, ridges: np.ndarray) -> np.ndarray:
    matrix = gram.copy()
    matrix.flat[:: len(matrix) + 1] += ridges
    factor, failure = lapack.dpotrf(matrix.T, overwrite_a=True)
    if failure:
        return np.full_like(gram, np.nan)
    half = lapack.dpotri(factor, overwrite_c=True)[0]
    inverse = half + half.T
    inverse.flat[:: len(matrix) + 1] /= 2
    sums = inverse.sum(0)
    return blas.dger(-1 / sums.sum(), sums, sums, a=inverse.T, overwrite_a=True).T
