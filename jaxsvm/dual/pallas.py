"""The inner loop as one launch on a GPU, where XLA's loop launches several kernels a step."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.dual.smo import Block, Operations, descend

_THREADS = 128  # They share a block, which is padded so that each has as many entries.


def is_supported() -> bool:
    """Whether the GPU and JAX are as new as those on which the kernel is known to run."""
    major = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")[0]
    return major.isdigit() and int(major) >= 9 and jax.__version_info__ >= (0, 11)


@dataclass(frozen=True)
class _Masking(Operations):
    """A vector lies in the registers of many threads, so an entry is reached through a mask."""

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
    """`smo.descend`, inside a Pallas kernel. The options are those of `mosaic_gpu.kernel`."""
    # Here, since Pallas is slow to import and its interface still changes.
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
