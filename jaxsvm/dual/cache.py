"""Whole rows of K, kept for the variables that move again and again."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsvm.dual.layout import Layout
from jaxsvm.runtime.arrays import at
from jaxsvm.runtime.ordering import marked_first, pieces

_WRITTEN, _READ = 64, 8  # rows at a time


class RowCache(NamedTuple):
    """A ring that overwrites its oldest rows. Writes are contiguous, so XLA makes them in place."""

    values: Array  # (slots, rows)
    stamps: Array  # for each row, how many had been written with it, or 0
    written: Array

    def load(self, index: Array, compute: Callable[[Array], Array], layout: Layout) -> "RowCache":
        """A cache that holds the rows at `index`, whose missing ones come from `compute`.

        On a mesh each device has its own columns of every cached row, and its own rows' stamps.
        """
        # Rows that this very call might overwrite count as missing too.
        oldest_safe = jnp.maximum(self.written + len(index) + _WRITTEN - self._ring, 0)
        missing = layout.get(self.stamps <= oldest_safe, index)
        places = marked_first(missing, len(index)).reshape(-1, _WRITTEN)
        chunks = at(index, places, len(self.stamps))

        def write(c: Array, cache: RowCache) -> RowCache:
            slot = cache.written % self._ring
            values = lax.dynamic_update_slice_in_dim(
                cache.values, compute(chunks[c]), slot, 0, allow_negative_indices=False
            )
            stamps = cache.written + jnp.arange(1, _WRITTEN + 1, dtype=cache.written.dtype)
            stamps = cache.stamps.at[chunks[c]].set(stamps, mode="drop")
            return RowCache(values, stamps, cache.written + _WRITTEN)

        return lax.fori_loop(0, pieces(missing.sum(), _WRITTEN), write, self)

    def product(self, index: Array, weights: Array, used: Array, layout: Layout) -> Array:
        """weights @ K[index], over the first `used` entries, whose rows must be loaded."""
        slots = (layout.get(self.stamps, index) - 1) % self._ring
        slots = slots.astype(jnp.uint32).reshape(-1, _READ)
        weights = weights.reshape(slots.shape)

        def add(k: Array, total: Array) -> Array:
            """Several rows in one pass over the total, which is twice as quick as one."""
            terms = zip(weights[k], slots[k], strict=True)
            return total + sum(weight * self.values[slot] for weight, slot in terms)

        return lax.fori_loop(0, pieces(used, _READ), add, jnp.zeros_like(self.values[0]))

    @property
    def _ring(self) -> int:
        return len(self.values)


def empty_cache(slots: int, n: int, dtype: DTypeLike) -> RowCache:
    values = jnp.zeros((slots - slots % _WRITTEN, n), dtype)
    return RowCache(values, jnp.zeros(n, jnp.int32), jnp.zeros((), jnp.int32))
