"""An augmented Lagrangian, minimised by semismooth Newton steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from jaxsvm.kernels.matrix import Matrix
from jaxsvm.linear.system import column_squares, factors_at_once, newton_step, row_squares
from jaxsvm.linear.terms import Each, Penalty, RowTerm

_FIRST_BLUR, _SHARPENING, _LEAST_BLUR = 1.0, 4, 1e-9
_SETTLED = 0.1  # what a step may still gain, beside the multipliers' move, for them to be moved
_DAMPING = 1e-10  # stands for the curvature of a weight that has none
_ROUNDING = 1e-15  # over the blur, about the error in the multipliers
_RESIDUAL = 0.05  # the share of the gradient that a step may leave
_SHARP = 1e-6  # a derivative's relative error from the blur, and its residual
_MOST = 1 / 4  # of the rows: a copy of so many costs more than one product with them all
_PATIENCE = 30  # steps that may pass without progress, once rounding is in sight
_WILD = 1e3  # A row is wild if it is so many times as long as the lower quartile of them.
_SLOW = 1 / 4  # A round is slow if more than this share of a wild row's violation outlasts it.
_RELEASE = 1e3  # After a slow round, the stretches are divided by this.
_EPS = np.finfo(float).eps


class Iterate(NamedTuple):
    weights: np.ndarray  # with the intercept last, if there is one
    gap: float  # the relative duality gap, which bounds the objective's excess
    spread: float  # of the scores, in units of the margin or of a typical residual
    alpha: np.ndarray  # the rows' multipliers
    objective: float
    scale: float  # the objective with capped losses, of which the gap is a share


class _Blurred(NamedTuple):
    """The smooth objective of one round."""

    alpha: np.ndarray  # the anchors of the rows' multipliers
    u: np.ndarray  # and of the penalty's
    blur: float
    width: Each  # of the rows' kinks


@dataclass(frozen=True)
class LinearProblem:
    """min penalty(w) + Σ cost · loss(X w), where columns past `features` have no penalty."""

    matrix: Matrix
    features: int
    costs: np.ndarray  # (rows, 1)
    loss: RowTerm
    penalty: Penalty
    stretch: Each  # The first factor on the width of each row's kink: see `stretches`.
    origin: np.ndarray  # What was taken from the user's rows.
    level: float = 0  # What was taken from the user's targets.
    cap: float = np.inf  # The most that one row's loss adds to an iterate's `scale`.

    def iterates(self, tol: float, start: Iterate | None = None) -> Iterator[Iterate]:
        """The best point at the start and after each step, until rounding prevents progress.

        A gap within `tol` allows for rounding errors. A larger one is an estimate.
        """
        zeros = np.zeros((self.matrix.shape[1], self.loss.targets.shape[1]))
        best = start or Iterate(zeros, np.inf, 0, np.zeros(self.loss.targets.shape), np.inf, 1)
        weights, stretch, violations = best.weights, self.stretch, np.array(np.inf)
        scores, u = self.matrix @ weights, self.pull(best.alpha)[: self.features].clip(-1, 1)
        blurred = _Blurred(best.alpha, u, _FIRST_BLUR, self.loss.width(_FIRST_BLUR, stretch))
        alpha, u = self._multipliers(blurred, weights, scores)
        stalled, still = 0, False
        while stalled < _PATIENCE:
            pull = self.pull(alpha)
            found = self.assessed(weights, scores, alpha, u, pull, tol)
            slow = best.gap / 2 < found.gap and (still or best.gap < 1e-8)
            stalled, best = stalled + 1 if slow else 0, _better(best, found, tol)
            yield best
            gradient = -pull
            gradient[: self.features] += u
            step = self._newton_step(blurred, alpha, u, gradient)
            change, slope = self.matrix @ step, np.vdot(gradient, step)
            if best.gap > tol and -slope < _EPS * best.scale:
                # The weights have settled, so the gap may be only the scores' rounding in α.
                exact = self._predicted(blurred, alpha, u, gradient)
                pull = self.pull(exact)
                best = _better(best, self.assessed(weights, scores, exact, u, pull, tol), tol)
            length = self._line_search(blurred, weights, scores, step, change, slope)
            weights = weights + length * step
            # A wild row's running score would keep the rounding errors of its huge first values.
            scores = self.matrix @ weights if np.ndim(stretch) else scores + length * change
            alpha, u = self._multipliers(blurred, weights, scores)
            moved = self._moved(blurred, alpha, u)
            still = bool(max(-length * slope, moved) < _EPS * best.scale)
            if -slope < _SETTLED * moved or still:
                # The round is over. The next has new anchors, and less stretch or less blur.
                blur, before = blurred.blur, violations
                violations = self._violations(blurred, weights, alpha, stretch)
                if np.any(violations > _SLOW * before):
                    stretch = np.maximum(stretch / _RELEASE, 1)
                else:
                    least = np.clip(_ROUNDING / max(best.gap, _ROUNDING), _LEAST_BLUR, _FIRST_BLUR)
                    blur = max(blur / _SHARPENING, least)
                blurred = _Blurred(alpha, u, blur, self.loss.width(blur, stretch))
                alpha, u = self._multipliers(blurred, weights, scores)

    def pull(self, alpha: np.ndarray) -> np.ndarray:
        """Xᵀ(cost · α), which at the optimum is the penalty's gradient."""
        return self._transposed @ (self.costs * alpha)

    def objective(self, weights: np.ndarray) -> float:
        """An upper bound on the objective, whatever the scores' rounding errors are."""
        scores, errors = self.matrix @ weights, self._adverse(weights)
        losses = np.maximum(self.loss.value(scores + errors), self.loss.value(scores - errors))
        return self.penalty.value(weights[: self.features]) + np.vdot(self.costs, losses)

    def slopes(self, point: Iterate, gradient: np.ndarray, tol: float) -> tuple[np.ndarray, float]:
        """From a gradient in the optimal weights, those in each row's log cost and in epsilon.

        At the optimum the penalty's gradient is Xᵀ(cost · α). Differentiating that gives Newton's
        own system, with a blur so slight that free rows and zero weights stay on their kinks. A gap
        of `tol` leaves errors of about its root in the weights, so that is residual enough.
        """
        alpha = point.alpha
        free, n = self.loss.free(alpha), self.features
        if not free.any():
            # Nothing holds the intercept in place, and it is taken to stay.
            gradient = np.r_[gradient[:n], 0 * gradient[n:]]
        blur = _SHARP * self._squares[:n].mean() * n / len(alpha) / self.loss.unit
        sharp = _Blurred(alpha, np.sign(point.weights[:n]), _SHARP, self.loss.width(blur, 1))
        residual = np.clip(tol**0.5, _SHARP, _RESIDUAL)
        pushes = self._newton_step(sharp, alpha, sharp.u, -gradient, residual, _EPS)
        pushes = self.costs * (self.matrix @ pushes)
        by_epsilon = -np.vdot(self.loss.curvature(sharp.width) * pushes, free * np.sign(alpha))
        return (pushes * alpha).sum(1), by_epsilon

    def _multipliers(
        self, blurred: _Blurred, weights: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return (
            self.loss.multipliers(scores, blurred.alpha, blurred.width),
            self.penalty.multipliers(weights[: self.features], blurred.u, blurred.blur),
        )

    def _moved(self, blurred: _Blurred, alpha: np.ndarray, u: np.ndarray) -> float:
        """What the multipliers are charged for leaving their anchors, twice over."""
        by_rows = (blurred.width * self.costs * (alpha - blurred.alpha) ** 2).sum()
        return by_rows + (self.penalty.width(blurred.blur) * (u - blurred.u) ** 2).sum()

    def _violations(
        self, blurred: _Blurred, weights: np.ndarray, alpha: np.ndarray, stretch: Each
    ) -> np.ndarray:
        """How far each stretched row is from its kink while its α moves, beyond rounding."""
        if not np.ndim(stretch):
            return np.zeros(1)
        distances = blurred.width * abs(alpha - blurred.alpha).max(1, keepdims=True)
        return distances * (stretch > 1) * (distances > self._score_errors(weights))

    def _predicted(
        self, blurred: _Blurred, alpha: np.ndarray, u: np.ndarray, gradient: np.ndarray
    ) -> np.ndarray:
        """α after a whole step, as Newton's system has it, in rows that then pass no bound."""
        free = self.loss.free(alpha)
        change = self.matrix @ self._newton_step(blurred, alpha, u, gradient, _SHARP)
        found = alpha - self.loss.curvature(blurred.width) * free * self.loss.response(free, change)
        return np.where((self.loss.free(found) == free).all(1, keepdims=True), found, alpha)

    def _newton_step(
        self,
        blurred: _Blurred,
        alpha: np.ndarray,
        u: np.ndarray,
        gradient: np.ndarray,
        residual: float = _RESIDUAL,
        damping: float = _DAMPING,
    ) -> np.ndarray:
        free, curvature = self.loss.free(alpha), self.loss.curvature(blurred.width)
        responds = np.asarray(free.any(1))
        rows: np.ndarray | slice = np.flatnonzero(responds)
        if responds.mean() > _MOST and factors_at_once(self.matrix):
            rows = slice(None)
        free, heights = free[rows], (curvature * self.costs * responds[:, None])[rows]
        diagonal = np.zeros_like(gradient)
        diagonal[: self.features] = self.penalty.curvature(u, blurred.blur)
        diagonal = np.where(diagonal > 0, diagonal, damping * np.max(curvature) * self._squares)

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

    def assessed(
        self,
        weights: np.ndarray,
        scores: np.ndarray,
        alpha: np.ndarray,
        u: np.ndarray,
        pull: np.ndarray,
        tol: float,
    ) -> Iterate:
        """The point with its gap. Rounding is costly to bound, so that waits until `tol` is met."""
        n = self.features
        coef = self.penalty.rounded(unrounded := weights[:n], u)
        if coef is not unrounded:
            weights = np.r_[coef, weights[n:]]
            scores = self.matrix @ weights
        penalty, losses = self.penalty.value(coef), self.loss.value(scores)
        scale = penalty + np.vdot(self.costs, np.minimum(losses, self.cap)) or 1
        factor, gap = self.penalty.gap(coef, pull[:n], 0)
        gap += np.vdot(self.costs, self.loss.gap(scores, factor * alpha))
        gap += self._imbalance(alpha, factor * pull[n:], weights[n:])
        if gap <= tol * scale:
            gap = self._certified_gap(weights, alpha, pull)
        spread = (scores / np.sqrt(self.stretch)).std(0).max() / self.loss.unit
        objective = penalty + np.vdot(self.costs, losses)
        return Iterate(weights, abs(gap) / scale, spread, alpha, objective, scale)

    def _certified_gap(self, weights: np.ndarray, alpha: np.ndarray, pull: np.ndarray) -> float:
        """The duality gap on the user's own rows, with rounding errors at their worst."""
        n, sizes = self.features, self.costs * abs(alpha)
        scores, errors = self.matrix @ weights, self._adverse(weights)
        pull_errors = _EPS * np.sqrt(column_squares(self.matrix, sizes**2))
        shares = sizes / np.where(sizes.any(0), sizes.sum(0), 1)
        if len(left := pull[n:]):
            # At the support vectors' mean the optimal score is modest, wherever the origin is.
            pull = pull - left * (self._transposed @ shares)
        factor, gap = self.penalty.gap(weights[:n], pull[:n], pull_errors[:n])
        by_row = (self.loss.gap(scores + error, factor * alpha) for error in (errors, -errors))
        gap += np.vdot(self.costs, np.maximum(*by_row))
        return gap + self._imbalance(alpha, factor * left, (shares * scores).sum(0))

    def _imbalance(self, alpha: np.ndarray, left: np.ndarray, intercept: np.ndarray) -> float:
        """A free intercept asks for Σα = 0. What is left counts at the worst plausible intercept.

        That is near this one once less than a single row's α is left.
        """
        one_row = np.vdot(abs(alpha).sum(1), self.costs) / max(np.count_nonzero(alpha), 1)
        doubt = (abs(intercept) + self.loss.unit) * np.minimum(abs(left) / (one_row or 1), 1)
        return np.vdot(doubt, abs(left))

    def _score_errors(self, weights: np.ndarray) -> np.ndarray:
        """For each row, what rounding may add to a score, here or in the user's coordinates."""
        shared = abs(self.origin) @ abs(weights[: self.features]) + abs(self.level)
        sizes = np.sqrt(row_squares(self.matrix, weights**2)) + shared
        return _EPS * sizes.max(1, keepdims=True)

    def _adverse(self, weights: np.ndarray) -> np.ndarray:
        """Those errors, with signs that set a row's own class against the others."""
        return np.where(self.loss.targets > 0, 1, -1) * self._score_errors(weights)

    @cached_property
    def _transposed(self) -> Matrix:
        return self.matrix.T

    @cached_property
    def _squares(self) -> np.ndarray:
        return column_squares(self.matrix, self.costs / self.stretch) + np.finfo(float).tiny


def stretches(matrix: Matrix) -> Each:
    """A factor on the width of each row's kink, with which a wild row acts like a scaled-down one.

    Such a row's α is usually tiny, and at the others' width it would be lost in the rounding of
    the score. Where α has to grow large after all, `iterates` takes the factor away by degrees.
    """
    norms = row_squares(matrix, np.ones((matrix.shape[1], 1)))
    tame = _WILD**2 * np.quantile(norms[norms > 0], 0.25) if norms.any() else np.inf
    return np.where(norms > tame, _WILD**2 * norms / tame, 1) if norms.max() > tame else 1.0


def _better(best: Iterate, found: Iterate, tol: float) -> Iterate:
    """Until `tol` is met, that is the lower objective, whose excess either gap bounds."""
    gap = min(best.gap, found.gap)
    if gap <= tol:
        return found if found.gap <= max(best.gap, _ROUNDING) else best
    return (found if found.objective <= best.objective else best)._replace(gap=gap)
