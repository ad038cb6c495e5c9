"""Where rows are centred. Far from that point, a·b keeps few digits of what tells them apart."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsvm.kernels.rows import Rows, float_dtype
from jaxsvm.runtime.arrays import Values, namespace

SAMPLE = 64  # The rows by which all are judged.
_FAR = 64  # The factor by which a subtraction may coarsen a number.


class Rounded(NamedTuple):
    """Rows for JAX, and what rounding them to float32 loses.

    Float32 holds a timestamp only to two minutes. Its distance from a nearby origin has room for
    the rest, so the remainder is added back once the origin has been subtracted.
    """

    rows: Rows
    remainder: Values | None = None

    @classmethod
    def of(cls, X: Any, rows: Rows) -> "Rounded":
        """From a user's X, and the rows that were made of it."""
        exact = host_array(X) if isinstance(rows, jax.Array) else None
        if exact is None or np.can_cast(exact.dtype, np.float32) or float_dtype(rows) != np.float32:
            return cls(rows)
        with np.errstate(all="ignore"):
            remainder = (exact - exact.astype(np.float32)).astype(np.float32)
        remainder[~np.isfinite(remainder)] = 0
        return cls(rows, remainder)

    def less(self, origin: Values | None) -> Rows:
        if origin is None:
            return self.rows
        moved = self.rows - origin
        if self.remainder is None:
            return moved
        # If the rows are constants, XLA would add their remainder first, and so lose it again.
        return jax.lax.optimization_barrier(moved) + self.remainder


def host_array(X: Any) -> np.ndarray | None:
    """X in NumPy, if it is dense, holds numbers and is not in JAX already."""
    if isinstance(X, tuple) or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(X)):
        return None
    array = np.asarray(X)
    return array if array.dtype.kind in "biuf" else None


def even_sample(kept: np.ndarray) -> np.ndarray:
    """The index of `SAMPLE` rows, spread evenly over those with a weight. Some may repeat."""
    index = np.flatnonzero(kept)
    return index[np.linspace(0, len(index) - 1, SAMPLE).astype(int)]


def bulk_origin(rows: Values, sample: Values) -> Values:
    """In each column, the number nearest 0 between the quartiles of the rows at `sample`.

    One wild cell would drag the mean away from all other rows. Even this origin would round off
    the digits of rows near 0 if most lie far from it, and such a column is left where it is.
    """
    xp = namespace(rows, sample)
    ordered = xp.sort(rows[sample], axis=0)
    low, high = ordered[SAMPLE // 4], ordered[-1 - SAMPLE // 4]
    origin = xp.minimum(xp.maximum(low, 0), high)
    distant = abs(origin) > _FAR * (high - low)
    if xp is np and not distant.any():
        return origin
    bound = abs(origin) / _FAR
    coarsened = ((rows != 0) & (-bound < rows) & (rows < bound)).any(0)
    return xp.where(xp.isfinite(origin) & ~(distant & coarsened), origin, 0)
