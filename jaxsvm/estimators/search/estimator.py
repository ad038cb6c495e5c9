"""`GradientSearchCV`: hyperparameters tuned by descending the cross-validated loss."""

import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from joblib import effective_n_jobs
from sklearn import get_config
from sklearn.base import MetaEstimatorMixin, clone, is_classifier, is_regressor
from sklearn.model_selection import KFold, ParameterGrid, StratifiedKFold, check_cv
from sklearn.utils import Tags, column_or_1d, get_tags, indexable
from sklearn.utils.metadata_routing import MetadataRouter, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm.auto import tqdm

from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.optimizers import OptaxEstimator, make_optimizer
from jaxsvm.estimators.search import results, scorers
from jaxsvm.estimators.search.candidate import Candidate, Shared
from jaxsvm.estimators.search.metadata import Metadata, router_of
from jaxsvm.estimators.search.results import Record
from jaxsvm.estimators.search.scoring import Scoring
from jaxsvm.estimators.search.selection import Wishes
from jaxsvm.estimators.search.space import Space
from jaxsvm.estimators.search.starts import Rough, rough_optimum
from jaxsvm.estimators.search.strategy import Strategy
from jaxsvm.estimators.search.trials import Allowance
from jaxsvm.estimators.search.tunable import check_tunable, checked_rows, values_of
from jaxsvm.estimators.steps import Steps
from jaxsvm.runtime.settings import own_settings
from jaxsvm.tuning.descent import LEARNING_RATE, default_optimizer

_RATE = LEARNING_RATE / 2  # The starts are nearer to the optimum than a user's guess would be.


def _refitted(method: str) -> Any:
    def check(search: "GradientSearchCV") -> bool:
        if not search.refit:
            raise AttributeError("With refit=False there is no best_estimator_ to predict with.")
        return hasattr(getattr(search, "best_estimator_", search.estimator), method)

    return available_if(check)


