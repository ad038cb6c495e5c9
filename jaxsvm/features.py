"""Explicit feature maps, as pure functions that are differentiable in the kernel's parameters.

A linear machine on these features is, or approximates, a kernel machine on the rows.
"""

from typing import Any

from jax import Array

from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows
from jaxsvm.machines.fitting import Inputs
from jaxsvm.runtime.settings import standard_numerics
from jaxsvm.sgd.maps import Fourier, whitened

__all__ = ["fourier", "nystroem", "similarity"]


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
    return whitened(kernel._matrix(X, landmarks), kernel._matrix(landmarks))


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


def _checked(kernel: Kernel, X: Any) -> tuple[Kernel, Rows]:
    given = Inputs(kernel, X)
    return given.kernel, given.rows
