"""The built-in kernels on vectors, between a graph's rows and rows that are known."""

import math
from typing import Any

import jax
import numpy as np

from jaxsvm.io.onnx.graph import Tensor, beside, repeated, where
from jaxsvm.kernels import (
    RBF,
    Kernel,
    Laplacian,
    Linear,
    Matern,
    Normalized,
    Polynomial,
    PoweredExponential,
    Sigmoid,
)
from jaxsvm.kernels.base import Product, Scaled, Sum
from jaxsvm.kernels.distances import CUSP, Normed

_OF_PRODUCTS = Linear, Polynomial, Sigmoid
_OF_DISTANCES = RBF, Matern, PoweredExponential, Laplacian
_COMPOSITES = Scaled, Sum, Product, Normalized
_FLAT = 1e-3  # With a typical Σ gamma x² below this, a kernel spends three digits on a constant.


def checked(kernel: Any) -> Kernel:
    """The kernel with float64 arrays as parameters, if it can be converted.

    A subclass of a built-in kernel is refused, because it may have another formula.
    """
    if type(kernel) not in (*_OF_PRODUCTS, *_OF_DISTANCES, *_COMPOSITES):
        raise ValueError(
            f"to_onnx cannot convert the kernel {type(kernel).__name__}. It takes "
            f"{', '.join(kind.__name__ for kind in _OF_PRODUCTS + _OF_DISTANCES)}, and their sums, "
            "products, multiples and Normalized."
        )
    for part in kernel._parts() if isinstance(kernel, _COMPOSITES) else ():
        checked(part)
    return jax.tree.map(
        lambda leaf: np.asarray(leaf, np.float64),
        kernel,
        is_leaf=lambda node: isinstance(node, list | tuple),
    )


def gram(kernel: Any, x: Tensor, rows: np.ndarray, balanced: bool = False) -> Tensor:
    """k(x, rows). For `balanced` coefficients, which add up to 0, it may be less a constant."""
    match kernel:
        case Scaled():
            return gram(kernel.kernel, x, rows, balanced) * kernel.weight
        case Sum():
            return gram(kernel.left, x, rows, balanced) + gram(kernel.right, x, rows, balanced)
        case Product():
            return gram(kernel.left, x, rows) * gram(kernel.right, x, rows)
        case Normalized():
            own = diagonal(kernel.kernel, x)
            factors = where(own.equals(0), 0, own**-0.5)
            return factors * gram(kernel.kernel, x, rows) * kernel.prepare(rows)[1]
        case Laplacian():
            return (-_differences(x, rows, np.asarray(kernel.gamma), 1)).op("Exp")
        case RBF() | Matern() | PoweredExponential():
            return _radial(kernel, x, rows, balanced)
    return _of_products(kernel, x @ rows.T)


def diagonal(kernel: Any, x: Tensor) -> Tensor:
    """k(x, x), as a column."""
    match kernel:
        case Scaled():
            return diagonal(kernel.kernel, x) * kernel.weight
        case Sum():
            return diagonal(kernel.left, x) + diagonal(kernel.right, x)
        case Product():
            return diagonal(kernel.left, x) * diagonal(kernel.right, x)
        case Normalized():
            return (diagonal(kernel.kernel, x) > 0).as_float()
        case Linear() | Polynomial() | Sigmoid():
            return _of_products(kernel, (x * x).sum())
    return repeated(np.ones(1), x)


def _of_products(kernel: Any, products: Tensor) -> Tensor:
    if type(kernel) is Linear:
        return products
    affine = products * kernel.gamma + kernel.coef0
    return affine.op("Tanh") if type(kernel) is Sigmoid else affine**kernel.degree


def _radial(kernel: Any, x: Tensor, rows: np.ndarray, balanced: bool) -> Tensor:
    """(1 + excess) exp(−decay), as in `kernels.distances`."""
    if getattr(kernel, "projection", None) is not None:
        x = x @ kernel.projection
    known, excess = kernel.prepare(rows), None
    decay = _squared_distances(x, known, kernel.gamma.ravel())
    if type(kernel) is PoweredExponential:
        decay = (decay + CUSP) ** (kernel.power / 2) - CUSP ** (kernel.power / 2)
    elif type(kernel) is Matern and kernel.nu < math.inf:
        decay = (decay * (4 * kernel.nu)).op("Sqrt")
        if kernel.nu > 1:
            excess = decay + decay * decay / 3 if kernel.nu > 2 else decay
    if balanced and np.median(known.norms) < _FLAT:
        # ONNX has no expm1, but this is exp(−decay) − 1 with all its digits.
        half = (decay / 2).op("Tanh")
        lowered = -2 * half / (1 + half)
        return lowered if excess is None else (1 + excess) * lowered + excess
    values = (-decay).op("Exp")
    return values if excess is None else (1 + excess) * values


def _squared_distances(x: Tensor, known: Normed, gammas: np.ndarray) -> Tensor:
    """One matrix product, but rows far from the origin would cancel in it, and are subtracted."""
    rows, norms, far, _ = known
    if far is None:
        return _expanded(x, rows, norms, gammas)
    subtracted = _differences(x, rows[far], gammas, 2)
    if far.all():
        return subtracted
    both = beside(_expanded(x, rows[~far], norms[~far], gammas), subtracted)
    return both.take(far.argsort(kind="stable").argsort())


def _expanded(x: Tensor, rows: np.ndarray, norms: np.ndarray, gammas: np.ndarray) -> Tensor:
    both = (x * x * gammas).sum() + norms
    squared = both + (x * (-2 * gammas)) @ rows.T
    # A root would turn what is only rounding into a distance.
    return where(squared < both * (10 * np.finfo(float).eps), 0, squared)


def _differences(x: Tensor, rows: np.ndarray, gamma: np.ndarray, power: int) -> Tensor:
    """Σ gamma |x − row|^power, a feature at a time, so that only one matrix is in memory."""

    def add(total: Tensor, new: Tensor, known: Tensor, factor: Tensor) -> Tensor:
        difference = new - known
        return total + factor * (abs(difference) if power == 1 else difference * difference)

    columns = x.op("Transpose", perm=[1, 0]).with_axis(2)
    gammas = np.broadcast_to(gamma.ravel(), rows.shape[1])
    return x.graph.scan(add, repeated(np.zeros(len(rows)), x), columns, rows.T, gammas)
