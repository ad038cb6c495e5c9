"""The order of a search: a few starts, a descent from the best, and then the class weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxsvm.estimators.search.candidate import Candidate
from jaxsvm.estimators.search.trials import Trial, Trials
from jaxsvm.runtime.workers import one_blas_thread
from jaxsvm.tuning.descent import STILL, Directions, Optimizer
from jaxsvm.tuning.learner import PRIOR, RIDGE, Learner, Stage, climb
from jaxsvm.tuning.space import Family, Parameter, Space
from jaxsvm.tuning.widths import LEVEL

_STARTS, _CLASS_WEIGHTS = 1 / 3, 1 / 4  # The shares of the evaluations that are kept for these.
_CLEAR = 0.02  # A fall in the loss that matters, even if the score has yet to follow.
# The limits on the steps in a row that may gain nothing, which are one for each direction.
# The score of few rows moves in coarse steps, and so takes longer to show a gain.
_PATIENCE, _WITH_FEW_ROWS = (2, 8), (4, 8)
_DISTINCT = 0.1  # In log units, the least difference between two starts that are both evaluated.
_LARGER_C = 20  # The factor in C of a start that trusts the labels.
_INFORMATIVE = 0.9  # A leave-one-out loss above this share of a constant's says little.
_STEPS = 40  # Those in which one gamma per feature is learned.
_APART = 0.1  # The pace at which those gammas then move apart, on the real folds.
FEW_ROWS = 1024  # Up to here an evaluation is cheap, and its score is noisy.


class Start(NamedTuple):
    """Values that are expected to be near the optimum."""

    values: dict[str, Any]
    trusted: bool  # If not, other starts are tried too.
    factors: list[dict[str, np.ndarray]]  # For each half, its many gammas over those of `values`.


class Strategy:
    """The choice of the points at which one candidate is evaluated."""

    def __init__(self, trials: Trials, optimizer: Optimizer) -> None:
        self._trials, self._space, self._survey = trials, trials.space, trials.candidate.survey
        self._optimizer, self._few_rows = optimizer, len(trials.folds[0].training.y) <= FEW_ROWS
        self._starts: list[tuple[np.ndarray, float]] = []
        self._best: Trial | None = None  # The trial with the lowest loss.
        self._top: Trial | None = None  # The trial with the highest score.
        self._last: Trial | None = None  # The latest step of the descent.

    def run(self) -> None:
        """Search until nothing more is gained, or allowed."""
        candidate, (lowest, highest) = self._trials.candidate, self._space.limits
        if (lowest == highest).all():
            self._trial(lowest, start=True)
            return
        start = _learned_start(candidate, self._space.tuned, self._trials.deadline)
        given = candidate.users_start(self._space)
        if start and start.factors:
            # The factors suit only multiples of the learned gammas.
            self._trials.factors, given = start.factors, None
        self._try_starts(given, start)
        weighs = not all(p.descends for p in self._space.tuned)
        directions = Directions.of(self._space.groups(tied=start is not None))
        if start is not None and not candidate.has_many_gammas:
            directions += Directions.of(self._space.features(), _APART)
        self._descend(1 - _CLASS_WEIGHTS * weighs, directions)
        self._weigh_classes()

    def _start(self, values: dict[str, Any]) -> float:
        """Evaluate the loss at these values, or give NaN if the starts have had their share."""
        x = self._space.point(values).clip(*self._space.limits)
        for known, loss in self._starts:
            if abs(x - known).max(initial=0) < _DISTINCT:
                return loss
        if not self._trials.allowed(_STARTS):
            return np.nan
        self._starts.append((x, self._trial(x, start=True).loss))
        return self._starts[-1][1]

    def _descend(self, share: float, directions: Directions) -> None:
        """Descend from the best start, and stop once steps no longer matter to the true score."""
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

    def _try_starts(self, given: dict[str, Any] | None, start: Start | None) -> None:
        """Evaluate a few points that are far apart, since the descent is only local."""

        def guess(level: int, c_factor: float = 1) -> dict[str, Any]:
            values = self._survey.guess(self._space.tuned, level, c_factor)
            if start and start.factors:
                values |= {name: start.values[name] * LEVEL**level for name in start.factors[0]}
            return values

        for values in given, start and start.values:
            if values is not None:
                self._start(values)
        # With few rows the leave-one-out loss is noisy, and evaluations are cheap.
        if start is None or not start.trusted or self._few_rows:
            self._start(guess(0))
            if self._best is not None:  # A larger C would not converge either.
                self._start(guess(0, _LARGER_C))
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


def _learned_start(candidate: Candidate, tuned: list[Parameter], deadline: float) -> Start | None:
    """Minimise the leave-one-out loss of a least-squares SVM on samples of the rows.

    The result is None for a model without a kernel or targets, and for an indefinite kernel.
    """
    survey, space = candidate.survey, Space([p for p in tuned if p.path and p.positive])
    groups = candidate.shared.metadata.split.get("groups")
    if (examples := survey.examples(groups)) is None or survey.kernel is None or not tuned:
        return None
    # On few rows of a costly kernel, one of these steps would cost as much as an evaluation.
    if survey.is_costly and len(examples.weights) <= FEW_ROWS and not candidate.per_feature:
        return None
    family = Family(survey.kernel, space)
    learner = Learner(family, examples, survey.spread(), np.random.default_rng(0), deadline)

    def at_level(level: int, standardises: bool = False) -> np.ndarray:
        values = survey.guess(tuned, level)
        values = survey.standardising(tuned, values) if standardises else values
        x = space.point(values).clip(*space.limits)
        return np.append(x, np.log(RIDGE * survey.spread(family.kernel(x))))

    ladders: list[Callable[[int], np.ndarray]] = [at_level]
    if candidate.per_feature:
        # One gamma is the wrong thing to be near if the features differ in their units.
        ladders.append(partial(at_level, standardises=True))
    ridge = Directions.of(np.r_[np.full(len(space.families), STILL), 0])
    tied = Directions.of(np.r_[space.groups(tied=True), STILL]) + ridge
    with one_blas_thread():
        if (point := learner.best_of(ladders)) is None:
            return None
        point = learner.fitted(point, "widths", tied)
        factors = []
        if candidate.per_feature:
            each = tied + Directions.of(np.r_[space.features(), STILL], PRIOR, penalised=True)
            stage = Stage("features", np.ones(len(each), bool), _STEPS)
            first = candidate.halves and candidate.halves.first[survey.costs() > 0]
            point, of_halves = learner.refined(point, each, [stage], first)
            if candidate.has_many_gammas and (of_halves != point).any():
                whole, *parts = (space.params(own[:-1]) for own in (point, *of_halves))
                names = [p.name for p in candidate.per_feature]
                factors = [{name: part[name] / whole[name] for name in names} for part in parts]
        loss = learner.loss(point)
    rms = (loss * examples.constant_error()) ** 0.5
    values = space.params(point[:-1]) | survey.like_least_squares(np.exp(point[-1]), rms)
    # A splitter may keep together more than groups, which leaving rows out would not notice.
    # And a learned network has seen these rows.
    doubtful = candidate.shared.metadata.split or candidate.learned
    return Start(values, loss < _INFORMATIVE and not doubtful, factors)
