"""Checks on what a user hands to an estimator."""

import math
from collections.abc import Callable
from functools import wraps
from numbers import Real
from typing import Any, TypeVar, cast

import jax
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

_MAX_DENSE = 2**28  # numbers in a sparse X that is made dense: 2 GB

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


def training_data(estimator: BaseEstimator, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    X, y = validate_data(estimator, X, y, accept_sparse="csr", dtype=np.float64)
    check_classification_targets(y)
    return _dense(X), y


def new_rows(estimator: BaseEstimator, X: Any) -> np.ndarray:
    return _dense(validate_data(estimator, X, accept_sparse="csr", dtype=np.float64, reset=False))


def row_weights(sample_weight: Any, n: int) -> np.ndarray:
    given = 1.0 if sample_weight is None else sample_weight
    given = np.full(n, given) if isinstance(given, Real) else given
    weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (n,):
        raise ValueError(f"sample_weight must have shape {(n,)}, one per row, got {weights.shape}.")
    if (weights < 0).any():
        raise ValueError("sample_weight holds a negative weight; weights must be zero or more.")
    if not weights.any():
        raise ValueError("Every sample weight is zero, so there is nothing to fit.")
    return weights


def check_two_classes(labels: np.ndarray, weights: np.ndarray) -> None:
    found = len(np.unique(labels[weights > 0]))
    if found < 2:
        raise ValueError(f"A classifier needs 2 classes with weight above zero, got {found} class.")


def _dense(X: Any) -> np.ndarray:
    if not sparse.issparse(X):
        return X
    if math.prod(X.shape) > _MAX_DENSE:
        raise ValueError(
            f"A sparse X is made dense, and its shape {X.shape} is past the limit of "
            f"{_MAX_DENSE:,} entries. Reduce its columns first, for example with TruncatedSVD."
        )
    return X.toarray()
