"""`AutoSVC` and `AutoSVR`: from a raw table to an exact SVM with a learned kernel."""

import time
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin, clone, is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm.auto import tqdm

from jaxsvm.estimators import inputs, labels
from jaxsvm.estimators.auto.columns import Columns, columns_of, reading_tables
from jaxsvm.estimators.base import Estimator
from jaxsvm.estimators.search import GradientSearchCV
from jaxsvm.estimators.search.estimator import settings_for
from jaxsvm.estimators.search.scoring import Scoring
from jaxsvm.estimators.search.strategy import Start
from jaxsvm.estimators.svc import SVC
from jaxsvm.estimators.svr import SVR
from jaxsvm.kernels import PoweredExponential
from jaxsvm.tuning.learner import SAMPLE, Examples, clip_outliers
from jaxsvm.tuning.table import Learned, TableKernels, learn

_LEARNING, _VALIDATION = 0.4, 0.7  # The shares of `max_time` by which these have ended.
_CAUTION = 4  # The factor by which a classifier's C may start below its limit.
_LAST_FIT = 1  # The seconds that the last fit may always take, since without it there is no model.
_ROWS, _FOLDS = 3000, 5  # The most rows and folds that the validation uses.
_MANY_ROWS = 1024  # With more, the validation has fewer folds and more evaluations.
# The kernel has seen these rows, so a long descent would follow its overfitting to a huge C.
# A third of the evaluations may be starts, so only a long table gets a second.
_EVALUATIONS, _WITH_MANY_ROWS, _WITH_CLASS_WEIGHTS = 4, 6, 16


