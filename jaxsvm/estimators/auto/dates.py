"""The features of a column of dates: those of its trend, and of its parts in the calendar."""

import re
import warnings
from collections.abc import Callable
from datetime import timezone
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from jaxsvm.estimators.auto.cells import Cells, is_date, is_placeholder
from jaxsvm.estimators.auto.numbers import STRAYS, Numbers

_DAY, _ISO = 86400, "ISO8601"
_CYCLES = {"hour": 1, "weekday": 7, "day of month": 30, "day of year": 365}  # In days.
_REPEATS = 1.5  # A part counts if the dates span so many of its cycles.
_TRIED = 16  # The cells from which formats are guessed.
_SHORT_YEAR = re.compile(r"^(\d\d?/\d\d?/|\d\d[-.]\d\d[-.]|\d\d?[- ][A-Za-z]{3}[- ])(\d\d)\b")
_TWELVE_HOURS = re.compile(r"\b\d\d?(:\d\d(?::\d\d)? ?)[AP]M", re.IGNORECASE)


class Dates(NamedTuple):
    parts: dict[str, Numbers]
    format: str | None  # It is set if the dates are written as text.
    zone: str | None  # That in which the parts are taken, if the dates have one.
    lenient: bool  # Whether `fit` saw unreadable cells, which then count as missing.

    @classmethod
    def found_in(cls, cells: Cells, ramps: int) -> Self | None:
        """Encode a column that holds dates, even as text, and give None for any other."""
        if cells.array.dtype.kind in "biufm":
            return None
        written = [value for value in cells.distinct if not is_placeholder(value)]
        parsed = all(map(is_date, written))
        if not written or not (parsed or (form := _format_of(cells))):
            return None
        reader = cls({}, None if parsed else form, None, lenient=True)
        moments = reader._moments(cells)
        if (first := moments.min()).tz is not None:
            zone = getattr(first.tz, "key", None) or getattr(first.tz, "zone", None)
            reader = reader._replace(zone=zone or str(timezone(first.utcoffset())))
        seconds, local = reader.seconds(cells)
        parts, days = {"trend": Numbers.of(seconds, ramps)}, (moments.max() - first).days
        for name, values in calendar(local, np.floor).items():
            if days >= _REPEATS * _CYCLES[name]:
                count = 3 * ramps if name == "hour" else ramps
                parts[name] = Numbers.of(values, count)._replace(flags_missing=False)
        parts = {name: part for name, part in parts.items() if part.labels()}
        return reader._replace(parts=parts, lenient=bool(moments.notna().sum() < len(written)))

    def labels(self) -> list[tuple[str, str]]:
        parts = self.parts.items()
        return [(kind, f" ({name}){end}") for name, part in parts for kind, end in part.labels()]

    def account(self) -> tuple[str, str]:
        if not self.parts:
            return "dropped", "It has one value."
        notes = [f"from text as {self.format}"] * bool(self.format)
        notes += [f"in {self.zone}"] * bool(self.zone)
        notes += ["unreadable cells count as missing"] * self.lenient
        return "dates", ", ".join([*self.parts, *notes])

    def features(self, cells: Cells) -> np.ndarray:
        seconds, local = self.seconds(cells)
        cells.warn_if_unread(seconds)
        values = calendar(local, np.floor) | {"trend": seconds}
        return np.hstack([part.features_of(values[name]) for name, part in self.parts.items()])

    def seconds(self, cells: Cells) -> list[np.ndarray]:
        """Give the seconds since 1970, and the same by the local clock. NaN is missing."""
        moments = self._moments(cells)
        if moments.notna().any() and (moments.tz is None) != (self.zone is None):
            had = (
                "with a time zone in fit, and now has none"
                if self.zone
                else "without a time zone in fit, and now has one"
            )
            raise cells.refusal(f"held times {had}. Use tz_localize to make them alike.")
        zones = ("UTC", self.zone) if moments.tz else (None, None)
        clocks = (moments.tz_convert(z).tz_localize(None) if z else moments for z in zones)
        since = ((c.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s") for c in clocks)
        return [np.append(seconds, np.nan)[cells.codes] for seconds in since]

    def _moments(self, cells: Cells) -> pd.DatetimeIndex:
        """Read the distinct values."""
        values = [
            None if is_placeholder(v) else getattr(v, "start_time", v) for v in cells.distinct
        ]
        for value in values:
            if not (value is None or isinstance(value, str) or is_date(value)):
                raise cells.refusal(
                    f"held dates in fit, and now holds {value!r}. Convert it with "
                    "pandas.to_datetime, which takes the unit of a number."
                )
        texts = any(isinstance(value, str) for value in values)
        moments = _parsed(values, (self.format or _format_of(cells) or _ISO) if texts else None)
        if "%B" in (self.format or "") and moments.hasnans:  # "May" is short as well as long.
            moments = moments.where(
                moments.notna(), _parsed(values, str(self.format).replace("%B", "%b"))
            )
        if texts and moments.isna().all():
            moments = _parsed(values, _ISO)
        for value, failed in zip(values, moments.isna(), strict=True):
            if failed and value is not None and not self.lenient:
                raise cells.refusal(f"held dates in fit, and now holds {value!r}.")
        return moments


def calendar(seconds: Any, floor: Callable[[Any], Any]) -> dict[str, Any]:
    """Compute the parts of the seconds since 1970, by arithmetic that ONNX can do as well.

    Years that begin in March end with their leap day, as in Hinnant's `civil_from_days`.
    """
    days = floor(seconds / _DAY)
    of_era = days + 719468 - 146097 * floor((days + 719468) / 146097)
    leaps = floor(of_era / 1460) - floor(of_era / 36524) + floor(of_era / 146096)
    years = floor((of_era - leaps) / 365)
    since_march = of_era - (365 * years + floor(years / 4) - floor(years / 100))
    months = floor((5 * since_march + 2) / 153)
    return {
        "hour": (seconds - _DAY * days) / 3600,
        "weekday": days + 3 - 7 * floor((days + 3) / 7),
        "day of month": since_march - floor((153 * months + 2) / 5) + 1,
        "day of year": since_march + 60 - 365 * floor(since_march / 306),
    }


def _format_of(cells: Cells) -> str | None:
    """Find the one format in which nearly all of a column's text is dates."""
    texts = [v.strip() for v in cells.distinct if isinstance(v, str) and not is_placeholder(v)]
    guesses = {form for text in texts[:: len(texts) // _TRIED + 1] for form in _guesses(text)}
    readings = {form: _parsed(texts, form) for form in sorted(guesses)}
    failures = {form: moments.isna().sum() for form, moments in readings.items()}
    if (
        not failures
        or (least := min(failures.values())) > STRAYS * len(cells)
        or least > len(texts) / 2
    ):
        return None
    best, *others = (form for form in failures if failures[form] == least)
    if "%y" in best and readings[best].min().year < 1980 and readings[best].max().year >= 2058:
        raise cells.refusal(
            f"holds dates such as {texts[0]!r}, whose century cannot be told. Write the years in "
            "full, or convert it with pandas.to_datetime and correct them."
        )
    for other in others:
        if not readings[other].equals(readings[best]):
            raise cells.refusal(
                f"holds dates such as {texts[0]!r}, whose day, month and year cannot be told "
                f"apart. Convert it with pandas.to_datetime, with the format {best!r} or {other!r}."
            )
    return best


def _guesses(text: str) -> list[str]:
    """List the formats that a cell may have. A plain number is no date."""
    if re.match(r"\d{4}-\d\d-\d\d", text) and _parsed([text], _ISO).notna().all():
        return [_ISO]
    if len(text) > 40 or not re.search(r"\d", text) or re.fullmatch(r"[-+]?\d*[.,]?\d*", text):
        return []
    # pandas guesses no format for a year of two digits, or for an hour after noon.
    text = _TWELVE_HOURS.sub(r"11\1AM", text)
    whole = _SHORT_YEAR.sub(r"\g<1>20\2", text)
    with warnings.catch_warnings(action="ignore"):  # pandas warns if it overrules `dayfirst`.
        forms = [guess_datetime_format(whole, dayfirst=first) or "" for first in (False, True)]
    forms = [
        f for f in forms if "%Y" in f and re.search("%[mbB]", f) and not re.match(r"%Y\W?%d", f)
    ]
    if whole == text:
        return forms
    # With dashes, the year may also come first.
    forms += [form.replace("%d-%m-%Y", "%Y-%m-%d") for form in forms]
    return [form.replace("%Y", "%y") for form in forms]


def _parsed(values: list[Any], form: str | None) -> pd.DatetimeIndex:
    """Read dates, with NaT for what is none. Those of several zones are put in UTC."""
    given = pd.Index([v.strip() if isinstance(v, str) else v for v in values], object)
    if form is None and len({str(getattr(value, "tzinfo", None)) for value in given.dropna()}) > 1:
        return pd.to_datetime(given, utc=True, errors="coerce")
    try:
        # Where pandas 3 refuses mixed zones, pandas 2 warns.
        with warnings.catch_warnings(action="error", category=FutureWarning):
            return pd.DatetimeIndex(pd.to_datetime(given, format=form, errors="coerce"))
    except (ValueError, FutureWarning):
        return pd.to_datetime(given, format=form, errors="coerce", utc=True)
