"""The true scores that a search reports, beside the smooth loss that it descends."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.base import is_outlier_detector

from jaxsvm.estimators import outcome
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.formulation import FormulationEstimator
from jaxsvm.estimators.quantile import QuantileSVR
from jaxsvm.estimators.search import scorers
from jaxsvm.estimators.steps import Steps
from jaxsvm.machines.formulation import Formulation
from jaxsvm.machines.pairs import class_pairs, least_values
from jaxsvm.runtime.arrays import padded
from jaxsvm.tuning import losses

_ROWS = 4096  # Held-out rows are padded to this times a power of 4, so that few sizes compile.
_NOT_A_LOSS = (
    "A function of two arguments as scoring must be a JAX loss(f, y), where lower is better. NumPy "
    "code has no gradient: wrap such a metric in sklearn.metrics.make_scorer."
)


class Judged(NamedTuple):
    scores: dict[str, float]
    loss: float
    by_values: np.ndarray  # The gradient of the loss.
    by_multipliers: np.ndarray | float = 0  # A formulation's own loss may read those too.


class Scoring:
    def __init__(self, scoring: Any, refit: Any, estimator: Any, classes: Any) -> None:
        """`classes` is None for regression. Of several scores, `refit` names the one to raise."""
        several = scorers.by_name(scoring, estimator)
        self.key = refit if isinstance(refit, str) else next(iter(several), "score")
        if len(several) > 1 and (refit is True or self.key not in several):
            raise ValueError(
                f"With several scores, refit must be one of {list(several)}, a function or False, "
                f"got {refit!r}."
            )
        self.key = self.key if self.key in several or callable(scoring) else next(iter(several))
        main = several.get(self.key, scoring)
        default = "r2" if classes is None else "accuracy"
        default = "d2_pinball" if isinstance(Steps(estimator).last, QuantileSVR) else default
        self.name = default if main is None else main if isinstance(main, str) else self.key
        self._own_loss = scoring if scorers.is_loss(scoring) else None
        self._scorer = None if self._own_loss else scorers.scorer_of(scoring, estimator, classes)
        self._classes, self._nearest = classes, scorers.nearest(main, estimator, classes)
        self.thresholded = self._nearest.thresholded and classes is not None and not self._own_loss
        # A scorer takes the greater of a detector's labels for the inliers.
        flips = self._nearest.binary and not self._own_loss and not is_outlier_detector(estimator)
        self._sign = -1 if flips and scorers.first_is_positive(main, classes) else 1

    def scores(
        self, estimator: Any, X: Any, y: Any, params: dict[str, Any], loss: float
    ) -> dict[str, float]:
        if self._scorer is None:
            return {self.key: -loss}
        found = self._scorer(estimator, X, y, **params)
        if not isinstance(found, dict):
            return {self.key: found}
        if self.key not in found and self.key != "score":
            raise ValueError(f"refit must name one of the scores, which are {list(found)}.")
        return {self.key: next(iter(found.values()))} | found

    def accepted(self, params: dict[str, Any]) -> dict[str, Any]:
        """The scorer's keyword arguments, without weights if it is a function that takes none."""
        known = inspect.signature(self._scorer).parameters if self._scorer else {}
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in known.values())
        if "sample_weight" not in params or not known or takes_any or "sample_weight" in known:
            return params
        outcome.warn("The scorer takes no sample_weight, so the scores ignore it.", UserWarning)
        return {name: value for name, value in params.items() if name != "sample_weight"}

    def loss(
        self, model: Any, values: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[Any, ...]:
        """The smooth loss of the last step's values, and its gradients, as `Judged` has them."""
        classes = getattr(model, "classes_", self._classes)
        if classes is not None:
            # No parameter can make up for a class that the fold never saw.
            weights = weights * np.isin(y, classes)
            y = np.searchsorted(classes, y).clip(max=len(classes) - 1)
        else:
            y = y.astype(float)
        if not weights.any():
            return 0.0, np.zeros_like(values)
        if isinstance(model, FormulationEstimator) and not self._own_loss:
            if model.formulation.loss is not Formulation.loss:
                return _stated_loss(model._formulation(), values, model.multipliers_, y, weights)
            if classes is not None and len(classes) > 2:
                raise ValueError(
                    f"To be tuned on {len(classes)} classes, {model.formulation.__name__} must "
                    "define loss(self, f, y, multipliers)."
                )
        y = 2 * y - 1.0 if classes is not None and len(classes) <= 2 else y
        if isinstance(model, QuantileSVR):
            return self._with_gradient(values, y, weights, losses.Pinball(tuple(model._quantiles)))
        surrogate = self._nearest.surrogate
        if values.ndim == 1 or not isinstance(model, DualEstimator):
            return self._with_gradient(values, y, weights, surrogate, is_outlier_detector(model))
        f, (first, second) = (
            least_values(values, np.ones(len(classes), bool)),
            class_pairs(len(classes)),
        )
        loss, by_f = self._with_gradient(f, y, weights, surrogate)
        by_first = by_f[:, first] * (f[:, first] == values)
        return loss, by_first - by_f[:, second] * (f[:, second] == -values)

    def _with_gradient(
        self,
        f: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        surrogate: losses.Surrogate,
        standardises: bool = False,
    ) -> tuple[float, np.ndarray]:
        if own := self._own_loss:
            averaged = jax.value_and_grad(lambda f: losses.averaged(own(f, jnp.array(y)), weights))
            try:
                loss, gradient = averaged(f)
            except (jax.errors.JAXTypeError, TypeError) as error:
                raise ValueError(f"{_NOT_A_LOSS} It raised: {error}") from error
            return float(loss), np.asarray(gradient)
        size = next(_ROWS * 4**k for k in range(16) if _ROWS * 4**k >= len(y))
        parts = (padded(part.T, size).T for part in (self._sign * f, self._sign * y, weights))
        loss, gradient = _compiled(*parts, surrogate, standardises)
        return float(loss), self._sign * np.asarray(gradient)[: len(y)]


def _stated_loss(
    formulation: Formulation,
    f: np.ndarray,
    multipliers: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
) -> tuple[float, np.ndarray, np.ndarray]:
    def averaged(f: Array, multipliers: Array) -> Array:
        return losses.averaged(formulation.loss(f, jnp.array(y), multipliers), weights)

    loss, (by_f, by_multipliers) = jax.value_and_grad(averaged, (0, 1))(f, multipliers)
    return float(loss), np.asarray(by_f), np.asarray(by_multipliers)


@partial(jax.jit, static_argnums=(3, 4))
@jax.value_and_grad
def _compiled(
    f: Array, y: Array, weights: Array, surrogate: losses.Surrogate, standardises: bool
) -> Array:
    return surrogate(losses.standardised(f, weights) if standardises else f, y, weights)
