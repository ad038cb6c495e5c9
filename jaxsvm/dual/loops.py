"""SMO's loop in the form that suits each kind of device.

A CPU runs the whole loop as one native function. On a GPU, XLA would launch several kernels for
each step, so a recent one runs the loop as a single Pallas kernel. Any other device takes the steps
in bursts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.dual.smo import Block, Operations, T, descend
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.compiling import native_loop
from jaxsvm.runtime.hardware import cpu

_BURST = 32  # The sweeps in a burst, between which the loop's condition is not tested.
_MOST_GROUPS = 2  # The most groups that each have their own copy of the step on an accelerator.
_THREADS = 128  # The GPU threads that share a block, which is padded to a multiple of this.


class _Native(Operations):
    def repeat(self, going: Callable[[T], Array], sweep: Callable[[T], T], state: T) -> T:
        return native_loop(going, sweep, state)


class _Unrolled(Operations):
    """The primitives for an accelerator, which would wait for the host at a loop or a branch."""

    def for_each(self, n: int, step: Callable[[Values, T], T], state: T) -> T:
        if n > _MOST_GROUPS:
            return super().for_each(n, step, state)
        return reduce(lambda state, k: step(k, state), range(n), state)

    def cond(self, holds: Values, if_so: Callable[[], T], if_not: Callable[[], T]) -> T:
        if isinstance(holds, bool):
            return if_so() if holds else if_not()
        return super().cond(holds, if_so, if_not)


class _InBursts(_Unrolled):
    """SMO in bursts of a fixed length, since an accelerator waits for the host at each test."""

    def repeat(self, going: Callable[[T], Array], sweep: Callable[[T], T], state: T) -> T:
        burst = partial(lax.fori_loop, 0, _BURST, lambda _, state: sweep(state))
        return lax.while_loop(going, burst, state)


on_cpu = partial(descend, _Native())
in_bursts = partial(descend, _InBursts())


def on_any_device(block: Block, *start: Array) -> tuple[Array, Array, Array]:
    """Run `smo.descend` in the form that suits the device for which it is being compiled."""
    if jax.default_backend() == "cpu":
        # Each form takes time to trace, so skip those that a CPU never needs.
        return on_cpu(block, *start)
    one_launch = len(block.members) <= _MOST_GROUPS and _runs_pallas()
    cuda = descend_in_one_launch if one_launch else in_bursts
    return lax.platform_dependent(block, *start, cpu=on_cpu, cuda=cuda, default=in_bursts)


def for_estimators(block: Block, *start: Array) -> tuple[Array, Array, Array]:
    """Run `smo.descend` on `cpu()`, which is an accelerator if JAX is set to exclude the CPU."""
    return (on_cpu if cpu().platform == "cpu" else on_any_device)(block, *start)


def _runs_pallas() -> bool:
    """Tell whether the GPU and JAX are as new as those on which the kernel is known to run."""
    major = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")[0]
    return major.isdigit() and int(major) >= 9 and jax.__version_info__ >= (0, 11)


@dataclass(frozen=True)
class _Masking(_Unrolled):
    """The primitives for Pallas. A vector spans many threads, so entries are reached by masks."""

    places: Array
    first_index = np.int32(0)

    def get(self, values: Array, i: Array) -> Array:
        return jnp.where(self.places == i, values, -jnp.inf).max()

    def set(self, values: Array, i: Array, new: Array) -> Array:
        return jnp.where(self.places == i, new, values)

    def argmax(self, values: Array) -> Array:
        return jnp.where(values == values.max(), self.places, len(values) - 1).min()


def descend_in_one_launch(
    block: Block, coef: Array, direction: Array, tol: Array, max_steps: Array, **options: Any
) -> tuple[Array, Array, Array]:
    """Run `smo.descend` inside a Pallas kernel. The options are those of `mosaic_gpu.kernel`."""
    # The import is local, since Pallas is slow to import and its interface still changes.
    from jax.experimental.pallas import mosaic_gpu

    def kernel(hessian: Any, *references: Any) -> None:
        *vectors, tol, max_steps, new_coef, new_direction, steps = references
        places, coef, direction, diagonal, lower, upper, *members = (part[...] for part in vectors)
        own = Block(hessian, diagonal, lower, upper, [group != 0 for group in members])
        found = descend(_Masking(places), own, coef, direction, tol[0], max_steps[0])
        new_coef[...], new_direction[...], steps[0] = found

    n, lacking = len(coef), -len(coef) % _THREADS
    block, coef, direction = jax.tree.map(
        lambda leaf: jnp.pad(leaf, (0, lacking)),
        (block._replace(members=list(block.members)), coef, direction),
    )
    hessian, *vectors, members = block
    places = jnp.arange(len(coef), dtype=jnp.int32)
    vectors = [places, coef, direction, *vectors, *(group.astype(jnp.int32) for group in members)]
    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (coef, direction, max_steps[None])]
    # With these semantics Pallas finds one layout in registers for vectors of different dtypes.
    warps = mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Warpgroup)
    launch = mosaic_gpu.kernel(kernel, out_type=outputs, compiler_params=warps, **options)
    new_coef, new_direction, steps = launch(hessian, *vectors, tol[None], max_steps[None])
    return new_coef[:n], new_direction[:n], steps[0]
