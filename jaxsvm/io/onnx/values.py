"""The values f(x) of each kind of SVM, with a column for each function, and its kernels."""

import math
from typing import Any

import jax
import numpy as np

from jaxsvm.features import Fourier
from jaxsvm.io.onnx.graph import Tensor, beside, repeated, stored, where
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
from jaxsvm.kernels.base import Constant, Power, Product, Scaled, Sum
from jaxsvm.kernels.distances import CUSP, Normed
from jaxsvm.kernels.rows import bulk_origin, even_sample
from jaxsvm.machines.pairs import class_pairs

_OF_PRODUCTS = Linear, Polynomial, Sigmoid
_OF_DISTANCES = RBF, Matern, PoweredExponential, Laplacian
_COMPOSITES = Scaled, Sum, Product, Power, Normalized
_FLAT = 1e-3  # With a typical Σ gamma x² below this, a kernel spends three digits on a constant.


def checked_kernel(kernel: Any) -> Kernel:
    """Return the kernel with float64 arrays as parameters, or raise if it cannot be converted.

    A subclass of a built-in kernel is refused, because it may have another formula.
    """
    if type(kernel) not in (*_OF_PRODUCTS, *_OF_DISTANCES, *_COMPOSITES, Constant):
        raise ValueError(
            f"to_onnx cannot convert the kernel {type(kernel).__name__}. It takes "
            f"{', '.join(kind.__name__ for kind in _OF_PRODUCTS + _OF_DISTANCES)}, and their sums, "
            "products, multiples, powers and Normalized."
        )
    for part in kernel._parts() if isinstance(kernel, _COMPOSITES) else ():
        checked_kernel(part)
    return jax.tree.map(
        lambda leaf: np.asarray(leaf, np.float64),
        kernel,
        is_leaf=lambda node: isinstance(node, list | tuple),
    )


def gram(kernel: Any, x: Tensor, rows: np.ndarray, balanced: bool = False) -> Tensor:
    """Compute k(x, rows). If the coefficients are `balanced`, it may be less a constant."""
    match kernel:
        case Scaled():
            return gram(kernel.kernel, x, rows, balanced) * kernel.weight
        case Sum():
            return gram(kernel.left, x, rows, balanced) + gram(kernel.right, x, rows, balanced)
        case Product():
            return gram(kernel.left, x, rows) * gram(kernel.right, x, rows)
        case Power():
            return gram(kernel.kernel, x, rows) ** float(kernel.exponent)
        case Constant():
            return diagonal(kernel, x) * np.ones(len(rows))
        case Normalized():
            own = diagonal(kernel.kernel, x)
            factors = where(own.equals(0), 0, own**-0.5)
            return factors * gram(kernel.kernel, x, rows) * kernel.prepare(rows)[1]
        case Laplacian():
            return (-_differences(x, rows, np.asarray(kernel.gamma), 1)).op("Exp")
        case RBF() | Matern() | PoweredExponential():
            return _radial(kernel, x, rows, balanced)
    return _of_products(kernel, (x * getattr(kernel, "gamma", 1)) @ rows.T)


def diagonal(kernel: Any, x: Tensor) -> Tensor:
    """Compute k(x, x), as a column."""
    match kernel:
        case Scaled():
            return diagonal(kernel.kernel, x) * kernel.weight
        case Sum():
            return diagonal(kernel.left, x) + diagonal(kernel.right, x)
        case Product():
            return diagonal(kernel.left, x) * diagonal(kernel.right, x)
        case Power():
            return diagonal(kernel.kernel, x) ** float(kernel.exponent)
        case Constant():
            return (x * 0.0).sum() + kernel.value
        case Normalized():
            return (diagonal(kernel.kernel, x) > 0).as_float()
        case Linear() | Polynomial() | Sigmoid():
            return _of_products(kernel, (x * x * getattr(kernel, "gamma", 1)).sum())
    return repeated(np.ones(1), x)


def _of_products(kernel: Any, products: Tensor) -> Tensor:
    """Apply a kernel of dot products to these `products`, which include its gamma."""
    if type(kernel) is Linear:
        return products
    affine = products + kernel.coef0
    return affine.op("Tanh") if type(kernel) is Sigmoid else affine**kernel.degree


def _radial(kernel: Any, x: Tensor, rows: np.ndarray, balanced: bool) -> Tensor:
    """Compute a kernel of distances as (1 + excess) exp(−decay), like `kernels.distances`."""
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
        less_one = -2 * half / (1 + half)
        return less_one if excess is None else (1 + excess) * less_one + excess
    values = (-decay).op("Exp")
    return values if excess is None else (1 + excess) * values


