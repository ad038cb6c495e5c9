"""Linear machines solved to a tolerance, in time linear in the entries of X."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxsvm.kernels.matrix import Matrix, quickest_form
from jaxsvm.primal.exact.newton import LinearProblem
from jaxsvm.primal.exact.system import column_squares
from jaxsvm.primal.exact.terms import CrammerSinger, Lasso, Margins, Penalty, Ridge, RowTerm
from jaxsvm.primal.losses import Loss

# From gradients in `coef` and `intercept`, those in each row's log cost and in epsilon.
Slopes = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, float]]


class Settings(NamedTuple):
    l1: bool
    intercept: bool
    tol: float
    max_steps: int
    progress: Callable[[int, float], None] | None = None


class LinearFit(NamedTuple):
    coef: np.ndarray  # (outputs, features)
    intercept: np.ndarray  # (outputs,)
    gap: float  # the duality gap, as a share of the objective
    steps: int
    slopes: Slopes


class LinearSolver:
    """Solves problems that share their rows, such as one class after another against the rest."""

    def __init__(self, X: Matrix, weights: np.ndarray, settings: Settings) -> None:
        """The matrix is X less an origin, and has a last column of ones for an intercept."""
        X, (n, features), ones = quickest_form(X), X.shape, int(settings.intercept)
        self._settings, self._features, self._steps = settings, features, itertools.count()
        if sparse.issparse(X):
            self._origin = np.zeros(features)
            self._matrix = sparse.hstack([X, sparse.csr_array(np.ones((n, ones)))], format="csr")
        else:
            self._origin = ones * (weights @ X) / weights.sum()
            self._matrix = np.ones((n, features + ones))
            np.subtract(X, self._origin, out=self._matrix[:, :features])

    def margins(
        self, loss: Loss, targets: np.ndarray, costs: np.ndarray, epsilon: float = 0
    ) -> LinearFit:
        """One score for each row, against a target of ±1 or a regression target."""
        intercept, level, unit = self._settings.intercept, 0.0, 1.0
        if loss.regression and intercept:
            level = np.average(targets, weights=costs)
            if np.ptp(targets) <= 2 * epsilon:
                level = (targets.min() + targets.max()) / 2
                coef = np.zeros((1, self._features))
                return LinearFit(coef, np.array([level]), 0, 0, lambda *_: (0 * costs, 0))
        if loss.regression:
            unit = np.average(abs(targets - level), weights=costs) or 1.0
        term = Margins(loss, (targets - level)[:, None], epsilon, unit)
        weights, *rest = self._solve(term, costs)
        if intercept and not loss.squared:
            weights[-1] += term.best_shift(self._matrix @ weights, costs)
        return self._fit(weights, level, *rest)

    def crammer_singer(self, one_hot: np.ndarray, costs: np.ndarray) -> LinearFit:
        weights, *rest = self._solve(CrammerSinger(one_hot), costs)
        # Only the differences between the intercepts matter.
        return self._fit(weights - weights.mean(1, keepdims=True), 0, *rest)

    def _solve(self, term: RowTerm, costs: np.ndarray) -> tuple[np.ndarray, float, int, Slopes]:
        l1, _, tol, max_steps, progress = self._settings
        penalty: Penalty = Ridge()
        if l1:
            squares = column_squares(self._matrix, costs[:, None])[: self._features] / costs.sum()
            penalty = Lasso(term.unit / np.sqrt(np.where(squares > 0, squares, 1)))
        problem = LinearProblem(self._matrix, self._features, costs[:, None], term, penalty)
        for steps, (weights, gap, spread, alpha) in enumerate(problem.iterates()):  # noqa: B007
            if progress:
                progress(next(self._steps), gap)
            # With a tiny C or tiny rows, the scores move the objective too little for `tol`
            # alone to settle them.
            enough = min(tol, max(10 * tol * spread, 1e-13))
            if (steps and gap <= enough) or steps == max_steps:
                break

        def slopes(by_coef: np.ndarray, by_intercept: np.ndarray) -> tuple[np.ndarray, float]:
            gradient = np.c_[by_coef - np.outer(by_intercept, self._origin), by_intercept].T
            return problem.slopes(alpha, gradient[: len(weights)])

        return weights, gap, steps, slopes

    def _fit(self, weights: np.ndarray, level: float, *rest: Any) -> LinearFit:
        coef, offset = weights[: self._features].T, weights[self._features :].sum(0)
        return LinearFit(coef, level + offset - coef @ self._origin, *rest)
