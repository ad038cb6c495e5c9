"""From `scoring` to a scikit-learn scorer, and to the smooth loss that is nearest to it.

A scorer from `make_scorer` has no public attribute for its metric or its `pos_label`. So it is
tried on made-up predictions, and its result is compared with those of the known metrics.
"""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_outlier_detector

from jaxsvm.tuning import losses

_OF_COUNTS = "f1", "precision", "recall", "jaccard"
_MADE = type(metrics.make_scorer(metrics.r2_score))  # The class of what `make_scorer` returns.
_ROWS = 97  # The number of made-up rows, besides two for each class.
_agree = partial(np.isclose, rtol=1e-9, atol=0)


class Metric(NamedTuple):
    name: str  # As scikit-learn names its scorers. It is empty for an unknown metric.
    positive: int | None = None  # The position of the positive class among two, if it is known.


class Nearest(NamedTuple):
    """The smooth loss that stands for the metrics whose names match a pattern."""

    pattern: str  # To find in a metric's name.
    surrogate: losses.Surrogate
    binary: bool = False  # Whether the surrogate needs two classes.
    thresholded: bool = True  # Whether weighting the classes can raise the score.
    one_sided: bool = False  # Whether the surrogate must know which class is positive.


# The first that matches is taken, and the last matches anything.
_FOR_CLASSES = (
    Nearest("roc_auc", losses.roc_auc, binary=True, thresholded=False),
    Nearest("average_precision", losses.average_precision, thresholded=False, one_sided=True),
    Nearest("balanced_accuracy|recall.*macro", losses.balanced_error),
    Nearest(
        "accuracy|zero_one|micro|log_loss|hinge_loss|brier|roc_auc|average_precision",
        losses.error,
        thresholded=False,
    ),
    Nearest("weighted", losses.f1_weighted),
    Nearest("macro|matthews|kappa", losses.f1_macro),
    Nearest("f1|fbeta|jaccard|precision|recall", losses.f1, one_sided=True),
    Nearest("f1|fbeta|jaccard|precision|recall", losses.f1_macro),
    Nearest("", losses.error),
)
_FOR_TARGETS = (
    Nearest("absolute|pinball", losses.absolute_error),
    Nearest("root_mean_squared", losses.root_squared_error),
    Nearest("squared", losses.squared_error),
    Nearest("", losses.unexplained),
)


def is_loss(scoring: Any) -> bool:
    """Tell whether this is a JAX `loss(f, y)`, and not a `scorer(estimator, X, y)`."""
    if not callable(scoring):
        return False
    signature = inspect.signature(scoring)
    try:
        signature.bind("f", "y")
    except TypeError:
        return False
    names = list(signature.parameters)
    return names[0] != "estimator" and names[2:3] not in (["y"], ["y_true"])


def by_name(scoring: Any, estimator: Any) -> dict[str, Any]:
    """Key each of several scores by its name, or the only one by "score"."""
    if isinstance(scoring, list | tuple | set):
        return {name: name for name in (sorted(scoring) if isinstance(scoring, set) else scoring)}
    if isinstance(scoring, dict):
        return scoring
    return {"score": "roc_auc" if scoring is None and is_outlier_detector(estimator) else scoring}


def labels_for(scoring: Any, estimator: Any, y: np.ndarray) -> np.ndarray:
    """For a detector with a named score, recode y as its predictions are: 1 or −1."""
    if not (is_outlier_detector(estimator) and isinstance(scoring, str | None)):
        return y
    return np.where(y == np.unique(y)[-1], 1, -1)


def is_function(scoring: Any) -> bool:
    """Tell whether a score is the user's own code, and not a name or from `make_scorer`."""
    return not isinstance(scoring, str | _MADE | None)


def are_several(scoring: Any) -> bool:
    return isinstance(scoring, list | tuple | set | dict)


def scorers_of(scoring: Any, estimator: Any, classes: np.ndarray | None = None) -> dict[str, Any]:
    """Build the scorers, under the keys of `by_name`. For a loss, the scorer is None."""
    if is_loss(scoring):
        return {"score": None}
    given = by_name(scoring, estimator)
    if not given or not all(isinstance(name, str) for name in given):
        raise ValueError(
            f"Several scores must be a list of names or a dict of named scorers, got {scoring!r}."
        )
    return {name: metrics.check_scoring(estimator, _made(s, classes)) for name, s in given.items()}


def metric_of(scoring: Any, classes: np.ndarray | None) -> Metric:
    """Identify one score. Of a user's own function, only the name is known."""
    if isinstance(scoring, _MADE):
        return recognised(scoring, classes)
    if scoring is None:
        return Metric("r2" if classes is None else "accuracy")
    if not isinstance(scoring, str):
        return Metric(getattr(getattr(scoring, "func", scoring), "__name__", ""))
    # As in scikit-learn, the label 1 is positive. Without that label, the second is.
    two = classes is not None and len(classes) == 2
    return Metric(scoring, int(np.asarray(classes).tolist()[0] != 1) if two else None)


