"""The chain rule from a loss's gradient in K to its gradient in the kernel's parameters.

JAX differentiates the kernel one tile at a time. The tiles have a fixed shape, so one compiled
program serves every number of rows. K is symmetric, so only the tiles of one triangle are computed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import parameters
from jaxsvm.kernels.base import Composite, Kernel
from jaxsvm.kernels.capture import captured_once
from jaxsvm.kernels.matrix import Matrix, dense, quickest_form
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import Rows, cast, count, fresh_views
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.kernels.vectors import dots, squares
from jaxsvm.kernels.wrappers import Densified
from jaxsvm.runtime.arrays import Values, padded
from jaxsvm.runtime.compiling import program
from jaxsvm.runtime.pytrees import pytree
from jaxsvm.runtime.workers import on_all_cores, stop_if_abandoned

_TILE = 256  # The rows in a tile of a built-in vector kernel, whose padding costs little.
_COSTLY_TILES = 32, 128  # The tile for any other kernel: up to `_FEW_ROWS` rows, and beyond.
_FEW_ROWS = 512

# Given the positions of some rows and of some columns, it returns that block of a matrix.
Blocks = Callable[[np.ndarray, np.ndarray], np.ndarray]


class GramGradient(NamedTuple):
    """A loss's gradient in K(X, X), in the factored form left @ right.T + diag(diagonal)."""

    left: sparse.csr_array  # (rows, machines)
    right: sparse.csr_array  # (rows, machines)
    diagonal: np.ndarray  # (rows,)

    @classmethod
    def summed(cls, parts: list[Self], positions: list[np.ndarray], n: int) -> Self:
        """Add up gradients in submatrices, whose rows have these positions among n rows."""
        selections = [sparse.eye_array(n, format="csc")[:, index] for index in positions]
        moved = [[S @ term for term in part] for S, part in zip(selections, parts, strict=True)]
        left, right, diagonal = zip(*moved, strict=True)
        return cls(sparse.hstack(left, "csr"), sparse.hstack(right, "csr"), np.sum(diagonal, 0))

    def in_kernel(self, kernel: Kernel, X: Matrix) -> dict[str, Any]:
        """Compute the gradient in each field of the kernel, from only the rows that contribute."""
        in_left, in_right = (np.diff(factor.indptr) > 0 for factor in (self.left, self.right))
        left, right = quickest_form(self.left), quickest_form(self.right)
        # A precomputed matrix does not hold k(x, x) for held-out rows.
        diagonal = self.diagonal * (not holds_precomputed(kernel))

        def block(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            found = np.diag(diagonal[a]) if a is b else np.zeros((len(a), len(b)))
            if in_left[a].any() and in_right[b].any():
                found += left[a] @ dense(right[b]).T
            return found

        # Rows with the same role are put together, so that many tiles are all 0.
        used = np.flatnonzero(in_left | in_right | (diagonal != 0))
        return kernel_gradient(kernel, X, block, used[np.lexsort((in_left[used], ~in_right[used]))])


def kernel_gradient(
    kernel: Kernel, X: Matrix, by_gram: Blocks, index: np.ndarray
) -> dict[str, Any]:
    """Differentiate Σ by_gram · K(X, X) in each field of the kernel, and key the result by path.

    X holds rows of float64, or encoded text. `by_gram` must be 0 outside the rows in `index`.
    """
    kernel, tiles = _tiles(cast(kernel, np.float64), X, index)

    def of_tiles(pair: tuple[tuple[np.ndarray, Rows], ...]) -> list[np.ndarray]:
        stop_if_abandoned()
        (a, A), (b, B) = pair
        weights = by_gram(a, a) if a is b else by_gram(a, b) + by_gram(b, a).T
        if not weights.any():
            return zeros
        if holds_precomputed(kernel):
            # `Precomputed` finds a column by the position of its row within the tile.
            A, B = (rows.take(np.resize(b, len(B)), 1, mode="clip") for rows in (A, B))
        elif sparse.issparse(A):
            A, B = _Polar.pair(A, B)
        return jax.device_get(_tile_gradient(kernel, A, B, padded(weights, count(A), count(B))))

    zeros = [np.zeros(np.shape(leaf)) for leaf in jax.tree.leaves(kernel)]

    def of_tile_row(k: int) -> list[np.ndarray]:
        return _total(zeros, *(of_tiles((tiles[k], other)) for other in tiles[: k + 1]))

    return by_path(kernel, _total(zeros, *on_all_cores(of_tile_row, range(len(tiles)))))


def by_path(kernel: Kernel, leaves: list[np.ndarray]) -> dict[str, Any]:
    """Key a gradient in the kernel's leaves by the paths of its fields."""
    gradient = jax.tree.unflatten(jax.tree.structure(kernel), leaves)
    while type(gradient) in (Densified, _Unprepared):
        gradient = gradient.kernel
    return {field.path: field.value for field in parameters.fields(gradient)}


def _total(*gradients: list[np.ndarray]) -> list[np.ndarray]:
    return [np.sum(leaves, 0) for leaves in zip(*gradients, strict=True)]


class _Unprepared(Composite):
    """A kernel that prepares its rows inside `gram`, so that its derivative sees that work too."""

    kernel: Kernel

    _runs_in_numpy = False

    def gram(self, A: Rows, B: Rows) -> Values:
        return self.kernel.gram(self.kernel.prepare(A), self.kernel.prepare(B))


@pytree
@dataclass(frozen=True, eq=False)
class _Polar(SparseRows):
    """A tile of sparse rows, reduced to their lengths and their cosines with another tile.

    A built-in kernel with scalar parameters reads nothing else. So SciPy can take the sparse
    products, which is several times quicker, and the program does not depend on the columns.
    """

    cosines: Values

    @classmethod
    def pair(cls, A: sparse.csr_array, B: sparse.csr_array) -> tuple[Self, Self]:
        a, b = (np.sqrt(squares(rows))[:, None] for rows in (A, B))
        cosines, first = dots(A, B) / np.where(a * b.T > 0, a * b.T, 1), np.zeros(a.shape, int)
        return cls(first, a, 1, cosines), cls(first, b, 1, cosines.T)

    def dots(self, other: SparseRows) -> Values:
        return self.values * self.cosines * other.values.T


def _tiles(
    kernel: Kernel, X: Matrix, index: np.ndarray
) -> tuple[Kernel, list[tuple[np.ndarray, Rows]]]:
    """Cut X[index] into padded tiles. Return a kernel for them, and a list of (index, tile)."""
    is_scalar = not any(map(np.ndim, jax.tree.leaves(kernel)))
    is_polar = kernel._runs_in_numpy and kernel._keeps_sparse and is_scalar and X.dtype == float
    if sparse.issparse(X) and not is_polar:
        rows = HostRows.of(_Unprepared(kernel), X[index])
        return rows.kernel, [(index[places], tile) for places, tile in rows.tiles(_TILE)]
    size = _TILE if kernel._runs_in_numpy else _COSTLY_TILES[len(index) > _FEW_ROWS]
    parts = np.split(index, range(size, len(index), size)) if len(index) else []
    tiles = [(part, X[np.resize(part, size)]) for part in parts]
    return fresh_views(_Unprepared(captured_once(kernel, X))), tiles


@program
def _tile_gradient(kernel: Kernel, A: Rows, B: Rows, by_gram: Values) -> list[Values]:
    """Differentiate Σ by_gram · K(A, B) in each leaf of the kernel."""
    found = jax.grad(lambda own: jnp.vdot(by_gram, own.gram(A, B)), allow_int=True)(kernel)
    return float_leaves(found)


def float_leaves(gradient: Any) -> list[Values]:
    """List the leaves of a gradient, with 0 for those of integers."""
    return [
        jnp.zeros(leaf.shape) if leaf.dtype == jax.dtypes.float0 else leaf
        for leaf in jax.tree.leaves(gradient)
    ]
