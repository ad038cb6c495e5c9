"""Kernels of dot products, and the arithmetic of dense and sparse vectors."""

import math
from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsvm.kernels.base import Kernel, positive, static
from jaxsvm.kernels.rows import Rows, Values, float_dtype
from jaxsvm.kernels.sparse import SparseRows


def vectors(X: Rows) -> Rows:
    """One flat floating-point vector per row."""
    if isinstance(X, SparseRows):
        return replace(X, values=X.values.astype(float_dtype(X)))
    return X.reshape(len(X), math.prod(X.shape[1:])).astype(float_dtype(X))


def width_of(A: Rows) -> int:
    return A.width if isinstance(A, SparseRows) else A.shape[1]


def scaled(A: Rows, by_column: Array) -> Rows:
    return A.scaled(by_column) if isinstance(A, SparseRows) else by_column * A


def squares(A: Rows, by_column: Array | None = None) -> Array:
    """Σ by_column · x² for each row."""
    weighted = A if by_column is None else scaled(A, by_column)
    return (weighted.values * A.values if isinstance(A, SparseRows) else weighted * A).sum(1)


def matmul(A: Values, B: Values) -> Values:
    """A @ B, for which an accelerator would round float32 to 10 bits. NumPy stays NumPy."""
    in_jax = isinstance(A, Array) or isinstance(B, Array)
    return jnp.matmul(A, B, precision="highest") if in_jax else A @ B


def dots(A: Rows, B: Rows) -> Array:
    """The dot product of each row of A with each row of B."""
    if width_of(A) != width_of(B):
        raise ValueError(f"Cannot compare rows of {width_of(A)} and of {width_of(B)} features.")
    return A.dots(B) if isinstance(A, SparseRows) else matmul(A, B.T)


class _DotProduct(Kernel):
    """A function of a·b."""

    def _profile(self, products: Array) -> Array:
        raise NotImplementedError

    def pair(self, a: Array, b: Array) -> Array:
        return self._profile(jnp.vdot(a, b, precision="highest"))

    def prepare(self, X: Array) -> Array:
        return vectors(X)

    def gram(self, A: Array, B: Array) -> Array:
        return self._profile(dots(A, B))

    def diagonal(self, A: Array) -> Array:
        return self._profile(squares(A))

    @property
    def _keeps_sparse(self) -> bool:
        return True


class Linear(_DotProduct):
    """k(a, b) = a·b.

    Examples:
        >>> Linear()([[1, 2]], [[3, 4]]).tolist()
        [[11.0]]
    """

    def _profile(self, products: Array) -> Array:
        return products


class Polynomial(_DotProduct):
    """k(a, b) = (gamma · a·b + coef0)^degree.

    Examples:
        >>> Polynomial(degree=2, gamma=1.0, coef0=1.0)([[1, 2]], [[3, 4]]).tolist()
        [[144.0]]
    """

    degree: int = static(3)
    gamma: ArrayLike = positive(1.0)
    coef0: ArrayLike = 0.0

    def _profile(self, products: Array) -> Array:
        return (_single(self.gamma) * products + self.coef0) ** self.degree


class Sigmoid(_DotProduct):
    """k(a, b) = tanh(gamma · a·b + coef0), which need not be positive semi-definite.

    Examples:
        >>> Sigmoid(gamma=1.0, coef0=-11.0)([[1, 2]], [[3, 4]]).tolist()
        [[0.0]]
    """

    gamma: ArrayLike = positive(1.0)
    coef0: ArrayLike = 0.0

    def _profile(self, products: Array) -> Array:
        return jnp.tanh(_single(self.gamma) * products + self.coef0)


def _single(gamma: ArrayLike) -> ArrayLike:
    if jnp.ndim(gamma):
        raise ValueError("Only kernels of distances take one gamma per feature; give one number.")
    return gamma
