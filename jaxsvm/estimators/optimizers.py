"""The `optimizer` parameter: an optax name, a factory or an optax object."""

import inspect
from typing import Any

import numpy as np
import optax
from sklearn.base import BaseEstimator

_LEFT_OUT = "an optax object, which pickling left out"


class OptaxEstimator(BaseEstimator):
    """An estimator whose pickle leaves out an optax object, since its closures cannot be stored."""

    optimizer: Any

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if isinstance(self.optimizer, optax.GradientTransformation):
            return state | {"optimizer": _LEFT_OUT}
        return state


def make_optimizer(given: Any, learning_rate: Any) -> optax.GradientTransformationExtraArgs:
    """The optimiser itself. A name, or a factory that needs a learning rate, gets this one."""
    advice = (
        "optimizer must be an optax optimiser without a line search, its name, "
        f"or a function that returns one, got {given!r}."
    )
    optimizer = getattr(optax, given, None) if isinstance(given, str) else given
    try:
        if callable(optimizer):
            rate = inspect.signature(optimizer).parameters.get("learning_rate")
            needs_rate = rate is not None and rate.default in (rate.empty, None)
            optimizer = optimizer(learning_rate=learning_rate) if needs_rate else optimizer()
        optimizer, point = optax.with_extra_args_support(optimizer), np.ones(1)
        optimizer.update(point, optimizer.init(point), point, value=1.0)
    except (TypeError, AttributeError) as error:
        raise ValueError(advice) from error
    return optimizer
