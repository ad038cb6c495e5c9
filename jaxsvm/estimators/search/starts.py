"""A start for a search, from the leave-one-out loss of a least-squares SVM on samples of rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxsvm.estimators.search.space import Parameter, Space
from jaxsvm.estimators.search.survey import Survey
from jaxsvm.kernels import Kernel, parameters
from jaxsvm.runtime.blas import one_blas_thread
from jaxsvm.tuning.descent import STILL, Directions, Limits
from jaxsvm.tuning.learner import GAMMA_PRIOR, RIDGE, Learner, Stage

STIFF = 20  # The factor in C of a start that trusts the labels.
_INFORMATIVE = 0.9  # A loss above this share of a constant's says little about the kernel.


class Rough(NamedTuple):
    values: dict[str, Any]
    informative: bool
    # The features' values have been learned already, and move apart only at this pace.
    pace: float = 0.1


@dataclass(frozen=True)
class _Widths:
    """The kernel as a function of its positive tuned fields, which is a `learner.Family`."""

    base: Kernel
    space: Space

    @property
    def limits(self) -> Limits:
        return self.space.limits

    def kernel(self, x: np.ndarray) -> Kernel:
        kernel, values = self.base, self.space.params(x)
        for p in self.space.tuned:
            kernel = parameters.replace(kernel, str(p.path), values[p.name])
        return kernel

    def gradient(self, x: np.ndarray, by_kernel: Kernel) -> np.ndarray:
        return self.space.gradient(x, self.space.named({"kernel": by_kernel}))


def rough_optimum(survey: Survey, tuned: list[Parameter], deadline: float) -> Rough | None:
    """None for a model without a kernel or without targets, or for an indefinite kernel."""
    if (examples := survey.examples()) is None or survey.kernel is None or not tuned:
        return None
    space = Space([p for p in tuned if p.path and p.positive])
    family = _Widths(survey.kernel, space)
    learner = Learner(family, examples, survey.spread(), np.random.default_rng(0), deadline)

    def at_level(level: int, evened: bool = False) -> np.ndarray:
        values = survey.guess(tuned, level)
        x = space.point(survey.evened(tuned, values) if evened else values).clip(*space.limits)
        return np.append(x, np.log(RIDGE * survey.spread(family.kernel(x))))

    ladders: list[Callable[[int], np.ndarray]] = [at_level]
    if space.families.any():
        # One gamma is the wrong thing to be near if the features differ in their units.
        ladders.append(partial(at_level, evened=True))
    ridge = Directions.of(np.r_[np.full(len(space.families), STILL), 0])
    tied = Directions.of(np.r_[space.groups(tied=True), STILL]) + ridge
    each = np.r_[space.features(), STILL]
    with one_blas_thread():
        point = learner.best_of(ladders)
        if point is None:
            return None
        point = learner.fitted(point, Stage("widths", tied))
        if space.families.any():
            stage = Stage("features", tied + Directions.of(each, GAMMA_PRIOR, penalised=True))
            point = learner.refined(point, [stage])
        found = learner.left_out(point)
    values = space.params(point[:-1]) | survey.like_least_squares(np.exp(point[-1]), found.rms)
    return Rough(values, found.share < _INFORMATIVE)
