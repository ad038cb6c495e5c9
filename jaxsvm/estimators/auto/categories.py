"""The features of a column of categories, and of free text.

A common category has a feature of its own. Each of the others has a random code of signs, so that
any two are about equally far apart, however many there are.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from jaxsvm.estimators import outcome
from jaxsvm.estimators.auto.cells import TELLING, Cells, quantity

ONE_HOT = 2**0.5
_FEW, _COMMON, _WORDS = 32, 8, 48  # Those with a feature: all of a few, or the commonest of many.
_SIGNS = 24  # The length of a code.
_LONE = 0.05  # Text is free if this share of the rows has a value that no other row has.


class Categories(NamedTuple):
    """A category that only one row had is not kept, and counts as unknown."""

    # Each is "=" and its text, or "" for a missing value. The commonest is first.
    levels: list[str]
    n_common: int | None = None  # So many have a feature of their own. None means all.
    # The (levels + 1, features) table of any other features, whose last row is for an unknown one.
    others: np.ndarray | None = None
    kinds: tuple[str, ...] = ()  # The kind of each of those.
    complete: bool = False  # Whether every row in `fit` had one of the levels.

    @classmethod
    def found_in(cls, cells: Cells, groups: np.ndarray) -> Self:
        """Encode a column. The rows of one group count once."""
        names = cells.each(lambda value: name_of(value) if value != "" else "", "").tolist()
        found = cls.of(_counted(zip(names, groups, strict=True)), _FEW, _COMMON)
        if len(set(names)) == 1:
            return cls([])
        found = found._replace(complete=len(found.levels) == len(set(names)))
        if not (cells.declared and cells.array.ordered and found.levels):
            return found
        order = {name_of(value): k for k, value in enumerate(cells.array.categories)}
        places = np.array([order.get(name, np.nan) for name in [*found.levels, ""]])
        seen = cells.array.codes[cells.array.codes >= 0]
        return found._with("value", np.nan_to_num((places - seen.mean()) / (seen.std() or 1)))

    @classmethod
    def of(cls, counts: Counter[str], few: int, common: int) -> Self:
        levels = sorted(
            (name for name in counts if counts[name] > 1), key=lambda n: (-counts[n], n)
        )
        if len(levels) <= few:
            return cls(levels)
        codes = np.random.default_rng(0).choice([-1.0, 1.0], (len(levels) + 1, _SIGNS))
        codes[:common] = codes[-1] = 0
        logs = np.log([*(counts[name] for name in levels), 1])
        spread = float(np.cov(logs, aweights=np.exp(logs))) ** 0.5
        found = cls(levels, common)._with("code", codes * ONE_HOT / _SIGNS**0.5)
        return found._with("count", logs / max(spread, 1))

    def labels(self) -> list[tuple[str, str]]:
        own = [("category", level or " (missing)") for level in self.levels[: self.n_common]]
        return own + [(kind, f" ({kind} {k})") for k, kind in enumerate(self.kinds)]

    def account(self) -> tuple[str, str]:
        if not self.levels:
            return "dropped", "It has one value, or no value that two rows share."
        order = ", in order" * ("value" in self.kinds)
        return "categories", f"{len(self.levels):,} that two rows or more have{order}"

    def features(self, cells: Cells) -> np.ndarray:
        places = self.places(cells)
        if len(cells) >= TELLING and cells.distinct and (places[cells.codes >= 0] < 0).all():
            reason = (
                f"has none of the values that fit saw, but others such as {cells.distinct[0]!r}."
            )
            if self.complete and len(cells.distinct) > 1:
                raise cells.refusal(reason)
            if self.complete or len(cells.distinct) >= TELLING > len(self.levels) / 100:
                outcome.warn(str(cells.refusal(reason)), UserWarning)
        return self.rows(places)

    def rows(self, places: np.ndarray) -> np.ndarray:
        """Give the features of the levels at these places, where −1 is an unknown one."""
        own = ONE_HOT * (places[:, None] == np.arange(len(self.levels[: self.n_common])))
        return own if self.others is None else np.c_[own, self.others[places]]

    def places(self, cells: Cells) -> np.ndarray:
        """Find each cell's level, or −1. A number finds the level that reads as that number."""
        places = {level: k for k, level in enumerate(self.levels)}
        as_numbers: dict[str, list[str]] = defaultdict(list)
        if any(isinstance(value, Real | np.bool_) for value in cells.distinct):
            for level in self.levels:
                number, unit = quantity(level[1:])
                if unit == "" and "," not in level:
                    as_numbers[name_of(number)].append(level)

        def place(value: Any) -> int:
            if not isinstance(value, Real | np.bool_):
                return places.get(name_of(value), places.get("", -1) if value == "" else -1)
            matches = as_numbers[name_of(float(value))]
            if isinstance(value, Integral) and abs(int(value)) >= 2**53:
                matches = [level for level in matches if level == name_of(value)]
            if len(matches) > 1:
                raise cells.refusal(
                    f"holds the number {value}, which may be the category {matches[0][1:]!r} or "
                    f"{matches[1][1:]!r}. Read the column as text."
                )
            return places[matches[0]] if matches else -1

        return cells.each(place, places.get("", -1))

    def _with(self, kind: str, table: np.ndarray) -> Self:
        table = table.reshape(len(table), -1)
        others = table if self.others is None else np.c_[self.others, table]
        return self._replace(others=others, kinds=self.kinds + (kind,) * table.shape[1])


