"""The `optimizer` parameter: an optax name, a factory or an optax object."""

import inspect
import pickle
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

import optax
from joblib import wrap_non_picklable_objects

from jaxsvm.estimators.base import Estimator

_LEFT_OUT = "an optax object, which pickling left out"
_VERSIONS = sys.version_info[:2], optax.__version__


class OptaxEstimator(Estimator):
    """An estimator whose `optimizer` may be an optax object, which does not pickle portably.

    Such an object is made of closures, which only the same Python and optax can load again. A
    pickle therefore has a note in its place. The pickle of an unfitted estimator, such as joblib
    sends to a worker, also holds the closures, as bytes that other versions leave unread.
    """

    optimizer: Any

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if not _is_made(self.optimizer):
            return state
        state = state | {"optimizer": _LEFT_OUT}
        if not any(name.endswith("_") for name in state):
            with suppress(pickle.PicklingError, TypeError):
                wrapped = wrap_non_picklable_objects(self.optimizer, keep_wrapper=False)
                state["_closures"] = _VERSIONS, pickle.dumps(wrapped)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        versions, closures = state.pop("_closures", (None, None))
        if versions == _VERSIONS:
            with suppress(ImportError, AttributeError):  # They may name code that is gone.
                state["optimizer"] = pickle.loads(closures)
        super().__setstate__(state)


def make_optimizer(given: Any, learning_rate: float) -> tuple[optax.GradientTransformation, bool]:
    """Return the optimiser, and whether it was built with `learning_rate` and not its own."""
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
    """Tell whether this is an optimiser already. Some, such as `MultiSteps`, are plain objects."""
    return not isinstance(given, type) and hasattr(given, "init") and hasattr(given, "update")


# Each new optax object is a new closure, which would be compiled anew.
@lru_cache(maxsize=32)
def _made(factory: Any, learning_rate: float) -> tuple[optax.GradientTransformation, bool]:
    rate = inspect.signature(factory).parameters.get("learning_rate")
    needs_rate = rate is not None and rate.default in (rate.empty, None)
    optimizer = factory(learning_rate=learning_rate) if needs_rate else factory()
    return optax.with_extra_args_support(optimizer), needs_rate
