"""Check whether a model can take float32 input, or needs digits that rounding would lose."""

from copy import copy
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from jaxsvm.estimators.auto.columns import Columns
from jaxsvm.estimators.auto.dates import Dates
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.training import PrimalEstimator
from jaxsvm.features import Fourier
from jaxsvm.io.onnx.columns import has_categories
from jaxsvm.kernels import Linear
from jaxsvm.kernels.matrix import dense
from jaxsvm.machines.model import to_width

_TOLERANCE = 1e-4  # The share of its range by which rounding may move a value.
_ROWS, _ENTRIES = 64, 2**22  # The most that are tried.


def check_float32(earlier: list[Any], svm: Any) -> None:
    """Round some typical rows to float32, and refuse the model if that moves its values."""
    first = [*earlier, svm][0]
    kinds = list(map(type, earlier))
    if Columns in kinds:
        # Its features cannot be inverted, so each curve is judged by its own knots.
        scalers, columns = earlier[: kinds.index(Columns)], earlier[kinds.index(Columns)]
        for j, encoding in enumerate(columns.encodings_):
            if isinstance(encoding, Dates):
                if has_categories(columns):  # The input of a date is then float64.
                    continue
                if "hour" in encoding.parts or encoding.zone:
                    raise _refusal(first, j)
                encoding = encoding.parts.get("trend")
            for curve in getattr(encoding, "curves", [])[:2]:
                rows = curve.knots[:, None].repeat(len(columns.encodings_), 1)
                if abs(_errors(rows, scalers)[:, j]).max() > _TOLERANCE * np.ptp(curve.knots):
                    raise _refusal(first, j)
        return
    rows = _typical_rows(svm, bool(earlier))
    if earlier:
        # A model from a LIBSVM file may be narrower or wider than its scaler.
        rows = dense(to_width(rows, earlier[-1].n_features_in_, Linear()))
    errors = _errors(rows, earlier)
    # Support vectors may all have one value, so rows that lie farther out also count in the range.
    values = _values(svm, np.r_[rows, rows + errors, 2 * rows - rows[::-1]])
    exact, rounded, outer = np.split(values, 3)
    if 0 < _TOLERANCE * np.ptp(np.r_[exact, outer], axis=0).max() < abs(rounded - exact).max():
        spreads = np.ptp(rows, axis=0).clip(min=1e-30)
        raise _refusal(first, int((abs(errors).max(0) / spreads).argmax()))


def _typical_rows(svm: Any, scaled: bool) -> np.ndarray:
    """Make rows like those that the SVM was fitted on, from what it has kept of them."""
    random, width = np.random.default_rng(0), getattr(svm, "n_features_in_", None)
    width = width or svm.shape_fit_[1]
    n = int(np.clip(_ENTRIES // width, 4, _ROWS))
    feature_map = getattr(svm, "_map", None)
    landmarks = getattr(feature_map, "landmarks", None)
    if (kept := getattr(svm, "support_vectors_", landmarks)) is not None and kept.shape[0] > 1:
        return np.asarray(dense(kept[random.integers(kept.shape[0], size=n)]), float)

    # A linear model keeps no rows, but the spread of its values tells how far apart they were.
    centre, spread = _centre_and_spread(svm)
    step: Any = 1.0
    if isinstance(feature_map, Fourier):
        # The frequencies tell the kernel's width, which suits the distances between the rows.
        step = (2 / width) ** 0.5 / abs(feature_map.frequencies).mean(0).clip(min=1e-30)
    elif hasattr(svm, "coef_") and (weights := np.atleast_2d(dense(svm.coef_))).any():
        j = np.linalg.norm(weights, axis=1).argmax()
        w, b = weights[j], np.broadcast_to(svm.intercept_, len(weights))[j]
        if centre is None and is_classifier(svm):
            centre = -b * w / (w @ w)  # This is the point of the boundary that is nearest 0.
        if spread is None and centre is not None and not scaled:
            spread = max(abs(centre @ w + b), np.linalg.norm(w))
        step = step if spread is None else spread / np.linalg.norm(w)
    return (0 if centre is None else centre) + step * random.normal(size=(n, width))


def _centre_and_spread(svm: Any) -> tuple[Any, Any]:
    """Give the middle of the training rows and the spread of f, or None for what is not known."""
    centre, spread = getattr(svm, "_centre", None), getattr(svm, "_spread", None)
    if isinstance(svm, DualEstimator):
        centre = svm._model.origin
    elif isinstance(svm, PrimalEstimator) and svm._map is None:
        centre, spread = svm._survey.features.mean, svm._survey.targets.variance.max() ** 0.5
    return centre, 1.0 if is_classifier(svm) else spread


def _errors(rows: np.ndarray, scalers: list[Any]) -> np.ndarray:
    """Compute how far these scaled rows move if they are rounded before the scalers."""
    raw = np.r_[rows, np.zeros_like(rows[:1]), np.ones_like(rows[:1])]
    for scaler in reversed(scalers):
        raw = scaler.inverse_transform(raw)
    raw, units, largest = raw[:-2], raw[-1] - raw[-2], np.finfo(np.float32).max
    return (raw.clip(-largest, largest).astype(np.float32) - raw) / units


def _values(svm: Any, rows: np.ndarray) -> np.ndarray:
    """Compute the SVM's continuous outputs for these rows."""
    svm = copy(svm)
    vars(svm).pop("feature_names_in_", None)
    # Votes jump, while the values of the pairs are continuous.
    vars(svm)["decision_function_shape"] = "ovo"
    return (svm.decision_function if hasattr(svm, "decision_function") else svm.predict)(rows)


def _refusal(first: Any, column: int) -> ValueError:
    name = first.feature_names_in_[column] if hasattr(first, "feature_names_in_") else f"x{column}"
    return ValueError(
        f"The column {name!r} varies too little for its size, so rounding it to float32 would "
        'change the predictions. Pass dtype="float64", and give the model rows of that type.'
    )
