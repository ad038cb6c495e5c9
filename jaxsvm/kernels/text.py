"""What the kernels on strings and trees share. Their rows are text, encoded as integers.

Equal substrings or productions are found by 64-bit hashes, called *keys*, so no vocabulary is
needed. A key is two 32-bit words on the last axis, since JAX may have no wider integers.
"""

import dataclasses
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import sparse

from jaxsvm.kernels.base import Composite, Kernel, common_encoding
from jaxsvm.kernels.sparse import padded_width
from jaxsvm.runtime.arrays import pieces

_MOST_ENTRIES = 2**27  # The most integers in all padded rows together.
_TILE_ENTRIES = 2**12  # The most integers of a tile in one compiled call, for most kernels.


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


def compressed(rows: Sequence[np.ndarray]) -> sparse.csr_array:
    """Make vectors of any lengths the rows of a CSR array, whose columns are their positions."""
    lengths = np.array([len(row) for row in rows])
    starts = np.r_[0, lengths.cumsum()]
    positions = np.arange(starts[-1]) - starts[:-1].repeat(lengths)
    parts = np.concatenate(rows), positions.astype(np.int32), starts.astype(np.int32)
    return sparse.csr_array(parts, (len(rows), max(lengths.max(), 1)))


def lengths_of(rows: sparse.csr_array) -> np.ndarray:
    """Measure each text, up to its last stored integer."""
    return np.where(np.diff(rows.indptr) > 0, np.r_[-1, rows.indices][rows.indptr[1:]] + 1, 0)


def padded_texts(rows: sparse.csr_array, least: int = 16) -> np.ndarray:
    """Make the rows dense, padded with zeros to one of a few widths that is at least `least`."""
    n, lengths = rows.shape[0], lengths_of(rows)
    width = padded_width(max(lengths.max(), least))
    if n * width > _MOST_ENTRIES:
        raise ValueError(
            f"Here texts are padded to the longest, which is row {lengths.argmax()}, and {n:,} "
            f"rows of {width:,} entries are past the limit of {_MOST_ENTRIES:,}."
        )
    return sparse.csr_array((rows.data, rows.indices, rows.indptr), (n, width)).toarray()


def checked_size(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}.")
    return int(value)


def decay_field(default: float) -> Any:
    """Declare a field that is positive, and that a search keeps at or below 1."""
    return dataclasses.field(default=default, metadata={"positive": True, "highest": 1.0})


class TextKernel(Kernel):
    """A kernel on strings or on bracketed trees."""

    _needs_text = True
    _least_width = 16  # Encoded rows are padded to this many integers at least.
    _tile_entries = _TILE_ENTRIES

    def encode(self, X: Any) -> np.ndarray:
        """Encode text as rows of integers, which compiled code can take.

        Parameters
        ----------
        X : array-like of str, of shape (n_samples,)
            The strings or bracketed trees.

        Returns
        -------
        rows : ndarray of shape (n_samples, width)
            One row of integers for each text, padded with zeros.
        """
        return padded_texts(self._encode_sparse(X), self._least_width)

    def _encode_sparse(self, X: object) -> sparse.csr_array:
        """Encode text as the rows of a CSR array, which needs no padding."""
        raise NotImplementedError


def encode_sparse(kernel: Any, X: object) -> sparse.csr_array:
    """Compute `kernel.encode(X)` as a CSR array, without padding it first if that can be helped."""
    method = getattr(type(kernel), "encode", None)
    if method is TextKernel.encode:
        return kernel._encode_sparse(X)
    if method is Composite.encode:
        return common_encoding(kernel, lambda part: encode_sparse(part, X))
    return sparse.csr_array(np.asarray(kernel.encode(X)))


def tile_entries(kernel: Kernel) -> int:
    """Return how many integers of text a compiled call can take in a fraction of a second."""
    if isinstance(kernel, Composite):
        return min(map(tile_entries, kernel._parts()))
    return kernel._tile_entries if isinstance(kernel, TextKernel) else _TILE_ENTRIES


class Decaying(TextKernel):
    """A kernel that is a polynomial in `decay`, from loops whose lengths depend on the texts."""

    def _sums(self, decay: Array, A: Array, B: Array) -> Array:
        """Compute the Gram matrix, with a loop over A and vectors over B."""
        raise NotImplementedError

    def _group(self, A: Array, B: Array) -> int:
        """Choose how many rows of B `_sums` takes at once."""
        raise NotImplementedError

    def _swaps(self, A: Array, B: Array) -> bool:
        """Tell whether `_sums` is quicker with A and B exchanged."""
        return len(A) > len(B)

    def pair(self, a: Array, b: Array) -> Array:
        return self.gram(jnp.asarray(a)[None], jnp.asarray(b)[None])[0, 0]

    def gram(self, A: Array, B: Array) -> Array:
        if self._swaps(A, B):
            return self.gram(B, A).T
        groups = pieces(len(B), max(self._group(A, B), 1))
        size = pieces(len(B), groups)
        grouped = jnp.pad(B, [(0, groups * size - len(B)), (0, 0)]).reshape(groups, size, -1)

        def matrix(decay: Array, A: Array, grouped: Array) -> Array:
            blocks = lax.map(lambda group: self._sums(decay, A, group), grouped)
            return lax.collapse(blocks.transpose(1, 0, 2), 1)

        return _by_forward_mode(matrix)(self._decay(), A, grouped)[:, : len(B)]

    def diagonal(self, A: Array) -> Array:
        def own(decay: Array, A: Array) -> Array:
            return lax.map(lambda a: self._sums(decay, a, a)[0, 0], A[:, None])

        return _by_forward_mode(own)(self._decay(), A)

    def _decay(self) -> Array:
        decay: ArrayLike = vars(self)["decay"]
        if jnp.ndim(decay):
            raise ValueError(f"decay must be one number, got shape {jnp.shape(decay)}.")
        return jnp.asarray(decay, jnp.result_type(float, decay))


def _by_forward_mode(function: Callable[..., Array]) -> Callable[..., Array]:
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
        return value(*primals), _by_forward_mode(slope)(*primals) * tangents[0]

    return value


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
