"""Dense rows in large compiled tiles on all cores or devices, for work that repays compiling."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice, product
from typing import Self, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxsvm.kernels import hardware, programs
from jaxsvm.kernels.host import Bucket, HostRows, Places, length
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.ordering import pieces
from jaxsvm.kernels.rows import Rows, cast, count, take, unseen
from jaxsvm.kernels.sparse import padded_width
from jaxsvm.runtime.arrays import padded
from jaxsvm.runtime.workers import on_all_cores, stop_if_abandoned

T = TypeVar("T")

_COLUMNS = 1024  # The most that one call of `tile_product` sums over.


def accelerated(rows: HostRows, dtype: DTypeLike, devices: Sequence[jax.Device] = ()) -> HostRows:
    """A copy of dense rows in this dtype, for these devices or the default one. Others stay."""
    if not rows.dense:
        return rows
    kernel = unseen(cast(rows.kernel, dtype))
    # Columns of zeros leave such a kernel unchanged, and let nearby widths share programs.
    pads = kernel._runs_in_numpy and not any(leaf.ndim for leaf in jax.tree.leaves(kernel))

    def converted(leaf: np.ndarray) -> np.ndarray:
        if pads and leaf.ndim == 2:
            return padded(leaf, padded_width(leaf.shape[1]), dtype=dtype)
        return cast(leaf, dtype)

    prepared, index = rows.buckets[0].rows, rows.index
    if 2 * index.size < count(prepared):
        prepared, index = take(prepared, index.ravel()), np.arange(index.size).reshape(index.shape)
    bucket = Bucket(jax.tree.map(converted, prepared), hardware.current().tile)
    return _Accelerated(kernel, [bucket], index, True, False, np.dtype(dtype), devices)


@dataclass(frozen=True, eq=False)
class _Accelerated(HostRows):
    """Each share of the rows is one tile, which goes to its device once."""

    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009
    devices: Sequence[jax.Device] = ()

    def square(self) -> jax.Array:
        """It stays on the device, where SMO will read it."""
        rows = take(self.buckets[0].rows, self.index)
        return programs.gram(self.kernel, rows, rows)

    def sums(self, columns: Self, weights: Matrix) -> np.ndarray:
        of_share = columns._by_vector if weights.ndim == 1 else columns._by_matrix
        return np.concatenate(self.map_shares(of_share(weights)), -1).T

    def blocks(self, columns: Self, width: int = 0) -> Iterator[tuple[Places, Places, np.ndarray]]:
        for a, A in self.tiles(hardware.current().chunk // 2, own_size=False):
            for b, B in columns._placed:
                yield a, b, self.block(a, A, b, B)

    @cached_property
    def shares(self) -> list[Self]:
        n = max(len(self), 1)
        size = pieces(n, max(pieces(n, hardware.current().tile), len(self.devices)))
        return [self[first : first + size] for first in range(0, n, size)]

    def map_shares(self, function: Callable[[Self], T]) -> list[T]:
        devices = list(islice(cycle(self.devices), len(self.shares)))
        return on_all_cores(function, self.shares, devices)

    @cached_property
    def _placed(self) -> list[tuple[Places, Rows]]:
        return [(places, programs.place(tile)) for places, tile in self.tiles(len(self))]

    def _by_vector(self, weights: np.ndarray) -> Callable[[Self], np.ndarray]:
        """The function that gives weights @ K(self, share), in a program that never stores K."""
        chunk, groups = hardware.current().chunk, []
        for b, B in self.tiles(_COLUMNS, own_size=False):
            own = padded(weights[b], _COLUMNS, dtype=self.dtype).reshape(-1, chunk)
            groups.append(programs.place((self.kernel, B, own, length(b))))

        def of_share(share: Self) -> np.ndarray:
            sums = np.zeros(len(share))
            for (_, tile), group in product(share._placed, groups):
                stop_if_abandoned()
                sums += np.asarray(programs.tile_product(tile, len(sums), *group))[: len(sums)]
            return sums

        return of_share

    def _by_matrix(self, weights: Matrix) -> Callable[[Self], np.ndarray]:
        """The same for a matrix of weights, of which only a few rows may concern each chunk."""
        chunks = []
        for b, B in self.tiles(hardware.current().chunk, own_size=False):
            used = np.flatnonzero(abs(own := weights[:, b]).sum(1))
            chunks.append((b, B, used, own[used]))

        def of_share(share: Self) -> np.ndarray:
            sums = np.zeros((weights.shape[0], len(share)))
            for tile, (b, B, used, own) in product(share._placed, chunks):
                sums[used] += own @ self.block(b, B, *tile)
            return sums

        return of_share
