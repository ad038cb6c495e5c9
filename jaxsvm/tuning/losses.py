"""Smooth stand-ins for the scores that tuning cares about."""

import jax
from jax import Array

_SHARPNESS = 4


def smoothed_hinge(decision: Array, signs: Array) -> Array:
    """max(0, 1 − y f) for each row, with its corner rounded off.

    It sees the scale of f. A loss with a fitted sigmoid does not, and lets C sink to 0.
    """
    return jax.nn.softplus(_SHARPNESS * (1 - signs * decision)) / _SHARPNESS
