"""The order of a search: a few starts, a descent from the best, and then the class weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsvm.estimators.search.starts import STIFF, Rough
from jaxsvm.estimators.search.survey import Survey
from jaxsvm.estimators.search.trials import Trial, Trials
from jaxsvm.tuning.descent import Directions, Optimizer
from jaxsvm.tuning.learner import climb

_STARTS, _CLASS_WEIGHTS = 1 / 3, 1 / 4  # The shares of the evaluations that are kept for these.
_CLEAR = 0.02  # A fall in the loss that matters, even if the score has yet to follow.
# The limits on the steps in a row that may gain nothing, which are one for each direction.
# The score of few rows moves in coarse steps, and so takes longer to show a gain.
_PATIENCE, _WITH_FEW_ROWS = (2, 8), (4, 8)
_FEW_ROWS = 1024
_DISTINCT = 0.1  # In log units, the least difference between two starts that are both evaluated.


class Strategy:
    def __init__(self, trials: Trials, survey: Survey, optimizer: Optimizer) -> None:
        self._trials, self._space, self._survey = trials, trials.space, survey
        self._optimizer, self._few_rows = optimizer, len(trials.folds[0].training.y) <= _FEW_ROWS
        self._starts: list[tuple[np.ndarray, float]] = []
        self._best: Trial | None = None  # It has the lowest loss.
        self._top: Trial | None = None  # It has the highest score.
        self._last: Trial | None = None

    def run(self, given: dict[str, Any] | None, rough: Rough | None) -> None:
        """Search until nothing more is gained, or allowed.

        `given` is the user's own start, and `rough` the optimum of the leave-one-out loss.
        """
        self._try_starts(given, rough)
        weighs = not all(p.descends for p in self._space.tuned)
        directions = Directions.of(self._space.groups(tied=rough is not None))
        if rough is not None and rough.pace:
            directions += Directions.of(self._space.features(), rough.pace)
        self._descend(1 - _CLASS_WEIGHTS * weighs, directions)
        self._weigh_classes()

    def _start(self, values: dict[str, Any]) -> float:
        """The loss at these values, or NaN if the starts have had their share."""
        x = self._space.point(values).clip(*self._space.limits)
        for known, loss in self._starts:
            if abs(x - known).max(initial=0) < _DISTINCT:
                return loss
        if not self._trials.allowed(_STARTS):
            return np.nan
        self._starts.append((x, self._trial(x, start=True).loss))
        return self._starts[-1][1]

    def _descend(self, share: float, directions: Directions) -> None:
        """Besides the descent's own rule, stop once steps no longer matter to the true score."""
        if self._best is None:
            return
        patience = np.clip(len(directions), *_WITH_FEW_ROWS if self._few_rows else _PATIENCE)
        unit, idle = abs(self._best.loss) or 1, 0

        def objective(x: np.ndarray) -> tuple[float, Callable[[], np.ndarray]]:
            nonlocal idle
            known = (t for t in (self._best, self._last) if t and np.array_equal(t.x, x))
            if (trial := next(known, None)) is None:
                lowest, trial = self._best.loss if self._best else np.inf, self._trial(x)
                gains = trial is self._top or trial.loss + _CLEAR * abs(trial.loss) < lowest
                idle = 0 if gains else idle + 1
            return trial.loss / unit, lambda: self._trials.gradient(trial) / unit

        def allowed() -> bool:
            return idle < patience and self._trials.allowed(share)

        directions.descend(objective, self._best.x, self._space.limits, self._optimizer, allowed)

    def _try_starts(self, given: dict[str, Any] | None, rough: Rough | None) -> None:
        """The descent is local, so it begins at the best of a few points that are far apart."""

        def guess(level: int, stiffness: float = 1) -> dict[str, Any]:
            return self._survey.guess(self._space.tuned, level, stiffness)

        for values in given, rough and rough.values:
            if values is not None:
                self._start(values)
        # With few rows the leave-one-out loss is noisy, and evaluations are cheap.
        if rough is None or not rough.informative or self._few_rows:
            self._start(guess(0))
            if self._best is not None:  # A larger C would not converge either.
                self._start(guess(0, STIFF))
            climb(lambda level: self._start(guess(level)))
        if self._best is None:  # Classes that overlap much have a margin only at a large nu.
            self._start(guess(0) | dict(nu=1.0))
        if self._best is not None:
            best = self._space.params(self._best.x)
            for power in 1, 0.5:
                self._start(best | self._survey.balanced(power))

    def _weigh_classes(self) -> None:
        """Double or halve the ratio of the class weights for as long as the true score rises."""
        tuned = [p for p in self._space.tuned if not p.descends]
        if self._top is None or not tuned:
            return
        origin = self._top
        tilt = self._space.point(self._survey.tilt()) - self._space.point({})
        for step in (tilt, -tilt) if tilt.any() else ():
            while self._trials.allowed():
                trial = self._trial((self._top.x + step).clip(*self._space.limits), start=True)
                if trial is not self._top:
                    break
            if self._top is not origin:
                return

    def _trial(self, x: np.ndarray, start: bool = False) -> Trial:
        trial = self._trials.run(x, self._best if start else self._last or self._best, start)
        if trial.loss < (self._best.loss if self._best else np.inf):
            self._best = trial
        if trial.score > (self._top.score if self._top else -np.inf):
            self._top = trial
        if trial.tested and not start:
            self._last = trial
        return trial
