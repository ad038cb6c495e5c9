"""Smooth surrogates for the scores that tuning cares about. Each is a loss, to be lowered.

They take f, the targets and the rows' weights. With two classes f is a vector and the targets are
±1; with more, f has a column for each class and the targets are their positions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.runtime.arrays import matmul

Surrogate = Callable[[Array, Array, Array], Array]

_SHARPNESS = 4  # The slope of the sigmoid that takes the place of a step in f.
_THRESHOLDS = 64  # The number of points on a ROC or precision-recall curve.
_SMOOTHING = 0.1  # The width of each of those thresholds, in standard deviations of f.
_CORNER = 0.02  # The width of the absolute error's rounded corner, in standard deviations of y.


def error(f: Array, y: Array, weights: Array) -> Array:
    """Average the hinge loss max(0, 1 − margin), with its corner rounded off.

    This loss depends on the scale of f. One with a fitted sigmoid would not, and C would sink to 0.
    """
    scores, own = _by_class(f, y)
    margins = ((scores * own).sum(1) - scores.max(1, where=~own, initial=-jnp.inf)) / 2
    return jnp.average(jax.nn.softplus(_SHARPNESS * (1 - margins)), weights=weights) / _SHARPNESS


def balanced_error(f: Array, y: Array, weights: Array) -> Array:
    own = _by_class(f, y)[1]
    return error(f, y, _ratio(weights, matmul(own, matmul(weights, own))))


def f1(f: Array, y: Array, weights: Array) -> Array:
    return 1 - _f1_by_class(f, y, weights)[0][1]


def f1_macro(f: Array, y: Array, weights: Array) -> Array:
    scores, sizes = _f1_by_class(f, y, weights)
    return 1 - scores.mean(where=sizes > 0)


def f1_weighted(f: Array, y: Array, weights: Array) -> Array:
    scores, sizes = _f1_by_class(f, y, weights)
    return 1 - jnp.average(scores, weights=sizes)


def roc_auc(f: Array, y: Array, weights: Array) -> Array:
    hits, false_alarms = _above_thresholds(f, y, weights)
    return 1 - jnp.trapezoid(hits / hits[-1], false_alarms / false_alarms[-1])


def average_precision(f: Array, y: Array, weights: Array) -> Array:
    hits, false_alarms = _above_thresholds(f, y, weights)
    return 1 - jnp.trapezoid(_ratio(hits, hits + false_alarms), hits / hits[-1])


def squared_error(f: Array, y: Array, weights: Array) -> Array:
    return jnp.average((f - y) ** 2, weights=weights)


def root_squared_error(f: Array, y: Array, weights: Array) -> Array:
    return jnp.sqrt(squared_error(f, y, weights))


def absolute_error(f: Array, y: Array, weights: Array) -> Array:
    return jnp.average(jnp.hypot(f - y, _CORNER * _variance(y, weights) ** 0.5), weights=weights)


@dataclass(frozen=True)
class Pinball:
    """The pinball loss with its corner rounded off, where f has a column for each quantile."""

    quantiles: tuple[float, ...]

    def __call__(self, f: Array, y: Array, weights: Array) -> Array:
        def of_column(f: Array, quantile: Array) -> Array:
            tilt = (2 * quantile - 1) * jnp.average(y - f, weights=weights)
            return (absolute_error(f, y, weights) + tilt) / 2

        return jax.vmap(of_column)(jnp.atleast_2d(f.T), jnp.array(self.quantiles)).mean()


def unexplained(f: Array, y: Array, weights: Array) -> Array:
    """Compute 1 − R²."""
    return _ratio(squared_error(f, y, weights), _variance(y, weights))


def averaged(losses: Any, weights: Array | np.ndarray, weighted: bool = True) -> Array:
    """Average a user's loss of each row. If the rows are not `weighted`, it may be one number."""
    if weighted and not jnp.shape(losses):
        raise ValueError(
            "The loss gives one number for all rows, so sample_weight cannot count in it. Return "
            "the loss of each row instead."
        )
    if jnp.shape(losses) not in ((), weights.shape):
        raise ValueError(
            f"A loss must give one number, or one for each row: expected shape {weights.shape}, "
            f"got {jnp.shape(losses)}."
        )
    return jnp.average(jnp.broadcast_to(losses, weights.shape), weights=weights)


def standardised(f: Array, weights: Array) -> Array:
    """Divide f by its standard deviation, for a machine whose values have no margin as a unit."""
    return f / jnp.sqrt(_variance(f, weights) + jnp.finfo(f.dtype).tiny)


def _by_class(f: Array, y: Array) -> tuple[Array, Array]:
    """Give a (rows, classes) matrix of scores, and a mask of each row's true class."""
    if f.ndim == 1:
        f, y = jnp.stack([-f, f], 1), y > 0
    return f, y[:, None] == jnp.arange(f.shape[1])


def _f1_by_class(f: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """Compute each class's F1 from soft predictions, and each class's total weight."""
    scores, own = _by_class(f, y)
    shares, sizes = jax.nn.softmax(_SHARPNESS / 2 * scores), matmul(weights, own)
    return _ratio(2 * matmul(weights, shares * own), sizes + matmul(weights, shares)), sizes


def _above_thresholds(f: Array, y: Array, weights: Array) -> Array:
    """Sum the weights of the positive rows, and of the negative ones, above falling thresholds.

    Smoothed thresholds cost far less than all pairs of rows, and `arcsinh` draws the tails in.
    """
    spread = jnp.sqrt(_variance(f, weights) + jnp.finfo(f.dtype).eps ** 2)
    ranks = jnp.arcsinh((f - jnp.average(f, weights=weights)) / spread)
    above = jax.nn.sigmoid((ranks[:, None] - jnp.linspace(3, -3, _THRESHOLDS)) / _SMOOTHING)
    above = jnp.pad(above, [(0, 0), (1, 1)], constant_values=(0, 1))
    return matmul(weights * jnp.stack([y > 0, y <= 0]), above)


def _variance(values: Array, weights: Array) -> Array:
    return squared_error(values, jnp.average(values, weights=weights), weights)


def _ratio(top: Array, bottom: Array) -> Array:
    return top / jnp.where(bottom > 0, bottom, 1)
