"""Linear machines solved to a tolerance, in time linear in the entries of X."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxsvm.kernels.matrix import Matrix, dense, is_sparse, quickest_form, without_empty_columns
from jaxsvm.kernels.rows import bulk_origin, even_sample
from jaxsvm.linear.coordinates import CoordinateDescent
from jaxsvm.linear.newton import Iterate, LinearProblem, outlier_scales
from jaxsvm.linear.starts import BATCH, ShortRows, Start
from jaxsvm.linear.system import column_squares, stored_row_gram
from jaxsvm.linear.terms import CrammerSinger, Lasso, Loss, Margins, Penalty, Ridge, RowTerm
from jaxsvm.runtime.arrays import pieces
from jaxsvm.runtime.forks import forked
from jaxsvm.runtime.workers import on_all_cores, one_blas_thread

# It turns gradients in `coef` and `intercept` into those in each row's log cost and in epsilon.
Slopes = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, float]]

_OUTLIER = 100  # An outlying target is this many median deviations from the median target.
_THREADED = 2**21  # The entries of X from which BLAS's threads gain more than they lose by waiting.
_TIGHT = 1e-12  # The `tol` to which the best constant model is found.


class Settings(NamedTuple):
    l1: bool
    intercept: bool
    tol: float
    max_steps: int
    progress: Callable[[int, float], None] | None = None


class LinearFit(NamedTuple):
    coef: np.ndarray  # (outputs, features)
    intercept: np.ndarray  # (outputs,)
    gap: float  # The duality gap, as a share of the objective.
    steps: int
    slopes: Slopes


class LinearSolver:
    """The solver for problems that share their rows, such as each class against the rest."""

    def __init__(self, X: Matrix, weights: np.ndarray, settings: Settings) -> None:
        """Centre dense rows, drop empty sparse columns, and append ones for an intercept."""
        X, self._width = quickest_form(X), X.shape[1]
        # An empty column has a weight of 0, and hashed features leave nearly all columns empty.
        self._columns: np.ndarray | slice = slice(None)
        if is_sparse(X):
            X, self._columns = without_empty_columns(X)
        (n, features), ones = X.shape, int(settings.intercept)
        self._settings, self._features = settings, features
        if sparse.issparse(X):
            self._origin = np.zeros(features)
            self._matrix = sparse.hstack([X, sparse.csr_array(np.ones((n, ones)))], format="csr")
        else:
            self._origin = ones * bulk_origin(X, even_sample(weights))
            self._matrix = np.empty((n, features + ones))
            self._matrix[:, features:] = 1
            np.subtract(X, self._origin, out=self._matrix[:, :features])
        self._row_scales = outlier_scales(self._matrix)
        if ones and not sparse.issparse(X):
            # The mean keeps the intercept apart from w, as long as outliers do not drag it away.
            shares = weights / np.ravel(self._row_scales)
            self._origin += (shares @ self._matrix)[:features] / shares.sum()
            np.subtract(X, self._origin, out=self._matrix[:, :features])
        self._row_gram = None if settings.l1 else stored_row_gram(self._matrix, features)
        plain = not (settings.l1 or np.ndim(self._row_scales))
        self._short = ShortRows.if_quicker(self._matrix, features) if plain else None
        self._descent: CoordinateDescent | None = None
        # Coordinate descent is compiled, which would hang in a forked process.
        if is_sparse(self._matrix) and not np.ndim(self._row_scales) and not forked():
            self._descent = CoordinateDescent.if_quicker(self._matrix, features, settings.l1)

    def classifiers(
        self, loss: Loss, statement: Callable[[int], tuple[np.ndarray, np.ndarray]], n: int
    ) -> list[LinearFit]:
        """Fit n classifiers. `statement(k)` gives the targets and the costs of the k-th."""

        def of_batch(numbers: np.ndarray) -> list[LinearFit]:
            targets, costs = map(np.array, zip(*map(statement, numbers), strict=True))
            return self._solve_batch(Margins(loss, targets), costs)

        size = max(BATCH // self._matrix.shape[0], 1) if self._short else 1
        batches = np.array_split(np.arange(n), pieces(n, size))
        if not (self._descent and self._descent.suits(loss)):
            return [fit for batch in batches for fit in of_batch(batch)]
        # Coordinate descent uses a single core, so its fits go side by side.
        with one_blas_thread():
            return [fit for fits in on_all_cores(of_batch, batches) for fit in fits]

    def margins(
        self, loss: Loss, targets: np.ndarray, costs: np.ndarray, epsilon: float = 0
    ) -> LinearFit:
        """Fit one score for each row to `targets`, which are ±1 unless the loss is a regressor's.

        `targets` and `costs` have the shape (rows,).
        """
        intercept, offset, unit, loss_cap = self._settings.intercept, 0.0, 1.0, np.inf
        if loss.regression and intercept:
            if np.ptp(targets) <= 2 * epsilon:
                offset = (targets.min() + targets.max()) / 2
                coef = np.zeros((1, self._width))
                return LinearFit(coef, np.array([offset]), 0, 0, lambda *_: (0 * costs, 0))
            offset = _median(targets, costs)
        if loss.regression and (off := targets != offset).any():
            deviations = abs(targets - offset)
            if not loss.squared:
                # An outlier's loss has the same slope as any other, so it must not set the scale.
                loss_cap = _OUTLIER * _median(deviations[off], costs[off])
            unit = np.average(np.minimum(deviations, loss_cap), weights=costs)
        term = Margins(loss, (targets - offset)[None], epsilon, unit)
        return self._solve_batch(term, costs[None], offset, loss_cap)[0]

    def crammer_singer(self, one_hot: np.ndarray, costs: np.ndarray) -> LinearFit:
        """Fit the scores of all classes in one problem. `one_hot` is (rows, classes)."""
        with self._blas_threads():
            weights, *rest = self._solve(CrammerSinger(one_hot), costs)
        # Only the differences between the intercepts matter.
        return self._fit(weights - weights.mean(1, keepdims=True), 0, *rest)

    def _solve_batch(
        self, batch: Margins, costs: np.ndarray, offset: float = 0, loss_cap: float = np.inf
    ) -> list[LinearFit]:
        """Solve a problem for each row of the batch's targets and of `costs`."""
        _, intercept, tol, max_steps, _ = self._settings
        fits, starts = [], list[Start | None]([None] * len(costs))
        with self._blas_threads():
            if self._short:
                starts = self._short.starts(batch, costs, tol, max_steps)
            for targets, own, start in zip(batch.targets, costs, starts, strict=True):
                term = replace(batch, targets=targets[:, None])
                weights, *rest = self._solve(term, own, offset, loss_cap, start)
                if intercept and not term.loss.squared:
                    weights[-1] += term.best_shift(self._matrix @ weights, own)
                fits.append(self._fit(weights, offset, *rest))
        return fits

    def _blas_threads(self) -> AbstractContextManager:
        return one_blas_thread() if self._matrix.size < _THREADED else nullcontext()

    def _solve(
        self,
        term: RowTerm,
        costs: np.ndarray,
        offset: float = 0,
        loss_cap: float = np.inf,
        start: Start | None = None,
    ) -> tuple[np.ndarray, float, int, Slopes]:
        """Return the weights of the centred matrix, their gap, the steps and their derivative."""
        l1, _, tol, max_steps, progress = self._settings
        matrix, n, costs = self._matrix, self._features, costs[:, None]
        penalty: Penalty = Ridge()
        if l1:
            squares = column_squares(matrix, costs)[:n] / costs.sum()
            penalty = Lasso(term.unit / np.sqrt(np.where(squares > 0, squares, 1)))
        # With several outputs, no factor gives the exact Newton step.
        row_gram = self._row_gram if isinstance(term, Margins) else None
        problem = LinearProblem(
            matrix,
            n,
            costs,
            term,
            penalty,
            self._row_scales,
            self._origin,
            offset,
            loss_cap,
            row_gram,
        )
        iterates, descent = enumerate(problem.iterates(tol)), self._descent
        if start:
            point = Iterate.unjudged(start.weights[:, None], start.alpha[:, None])
            iterates = enumerate(problem.iterates(tol, point), start.steps)
        elif max_steps and descent and isinstance(term, Margins) and descent.suits(term.loss):
            iterates = enumerate(descent.iterates(problem, tol), 1)
        shown = 0
        for steps, best in iterates:
            weights, gap = best.weights, best.gap
            if progress:
                progress(steps - shown, gap)
                shown = steps
            # With a tiny C or tiny rows, the scores move the objective too little for `tol`
            # alone to determine them.
            enough = min(tol, max(10 * tol * best.spread, 1e-13))
            if (steps and gap <= enough) or steps == max_steps:
                break
        if not gap <= tol:
            weights = min(weights, _best_constant(problem), key=problem.objective)
            gap += max(problem.objective(weights) - best.objective, 0) / best.scale

        def slopes(grad_coef: np.ndarray, grad_intercept: np.ndarray) -> tuple[np.ndarray, float]:
            grad_coef = grad_coef[:, self._columns] - np.outer(grad_intercept, self._origin)
            gradient = np.c_[grad_coef, grad_intercept].T
            return problem.vjp(best, gradient[: len(weights)], tol)

        return weights, gap, steps, slopes

    def _fit(self, weights: np.ndarray, offset: float, *rest: Any) -> LinearFit:
        """Move the weights of the centred problem back to the user's coordinates."""
        own, constant = weights[: self._features].T, weights[self._features :].sum(0)
        coef = np.zeros((len(own), self._width))
        coef[:, self._columns] = own
        return LinearFit(coef, offset + constant - own @ self._origin, *rest)


def _best_constant(problem: LinearProblem) -> np.ndarray:
    """Find the optimal weights among those with w = 0."""
    n, outputs = problem.features, problem.loss.targets.shape[1]
    weights, ones = np.zeros((problem.matrix.shape[1], outputs)), dense(problem.matrix[:, n:])
    if ones.size:
        terms = problem.costs, problem.loss, Ridge()
        flat = LinearProblem(ones, 0, *terms, 1.0, np.zeros(0), problem.offset, problem.loss_cap)
        for found in itertools.islice(flat.iterates(_TIGHT), 200):
            weights[n:] = found.weights
            if found.gap <= _TIGHT:
                break
    return weights


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
