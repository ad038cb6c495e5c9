"""K for the host's driver: stored for problems of one block, and otherwise computed or cached."""

from dataclasses import dataclass, field

import jax
import numpy as np
from scipy import sparse

from jaxsvm.dual.gram import BLOCK, WIDE, StoredGram
from jaxsvm.kernels import Precomputed
from jaxsvm.kernels.host import HostRows, grid
from jaxsvm.kernels.ordering import alternating
from jaxsvm.runtime.workers import on_all_cores

_CALL_COST = 2**14  # In kernel entries, what it costs to ask for a matrix at all.
_STILL_WANTED = 0.85  # The share of the rows on the device below which they are gathered anew.


class HostCache:
    """Whole rows of K, of which those that were used longest ago make room for new ones."""

    def __init__(self, slots: int, rows: HostRows) -> None:
        self.rows, self.uses = rows, 0
        # Each share of the columns has its own matrix, which one thread fills and reads.
        self.values = {share: np.empty((slots, len(share)), rows.dtype) for share in rows.shares}
        self.slot_of = np.full(len(rows) + 1, -1)
        self.row_in, self.last_use = np.full(slots, len(rows)), np.zeros(slots, int)

    def product(self, index: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """weights @ K[index]."""
        self.uses += 1
        slots = self.slot_of[index]
        self.last_use[slots[slots >= 0]] = self.uses
        missing = np.unique(index[slots < 0])
        free = self.last_use.argsort(kind="stable")[: len(missing)]
        self.slot_of[self.row_in[free]] = -1
        self.slot_of[missing], self.row_in[free], self.last_use[free] = free, missing, self.uses
        new = self.rows[missing]
        # As a sparse row, the weights read the cached rows where they lie, without a copy.
        parts = weights.astype(self.rows.dtype), self.slot_of[index], [0, len(index)]
        by_slot = sparse.csr_array(parts, (1, len(self.row_in)))

        def of_share(share: HostRows) -> np.ndarray:
            for a, b, block in new.blocks(share) if len(new) else ():
                self.values[share][grid(free[a], b)] = block
            return (by_slot @ self.values[share])[0]

        return np.concatenate(self.rows.map_shares(of_share))


@dataclass
class HostGram:
    """K evaluated on demand. See `gram.TiledGram` for its calls."""

    rows: HostRows
    diagonal: np.ndarray
    size: int
    # Gathering the active rows for every product would cost a good part of it.
    _gathered: tuple[np.ndarray, HostRows] | None = field(default=None, init=False)

    @property
    def rounding(self) -> float:
        return float(np.finfo(self.rows.dtype).eps)

    def block(self, index: np.ndarray) -> np.ndarray | jax.Array:
        return self.rows[np.where(index < len(self.rows), index, index.min())].square()

    def product(
        self, cache: HostCache | None, wanted: np.ndarray, index: np.ndarray, weights: np.ndarray
    ) -> tuple[HostCache | None, np.ndarray]:
        sums, moved = np.zeros(len(wanted)), alternating(weights, int(np.count_nonzero(weights)))
        if len(moved) and cache:
            sums[:] = cache.product(index[moved], weights[moved])
        elif len(moved):
            places, rows = self._covering(wanted)
            sums[places] = rows.sums(self.rows[index[moved]], weights[moved])
        return cache, np.where(wanted, sums, 0)

    def cache(self, megabytes: float) -> HostCache | None:
        """An empty cache, where one pays."""
        rows, n = self.rows, len(self.rows)
        slow = type(rows.kernel) is not Precomputed
        if rows.dense and rows.buckets[0].tile:
            slow = sum(leaf[0].size for leaf in jax.tree.leaves(rows.buckets[0].rows)) >= WIDE
        slots = int(min(megabytes * 2**20 / (n * rows.dtype.itemsize), n))
        return HostCache(slots, rows) if slow and slots >= min(2 * self.size, n) else None

    def _covering(self, wanted: np.ndarray) -> tuple[np.ndarray, HostRows]:
        """Rows that include the wanted ones, and few others."""
        n = np.count_nonzero(wanted)
        if self._gathered:
            places = self._gathered[0]
            if n >= _STILL_WANTED * len(places) and np.count_nonzero(wanted[places]) == n:
                return self._gathered
        places = np.flatnonzero(wanted)
        self._gathered = places, self.rows[places]
        return self._gathered


def stored_gram(rows: HostRows, live: np.ndarray) -> StoredGram:
    """The matrix of one problem, or those of a batch, in which each has its live rows first."""
    if live.ndim == 1:
        matrix = rows.gram(rows)
        return StoredGram(matrix, matrix.diagonal().copy())
    size, sizes = len(live), len(live) - live[::-1].argmax(0)
    if size > BLOCK:
        found = on_all_cores(lambda k: np.asarray(rows[:, k].square()), range(len(sizes)))
        return StoredGram(found, np.transpose([matrix.diagonal() for matrix in found]))
    _, first, places = np.unique(rows.index, return_index=True, return_inverse=True)
    if len(first) ** 2 <= (sizes**2 + _CALL_COST).sum():
        shared = rows[np.unravel_index(first, live.shape)]
        places = places.reshape(live.shape).T.copy()
        matrices = shared.gram(shared).take(len(first) * places[:, :, None] + places[:, None])
    else:
        matrices = np.zeros((len(sizes), size, size))
        for k, n in enumerate(sizes):
            own = rows[:n, k]
            matrices[k, :n, :n] = own.gram(own)
    return StoredGram(matrices, matrices.diagonal(0, 1, 2).T.copy())
