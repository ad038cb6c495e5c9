"""Layouts: where a problem's rows are stored, and every operation that depends on that.

`Layout` keeps the rows in JAX arrays on one device, and `HostLayout` in NumPy arrays. In
`mesh/layouts.py`, `Spread` keeps them on several devices, as whole arrays that the compiler
partitions, and `Shard` is one device's part of those arrays, inside `shard_map`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.dual.backends import JaxBackend, NumPyBackend
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.product import product
from jaxsvm.kernels.rows import Rows, take
from jaxsvm.runtime.arrays import Values, at

T = TypeVar("T")
Function: TypeAlias = Callable[..., Any]
Axes: TypeAlias = Any  # As `vmap` takes them: each array's axis that runs over the rows, or None.


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """All rows in JAX arrays on one device. Many methods do nothing here, and matter on a mesh.

    An index names the row at each place of a block. The index one past the end marks an empty
    place.
    """

    xp: ClassVar[ModuleType] = jnp

    @property
    def backend(self) -> JaxBackend:
        """The arithmetic on each device."""
        return JaxBackend()

    # An outer iteration needs the methods below. The rest of it is elementwise, or works on one
    # block.

    @property
    def parts(self) -> int:
        """The number of shards that make up a whole array, which is 1 outside `by_shard`."""
        return 1

    def rows(self, rows: Rows, index: Array) -> Rows:
        return take(rows, index)

    def get(self, values: Values, index: Values) -> Values:
        return at(values, index)

    def top(self, scores: Values, eligible: Values, k: int) -> Values:
        """Return the indices of the k highest eligible scores, padded with empty places."""
        # `top_k` is about 40 times faster in float32 than in float64.
        best, index = lax.top_k(jnp.where(eligible, scores.astype(jnp.float32), -jnp.inf), k)
        return jnp.where(best > -jnp.inf, index, len(scores))

    def queued(self, index: Array, n: int, size: int) -> Array:
        """Join each shard's `index` into its n rows end to end, in a block of `size` places."""
        return index

    def in_order(self, index: Values) -> Values:
        """Sort the variables into the order in which their block of K is quickest to get."""
        return index

    def max(self, values: Values, mask: Values) -> Values:
        return self.xp.where(mask, values, -jnp.inf).max(0)

    def sum(self, values: Values) -> Values:
        return values.sum(0)

    def cumsum(self, values: Values) -> Values:
        return values.cumsum(0)

    def largest(self, values: Values, mask: Values) -> Values:
        """Return a mask that marks only the largest of the masked values."""
        places = self.xp.arange(len(mask)).reshape(-1, *[1] * (mask.ndim - 1))
        return mask & (places == self.xp.where(mask, values, -jnp.inf).argmax(0))

    def agreed(self, tree: T) -> T:
        """Make values that each shard has computed for itself identical on all shards."""
        return tree

    # A fit needs the methods below before and after its iterations.

    @property
    def devices(self) -> int:
        return 1

    @property
    def device_list(self) -> list[jax.Device]:
        """The devices in use. An empty list leaves the choice to JAX."""
        return []

    @property
    def of_one(self) -> "Layout":
        """The layout of a problem that is not spread over devices."""
        return self

    @property
    def shard(self) -> "Layout":
        """The layout inside `by_shard`."""
        return self

    def by_shard(self, function: Function, in_axes: Axes, out_axes: Axes) -> Function:
        """Wrap the function so that it runs on each device's part of its arguments."""
        return function

    def own(self, index: Array, n: int) -> Array:
        """Inside `by_shard`, turn global indices of this device's n rows into local ones."""
        return index

    def split(self, tree: T, axis: int = 0) -> T:
        """Shard the arrays, with an equal part of this axis on each device."""
        return tree

    def whole(self, tree: T) -> T:
        """Replicate the arrays on every device."""
        return tree

    def placed(self, tree: T) -> T:
        """Apply `split` to a caller's arrays, whichever devices they are on."""
        return tree

    def adopted(self, tree: T) -> T:
        """Copy to this layout's devices any array that is committed to other devices."""
        return tree

    def entered(self, function: Function) -> Function:
        """Wrap the function so that it also works if the caller's mesh has explicit axes."""
        return function

    def map(self, function: Function, batch: Rows, *common: object) -> Rows:
        """Stack function(item, *common) for each item of the batch. Devices share the items."""
        return lax.map(lambda item: function(item, *common), batch)

    def product(
        self, kernel: Kernel, A: Rows, B: Rows, weights: Values, *, wanted: Values, columns: Values
    ) -> Values:
        return product(kernel, A, B, weights, wanted=wanted, columns=columns)


@jax.tree_util.register_static
@dataclass(frozen=True)
class HostLayout(Layout):
    """All rows in NumPy arrays."""

    xp: ClassVar[ModuleType] = np
    compiles: bool = True  # Whether SMO is compiled.

    @property
    def backend(self) -> NumPyBackend:
        return NumPyBackend(self.compiles)

    def top(self, scores: np.ndarray, eligible: np.ndarray, k: int) -> np.ndarray:
        index = np.flatnonzero(eligible)
        if len(index) > k:
            return index[scores[index].argpartition(-k)[-k:]]
        return np.append(index, np.full(k - len(index), len(scores)))

    def in_order(self, index: np.ndarray) -> np.ndarray:
        return np.sort(index)

    def map(self, function: Function, batch: Rows, *common: object) -> Rows:
        return np.stack([function(item, *common) for item in batch])

    def product(
        self,
        kernel: Kernel,
        A: HostRows,
        B: HostRows,
        weights: np.ndarray,
        *,
        wanted: np.ndarray,
        columns: np.ndarray,
    ) -> np.ndarray:
        sums = np.zeros((len(A), *weights.shape[1:]))
        sums[wanted] = A[wanted].sums(B[columns], weights[columns].T)
        return sums


ONE_DEVICE = Layout()
