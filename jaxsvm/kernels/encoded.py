"""Kernels on objects of any size, such as strings, graphs and series, which encode them first.

An *encoded* row is a vector of integers. JAX gets such rows padded with zeros, and the host keeps
each at its own length in a CSR array.
"""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxsvm.kernels.base import Composite, Kernel, common_encoding, pair_of_objects
from jaxsvm.kernels.sparse import padded_width
from jaxsvm.kernels.subclassing import is_user_class
from jaxsvm.runtime.arrays import Values, namespace

_MOST_ENTRIES = 2**27  # The most integers in all padded rows together.
_TILE_ENTRIES = 2**12  # The most integers of a tile in one compiled call, for most kernels.


class EncodingKernel(Kernel):
    """A kernel that encodes a list of objects, which by default are strings."""

    _needs_encoding = True
    _least_width = 16  # Encoded rows are padded to this many integers at least.
    _tile_entries = _TILE_ENTRIES

    def encode(self, X: Any) -> np.ndarray:
        """Encode the objects as rows of integers, which compiled code can take.

        Parameters
        ----------
        X : list or array-like
            The n_samples strings, bracketed trees, graphs or series.

        Returns
        -------
        rows : ndarray of shape (n_samples, width)
            One row of integers for each, padded with zeros.
        """
        return padded_rows(self._encode_sparse(X), self._least_width)

    def pair(self, a: Any, b: Any) -> Array:
        return pair_of_objects(self, a, b)

    def _objects(self, X: Any) -> np.ndarray:
        """Check X, and give a vector of its objects in one form, which a file can hold."""
        return texts(X)

    def _encode_sparse(self, X: object) -> sparse.csr_array:
        """Encode the objects as the rows of a CSR array, which needs no padding."""
        raise NotImplementedError


def objects(kernel: Kernel, X: Any) -> np.ndarray:
    """Give the `_objects` of any kernel that encodes. A user's own kernel takes strings."""
    if isinstance(kernel, EncodingKernel):
        return kernel._objects(X)
    return objects(parts[0], X) if (parts := _readers(kernel)) else texts(X)


def encode_sparse(kernel: Any, X: object) -> sparse.csr_array:
    """Compute `kernel.encode(X)` as a CSR array, without padding it first if that can be helped."""
    method: Any = getattr(type(kernel), "encode", None)
    if isinstance(kernel, EncodingKernel) and not is_user_class(method):
        return kernel._encode_sparse(X)
    if method is Composite.encode:
        return common_encoding(kernel, lambda part: encode_sparse(part, X))
    return sparse.csr_array(np.asarray(kernel.encode(X)))


def tile_entries(kernel: Kernel) -> int:
    """Return how many integers a compiled call can take in a fraction of a second."""
    if isinstance(kernel, EncodingKernel):
        return kernel._tile_entries
    return min(map(tile_entries, _readers(kernel)), default=_TILE_ENTRIES)


def _readers(kernel: Kernel) -> list[Kernel]:
    return kernel._readers() if isinstance(kernel, Composite) else []


def texts(X: Any) -> np.ndarray:
    """Get one `str` for each row, from a list, an array, a Series or a table of one column."""
    found = np.array(X, dtype=object)
    found = found[:, 0] if found.shape[1:] == (1,) else found
    if found.ndim != 1 or not len(found):
        raise ValueError(
            "This kernel takes a list of strings, one for each row and at least one, got "
            f"{type(X).__name__} of shape {getattr(X, 'shape', found.shape)}."
        )
    for row, text in enumerate(found):
        if not isinstance(text, str):
            raise ValueError(f"This kernel takes strings, but row {row} is {text!r:.40}.")
        found[row] = str(text)
    return found


def each_row(X: Any, check: Callable[[Any], Any], noun: str) -> np.ndarray:
    """Check each of a list of objects, and gather the results in a vector."""
    if isinstance(X, str | dict) or not hasattr(X, "__len__") or not len(X):
        raise ValueError(f"X must be a list with one {noun} or more, got {X!r:.40}.")
    found = np.empty(len(X), object)
    items = np.asarray(X) if isinstance(X, Array) or hasattr(X, "to_numpy") else X
    for row, item in enumerate(items):
        try:
            found[row] = check(item)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Row {row} of X is no valid {noun}: {error}") from None
    return found


def compressed(rows: Sequence[np.ndarray] | np.ndarray) -> sparse.csr_array:
    """Make vectors of any lengths the rows of a CSR array, whose columns are their positions."""
    lengths = np.array([len(row) for row in rows])
    starts = np.r_[0, lengths.cumsum()]
    positions = np.arange(starts[-1]) - starts[:-1].repeat(lengths)
    parts = np.concatenate(rows), positions.astype(np.int32), starts.astype(np.int32)
    return sparse.csr_array(parts, (len(rows), max(lengths.max(), 1)))


def lengths_of(rows: sparse.csr_array) -> np.ndarray:
    """Measure each row, up to its last stored integer."""
    return np.where(np.diff(rows.indptr) > 0, np.r_[-1, rows.indices][rows.indptr[1:]] + 1, 0)


def padded_rows(rows: sparse.csr_array, least: int = 16) -> np.ndarray:
    """Make the rows dense, padded with zeros to one of a few widths that is at least `least`."""
    n, lengths = rows.shape[0], lengths_of(rows)
    width = padded_width(max(lengths.max(), least))
    if n * width > _MOST_ENTRIES:
        raise ValueError(
            f"Here rows are padded to the longest, which is row {lengths.argmax()}, and {n:,} "
            f"rows of {width:,} entries are past the limit of {_MOST_ENTRIES:,}."
        )
    return sparse.csr_array((rows.data, rows.indices, rows.indptr), (n, width)).toarray()


def checked_size(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def as_words(values: Values) -> Values:
    """Encode each number along the last axis as two integers, which keep 48 of its bits."""
    xp, high = namespace(values), values.astype(np.float32)
    low = xp.where(xp.isfinite(high), values - xp.nan_to_num(high), 0).astype(np.float32)
    return xp.stack([high, low], -1).view(np.int32).reshape(*values.shape[:-1], -1)


def from_words(words: Values, dtype: Any = float) -> Values:
    """Undo `as_words`."""
    parts = words.astype(np.int32).view(np.float32).astype(dtype)
    return parts[..., ::2] + parts[..., 1::2]


def by_forward_mode(function: Callable[..., Array]) -> Callable[..., Array]:
    """Give a function of one number, and of integers, derivatives of every mode and order.

    Reverse mode cannot pass through a loop of varying length, but it can scale a slope that forward
    mode has found. Under `vmap` such a loop would copy its state each step, so items take turns.
    """

    @jax.custom_jvp
    def value(x: Array, *rows: Array) -> Array:
        return jax.custom_batching.sequential_vmap(function)(x, *rows)

    def slope(x: Array, *rows: Array) -> Array:
        return jax.jvp(lambda x: function(x, *rows), (x,), (jnp.ones_like(x),))[1]

    @value.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        return value(*primals), by_forward_mode(slope)(*primals) * tangents[0]

    return value
