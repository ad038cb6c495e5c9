"""Rows spread over a mesh, as whole arrays whose sums the compiler partitions."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxsvm.dual.layout import ONE_DEVICE, Axes, Function, Layout, T, at
from jaxsvm.dual.shards import Shard
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.ordering import pieces
from jaxsvm.kernels.product import product
from jaxsvm.kernels.rows import Rows, count, take


def layout_of(mesh: Any) -> Layout:
    return ONE_DEVICE if mesh is None else spread_over(mesh)


def spread_over(mesh: Any) -> "Spread":
    """The layout that a user's `mesh` asks for: rows over all of its axes."""
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            "mesh must be a jax.sharding.Mesh, such as "
            f'jax.make_mesh((jax.device_count(),), ("rows",)), got {mesh!r}.'
        )
    return Spread(Mesh(mesh.devices, mesh.axis_names))


@jax.tree_util.register_static
@dataclass(frozen=True)
class Spread(Layout):
    mesh: Mesh  # with automatic axes

    @property
    def devices(self) -> int:
        return self.mesh.size

    @property
    def device_list(self) -> list[Any]:
        return list(self.mesh.devices.flat)

    @property
    def shard(self) -> Shard:
        return Shard(self.mesh.axis_names, self.devices)

    def by_shard(self, function: Function, in_axes: Axes, out_axes: Axes) -> Function:
        ins, outs = jax.tree.map(self._spec, (in_axes, out_axes), is_leaf=lambda axis: axis is None)
        # The solver's loops carry arrays that start alike on all devices and then differ, which
        # the check refuses. Derivatives only pass through outputs that are split, and need none.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=ins, out_specs=outs, check_vma=False
        )

    def each(self, function: Function) -> Function:
        def of_device(own: tuple[Any, ...], common: dict[str, Any]) -> Any:
            results = function(*jax.tree.map(itemgetter(0), own), **common)
            return jax.tree.map(itemgetter(None), results)

        return lambda *own, **common: self.by_shard(of_device, (0, None), 0)(own, common)

    def own(self, index: Array, n: int) -> Array:
        return index % n

    def split(self, tree: T, axis: int = 0) -> T:
        return lax.with_sharding_constraint(tree, self.sharding(axis))

    def whole(self, tree: T) -> T:
        return lax.with_sharding_constraint(tree, self.sharding(None))

    def placed(self, tree: T) -> T:
        return jax.device_put(tree, self.callers_sharding())

    def entered(self, function: Function) -> Function:
        """Explicit axes would ask every gather for its sharding, so they are lifted meanwhile.

        The results get them back. Of those only `rows` stay split, so that the rest can be indexed.
        """

        def restored(path: Any, leaf: Array) -> Array:
            is_rows = jax.tree_util.GetAttrKey("rows") in path
            return jax.reshard(leaf, self._spec(0 if is_rows else None))

        def lifted(*arguments: Any) -> Any:
            if (explicit := _explicit_mesh(arguments)) is None:
                return function(*arguments)
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                results = function(*jax.reshard(arguments, self._spec(None)))
            with jax.sharding.use_abstract_mesh(explicit):
                return jax.tree.map_with_path(restored, results)

        return lifted

    def map(self, function: Function, lanes: Any) -> Any:
        def own_lanes(lanes: Any) -> Any:
            return lax.map(function, lanes)

        results = self.by_shard(own_lanes, 0, 0)(self._evened(lanes))
        return jax.tree.map(lambda leaf: leaf[: count(lanes)], results)

    def product(
        self, kernel: Kernel, A: Rows, B: Rows, weights: Array, *, wanted: Array, columns: Array
    ) -> Array:
        """Each device keeps its columns, and is shown the rows a shard's worth at a time."""
        axes = self.mesh.axis_names

        def own_sums(
            kernel: Kernel, A: Rows, wanted: Array, B: Rows, weights: Array, columns: Array
        ) -> Array:
            @jax.checkpoint
            def of_turn(index: Array) -> Array:
                own = take(A, index), at(wanted, index)
                rows, asked = lax.all_gather(own, axes, tiled=True)
                sums = product(kernel, rows, B, weights, wanted=asked, columns=columns)
                return lax.psum_scatter(sums, axes, tiled=True)

            size = pieces(len(wanted), self.devices)
            turns = jnp.arange(size * pieces(len(wanted), size)).reshape(-1, size)
            return lax.collapse(lax.map(of_turn, turns), 0, 2)[: len(wanted)]

        if count(A) == 0:
            return super().product(kernel, A, B, weights, wanted=wanted, columns=columns)
        sums = self.by_shard(own_sums, (None, 0, 0, 0, 0, 0), 0)
        return sums(kernel, *self._evened((A, wanted)), B, weights, columns)[: count(A)]

    def sharding(self, axis: int | None) -> NamedSharding:
        return NamedSharding(self.mesh, self._spec(axis))

    def callers_sharding(self) -> NamedSharding:
        """By rows. Under `jax.set_mesh`, an array must have the axis types that were set."""
        context = jax.sharding.get_abstract_mesh()
        if context.empty:
            return self.sharding(0)
        if context.shape_tuple != self.mesh.shape_tuple:
            raise ValueError(
                f"mesh has the axes {dict(self.mesh.shape)}, but the call is inside jax.set_mesh "
                f"or jax.shard_map on {dict(context.shape)}. Use one mesh."
            )
        if context.manual_axes:
            raise ValueError(
                "This call already runs on one device of a mesh, inside jax.shard_map or a cv_loss "
                "with a mesh. Give the mesh to only one of them."
            )
        return NamedSharding(self.mesh.update(axis_types=context.axis_types), self._spec(0))

    def _spec(self, axis: int | None) -> PartitionSpec:
        return PartitionSpec(*() if axis is None else (*[None] * axis, self.mesh.axis_names))

    def _evened(self, rows: Rows) -> Rows:
        """With the last one repeated until the devices divide them."""
        lacking = -count(rows) % self.devices
        return take(rows, jnp.arange(count(rows) + lacking)) if lacking else rows


def _explicit_mesh(arguments: Any) -> AbstractMesh | None:
    """The caller's mesh, set by `jax.set_mesh` or in an array's type, if it has explicit axes."""
    arrays = (leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)
