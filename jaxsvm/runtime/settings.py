"""The JAX settings under which the package computes, whatever its caller has set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np

from jaxsvm.runtime.forks import refuse_if_forked
from jaxsvm.runtime.hardware import float64_device

if jax.__version_info__ >= (0, 8):
    enable_x64: Any = jax.enable_x64
else:
    from jax.experimental import enable_x64  # type: ignore[attr-defined, no-redef]

_STANDARD = (
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.default_matmul_precision, "highest"),
)
# The solver uses infinities on purpose, and an estimator moves its arrays itself.
_OWN = (jax.debug_nans, False), (jax.debug_infs, False)
_GUARDS = (
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_device,
    jax.transfer_guard_device_to_host,
)


@contextmanager
def standard_numerics() -> Iterator[None]:
    """Allow NumPy's broadcasting and JAX's standard casts, which a caller may have forbidden.

    Matrix products, including those in a user's kernel, get all of float32's digits, where an
    accelerator would keep 10 bits. This context decorates the functions through which a caller
    enters the package, and the rules that JAX calls later to differentiate or to batch them.
    """
    with _changed(*_STANDARD):
        yield


@contextmanager
def own_settings() -> Iterator[None]:
    """Enable float64 and leave any `jax.set_mesh`, since an estimator places its arrays itself.

    An estimator enters this wherever it runs JAX, and nowhere else.
    """
    refuse_if_forked()
    guards = ((guard, "allow") for guard in _GUARDS if guard.value)
    with _changed(*_STANDARD, *_OWN, *guards, (jax.default_device, float64_device())) as stack:
        if not jax.config.jax_enable_x64:  # type: ignore[attr-defined, unused-ignore]
            stack.enter_context(enable_x64(True))
        # `set_mesh` cannot be called while JAX traces, so it is called only where there is need.
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ())))
        yield


def _changed(*settings: tuple[Any, object]) -> ExitStack:
    """Enter only the settings that differ. Entering all would take as long as a compiled call."""
    stack = ExitStack()
    for setting, value in settings:
        if setting.value != value:
            stack.enter_context(setting(value))
    return stack
