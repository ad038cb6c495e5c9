"""From a raw table to features of about one unit each, among which a kernel can choose.

What is learned of a column is kept in plain arrays, so that a saved model does not depend on the
private state of another package.
"""

import re
from collections import Counter
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.auto.cells import Cells, columns_of
from jaxsvm.tuning.left_out import tamed

_QUANTILES = 65  # Between these, ranks are interpolated.
_FEW = 8  # With at most so many distinct values, numbers may be codes for categories.
_CATEGORIES = 128  # The most that a column has features for. They are the commonest.
_NUMERAL = re.compile(r"=\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*")  # As `Cells.categories` writes it.
# Relative differences: one that is only rounding, and one that float32 would blur.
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

    @classmethod
    def of(cls, cells: Cells) -> Self:
        values = cells.numbers()
        known = np.sort(values[~np.isnan(values)])
        if not len(known):
            return cls([], 0.0, False)
        distinct = known[_apart(known, _ROUNDING)]
        curves = []
        if len(distinct) == 2:
            # Standardised, a rare value would be far from every other row.
            curves = [Curve("value", "", distinct, np.array([-1.0, 1.0]))]
        elif len(distinct) > 2:
            ends = tamed(known)[[0, -1]]
            curves = [_standardised("value", "", known, ends, ends / abs(ends).max())]
        if 2 < len(distinct) <= min(_FEW, len(known) // _FEW) and _apart(distinct, _TIE).all():
            peaks = zip(distinct, 2**0.5 * np.eye(len(distinct)), strict=True)
            curves += [Curve("category", f"={at:g}", distinct, heights) for at, heights in peaks]
        elif len((ranks := _ranks(known))[0]) > 2:
            curves.append(_standardised("rank", " (rank)", known, *ranks))
        return cls(curves, float(np.median(known)), len(known) < len(values))

    def labels(self) -> list[tuple[str, str]]:
        """Each feature's kind, and the suffix of its name."""
        return [curve[:2] for curve in self.curves] + [
            ("missing", " (missing)")
        ] * self.flags_missing

    def features(self, cells: Cells) -> list[np.ndarray]:
        if not self.labels():
            return []
        missing = np.isnan(values := cells.numbers())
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
        numerals = sum(bool(_NUMERAL.fullmatch(name)) for name in names)
        if not cells.declared and 2 * sum(k for _, k in common) < len(names) < 2 * numerals:
            outcome.warn(
                f"The column {cells.name!r} holds text, so it is read as categories, and most of "
                'them are too rare to use. If they are numbers, convert them, with NaN for "?" '
                "and the like. If they are names, drop the column.",
                UserWarning,
            )
        return cls([name for name, k in common if k < len(names)])

    def labels(self) -> list[tuple[str, str]]:
        return [("category", level or " (missing)") for level in self.levels]

    def features(self, cells: Cells) -> list[np.ndarray]:
        if not self.levels:
            return []
        encoder = OneHotEncoder(categories=[np.array(self.levels, object)], handle_unknown="ignore")
        return list(
            2**0.5
            * encoder.fit(np.array([self.levels], object).T)
            .transform(cells.categories()[:, None])
            .T.toarray()
        )


class Columns(TransformerMixin, BaseEstimator):
    """The first step of an `AutoSVC` or `AutoSVR`. docs/tuning.md lists its features."""

    def fit(self, X: Any, y: Any = None) -> Self:
        table = columns_of(self, X, reset=True)
        self.encodings_ = [(Numbers if one.are_numbers() else Categories).of(one) for one in table]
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
