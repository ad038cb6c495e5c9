"""The order of a search: a few starts, a descent, and then one that tells the features apart."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from jaxsvm.estimators.search import evidence
from jaxsvm.estimators.search.survey import Survey
from jaxsvm.estimators.search.trials import Spent, Trial, Trials
from jaxsvm.tuning import descent

_STIFF = 20  # the factor in C of a start that trusts the labels
_RUNGS = 4  # the most that are climbed
_LEVEL = 1.03  # a rung whose loss is within this factor of the best is no reason to stop climbing
_DISTINCT = 0.5  # in log units, a difference that is worth an evaluation
_SHRINKAGE = 1.0  # over the rows, the cost of a feature's log value leaving the others'

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Strategy:
    def __init__(
        self, trials: Trials, survey: Survey, optimizer: optax.GradientTransformation | None
    ) -> None:
        self._trials, self._space, self._survey = trials, trials.space, survey
        self._optimizer = optimizer
        self._best: Trial | None = None
        self._last: Trial | None = None

    def run(self, given: dict[str, Any] | None) -> None:
        """Search until nothing more is gained, or allowed. `given` is the user's own start."""
        limit, by_feature = self._trials.limit, self._space.families.any()
        with self._until(limit // 3):
            self._try_starts(given)
        with self._until(limit // 2 if by_feature else limit):
            self._tied()
        with self._until(limit):
            self._untied()

    def _until(self, evaluations: int) -> contextlib.suppress:
        self._trials.limit = evaluations
        return contextlib.suppress(Spent)

    def _try_starts(self, given: dict[str, Any] | None) -> None:
        """The descent is local, so it begins at the best of a few points that are far apart."""
        space, (low, high), seen = self._space, self._space.limits, {}

        def start(values: dict[str, Any]) -> float:
            x = space.point(values).clip(low, high)
            if x.tobytes() not in seen:
                seen[x.tobytes()] = self._trial(x, start=True).loss
            return seen[x.tobytes()]

        def guess(rung: int, stiffness: float = 1) -> dict[str, Any]:
            return self._survey.guess(space.tuned, rung, stiffness)

        if given is not None:
            start(given)
        start(guess(0))
        start(guess(0) | self._survey.balanced())
        start(guess(0, _STIFF))
        start(guess(-1))
        for rung in range(1, _RUNGS + 1):
            loss = start(guess(rung))
            if self._best is None or not loss < self._best.loss + (_LEVEL - 1) * abs(loss):
                break

    def _tied(self) -> None:
        """One step for all of a parameter's values by feature."""
        if self._best is None:
            return
        origin, families = self._best.x, self._space.families
        groups = np.unique(
            np.where(families > 0, -families, np.arange(len(origin))), return_inverse=True
        )[1]
        low, high = (np.full(groups.max() + 1, end) for end in (np.inf, -np.inf))
        np.minimum.at(low, groups, self._space.limits[0] - origin)
        np.maximum.at(high, groups, self._space.limits[1] - origin)

        def objective(shift: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradients = self._evaluated(origin + shift[groups])
            return loss, np.bincount(groups, gradients.mean(0))

        _descend(objective, np.zeros_like(low), (low, high), self._optimizer)

    def _untied(self) -> None:
        """Features that stand out move on their own, on a leash, and the others move as one."""
        if self._best is None or not self._space.families.any():
            return
        # One gamma may have been the wrong thing to be near, if the features differ in their units.
        space = self._space
        even = space.point(self._survey.evened(space.tuned, space.params(self._best.x)))
        if abs(even - self._best.x).max() > _DISTINCT:
            self._trial(even.clip(*space.limits), start=True)
        origin, variances = self._best.x, self._survey.variances()
        families = [np.flatnonzero(space.families == k) for k in set(space.families) - {0}]
        rows = sum(len(fold.held_out.y) for fold in self._trials.folds)
        strength, freed = _SHRINKAGE / rows, np.zeros(len(origin), bool)

        def objective(shift: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradients = self._evaluated(origin + shift)
            gradient = gradients.mean(0)
            for own in families:
                shares = np.exp(origin + shift)[own] * variances
                freed[own] |= evidence.outstanding(gradients[:, own], shares, rows)
                apart = shift[own] - shift[own].mean()
                loss += strength * (apart @ apart) / 2
                gradient[own] += strength * apart
                if len(tied := own[~freed[own]]):
                    gradient[tied] = gradient[tied].mean()
            if not freed.any():
                raise Spent
            return loss, gradient

        limits = tuple(end - origin for end in self._space.limits)
        _descend(objective, np.zeros_like(origin), limits, self._optimizer)

    def _evaluated(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and each fold's gradient, in units of the first loss."""
        known = (t for t in (self._best, self._last) if t and np.array_equal(t.x, x))
        trial = self._last = next(known, None) or self._trial(x)
        unit = abs(self._trials.records[0].loss) or 1
        return trial.loss / unit, self._trials.gradients(trial) / unit

    def _trial(self, x: np.ndarray, start: bool = False) -> Trial:
        near = self._last if self._last and np.isfinite(self._last.loss) else self._best
        trial = self._trials.run(x, near, start)
        if trial.loss < (self._best.loss if self._best else np.inf):
            self._best = trial
        return trial


class _Unknown(Exception):
    """A line search wants the objective at this point."""


def _descend(
    objective: Objective,
    start: np.ndarray,
    limits: tuple[np.ndarray, ...],
    optimizer: optax.GradientTransformation | None,
) -> None:
    """`tuning.descend`, driven from Python.

    A line search cannot trace the objective. So the step runs eagerly, is abandoned when it asks
    for a new point, and is run again once that is known.
    """
    optimizer = optimizer or descent.default_optimizer()
    known: dict[bytes, tuple[Any, Any]] = {}

    def recalled(point: Array) -> tuple[Any, Any]:
        if np.asarray(point).tobytes() not in known:
            raise _Unknown(np.asarray(point))
        return known[np.asarray(point).tobytes()]

    @jax.custom_jvp
    def loss(point: Array) -> Array:
        return jax.numpy.asarray(recalled(point)[0])

    loss.defjvps(lambda tangent, _, point: recalled(point)[1] @ tangent)

    state = descent.begin(start, limits, optimizer)
    while state.going:
        try:
            with jax.disable_jit():
                state = descent.step(state, *recalled(state.point), loss, limits, optimizer)
        except _Unknown as unknown:
            (point,) = unknown.args
            known[point.tobytes()] = objective(point)
