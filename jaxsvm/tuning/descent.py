"""Gradient descent on a few log-parameters, where each evaluation is costly."""

from collections.abc import Callable, Iterator

import numpy as np
import optax

LEARNING_RATE = 1.0  # in log units: a step multiplies a parameter by about e
_PATIENCE, _WORTHWHILE = 5, 2e-3


def default_optimizer() -> optax.GradientTransformation:
    """Adam with short memories, whose steps do not depend on the scale of the loss.

    The surface is only piecewise smooth, and line searches give up on it.
    """
    return optax.adam(optax.exponential_decay(LEARNING_RATE, 1, 0.92), b1=0.5, b2=0.7, eps=1e-12)


def descend(
    evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    limits: tuple[np.ndarray, np.ndarray],
    optimizer: optax.GradientTransformationExtraArgs,
) -> Iterator[None]:
    """Descend within the limits, pausing after each evaluation, until the loss stops falling.

    `evaluate` gives the loss and its gradient. Where they are not finite, the descent falls back
    half way to the best point.
    """
    point = best_point = np.clip(start, *limits)
    state, best_loss, idle = optimizer.init(point), np.inf, 0
    while idle < _PATIENCE:
        loss, gradient = evaluate(point)
        yield
        idle = 0 if loss < best_loss * (1 - _WORTHWHILE) else idle + 1
        if loss < best_loss:
            best_loss, best_point = loss, point
        if np.isfinite(loss) and np.isfinite(gradient).all():
            step, state = optimizer.update(gradient, state, point, value=loss)
            point = np.clip(point + np.asarray(step), *limits)
        elif np.array_equal(point, best_point):
            return
        else:
            point = (point + best_point) / 2
