"""The augmented Lagrangian method, with semismooth Newton steps on each subproblem.

A *subproblem* is the objective with its kinks rounded off around the present multipliers, as
`terms.py` describes. Newton steps minimise it. Then the multipliers are updated and the smoothing
is reduced, which gives the next subproblem. The multipliers also give the duality gap.

The method follows Niu, Wang, Tang, Wang and Chen (2019), A sparse semismooth Newton based augmented
Lagrangian method for large-scale support vector machines, arXiv:1910.01312.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from jaxsvm.kernels.matrix import Matrix
from jaxsvm.linear.system import Hessian, column_squares, factors_at_once, row_squares
from jaxsvm.linear.terms import Numbers, Penalty, RowTerm

_FIRST_SMOOTHING, _LEAST_SMOOTHING = 1.0, 1e-9
_SHARPENING = 4  # The smoothing is divided by this after each subproblem.
_SOLVED = 0.1  # A subproblem is solved once a step gains this share of its proximal terms, or less.
_DAMPING = 1e-10  # The relative curvature that is assumed for a weight that has none.
_ROUNDING = 1e-15  # Divided by the smoothing, this is about the rounding error of the multipliers.
_RESIDUAL = 0.05  # The share of the gradient that an inexact Newton step may leave.
_SHARP = 1e-6  # The relative error that smoothing, or a residual, may cause in a derivative.
_COPIED = 1 / 4  # Copying more than this share of the rows costs more than a product with all.
_PATIENCE = 30  # The steps that may pass without progress, once rounding errors are in sight.
_OUTLIER = 1e3  # An outlier is a row that is this many times as long as the lower quartile.
_SLOW = 1 / 4  # A subproblem is slow if it leaves more than this share of an outlier's violation.
_RELEASE = 1e3  # After a slow subproblem, the outliers' scales are divided by this.
_EPS = np.finfo(float).eps


class Iterate(NamedTuple):
    """A primal and dual point, with its duality gap."""

    weights: np.ndarray  # (columns, outputs) The intercept comes last, if there is one.
    gap: float  # The relative duality gap, which bounds the objective's excess over the optimum.
    spread: float  # The scores' deviation, in units of the margin or of a typical residual.
    alpha: np.ndarray  # (rows, outputs) The rows' multipliers.
    objective: float
    scale: float  # The objective with capped losses, of which the gap is a share.

    @classmethod
    def unjudged(cls, weights: np.ndarray, alpha: np.ndarray) -> "Iterate":
        """Make a starting point, on which any point with a known gap improves."""
        return cls(weights, np.inf, 0, alpha, np.inf, 1)


class _Subproblem(NamedTuple):
    """The smooth objective between two updates of the multipliers."""

    alpha: np.ndarray  # The proximal centre of the rows' multipliers.
    u: np.ndarray  # The proximal centre of the penalty's multipliers.
    smoothing: float
    width: Numbers  # The width over which each row's kink is rounded off.


@dataclass(frozen=True)
class LinearProblem:
    """The problem min penalty(w) + Σ cost · loss(X w). Columns past `features` have no penalty."""

    matrix: Matrix
    features: int
    costs: np.ndarray  # (rows, 1)
    loss: RowTerm
    penalty: Penalty
    row_scales: Numbers  # The first factor on the width of each row's kink: see `outlier_scales`.
    origin: np.ndarray  # What was subtracted from the user's rows.
    offset: float = 0  # What was subtracted from the user's targets.
    loss_cap: float = np.inf  # The most that one row's loss adds to an iterate's `scale`.
    row_gram: np.ndarray | None = None  # X Xᵀ without the intercept's column, if that is stored.

    def iterates(self, tol: float, start: Iterate | None = None) -> Iterator[Iterate]:
        """Yield the best point at the start and after each step, until rounding prevents progress.

        A gap within `tol` allows for rounding errors. A larger one is an estimate.
        """
        zeros = np.zeros((self.matrix.shape[1], self.loss.targets.shape[1]))
        best = start or Iterate.unjudged(zeros, np.zeros(self.loss.targets.shape))
        weights, row_scales, violations = best.weights, self.row_scales, np.array(np.inf)
        scores, smoothing = self.matrix @ weights, _FIRST_SMOOTHING
        u = self.dual_weights(best.alpha)[: self.features].clip(-1, 1)
        inner = _Subproblem(best.alpha, u, smoothing, self.loss.width(smoothing, row_scales))
        alpha, u = self._multipliers(inner, weights, scores)
        stalled, stationary = 0, False
        while stalled < _PATIENCE:
            dual_weights = self.dual_weights(alpha)
            found = self.with_gap(weights, scores, alpha, u, dual_weights, tol)
            slow = best.gap / 2 < found.gap and (stationary or best.gap < 1e-8)
            stalled, best = stalled + 1 if slow else 0, _better(best, found, tol)
            yield best
            gradient = -dual_weights
            gradient[: self.features] += u
            step = self._newton_step(inner, alpha, u, gradient)
            change, slope = self.matrix @ step, np.vdot(gradient, step)
            if best.gap > tol and -slope < _EPS * best.scale:
                # The weights have converged, so the gap may be only rounding errors in α.
                exact = self._predicted(inner, alpha, u, gradient)
                found = self.with_gap(weights, scores, exact, u, self.dual_weights(exact), tol)
                best = _better(best, found, tol)
            length = self._line_search(inner, weights, scores, step, change, slope)
            weights = weights + length * step
            # Updating an outlier's score would keep the rounding errors of its huge first values.
            scores = self.matrix @ weights if np.ndim(row_scales) else scores + length * change
            alpha, u = self._multipliers(inner, weights, scores)
            proximal = self._proximal_terms(inner, alpha, u)
            stationary = bool(max(-length * slope, proximal) < _EPS * best.scale)
            if -slope < _SOLVED * proximal or stationary:
                # The subproblem is solved. Update the multipliers, and reduce the smoothing: for
                # the outliers alone if they converge slowly, and otherwise for all rows.
                before, violations = violations, self._violations(inner, weights, alpha, row_scales)
                if np.any(violations > _SLOW * before):
                    row_scales = np.maximum(row_scales / _RELEASE, 1)
                else:
                    least = _ROUNDING / max(best.gap, _ROUNDING)
                    smoothing = max(smoothing / _SHARPENING, least, _LEAST_SMOOTHING)
                inner = _Subproblem(alpha, u, smoothing, self.loss.width(smoothing, row_scales))
                alpha, u = self._multipliers(inner, weights, scores)

    def dual_weights(self, alpha: np.ndarray) -> np.ndarray:
        """Compute Xᵀ(cost · α), which at the optimum is the penalty's gradient."""
        return self._transposed @ (self.costs * alpha)

    def objective(self, weights: np.ndarray) -> float:
        """Compute an upper bound on the objective, whatever the scores' rounding errors are."""
        scores, errors = self.matrix @ weights, self._worst_errors(weights)
        losses = np.maximum(self.loss.value(scores + errors), self.loss.value(scores - errors))
        return self.penalty.value(weights[: self.features]) + np.vdot(self.costs, losses)

    def vjp(self, point: Iterate, gradient: np.ndarray, tol: float) -> tuple[np.ndarray, float]:
        """Turn a gradient in the optimal weights into those in each row's log cost and in epsilon.

        At the optimum the penalty's gradient is Xᵀ(cost · α). Differentiating that gives Newton's
        own system, with so little smoothing that free rows and zero weights stay on their kinks. A
        gap of `tol` leaves errors of about √tol in the weights, so that residual is small enough.
        """
        alpha = point.alpha
        free, n = self.loss.free(alpha), self.features
        if not free.any():
            # No free row determines the intercept, so its derivative is taken to be 0.
            gradient = np.r_[gradient[:n], 0 * gradient[n:]]
        smoothing = _SHARP * self._squares[:n].mean() * n / len(alpha) / self.loss.unit
        sharp = _Subproblem(
            alpha, np.sign(point.weights[:n]), _SHARP, self.loss.width(smoothing, 1)
        )
        residual = np.clip(tol**0.5, _SHARP, _RESIDUAL)
        adjoint = self._newton_step(sharp, alpha, sharp.u, -gradient, residual, _EPS)
        adjoint = self.costs * (self.matrix @ adjoint)
        grad_epsilon = -np.vdot(self.loss.curvature(sharp.width) * adjoint, free * np.sign(alpha))
        return (adjoint * alpha).sum(1), grad_epsilon

    def _multipliers(
        self, inner: _Subproblem, weights: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return (
            self.loss.multipliers(scores, inner.alpha, inner.width),
            self.penalty.multipliers(weights[: self.features], inner.u, inner.smoothing),
        )

    def _proximal_terms(self, inner: _Subproblem, alpha: np.ndarray, u: np.ndarray) -> float:
        """Compute Σ width · (multiplier − its centre)², which is twice the proximal terms."""
        by_rows = (inner.width * self.costs * (alpha - inner.alpha) ** 2).sum()
        return by_rows + (self.penalty.width(inner.smoothing) * (u - inner.u) ** 2).sum()

    def _violations(
        self, inner: _Subproblem, weights: np.ndarray, alpha: np.ndarray, row_scales: Numbers
    ) -> np.ndarray:
        """Measure how far each outlier whose α still moves is from its kink, beyond rounding."""
        if not np.ndim(row_scales):
            return np.zeros(1)
        distances = inner.width * abs(alpha - inner.alpha).max(1, keepdims=True)
        return distances * (row_scales > 1) * (distances > self._score_errors(weights))

    def _predicted(
        self, inner: _Subproblem, alpha: np.ndarray, u: np.ndarray, gradient: np.ndarray
    ) -> np.ndarray:
        """Predict α after a full Newton step, in the rows where it then crosses no bound."""
        free = self.loss.free(alpha)
        change = self.matrix @ self._newton_step(inner, alpha, u, gradient, _SHARP)
        found = alpha - self.loss.curvature(inner.width) * free * self.loss.response(free, change)
        return np.where((self.loss.free(found) == free).all(1, keepdims=True), found, alpha)

    def _newton_step(
        self,
        inner: _Subproblem,
        alpha: np.ndarray,
        u: np.ndarray,
        gradient: np.ndarray,
        residual: float = _RESIDUAL,
        damping: float = _DAMPING,
    ) -> np.ndarray:
        """Solve Newton's system, to which only the rows with a free multiplier contribute."""
        free, curvature = self.loss.free(alpha), self.loss.curvature(inner.width)
        responds = np.asarray(free.any(1))
        rows: np.ndarray | slice = np.flatnonzero(responds)
        gram = self.row_gram
        if responds.mean() > _COPIED and (gram is not None or factors_at_once(self.matrix)):
            rows = slice(None)
        free, row_curvature = free[rows], (curvature * self.costs * responds[:, None])[rows]
        diagonal = np.zeros_like(gradient)
        diagonal[: self.features] = self.penalty.curvature(u, inner.smoothing)
        diagonal = np.where(diagonal > 0, diagonal, damping * np.max(curvature) * self._squares)

        def response(change: np.ndarray) -> np.ndarray:
            return row_curvature * self.loss.response(free, change)

        gram = None if gram is None else gram[rows][:, rows]
        hessian = Hessian(self.matrix[rows], row_curvature * free, response, diagonal, gram)
        return hessian.solve(-gradient, residual)

    def _line_search(
        self,
        inner: _Subproblem,
        weights: np.ndarray,
        scores: np.ndarray,
        step: np.ndarray,
        change: np.ndarray,
        first_slope: float,
    ) -> float:
        """Find a step length with a slope near 0. Slopes keep more digits than values."""
        costly_change, slopes = self.costs * change, {0.0: first_slope}

        def slope(t: float) -> float:
            if t not in slopes:
                alpha, u = self._multipliers(inner, weights + t * step, scores + t * change)
                found = np.vdot(u, step[: self.features]) - np.vdot(alpha, costly_change)
                # Aim a little short of the minimum, and take anything near that as a root.
                near = 0.1 * first_slope < found < -1e-6 * first_slope
                slopes[t] = 0 if near else found - 0.02 * first_slope
            return slopes[t]

        if not first_slope < 0:
            return 0
        return 1 if slope(1.0) <= 0 else brentq(slope, 0, 1, xtol=1e-300, rtol=1e-6, disp=False)

    def with_gap(
        self,
        weights: np.ndarray,
        scores: np.ndarray,
        alpha: np.ndarray,
        u: np.ndarray,
        dual_weights: np.ndarray,
        tol: float,
    ) -> Iterate:
        """Compute a point's duality gap. Rounding is costly to bound, so that waits for `tol`."""
        n = self.features
        coef = self.penalty.with_zeros(unrounded := weights[:n], u)
        if coef is not unrounded:
            weights = np.r_[coef, weights[n:]]
            scores = self.matrix @ weights
        penalty, losses = self.penalty.value(coef), self.loss.value(scores)
        scale = penalty + np.vdot(self.costs, np.minimum(losses, self.loss_cap)) or 1
        factor, gap = self.penalty.gap(coef, dual_weights[:n], 0)
        gap += np.vdot(self.costs, self.loss.gap(scores, factor * alpha))
        gap += self._imbalance_gap(alpha, factor * dual_weights[n:], weights[n:])
        if gap <= tol * scale:
            gap = self._certified_gap(weights, alpha, dual_weights)
        spread = (scores / np.sqrt(self.row_scales)).std(0).max() / self.loss.unit
        objective = penalty + np.vdot(self.costs, losses)
        return Iterate(weights, abs(gap) / scale, spread, alpha, objective, scale)

    def _certified_gap(
        self, weights: np.ndarray, alpha: np.ndarray, dual_weights: np.ndarray
    ) -> float:
        """Bound the duality gap on the user's own rows, with rounding errors at their worst."""
        n, sizes = self.features, self.costs * abs(alpha)
        scores, errors = self.matrix @ weights, self._worst_errors(weights)
        dual_errors = _EPS * np.sqrt(column_squares(self.matrix, sizes**2))
        shares = sizes / np.where(sizes.any(0), sizes.sum(0), 1)
        if len(imbalance := dual_weights[n:]):
            # At the support vectors' mean the optimal score is modest, wherever the origin is.
            dual_weights = dual_weights - imbalance * (self._transposed @ shares)
        factor, gap = self.penalty.gap(weights[:n], dual_weights[:n], dual_errors[:n])
        by_row = (self.loss.gap(scores + error, factor * alpha) for error in (errors, -errors))
        gap += np.vdot(self.costs, np.maximum(*by_row))
        return gap + self._imbalance_gap(alpha, factor * imbalance, (shares * scores).sum(0))

    def _imbalance_gap(
        self, alpha: np.ndarray, imbalance: np.ndarray, intercept: np.ndarray
    ) -> float:
        """Bound what the `imbalance` Σ cost · α, which a free intercept makes 0, adds to the gap.

        It counts at the worst plausible intercept. That is near the present one once the imbalance
        is less than a single row's share.
        """
        one_row = np.vdot(abs(alpha).sum(1), self.costs) / max(np.count_nonzero(alpha), 1)
        bound = (abs(intercept) + self.loss.unit) * np.minimum(abs(imbalance) / (one_row or 1), 1)
        return np.vdot(bound, abs(imbalance))

    def _score_errors(self, weights: np.ndarray) -> np.ndarray:
        """Bound the rounding error of each row's score, here or in the user's coordinates."""
        shared = abs(self.origin) @ abs(weights[: self.features]) + abs(self.offset)
        sizes = np.sqrt(row_squares(self.matrix, weights**2)) + shared
        return _EPS * sizes.max(1, keepdims=True)

    def _worst_errors(self, weights: np.ndarray) -> np.ndarray:
        """Give the scores' errors the signs that set a row's own class against the others."""
        return np.where(self.loss.targets > 0, 1, -1) * self._score_errors(weights)

    @cached_property
    def _transposed(self) -> Matrix:
        return self.matrix.T

    @cached_property
    def _squares(self) -> np.ndarray:
        return column_squares(self.matrix, self.costs / self.row_scales) + np.finfo(float).tiny


def outlier_scales(matrix: Matrix) -> Numbers:
    """Return the factors on the kinks' widths that make outliers act like rows of normal size.

    An outlier's α is usually tiny, and at the others' width it would be lost in the rounding of the
    score. Where α has to grow large after all, `iterates` reduces the factor by degrees.
    """
    norms = row_squares(matrix, np.ones((matrix.shape[1], 1)))
    limit = _OUTLIER**2 * np.quantile(norms[norms > 0], 0.25) if norms.any() else np.inf
    return np.where(norms > limit, _OUTLIER**2 * norms / limit, 1) if norms.max() > limit else 1.0


def _better(best: Iterate, found: Iterate, tol: float) -> Iterate:
    """Choose the lower gap once `tol` is met, and until then the lower objective.

    The gap of either point bounds the excess of the lower objective.
    """
    gap = min(best.gap, found.gap)
    if gap <= tol:
        return found if found.gap <= max(best.gap, _ROUNDING) else best
    return (found if found.objective <= best.objective else best)._replace(gap=gap)
