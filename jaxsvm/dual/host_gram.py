"""K for the host's driver: stored for problems of one block, and otherwise computed or cached."""

from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from jaxsvm.dual.host_cache import HostCache
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.runtime.ordering import alternating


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
