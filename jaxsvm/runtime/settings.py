"""The JAX settings under which the package computes, whatever its caller has set."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import jax

from jaxsvm.runtime.devices import float64_device


@contextmanager
def standard_numerics() -> Iterator[None]:
    """NumPy's broadcasting and JAX's standard casts, which a caller may forbid in its own code.

    Matrix products get all of float32's digits, also those in a user's kernel, where an accelerator
    would keep 10 bits. It decorates the functions through which a caller enters the package, and
    the rules that JAX calls later to differentiate or to batch them.
    """
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
    ):
        yield


@contextmanager
def own_settings() -> Iterator[None]:
    """Float64, and no mesh from `jax.set_mesh`, since an estimator places its arrays itself.

    An estimator enters this wherever it runs JAX, and nowhere else.
    """
    if forked():
        raise RuntimeError(
            "This process was forked from one that had already run JAX, whose threads do not "
            "survive a fork, so this call would hang. Fit or load the model after the fork, or "
            "start workers with the 'spawn' or 'forkserver' method. Models with a built-in vector "
            "kernel can still predict here."
        )
    _first_user()
    # `set_mesh` cannot be called while JAX traces, so it is called only where there is need.
    unset = jax.sharding.get_abstract_mesh().empty
    with (
        jax.enable_x64(True),
        jax.default_device(float64_device()),
        nullcontext() if unset else jax.set_mesh(None),
        standard_numerics(),
        # The solver uses infinities on purpose, and an estimator moves its arrays itself.
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield


def forked() -> bool:
    """Whether this package has run JAX in a process of which this one is a fork."""
    return _first_user.cache_info().currsize > 0 and _first_user() != os.getpid()


@cache
def _first_user() -> int:
    return os.getpid()
