"""Kernel matrices and their products on the host, a tile at a time.

NumPy evaluates a built-in kernel, unless the rows are marked as `accelerated`. Compiled programs
evaluate any other, on tiles that are padded to a shape that does not depend on the number of
rows. Sparse rows and texts are then sorted into buckets by length, so that a long one does not
lengthen the others.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle, islice
from typing import NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike
from scipy import sparse

from jaxsvm.kernels import hardware, programs
from jaxsvm.kernels.base import Composite, Kernel, is_encoded
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.ordering import pieces
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import Rows, cast, count, take
from jaxsvm.kernels.sparse import SparseRows, padded_width
from jaxsvm.kernels.text.base import lengths_of, padded_texts
from jaxsvm.kernels.wrappers import Densified, suited
from jaxsvm.runtime.arrays import Values, padded, power_of_two
from jaxsvm.runtime.workers import OutOfTime, on_all_cores, stop_if_abandoned

_TILE = 256  # The most rows in a tile, unless they are accelerated.
_TILE_WORK = 2**28  # Products of two numbers in one compiled call, so that Ctrl-C is soon heard.
_NUMPY_ENTRIES = (
    2**17
)  # In a block that NumPy evaluates, so that it stays in the processor's cache.
_COLUMNS = 1024  # The most that one call of `tile_product` sums over.
_RUN = 4096  # The rows that one thread takes at a time, unless they are accelerated.
_SHORTEST = 64  # The width of the narrowest bucket.

T = TypeVar("T")
Places = slice | np.ndarray  # Where the rows of a tile are among the rows at hand.


class _Bucket(NamedTuple):
    rows: Rows  # Prepared, in NumPy. The last one fills up tiles.
    size: int
    tile: int  # The rows in each of its tiles.


@dataclass(frozen=True, eq=False)
class HostRows:
    """Rows that are prepared for a kernel. Indexing selects some of them, and copies none."""

    kernel: Kernel
    buckets: list[_Bucket]
    index: np.ndarray  # Of each row, in the buckets laid end to end.
    in_order: bool = False  # Whether these are all the rows of a single bucket, in their order.
    dense: bool = False  # Whether the rows are dense vectors, which can be accelerated.
    is_accelerated: bool = False
    dtype: np.dtype = np.dtype(np.float64)  # noqa: RUF009
    devices: Sequence[jax.Device] = ()  # That share the accelerated work. None is the default one.
    # What `accelerated` has made for each dtype. All selections of the same rows share it.
    _converted: dict[np.dtype, dict] = field(default_factory=dict)

    @classmethod
    def of(cls, kernel: Kernel, X: Matrix | SparseRows) -> Self:
        """Prepare rows of float64, or encoded text. The kernel's parameters must be float64 too."""
        if type(kernel) is Densified:
            kernel = kernel.kernel
        X = unpadded(X)
        n, dense = X.shape[0], isinstance(X, np.ndarray) and not holds_precomputed(kernel)
        if kernel._runs_in_numpy:
            return cls(kernel, [_Bucket(kernel.prepare(X), n, _TILE)], np.arange(n), True, dense)
        if isinstance(X, np.ndarray):
            return cls(kernel, [_prepared(kernel, X)], np.arange(n), True, dense)
        is_text = X.dtype.kind in "iu"
        lengths = lengths_of(X) if is_text else np.diff(X.indptr)
        # Within a bucket, the longest row is at most four times as long as the shortest.
        levels = np.ceil(np.log2(lengths.clip(min=_SHORTEST) / _SHORTEST) / 2)
        buckets, index = [], np.empty(n, int)
        for level in np.unique(levels):
            members = np.flatnonzero(levels == level)
            members = members[lengths[members].argsort(kind="stable")]
            index[members] = sum(bucket.size for bucket in buckets) + np.arange(len(members))
            some = sparse.vstack([X[members], sparse.csr_array((1, X.shape[1]), dtype=X.dtype)])
            width = power_of_two(lengths[members].max(initial=_SHORTEST))
            rows = padded_texts(some, width) if is_text else SparseRows.of(some, width)
            buckets.append(_prepared(suited(kernel, rows), rows))
        return cls(suited(kernel, rows), buckets, index)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    @property
    def width(self) -> int:
        """The numbers in a prepared dense row."""
        return sum(leaf[0].size for leaf in jax.tree.leaves(self.buckets[0].rows))

    def magnitudes(self) -> np.ndarray:
        """The sum of squares of each prepared dense row, with which its rounding errors grow."""
        leaves = jax.tree.leaves(self.gathered().buckets[0].rows) if self.dense else []
        flat = (leaf.reshape(len(leaf), -1) for leaf in leaves if leaf.dtype.kind == "f")
        return sum(np.einsum("ij,ij->i", leaf, leaf) for leaf in flat)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, index: Places | tuple[Places, int]) -> Self:
        return replace(self, index=self.index[index], in_order=False)

    def gathered(self) -> Self:
        """The same rows, copied next to each other, for repeated use."""
        if self.in_order or len(self.buckets) > 1 or not (self.dense or self.kernel._runs_in_numpy):
            return self
        bucket = _Bucket(take(self.buckets[0].rows, self.index), len(self), self.buckets[0].tile)
        return type(self)(self.kernel, [bucket], np.arange(len(self)), True, self.dense)

    def accelerated(self, dtype: DTypeLike, devices: Sequence[jax.Device] = ()) -> Self:
        """Dense rows for compiled programs in this dtype, in large tiles. Others stay as they are.

        Use it where there is enough work to repay compiling.
        """
        if not self.dense:
            return self
        if (dtype := np.dtype(dtype)) not in self._converted:
            kernel = cast(self.kernel, dtype)
            # Columns of zeros leave such a kernel unchanged, and let nearby widths share programs.
            pads = kernel._runs_in_numpy and not any(leaf.ndim for leaf in jax.tree.leaves(kernel))

            def converted(leaf: np.ndarray) -> np.ndarray:
                if pads and leaf.ndim == 2:
                    return padded(leaf, padded_width(leaf.shape[1]), dtype=dtype)
                return cast(leaf, dtype)

            bucket = self.buckets[0]._replace(rows=jax.tree.map(converted, self.buckets[0].rows))
            self._converted[dtype] = dict(kernel=kernel, buckets=[bucket], dtype=dtype)
        return replace(self, **self._converted[dtype], is_accelerated=True, devices=devices)

    def symmetric_gram(self, deadline: float = math.inf) -> np.ndarray:
        """K(self, self), from its upper triangle. Raise `OutOfTime` past the monotonic deadline."""
        matrix = np.empty((len(self), len(self)))
        tiles = list(self._tiles(_TILE))
        for first, (a, A) in enumerate(tiles):
            for b, B in tiles[first:]:
                if time.monotonic() > deadline:
                    raise OutOfTime
                block = self._block(a, A, b, B)
                matrix[_grid(b, a)], matrix[_grid(a, b)] = block.T, block
        return matrix

    def diagonal(self) -> np.ndarray:
        """k(row, row) for each row."""
        found = np.empty(len(self), self.dtype)
        evaluate = programs.diagonal if self._compiles else type(self.kernel).diagonal
        for places, tile in self._tiles(_TILE if self._compiles else _NUMPY_ENTRIES):
            found[places] = np.asarray(evaluate(self.kernel, tile))[: _length(places)]
        return found

    def gram(self, columns: Self) -> np.ndarray:
        """K(self, columns)."""
        matrix = np.empty((len(self), len(columns)), self.dtype)
        for a, b, block in self.blocks(columns):
            matrix[_grid(a, b)] = block
        return matrix

    def square(self) -> Values:
        """K(self, self), for a block of the solver. If accelerated, it stays on the device."""
        if not self.is_accelerated:
            return self.gram(self)
        rows = take(self.buckets[0].rows, self.index)
        return programs.gram(self.kernel, rows, rows)

    def sums(self, columns: Self, weights: Matrix) -> np.ndarray:
        """K(self, columns) @ weights.T, for weights that are a vector or a matrix."""
        if self.is_accelerated:
            of_run = (
                columns._fused(weights, len(self.runs) > 1)
                if weights.ndim == 1
                else columns._weighted(weights)
            )
            return np.concatenate(self.map_runs(of_run), -1).T
        sums = np.zeros((*weights.shape[:-1], len(self)))
        for a, b, block in self.blocks(columns):
            whole = _length(b) == len(columns) and isinstance(b, slice)
            sums[..., a] += (weights if whole else weights[..., b]) @ block.T
        return sums.T

    def blocks(self, columns: Self) -> Iterator[tuple[Places, Places, np.ndarray]]:
        """K(self, columns) in pieces, each after the rows and the columns that it is for."""
        if self.is_accelerated:
            height = hardware.current().chunk // 2
            others = [(slice(run.start, run.stop), run.rows._placed) for run in columns.runs]
        else:
            height, width = _TILE, _NUMPY_ENTRIES // min(max(len(self), 1), _TILE)
            others = list(columns._tiles(width))
        for a, A in self._tiles(height):
            for b, B in others:
                yield a, b, self._block(a, A, b, B)

    @cached_property
    def runs(self) -> list["Run"]:
        """The rows in runs of one accelerated tile, which threads and devices can share."""
        size = hardware.current().tile if self.is_accelerated else _RUN
        if len(self) <= size and len(self.devices) <= 1:
            return [Run(0, len(self), self)]
        size = pieces(len(self), max(pieces(len(self), size), len(self.devices)))
        starts, devices = range(0, len(self), size), cycle(self.devices)
        parts = (self[first : first + size] for first in starts)
        parts = (replace(part, devices=list(islice(devices, 1))) for part in parts)
        return [
            Run(first, first + len(part), part) for first, part in zip(starts, parts, strict=True)
        ]

    def map_runs(self, function: Callable[["Run"], T]) -> list[T]:
        """The function of each run, computed on all cores and on the run's device."""
        devices = [run.rows.devices[0] for run in self.runs] if self.devices else None
        return on_all_cores(function, self.runs, devices)

    @property
    def _compiles(self) -> bool:
        return self.is_accelerated or not self.kernel._runs_in_numpy

    def _block(self, a: Places, A: Rows, b: Places, B: Rows) -> np.ndarray:
        stop_if_abandoned()
        if not self._compiles:
            return self.kernel.gram(A, B)
        return np.asarray(programs.gram(self.kernel, A, B))[: _length(a), : _length(b)]

    def _tiles(self, size: int) -> Iterator[tuple[Places, Rows]]:
        """Runs of at most `size` rows. For a program each is filled up, and may be of its own size."""
        if self.in_order and len(self) <= size and not self._compiles:
            yield slice(0, len(self)), self.buckets[0].rows
            return
        start = 0
        for bucket in self.buckets:
            index, places = self.index - start, None
            if len(self.buckets) > 1:
                places = np.flatnonzero((index >= 0) & (index < bucket.size))
                index = index[places]
            step = size if self.is_accelerated or not self._compiles else bucket.tile
            for first in range(0, len(index), step):
                run = slice(first, min(first + step, len(index)))
                own = index[run]
                if self._compiles:
                    own = np.append(own, np.full(step - len(own), bucket.size - 1))
                yield run if places is None else places[run], take(bucket.rows, own)
            start += bucket.size

    @cached_property
    def _placed(self) -> Rows:
        """A run as one tile on the device."""
        ((_, tile),) = self._tiles(hardware.current().tile)
        return programs.place(tile)

    def _fused(self, weights: np.ndarray, shared: bool) -> Callable[["Run"], np.ndarray]:
        """The function that gives weights @ K(self, run), in a program that never stores K."""
        chunk, groups = hardware.current().chunk, []
        for b, B in self._tiles(_COLUMNS):
            own = padded(weights[b], _COLUMNS, dtype=self.dtype).reshape(-1, chunk)
            groups.append((self.kernel, B, own, _length(b)))

        groups = programs.place(groups) if shared else groups

        def of_run(run: Run) -> np.ndarray:
            sums = np.zeros(len(run.rows))
            for group in groups:
                stop_if_abandoned()
                sums += np.asarray(programs.tile_product(run.rows._placed, len(sums), *group))[
                    : len(sums)
                ]
            return sums

        return of_run

    def _weighted(self, weights: Matrix) -> Callable[["Run"], np.ndarray]:
        """The same for a matrix of weights, of which a few rows may concern each chunk."""
        chunks = []
        for b, B in self._tiles(hardware.current().chunk):
            used = np.flatnonzero(abs(own := weights[:, b]).sum(1))
            chunks.append((b, B, used, own[used]))

        def of_run(run: Run) -> np.ndarray:
            sums, whole = np.zeros((weights.shape[0], len(run.rows))), slice(0, len(run.rows))
            for b, B, used, own in chunks:
                sums[used] += own @ self._block(b, B, whole, run.rows._placed)
            return sums

        return of_run


