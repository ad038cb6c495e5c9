"""A fitted machine's values in float64, by tiles whose shapes do not depend on its support."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxsvm.dual.gram import BLOCK
from jaxsvm.estimators.padding import pad_last, pad_rows, padded_size
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.product import weighted_sums
from jaxsvm.kernels.rows import Rows, count, unseen
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.machines.ensembles import OneAgainstOne
from jaxsvm.machines.machine import Machine
from jaxsvm.primal.matrix import Matrix, dense

Chunk = tuple[Rows, jax.Array]  # prepared support vectors, and a weight or a row of them for each

_CLASS_CHUNK = 256


class _Expansion(NamedTuple):
    """A machine's support vectors on the device, in parts: one, or one for each class."""

    kernel: Kernel
    parts: list[list[Chunk]]
    outputs: tuple[int, ...]  # the shape of one support vector's weights


# Gathering and preparing the support vectors takes far longer than predicting a few rows.
_expansions: WeakKeyDictionary[Machine | OneAgainstOne, _Expansion] = WeakKeyDictionary()


def decision_values(machine: Machine | OneAgainstOne, X: Matrix) -> np.ndarray:
    """f(X), with a column for each pair if there are pairs."""
    if isinstance(machine, Machine):
        return kernel_sums(machine, X) + machine.offset
    return np.concatenate([machine.from_sums(sums) for sums in _sums(machine, X)])


def kernel_sums(machine: Machine, X: Matrix) -> np.ndarray:
    """Σ β k(x, row) for each row of X."""
    return np.concatenate([sums[0] for sums in _sums(machine, X)])


def own_similarities(machine: Machine, X: Matrix) -> np.ndarray:
    """k(x, x) for each row of X."""
    with jax.enable_x64(True):
        parts = [_diagonal(unseen(machine.kernel), tile) for tile, _ in _tiles(machine, X)]
    return np.concatenate(parts)[: X.shape[0]]


def _sums(machine: Machine | OneAgainstOne, X: Matrix) -> Iterator[np.ndarray]:
    """For each tile of X, the weighted sums over each part, stacked."""
    if machine not in _expansions:
        _expansions[machine] = _expand(machine)
    kernel, parts, outputs = _expansions[machine]
    for tile, length in _tiles(machine, X):
        with jax.enable_x64(True):
            new = _prepare(kernel, tile)
            terms = [[_product(kernel, new, *chunk) for chunk in part] for part in parts]
        sums = np.zeros((len(parts), length, *outputs))
        for total, part in zip(sums, terms, strict=True):
            for term in part:
                total += np.asarray(term)[:length]
        if not np.isfinite(sums).all():
            raise ValueError(
                "The kernel gave NaN or infinity on X. Scale it as the training rows were."
            )
        yield sums


def _expand(machine: Machine | OneAgainstOne) -> _Expansion:
    if isinstance(machine, Machine):
        weights, most = np.asarray(machine.dual_coef)[None], BLOCK
        members = np.arange(weights.size)[None]
    else:
        weights, most = np.asarray(machine.against), _CLASS_CHUNK
        members = np.asarray(machine.members)
    size = min(padded_size(members.shape[1]), most)
    with jax.enable_x64(True):
        kernel = jax.device_put(unseen(machine.kernel))
        parts = [
            list(_chunks(kernel, machine.rows, *part, size))
            for part in zip(members, weights, strict=True)
        ]
    return _Expansion(kernel, parts, weights.shape[2:])


def _chunks(
    kernel: Kernel, rows: Rows, index: np.ndarray, weights: np.ndarray, size: int
) -> Iterator[Chunk]:
    """The support vectors of a part, prepared, with their weights."""
    support = np.flatnonzero(weights.reshape(len(weights), -1).any(1))
    index, weights = index[support], weights[support]
    if holds_precomputed(kernel):
        # Such a training row is known by its position alone.
        placed = np.zeros((padded_size(count(rows)), *weights.shape[1:]))
        placed[index] = weights
        yield _prepare(kernel, np.zeros((len(placed), 1))), jax.device_put(placed)
        return
    for first in range(0, len(index), size):
        chunk = slice(first, first + size)
        padded = np.ascontiguousarray(pad_last(weights[chunk].T, size).T)
        yield _prepare(kernel, pad_rows(rows, size, index[chunk])), jax.device_put(padded)


def _tiles(machine: Any, X: Matrix) -> Iterator[tuple[Rows, int]]:
    """X in the form of the training rows, in padded tiles, each with its true length."""
    training, size = machine.rows, min(padded_size(X.shape[0]), BLOCK)
    for first in range(0, X.shape[0], size):
        part = X[first : first + size]
        if isinstance(training, SparseRows):
            tile: Rows = SparseRows.of(part, training.values.shape[1])
        elif holds_precomputed(machine.kernel):
            tile = pad_last(dense(part), padded_size(count(training)))
        else:
            tile = dense(part) if machine.origin is None else dense(part) - machine.origin
        yield pad_rows(tile, size), part.shape[0]


@jax.jit
def _prepare(kernel: Kernel, rows: Rows) -> Rows:
    return kernel.prepare(rows)


@jax.jit
def _product(kernel: Kernel, A: Rows, B: Rows, weights: jax.Array) -> jax.Array:
    return weighted_sums(kernel.gram(A, B), weights)


@jax.jit
def _diagonal(kernel: Kernel, rows: Rows) -> jax.Array:
    return kernel.diagonal(kernel.prepare(rows))
