"""Sparse rows, as a fixed number of indices and values each, and their dot products."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

_SPREAD = 64  # rows that are spread out over their own columns at once
_TABLE = 2**24  # numbers that they may then take up
_FUSED = 8  # entries that are added in one pass over the products


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SparseRows:
    """Rows of `width` columns. A short row is padded with values of 0."""

    indices: Any  # (rows, entries)
    values: Any
    width: int = field(metadata={"static": True})

    @classmethod
    def of(cls, matrix: Any, least_entries: int = 0) -> Self:
        """From a NumPy or SciPy matrix."""
        matrix = sparse.csr_array(matrix, copy=True)
        matrix.sum_duplicates()
        lengths = np.diff(matrix.indptr)
        used = np.arange(entries_for(lengths.max(initial=least_entries))) < lengths[:, None]
        indices, values = np.zeros(used.shape, np.int32), np.zeros(used.shape, matrix.dtype)
        indices[used], values[used] = matrix.indices, matrix.data
        return cls(indices, values, matrix.shape[1])

    def dense(self) -> Array:
        def spread(indices: Array, values: Array) -> Array:
            return jnp.zeros(self.width, values.dtype).at[indices].add(values)

        return jnp.vectorize(spread, signature="(k),(k)->(d)")(self.indices, self.values)

    def scaled(self, by_column: Array) -> Self:
        factors = by_column if len(by_column) == 1 else by_column[self.indices]
        return replace(self, values=factors * self.values)

    def dots(self, other: "SparseRows") -> Array:
        """A few rows of the shorter side at a time are made dense, on their own columns only."""
        n = len(other.values)
        if n > len(self.values):
            return other.dots(self).T
        spread = max(min(_SPREAD, math.isqrt(_TABLE // other.values.shape[1])), 1)
        parts = [
            jnp.pad(part, [(0, -n % spread), (0, 0)]).reshape(-1, spread, part.shape[1])
            for part in (other.indices, other.values)
        ]
        blocks = lax.map(jax.checkpoint(lambda part: self._against(*part)), parts)
        return lax.collapse(blocks.transpose(1, 0, 2), 1)[:, :n]

    def _against(self, indices: Array, values: Array) -> Array:
        places = jnp.arange(1, indices.size + 1, dtype=jnp.int32).reshape(indices.shape)
        place_of = jnp.zeros(self.width, jnp.int32).at[indices].max(places)
        table = jnp.zeros((indices.size + 1, len(values)), values.dtype)
        table = table.at[place_of[indices], jnp.arange(len(values))[:, None]].add(values)

        def add(total: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
            return total + entry[1][:, None] * table[entry[0]], None

        zero = jnp.zeros((len(self.values), len(values)), jnp.result_type(values, self.values))
        return lax.scan(add, zero, (place_of[self.indices].T, self.values.T), unroll=_FUSED)[0]


def entries_for(longest_row: int) -> int:
    """One of four sizes per doubling, since the cost of a product follows the padded length."""
    step = max(1 << (int(longest_row) - 1).bit_length() >> 3, 8)
    return max(int(longest_row) + -int(longest_row) % step, step)


def dense(rows: Any) -> Any:
    return rows.dense() if isinstance(rows, SparseRows) else rows


def in_form_of(rows: Any, model: Any) -> Any:
    """The rows made sparse or dense, as the model's are."""
    if not isinstance(model, SparseRows):
        return dense(rows)
    if isinstance(rows, SparseRows) or jnp.ndim(rows) != 2:
        return rows
    width = rows.shape[1]
    return SparseRows(jnp.broadcast_to(jnp.arange(width), rows.shape), rows, width)