class Text(NamedTuple):
    """Free text, whose features are those of the whole cell, and the sum of those of its words."""

    whole: Categories
    words: Categories

    @classmethod
    def found_in(cls, cells: Cells, groups: np.ndarray) -> Self | None:
        """Encode a column in which many cells are phrases of their own, or else give None."""
        lone = [value for value, n in zip(cells.distinct, cells.counts, strict=True) if n == 1]
        phrases = sum(isinstance(value, str) and " " in value.strip() for value in lone)
        if phrases < max(_LONE * len(cells), TELLING):
            return None
        words = [*map(_words, cells.distinct), []]
        pairs = ((w, group) for k, group in zip(cells.codes, groups, strict=True) for w in words[k])
        found = Categories.of(_counted(pairs), _WORDS, _WORDS)
        return cls(Categories.found_in(cells, groups), found) if found.levels else None

    def labels(self) -> list[tuple[str, str]]:
        words = [(f"word {kind}", f" (word){suffix}") for kind, suffix in self.words.labels()]
        return self.whole.labels() + words

    def account(self) -> tuple[str, str]:
        counts = len(self.whole.levels), len(self.words.levels)
        return "text", "{:,} values and {:,} words that two rows or more have".format(*counts)

    def features(self, cells: Cells) -> np.ndarray:
        places = {word: k for k, word in enumerate(self.words.levels)}
        known = [[places[w] for w in _words(value) if w in places] for value in cells.distinct]
        lengths = np.array([*map(len, known), 0])
        used, columns = np.unique(
            np.array([k for row in known for k in row], int), return_inverse=True
        )
        # A cell's words share one unit of length, so that a long text outweighs nothing.
        entries = (
            np.repeat(lengths.clip(min=1) ** -0.5, lengths),
            columns,
            np.r_[0, lengths.cumsum()],
        )
        sums = sparse.csr_array(entries, (len(lengths), len(used))) @ self.words.rows(used)
        return np.c_[self.whole.rows(self.whole.places(cells)), sums[cells.codes]]


def name_of(value: Any) -> str:
    """Name a category. A number has one name as an integer, as a float and as a float32."""
    if isinstance(value, float | np.floating):
        return f"={value:.0f}" if float(value).is_integer() else f"={value:.6g}"
    return f"={value}"


def _words(value: Any) -> list[str]:
    return sorted({f"={word}" for word in re.findall(r"\w+(?:\.\d+)?", str(value).casefold())})


def _counted(pairs: Iterable[tuple[str, int]]) -> Counter[str]:
    """Count the groups that have each name."""
    return Counter(name for name, _ in set(pairs))
