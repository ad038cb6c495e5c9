"""The base class of every estimator, which decides what its copies, pickles and files hold."""

import dataclasses
from collections.abc import Callable
from copy import copy, deepcopy
from typing import Any, Self

from jax.sharding import Mesh
from sklearn.base import BaseEstimator
from sklearn.utils import metadata_routing

from jaxsvm.dual.layout import Layout
from jaxsvm.estimators.descriptions import ENTRIES
from jaxsvm.io import legacy
from jaxsvm.mesh.layouts import layout_of
from jaxsvm.runtime.docstrings import fill_docstrings

# From version 1.10 on, scikit-learn's own estimators ask for `sample_weight` as this mixin does.
_AutoRequest: Any = getattr(metadata_routing, "AutoRequestMixin", type("AutoRequestMixin", (), {}))


class Estimator(_AutoRequest, BaseEstimator):
    """A copy in memory is whole. A pickle has no mesh, and no row that prediction does not need."""

    _keeps_rows = False  # The mark that `keep_rows` sets.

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
        return copied

    def __sklearn_clone__(self) -> Self:
        cloned = super().__sklearn_clone__()
        if "_keeps_rows" in vars(self):
            cloned._mark_to_keep_rows()
        return cloned

    def __getstate__(self) -> dict[str, Any]:
        if self._keeps_rows:
            stored = with_each(self, Estimator._mark_to_keep_rows)
        else:
            stored = copy(self)
            stored._drop_rows()
        state = vars(stored)
        # Devices belong to one process.
        state.pop("mesh", None)
        # The mark must reach a worker that will fit the estimator, and has then done its job.
        if any(name.endswith("_") for name in state):
            state.pop("_keeps_rows", None)
        return legacy.stamped(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A parameter that the state lacks, such as one of a later release, gets its default."""
        fields = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        super().__setstate__(
            {field.name: field.default for field in fields} | legacy.current(state)
        )

    def _drop_rows(self) -> None:
        """Drop the training rows that a stored model does not hold. This runs on a shallow copy."""

    def _compact(self) -> None:
        """Drop all that prediction does not need. This runs on a shallow copy."""
        self._drop_rows()

    def _require_rows(self, purpose: str) -> None:
        """Raise `DroppedRows` if the estimator was fitted, and has dropped training rows since."""

    def _mark_to_keep_rows(self) -> None:
        self._keeps_rows = True


class MeshEstimator(Estimator):
    """An estimator with the parameter `mesh`."""

    mesh: Mesh | None = None

    def __sklearn_clone__(self) -> Self:
        """Share the mesh, which JAX 0.7 cannot copy."""
        without = copy(self)
        without.mesh = None
        cloned = Estimator.__sklearn_clone__(without)
        cloned.mesh = self.mesh
        return cloned

    def _layout(self) -> Layout:
        layout = layout_of(self.mesh)
        if self.mesh is not None and self.mesh.is_multi_process:
            raise ValueError(
                "An estimator holds all its rows in one process, so its mesh must be of "
                "jax.local_devices(). Across processes, use shard_rows and the fit_* functions."
            )
        return layout


def with_each(value: Any, change: Callable[[Estimator], object]) -> Any:
    """Copy a nest of estimators shallowly, and apply `change` to each copy of this package's."""
    if type(value) in (list, tuple):
        return type(value)(with_each(part, change) for part in value)
    if not isinstance(value, BaseEstimator):
        return value
    copied = copy(value)
    if isinstance(copied, Estimator):
        change(copied)
    vars(copied).update({name: with_each(part, change) for name, part in vars(copied).items()})
    return copied
