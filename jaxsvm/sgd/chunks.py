"""An epoch cut into chunks of mini-batches, whose shapes depend little on the number of rows."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxsvm.kernels.matrix import Matrix, dense
from jaxsvm.sgd.descent import Batch, Entries

_WORK = 2**21  # numbers that a chunk's steps go through
_MOST_BATCHES = 32


class Data(NamedTuple):
    X: Matrix
    targets: np.ndarray  # (rows, outputs)
    weights: np.ndarray

    def without(self, rows: np.ndarray) -> "Data":
        """The data less the rows in this mask."""
        return Data(*(part[~rows] for part in self)) if rows.any() else self


def chunks(
    data: Data, order: np.ndarray, rates: np.ndarray, batch_size: int, mapped: int
) -> Iterator[tuple[Batch, int]]:
    """Stacks of batches, each with how many of them are real. There is one batch for each rate.

    `mapped` is the size of a feature map, which needs dense rows, or 0.
    """
    n, features = data.X.shape
    keep_sparse = sparse.issparse(data.X) and not mapped
    work = features if keep_sparse else batch_size * max(features, mapped)
    length = min(max(_WORK // work, 1), 4 if len(rates) <= 4 else _MOST_BATCHES)
    # Dealt out like cards, so that no batch is much shorter than the rest.
    places = np.arange(batch_size) * len(rates)
    for first in range(0, len(rates), length):
        chunk_rates = rates[first : first + length]
        count = len(chunk_rates)
        wanted = places + np.arange(first, first + count)[:, None]
        picked = order[np.minimum(wanted, n - 1)]
        rows = data.X[picked.ravel()]
        rows = (
            _entries(rows, batch_size) if keep_sparse else dense(rows).reshape(count, -1, features)
        )
        batches = Batch(
            rows, data.targets[picked], data.weights[picked] * (wanted < n), chunk_rates
        )
        yield jax.tree.map(partial(_lengthened, length=length), batches), count


def _lengthened(values: np.ndarray, length: int) -> np.ndarray:
    if len(values) == length:
        return values
    longer = np.zeros((length, *values.shape[1:]), values.dtype)
    longer[: len(values)] = values
    return longer


def _entries(rows: sparse.csr_array, batch_size: int) -> Entries:
    """The entries of each batch in a row of their own, as long as the next power of two."""
    sizes = np.diff(rows.indptr[::batch_size])
    used = np.arange(max(1 << int(sizes.max()).bit_length(), 64)) < sizes[:, None]
    within = np.arange(rows.shape[0], dtype=np.int32) % batch_size
    entries = Entries(
        np.zeros(used.shape),
        np.full(used.shape, batch_size - 1, np.int32),
        np.zeros(used.shape, np.int32),
    )
    entries.values[used], entries.columns[used] = rows.data, rows.indices
    entries.rows[used] = np.repeat(within, np.diff(rows.indptr))
    return entries
