"""Explicit feature maps φ, for which φ(a)·φ(b) is or approximates k(a, b).

A linear machine on these features stands for a kernel machine on the rows. The public functions are
pure, and differentiable in the kernel's parameters. The classes are the same maps as pytrees, which
the Primal estimators apply to each batch.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxsvm.kernels import RBF, Kernel
from jaxsvm.kernels.base import Scaled, has_encode
from jaxsvm.kernels.product import whole_gram
from jaxsvm.kernels.rows import Rows, bulk_origin, even_sample
from jaxsvm.kernels.vectors import dots, vectors
from jaxsvm.machines.inputs import Inputs
from jaxsvm.runtime.arrays import Values, matmul, namespace, pieces
from jaxsvm.runtime.settings import standard_numerics

__all__ = ["fourier", "nystroem", "similarity"]

_TAIL = 1e-3  # The most that a map leaves out, as a share of its landmarks' squared norms.
_SIZES = 64  # A map that leaves out axes keeps a multiple of this, so that few programs serve all.


@standard_numerics()
def similarity(kernel: Kernel, X: Any, landmarks: Any) -> Array:
    """Map each row to φ(x) = k(x, landmarks), with one feature for each landmark.

    This is also called the empirical kernel map.

    Parameters
    ----------
    kernel : Kernel
        The kernel k.
    X : array-like, sparse matrix or pytree of arrays
        The n_samples rows to map.
    landmarks : array-like, sparse matrix or pytree of arrays
        The n_landmarks rows with which each row is compared, in the form of X.

    Returns
    -------
    features : Array of shape (n_samples, n_landmarks)
        The features φ(x) of each row.

    References
    ----------
    - Schölkopf and Smola (2002). Learning with Kernels. MIT Press.

    Examples
    --------
    >>> from jaxsvm.kernels import RBF
    >>> [round(k, 4) for k in similarity(RBF(0.3), [[-1]], [[-2], [1]])[0].tolist()]
    [0.7408, 0.3012]
    """
    return _checked(kernel, landmarks)[0]._matrix(X, landmarks)


@standard_numerics()
def nystroem(kernel: Kernel, X: Any, landmarks: Any) -> Array:
    """Map each row to its Nyström features, φ(x) = L⁻¹ k(landmarks, x).

    L Lᵀ is the landmarks' Gram matrix. φ(a)·φ(b) equals k(a, b) when either row is a landmark, and
    is near it when either row is near one.

    Parameters
    ----------
    kernel : Kernel
        The kernel k, which must be positive semi-definite.
    X : array-like, sparse matrix or pytree of arrays
        The n_samples rows to map.
    landmarks : array-like, sparse matrix or pytree of arrays
        The n_landmarks rows with which each row is compared, in the form of X. They may repeat.

    Returns
    -------
    features : Array of shape (n_samples, n_landmarks)
        The features φ(x) of each row.

    References
    ----------
    - Williams and Seeger (2001). Using the Nyström method to speed up kernel machines. Advances in
      Neural Information Processing Systems 13.

    Examples
    --------
    >>> from jaxsvm.kernels import RBF
    >>> a, b = nystroem(RBF(0.3), [[-1], [1]], landmarks=[[-2], [1]])
    >>> round(float(a @ b), 4)
    0.3012
    """
    kernel, _ = _checked(kernel, landmarks)
    return _whitened(kernel._matrix(X, landmarks), kernel._matrix(landmarks))


@standard_numerics()
def fourier(kernel: Kernel, X: Any, key: Array, n_components: int = 100) -> Array:
    """Map each row to random Fourier features, φ(x) = √(2 / n_components) · cos(ω·x + phase).

    The frequencies ω are drawn from the kernel's spectrum. φ(a)·φ(b) equals k(a, b) on average,
    with an error of about 1 / √n_components.

    Parameters
    ----------
    kernel : Kernel
        An `RBF` kernel, or a multiple of one.
    X : array-like of shape (n_samples, n_features)
        The rows to map.
    key : PRNG key
        The key that draws the frequencies and phases. Use the same key for all rows that are to be
        compared.
    n_components : int, default=100
        The number of features.

    Returns
    -------
    features : Array of shape (n_samples, n_components)
        The features φ(x) of each row.

    References
    ----------
    - Rahimi and Recht (2007). Random features for large-scale kernel machines. Advances in Neural
      Information Processing Systems 20.

    Examples
    --------
    >>> import jax
    >>> from jaxsvm.kernels import RBF
    >>> a, b = fourier(RBF(0.3), [[-1], [1]], jax.random.key(0), n_components=10_000)
    >>> round(float(a @ b), 1)
    0.3
    """
    if n_components < 1:
        raise ValueError(f"n_components must be at least 1, got {n_components}.")
    kernel, rows = _checked(kernel, X)
    return Fourier.drawn(kernel, rows, key, n_components).features(rows)


class Nystroem(NamedTuple):
    """φ(x) = k(x, landmarks) · basis, where the basis is orthonormal in the kernel's space."""

    kernel: Kernel
    landmarks: Rows
    basis: Values

    @classmethod
    def principal(cls, kernel: Kernel, landmarks: Rows, least: float = 0) -> Self:
        """Use the principal axes, whose features are nearly uncorrelated and so train quickly.

        Axes along which the landmarks' mean square is under `least` may be left out, as long as
        they are a tiny share of the whole.
        """
        gram = np.asarray(whole_gram(kernel, landmarks))
        if not np.isfinite(gram).all():
            raise ValueError("The kernel gave NaN or infinity. Scale X, and check its parameters.")
        values, axes = np.linalg.eigh(gram)
        kept = values > len(values) * np.finfo(values.dtype).eps * abs(values).max()
        weak = (abs(values) < least * len(values)) & (values.cumsum() < _TAIL * values.sum())
        size = _SIZES * pieces(int(np.sum(~weak)) or 1, _SIZES)
        return cls(kernel, landmarks, (axes / np.sqrt(np.where(kept, values, np.inf)))[:, -size:])

    def along(self, coef: Values) -> Self:
        """Make the map whose features are φ · coef."""
        return self._replace(basis=np.asarray(self.basis) @ np.asarray(coef))

    @property
    def size(self) -> int:
        return self.basis.shape[1]

    @property
    def runs_in_numpy(self) -> bool:
        return self.kernel._runs_in_numpy and not has_encode(self.kernel)

    def features(self, rows: Rows) -> Array:
        return matmul(self.kernel(rows, self.landmarks), self.basis)

    def scores(self, rows: Rows, coef: Array) -> Array:
        """Compute φ(rows) · coef, without a product by the basis for each row."""
        return matmul(self.kernel(rows, self.landmarks), matmul(self.basis, coef))

    def numpy_scores(self, rows: np.ndarray, coef: Values) -> np.ndarray:
        """Compute `scores` without JAX, on rows that are centred as in a call of the kernel."""
        sample = even_sample(np.ones(len(self.basis)))
        origin = bulk_origin(self.landmarks, sample) if self.kernel.shift_invariant else 0
        new, landmarks = (self.kernel.prepare(part - origin) for part in (rows, self.landmarks))
        return self.kernel.gram(new, landmarks) @ (self.basis @ coef)


def _whitened(similarities: Array, gram: Array) -> Array:
    """Compute Nyström features by a Cholesky factor, which is differentiable at any spectrum."""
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
        """Draw `size` features for rows as wide as these."""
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

    def numpy_scores(self, rows: np.ndarray, coef: Values) -> np.ndarray:
        return self.scores(rows, coef)

    @property
    def runs_in_numpy(self) -> bool:
        return True


FeatureMap = Nystroem | Fourier


def _checked(kernel: Kernel, X: Any) -> tuple[Kernel, Rows]:
    given = Inputs(kernel, X)
    return given.kernel, given.rows
