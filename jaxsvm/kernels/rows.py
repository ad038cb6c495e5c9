"""Rows, which are any pytree whose leaves share a leading axis, and the origin to centre them on.

Far from the origin, a·b keeps few digits of what tells two rows apart. So the rows of a
shift-invariant kernel are centred first.
"""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from scipy import sparse

from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.runtime.arrays import Values, namespace
from jaxsvm.runtime.forks import refuse_if_forked

SAMPLE = 64  # The number of rows from which an origin is chosen.
_FAR = 64  # The factor by which centring may raise a number's rounding error.
_OTHER_ROWS = (
    " Text needs Spectrum, Subsequence or SubsetTree, and here its `encode`. Graphs and series of "
    "several lengths need their kernel's `encode` too. In place of a list of dicts, pass a dict of "
    "arrays."
)

Rows: TypeAlias = Any  # A type checker has no way to describe a pytree.


def as_array(values: Any, name: str = "X") -> Array:
    """Convert an array, a list (of tracers, too) or a DataFrame to a JAX array."""
    refuse_if_forked()
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
        return jnp.asarray(values)
    array = on_host(values, name)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    # JAX reads a NumPy array in place and later, by when the caller may have changed it.
    with np.errstate(over="ignore"):
        copy = array.astype(dtype)
    overflows = dtype != array.dtype and dtype.kind in "iu" and (copy != array).any()
    return jax.device_put(array.astype(np.float32) if overflows else copy)


def on_host(values: Any, name: str = "X") -> np.ndarray:
    # NumPy would take a networkx graph for the list of its nodes.
    graphs = isinstance(values, list) and any(hasattr(first, "edges") for first in values[:1])
    try:
        array = np.array(None) if graphs else np.asarray(values)
    except ValueError:  # The rows differ in length.
        array = np.array(None)
    if array.dtype.kind in "OSU":
        raise TypeError(
            f"{name} must be dense and hold numbers, got {type(values).__name__} of {array.dtype}."
            + _OTHER_ROWS * (name == "X")
        )
    return array


def fresh_views(tree: Any) -> Any:
    """Take new views of NumPy leaves. JAX remembers the dtype it gave one, even if x64 changes."""
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)


def copied(tree: Any) -> Any:
    """Copy the NumPy leaves, so that their owner cannot change them while JAX reads them."""
    return jax.tree.map(lambda leaf: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)


def as_rows(X: Any) -> Rows:
    """Convert the leaves of X to JAX arrays. Integers stay integers, for a kernel to index with."""

    def widened(values: Any) -> Array:
        array = as_array(values)
        narrowest = jnp.float32 if _is_float(array) else jnp.int32
        return array.astype(jnp.promote_types(array.dtype, narrowest))

    X = SparseRows.of(X) if sparse.issparse(X) else X
    rows = jax.tree.map(widened, X, is_leaf=lambda node: isinstance(node, list))
    shapes = [leaf.shape for leaf in jax.tree.leaves(rows)]
    if not shapes or () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(f"The arrays of X must share a leading axis of rows, got shapes {shapes}.")
    return rows


def count(rows: Rows) -> int:
    return jax.tree.leaves(rows)[0].shape[0]


def check_like(X: Rows, training: Rows) -> None:
    def shapes(rows: Rows) -> Any:
        if isinstance(rows, SparseRows):
            return count(X), rows.width
        return jax.tree.map(lambda leaf: (count(X), *leaf.shape[1:]), rows)

    if shapes(X) != shapes(training):
        raise ValueError(
            f"X must have rows like the training rows: expected shape {shapes(training)}, "
            f"got {shapes(X)}."
        )


def take(rows: Rows, index: Values) -> Rows:
    """Take the rows at `index`. An index past the end, which marks padding, gives the last row."""

    def of_leaf(leaf: Values) -> Values:
        if isinstance(leaf, np.ndarray | jax.Array):
            xp = namespace(leaf, index)
            # NumPy's `take` copies the whole of an array that is stored by columns, as tables are.
            if xp is not np or np.asarray(leaf).flags.c_contiguous:
                return xp.take(leaf, index, axis=0, mode="clip")
        return leaf[np.clip(index, 0, leaf.shape[0] - 1)]

    return jax.tree.map(of_leaf, rows)


def float_dtype(rows: Rows) -> np.dtype:
    """Choose the dtype in which to compute with these rows."""
    return jnp.result_type(float, *filter(_is_float, jax.tree.leaves(rows)))


def cast(tree: Any, dtype: DTypeLike) -> Any:
    """Give all numbers one dtype, but for integer arrays.

    One stray float64 would promote a whole float32 block, and each scalar type compiles anew.
    """

    def convert(leaf: Any) -> Any:
        is_number = isinstance(leaf, int | np.integer) or _is_float(leaf)
        return namespace(leaf).asarray(leaf, dtype if is_number else None)

    return jax.tree.map(convert, tree)


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


class Rounded(NamedTuple):
    """Rows for JAX, and what rounding them to float32 loses.

    Float32 holds a timestamp only to two minutes. Its distance from a nearby origin has room for
    the rest, so the remainder is added back once the origin has been subtracted.
    """

    rows: Rows
    remainder: Values | None = None

    @classmethod
    def of(cls, X: Any, rows: Rows) -> "Rounded":
        """Pair the rows that were made of a user's X with what that conversion lost."""
        exact = host_array(X) if isinstance(rows, jax.Array) else None
        if exact is None or np.can_cast(exact.dtype, np.float32) or float_dtype(rows) != np.float32:
            return cls(rows)
        with np.errstate(all="ignore"):
            remainder = (exact - exact.astype(np.float32)).astype(np.float32)
        remainder[~np.isfinite(remainder)] = 0
        return cls(rows, remainder)

    def less(self, origin: Values | None) -> Rows:
        """Subtract the origin from the rows, and add the remainder back."""
        if origin is None:
            return self.rows
        moved = self.rows - origin
        if self.remainder is None:
            return moved
        # If the rows are constants, XLA would add their remainder first, and so lose it again.
        return jax.lax.optimization_barrier(moved) + self.remainder


def host_array(X: Any) -> np.ndarray | None:
    """Return X in NumPy if it is dense, holds numbers and is not in JAX, and otherwise None."""
    if isinstance(X, tuple) or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(X)):
        return None
    array = np.asarray(X)
    return array if array.dtype.kind in "biuf" else None


def even_sample(kept: np.ndarray) -> np.ndarray:
    """Pick `SAMPLE` indices, spread evenly over the rows with a weight. Some may repeat."""
    index = np.flatnonzero(kept)
    return index[np.linspace(0, len(index) - 1, SAMPLE).astype(int)]


def bulk_origin(rows: Values, sample: Values) -> Values:
    """Find in each column the number nearest 0 between the quartiles of the rows at `sample`.

    One outlier would drag the mean away from all other rows. Even this origin would round off the
    digits of rows near 0 if most lie far from it, so such a column gets an origin of 0.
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


def squared_sizes(rows: Rows) -> np.ndarray:
    """Add up the squares of all floats in each of these NumPy rows."""
    flat = (leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(rows))
    return np.sum([np.vecdot(leaf, leaf) for leaf in flat if leaf.dtype.kind == "f"], 0)
