"""Which device runs what."""

from typing import Any

import jax


def default_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def cpu() -> Any:
    """Where the estimators run loops of short steps, for each of which a GPU would wait.

    It is the default device if JAX has been told to leave the CPU out.
    """
    if "cpu" not in (getattr(jax.config, "jax_platforms", None) or "cpu"):
        return default_device()
    return jax.local_devices(backend="cpu")[0]


def float64_device() -> Any:
    """The default device, or the CPU in place of one without float64, such as Metal or a TPU."""
    device = default_device()
    return device if device.platform in ("cpu", "gpu") else cpu()
