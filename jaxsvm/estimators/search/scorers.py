"""From `scoring` to a scikit-learn scorer, and to the smooth loss that is nearest to it."""

import inspect
import re
from typing import Any, NamedTuple

import numpy as np
from sklearn import metrics
from sklearn.base import is_outlier_detector, is_regressor

from jaxsvm.tuning import losses

_OF_COUNTS = "f1", "precision", "recall", "jaccard"


class Nearest(NamedTuple):
    pattern: str  # To find in a scorer's name or repr.
    surrogate: losses.Surrogate
    binary: bool = False  # Whether the surrogate needs two classes.
    thresholded: bool = True  # Whether weighting the classes can raise the score.


# The first that matches is taken, and the last matches anything.
_FOR_CLASSES = (
    Nearest("roc_auc", losses.roc_auc, binary=True, thresholded=False),
    Nearest("average_precision", losses.average_precision, binary=True, thresholded=False),
    Nearest("balanced_accuracy|recall.*macro", losses.balanced_error),
    Nearest(
        "accuracy|zero_one|micro|log_loss|hinge_loss|brier|roc_auc|average_precision|^None$",
        losses.error,
        thresholded=False,
    ),
    Nearest("weighted", losses.f1_weighted),
    Nearest("macro|matthews|kappa", losses.f1_macro),
    Nearest("f1|fbeta|jaccard|precision|recall", losses.f1, binary=True),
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


def scorer_of(scoring: Any, estimator: Any, classes: np.ndarray | None = None) -> Any:
    """It gives a number, or a dict of them if `scoring` has several scorers."""
    given = {name: _made(one, classes) for name, one in by_name(scoring, estimator).items()}
    several = isinstance(scoring, list | tuple | set | dict)
    return metrics.check_scoring(estimator, given if several else given["score"])


def nearest(scoring: Any, estimator: Any, classes: np.ndarray | None) -> Nearest:
    table = _FOR_TARGETS if is_regressor(estimator) else _FOR_CLASSES
    several = classes is not None and len(classes) > 2
    suited = (row for row in table if not (row.binary and several))
    return next(row for row in suited if re.search(row.pattern, _description(scoring)))


def first_is_positive(scoring: Any, classes: np.ndarray) -> bool:
    """As in scikit-learn, the label 1 is the positive one unless the scorer names another."""
    first = classes.tolist()[0]
    named = re.search(r"pos_label=([^,)]*)", _description(scoring))
    return named[1] == str(first) if named else first == 1


def _description(scoring: Any) -> str:
    return getattr(scoring, "__name__", None) or str(scoring)


def _made(scoring: Any, classes: np.ndarray | None) -> Any:
    """A named scorer takes any two labels, and quietly gives 0 for a class never predicted."""
    if not isinstance(scoring, str) or classes is None or scoring not in metrics.get_scorer_names():
        return scoring
    family, _, average = scoring.partition("_")
    if len(classes) > 2 and (scoring in _OF_COUNTS or scoring == "roc_auc"):
        raise ValueError(f"scoring={scoring!r} is for 2 classes, and y has {len(classes)}.")
    positive = classes.tolist()[0 if first_is_positive(scoring, classes) else -1]
    if family in _OF_COUNTS:
        options = dict(average=average or "binary", pos_label=None if average else positive)
        return metrics.make_scorer(getattr(metrics, f"{family}_score"), zero_division=0, **options)
    if scoring == "average_precision" and len(classes) == 2:
        options = dict(response_method="decision_function", pos_label=positive)
        return metrics.make_scorer(metrics.average_precision_score, **options)
    return scoring
