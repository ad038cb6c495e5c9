"""Every operation of the solver's rounds that looks across the rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.kernels.rows import Rows, take


@jax.tree_util.register_static
class Layout:
    """All rows on one device. The rest of a round is elementwise, or works on one block.

    An index past the end stands for an empty place in a block.
    """

    def rows(self, rows: Rows, index: Array) -> Rows:
        return take(rows, index)

    def get(self, values: Array, index: Array, empty: Any = 0) -> Array:
        return values.at[..., index].get(mode="fill", fill_value=empty)

    def put(self, values: Array, index: Array, new: Array | float) -> Array:
        return values.at[index].set(new, mode="drop")

    def add(self, values: Array, index: Array, change: Array) -> Array:
        return values.at[index].add(change, mode="drop")

    def top(self, scores: Array, eligible: Array, k: int) -> Array:
        """The indices of the k highest eligible scores."""
        # `top_k` is about 40 times faster in float32 than in float64.
        best, index = lax.top_k(jnp.where(eligible, scores.astype(jnp.float32), -jnp.inf), k)
        return jnp.where(best > -jnp.inf, index, len(scores))

    def max(self, values: Array, mask: Array) -> Array:
        return jnp.where(mask, values, -jnp.inf).max(-1)

    def sum(self, values: Array) -> Array:
        return values.sum(-1)


ONE_DEVICE = Layout()
