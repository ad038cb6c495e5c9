"""The solver's access to K: its blocks, and its products with a block of changes.

Stored, recomputed, cached and mixed-precision matrices all answer the same calls:

- `diagonal`, and `rounding`, the relative error of an entry;
- `on_block(index, use)`, which is use(K[index, index]), in whichever dtype K has;
- `product(cache, wanted, index, weights)`, which is K[:, index] @ weights on the wanted rows and
  0 on the others, beside the updated cache. It costs only the weights that are not 0.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsvm.dual.cache import RowCache, empty_cache
from jaxsvm.dual.layout import Layout, at
from jaxsvm.dual.problem import Problem
from jaxsvm.kernels import Kernel, hardware
from jaxsvm.kernels.ordering import alternating, marked_first, pieces
from jaxsvm.kernels.product import weighted_sums
from jaxsvm.kernels.rows import Rows, Values, cast, take
from jaxsvm.kernels.sparse import SparseRows

BLOCK = 1024  # variables optimised together
SHORT = 4096  # variables up to which a problem has smaller blocks
_WIDE = 200  # numbers in a row from which it is quicker to read K back than to compute it

Cache = RowCache | None
T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Matrix:
    diagonal: Array

    @property
    def rounding(self) -> Array:
        return jnp.asarray(jnp.finfo(self.diagonal.dtype).eps)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StoredGram(_Matrix):
    """K as a matrix, for a problem that fits in one block."""

    matrix: Array  # padded to the block's size
    in_order: bool = field(metadata={"static": True})  # whether variable i is row i

    def on_block(self, index: Array, use: Callable[[Array], T]) -> T:
        # The block is the whole problem, and gathering it takes longer than optimising it.
        return use(self.matrix if self.in_order else take(take(self.matrix, index).T, index))

    def product(
        self, cache: Cache, wanted: Array, index: Array, weights: Array
    ) -> tuple[Cache, Array]:
        dense = jnp.zeros(len(wanted), weights.dtype).at[index].add(weights, mode="drop")
        return cache, jnp.where(wanted, self.times(dense), 0)

    def times(self, vector: Array) -> Array:
        padded = jnp.pad(vector, (0, len(self.matrix) - len(vector)))
        return weighted_sums(self.matrix, padded)[: len(vector)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TiledGram(_Matrix):
    """K evaluated on demand, a tile at a time."""

    kernel: Kernel
    rows: Rows  # prepared
    layout: Layout
    tile: int = field(metadata={"static": True})

    def on_block(self, index: Array, use: Callable[[Array], T]) -> T:
        rows = self.layout.rows(self.rows, index)
        return use(self.entries(rows, rows))

    def product(
        self, cache: Cache, wanted: Array, index: Array, weights: Array
    ) -> tuple[Cache, Array]:
        moved, n_moved = alternating(weights, len(index)), (weights != 0).sum()
        index = at(index, moved, len(wanted))
        narrow = at(weights, moved).astype(self.diagonal.dtype)
        if cache is None:
            sums = self._computed_product(wanted, index, narrow, n_moved)
        else:
            cache = cache.load(index, self._whole_rows, self.layout)
            sums = jnp.where(wanted, cache.product(index, narrow, n_moved, self.layout), 0)
        return cache, sums.astype(weights.dtype)

    def entries(self, A: Rows, B: Rows) -> Array:
        return self.kernel.gram(A, B).astype(self.diagonal.dtype)

    def _computed_product(self, wanted: Array, index: Array, weights: Array, used: Array) -> Array:
        n = len(wanted)
        size, chunk = min(self.tile, 1 << (n - 1).bit_length()), hardware.current().chunk
        tiles = marked_first(wanted, pieces(n, size) * size).reshape(-1, size)
        columns = self.layout.rows(self.rows, index.reshape(-1, chunk))
        weights = weights.reshape(-1, chunk)

        def fill_tile(t: Array, sums: Array) -> Array:
            rows = take(self.rows, tiles[t])

            def add_chunk(c: Array, total: Array) -> Array:
                return total + weighted_sums(self.entries(rows, take(columns, c)), weights[c])

            total = lax.fori_loop(0, pieces(used, chunk), add_chunk, jnp.zeros(size, sums.dtype))
            return sums.at[tiles[t]].set(total, mode="drop")

        n_tiles = jnp.where(used > 0, pieces(wanted.sum(), size), 0)
        return lax.fori_loop(0, n_tiles, fill_tile, jnp.zeros(n, weights.dtype))

    def _whole_rows(self, index: Array) -> Array:
        return self.entries(self.layout.rows(self.rows, index), self.rows)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MixedGram(_Matrix):
    """K in float32, which is three times quicker, until `precise` is set. One program does both."""

    rough: TiledGram
    exact: TiledGram
    precise: Values

    @property
    def rounding(self) -> Array:
        return jnp.where(self.precise, self.exact.rounding, self.rough.rounding)

    def on_block(self, index: Array, use: Callable[[Array], T]) -> T:
        return lax.cond(
            self.precise,
            lambda: self.exact.on_block(index, use),
            lambda: self.rough.on_block(index, use),
        )

    def product(
        self, cache: Cache, wanted: Array, index: Array, weights: Array
    ) -> tuple[Cache, Array]:
        # A cache that passed through a branch would be copied. Weights of 0 cost nothing.
        cache, rough = self.rough.product(cache, wanted, index, jnp.where(self.precise, 0, weights))
        return cache, lax.cond(
            self.precise, lambda: self.exact.product(None, wanted, index, weights)[1], lambda: rough
        )


Gram = StoredGram | TiledGram | MixedGram


def fits_one_block(problem: Problem) -> bool:
    return problem.size <= BLOCK and problem.layout.parts == 1


def block_size(problem: Problem) -> int:
    """A block's matrix must not cost more than the products that its changes call for."""
    n = problem.size
    if fits_one_block(problem):
        return 1 << (n - 1).bit_length()
    if n > SHORT or not hardware.current().small_blocks:
        return BLOCK
    return BLOCK // (4 if n < 3 * BLOCK else 2)


