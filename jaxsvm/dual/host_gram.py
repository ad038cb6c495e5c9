"""K for the host's driver: stored for problems of one block, and otherwise computed or cached."""

from dataclasses import dataclass, field
from typing import Self

import jax
import numpy as np

from jaxsvm.dual.gram import BLOCK, StoredGram
from jaxsvm.dual.host_cache import HostCache
from jaxsvm.gram.evaluation import HostRows, grid
from jaxsvm.runtime.arrays import aligned_empty
from jaxsvm.runtime.ordering import alternating
from jaxsvm.runtime.workers import on_all_cores

_CALL_COST = 2**14  # In kernel entries, what it costs to ask for a matrix at all.


@dataclass
class HostGram:
    """K evaluated on demand. See `gram.TiledGram` for its calls.

    It keeps its cache to itself, since that can serve while rows are shrunk.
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
        cached = np.zeros(len(index), bool)
        if self.cache:
            cached[weights != 0] = self.cache.serves(index[weights != 0], len(places))
            if len(moved := _in_summing_order(cached * weights)):
                sums[places] = self.cache.product(index[moved], weights[moved])[places]
        if len(moved := _in_summing_order(~cached * weights)):
            sums[places] += self.rows[places].sums(self.rows[index[moved]], weights[moved])
        return None, sums


def _in_summing_order(weights: np.ndarray) -> np.ndarray:
    return alternating(weights, int(np.count_nonzero(weights)))


@dataclass(frozen=True)
class ClassBlocks:
    """K within each class, which all of its pairs share. That leaves each a quarter to compute."""

    labels: np.ndarray  # The class of each row, by its `HostRows.index`.
    megabytes: float
    blocks: dict[int, np.ndarray] = field(default_factory=dict)

    def gram(self, rows: HostRows, size: int) -> np.ndarray:
        """K on the rows of one class followed by those of another, padded to this size."""
        labels, n = self.labels[rows.index], len(rows)
        matrix = aligned_empty((size, size), float)
        matrix[n:], matrix[:n, n:] = 0, 0
        a, b = slice(0, k := np.count_nonzero(labels == labels[:1])), slice(k, n)
        for own in (own for own in (a, b) if own.stop > own.start):
            if (block := self.blocks.get(labels[own.start])) is None:
                block = rows[own].gram(rows[own])
                if 8 * len(self.labels) * len(block) <= self.megabytes * 2**20:
                    self.blocks[labels[own.start]] = block
            matrix[own, own] = block
        for i, j, block in rows[a].blocks(rows[b]) if k < n else ():
            matrix[a, b][grid(i, j)], matrix[b, a][grid(j, i)] = block, block.T
        return matrix


def stored_gram(rows: HostRows, live: np.ndarray, classes: ClassBlocks | None = None) -> StoredGram:
    """The matrix of one problem, or those of a batch, in which each has its live rows first."""
    if live.ndim == 1:
        matrix = rows.gram(rows)
        return StoredGram(matrix, matrix.diagonal().copy())
    size, sizes = len(live), len(live) - live[::-1].argmax(0)
    if classes and size > BLOCK // 2:
        found = on_all_cores(lambda k: classes.gram(rows[: sizes[k], k], size), range(len(sizes)))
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
