"""Restate the step of an `AutoSVC` or `AutoSVR` that turns a table's columns into features."""

import numpy as np
import pandas as pd

from jaxsvm.estimators.auto.categories import Categories, Text
from jaxsvm.estimators.auto.columns import Columns, names_of
from jaxsvm.estimators.auto.dates import Dates, calendar
from jaxsvm.estimators.auto.numbers import FLAG, Numbers
from jaxsvm.io.onnx.graph import Graph, Tensor, beside, repeated, where

_YEARS = "1900", "2100"  # A time zone's offsets are listed between these.


def has_categories(columns: Columns) -> bool:
    return any(isinstance(one, Categories | Text) for one in columns.encodings_)


def named_inputs(columns: Columns, graph: Graph, dtype: np.dtype) -> Tensor:
    """Add an input for each column. Give them as a matrix, with each category as its place."""
    parts = []
    for name, one in zip(names_of(columns), columns.encodings_, strict=True):
        if isinstance(one, Text):
            raise ValueError(
                f"to_onnx cannot convert the column {name!r}, which holds free text. Drop it, or "
                'give it the dtype "category", and fit again.'
            )
        if isinstance(one, Categories):
            # A missing value comes last, since it owns "".
            levels = sorted(enumerate(one.levels), key=lambda pair: not pair[1])
            places = {level[1:]: k for k, level in levels} or {"": -1}
            parts.append(graph.input(name, np.dtype(object)).looked_up(places).as_float())
        else:
            # float32 would round a time to two minutes.
            parts.append(
                graph.input(name, np.dtype(float if type(one) is Dates else dtype)).as_float()
            )
    return beside(*(part.with_axis(1) for part in parts))


def features(columns: Columns, x: Tensor) -> Tensor:
    """Restate `Columns.transform`, for a matrix with a number for each cell."""
    numbers: list[tuple[Tensor, Numbers]] = []
    looked_up, is_category = [], list[bool]()
    for j, one in enumerate(columns.encodings_):
        is_category += [isinstance(one, Categories)] * len(one.labels())
        if not one.labels():
            continue
        if isinstance(one, Categories):
            table = x.graph.constant(one.rows(np.r_[: len(one.levels), -1]))
            looked_up.append(table.take(x.take(j).as_index(), 0))
        elif isinstance(one, Dates):
            seconds = x.take([j])
            parts = calendar(_local(seconds, one.zone), _floor) | {"trend": seconds}
            numbers += [(parts[name], part) for name, part in one.parts.items()]
        elif isinstance(one, Numbers):
            numbers.append((x.take([j]), one))
    if not is_category:
        return where(x.take([0]) > 0, 0, 0)
    found = beside(*([_curves(numbers)] if numbers else []), *looked_up)
    return found.take(np.argsort(is_category, kind="stable").argsort())


def _curves(numbers: list[tuple[Tensor, Numbers]]) -> Tensor:
    """Compute the features of these columns of numbers, which are piecewise linear curves.

    A curve is its first height, plus the share of each segment's rise that lies before x.
    The knots stay float64. Rounded as the rows are, they would move, and close ones would meet.
    """

    def add(total: Tensor, knot: Tensor, width: Tensor, rise: Tensor) -> Tensor:
        return total + rise * ((filled - knot) / width).clip(0, 1)

    tensors, encodings = zip(*numbers, strict=True)
    sources = np.repeat(np.arange(len(numbers)), [len(one.labels()) for one in encodings])
    # A feature that flags missing values has None for its curve.
    curves = [curve for one in encodings for curve in [*one.curves, *[None] * one.flags_missing]]
    shape = max((len(one.knots) - 1 for one in curves if one), default=1), len(curves)
    knots, widths, rises = np.zeros(shape), np.ones(shape), np.zeros(shape)
    firsts, if_missing = np.zeros((2, shape[1]))
    for j, curve in enumerate(curves):
        if curve is None:
            if_missing[j] = FLAG
        else:
            own = np.s_[: len(curve.knots) - 1, j]
            knots[own], widths[own] = curve.knots[:-1], np.diff(curve.knots)
            firsts[j], rises[own] = curve.heights[0], np.diff(curve.heights)
    x = beside(*tensors).take(sources)
    known = x.equals(x)
    filled = where(known, x, [encodings[j].median for j in sources])
    start = repeated(firsts, filled) + where(known, 0, if_missing)
    return x.graph.scan(add, start, knots, widths, rises)


def _local(seconds: Tensor, zone: str | None) -> Tensor:
    """Add the zone's offset, which is the sum of its changes so far."""
    if zone is None:
        return seconds
    clock = pd.date_range(*_YEARS, freq="30min", unit="s")
    local = clock.tz_localize("UTC").tz_convert(zone).tz_localize(None)
    times, offsets = clock.to_numpy().astype(float), (local - clock).total_seconds().to_numpy()
    changes = np.diff(offsets, prepend=0)
    when = np.union1d(np.flatnonzero(changes), [0])
    passed = (seconds >= np.where(when, times[when], -np.inf)).as_float()
    return seconds + passed @ changes[when, None]


def _floor(x: Tensor) -> Tensor:
    """Round down. Older releases of onnxruntime have no Floor in float64."""
    whole = where(abs(x) < 2**62, x, 0).as_index().as_float()
    return whole - (whole > x).as_float() + x * 0
