"""The trainer driven from the host, for any number of rows, in bounded memory.

One compiled call takes the steps of a *chunk*, which is a stack of a few mini-batches, so its shape
hardly depends on the number of rows and Ctrl-C is soon heard. A *round* is a run of epochs over
which the learning rate falls to 0.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxsvm.dual.layout import Layout
from jaxsvm.features import FeatureMap, Nystroem
from jaxsvm.kernels.matrix import Matrix, dense, slabs
from jaxsvm.linear.solver import LinearSolver, Settings
from jaxsvm.linear.terms import Loss
from jaxsvm.runtime.arrays import padded, pieces
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.forks import forked
from jaxsvm.runtime.settings import own_settings
from jaxsvm.runtime.workers import one_blas_thread
from jaxsvm.sgd.losses import logistic_optimum
from jaxsvm.sgd.scaling import Moments, Weights, dominated_columns, outlier_rows
from jaxsvm.sgd.trainer import Batch, Entries, State, Trainer

MAPPED = 2**27  # The most mapped features, in all rows, that are held at once.
_FIRST_ROUND = 200  # The least steps in the first round of a fit.
_EXACT_STEPS = 1000  # The most steps of the exact solver.
_TILE = 256  # The rows that a feature map takes at once.
_SAMPLE = 2048  # The rows that are enough for the statistics of a feature map.
_JUDGED = 512  # The rows on which a stream's objective is estimated, if it has a feature map.
_WORK = 2**21  # About the numbers that a chunk's steps go through.
_MOST_BATCHES = 32  # In a chunk.

Schedule = Callable[[np.ndarray, int, int], np.ndarray]  # `annealed_rate` or `streaming_rate`.


class Data(NamedTuple):
    X: Matrix
    targets: np.ndarray  # (rows, outputs)
    weights: np.ndarray

    def without(self, rows: np.ndarray) -> "Data":
        """Drop the rows that the mask marks."""
        return Data(*(part[~rows] for part in self)) if rows.any() else self


class Survey(NamedTuple):
    """The statistics of all rows that a stream has had so far."""

    rows: int
    features: Moments
    targets: Moments
    highest: np.ndarray  # Each output's highest target, which is −1 for a class not yet seen.


@np.errstate(all="ignore")
def updated_survey(
    earlier: Survey | None, data: Data, feature_map: FeatureMap | None, seed: int
) -> Survey:
    """Add the data to the `earlier` statistics. A feature map is applied to a sample only."""
    X, targets, weights = data
    n, parts = len(weights), []
    if feature_map is None:
        parts = [Moments.of(X[slab], weights[slab]) for slab in slabs(X)]
    elif earlier is None or earlier.rows < _SAMPLE:
        sample = np.random.default_rng(seed).permutation(n)[:_SAMPLE]
        parts = [Moments.of(_mapped(feature_map, X[sample]), weights[sample])]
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
def dominating_rows(data: Data) -> np.ndarray:
    """Mark the outliers, if they would make the steps too short in some column."""
    if (outliers := outlier_rows(data.X)).any():
        without, whole = (
            updated_survey(None, d, None, 0).features for d in (data.without(outliers), data)
        )
        outliers &= dominated_columns(without, whole).any()
    return outliers


def scores(
    feature_map: FeatureMap | None, weights: Weights, X: Matrix, layout: Layout
) -> np.ndarray:
    """Compute f(X), with a column for each output."""
    if isinstance(feature_map, Nystroem):  # The product with the basis is then taken only once.
        with one_blas_thread():
            feature_map = feature_map.along(weights.coef)
        weights = weights._replace(coef=np.eye(weights.coef.shape[1]))
    if feature_map is None:
        products = X @ np.asarray(weights.coef, X.dtype)
    elif forked() and feature_map.runs_in_numpy:
        products = _by_tiles(feature_map.numpy_scores, X, weights.coef)
    else:
        with own_settings():
            products = _by_tiles(_products, X, *jax.device_put((feature_map, weights.coef)), layout)
    return products + np.asarray(weights.intercept)


@np.errstate(all="ignore")
def exact_solution(trainer: Trainer, C: float, data: Data, tol: float) -> tuple[Weights, float]:
    """Find the optimal weights by the exact solver, and return them with their duality gap."""
    X, targets, weights = data
    rows = X if trainer.feature_map is None else _mapped(trainer.feature_map, X)
    if not isinstance(trainer.loss, Loss):
        _, mean, variance, _ = reduce(
            Moments.joined, (Moments.of(rows[s], weights[s]) for s in slabs(rows))
        )
        found, gaps = zip(
            *(logistic_optimum(rows, signs, C * weights, mean, variance) for signs in targets.T),
            strict=True,
        )
        return Weights(np.array(found).T[:-1], np.array(found)[:, -1]), max(gaps)
    settings = Settings(l1=False, intercept=True, tol=tol, max_steps=_EXACT_STEPS)
    solver, loss, epsilon = LinearSolver(rows, weights, settings), trainer.loss, trainer.epsilon
    fits = [solver.margins(loss, column, C * weights, float(epsilon)) for column in targets.T]
    coef, intercept = np.vstack([f.coef for f in fits]).T, np.hstack([f.intercept for f in fits])
    return Weights(coef, intercept), max(fit.gap for fit in fits)


def premapped(trainer: Trainer, data: Data) -> tuple[Trainer, Data]:
    """Apply the feature map once and for all, if there is one and the features fit in memory."""
    if trainer.feature_map is None or len(data.weights) * trainer.feature_map.size > MAPPED:
        return trainer, data
    # Rounding them to float32 halves their memory, and the time that an epoch copies them.
    features = _mapped(trainer.feature_map, data.X, np.float32)
    return replace(trainer, feature_map=None), data._replace(X=features)


def rounds(batches: int, max_epochs: int) -> Iterator[int]:
    """Yield the epochs of each round. They double, so the last two show what is left to gain."""
    epochs = pieces(_FIRST_ROUND, batches)
    while 3 * epochs <= max_epochs:
        yield epochs
        epochs, max_epochs = 2 * epochs, max_epochs - epochs
    yield max_epochs


def relative_change(objectives: list[float], floor: float) -> float:
    """Estimate the objective's relative change per round, from its value after each.

    The last change may be small by luck, so an eighth of the one before counts too.
    """
    if len(objectives) < 3:
        return np.inf
    earlier, last = abs(np.diff(objectives[-3:]))
    return max(last, earlier / 8) / (abs(objectives[-1]) + abs(floor))


def run(
    trainer: Trainer,
    state: State,
    data: Data,
    row_weight: float,
    batch_size: int,
    epochs: int,
    schedule: Schedule,
    seed: int,
    judged: Data,
) -> Iterator[tuple[State, float]]:
    """Train for some epochs, and yield the state and the `judged` rows' objective after each.

    `row_weight` is the stream's mean weight. The objective takes these rows to be typical of the
    stream.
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
        yield state, objective(trainer, state.weights, judged)


