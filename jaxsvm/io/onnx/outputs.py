"""What each kind of SVM makes of its values: predictions, decision values and probabilities."""

from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper
from sklearn.base import is_classifier, is_outlier_detector, is_regressor

from jaxsvm.estimators.classifier import DualClassifier
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.svr import QuantileSVR
from jaxsvm.estimators.training import PrimalEstimator
from jaxsvm.io.onnx.graph import Output, Tensor, beside, repeated, where
from jaxsvm.io.onnx.values import of_dual, of_linear, of_primal
from jaxsvm.machines.calibration import (
    LEAST,
    RESIDUAL,
    SUREST,
    SWEEPS,
    Calibration,
    IteratedCalibration,
)
from jaxsvm.machines.pairs import class_pairs


class _Choice(NamedTuple):
    """A prediction that is one of the classes."""

    classes: np.ndarray
    chosen: Tensor  # Its index for each row.


def outputs_of(svm: Any, x: Tensor, checked: Tensor) -> dict[str, Output]:
    """Give the model's outputs by name, with the prediction first.

    A row has no valid output if it has NaN or infinity in `checked`, or if the kernel overflows.
    """
    if isinstance(svm, DualEstimator):
        values = of_dual(svm, x)
    elif isinstance(svm, PrimalEstimator):
        values = of_primal(svm, x)
    else:
        values = of_linear(svm, x)
    # This is 0 for a valid row, and NaN for any other.
    fault = (checked * 0).sum(keepdims=False) + (values * 0).sum(keepdims=False)
    outputs = {}
    for name, one in _from_values(svm, values).items():
        if isinstance(one, _Choice):
            outputs[name] = _labels(*one, valid=fault.equals(0))
        else:
            added = fault.with_axis(1) if one.shape else fault
            outputs[name] = one._replace(tensor=one.tensor + added)
    return outputs


def _from_values(svm: Any, values: Tensor) -> dict[str, Any]:
    """Turn the values f(x) into the outputs that this kind of estimator has."""
    if isinstance(svm, DualClassifier):
        return _by_pairs(svm, values)
    if isinstance(svm, QuantileSVR) and svm._model.offset.ndim:
        k = len(svm._quantiles)
        ordered = values.op("TopK", np.array([k], np.int64), results=2, largest=0)
        return dict(prediction=Output(ordered.take(svm._quantiles.argsort().argsort()), (k,)))
    if is_classifier(svm) and (k := len(svm.classes_)) > 2:
        return dict(prediction=_Choice(svm.classes_, _best(values)), decision=Output(values, (k,)))
    f = values.take(0)
    if is_classifier(svm):
        return dict(prediction=_Choice(svm.classes_, (f > 0).as_index()), decision=Output(f))
    if is_outlier_detector(svm):
        return dict(prediction=_Choice(np.array([-1, 1]), (f >= 0).as_index()), decision=Output(f))
    if is_regressor(svm):
        return dict(prediction=Output(f.clip(getattr(svm, "_floor", -np.inf), np.inf)))
    return dict(prediction=Output(f), decision=Output(f))


def _by_pairs(svm: DualClassifier, values: Tensor) -> dict[str, Any]:
    """Restate the rules of `DualClassifier`, in which only the classes with weight take part."""
    present, live, calibration = svm._present(), svm._present_pairs(), svm._sigmoids
    k, n_present = len(present), int(present.sum())
    # A pair's value is positive for its first class, and a lone machine's for its second.
    values = -values if k == 2 else values
    if calibration is not None:
        slopes, shifts = np.ones(len(live)), np.zeros(len(live))
        slopes[live], shifts[live] = calibration.slopes, calibration.shifts
        values = calibration._replace(slopes=slopes, shifts=shifts).log_odds(values)
    among = values if live.all() else values.take(np.flatnonzero(live))
    if calibration is None:
        wins, fractions = votes(among, n_present)
        scores, absent = wins + fractions, repeated(np.array([-1.0]), wins)
        if not svm.break_ties:
            for_zero = (svm._values_for_zero() * (-1 if k == 2 else 1))[live]
            wins = votes(where(among.equals(0), for_zero, among), n_present)[0]
        ranked = scores if svm.break_ties else wins
    else:
        scores = log_probabilities(among, calibration, n_present)
        ranked, absent = scores, scores.op("ReduceMin", axes=[1]) - 1
    if n_present < k:
        scores = beside(absent, scores).take(np.where(present, present.cumsum(), 0))

    handicaps, order = svm._handicaps(), svm._tie_order()
    order = order[present[order]]
    best = _best((ranked - handicaps[present]).take((present.cumsum() - 1)[order]))
    found: dict[str, Any] = dict(prediction=_Choice(svm.classes_[order], best))
    if k == 2:
        found["decision"] = Output(-values.take(0) - np.diff(handicaps))
    elif svm.decision_function_shape == "ovr":
        found["decision"] = Output(scores - handicaps, (k,))
    else:
        found["decision"] = Output(values, (len(live),))
    if calibration is not None:
        found["probabilities"] = Output(scores.op("Exp") * present, (k,))
    return found


def _best(scores: Tensor) -> Tensor:
    """Find the highest score of each row. In a tie the first wins, as in NumPy."""
    return scores.op("ArgMax", axis=1, keepdims=0)


