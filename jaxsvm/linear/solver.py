"""Linear machines solved to a tolerance, in time linear in the entries of X."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from jaxsvm.kernels.matrix import Matrix, dense, is_sparse, quickest_form
from jaxsvm.kernels.rows import bulk_origin, even_sample
from jaxsvm.linear.coordinates import CoordinateDescent
from jaxsvm.linear.newton import LinearProblem, stretches
from jaxsvm.linear.system import column_squares
from jaxsvm.linear.terms import CrammerSinger, Lasso, Loss, Margins, Penalty, Ridge, RowTerm
from jaxsvm.runtime.blas import one_blas_thread
from jaxsvm.runtime.forks import forked
from jaxsvm.runtime.workers import on_all_cores

T = TypeVar("T")

# From gradients in `coef` and `intercept`, those in each row's log cost and in epsilon.
Slopes = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, float]]

_WILD_TARGET = 100  # in median deviations from the median target
_TIGHT = 1e-12  # the `tol` of the best constant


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
        self._settings, self._features = settings, features
        if sparse.issparse(X):
            self._origin = np.zeros(features)
            self._matrix = sparse.hstack([X, sparse.csr_array(np.ones((n, ones)))], format="csr")
        else:
            self._origin = ones * bulk_origin(X, even_sample(weights))
            self._matrix = np.ones((n, features + ones))
            np.subtract(X, self._origin, out=self._matrix[:, :features])
        self._stretch = stretches(self._matrix)
        if ones and not sparse.issparse(X):
            # The mean keeps the intercept apart from w, as long as wild rows do not drag it away.
            shares = weights / np.ravel(self._stretch)
            self._origin += (shares @ self._matrix)[:features] / shares.sum()
            np.subtract(X, self._origin, out=self._matrix[:, :features])
        self._descent: CoordinateDescent | None = None
        # Coordinate descent is compiled, which would hang in a forked process.
        if is_sparse(self._matrix) and not np.ndim(self._stretch) and not forked():
            self._descent = CoordinateDescent.if_quicker(self._matrix, features, settings.l1)

    def each(self, fit: Callable[[T], LinearFit], items: Sequence[T]) -> list[LinearFit]:
        """Several fits. They run side by side where one of them would use a single core."""
        if not self._descent:
            return list(map(fit, items))
        with one_blas_thread():
            return on_all_cores(fit, items)

    def margins(
        self, loss: Loss, targets: np.ndarray, costs: np.ndarray, epsilon: float = 0
    ) -> LinearFit:
        """One score for each row, against a target of ±1 or a regression target."""
        intercept, level, unit, cap = self._settings.intercept, 0.0, 1.0, np.inf
        if loss.regression and intercept:
            if np.ptp(targets) <= 2 * epsilon:
                level = (targets.min() + targets.max()) / 2
                coef = np.zeros((1, self._features))
                return LinearFit(coef, np.array([level]), 0, 0, lambda *_: (0 * costs, 0))
            level = _median(targets, costs)
        if loss.regression and (off := targets != level).any():
            deviations = abs(targets - level)
            if not loss.squared:
                # A wild target pulls no harder than any other, so it must not set the scale.
                cap = _WILD_TARGET * _median(deviations[off], costs[off])
            unit = np.average(np.minimum(deviations, cap), weights=costs)
        term = Margins(loss, (targets - level)[:, None], epsilon, unit)
        weights, *rest = self._solve(term, costs, level, cap)
        if intercept and not loss.squared:
            weights[-1] += term.best_shift(self._matrix @ weights, costs)
        return self._fit(weights, level, *rest)

    def crammer_singer(self, one_hot: np.ndarray, costs: np.ndarray) -> LinearFit:
        weights, *rest = self._solve(CrammerSinger(one_hot), costs)
        # Only the differences between the intercepts matter.
        return self._fit(weights - weights.mean(1, keepdims=True), 0, *rest)

    def _solve(
        self, term: RowTerm, costs: np.ndarray, level: float = 0, cap: float = np.inf
    ) -> tuple[np.ndarray, float, int, Slopes]:
        l1, _, tol, max_steps, progress = self._settings
        matrix, n, costs, stretch = self._matrix, self._features, costs[:, None], self._stretch
        penalty: Penalty = Ridge()
        if l1:
            squares = column_squares(matrix, costs)[:n] / costs.sum()
            penalty = Lasso(term.unit / np.sqrt(np.where(squares > 0, squares, 1)))
        problem = LinearProblem(matrix, n, costs, term, penalty, stretch, self._origin, level, cap)
        iterates = enumerate(problem.iterates(tol))
        if max_steps and self._descent and self._descent.suits(problem):
            iterates = enumerate(self._descent.iterates(problem, tol), 1)
        for steps, best in iterates:
            weights, gap = best.weights, best.gap
            if progress:
                progress(min(steps, 1), gap)
            # With a tiny C or tiny rows, the scores move the objective too little for `tol`
            # alone to settle them.
            enough = min(tol, max(10 * tol * best.spread, 1e-13))
            if (steps and gap <= enough) or steps == max_steps:
                break
        if not gap <= tol:
            weights = min(weights, _best_constant(problem), key=problem.objective)
            gap += max(problem.objective(weights) - best.objective, 0) / best.scale

        def slopes(by_coef: np.ndarray, by_intercept: np.ndarray) -> tuple[np.ndarray, float]:
            gradient = np.c_[by_coef - np.outer(by_intercept, self._origin), by_intercept].T
            return problem.slopes(best, gradient[: len(weights)], tol)

        return weights, gap, steps, slopes

    def _fit(self, weights: np.ndarray, level: float, *rest: Any) -> LinearFit:
        coef, offset = weights[: self._features].T, weights[self._features :].sum(0)
        return LinearFit(coef, level + offset - coef @ self._origin, *rest)


def _best_constant(problem: LinearProblem) -> np.ndarray:
    """The optimal weights among those with w = 0."""
    n, outputs = problem.features, problem.loss.targets.shape[1]
    weights, ones = np.zeros((problem.matrix.shape[1], outputs)), dense(problem.matrix[:, n:])
    if ones.size:
        flat = replace(
            problem, matrix=ones, features=0, penalty=Ridge(), stretch=1.0, origin=np.zeros(0)
        )
        for found in itertools.islice(flat.iterates(_TIGHT), 200):
            weights[n:] = found.weights
            if found.gap <= _TIGHT:
                break
    return weights


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
