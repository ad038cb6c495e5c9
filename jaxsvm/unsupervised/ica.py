"""Kernel ICA, after Bach and Jordan: rotate white signals until no kernel features correlate.

The *contrast* measures the dependence between the rotated signals. JAX computes it and its
gradient, and the search over rotations runs on the host.
"""

from functools import partial
from itertools import combinations
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import take
from jaxsvm.runtime.arrays import Values, matmul
from jaxsvm.runtime.compiling import bounded_jit

_FIRST_TURN, _WIDEST_TURN = 0.2, 0.5  # The angles of the descent's steps, in radians.
_ANGLES = 8  # The angles within a quarter turn that a sweep tries for each pair of signals.
_SWEEPS = 10  # The most passes over all pairs.
_EXHAUSTED = 1e-7  # A remainder below this share of a Gram matrix's diagonal is not factored.


class Signals(NamedTuple):
    """Whitened rows, and the settings of their contrast."""

    white: Values  # (rows, signals)
    live: Values  # (rows,) A mask of the rows that are no padding.
    kernel: Kernel  # It compares single numbers.
    alpha: float


class Rotation(NamedTuple):
    """The result of a descent. The sources are `white @ matrix`."""

    matrix: np.ndarray
    contrast: float
    turn: float  # The angle of the step that would come next.
    steps: int


def unmixing(
    signals: Signals, starts: np.ndarray, rank: int, tol: float, max_steps: int
) -> Rotation:
    """Find the rotation of least contrast, from `starts` of shape (starts, signals, signals)."""
    signals = jax.device_put(signals)
    runs = [_descend(_sweep(W, signals, rank), signals, rank, tol, max_steps) for W in starts]
    return min(runs, key=lambda run: run.contrast)


def _sweep(start: np.ndarray, signals: Signals, rank: int) -> np.ndarray:
    """Turn each pair of signals to the best of a few angles, which passes over local minima."""
    angles = np.arange(_ANGLES) * np.pi / 2 / _ANGLES
    turns = np.array([[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]])
    matrix, pairs, unchanged = start.copy(), list(combinations(range(len(start)), 2)), 0
    for pair in _SWEEPS * pairs:
        options = matrix[:, pair] @ turns.transpose(2, 0, 1)
        best = np.asarray(_contrasts(options, signals, rank)).argmin()
        matrix[:, pair], unchanged = options[best], unchanged + 1 if best == 0 else 0
        if unchanged == len(pairs):
            break
    return matrix


def _descend(
    matrix: np.ndarray, signals: Signals, rank: int, tol: float, max_steps: int
) -> Rotation:
    """Descend over the rotations, with Cayley steps whose angle follows the secant's curvature."""
    identity, slope = np.eye(len(matrix)), np.zeros_like(matrix)  # The slope is skew-symmetric.
    least, turn, steps = np.inf, _FIRST_TURN, 0
    while not steps or (turn > tol and steps < max_steps):
        direction, steps = -slope / (np.linalg.norm(slope) or 1), steps + 1
        half = turn / 2 * direction
        trial = matrix @ np.linalg.solve(identity - half, identity + half)
        value, gradient = jax.device_get(_contrast_and_gradient(trial, signals, rank))
        if not value < least:
            turn /= 2
            continue
        new_slope = (trial.T @ gradient - gradient.T @ trial) / 2
        curvature = np.vdot(direction, new_slope - slope) / turn
        turn = np.linalg.norm(new_slope) / curvature if curvature > 0 else 2 * turn
        matrix, least, slope, turn = trial, float(value), new_slope, min(turn, _WIDEST_TURN)
    return Rotation(matrix, least, turn, steps)


def _contrast_at(matrix: Array, signals: Signals, rank: int) -> Array:
    return contrast(matmul(signals.white, matrix), *signals[1:], rank)


_contrast_and_gradient = bounded_jit(jax.value_and_grad(_contrast_at), static_argnums=2)


@partial(bounded_jit, static_argnames="rank")
def _contrasts(matrices: Array, signals: Signals, rank: int) -> Array:
    return lax.map(lambda matrix: _contrast_at(matrix, signals, rank), matrices)


def contrast(sources: Array, live: Array, kernel: Kernel, alpha: ArrayLike, rank: int) -> Array:
    """Compute the kernel generalised variance of `sources`, which are (rows, signals).

    It is the mutual information that the signals' kernel features would have if they were Gaussian.
    Each signal's Gram matrix is approximated at this `rank`, and `alpha` is the ridge.
    """
    m, where = sources.shape[1], live[:, None]
    factors = jax.vmap(lambda s: _factor(kernel, s[:, None], live, rank), 1)(sources)
    features = factors.reshape(m * rank, -1).T
    features = jnp.where(where, features - features.mean(0, where=where), 0)
    covariance = matmul(features.T, features) / live.sum() + alpha * jnp.eye(m * rank)
    own = covariance.reshape(m, rank, m, rank)[jnp.arange(m), :, jnp.arange(m)]
    return _half_log_determinant(own) - _half_log_determinant(covariance)


def _factor(kernel: Kernel, rows: Array, live: Array, rank: int) -> Array:
    """Find G of shape (rank, rows) with GᵀG ≈ K, by an incomplete Cholesky factorisation."""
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