def nearest(metric: Metric, classes: np.ndarray | None) -> Nearest:
    """Choose the smooth loss for a metric. `classes` is None for regression."""
    if classes is None:
        return next(row for row in _FOR_TARGETS if re.search(row.pattern, metric.name))
    return next(
        row
        for row in _FOR_CLASSES
        if re.search(row.pattern, metric.name)
        and not (row.binary and len(classes) > 2)
        and not (row.one_sided and metric.positive is None)
    )


def _made(scoring: Any, classes: np.ndarray | None) -> Any:
    """Make a named scorer take any two labels, and quietly give 0 to a class never predicted."""
    if not isinstance(scoring, str) or classes is None or scoring not in metrics.get_scorer_names():
        return scoring
    family, _, average = scoring.partition("_")
    if len(classes) > 2 and (scoring in _OF_COUNTS or scoring == "roc_auc"):
        raise ValueError(f"scoring={scoring!r} is for 2 classes, and y has {len(classes)}.")
    positive = classes.tolist()[0 if metric_of(scoring, classes).positive == 0 else -1]
    if family in _OF_COUNTS:
        options = dict(average=average or "binary", pos_label=None if average else positive)
        return metrics.make_scorer(getattr(metrics, f"{family}_score"), zero_division=0, **options)
    if scoring == "average_precision" and len(classes) == 2:
        options = dict(response_method="decision_function", pos_label=positive)
        return metrics.make_scorer(metrics.average_precision_score, **options)
    return scoring


class _GivenScores(ClassifierMixin, BaseEstimator):
    """A classifier whose input is already the score of each class."""

    def __init__(self, classes: np.ndarray) -> None:
        self.classes = self.classes_ = classes
        self.predicted_ = False

    def predict(self, X: np.ndarray) -> np.ndarray:
        self.predicted_ = True
        return self.classes_[X.argmax(1)]

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        return X[:, 1] - X[:, 0] if len(self.classes_) == 2 else X

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return softmax(X, 1)


class _GivenTargets(RegressorMixin, BaseEstimator):
    """A regressor whose input is already its prediction."""

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X


def recognised(scorer: Callable[..., float], classes: np.ndarray | None) -> Metric:
    """Find the scorer's metric. `classes` is None for regression."""
    # A metric that cannot score made-up rows is unknown. A true fault shows on the first fold.
    with suppress(Exception):
        return _of_targets(scorer) if classes is None else _of_classes(scorer, classes)
    return Metric("")


def _of_targets(scorer: Callable[..., float]) -> Metric:
    y, errors = 1 + np.random.default_rng(0).random((2, _ROWS))
    scores = [scorer(_GivenTargets(), y + k * errors, y) for k in range(3)]
    if _agree(abs(scores[1]), np.mean(errors**2)):
        return Metric("mean_squared_error")
    if _agree(scores[1] ** 2, np.mean(errors**2)):
        return Metric("root_mean_squared_error")
    # Absolute errors and the pinball loss are linear in the size of the errors.
    return Metric("absolute_error" if _agree(*np.diff(scores)) else "")


def _of_classes(scorer: Callable[..., float], classes: np.ndarray) -> Metric:
    random, k = np.random.default_rng(0), len(classes)
    codes = np.r_[np.arange(2 * k) % k, (k * random.random(_ROWS) ** 2).astype(int)]
    sides = range(2) if k == 2 else ()
    scores, model = random.normal(size=(len(codes), k)) + np.eye(k)[codes], _GivenScores(classes)

    def matches(found: float, expected: Any) -> bool:
        """A loss such as the error rate is one minus its score."""
        return bool(_agree(abs(found), [abs(expected), 1 - expected]).any())

    found = scorer(model, scores, classes[codes])
    if not model.predicted_:
        for side in sides:
            ranked = codes == side, scores[:, side] - scores[:, 1 - side]
            if matches(found, metrics.average_precision_score(*ranked)):
                return Metric("average_precision", side)
            if matches(found, metrics.roc_auc_score(*ranked)):
                return Metric("roc_auc")
        return Metric("log_loss")
    right = scores.argmax(1) == codes
    if matches(found, right.mean()):
        return Metric("accuracy")
    recall = np.mean(np.bincount(codes, right) / np.bincount(codes))
    if matches(found, recall) or matches(found, (k * recall - 1) / (k - 1)):  # Adjusted for chance.
        return Metric("balanced_accuracy")

    # Here each class is predicted as often as it occurs. Its precision, its recall and every F-beta
    # are then one number, and Matthews' correlation equals Cohen's kappa.
    predicted = np.r_[codes[:k], random.permutation(codes[k:])]
    found, sizes = scorer(model, np.eye(k)[predicted], classes[codes]), np.bincount(codes)
    f1 = np.bincount(codes, predicted == codes) / sizes
    for by_class in f1, f1 / (2 - f1):  # The second is Jaccard's index.
        expected = {Metric("f1", side): by_class[side] for side in sides}
        expected[Metric("f1_macro")] = by_class.mean()
        expected[Metric("f1_weighted")] = np.average(by_class, weights=sizes)
        for metric, value in expected.items():
            if matches(found, value):
                return metric
    return Metric("matthews" if matches(found, metrics.matthews_corrcoef(codes, predicted)) else "")
