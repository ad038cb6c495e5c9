"""The whole matrix K in one flat array of a fixed length, which one compiled program can read."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.runtime.arrays import pieces
from jaxsvm.runtime.workers import THREADS, OutOfTime

CHUNK = 64  # The length of a row in the table is a multiple of this.
MOST_ROWS = 4096  # The table has room for the matrix of so many rows.
_KEPT_BYTES = 2**25  # The part of a spare table that the system may not take back.

# Memory that was never written to costs nothing, but writing to it first takes as long as a fit.
# So the memory of a table is kept for the next, for each of a few threads.
_spare: list[mmap.mmap] = []


@contextmanager
def table_of(
    rows: HostRows, deadline: float, needed: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Lend a table that begins with K(rows, rows), whose rows are padded with zeros.

    Yield the flat table, and the matrix as a view of it. If the monotonic deadline passes first,
    only the diagonal and the rows in the index `needed` are computed.
    """
    try:
        memory = _spare.pop()
    except IndexError:
        memory = _reserved()
    table, n, width = np.frombuffer(memory), len(rows), pieces(len(rows), CHUNK) * CHUNK
    matrix = table[: n * width].reshape(n, width)
    matrix[:, n:] = 0
    try:
        rows.gathered().fill_symmetric(matrix, deadline)
    except OutOfTime:
        np.fill_diagonal(matrix, rows.diagonal())
        rows[needed := np.unique(needed)].fill(matrix[:, :n], needed, rows)
    yield table, matrix
    with suppress(AttributeError, OSError):  # Windows keeps no large table.
        if matrix.nbytes > _KEPT_BYTES:
            memory.madvise(mmap.MADV_FREE, _KEPT_BYTES)
        _spare[:] = [*_spare, memory][-THREADS:]


def _reserved() -> mmap.mmap:
    """Reserve room for a table, which takes up memory only as far as it is written to."""
    memory = mmap.mmap(-1, 8 * MOST_ROWS**2, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # Only Linux has large pages, which fill sooner.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