@dataclass(eq=False, repr=False)
class GradientSearchCV(MetaEstimatorMixin, OptaxEstimator):
    """Tune an SVM's continuous hyperparameters by gradient descent instead of on a grid.

    The search tries a few starting points that come from the data. It then descends a smooth
    surrogate loss for the cross-validated score, differentiating through the fits, until that loss
    no longer falls. The best point is the evaluation with the highest true score.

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
        A number of shuffled folds, which are stratified for a classifier, a scikit-learn splitter,
        or (train, test) pairs of indices.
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
        The parameters, test scores and rank of each evaluation, under the keys that `GridSearchCV`
        uses.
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

    _fixed: ClassVar[tuple[str, ...]] = ()  # Names that a subclass leaves as they are.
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
            The group of each row, for a splitter such as `GroupKFold`.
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
        if self._search_and_refit(X, y, params | dict(groups=groups, sample_weight=sample_weight)):
            raise KeyboardInterrupt
        return self

    @_refitted("predict")
    def predict(self, X: Any) -> np.ndarray:
        """Predict with the best estimator.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, as the estimator takes them.

        Returns
        -------
        predictions : ndarray of shape (n_queries,)
            The predicted labels or targets.
        """
        check_is_fitted(self)
        return self.best_estimator_.predict(X)

    @_refitted("decision_function")
    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the best estimator's decision values.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, as the estimator takes them.

        Returns
        -------
        values : ndarray
            The result of `best_estimator_.decision_function`, with an entry or a row for each row
            of X.
        """
        check_is_fitted(self)
        return self.best_estimator_.decision_function(X)

    @_refitted("predict_proba")
    def predict_proba(self, X: Any) -> np.ndarray:
        """Compute the best estimator's class probabilities.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, as the estimator takes them.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes)
            The probability of each class, in the order of `classes_`.
        """
        check_is_fitted(self)
        return self.best_estimator_.predict_proba(X)

    @_refitted("predict_log_proba")
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Compute the logarithms of the best estimator's class probabilities.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, as the estimator takes them.

        Returns
        -------
        log_probabilities : ndarray of shape (n_queries, n_classes)
            The log-probability of each class, in the order of `classes_`.
        """
        check_is_fitted(self)
        return self.best_estimator_.predict_log_proba(X)

    @_refitted("score_samples")
    def score_samples(self, X: Any) -> np.ndarray:
        """Compute the best outlier detector's scores.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, as the estimator takes them.

        Returns
        -------
        scores : ndarray of shape (n_queries,)
            The result of `best_estimator_.score_samples`, which is lower for outliers.
        """
        check_is_fitted(self)
        return self.best_estimator_.score_samples(X)

    @_refitted("predict")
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
        steps, y = Steps(self.best_estimator_), column_or_1d(indexable(X, y)[1])
        y = scorers.labels_for(self.scoring, steps.last, y)
        weights, loss = inputs.row_weights(sample_weight, len(y)), np.nan
        classes = getattr(steps.last, "classes_", self._classes(y))
        scoring = Scoring(self.scoring, self.refit, steps.last, classes)
        if scorers.is_loss(self.scoring):
            values = values_of(steps.last, checked_rows(steps.last, steps.transform(X)))
            with own_settings():
                loss = scoring.loss(steps.last, values, steps.transform_targets(y), weights)[0]
        if params and get_config()["enable_metadata_routing"]:
            params = dict(process_routing(self, "score", **params).scorer.score)
        if sample_weight is not None:
            # Weights that the scorer requests under another name come first.
            params.setdefault("sample_weight", weights)
        return float(scoring.scores(steps.whole, X, y, scoring.accepted(params), loss)[scoring.key])

    def get_metadata_routing(self) -> MetadataRouter:
        """Get the routes of metadata, for scikit-learn.

        Returns
        -------
        routing : MetadataRouter
            From `fit` to the estimator, scorer and splitter, and from `score` to the scorer.
        """
        return self._router().add_self_request(self)

    def __sklearn_tags__(self) -> Tags:
        return deepcopy(get_tags(self.estimator))

    def __setstate__(self, state: dict[str, object]) -> None:
        """Arguments that an older format lacks get the class's defaults."""
        super().__setstate__(state)
        for name in "ard", "scoring", "choices", "n_jobs":
            setattr(self, name, getattr(self, name))

    @inputs.fit_method
    @own_settings()
    def _search_and_refit(self, X: Any, y: Any, params: dict[str, Any]) -> bool:
        """Whether it was interrupted, and yet has a result."""
        seconds = np.inf if self.max_time is None else self.max_time
        deadline = time.monotonic() + inputs.number("max_time", seconds, inf=True)
        limit, grid = inputs.count("max_evaluations", self.max_evaluations), self._grid()
        estimators = [clone(self.estimator).set_params(**clone(one, safe=False)) for one in grid]
        for estimator in estimators:
            check_tunable(Steps(estimator).last)
        shared, threads = self._shared(X, y, params), effective_n_jobs(self.n_jobs)
        key, elsewhere = shared.scoring.key, {name for e in estimators for name in e.get_params()}
        ard = inputs.choice("ard", self.ard, (True, False))
        records: list[Record] = []
        candidates: list[Candidate] = []  # That of each record.

        def note(candidate: Candidate, record: Record) -> None:
            records.append(record)
            candidates.append(candidate)
            best = records[results.best_index(records, key)].score(key)
            bar.set_postfix({shared.scoring.name: f"{best:.4f}"}, refresh=False)
            bar.update()

        try:
            with tqdm(desc="Tuning", total=limit, disable=not self.verbose) as bar:
                for done, (chosen, estimator) in enumerate(zip(grid, estimators, strict=True)):
                    left, now = len(grid) - done, time.monotonic()
                    if records and now > deadline:
                        break
                    wishes = Wishes(
                        params=self.params,
                        bounds=self.bounds,
                        ard=ard,
                        chosen={*chosen, *self._fixed},
                        elsewhere=elsewhere if len(grid) > 1 else (),
                        thresholded=shared.scoring.thresholded,
                    )
                    allowance = Allowance(
                        evaluations=(limit - len(records)) // left,
                        deadline=now + (deadline - now) / left,
                        threads=threads,
                        needs_one=not records,
                    )
                    self._search(Candidate(estimator, chosen, shared, wishes), allowance, note)
                bar.total = bar.n
            self._adopt(records, candidates, shared)
            if self.refit:
                self.best_estimator_ = candidates[self.best_index_].fitted(self.best_params_)
        except KeyboardInterrupt:
            if not records:
                raise
            with outcome.silence():
                self._adopt(records, candidates, shared)
            return True
        return False

    def _search(
        self, candidate: Candidate, allowance: Allowance, note: Callable[[Candidate, Record], None]
    ) -> None:
        optimizer = default_optimizer(_RATE)
        if self.optimizer is not None:
            optimizer = make_optimizer(self.optimizer, _RATE)[0]
        trials = candidate.trials(allowance, note)
        rough = self._rough(candidate, trials.space, allowance.deadline)
        strategy = Strategy(trials, candidate.survey, optimizer)
        strategy.run(candidate.selection.given(trials.space), rough)

    def _rough(self, candidate: Candidate, space: Space, deadline: float) -> Rough | None:
        rough = rough_optimum(candidate.survey, space.tuned, deadline)
        # A row that is left out still has the rest of its group, which flatters local kernels.
        return rough._replace(informative=False) if rough and candidate.has_groups else rough

    def _grid(self) -> list[dict[str, Any]]:
        grid = ParameterGrid(self.choices or {})
        if len(grid) > self.max_evaluations:
            raise ValueError(
                f"choices has {len(grid)} combinations, and each needs an evaluation or more. "
                f"Raise max_evaluations, which is {self.max_evaluations}."
            )
        if isinstance(self.params, dict):
            outcome.warn(
                "params names what to tune, so its values are ignored. Give ranges as bounds, and "
                "lists of values to try as choices.",
                UserWarning,
            )
        return list(grid)

    def _shared(self, X: Any, y: Any, params: dict[str, Any]) -> Shared:
        validate_data(self, X, y, skip_check_array=True)
        X, y = indexable(X, column_or_1d(y, warn=True))
        y = scorers.labels_for(self.scoring, self.estimator, y)
        scoring = Scoring(self.scoring, self.refit, self.estimator, self._classes(y))
        metadata = Metadata.of(params, self._router, Steps(self.estimator).last, len(y))
        metadata = metadata._replace(score=scoring.accepted(metadata.score))
        return Shared(X, y, metadata, scoring, lambda: self._splits(X, y, **metadata.split))

    def _classes(self, y: np.ndarray) -> np.ndarray | None:
        return None if is_regressor(self.estimator) else np.unique(y)

    def _splits(self, X: Any, y: np.ndarray, **params: Any) -> list[tuple[Any, Any]]:
        stratified = not is_regressor(self.estimator)
        if isinstance(self.cv, Integral):
            kind = StratifiedKFold if stratified else KFold
            splitter = kind(self.cv, shuffle=True, random_state=self.random_state)
        else:
            splitter = check_cv(self.cv, y, classifier=stratified)
        if splits := list(splitter.split(X, y, **params)):
            return splits
        raise ValueError("cv gave no folds. A generator is spent after one use: make it a list.")

    def _router(self) -> MetadataRouter:
        own = scorers.is_loss(self.scoring)
        scorer = None if own else scorers.scorer_of(self.scoring, self.estimator)
        return router_of(self, self.estimator, scorer, self.cv)

    def _adopt(self, records: list[Record], candidates: list[Candidate], shared: Shared) -> None:
        key = shared.scoring.key
        self.history_, self.cv_results_ = results.history(records, key), results.cv_results(records)
        best = (
            self.refit(self.cv_results_)
            if callable(self.refit)
            else results.best_index(records, key)
        )
        self.n_evaluations_, self.n_splits_ = len(records), len(shared.splits)
        self.best_index_, self.best_params_ = int(best), records[best].params
        self.best_score_ = records[best].score(key)
        optional = {
            "classes_": np.unique(shared.y) if is_classifier(self.estimator) else None,
            "best_estimator_": candidates[best].unfitted(self.best_params_) if self.refit else None,
            "feature_relevances_": candidates[best].relevances(self.best_params_),
        }
        for name, value in optional.items():
            self.__dict__.pop(name, None)
            if value is not None:
                setattr(self, name, value)
        if failed := sum(not record.converged for record in records):
            effect = "Nothing was tuned" if failed == len(records) else "They did not steer it"
            outcome.warn(
                f"A fold did not converge, or had no solution, in {failed} of the search's "
                f"{len(records)} evaluations. {effect}. Try scaling X, narrower bounds or a higher "
                "max_iter."
            )
