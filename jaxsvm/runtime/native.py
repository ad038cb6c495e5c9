"""Loops of many small operations, compiled as a C compiler would."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxsvm.runtime.arrays import Values

T = TypeVar("T")


def native_loop(going: Callable[[T], Values], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` as one function for a CPU, where launching each operation would be slow.

    From JAX 0.12 on, XLA gives such a loop this mark by itself. It aborts on a marked loop that
    sorts, is under `vmap`, or closes over an array that it has no use for.
    """
    if jax.__version_info__ >= (0, 12):
        return lax.while_loop(going, step, state)
    loop = jax.make_jaxpr(partial(lax.while_loop, going, step))(state)
    leaves, structure = jax.tree.flatten(state)
    # XLA would copy a constant argument into the loop, and so leave that argument without a use.
    closed_over, leaves = lax.optimization_barrier((loop.consts, leaves))
    last = jax.jit(partial(jax.core.eval_jaxpr, loop.jaxpr))(closed_over, *leaves)
    marked = set_xla_metadata(last, xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(structure, marked)
