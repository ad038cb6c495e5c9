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
from jaxsvm.kernels.product import batch_max
from jaxsvm.runtime.ordering import marked_first

_COPIES = 5  # Matrices that a dense solve holds at once, with a share for the stored K.
_HALVED, _SMALL, _LARGE = 64, 256, 1024  # Numbers of unknowns.
_FEW_ITERATIONS, _NEWTON_ITERATIONS, _DERIVATIVE_ITERATIONS = 20, 1000, 5000
_NEWTON_ERROR = 0.01
_FACTORING_SPEED = 2.0  # To factor m unknowns takes as long as m³ / this terms of a product.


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
    sizes = [_SMALL] if most > _SMALL else [most // 2, most][most < _HALVED :]
    while sizes[-1] < most:
        size = min(max(_LARGE, 2 * sizes[-1]), most)
        if _COPIES * size**2 * top.dtype.itemsize > cache_size * 2**20:
            break
        sizes.append(size)
    branches = [partial(_by_factoring, size, programme, free, top, ridge) for size in sizes]
    unknowns = free.sum() - free.any(1).sum()
    if most <= _SMALL:
        return lax.switch(batch_max(1 * (unknowns > sizes[0])), branches)

    # Iterations are tried for about as long as factoring would take, if that is worth a try.
    width = len(free) if programme.features is None else 2 * programme.features.shape[1]
    worth = unknowns.astype(top.dtype) ** 3 / (_FACTORING_SPEED * width * free.size)
    worth = jnp.where((worth > _FEW_ITERATIONS) & (unknowns > _SMALL), worth, 0)
    cap = _DERIVATIVE_ITERATIONS if ridge is None else _NEWTON_ITERATIONS
    limit = jnp.where(unknowns > sizes[-1], cap, jnp.minimum(worth, cap))
    v, solved = _by_iterating(programme, free, top, ridge, limit)
    v = jnp.where(solved | (ridge is not None), v, jnp.nan)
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
    programme: Programme, free: Array, top: Array, ridge: Array | None, limit: Array
) -> tuple[Array, Array]:
    """Conjugate gradients, and whether the residual became small enough.

    After a Newton step, residual / ridge is the error in β, so that must be small beside v.
    """
    right, wanted = on_face(top, free), free.sum(1) > 1
    first, shift = (right**2).sum(), 0 if ridge is None else ridge

    def iterate(state: tuple) -> tuple:
        v, residual, direction, squares, count = state
        image = on_face(programme.times(direction, wanted) + shift * direction, free)
        length = squares / (direction * image).sum()
        v, residual = v + length * direction, on_face(residual - length * image, free)
        new = (residual**2).sum()
        return v, residual, residual + new / squares * direction, new, count + 1

    def allowed(v: Array) -> Array:
        return jnp.finfo(top.dtype).eps ** 1.4 * first + ((_NEWTON_ERROR * shift * v) ** 2).sum()

    def going(state: tuple) -> Array:
        return (state[3] > allowed(state[0])) & (state[4] < limit)

    v, _, _, last, _ = lax.while_loop(going, iterate, (jnp.zeros_like(top), right, right, first, 0))
    return v, last <= allowed(v)
