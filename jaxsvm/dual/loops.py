"""SMO's loop in the form that suits each kind of device."""

from collections.abc import Callable
from functools import partial

import jax
from jax import Array, lax

from jaxsvm.dual import pallas
from jaxsvm.dual.smo import UNROLLED, Block, Operations, T, descend
from jaxsvm.runtime.devices import cpu
from jaxsvm.runtime.native import native_loop

_BURST = 32  # A burst is so many sweeps in a row, with no test of the condition between them.


class _Native(Operations):
    def repeat(self, going: Callable[[T], Array], sweep: Callable[[T], T], state: T) -> T:
        return native_loop(going, sweep, state)


class _InBursts(Operations):
    """An accelerator waits for the host to test a loop's condition, unless the count is fixed."""

    def repeat(self, going: Callable[[T], Array], sweep: Callable[[T], T], state: T) -> T:
        burst = partial(lax.fori_loop, 0, _BURST, lambda _, state: sweep(state))
        return lax.while_loop(going, burst, state)


on_cpu = partial(descend, _Native())
in_bursts = partial(descend, _InBursts())


def on_any_device(block: Block, *start: Array) -> tuple[Array, Array, Array]:
    """`smo.descend`. The form is chosen when the program is compiled for its data's device."""
    if jax.default_backend() == "cpu":
        # Each form takes time to trace.
        return on_cpu(block, *start)
    one_launch = len(block.members) <= UNROLLED and pallas.is_supported()
    cuda = pallas.descend_in_one_launch if one_launch else in_bursts
    return lax.platform_dependent(block, *start, cpu=on_cpu, cuda=cuda, default=in_bursts)


def for_estimators(block: Block, *start: Array) -> tuple[Array, Array, Array]:
    """The form for `cpu()`, which is an accelerator if JAX has been told to leave the CPU out."""
    return (on_cpu if cpu().platform == "cpu" else on_any_device)(block, *start)
