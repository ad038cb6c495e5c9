"""The two terms of a linear machine's objective, each as a maximum over multipliers.

A row's loss is max α·(target − score) − c(α), and the penalty is max u·w − c(u). Charging the
multipliers for leaving an `anchor` rounds off the kinks, over a width in proportion to `blur`.
`multipliers` gives the maximisers then, and the curvature of what is left. `gap` is by how much
given multipliers fall short of the maximum, and the terms' gaps add up to the duality gap.

Scores are (rows, outputs) and weights are (features, outputs). Each row may have its own `stretch`,
which is a factor on its width.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

Each = np.ndarray | float  # a number for each row or weight, or one for all


class Loss(NamedTuple):
    """A row's violation, or its square. Classes have targets of ±1."""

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
    targets: np.ndarray
    epsilon: float = 0.0
    unit: float = 1.0  # the size of a typical residual

    def value(self, scores: np.ndarray) -> np.ndarray:
        return self.loss(scores, self.targets, self.epsilon)

    def gap(self, scores: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        reached = alpha * (self.targets - scores)
        if self.epsilon:
            reached -= self.epsilon * abs(alpha)
        return self.value(scores) - (reached - alpha**2 / 4 if self.loss.squared else reached)

    def width(self, blur: float, stretch: Each) -> Each:
        """A squared loss has no kink, so only its stretched rows get a width."""
        return blur * (stretch - 1 if self.loss.squared else stretch * self.unit)

    def curvature(self, width: Each) -> Each:
        return 1 / (width + self.loss.squared / 2)

    def multipliers(self, scores: np.ndarray, anchor: np.ndarray, width: Each) -> np.ndarray:
        pull = self.targets - scores + width * anchor
        if self.epsilon:
            pull -= pull.clip(-self.epsilon, self.epsilon)
        lower, upper = self.bounds
        return np.minimum(np.maximum(pull * self.curvature(width), lower), upper)

    def free(self, alpha: np.ndarray) -> np.ndarray:
        """Where α responds to the score."""
        lower, upper = self.bounds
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
    def bounds(self) -> tuple[np.ndarray | float, np.ndarray | float]:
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
        return self._shortfalls(scores).max(1, keepdims=True)

    def gap(self, scores: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        shortfalls = self._shortfalls(scores)
        return shortfalls.max(1, keepdims=True) + (alpha * shortfalls).sum(1, keepdims=True)

    def width(self, blur: float, stretch: Each) -> Each:
        return blur * stretch

    def curvature(self, width: Each) -> Each:
        return 1 / width

    def multipliers(self, scores: np.ndarray, anchor: np.ndarray, width: Each) -> np.ndarray:
        """targets − α is a projection onto the simplex.

        The 1 of a row's own class is kept out of the sums, where it would round off a tiny α.
        """
        point = self._shortfalls(scores) / width - anchor
        point -= point.max(1, keepdims=True)
        own, sizes = self._own(point), np.arange(1, point.shape[1])
        running = np.sort(np.where(self.targets, -np.inf, point))[:, :0:-1].cumsum(1)
        levels = np.maximum((running + own) / (sizes + 1), (running - 1) / sizes)
        return np.minimum(np.maximum(levels.max(1, keepdims=True), own) - point, self.targets)

    def free(self, alpha: np.ndarray) -> np.ndarray:
        below = alpha < self.targets
        return below & (below.sum(1, keepdims=True) > 1)

    def response(self, free: np.ndarray, change: np.ndarray) -> np.ndarray:
        change = free * change
        return change - free * (change.sum(1, keepdims=True) / free.sum(1, keepdims=True).clip(1))

    def _own(self, table: np.ndarray) -> np.ndarray:
        return np.einsum("ik,ik->i", self.targets, table)[:, None]

    def _shortfalls(self, scores: np.ndarray) -> np.ndarray:
        """Of a row's own score, from a margin of 1 over each other one."""
        return scores - self._own(scores) + (1 - self.targets)


class Ridge:
    """½‖w‖², which has no kink to round off."""

    def value(self, weights: np.ndarray) -> float:
        return np.vdot(weights, weights) / 2

    def gap(self, weights: np.ndarray, pull: np.ndarray, error: Each) -> tuple[float, float]:
        """The factor that makes α feasible, and the gap then, if Xᵀα is `pull` ± `error`."""
        return 1, self.value(abs(weights - pull) + error)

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

    def gap(self, weights: np.ndarray, pull: np.ndarray, error: Each) -> tuple[float, float]:
        factor = 1 / (abs(pull) + error).max(initial=1)
        return factor, (abs(weights) * (1 + factor * error) - factor * pull * weights).sum()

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
