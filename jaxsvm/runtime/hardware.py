"""The sizes that suit the device on which a program is about to be compiled."""

from typing import Any, NamedTuple

import jax

_MEMORY_SHARE = 0.25  # of an accelerator's, since a cache is briefly there twice


class Hardware(NamedTuple):
    tile: int  # rows that the solver evaluates together
    chunk: int  # and columns
    square: int  # rows and columns that any other product evaluates together
    is_cpu: bool
    memory: float = float("inf")  # the MB to which `cache_size` is cut


# A processor wants tiles that stay in its cache, and an accelerator wants few launches.
CPU = Hardware(tile=2048, chunk=128, square=256, is_cpu=True)
ACCELERATOR = Hardware(tile=32768, chunk=1024, square=4096, is_cpu=False)


def current() -> Hardware:
    device = default_device()
    if device.platform == "cpu":
        return CPU
    limit = (device.memory_stats() or {}).get("bytes_limit", float("inf"))
    return ACCELERATOR._replace(memory=_MEMORY_SHARE * limit / 2**20)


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
