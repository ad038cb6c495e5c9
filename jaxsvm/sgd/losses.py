"""The trainer's losses: those of the exact linear solver, the logistic one, and a user's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

from jaxsvm.kernels.matrix import Matrix
from jaxsvm.linear.terms import LOSSES, Loss
from jaxsvm.runtime.arrays import Values, namespace


@dataclass(frozen=True)
class OtherLoss:
    """A loss that is a function of the scores and the targets, with the interface of `Loss`."""

    function: Callable[[Values, Values], Values]
    regression: bool
    squared = False

    def __call__(self, scores: Values, targets: Values, epsilon: Any) -> Values:
        if self == LOGISTIC:
            return self.function(scores, targets)
        # A user's function gets two vectors of JAX, as it does in a search.
        found = self.function(jnp.ravel(scores), jnp.ravel(targets))
        if jnp.shape(found) != (scores.size,):
            raise ValueError(
                f"loss(f, y) must give one number for each row, got the shape {jnp.shape(found)}."
            )
        return namespace(scores).asarray(found).reshape(scores.shape)


def _logistic(scores: Values, targets: Values) -> Values:
    return namespace(scores, targets).logaddexp(0, -targets * scores)


AnyLoss = Loss | OtherLoss
LOGISTIC = OtherLoss(_logistic, regression=False)
_NAMED: dict[str, AnyLoss] = {**LOSSES, "logistic": LOGISTIC}


def loss_for(given: Any, regression: bool | None = None) -> AnyLoss:
    """Check a user's `loss`. Unless the targets are known to be labels, a function gets them."""
    if callable(given):
        return OtherLoss(given, regression is not False)
    names = [name for name, loss in _NAMED.items() if regression in (None, loss.regression)]
    if given not in names:
        raise ValueError(f"loss must be one of {names} or a function loss(f, y), got {given!r}.")
    return _NAMED[given]


def is_of_residuals(loss: AnyLoss, mean: Values, variance: Values) -> Any:
    """Tell whether the loss depends only on y − f, so that f is in the units of the targets."""
    if isinstance(loss, Loss) or not loss.regression:
        return loss.regression
    spread = variance**0.5
    shift = abs(mean) + spread
    here, there = loss(2 * spread, 0 * spread, 0), loss(2 * spread + shift, shift, 0)
    return jnp.isclose(here, there, rtol=0.1).all()


def logistic_optimum(
    X: Matrix, signs: np.ndarray, costs: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> tuple[np.ndarray, float]:
    """Minimise the logistic objective by L-BFGS, in centred columns of about equal curvature.

    Return w with b as its last entry, and the share of the objective that may be left to gain.
    """
    curvature = costs.sum() / 4
    units = (curvature * np.r_[variance, 1] + np.r_[np.ones(len(mean)), 0]) ** -0.5

    def weights(point: np.ndarray) -> np.ndarray:
        found = units * point
        return np.r_[found[:-1], found[-1] - mean @ found[:-1]]

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        w, intercept = np.split(weights(point), [-1])
        scores = X @ w + intercept
        slopes = -costs * signs * special.expit(-signs * scores)
        gradient = np.r_[w + X.T @ slopes - mean * slopes.sum(), slopes.sum()]
        return w @ w / 2 + costs @ _logistic(scores, signs), units * gradient

    options = dict(maxiter=5000, maxcor=30, ftol=1e-14, gtol=0)
    found = optimize.minimize(objective, 0 * units, jac=True, method="L-BFGS-B", options=options)
    return weights(found.x), found.jac @ found.jac / 2 / found.fun