def _squared_distances(x: Tensor, known: Normed, gammas: np.ndarray) -> Tensor:
    """Use one matrix product, but subtract directly the rows too far from the origin for that."""
    rows, norms, far, _ = known
    if far is None:
        return _expanded(x, rows, norms, gammas)
    subtracted = _differences(x, rows[far], gammas, 2)
    if far.all():
        return subtracted
    both = beside(_expanded(x, rows[~far], norms[~far], gammas), subtracted)
    return both.take(far.argsort(kind="stable").argsort())


def _expanded(x: Tensor, rows: np.ndarray, norms: np.ndarray, gammas: np.ndarray) -> Tensor:
    """Compute squared distances as ‖x‖² + ‖row‖² − 2 x·row."""
    both = (x * x * gammas).sum() + norms
    squared = both + (x * (-2 * gammas)) @ rows.T
    # A root would turn what is only rounding into a distance.
    return where(squared < both * (10 * np.finfo(float).eps), 0, squared)


def _differences(x: Tensor, rows: np.ndarray, gamma: np.ndarray, power: int) -> Tensor:
    """Sum gamma |x − row|^power a feature at a time, so that only one matrix is in memory."""

    def add(total: Tensor, new: Tensor, known: Tensor, factor: Tensor) -> Tensor:
        difference = new - known
        return total + factor * (abs(difference) if power == 1 else difference * difference)

    columns = x.op("Transpose", perm=[1, 0]).with_axis(2)
    gammas = np.broadcast_to(gamma.ravel(), rows.shape[1])
    return x.graph.scan(add, repeated(np.zeros(len(rows)), x), columns, rows.T, gammas)


def of_linear(svm: Any, x: Tensor) -> Tensor:
    """Restate `LinearSVC` and `LinearSVR`."""
    return x @ np.atleast_2d(stored(svm.coef_)).T + svm.intercept_


def of_primal(svm: Any, x: Tensor) -> Tensor:
    """Restate `PrimalSVC` and `PrimalSVR`, with their feature map."""
    kernel, coef, features = checked_kernel(svm.kernel_), svm._weights().coef, svm._map
    if isinstance(features, Fourier):
        # Older releases of onnxruntime have a sine in float64, but no cosine.
        x = (x @ features.frequencies.T + (features.phases + np.pi / 2)).op("Sin")
        coef = features.amplitude * coef
    elif features is not None:
        rows = stored(features.landmarks)
        if kernel.shift_invariant:
            origin = bulk_origin(rows, even_sample(np.ones(len(rows))))
            x, rows = x - origin, rows - origin
        x, coef = gram(kernel, x, rows), features.basis @ coef
    return x @ coef + svm.intercept_


def of_dual(svm: Any, x: Tensor) -> Tensor:
    """Restate `Model.values`."""
    model, kernel = svm._model, checked_kernel(svm.kernel_)
    rows = stored(model.centred_weights if type(kernel) is Linear else model.rows())
    if model.any_width:
        x = _to_width(x, svm.shape_fit_[1], with_norm=rows.shape[1] > svm.shape_fit_[1])
    if not model.counts.any():
        return repeated(np.atleast_1d(model.offset), x)
    if model.origin is not None:
        x = x - model.origin
    if type(kernel) is Linear:
        sums = x @ rows.T
    elif model.has_pairs:
        sums = _pair_sums(gram(kernel, x, rows, model.balanced), model.coef, model.counts)
    else:
        sums = gram(kernel, x, rows, model.balanced) @ model.coef.T
    if model.similarity is not None:
        sums = 2 * sums - diagonal(kernel, x)
    return sums + model.offset


def _to_width(x: Tensor, width: int, with_norm: bool) -> Tensor:
    """Restate `machines.model.to_width`."""
    x = beside(x, repeated(np.zeros(width + 1), x))
    ends = (0, width), (width, np.iinfo(np.int64).max)
    own, others = (x.op("Slice", *np.array([[a], [b], [1]], np.int64)) for a, b in ends)
    return (
        beside(own, (others * others).op("ReduceSum", np.array([1], np.int64)).op("Sqrt"))
        if with_norm
        else own
    )


def _pair_sums(gram: Tensor, by_rival: np.ndarray, counts: np.ndarray) -> Tensor:
    """Sum for each pair of classes, with one matrix product for each class's support vectors."""
    k, ends, parts = len(counts), counts.cumsum(), []
    for start, end in zip(ends - counts, ends, strict=True):
        if start == end:
            parts.append(repeated(np.zeros(k - 1), gram))
        else:
            own = gram.op("Slice", *np.array([[start], [end], [1]], np.int64))
            parts.append(own @ by_rival[:, start:end].T)
    sums, (first, second) = beside(*parts), class_pairs(k)
    return sums.take(first * (k - 1) + second - 1) + sums.take(second * (k - 1) + first)
