"""The losses and penalties of a linear machine, each written as a maximum over multipliers.

A row's loss is max α·(target − score) − c(α), and the penalty is max u·w − c(u), where c is the
convex conjugate. The augmented Lagrangian subtracts the proximal term ½ width (α − centre)², which
rounds off each kink over that width. Every term has these methods:

- `width` turns the solver's `smoothing`, and any scales of the rows, into the width.
- `multipliers` gives the maximisers under the proximal term, and `curvature` their derivative.
- `gap` says how far given multipliers fall short of the maximum. All these add up to the
  duality gap.

Scores and α have the shape (rows, outputs). Weights and u have the shape (features, outputs).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

Numbers = np.ndarray | float  # One number for each row or weight, or one for them all.


class Loss(NamedTuple):
    """A row's violation of its margin or tube, or the square of that, in NumPy or in JAX.

    A classifier's targets are ±1.
    """

    regression: bool
    squared: bool

    def __call__(self, scores: Any, targets: Any, epsilon: Any) -> Any:
        excess = abs(targets - scores) - epsilon if self.regression else 1 - targets * scores
        violation = excess.clip(min=0)
        return violation**2 if self.squared else violation


LOSSES = {
    "hinge": Loss(regression=False, squared=False),
    "squared_hinge": Loss(regression=False, squared=True),
    "epsilon_insensitive": Loss(regression=True, squared=False),
    "squared_epsilon_insensitive": Loss(regression=True, squared=True),
}


def loss_named(name: str, *, regression: bool | None = None) -> Loss:
    names = [key for key, loss in LOSSES.items() if regression in (None, loss.regression)]
    if name not in names:
        raise ValueError(f"loss must be one of {names}, got {name!r}.")
    return LOSSES[name]


@dataclass(frozen=True)
class Margins:
    """A loss of one score: α lies in an interval, and c(α) = ε|α|, plus α²/4 if it is squared."""

    loss: Loss
    targets: np.ndarray  # (rows, 1), or (problems, rows) for a batch.
    epsilon: float = 0.0
    unit: float = 1.0  # The size of a typical residual.

    def value(self, scores: np.ndarray) -> np.ndarray:
        return self.loss(scores, self.targets, self.epsilon)

    def gap(self, scores: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        reached = alpha * (self.targets - scores)
        if self.epsilon:
            reached -= self.epsilon * abs(alpha)
        return self.value(scores) - (reached - alpha**2 / 4 if self.loss.squared else reached)

    def width(self, smoothing: float, row_scales: Numbers) -> Numbers:
        """Return each row's width. A squared loss has no kink, so only its outliers get one."""
        return smoothing * (row_scales - 1 if self.loss.squared else row_scales * self.unit)

    def curvature(self, width: Numbers) -> Numbers:
        return 1 / (width + self.loss.squared / 2)

    def multipliers(self, scores: np.ndarray, centre: Numbers, width: Numbers) -> np.ndarray:
        residual = self.targets - scores + width * centre
        if self.epsilon:
            residual -= residual.clip(-self.epsilon, self.epsilon)
        lower, upper = self.bounds
        return np.minimum(np.maximum(residual * self.curvature(width), lower), upper)

    def free(self, alpha: np.ndarray) -> np.ndarray:
        """Mark the multipliers that are strictly between their bounds and kinks."""
        lower, upper = self.bounds
        free = (lower < alpha) & (alpha < upper)
        return free & (alpha != 0) if self.epsilon else free

    def response(self, free: np.ndarray, change: np.ndarray) -> np.ndarray:
        """Return the fall in the free α, per unit of curvature, for this change of the scores."""
        return change

    def best_shift(self, scores: np.ndarray, costs: np.ndarray) -> float:
        """Find the midpoint of those shifts of all scores that minimise a loss with kinks."""
        kinks, rising = (self.targets - scores)[:, 0], costs @ (self.targets[:, 0] > 0)
        if self.loss.regression:
            kinks, rising = np.r_[kinks - self.epsilon, kinks + self.epsilon], costs.sum()
            costs = np.r_[costs, costs]
        order = kinks.argsort()
        ends = np.searchsorted(costs[order].cumsum(), rising * np.array([1 - 1e-11, 1 + 1e-11]))
        return kinks[order.take(ends, mode="clip")].mean()

    @cached_property
    def bounds(self) -> tuple[np.ndarray | float, np.ndarray | float]:
        """The lower and the upper bound on α."""
        limit = np.inf if self.loss.squared else 1.0
        if self.loss.regression:
            return -limit, limit
        return np.where(self.targets > 0, 0, -limit), np.where(self.targets > 0, limit, 0)


