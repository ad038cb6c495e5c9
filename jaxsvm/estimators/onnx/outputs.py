"""What each kind of SVM makes of its values: predictions, decision values and probabilities."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper
from sklearn.base import is_classifier, is_outlier_detector, is_regressor

from jaxsvm.estimators.classifier import DualClassifier
from jaxsvm.estimators.compacting import without_rows
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.onnx import functions, pairs
from jaxsvm.estimators.onnx.graph import Output, Tensor, beside, repeated
from jaxsvm.estimators.quantile import QuantileSVR
from jaxsvm.estimators.training import PrimalEstimator


def outputs_of(svm: Any, x: Tensor) -> dict[str, Output]:
    """The model's outputs by name, with the prediction first."""
    if isinstance(svm, DualEstimator):
        svm = without_rows(svm)
        values = functions.of_dual(svm, x)
    elif isinstance(svm, PrimalEstimator):
        values = functions.of_primal(svm, x)
    else:
        values = functions.of_linear(svm, x)
    if isinstance(svm, DualClassifier):
        return _by_pairs(svm, values)
    if isinstance(svm, QuantileSVR) and np.ndim(svm._predictor.rest.offset):
        k = len(svm._quantiles)
        ordered = values.op("TopK", np.array([k], np.int64), results=2, largest=0)
        return dict(prediction=Output(ordered.take(svm._quantiles.argsort().argsort()), (k,)))
    if is_classifier(svm) and (k := len(svm.classes_)) > 2:
        return dict(prediction=_labels(svm.classes_, _best(values)), decision=Output(values, (k,)))
    f = values.take(0)
    if is_classifier(svm):
        return dict(prediction=_labels(svm.classes_, (f > 0).as_index()), decision=Output(f))
    if is_outlier_detector(svm):
        return dict(prediction=_labels(np.array([-1, 1]), (f >= 0).as_index()), decision=Output(f))
    return dict(prediction=Output(f)) | ({} if is_regressor(svm) else dict(decision=Output(f)))


def _by_pairs(svm: DualClassifier, values: Tensor) -> dict[str, Output]:
    """The rules of `DualClassifier`, in which only the classes that had weight take part."""
    present, live, calibration = svm._present(), svm._present_pairs(), svm._sigmoids
    k, n_present = len(present), int(present.sum())
    # A pair's value is positive for its first class, and a lone machine's for its second.
    values = -values if k == 2 else values
    if calibration is not None:
        slopes, shifts = np.ones(len(live)), np.zeros(len(live))
        slopes[live], shifts[live] = calibration.slopes, calibration.shifts
        values = values * slopes + shifts
    among = values if live.all() else values.take(np.flatnonzero(live))
    if calibration is None:
        wins, fractions = pairs.votes(among, n_present)
        scores, absent = wins + fractions, repeated(np.array([-1.0]), wins)
        best = _best(scores if svm.break_ties else wins)
    else:
        scores = pairs.log_probabilities(among, calibration, n_present)
        best, absent = _best(scores), scores.op("ReduceMin", axes=[1]) - 1
    if n_present < k:
        scores = beside(absent, scores).take(np.where(present, present.cumsum(), 0))

    found = dict(prediction=_labels(svm.classes_[present], best))
    if k == 2:
        found["decision"] = Output(-values.take(0))
    elif svm.decision_function_shape == "ovr":
        found["decision"] = Output(scores, (k,))
    else:
        found["decision"] = Output(values, (len(live),))
    if calibration is not None:
        found["probabilities"] = Output(scores.op("Exp") * present, (k,))
    return found


def _best(scores: Tensor) -> Tensor:
    """In a tie the first class wins, as in NumPy."""
    return scores.op("ArgMax", axis=1, keepdims=0)


def _labels(classes: np.ndarray, index: Tensor) -> Output:
    if classes.dtype.kind in "biuf":
        classes = classes.astype(classes.dtype.newbyteorder("="))
        kind = helper.np_dtype_to_tensor_dtype(classes.dtype)
    elif all(isinstance(label, str) for label in classes):
        classes, kind = np.array([str(label) for label in classes], object), TensorProto.STRING
    else:
        raise ValueError(f"to_onnx takes numbers or strings as labels, got {classes.dtype}.")
    return Output(index.graph.constant(classes).take(index, 0), (), kind)
