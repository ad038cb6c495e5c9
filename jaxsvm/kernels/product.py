"""Kernel matrix times vector, in bounded memory and differentiable to every order."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvm.kernels.base import Kernel
from jaxsvm.kernels.rows import Rows, count, take
from jaxsvm.runtime import hardware
from jaxsvm.runtime.arrays import marked_first, matmul
from jaxsvm.runtime.compiling import bounded_jit


@jax.custom_batching.custom_vmap
def batch_max(value: Array) -> Array:
    """Return the value, but under `vmap` its maximum over the batch, which is not batched.

    A branch on a batched value runs both ways, and a branch on this one stays a branch.
    """
    return value


@batch_max.def_vmap
def _batch_max_vmap(size: int, batched: list[bool], values: Array) -> tuple[Array, bool]:
    return batch_max(values.max(0, initial=0)), False


def product(
    kernel: Kernel, A: Rows, B: Rows, weights: Array, *, wanted: Array, columns: Array
) -> Array:
    """Compute K(A, B) @ weights for prepared rows, and a vector or a matrix of weights.

    The mask `columns` selects the rows of B to sum over. The result is 0 outside the mask `wanted`.
    Selected rows are moved to the front, and tiles past them are skipped, so the cost follows the
    masks. The trip counts are static, since reverse mode needs that, and each tile is recomputed on
    the way back, or reverse mode would store the whole matrix.
    """
    if count(A) == 0:
        return jnp.zeros((0, *weights.shape[1:]), weights.dtype)
    if count(A) * count(B) <= hardware.current().square ** 2 * (4 if kernel._runs_in_numpy else 1):
        # One tile, or a few of a built-in kernel, take far less time than compiling the loops.
        gram = jnp.where(wanted[:, None] & columns, kernel.gram(A, B), 0)
        return weighted_sums(gram, weights)
    row_tiles, row_used = _tiles(wanted)
    column_tiles, column_used = _tiles(columns)
    tiled_B = take(B, column_tiles)
    tiled_weights = weights.at[column_tiles].get(mode="fill", fill_value=0)
    zero = jnp.zeros((row_tiles.shape[1], *weights.shape[1:]), weights.dtype)

    @jax.checkpoint
    def term(a: Rows, used: Array, b: Rows, w: Array) -> Array:
        return lax.cond(used, lambda: weighted_sums(kernel.gram(a, b), w), lambda: zero)

    @jax.checkpoint
    def tile_sum(tile: tuple[Array, Rows]) -> Array:
        used, a = tile

        def add_up() -> Array:
            terms = column_used, tiled_B, tiled_weights
            return lax.scan(lambda total, args: (total + term(a, *args), None), zero, terms)[0]

        return lax.cond(used, add_up, lambda: zero)

    sums = lax.map(tile_sum, (row_used, take(A, row_tiles)))
    total = jnp.zeros((count(A), *weights.shape[1:]), weights.dtype)
    return total.at[row_tiles].add(sums, mode="drop")


@bounded_jit
def whole_gram(kernel: Kernel, A: Rows, B: Rows | None = None) -> Array:
    """Compute kernel(A, B) in one compiled program, for a matrix that fits in memory."""
    return kernel._matrix(A, B)


def chunked_sums(
    kernel: Kernel, tile: Rows, chunks: Rows, weights: Array, used: ArrayLike
) -> Array:
    """Compute Σ K(tile, chunks[c]) @ weights[c], over the first `used` chunks.

    That count is a value and not a shape, so fewer columns cost less and compile nothing.
    """

    def add_chunk(c: Array, total: Array) -> Array:
        return total + weighted_sums(kernel.gram(tile, take(chunks, c)), weights[c])

    return lax.fori_loop(0, used, add_chunk, jnp.zeros(count(tile), weights.dtype))


def weighted_sums(gram: Array, weights: Array) -> Array:
    """Compute gram @ weights. For a vector, XLA fuses the sum with the kernel's own arithmetic."""
    gram = gram.astype(weights.dtype)
    return (gram * weights).sum(1) if weights.ndim == 1 else matmul(gram, weights)


def _tiles(mask: Array) -> tuple[Array, Array]:
    """Return the masked indices in tiles, and a mask of the tiles that hold any."""
    size = min(hardware.current().square, len(mask))
    starts = jnp.arange(0, len(mask), size)
    tiles = marked_first(mask, len(starts) * size).reshape(-1, size)
    return tiles, starts < batch_max(mask.sum())
