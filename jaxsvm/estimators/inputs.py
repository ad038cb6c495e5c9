"""Checks on what a user hands to an estimator."""

import math
from collections.abc import Callable, Hashable
from functools import wraps
from numbers import Integral, Real
from typing import Any, TypeVar, cast

import jax
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import check_array, check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsvm.primal.matrix import Matrix

_MAX_DENSE = 2**28  # numbers in a dense array that we make from X: 2 GB

Fit = TypeVar("Fit", bound=Callable[..., Any])


def fit_method(fit: Fit) -> Fit:
    """Run a fit in float64, and leave the earlier model whole if it fails or is interrupted."""

    @wraps(fit)
    def guarded(self: BaseEstimator, *args: Any, **kwargs: Any) -> Any:
        earlier = dict(vars(self))
        try:
            with jax.enable_x64(True):
                return fit(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = earlier
            raise

    return cast(Fit, guarded)


def number(
    name: str, value: Any, *, minimum: float = 0, strict: bool = True, inf: bool = False
) -> float:
    """A parameter above `minimum`, or at it if not `strict`, and finite unless `inf`."""
    value = np.asarray(value)[()] if isinstance(value, jax.Array | np.ndarray) else value
    check_scalar(
        value, name, Real, min_val=minimum, include_boundaries="neither" if strict else "left"
    )
    if math.isnan(value) or (math.isinf(value) and not inf):
        raise ValueError(f"{name} == {value}, must be finite.")
    return float(value)


def count(name: str, value: Any, *, minimum: int = 1) -> int:
    return int(check_scalar(value, name, Integral, min_val=minimum))


def choice(name: str, value: Any, options: tuple[Any, ...]) -> Any:
    if not isinstance(value, Hashable) or value not in options:
        raise ValueError(f"{name} must be one of {options}, got {value!r}.")
    return value


def training_data(
    estimator: BaseEstimator, X: Any, y: Any, *, reset: bool = True
) -> tuple[Matrix, np.ndarray]:
    """Float64 rows, dense or CSR, with labels or float64 targets."""
    X, y = validate_data(estimator, X, y, accept_sparse="csr", dtype=np.float64, reset=reset)
    if not is_classifier(estimator):
        return X, check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
    check_classification_targets(y)
    return X, y


def new_rows(estimator: BaseEstimator, X: Any) -> Matrix:
    check_is_fitted(estimator)
    return validate_data(estimator, X, accept_sparse="csr", dtype=np.float64, reset=False)


def row_weights(sample_weight: Any, n: int, *, may_be_empty: bool = False) -> np.ndarray:
    given = 1.0 if sample_weight is None else sample_weight
    given = np.full(n, given) if isinstance(given, Real) else given
    weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (n,):
        raise ValueError(f"sample_weight must have shape {(n,)}, one per row, got {weights.shape}.")
    if (weights < 0).any():
        raise ValueError("sample_weight holds a negative weight; weights must be zero or more.")
    if not (may_be_empty or weights.any()):
        raise ValueError("Every sample weight is zero, so there is nothing to fit.")
    return weights


def weighted_rows(
    X: Matrix, y: np.ndarray, weights: np.ndarray
) -> tuple[Matrix, np.ndarray, np.ndarray]:
    """Without the rows whose weight is 0."""
    kept = weights > 0
    return (X, y, weights) if kept.all() else (X[kept], y[kept], weights[kept])


def dense(X: Matrix) -> np.ndarray:
    if not sparse.issparse(X):
        return X
    check_dense_size(X.shape)
    return X.toarray()


def check_dense_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > _MAX_DENSE:
        raise ValueError(
            f"A kernel takes dense rows, and an array of shape {shape} is past the limit of "
            f"{_MAX_DENSE:,} entries. Reduce the columns first, for example with TruncatedSVD, "
            "or use a linear estimator."
        )
