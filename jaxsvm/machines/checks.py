"""Checks on the arguments of the `fit_*` functions.

A bad value that is known raises an error. A traced one cannot, so it gives a failed status instead.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.kernels import Kernel
from jaxsvm.kernels.parameters import fields
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import Rounded, Rows
from jaxsvm.kernels.subclassing import is_user_class
from jaxsvm.kernels.wrappers import is_users

Range = tuple[str, Callable[[np.ndarray], np.ndarray]]  # A description, and a test that NaN fails.

# A rounding error matters if it is past this size, and past this share of its column's deviation.
_LEAST_ERROR, _LOST = 1e-3, 1e-2

_ASYMMETRY = 1e-2  # As a share of the range of K, more than a network in 16 bits would give.

_NOT_NEGATIVE: Range = "finite and 0 or more", lambda v: (v >= 0) & (v < np.inf)
_RANGES: dict[str, Range] = dict(
    C=("0 or more", lambda v: v >= 0),
    nu=("from 0 to 1", lambda v: (v >= 0) & (v <= 1)),
    quantile=("strictly between 0 and 1", lambda v: (v > 0) & (v < 1)),
    y=("finite", np.isfinite),
)


def is_known(values: Any) -> bool:
    """Tell whether NumPy can read the values: none is traced or partly held by another process."""
    return not any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True)
        for leaf in jax.tree.leaves(values)
    )


def known(values: Any) -> np.ndarray | None:
    """Return the values in NumPy, or None if NumPy cannot read them."""
    return np.asarray(jax.device_get(values)) if is_known(values) else None


def kept_rows(sample_weight: Any, n: int) -> np.ndarray:
    """Mark the rows that are known to have weight. Any other row may hold anything."""
    if sample_weight is None:
        return np.ones(n, bool)
    check_range("sample_weight", sample_weight)
    weights = known(sample_weight)
    return np.zeros(n, bool) if weights is None else np.broadcast_to(weights != 0, n)


def check_range(name: str, values: Any, kept: np.ndarray | None = None) -> None:
    """Refuse a number that is out of range, or a vector with one at a `kept` row."""
    if (numbers := known(values)) is None:
        return
    words, holds = _RANGES.get(name, _NOT_NEGATIVE)
    numbers = numbers[kept] if numbers.ndim and kept is not None else numbers.ravel()
    if len(wrong := numbers[~holds(numbers)]):
        raise ValueError(f"{name} must be {words}, got {wrong[0]}.")


def check_kernel(kernel: Kernel) -> None:
    for path, value in _positive_leaves(kernel):
        check_range(f"The kernel's {path}", value)


def may_be_asymmetric(kernel: Kernel) -> bool:
    """Tell whether the kernel has a user's own formula or matrix."""
    parts = kernel, *(field.value for field in fields(kernel) if isinstance(field.value, Kernel))
    return holds_precomputed(kernel) or any(is_user_class(type(part)) for part in parts)


def check_symmetric(gram: np.ndarray) -> None:
    """Refuse a sample of K that is not symmetric, on which the solver would go round in circles."""
    with np.errstate(all="ignore"):
        errors, limit = abs(gram - gram.T), _ASYMMETRY * np.ptp(gram) + 1e-5 * abs(gram).max()
    if errors.max() > limit:
        a, b = np.unravel_index(errors.argmax(), errors.shape)
        raise ValueError(
            f"The kernel is not symmetric: for two of the rows, k(a, b) is {gram[a, b]:.6g} and "
            f"k(b, a) is {gram[b, a]:.6g}. Use their mean, which for a matrix is (K + K.T) / 2."
        )


def weights_under(kernel: Kernel, weights: Array) -> Array:
    """Make the weights NaN if the kernel has a negative field, as `check_kernel` for tracers.

    With such a field the QP need not be convex, and the solver would stop at a false optimum.
    """
    negative = jnp.array([jnp.any(value < 0) for _, value in _positive_leaves(kernel)], bool)
    return jnp.where(negative.any(), jnp.nan, weights)


def check_rows(kernel: Kernel, rows: Rows, kept: np.ndarray | bool = True) -> None:
    """Refuse NaN and infinity in the `kept` rows, unless the user's own code may read them."""
    if is_users(kernel):
        return
    for leaf in jax.tree.leaves(rows):
        if (values := known(leaf)) is None or (finite := np.isfinite(values)).all():
            continue
        if len(wrong := np.flatnonzero(kept & ~finite.reshape(len(finite), -1).all(1))):
            raise ValueError(
                f"X holds NaN or infinity (as {values.dtype}) in row {wrong[0]}. Impute or drop "
                "such values."
            )


def check_digits(X: Any, rows: Rows) -> None:
    """Refuse X if rounding to the float32 `rows` merges its values, as happens to timestamps."""
    if (remainder := Rounded.of(X, rows).remainder) is None:
        return
    errors = abs(remainder).max(0, initial=0)
    if errors.max(initial=0) <= _LEAST_ERROR:
        return
    spreads = np.ma.filled(np.ma.masked_invalid(np.asarray(X)).std(0), 0)
    lost = (errors > _LEAST_ERROR) & (errors > _LOST * spreads) & (spreads > 0)
    if lost.any():
        raise ValueError(
            f"Column {lost.argmax()} of X varies too little for its size, so float32 would round "
            'its values together. Centre it, or call jax.config.update("jax_enable_x64", True).'
        )


def check_two_classes(y: Any, kept: np.ndarray) -> None:
    if (labels := known(y)) is None:
        return
    labels = np.unique(labels[kept])
    if max((labels > 0).sum(), (labels <= 0).sum()) > 1:
        raise ValueError(
            f"y must hold one label above 0 and one that is not, such as ±1 or 0 and 1, got "
            f"{len(labels)} labels from {labels[0]:g} to {labels[-1]:g}. For more classes use "
            "fit_multiclass, and for real targets fit_svr."
        )


def has_two_classes(y: Array, weights: Array) -> Array:
    """Tell whether y has at most one label on each side of 0, as a traced `check_two_classes`."""
    sides = jnp.stack([y > 0, y <= 0]) & (weights != 0)
    highest = jnp.where(sides, y, -jnp.inf).max(1, keepdims=True)
    return ~(sides & (y < highest)).any()


def check_classes(y: Any, n_classes: int, kept: np.ndarray) -> None:
    labels = known(y)
    if labels is not None and len(wrong := np.setdiff1d(labels[kept], np.arange(n_classes))):
        raise ValueError(f"y must hold the labels 0 to {n_classes - 1}, got {wrong[0]:g}.")


def _positive_leaves(kernel: Kernel) -> list[tuple[str, Any]]:
    positive = (field for field in fields(kernel) if field.positive)
    return [(field.path, leaf) for field in positive for leaf in jax.tree.leaves(field.value)]
