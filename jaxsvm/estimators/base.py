"""What every estimator adds to scikit-learn's base class."""

from copy import deepcopy
from typing import Any, Self

from jax.sharding import Mesh
from sklearn.base import BaseEstimator
from sklearn.utils import metadata_routing

from jaxsvm.dual.layout import Layout
from jaxsvm.estimators.descriptions import ENTRIES
from jaxsvm.mesh.layouts import layout_of
from jaxsvm.runtime.docstrings import fill_docstrings

# From version 1.10 on, scikit-learn's own estimators ask for `sample_weight` as this mixin does.
_AutoRequest: Any = getattr(metadata_routing, "AutoRequestMixin", type("AutoRequestMixin", (), {}))


class Estimator(_AutoRequest, BaseEstimator):
    """A copy is whole, although a pickle leaves out a mesh and an optax object."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        fill_docstrings(ENTRIES, cls)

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


class MeshEstimator(Estimator):
    """An estimator whose pickle leaves out its mesh, since devices belong to one process."""

    mesh: Mesh | None = None  # also for a pickle that lacks the attribute

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"mesh": None}

    def _layout(self) -> Layout:
        layout = layout_of(self.mesh)
        if self.mesh is not None and self.mesh.is_multi_process:
            raise ValueError(
                "An estimator holds all its rows in one process, so its mesh must be of "
                "jax.local_devices(). Across processes, use shard_rows and the fit_* functions."
            )
        return layout
