"""K on dense rows by compiled programs, on all cores or devices, where compiling is worthwhile."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import cycle, islice, product
from operator import add
from typing import Self

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxsvm.gram import programs
from jaxsvm.gram.evaluation import Bucket, HostRows, Places, length
from jaxsvm.gram.nonzeros import listed
from jaxsvm.kernels.matrix import Matrix, dense, is_sparse
from jaxsvm.kernels.rows import Rows, cast, count, fresh_views, take
from jaxsvm.kernels.sparse import padded_width
from jaxsvm.runtime import hardware
from jaxsvm.runtime.arrays import aligned_empty, padded, pieces, power_of_two
from jaxsvm.runtime.forks import forked
from jaxsvm.runtime.settings import own_settings
from jaxsvm.runtime.workers import cores, on_all_cores, one_blas_thread, stop_if_abandoned

_ROWS, _COLUMNS = 2**14, 2**10  # The most rows and columns in one call of `tile_product`.
_CALL_WORK = 2**33  # The most multiplications in one such call, so that Ctrl-C acts soon.
_SHORT_TILE, _LONG_TILE = 2**11, 2**17  # The rows in one call on an accelerator.
_PANEL = 256  # The columns of K that the host downloads at a time.
_LEAST_ROOM = 2**21  # A padded array of rows has room for at least this many numbers.


def accelerated(rows: HostRows, dtype: DTypeLike, devices: Sequence[jax.Device] = ()) -> HostRows:
    """Copy dense rows to this dtype, for compiled programs on these devices or the default one.

    Other rows are returned unchanged, and so are all rows in a process where JAX cannot run.
    """
    if not rows.dense or forked():
        return rows
    kernel = fresh_views(cast(rows.kernel, dtype))
    prepared, index = rows.buckets[0].rows, rows.index
    if 2 * index.size < count(prepared):
        prepared, index = take(prepared, index.ravel()), np.arange(index.size).reshape(index.shape)
    # Columns of zeros leave such a kernel unchanged, and let nearby widths share programs.
    pads = kernel._runs_in_numpy and not any(leaf.ndim for leaf in jax.tree.leaves(kernel))

    def shape_of(leaf: np.ndarray) -> tuple[int, ...]:
        return (padded_width(leaf.shape[1]),) if pads and leaf.ndim == 2 else leaf.shape[1:]

    # A program depends on the length of its arrays. So they have one of a few lengths, and the
    # room past the rows is never touched, which costs no memory.
    n, width = count(prepared), max(math.prod(shape_of(a)) for a in jax.tree.leaves(prepared))
    room = power_of_two(pieces(_LEAST_ROOM, width))
    room = room if n <= room else power_of_two(n)

    def with_padding(leaf: np.ndarray) -> np.ndarray:
        larger = aligned_empty((room, *shape_of(leaf)), cast(leaf[:0], dtype).dtype)
        larger[tuple(map(slice, leaf.shape))] = leaf
        if pads and leaf.ndim == 2:
            larger[:n, leaf.shape[1] :] = 0
        return larger

    padded_rows = jax.tree.map(with_padding, prepared)
    bucket = Bucket(jax.tree.map(lambda leaf: leaf[:n], padded_rows), rows.buckets[0].tile)
    with own_settings():
        sizes = hardware.current()
    nonzeros = listed(kernel, padded_rows, n) if sizes.is_cpu and not devices else None
    own = np.dtype(dtype), devices, sizes, padded_rows, nonzeros
    return Accelerated(kernel, [bucket], index, True, False, *own)


@dataclass(frozen=True, eq=False)
class Accelerated(HostRows):
    """Dense rows that are copied to each device once, so that a call passes only their indices."""

    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009
    devices: Sequence[jax.Device] = ()
    sizes: hardware.Hardware = hardware.CPU
    padded_rows: Rows = None  # The rows, in arrays of a length that compiles nothing new.
    nonzeros: tuple[Rows, np.ndarray] | None = None  # The same rows if `listed`, and their lengths.
    _placed: dict[jax.Device, Rows] = field(default_factory=dict)

    @property
    def entry_cost(self) -> float:
        """The nanoseconds per entry. It is 0 on an accelerator, which outruns the host's cache."""
        return 0.7 + 0.011 * self.width * (not self.nonzeros) if self.sizes.is_cpu else 0

    def square(self) -> jax.Array:
        """Return K(self, self), which stays on the device for SMO to read."""
        rows, index = self._on_device(), self.index.astype(np.uint32)
        return programs.gram_at(self.kernel, rows, index, rows, index)

    def fill(self, matrix: np.ndarray, places: np.ndarray, columns: Self) -> None:
        """Set matrix[places] = K(self, columns). On a CPU, NumPy is as quick as a program."""
        if self.sizes.is_cpu:
            return super().fill(matrix, places, columns)
        for (a, A), (b, B) in product(self._indices(_SHORT_TILE), columns._indices(_PANEL)):
            stop_if_abandoned()
            block = programs.gram_at(self.kernel, self._on_device(), A, columns._on_device(), B)
            matrix[places[a], b] = np.asarray(block)[: length(a), : length(b)]

    def sums(self, columns: Self, weights: Matrix) -> np.ndarray:
        if not self.sizes.is_cpu:
            # The host downloads a whole tile for each row of weights, so a matrix gets short ones.
            tile = min(count(self.padded_rows), _LONG_TILE) if weights.ndim == 1 else _SHORT_TILE
            return self._by_shares(columns._on_accelerator(weights, tile), tile).T
        if weights.ndim == 1:
            most = min(_ROWS, pieces(_CALL_WORK, _COLUMNS * self.width))
            return self._by_shares(columns._by_vector(weights), most)
        with one_blas_thread():
            return self._by_shares(columns._by_matrix(weights), self.sizes.square).T

    def _by_shares(self, function: Callable[[Self], np.ndarray], most: int) -> np.ndarray:
        """Apply the function to parts of at most `most` rows, shared equally among the workers."""
        n, workers = max(len(self), 1), len(self.devices) or (cores() if self.sizes.is_cpu else 1)
        size = pieces(n, workers * pieces(n, workers * most))
        shares = [self[first : first + size] for first in range(0, n, size)]
        devices = list(islice(cycle(self.devices), len(shares)))
        return np.concatenate(on_all_cores(function, shares, devices), -1)

    def _on_device(self) -> Rows:
        """Return the rows on the default device, which are copied once. A CPU needs no copy."""
        if (device := jax.default_device.value) not in self._placed:
            with own_settings():
                self._placed[device] = jax.device_put(self.padded_rows)
        return self._placed[device]

    def _indices(self, size: int) -> Iterator[tuple[Places, np.ndarray]]:
        """Yield the places and indices of the rows, `size` at a time, padded with index 0."""
        for first in range(0, len(self), size):
            some = self.index[first : first + size]
            yield slice(first, first + len(some)), padded(some, size, dtype=np.uint32)

    def _by_vector(self, weights: np.ndarray) -> Callable[[Self], np.ndarray]:
        """Return a function that computes weights @ K(self, share) without storing K."""
        groups = [
            (
                index,
                padded(weights[b], _COLUMNS, dtype=self.dtype).reshape(-1, self.sizes.chunk),
                length(b),
            )
            for b, index in self._indices(_COLUMNS)
        ]

        def of_share(share: Self) -> np.ndarray:
            rows, lengths = share.nonzeros or (share._on_device(), None)
            # Sparse rows that are evaluated together cost as much as the longest of them.
            order = slice(None) if lengths is None else lengths[share.index].argsort()
            sums, index = np.zeros(len(share)), padded(share.index[order], _ROWS, dtype=np.uint32)
            given = self.kernel, rows, index, len(share), self._on_device()
            for group in groups:
                stop_if_abandoned()
                sums[order] += np.asarray(programs.tile_product(*given, *group))[: len(sums)]
            return sums

        return of_share

    def _by_matrix(self, weights: Matrix) -> Callable[[Self], np.ndarray]:
        """Return a function that computes weights @ K(self, share) for a matrix of weights.

        Each chunk of columns skips the rows of `weights` that are 0 on it, which may be most of
        them.
        """
        chunks, by_column = [], weights.T.tocsr() if is_sparse(weights) else weights.T
        for b, index in self._indices(2 * self.sizes.square):
            own = dense(by_column[b])
            chunks.append((index, used := np.flatnonzero(own.any(0)), own[:, used].T))

        def of_share(share: Self) -> np.ndarray:
            sums = np.zeros((weights.shape[0], len(share)))
            columns = self._on_device()
            tile = share._on_device(), padded(share.index, self.sizes.square, dtype=np.uint32)
            for index, used, own in chunks:
                stop_if_abandoned()
                block = np.asarray(programs.gram_at(self.kernel, columns, index, *tile))
                sums[used] += own @ block[: own.shape[1], : len(share)]
            return sums

        return of_share

    def _on_accelerator(self, weights: Matrix, tile: int) -> Callable[[Self], np.ndarray]:
        """Return a function that computes weights @ K(self, share) on an accelerator.

        The weights are a vector or a matrix. The host queues the chunks, and waits only for their
        total.
        """

        def products(share: Self) -> Iterator[jax.Array]:
            index = padded(share.index, tile, dtype=np.uint32)
            for b, columns in self._indices(self.sizes.chunk):
                stop_if_abandoned()
                own = padded(dense(weights[..., b]), len(columns), dtype=self.dtype)
                given = share._on_device(), index, self._on_device(), columns, own
                yield programs.product_at(self.kernel, *given)

        @own_settings()
        def of_share(share: Self) -> np.ndarray:
            if not len(self):
                return np.zeros((*weights.shape[:-1], len(share)))
            return np.asarray(reduce(add, products(share)))[..., : len(share)]

        return of_share
