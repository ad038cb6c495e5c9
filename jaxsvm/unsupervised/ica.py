"""Kernel ICA, after Bach and Jordan: rotate white signals until no kernel features correlate."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import take
from jaxsvm.runtime.arrays import Values, matmul
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.unsupervised.base import iterate

_FIRST_TURN, _WIDEST_TURN = 0.2, 0.5  # radians
_ANGLES, _SWEEPS = 8, 10  # tried for a pair in a quarter turn; the most passes over the pairs
_EXHAUSTED = 1e-7  # of a Gram matrix's diagonal, a remainder that is no longer factored


class Signals(NamedTuple):
    white: Values  # (rows, signals)
    live: Values
    kernel: Kernel  # of single numbers
    alpha: ArrayLike


class Rotation(NamedTuple):
    matrix: Array  # the sources are white @ matrix
    contrast: Array
    slope: Array  # skew-symmetric
    turn: Array  # the angle of the next step
    steps: Array
    going: Array


class _Sweep(NamedTuple):
    matrix: Array
    steps: Array
    still: Array  # how many pairs in a row have not turned
    going: Array


def unmixing(
    signals: Signals, starts: Values, rank: int, tol: ArrayLike, max_steps: ArrayLike
) -> Rotation:
    """The lowest contrast that sweeps and then a descent reach from any of a stack of rotations."""
    signals, runs = jax.device_put(signals), []
    for start in starts:
        matrix = start
        if len(start) > 1:
            matrix = iterate(partial(_turn_pair, rank=rank), _unswept(start), signals).matrix
        runs.append(iterate(partial(_step, rank=rank), _begin(matrix), signals, tol, max_steps))
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *runs)
    return jax.tree.map(lambda leaf: leaf[stacked.contrast.argmin()], stacked)


def contrast(sources: Array, live: Array, kernel: Kernel, alpha: ArrayLike, rank: int) -> Array:
    """The kernel generalised variance: the features' mutual information, were they Gaussian."""
    m, where = sources.shape[1], live[:, None]
    factors = jax.vmap(lambda s: _factor(kernel, s[:, None], live, rank), 1)(sources)
    features = factors.reshape(m * rank, -1).T
    features = jnp.where(where, features - features.mean(0, where=where), 0)
    covariance = matmul(features.T, features) / live.sum() + alpha * jnp.eye(m * rank)
    own = covariance.reshape(m, rank, m, rank)[jnp.arange(m), :, jnp.arange(m)]
    return _half_log_determinant(own) - _half_log_determinant(covariance)


def _factor(kernel: Kernel, rows: Array, live: Array, rank: int) -> Array:
    """G with GᵀG ≈ K, by Cholesky's method with pivots, which stops after `rank` rows."""
    prepared = kernel.prepare(rows)
    diagonal = jnp.where(live, kernel.diagonal(prepared), 0)

    def extend(state: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], Array]:
        factor, left = state
        pivot = left.argmax()
        column = kernel.gram(take(prepared, pivot[None]), prepared)[0] - factor[:, pivot] @ factor
        useful = left[pivot] > _EXHAUSTED * diagonal.max()
        row = jnp.where(useful & live, column * lax.rsqrt(jnp.where(useful, left[pivot], 1)), 0)
        return (factor.at[j].set(row), left - row**2), pivot

    blank = jnp.zeros((rank, len(live)), diagonal.dtype)
    return lax.scan(extend, (blank, diagonal), jnp.arange(rank))[0][0]


def _half_log_determinant(matrices: Array) -> Array:
    return jnp.log(jnp.linalg.cholesky(matrices).diagonal(0, -2, -1)).sum()


@bounded_jit
def _unswept(matrix: Array) -> _Sweep:
    return _Sweep(matrix, jnp.int32(0), jnp.int32(0), jnp.array(True))


@partial(bounded_jit, static_argnames="rank")
def _turn_pair(state: _Sweep, signals: Signals, rank: int) -> _Sweep:
    """Turn the next two signals to the best of a few angles, which passes over local minima."""
    white, live, kernel, alpha = signals
    pairs = jnp.stack(jnp.triu_indices(len(state.matrix), 1), 1)
    pair, angles = pairs[state.steps % len(pairs)], jnp.arange(_ANGLES) * jnp.pi / 2 / _ANGLES
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    options = matmul(state.matrix[:, pair], jnp.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1))
    values = lax.map(lambda W: contrast(matmul(white, W), live, kernel, alpha, rank), options)
    steps, still = state.steps + 1, jnp.where(values.argmin() == 0, state.still + 1, 0)
    going = (still < len(pairs)) & (steps < _SWEEPS * len(pairs))
    return _Sweep(state.matrix.at[:, pair].set(options[values.argmin()]), steps, still, going)


@bounded_jit
def _begin(matrix: Array) -> Rotation:
    unknown, turn = jnp.array([jnp.inf, _FIRST_TURN], matrix.dtype)
    return Rotation(matrix, unknown, jnp.zeros_like(matrix), turn, jnp.int32(0), jnp.array(True))


@partial(bounded_jit, static_argnames="rank")
def _step(state: Rotation, signals: Signals, tol: Array, max_steps: Array, rank: int) -> Rotation:
    """Turn against the slope. The angle follows the curvature, and halves if nothing was gained."""
    white, live, kernel, alpha = signals
    size, identity = jnp.linalg.norm(state.slope), jnp.eye(len(state.matrix))
    direction = -state.slope / jnp.where(size > 0, size, 1)
    half = state.turn / 2 * direction
    matrix = matmul(state.matrix, jnp.linalg.solve(identity - half, identity + half))
    value, gradient = jax.value_and_grad(
        lambda W: contrast(matmul(white, W), live, kernel, alpha, rank)
    )(matrix)
    slope = (matmul(matrix.T, gradient) - matmul(gradient.T, matrix)) / 2
    curvature = jnp.vdot(direction, slope - state.slope) / state.turn
    turn = jnp.where(curvature > 0, jnp.linalg.norm(slope) / curvature, 2 * state.turn)
    gained = Rotation(matrix, value, slope, turn.clip(max=_WIDEST_TURN), state.steps, state.going)
    state = jax.tree.map(
        partial(jnp.where, value < state.contrast), gained, state._replace(turn=state.turn / 2)
    )
    return state._replace(
        steps=state.steps + 1, going=(state.turn > tol) & (state.steps + 1 < max_steps)
    )
