"""Finding equal substrings or productions by 64-bit hashes, so that no vocabulary is needed.

A key is two 32-bit words on the last axis, since JAX may have no wider integers.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax


class Table(NamedTuple):
    """Keys in ascending order."""

    high: Array
    low: Array
    order: Array  # where each came from, among the flattened keys

    @classmethod
    def of(cls, keys: Array) -> Self:
        high, low = keys.reshape(-1, 2).T
        return cls(*lax.sort((high, low, jnp.arange(len(high), dtype=jnp.int32)), num_keys=2))

    def span(self, keys: Array) -> tuple[Array, Array]:
        """Where the run of each key starts and stops. It is empty for a key that is absent."""
        return self._passed(keys, jnp.less), self._passed(keys, jnp.less_equal)

    def _passed(self, keys: Array, before: Callable[..., Array]) -> Array:
        """How many entries come before each key, by bisection."""
        size, (high, low) = len(self.order), jnp.moveaxis(keys, -1, 0)

        def bisect(passed: Array, stride: Array) -> tuple[Array, None]:
            last = jnp.minimum(passed + stride, size) - 1
            own = self.high[last]
            passes = jnp.where(own == high, before(self.low[last], low), own < high)
            return jnp.where(passes, last + 1, passed), None

        strides = 1 << jnp.arange(size.bit_length(), dtype=jnp.int32)[::-1]
        return lax.scan(bisect, jnp.zeros(high.shape, jnp.int32), strides)[0]
