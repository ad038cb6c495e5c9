"""Kernel k-means: Lloyd's algorithm with centres that are weighted sums of rows."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows, Values, take
from jaxsvm.kernels.wrappers import prepared_rows
from jaxsvm.unsupervised.base import iterate, times

_TIE = 1e-9  # a relative difference in inertia that is only rounding


class Start(NamedTuple):
    labels: Values
    distances: Values  # squared, to each row's centre


class Partition(NamedTuple):
    labels: Array  # of the nearest centre
    centres: Array  # (rows, clusters): each row's share in each
    norms: Array  # ‖centre‖², or infinity for an empty cluster
    distances: Array  # squared, to the nearest centre
    inertia: Array
    steps: Array
    going: Array


def k_means(
    kernel: Kernel, rows: Rows, weights: Array, starts: Start, n_clusters: int, max_steps: ArrayLike
) -> Partition:
    """The best of the runs from a stack of starts.

    The runs go together under `vmap`, so each entry of the Gram matrix serves them all.
    """
    rows = jax.device_put(rows)
    found = iterate(_step, _begin(starts, weights, n_clusters), kernel, rows, weights, max_steps)
    return _best(found)


@partial(jax.jit, static_argnames="n_clusters")
def plus_plus(kernel: Kernel, rows: Rows, weights: Array, keys: Array, n_clusters: int) -> Start:
    """For each key, a start from the rows that greedy k-means++ has drawn."""
    prepared, live = prepared_rows(kernel, rows), weights > 0
    # In an order of their own, shuffled or repeated rows give the same draws.
    order = jnp.where(live, times(kernel, rows, live, weights[:, None])[:, 0], jnp.inf).argsort()

    def drawn(key: Array, odds: Array, size: int) -> Array:
        """The squared distances of some drawn rows from all."""
        totals = odds[order].cumsum()
        places = jnp.searchsorted(totals, totals[-1] * (1 - jax.random.uniform(key, (size,))))
        return _distances(kernel, take(prepared, order[places]), prepared)

    def start(key: Array) -> Start:
        def add(centre: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            labels, nearest = state
            options = drawn(jax.random.fold_in(key, centre), weights * nearest, trials)
            inertias = jnp.minimum(options, nearest) @ weights
            best = options[(inertias <= inertias.min() * (1 + _TIE)).argmax()]
            return jnp.where(best < nearest, centre, labels), jnp.minimum(best, nearest)

        trials = 2 + int(math.log(n_clusters))
        first = jnp.zeros(len(weights), int), drawn(key, weights, 1)[0]
        return Start(*lax.fori_loop(1, n_clusters, add, first))

    return jax.vmap(start)(keys)


@jax.jit
def from_centres(kernel: Kernel, rows: Rows, centres: Rows) -> Start:
    """A stack of one start."""
    distances = _distances(kernel, prepared_rows(kernel, centres), prepared_rows(kernel, rows))[
        None
    ]
    return Start(distances.argmin(1), distances.min(1))


def _distances(kernel: Kernel, A: tuple[Rows, Array], B: tuple[Rows, Array]) -> Array:
    return jnp.maximum(A[1][:, None] - 2 * kernel.gram(A[0], B[0]) + B[1], 0)


@partial(jax.jit, static_argnames="n_clusters")
def _begin(starts: Start, weights: Array, n_clusters: int) -> Partition:
    def one(start: Start) -> Partition:
        centres = jnp.zeros((len(weights), n_clusters), weights.dtype)
        distances = jnp.where(weights > 0, start.distances, 0)
        rest = centres, centres[0], distances, distances @ weights, jnp.int32(0), jnp.array(True)
        return Partition(start.labels.astype(jnp.int32), *rest)

    return jax.vmap(one)(starts)


@jax.jit
@partial(jax.vmap, in_axes=(0, None, None, None, None))
def _step(state: Partition, kernel: Kernel, rows: Rows, weights: Array, limit: Array) -> Partition:
    live, k = weights > 0, len(state.norms)
    members = jax.nn.one_hot(_refilled(state, weights), k, dtype=weights.dtype) * weights[:, None]
    sizes = members.sum(0)
    centres = members / jnp.where(sizes > 0, sizes, 1)
    sums = times(kernel, rows, live, centres)
    norms = jnp.where(sizes > 0, (centres * sums).sum(0), jnp.inf)
    labels = (norms - 2 * sums).argmin(1).astype(jnp.int32)
    distances = kernel.diagonal(kernel.prepare(rows)) + (norms - 2 * sums).min(1)
    distances = jnp.where(live, jnp.maximum(distances, 0), 0)
    steps = state.steps + state.going
    going = ((labels != state.labels) & live).any() & (steps < limit)
    return Partition(labels, centres, norms, distances, distances @ weights, steps, going)


def _refilled(state: Partition, weights: Array) -> Array:
    """The labels, with the rows furthest from their centres moved to the empty clusters."""
    empty = jnp.zeros_like(state.norms).at[state.labels].add(weights) == 0
    distances, furthest = lax.top_k(state.distances.astype(jnp.float32), len(empty))
    turns = empty.cumsum() - 1
    moves = empty & (distances[turns] > _TIE * distances[0] + _TIE * state.norms.min())
    rows = jnp.where(moves, furthest[turns], len(weights))
    return state.labels.at[rows].set(jnp.arange(len(empty), dtype=jnp.int32), mode="drop")


@jax.jit
def _best(runs: Partition) -> Partition:
    first = (runs.inertia <= runs.inertia.min() * (1 + _TIE)).argmax()
    return jax.tree.map(lambda leaf: leaf[first], runs)
