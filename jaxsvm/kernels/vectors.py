"""Kernels of dot products, and the arithmetic of dense and sparse vectors.

Sparse vectors are a SciPy CSR array on the host, and `SparseRows` in compiled code.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy import sparse

from jaxsvm.kernels.base import Kernel, positive, static
from jaxsvm.kernels.matrix import row_sums, sparse_dots
from jaxsvm.kernels.rows import Rows, float_dtype
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.runtime.arrays import Values, matmul, namespace, whole_power


def vectors(X: Rows) -> Rows:
    """Flatten each row to one floating-point vector."""
    if isinstance(X, SparseRows):
        return replace(X, values=X.values.astype(float_dtype(X)))
    if isinstance(X, dict):
        raise TypeError(f"The rows are dicts, so choose among {[*X]} with OnColumns(kernel, keys).")
    flat = X if X.ndim == 2 else X.reshape(len(X), math.prod(X.shape[1:]))
    return flat if namespace(X) is np and X.dtype.kind == "f" else flat.astype(float_dtype(X))


def width_of(A: Rows) -> int:
    return A.width if isinstance(A, SparseRows) else A.shape[1]


def scaled(A: Rows, by_column: Values) -> Rows:
    """Multiply each column by its factor, or all by a single one."""
    if isinstance(A, sparse.csr_array):
        factors = by_column if len(by_column) == 1 else by_column[A.indices]
        return sparse.csr_array((factors * A.data, A.indices, A.indptr), A.shape)
    return A.scaled(by_column) if isinstance(A, SparseRows) else by_column * A


def squares(A: Rows, by_column: Values | None = None) -> Values:
    """Compute Σ by_column · x² for each row."""
    if isinstance(A, np.ndarray) and namespace(by_column) is np:
        # This makes no copy of the rows.
        if by_column is None or len(by_column) == 1:
            return np.einsum("ij,ij->i", A, A) * (1 if by_column is None else by_column)
        return np.einsum("ij,ij,j->i", A, A, by_column)
    weighted = A if by_column is None else scaled(A, by_column)
    if isinstance(A, sparse.csr_array):
        return row_sums(A, weighted.data * A.data)
    return (weighted.values * A.values if isinstance(A, SparseRows) else weighted * A).sum(1)


def as_gammas(gamma: ArrayLike, features: int, rows: Rows) -> Values:
    """Return gamma as a vector. A negative entry becomes NaN, which clipping cannot hide."""
    xp = namespace(*jax.tree.leaves((gamma, rows)))
    gammas = xp.asarray(gamma).ravel()
    if len(gammas) not in (1, features):
        raise ValueError(f"gamma has {len(gammas)} entries for {features} features.")
    return xp.where(gammas < 0, np.nan, gammas)


def dots(A: Rows, B: Rows) -> Values:
    """Compute the dot product of each row of A with each row of B."""
    if width_of(A) != width_of(B):
        raise ValueError(f"Cannot compare rows of {width_of(A)} and of {width_of(B)} features.")
    if isinstance(A, sparse.csr_array):
        return sparse_dots(A, B)
    return A.dots(B) if isinstance(A, SparseRows) else matmul(A, B.T)


def times(A: Rows, weights: Values) -> Values:
    """Compute A @ weights, for a vector or a matrix of weights."""
    if isinstance(A, SparseRows):
        return jnp.einsum(
            "nk,nk...->n...", A.values, jnp.asarray(weights)[A.indices], precision="highest"
        )
    return matmul(A, weights)


class _DotProduct(Kernel):
    """A kernel that is a function of a·b."""

    _keeps_sparse = True
    _runs_in_numpy = True

    def _profile(self, products: Values) -> Values:
        raise NotImplementedError

    def _weighted(self, A: Rows) -> Rows:
        """Apply a gamma that has an entry for each feature. `_profile` applies a single one."""
        if not np.ndim(gamma := getattr(self, "gamma", 1)):
            return A
        return scaled(A, as_gammas(gamma, width_of(A), A))

    def pair(self, a: Array, b: Array) -> Array:
        return self._profile(jnp.vdot(self._weighted(jnp.ravel(a)[None]), b, precision="highest"))

    def prepare(self, X: Rows) -> Rows:
        return vectors(X)

    def gram(self, A: Rows, B: Rows) -> Values:
        return self._profile(dots(self._weighted(A), B))

    def diagonal(self, A: Rows) -> Values:
        gamma = getattr(self, "gamma", 1)
        return self._profile(
            squares(A, as_gammas(gamma, width_of(A), A) if np.ndim(gamma) else None)
        )


class Linear(_DotProduct):
    """The linear kernel, k(a, b) = a·b.

    Examples
    --------
    >>> Linear()([[1, 2]], [[3, 4]]).tolist()
    [[11.0]]
    """

    def _profile(self, products: Values) -> Values:
        return products

    def _features(self, A: Rows) -> Values | None:
        return A


class Polynomial(_DotProduct):
    """The polynomial kernel, k(a, b) = (gamma · a·b + coef0)^degree.

    Parameters
    ----------
    degree : int, default=3
        The degree of the polynomial. It is static.
    gamma : float or array-like of shape (n_features,), default=1.0
        The positive factor on the products, as one number or one per feature.
    coef0 : float, default=0.0
        The constant that is added to the scaled dot product.

    References
    ----------
    - Boser, Guyon and Vapnik (1992). A training algorithm for optimal margin classifiers. Workshop
      on Computational Learning Theory, 144-152.

    Examples
    --------
    >>> Polynomial(degree=2, gamma=1.0, coef0=1.0)([[1, 2]], [[3, 4]]).tolist()
    [[144.0]]
    """

    degree: int = static(3)
    gamma: ArrayLike = positive(1.0)
    coef0: ArrayLike = 0.0

    def _profile(self, products: Values) -> Values:
        return whole_power(_single(self.gamma) * products + self.coef0, self.degree)


class Sigmoid(_DotProduct):
    """The sigmoid kernel, k(a, b) = tanh(gamma · a·b + coef0).

    It need not be positive semi-definite.

    Parameters
    ----------
    gamma : float or array-like of shape (n_features,), default=1.0
        The positive factor on the products, as one number or one per feature.
    coef0 : float, default=0.0
        The constant that is added to the scaled dot product.

    References
    ----------
    - Lin and Lin (2003). A study on sigmoid kernels for SVM and the training of non-PSD kernels by
      SMO-type methods. Technical report, National Taiwan University.

    Examples
    --------
    >>> Sigmoid(gamma=1.0, coef0=-11.0)([[1, 2]], [[3, 4]]).tolist()
    [[0.0]]
    """

    gamma: ArrayLike = positive(1.0)
    coef0: ArrayLike = 0.0

    def _profile(self, products: Values) -> Values:
        affine = _single(self.gamma) * products + self.coef0
        return namespace(affine).tanh(affine)


def _single(gamma: ArrayLike) -> ArrayLike:
    return 1 if np.ndim(gamma) else gamma
