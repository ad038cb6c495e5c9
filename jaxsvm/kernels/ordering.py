"""Selections of varying length, as index arrays of a static size."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Size = TypeVar("Size", int, Array, np.ndarray)


def pieces(total: Size, size: int) -> Size:
    """How many pieces of `size` cover `total`."""
    return -(-total // size)


def marked_first(mask: Array, size: int) -> Array:
    """The indices where `mask` holds, padded to `size` with the index one past the end."""
    return _placed(jnp.where(mask, jnp.cumsum(mask, dtype=jnp.int32) - 1, size), size)


def alternating(weights: Array, size: int) -> Array:
    """Like `marked_first` for the weights that are not 0, with positive and negative ones in turn.

    Their terms nearly cancel. Summed in this order the partial sums stay small, and so does the
    rounding: in float32, by a factor of ten. A vectorised sum adds up every 8th or 16th term
    first, so pairs are flipped in the Thue–Morse pattern, which balances at every such stride.
    """
    negative = weights < 0
    positive = (weights != 0) & ~negative
    ups, downs = jnp.cumsum(jnp.stack([positive, negative]), axis=1, dtype=jnp.int32)
    up_places = ups - 1 + jnp.minimum(ups - 1, downs[-1])
    down_places = downs - 1 + jnp.minimum(downs, ups[-1])
    places = jnp.where(positive, up_places, jnp.where(negative, down_places, size))
    paired = places < jnp.minimum(2 * jnp.minimum(ups[-1], downs[-1]), size - size % 2)
    return _placed(places ^ (paired * lax.population_count(places >> 1) & 1), size)


def _placed(places: Array, size: int) -> Array:
    indices = jnp.arange(len(places), dtype=jnp.int32)
    return jnp.full(size, len(places), jnp.int32).at[places].set(indices, mode="drop")
