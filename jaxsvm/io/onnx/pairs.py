"""From the values of pairs of classes to each class's votes, or to its probability."""

import numpy as np

from jaxsvm.io.onnx.graph import Tensor, beside, repeated
from jaxsvm.machines.calibration import SUREST, Calibration
from jaxsvm.machines.coupling import LEAST, RESIDUAL, SWEEPS, IteratedCalibration
from jaxsvm.machines.pairs import class_pairs


def votes(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each class's wins, and its fraction of a vote, as in `machines.pairs.votes`."""
    won = (values >= 0).as_float()
    wins = _table(won, 1 - won, k).sum(2, keepdims=False)
    confidence = _table(values, -values, k).sum(2, keepdims=False)
    return wins, confidence / (3 * (abs(confidence) + 1))


def log_probabilities(
    odds: Tensor, calibration: Calibration | IteratedCalibration, k: int
) -> Tensor:
    """`Calibration.log_probabilities`, from the pairs' log-odds."""
    if isinstance(calibration, IteratedCalibration):
        return _iterated(odds, calibration.order).op("Log")
    if k == 2:
        return _log_softmax(odds * [1, 0])
    logs = _log_softmax(_coupled(odds, k).clip(SUREST**2, np.inf).op("Log"))
    sharpened, trust = _log_softmax(logs * calibration.sharpness), calibration.trust
    return (sharpened.op("Exp") * trust + logs.op("Exp") * (1 - trust)).op("Log")


def _table(of_first: Tensor, of_second: Tensor, k: int) -> Tensor:
    """(rows, k, k): what each class has against each other, and 0 against itself."""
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
    """Couple the pairs as `libsvm.coupling` does."""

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
    """The coupling of `machines.calibration`, by Gauss-Jordan elimination.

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
