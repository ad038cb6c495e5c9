"""The features of a column of numbers: its value, its rank, and ramps between its quantiles."""

import re
from collections import Counter
from typing import NamedTuple, Self

import numpy as np

from jaxsvm.estimators.auto.cells import SECONDS, Cells, counts_minutes, is_placeholder, quantity
from jaxsvm.tuning.examples import clip_outliers

RAMPS = 8
FLAG = 2.0  # The feature of a missing value.
STRAYS = 0.02  # The share of the cells that may be unreadable in a column of numbers or dates.
_OTHER_UNITS = 0.1  # The share that may have another unit than the rest.
_RANKS = 32  # The segments of the curve of ranks.
_BEYOND = 1 / 4  # The share of its segments by which a curve goes on past the training values.
# Relative differences: one that is only rounding, and one that float32 would lose.
_ROUNDING, _TIE = 1e-12, 1e-4
_CODE = re.compile(r"\s*0\d+(\.\d*)?\s*")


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
    unit: str | None = None  # None means that it is not known.
    lenient: bool = False  # Whether `fit` saw unreadable cells, which then count as missing.
    in_minutes: bool = False  # Whether "12:30" is minutes and seconds, and not hours and minutes.

    @classmethod
    def found_in(cls, cells: Cells, ramps: int) -> Self | None:
        """Encode a column that holds numbers, even as text, and give None for any other."""
        if cells.array.dtype.kind in "biuf":
            return cls.of(cls([], 0, False).values(cells), ramps)._replace(unit="")
        texts = [value for value in cells.distinct if isinstance(value, str)]
        if any(map(_CODE.fullmatch, texts)):
            return None
        written = [
            p for p in zip(cells.distinct, cells.counts, strict=True) if not is_placeholder(p[0])
        ]
        if len(texts) > 1 and not written:  # Symbols, such as "+" and "-", may be categories.
            return None
        units: dict[str, Counter[str | None]] = {".": Counter(), ",": Counter()}
        for mark, counts in units.items():
            for value, count in written:
                counts[quantity(value, mark)[1]] += count
        mark = min(units, key=lambda mark: units[mark][None])
        if units["."] == units[","] and "€" in units["."] and any("." in text for text in texts):
            mark = ","  # Three digits follow every point, and no price in euros has three decimals.
        total, unread = units[mark].total(), units[mark].pop(None, 0)
        unit, count = max(units[mark].items(), key=lambda p: (p[1], p[0]), default=("", 0))
        # The flag for a missing value can stand for one word, such as "never".
        words = [value for value, _ in written if quantity(value, mark)[1] is None]
        one_word = len(words) == 1 and not re.search(r"\d", str(words[0]))
        if unread > (total / 2 if one_word else STRAYS * total):
            return None
        if count < (1 - _OTHER_UNITS) * (total - unread):
            return None
        in_minutes = counts_minutes(cells, texts)
        reader = cls([], 0, False, mark if texts else None, unit, bool(count < total), in_minutes)
        curves, median, flags_missing, *_ = cls.of(reader.values(cells), ramps)
        return reader._replace(curves=curves, median=median, flags_missing=flags_missing)

    @classmethod
    def of(cls, values: np.ndarray, ramps: int = RAMPS) -> Self:
        """Encode these numbers. With −1 ramps there are no ranks either."""
        known = np.sort(values[~np.isnan(values)])
        if not len(known):
            return cls([], 0.0, False)
        distinct, curves = known[_apart(known, _ROUNDING * abs(known))], []
        if len(distinct) == 2:
            # Standardised, a rare value would be far from every other row.
            curves = [Curve("value", "", distinct, np.array([-1.0, 1.0]))]
        elif len(distinct) > 2:
            curves = _curves(clip_outliers(known), ramps)
        return cls(curves, float(np.median(known)), len(known) < len(values))

    def labels(self) -> list[tuple[str, str]]:
        """Give each feature's kind, and the suffix of its name."""
        flag = [("missing", " (missing)")] * self.flags_missing
        return [curve[:2] for curve in self.curves] + flag

    def account(self) -> tuple[str, str]:
        """Say as what the column was read, and any detail."""
        if not self.labels():
            return "dropped", "It has one value, or none."
        notes = [f"in {self.unit}"] * bool(self.unit) + ["from text"] * bool(self.decimal_mark)
        notes += ["with a decimal comma"] * (self.decimal_mark == ",")
        notes += ["as minutes:seconds"] * self.in_minutes
        return "numbers", ", ".join(notes + ["unreadable cells count as missing"] * self.lenient)

    def features(self, cells: Cells) -> np.ndarray:
        return self.features_of(self.values(cells))

    def features_of(self, values: np.ndarray) -> np.ndarray:
        """Compute the (rows, features) matrix."""
        missing = np.isnan(values)
        values = np.where(missing, self.median, values)
        found = [np.interp(values, curve.knots, curve.heights) for curve in self.curves]
        return np.reshape(found + [FLAG * missing] * self.flags_missing, (-1, len(values))).T

    def values(self, cells: Cells) -> np.ndarray:
        """Read the numbers, with NaN where one is missing."""

        def read(value: object) -> float:
            number, unit = quantity(value, self.decimal_mark or ".", self.in_minutes)
            if unit in ("", self.unit) or (unit == SECONDS and self.unit is None):
                return number
            if is_placeholder(value) or self.lenient or (self.decimal_mark and self.unit is None):
                return np.nan
            held = f"numbers in {self.unit}" if self.unit else "numbers"
            raise cells.refusal(f"held {held} in fit, and now holds {value!r}.")

        plain = cells.array.dtype.kind in "biuf"
        found = _floats(cells) if plain else cells.each(read, np.nan)
        cells.warn_if_unread(found)
        if np.isinf(found).any():
            raise cells.refusal("holds infinity. Mark such cells with NaN.")
        if self.decimal_mark == "," and cells.array.dtype.kind == "f" and self._has_thousands():
            known = found[~np.isnan(found)]
            if len(known) and abs(known).max() < 1000:
                raise cells.refusal(
                    f"held text with decimal commas in fit, and now holds {known[0]:.3f}, whose "
                    "point may have separated thousands. Read the column as text."
                )
        return found

    def _has_thousands(self) -> bool:
        return any(abs(curve.knots).max() >= 1000 for curve in self.curves)


