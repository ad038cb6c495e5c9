"""The compiled programs that evaluate a kernel for the host, one tile of fixed shape at a time."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.kernels.base import Kernel
from jaxsvm.kernels.product import chunked_sums, weighted_sums
from jaxsvm.kernels.rows import Rows, float_dtype, take
from jaxsvm.runtime import hardware
from jaxsvm.runtime.arrays import Values, pieces
from jaxsvm.runtime.compiling import program


@program
def prepare(kernel: Kernel, rows: Rows) -> Rows:
    return kernel.prepare(rows)


@program
def diagonal(kernel: Kernel, rows: Rows) -> Array:
    return kernel.diagonal(rows)


@program
def gram(kernel: Kernel, A: Rows, B: Rows) -> Array:
    return kernel.gram(A, B).astype(float_dtype(A))


@program
def gram_at(kernel: Kernel, A: Rows, a: Values, B: Rows, b: Values) -> Array:
    """Return K(A[a], B[b])."""
    return kernel.gram(take(A, a), take(B, b)).astype(float_dtype(A))


@program
def tile_product(
    kernel: Kernel, A: Rows, a: Values, n_a: int, B: Rows, b: Values, weights: Values, n_b: int
) -> Array:
    """Return K(A[a], B[b]) @ weights, without storing K. The weights are (chunks, size).

    The counts `n_a` and `n_b` are values and not shapes, so the padding past them costs little and
    compiles nothing. The rows are taken in parts that fit the cache of the one core that works on
    them.
    """
    size, used = hardware.current().square, pieces(n_b, weights.shape[1])
    chunks, parts = take(B, b.reshape(weights.shape)), a.reshape(-1, size)

    def fill(p: Array, sums: Array) -> Array:
        return sums.at[p].set(chunked_sums(kernel, take(A, parts[p]), chunks, weights, used))

    return lax.fori_loop(0, pieces(n_a, size), fill, jnp.zeros(parts.shape, weights.dtype)).ravel()


@program
def product_at(kernel: Kernel, A: Rows, a: Values, B: Rows, b: Values, weights: Values) -> Array:
    """Return weights @ K(B[b], A[a]), widened to float64.

    This is the form for an accelerator, which would wait for the host at each turn of a loop.
    """
    return weighted_sums(kernel.gram(take(A, a), take(B, b)), weights.T).T.astype(float)
