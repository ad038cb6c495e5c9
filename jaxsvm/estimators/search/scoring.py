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
from jaxsvm.estimators.classifier import DualClassifier
from jaxsvm.estimators.formulation import FormulationEstimator
from jaxsvm.estimators.search import scorers
from jaxsvm.estimators.search.tunable import formulation_of, values_of
from jaxsvm.estimators.steps import Steps
from jaxsvm.estimators.svr import QuantileSVR
from jaxsvm.machines.formulation import Formulation
from jaxsvm.machines.pairs import least_values
from jaxsvm.runtime.arrays import padded
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.settings import own_settings
from jaxsvm.tuning import losses
from jaxsvm.tuning.adjoint import padded_length

_NOT_A_LOSS = (
    "A function of two arguments as scoring must be a JAX loss(f, y), where lower is better. NumPy "
    "code has no gradient: wrap such a metric in sklearn.metrics.make_scorer."
)


class Loss(NamedTuple):
    """The smooth loss of one fold, and its gradients."""

    value: float
    by_values: np.ndarray
    by_multipliers: np.ndarray | float = 0  # A formulation's own loss may read the multipliers.


class Scoring:
    """A search's `scoring` argument, resolved for an estimator and its classes."""

    def __init__(self, scoring: Any, refit: Any, estimator: Any, classes: Any) -> None:
        """`classes` is None for regression. Of several scores, `refit` names the one to raise."""
        self.scorers = scorers.scorers_of(scoring, estimator, classes)
        self.ignores_weights = False  # Whether a scorer has turned out to take none.
        self._several = several = scorers.by_name(scoring, estimator)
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

    @property
    def absolute(self) -> bool:
        """Whether the score is one of absolute errors."""
        return not self._own_loss and self._nearest[0].surrogate is losses.absolute_error

    @property
    def only_predicts(self) -> bool:
        """Whether the scorers do nothing with the estimator and X but predict."""
        return bool(self._own_loss) or not any(map(scorers.is_function, self._several.values()))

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
        values = values_of(steps.last, steps.transform(X))
        weights = inputs.row_weights(sample_weight, len(y))
        with own_settings():
            return -self.loss(steps.last, values, steps.transform_targets(y), weights).value

    def loss(self, model: Any, values: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Loss:
        """Compute the smooth loss of the SVM's values, and its gradient."""
        classes = getattr(model, "classes_", self._classes)
        if classes is not None:
            # No parameter can make up for a class that the fold never saw.
            weights = weights * np.isin(y, classes)
            y = np.searchsorted(classes, y).clip(max=len(classes) - 1)
        else:
            y = y.astype(float)
        if not weights.any():
            return Loss(0.0, np.zeros_like(values))
        if isinstance(model, FormulationEstimator) and not self._own_loss:
            if model.formulation.loss is not Formulation.loss:
                return _users_loss(
                    formulation_of(model).loss, values, y, weights, model.multipliers_
                )
            if classes is not None and len(classes) > 2:
                raise ValueError(
                    f"To be tuned on {len(classes)} classes, {model.formulation.__name__} must "
                    "define loss(self, f, y, multipliers)."
                )
        y = 2 * y - 1.0 if classes is not None and len(classes) <= 2 else y
        n_paired = len(classes) if isinstance(model, DualClassifier) and values.ndim == 2 else 0
        if own := self._own_loss:
            try:
                return _users_loss(lambda f, y: own(_by_class(f, n_paired), y), values, y, weights)
            except TypeError as error:
                raise ValueError(f"{_NOT_A_LOSS} It raised: {error}") from error
        nearest, sign = self._nearest
        surrogate = nearest.surrogate
        if isinstance(model, QuantileSVR):
            surrogate = losses.Pinball(tuple(np.ravel(model.quantile).tolist()))
        parts = (padded(a.T, padded_length(len(y))).T for a in (sign * values, sign * y, weights))
        loss, gradient = _compiled(*parts, surrogate, n_paired, is_outlier_detector(model))
        return Loss(float(loss), sign * np.asarray(gradient)[: len(y)])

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


def _users_loss(
    loss: Callable[..., Array], f: np.ndarray, y: np.ndarray, weights: np.ndarray, *others: Any
) -> Loss:
    """Average `loss(f, y, *others)` over the rows with weight, and give its gradients too."""
    live = np.flatnonzero(weights)

    def averaged(f: Array, *others: Array) -> Array:
        found = loss(f[live], jnp.array(y[live]), *others)
        return losses.averaged(found, weights[live], weighted=bool(np.ptp(weights[live])))

    value, gradients = jax.value_and_grad(averaged, range(1 + len(others)))(f, *others)
    return Loss(float(value), *map(np.asarray, gradients))


@own_settings()
@partial(bounded_jit, static_argnums=(3, 4, 5))
@jax.value_and_grad
def _compiled(
    f: Array, y: Array, weights: Array, surrogate: losses.Surrogate, n_paired: int, rescales: bool
) -> Array:
    f = losses.standardised(f, weights) if rescales else _by_class(f, n_paired)
    return surrogate(f, y, weights)


def _by_class(f: Array, n_paired: int) -> Array:
    """If f has a column for each pair of so many classes, turn it into a score for each class."""
    return least_values(f, np.ones(n_paired, bool)) if n_paired else f
