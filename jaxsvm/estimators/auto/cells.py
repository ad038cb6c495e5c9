"""Take a table of any library apart into columns, and read the numbers that their cells hold."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from numbers import Number
from typing import Any

import narwhals
import numpy as np
import pandas as pd
from sklearn.utils import check_array

from jaxsvm.estimators import inputs, outcome

_EPOCH = date(1970, 1, 1)
_SWAPPED = str.maketrans(".,", ",.")
_CLOCK = re.compile(
    r"(?:(?P<days>-?\d+) days?,? \+?)?(?P<first>\d{1,3}):(?P<second>[0-5]\d)"
    r"(?::(?P<third>[0-5]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
)
_QUANTITY = re.compile(
    r"(?P<sign>[-+]?)(?P<currency>[$€£¥₹₩₽]?) ?"
    r"(?P<numeral>[-+]?(?:(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,2})?)"
    r"\s?(?P<unit>[^\d\s.,+-][^\d]{0,15})?"
)
_PLACEHOLDER = re.compile(r"\W*(na|n/a|nan|nat|null|none|missing|unknown)?\W*", re.IGNORECASE)

TELLING = 10  # So many rows without one known value are no accident.
SECONDS = "seconds"  # The unit of dates, durations and times of day.


@dataclass
class Cells:
    """One column. Anything but a vector of numbers is read one distinct value at a time."""

    name: str
    array: Any  # Of NumPy or of pandas.

    def __len__(self) -> int:
        return len(self.array)

    def take(self, index: np.ndarray | slice) -> "Cells":
        return Cells(self.name, self.array[index])

    @property
    def declared(self) -> bool:
        """Whether the table has declared the column categorical."""
        return isinstance(self.array, pd.Categorical)

    @property
    def codes(self) -> np.ndarray:
        """Each cell's place among the `distinct` values, or −1 if it is missing."""
        return self._factors[0]

    @property
    def distinct(self) -> list[Any]:
        return self._factors[1]

    @property
    def counts(self) -> np.ndarray:
        """The number of cells with each distinct value."""
        return np.bincount(self.codes + 1, minlength=len(self.distinct) + 1)[1:]

    def each(self, read: Callable[[Any], Any], missing: Any) -> np.ndarray:
        """Apply a function to each cell that is not missing."""
        return np.array([*map(read, self.distinct), missing])[self.codes]

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"The column {self.name!r} {reason}")

    def warn_if_unread(self, found: np.ndarray) -> None:
        """Warn if many cells are written, and `found` has NaN for all of them."""
        if len(self) >= TELLING and np.isnan(found).all():
            written = [str(value) for value in self.distinct if not is_placeholder(value)]
            # One word, such as "never", may well fill a batch.
            if len(written) > 1 or re.search(r"\d", "".join(written)):
                reason = f"holds nothing that reads as in fit, but values such as {written[0]!r}."
                outcome.warn(str(self.refusal(reason)), UserWarning)

    @cached_property
    def _factors(self) -> tuple[np.ndarray, list[Any]]:
        try:
            # pandas 2 warns of its own wrapper around a NumPy array.
            wrapped = type(self.array) is pd.arrays.NumpyExtensionArray
            codes, distinct = pd.factorize(np.asarray(self.array) if wrapped else self.array)
        except (TypeError, NotImplementedError):
            raise TypeError(
                f"The column {self.name!r} has cells that hold several values, such as lists or "
                "arrays, but each argument must be a string or a number. Give each value a column."
            ) from None
        return codes, list(distinct)


def as_table(X: Any) -> pd.DataFrame | np.ndarray:
    """Convert X to a DataFrame if its columns have names, and otherwise to a dense matrix."""
    if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping):
        # Without `object`, integers beside a missing value would be rounded to floats.
        return pd.DataFrame(list(X), dtype=object)
    if type(X) is dict:
        X = pd.DataFrame(X)
    elif not isinstance(X, pd.DataFrame) and narwhals.dependencies.is_into_dataframe(X):
        frame = narwhals.from_native(X, eager_only=True)
        X = pd.DataFrame({column.name: _in_pandas(column) for column in frame.iter_columns()})
    if isinstance(X, pd.DataFrame) and all(X.shape):
        return X
    # NumPy would turn the numbers of a list that also holds text into text.
    X = np.array(X, object) if isinstance(X, list | tuple) else X
    return inputs.dense(check_array(X, dtype=None, accept_sparse="csr", ensure_all_finite=False))


