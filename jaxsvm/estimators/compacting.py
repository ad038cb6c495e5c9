"""`compact` and `keep_rows`: copies of an estimator that store less, or more, than the default."""

from copy import deepcopy
from typing import TypeVar

from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators.base import Estimator, with_each
from jaxsvm.estimators.steps import Steps

E = TypeVar("E")


def compact(estimator: E) -> E:
    """Make a copy of a fitted estimator that holds only what prediction needs.

    An SVM keeps its support vectors and their coefficients, as its file or pickle does. With the
    linear kernel it keeps only its weights, and so no training row at all. The copy gives the same
    outputs, and is whole again after `fit`. What needs a dropped row, such as `slack_`, raises an
    `AttributeError` that says so.

    Parameters
    ----------
    estimator : estimator
        A fitted estimator of this package, or a `Pipeline`, `TransformedTargetRegressor` or search
        that ends in one. It is left as it is.

    Returns
    -------
    copy : estimator
        An estimator of the same class. Kernel PCA, k-means and CCA need every training row unless
        their kernel is linear, and `SupportVectorClustering` always does.

    Examples
    --------
    >>> from jaxsvm import SVC
    >>> small = compact(SVC(C=100, gamma=0.1).fit([[0], [1], [2], [3], [4]], [0, 0, 0, 1, 1]))
    >>> small.support_vectors_.tolist(), small.predict([[0], [5]]).tolist()
    ([[2.0], [3.0]], [0, 1])
    """
    last = Steps(estimator).last
    while not isinstance(last, Estimator) and hasattr(last, "best_estimator_"):
        last = Steps(last.best_estimator_).last
    if not isinstance(last, Estimator):
        raise TypeError(f"Expected a fitted estimator of jaxsvm's, got {type(last).__name__}.")
    check_is_fitted(last)
    if getattr(last, "refit", True) is False:
        raise ValueError("With refit=False the search has no best_estimator_ to predict with.")
    return deepcopy(with_each(estimator, lambda one: one._compact()))


def keep_rows(estimator: E) -> E:
    """Make a copy of an estimator whose pickle holds all its training rows.

    By default a pickle holds only the support vectors. The other rows are needed for diagnostics
    such as `slack_`, and for `leave_one_out` and `radius_margin`.

    Parameters
    ----------
    estimator : estimator
        An estimator of this package, or a `Pipeline`, search or other estimator that holds some.
        It need not be fitted: its clones keep their rows too, such as those that the worker
        processes of `cross_validate` send back.

    Returns
    -------
    copy : estimator
        A shallow copy, which shares its arrays with `estimator`.

    Raises
    ------
    ValueError
        If the estimator has dropped its rows already.

    Examples
    --------
    >>> import pickle
    >>> from jaxsvm import SVC
    >>> model = SVC(C=100, gamma=0.1).fit([[0], [1], [2], [3], [4]], [0, 0, 0, 1, 1])
    >>> pickle.loads(pickle.dumps(keep_rows(model))).slack_.shape
    (5,)
    """
    with_each(estimator, lambda one: one._require_rows("Keeping the rows"))
    return with_each(estimator, Estimator._mark_to_keep_rows)
