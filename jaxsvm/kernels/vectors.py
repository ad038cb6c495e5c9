"""Kernels of dot products and distances, whose Gram matrices are one matrix product."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsvm.kernels.base import Kernel, positive, static
from jaxsvm.kernels.rows import count, float_dtype


def vectors(X: Array) -> Array:
    """One flat floating-point vector per row."""
    return X.reshape(len(X), math.prod(X.shape[1:])).astype(float_dtype(X))


def matmul(A: Array, B: Array) -> Array:
    """A @ B. Accelerators would otherwise round float32 to 10 bits."""
    return jnp.matmul(A, B, precision="highest")


def dots(A: Array, B: Array) -> Array:
    """The dot product of each row of A with each row of B."""
    if A.shape[1] != B.shape[1]:
        raise ValueError(f"Cannot compare rows of {A.shape[1]} and of {B.shape[1]} features.")
    return matmul(A, B.T)


class _DotProduct(Kernel):
    """A function of a·b."""

    def _profile(self, products: Array) -> Array:
        raise NotImplementedError

    def pair(self, a: Array, b: Array) -> Array:
        return self._profile(jnp.vdot(a, b))

    def prepare(self, X: Array) -> Array:
        return vectors(X)

    def gram(self, A: Array, B: Array) -> Array:
        return self._profile(dots(A, B))

    def diagonal(self, A: Array) -> Array:
        return self._profile((A * A).sum(1))


class Linear(_DotProduct):
    """k(a, b) = a·b.

    >>> Linear()([[1, 2]], [[3, 4]]).tolist()
    [[11.0]]
    """

    def _profile(self, products: Array) -> Array:
        return products


class Polynomial(_DotProduct):
    """k(a, b) = (gamma · a·b + coef0)^degree.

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

    >>> Sigmoid(gamma=1.0, coef0=-11.0)([[1, 2]], [[3, 4]]).tolist()
    [[0.0]]
    """

    gamma: ArrayLike = positive(1.0)
    coef0: ArrayLike = 0.0

    def _profile(self, products: Array) -> Array:
        return jnp.tanh(_single(self.gamma) * products + self.coef0)


def _single(gamma: ArrayLike) -> ArrayLike:
    if jnp.ndim(gamma):
        raise ValueError("Only the RBF kernel takes one gamma per feature; give one number.")
    return gamma


@jax.custom_jvp
def _capped(exponent: Array) -> Array:
    """min(exponent, 0). It only removes rounding noise, so derivatives pass straight through."""
    return jnp.minimum(exponent, 0)


_capped.defjvps(lambda tangent, _, __: tangent)


class _Normed(NamedTuple):
    vectors: Array
    norms: Array  # Σ gamma x²


class RBF(Kernel):
    """k(a, b) = exp(−Σ gamma (a − b)²), with one gamma or one per feature.

    >>> [round(k, 4) for k in RBF(0.3)([[-1.0]], [[-2.0], [1.0]])[0].tolist()]
    [0.7408, 0.3012]
    """

    gamma: ArrayLike = positive(1.0)

    @classmethod
    def from_sigma(cls, sigma: ArrayLike) -> Self:
        """The Gaussian of width sigma: gamma = 1 / (2 sigma²)."""
        return cls(1 / (2 * (np.array(sigma) if isinstance(sigma, list | tuple) else sigma) ** 2))

    def pair(self, a: Array, b: Array) -> Array:
        return jnp.exp(-jnp.sum(self._gammas() * jnp.ravel(a - b) ** 2))

    def prepare(self, X: Array) -> _Normed:
        flat, gammas = vectors(X), self._gammas()
        if len(gammas) not in (1, flat.shape[1]):
            raise ValueError(f"gamma has {len(gammas)} entries for {flat.shape[1]} features.")
        # The cap in `gram` would hide a negative gamma.
        return _Normed(flat, (jnp.where(gammas < 0, jnp.nan, gammas) * flat**2).sum(1))

    def gram(self, A: _Normed, B: _Normed) -> Array:
        products = dots(2 * self._gammas() * A.vectors, B.vectors)
        # Expanding the square leaves rounding noise, which a large gamma would blow up. Erring
        # upwards by as much and capping at 0 gives equal rows a similarity of 1.
        shade = 1 - 2 * jnp.finfo(products.dtype).eps
        return jnp.exp(_capped(products - (shade * A.norms)[:, None] - shade * B.norms))

    def diagonal(self, A: _Normed) -> Array:
        return jnp.ones(count(A), float_dtype(A))

    @property
    def shift_invariant(self) -> bool:
        return True

    def _gammas(self) -> Array:
        return jnp.asarray(self.gamma).ravel()
