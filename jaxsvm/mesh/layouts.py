"""The layouts of rows on a mesh of devices, and helpers for a caller's own mesh.

`Spread` holds the rows as whole arrays, whose sums the compiler partitions. `Shard` is one device's
part of those arrays inside `shard_map`, where the devices exchange values explicitly.
"""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxsvm.dual.layout import ONE_DEVICE, Axes, Function, Layout, T
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.product import product
from jaxsvm.kernels.rows import Rows, count, take
from jaxsvm.runtime.arrays import at, pieces


def layout_of(mesh: Any) -> Layout:
    return ONE_DEVICE if mesh is None else spread_over(mesh)


def spread_over(mesh: Any) -> "Spread":
    """Return the layout that spreads the rows over all axes of a user's `mesh`."""
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            "mesh must be a jax.sharding.Mesh, such as "
            f'jax.sharding.Mesh(jax.devices(), ("rows",)), got {mesh!r}.'
        )
    return Spread(Mesh(mesh.devices, mesh.axis_names))


def fetched(values: Any) -> Any:
    """Fetch a whole array to this host, even from other processes. A tracer is left as it is."""
    shared = _is_known(values) and not values.is_fully_addressable
    return process_allgather(values, tiled=True) if shared else jax.device_get(values)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Shard(Layout):
    """One device's part of the rows, inside `shard_map`.

    Each device has its own index of a block, in which the places that other devices fill look
    empty. So writing to a block's rows needs no exchange, and reading them is one sum over the
    devices.
    """

    axes: tuple[str, ...]
    count: int

    @property
    def parts(self) -> int:
        return self.count

    @property
    def of_one(self) -> Layout:
        return ONE_DEVICE

    def rows(self, rows: Rows, index: Array) -> Rows:
        places = index.ravel()
        own = places < count(rows)

        def gathered(leaf: Array) -> Array:
            return self._total(jnp.where(own.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, 0), leaf)

        filled = self._total(own, own)
        # An empty place repeats a row, since not every kernel is defined at 0.
        order = jnp.where(filled, jnp.arange(len(places)), filled.argmax())
        return take(jax.tree.map(gathered, take(rows, places)), order.reshape(index.shape))

    def get(self, values: Array, index: Array) -> Array:
        return self._total(at(values, index), values)

    def top(self, scores: Array, eligible: Array, k: int) -> Array:
        n = len(scores)
        own = super().top(scores, eligible, min(k, n))
        candidates = at(scores.astype(jnp.float32), own, -jnp.inf)
        candidates = lax.all_gather(candidates, self.axes, tiled=True)
        candidates = jnp.pad(candidates, (0, max(k - len(candidates), 0)), constant_values=-jnp.inf)
        owner, place = jnp.divmod(lax.top_k(candidates, k)[1], len(own))
        return jnp.where(owner == self._position, own[place], n)

    def queued(self, index: Array, n: int, size: int) -> Array:
        places = jnp.arange(size) - self._before((index < n).sum())
        return jnp.where(places >= 0, at(index, places, n), n)

    def max(self, values: Array, mask: Array) -> Array:
        return lax.pmax(super().max(values, mask), self.axes)

    def sum(self, values: Array) -> Array:
        return lax.psum(super().sum(values), self.axes)

    def cumsum(self, values: Array) -> Array:
        own = super().cumsum(values)
        return own + self._before(own[-1])

    def largest(self, values: Array, mask: Array) -> Array:
        leader = lax.all_gather(super().max(values, mask), self.axes).argmax(0)
        return super().largest(values, mask) & (leader == self._position)

    def agreed(self, tree: T) -> T:
        """Give all devices the first one's values, or rounding could split them and deadlock."""
        first = self._position == 0
        return jax.tree.map(lambda leaf: self._total(jnp.where(first, leaf, 0), leaf), tree)

    @property
    def _position(self) -> Array:
        return lax.axis_index(self.axes)

    def _total(self, values: Array, like: Array) -> Array:
        return lax.psum(values, self.axes).astype(like.dtype)

    def _before(self, values: Array) -> Array:
        """Return the sum of the values on the devices that come before this one."""
        earlier = jnp.arange(self.count) < self._position
        return jnp.where(earlier, lax.all_gather(values, self.axes, axis=values.ndim), 0).sum(-1)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Spread(Layout):
    mesh: Mesh  # Its axes are automatic.

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as the layout of one device, since devices belong to one process."""
        return Layout, ()

    @property
    def devices(self) -> int:
        return self.mesh.size

    @property
    def device_list(self) -> list[jax.Device]:
        return list(self.mesh.devices.flat)

    @property
    def of_one(self) -> Layout:
        return ONE_DEVICE

    @property
    def shard(self) -> Shard:
        return Shard(self.mesh.axis_names, self.devices)

    def by_shard(self, function: Function, in_axes: Axes, out_axes: Axes) -> Function:
        ins, outs = jax.tree.map(self._spec, (in_axes, out_axes), is_leaf=lambda axis: axis is None)
        # The solver's loops carry arrays that start alike on all devices and then differ, which
        # `check_vma` refuses. Derivatives pass only through split outputs, so they do not need that
        # check.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=ins, out_specs=outs, check_vma=False
        )

    def own(self, index: Array, n: int) -> Array:
        return index % n

    def split(self, tree: T, axis: int = 0) -> T:
        return lax.with_sharding_constraint(tree, self.sharding(axis))

    def whole(self, tree: T) -> T:
        return lax.with_sharding_constraint(tree, self.sharding(None))

    def placed(self, tree: T) -> T:
        """Shard concrete arrays. Tracers wait for `split`, as `device_put` would split a batch."""
        sharding = self.callers_sharding()
        return jax.tree.map(
            lambda x: self.adopted(x) if _is_traced(x) else jax.device_put(x, sharding), tree
        )

    def adopted(self, tree: T) -> T:
        return jax.tree.map(
            lambda x: jax.device_put(x, self.callers_sharding(None)) if self._lacks(x) else x, tree
        )

    def entered(self, function: Function) -> Function:
        return with_automatic_axes(function)

    def map(self, function: Function, batch: Rows, *common: object) -> Rows:
        """Map the function over the batch, with a share of the items on each device.

        Pass arrays of the mesh in `common`, since some operations refuse one that is closed over.
        """

        def own_items(batch: Rows, *common: object) -> Rows:
            first = jax.tree.map(itemgetter(0), batch)
            of_item, closed = jax.closure_convert(function, first, *common)
            return ONE_DEVICE.map(of_item, batch, *common, *with_inner_type(closed))

        shared_out = self.by_shard(own_items, (0, *[None] * len(common)), 0)
        results = shared_out(self._evened(batch), *common)
        return jax.tree.map(lambda leaf: leaf[: count(batch)], results)

    def product(
        self, kernel: Kernel, A: Rows, B: Rows, weights: Array, *, wanted: Array, columns: Array
    ) -> Array:
        """Compute K(A, B) @ weights. Each device keeps its part of B, and sees A in turns.

        A turn gathers about as many rows of A as one shard holds.
        """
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

    def callers_sharding(self, axis: int | None = 0) -> NamedSharding:
        """Return the sharding with the axis types of any `jax.set_mesh`, as an array must have."""
        context = jax.sharding.get_abstract_mesh()
        if context.empty:
            return self.sharding(axis)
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
        return NamedSharding(self.mesh.update(axis_types=context.axis_types), self._spec(axis))

    def _lacks(self, leaf: Any) -> bool:
        """Tell whether an array may be committed to other devices, or to these in another order."""
        if _is_traced(leaf):
            # Only a tracer's type shows its mesh. Under `jit`, which traces even a constant, no
            # array can be moved.
            own = jax.typeof(leaf).sharding.mesh.shape_tuple == self.mesh.shape_tuple
            return not own and not _is_traced(jnp.zeros(()))
        if not (_is_known(leaf) and leaf.committed):
            return False
        mesh = getattr(leaf.sharding, "mesh", None)
        return mesh is None or list(mesh.devices.flat) != self.device_list

    def _spec(self, axis: int | None) -> PartitionSpec:
        return PartitionSpec(*() if axis is None else (*[None] * axis, self.mesh.axis_names))

    def _evened(self, rows: Rows) -> Rows:
        """Repeat the last row until the number of devices divides the number of rows."""
        lacking = -count(rows) % self.devices
        return take(rows, jnp.arange(count(rows) + lacking)) if lacking else rows


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _is_known(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not _is_traced(leaf)


def with_automatic_axes(function: Function) -> Function:
    """Wrap the function so that it runs with any explicit mesh axes made automatic.

    With explicit axes, every gather would have to state its sharding. The results get the explicit
    axes back. Only their `rows` stay split, so that the other arrays can be indexed.
    """

    def lifted(*arguments: Any) -> Any:
        if (explicit := explicit_mesh(arguments)) is None:
            return function(*arguments)
        names = explicit.axis_names

        def restored(path: Any, leaf: Array) -> Array:
            is_rows = jax.tree_util.GetAttrKey("rows") in path
            return jax.reshard(leaf, PartitionSpec(names) if is_rows else PartitionSpec())

        automatic = explicit.update(axis_types=(AxisType.Auto,) * len(names))
        with jax.sharding.use_abstract_mesh(automatic):
            results = function(*jax.reshard(arguments, PartitionSpec()))
        with jax.sharding.use_abstract_mesh(explicit):
            return jax.tree.map_with_path(restored, results)

    return lifted


def with_inner_type(tree: T) -> T:
    """Copy the arrays if this is inside `shard_map`, which gives them the type used there.

    An array from outside keeps its outer type until it is copied, and JAX 0.10 cannot differentiate
    a loop that holds such an array.
    """
    return jax.tree.map(jnp.copy, tree) if jax.sharding.get_abstract_mesh().manual_axes else tree


def explicit_mesh(arguments: Any) -> AbstractMesh | None:
    """Return the caller's mesh if it has explicit axes, from `jax.set_mesh` or an array's type."""
    arrays = (leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)
