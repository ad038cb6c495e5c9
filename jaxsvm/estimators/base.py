"""What every estimator adds to scikit-learn's base class."""

from copy import deepcopy
from typing import Any, Self

from jax.sharding import Mesh
from sklearn.base import BaseEstimator
from sklearn.utils import metadata_routing

# From version 1.10 on, scikit-learn's own estimators ask for `sample_weight` as this mixin does.
_AutoRequest: Any = getattr(metadata_routing, "AutoRequestMixin", type("AutoRequestMixin", (), {}))


class Estimator(_AutoRequest, BaseEstimator):
    """A copy is whole, although a pickle leaves out a mesh and an optax object."""

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        copied.__dict__.update(vars(self))
        return copied

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = object.__new__(type(self))
        for name, value in vars(self).items():
            copied.__dict__[name] = value if isinstance(value, Mesh) else deepcopy(value, memo)
        copied._restored()
        return copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._restored()

    def _restored(self) -> None:
        """Set again what copying or loading the attributes has lost."""
