"""The compiled programs that evaluate a kernel for the host, one tile of fixed shape at a time."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.kernels.base import Kernel
from jaxsvm.kernels.product import chunked_sums, weighted_sums
from jaxsvm.kernels.rows import Rows, float_dtype, take
from jaxsvm.runtime import hardware
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.devices import default_device
from jaxsvm.runtime.ordering import pieces
from jaxsvm.runtime.settings import own_settings

P = ParamSpec("P")
T = TypeVar("T")

_COMPILER_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # A GPU takes its products from cuBLAS. Trying out other kernels would take longer than a fit.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}


def program(
    function: Callable[P, T], device: Callable[[], jax.Device] = default_device, **options: object
) -> Callable[P, T]:
    """Compile a function that the host calls, under the estimators' settings."""
    compiled = bounded_jit(function, compiler_options=_COMPILER_OPTIONS | options)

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
def gram_at(kernel: Kernel, A: Rows, a: Values, B: Rows, b: Values) -> Array:
    """K(A[a], B[b])."""
    return kernel.gram(take(A, a), take(B, b)).astype(float_dtype(A))


@program
def tile_product(
    kernel: Kernel, A: Rows, a: Values, n_a: int, B: Rows, b: Values, weights: Values, n_b: int
) -> Array:
    """K(A[a], B[b]) @ weights, without storing K. The weights are (chunks, size).

    The counts are values and not shapes, so the padding past them costs little and compiles
    nothing. The rows are taken in parts that stay in the cache of the one core that works on them.
    """
    size, used = hardware.current().square, pieces(n_b, weights.shape[1])
    chunks, parts = take(B, b.reshape(weights.shape)), a.reshape(-1, size)

    def fill(p: Array, sums: Array) -> Array:
        return sums.at[p].set(chunked_sums(kernel, take(A, parts[p]), chunks, weights, used))

    return lax.fori_loop(0, pieces(n_a, size), fill, jnp.zeros(parts.shape, weights.dtype)).ravel()


@program
def product_at(kernel: Kernel, A: Rows, a: Values, B: Rows, b: Values, weights: Values) -> Array:
    """weights @ K(B[b], A[a]), widened to float64.

    This is the form for an accelerator, which would wait for the host at each turn of a loop.
    """
    return weighted_sums(kernel.gram(take(A, a), take(B, b)), weights.T).T.astype(float)
