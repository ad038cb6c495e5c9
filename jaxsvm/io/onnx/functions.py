"""The values f(x) of each kind of machine, with a column for each of its functions."""

from typing import Any

import numpy as np

from jaxsvm.io.onnx import kernels
from jaxsvm.io.onnx.graph import Tensor, beside, repeated, stored
from jaxsvm.kernels.rows import bulk_origin, even_sample
from jaxsvm.machines.pairs import class_pairs
from jaxsvm.sgd.maps import Fourier


def of_linear(svm: Any, x: Tensor) -> Tensor:
    return x @ np.atleast_2d(stored(svm.coef_)).T + svm.intercept_


def of_primal(svm: Any, x: Tensor) -> Tensor:
    kernel, coef, features = kernels.checked(svm.kernel_), svm._weights().coef, svm._map
    if isinstance(features, Fourier):
        # Older releases of onnxruntime have a sine in float64, but no cosine.
        x = (x @ features.frequencies.T + (features.phases + np.pi / 2)).op("Sin")
        coef = features.amplitude * coef
    elif features is not None:
        rows = stored(features.landmarks)
        if kernel.shift_invariant:
            origin = bulk_origin(rows, even_sample(np.ones(len(rows))))
            x, rows = x - origin, rows - origin
        x, coef = kernels.gram(kernel, x, rows), features.basis @ coef
    return x @ coef + svm.intercept_


def of_dual(svm: Any, x: Tensor) -> Tensor:
    """The formula of `Predictor`, so the estimator must be compact."""
    model = svm._predictor
    kernel, rest = kernels.checked(model.kernel), model.rest
    rows = stored(model.rows)
    if rest.any_width:
        x = _to_width(x, svm.shape_fit_[1], with_norm=rows.shape[1] > svm.shape_fit_[1])
    if not len(rows):
        return repeated(np.atleast_1d(rest.offset), x)
    if rest.origin is not None:
        x = x - rest.origin
    if rest.coef is not None:
        sums = x @ rows.T
    else:
        gram = kernels.gram(kernel, x, rows, rest.balanced)
        if rest.present is None:
            sums = gram @ np.atleast_2d(model.weights).T
        else:
            sums = _pair_sums(gram, stored(svm.dual_coef_), svm.n_support_)
    if rest.similarity is not None:
        sums = 2 * sums - kernels.diagonal(kernel, x)
    return sums + rest.offset


def _to_width(x: Tensor, width: int, with_norm: bool) -> Tensor:
    """As `libsvm.widths.to_width`."""
    x = beside(x, repeated(np.zeros(width + 1), x))
    ends = (0, width), (width, np.iinfo(np.int64).max)
    own, others = (x.op("Slice", *np.array([[a], [b], [1]], np.int64)) for a, b in ends)
    return (
        beside(own, (others * others).op("ReduceSum", np.array([1], np.int64)).op("Sqrt"))
        if with_norm
        else own
    )


def _pair_sums(gram: Tensor, by_rival: np.ndarray, counts: np.ndarray) -> Tensor:
    """A support vector counts only in its own class's pairs, so each class has its own product."""
    k, ends, parts = len(counts), counts.cumsum(), []
    for start, end in zip(ends - counts, ends, strict=True):
        if start == end:
            parts.append(repeated(np.zeros(k - 1), gram))
        else:
            own = gram.op("Slice", *np.array([[start], [end], [1]], np.int64))
            parts.append(own @ by_rival[:, start:end].T)
    sums, (first, second) = beside(*parts), class_pairs(k)
    return sums.take(first * (k - 1) + second - 1) + sums.take(second * (k - 1) + first)
