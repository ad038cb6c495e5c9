"""Small data that scikit-learn lacks."""

from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from jaxsvm.estimators import inputs

__all__ = ["make_two_spirals"]


def make_two_spirals(
    n_samples: int = 200,
    *,
    turns: float = 2.25,
    radius: float = 2.5,
    noise: float = 0.0,
    random_state: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Make two arms of Archimedes' spiral, ±t · radius · (cos θ, sin θ) with θ = 2π · turns · t.

    Parameters
    ----------
    n_samples : int, default=200
        The number of rows in all. They alternate between the arms, at nearly even spacing.
    turns : float, default=2.25
        How often each arm goes round. Neighbouring arms are radius / (2 · turns) apart.
    radius : float, default=2.5
        The distance of the arms' ends from the origin.
    noise : float, default=0.0
        The standard deviation of Gaussian noise on each coordinate.
    random_state : int or RandomState instance, default=None
        The seed of the noise, as in scikit-learn.

    Returns
    -------
    X : ndarray of shape (n_samples, 2)
        The points.
    y : ndarray of shape (n_samples,)
        The arm of each point, 0 or 1.

    References
    ----------
    - Lang and Witbrock (1988). Learning to tell two spirals apart. Proceedings of the 1988
      Connectionist Models Summer School.

    Examples
    --------
    >>> X, y = make_two_spirals(8, turns=0.5, radius=2)
    >>> (X[[0, 1, 6, 7]].round(9) + 0).tolist(), y[:4].tolist()
    ([[0.0, 1.0], [0.0, -1.0], [-2.0, 0.0], [2.0, 0.0]], [0, 1, 0, 1])
    """
    place, y = np.divmod(np.arange(inputs.count("n_samples", n_samples, minimum=2)), 2)
    t = np.sqrt((place + 1) / (place[-1] + 1))
    angle = 2 * np.pi * inputs.number("turns", turns) * t + np.pi * y
    X = inputs.number("radius", radius) * t[:, None] * np.c_[np.cos(angle), np.sin(angle)]
    scale = inputs.number("noise", noise, strict=False)
    return X + check_random_state(random_state).normal(scale=scale, size=X.shape), y
