"""A fitted machine on the host, where its values and diagnostics compile nothing for a new size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from jaxsvm.dual.host import HostLayout
from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.dual.problem import NoSolution
from jaxsvm.gram.accelerated import accelerated
from jaxsvm.gram.evaluation import HostRows, OnHost, unpadded
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.base import is_encoded
from jaxsvm.kernels.capture import as_captured
from jaxsvm.kernels.matrix import Matrix, dense, is_sparse, quickest_form, without_empty_columns
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import Rows
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.kernels.text import padded_texts
from jaxsvm.kernels.wrappers import suited
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.pairs import OneAgainstOne
from jaxsvm.machines.predictor import Predictor
from jaxsvm.machines.stack import Stack
from jaxsvm.runtime.forks import forked

M = TypeVar("M", bound=Machine | Stack)

_TILE_ROWS, _TILE_VALUES = 2**14, 2**22  # The most that are predicted at once.
# A prediction is compiled only past both of these, so that a service never waits for the compiler.
_NUMPY_ROWS, _NUMPY_ENTRIES = 1024, 2**22


class Summed(Protocol):
    """Functions of the form x ↦ Σ weight · k(x − origin, row)."""

    @property
    def kernel(self) -> Kernel: ...

    @property
    def rows(self) -> Rows: ...

    @property
    def origin(self) -> np.ndarray | None: ...

    def _weights(self) -> Matrix:
        """A vector over the rows, or a matrix with such a row for each function."""


@dataclass(frozen=True)
class _Expansion:
    """The support vectors, prepared, and their weights."""

    rows: HostRows
    weights: Matrix

    @cached_property
    def accelerated(self) -> HostRows:
        return accelerated(self.rows, np.float64)


# Gathering and preparing the support vectors takes far longer than predicting a few rows.
_expansions: WeakKeyDictionary[Summed, _Expansion] = WeakKeyDictionary()


def decision_values(
    machine: Machine | Stack | Predictor,
    X: Matrix,
    layout: Layout = ONE_DEVICE,
    *,
    diagonal: np.ndarray | None = None,
    then: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> np.ndarray:
    """f(X), with a column for each machine of a stack. `diagonal` is k(x, x), if known.

    `then` is applied to a tile of rows at a time, so the values of all are never in memory at once.
    """
    if isinstance(machine, Predictor) and not machine.rows.shape[0]:
        return then(np.zeros((X.shape[0], *machine.rest.offset.shape)) + machine.rest.offset)
    parts = []
    for tile, new, sums in _tiles(machine, X, layout):
        given = None if diagonal is None else diagonal[tile]
        parts.append(then(machine._from_sums(sums, new.diagonal, given)))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def kernel_sums(model: Summed, X: Matrix) -> np.ndarray:
    """Σ weight · k(x, row) for each row of X."""
    return np.concatenate([sums for _, _, sums in _tiles(model, X, ONE_DEVICE)])


def new_rows(model: Summed, X: Matrix) -> HostRows:
    """X in the form of the model's rows, prepared."""
    return HostRows.of(model.kernel, like_own_rows(model, X))


def like_own_rows(model: Summed, X: Matrix) -> Matrix:
    if not isinstance(model.rows, np.ndarray) or is_encoded(model.rows):
        return sparse.csr_array(X)
    return dense(X) if model.origin is None else dense(X) - model.origin


def centred_weights(model: Summed) -> Matrix:
    """w for each function of a linear kernel, on rows less the origin. It is sparse if they are."""
    rows, weights = unpadded(model.rows), model._weights()
    if (kept := getattr(model, "_primal_coef", None)) is not None:
        return (sparse.csr_array if is_sparse(rows) else np.asarray)(np.atleast_2d(kept))
    if not is_sparse(rows):
        return np.atleast_2d(weights @ rows.reshape(len(rows), -1))
    narrow, columns = without_empty_columns(rows)
    found = sparse.csr_array(weights.reshape(-1, rows.shape[0])) @ narrow
    parts = found.data, columns[found.indices], found.indptr
    return sparse.csr_array(parts, (found.shape[0], rows.shape[1]))


def on_host(machine: M) -> M:
    """An estimator's machine, with diagnostics that are computed on the host."""
    rows = HostRows.of(machine.kernel, machine.rows)
    return cast(M, machine._moved(OnHost(rows.kernel), rows, HostLayout()))


def traceable(machine: M) -> M:
    """An estimator's machine, with sparse rows or texts padded so that JAX can take it."""
    if not sparse.issparse(rows := machine.rows):
        return machine
    rows = padded_texts(rows) if rows.dtype.kind in "iu" else SparseRows.of(rows)
    return cast(M, machine._moved(suited(as_captured(machine.kernel), rows), rows, ONE_DEVICE))


def _tiles(
    model: Summed, X: Matrix, layout: Layout
) -> Iterator[tuple[slice, HostRows, np.ndarray]]:
    expansion, n = _expansion(model), X.shape[0]
    support, weights = expansion.rows, expansion.weights
    size = min(max(_TILE_VALUES // (weights.shape[0] if weights.ndim == 2 else 1), 1), _TILE_ROWS)
    # An entry of K takes twice as long on a hundred features as on a few.
    entries = n * len(support) * (1 + X.shape[1] / 100)
    large = min(n, size) > _NUMPY_ROWS and (entries > _NUMPY_ENTRIES or layout.devices > 1)
    compiles = large and support.dense and not forked()
    for first in range(0, n, size):
        tile = slice(first, first + size)
        with np.errstate(all="ignore"):
            new = new_rows(model, X if n <= size else X[tile])
            if compiles:
                quick = accelerated(new, np.float64, layout.device_list)
                sums = quick.sums(expansion.accelerated, weights)
            else:
                sums = new.sums(support, weights)
        if not np.isfinite(sums).all():
            raise NoSolution(
                "The kernel gave NaN or infinity on X. Scale it as the training rows were."
            )
        yield tile, new, sums


def _expansion(model: Summed) -> _Expansion:
    if (found := _expansions.get(model)) is None:
        kept = getattr(model, "_primal_coef", None)
        found = _of_support(model) if kept is None else _of_primal(model, kept)
        _expansions[model] = found
    return found


def _of_primal(model: Summed, coef: np.ndarray) -> _Expansion:
    """Each w is the one support vector of its own function."""
    form = np.asarray if isinstance(model.rows, np.ndarray) else sparse.csr_array
    rows = HostRows.of(model.kernel, form(np.atleast_2d(coef)))
    if coef.ndim == 1:
        return _Expansion(rows, np.ones(1))
    return _Expansion(rows, quickest_form(sparse.eye_array(len(coef), format="csr")))


def _of_support(model: Summed) -> _Expansion:
    rows, weights = unpadded(model.rows), model._weights()
    used = weights != 0 if weights.ndim == 1 else (weights != 0).sum(0)
    support = np.flatnonzero(used) if used.any() else np.arange(1)
    if isinstance(model, OneAgainstOne):
        # In the order of their classes, neighbours belong to the same few pairs.
        support = support[model.labels[support].argsort(kind="stable")]
    if holds_precomputed(model.kernel):
        # A precomputed row is known by its position among all rows.
        prepared = HostRows.of(model.kernel, rows)[support].gathered()
    else:
        prepared = HostRows.of(model.kernel, rows[support])
    if getattr(model, "_balanced", False):
        prepared = prepared.lowered_if_flat()
    if weights.ndim == 1:
        return _Expansion(prepared, weights[support])
    return _Expansion(prepared, quickest_form(sparse.csr_array(weights[:, support])))
