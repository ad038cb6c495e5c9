"""The devices on which programs run, and the tile sizes and memory limit that suit each kind."""

from typing import Any, NamedTuple

import jax

_MEMORY_SHARE = 0.25  # The cache's share of an accelerator's memory, where it briefly exists twice.


class Hardware(NamedTuple):
    tile: int  # The rows of K that the solver evaluates together.
    chunk: int  # The columns of K that the solver evaluates together.
    square: int  # The rows and the columns that any other product evaluates together.
    is_cpu: bool
    memory: float = float("inf")  # The upper limit on `cache_size`, in MB.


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
    """Return the CPU, where the estimators run loops of short steps that would stall a GPU.

    If JAX is set to exclude the CPU, return the default device.
    """
    if "cpu" not in (getattr(jax.config, "jax_platforms", None) or "cpu"):
        return default_device()
    return jax.local_devices(backend="cpu")[0]


def float64_device() -> Any:
    """Return the default device, or the CPU if that device lacks float64, as Metal and TPUs do."""
    device = default_device()
    return device if device.platform in ("cpu", "gpu") else cpu()
