"""The `mesh` parameter."""

from typing import Any

from jax.sharding import Mesh

from jaxsvm.dual.layout import Layout
from jaxsvm.estimators.base import Estimator
from jaxsvm.mesh.layouts import layout_of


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
