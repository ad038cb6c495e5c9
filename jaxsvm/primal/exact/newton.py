"""An augmented Lagrangian, minimised by semismooth Newton steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from jaxsvm.kernels.matrix import Matrix
from jaxsvm.primal.exact.system import column_squares, factors_at_once, newton_step
from jaxsvm.primal.exact.terms import Penalty, RowTerm

_FIRST_BLUR, _SHARPENING, _LEAST_BLUR = 1.0, 4, 1e-9
_SETTLED = 0.1  # what a step may still gain, beside the multipliers' move, for them to be moved
_DAMPING = 1e-10  # stands for the curvature of a weight that has none
_ROUNDING = 1e-15  # over the blur, about the error in the multipliers
_RESIDUAL = 0.05  # the share of the gradient that a step may leave
_SHARP = 1e-6  # a derivative's relative error from the blur, and its residual
_MOST = 1 / 4  # of the rows: a copy of so many costs more than one product with them all
_PATIENCE = 30  # steps that may pass without progress, once rounding is in sight


class Iterate(NamedTuple):
    weights: np.ndarray  # with the intercept last, if there is one
    gap: float  # the duality gap as a share of the objective, which bounds its excess
    spread: float  # of the scores, in units of the margin or of a typical residual
    alpha: np.ndarray  # the rows' multipliers


class _Blurred(NamedTuple):
    """The smooth objective of one round."""

    alpha: np.ndarray  # the anchors of the rows' multipliers
    u: np.ndarray  # and of the penalty's
    blur: float


@dataclass(frozen=True)
class LinearProblem:
    """min penalty(w) + Σ cost · loss(X w), where columns past `features` have no penalty."""

    matrix: Matrix
    features: int
    costs: np.ndarray  # (rows, 1)
    loss: RowTerm
    penalty: Penalty

    def iterates(self) -> Iterator[Iterate]:
        """The best point at the start and after each step, until rounding prevents progress."""
        scores = np.zeros(self.loss.targets.shape)
        weights = np.zeros((self.matrix.shape[1], self.loss.targets.shape[1]))
        blurred = _Blurred(np.zeros_like(scores), weights[: self.features], _FIRST_BLUR)
        alpha, u = self._multipliers(blurred, weights, scores)
        pull = self._transposed @ (self.costs * alpha)
        best, stalled = Iterate(weights, np.inf, 0, alpha), 0
        while stalled < _PATIENCE:
            found = self._certified(weights, scores, alpha, u, pull)
            stalled = stalled + 1 if best.gap / 2 < found.gap and best.gap < 1e-8 else 0
            best = found if found.gap <= max(best.gap, _ROUNDING) else best
            yield best
            gradient = -pull
            gradient[: self.features] += u
            step = self._newton_step(blurred.blur, alpha, u, gradient)
            change, slope = self.matrix @ step, np.vdot(gradient, step)
            length = self._line_search(blurred, weights, scores, step, change, slope)
            weights, scores = weights + length * step, scores + length * change
            alpha, u = self._multipliers(blurred, weights, scores)
            if -slope < _SETTLED * self._moved(blurred, alpha, u):
                least = np.clip(_ROUNDING / max(best.gap, _ROUNDING), _LEAST_BLUR, _FIRST_BLUR)
                blurred = _Blurred(alpha, u, max(blurred.blur / _SHARPENING, least))
                alpha, u = self._multipliers(blurred, weights, scores)
            pull = self._transposed @ (self.costs * alpha)

    def slopes(self, alpha: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, float]:
        """From a gradient in the optimal weights, those in each row's log cost and in epsilon.

        The ridge's optimum has w = Xᵀ(cost · α). Differentiating that gives Newton's own system,
        with a blur so slight that the free rows stay on their kinks.
        """
        free, n = self.loss.free(alpha), self.features
        if not free.any():
            # Nothing holds the intercept in place, and it is taken to stay.
            gradient = np.r_[gradient[:n], 0 * gradient[n:]]
        blur = _SHARP * self._squares[:n].mean() * n / len(alpha) / self.loss.unit
        pushes = self._newton_step(blur, alpha, gradient[:n], -gradient, _SHARP)
        pushes = self.costs * (self.matrix @ pushes)
        by_epsilon = -self.loss.curvature(blur) * np.vdot(pushes, free * np.sign(alpha))
        return (pushes * alpha).sum(1), by_epsilon

    def _multipliers(
        self, blurred: _Blurred, weights: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return (
            self.loss.multipliers(scores, blurred.alpha, blurred.blur),
            self.penalty.multipliers(weights[: self.features], blurred.u, blurred.blur),
        )

    def _moved(self, blurred: _Blurred, alpha: np.ndarray, u: np.ndarray) -> float:
        """What the multipliers are charged for leaving their anchors, twice over."""
        by_rows = self.loss.width(blurred.blur) * (self.costs * (alpha - blurred.alpha) ** 2).sum()
        return by_rows + (self.penalty.width(blurred.blur) * (u - blurred.u) ** 2).sum()

    def _newton_step(
        self,
        blur: float,
        alpha: np.ndarray,
        u: np.ndarray,
        gradient: np.ndarray,
        residual: float = _RESIDUAL,
    ) -> np.ndarray:
        free, curvature = self.loss.free(alpha), self.loss.curvature(blur)
        responds = np.asarray(free.any(1))
        rows: np.ndarray | slice = np.flatnonzero(responds)
        if responds.mean() > _MOST and factors_at_once(self.matrix):
            rows = slice(None)
        free, heights = free[rows], curvature * (self.costs * responds[:, None])[rows]
        diagonal = np.zeros_like(gradient)
        diagonal[: self.features] = self.penalty.curvature(u, blur)
        diagonal = np.where(diagonal > 0, diagonal, _DAMPING * curvature * self._squares)

        def response(change: np.ndarray) -> np.ndarray:
            return heights * self.loss.response(free, change)

        return newton_step(
            self.matrix[rows], heights * free, response, diagonal, gradient, residual
        )

    def _line_search(
        self,
        blurred: _Blurred,
        weights: np.ndarray,
        scores: np.ndarray,
        step: np.ndarray,
        change: np.ndarray,
        first_slope: float,
    ) -> float:
        """A length at which the slope has nearly vanished. Slopes keep more digits than values."""
        costly_change, slopes = self.costs * change, {0.0: first_slope}

        def slope(t: float) -> float:
            if t not in slopes:
                alpha, u = self._multipliers(blurred, weights + t * step, scores + t * change)
                found = np.vdot(u, step[: self.features]) - np.vdot(alpha, costly_change)
                # Aim a little short of the minimum, and take anything near that as a root.
                near = 0.1 * first_slope < found < -1e-6 * first_slope
                slopes[t] = 0 if near else found - 0.02 * first_slope
            return slopes[t]

        if not first_slope < 0:
            return 0
        return 1 if slope(1.0) <= 0 else brentq(slope, 0, 1, xtol=1e-300, rtol=1e-6, disp=False)

    def _certified(
        self,
        weights: np.ndarray,
        scores: np.ndarray,
        alpha: np.ndarray,
        u: np.ndarray,
        pull: np.ndarray,
    ) -> Iterate:
        coef, intercept = weights[: self.features], weights[self.features :]
        rounded = self.penalty.rounded(coef, u)
        if rounded is not coef:
            weights = np.r_[rounded, intercept]
            scores = self.matrix @ weights
        primal = self.penalty.value(rounded) + np.vdot(self.costs, self.loss.value(scores))
        factor, charge = self.penalty.dual_value(pull[: self.features])
        dual = np.vdot(self.costs, self.loss.dual_value(factor * alpha)) - charge
        # A free intercept asks for Σα = 0. What is left counts at the worst plausible intercept,
        # which is near this one once less than a single row's α is left.
        left = factor * pull[self.features :]
        one_row = np.vdot(abs(alpha).sum(1), self.costs) / max(np.count_nonzero(alpha), 1)
        doubt = (abs(intercept) + self.loss.unit) * np.minimum(abs(left) / (one_row or 1), 1)
        dual -= np.vdot(intercept, left) + np.vdot(doubt, abs(left))
        spread = scores.std(0).max() / self.loss.unit
        return Iterate(weights, abs(primal - dual) / (primal or 1), spread, alpha)

    @cached_property
    def _transposed(self) -> Matrix:
        return self.matrix.T

    @cached_property
    def _squares(self) -> np.ndarray:
        return column_squares(self.matrix, self.costs) + np.finfo(float).tiny
