"""A fitted machine's values in float64, by tiles whose shapes do not depend on its support."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax import lax

from jaxsvm.dual.gram import BLOCK
from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.estimators.padding import cheapest, pad_last, pad_rows, padded_size
from jaxsvm.estimators.settings import own_settings
from jaxsvm.estimators.stored import prepare
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.ordering import pieces
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.product import weighted_sums
from jaxsvm.kernels.rows import Rows, Values, count, take, unseen
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.machines.ensembles import OneAgainstOne
from jaxsvm.machines.machine import Machine
from jaxsvm.primal.matrix import Matrix, dense
from jaxsvm.unsupervised.base import Sums

Summed = Machine | OneAgainstOne | Sums

_RUN = 128  # support vectors of one class that are summed together; longer runs are mostly padding
_FEW = 8  # rows of X that get a tile of their own size, since a service predicts one at a time


class _Chunk(NamedTuple):
    """Runs of prepared support vectors, each of which lies in one part."""

    rows: Rows
    weights: Values  # (runs, length), and for pairs an axis over the other classes
    parts: Values
    used: Values  # the number of runs that are not padding


class _Expansion(NamedTuple):
    """A machine's support vectors on the device, in parts: one, or one for each class."""

    kernel: Kernel
    layout: Layout
    chunks: list[_Chunk]  # on a mesh, stacks with one for each device
    parts: int
    outputs: tuple[int, ...]  # the shape of one support vector's weights


# Gathering and preparing the support vectors takes far longer than predicting a few rows.
_expansions: WeakKeyDictionary[Summed, _Expansion] = WeakKeyDictionary()


def decision_values(machine: Machine | OneAgainstOne, X: Matrix, layout: Layout) -> np.ndarray:
    """f(X), with a column for each pair if there are pairs."""
    if isinstance(machine, Machine):
        return kernel_sums(machine, X, layout) + machine.offset
    return np.concatenate([machine.from_sums(sums) for sums in _sums(machine, X, layout)])


def kernel_sums(machine: Machine | Sums, X: Matrix, layout: Layout = ONE_DEVICE) -> np.ndarray:
    """Σ β k(x, row) for each row of X."""
    return np.concatenate([sums[0] for sums in _sums(machine, X, layout)])


def own_similarities(machine: Machine, X: Matrix) -> np.ndarray:
    """k(x, x) for each row of X."""
    with own_settings():
        parts = [_diagonal(unseen(machine.kernel), tile) for tile, _ in tiles(machine, X)]
    return np.concatenate(parts)[: X.shape[0]]


def _sums(machine: Summed, X: Matrix, layout: Layout) -> Iterator[np.ndarray]:
    """For each tile of X, the weighted sums over each part, stacked."""
    if machine not in _expansions or _expansions[machine].layout != layout:
        _expansions[machine] = _expand(machine, layout)
    kernel, _, chunks, parts, outputs = _expansions[machine]
    stack = (layout.devices,) if layout.device_list else ()
    for tile, length in tiles(machine, X):
        totals: Values = np.zeros((*stack, parts, count(tile), *outputs))
        with own_settings():
            new = prepare(kernel, tile)
            for chunk in chunks:
                totals = _added(layout, totals, chunk, kernel, new)
        sums = (np.asarray(totals).sum(0) if stack else np.asarray(totals))[:, :length]
        if not np.isfinite(sums).all():
            raise ValueError(
                "The kernel gave NaN or infinity on X. Scale it as the training rows were."
            )
        yield sums