def sample_of(data: Data) -> Data:
    """Draw rows in proportion to their weights, on which the objective can be estimated."""
    if len(data.weights) <= _JUDGED:
        return data
    shares = data.weights / data.weights.sum()
    index = np.random.default_rng(0).choice(len(shares), _JUDGED, p=shares)
    return Data(data.X[index], data.targets[index], np.ones(_JUDGED))


@np.errstate(all="ignore")
def objective(trainer: Trainer, weights: Weights, data: Data) -> float:
    found = scores(trainer.feature_map, weights, data.X, trainer.layout)
    losses = trainer.loss(found, data.targets, float(trainer.epsilon)).sum(1)
    penalty = np.square(weights.coef).sum() / 2
    return penalty + float(trainer.cost) * np.average(losses, weights=data.weights)


@bounded_jit
def _train(trainer: Trainer, state: State, chunk: Batch, count: int) -> State:
    """Take a step on each of the first `count` batches of a chunk."""
    rows, targets, shares = trainer.layout.split(chunk[:3], axis=1)
    chunk = Batch(rows, targets, shares, chunk.rate)

    def step(index: Array, state: State) -> State:
        return trainer.step(state, jax.tree.map(lambda part: part[index], chunk))

    return trainer.leave(lax.fori_loop(0, count, step, trainer.enter(state)))


def _by_tiles(
    function: Callable[..., Any], X: Matrix, *arguments: Any, dtype: type = float
) -> np.ndarray:
    """Apply function(rows, *arguments) to dense tiles of X. The last row pads the last tile."""
    n, found = X.shape[0], np.empty(0)
    for first in range(0, n, _TILE):
        tile = np.arange(first, first + _TILE).clip(max=n - 1)
        values = np.asarray(function(dense(X[tile]), *arguments))
        found = found if first else np.empty((n, *values.shape[1:]), dtype)
        found[first : first + _TILE] = values[: n - first]
    return found


@own_settings()
def _mapped(feature_map: FeatureMap, X: Matrix, dtype: type = float) -> np.ndarray:
    return _by_tiles(_features, X, jax.device_put(feature_map), dtype=dtype)


@bounded_jit
def _features(rows: Array, feature_map: FeatureMap) -> Array:
    return feature_map.features(rows)


@bounded_jit
def _products(rows: Array, feature_map: FeatureMap, coef: Array, layout: Layout) -> Array:
    return feature_map.scores(layout.split(rows), coef)


def chunks(
    data: Data, order: np.ndarray, rates: np.ndarray, batch_size: int, mapped: int
) -> Iterator[tuple[Batch, int]]:
    """Cut an epoch into chunks, and yield each with the number of its batches that are no padding.

    `order` is the order of the rows, and there is one batch for each of the `rates`. `mapped` is
    the size of the feature map, which needs dense rows, or 0 without one.
    """
    n, features = data.X.shape
    keep_sparse = sparse.issparse(data.X) and not mapped
    work = features if keep_sparse else batch_size * max(features, mapped)
    length = min(max(_WORK // work, 1), 4 if len(rates) <= 4 else _MOST_BATCHES)
    # The rows are dealt out like cards, so that no batch is much shorter than the rest.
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
        yield jax.tree.map(lambda part: padded(part, length, *part.shape[1:]), batches), count


def _entries(rows: sparse.csr_array, batch_size: int) -> Entries:
    """Gather the entries of each batch into one row, padded to a power of two."""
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
