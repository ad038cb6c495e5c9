"""Which of scikit-learn's metrics is behind a scorer that `make_scorer` returned.

Such a scorer has no public attribute for its metric or its `pos_label`. So it is tried on made-up
predictions, and its result is compared with those of the metrics that have a smooth surrogate.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

_ROWS = 97  # The number of made-up rows, besides two for each class.
_agree = partial(np.isclose, rtol=1e-9, atol=0)


class Metric(NamedTuple):
    name: str  # As scikit-learn names its scorers. It is empty for an unknown metric.
    positive: int | None = None  # The position of the positive class among two, if it is known.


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
