"""Take an estimator apart into its steps, and restate those that come before the SVM.

These are scikit-learn's scalers, and the `Columns` of an `AutoSVC` or `AutoSVR`.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from onnx import ModelProto
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators.auto.base import AutoEstimator
from jaxsvm.estimators.auto.columns import Columns
from jaxsvm.estimators.classifier import DualClassifier
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.formulation import FormulationEstimator
from jaxsvm.estimators.linear import LinearSVC, LinearSVR
from jaxsvm.estimators.local import LocalSVC, LocalSVR
from jaxsvm.estimators.outliers import SVDD, OneClassSVM
from jaxsvm.estimators.search import GradientSearchCV
from jaxsvm.estimators.steps import check_predicts_as_usual
from jaxsvm.estimators.svr import DualRegressor
from jaxsvm.estimators.training import PrimalEstimator
from jaxsvm.io.onnx.columns import features, has_categories, named_inputs
from jaxsvm.io.onnx.graph import Graph, Tensor, where
from jaxsvm.io.onnx.outputs import outputs_of
from jaxsvm.io.onnx.rounding import check_float32
from jaxsvm.io.onnx.values import checked_kernel

_DUAL = DualClassifier, DualRegressor, OneClassSVM, SVDD, FormulationEstimator
_SVMS = *_DUAL, LinearSVC, LinearSVR, PrimalEstimator
_SEARCHES = GradientSearchCV, GridSearchCV, RandomizedSearchCV, AutoEstimator


def model_of(estimator: Any, dtype: np.dtype) -> ModelProto:
    """Check that every step of the estimator can be converted, and build its ONNX model."""
    *earlier, svm = steps = _steps(estimator) or [estimator]
    for step in earlier:
        if type(step) not in (*SCALERS, Columns):
            raise TypeError(
                f"to_onnx cannot convert the step {type(step).__name__}. Before the SVM it takes "
                f"{', '.join(kind.__name__ for kind in SCALERS)}."
            )
        check_is_fitted(step)
    _check_svm(svm)
    for step, following in pairwise(steps):
        given = len(step.columns_) if type(step) is Columns else _width(step)
        if _width(following) not in (given, None):
            raise ValueError(
                f"{type(step).__name__} gives {given} columns, but {type(following).__name__} "
                f"takes {_width(following)}."
            )
    graph, first = Graph(), steps[0]
    if type(first) is Columns and has_categories(first):
        rows = named_inputs(first, graph, dtype)
    else:
        rows = graph.input("X", dtype, _width(first)).as_float()
    x = rows
    for step in earlier:
        x = transformed(step, x)
    # To `Columns`, NaN is a missing value.
    checked = where(rows.equals(rows), rows, 0) if Columns in map(type, earlier) else rows
    outputs = outputs_of(svm, x, checked)
    if dtype == np.float32:
        check_float32(earlier, svm)
    return graph.model(type(svm).__name__, outputs)


def _steps(estimator: Any) -> list[Any]:
    """List the steps that predict, in order. Pipelines and searches may hold one another."""
    name = type(estimator).__name__
    check_predicts_as_usual(estimator, "to_onnx")
    if isinstance(estimator, Pipeline):
        steps = (step for _, step in estimator.steps if step not in (None, "passthrough"))
        return [inner for step in steps for inner in _steps(step)]
    if not (isinstance(estimator, _SEARCHES) or hasattr(estimator, "best_estimator_")):
        return [estimator]
    check_is_fitted(estimator)
    if not hasattr(estimator, "best_estimator_"):
        raise ValueError(f"With refit=False, {name} has no best_estimator_ to predict with.")
    return _steps(estimator.best_estimator_)


def _width(step: Any) -> int | None:
    """Return the number of columns that a step takes, or None if it takes any number."""
    if isinstance(step, DualEstimator) and step._model.any_width:
        return None
    return step.shape_fit_[1] if hasattr(step, "shape_fit_") else step.n_features_in_


def _check_svm(svm: Any) -> None:
    if isinstance(svm, type):
        raise TypeError(f"to_onnx takes a fitted estimator, got the class {svm.__name__}.")
    if isinstance(svm, LocalSVC | LocalSVR):
        raise ValueError(
            f"A {type(svm).__name__} is made of cells, which cannot be converted. Fit an SVC or an "
            "SVR, or give AutoSVC or AutoSVR exact=True, which forbids cells on a long table."
        )
    if not isinstance(svm, _SVMS):
        raise TypeError(
            f"to_onnx cannot convert {type(svm).__name__} from {type(svm).__module__}. It takes "
            "jaxsvm's estimators for classification, regression and outliers, such as SVC."
        )
    check_is_fitted(svm)
    if getattr(svm, "_training_rows", None) is not None:
        raise ValueError("to_onnx cannot convert a kernel that is a Python function.")
    if hasattr(svm, "kernel_"):
        checked_kernel(svm.kernel_)
    if isinstance(svm, DualEstimator) and len(svm.shape_fit_) != 2:
        raise ValueError(f"to_onnx takes flat rows, got rows of shape {svm.shape_fit_[1:]}.")


SCALERS = StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler


def transformed(step: Any, x: Tensor) -> Tensor:
    """Restate the `transform` of a scaler or of `Columns`."""
    match step:
        case StandardScaler():
            x = x - step.mean_ if step.with_mean else x
            return x / step.scale_ if step.with_std else x
        case RobustScaler():
            x = x - step.center_ if step.with_centering else x
            return x / step.scale_ if step.with_scaling else x
        case MinMaxScaler():
            x = x * step.scale_ + step.min_
            return x.clip(*step.feature_range) if step.clip else x
        case MaxAbsScaler():
            x = x / step.scale_
            return x.clip(-1, 1) if getattr(step, "clip", False) else x  # From scikit-learn 1.8.
    return features(step, x)
