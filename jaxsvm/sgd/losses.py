"""The trainer's losses: those of the exact linear solver, the logistic one, and a user's own."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.subclassing import Closure
from jaxsvm.linear.terms import LOSSES, Loss
from jaxsvm.machines.checks import is_known
from jaxsvm.runtime.arrays import Values, namespace


@dataclass(frozen=True)
class OtherLoss:
    """A loss that is a function of the scores and the targets, with the interface of `Loss`.

    A user's function is traced once, with the values that it reads from outside. Two such losses
    are equal, and so share compiled programs, only if that code and those values are.
    """

    function: Callable[[Values, Values], Values] = field(compare=False)
    regression: bool
    closure: Closure | None = field(default=None, compare=False)
    identity: Hashable = None
    squared = False

    @classmethod
    def of(cls, function: Callable[..., Values], regression: bool, dtype: Any) -> Self:
        closure = Closure.of(function, np.ones(1, dtype), np.ones(1, dtype))
        if (shape := getattr(closure.trace.outputs, "shape", None)) != (1,):
            raise ValueError(
                f"loss(f, y) must give one number for each row, got the shape {shape}."
            )
        values = (np.asarray(a).tobytes() if is_known(a) else object() for a in closure.constants)
        return cls(function, regression, closure, (closure.trace, *values))

    def __call__(self, scores: Values, targets: Values, epsilon: Any) -> Values:
        if self.closure is None:
            return self.function(scores, targets)
        columns = (jnp.reshape(part, (-1, 1)).astype(scores.dtype) for part in (scores, targets))
        found = jax.vmap(partial(self.closure, self.function))(*columns)
        return namespace(scores).asarray(found).reshape(scores.shape)


def _logistic(scores: Values, targets: Values) -> Values:
    return namespace(scores, targets).logaddexp(0, -targets * scores)


AnyLoss = Loss | OtherLoss
LOGISTIC = OtherLoss(_logistic, regression=False)
_NAMED: dict[str, AnyLoss] = {**LOSSES, "logistic": LOGISTIC}


def loss_for(given: Any, dtype: Any, regression: bool | None = None) -> AnyLoss:
    """Check a user's `loss`. Unless the targets are known to be labels, a function gets them."""
    if callable(given):
        return OtherLoss.of(given, regression is not False, dtype)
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
