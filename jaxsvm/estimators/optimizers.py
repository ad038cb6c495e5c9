"""The `optimizer` parameter: an optax name, a factory or an optax object."""

import inspect
from functools import lru_cache
from typing import Any

import optax

from jaxsvm.estimators.base import Estimator

_LEFT_OUT = "an optax object, which pickling left out"


class OptaxEstimator(Estimator):
    """An estimator whose pickle leaves out an optax object, since its closures cannot be stored."""

    optimizer: Any

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if _is_made(self.optimizer):
            return state | {"optimizer": _LEFT_OUT}
        return state


def make_optimizer(given: Any, learning_rate: float) -> tuple[optax.GradientTransformation, bool]:
    """The optimiser, and whether it took this rate, as a name or a factory that needs one does."""
    if isinstance(given, optax.GradientTransformation):
        return given, False
    if _is_made(given):
        return optax.GradientTransformationExtraArgs(given.init, given.update), False
    try:
        return _made(getattr(optax, given) if isinstance(given, str) else given, learning_rate)
    except (TypeError, AttributeError) as error:
        raise ValueError(
            "optimizer must be an optax optimiser, its name, or a function that returns one "
            "and needs no argument but `learning_rate`, "
            f"got {given!r}."
        ) from error


def _is_made(given: object) -> bool:
    """Some optimisers, such as `optax.MultiSteps`, are plain objects with these two methods."""
    return not isinstance(given, type) and hasattr(given, "init") and hasattr(given, "update")


# Each new optax object is a new closure, which would be compiled anew.
@lru_cache(maxsize=32)
def _made(factory: Any, learning_rate: float) -> tuple[optax.GradientTransformation, bool]:
    rate = inspect.signature(factory).parameters.get("learning_rate")
    needs_rate = rate is not None and rate.default in (rate.empty, None)
    optimizer = factory(learning_rate=learning_rate) if needs_rate else factory()
    return optax.with_extra_args_support(optimizer), needs_rate
