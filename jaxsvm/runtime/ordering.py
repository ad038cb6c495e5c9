"""Selections of varying length, as index arrays of a static size."""

from typing import TypeVar

import numpy as np
from jax import Array

from jaxsvm.runtime.arrays import Values, namespace, put

Size = TypeVar("Size", int, Array, np.ndarray)


def pieces(total: Size, size: int) -> Size:
    """How many pieces of `size` cover `total`."""
    return -(-total // size)


def marked_first(mask: Values, size: int) -> Values:
    """The indices where `mask` holds, padded to `size` with the index one past the end."""
    xp = namespace(mask)
    return _placed(xp.where(mask, xp.cumsum(mask, dtype=np.int32) - 1, size), size)


def alternating(weights: Values, size: int) -> Values:
    """Like `marked_first` for the weights that are not 0, with positive and negative ones in turn.

    Their terms nearly cancel. Summed in this order the partial sums stay small, and so does the
    rounding: in float32, by a factor of ten. A vectorised sum adds up every 8th or 16th term
    first, so pairs are flipped in the Thue–Morse pattern, which balances at every such stride.
    """
    xp, negative = namespace(weights), weights < 0
    positive = (weights != 0) & ~negative
    ups, downs = xp.cumsum(xp.stack([positive, negative]), axis=1, dtype=np.int32)
    up_places = ups - 1 + xp.minimum(ups - 1, downs[-1])
    down_places = downs - 1 + xp.minimum(downs, ups[-1])
    places = xp.where(positive, up_places, xp.where(negative, down_places, size))
    paired = places < xp.minimum(2 * xp.minimum(ups[-1], downs[-1]), size - size % 2)
    return _placed(places ^ (paired * xp.bitwise_count(places >> 1) & 1), size)


def _placed(places: Values, size: int) -> Values:
    xp, n = namespace(places), len(places)
    return put(xp.full(size, n, np.int32), places, xp.arange(n, dtype=np.int32))
