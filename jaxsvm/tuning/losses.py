"""Smooth stand-ins for the scores that tuning cares about."""

import jax
from jax import Array


def smoothed_error(decision: Array, signs: Array) -> Array:
    """The error of each row, with its step rounded off over the width of the margin.

    That width is fixed. One fitted to the decision values would be blind to their scale, and let
    C sink to 0.
    """
    return jax.nn.sigmoid(-3 * signs * decision)
