"""Capturing a kernel: giving it the closures of `subclassing.py`, for the length of one fit."""

from copy import copy
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxsvm.kernels.base import Composite, Kernel
from jaxsvm.kernels.columns import OnView
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import Rows, cast, count, float_dtype
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.kernels.subclassing import Closure, user_methods
from jaxsvm.kernels.wrappers import Prepared, Transformed, is_users
from jaxsvm.runtime.settings import own_settings, standard_numerics


@standard_numerics()
def captured(kernel: Kernel, rows: Rows) -> Kernel:
    """Return the kernel, holding what its code reads at this moment when given rows like these."""
    if not is_users(kernel):
        return kernel
    # A trace of any other length would make the estimators compile for each number of rows.
    n = count(rows) if holds_precomputed(kernel) else 2
    if isinstance(rows, SparseRows) or sparse.issparse(rows):
        width = rows.width if isinstance(rows, SparseRows) else rows.shape[1]
        return _captured(kernel, jax.ShapeDtypeStruct((n, width), float_dtype(rows)))
    return _captured(kernel, _with_length(rows, n))


def captured_on_host(kernel: Kernel, rows: Rows) -> Kernel:
    """Capture the kernel for an estimator, which computes in float64 and holds NumPy arrays."""
    if not is_users(kernel):
        return kernel
    with own_settings():
        return jax.device_get(captured(kernel, rows))


def captured_once(kernel: Kernel, rows: Rows) -> Kernel:
    """Capture the kernel unless that has been done, as when a loaded model first predicts."""
    if not _lacks_closures(kernel):
        return kernel
    if not hasattr(kernel, "_captured"):
        object.__setattr__(kernel, "_captured", captured_on_host(kernel, rows))
    return as_captured(kernel)


def as_given(kernel: Kernel) -> Kernel:
    """Return a captured kernel as the user built it, with only its own fields for leaves."""
    if not is_users(kernel) or _lacks_closures(kernel):
        return kernel
    plain = kernel._without_closures()
    object.__setattr__(plain, "_captured", kernel)
    return plain


def as_captured(kernel: Kernel) -> Kernel:
    """Undo `as_given`."""
    return getattr(kernel, "_captured", kernel)


def _captured(kernel: Kernel, rows: Rows) -> Kernel:
    if not is_users(kernel) or isinstance(kernel, Prepared):
        return kernel
    closures: dict[str, Closure] = {}
    if isinstance(kernel, Transformed):
        kernel, closures["fn"] = _traced_map(kernel, rows)
        features = _with_length(closures["fn"].trace.outputs, count(rows), axes=0)
        (inner, arrays), layout = kernel._flatten()
        kernel = kernel._unflatten(layout, (_captured(inner, features), arrays))
    else:
        kernel = copy(kernel)
        seen = (
            jax.eval_shape(lambda X: kernel._view(X), rows) if isinstance(kernel, OnView) else rows
        )
        for name, part in vars(kernel).items() if isinstance(kernel, Composite) else ():
            vars(kernel)[name] = _captured(part, seen)
    return kernel._holding(closures | _traced_methods(kernel, rows))


def _traced_map(kernel: Transformed, rows: Rows) -> tuple[Transformed, Closure]:
    """Trace `fn`. If it needs the values of the Python floats in `params`, they become static."""
    dtype, row = float_dtype(rows), jax.tree.map(lambda a: np.empty(a.shape[1:], a.dtype), rows)

    def traced(kernel: Transformed) -> tuple[Transformed, Closure]:
        return kernel, Closure.of(partial(kernel._mapped, dtype), *kernel._arguments(dtype, row))

    try:
        return traced(kernel)
    except jax.errors.JAXTypeError:
        children, layout = kernel._split(traces_floats=False)
        return traced(kernel._unflatten(layout, children))


def _traced_methods(kernel: Kernel, rows: Rows) -> dict[str, Closure]:
    """Trace each method of the user's own that a fit calls."""
    if not (methods := user_methods(type(kernel))):
        return {}
    plain, closures = cast(kernel._without_closures(), float_dtype(rows)), {}
    if "prepare" in methods:
        closures["prepare"] = Closure.of(methods["prepare"], plain, rows)
        rows = closures["prepare"].trace.outputs
    elif type(kernel).prepare is not Kernel.prepare:
        rows = jax.eval_shape(lambda rows: plain.prepare(rows), rows)
    arguments = dict(gram=(rows, rows), diagonal=(rows,))
    if not methods.keys() >= arguments.keys():
        arguments["pair"] = _one_of(rows), _one_of(rows)
    for name in methods.keys() & arguments.keys():
        closures[name] = Closure.of(methods[name], plain, *arguments[name])
    return closures


def _lacks_closures(kernel: Kernel) -> bool:
    needs_them = isinstance(kernel, Transformed) or user_methods(type(kernel))
    parts = kernel._parts() if isinstance(kernel, Composite) else []
    return bool(needs_them and not kernel._held()) or any(map(_lacks_closures, parts))


def _with_length(rows: Any, n: int, axes: int = 1) -> Any:
    """Return the shapes of the rows, with the length n in place of their first `axes` axes."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((n, *np.shape(a)[axes:]), a.dtype), rows)


def _one_of(rows: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)
