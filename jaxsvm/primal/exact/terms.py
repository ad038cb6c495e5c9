"""The two terms of a linear machine's objective, each as a maximum over multipliers.

A row's loss is max α·(target − score) − c(α), and the penalty is max u·w − c(u). Charging the
multipliers for leaving an `anchor` rounds off the kinks, over a width in proportion to `blur`.
`multipliers` gives the maximisers then, and the curvature of what is left.

Scores are (rows, outputs) and weights are (features, outputs).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxsvm.primal.losses import Loss


@dataclass(frozen=True)
class Margins:
    """A loss of one score: α lies in an interval, and c(α) = ε|α|, plus α²/4 if it is squared."""

    loss: Loss
    targets: np.ndarray
    epsilon: float = 0.0
    unit: float = 1.0  # the size of a typical residual

    def value(self, scores: np.ndarray) -> np.ndarray:
        return self.loss(scores, self.targets, self.epsilon)

    def dual_value(self, alpha: np.ndarray) -> np.ndarray:
        value = alpha * self.targets
        if self.epsilon:
            value -= self.epsilon * abs(alpha)
        return value - alpha**2 / 4 if self.loss.squared else value

    def width(self, blur: float) -> float:
        return 0 if self.loss.squared else blur * self.unit

    def curvature(self, blur: float) -> float:
        return 2 if self.loss.squared else 1 / self.width(blur)

    def multipliers(self, scores: np.ndarray, anchor: np.ndarray, blur: float) -> np.ndarray:
        pull = self.targets - scores + self.width(blur) * anchor
        if self.epsilon:
            pull -= pull.clip(-self.epsilon, self.epsilon)
        lower, upper = self._bounds
        return np.minimum(np.maximum(pull * self.curvature(blur), lower), upper)

    def free(self, alpha: np.ndarray) -> np.ndarray:
        """Where α responds to the score."""
        lower, upper = self._bounds
        free = (lower < alpha) & (alpha < upper)
        return free & (alpha != 0) if self.epsilon else free

    def response(self, free: np.ndarray, change: np.ndarray) -> np.ndarray:
        """The fall in α per unit of curvature, in rows with a free α, when the scores change."""
        return change

    def best_shift(self, scores: np.ndarray, costs: np.ndarray) -> float:
        """The midpoint of the shifts of all scores that minimise a kinked loss."""
        kinks, rising = (self.targets - scores)[:, 0], costs @ (self.targets[:, 0] > 0)
        if self.loss.regression:
            kinks, rising = np.r_[kinks - self.epsilon, kinks + self.epsilon], costs.sum()
            costs = np.r_[costs, costs]
        order = kinks.argsort()
        ends = np.searchsorted(costs[order].cumsum(), rising * np.array([1 - 1e-11, 1 + 1e-11]))
        return kinks[order.take(ends, mode="clip")].mean()

    @cached_property
    def _bounds(self) -> tuple[np.ndarray | float, np.ndarray | float]:
        reach = np.inf if self.loss.squared else 1.0
        if self.loss.regression:
            return -reach, reach
        return np.where(self.targets > 0, 0, -reach), np.where(self.targets > 0, reach, 0)


@dataclass(frozen=True)
class CrammerSinger:
    """The hinge on a row's own score less its best other one: α ≤ targets and Σα = 0."""

    targets: np.ndarray  # one-hot
    unit: float = 1.0

    def value(self, scores: np.ndarray) -> np.ndarray:
        shifted = scores - self.targets
        return shifted.max(1, keepdims=True) - (self.targets * shifted).sum(1, keepdims=True)

    def dual_value(self, alpha: np.ndarray) -> np.ndarray:
        return (alpha * self.targets).sum(1, keepdims=True)

    def width(self, blur: float) -> float:
        return blur

    def curvature(self, blur: float) -> float:
        return 1 / blur

    def multipliers(self, scores: np.ndarray, anchor: np.ndarray, blur: float) -> np.ndarray:
        """targets − α is a projection onto the simplex."""
        point = self.targets - anchor + (scores - self.targets) / blur
        point -= point.max(1, keepdims=True)
        running = np.sort(point)[:, ::-1].cumsum(1)
        level = ((running - 1) / np.arange(1, point.shape[1] + 1)).max(1, keepdims=True)
        return self.targets - np.maximum(point - level, 0)

    def free(self, alpha: np.ndarray) -> np.ndarray:
        below = alpha < self.targets
        return below & (below.sum(1, keepdims=True) > 1)

    def response(self, free: np.ndarray, change: np.ndarray) -> np.ndarray:
        change = free * change
        return change - free * (change.sum(1, keepdims=True) / free.sum(1, keepdims=True).clip(1))


class Ridge:
    """½‖w‖², which has no kink to round off."""

    def value(self, weights: np.ndarray) -> float:
        return np.vdot(weights, weights) / 2

    def dual_value(self, pull: np.ndarray) -> tuple[float, float]:
        """The factor that makes α feasible, and c(u) at u = Xᵀα times that factor."""
        return 1, self.value(pull)

    def width(self, blur: float) -> float:
        return 0

    def multipliers(self, weights: np.ndarray, anchor: np.ndarray, blur: float) -> np.ndarray:
        return weights

    def curvature(self, u: np.ndarray, blur: float) -> np.ndarray | float:
        return 1

    def rounded(self, weights: np.ndarray, u: np.ndarray) -> np.ndarray:
        return weights


@dataclass(frozen=True)
class Lasso:
    """‖w‖₁: u lies in [−1, 1], and a weight is 0 where it is inside."""

    units: np.ndarray  # the size of a typical weight, by feature

    def value(self, weights: np.ndarray) -> float:
        return abs(weights).sum()

    def dual_value(self, pull: np.ndarray) -> tuple[float, float]:
        return 1 / abs(pull).max(initial=1), 0

    def width(self, blur: float) -> np.ndarray:
        return blur * self.units

    def multipliers(self, weights: np.ndarray, anchor: np.ndarray, blur: float) -> np.ndarray:
        return (anchor + weights / self.width(blur)).clip(-1, 1)

    def curvature(self, u: np.ndarray, blur: float) -> np.ndarray | float:
        return (abs(u) < 1) / self.width(blur)

    def rounded(self, weights: np.ndarray, u: np.ndarray) -> np.ndarray:
        """With exact zeros, which the blurred objective only approaches."""
        return np.where(abs(u) < 1, 0, weights)


RowTerm = Margins | CrammerSinger
Penalty = Ridge | Lasso
