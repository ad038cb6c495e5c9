"""K for the host's decomposition method, with a cache of the rows that are costly to recompute."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
from scipy import sparse

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels.precomputed import Precomputed
from jaxsvm.runtime.arrays import aligned_empty, alternating, pieces
from jaxsvm.runtime.workers import OutOfTime, in_shares

# The nanoseconds per entry, as in `HostRows.entry_cost`, to read it with its whole row, to write it
# into new memory, and to pick it out of its row.
_READ, _WRITE, _PICK = 0.25, 1.6, 2.0
_GROWTH = 1.5  # About how many rows move in the end, for each that moves in the first working set.
_PICKED = 2**16  # The entries that are picked out at a time.
_TERMS = 32  # The most terms in one float32 sum, whose rounding grows with their number.


class HostCache:
    """A least-recently-used cache of whole rows of K."""

    def __init__(self, slots: int, rows: HostRows) -> None:
        self.rows, self.uses, n = rows, 0, len(rows)
        self.values = np.empty((slots, n), rows.dtype)
        self.slot_of, self.spent = np.full(n + 1, -1), np.zeros(n)
        self.row_in, self.last_use = np.full(slots, n), np.zeros(slots, int)

    @staticmethod
    def pays(rows: HostRows) -> bool:
        """Tell whether reading a row back twice saves more time than writing it costs."""
        return 2 * (rows.entry_cost - _READ) > _WRITE

    def expect(self, share: float, deadline: float) -> None:
        """Compute all rows now if that is quicker, given the `share` of a sample that has moved.

        By symmetry, the whole matrix costs as much as half of its rows would one by one.
        """
        n, cost = len(self.rows), self.rows.entry_cost
        if len(self.values) == n and _GROWTH * share * (cost + _WRITE) > cost / 2 + _WRITE:
            with suppress(OutOfTime):
                self.values, self.row_in = self.rows.symmetric_gram(deadline), np.arange(n)
                self.slot_of[:n] = self.row_in

    def serves(self, index: np.ndarray, n_wanted: int) -> np.ndarray:
        """Mark the rows to take from the cache, if `n_wanted` entries of each are needed.

        A row is admitted once computing its entries has cost twice as much as writing it would.
        """
        cost, n = self.rows.entry_cost * n_wanted, len(self.rows)
        self.spent[index] += cost
        worthy = (self.slot_of[index] >= 0) | (self.spent[index] > 2 * _WRITE * n)
        return worthy & (cost > _READ * n) & (worthy.cumsum() <= len(self.values))

    def product(self, index: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return weights @ K[index], and cache any of those rows that are missing."""
        slots = self._loaded(index)
        return _sum_of_rows(self.values, slots, weights.astype(self.rows.dtype))

    def block(self, index: np.ndarray) -> np.ndarray | None:
        """Return K[index, index], or None if computing it is quicker than picking entries."""
        slots, cost = self.slot_of[index], self.rows.entry_cost
        old, new = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
        if _PICK * len(old) + (cost + _WRITE) * len(new) > cost * len(index):
            return None
        matrix, step = aligned_empty((len(index),) * 2, self.rows.dtype), _PICKED // len(index)

        def pick(some: slice) -> None:
            for first in range(some.start, some.stop, step):
                own = old[first : min(first + step, some.stop)]
                places = slots[own, None] * len(self.rows) + index
                matrix[own] = self.values.take(places, mode="clip")

        in_shares(pick, len(old), _PICK * len(index))
        self.rows[index[new]].fill(matrix, new, self.rows[index])
        return matrix

    def _loaded(self, index: np.ndarray) -> np.ndarray:
        """Compute any of these rows that are missing, and return the slots of all of them."""
        self.uses += 1
        slots = self.slot_of[index]
        self.last_use[slots[slots >= 0]] = self.uses
        if len(missing := np.unique(index[slots < 0])):
            free = self.last_use.argsort(kind="stable")[: len(missing)]
            self.slot_of[self.row_in[free]] = -1
            self.slot_of[missing], self.row_in[free], self.last_use[free] = free, missing, self.uses
            self.rows[missing].fill(self.values, free, self.rows)
        return self.slot_of[index]


@dataclass
class HostGram:
    """K evaluated on demand on the host. It implements `dual.gram.TiledGram`.

    It holds its own cache and hides it from the algorithm, since this cache also works while rows
    are shrunk.
    """

    rows: HostRows
    diagonal: np.ndarray
    size: int
    cache: HostCache | None

    @classmethod
    def of(cls, rows: HostRows, diagonal: np.ndarray, size: int, megabytes: float) -> Self:
        n = len(rows)
        slots = int(min(megabytes * 2**20 / (n * rows.dtype.itemsize), n))
        pays = HostCache.pays(rows) and slots >= min(2 * size, n)
        return cls(rows, diagonal, size, HostCache(slots, rows) if pays else None)

    @property
    def rounding(self) -> float:
        return float(np.finfo(self.rows.dtype).eps)

    def block(self, index: np.ndarray) -> np.ndarray | jax.Array:
        index = np.where(index < len(self.rows), index, index.min())
        found = self.cache.block(index) if self.cache else None
        return self.rows[index].square() if found is None else found

    def product(
        self, _: None, wanted: np.ndarray, index: np.ndarray, weights: np.ndarray
    ) -> tuple[None, np.ndarray]:
        sums, places = np.zeros(len(wanted)), np.flatnonzero(wanted)
        if type(self.rows.kernel) is Precomputed and (moved := weights != 0).any():
            # K is symmetric, so its rows can stand for its columns, which are far slower to read.
            given = self.rows.buckets[0].rows
            matrix = given.matrix.T if given.matrix.flags.f_contiguous else given.matrix
            at = given.position[self.rows.index]
            sums[places] = _sum_of_rows(matrix, at[index[moved]], weights[moved])[at[places]]
            return None, sums
        cached = np.zeros(len(index), bool)
        if self.cache:
            cached[weights != 0] = self.cache.serves(index[weights != 0], len(places))
            if len(moved := _in_summing_order(cached * weights)):
                sums[places] = self.cache.product(index[moved], weights[moved])[places]
        if len(moved := _in_summing_order(~cached * weights)):
            sums[places] += self.rows[places].sums(self.rows[index[moved]], weights[moved])
        return None, sums


def _sum_of_rows(matrix: np.ndarray, index: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return weights @ matrix[index]. As a sparse matrix, the weights read it without a copy."""

    def of_share(some: slice) -> np.ndarray:
        n = some.stop - some.start
        parts = weights[some], index[some], np.r_[0:n:_TERMS, n]
        return (sparse.csr_array(parts, (pieces(n, _TERMS), len(matrix))) @ matrix).sum(0, float)

    return np.sum(in_shares(of_share, len(index), _READ * matrix.shape[1], 2), 0)


def _in_summing_order(weights: np.ndarray) -> np.ndarray:
    return alternating(weights, int(np.count_nonzero(weights)))
