"""From a raw table to features of about one unit each, among which a kernel can choose.

What is learned of a column is kept in plain arrays, so that a saved model does not depend on the
private state of another package.
"""

import re
from collections import Counter
from datetime import UTC, date, datetime, time, timedelta
from numbers import Number
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, _safe_indexing, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsvm.estimators import inputs
from jaxsvm.tuning.learner import clip_outliers

_EPOCH = date(1970, 1, 1)
_SWAPPED = str.maketrans(".,", ",.")
_NUMERAL = re.compile(r"[-+]?((\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?")


class Cells(NamedTuple):
    """One column."""

    name: str
    values: np.ndarray
    declared: bool  # Whether a DataFrame has declared it categorical.

    def are_numbers(self) -> bool:
        if self.values.dtype.kind == "O" and not self.declared:
            return all(_is_number(v) or _missing(v) for v in self.values)
        return self.values.dtype.kind in "biufmM" and not self.declared

    def numbers(self, decimal_mark: str | None = None) -> np.ndarray:
        """With NaN where one is missing. Dates and durations are in seconds.

        Given a `decimal_mark`, numerals are read too, and any other text counts as missing.
        """
        values = self.values
        if decimal_mark:
            values = np.array([_parsed(value, decimal_mark) for value in values], object)
        elif not self._replace(declared=False).are_numbers():
            raise ValueError(f"The column {self.name!r} held numbers in fit, and now holds text.")
        if values.dtype.kind in "mM":
            values = (values - np.zeros((), values.dtype)) / np.timedelta64(1, "s")
        found = np.array(list(map(_number, values)) if values.dtype.kind == "O" else values, float)
        if np.isinf(found).any():
            raise ValueError(f"The column {self.name!r} holds infinity. Mark such cells with NaN.")
        return found

    def categories(self) -> np.ndarray:
        """A string for each cell, which is empty for a missing one and for no other."""
        return np.array([_category(value) for value in self.values], object)


def columns_of(estimator: BaseEstimator, X: Any, *, reset: bool) -> list[Cells]:
    """Check the table's shape and names, and take it apart. Each column keeps its own type."""
    if not hasattr(X, "columns") or not all(X.shape):
        # NumPy would turn the numbers of a list that also holds text into text.
        X = np.array(X, object) if isinstance(X, list | tuple) else X
        X = inputs.dense(check_array(X, dtype=None, accept_sparse="csr", ensure_all_finite=False))
    validate_data(estimator, X, skip_check_array=True, reset=reset)
    names = getattr(estimator, "feature_names_in_", [f"x{j}" for j in range(X.shape[1])])
    parts = [_safe_indexing(X, j, axis=1) for j in range(X.shape[1])]
    return [
        Cells(name, np.asarray(part), str(part.dtype).lower().startswith("categor"))
        for name, part in zip(names, parts, strict=True)
    ]


def _missing(value: Any) -> bool:
    """NaN and NaT differ from themselves, and pandas' NA does not say."""
    same = value == value
    return value is None or not (isinstance(same, bool | np.bool_) and same)


def _is_number(value: Any) -> bool:
    """Times count too, among them a pandas Period, which has a `start_time`."""
    kinds = Number, np.bool_, date, time, timedelta
    return isinstance(value, kinds) or hasattr(value, "start_time")


def _number(value: Any) -> float:
    if _missing(value):
        return np.nan
    value = getattr(value, "start_time", value)
    if isinstance(value, time):
        value = datetime.combine(_EPOCH, value)
    elif type(value) is date:
        value = datetime.combine(value, time())
    if isinstance(value, datetime):
        value -= datetime.combine(_EPOCH, time(), value.tzinfo and UTC)
    return value.total_seconds() if isinstance(value, timedelta) else float(value)


def _parsed(value: Any, decimal_mark: str) -> Any:
    """The number in a cell, or NaN. The mark that is not the decimal one separates thousands."""
    if not isinstance(value, str):
        return value if _is_number(value) else np.nan
    text = (value if decimal_mark == "." else value.translate(_SWAPPED)).strip()
    return float(text.replace(",", "")) if _NUMERAL.fullmatch(text) else np.nan


def _category(value: Any) -> str:
    """A number names the same category as an integer, as a float and as a float32."""
    if _missing(value):
        return ""
    if isinstance(value, float | np.floating):
        return f"={value:.0f}" if float(value).is_integer() else f"={value:.6g}"
    return f"={value}"


_QUANTILES = 65  # Between these, ranks are interpolated.
_FEW = 8  # With at most so many distinct values, numbers may be codes for categories.
_CATEGORIES = 128  # The most that a column has features for. They are the commonest.
# Relative differences: one that is only rounding, and one that float32 would lose.
_ROUNDING, _TIE = 1e-12, 1e-4


class Curve(NamedTuple):
    """A feature that is a continuous, piecewise linear function of a column of numbers."""

    kind: str
    suffix: str  # Of its name.
    knots: np.ndarray
    heights: np.ndarray


