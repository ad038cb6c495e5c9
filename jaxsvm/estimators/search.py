"""`GradientSearchCV`: hyperparameters tuned by descending the cross-validated loss."""

import itertools
import time
from copy import deepcopy
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.stats import rankdata
from sklearn.base import MetaEstimatorMixin, clone
from sklearn.model_selection import StratifiedKFold, check_cv
from sklearn.utils import Tags, check_scalar, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

from jaxsvm.dual.problem import Status
from jaxsvm.estimators import inputs, outcome, padding
from jaxsvm.estimators.optimizers import OptaxEstimator, make_optimizer, without_line_search
from jaxsvm.estimators.search_space import SearchSpace
from jaxsvm.estimators.solving import Task
from jaxsvm.estimators.svc import SVC
from jaxsvm.tuning.descent import LEARNING_RATE, default_optimizer, descend
from jaxsvm.tuning.folds import CrossValidation, Folds


def _refits(search: "GradientSearchCV") -> bool:
    if not search.refit:
        raise AttributeError("With refit=False there is no best_estimator_ to predict with.")
    return True


def _calibrates(search: "GradientSearchCV") -> bool:
    return _refits(search) and hasattr(search.estimator, "predict_proba")


class GradientSearchCV(MetaEstimatorMixin, OptaxEstimator):
    """Tune C and the kernel's positive parameters by gradient instead of by grid.

    Each evaluation fits all folds, starting from their last solutions, and differentiates a
    smoothed hinge loss through the fits. The descent is in log space, starts at the
    estimator's own values, and stops when the loss no longer falls. The best point is the
    evaluation with the highest cross-validated accuracy.

    Parameters:
        estimator: An `SVC`, for two classes.
        params: The names to tune, as `set_params` knows them; by default all.
        bounds: A (lowest, highest) pair by name; by default a factor of 10⁵ around the start.
        cv: A number of shuffled, stratified folds, a splitter, or (train, test) index pairs.
        optimizer: An optax optimiser, a function that returns one, or its name.
        max_evaluations: A limit on evaluations.
        max_time: Seconds after which no further evaluation starts.
        refit: Whether to fit `best_estimator_` on all rows.
        random_state: The seed that shuffles the folds.
        verbose: Whether to show a progress bar.

    Attributes:
        best_params_, best_score_, best_index_, best_estimator_, cv_results_, n_splits_: As in
            `GridSearchCV`.
        history_: For each evaluation, a dict of the parameters, `loss`, `score` and `converged`.
        n_evaluations_: Their number.

    >>> from sklearn.datasets import make_circles
    >>> X, y = make_circles(60, noise=0.05, factor=0.5, random_state=0)
    >>> search = GradientSearchCV(SVC(), max_evaluations=3).fit(X, y)
    >>> sorted(search.best_params_), search.score(X, y)
    (['C', 'gamma'], 1.0)
    """

    def __init__(
        self,
        estimator: SVC,
        *,
        params: list[str] | None = None,
        bounds: dict[str, tuple[float | None, float | None]] | None = None,
        cv: Any = 5,
        optimizer: Any = None,
        max_evaluations: int = 50,
        max_time: float | None = None,
        refit: bool = True,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.params = params
        self.bounds = bounds
        self.cv = cv
        self.optimizer = optimizer
        self.max_evaluations = max_evaluations
        self.max_time = max_time
        self.refit = refit
        self.random_state = random_state
        self.verbose = verbose

    @inputs.fit_method
    def fit(self, X: Any, y: Any, *, groups: Any = None, sample_weight: Any = None) -> Self:
        """Search, then refit. Sample weights count in the fits and in the scores."""
        if not isinstance(self.estimator, SVC):
            raise TypeError(f"estimator must be a jaxsvm.SVC, got {self.estimator!r}.")
        check_scalar(self.max_evaluations, "max_evaluations", Integral, min_val=1)
        seconds = (
            np.inf if self.max_time is None else inputs.number("max_time", self.max_time, inf=True)
        )
        deadline = time.monotonic() + seconds
        rows, labels = inputs.training_data(self, X, y)
        weights = inputs.row_weights(sample_weight, len(labels))
        self.classes_ = self.estimator._weigh(labels, weights)[0]
        if len(self.classes_) > 2:
            raise ValueError(
                f"Only binary classification is supported, and y has {len(self.classes_)} classes."
            )
        task = self.estimator._task(rows, weights)
        space = SearchSpace(self.estimator, task, self.params, self.bounds)
        folds = self._folds(
            task, list(self._splitter(labels).split(rows, labels, groups)), labels, weights
        )
        self._record(*self._search(task, space, folds, deadline), space)
        self.__dict__.pop("best_estimator_", None)
        if self.refit:
            best = clone(self.estimator).set_params(**self.best_params_)
            self.best_estimator_ = best.fit(X, y, sample_weight)
        return self

    @available_if(_refits)
    def decision_function(self, X: Any) -> np.ndarray:
        """The best estimator's decision values."""
        check_is_fitted(self)
        return self.best_estimator_.decision_function(X)

    @available_if(_refits)
    def predict(self, X: Any) -> np.ndarray:
        """The best estimator's labels."""
        check_is_fitted(self)
        return self.best_estimator_.predict(X)

    @available_if(_calibrates)
    def predict_proba(self, X: Any) -> np.ndarray:
        """The best estimator's probabilities."""
        check_is_fitted(self)
        return self.best_estimator_.predict_proba(X)

    @available_if(_calibrates)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Their logarithms."""
        check_is_fitted(self)
        return self.best_estimator_.predict_log_proba(X)

    @available_if(_refits)
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The best estimator's accuracy."""
        check_is_fitted(self)
        return self.best_estimator_.score(X, y, sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = deepcopy(get_tags(self.estimator))
        tags.classifier_tags.multi_class = False
        return tags

    def _splitter(self, labels: np.ndarray) -> Any:
        if isinstance(self.cv, Integral):
            return StratifiedKFold(self.cv, shuffle=True, random_state=self.random_state)
        return check_cv(self.cv, labels, classifier=True)

    def _folds(
        self, task: Task, splits: list[Any], labels: np.ndarray, weights: np.ndarray
    ) -> Folds:
        def weighted(indices: Any) -> np.ndarray:
            return weights * np.bincount(np.arange(len(labels))[indices], minlength=len(labels))

        if any(len(np.unique(labels[weighted(train) > 0])) < 2 for train, _ in splits):
            raise ValueError(
                "A training fold has only 1 class. Give each class more rows, or change cv."
            )
        training = [self.estimator._weigh(labels, weighted(train))[2] for train, _ in splits]
        validation = [weighted(test) for _, test in splits]
        if not splits or not all(fold.any() for fold in validation):
            raise ValueError(
                "cv must give folds that each validate on a row with weight above zero."
            )
        signs, size = (
            np.where(labels == self.classes_[1], 1.0, -1.0),
            padding.padded_size(len(labels)),
        )
        padded = (padding.pad_last(np.array(part), size) for part in (signs, training, validation))
        return Folds(padding.training_rows(task.kernel, task.rows), *padded)

    def _search(
        self, task: Task, space: SearchSpace, folds: Folds, deadline: float
    ) -> tuple[list[dict[str, Any]], np.ndarray]:
        """The history, and the accuracy of each evaluation on each fold."""
        cross_validate = CrossValidation(
            folds, task.tol, task.step_limit(len(folds.signs)), task.cache_size
        )
        history: list[dict[str, Any]] = []
        accuracies = []

        def evaluate(logs: np.ndarray) -> tuple[float, np.ndarray]:
            found = cross_validate(space.point(logs))
            if not history:
                outcome.raise_if_failed(found.solutions.status, outcome.NOT_SEPARABLE)
            converged = bool((found.solutions.status == Status.CONVERGED).all())
            scores = {"loss": found.loss, "score": float(found.accuracies.mean())}
            history.append(space.params(logs) | scores | {"converged": converged})
            accuracies.append(found.accuracies)
            # A fold that did not converge must not steer the descent.
            return found.loss if converged else np.nan, space.gradient(logs, found.gradient)

        optimizer = default_optimizer if self.optimizer is None else self.optimizer
        optimizer = make_optimizer(optimizer, LEARNING_RATE / 2)[0]
        steps = descend(evaluate, space.start, space.limits, without_line_search(optimizer))
        with tqdm(desc="Tuning", total=self.max_evaluations, disable=not self.verbose) as bar:
            for _ in itertools.islice(steps, self.max_evaluations):
                bar.set_postfix(
                    accuracy=f"{max(row['score'] for row in history):.4f}", refresh=False
                )
                bar.update()
                if time.monotonic() > deadline:
                    break
            bar.total = bar.n
        return history, np.array(accuracies)

    def _record(
        self, history: list[dict[str, Any]], accuracies: np.ndarray, space: SearchSpace
    ) -> None:
        unconverged = sum(not row["converged"] for row in history)
        if unconverged:
            effect = "They did not steer the descent" if history[1:] else "Nothing was tuned"
            outcome.warn(
                f"A fold did not converge in {unconverged} of {len(history)} evaluations. "
                f"{effect}. Try scaling X, a bound on C or a higher max_iter."
            )
        params = [{name: row[name] for name in space.names} for row in history]
        means = accuracies.mean(1)
        self.history_, self.n_evaluations_, self.n_splits_ = history, *accuracies.shape
        self.cv_results_ = {
            **{f"param_{name}": np.array([p[name] for p in params]) for name in space.names},
            "params": params,
            **{f"split{k}_test_score": scores for k, scores in enumerate(accuracies.T)},
            "mean_test_score": means,
            "std_test_score": accuracies.std(1),
            "rank_test_score": rankdata(-means, method="min").astype(np.int32),
        }
        merits = [(row["converged"], row["score"], -row["loss"]) for row in history]
        self.best_index_ = merits.index(max(merits))
        self.best_params_, self.best_score_ = (
            params[self.best_index_],
            float(means[self.best_index_]),
        )