class Run(NamedTuple):
    start: int
    stop: int
    rows: HostRows


class OnHost(Composite):
    """A kernel whose prepared rows are `HostRows`, so that any formula can run on the host."""

    kernel: Kernel

    def prepare(self, X: Matrix | HostRows) -> HostRows:
        return X if isinstance(X, HostRows) else HostRows.of(self.kernel, X)

    def gram(self, A: HostRows, B: HostRows) -> np.ndarray:
        return A.gram(B)

    def diagonal(self, A: HostRows) -> np.ndarray:
        return A.diagonal()


def unpadded(rows: Matrix | SparseRows) -> Matrix:
    """Padded sparse rows or texts as a CSR array. Other rows stay as they are."""
    if isinstance(rows, SparseRows):
        return rows.compressed()
    return sparse.csr_array(rows) if is_encoded(rows) else rows


def _prepared(kernel: Kernel, X: Rows) -> _Bucket:
    """Prepare padded rows with a compiled program."""
    n = count(X)
    # A precomputed row learns its position while it is prepared, so all go in one tile.
    size = n if holds_precomputed(kernel) else _tile_size(kernel, X)
    tiles = (take(X, np.arange(first, first + size)) for first in range(0, n, size))
    found = [jax.device_get(programs.prepare(kernel, tile)) for tile in tiles]
    rows = jax.tree.map(lambda *leaves: np.concatenate(leaves)[:n], *found)
    return _Bucket(
        rows, n, size if is_encoded(X) or holds_precomputed(kernel) else _tile_size(kernel, rows)
    )


def _tile_size(kernel: Kernel, rows: Rows) -> int:
    if is_encoded(rows):
        most = kernel._tile_entries // rows.shape[1]
    else:
        numbers = sum(leaf[0].size for leaf in jax.tree.leaves(rows))
        most = math.isqrt(_TILE_WORK // max(getattr(rows, "width", numbers), 1))
    return min(power_of_two(most // 2 + 1), _TILE)


def _length(places: Places) -> int:
    return places.stop - places.start if isinstance(places, slice) else len(places)


def _grid(rows: Places, columns: Places) -> tuple[Places, Places]:
    both_listed = isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray)
    return np.ix_(rows, columns) if both_listed else (rows, columns)