def _floats(cells: Cells) -> np.ndarray:
    if isinstance(cells.array, np.ndarray):
        return cells.array.astype(float)
    return cells.array.to_numpy(float, na_value=np.nan)


def _curves(ordered: np.ndarray, ramps: int) -> list[Curve]:
    ends = ordered[[0, -1]]
    curves = [_standardised(Curve("value", "", *_extended(ends, np.arange(2.0), 1)), ordered)]
    if ramps >= 0 and len(knots := _quantiles(ordered, _RANKS)) > 2:
        # Tied values get their mean rank, without the jump that `QuantileTransformer` has there.
        tie = np.diff(knots).min() / 2
        ranks = (ordered.searchsorted(knots - tie) + ordered.searchsorted(knots + tie)) / 2
        rank = Curve("rank", " (rank)", *_extended(knots, ranks, len(knots) - 1))
        curves.append(_standardised(rank, ordered))
    if ramps > 0 and len(knots := _quantiles(ordered, ramps)) > 2:
        for k in range(1, len(knots)):
            points, heights = _extended(knots, 1.0 * (np.arange(len(knots)) >= k), len(knots) - 1)
            # A ramp is flat but for its own segment, and what goes on from an outer one.
            own = np.s_[k - (k == 1) : k + 2 + (k == len(knots) - 1)]
            curves.append(Curve("ramp", f" (ramp {k})", points[own], heights[own]))
    return curves


def _quantiles(ordered: np.ndarray, segments: int) -> np.ndarray:
    """Choose knots among the values. One that is very common takes up only one segment."""
    firsts = np.flatnonzero(_apart(ordered, _ROUNDING * abs(ordered)))
    if len(knots := ordered[firsts]) > segments + 1:
        counts = np.diff(firsts, append=len(ordered)).clip(max=len(ordered) / segments)
        shares = np.linspace(0, 1, segments + 1)
        knots = np.quantile(knots, shares, weights=counts, method="inverted_cdf")
    return knots[_apart(knots, _TIE * np.minimum(abs(knots), np.ptp(knots)))]


def _extended(knots: np.ndarray, heights: np.ndarray, segments: int) -> list[np.ndarray]:
    """Let both outer segments go on for a while, so that a trend does too."""
    reach = _BEYOND * segments
    return [
        np.r_[a[0] - reach * (a[1] - a[0]), a, a[-1] + reach * (a[-1] - a[-2])]
        for a in (knots, heights)
    ]


def _apart(ordered: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Mark the values that exceed the one before by more than their gap."""
    return np.r_[True, np.diff(ordered) > gaps[1:]]


def _standardised(curve: Curve, values: np.ndarray) -> Curve:
    found = np.interp(values, curve.knots, curve.heights)
    return curve._replace(heights=(curve.heights - found.mean()) / found.std())
