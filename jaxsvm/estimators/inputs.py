"""Checks on what a user hands to an estimator."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import islice
from numbers import Integral, Real
from typing import Any, TypeVar, cast

import jax
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import check_array, check_consistent_length, check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsvm.kernels.columns import are_dicts, is_dict
from jaxsvm.kernels.matrix import Matrix, is_sparse

_MAX_DENSE = 2**28  # The most numbers in a dense array that is made from X, which is 2 GB.
_NARROW = 32  # Sparse rows are made dense up to this many columns for each stored entry.
_SHORT_ROW, _SMALL = 1024, 2**25  # And up to this many columns, if that takes at most 256 MB.
_FEWER_COLUMNS = (
    "This kernel takes dense rows. Reduce the columns first, for example with TruncatedSVD, or use "
    "a linear estimator."
)
_FOR_TEXTS = (
    "Choose kernel=kernels.Spectrum() or kernels.Subsequence() for strings, or "
    "kernels.SubsetTree() for trees, or put a TfidfVectorizer first."
)
_FOR_TABLES = "Put a OneHotEncoder first, or use AutoSVC or AutoSVR, which take categories."
_FOR_DICTS = (
    "Rows that are dicts need a dual estimator with a kernel that reads them, such as "
    "kernels.OnColumns. Or put a DictVectorizer first, or use AutoSVC or AutoSVR."
)
# The function that does each estimator's work, and that JAX can trace.
_FUNCTIONS = {
    **dict.fromkeys(("SVC", "LocalSVC"), "fit_svc or fit_multiclass"),
    **dict.fromkeys(("SVR", "LocalSVR"), "fit_svr"),
    **dict.fromkeys(("LinearSVC", "LinearSVR", "PrimalEstimator"), "fit_primal"),
    "NuSVC": "fit_nu_svc",
    "NuSVR": "fit_nu_svr",
    "OneClassSVM": "fit_one_class",
    "SVDD": "fit_svdd",
    "QuantileSVR": "fit_quantile",
    "FormulationEstimator": "fit_dual",
    "GradientSearchCV": "tuning.cv_loss and tuning.descend",
}

Fit = TypeVar("Fit", bound=Callable[..., Any])


def fit_method(fit: Fit) -> Fit:
    """Leave the earlier model whole if a fit fails or is interrupted."""

    @wraps(fit)
    def guarded(self: BaseEstimator, *args: Any, **kwargs: Any) -> Any:
        earlier = dict(vars(self))
        try:
            # A fit checks its own results for NaN and overflow, and names the cause.
            with np.errstate(all="ignore"):
                return fit(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = earlier
            refuse_tracers(self, args, kwargs, [*earlier.values()])
            raise

    return cast(Fit, guarded)


def refuse_tracers(estimator: BaseEstimator, *arguments: Any) -> None:
    """Name the function to use, if an estimator is called under `jit`, `grad` or `vmap`."""
    if _is_traced(arguments):
        names = [kind.__name__ for kind in type(estimator).__mro__]
        function = next((_FUNCTIONS[name] for name in names if name in _FUNCTIONS), None)
        raise TypeError(
            f"{names[0]} runs on the host, so it cannot be called under jax.jit, grad or vmap. "
            + (f"Fit with jaxsvm.{function} instead. " if function else "")
            + "A fitted kernel SVM's machine_ can be traced."
        ) from None


def _is_traced(value: Any) -> bool:
    """Look for a tracer in arrays, parameters and kernels. Of a list, only the start is read."""
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return any(map(_is_traced, islice(parts, 64)))
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def number(
    name: str, value: Any, *, minimum: float = 0, strict: bool = True, inf: bool = False
) -> float:
    """Check that a parameter is above `minimum`, or at it unless `strict`, and return it.

    It must be finite, unless `inf` is set.
    """
    value = np.asarray(value)[()] if isinstance(value, jax.Array | np.ndarray) else value
    check_scalar(
        value, name, Real, min_val=minimum, include_boundaries="neither" if strict else "left"
    )
    if math.isnan(value) or (math.isinf(value) and not inf):
        raise ValueError(f"{name} == {value}, must be finite.")
    return float(value)


def time_limit(max_time: Any) -> float:
    """Check `max_time`, and return it in seconds, which are infinite for None."""
    return np.inf if max_time is None else number("max_time", max_time, inf=True)


def count(name: str, value: Any, *, minimum: int = 1) -> int:
    """Check that a parameter is an integer of at least `minimum`, and return it."""
    return int(check_scalar(value, name, Integral, min_val=minimum))


def share(name: str, value: Any) -> float:
    """Check that a parameter is above 0 and at most 1, and return it."""
    if number(name, value) > 1:
        raise ValueError(f"{name} == {value}, must be at most 1.")
    return float(value)


def choice(name: str, value: Any, options: tuple[Any, ...]) -> Any:
    """Check that a parameter is one of the `options`, and return it."""
    if not isinstance(value, Hashable) or value not in options:
        raise ValueError(f"{name} must be one of {options}, got {value!r}.")
    return value


def training_data(
    estimator: BaseEstimator,
    X: Any,
    y: Any,
    *,
    reset: bool = True,
    allow_nd: bool = False,
    finite: bool = True,
) -> tuple[Matrix, np.ndarray]:
    """Check X and y, and return float64 rows, dense or CSR, with labels or float64 targets."""
    if is_plain(X, 2) and is_plain(y, 1, "biuU") and len(X) == len(y):
        validate_data(estimator, X, y, reset=reset, skip_check_array=True)
        return X, targets(estimator, y)
    with _explaining_text(X):
        options = dict(reset=reset, allow_nd=allow_nd, ensure_all_finite=finite)
        X, y = validate_data(estimator, X, y, accept_sparse="csr", dtype=np.float64, **options)
    return _canonical(X), targets(estimator, y)


def is_plain(values: Any, ndim: int, kinds: str = "") -> bool:
    """Tell whether this is a nonempty NumPy array of finite float64, or of one of these `kinds`.

    `check_array` would return such an array as it is, and takes as long as a small fit to do so.
    """
    if type(values) is not np.ndarray or values.ndim != ndim or not values.size:
        return False
    return values.dtype.kind in kinds or (values.dtype == float and bool(np.isfinite(values).all()))


@contextmanager
def _explaining_text(X: Any) -> Iterator[None]:
    """Add a remedy to NumPy's errors about strings and dicts in X."""
    if are_dicts(X):
        raise ValueError(_FOR_DICTS)
    try:
        yield
    except ValueError as error:
        if "could not convert string" not in str(error):
            raise
        remedy = _FOR_TEXTS if len(shape_of(X)) < 2 else _FOR_TABLES
        raise ValueError(
            f"X holds text ({error}), and this model takes numbers. {remedy}"
        ) from None


