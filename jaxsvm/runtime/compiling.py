"""`bounded_jit`: `jax.jit` for the package's own functions, whose programs cannot pile up.

JAX keeps each compiled program for as long as its function exists. A program holds up to a few
thousand memory mappings, and a Linux process crashes when it has more than `vm.max_map_count`,
which is 65,530 by default. So the package releases all of its own programs once there are too
many, and compiles again those that are still in use. It never touches a program of the caller's.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

import jax

P = ParamSpec("P")
T = TypeVar("T")

_CHECK_INTERVAL = 8  # The number of traces between two counts of the mappings.


@dataclass
class Programs:
    """The package's jitted functions, and the limits on what they may keep."""

    most_traces: int = 2048  # This also bounds the memory on systems that do not limit mappings.
    most_mappings: int = 65_530
    traces: int = 0  # Since the last release.
    others_mappings: int = 0  # Those that the last release left, which belong to other code.
    functions: WeakSet[Any] = field(default_factory=WeakSet)

    def count_trace(self) -> None:
        """Release the programs once half of the mappings that were free have been used."""
        self.traces += 1
        if self.traces % _CHECK_INTERVAL:
            return
        halfway = (self.others_mappings + self.most_mappings) / 2
        if self.traces >= self.most_traces or count_mappings() > halfway:
            self.release()

    def release(self) -> None:
        """Drop every program of the package, with the programs for its derivatives."""
        for function in list(self.functions):
            function.clear_cache()
        gc.collect()
        self.traces, self.others_mappings = 0, count_mappings()


PROGRAMS = Programs()


def bounded_jit(function: Callable[P, T], **options: Any) -> Callable[P, T]:
    """Return `jax.jit(function, **options)`, with its programs counted among the package's."""

    @wraps(function)
    def traced(*args: P.args, **kwargs: P.kwargs) -> T:
        PROGRAMS.count_trace()
        return function(*args, **kwargs)

    jitted = jax.jit(traced, **options)
    PROGRAMS.functions.add(jitted)
    return jitted


def count_mappings() -> int:
    """Count this process's memory mappings, or return 0 on a system that does not list them."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return 0
