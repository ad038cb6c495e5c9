"""Explicit feature maps, as pure functions that are differentiable in the kernel's parameters.

A linear machine on these features is, or approximates, a kernel machine on the rows.
"""

from typing import Any

from jax import Array

from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows
from jaxsvm.machines.fitting import Inputs
from jaxsvm.primal.maps import Fourier, Nystroem

__all__ = ["fourier", "nystroem", "similarity"]


def similarity(kernel: Kernel, X: Any, landmarks: Any) -> Array:
    """φ(x) = k(x, landmarks): one feature for each landmark.

    Examples:
        >>> from jaxsvm.kernels import RBF
        >>> [round(k, 4) for k in similarity(RBF(0.3), [[-1]], [[-2], [1]])[0].tolist()]
        [0.7408, 0.3012]
    """
    kernel, landmarks = _checked(kernel, landmarks)
    return kernel(X, landmarks)


def nystroem(kernel: Kernel, X: Any, landmarks: Any) -> Array:
    """φ(x) = L⁻¹ k(landmarks, x), where L Lᵀ is the landmarks' Gram matrix.

    φ(a)·φ(b) is k(a, b) when either row is a landmark, and near it when either is near one. That
    needs a positive semi-definite kernel. Landmarks may repeat.

    Examples:
        >>> from jaxsvm.kernels import RBF
        >>> a, b = nystroem(RBF(0.3), [[-1], [1]], landmarks=[[-2], [1]])
        >>> round(float(a @ b), 4)
        0.3012
    """
    return Nystroem.smooth(*_checked(kernel, landmarks)).features(X)


def fourier(kernel: Kernel, X: Any, key: Array, n_components: int = 100) -> Array:
    """φ(x) = √(2 / n_components) · cos(ω·x + phase), with ω drawn from the kernel's spectrum.

    φ(a)·φ(b) is k(a, b) on average, with an error of about 1 / √n_components. The kernel is an
    `RBF`, or a multiple of one. Use the same `key` for all rows that are to be compared.

    Examples:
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