def _labels(classes: np.ndarray, index: Tensor, valid: Tensor) -> Output:
    """Look up each row's label. An invalid row gets a value that is none of the classes.

    Booleans have no such value, so its index is then out of range, and the run fails.
    """
    spare: list[Any]
    if classes.dtype.kind in "biuf":
        classes = classes.astype(classes.dtype.newbyteorder("="))
        kind = helper.np_dtype_to_tensor_dtype(classes.dtype)
        spare = [np.nan] if classes.dtype.kind == "f" else []
        if classes.dtype.kind in "iu":
            spare = [np.iinfo(classes.dtype).max, np.iinfo(classes.dtype).min]
    elif all(isinstance(label, str) for label in classes):
        classes, kind = np.array([str(label) for label in classes], object), TensorProto.STRING
        spare = ["", "NaN"]
    else:
        raise ValueError(f"to_onnx takes numbers or strings as labels, got {classes.dtype}.")
    unused = np.array([label for label in spare if label not in classes], classes.dtype)
    index = valid.op("Where", index, np.int64(len(classes)))
    return Output(index.graph.constant(np.concatenate([classes, unused])).take(index, 0), (), kind)


def votes(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Count each class's wins and its fraction of a vote, like `machines.pairs.votes`."""
    won = (values >= 0).as_float()
    wins = _table(won, 1 - won, k).sum(2, keepdims=False)
    confidence = _table(values, -values, k).sum(2, keepdims=False)
    return wins, confidence / (3 * (abs(confidence) + 1))


def log_probabilities(
    odds: Tensor, calibration: Calibration | IteratedCalibration, k: int
) -> Tensor:
    """Restate the calibration's `log_probabilities`, from the log-odds of the pairs."""
    if isinstance(calibration, IteratedCalibration):
        return _iterated(odds, calibration.order).op("Log")
    if k == 2:
        return _log_softmax(odds * [1, 0])
    logs = _log_softmax(_coupled(odds, k).clip(SUREST**2, np.inf).op("Log"))
    sharpened, trust = _log_softmax(logs * calibration.sharpness), calibration.trust
    return (sharpened.op("Exp") * trust + logs.op("Exp") * (1 - trust)).op("Log")


def _table(of_first: Tensor, of_second: Tensor, k: int) -> Tensor:
    """Arrange the pairs' values as (rows, k, k): each class against each other, else 0."""
    first, second = class_pairs(k)
    places = np.full((k, k), 2 * len(first))
    places[first, second], places[second, first] = np.arange(2 * len(first)).reshape(2, -1)
    return beside(of_first, of_second, repeated(np.zeros(1), of_first)).take(places)


def _quadratic_form(odds: Tensor, k: int, least: float) -> Tensor:
    """Build each row's (k, k) matrix Q. The coupled probabilities minimise pᵀQp with Σp = 1."""
    chance = (1 / (1 + (-odds).op("Exp"))).clip(least, 1 - least)
    chances, against = _table(chance, 1 - chance, k), _table(1 - chance, chance, k)
    return (against * against).sum(2) * np.eye(k) - chances * against


def _iterated(odds: Tensor, order: np.ndarray) -> Tensor:
    """Couple the pairs as `IteratedCalibration` does."""

    def residuals(p: Tensor) -> Tensor:
        Qp = (Q * p.with_axis(1)).sum(2, keepdims=False)
        return (p * Qp).sum() - Qp

    def sweep(p: Tensor) -> list[Tensor]:
        unfinished = (abs(residuals(p)).op("ReduceMax", axes=[1]) >= RESIDUAL / k).as_float()
        for j in order:
            step = unfinished * (residuals(p) / diagonal).take([j])
            p = (p + step * (np.arange(k) == j)) / (1 + step)
        return [unfinished.op("ReduceSum", keepdims=0) > 0, p]

    k = len(order)
    Q = _quadratic_form(odds, k, LEAST)
    diagonal = (Q * np.eye(k)).sum(2, keepdims=False)
    return odds.graph.loop(sweep, repeated(np.full(k, 1 / k), odds), max(SWEEPS, k))


def _coupled(odds: Tensor, k: int) -> Tensor:
    """Couple the pairs as `Calibration` does, by Gauss-Jordan elimination.

    ONNX has no linear solver. The matrix is positive definite, so it needs no row exchanges.
    """

    def eliminate(system: Tensor, number: Tensor, unit: Tensor) -> Tensor:
        row, column = (system.take(number.as_index(), axis) for axis in (1, 2))
        return system - (column - unit) * (row / row.take(number.as_index(), 2))

    matrix = 1 + _quadratic_form(odds, k, SUREST)
    system = beside(matrix, repeated(np.ones(k), odds).with_axis(2), axis=2)
    steps = np.arange(k, dtype=float)[:, None], np.eye(k)[..., None]
    solved = odds.graph.scan(eliminate, system, *steps).take(k, 2)
    return solved / solved.sum()


def _log_softmax(logs: Tensor) -> Tensor:
    logs = logs - logs.op("ReduceMax", axes=[1])
    return logs - logs.op("Exp").sum().op("Log")
