"""Dense rows that are mostly 0, such as one-hot columns, listed by their nonzero entries.

A dot product then costs as much as a row has entries, whatever its width.
"""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.kernels.base import Kernel
from jaxsvm.kernels.rows import SAMPLE, Rows
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.runtime.arrays import Values, aligned_empty, pieces, power_of_two
from jaxsvm.runtime.pytrees import pytree

_FUSED = 4  # The entries of a row that are added in one pass over the products.
_SPARSITY = 6  # Listing pays if a row has this many columns for each of its entries.


@pytree
@dataclass(frozen=True, eq=False)
class Nonzeros(SparseRows):
    """Sparse rows that are multiplied with dense ones. Padding past the longest row is not read."""

    lengths: Values  # (rows,) The entries of each row.
    factors: Values = None  # A kernel's gammas, by which `dots` scales the dense side's columns.

    @classmethod
    def listing(cls, matrix: np.ndarray, room: int) -> Self | None:
        """List the entries of the matrix, in arrays with room for so many rows.

        Return None if padding to the longest row would take more memory than the matrix does.
        """
        n, width = matrix.shape
        rows, columns = np.divmod(flat := np.flatnonzero(matrix != 0), width)
        lengths = np.bincount(rows, minlength=room).astype(np.int32)
        places = rows, np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
        shape = room, power_of_two(int(lengths.max(initial=_FUSED)))
        if 2 * shape[1] > width:
            return None
        indices, values = aligned_empty(shape, np.uint32), aligned_empty(shape, matrix.dtype)
        indices[:n], values[:n] = 0, 0
        indices[places], values[places] = columns, matrix.take(flat)
        return cls(indices, values, width, lengths)

    def scaled(self, by_column: Array) -> Self:
        return replace(self, factors=by_column * (1 if self.factors is None else self.factors))

    def dots(self, other: Values) -> Array:
        columns = (other if self.factors is None else self.factors * other).T
        # Without the barrier, XLA would transpose each column again wherever it is read.
        columns = lax.optimization_barrier(columns)

        def add(k: Array, total: Array) -> Array:
            indices, values = (
                lax.dynamic_slice_in_dim(part, k * _FUSED, _FUSED, 1)
                for part in (self.indices, self.values)
            )
            for index, value in zip(indices.T, values.T, strict=True):
                total += value[:, None] * columns.at[index].get(mode="promise_in_bounds")
            return total

        zeros = jnp.zeros((len(self.values), len(other)), other.dtype)
        return lax.fori_loop(0, pieces(self.lengths.max(), _FUSED), add, zeros)


def listed(kernel: Kernel, rows: Rows, n: int) -> tuple[Rows, np.ndarray] | None:
    """Turn the one matrix in n prepared rows into `Nonzeros`, and return them with their lengths.

    Return None if that would not be quicker, or if the kernel needs the rows dense.
    """
    leaves = jax.tree.leaves(rows)
    matrices = [leaf for leaf in leaves if leaf.ndim > 1]
    # A mask marks rows far from the origin, which are subtracted directly.
    plain = len(matrices) == 1 and all(leaf.dtype != bool for leaf in leaves)
    if not (plain and kernel._runs_in_numpy and kernel._keeps_sparse):
        return None
    sample = matrices[0][: n : pieces(n, SAMPLE)]
    if _SPARSITY * (np.count_nonzero(sample) / len(sample) + _FUSED) > sample.shape[1]:
        return None
    if (found := Nonzeros.listing(matrices[0][:n], len(matrices[0]))) is None:
        return None
    return jax.tree.map(lambda leaf: found if leaf.ndim > 1 else leaf, rows), found.lengths
