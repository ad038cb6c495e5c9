"""A compact estimator: the attributes that it lacks, and its functions from those that it has."""

from typing import Any

import numpy as np
from scipy import sparse

from jaxsvm.estimators.method import is_precomputed, to_width
from jaxsvm.kernels import Linear
from jaxsvm.kernels.capture import as_captured
from jaxsvm.kernels.matrix import Matrix, dense, quickest_form
from jaxsvm.kernels.rows import cast
from jaxsvm.kernels.text import encode_sparse
from jaxsvm.machines.pairs import pair_numbers
from jaxsvm.machines.predictor import Predictor


class Dropped:
    """An attribute of a fitted estimator that says why it is missing from a compact one."""

    def __init__(self, need: str) -> None:
        self._need = need

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        if estimator is None:
            return self
        kind = type(estimator).__name__
        if estimator._compact is None:
            raise AttributeError(f"{kind!r} object has no attribute {self._name!r}")
        raise AttributeError(
            f"This {kind} is compact: it holds only what prediction needs, and {self._need}. Use "
            "a model that is not compact, or fit this one again."
        )


def summing_order(estimator: Any) -> np.ndarray:
    """The order in which the whole machine sums over them, which decides the last bit."""
    in_pairs, support = estimator._compact.present is not None, estimator.support_
    return np.arange(len(support)) if in_pairs else support.argsort()


def predictor_of(estimator: Any) -> Predictor:
    """The estimator holds its rows and coefficients only once, under scikit-learn's names."""
    rest, kernel = estimator._compact, cast(as_captured(estimator.kernel_), np.float64)
    if rest.coef is not None:
        k = rest.coef.shape[0]
        each = quickest_form(sparse.eye_array(k, format="csr")) if rest.offset.ndim else np.ones(1)
        return Predictor(Linear(), rest.coef, each, rest)
    coef, vectors = dense(estimator.dual_coef_), estimator.support_vectors_
    order = summing_order(estimator)
    weights: Matrix = coef[:, order] if rest.offset.ndim else coef[0, order]
    if rest.present is not None:
        k, (rivals, columns) = len(rest.present), coef.nonzero()
        pairs = pair_numbers(np.arange(k).repeat(estimator.n_support_), k)[rivals, columns]
        shape = len(rest.offset), coef.shape[1]
        weights = sparse.csr_array((coef[rivals, columns], (pairs, columns)), shape)
    if is_precomputed(kernel):
        # Such a row is only a position among the columns of X.
        rows: Matrix = np.broadcast_to(0.0, (len(order),) * 2)
    elif vectors.ndim == 1:
        rows = encode_sparse(kernel, vectors[order]) if len(order) else sparse.csr_array((0, 1))
    else:
        rows = dense(vectors[order]) if rest.dense else sparse.csr_array(vectors[order])
        rows = rows if rest.origin is None else rows - rest.origin
        rows = to_width(rows, rows.shape[1], kernel) if rest.any_width else rows
    return Predictor(kernel, rows, weights, rest)
