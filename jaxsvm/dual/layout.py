"""Where the rows lie, as every operation that depends on that.

`Layout` has them in JAX arrays on one device, and `host.HostLayout` in NumPy arrays.
`meshes.Spread` has them on several devices, as whole arrays that the compiler partitions, and
`shards.Shard` is one device's part of that, inside `shard_map`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxsvm.dual import loops, smo
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.product import product
from jaxsvm.kernels.rows import Rows, take
from jaxsvm.runtime.arrays import Values, at, matmul, power_of_two
from jaxsvm.runtime.ordering import marked_first, pieces

_GATHERED = 512  # Rows at a time.

T = TypeVar("T")
Function: TypeAlias = Callable[..., Any]
Axes: TypeAlias = Any  # As `vmap` takes them: each array's axis that runs over the rows, or None.


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """An index names the row at each place of a block. One past the end is an empty place."""

    xp: ClassVar[ModuleType] = jnp
    operations: ClassVar[smo.Operations] = smo.Operations()

    # What an outer iteration needs. The rest of it is elementwise, or works on one block.

    @property
    def parts(self) -> int:
        """How many arrays like those at hand make up the whole."""
        return 1

    def rows(self, rows: Rows, index: Array) -> Rows:
        return take(rows, index)

    def get(self, values: Values, index: Values) -> Values:
        return at(values, index)

    def top(self, scores: Values, eligible: Values, k: int) -> Values:
        """The index of the k highest eligible scores."""
        # `top_k` is about 40 times faster in float32 than in float64.
        best, index = lax.top_k(jnp.where(eligible, scores.astype(jnp.float32), -jnp.inf), k)
        return jnp.where(best > -jnp.inf, index, len(scores))

    def queued(self, index: Array, n: int, size: int) -> Array:
        """Each part's own `index` into n rows, end to end in a block of `size` places."""
        return index

    def in_order(self, index: Values) -> Values:
        """The same variables, in the order in which their block of K is quickest to get."""
        return index

    def max(self, values: Values, mask: Values) -> Values:
        return self.xp.where(mask, values, -jnp.inf).max(0)

    def sum(self, values: Values) -> Values:
        return values.sum(0)

    def cumsum(self, values: Values) -> Values:
        return values.cumsum(0)

    def largest(self, values: Values, mask: Values) -> Values:
        """A mask of the one largest of the masked values."""
        places = self.xp.arange(len(mask)).reshape(-1, *[1] * (mask.ndim - 1))
        return mask & (places == self.xp.where(mask, values, -jnp.inf).argmax(0))

    def optimise(self, given: smo.Subproblem) -> tuple[Values, ...]:
        """`smo.optimise`, on a block that is padded for it."""
        n, lacking = len(given.coef), power_of_two(len(given.coef)) - len(given.coef)
        vectors = jax.tree.map(
            lambda leaf: jnp.pad(leaf, [(0, 0)] * (leaf.ndim - 1) + [(0, lacking)]), given[1:-2]
        )
        given = smo.Subproblem._make((jnp.pad(given.gram, (0, lacking)), *vectors, *given[-2:]))
        coef, *rest = smo.optimise(loops.on_any_device, given)
        return coef[:n], *rest

    def selected(self, mask: Values) -> slice | np.ndarray:
        """An index of at least the masked places. Compiled code has no choice but to take all."""
        return slice(None)

    def weighted_gram(self, features: Values, weights: Values) -> Values:
        """Zᵀ diag(weights) Z on the rows at hand, at the cost of the weights that are not 0."""
        if len(weights) <= _GATHERED:
            return matmul(features.T * weights, features)
        index = marked_first(weights != 0, pieces(len(weights), _GATHERED) * _GATHERED)

        def add(k: Array, total: Array) -> Array:
            some = index.reshape(-1, _GATHERED)[k]
            return total + self.weighted_gram(take(features, some), at(weights, some))

        zeros = jnp.zeros((features.shape[1],) * 2, weights.dtype)
        return lax.fori_loop(0, pieces((weights != 0).sum(), _GATHERED), add, zeros)

    def solve_positive(self, matrix: Values, right: Values) -> Values:
        """matrix⁻¹ @ right, or NaN if the matrix is not positive definite."""
        if len(matrix) <= 1:
            return right / matrix.diagonal()[:, None]
        return cho_solve((lax.linalg.cholesky(matrix, symmetrize_input=False), True), right)

    def on_one_thread(self) -> AbstractContextManager:
        """The context for a loop of small matrix operations."""
        return nullcontext()

    def newton_cost(self, size: int, n_free: Values) -> Values:
        """How many SMO steps on a block take about as long as a Newton finish."""
        return 1000 + size**3 // 1500

    def agreed(self, tree: T) -> T:
        """What each part has worked out for itself, made the same in all to the last bit."""
        return tree

    # What a fit needs around its iterations.

    @property
    def devices(self) -> int:
        return 1

    @property
    def device_list(self) -> list[jax.Device]:
        """Empty for whichever device JAX would choose."""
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
        """The function, run on each device's part of its arguments."""
        return function

    def own(self, index: Array, n: int) -> Array:
        """Inside `by_shard`, an index into all rows as one into this device's n, which it names."""
        return index

    def split(self, tree: T, axis: int = 0) -> T:
        """The arrays, with an equal part of this axis on each device."""
        return tree

    def whole(self, tree: T) -> T:
        """The arrays, with all of each on every device."""
        return tree

    def placed(self, tree: T) -> T:
        """`split`, for a caller's arrays, wherever they are."""
        return tree

    def adopted(self, tree: T) -> T:
        """The arrays, with those that are tied to other devices copied to these."""
        return tree

    def entered(self, function: Function) -> Function:
        """The function, for a caller whose mesh may have explicit axes."""
        return function

    def map(self, function: Function, batch: Rows, *common: object) -> Rows:
        """function(item, *common) for each item of the batch, stacked. Devices share the items."""
        return lax.map(lambda item: function(item, *common), batch)

    def product(
        self, kernel: Kernel, A: Rows, B: Rows, weights: Values, *, wanted: Values, columns: Values
    ) -> Values:
        return product(kernel, A, B, weights, wanted=wanted, columns=columns)


ONE_DEVICE = Layout()
