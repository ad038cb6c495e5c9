"""The trainer driven from the host, a chunk at a time: flat memory, any length, and Ctrl-C."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxsvm.dual.layout import Layout
from jaxsvm.features import FeatureMap, Fourier
from jaxsvm.kernels.base import has_encode
from jaxsvm.kernels.matrix import Matrix, dense, slabs
from jaxsvm.linear.solver import LinearSolver, Settings
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.forks import forked
from jaxsvm.runtime.ordering import pieces
from jaxsvm.runtime.settings import own_settings
from jaxsvm.sgd.scaling import Moments, Weights, swamped_columns, wild_rows
from jaxsvm.sgd.trainer import Batch, Entries, State, Trainer

_FIRST_ROUND = 200  # steps
_EXACT_STEPS = 1000
_TILE = 256  # rows that a feature map takes at once
_SAMPLE = 2048  # rows that are enough to measure a feature map
_WORK = 2**21  # numbers that a chunk's steps go through
_MOST_BATCHES = 32

Schedule = Callable[[np.ndarray, int, int], np.ndarray]  # `descent.annealed` or `streaming`


class Data(NamedTuple):
    X: Matrix
    targets: np.ndarray  # (rows, outputs)
    weights: np.ndarray

    def without(self, rows: np.ndarray) -> "Data":
        """The data less the rows in this mask."""
        return Data(*(part[~rows] for part in self)) if rows.any() else self


class Survey(NamedTuple):
    """What has been seen of a stream."""

    rows: int
    features: Moments
    targets: Moments
    highest: np.ndarray  # target of each output, which is −1 for a class that has not appeared


@np.errstate(all="ignore")
def surveyed(
    earlier: Survey | None, data: Data, feature_map: FeatureMap | None, seed: int
) -> Survey:
    X, targets, weights = data
    n, parts = len(weights), []
    if feature_map is None:
        parts = [Moments.of(X[slab], weights[slab]) for slab in slabs(X)]
    elif earlier is None or earlier.rows < _SAMPLE:
        sample = np.random.default_rng(seed).permutation(n)[:_SAMPLE]
        parts = [Moments.of(_tiled(_features, X[sample], feature_map), weights[sample])]
    of_targets, highest = Moments.of(targets, weights), targets.max(0)
    if earlier is None:
        return Survey(n, reduce(Moments.joined, parts), of_targets, highest)
    return Survey(
        earlier.rows + n,
        reduce(Moments.joined, parts, earlier.features),
        earlier.targets.joined(of_targets),
        np.maximum(earlier.highest, highest),
    )


@np.errstate(all="ignore")
def swamping_rows(data: Data) -> np.ndarray:
    """A mask of the wild rows, if steps in their units would be too short for some column."""
    if (wild := wild_rows(data.X)).any():
        tame, whole = (surveyed(None, d, None, 0).features for d in (data.without(wild), data))
        wild &= swamped_columns(tame, whole).any()
    return wild


def scores(
    feature_map: FeatureMap | None, weights: Weights, X: Matrix, layout: Layout
) -> np.ndarray:
    """f(X), with a column for each output."""
    if feature_map is None:
        return X @ np.asarray(weights.coef) + np.asarray(weights.intercept)
    if forked() and (in_numpy := _numpy_scores(feature_map)):
        parts = [in_numpy(dense(X[some]), weights.coef) for some in _tiles(X)]
        return np.concatenate(parts)[: X.shape[0]] + weights.intercept
    return _tiled(_products, X, feature_map, weights.coef, layout) + np.asarray(weights.intercept)


@np.errstate(all="ignore")
def solved_exactly(
    trainer: Trainer, C: float, data: Data, tol: float
) -> tuple[Weights, float, float]:
    """Give the optimal weights by the exact solver, with their objective and their duality gap."""
    X, targets, weights = data
    rows = X if trainer.feature_map is None else _tiled(_features, X, trainer.feature_map)
    settings = Settings(l1=False, intercept=True, tol=tol, max_steps=_EXACT_STEPS)
    solver, loss, epsilon = LinearSolver(rows, weights, settings), trainer.loss, trainer.epsilon
    fits = [solver.margins(loss, column, C * weights, float(epsilon)) for column in targets.T]
    coef, intercept = np.vstack([f.coef for f in fits]).T, np.hstack([f.intercept for f in fits])
    losses = loss(rows @ coef + intercept, targets, float(epsilon)).sum(1)
    value = np.square(coef).sum() / 2 + C * weights @ losses
    return Weights(coef, intercept), value, max(fit.gap for fit in fits)


def rounds(batches: int, max_epochs: int) -> Iterator[int]:
    """Epochs in runs that double, so that the last two runs show how much there is left to gain."""
    epochs = pieces(_FIRST_ROUND, batches)
    while 3 * epochs <= max_epochs:
        yield epochs
        epochs, max_epochs = 2 * epochs, max_epochs - epochs
    yield max_epochs


def unsettled(objectives: list[float], floor: float) -> float:
    """The relative change between the last two runs, unless the one before makes it look lucky."""
    if len(objectives) < 3:
        return np.inf
    earlier, last = abs(np.diff(objectives[-3:]))
    return max(last, earlier / 8) / (objectives[-1] + floor)


def run(
    trainer: Trainer,
    state: State,
    data: Data,
    row_weight: float,
    batch_size: int,
    epochs: int,
    schedule: Schedule,
    seed: int,
) -> Iterator[tuple[State, float]]:
    """Train for some epochs, giving the state and the objective after each.

    `row_weight` is the stream's mean weight. The objective takes these rows to be typical of it.
    """
    n, done = len(data.weights), int(state.steps)
    batches, mapped = pieces(n, batch_size), trainer.feature_map.size if trainer.feature_map else 0
    shared = data._replace(weights=data.weights * batches / (n * row_weight))
    trainer, state = jax.device_put((trainer, state))
    for epoch in range(epochs):
        order = np.random.default_rng([seed, done + epoch * batches]).permutation(n)
        rates = schedule(epoch * batches + np.arange(batches), epochs * batches, done)
        for chunk, count in chunks(shared, order, rates, batch_size, mapped):
            # Waiting here lets the host cut one chunk ahead, and no more.
            state = _train(trainer, jax.block_until_ready(state), chunk, count)
        yield state, objective(trainer, state.weights, data)


@np.errstate(all="ignore")
def objective(trainer: Trainer, weights: Weights, data: Data) -> float:
    found = scores(trainer.feature_map, weights, data.X, trainer.layout)
    losses = trainer.loss(found, data.targets, float(trainer.epsilon)).sum(1)
    penalty = np.square(weights.coef).sum() / 2
    return penalty + float(trainer.cost) * np.average(losses, weights=data.weights)


@bounded_jit
def _train(trainer: Trainer, state: State, chunk: Batch, count: Array) -> State:
    rows, targets, shares = trainer.layout.split(chunk[:3], axis=1)
    chunk = Batch(rows, targets, shares, chunk.rate)

    def step(index: Array, state: State) -> State:
        return trainer.step(state, jax.tree.map(lambda part: part[index], chunk))

    return trainer.leave(lax.fori_loop(0, count, step, trainer.enter(state)))


def _numpy_scores(feature_map: FeatureMap) -> Callable[[Any, Any], Any] | None:
    """The map's `scores` in a form that needs no JAX, if it has one."""
    if isinstance(feature_map, Fourier):
        return feature_map.scores
    kernel = feature_map.kernel
    return feature_map.numpy_scores if kernel._runs_in_numpy and not has_encode(kernel) else None


