"""`GradientSearchCV`: hyperparameters tuned by descending the cross-validated loss."""

import time
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.stats import rankdata
from sklearn.base import MetaEstimatorMixin, clone, is_classifier
from sklearn.model_selection import KFold, StratifiedKFold, check_cv
from sklearn.utils import Tags, column_or_1d, get_tags, indexable
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm.auto import tqdm

from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.optimizers import OptaxEstimator, make_optimizer
from jaxsvm.estimators.search.choice import Choice
from jaxsvm.estimators.search.folds import make_folds, widen
from jaxsvm.estimators.search.scoring import Scoring
from jaxsvm.estimators.search.strategy import Strategy
from jaxsvm.estimators.search.survey import Survey
from jaxsvm.estimators.search.trials import Record, Trials
from jaxsvm.estimators.search.tunable import (
    Data,
    check_tunable,
    checked_data,
    checked_rows,
    outputs,
)
from jaxsvm.estimators.steps import Steps
from jaxsvm.runtime.settings import own_settings
from jaxsvm.tuning.descent import LEARNING_RATE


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
        An `SVC`, `NuSVC`, `SVR`, `NuSVR`, `LinearSVC` or `LinearSVR`, or a Pipeline that ends in
        one. If it has a `mesh`, each fold is assigned to one of that mesh's devices.
    params : list of str, default=None
        The names to tune, as `set_params` knows them. By default they are C, nu, epsilon and all of
        the kernel's parameters. `class_weight` is tuned only if it is named.
    bounds : dict, default=None
        A (lowest, highest) pair for each name. The default is a factor of 10⁴ around the start.
    ard : bool, default=False
        Whether to tune one gamma per feature (automatic relevance determination).
    scoring : str or callable, default=None
        scikit-learn's name for a metric, or a JAX function `loss(f, y)` to be lowered. The default
        is accuracy for a classifier and R² for a regressor.
    cv : int, splitter or iterable, default=5
        A number of shuffled folds, which are stratified for a classifier, a scikit-learn splitter,
        or (train, test) pairs of indices.
    optimizer : str, callable or optax.GradientTransformation, default=None
        An optax optimiser, its name, or a function that returns one.
    max_evaluations : int, default=50
        The limit on evaluations, each of which fits every fold.
    max_time : float, default=None
        The seconds after which the search stops, once it has one evaluation.
    refit : bool, default=True
        Whether to fit `best_estimator_` on all rows.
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
    ard: bool = False
    scoring: Any = None
    cv: Any = 5
    optimizer: Any = None
    max_evaluations: int = 50
    max_time: float | None = None
    refit: bool = True
    random_state: Any = 0
    verbose: int = 0

    def fit(self, X: Any, y: Any, *, groups: Any = None, sample_weight: Any = None) -> Self:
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
            earlier steps of a Pipeline.

        Returns
        -------
        self : object
            The fitted search.
        """
        if self._search_and_refit(X, y, groups, sample_weight):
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

    @_refitted("score")
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Score the best estimator by the metric that `scoring` names.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, as the estimator takes them.
        y : array-like of shape (n_queries,)
            The class labels or regression targets.
        sample_weight : array-like of shape (n_queries,), default=None
            The weight of each row in the score.

        Returns
        -------
        score : float
            The score. Higher is better.
        """
        check_is_fitted(self)
        steps = Steps(self.best_estimator_)
        model, y = steps.last, inputs.targets(steps.last, column_or_1d(indexable(X, y)[1]))
        found = outputs(model, checked_rows(model, steps.transform(X)))
        scoring = Scoring(self.scoring, getattr(model, "classes_", None))
        with own_settings():
            return scoring.score(model, found, y, inputs.row_weights(sample_weight, len(y)))

    def __sklearn_tags__(self) -> Tags:
        return deepcopy(get_tags(self.estimator))

    def __setstate__(self, state: dict[str, object]) -> None:
        """Format 1 had no `ard` and no `scoring`, which then get the class's defaults."""
        super().__setstate__(state)
        self.__dict__.update(ard=self.ard, scoring=self.scoring)

    @inputs.fit_method
    @own_settings()
    def _search_and_refit(self, X: Any, y: Any, groups: Any, sample_weight: Any) -> bool:
        """Whether it was interrupted, and yet has a result."""
        seconds = np.inf if self.max_time is None else self.max_time
        deadline = time.monotonic() + inputs.number("max_time", seconds, inf=True)
        limit = inputs.count("max_evaluations", self.max_evaluations)
        optimizer = None
        if self.optimizer is not None:
            optimizer = make_optimizer(self.optimizer, LEARNING_RATE / 2)[0]
        check_tunable(Steps(self.estimator).last)
        steps = Steps(self.estimator).unfitted()
        devices = steps.last._layout().device_list if hasattr(steps.last, "mesh") else []
        given, transformed, seen = self._data(steps, X, y, sample_weight)
        classes = np.unique(seen.y) if is_classifier(steps.last) else None
        scoring, survey = Scoring(self.scoring, classes), Survey(steps.last, seen)
        ard = inputs.choice("ard", self.ard, (True, False))
        choice = Choice(survey, steps, self.params, self.bounds, ard)

        splits = self._splitter(seen.y, classes is not None).split(given.X, seen.y, groups)
        folds = make_folds(steps, given, splits, choice.per_feature)
        if choice.ignores_empty_columns:
            widen(folds)
        space = choice.space(folds)
        names = steps.column_names(len(survey.variances())) if choice.per_feature else []
        records: list[Record] = []
        try:
            with tqdm(desc="Tuning", total=limit, disable=not self.verbose) as bar:

                def show() -> None:
                    best = records[_best(records)].scores.mean()
                    bar.set_postfix({scoring.name: f"{best:.4f}"}, refresh=False)
                    bar.update()

                trials = Trials(
                    space, folds, scoring, names, limit, deadline, records, show, devices
                )
                Strategy(trials, survey, optimizer).run(choice.given(space))
                bar.total = bar.n
            self._adopt(records, steps, classes, choice)
            if self.refit:
                steps.last.fit(transformed, seen.y, seen.weights)
        except KeyboardInterrupt:
            if not records:
                raise
            with outcome.silence():
                self._adopt(records, steps, classes, choice)
            return True
        return False

    def _data(self, steps: Steps, X: Any, y: Any, sample_weight: Any) -> tuple[Data, Any, Data]:
        """What the folds are cut from, what the last step is given, and that checked."""
        validate_data(self, X, y, skip_check_array=True)
        X, y = indexable(X, column_or_1d(y, warn=True))
        weights = inputs.row_weights(sample_weight, len(y)) if len(y) else y
        transformed = steps.fit_transform(X, y)
        seen = Data(*checked_data(clone(steps.last), transformed, y), weights)
        return seen._replace(X=X) if steps.transforms else seen, transformed, seen

    def _splitter(self, y: np.ndarray, stratified: bool) -> Any:
        if isinstance(self.cv, Integral):
            kind = StratifiedKFold if stratified else KFold
            return kind(self.cv, shuffle=True, random_state=self.random_state)
        return check_cv(self.cv, y, classifier=stratified)

    def _adopt(self, records: list[Record], steps: Steps, classes: Any, choice: Choice) -> None:
        params = [{steps.prefix + k: v for k, v in record.params.items()} for record in records]
        scores = np.array([record.scores for record in records])
        means, best = scores.mean(1), _best(records)
        self.history_ = [
            named | dict(loss=r.loss, score=float(mean), converged=r.converged, start=r.start)
            for named, r, mean in zip(params, records, means, strict=True)
        ]
        merits = np.where([record.converged for record in records], means, -np.inf)
        self.cv_results_ = {
            **{f"param_{name}": _column([p[name] for p in params]) for name in params[0]},
            "params": params,
            **{f"split{k}_test_score": column for k, column in enumerate(scores.T)},
            "mean_test_score": means,
            "std_test_score": scores.std(1),
            "rank_test_score": rankdata(-np.nan_to_num(merits, nan=-np.inf), "min").astype("i4"),
        }
        self.n_evaluations_, self.n_splits_ = scores.shape
        self.best_index_, self.best_params_ = best, params[best]
        self.best_score_ = float(means[best])
        optional = {
            "classes_": classes,
            "best_estimator_": steps.whole.set_params(**params[best]) if self.refit else None,
            "feature_relevances_": choice.relevances(records[best].params),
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


def _best(records: list[Record]) -> int:
    merits = [
        (record.converged, *np.nan_to_num([record.scores.mean(), -record.loss], nan=-np.inf))
        for record in records
    ]
    return merits.index(max(merits))


def _column(values: list[Any]) -> np.ndarray:
    """With one entry for each evaluation, whatever a value is."""
    return np.fromiter(values, float if isinstance(values[0], float) else object)
