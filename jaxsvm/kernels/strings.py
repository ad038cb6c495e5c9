"""Kernels that count what two strings have in common."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import sparse

from jaxsvm.kernels.base import static
from jaxsvm.kernels.counting import SEEDS, Counting, Keys, key_counts, mixed
from jaxsvm.kernels.encoded import checked_size, compressed, texts
from jaxsvm.kernels.rows import float_dtype
from jaxsvm.kernels.text import Decaying, decay_field
from jaxsvm.runtime.arrays import Values

_FRONT = 2**15  # The cells of the subsequence kernel's tables that advance together.


def _code_points(X: object, longest: int) -> sparse.csr_array:
    """Encode each character as its code point plus 1, since 0 is the padding."""
    strings = texts(X)
    for row, string in enumerate(strings):
        if len(string) > longest:
            raise ValueError(
                f"Row {row} has {len(string):,} characters, past this kernel's limit on the "
                f"length, {longest:,}."
            )
    points = (string.encode("utf-32-le", "surrogatepass") for string in strings)
    return compressed([np.frombuffer(part, "<i4") + 1 for part in points])


class Spectrum(Counting):
    """The spectrum kernel, k(a, b) = Σ count in a · count in b, over all strings of k characters.

    A string may have up to 100,000 characters.

    Parameters
    ----------
    k : int, default=3
        The length of the substrings that are counted. It is static.

    References
    ----------
    - Leslie, Eskin and Noble (2002). The spectrum kernel: a string kernel for SVM protein
      classification. Pacific Symposium on Biocomputing, 564-575.

    Examples
    --------
    >>> Spectrum(2)(["banana"], ["ananas", ""]).tolist()
    [[8.0, 0.0]]
    """

    k: int = static(3)

    def _encode_sparse(self, X: object) -> sparse.csr_array:
        return _code_points(X, 100_000)

    def prepare(self, X: Array | sparse.csr_array) -> Keys | sparse.csr_array:
        width = X.shape[1]
        k = min(checked_size("k", self.k), width + 1)
        if sparse.issparse(X):
            return _substring_counts(X, k)
        symbols = jnp.pad(X, [(0, 0), (0, k - 1)]).astype(jnp.uint32)

        def absorb(offset: Array, keys: Array) -> Array:
            return _extended(keys, lax.dynamic_slice_in_dim(symbols, offset, width, axis=1))

        keys = lax.fori_loop(0, k, absorb, jnp.zeros((*X.shape, 2), jnp.uint32))
        return Keys(keys, (symbols[:, k - 1 :] != 0).astype(float_dtype(X)))


def _substring_counts(X: sparse.csr_array, k: int) -> sparse.csr_array:
    """Count each row's substrings on the host."""
    lengths = np.diff(X.indptr)
    starts = np.flatnonzero(X.indices + k <= lengths.repeat(lengths))
    keys = np.zeros((len(starts), 2), np.uint32)
    for offset in range(k):
        keys = _extended(keys, X.data[starts + offset].astype(np.uint32))
    return key_counts(keys, np.arange(len(lengths)).repeat(lengths)[starts], len(lengths))


def _extended(keys: Values, symbols: Values) -> Values:
    """Compute the keys of strings that are one symbol longer."""
    return mixed(keys + symbols[..., None] * SEEDS)


class Subsequence(Decaying):
    """The string subsequence kernel, k(a, b) = Σ decay^(span in a + span in b).

    The sum is over the subsequences of `length` characters that the strings share. A subsequence
    may have gaps, and its span runs from its first character to its last. The time grows with the
    product of the two strings' lengths, each of which may be up to 20,000 characters.

    Parameters
    ----------
    length : int, default=3
        The number of characters in a subsequence. It is static.
    decay : float, default=0.5
        The positive factor for each character of a span. A smaller value penalises gaps more. A
        search keeps it at or below 1.

    References
    ----------
    - Lodhi, Saunders, Shawe-Taylor, Cristianini and Watkins (2002). Text classification using
      string kernels. Journal of Machine Learning Research 2, 419-444.

    Examples
    --------
    >>> Subsequence(length=2, decay=0.5)(["cat"], ["car", "cat"]).tolist()
    [[0.0625, 0.140625]]
    """

    length: int = static(3)
    decay: ArrayLike = decay_field(0.5)

    def _encode_sparse(self, X: object) -> sparse.csr_array:
        return _code_points(X, 20_000)

    def _swaps(self, A: Array, B: Array) -> bool:
        return (A.shape[1], len(A)) > (B.shape[1], len(B))

    def _group(self, A: Array, B: Array) -> int:
        return _FRONT // (A.shape[1] * checked_size("length", self.length))

    def _sums(self, decay: Array, A: Array, B: Array) -> Array:
        """Fill the table of positions (i, j) along its antidiagonals, whose cells are independent.

        For each shorter length, `along` sums the matches that end at (i, j or before), and `within`
        those that end at (i or before, j or before), each decayed by its distance from (i, j).
        """
        length, width = checked_size("length", self.length), A.shape[1]
        backwards = jnp.pad(B.T, [(width - 1, width), (0, 0)])[::-1]
        zeros = jnp.zeros((min(length - 1, width), width, len(B)), decay.dtype)

        def against_B(a: Array) -> Array:
            def advance(front: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
                along, within, corner, total = state
                b = lax.dynamic_slice_in_dim(backwards, len(backwards) - width - front, width)
                extensible = jnp.pad(corner, [(1, 0), (0, 0), (0, 0)], constant_values=1)
                ending = jnp.where((a[:, None] == b) & (b != 0), extensible, 0)
                above = jnp.pad(within[:, :-1], [(0, 0), (1, 0), (0, 0)])
                along = ending[:-1] + decay * along
                return along, along + decay * above, above, total + ending[-1]

            fronts = a.any() * ((a != 0).sum() + (B != 0).sum(1).max() - 1)
            start = zeros, zeros, zeros, jnp.zeros(zeros.shape[1:], decay.dtype)
            return lax.fori_loop(0, fronts, advance, start)[-1].sum(0)

        return decay ** (2 * length) * lax.map(against_B, A)
