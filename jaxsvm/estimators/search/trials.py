"""Evaluations of the cross-validated loss, within a budget, and their record."""

import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from sklearn import config_context, get_config

from jaxsvm.dual.problem import NoSolution
from jaxsvm.estimators.search.folds import Fold, Tested
from jaxsvm.estimators.search.results import Record
from jaxsvm.estimators.search.scoring import Scoring
from jaxsvm.estimators.search.space import Space
from jaxsvm.runtime import workers
from jaxsvm.runtime.blas import one_blas_thread

T = TypeVar("T")

_SIDE_BY_SIDE = 4096  # The most training rows of folds that are fitted at the same time.


class Allowance(NamedTuple):
    """What the evaluations may use."""

    evaluations: int
    deadline: float  # On the clock of `time.monotonic`.
    threads: int
    needs_one: bool  # Whether the search has no evaluation yet, so that the first must end.


@dataclass(eq=False)
class Trial:
    x: np.ndarray
    loss: float = np.nan  # It is NaN if a fold did not converge, so that it cannot steer.
    score: float = np.nan
    tested: list[Tested] | None = None
    gradient: np.ndarray | None = None


@dataclass
class Trials:
    space: Space
    folds: list[Fold]
    scoring: Scoring
    names: list[Any]  # Of the columns, if a parameter has a value for each.
    allowance: Allowance
    devices: list[Any]  # To which the folds are assigned, if any.
    check: Callable[[dict[str, Any]], None]  # It raises NoSolution if the refit would.
    on_record: Callable[[Record], object]
    count: int = 0

    def __post_init__(self) -> None:
        places = {name: j for j, name in enumerate(self.names)}
        # Where each fold's columns are among the whole's. One past the end is for the others.
        self._columns = [
            np.array([places.get(name, len(places)) for name in fold.names]) for fold in self.folds
        ]

    def allowed(self, share: float = 1) -> bool:
        """Whether there is time for another evaluation, within this share of them."""
        in_time = time.monotonic() < self.allowance.deadline
        return self._is_first or (
            in_time and self.count < max(int(share * self.allowance.evaluations), 1)
        )

    def run(self, x: np.ndarray, near: Trial | None, start: bool) -> Trial:
        """Fit and judge every fold, starting from the solutions of a trial that is near."""
        params, is_first = self.space.params(x), self._is_first

        def test(k: int) -> Tested:
            earlier = near.tested[k] if near and near.tested else None
            return self.folds[k].test(self._for_fold(params, k), self.scoring, earlier)

        try:
            self.check(params)
            tested = self._each_fold(test)
        except NoSolution as error:
            self._record(Record(params, np.nan, {}, False, start, failure=str(error)))
            return Trial(x)
        if tested is None:
            return Trial(x)
        judged = [fold.judged for fold in tested]
        scores = {name: np.array([one.scores[name] for one in judged]) for name in judged[0].scores}
        loss, score = float(np.mean([one.loss for one in judged])), scores[self.scoring.key].mean()
        if is_first and not np.isfinite(score + loss):
            raise ValueError(
                f"scoring={self.scoring.name!r} is not finite on every fold. A fold may be too "
                "small for it, or lack a class."
            )
        seconds = np.array([fold.seconds for fold in tested])
        converged = all(fold.fitted.model.converged_ for fold in tested)
        self._record(Record(params, loss, scores, converged, start, seconds))
        return Trial(x, loss, score, tested) if converged else Trial(x)

    def gradient(self, trial: Trial) -> np.ndarray:
        """Of the loss in x. It is NaN where the loss is, or if time runs out."""
        in_kernel = any(parameter.path for parameter in self.space.tuned)

        def of_fold(k: int) -> np.ndarray:
            assert trial.tested
            fitted, rows, values, judged, _ = trial.tested[k]
            found = fitted.hypergradient(
                rows, values, judged.by_values, in_kernel, judged.by_multipliers
            )
            named = self.space.named(found)
            for name in self._per_feature():
                width = len(self.names)
                named[name] = np.bincount(self._columns[k], named[name], width + 1)[:width]
            return self.space.gradient(trial.x, named)

        if trial.gradient is None:
            by_fold = self._each_fold(of_fold) if trial.tested else None
            trial.gradient = np.mean(by_fold, 0) if by_fold else np.nan * trial.x
        return trial.gradient

    @property
    def _is_first(self) -> bool:
        return self.allowance.needs_one and not self.count

    def _each_fold(self, work: Callable[[int], T]) -> list[T] | None:
        """The results, unless time runs out. Long folds keep every core busy by themselves."""
        short = max(len(fold.training.y) for fold in self.folds) <= _SIDE_BY_SIDE
        deadline = np.inf if self._is_first else self.allowance.deadline
        settings = self.allowance.threads if short else 1, deadline, self.devices
        config = get_config()  # scikit-learn keeps its settings for each thread.

        def configured(k: int) -> T:
            with config_context(**config):
                return work(k)

        try:
            # scikit-learn changes the warning filters for a moment in its input checks. Threads
            # that overlap in doing so restore the wrong ones, so they are restored here.
            with warnings.catch_warnings(), one_blas_thread() if short else nullcontext():
                return workers.side_by_side(configured, range(len(self.folds)), *settings)
        except workers.OutOfTime:
            return None

    def _for_fold(self, params: dict[str, Any], k: int) -> dict[str, Any]:
        """A column that only this fold has gets the geometric mean of the others' values."""
        return params | {
            name: np.append(params[name], np.exp(np.log(params[name]).mean()))[self._columns[k]]
            for name in self._per_feature()
        }

    def _per_feature(self) -> list[str]:
        return [parameter.name for parameter in self.space.tuned if parameter.per_feature]

    def _record(self, record: Record) -> None:
        self.count += 1
        self.on_record(record)
