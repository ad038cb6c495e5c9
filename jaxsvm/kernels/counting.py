"""Kernels that count the pairs of equal parts of two objects, such as substrings.

Equal parts are found by 64-bit hashes, called *keys*, so no vocabulary is needed. A key is two
32-bit words on the last axis, since JAX may have no wider integers.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxsvm.kernels.encoded import EncodingKernel
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.kernels.vectors import dots, squares
from jaxsvm.runtime.arrays import Values

SEEDS = np.array([0x9E3779B1, 0x7FEB352D], np.uint32)  # One for each word of a key.


class Keys(NamedTuple):
    keys: Array  # (rows, places, 2) The key of the part at each place.
    present: Array  # 1, or 0 where there is none.


class Counting(EncodingKernel):
    """The dot product of counts. `prepare` gives `Keys` in JAX, and `key_counts` on the host."""

    _runs_in_numpy = True

    def gram(self, A: Keys, B: Keys) -> Values:
        """Compute the Gram matrix k(A[i], B[j]) of prepared rows.

        It is a product of sparse counts, with a column for each key of the smaller side.

        Parameters
        ----------
        A : array or pytree of arrays
            The result of `prepare` for n_a rows.
        B : array or pytree of arrays
            The result of `prepare` for n_b rows.

        Returns
        -------
        gram : array of shape (n_a, n_b)
            The kernel value of each row of A with each row of B.
        """
        if sparse.issparse(A):
            return dots(A, B)
        table = KeyTable.of(min(A.keys, B.keys, key=jnp.size))

        def counts(rows: Keys) -> SparseRows:
            start, stop = table.span(rows.keys)
            return SparseRows(start, rows.present * (start < stop), len(table.order) + 1)

        return counts(A).dots(counts(B))

    def diagonal(self, A: Keys) -> Values:
        if sparse.issparse(A):
            return squares(A)

        def own(row: Keys) -> Array:
            start, stop = KeyTable.of(row.keys).span(row.keys)
            return (row.present * (stop - start)).sum()

        return jax.vmap(own)(A)


def key_counts(keys: np.ndarray, rows: np.ndarray, n: int) -> sparse.csr_array:
    """Count the keys in each of n rows. A key is its own column."""
    width = np.iinfo(np.int64).max
    columns = np.ascontiguousarray(keys).view(np.int64)[:, 0] % width
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), (n, width))


def mixed(words: Values) -> Values:
    """Scramble unsigned words, with MurmurHash3's mixing."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        words = (words ^ words >> shift) * np.uint32(factor)
    return words


class KeyTable(NamedTuple):
    """Keys in ascending order, for a binary search."""

    high: Array
    low: Array
    order: Array  # The place of each among the flattened keys from which the table was made.

    @classmethod
    def of(cls, keys: Array) -> Self:
        high, low = keys.reshape(-1, 2).T
        return cls(*lax.sort((high, low, jnp.arange(len(high), dtype=jnp.int32)), num_keys=2))

    def span(self, keys: Array) -> tuple[Array, Array]:
        """Find where the run of each key starts and stops. It is empty for an absent key."""
        return self._passed(keys, jnp.less), self._passed(keys, jnp.less_equal)

    def _passed(self, keys: Array, before: Callable[..., Array]) -> Array:
        """Count the entries that come before each key, by bisection."""
        size, (high, low) = len(self.order), jnp.moveaxis(keys, -1, 0)

        def bisect(passed: Array, stride: Array) -> tuple[Array, None]:
            last = jnp.minimum(passed + stride, size) - 1
            own = self.high[last]
            passes = jnp.where(own == high, before(self.low[last], low), own < high)
            return jnp.where(passes, last + 1, passed), None

        strides = 1 << jnp.arange(size.bit_length(), dtype=jnp.int32)[::-1]
        return lax.scan(bisect, jnp.zeros(high.shape, jnp.int32), strides)[0]
