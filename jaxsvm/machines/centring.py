"""Moving the rows to the origin, which saves digits where it leaves the model unchanged."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.dual.layout import Layout
from jaxsvm.kernels import Kernel, Linear
from jaxsvm.kernels.rows import (
    SAMPLE,
    Rounded,
    Rows,
    bulk_origin,
    count,
    even_sample,
    float_dtype,
    take,
)
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.settings import standard_numerics


def is_movable(kernel: Kernel, moves_with_rows: bool = True) -> bool:
    """Tell whether a shift of all rows leaves the model unchanged."""
    return kernel.shift_invariant or (type(kernel) is Linear and moves_with_rows)


def origin_of(
    kernel: Kernel, rows: Rows, sample: Values, moves_with_rows: bool = True
) -> Values | None:
    """Choose a point among the rows at `sample`, if moving it to 0 leaves the model unchanged."""
    return _origin(rows, sample) if is_movable(kernel, moves_with_rows) else None


def _origin(rows: Rows, sample: Values) -> Values | None:
    if not isinstance(rows, jax.Array | np.ndarray):
        return None
    return bulk_origin(rows.astype(float_dtype(rows)) if rows.dtype.kind != "f" else rows, sample)


def traced_sample(weights: Array, layout: Layout) -> Array:
    """Pick indices evenly among the rows with weight, as `even_sample` does, in compiled code."""
    live = layout.by_shard(layout.shard.cumsum, 0, 0)(weights > 0)
    ranks = jnp.linspace(1, live.max(), SAMPLE).astype(live.dtype)
    return jnp.searchsorted(live, ranks, method="compare_all")


def centred(
    kernel: Kernel,
    given: Rounded,
    weights: Array | None,
    layout: Layout,
    moves_with_rows: bool = True,
) -> tuple[Rows, Array | None]:
    """Return the rows to solve with, and the origin that has been subtracted from them.

    `weights` may be None if no row has a weight of 0, which leaves less to compile.
    """
    return _centred(is_movable(kernel, moves_with_rows), layout, given, lax.stop_gradient(weights))


@partial(bounded_jit, static_argnames="movable")
@standard_numerics()
def _centred(
    movable: bool, layout: Layout, given: Rounded, weights: Array | None
) -> tuple[Rows, Array | None]:
    sample: Values
    if weights is None:
        rows, sample = given.rows, even_sample(np.ones(count(given.rows)))
    else:
        rows = jax.tree.map(partial(_made_finite, weights), given.rows)
        sample = traced_sample(weights, layout)
    origin = _origin(lax.stop_gradient(rows), sample) if movable else None
    return given._replace(rows=rows).less(origin), origin


def _made_finite(weights: Array, values: Array) -> Array:
    """Replace NaN and infinity in the rows of weight 0 by the heaviest row's values."""
    removed = (weights == 0).reshape(-1, *[1] * (values.ndim - 1))
    return jnp.where(removed & ~jnp.isfinite(values), take(values, weights.argmax()[None]), values)