def _in_pandas(column: narwhals.Series) -> Any:
    """Convert a column of polars or Arrow. Neither needs to have the other installed."""
    if column.dtype.is_float() or (column.dtype.is_numeric() and not column.null_count()):
        return column.to_numpy()
    values = pd.Series(column.to_list(), dtype=object)
    if not isinstance(column.dtype, narwhals.Categorical | narwhals.Enum):
        return values
    ordered = narwhals.is_ordered_categorical(column)
    return pd.Categorical(
        values, column.cat.get_categories().to_list() if ordered else None, ordered
    )


def columns_of(table: pd.DataFrame | np.ndarray) -> list[Cells]:
    if isinstance(table, np.ndarray):
        arrays = (pd.array(a) if a.dtype.kind in "mM" else a for a in table.T)
        return [Cells(f"x{j}", array) for j, array in enumerate(arrays)]
    return [Cells(str(name), column.array) for name, column in table.items()]


def is_placeholder(value: Any) -> bool:
    """Tell whether a cell is text that stands for a missing value, such as "?" or "N/A"."""
    return isinstance(value, str) and bool(_PLACEHOLDER.fullmatch(value))


def is_date(value: Any) -> bool:
    return isinstance(value, date | np.datetime64 | pd.Period)


def counts_minutes(cells: Cells, texts: list[str]) -> bool:
    """Tell whether a column's "12:30" is minutes and seconds, since "59:30" is no time of day."""
    clocks = [found for text in texts if (found := _CLOCK.fullmatch(text.strip()))]
    short = [found for found in clocks if not found["third"]]
    if any(int(found["first"]) > 24 for found in short):
        return True
    if 0 < len(short) < len(clocks):
        raise cells.refusal(
            f"holds times of three parts, and others such as {short[0].string!r}, which may be "
            "hours and minutes or minutes and seconds. Write all three parts."
        )
    return False


def quantity(
    value: Any, decimal_mark: str = ".", in_minutes: bool = False
) -> tuple[float, str | None]:
    """Read a cell's number and its unit, which may be "". Other text gives NaN and None."""
    if isinstance(value, str):
        text = value.strip().lower()
        if clock := _CLOCK.fullmatch(text):
            return _seconds(clock, in_minutes), SECONDS
        return _written_quantity(text, decimal_mark)
    if isinstance(value, np.timedelta64 | timedelta):
        return pd.Timedelta(value).total_seconds(), SECONDS
    if isinstance(value, Number | np.bool_):
        return float(value), ""  # type: ignore[arg-type]
    if isinstance(value, time):
        value = datetime.combine(_EPOCH, value)
    if not is_date(value):
        return np.nan, None
    moment = pd.Timestamp(getattr(value, "start_time", value))
    return (moment - datetime.combine(_EPOCH, time(), moment.tz and UTC)).total_seconds(), SECONDS


def _seconds(clock: re.Match[str], in_minutes: bool) -> float:
    days, hours, minutes, seconds = (float(part or 0) for part in clock.groups()[:4])
    if clock["half"]:
        hours = hours % 12 + 12 * (clock["half"] == "pm")
    elif in_minutes and not clock["third"]:
        hours, minutes, seconds = 0, hours, minutes
    return ((24 * days + hours) * 60 + minutes) * 60 + seconds


def _written_quantity(text: str, decimal_mark: str) -> tuple[float, str | None]:
    """The mark that is not the decimal one separates thousands."""
    if text in ("true", "false"):
        return float(text == "true"), ""
    text = text if decimal_mark == "." else text.translate(_SWAPPED)
    if not (found := _QUANTITY.fullmatch(text)):
        return np.nan, None
    unit = re.sub(r"(?<=[a-z]{3})s$", "", found["unit"] or "")  # "days" and "day" are one unit.
    number = float(found["numeral"].replace(",", ""))
    return -number if found["sign"] == "-" else number, found["currency"] + unit
