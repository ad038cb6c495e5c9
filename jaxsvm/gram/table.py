"""Rows of K in one flat array of a fixed length, which one compiled program can read."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import numpy as np

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.runtime.arrays import padded, pieces

CHUNK = 64  # The length of a row in the table is a multiple of this.
MOST_ROWS = 4096  # The table has room for the whole matrix of so many rows.
_KEPT_BYTES = 2**25  # The part of a spare table that the system may not take back.
_COPYING_COST = 3  # The nanoseconds that it takes to copy an entry of a precomputed matrix.
_BY_SYMMETRY = 0.55  # The share of the time that is left when half of the entries are copied.

# Memory that was never written to costs nothing, but writing to it first takes as long as a fit.
# So one table's memory is kept for the next.
_spare: list[mmap.mmap] = []


class RowTable:
    """The rows of K(rows, rows) that have been requested, stored in the order of the requests."""

    def __init__(self, rows: HostRows, entries: np.ndarray) -> None:
        n, self.rows, self.entries = len(rows), rows.gathered(), entries
        self.width = pieces(n, CHUNK) * CHUNK
        self.diagonal = padded(rows.diagonal(), self.width)
        self.known = np.arange(self.width) >= n  # A mask of the rows that need no computing.
        self.starts = np.zeros(self.width, np.uint32)  # Where each row begins among the entries.
        self._matrix = entries[: n * self.width].reshape(n, self.width)
        self.used = 0  # How many rows have been computed.

    @classmethod
    @contextmanager
    def of(cls, rows: HostRows) -> Iterator[Self]:
        """Lend an empty table for these rows."""
        try:
            memory = _spare.pop()
        except IndexError:
            memory = _reserved()
        yield (table := cls(rows, np.frombuffer(memory)))
        with suppress(AttributeError, OSError):  # Windows keeps no large table.
            if 8 * table.used * table.width > _KEPT_BYTES:
                memory.madvise(mmap.MADV_FREE, _KEPT_BYTES)
            _spare[:] = [memory]

    def time_saved(self, n_rows: float) -> float:
        """Estimate the nanoseconds saved by computing `n_rows` rows instead of the whole matrix."""
        n = len(self.rows)
        return max(self.rows.entry_cost, _COPYING_COST) * n * (_BY_SYMMETRY * n - n_rows)

    def compute(self, index: np.ndarray) -> None:
        """Compute the rows at `index` that are not yet known."""
        wanted = np.zeros(self.width, bool)
        wanted[index] = True
        new = np.flatnonzero(wanted & ~self.known)
        if len(new):
            self.rows[new].fill(self._matrix, self._placed(new), self.rows)

    def compute_all(self) -> None:
        """Compute the whole matrix, in place of any rows that were known."""
        self.used = 0
        places = self._placed(np.arange(len(self.rows)))
        if self.rows.entry_cost:
            self.rows.fill_symmetric(self._matrix)
        else:
            self.rows.fill(self._matrix, places, self.rows)

    def _placed(self, new: np.ndarray) -> np.ndarray:
        """Give the next places in the matrix to these rows, and return those places."""
        places = np.arange(self.used, self.used + len(new))
        self._matrix[places, len(self.rows) :] = 0
        self.known[new], self.starts[new] = True, places * self.width
        self.used += len(new)
        return places


def _reserved() -> mmap.mmap:
    """Reserve room for a table, which takes up memory only as far as it is written to."""
    memory = mmap.mmap(-1, 8 * MOST_ROWS**2, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # Only Linux has large pages, which fill sooner.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
