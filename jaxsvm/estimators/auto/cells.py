"""A table's columns, read as numbers or as categories."""

import re
from datetime import UTC, date, datetime, time, timedelta
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing, check_array
from sklearn.utils.validation import validate_data

from jaxsvm.estimators import inputs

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
