"""Evaluations of the cross-validated loss and of its gradient, within a budget."""

import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from joblib import effective_n_jobs
from sklearn import config_context, get_config
from sklearn.base import clone, is_regressor

from jaxsvm.dual.problem import NoSolution
from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.search import tunable
from jaxsvm.estimators.search.candidate import Candidate
from jaxsvm.estimators.search.folds import make_folds, of_present_classes
from jaxsvm.estimators.search.results import Record
from jaxsvm.estimators.search.scoring import Loss
from jaxsvm.estimators.search.tunable import Data, StoredKernel
from jaxsvm.gram.gradients import GramGradient
from jaxsvm.runtime import workers
from jaxsvm.runtime.workers import one_blas_thread

T = TypeVar("T")

_SIDE_BY_SIDE = 4096  # The most training rows of folds that are fitted at the same time.
_COPIES = 4  # The trials that are kept at once, each with a part of the stored matrix in each fold.


class Tested(NamedTuple):
    """The outcome of one fold at one point."""

    fit: Any
    scores: dict[str, float]
    loss: Loss
    seconds: tuple[float, float]  # Those of the fit, and those of the scoring.


@dataclass(eq=False)
class Trial:
    """The outcome of all folds at the point x of the `Space`."""

    x: np.ndarray
    loss: float = np.nan  # It is NaN if a fold did not converge, so that it cannot steer.
    score: float = np.nan
    tested: list[Tested] | None = None
    gradient: np.ndarray | None = None