def gram_of(problem: Problem, *, mixed: bool = False) -> Gram:
    """The problem's K, in the problem's dtype or, if `mixed`, starting in float32."""
    prepared = problem.kernel.prepare(problem.rows)

    usual = hardware.current().tile * block_size(problem) // BLOCK

    def tiled(dtype: DTypeLike, tile: int = usual) -> TiledGram:
        kernel, rows = cast((problem.kernel, prepared), dtype)
        return TiledGram(kernel.diagonal(rows).astype(dtype), kernel, rows, problem.layout, tile)

    # Beside float32, float64 mostly serves to recheck a few rows.
    exact = tiled(problem.linear.dtype, hardware.current().tile // 4 if mixed else usual)
    if fits_one_block(problem):
        matrix, in_order = exact.entries(exact.rows, exact.rows), problem.row_map is None
        padding = block_size(problem) - len(matrix) if in_order else 0
        return StoredGram(exact.diagonal, jnp.pad(matrix, (0, padding)), in_order)
    if mixed:
        return MixedGram(exact.diagonal, tiled(jnp.float32), exact, jnp.array(False))
    return exact


def cache_for(gram: Gram, cache_size: float) -> Cache:
    """An empty cache of at most `cache_size` MB on all devices together, where one pays."""
    if isinstance(gram, MixedGram):
        return cache_for(gram.rough, cache_size)
    if isinstance(gram, StoredGram):
        return None
    n, dtype = len(gram.diagonal) * gram.layout.parts, gram.diagonal.dtype
    width = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(gram.rows))
    cache_size = min(cache_size, hardware.current().memory * gram.layout.parts)
    # Clearing a slot costs a third of filling it, and few problems have more rows on the margin.
    slots = int(
        min(cache_size * 2**20 / (n * dtype.itemsize), max(6 * BLOCK, n // 8), n + 2 * BLOCK)
    )
    pays = gram.kernel._reads_text or _holds_sparse(gram.rows) or (width >= _WIDE and n > SHORT)
    return empty_cache(slots, len(gram.diagonal), dtype) if pays and slots >= 2 * BLOCK else None


def _holds_sparse(rows: Rows) -> bool:
    """Such rows give an entry of K many times more slowly than dense rows of as many numbers."""

    def is_sparse(node: object) -> bool:
        return isinstance(node, SparseRows)

    return any(map(is_sparse, jax.tree.leaves(rows, is_leaf=is_sparse)))
