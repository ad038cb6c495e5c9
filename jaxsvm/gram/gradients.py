"""A Gram matrix on the host, with its derivative in the kernel's parameters.

The derivative is a pullback, as in `jax.vjp`. From a loss's gradient in the matrix, it gives the
gradient in the parameters, as a kernel of the same structure. The common kernels have rules in
NumPy, which compile nothing. JAX differentiates any other, on tiles of a fixed shape.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxsvm.gram import programs
from jaxsvm.gram.evaluation import HostRows, grid
from jaxsvm.kernels.base import Composite, Kernel, Product, Scaled, Sum
from jaxsvm.kernels.distances import PoweredExponential, _Radial
from jaxsvm.kernels.matrix import Matrix, is_sparse
from jaxsvm.kernels.precomputed import Precomputed
from jaxsvm.kernels.rows import Rows, count
from jaxsvm.kernels.subclassing import Closure
from jaxsvm.kernels.vectors import Linear, Polynomial, Sigmoid, dots, vectors
from jaxsvm.runtime.arrays import Values, padded

Pullback = Callable[[np.ndarray], Kernel]


def gram_with_pullback(kernel: Kernel, A: Matrix, B: Matrix) -> tuple[np.ndarray, Pullback]:
    """K(A, B) and its pullback, for rows and parameters of float64, or encoded text."""
    if kernel._runs_in_numpy:
        if isinstance(kernel, _Radial):
            return _of_distances(kernel, vectors(A), vectors(B))
        if isinstance(kernel, Polynomial | Sigmoid):
            return _of_products(kernel, dots(vectors(A), vectors(B)))
        if isinstance(kernel, Linear | Precomputed):
            return kernel.gram(kernel.prepare(A), kernel.prepare(B)), lambda _: kernel
    if type(kernel) is Scaled:
        gram, pull = gram_with_pullback(kernel.kernel, A, B)
        weight = np.asarray(kernel.weight)
        return weight * gram, lambda by: Scaled(np.vdot(by, gram), pull(weight * by))
    if type(kernel) is Sum or type(kernel) is Product:
        left, of_left = gram_with_pullback(kernel.left, A, B)
        right, of_right = gram_with_pullback(kernel.right, A, B)
        if type(kernel) is Sum:
            return left + right, lambda by: Sum(of_left(by), of_right(by))
        return left * right, lambda by: Product(of_left(by * right), of_right(by * left))
    return _by_tiles(kernel, A, B)


def added(first: Kernel, second: Kernel) -> Kernel:
    """The sum of two gradients."""
    return jax.tree.map(np.add, first, second)


def _of_products(kernel: Polynomial | Sigmoid, products: np.ndarray) -> tuple[np.ndarray, Pullback]:
    gram = kernel._profile(products)

    def pull(by_gram: np.ndarray) -> Kernel:
        by_affine = by_gram * kernel._slope(products, gram)
        return replace(kernel, gamma=np.vdot(by_affine, products), coef0=by_affine.sum())

    return gram, pull


def _of_distances(kernel: _Radial, X: Matrix, Z: Matrix) -> tuple[np.ndarray, Pullback]:
    A = kernel.prepare(X)
    B = A if Z is X else kernel.prepare(Z)
    squared = kernel._squared(A, B)
    excess, decay = kernel._terms(squared)
    gram = np.exp(-decay) if excess is None else (1 + excess) * np.exp(-decay)

    def pull(by_gram: np.ndarray) -> Kernel:
        by_squared = by_gram * kernel._slope(squared, decay, gram)
        # Equal rows add nothing, but large ones would leave their rounding errors.
        by_squared[squared == 0] = 0
        found: dict[str, Any] = {"gamma": np.vdot(by_squared, squared) / kernel.gamma}
        a, b, of_a, of_b = A.vectors, B.vectors, by_squared.sum(1), by_squared.sum(0)
        if np.size(kernel.gamma) > 1:
            # Expanding the square sums (a − b)² over all pairs without forming any difference.
            mixed = (sparse.csr_array(by_squared) if is_sparse(b) else by_squared) @ b
            by_feature = of_a @ (a * a) + of_b @ (b * b) - 2 * (a * mixed).sum(0)
            found["gamma"] = by_feature.reshape(np.shape(kernel.gamma))
        if isinstance(kernel, PoweredExponential) and kernel.projection is not None:
            from_a, from_b = (
                a * of_a[:, None] - by_squared @ b,
                b * of_b[:, None] - by_squared.T @ a,
            )
            found["projection"] = 2 * (X.T @ from_a + Z.T @ from_b) * np.ravel(kernel.gamma)
        if isinstance(kernel, PoweredExponential):
            found["power"] = -np.vdot(by_gram * gram, kernel._decay_by_power(squared, decay))
        return replace(kernel, **found)

    return gram, pull


class _Unprepared(Composite):
    """A kernel that prepares its rows inside `gram`, so that its derivative sees that work too."""

    kernel: Kernel

    def gram(self, A: Rows, B: Rows) -> Values:
        return self.kernel.gram(self.kernel.prepare(A), self.kernel.prepare(B))

    @property
    def _runs_in_numpy(self) -> bool:
        return False


@programs.program
def _tile_gradient(kernel: Kernel, A: Rows, B: Rows, by_gram: Values) -> list[Values]:
    """The gradient in each leaf of the kernel, which is 0 for one that holds integers."""
    found = jax.grad(lambda own: jnp.vdot(by_gram, own.gram(A, B)), allow_int=True)(kernel)
    return [
        jnp.zeros(leaf.shape) if leaf.dtype == jax.dtypes.float0 else leaf
        for leaf in jax.tree.leaves(found)
    ]


def _shaped_like(kernel: Kernel, gradient: Kernel) -> Kernel:
    """The gradient in the kernel's own structure. What its closures hold is not tuned."""
    leaves = iter(jax.tree.leaves(gradient._without_closures()))

    def of_node(node: Any) -> Any:
        return jax.tree.map(np.zeros_like, node) if type(node) is Closure else next(leaves)

    return jax.tree.map(of_node, kernel, is_leaf=lambda node: type(node) is Closure)


def _by_tiles(kernel: Kernel, X: Matrix, Z: Matrix) -> tuple[np.ndarray, Pullback]:
    rows = HostRows.of(_Unprepared(kernel), X)
    columns = HostRows.of(rows.kernel, Z)

    def pull(by_gram: np.ndarray) -> Kernel:
        def of_tiles(a: Any, A: Rows, b: Any, B: Rows) -> Kernel:
            by_tile = padded(by_gram[grid(a, b)], count(A), count(B))
            leaves = jax.device_get(_tile_gradient(rows.kernel, A, B, by_tile))
            return _shaped_like(kernel, jax.tree.unflatten(jax.tree.structure(rows.kernel), leaves))

        others = list(columns.tiles(len(columns)))
        return reduce(added, (of_tiles(*A, *B) for A in rows.tiles(len(rows)) for B in others))

    return rows.gram(columns), pull