def _tiles(X: Matrix) -> Iterator[np.ndarray]:
    """The indices of the rows in tiles of one size. The last row fills up the last tile."""
    n = X.shape[0]
    return (np.arange(first, first + _TILE).clip(max=n - 1) for first in range(0, n, _TILE))


@own_settings()
def _tiled(function: Any, X: Matrix, *arguments: Any) -> np.ndarray:
    """Apply a compiled function(rows, *arguments) to each tile of X."""
    arguments = jax.device_put(arguments)
    parts = [np.asarray(function(dense(X[some]), *arguments)) for some in _tiles(X)]
    return np.concatenate(parts)[: X.shape[0]]


@bounded_jit
def _features(rows: Array, feature_map: FeatureMap) -> Array:
    return feature_map.features(rows)


@bounded_jit
def _products(rows: Array, feature_map: FeatureMap, coef: Array, layout: Layout) -> Array:
    return feature_map.scores(layout.split(rows), coef)


def chunks(
    data: Data, order: np.ndarray, rates: np.ndarray, batch_size: int, mapped: int
) -> Iterator[tuple[Batch, int]]:
    """Stacks of batches, each with how many of them are real. There is one batch for each rate.

    `mapped` is the size of a feature map, which needs dense rows, or 0.
    """
    n, features = data.X.shape
    keep_sparse = sparse.issparse(data.X) and not mapped
    work = features if keep_sparse else batch_size * max(features, mapped)
    length = min(max(_WORK // work, 1), 4 if len(rates) <= 4 else _MOST_BATCHES)
    # Dealt out like cards, so that no batch is much shorter than the rest.
    places = np.arange(batch_size) * len(rates)
    for first in range(0, len(rates), length):
        chunk_rates = rates[first : first + length]
        count = len(chunk_rates)
        wanted = places + np.arange(first, first + count)[:, None]
        picked = order[np.minimum(wanted, n - 1)]
        rows = data.X[picked.ravel()]
        rows = (
            _entries(rows, batch_size) if keep_sparse else dense(rows).reshape(count, -1, features)
        )
        batches = Batch(
            rows, data.targets[picked], data.weights[picked] * (wanted < n), chunk_rates
        )
        yield jax.tree.map(partial(_lengthened, length=length), batches), count


def _lengthened(values: np.ndarray, length: int) -> np.ndarray:
    if len(values) == length:
        return values
    longer = np.zeros((length, *values.shape[1:]), values.dtype)
    longer[: len(values)] = values
    return longer


def _entries(rows: sparse.csr_array, batch_size: int) -> Entries:
    """The entries of each batch in a row of their own, as long as the next power of two."""
    sizes = np.diff(rows.indptr[::batch_size])
    used = np.arange(max(1 << int(sizes.max()).bit_length(), 64)) < sizes[:, None]
    within = np.arange(rows.shape[0], dtype=np.int32) % batch_size
    entries = Entries(
        np.zeros(used.shape),
        np.full(used.shape, batch_size - 1, np.int32),
        np.zeros(used.shape, np.int32),
    )
    entries.values[used], entries.columns[used] = rows.data, rows.indices
    entries.rows[used] = np.repeat(within, np.diff(rows.indptr))
    return entries