def _expand(machine: Summed, layout: Layout) -> _Expansion:
    if not isinstance(machine, OneAgainstOne):
        weights, longest = np.asarray(machine.dual_coef)[None], BLOCK
        members = np.arange(weights.shape[1])[None]
    else:
        weights, longest = np.asarray(machine.against), _RUN
        members = np.asarray(machine.members)
    with own_settings():
        kernel = jax.device_put(unseen(machine.kernel))
        if holds_precomputed(kernel):
            chunks = _by_position(kernel, count(machine.rows), members, weights)
        else:
            length = min(padded_size(members.shape[1]), longest)
            chunks = _in_runs(kernel, machine.rows, members, weights, BLOCK // longest, length)
        placed = list(
            _stacks(chunks, layout) if layout.device_list else map(jax.device_put, chunks)
        )
        return _Expansion(kernel, layout, placed, len(weights), weights.shape[2:])


def _stacks(chunks: Iterator[_Chunk], layout: Layout) -> Iterator[_Chunk]:
    while some := list(islice(chunks, layout.devices)):
        some += [some[0]._replace(used=np.int64(0))] * (layout.devices - len(some))
        yield layout.placed(jax.tree.map(lambda *leaves: np.stack(leaves), *some))


def _in_runs(
    kernel: Kernel, rows: Rows, members: np.ndarray, weights: np.ndarray, runs: int, length: int
) -> Iterator[_Chunk]:
    """Each part's support vectors, padded with weights of 0 to whole runs."""
    parts, places = np.nonzero(weights.any(tuple(range(2, weights.ndim))))
    counts = pieces(np.bincount(parts, minlength=len(members)), length)
    slots = length * (counts.cumsum() - counts)[parts]
    slots += np.arange(len(parts)) - np.searchsorted(parts, parts)
    chunks = pieces(int(counts.sum()), runs)

    def laid_out(values: np.ndarray, filler: int) -> np.ndarray:
        whole = np.full((chunks * runs * length, *values.shape[1:]), filler, values.dtype)
        whole[slots] = values
        return whole.reshape(chunks, runs, length, *values.shape[1:])

    placed = members[parts, places], weights[parts, places], parts
    columns = map(laid_out, placed, (cheapest(kernel, rows), 0, 0))
    for c, (index, own_weights, owners) in enumerate(zip(*columns, strict=True)):
        prepared = prepare(kernel, pad_rows(rows, index.size, index.ravel()))
        yield _Chunk(prepared, own_weights, owners[:, 0], min(counts.sum() - c * runs, runs))


def _by_position(
    kernel: Kernel, n: int, members: np.ndarray, weights: np.ndarray
) -> Iterator[_Chunk]:
    """A precomputed training row is known by its position alone, so a run holds them all."""
    prepared = prepare(kernel, np.zeros((padded_size(n), 1)))
    for part, (index, own_weights) in enumerate(zip(members, weights, strict=True)):
        placed = np.zeros((1, padded_size(n), *weights.shape[2:]))
        placed[0, index[index < n]] = own_weights[index < n]
        yield _Chunk(prepared, placed, np.array([part]), np.int64(1))


def like_training(machine: Any, X: Matrix, size: int) -> Rows:
    """X in the form of the padded training rows, and itself padded to `size` rows."""
    training = machine.rows
    if isinstance(training, SparseRows):
        rows: Rows = SparseRows.of(X, training.values.shape[1])
    elif holds_precomputed(machine.kernel):
        rows = pad_last(dense(X), padded_size(count(training)))
    elif machine.kernel._reads_text:
        # Narrower rows would compile anew for each length.
        rows = pad_last(X, max(X.shape[1], training.shape[1]))
    else:
        rows = dense(X) if machine.origin is None else dense(X) - machine.origin
    return pad_rows(rows, size, filler=cheapest(machine.kernel, rows))


def tiles(machine: Any, X: Matrix) -> Iterator[tuple[Rows, int]]:
    """Padded tiles, each with its true length."""
    n = X.shape[0]
    size = _FEW if n <= _FEW else min(padded_size(n), BLOCK)
    for first in range(0, n, size):
        yield like_training(machine, X[first : first + size], size), min(n - first, size)


@partial(jax.jit, donate_argnames="totals")
def _added(layout: Layout, totals: Values, chunk: _Chunk, kernel: Kernel, new: Rows) -> jax.Array:
    return layout.each(_with_terms)(totals, chunk, kernel=kernel, new=new)


def _with_terms(totals: jax.Array, chunk: _Chunk, kernel: Kernel, new: Rows) -> jax.Array:
    """The totals by part, with the chunk's terms. A loop reuses the memory of one run's entries."""
    runs = jax.tree.map(
        lambda leaf: leaf.reshape(*chunk.weights.shape[:2], *leaf.shape[1:]), chunk.rows
    )

    def add(run: jax.Array, totals: jax.Array) -> jax.Array:
        sums = weighted_sums(kernel.gram(new, take(runs, run)), chunk.weights[run])
        return totals.at[chunk.parts[run]].add(sums)

    return lax.fori_loop(0, chunk.used, add, totals)


@jax.jit
def _diagonal(kernel: Kernel, rows: Rows) -> jax.Array:
    return kernel.diagonal(kernel.prepare(rows))
