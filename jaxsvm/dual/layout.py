"""Where the rows lie, as every operation that looks across them.

`Layout` has them all on one device. `meshes.Spread` has them on several, as whole arrays that the
compiler partitions, and `shards.Shard` is one device's part of that, inside `shard_map`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.kernels import Kernel
from jaxsvm.kernels.product import product
from jaxsvm.kernels.rows import Rows, take

T = TypeVar("T")
Function = Callable[..., Any]
Axes = Any  # as `vmap` takes them: the axis of each array that runs over the rows, or None


def at(values: Array, index: Array, empty: Any = 0) -> Array:
    """The entries at `index` of the last axis, and `empty` past its end."""
    return values.at[..., index].get(mode="fill", fill_value=empty)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """An index names the row at each place of a block. One past the end is an empty place."""

    # What a round needs. The rest of it is elementwise, or works on one block.

    @property
    def parts(self) -> int:
        """How many arrays like those at hand make up the whole."""
        return 1

    def rows(self, rows: Rows, index: Array) -> Rows:
        return take(rows, index)

    def get(self, values: Array, index: Array) -> Array:
        return at(values, index)

    def top(self, scores: Array, eligible: Array, k: int) -> Array:
        """The index of the k highest eligible scores."""
        # `top_k` is about 40 times faster in float32 than in float64.
        best, index = lax.top_k(jnp.where(eligible, scores.astype(jnp.float32), -jnp.inf), k)
        return jnp.where(best > -jnp.inf, index, len(scores))

    def queued(self, index: Array, n: int, size: int) -> Array:
        """Each part's own `index` into n rows, end to end in a block of `size` places."""
        return index

    def max(self, values: Array, mask: Array) -> Array:
        return jnp.where(mask, values, -jnp.inf).max(-1)

    def sum(self, values: Array) -> Array:
        return values.sum(-1)

    def cumsum(self, values: Array) -> Array:
        return values.cumsum(-1)

    def leads(self, values: Array) -> Array | bool:
        """Whether this is the first part to have the largest of each value."""
        return True

    def agreed(self, tree: T) -> T:
        """What each part has worked out for itself, made the same in all to the last bit."""
        return tree

    # What a fit needs around its rounds.

    @property
    def devices(self) -> int:
        return 1

    @property
    def device_list(self) -> list[Any]:
        """Empty for whichever device JAX would choose."""
        return []

    @property
    def shard(self) -> "Layout":
        """The layout inside `by_shard`."""
        return self

    def by_shard(self, function: Function, in_axes: Axes, out_axes: Axes) -> Function:
        """The function, run on each device's part of its arguments."""
        return function

    def each(self, function: Function) -> Function:
        """`by_shard` for a host that keeps each device's arrays between calls.

        Positional arguments and results have a first axis over the devices. Keywords are common.
        """
        return function

    def own(self, index: Array, n: int) -> Array:
        """Inside `by_shard`, an index into all rows as one into this device's n, which it names."""
        return index

    def split(self, tree: T, axis: int = 0) -> T:
        """The arrays, with an equal part of this axis on each device."""
        return tree

    def whole(self, tree: T) -> T:
        """The arrays, with all of each on every device."""
        return tree

    def placed(self, tree: T) -> T:
        """`split`, for a caller's arrays, wherever they are."""
        return tree

    def adopted(self, tree: T) -> T:
        """The arrays, with those that are tied to other devices copied to these."""
        return tree

    def entered(self, function: Function) -> Function:
        """The function, for a caller whose mesh may have explicit axes."""
        return function

    def map(self, function: Function, lanes: Any, *common: Any) -> Any:
        """function(lane, *common) for each of the lanes, which are dealt to the devices."""
        return lax.map(lambda lane: function(lane, *common), lanes)

    def product(
        self, kernel: Kernel, A: Rows, B: Rows, weights: Array, *, wanted: Array, columns: Array
    ) -> Array:
        return product(kernel, A, B, weights, wanted=wanted, columns=columns)


ONE_DEVICE = Layout()