@dataclass(frozen=True)
class CrammerSinger:
    """The hinge on a row's own score less its best other one: α ≤ targets and Σα = 0."""

    targets: np.ndarray  # (rows, classes) One-hot.
    unit: float = 1.0

    def value(self, scores: np.ndarray) -> np.ndarray:
        return self._violations(scores).max(1, keepdims=True)

    def gap(self, scores: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        violations = self._violations(scores)
        return violations.max(1, keepdims=True) + (alpha * violations).sum(1, keepdims=True)

    def width(self, smoothing: float, row_scales: Numbers) -> Numbers:
        return smoothing * row_scales

    def curvature(self, width: Numbers) -> Numbers:
        return 1 / width

    def multipliers(self, scores: np.ndarray, centre: np.ndarray, width: Numbers) -> np.ndarray:
        """Project onto the simplex, which gives targets − α.

        The 1 of a row's own class is kept out of the sums, where it would round off a tiny α.
        """
        point = self._violations(scores) / width - centre
        point -= point.max(1, keepdims=True)
        own, sizes = self._own(point), np.arange(1, point.shape[1])
        running = np.sort(np.where(self.targets, -np.inf, point))[:, :0:-1].cumsum(1)
        thresholds = np.maximum((running + own) / (sizes + 1), (running - 1) / sizes)
        return np.minimum(np.maximum(thresholds.max(1, keepdims=True), own) - point, self.targets)

    def free(self, alpha: np.ndarray) -> np.ndarray:
        below = alpha < self.targets
        return below & (below.sum(1, keepdims=True) > 1)

    def response(self, free: np.ndarray, change: np.ndarray) -> np.ndarray:
        change = free * change
        return change - free * (change.sum(1, keepdims=True) / free.sum(1, keepdims=True).clip(1))

    def _own(self, table: np.ndarray) -> np.ndarray:
        return np.einsum("ik,ik->i", self.targets, table)[:, None]

    def _violations(self, scores: np.ndarray) -> np.ndarray:
        """Return by how much each row's own score misses a margin of 1 over each other score."""
        return scores - self._own(scores) + (1 - self.targets)


class Ridge:
    """The penalty ½‖w‖², which has no kink to round off."""

    def value(self, weights: np.ndarray) -> float:
        return np.vdot(weights, weights) / 2

    def gap(
        self, weights: np.ndarray, dual_weights: np.ndarray, error: Numbers
    ) -> tuple[float, float]:
        """Return the factor that makes α feasible, and the penalty's gap after that scaling.

        `dual_weights` is Xᵀ(cost · α), and `error` bounds its rounding error.
        """
        return 1, self.value(abs(weights - dual_weights) + error)

    def width(self, smoothing: float) -> float:
        return 0

    def multipliers(self, weights: np.ndarray, centre: np.ndarray, smoothing: float) -> np.ndarray:
        return weights

    def curvature(self, u: np.ndarray, smoothing: float) -> np.ndarray | float:
        return 1

    def with_zeros(self, weights: np.ndarray, u: np.ndarray) -> np.ndarray:
        return weights


@dataclass(frozen=True)
class Lasso:
    """The penalty ‖w‖₁. Its multiplier u lies in [−1, 1], and a weight is 0 where |u| < 1."""

    units: np.ndarray  # (features, 1) The size of a typical weight.

    def value(self, weights: np.ndarray) -> float:
        return abs(weights).sum()

    def gap(
        self, weights: np.ndarray, dual_weights: np.ndarray, error: Numbers
    ) -> tuple[float, float]:
        factor = 1 / (abs(dual_weights) + error).max(initial=1)
        return factor, (abs(weights) * (1 + factor * error) - factor * dual_weights * weights).sum()

    def width(self, smoothing: float) -> np.ndarray:
        return smoothing * self.units

    def multipliers(self, weights: np.ndarray, centre: np.ndarray, smoothing: float) -> np.ndarray:
        return (centre + weights / self.width(smoothing)).clip(-1, 1)

    def curvature(self, u: np.ndarray, smoothing: float) -> np.ndarray | float:
        return (abs(u) < 1) / self.width(smoothing)

    def with_zeros(self, weights: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Set to exactly 0 the weights that the smoothed objective only brings near 0."""
        return np.where(abs(u) < 1, 0, weights)


RowTerm = Margins | CrammerSinger
Penalty = Ridge | Lasso
