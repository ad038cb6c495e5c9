"""The compiled programs that evaluate a kernel for the host, one tile of fixed shape at a time."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.kernels import hardware
from jaxsvm.kernels.base import Kernel
from jaxsvm.kernels.ordering import pieces
from jaxsvm.kernels.product import chunked_sums
from jaxsvm.kernels.rows import Rows, count, float_dtype, take
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.devices import default_device
from jaxsvm.runtime.settings import own_settings

P = ParamSpec("P")
T = TypeVar("T")


def program(
    function: Callable[P, T], device: Callable[[], jax.Device] = default_device
) -> Callable[P, T]:
    """Compile a function that the host calls, under the estimators' settings."""
    compiled = jax.jit(function)

    @wraps(function)
    def called(*args: P.args, **kwargs: P.kwargs) -> T:
        with own_settings(), jax.default_device(device()):
            return compiled(*args, **kwargs)

    return called


@program
def prepare(kernel: Kernel, rows: Rows) -> Rows:
    return kernel.prepare(rows)


@program
def diagonal(kernel: Kernel, rows: Rows) -> Array:
    return kernel.diagonal(rows)


@program
def gram(kernel: Kernel, A: Rows, B: Rows) -> Array:
    return kernel.gram(A, B).astype(float_dtype(A))


@program
def place(tree: T) -> T:
    """The arrays on the device. A compiled call gets them there sooner than `device_put` does."""
    return tree


@program
def tile_product(
    tile: Rows, n_rows: int, kernel: Kernel, columns: Rows, weights: Values, n_columns: int
) -> Array:
    """K(tile, columns) @ weights, without storing K. The weights are (chunks, size).

    The counts are values and not shapes, so the padding past them costs little and compiles
    nothing. The tile is taken in parts that stay in the cache of the one core that works on it.
    """
    size, used = hardware.current().square, pieces(n_columns, weights.shape[1])
    chunks = jax.tree.map(lambda leaf: leaf.reshape(*weights.shape, *leaf.shape[1:]), columns)
    parts = jax.tree.map(lambda leaf: leaf.reshape(-1, size, *leaf.shape[1:]), tile)

    def fill(p: Array, sums: Array) -> Array:
        return sums.at[p].set(chunked_sums(kernel, take(parts, p), chunks, weights, used))

    sums = jnp.zeros((count(parts), size), weights.dtype)
    return lax.fori_loop(0, pieces(n_rows, size), fill, sums).ravel()
