"""One device's part of the rows, inside `shard_map`. Nothing that it sends grows with the rows."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.dual.layout import ONE_DEVICE, Layout, T
from jaxsvm.kernels.rows import Rows, count, take
from jaxsvm.runtime.arrays import at


@jax.tree_util.register_static
@dataclass(frozen=True)
class Shard(Layout):
    """Each device has an index of its own, in which the places that others fill look empty.

    So writing to a block's rows needs no exchange, and reading them is one sum over the devices.
    """

    axes: tuple[str, ...]
    count: int

    @property
    def parts(self) -> int:
        return self.count

    @property
    def of_one(self) -> Layout:
        return ONE_DEVICE

    def rows(self, rows: Rows, index: Array) -> Rows:
        places = index.ravel()
        own = places < count(rows)

        def gathered(leaf: Array) -> Array:
            return self._total(jnp.where(own.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, 0), leaf)

        filled = self._total(own, own)
        # An empty place repeats a row, since not every kernel is defined at 0.
        order = jnp.where(filled, jnp.arange(len(places)), filled.argmax())
        return take(jax.tree.map(gathered, take(rows, places)), order.reshape(index.shape))

    def get(self, values: Array, index: Array) -> Array:
        return self._total(at(values, index), values)

    def top(self, scores: Array, eligible: Array, k: int) -> Array:
        n = len(scores)
        own = super().top(scores, eligible, min(k, n))
        candidates = at(scores.astype(jnp.float32), own, -jnp.inf)
        candidates = lax.all_gather(candidates, self.axes, tiled=True)
        candidates = jnp.pad(candidates, (0, max(k - len(candidates), 0)), constant_values=-jnp.inf)
        owner, place = jnp.divmod(lax.top_k(candidates, k)[1], len(own))
        return jnp.where(owner == self._position, own[place], n)

    def queued(self, index: Array, n: int, size: int) -> Array:
        places = jnp.arange(size) - self._before((index < n).sum())
        return jnp.where(places >= 0, at(index, places, n), n)

    def max(self, values: Array, mask: Array) -> Array:
        return lax.pmax(super().max(values, mask), self.axes)

    def sum(self, values: Array) -> Array:
        return lax.psum(super().sum(values), self.axes)

    def cumsum(self, values: Array) -> Array:
        own = super().cumsum(values)
        return own + self._before(own[-1])

    def largest(self, values: Array, mask: Array) -> Array:
        leader = lax.all_gather(super().max(values, mask), self.axes).argmax(0)
        return super().largest(values, mask) & (leader == self._position)

    def agreed(self, tree: T) -> T:
        """Devices that round differently would take different branches, and wait for good."""
        first = self._position == 0
        return jax.tree.map(lambda leaf: self._total(jnp.where(first, leaf, 0), leaf), tree)

    @property
    def _position(self) -> Array:
        return lax.axis_index(self.axes)

    def _total(self, values: Array, like: Array) -> Array:
        return lax.psum(values, self.axes).astype(like.dtype)

    def _before(self, values: Array) -> Array:
        """The sum over the earlier parts."""
        earlier = jnp.arange(self.count) < self._position
        return jnp.where(earlier, lax.all_gather(values, self.axes, axis=values.ndim), 0).sum(-1)
