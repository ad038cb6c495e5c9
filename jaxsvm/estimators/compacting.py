"""`compact`: a copy of a fitted estimator without the rows that prediction does not need."""

from copy import copy, deepcopy
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators.auto.estimator import AutoEstimator
from jaxsvm.estimators.dropped import summing_order
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.method import is_precomputed
from jaxsvm.estimators.search import GradientSearchCV
from jaxsvm.estimators.steps import Steps
from jaxsvm.estimators.unsupervised.pca import KernelCCA
from jaxsvm.kernels import Linear, Precomputed
from jaxsvm.kernels.base import Scaled
from jaxsvm.machines import expansion
from jaxsvm.machines.predictor import Remainder

E = TypeVar("E")


def compact(estimator: E) -> E:
    """Make a copy of a fitted estimator that holds only what prediction needs.

    An SVM keeps its support vectors and their coefficients, or with the linear kernel only its
    weights. It gives the same outputs, can be saved and pickled, and is whole again after `fit`.
    `machine_` and the diagnostics, such as `slack_`, then raise an `AttributeError`.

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
    return deepcopy(without_rows(estimator))


def without_rows(estimator: Any) -> Any:
    """`compact`, but sharing what it keeps with the estimator."""
    if (steps := Steps(estimator)).last is not estimator:
        check_is_fitted(estimator)
        return steps.with_last(without_rows(steps.last))
    is_search = hasattr(estimator, "best_estimator_") or isinstance(estimator, GradientSearchCV)
    if not (
        is_search or any(base.__module__.startswith("jaxsvm.") for base in type(estimator).mro())
    ):
        raise TypeError(f"Expected a fitted estimator of jaxsvm's, got {type(estimator).__name__}.")
    check_is_fitted(estimator)
    small = copy(estimator)
    if isinstance(small, AutoEstimator):
        small._model = without_rows(small._model)
    elif is_search:
        if not hasattr(small, "best_estimator_"):
            raise ValueError("With refit=False the search has no best_estimator_ to predict with.")
        small.best_estimator_ = without_rows(small.best_estimator_)
    elif isinstance(small, KernelCCA):
        small._views = [without_rows(view) for view in small._views]
    elif hasattr(small, "_sums"):
        _fold_sums(small)
    elif isinstance(small, DualEstimator) and small._compact is None:
        _keep_support(small)
    return small


def _keep_support(svm: DualEstimator) -> None:
    machine, kernel = svm.__dict__.pop("_machine"), svm.kernel_
    while type(kernel) is Scaled:
        kernel = kernel.kernel
    if is_precomputed(kernel) and type(kernel) is not Precomputed:
        raise ValueError(
            f"{svm.kernel_!r} may read any entry of the precomputed matrix, so none can be "
            "dropped. Combine the matrices first, and use kernel='precomputed'."
        )
    linear = type(svm.kernel_) is Linear
    svm._compact = Remainder.of(machine, expansion.centred_weights(machine) if linear else None)
    if svm._training_rows is not None:
        svm._training_rows = _safe_indexing(svm._training_rows, svm.support_[summing_order(svm)])
    if linear:
        del svm.support_, svm.dual_coef_
        svm.support_vectors_ = copy(svm.support_vectors_[:0])


def _fold_sums(model: Any) -> None:
    """Sums of the linear kernel are products with their weights."""
    vars(model).pop("X_fit_", None)
    if type((sums := model._sums).kernel) is Linear:
        weights = expansion.centred_weights(sums)
        model._sums = replace(sums, rows=weights, dual_coef=np.eye(weights.shape[0]))
