"""`scoring`: the true metric that a search reports, beside the smooth loss that it descends."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn import metrics

from jaxsvm.estimators import padding
from jaxsvm.estimators.search.tunable import Outputs
from jaxsvm.machines.pairs import least_values
from jaxsvm.runtime.arrays import padded
from jaxsvm.tuning import losses

_NOT_A_LOSS = (
    "A function as scoring must be a JAX loss(f, y), where lower is better. NumPy code has no "
    "gradient. A scikit-learn metric or scorer has no gradient either: give its name instead."
)


class _Named(NamedTuple):
    metric: Callable[..., float]
    stand_in: losses.StandIn
    binary: bool = False
    ranks: bool = False  # whether the metric takes f instead of the predictions
    sign: int = 1


_f1 = partial(metrics.f1_score, zero_division=0)
_CLASSIFICATION = {
    "accuracy": _Named(metrics.accuracy_score, losses.error),
    "balanced_accuracy": _Named(metrics.balanced_accuracy_score, losses.balanced_error),
    "f1": _Named(_f1, losses.f1, binary=True),
    "f1_macro": _Named(partial(_f1, average="macro"), losses.f1_macro),
    "f1_weighted": _Named(partial(_f1, average="weighted"), losses.f1_weighted),
    "roc_auc": _Named(metrics.roc_auc_score, losses.roc_auc, binary=True, ranks=True),
    "average_precision": _Named(
        metrics.average_precision_score, losses.average_precision, binary=True, ranks=True
    ),
}
_REGRESSION = {
    "r2": _Named(metrics.r2_score, losses.unexplained),
    "neg_mean_squared_error": _Named(metrics.mean_squared_error, losses.squared_error, sign=-1),
    "neg_root_mean_squared_error": _Named(
        metrics.root_mean_squared_error, losses.root_squared_error, sign=-1
    ),
    "neg_mean_absolute_error": _Named(metrics.mean_absolute_error, losses.absolute_error, sign=-1),
}


class Judged(NamedTuple):
    score: float
    loss: float
    factors: np.ndarray  # the gradient of the loss in the values


class Scoring:
    def __init__(self, scoring: Any, classes: np.ndarray | None) -> None:
        """`classes` is None for regression."""
        table = _REGRESSION if classes is None else _CLASSIFICATION
        self.name = "score" if callable(scoring) else scoring or next(iter(table))
        self._own, self._named = None, None
        if callable(scoring):
            self._own = _checked_loss(scoring)
        elif isinstance(self.name, str) and self.name in table:
            self._named = table[self.name]
        else:
            raise ValueError(
                f"scoring must be one of {list(_CLASSIFICATION)} for a classifier, one of "
                f"{list(_REGRESSION)} for a regressor, or a JAX function loss(f, y), "
                f"got {scoring!r}."
            )
        self._positive, self._sign = None, 1
        if self._named and self._named.binary and classes is not None:
            if len(classes) > 2:
                raise ValueError(f"scoring={scoring!r} is for 2 classes, and y has {len(classes)}.")
            # As in scikit-learn, the label 1 is the positive one if there is such a label.
            self._sign = -1 if classes.tolist()[0] == 1 else 1
            self._positive = classes[int(self._sign > 0)]

    def judge(self, model: Any, found: Outputs, y: np.ndarray, weights: np.ndarray) -> Judged:
        loss, factors = self._loss(model, found, y, weights)
        return Judged(self.score(model, found, y, weights) if self._named else -loss, loss, factors)

    def score(self, model: Any, found: Outputs, y: np.ndarray, weights: np.ndarray) -> float:
        if self._named is None:
            return -self._loss(model, found, y, weights)[0]
        guesses = self._sign * found.values if self._named.ranks else found.predictions
        if self._positive is not None:
            y = y == self._positive
            guesses = guesses if self._named.ranks else guesses == self._positive
        return self._named.sign * float(self._named.metric(y, guesses, sample_weight=weights))

    def _loss(
        self, model: Any, found: Outputs, y: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        classes = getattr(model, "classes_", ())
        if len(classes):
            # No parameter can make up for a class that the fold never saw.
            weights = weights * np.isin(y, classes)
            y = np.searchsorted(classes, y).clip(max=len(classes) - 1)
            y = y if len(classes) > 2 else 2.0 * y - 1
        if not weights.any():
            return 0.0, np.zeros_like(found.values)
        paired, values = len(classes) * found.paired, found.values
        if self._named is None:
            loss, factors = _with_gradient(values, y, weights, self._own_loss, paired)
            return float(loss), np.asarray(factors)
        size = padding.padded_size(len(y))
        parts = self._sign * values, self._sign * y, weights
        f, y_padded, weights = (padded(part.T, size).T for part in parts)
        loss, factors = _compiled(f, y_padded, weights, self._named.stand_in, paired)
        return float(loss), self._sign * np.asarray(factors)[: len(y)]

    def _own_loss(self, f: Array, y: Array, weights: Array) -> Array:
        assert self._own
        try:
            return losses.averaged(self._own(f, jnp.asarray(y)), weights)
        except jax.errors.JAXTypeError as error:
            raise ValueError(_NOT_A_LOSS) from error


def _checked_loss(loss: Callable[..., Array]) -> Callable[..., Array]:
    try:
        inspect.signature(loss).bind("f", "y")
    except TypeError as error:
        raise ValueError(_NOT_A_LOSS) from error
    return loss


@jax.value_and_grad
def _with_gradient(
    values: Array, y: Array, weights: Array, loss: losses.StandIn, paired_classes: int
) -> Array:
    f = least_values(values, jnp.ones(paired_classes, bool)) if paired_classes else values
    return loss(f, y, weights)


_compiled = jax.jit(_with_gradient, static_argnums=(3, 4))
