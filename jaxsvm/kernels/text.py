"""What the kernels on text share that have a `decay`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvm.kernels.encoded import EncodingKernel, by_forward_mode
from jaxsvm.runtime.arrays import pieces


def decay_field(default: float) -> Any:
    """Declare a field that is positive, and that a search keeps at or below 1."""
    return dataclasses.field(default=default, metadata={"positive": True, "highest": 1.0})


class Decaying(EncodingKernel):
    """A kernel that is a polynomial in `decay`, from loops whose lengths depend on the texts."""

    def _sums(self, decay: Array, A: Array, B: Array) -> Array:
        """Compute the Gram matrix, with a loop over A and vectors over B."""
        raise NotImplementedError

    def _group(self, A: Array, B: Array) -> int:
        """Choose how many rows of B `_sums` takes at once."""
        raise NotImplementedError

    def _swaps(self, A: Array, B: Array) -> bool:
        """Tell whether `_sums` is quicker with A and B exchanged."""
        return len(A) > len(B)

    def gram(self, A: Array, B: Array) -> Array:
        if self._swaps(A, B):
            return self.gram(B, A).T
        groups = pieces(len(B), max(self._group(A, B), 1))
        size = pieces(len(B), groups)
        grouped = jnp.pad(B, [(0, groups * size - len(B)), (0, 0)]).reshape(groups, size, -1)

        def matrix(decay: Array, A: Array, grouped: Array) -> Array:
            blocks = lax.map(lambda group: self._sums(decay, A, group), grouped)
            return lax.collapse(blocks.transpose(1, 0, 2), 1)

        return by_forward_mode(matrix)(self._decay(), A, grouped)[:, : len(B)]

    def diagonal(self, A: Array) -> Array:
        def own(decay: Array, A: Array) -> Array:
            return lax.map(lambda a: self._sums(decay, a, a)[0, 0], A[:, None])

        return by_forward_mode(own)(self._decay(), A)

    def _decay(self) -> Array:
        decay: ArrayLike = vars(self)["decay"]
        if jnp.ndim(decay):
            raise ValueError(f"decay must be one number, got shape {jnp.shape(decay)}.")
        return jnp.asarray(decay, jnp.result_type(float, decay))
