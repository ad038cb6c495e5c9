"""The kernel of a table, learned in stages from few parameters to many."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxsvm.kernels import PoweredExponential
from jaxsvm.runtime.workers import one_blas_thread
from jaxsvm.tuning.descent import STILL, Directions, Limits
from jaxsvm.tuning.learner import (
    GAMMA_PRIOR,
    LEVEL,
    RIDGE,
    Examples,
    Learner,
    Stage,
    like_least_squares,
)

_MIXED = 128  # The most features that a full map mixes. It has their square in parameters.
_POWERS = 0.75, 2  # Lower ones make nearly every row a support vector.
_POWER, _POWER_PACE = 1.5, 0.25  # At the start; a step in its logarithm, beside one in gamma's.
_REACH = 1e6  # The factor by which a gamma may differ from its start.


class Learned(NamedTuple):
    """A kernel, and for targets of about 1, the C and the epsilon that suit it."""

    kernel: PoweredExponential
    C: float
    epsilon: float
    flexible: bool  # Whether more than one gamma was learned, which also fits some noise.


@dataclass(frozen=True)
class TableKernels:
    """A `learner.Family` of `PoweredExponential` kernels.

    Its vector holds each feature's log gamma, the log power, and for few features a square matrix
    A. The projection is then diag(√gamma) (I + A).
    """

    X: np.ndarray
    columns: np.ndarray  # For each feature, the column of the table that it comes from.
    kinds: np.ndarray  # And the way in which it does, such as by ranks.

    @cached_property
    def limits(self) -> Limits:
        gammas = np.log(self._usual_gamma * np.array([1 / _REACH, _REACH]))
        return tuple(map(self._vector, gammas, np.log(_POWERS), (-np.inf, np.inf)))

    def kernel(self, x: np.ndarray) -> PoweredExponential:
        gammas, power, mixing = self._parts(x)
        if not mixing.size:
            return PoweredExponential(gammas, power)
        return PoweredExponential(
            1.0, power, gammas[:, None] ** 0.5 * (np.eye(len(mixing)) + mixing)
        )

    def simplest(self, x: np.ndarray) -> PoweredExponential:
        """The same kernel, without a projection unless that mixes the features."""
        gammas, power, mixing = self._parts(x)
        return self.kernel(x) if mixing.any() else PoweredExponential(gammas, power)

    def gradient(self, x: np.ndarray, by_path: dict[str, Any]) -> np.ndarray:
        gammas, power, mixing = self._parts(x)
        if not mixing.size:
            return np.append(gammas * by_path["gamma"], power * by_path["power"])
        by_mixing = gammas[:, None] ** 0.5 * by_path["projection"]
        by_gammas = (by_mixing * (np.eye(len(mixing)) + mixing)).sum(1) / 2
        return np.r_[by_gammas, power * by_path["power"], by_mixing.ravel()]

    def relevances(self, kernel: PoweredExponential, n_columns: int) -> np.ndarray:
        """Each column's share of the squared distances, were the columns independent."""
        if kernel.projection is None:
            by_feature = kernel.gamma * self._variances
        else:
            projection = np.asarray(kernel.projection)
            by_feature = (self._covariances @ projection * projection).sum(1)
        found = np.bincount(self.columns, by_feature, n_columns).clip(min=0)
        return found / (found.sum() or 1)

    def start(self, level: int) -> np.ndarray:
        """A point with one gamma, at this bandwidth level."""
        gamma = self._usual_gamma * float(LEVEL) ** level
        return np.append(self._vector(np.log(gamma), np.log(_POWER), 0), np.log(RIDGE / 2))

    def stages(self) -> Iterator[Stage]:
        """The first has few parameters. Each later one moves those too."""
        features = np.arange(len(self.columns))
        few = self._moving(gammas=0 * features) + self._moving(ridge=0)
        few += self._moving(power=0, pace=_POWER_PACE)
        yield Stage("one gamma", few)
        scales = few
        # A feature's scale is the product of its kind's, its column's and its own.
        for groups in self.kinds, self.columns, features:
            scales += self._moving(gammas=groups, pace=GAMMA_PRIOR / 2**0.5, penalised=True)
        yield Stage("scales", scales)
        if self._n_mixing:
            pace = len(features) ** -0.5
            yield Stage(
                "map",
                few + self._moving(mixing=np.arange(self._n_mixing), pace=pace, penalised=True),
            )

    def _moving(
        self,
        gammas: np.ndarray | int = STILL,
        power: int = STILL,
        mixing: np.ndarray | int = STILL,
        ridge: int = STILL,
        pace: float = 1,
        penalised: bool = False,
    ) -> Directions:
        """From the groups of each part of a point."""
        return Directions.of(np.append(self._vector(gammas, power, mixing), ridge), pace, penalised)

    def _vector(
        self, gammas: np.ndarray | float, power: float, mixing: np.ndarray | float
    ) -> np.ndarray:
        return np.r_[np.full(len(self.columns), gammas), power, np.full(self._n_mixing, mixing)]

    def _parts(self, x: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        n = len(self.columns)
        return np.exp(x[:n]), min(float(np.exp(x[n])), 2.0), x[n + 1 :].reshape(-1, n)

    @property
    def _n_mixing(self) -> int:
        return len(self.columns) ** 2 * (1 < len(self.columns) <= _MIXED)

    @cached_property
    def _variances(self) -> np.ndarray:
        return self.X.var(0)

    @cached_property
    def _covariances(self) -> np.ndarray:
        """Those between features of one column."""
        return np.cov(self.X.T, bias=True) * (self.columns[:, None] == self.columns)

    @property
    def _usual_gamma(self) -> float:
        """It puts two typical rows at a distance of 1."""
        return 1 / (2 * self._variances.sum() or 1)


def learn(
    family: TableKernels,
    examples: Examples,
    random: np.random.Generator,
    deadline: float,
    report: Callable[[str, PoweredExponential, float], None],
) -> Learned:
    """`report` is told each step's stage, kernel and loss."""

    def on_step(stage: str, point: np.ndarray, loss: float) -> None:
        report(stage, family.simplest(point[:-1]), loss)

    learner = Learner(family, examples, 1 / 2, random, deadline, on_step)
    first, *later = family.stages()
    with one_blas_thread():
        start = learner.best_of([family.start])
        assert start is not None, "These kernels are positive definite."
        plain = learner.fitted(start, first)
        point = learner.refined(plain, later)
        rms = learner.left_out(point).rms
    C, epsilon = like_least_squares(np.exp(point[-1]), rms)
    return Learned(family.simplest(point[:-1]), C, epsilon, not np.array_equal(point, plain))