class Numbers(NamedTuple):
    curves: list[Curve]
    median: float  # It stands for a missing value.
    flags_missing: bool
    decimal_mark: str | None = None  # It is set if the numbers are written as text.

    @classmethod
    def of(cls, cells: Cells, decimal_mark: str | None = None) -> Self:
        values = cells.numbers(decimal_mark)
        known = np.sort(values[~np.isnan(values)])
        if not len(known):
            return cls([], 0.0, False)
        distinct = known[_apart(known, _ROUNDING)]
        curves = []
        if len(distinct) == 2:
            # Standardised, a rare value would be far from every other row.
            curves = [Curve("value", "", distinct, np.array([-1.0, 1.0]))]
        elif len(distinct) > 2:
            ends = clip_outliers(known)[[0, -1]]
            curves = [_standardised("value", "", known, ends, ends / abs(ends).max())]
        if 2 < len(distinct) <= min(_FEW, len(known) // _FEW) and _apart(distinct, _TIE).all():
            peaks = zip(distinct, 2**0.5 * np.eye(len(distinct)), strict=True)
            curves += [Curve("category", f"={at:g}", distinct, heights) for at, heights in peaks]
        elif len((ranks := _ranks(known))[0]) > 2:
            curves.append(_standardised("rank", " (rank)", known, *ranks))
        return cls(curves, float(np.median(known)), len(known) < len(values), decimal_mark)

    def labels(self) -> list[tuple[str, str]]:
        """Each feature's kind, and the suffix of its name."""
        return [curve[:2] for curve in self.curves] + [
            ("missing", " (missing)")
        ] * self.flags_missing

    def features(self, cells: Cells) -> list[np.ndarray]:
        if not self.labels():
            return []
        missing = np.isnan(values := cells.numbers(self.decimal_mark))
        values = np.where(missing, self.median, values)
        found = [np.interp(values, curve.knots, curve.heights) for curve in self.curves]
        return found + [2.0 * missing] * self.flags_missing


class Categories(NamedTuple):
    """A rare or unknown category is as far from each of the others."""

    levels: list[str]

    @classmethod
    def of(cls, cells: Cells) -> Self:
        names = sorted(cells.categories())
        common = [(name, k) for name, k in Counter(names).most_common(_CATEGORIES) if k > 1]
        return cls([name for name, k in common if k < len(names)])

    def labels(self) -> list[tuple[str, str]]:
        return [("category", level or " (missing)") for level in self.levels]

    def features(self, cells: Cells) -> list[np.ndarray]:
        places = {level: k for k, level in enumerate(self.levels)}
        codes = np.array([places.get(name, -1) for name in cells.categories()])
        return [2**0.5 * (codes == k) for k in range(len(self.levels))]


class Columns(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """The first step of an `AutoSVC` or `AutoSVR`. docs/tuning.md lists its features.

    It gives an array whatever scikit-learn's `transform_output` is, since the SVM expects one.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        table = columns_of(self, X, reset=True)
        self.encodings_ = [_encoding_of(cells) for cells in table]
        labels = [
            (j, kind, f"{cells.name}{suffix}")
            for j, (cells, encoding) in enumerate(zip(table, self.encodings_, strict=True))
            for kind, suffix in encoding.labels()
        ]
        # For each feature, the column that it comes from, the way in which it does, and its name.
        self.columns_, self.kinds_, self.names_ = map(
            np.array, zip(*labels or [(0, "value", "constant")], strict=True)
        )
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.features(columns_of(self, X, reset=False))

    def features(self, table: list[Cells]) -> np.ndarray:
        shape = len(table[0].values), len(self.columns_)
        inputs.check_dense_size(shape, "Use fewer rows at a time, or fewer columns.")
        parts = (one.features(cells) for one, cells in zip(self.encodings_, table, strict=True))
        found = np.zeros(shape)
        for j, feature in enumerate(feature for part in parts for feature in part):
            found[:, j] = feature
        return found

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        return self.names_.astype(object)

    def __sklearn_tags__(self) -> Tags:
        return reading_tables(super().__sklearn_tags__())


def _encoding_of(cells: Cells) -> Numbers | Categories:
    """Text is read as numbers if most cells are numerals that are too rare to be categories."""
    if cells.are_numbers():
        return Numbers.of(cells)
    categories, names = Categories.of(cells), cells.categories()
    written, known = names[names != ""], set(categories.levels)
    if not cells.declared and 2 * sum(name in known for name in written) < len(written):
        counts = {mark: np.isfinite(cells.numbers(mark)).sum() for mark in ".,"}
        mark = max(counts, key=counts.__getitem__)
        if 2 * counts[mark] > len(written):
            return Numbers.of(cells, mark)
    return categories


def reading_tables(tags: Tags) -> Tags:
    tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
    return tags


def _apart(ordered: np.ndarray, share: float) -> np.ndarray:
    """A mask of the values that exceed the one before by more than this share of their size."""
    return np.r_[True, np.diff(ordered) > share * abs(ordered[1:])]


def _ranks(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tied values get their mean rank, without the jump that `QuantileTransformer` has there."""
    quantiles = np.quantile(ordered, np.linspace(0, 1, _QUANTILES), method="nearest")
    firsts = np.flatnonzero(_apart(quantiles, _TIE))
    return quantiles[firsts], (firsts + np.r_[firsts[1:], _QUANTILES]) / 2


def _standardised(
    kind: str, suffix: str, values: np.ndarray, knots: np.ndarray, heights: np.ndarray
) -> Curve:
    found = np.interp(values, knots, heights)
    return Curve(kind, suffix, knots, (heights - found.mean()) / found.std())
