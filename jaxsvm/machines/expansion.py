"""Kernel expansions on the host: weighted sums of k(x, row), evaluated a tile of x at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cache, cached_property, partial
from typing import Any, TypeVar, cast

import numpy as np
from scipy import sparse

from jaxsvm.dual.layout import ONE_DEVICE, HostLayout, Layout
from jaxsvm.dual.problem import NoSolution
from jaxsvm.gram.accelerated import accelerated
from jaxsvm.gram.evaluation import HostRows, OnHost, length
from jaxsvm.kernels import RBF, Kernel, Polynomial, Sigmoid
from jaxsvm.kernels.base import is_encoded
from jaxsvm.kernels.capture import as_captured
from jaxsvm.kernels.distances import cancellation
from jaxsvm.kernels.encoded import padded_rows
from jaxsvm.kernels.matrix import Matrix, dense, is_sparse, without_empty_columns
from jaxsvm.kernels.rows import Rows, squared_sizes
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.kernels.wrappers import suited
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.stack import Stack
from jaxsvm.runtime.arrays import alternating
from jaxsvm.runtime.forks import forked
from jaxsvm.runtime.workers import in_shares

M = TypeVar("M", bound=Machine | Stack)

_TILE_ROWS, _TILE_VALUES = 2**14, 2**22  # The most that are predicted at once.
# A prediction is compiled only past both of these, so that a service never waits for the compiler.
_NUMPY_ROWS, _NUMPY_ENTRIES = 1024, 2**22
_SMOOTH = RBF, Polynomial, Sigmoid  # Another kernel may have a cusp, which magnifies rounding.
_SAFETY = 3  # The error of float32 may be this many times its estimate.
_CHECKED = 32  # The rows of a float32 prediction that are also computed in float64.


class Record:
    """A dataclass that is stored as the fields that differ from their defaults, without its caches.

    A later release can thus add a field with a default, and needs no migration.
    """

    def __getstate__(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in fields(cast(Any, self)))
        return {field.name: value for field, value in values if value is not field.default}


@dataclass(frozen=True, eq=False)
class Expansion:
    """The functions x ↦ Σ weight · k(x − origin, row). It prepares its rows once, on first use."""

    kernel: Kernel  # Its parameters are float64.
    rows: Matrix  # The origin has been subtracted.
    origin: np.ndarray | None
    weights: Matrix  # (rows,) for one function, or (functions, rows).
    balanced: bool = False  # Whether a constant may be taken out of K, as it may if Σ weight = 0.
    used: np.ndarray | None = None  # The rows that the weights are for, if not all of them.

    def at(self, X: Matrix, layout: Layout = ONE_DEVICE) -> np.ndarray:
        """Compute the (len(X),) or (len(X), functions) sums."""
        return np.concatenate([sums for _, _, sums in self.tiles(X, layout)])

    def tiles(
        self, X: Matrix, layout: Layout, error: float = 0
    ) -> Iterator[tuple[slice, HostRows, np.ndarray]]:
        """Yield for each tile of X its place, its prepared rows and their sums.

        If the sums may have an `error`, a large prediction tries float32.
        """
        columns, weights, n = self._columns, self.weights, X.shape[0]
        functions = weights.shape[0] if weights.ndim == 2 else 1
        size = min(max(_TILE_VALUES // functions, 1), _TILE_ROWS)
        # An entry of K takes twice as long on a hundred features as on a few.
        entries = n * len(columns) * (1 + X.shape[1] / 100)
        large = min(n, size) > _NUMPY_ROWS and (entries > _NUMPY_ENTRIES or layout.devices > 1)
        compiles = large and columns.dense and not forked()
        for first in range(0, n, size):
            tile = slice(first, first + size)
            with np.errstate(all="ignore"):
                new = new_rows(self, X if n <= size else X[tile])
                if compiles and error and type(self.kernel) in _SMOOTH:
                    sums = self._in_float32(new, layout, error)
                elif compiles:
                    sums = self._compiled(new, np.float64, layout)
                else:
                    sums = _in_shares(new, columns, weights)
            if not np.isfinite(sums).all():
                raise NoSolution(
                    "The kernel gave NaN or infinity on X. Scale it as the training rows were."
                )
            yield tile, new, sums

    @cached_property
    def _columns(self) -> HostRows:
        prepared = HostRows.of(self.kernel, self.rows)
        if self.used is not None:
            prepared = prepared[self.used].gathered()
        return prepared.less_constant_if_flat() if self.balanced else prepared

    @cached_property
    def _accelerated_columns(self) -> Callable[[type], HostRows]:
        return cache(partial(accelerated, self._columns))

    def _compiled(self, new: HostRows, dtype: type, layout: Layout) -> np.ndarray:
        columns, weights = self._accelerated_columns(dtype), self.weights
        if weights.ndim == 1:
            # Terms of alternating signs keep the partial sums small, and so their rounding.
            order = alternating(weights, int(np.count_nonzero(weights)))
            columns, weights = columns[order], weights[order]
        return accelerated(new, dtype, layout.device_list).sums(columns, weights)

    def _in_float32(self, new: HostRows, layout: Layout, allowed: float) -> np.ndarray:
        """Compute the sums in float32, and again in float64 where the error may be too large.

        A sample that is computed both ways measures the rounding. A row that is larger than all of
        the sample may be rounded worse, in proportion. Cancellation spoils only the entries of near
        neighbours, which a sample would miss, so that error is estimated.
        """
        near = (
            _SAFETY * np.finfo(np.float32).eps * abs(self.weights).max() * new.by_row(cancellation)
        )
        if np.count_nonzero(near > allowed) > _NUMPY_ROWS:
            return self._compiled(new, np.float64, layout)
        sums = self._compiled(new, np.float32, layout)
        sample, sizes = np.arange(_CHECKED) * len(new) // _CHECKED, new.by_row(squared_sizes)
        error = abs(sums[sample] - _in_shares(new[sample], self._columns, self.weights)).max()
        sure = near + _SAFETY * error * np.maximum(sizes / sizes[sample].max(), 1) < allowed
        unsure = np.flatnonzero(~sure | ~np.isfinite(sums).reshape(len(new), -1).all(1))
        if len(unsure) > _NUMPY_ROWS:
            return self._compiled(new, np.float64, layout)
        if len(unsure):
            sums[unsure] = _in_shares(new[unsure], self._columns, self.weights)
        return sums


def _in_shares(new: HostRows, columns: HostRows, weights: Matrix) -> np.ndarray:
    """Give each core some of the rows, unless a compiled kernel uses all cores by itself."""

    def of_share(some: slice) -> np.ndarray:
        return (new if length(some) == len(new) else new[some]).sums(columns, weights)

    cost = new.entry_cost * len(columns) * new.kernel._runs_in_numpy
    return np.concatenate(in_shares(of_share, len(new), cost))


def new_rows(model: Any, X: Matrix) -> HostRows:
    """Prepare X for the kernel of `model`, which is a machine or an expansion."""
    return HostRows.of(model.kernel, like_own_rows(model, X))


def like_own_rows(model: Any, X: Matrix) -> Matrix:
    """Make X float64, and sparse or dense as `model.rows` are, and subtract `model.origin`."""
    X = X.astype(np.float64) if X.dtype == np.float32 else X
    if not isinstance(model.rows, np.ndarray) or is_encoded(model.rows):
        return sparse.csr_array(X)
    return dense(X) if model.origin is None else dense(X) - model.origin


def linear_weights(weights: Matrix, rows: Matrix) -> Matrix:
    """Compute w = Σ weight · row, of shape (functions, features). It is sparse if the rows are."""
    if not is_sparse(rows):
        return np.atleast_2d(weights @ rows.reshape(len(rows), -1))
    narrow, columns = without_empty_columns(rows)
    found = sparse.csr_array(weights.reshape(-1, rows.shape[0])) @ narrow
    parts = found.data, columns[found.indices], found.indptr
    return sparse.csr_array(parts, (found.shape[0], rows.shape[1]))


def on_host(machine: M) -> M:
    """Give an estimator's machine diagnostics that run on the host, and so compile nothing."""
    rows = HostRows.of(machine.kernel, machine.rows)
    return cast(M, machine._moved(OnHost(rows.kernel), rows, HostLayout()))


def traceable(machine: M) -> M:
    """Give an estimator's machine rows that JAX can take."""
    if not sparse.issparse(machine.rows):
        return machine
    return cast(M, machine._moved(*for_jax(machine.kernel, machine.rows), ONE_DEVICE))


def for_jax(kernel: Kernel, rows: Matrix) -> tuple[Kernel, Rows]:
    """Pad sparse rows or texts to one length, and return a kernel that takes them, and the rows."""
    if not is_sparse(rows):
        return kernel, rows
    padded = padded_rows(rows) if rows.dtype.kind in "iu" else SparseRows.of(rows)
    return suited(as_captured(kernel), padded), padded
