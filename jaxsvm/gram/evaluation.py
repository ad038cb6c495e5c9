"""Kernel matrices and their products on the host, a tile at a time.

NumPy evaluates a built-in kernel. Compiled programs evaluate any other, on tiles that are padded
to a shape that does not depend on the number of rows. Sparse rows and texts are then sorted into
buckets by length, so that a long one does not lengthen the others.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from operator import itemgetter
from typing import NamedTuple, Self

import jax
import numpy as np
from scipy import sparse

from jaxsvm.gram import programs
from jaxsvm.kernels.base import Composite, Kernel, is_encoded
from jaxsvm.kernels.capture import captured_once
from jaxsvm.kernels.encoded import lengths_of, padded_rows, tile_entries
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.precomputed import Precomputed, holds_precomputed
from jaxsvm.kernels.rows import Rows, count, fresh_views, take
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.kernels.wrappers import Densified, suited
from jaxsvm.runtime.arrays import Values, aligned_empty, pieces, power_of_two
from jaxsvm.runtime.workers import OutOfTime, in_shares, stop_if_abandoned

_TILE = 256  # The most rows in a tile.
_SMALL_TILE, _FEW = 32, 160  # The smaller compiled tile, and the most rows that use it.
_TILE_WORK = 2**28  # The most multiplications in one compiled call, so that Ctrl-C acts soon.
_NUMPY_ENTRIES = 2**16  # The entries of a block that NumPy evaluates, which fit the CPU's cache.
_COPY = 3  # The nanoseconds to copy an entry of a precomputed K to both of its places.
_PREPARED = 64  # The most rows that are prepared at once, since a network may run on each.
_FLAT = 1e-3  # A kernel is nearly flat if taking out a constant leaves this share of it or less.
_SHORTEST = 64  # The width of the narrowest bucket.

Places = slice | np.ndarray  # Where the rows of a tile are among the rows at hand.


class Bucket(NamedTuple):
    rows: Rows  # The prepared rows, in NumPy. The last row also pads tiles.
    tile: int | None = None  # The rows in a compiled call. With None, NumPy does the work.


@dataclass(frozen=True, eq=False)
class HostRows:
    """Rows that are prepared for a kernel. Indexing selects some of them, and copies none."""

    kernel: Kernel
    buckets: list[Bucket]
    index: np.ndarray  # The position of each row in the buckets, laid end to end.
    dense: bool  # Whether the rows are dense vectors.
    in_order: bool = False  # Whether these are all the rows of a single bucket, in their order.

    @staticmethod
    def of(kernel: Kernel, X: Matrix | SparseRows) -> "HostRows":
        """Prepare rows of float64, or encoded text. The kernel's parameters must be float64 too."""
        kernel, X = kernel.kernel if type(kernel) is Densified else kernel, unpadded(X)
        n, dense = X.shape[0], isinstance(X, np.ndarray) and not holds_precomputed(kernel)
        if kernel._runs_in_numpy:
            return HostRows(kernel, [Bucket(kernel.prepare(X))], np.arange(n), dense, in_order=True)
        encoded = X.dtype.kind in "iu" and not isinstance(X, np.ndarray)
        kernel = fresh_views(captured_once(kernel, padded_rows(X[:1], _SHORTEST) if encoded else X))
        if isinstance(X, np.ndarray):
            return HostRows(kernel, [_prepared(kernel, X)], np.arange(n), dense, in_order=True)
        lengths = lengths_of(X) if encoded else np.diff(X.indptr)
        # Within a bucket, the longest row is at most four times as long as the shortest.
        ranks = np.ceil(np.log2(lengths.clip(min=_SHORTEST) / _SHORTEST) / 2)
        buckets, index = list[Bucket](), np.empty(n, int)
        for members in (np.flatnonzero(ranks == rank) for rank in np.unique(ranks)):
            index[members] = sum(count(bucket.rows) for bucket in buckets) + np.arange(len(members))
            some = sparse.vstack([X[members], sparse.csr_array((1, X.shape[1]), dtype=X.dtype)])
            width = power_of_two(lengths[members].max(initial=_SHORTEST))
            rows = padded_rows(some, width) if encoded else SparseRows.of(some, width)
            buckets.append(_prepared(suited(kernel, rows), rows))
        return HostRows(suited(kernel, rows), buckets, index, dense)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the entries of K."""
        return np.dtype(np.float64)

    @property
    def width(self) -> int:
        """The numbers in an average prepared row."""
        rows = self.buckets[-1].rows
        return max(sum(leaf.size for leaf in jax.tree.leaves(rows)) // max(count(rows), 1), 1)

    @property
    def entry_cost(self) -> float:
        """The approximate nanoseconds that an entry of K takes, on two cores of a server.

        Methods are chosen by these rates and not by a clock, so that a fit is always the same.
        """
        if type(self.kernel) is Precomputed:
            return 0
        return 3 + (0.03 if self.dense else 0.3) * self.width

    @property
    def _side(self) -> int:
        """The side of a block, in tiles. A sparse product has a set-up cost, so it gets more."""
        return 2 if self.kernel._runs_in_numpy and not self.dense else 1

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, index: Places | tuple) -> Self:
        return replace(self, index=self.index[index], in_order=False)

    def gathered(self) -> Self:
        """Copy the rows next to each other, which makes repeated use quicker."""
        if self.in_order or not (self.dense or self.kernel._runs_in_numpy):
            return self
        bucket = self.buckets[0]._replace(rows=take(self.buckets[0].rows, self.index))
        return replace(self, buckets=[bucket], index=np.arange(len(self)), in_order=True)

    def less_constant(self) -> Self:
        """Return rows that, as the columns of K, give K − c where that keeps more digits.

        With Σβ = 0 the constant c leaves the model unchanged. It matters when K is close to 1.
        """
        if not self.kernel._runs_in_numpy:
            return self
        rows, live = self.buckets[0].rows, np.zeros(count(self.buckets[0].rows), bool)
        live[self.index] = True
        return replace(self, buckets=[Bucket(self.kernel._less_constant(rows, live))])

    def less_constant_if_flat(self) -> Self:
        """Apply `less_constant` only if the kernel is nearly constant on these rows."""
        shifted = self.less_constant()
        if shifted is self or not (abs(shifted.diagonal()) < _FLAT * self.diagonal()).all():
            return self
        return shifted

    def by_row(self, function: Callable[[Rows], Values]) -> np.ndarray:
        """Apply a function of prepared rows, and return its number for each row."""
        parts = [np.broadcast_to(function(rows), count(rows)) for rows, _ in self.buckets]
        return np.concatenate(parts)[self.index]

    def by_index(self, values: np.ndarray) -> np.ndarray:
        """Lay out an integer for each row so that a selection's `index` can look it up."""
        table = np.zeros(self.index.max() + 1, int)
        table[self.index] = values
        return table

    def features(self) -> Matrix | None:
        """Return φ(row) for each row, or None if the kernel has no explicit features."""
        found = self.kernel._features(self.buckets[0].rows)
        return found if found is None or self.in_order else found[self.index]

    def diagonal(self) -> np.ndarray:
        """Return k(row, row) for each row."""
        found = np.empty(len(self), self.dtype)
        evaluate = programs.diagonal if self.buckets[0].tile else type(self.kernel).diagonal
        for places, tile in self.tiles(pieces(_NUMPY_ENTRIES, self.width)):
            found[places] = np.asarray(evaluate(self.kernel, tile))[: length(places)]
        return found

    def gram(self, columns: Self) -> np.ndarray:
        """Return K(self, columns)."""
        matrix = aligned_empty((len(self), len(columns)), self.dtype)
        self.fill(matrix, np.arange(len(self)), columns)
        return matrix

    def fill(self, matrix: np.ndarray, places: np.ndarray, columns: Self) -> None:
        """Set matrix[places] = K(self, columns), on as many cores as are worthwhile."""

        def of_share(some: slice) -> None:
            for a, b, block in self.blocks(columns[some]):
                matrix[:, some][grid(places[a], b)] = block

        in_shares(of_share, len(columns), self.entry_cost * len(self))

    def square(self) -> Values:
        """Return K(self, self), as a block for the solver."""
        return self.gram(self)

    def symmetric_gram(self, deadline: float = math.inf) -> np.ndarray:
        """Compute K(self, self) from half of it. Raise `OutOfTime` past the monotonic deadline."""
        matrix = aligned_empty((len(self),) * 2, self.dtype)
        self.fill_symmetric(matrix, deadline)
        return matrix

    def fill_symmetric(self, matrix: np.ndarray, deadline: float = math.inf) -> None:
        """Write `symmetric_gram` into the first rows and columns of the matrix."""
        tiles = list(self.tiles(self._side * _TILE))
        pairs = list(combinations_with_replacement(tiles, 2))

        def of_share(some: slice) -> None:
            for (a, A), (b, B) in pairs[some]:
                if time.monotonic() > deadline:
                    raise OutOfTime
                matrix[grid(a, b)] = block = self.block(a, A, b, B)
                if a is not b:
                    matrix[grid(b, a)] = block.T

        # A compiled call uses all cores by itself.
        cost = 0 if self.buckets[0].tile else max(self.entry_cost, _COPY) * len(self) ** 2 / 2
        in_shares(of_share, len(pairs), cost / max(len(pairs), 1))

    def sums(self, columns: Self, weights: Matrix) -> np.ndarray:
        """Return K(self, columns) @ weights.T, for weights that are a vector or a matrix."""
        sums = np.zeros((*weights.shape[:-1], len(self)))
        # Cutting up a sparse matrix of weights would take longer than its product does.
        for a, b, block in self.blocks(columns, len(columns) * sparse.issparse(weights)):
            whole = isinstance(b, slice) and length(b) == len(columns)
            sums[..., a] += (weights if whole else weights[..., b]) @ block.T
        return sums.T

    def blocks(self, columns: Self, width: int = 0) -> Iterator[tuple[Places, Places, np.ndarray]]:
        """Yield K(self, columns) in blocks, as (row places, column places, block)."""
        side = self._side
        height = min(max(16 * _NUMPY_ENTRIES // max(width, 1), 1), max(len(self), 1), side * _TILE)
        others = list(columns.tiles(width or side**2 * _NUMPY_ENTRIES // height))
        return ((a, b, self.block(a, A, b, B)) for a, A in self.tiles(height) for b, B in others)

    def block(self, a: Places, A: Rows, b: Places, B: Rows) -> np.ndarray:
        stop_if_abandoned()
        if not self.buckets[0].tile:
            return self.kernel.gram(A, B)
        return np.asarray(programs.gram(self.kernel, A, B))[: length(a), : length(b)]

    def tiles(self, size: int) -> Iterator[tuple[Places, Rows]]:
        """Yield (places, rows), `size` rows at a time, or padded to the bucket's compiled tile."""
        if self.in_order and len(self) <= size and not self.buckets[0].tile:
            yield slice(0, len(self)), self.buckets[0].rows
            return
        index = self.index
        for rows, tile in self.buckets:
            places = np.flatnonzero((index >= 0) & (index < (n := count(rows))))
            # A few rows get a small tile, since a user's kernel may be costly.
            step = (tile if len(places) > _FEW else min(tile, _SMALL_TILE)) if tile else size
            for first in range(0, len(places), step):
                some = places[first : first + step]
                own = index[some]
                if tile:
                    own = np.append(own, np.full(step - len(some), n - 1))
                adjacent = len(self.buckets) == 1
                yield slice(first, first + len(some)) if adjacent else some, _picked(rows, own)
            index = index - n


class OnHost(Composite):
    """A kernel whose prepared rows are `HostRows`, so that any formula can run on the host."""

    kernel: Kernel

    def prepare(self, X: HostRows) -> HostRows:
        return X

    def diagonal(self, A: HostRows) -> np.ndarray:
        return A.diagonal()

    def _less_constant(self, A: HostRows, live: np.ndarray) -> HostRows:
        return A.less_constant() if live.any() else A

    def _features(self, A: HostRows) -> Matrix | None:
        return A.features()


def unpadded(rows: Matrix | SparseRows) -> Matrix:
    """Convert padded sparse rows or texts to a CSR array. Other rows stay as they are."""
    if isinstance(rows, SparseRows):
        return rows.compressed()
    return sparse.csr_array(rows) if is_encoded(rows) else rows


def length(places: Places) -> int:
    return places.stop - places.start if isinstance(places, slice) else len(places)


def grid(rows: Places, columns: Places) -> tuple[Places, ...]:
    """Return the index that selects these rows and columns of a matrix."""
    both_listed = isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray)
    return np.ix_(rows, columns) if both_listed else (rows, columns)  # type: ignore[arg-type]


def _picked(rows: Rows, index: np.ndarray) -> Rows:
    """Take the rows at `index`, without a copy if they are consecutive."""
    if index[-1] < count(rows) and (index[1:] - index[:-1] == 1).all():
        return jax.tree.map(itemgetter(slice(index[0], index[-1] + 1)), rows)
    return take(rows, index)


def _prepared(kernel: Kernel, X: Rows) -> Bucket:
    """Prepare padded rows with a compiled program."""

    def tile_size(rows: Rows) -> int:
        if holds_precomputed(kernel):
            # A precomputed row learns its position while it is prepared, so all go in one tile.
            return count(X)
        numbers = getattr(rows, "width", 0) or sum(leaf[0].size for leaf in jax.tree.leaves(rows))
        most = (
            tile_entries(kernel) // X.shape[1]
            if is_encoded(X)
            else math.isqrt(_TILE_WORK // numbers)
        )
        return min(power_of_two(most // 2 + 1), _TILE)

    n = count(X)
    size = tile_size(X) if holds_precomputed(kernel) else min(tile_size(X), _PREPARED)
    tiles = (take(X, np.arange(first, first + size)) for first in range(0, n, size))
    found = [jax.device_get(programs.prepare(kernel, tile)) for tile in tiles]
    rows = jax.tree.map(lambda *leaves: np.concatenate(leaves)[:n], *found)
    return Bucket(rows, tile_size(rows))
