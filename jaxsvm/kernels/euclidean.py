"""Squared distances, Σ gamma (a − b)², as one matrix product wherever that keeps their digits.

Expanded into ‖a‖² + ‖b‖² − 2 a·b, a distance has the rounding error of the two norms. For
neighbours that are far from the origin nothing else may be left, so those are subtracted directly.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.kernels.product import batch_max
from jaxsvm.kernels.rows import Rows
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.kernels.vectors import dots, scaled, squares
from jaxsvm.runtime.arrays import Values, namespace

# A row with a larger norm is far from the origin. At such a distance every kernel has vanished.
_FAR = 2**10
_DIFFERENCES = 2**20  # The most numbers that NumPy subtracts at once.


class Normed(NamedTuple):
    """The prepared rows of a kernel of distances."""

    vectors: Rows
    norms: Values  # Σ gamma x²
    far: Values = None  # A mask of the rows to subtract directly. None if there are surely none.
    peaks: Values = None  # k(x, x), if a constant has been taken out of the kernel.

    @classmethod
    def of(cls, vectors: Rows, gammas: Values) -> Self:
        norms = squares(vectors, gammas)
        far = norms > _FAR
        none = isinstance(vectors, SparseRows) or (namespace(far) is np and not far.any())
        return cls(vectors, norms, None if none else far)


def squared_distances(A: Normed, B: Normed, gammas: Values) -> tuple[Values, Values, Values]:
    """The matrix, and for the rows of A and of B the norm whose rounding it carries."""
    if namespace(A.norms, B.norms, gammas) is jnp:
        return _compiled(A, B, gammas)
    squared = _with_norms(dots(scaled(A.vectors, -2 * gammas), B.vectors), A.norms, B.norms)
    np.maximum(squared, 0, out=squared)
    if A.far is None or B.far is None:
        return squared, A.norms, B.norms
    a, b = np.flatnonzero(A.far), np.flatnonzero(B.far)
    error = 2**10 * np.finfo(squared.dtype).eps * A.norms[a, None]
    i, j = np.nonzero(~(squared[np.ix_(a, b)] > _FAR + error))
    size = max(_DIFFERENCES * len(A.norms) // max(A.vectors.size, 1), 1)
    for first in range(0, len(i), size):
        rows, columns = a[i[first : first + size]], b[j[first : first + size]]
        squared[rows, columns] = squares(A.vectors[rows] - B.vectors[columns], gammas)
    return squared, _expanded(A), _expanded(B)


def cancellation(prepared: Rows) -> Values:
    """For each row, about how many rounding errors its distance from a neighbour has.

    The rows may be those of any kernel. For one without distances, this is 0.
    """
    parts = jax.tree.leaves(prepared, lambda node: isinstance(node, Normed))
    return sum(2 * _expanded(part) for part in parts if isinstance(part, Normed))


def _expanded(A: Normed) -> Values:
    """The norms, but 0 for the rows that are subtracted directly."""
    return A.norms if A.far is None else namespace(A.norms).where(A.far, 0, A.norms)


@jax.jit
def _compiled(A: Normed, B: Normed, gammas: Array) -> tuple[Array, Array, Array]:
    """Compiled code cannot pick out single entries, so it subtracts all or none."""

    def products() -> Array:
        return dots(scaled(A.vectors, -2 * gammas), B.vectors)

    @jax.checkpoint
    def add_column(total: Array, column: tuple[Array, Array, Array]) -> tuple[Array, None]:
        a, b, gamma = column
        return total + gamma * (a[:, None] - b) ** 2, None

    @jax.checkpoint
    def differences() -> Array:
        columns = A.vectors.T, B.vectors.T, jnp.broadcast_to(gammas, A.vectors.shape[1:])
        return lax.scan(add_column, jnp.zeros_like(products()), columns)[0]

    if A.far is None or B.far is None:
        return _floored(_with_norms(products(), A.norms, B.norms)), A.norms, B.norms
    far = batch_max(A.far.any() & B.far.any())
    norms = jnp.where(far, 0, A.norms), jnp.where(far, 0, B.norms)
    return _floored(_with_norms(lax.cond(far, differences, products), *norms)), *norms


def _with_norms(products: Values, of_rows: Values, of_columns: Values) -> Values:
    """Erring downwards by as much as rounding does gives equal rows a distance of at most 0."""
    shade = 1 - 2 * np.finfo(products.dtype).eps
    products += (shade * of_rows)[:, None]
    products += shade * of_columns
    return products


@jax.custom_jvp
def _floored(squared: Array) -> Array:
    """max(squared, 0). It only removes rounding noise, so derivatives pass straight through."""
    return jnp.maximum(squared, 0)


_floored.defjvps(lambda tangent, _, __: tangent)
