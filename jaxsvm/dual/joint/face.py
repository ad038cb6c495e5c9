"""The linear system of the free variables, which each Newton step and each derivative solves.

A face is the set of moves that change only free variables and keep each row's sum. With P the
projection on it, the system is P (K + ridge) v = P top, for a v on the face.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxsvm.dual.joint.programme import Programme
from jaxsvm.dual.semidefinite import solve_semidefinite
from jaxsvm.kernels.ordering import marked_first
from jaxsvm.kernels.product import batch_max

_COPIES = 5  # Matrices that a dense solve holds at once, with a share for the stored K.
_SMALL, _LARGE = 256, 1024  # Numbers of unknowns.
_NEWTON_ITERATIONS, _NEWTON_RESIDUAL = 200, 1e-3  # Of conjugate gradients.
_MOST_ITERATIONS = 5000
_FACTORING_SPEED = 20.0  # m³ / this many multiplications in a product take as long as factoring.


def on_face(values: Array, free: Array) -> Array:
    """P · values."""
    values = jnp.where(free, values, 0)
    counts = jnp.maximum(free.sum(1, values.dtype, keepdims=True), 1)
    return jnp.where(free, values - values.sum(1, keepdims=True) / counts, 0)


def solve_face(
    programme: Programme, free: Array, top: Array, ridge: Array | None, cache_size: float
) -> Array:
    """v, by factoring or, where that would be slower or take too much memory, by iterating.

    With a ridge for each row it is a Newton step, which may be rough. Without one it is a
    derivative, which is NaN unless it is accurate.
    """
    most = len(free) * (free.shape[1] - 1)
    sizes = [min(_SMALL, most)]
    while sizes[-1] < most:
        size = min(max(_LARGE, 2 * sizes[-1]), most)
        if _COPIES * size**2 * top.dtype.itemsize > cache_size * 2**20:
            break
        sizes.append(size)
    branches = [partial(_by_factoring, size, programme, free, top, ridge) for size in sizes]
    if most <= _SMALL:
        return branches[0]()

    unknowns = free.sum() - free.any(1).sum()
    if ridge is None:
        limit = jnp.where(unknowns > sizes[-1], _MOST_ITERATIONS, 0)
        v, solved = _by_iterating(programme, free, top, 0, jnp.finfo(top.dtype).eps ** 0.6, limit)
        v = jnp.where(solved, v, jnp.nan)
    else:
        # Iterations are tried for about as long as factoring would take, if that is worth a try.
        worth = unknowns.astype(top.dtype) ** 3 / (_FACTORING_SPEED * len(free) * free.size)
        limit = jnp.where(unknowns > sizes[-1], jnp.inf, jnp.where(worth > 10, worth, 0))
        limit = jnp.minimum(limit, _NEWTON_ITERATIONS)
        v, solved = _by_iterating(programme, free, top, ridge, _NEWTON_RESIDUAL, limit)
    factored = ~solved & (unknowns <= sizes[-1])
    needed = batch_max(jnp.where(factored, unknowns, 0))
    branch = sum(needed > size for size in [0, *sizes[:-1]])
    return jnp.where(factored, lax.switch(branch, [lambda: v, *branches]), v)


def _by_factoring(
    size: int, programme: Programme, free: Array, top: Array, ridge: Array | None
) -> Array:
    """Each unknown raises one free variable, and lowers the first free variable of its row."""
    classes, first = jnp.arange(free.shape[1]), free.argmax(1)
    index = marked_first((free & (classes != first[:, None])).ravel(), size)
    used = index < free.size
    row, raised = jnp.divmod(jnp.minimum(index, free.size - 1), len(classes))
    lowered = first[row]
    moves = (raised[:, None] == classes).astype(top.dtype) - (lowered[:, None] == classes)
    moves = jnp.where(used[:, None], moves, 0)

    gram = programme.block(row)
    if ridge is not None:
        gram += jnp.where(row[:, None] == row, ridge[row], 0)
    matrix = gram * (moves @ moves.T) + jnp.diag(~used)
    right = jnp.where(moves != 0, moves * top[row], 0).sum(1)
    if ridge is not None:
        x = cho_solve((lax.linalg.cholesky(matrix, symmetrize_input=False), True), right)
    else:
        units = lax.rsqrt(jnp.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
        matrix, right = units[:, None] * matrix * units, (units * right)[None]
        magnitudes = jnp.linalg.norm(right, axis=1)
        x = units * solve_semidefinite(matrix, right, magnitudes, jnp.zeros_like(used))[0]
    return jnp.zeros_like(top).at[row].add(x[:, None] * moves)


def _by_iterating(
    programme: Programme, free: Array, top: Array, ridge: Array | int, tol: float, limit: Array
) -> tuple[Array, Array]:
    """Conjugate gradients, and whether they cut the residual by the factor `tol`."""
    right, wanted = on_face(top, free), free.sum(1) > 1
    first = (right**2).sum()

    def iterate(state: tuple) -> tuple:
        v, residual, direction, squares, count = state
        image = on_face(programme.times(direction, wanted) + ridge * direction, free)
        length = squares / (direction * image).sum()
        residual -= length * image
        new = (residual**2).sum()
        return (
            v + length * direction,
            residual,
            residual + new / squares * direction,
            new,
            count + 1,
        )

    def going(state: tuple) -> Array:
        return (state[3] > tol**2 * first) & (state[4] < limit)

    v, _, _, last, _ = lax.while_loop(going, iterate, (jnp.zeros_like(top), right, right, first, 0))
    return v, last <= tol**2 * first
