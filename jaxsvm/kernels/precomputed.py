"""A kernel whose values the caller has already computed."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.kernels.base import Kernel
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.rows import float_dtype
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.pytrees import pytree


class _Indexed(NamedTuple):
    similarities: Array  # To every training row.
    position: Array  # Among the training rows.


@pytree
@dataclass(frozen=True, eq=False)
class _Positions:
    """Rows on the host. They share one matrix, so taking some of them copies none of it."""

    position: np.ndarray
    matrix: np.ndarray = field(metadata={"static": True})


class Precomputed(Kernel):
    """A kernel whose values are given: k(a, b) = a[position of b].

    Each row holds its similarities to the training rows. Fit on the symmetric (n, n) Gram matrix,
    and predict on an (m, n) one. Derivatives with respect to the training matrix hold for symmetric
    changes.

    Examples
    --------
    >>> Precomputed()([[0.5, 0.25]], jnp.eye(2)).tolist()
    [[0.5, 0.25]]
    """

    _runs_in_numpy = True

    def pair(self, a: _Indexed, b: _Indexed) -> Array:
        return a.similarities[b.position]

    def prepare(self, X: Values) -> _Indexed | _Positions:
        if X.ndim != 2:
            raise ValueError(f"A precomputed kernel must be a matrix, got shape {X.shape}.")
        if isinstance(X, np.ndarray):
            return _Positions(np.arange(len(X)), X)
        return _Indexed(X.astype(float_dtype(X)), jnp.arange(len(X)))

    def gram(self, A: _Indexed | _Positions, B: _Indexed | _Positions) -> Values:
        if not isinstance(A, _Positions):
            return A.similarities[:, B.position]
        if len(B.position) and (np.diff(B.position) == 1).all():
            # Copying a run of columns is several times quicker than picking each entry.
            return A.matrix[A.position, B.position[0] : B.position[-1] + 1]
        return A.matrix[A.position[:, None], B.position]

    def diagonal(self, A: _Indexed | _Positions) -> Values:
        if isinstance(A, _Positions):
            return A.matrix[A.position, A.position]
        # Only training rows have a diagonal, and every fit asks for it. JAX would clamp a
        # position that is out of range without a word.
        n, columns = A.similarities.shape
        if n != columns:
            raise ValueError(
                f"A precomputed kernel must be square to fit on: expected shape {(n, n)}, "
                f"got {(n, columns)}."
            )
        return super().diagonal(A)


def holds_precomputed(kernel: object) -> bool:
    """Tell whether this is `Precomputed`, or a kernel or a sequence with that among its parts."""
    if isinstance(kernel, Kernel):
        return isinstance(kernel, Precomputed) or holds_precomputed(list(vars(kernel).values()))
    return isinstance(kernel, list | tuple) and any(map(holds_precomputed, kernel))


def some_rows(kernel: Kernel, X: Matrix, index: np.ndarray) -> Matrix:
    """Select rows of X. Those of a precomputed kernel keep only their own columns."""
    return X[index][:, index] if holds_precomputed(kernel) else X[index]
