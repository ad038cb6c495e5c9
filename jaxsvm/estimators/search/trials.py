"""Evaluations of the cross-validated loss, within a budget, and their record."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxsvm.dual.gram import SHORT
from jaxsvm.estimators.search.folds import Fold, Tested
from jaxsvm.estimators.search.scoring import Scoring
from jaxsvm.estimators.search.space import Space
from jaxsvm.runtime import workers


class Spent(Exception):
    """No evaluation is left, or none is worth making."""


class Record(NamedTuple):
    params: dict[str, Any]
    loss: float
    scores: np.ndarray  # by fold
    converged: bool
    start: bool  # whether the point was a guess, and not a step of the descent


@dataclass(eq=False)
class Trial:
    x: np.ndarray
    loss: float  # NaN if a fold did not converge, so that it cannot steer
    tested: list[Tested]
    gradients: np.ndarray | None = None


@dataclass
class Trials:
    space: Space
    folds: list[Fold]
    scoring: Scoring
    names: list[Any]  # of the columns, if a parameter has a value for each
    limit: int
    deadline: float
    records: list[Record]
    on_record: Callable[[], object]
    devices: list[Any]  # to which the folds are dealt, if any

    def __post_init__(self) -> None:
        labelled = hasattr(self.folds[0].template, "class_weight")
        sizes = (np.unique(fold.training.y, return_counts=True)[1] for fold in self.folds)
        self._largest_class = max(map(max, sizes)) if labelled else 0
        places = {name: j for j, name in enumerate(self.names)}
        # Where each fold's columns are among the whole's. One past the end is for the others.
        self._columns = [
            np.array([places.get(name, len(places)) for name in fold.names]) for fold in self.folds
        ]

    def run(self, x: np.ndarray, near: Trial | None, start: bool) -> Trial:
        """Fit and judge every fold, starting from the solutions of a trial that is near."""
        if self.records and (len(self.records) >= self.limit or time.monotonic() > self.deadline):
            raise Spent
        params = self.space.params(x)

        def test(k: int) -> Tested:
            earlier = near.tested[k] if near and near.tested else None
            return self.folds[k].test(self._for_fold(params, k), self.scoring, earlier)

        try:
            tested = self._each_fold(test)
        except ValueError:
            # At first this is the user's input. Later it is a point without a solution.
            if not self.records:
                raise
            self._record(Record(params, np.nan, np.full(len(self.folds), np.nan), False, start))
            return Trial(x, np.nan, [])
        scores, losses = np.array([fold.judged[:2] for fold in tested]).T
        if not self.records and not np.isfinite(scores + losses).all():
            raise ValueError(
                f"scoring={self.scoring.name!r} is not finite on every fold. A fold may be too "
                "small for it, or lack a class."
            )
        converged = all(fold.fitted.model.converged_ for fold in tested)
        self._record(Record(params, float(losses.mean()), scores, converged, start))
        return Trial(x, losses.mean() if converged else np.nan, tested)

    def gradients(self, trial: Trial) -> np.ndarray:
        """With a row for each fold."""

        def of_fold(k: int) -> np.ndarray:
            fitted, rows, judged = trial.tested[k]
            slopes = self.space.named(fitted.slopes(rows, judged.factors, self._largest_class))
            for name in self._per_feature():
                width = len(self.names)
                slopes[name] = np.bincount(self._columns[k], slopes[name], width + 1)[:width]
            return self.space.gradient(trial.x, slopes)

        if not np.isfinite(trial.loss):
            return np.full((len(self.folds), len(trial.x)), np.nan)
        if len(self.records) >= self.limit:
            raise Spent
        if trial.gradients is None:
            trial.gradients = np.array(self._each_fold(of_fold))
        return trial.gradients

    def _each_fold(self, work: Callable[[int], Any]) -> list[Any]:
        """Long folds keep every core busy by themselves, and need the memory."""
        short = max(len(fold.training.y) for fold in self.folds) <= SHORT
        threads = workers.THREADS if short else 1
        deadline = self.deadline if self.records else np.inf
        try:
            folds = range(len(self.folds))
            return workers.side_by_side(work, folds, threads, deadline, self.devices)
        except workers.OutOfTime:
            raise Spent from None

    def _for_fold(self, params: dict[str, Any], k: int) -> dict[str, Any]:
        """A column that only this fold has gets the geometric mean of the others' values."""
        return params | {
            name: np.append(params[name], np.exp(np.log(params[name]).mean()))[self._columns[k]]
            for name in self._per_feature()
        }

    def _per_feature(self) -> list[str]:
        return [parameter.name for parameter in self.space.tuned if parameter.per_feature]

    def _record(self, record: Record) -> None:
        self.records.append(record)
        self.on_record()