def _canonical(X: Any) -> Matrix:
    """Merge the duplicate entries of a sparse matrix."""
    if sparse.issparse(X) and not X.has_canonical_format:
        # SciPy would otherwise tidy the caller's own buffers.
        X = X.copy()
        X.sum_duplicates()
    return X


def training_objects(
    estimator: BaseEstimator, X: np.ndarray, y: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Check y against a vector of checked objects, and return those with labels or targets."""
    y = validate_data(estimator, y=y)
    check_consistent_length(X, y)
    vars(estimator).pop("n_features_in_", None)
    return X, targets(estimator, y)


def targets(estimator: BaseEstimator, y: np.ndarray) -> np.ndarray:
    """Check a classifier's labels, or convert a regressor's targets to float64."""
    if not is_classifier(estimator):
        return _floats("y", y)
    # scikit-learn takes any integers or strings, but warns if over half of them are distinct.
    if not (is_plain(y, 1, "biuU") and y.dtype != float and 2 * len(np.unique(y)) <= len(y)):
        check_classification_targets(y)
    return y


def _floats(name: str, values: Any) -> np.ndarray:
    if is_plain(values, 1):
        return values
    return check_array(values, ensure_2d=False, dtype=np.float64, input_name=name)


def rounding(X: Any) -> float:
    """Return the relative error of the user's numbers, which stays when they become float64."""
    kinds = np.float64, np.float32
    return float(np.finfo(check_array(X, dtype=kinds, accept_sparse="csr").dtype).eps)


def shape_of(X: Any) -> tuple[int, ...]:
    """Return the shape of rows that are not checked yet. Ragged rows have only a length."""
    if is_dict(X):
        return shape_of(next(iter(X.values()), None))[:1]
    return X.shape if hasattr(X, "shape") else _as_objects(X).shape


def _as_objects(X: Any) -> np.ndarray:
    try:
        return np.array(X, dtype=object)
    except ValueError:  # NumPy refuses arrays that differ only in their later axes.
        return np.fromiter(X, object)


def new_rows(
    estimator: BaseEstimator, X: Any, *, allow_nd: bool = False, finite: bool = True
) -> Matrix:
    """Check rows to predict against the fit, and return them as float64, dense or CSR."""
    check_is_fitted(estimator)
    refuse_tracers(estimator, X)
    with _explaining_text(X):
        options = dict(reset=False, allow_nd=allow_nd, ensure_all_finite=finite)
        X = validate_data(estimator, X, accept_sparse="csr", dtype=np.float64, **options)
    return _canonical(X)


def row_weights(sample_weight: Any, n: int, *, may_be_empty: bool = False) -> np.ndarray:
    """Check `sample_weight`, and return a float64 weight for each of n rows."""
    given = 1.0 if sample_weight is None else sample_weight
    weights = _floats("sample_weight", np.full(n, given) if isinstance(given, Real) else given)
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
    """Leave out the rows whose weight is 0."""
    kept = weights > 0
    return (X, y, weights) if kept.all() else (X[kept], y[kept], weights[kept])


def any_rows(X: Any) -> Any:
    """Pass rows on for a user's own function. Only lists of numbers change, into an array."""
    if hasattr(X, "shape"):
        return X.tocsr() if sparse.issparse(X) else X
    numbers = all(isinstance(item, Real) for item in _as_objects(X).flat)
    return np.array(X) if numbers else list(X)


def dense_if_narrow(X: Matrix) -> Matrix:
    """Make sparse rows dense if they are so narrow that dense products are quicker."""
    if not is_sparse(X):
        return X
    size = math.prod(X.shape)
    narrow = size <= _NARROW * X.nnz or (X.shape[1] <= _SHORT_ROW and size <= _SMALL)
    return X.toarray() if narrow and size <= _MAX_DENSE else sparse.csr_array(X)


def dense(X: Matrix) -> np.ndarray:
    """Make X dense, or raise if that would take too much memory."""
    if not is_sparse(X):
        return X
    check_dense_size(X.shape)
    return X.toarray()


def check_dense_size(shape: tuple[int, ...], remedy: str = _FEWER_COLUMNS) -> None:
    if math.prod(shape) > _MAX_DENSE:
        raise ValueError(
            f"A dense array of shape {shape} is past the limit of {_MAX_DENSE:,} entries. {remedy}"
        )