@dataclass(eq=False, repr=False, kw_only=True)
class AutoEstimator(Estimator):
    max_time: float | None = None
    scoring: Any = None
    random_state: Any = 0
    verbose: int = 0

    @inputs.fit_method
    def fit(self, X: Any, y: Any) -> Self:
        """Learn a kernel for the table, tune an SVM with it, and fit that on all rows.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
            The raw table. A column may hold numbers, dates, categories or text that names
            categories, with NaN or None where a value is missing.
        y : array-like of shape (n_samples,)
            The class labels or regression targets.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        began = time.monotonic()
        limit = inputs.number(
            "max_time", np.inf if self.max_time is None else self.max_time, inf=True
        )
        y = inputs.targets(self, validate_data(self, y=y))
        table = columns_of(self, X, reset=True)
        check_consistent_length(table[0].values, y)
        weights = self._weights(y)
        if len(y) < 2:
            raise ValueError("Learning a kernel needs 2 rows or more, got 1 sample.")
        # An unknown score is refused now, and not after the learning.
        thresholded = Scoring(
            self.scoring, False, self, getattr(self, "classes_", None)
        ).thresholded

        self._columns = Columns().fit(X)
        features, live = self._columns.features(table), np.flatnonzero(weights)
        examples = Examples.of(features[live], y[live], weights[live], is_classifier(self))
        kinds = np.unique(self._columns.kinds_, return_inverse=True)[1]
        family = TableKernels(examples.rows, self._columns.columns_, kinds)
        random = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        self.history_: list[dict[str, Any]] = []
        learned = self._learned(family, examples, random, began + _LEARNING * limit)
        svm = self._svm(learned, y, weights)

        options: dict[str, Any] = dict(scoring=self.scoring, verbose=self.verbose)
        if learned.flexible and is_classifier(self):
            # The classes look more separable on the rows that the kernel was learned from, so its
            # C is only an upper limit, which validation on the same rows must not raise.
            options["bounds"], svm.C = {"C": (None, svm.C)}, svm.C / _CAUTION
        svm, steps = _validated(
            svm, examples, y[live], random, began + _VALIDATION * limit, thresholded, options
        )
        self.history_ += steps
        left = max(began + limit - time.monotonic(), _LAST_FIT)
        self._model = svm.set_params(max_time=left, verbose=self.verbose).fit(features, y)
        self._model.set_params(max_time=None, verbose=False)
        self.kernel_ = self._model.kernel_
        self.feature_relevances_ = family.relevances(self.kernel_, self.n_features_in_)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class or the target of each row.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_queries, n_features)
            The raw table, with the columns that `fit` saw.

        Returns
        -------
        predictions : ndarray of shape (n_queries,)
            The predicted labels or targets.
        """
        features = self._features(X)
        return self._model.predict(features)

    @property
    def best_estimator_(self) -> Pipeline:
        """The fitted Pipeline of the step that makes features, and the SVM."""
        check_is_fitted(self)
        return Pipeline([("columns", self._columns), ("svm", self._model)])

    def __sklearn_tags__(self) -> Tags:
        return reading_tables(super().__sklearn_tags__())

    def _weights(self, y: np.ndarray) -> np.ndarray:
        return np.ones(len(y))

    def _svm(self, learned: Learned, y: np.ndarray, weights: np.ndarray) -> Any:
        raise NotImplementedError

    def _features(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._columns.features(columns_of(self, X, reset=False))

    def _learned(
        self, family: TableKernels, examples: Examples, random: np.random.Generator, deadline: float
    ) -> Learned:
        def report(stage: str, kernel: PoweredExponential, loss: float) -> None:
            relevances = family.relevances(kernel, self.n_features_in_)
            step = dict(stage=stage, loss=float(loss), power=kernel.power, relevances=relevances)
            self.history_.append(step)
            bar.set_postfix(stage=stage, loss=f"{loss:.4f}", refresh=False)
            bar.update()

        bar = tqdm(desc="Learning the kernel", unit=" steps", disable=not self.verbose)
        with bar, settings_for(len(examples.rows)):
            return learn(family, examples, random, deadline, report)


def _calibrates(classifier: "AutoSVC") -> bool:
    if not classifier.probability:
        raise AttributeError("predict_proba is not available when probability=False.")
    return True


@dataclass(eq=False, repr=False, kw_only=True)
class AutoSVC(ClassifierMixin, AutoEstimator):
    """A support vector classifier that takes a raw table and learns its own kernel.

    It learns a scale for each column, the kernel's shape, and a full linear map of the columns, as
    far as held-out rows support each. It then tunes C and the kernel's width by cross-validation,
    and ends as an exact `SVC`.

    Parameters
    ----------
    max_time : float, default=None
        The seconds that `fit` may take. Learning and tuning are cut short to leave 30% of them for
        the last fit, which gets at least one second, and warns if that is too little.
    scoring : str or callable, default=None
        The score for which C, the width and unset class weights are chosen, as in
        `GradientSearchCV`. The default is accuracy.
    random_state : int or RandomState instance, default=0
        The seed of the samples and the folds.
    verbose : int, default=0
        Any value but 0 shows progress bars.
    class_weight : dict or "balanced", default=None
        Each class's factor on C, as in `SVC`. It counts in the learning too.
    probability : bool, default=False
        Whether to calibrate the SVM, for `predict_proba`.

    Attributes
    ----------
    best_estimator_ : Pipeline
        The step that turns columns into features, and the fitted `SVC`.
    kernel_ : kernels.PoweredExponential
        The learned kernel, on the features that `best_estimator_[0].transform(X)` gives.
    feature_relevances_ : ndarray of shape (n_features_in_,)
        Each input column's share of the kernel's squared distances.
    history_ : list of dict
        The `stage` and the `loss` of each step. A step of the learning also has the kernel's
        `power` and `relevances`. One of the last stage, "validation", has `C` and the `score`.
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had column names that are all strings.

    References
    ----------
    - Cawley and Talbot (2007). Preventing over-fitting during model selection via Bayesian
      regularisation of the hyper-parameters. Journal of Machine Learning Research 8, 841-861.

    Examples
    --------
    >>> X = [[age, colour] for age in range(20, 70, 2) for colour in ("red", "blue")]
    >>> y = [age > 45 and colour == "red" for age, colour in X]
    >>> AutoSVC().fit(X, y).predict([[65, "red"], [65, "blue"], [25, None]]).tolist()
    [True, False, False]
    """

    class_weight: dict[Any, float] | str | None = None
    probability: bool = False

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the SVM's decision values.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_queries, n_features)
            The raw table, with the columns that `fit` saw.

        Returns
        -------
        values : ndarray of shape (n_queries,) or (n_queries, n_classes)
            With two classes, a value that is positive for the second. With more, a score for each.
        """
        features = self._features(X)
        return self._model.decision_function(features)

    @available_if(_calibrates)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Estimate the probability of each class. It needs `probability=True`.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_queries, n_features)
            The raw table, with the columns that `fit` saw.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes)
            The probability of each class, in the order of `classes_`.
        """
        return np.exp(self.predict_log_proba(X))

    @available_if(_calibrates)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Compute the logarithm of `predict_proba`. It needs `probability=True`.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_queries, n_features)
            The raw table, with the columns that `fit` saw.

        Returns
        -------
        log_probabilities : ndarray of shape (n_queries, n_classes)
            The log-probability of each class, in the order of `classes_`.
        """
        features = self._features(X)
        return self._model.predict_log_proba(features)

    def _weights(self, y: np.ndarray) -> np.ndarray:
        inputs.choice("probability", self.probability, (True, False))
        self.classes_, codes = np.unique(y, return_inverse=True)
        return labels.class_weights(self.class_weight, self.classes_, codes, np.ones(len(y)))[codes]

    def _svm(self, learned: Learned, y: np.ndarray, weights: np.ndarray) -> SVC:
        C = float(learned.C / weights.mean(where=weights > 0))
        options: dict[str, Any] = dict(class_weight=self.class_weight, probability=self.probability)
        return SVC(kernel=learned.kernel, C=C, **options)


@dataclass(eq=False, repr=False, kw_only=True)
class AutoSVR(RegressorMixin, AutoEstimator):
    """A support vector regressor that takes a raw table and learns its own kernel.

    It learns a scale for each column, the kernel's shape, and a full linear map of the columns, as
    far as held-out rows support each. It then tunes C, epsilon and the kernel's width by
    cross-validation, and ends as an exact `SVR`.

    Parameters
    ----------
    max_time : float, default=None
        The seconds that `fit` may take. Learning and tuning are cut short to leave 30% of them for
        the last fit, which gets at least one second, and warns if that is too little.
    scoring : str or callable, default=None
        The score for which C, epsilon and the width are chosen, as in `GradientSearchCV`. The
        default is R².
    random_state : int or RandomState instance, default=0
        The seed of the samples and the folds.
    verbose : int, default=0
        Any value but 0 shows progress bars.

    Attributes
    ----------
    best_estimator_ : Pipeline
        The step that turns columns into features, and the fitted `SVR`.
    kernel_ : kernels.PoweredExponential
        The learned kernel, on the features that `best_estimator_[0].transform(X)` gives.
    feature_relevances_ : ndarray of shape (n_features_in_,)
        Each input column's share of the kernel's squared distances.
    history_ : list of dict
        The `stage` and the `loss` of each step. A step of the learning also has the kernel's
        `power` and `relevances`. One of the last stage, "validation", has `C` and the `score`.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had column names that are all strings.

    References
    ----------
    - Cawley and Talbot (2007). Preventing over-fitting during model selection via Bayesian
      regularisation of the hyper-parameters. Journal of Machine Learning Research 8, 841-861.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(200, 4))
    >>> model = AutoSVR().fit(X, np.sin(2 * X[:, 1]))
    >>> int(model.feature_relevances_.argmax())
    1
    """

    def _svm(self, learned: Learned, y: np.ndarray, weights: np.ndarray) -> SVR:
        unit = float(clip_outliers(y).std()) or 1.0
        C, epsilon = (float(unit * size) for size in (learned.C, learned.epsilon))
        return SVR(kernel=learned.kernel, C=C, epsilon=epsilon, tol=1e-3 * max(unit, 1))


def _validated(
    svm: Any,
    examples: Examples,
    y: np.ndarray,
    random: np.random.Generator,
    deadline: float,
    thresholded: bool,
    options: dict[str, Any],
) -> tuple[Any, list[dict[str, Any]]]:
    """Tune C, epsilon and the kernel's width on real folds. Return the SVM and the steps."""
    rows = examples.sample(np.arange(len(y)), _ROWS, random)
    rows = rows[y[rows].argsort(kind="stable")]
    # The search scales a regressor's `tol` by the targets itself.
    plain = clone(svm).set_params(tol=1e-3)
    if is_regressor(svm):
        y, k = clip_outliers(y), min(_FOLDS, len(rows) // 2)
    else:
        # Every fold needs a row of every class, so a class of one row is left out.
        classes, sizes = np.unique(y[rows], return_counts=True)
        classes, sizes = classes[sizes > 1], sizes[sizes > 1]
        rows = rows[np.isin(y[rows], classes)]
        k = int(sizes.min(initial=_FOLDS)) * (len(classes) > 1)
        if isinstance(stated := svm.class_weight, dict):
            plain.class_weight = {label: stated.get(label, 1) for label in classes.tolist()}
    k = min(k, 3) if len(rows) > _MANY_ROWS else k  # Long folds vary less, and cost more.
    if k < 2 or (seconds := deadline - time.monotonic()) <= 0:
        return svm, []
    held = [np.arange(len(rows)) % k == fold for fold in range(k)]
    evaluations = _WITH_MANY_ROWS if len(rows) > _MANY_ROWS else _EVALUATIONS
    evaluations = _WITH_CLASS_WEIGHTS if thresholded else evaluations
    limits: dict[str, Any] = dict(max_evaluations=evaluations, max_time=seconds, refit=False)
    # A choice with one value keeps the kernel's shape out of the search.
    shape = {"kernel__power": [svm.kernel.power], "kernel__projection": [svm.kernel.projection]}
    cv = [(~test, test) for test in held]
    search = GradientSearchCV(plain, choices=shape, cv=cv, **limits, **options)
    # A second start is narrower, since more rows than a sample has can resolve more.
    gamma = svm.kernel.gamma * max(len(rows) / SAMPLE, 1) ** 0.5
    start = dict(C=svm.C, epsilon=getattr(svm, "epsilon", 0), kernel__gamma=gamma)
    search._fit_from(Start(start, pace=0), examples.rows[rows], y[rows])
    steps = [
        dict(stage="validation", loss=step["loss"], C=step["C"], score=step["score"])
        for step in search.history_
    ]
    return svm.set_params(**search.best_params_), steps
