"""The steps before an SVM: scikit-learn's scalers, and the columns of an `AutoSVC` or `AutoSVR`."""

from typing import Any

import numpy as np
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

from jaxsvm.estimators.auto.columns import Columns, Numbers
from jaxsvm.io.onnx.graph import Tensor, repeated, where

SCALERS = StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler


def transformed(step: Any, x: Tensor) -> Tensor:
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
            return x.clip(-1, 1) if step.clip else x
    return _features(step, x)


def _features(columns: Columns, x: Tensor) -> Tensor:
    """`Columns.transform`, whose features are piecewise linear curves of the columns.

    A curve is its first height, plus the share of each segment's rise that lies before x.
    The knots stay float64. Rounded as the rows are, they would move, and close ones would meet.
    """

    def add(total: Tensor, knot: Tensor, width: Tensor, rise: Tensor) -> Tensor:
        return total + rise * ((filled - knot) / width).clip(0, 1)

    encodings = _numbers(columns)
    # A feature that flags missing values has None for its curve.
    curves = [curve for one in encodings for curve in [*one.curves, *[None] * one.flags_missing]]
    shape = max((len(one.knots) - 1 for one in curves if one), default=1), len(columns.columns_)
    knots, widths, rises = np.zeros(shape), np.ones(shape), np.zeros(shape)
    firsts, if_missing = np.zeros((2, shape[1]))
    for j, curve in enumerate(curves):
        if curve is None:
            if_missing[j] = 2
        else:
            own = np.s_[: len(curve.knots) - 1, j]
            knots[own], widths[own] = curve.knots[:-1], np.diff(curve.knots)
            firsts[j], rises[own] = curve.heights[0], np.diff(curve.heights)
    x = x.take(columns.columns_)
    known = x.equals(x)
    filled = where(known, x, [encodings[j].median for j in columns.columns_])
    start = repeated(firsts, filled) + where(known, 0, if_missing)
    return x.graph.scan(add, start, knots, widths, rises)


def _numbers(columns: Columns) -> list[Any]:
    names = getattr(columns, "feature_names_in_", None)
    for j, encoding in enumerate(columns.encodings_):
        name = f"x{j}" if names is None else names[j]
        if not isinstance(encoding, Numbers):
            raise ValueError(
                f"to_onnx takes only columns of numbers, and {name!r} holds categories. Encode it "
                "as numbers before fitting."
            )
    return columns.encodings_
