"""Loops of many small operations, compiled as a C compiler would."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax.experimental.xla_metadata import set_xla_metadata

P = ParamSpec("P")
T = TypeVar("T")


def as_one_function(function: Callable[P, T]) -> Callable[P, T]:
    """Have XLA compile this into one function for a CPU, and not launch each operation by itself.

    Launching takes five times as long. XLA avoids it unasked only for loops that it finds small,
    and gives their calls the same mark.
    """
    jitted = jax.jit(function)

    def marked(*args: P.args, **kwargs: P.kwargs) -> T:
        found = jitted(*args, **kwargs)
        return set_xla_metadata(found, xla_cpu_small_call="true", inlineable="false")

    return marked
