"""An array's type names the axes of its mesh, and must agree with those of the place of use."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jaxsvm.dual.layout import Function, T


def with_automatic_axes(function: Function) -> Function:
    """Explicit axes would ask every gather for its sharding, so they are lifted meanwhile.

    The results get them back. Of those only `rows` stay split, so that the rest can be indexed.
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
    """Inside `shard_map`, an array from outside keeps its type until it is copied.

    JAX 0.10 cannot differentiate a loop that holds such an array.
    """
    return jax.tree.map(jnp.copy, tree) if jax.sharding.get_abstract_mesh().manual_axes else tree


def explicit_mesh(arguments: Any) -> AbstractMesh | None:
    """The caller's mesh, set by `jax.set_mesh` or in an array's type, if it has explicit axes."""
    arrays = (leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)