class Trials:
    """A candidate's folds, which may be evaluated so many times, or until the deadline.

    The deadline is on the clock of `time.monotonic`. The search's first evaluation always ends.

    A costly kernel, or one on wide rows, is stored: each evaluation computes its matrix once, the
    folds read their parts of that, and their gradients in it are added up before JAX differentiates
    the kernel. After the earlier steps of a Pipeline each fold has other rows, and so a matrix of
    its own. With many parameters there is one for each half.
    """

    def __init__(
        self,
        candidate: Candidate,
        evaluations: int,
        deadline: float,
        on_record: Callable[[Record], object],
    ) -> None:
        self.candidate, self._evaluations, self.deadline = candidate, evaluations, deadline
        shared, survey = candidate.shared, candidate.survey
        self._scoring, self._on_record = shared.scoring, on_record
        self._threads = effective_n_jobs(shared.search.n_jobs)
        self._count, self._is_first = 0, not shared.has_scores
        self._template = _template_of(candidate.model, survey.data.y)
        splits = candidate.halves.splits if candidate.halves else shared.splits
        given = shared.X, shared.y, shared.metadata, splits, shared.scoring.main
        self.folds = make_folds(candidate.unfitted_steps, *given)
        self._halves = candidate.halves.of_folds if candidate.halves else [0] * len(splits)
        # For each half, the factors that turn the gammas of all rows into those of that half.
        self.factors: list[dict[str, np.ndarray]] = [{}, {}]
        self.space = candidate.space(self.folds)
        self._columns = self._match_columns() if candidate.per_feature else []
        self._stored: list[StoredKernel] = []  # The matrices of the latest evaluation.
        self._sharing = [[k] for k in range(len(self.folds))]  # The folds of each matrix.
        self._stored_data = self._plan_storage() if self._can_store() else []

    def allowed(self, share: float = 1) -> bool:
        """Tell whether there is time for another evaluation, within this share of them."""
        in_budget = self._count < max(int(share * self._evaluations), 1)
        return self._is_first or (in_budget and time.monotonic() < self.deadline)

    def run(self, x: np.ndarray, near: Trial | None, start: bool) -> Trial:
        """Fit and score every fold at x, starting from the solutions of the trial that is `near`.

        `start` marks a guess, as opposed to a step of the descent.
        """
        params, is_first = self.space.params(x), self._is_first
        earlier = [fold.fit.model for fold in near.tested] if near and near.tested else None
        try:
            self.candidate.check_refit(params)
            self._stored = self._each(lambda k: self._store(k, params), len(self._stored_data))
            tested = self._each(lambda k: self._test(k, params, earlier), len(self.folds))
        except NoSolution as error:
            self._record(Record(self.candidate, params, start, failure=str(error)))
            return Trial(x)
        except workers.OutOfTime:
            return Trial(x)
        scores = {key: np.array([fold.scores[key] for fold in tested]) for key in tested[0].scores}
        loss = float(np.mean([fold.loss.value for fold in tested]))
        score = scores[self._scoring.key].mean()
        if is_first and not np.isfinite(score + loss):
            raise ValueError(
                f"scoring={self._scoring.name!r} is not finite on every fold. A fold may be too "
                "small for it, or lack a class."
            )
        seconds = np.array([fold.seconds for fold in tested])
        converged = all(fold.fit.model.converged_ for fold in tested)
        self._record(Record(self.candidate, params, start, loss, scores, converged, seconds))
        return Trial(x, loss, score, tested) if converged else Trial(x)

    def gradient(self, trial: Trial) -> np.ndarray:
        """Compute the loss's gradient in x. It is NaN where the loss is, or if time runs out."""
        if trial.gradient is None and trial.tested:
            with suppress(workers.OutOfTime):
                trial.gradient = self._gradient(trial.x, trial.tested)
        return np.nan * trial.x if trial.gradient is None else trial.gradient

    def _gradient(self, x: np.ndarray, tested: list[Tested]) -> np.ndarray:
        def of_fold(k: int) -> tunable.Gradient:
            return tested[k].fit.gradient(self.folds[k].held_out.X, *tested[k].loss[1:])

        found = self._each(of_fold, len(tested))
        by_grams = [one.by_gram for one in found]
        if self._stored_data and not self.candidate.steps.transforms:
            positions = [np.r_[fold.training.X, fold.held_out.X][:, 0] for fold in self.folds]
            n = len(self._stored_data[0].y)
            by_grams = [
                GramGradient.summed([by_grams[k] for k in some], [positions[k] for k in some], n)
                for some in self._sharing
            ]

        def in_kernel(matrix: int) -> np.ndarray:
            k = self._sharing[matrix][0]
            by_path = tested[k].fit.in_kernel(self.folds[k].held_out.X, by_grams[matrix])
            for p in self.candidate.per_feature:
                size = len(p.value)
                by_path[p.path] = np.bincount(self._columns[k], by_path[p.path], size + 1)[:size]
                by_path[p.path] *= self.factors[self._halves[k]].get(p.name, 1)
            return self.space.gradient(x, by_path=by_path)

        parts = [self.space.gradient(x, by_name=one.by_name) for one in found]
        if any(p.path for p in self.space.tuned):
            parts += self._each(in_kernel, len(by_grams))
        return np.sum(parts, 0) / len(tested)

    def _test(self, k: int, params: dict[str, Any], earlier: list[Any] | None) -> Tested:
        """Fit fold k, from its `earlier` model if there is one, and score it."""
        fold, model = self.folds[k], self._model(k, params, earlier[k] if earlier else None)
        if self._stored:
            model.kernel = next(
                self._stored[m] for m, some in enumerate(self._sharing) if k in some
            )
        if tunable.weighs_classes(model):
            model.class_weight = of_present_classes(model.class_weight, fold.training.y)
        with outcome.silence(), config_context(skip_parameter_validation=True):
            began = time.perf_counter()
            fit = tunable.fit(model, fold.training)
            fitted_at = time.perf_counter()
            X, y, weights = fold.held_out
            loss = self._scoring.loss(model, tunable.values_of(model, X), y, weights)
            scores = self._scoring.scores(fold.steps.with_last(model), *fold.scored, loss.value)
        return Tested(fit, scores, loss, (fitted_at - began, time.perf_counter() - fitted_at))

    def _model(self, k: int, params: dict[str, Any], earlier: Any = None) -> Any:
        """Copy the SVM, or an earlier fit of it, and set the parameters for fold k's columns."""
        model = copy(earlier or self._template)
        if self._stored_data:
            model.kernel = self._template.kernel
        if learned := self.candidate.learned:
            params = params | learned[self._halves[k]]
        factors = self.factors[self._halves[k]]
        params = params | {name: params[name] * factor for name, factor in factors.items()}
        for p in self.candidate.per_feature:
            # A column that only this fold has gets the geometric mean of the others' values.
            values = np.append(params[p.name], np.exp(np.log(params[p.name]).mean()))
            params = params | {p.name: values[self._columns[k]]}
        return model.set_params(**params)

    def _match_columns(self) -> list[np.ndarray]:
        """Find each fold's columns among those of all rows. The others go one past the end."""
        names = self.candidate.steps.column_names(self.candidate.survey.data.X)
        places = {name: j for j, name in enumerate(names)}
        own = (fold.steps.column_names(fold.training.X) for fold in self.folds)
        return [np.array([places.get(name, len(places)) for name in some]) for some in own]

    def _can_store(self) -> bool:
        """Tell whether to store the kernel. The folds' X is then only positions of rows.

        So no code of the user's may see it, as a subclass or a scorer function would.
        """
        model, survey = self._template, self.candidate.survey
        # A gamma such as "scale" that is not tuned has another value in each fold.
        follows_rows = (
            isinstance(getattr(model, "kernel", None), str)
            and isinstance(model.gamma, str)
            and all(p.name != "gamma" for p in self.space.tuned)
        )
        if (
            not (survey.is_costly or survey.is_wide)
            or follows_rows
            or self.candidate.steps.of_targets
        ):
            return False
        megabytes = 8 * _COPIES * len(self.folds) * len(survey.data.y) ** 2 / 2**20
        is_ours = type(model).__module__.startswith("jaxsvm.") and self._scoring.only_predicts
        return is_ours and megabytes <= model.cache_size

    def _plan_storage(self) -> list[Data]:
        """Give the rows of each matrix to store, and make the folds refer to them by position."""
        if not self.candidate.steps.transforms:
            self.folds = [fold.by_position(*fold.split) for fold in self.folds]
            halves = np.array(self._halves)
            self._sharing = [[*np.flatnonzero(halves == half)] for half in np.unique(halves)]
            return [self.candidate.survey.data] * len(self._sharing)
        found = []
        for k, fold in enumerate(self.folds):
            parts = (
                tunable.checked_data(self._template, d) for d in (fold.training, fold.held_out)
            )
            found.append(Data(*map(tunable.stacked, *parts)))
            positions = np.split(np.arange(len(found[k].y)), [len(fold.training.y)])
            self.folds[k] = fold.by_position(*positions)
        return found

    def _store(self, k: int, params: dict[str, Any]) -> StoredKernel:
        """Compute matrix k, unless the kernel is the same as in the evaluation before."""
        model = self._model(self._sharing[k][0], params)
        if self._stored and self._stored[k].is_that_of(model):
            return self._stored[k]
        return StoredKernel(model, self._stored_data[k])

    def _each(self, work: Callable[[int], T], n: int) -> list[T]:
        """Run work(k) for each k below n, in threads, or raise `OutOfTime`."""
        # Long folds keep every core busy by themselves.
        short = max(len(fold.training.y) for fold in self.folds) <= _SIDE_BY_SIDE
        deadline = np.inf if self._is_first else self.deadline
        mesh = getattr(self.candidate.model, "mesh", None)
        settings = (
            self._threads if short else 1,
            deadline,
            [*mesh.devices.flat] if mesh is not None else [],
        )
        config = get_config()  # scikit-learn keeps its settings for each thread.

        def configured(k: int) -> T:
            with config_context(**config):
                return work(k)

        # scikit-learn changes the warning filters for a moment in its input checks. Threads that
        # overlap in doing so restore the wrong ones, so they are restored here.
        with warnings.catch_warnings(), one_blas_thread() if short else nullcontext():
            return workers.side_by_side(configured, range(n), *settings) if n else []

    def _record(self, record: Record) -> None:
        self._count, self._is_first = self._count + 1, False
        self._on_record(record)


def _template_of(model: Any, y: np.ndarray) -> Any:
    """Set the SVM up as a fold fits it: quietly, with warm starts, and on one device."""
    settings: dict[str, Any] = dict(verbose=0, warm_start=True, mesh=None)
    if hasattr(model, "kernel") and is_regressor(model):
        # `tol` is in the units of y, and the search's cost should not depend on those.
        settings["tol"] = inputs.number("tol", model.tol) * max(y.std(), 1)
    return clone(model).set_params(**{k: v for k, v in settings.items() if hasattr(model, k)})
