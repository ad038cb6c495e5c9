"""`GradientSearchCV`: hyperparameters tuned by descending the cross-validated loss."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn import get_config
from sklearn.base import MetaEstimatorMixin, clone, is_classifier, is_regressor
from sklearn.model_selection import ParameterGrid, check_cv
from sklearn.utils import Tags, check_scalar, column_or_1d, get_tags, indexable
from sklearn.utils.metadata_routing import MetadataRouter
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm.auto import tqdm

from jaxsvm.dual.problem import NoSolution
from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.optimizers import OptaxEstimator, make_optimizer
from jaxsvm.estimators.search import results, scorers
from jaxsvm.estimators.search.candidate import Candidate, Shared
from jaxsvm.estimators.search.folds import Metadata, for_scorer, router_of, splitter_of
from jaxsvm.estimators.search.results import Record, RefittedMixin, if_refitted
from jaxsvm.estimators.search.scoring import Scoring
from jaxsvm.estimators.search.strategy import FEW_ROWS, Strategy
from jaxsvm.estimators.search.trials import Trials
from jaxsvm.estimators.search.tunable import check_tunable
from jaxsvm.estimators.steps import Steps
from jaxsvm.kernels.columns import dict_rows, is_dict
from jaxsvm.runtime.hardware import cpu
from jaxsvm.runtime.settings import own_settings
from jaxsvm.tuning.descent import LEARNING_RATE, default_optimizer

_RATE = LEARNING_RATE / 2  # The starts are nearer to the optimum than a user's guess would be.


@dataclass(eq=False, repr=False)
class GradientSearchCV(RefittedMixin, MetaEstimatorMixin, OptaxEstimator):
    """Tune an SVM's continuous hyperparameters by gradient descent instead of on a grid.

    The search tries a few starting points that come from the data. It then descends a smooth
    surrogate loss for the cross-validated score, differentiating through the fits, until that loss
    no longer falls. The best point is the evaluation with the highest true score.

    A kernel's arrays of over 16 entries, such as a network's weights or one gamma per feature, are
    first learned as by `tuning.learn_kernel`. Each fold is scored with values that never saw its
    held-out rows.

    After Ctrl-C, the attributes hold the best point so far, and `best_estimator_` is unfitted.

    Parameters
    ----------
    estimator : estimator
        An `SVC`, `NuSVC`, `SVR`, `NuSVR`, `OneClassSVM`, `SVDD`, `LinearSVC` or `LinearSVR`, or a
        Pipeline or `TransformedTargetRegressor` that ends in one. If it has a `mesh`, each fold is
        assigned to one of that mesh's devices.
    params : list of str, default=None
        The names to tune, as `set_params` knows them. By default they are C, nu, epsilon and all of
        the kernel's parameters. An unset `class_weight` is chosen too if the score depends on the
        threshold, as F1 does.
    bounds : dict, default=None
        A (lowest, highest) pair for each name. The default is a factor of 10⁴ around the start.
    choices : dict or list of dict, default=None
        Lists of discrete values to try, as in the grid of `GridSearchCV`. The other parameters are
        tuned for each combination, with an even share of the evaluations and the time.
    ard : bool, default=False
        Whether to tune one gamma per feature (automatic relevance determination).
    scoring : str, callable, list or dict, default=None
        Any scorer or scorers that `GridSearchCV` takes, or a JAX function `loss(f, y)` to be
        lowered. The default is accuracy for a classifier, R² for a regressor, and the area under
        the ROC curve for an outlier detector.
    cv : int, splitter or iterable, default=5
        A number of shuffled folds, a scikit-learn splitter, or (train, test) pairs of indices. The
        shuffled folds are stratified for a classifier, and keep the `groups` of `fit` together.
    optimizer : str, callable or optax.GradientTransformation, default=None
        An optax optimiser, its name, or a function that returns one.
    max_evaluations : int, default=50
        The limit on evaluations, each of which fits every fold.
    max_time : float, default=None
        The seconds after which the search stops, once it has one evaluation.
    n_jobs : int or None, default=-1
        The number of threads that fit folds side by side, where -1 is one for each core. Folds of
        over 4,096 rows use every core by themselves, and take turns.
    refit : bool, str or callable, default=True
        Whether to fit `best_estimator_` on all rows. With several scores, it names the one to
        raise. A function chooses `best_index_` from `cv_results_`.
    random_state : int or RandomState instance, default=0
        The seed that shuffles the folds.
    verbose : int, default=0
        Any value but 0 shows a progress bar.

    Attributes
    ----------
    best_params_ : dict
        The tuned parameters at the best point.
    best_score_ : float
        The mean cross-validated score at the best point.
    best_index_ : int
        The position of the best point in `history_` and `cv_results_`.
    best_estimator_ : estimator
        The estimator with `best_params_`, fitted on all rows. It exists only with `refit`.
    cv_results_ : dict
        The parameters, test scores, rank and times of each evaluation, under the keys that
        `GridSearchCV` uses.
    scorer_ : callable or dict
        The scorer, or with several scores a dict of them.
    multimetric_ : bool
        Whether there are several scores.
    refit_time_ : float
        The seconds that fitting the best SVM on all rows took. It exists only with `refit`.
    history_ : list of dict
        For each evaluation, the parameters, `loss`, `score`, `converged` and `start`. The last
        tells a starting point from a step of the descent.
    n_evaluations_ : int
        The number of evaluations.
    n_splits_ : int
        The number of folds.
    feature_relevances_ : ndarray of shape (n_features,)
        Each feature's share of Σ gamma · variance. It exists only with one gamma per feature.
    classes_ : ndarray of shape (n_classes,)
        The class labels, for a classifier.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had column names that are all strings.

    References
    ----------
    - Chapelle, Vapnik, Bousquet and Mukherjee (2002). Choosing multiple parameters for support
      vector machines. Machine Learning 46, 131-159.
    - Keerthi, Sindhwani and Chapelle (2007). An efficient method for gradient-based adaptation of
      hyperparameters in SVM models. Advances in Neural Information Processing Systems 19.

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> from jaxsvm import SVC
    >>> X, y = make_circles(60, noise=0.05, factor=0.5, random_state=0)
    >>> search = GradientSearchCV(SVC(), max_evaluations=3).fit(X, y)
    >>> sorted(search.best_params_), search.score(X, y)
    (['C', 'gamma'], 1.0)
    """

    estimator: Any
    _: KW_ONLY
    params: list[str] | None = None
    bounds: dict[str, tuple[Any, Any]] | None = None
    choices: Any = None
    ard: bool = False
    scoring: Any = None
    cv: Any = 5
    optimizer: Any = None
    max_evaluations: int = 50
    max_time: float | None = None
    n_jobs: int | None = -1
    refit: Any = True
    random_state: Any = 0
    verbose: int = 0

    # The search passes these on. It asks for them itself only if a user says so.
    __metadata_request__fit: ClassVar = {"groups": False, "sample_weight": False}
    __metadata_request__score: ClassVar = {"sample_weight": False}

    def fit(
        self, X: Any, y: Any, *, groups: Any = None, sample_weight: Any = None, **params: Any
    ) -> Self:
        """Search for the best parameters, and then refit the estimator with them.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows, as the estimator takes them.
        y : array-like of shape (n_samples,)
            The class labels or regression targets.
        groups : array-like of shape (n_samples,), default=None
            The group of each row. A number of folds, or a splitter such as `GroupKFold`, keeps each
            group on one side of every split.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. It counts in the scores and in the SVM's fits, but not in the
            earlier steps of a Pipeline. With metadata routing, it goes where it is requested.
        **params : dict
            Further arguments of the estimator's `fit`, such as `svc__sample_weight`. With metadata
            routing, they also reach a scorer or a splitter that requests them.

        Returns
        -------
        self : object
            The fitted search.
        """
        if self._search_and_refit(X, y, dict(params, groups=groups, sample_weight=sample_weight)):
            raise KeyboardInterrupt
        return self

    @if_refitted("predict")
    def score(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> float:
        """Score the best estimator by the metric that `scoring` names.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, as the estimator takes them.
        y : array-like of shape (n_queries,)
            The class labels or regression targets.
        sample_weight : array-like of shape (n_queries,), default=None
            The weight of each row in the score.
        **params : dict
            Further arguments of the scorer.

        Returns
        -------
        score : float
            The score. Higher is better.
        """
        check_is_fitted(self)
        best, svm = self.best_estimator_, Steps(self.best_estimator_).last
        X = dict_rows(X) if is_dict(X) else X
        y = scorers.labels_for(self.scoring, svm, column_or_1d(indexable(X, y)[1]))
        scoring = self._scoring(getattr(svm, "classes_", self._classes(y)))
        if params and get_config()["enable_metadata_routing"]:
            self.get_metadata_routing().validate_metadata(method="score", params=params)
        weights = None if sample_weight is None else inputs.row_weights(sample_weight, len(y))
        own = for_scorer(scoring.scorers[scoring.main], svm, params, weights)
        loss = -scoring.negated_loss(best, X, y, **own) if scorers.is_loss(self.scoring) else np.nan
        return float(scoring.scores(best, X, y, {scoring.main: own}, loss)[scoring.key])

    @property
    def scorer_(self) -> Any:
        """The scorer, or with several scores a dict of them. A loss is negated to give one."""
        check_is_fitted(self)
        scoring = self._scoring(getattr(self, "classes_", None))
        if scorers.are_several(self.scoring):
            return scoring.scorers
        return scoring.scorers["score"] or scoring.negated_loss

    def get_metadata_routing(self) -> MetadataRouter:
        """Get the routes of metadata, for scikit-learn.

        Returns
        -------
        routing : MetadataRouter
            From `fit` to the estimator, scorer and splitter, and from `score` to the scorer.
        """
        each = scorers.scorers_of(self.scoring, self.estimator)
        return router_of(self, self.estimator, each, self.cv).add_self_request(self)

    def __sklearn_tags__(self) -> Tags:
        return deepcopy(get_tags(self.estimator))

    @inputs.fit_method
    def _search_and_refit(self, X: Any, y: Any, params: dict) -> bool:
        """Return whether the search was interrupted, and yet has a result."""
        deadline = time.monotonic() + inputs.time_limit(self.max_time)
        inputs.count("max_evaluations", self.max_evaluations)
        grid = [(one, self._estimator_with(one)) for one in self._grid()]
        shared = self._shared(X, y, params)
        try:
            with settings_for(len(shared.y)):
                self._search(grid, shared, deadline)
                best = self._adopt(shared)
                if self.refit:
                    began = time.perf_counter()
                    self.best_estimator_ = best.candidate.fitted(best.tuned)
                    self.refit_time_ = time.perf_counter() - began
        except KeyboardInterrupt:
            if not shared.has_scores:
                raise
            with outcome.silence():
                self._adopt(shared)
            return True
        return False

    def _search(self, grid: list[tuple[dict, Any]], shared: Shared, deadline: float) -> None:
        """Tune each estimator of the grid, with an even share of the budget that is left."""
        records, key = shared.records, shared.scoring.key
        names = {name for _, one in grid for name in one.get_params()} if len(grid) > 1 else ()
        optimizer = default_optimizer(_RATE)
        if self.optimizer is not None:
            optimizer = make_optimizer(self.optimizer, _RATE)[0]

        def note(record: Record) -> None:
            records.append(record)
            best = records[results.best_index(records, key)].score(key)
            bar.set_postfix({shared.scoring.name: f"{best:.4f}"}, refresh=False)
            bar.update()

        with tqdm(desc="Tuning", total=self.max_evaluations, disable=not self.verbose) as bar:
            for done, (chosen, estimator) in enumerate(grid):
                left, now = len(grid) - done, time.monotonic()
                if now > deadline and shared.has_scores:
                    break
                share = (self.max_evaluations - len(records)) // left, now + (deadline - now) / left
                candidate = Candidate(estimator, chosen, shared, names, (now + share[1]) / 2)
                trials = Trials(candidate, *share, note)
                Strategy(trials, optimizer).run()
            bar.total = bar.n

    def _estimator_with(self, chosen: dict[str, Any]) -> Any:
        estimator = clone(self.estimator).set_params(**clone(chosen, safe=False))
        check_tunable(Steps(estimator).last)
        return estimator

    def _grid(self) -> list[dict[str, Any]]:
        grid = ParameterGrid(self.choices or {})
        if len(grid) > self.max_evaluations:
            raise ValueError(
                f"choices has {len(grid)} combinations, and each needs an evaluation or more. "
                f"Raise max_evaluations, which is {self.max_evaluations}."
            )
        if isinstance(self.params, dict):
            raise ValueError(
                f"params must be a list of the names to tune, got {self.params!r}. Give lists of "
                "values to try as choices=, and ranges as bounds=."
            )
        return list(grid)

    def _shared(self, X: Any, y: Any, params: dict[str, Any]) -> Shared:
        inputs.refuse_tracers(self, X, y, self.estimator.get_params())
        X = dict_rows(X) if is_dict(X) else X
        validate_data(self, X, y, skip_check_array=True)
        X, y = indexable(X, column_or_1d(y, warn=True))
        y = scorers.labels_for(self.scoring, self.estimator, y)
        scoring, cv = self._scoring(self._classes(y)), self._splitter(params.get("groups"))
        metadata = Metadata.of(params, self.estimator, scoring.scorers, cv, len(y))
        return Shared(self, X, y, metadata, scoring, self._splits)

    def _splitter(self, groups: Any) -> Any:
        stratified = not is_regressor(self.estimator)
        return splitter_of(self.cv, stratified, groups is not None, self.random_state)

    def _splits(self, X: Any, y: np.ndarray, **params: Any) -> list[tuple[Any, Any]]:
        cv = self._splitter(params.get("groups"))
        splitter = check_cv(cv, y, classifier=not is_regressor(self.estimator))
        if splits := list(splitter.split(X, y, **params)):
            return splits
        raise ValueError("cv gave no folds. A generator is spent after one use: make it a list.")

    def _scoring(self, classes: np.ndarray | None) -> Scoring:
        return Scoring(self.scoring, self.refit, self.estimator, classes)

    def _classes(self, y: np.ndarray) -> np.ndarray | None:
        return None if is_regressor(self.estimator) else np.unique(y)

    def _is_multimetric(self) -> bool:
        means = [name for name in self.cv_results_ if name.startswith("mean_test_")]
        return scorers.are_several(self.scoring) or len(means) > 1

    def _adopt(self, shared: Shared) -> Record:
        """Set the attributes from the evaluations so far, and return the best evaluation."""
        records, key = shared.records, shared.scoring.key
        if not shared.has_scores:
            raise NoSolution(records[0].failure)
        self.history_, self.cv_results_ = results.history(records, key), results.cv_results(records)
        self.multimetric_, index = self._is_multimetric(), results.best_index(records, key)
        if callable(self.refit):
            chosen, limits = self.refit(self.cv_results_), dict(min_val=0, max_val=len(records) - 1)
            index = check_scalar(chosen, "The index that refit returns", Integral, **limits)
        self.n_evaluations_, self.n_splits_ = len(records), len(shared.splits)
        self.best_index_, best = int(index), records[index]
        self.best_params_, self.best_score_ = best.params, best.score(key)
        optional = {
            "classes_": np.unique(shared.y) if is_classifier(self.estimator) else None,
            "best_estimator_": best.candidate.unfitted(best.tuned) if self.refit else None,
            "refit_time_": None,
            "feature_relevances_": best.candidate.relevances(best.tuned),
        }
        for name, value in optional.items():
            self.__dict__.pop(name, None)
            if value is not None:
                setattr(self, name, value)
        if shared.scoring.ignores_weights:
            outcome.warn("A scorer takes no sample_weight, so only the fits had them.", UserWarning)
        if failed := sum(not record.converged for record in records):
            effect = "Nothing was tuned" if failed == len(records) else "They did not steer it"
            outcome.warn(
                f"A fold did not converge, or had no solution, in {failed} of the search's "
                f"{len(records)} evaluations. {effect}. Try scaling X, narrower bounds or a higher "
                "max_iter."
            )
        return best


@contextmanager
def settings_for(n_rows: int) -> Iterator[None]:
    """Enter the estimators' JAX settings. With few rows, keep all programs on the CPU too."""
    with own_settings(), jax.default_device(cpu()) if n_rows <= FEW_ROWS else nullcontext():
        yield
