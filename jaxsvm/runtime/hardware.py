"""The sizes that suit the device on which a program is about to be compiled."""

from typing import NamedTuple

from jaxsvm.runtime.devices import default_device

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
