"""Fit the SVM of an Auto estimator to as many rows as there is time for, exactly or in cells."""

import math
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier

from jaxsvm.estimators import outcome
from jaxsvm.estimators.auto.training import Training
from jaxsvm.estimators.local import LocalSVC, LocalSVR
from jaxsvm.estimators.local.estimators import LocalEstimator
from jaxsvm.tuning.examples import classes_first

_PILOT = 1024  # The rows of the first exact fit, by whose time the next is sized.
_PER_CLASS = 16  # With many classes it gets so many each, since the pairs then set its time.
_GROWTH = 2.5  # An exact fit's time grows as this power of its rows.
_MARGIN = 1.5  # It is planned to take so many times less than what is left.


def in_cells(svm: Any, **params: Any) -> LocalEstimator:
    """Make the local form of an `SVC` or an `SVR`."""
    local = LocalSVC() if is_classifier(svm) else LocalSVR()
    shared = local.get_params(deep=False).keys() & {"kernel", "C", "loss", "epsilon", "tol"}
    return local.set_params(**{name: getattr(svm, name) for name in shared}, **params)


def fit_in_time(
    svm: Any, data: Training, y: np.ndarray, rows: np.ndarray, deadline: float, last: bool = False
) -> tuple[Any, np.ndarray]:
    """Fit to these shuffled distinct rows, or to the first of them, and return those too.

    `y` has the labels or targets of all rows of X. The `last` fit's `support_` points into X, and
    its `classes_` include those without weight.
    """
    rows = classes_first(rows, data.y) if is_classifier(svm) else rows
    if isinstance(svm, LocalEstimator):
        return svm, _fit_cells(_limited(svm, deadline), data, y, rows, last)
    pilot = max(_PILOT, _PER_CLASS * len(np.unique(data.y)) if is_classifier(svm) else 0)
    size, best = len(rows) if np.isinf(deadline) else min(len(rows), pilot), None
    while True:
        began, model = time.monotonic(), _limited(clone(svm), deadline)
        # Only a fit without an earlier one to fall back on warns that time ran out.
        with outcome.silence() if best else nullcontext():
            _fit_exactly(model, data, y, rows[:size], last)
        if best and not model.converged_ and time.monotonic() > deadline:
            return best
        best, now = (model, rows[:size]), time.monotonic()
        growth = (max(deadline - now, 0) / _MARGIN / (now - began + 1e-9)) ** (1 / _GROWTH)
        if size == len(rows) or growth < min(1.2, len(rows) / size):
            return best
        size = math.ceil(min(size * growth, len(rows)))


def _limited(svm: Any, deadline: float) -> Any:
    return svm.set_params(max_time=max(deadline - time.monotonic(), 1e-3))


def _weights(data: Training, rows: np.ndarray) -> np.ndarray:
    """Give each row of X its weight, which is 0 unless it is the first copy of one of these."""
    weights = np.zeros(len(data.places))
    weights[data.firsts[rows]] = data.weights[rows] / data.weights.mean()
    return weights


def _fit_exactly(svm: Any, data: Training, y: np.ndarray, rows: np.ndarray, last: bool) -> None:
    # Every class with weight keeps its place, by a row without weight if need be.
    kept = np.union1d(rows, _one_of_each(data.y) if is_classifier(svm) else rows)
    among = np.s_[:] if last else data.firsts[kept]
    svm.fit(data.features[data.places[among]], y[among], _weights(data, rows)[among])


def _fit_cells(svm: Any, data: Training, y: np.ndarray, rows: np.ndarray, last: bool) -> np.ndarray:
    among, features = data.firsts, data.features
    if last and is_classifier(svm) and len(np.unique(y[among])) < len(extra := _one_of_each(y)):
        among = np.r_[among, extra[~np.isin(y[extra], y[among])]]
        features = features[data.places[among]]
    svm.n_features_in_ = features.shape[1]
    used = svm._fit_checked(features, y[among], _weights(data, rows)[among])
    svm._model = replace(svm._model, support=among[svm._model.support])
    return used


def _one_of_each(labels: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_index=True)[1]
