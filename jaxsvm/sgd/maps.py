"""Feature maps φ with φ(a)·φ(b) ≈ k(a, b), as pytrees that a compiled step applies to its batch."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxsvm.kernels import RBF, Kernel
from jaxsvm.kernels.base import Scaled
from jaxsvm.kernels.product import whole_gram
from jaxsvm.kernels.rows import Rows, bulk_origin, even_sample
from jaxsvm.kernels.vectors import dots, vectors
from jaxsvm.runtime.arrays import Values, matmul, namespace


class Nystroem(NamedTuple):
    """φ(x) = k(x, landmarks) · basis, where the basis is orthonormal in the kernel's space."""

    kernel: Kernel
    landmarks: Rows
    basis: Array

    @classmethod
    def principal(cls, kernel: Kernel, landmarks: Rows) -> Self:
        """Along the principal axes, whose features are nearly uncorrelated and so train quickly."""
        gram = np.asarray(whole_gram(kernel, landmarks))
        if not np.isfinite(gram).all():
            raise ValueError("The kernel gave NaN or infinity. Scale X, and check its parameters.")
        values, axes = np.linalg.eigh(gram)
        kept = values > len(values) * np.finfo(values.dtype).eps * abs(values).max()
        return cls(kernel, landmarks, axes / np.sqrt(np.where(kept, values, np.inf)))

    @property
    def size(self) -> int:
        return len(self.basis)

    def features(self, rows: Rows) -> Array:
        return matmul(self.kernel(rows, self.landmarks), self.basis)

    def scores(self, rows: Rows, coef: Array) -> Array:
        """φ(rows) · coef, without a product by the basis for each row."""
        return matmul(self.kernel(rows, self.landmarks), matmul(self.basis, coef))

    def numpy_scores(self, rows: np.ndarray, coef: Values) -> np.ndarray:
        """Compute `scores` for a kernel that runs in NumPy, on rows centred as in its own call."""
        sample = even_sample(np.ones(self.size))
        origin = bulk_origin(self.landmarks, sample) if self.kernel.shift_invariant else 0
        new, landmarks = (self.kernel.prepare(part - origin) for part in (rows, self.landmarks))
        return self.kernel.gram(new, landmarks) @ (self.basis @ coef)


def whitened(similarities: Array, gram: Array) -> Array:
    """Nyström's features by a Cholesky factor, which has a derivative where eigenvalues repeat."""
    # With a diagonal near 1, one long landmark cannot set a jitter that drowns the others.
    # Powers of two add no rounding.
    exponents = jnp.frexp(jax.lax.stop_gradient(gram.diagonal()))[1]
    units = jnp.ldexp(jnp.ones(len(gram), gram.dtype), -(exponents // 2))
    gram, limits = units[:, None] * gram * units, jnp.finfo(gram.dtype)
    # Rounding leaves eigenvalues below 0, by more than the entries' size would suggest.
    weakest = jnp.linalg.eigh(jax.lax.stop_gradient(gram))[1][:, 0]
    deficit = jnp.maximum(-matmul(weakest, matmul(gram, weakest)), 0)
    jitter = 2 * deficit + 4 * limits.eps * abs(jnp.trace(gram)) + limits.tiny
    factor = jnp.linalg.cholesky(gram + jitter * jnp.eye(len(gram), dtype=gram.dtype))
    return solve_triangular(factor, (similarities * units).T, lower=True).T


class Fourier(NamedTuple):
    """φ(x) = amplitude · cos(frequencies · x + phases), after Rahimi and Recht."""

    frequencies: Array
    phases: Array
    amplitude: Array

    @classmethod
    def drawn(cls, kernel: Kernel, rows: Rows, key: Array, size: int) -> Self:
        if isinstance(kernel, Scaled):
            inner = cls.drawn(kernel.kernel, rows, key, size)
            return inner._replace(amplitude=jnp.sqrt(kernel.weight) * inner.amplitude)
        if type(kernel) is not RBF:
            raise ValueError(
                f"Fourier features need an RBF kernel or a multiple of one, got {kernel!r}. "
                "The Nyström map takes any kernel."
            )
        rows = kernel.prepare(rows[:1]).vectors
        # Each frequency serves twice, a quarter turn apart, which cancels the noise of its phase.
        pairs, turns = np.divmod(np.arange(size), 2)
        normal_key, phase_key = jax.random.split(key)
        normal = jax.random.normal(normal_key, ((size + 1) // 2, rows.shape[1]), rows.dtype)
        phases = jax.random.uniform(phase_key, (len(normal),), rows.dtype)[pairs]
        return cls(
            jnp.sqrt(2 * jnp.ravel(jnp.asarray(kernel.gamma))) * normal[pairs],
            2 * np.pi * (phases + turns.astype(rows.dtype) / 4),
            jnp.sqrt(2 / size),
        )

    @property
    def size(self) -> int:
        return len(self.phases)

    def features(self, rows: Values) -> Values:
        angles = dots(vectors(rows), self.frequencies) + self.phases
        return self.amplitude * namespace(angles).cos(angles)

    def scores(self, rows: Values, coef: Values) -> Values:
        return matmul(self.features(rows), coef)


FeatureMap = Nystroem | Fourier
