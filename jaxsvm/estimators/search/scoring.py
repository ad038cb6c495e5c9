"""The true scores that a search reports, beside the smooth loss that it descends."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn import config_context
from sklearn.base import is_outlier_detector

from jaxsvm.estimators import inputs
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.formulation import FormulationEstimator
from jaxsvm.estimators.search import scorers
from jaxsvm.estimators.search.tunable import checked_rows, values_of
from jaxsvm.estimators.steps import Steps
from jaxsvm.estimators.svr import QuantileSVR
from jaxsvm.machines.formulation import Formulation
from jaxsvm.machines.pairs import class_pairs, least_values
from jaxsvm.runtime.arrays import padded
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.settings import own_settings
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
        self.scorers = scorers.scorers_of(scoring, estimator, classes)
        self.ignores_weights = False  # Whether a scorer has turned out to take none.
        several = scorers.by_name(scoring, estimator)
        self.key = refit if isinstance(refit, str) else next(iter(several))
        if len(several) > 1 and (refit is True or self.key not in several):
            raise ValueError(
                f"With several scores, refit must be one of {list(several)}, a function or False, "
                f"got {refit!r}."
            )
        self.key = self.key if self.key in several or callable(scoring) else next(iter(several))
        # A function that returns several scores is one scorer, whatever `refit` names.
        self.main = self.key if self.key in several else "score"
        self._own_loss = scoring if scorers.is_loss(scoring) else None
        self._classes, self._given = classes, several[self.main]
        default = "r2" if classes is None else "accuracy"
        default = "d2_pinball" if isinstance(Steps(estimator).last, QuantileSVR) else default
        named = default if self._given is None else self._given
        self.name = named if isinstance(named, str) else self.key

    @cached_property
    def _nearest(self) -> tuple[scorers.Nearest, int]:
        """The surrogate loss, and the sign that makes the scorer's positive class the second."""
        metric = scorers.metric_of(self._given, self._classes)
        nearest = scorers.nearest(metric, self._classes)
        return nearest, -1 if nearest.one_sided and metric.positive == 0 else 1

    @property
    def thresholded(self) -> bool:
        """Whether weighting the classes can raise the score."""
        return self._classes is not None and not self._own_loss and self._nearest[0].thresholded

    def scores(
        self, estimator: Any, X: Any, y: Any, params: dict[str, dict[str, Any]], loss: float
    ) -> dict[str, float]:
        """Call the scorers that `params` names, each with its own keyword arguments."""
        if self._own_loss:
            return {self.key: -loss}
        found = {name: self._called(name, estimator, X, y, own) for name, own in params.items()}
        if not isinstance(several := found.get("score"), dict):
            return {self.key: found.pop(self.main)} | found
        if self.key not in several and self.key != "score":
            raise ValueError(f"refit must name one of the scores, which are {list(several)}.")
        return {self.key: next(iter(several.values()))} | several

    def negated_loss(self, estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Score a fitted estimator by the user's own loss, as a scikit-learn scorer does."""
        steps, y = Steps(estimator), np.asarray(y)
        values = values_of(steps.last, checked_rows(steps.last, steps.transform(X)))
        weights = inputs.row_weights(sample_weight, len(y))
        with own_settings():
            return -self.loss(steps.last, values, steps.transform_targets(y), weights)[0]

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
                return _users_loss(
                    model._formulation().loss, values, y, weights, model.multipliers_
                )
            if classes is not None and len(classes) > 2:
                raise ValueError(
                    f"To be tuned on {len(classes)} classes, {model.formulation.__name__} must "
                    "define loss(self, f, y, multipliers)."
                )
        y = 2 * y - 1.0 if classes is not None and len(classes) <= 2 else y
        if isinstance(model, QuantileSVR):
            return self._with_gradient(values, y, weights, losses.Pinball(tuple(model._quantiles)))
        surrogate = self._nearest[0].surrogate
        if values.ndim == 1 or not isinstance(model, DualEstimator):
            return self._with_gradient(values, y, weights, surrogate, is_outlier_detector(model))
        f, (first, second) = (
            least_values(values, np.ones(len(classes), bool)),
            class_pairs(len(classes)),
        )
        loss, by_f = self._with_gradient(f, y, weights, surrogate)
        by_first = by_f[:, first] * (f[:, first] == values)
        return loss, by_first - by_f[:, second] * (f[:, second] == -values)

    def _called(self, name: str, estimator: Any, X: Any, y: Any, params: dict[str, Any]) -> Any:
        # The weights are already dealt out, and a Pipeline that routed them would want a request.
        routes = False if params.keys() == {"sample_weight"} else None
        try:
            with config_context(enable_metadata_routing=routes):
                return self.scorers[name](estimator, X, y, **params)
        except TypeError as error:
            if "sample_weight" not in params or "argument 'sample_weight'" not in str(error):
                raise
        self.ignores_weights = True
        others = {key: value for key, value in params.items() if key != "sample_weight"}
        return self._called(name, estimator, X, y, others)

    def _with_gradient(
        self,
        f: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        surrogate: losses.Surrogate,
        standardises: bool = False,
    ) -> tuple[Any, ...]:
        if self._own_loss:
            try:
                return _users_loss(self._own_loss, f, y, weights)
            except (jax.errors.JAXTypeError, TypeError) as error:
                raise ValueError(f"{_NOT_A_LOSS} It raised: {error}") from error
        size = next(_ROWS * 4**k for k in range(16) if _ROWS * 4**k >= len(y))
        sign = self._nearest[1]
        parts = (padded(part.T, size).T for part in (sign * f, sign * y, weights))
        loss, gradient = _compiled(*parts, surrogate, standardises)
        return float(loss), sign * np.asarray(gradient)[: len(y)]


def _users_loss(
    loss: Callable[..., Array], f: np.ndarray, y: np.ndarray, weights: np.ndarray, *others: Any
) -> tuple[Any, ...]:
    """Average `loss(f, y, *others)` over the rows with weight, and give its gradients too."""
    live = np.flatnonzero(weights)

    def averaged(f: Array, *others: Array) -> Array:
        found = loss(f[live], jnp.array(y[live]), *others)
        return losses.averaged(found, weights[live], weighted=bool(np.ptp(weights[live])))

    value, gradients = jax.value_and_grad(averaged, range(1 + len(others)))(f, *others)
    return float(value), *map(np.asarray, gradients)


@partial(bounded_jit, static_argnums=(3, 4))
@jax.value_and_grad
def _compiled(
    f: Array, y: Array, weights: Array, surrogate: losses.Surrogate, standardises: bool
) -> Array:
    return surrogate(losses.standardised(f, weights) if standardises else f, y, weights)
