"""Sparse rows for compiled code, which needs as many indices and values in each."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxsvm.runtime.arrays import Values, power_of_two
from jaxsvm.runtime.pytrees import pytree

_SPREAD = 64  # The most rows that are made dense at once, on the columns that they use.
_TABLE = 2**24  # The most numbers that those dense rows may take up.
_MOST_ENTRIES = 2**28  # The limit on the entries of all padded rows together.
_FUSED = 8  # The entries of a row that are added in one pass over the products.


@pytree
@dataclass(frozen=True, eq=False)
class SparseRows:
    """Rows of `width` columns. A short row is padded with values of 0."""

    indices: Values  # (rows, entries)
    values: Values
    width: int = field(metadata={"static": True})

    @classmethod
    def of(cls, matrix: Any, least_entries: int = 0) -> Self:
        """Convert a NumPy or SciPy matrix, with room for `least_entries` in each row."""
        matrix = sparse.csr_array(matrix, copy=True)
        matrix.sum_duplicates()
        lengths = np.diff(matrix.indptr)
        entries = padded_width(lengths.max(initial=least_entries))
        if len(lengths) * entries > _MOST_ENTRIES:
            raise ValueError(
                f"Compiled code pads sparse rows to the longest, and {len(lengths):,} rows of "
                f"{entries:,} entries are past the limit of {_MOST_ENTRIES:,}. Shorten the longest "
                "rows, or use an estimator's own methods, which do not pad."
            )
        used = np.arange(entries) < lengths[:, None]
        indices, values = np.zeros(used.shape, np.int32), np.zeros(used.shape, matrix.dtype)
        indices[used], values[used] = matrix.indices, matrix.data
        return cls(indices, values, matrix.shape[1])

    def compressed(self) -> sparse.csr_array:
        """Convert the rows back to a CSR array."""
        used = np.asarray(self.values) != 0
        parts = self.values[used], self.indices[used], np.r_[0, used.sum(1).cumsum()]
        return sparse.csr_array(parts, (len(used), self.width))

    def dense(self) -> Array:
        def spread(indices: Array, values: Array) -> Array:
            return jnp.zeros(self.width, values.dtype).at[indices].add(values)

        return jnp.vectorize(spread, signature="(k),(k)->(d)")(self.indices, self.values)

    def scaled(self, by_column: Array) -> Self:
        factors = by_column if len(by_column) == 1 else by_column[self.indices]
        return replace(self, values=factors * self.values)

    def dots(self, other: "SparseRows") -> Array:
        """Compute all dot products, making a few rows of the shorter side dense at a time."""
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


def padded_width(least: int) -> int:
    """Round up to one of four sizes per doubling, since each size compiles anew."""
    step = max(power_of_two(least) >> 3, 8)
    return max(int(least) + -int(least) % step, step)


def dense(rows: Any) -> Any:
    return rows.dense() if isinstance(rows, SparseRows) else rows


def in_form_of(rows: Any, model: Any) -> Any:
    """Make the rows sparse or dense, as the `model` rows are."""
    if not isinstance(model, SparseRows):
        return dense(rows)
    if isinstance(rows, SparseRows) or jnp.ndim(rows) != 2:
        return rows
    width = rows.shape[1]
    return SparseRows(jnp.broadcast_to(jnp.arange(width), rows.shape), rows, width)
