"""What the kernels on text share: their rows, and sums that only loops can compute."""

import dataclasses
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import sparse

from jaxsvm.kernels.base import Kernel
from jaxsvm.kernels.sparse import padded_width
from jaxsvm.runtime.ordering import pieces

_MOST_ENTRIES = 2**27  # in all padded rows


def texts(X: Any) -> np.ndarray:
    """One `str` for each row, from a list, an array, a Series or a table of one column."""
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
    """Vectors of any lengths as the rows of a sparse matrix, whose columns are their positions."""
    lengths = np.array([len(row) for row in rows])
    starts = np.r_[0, lengths.cumsum()]
    positions = np.arange(starts[-1]) - starts[:-1].repeat(lengths)
    parts = np.concatenate(rows), positions.astype(np.int32), starts.astype(np.int32)
    return sparse.csr_array(parts, (len(rows), max(lengths.max(), 1)))


def lengths_of(rows: sparse.csr_array) -> np.ndarray:
    """Of each text, up to its last stored integer."""
    return np.where(np.diff(rows.indptr) > 0, np.r_[-1, rows.indices][rows.indptr[1:]] + 1, 0)


def padded_texts(rows: sparse.csr_array, least: int = 16) -> np.ndarray:
    """The dense matrix, filled up with zeros to one of a few widths."""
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
    """Positive, and kept at or below 1 by a search."""
    return dataclasses.field(default=default, metadata={"positive": True, "highest": 1.0})


class Decaying(Kernel):
    """A polynomial in `decay`, from loops that run only as long as the texts call for."""

    def _sums(self, decay: Array, A: Array, B: Array) -> Array:
        """The Gram matrix, with a loop over A and vectors over B."""
        raise NotImplementedError

    def _group(self, A: Array, B: Array) -> int:
        """How many rows of B `_sums` should take at once."""
        raise NotImplementedError

    def _swaps(self, A: Array, B: Array) -> bool:
        """Whether `_sums` is quicker with the two in the other order."""
        return len(A) > len(B)

    @property
    def _needs_text(self) -> bool:
        return True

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
