"""From a raw table to features of about one unit each, among which a kernel can choose.

What is learned of a column is kept in plain arrays, so that a saved model does not depend on the
private state of another package.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsvm.estimators.auto.categories import Categories, Text
from jaxsvm.estimators.auto.cells import Cells, as_table, columns_of
from jaxsvm.estimators.auto.dates import Dates
from jaxsvm.estimators.auto.numbers import RAMPS, Numbers
from jaxsvm.io import legacy
from jaxsvm.tuning.table import Features

__getattr__ = legacy.former_classes(__name__)

Encoding = Numbers | Dates | Categories | Text

_WIDE = 32  # With more columns, numbers get fewer features.
_CHUNK = 2**24  # The features that are made at a time.
_MOST = 2**30  # The most that are held, which is 4 GB.


class Columns(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """The first step of an `AutoSVC` or `AutoSVR`. docs/tables.md lists its features.

    It gives an array whatever scikit-learn's `transform_output` is, since the SVM expects one.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        table = read(self, X, reset=True)
        return self.learn(table, np.arange(len(table[0])))

    def learn(self, table: list[Cells], groups: np.ndarray) -> Self:
        """Decide how to read each column. To be kept, a category must be in two groups of rows."""
        ramps = (RAMPS, RAMPS // 2, 0, -1)[np.searchsorted(_WIDE * np.array([1, 2, 4]), len(table))]
        self.encodings_ = [_encoding_of(cells, groups, ramps) for cells in table]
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
        return self.features(read(self, X, reset=False))

    def features(self, table: list[Cells]) -> np.ndarray:
        """Make the features of all rows. Those of a table of several chunks are float32."""
        if (n := len(table[0])) <= self._chunk_size:
            return self._features(table)
        if n * len(self.columns_) > _MOST:
            raise ValueError(
                f"{n:,} rows of {len(self.columns_):,} features are past the limit of {_MOST:,} in "
                "all. Pass fewer rows or columns."
            )
        found = np.empty((n, len(self.columns_)), np.float32)
        for first, chunk in zip(range(0, n, self._chunk_size), self.chunks(table), strict=True):
            found[first : first + len(chunk)] = chunk
        return found

    def chunks(self, table: list[Cells]) -> Iterator[np.ndarray]:
        """Yield the features of some rows at a time."""
        n, size = len(table[0]), self._chunk_size
        for rows in (slice(first, first + size) for first in range(0, n, size)):
            yield self._features([cells.take(rows) for cells in table] if n > size else table)

    @property
    def _chunk_size(self) -> int:
        return _CHUNK // len(self.columns_) + 1

    def _features(self, table: list[Cells]) -> np.ndarray:
        found, start = np.zeros((len(table[0]), len(self.columns_))), 0
        for encoding, cells in zip(self.encodings_, table, strict=True):
            if width := len(encoding.labels()):
                found[:, start : start + width] = encoding.features(cells)
                start += width
        return found

    def for_kernel(self) -> Features:
        """Describe the features. Each part of a date counts as a column of its own."""
        sizes = [
            len(part.labels())
            for encoding in self.encodings_
            for part in (encoding.parts.values() if isinstance(encoding, Dates) else [encoding])
        ]
        parts = np.repeat(np.arange(len(sizes)), sizes) if any(sizes) else self.columns_
        codes = (np.unique(values, return_inverse=True)[1] for values in (parts, self.kinds_))
        return Features(*codes, self.kinds_ == "value")  # type: ignore[call-arg]

    def summary(self) -> pd.DataFrame:
        """Say of each column how it was read."""
        rows = [(*one.account(), len(one.labels())) for one in self.encodings_]
        names = pd.Index(names_of(self), name="column")
        return pd.DataFrame(rows, names, ["read as", "detail", "features"])

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        return self.names_.astype(object)

    def __sklearn_tags__(self) -> Tags:
        return reading_tables(super().__sklearn_tags__())


def read(estimator: Any, X: Any, *, reset: bool) -> list[Cells]:
    """Check a table against the fit, and take it apart. Columns with names are found by them."""
    table, names = as_table(X), getattr(estimator, "feature_names_in_", None)
    columns = columns_of(table)
    if reset or names is None or isinstance(table, np.ndarray):
        validate_data(estimator, table, skip_check_array=True, reset=reset)
        return columns
    counts, by_name = Counter(cells.name for cells in columns), {c.name: c for c in columns}
    if isinstance(X, list | tuple) and counts.keys() <= set(names):
        # A dict may leave out what is missing, unless it has a key that may be a misspelling.
        return [by_name.get(name) or Cells(name, np.full(len(table), np.nan)) for name in names]
    if wrong := [name for name in names if counts[name] != 1]:
        raise ValueError(f"X must have each column that fit saw once, but not so {wrong[:10]}.")
    return [by_name[name] for name in names]


def names_of(estimator: Any) -> list[str]:
    return list(
        getattr(estimator, "feature_names_in_", (f"x{j}" for j in range(estimator.n_features_in_)))
    )


def reading_tables(tags: Tags) -> Tags:
    tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
    return tags


def _encoding_of(cells: Cells, groups: np.ndarray, ramps: int) -> Encoding:
    if cells.declared:
        return Categories.found_in(cells, groups)
    return (
        Dates.found_in(cells, ramps)
        or Numbers.found_in(cells, ramps)
        or Text.found_in(cells, groups)
        or Categories.found_in(cells, groups)
    )
