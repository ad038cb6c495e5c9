"""From `scoring` to a scikit-learn scorer, and to the smooth loss that is nearest to it."""

import inspect
import re
from typing import Any, NamedTuple

import numpy as np
from sklearn import metrics
from sklearn.base import is_outlier_detector

from jaxsvm.estimators.search.recognition import Metric, recognised
from jaxsvm.tuning import losses

_OF_COUNTS = "f1", "precision", "recall", "jaccard"
_MADE = type(metrics.make_scorer(metrics.r2_score))  # The class of what `make_scorer` returns.


class Nearest(NamedTuple):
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
    """Whether this is a JAX `loss(f, y)`, and not a `scorer(estimator, X, y)`."""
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
    """Each of several scorers under its name, or the only one under "score"."""
    if isinstance(scoring, list | tuple | set):
        return {name: name for name in (sorted(scoring) if isinstance(scoring, set) else scoring)}
    if isinstance(scoring, dict):
        return scoring
    return {"score": "roc_auc" if scoring is None and is_outlier_detector(estimator) else scoring}


def labels_for(scoring: Any, estimator: Any, y: np.ndarray) -> np.ndarray:
    """A named score compares y with a detector's predictions, which are 1 for an inlier, or −1."""
    if not (is_outlier_detector(estimator) and isinstance(scoring, str | None)):
        return y
    return np.where(y == np.unique(y)[-1], 1, -1)


def are_several(scoring: Any) -> bool:
    return isinstance(scoring, list | tuple | set | dict)


def scorers_of(scoring: Any, estimator: Any, classes: np.ndarray | None = None) -> dict[str, Any]:
    """The scorers under the keys of `by_name`. For a loss, the scorer is None."""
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
    """A named scorer takes any two labels, and quietly gives 0 for a class never predicted."""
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
