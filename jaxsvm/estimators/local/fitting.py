"""Fit a `LocalModel`: one pass over the rows, and then a task of joblib for each cell."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs
from scipy.special import expit
from tqdm.auto import tqdm

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels.capture import as_given
from jaxsvm.kernels.matrix import Matrix, is_sparse
from jaxsvm.kernels.rows import cast, even_sample
from jaxsvm.machines.local import CHUNK, LocalModel, Settings, fit_cell
from jaxsvm.machines.low_rank import LowRank
from jaxsvm.machines.model import Model
from jaxsvm.machines.pairs import class_pairs
from jaxsvm.machines.partition import Coordinates, Partition
from jaxsvm.runtime.workers import cores, one_blas_thread, stop_if_abandoned

_ROWS_PER_LANDMARK, _MOST_LANDMARKS = 16, 4096  # Nor are there more than a cell has rows.
_FIRST_PASS = 0.45  # The share of the time after which the pass takes no further rows.
_LAST_CELL = 0.95  # The share by which the cells are planned to end.
_TRIED, _LOWER = 8, 8  # The cells in which a lower C is tried, and the factor by which it is.
_SMALLEST = 128  # The fewest rows to which a lack of time cuts a cell.


@dataclass
class LocalFit:
    """One fit. `y` holds the targets or the classes' numbers."""

    settings: Settings
    X: Matrix
    y: np.ndarray
    weights: np.ndarray
    n_classes: int  # It is 0 for a regressor.
    cell_size: int
    n_jobs: int | None
    verbose: bool

    def run(self, order: np.ndarray, seconds: float) -> tuple[LocalModel, np.ndarray]:
        """Fit to the first of these shuffled rows, as many as time allows, and return those too."""
        began, deadline = time.monotonic(), time.time() + seconds
        with one_blas_thread():
            shared, coordinates, points = self._first_pass(order, began + _FIRST_PASS * seconds)
            partition, members = Partition.fitted(points, self.cell_size)
            # The first pass has also multiplied its entries of K, which takes as long again.
            entries = 2 * len(points) * len(shared.support)
            pace = _Pace(began, began + _LAST_CELL * seconds, entries)
            used, members = order[: len(points)], [order[own] for own in members]
            present = np.isin(np.arange(self.n_classes), self.y[used]) if self.n_classes else None
            bare = LocalModel(shared, coordinates, partition, [], self.X[:0], order[:0], present)
            self._scores = np.full((len(self.y), shared.offset.size), np.nan)
            C = self._cost_in_cells(bare, members, pace, deadline)
            return self._with_cells(bare, members, C, pace, deadline, "Cells"), used

    def _cost_in_cells(
        self, bare: LocalModel, members: list[np.ndarray], pace: "_Pace", deadline: float
    ) -> float:
        """Lower C if that clearly helps a few cells on rows that they have not seen.

        Where the low-rank model leaves little but noise, a cell of few rows would fit that noise.
        """
        C, step = self.settings.C, len(members) // _TRIED
        hurried = pace.size(self.cell_size, len(members) + 2 * _TRIED) < self.cell_size
        if step < 2 or hurried or np.isinf(C):
            return C
        # A cell's own rows come first, in a random order.
        held = np.concatenate([index[: len(index) // 8] for index in members[::step]])
        rest = [index[~np.isin(index, held) & (k % step == 0)] for k, index in enumerate(members)]
        unhurried = replace(pace, deadline=np.inf)
        models = (self._with_cells(bare, rest, own, unhurried, deadline) for own in (C, C / _LOWER))
        usual, lower = (self._losses(model.values(self.X[held]), self.y[held]) for model in models)
        gains = self.weights[held] * (usual - lower)
        return C / _LOWER if gains.mean() > gains.std() / len(gains) ** 0.5 else C

    def _losses(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Give each row's error, which for a classifier is a smooth count of the pairs it loses."""
        if not self.n_classes:
            return abs(values - y) ** (1 if self.settings.loss == "absolute" else 2)
        first, second = class_pairs(self.n_classes)
        signs = 1 * (y[:, None] == first) - (y[:, None] == second)
        margins = signs * (values if values.ndim == 2 else -values[:, None])
        return expit(-4 * margins / abs(margins[signs != 0]).mean()).sum(1)

    def _first_pass(self, order: np.ndarray, until: float) -> tuple[Model, Coordinates, np.ndarray]:
        """Fit the low-rank model, and give each row its coordinates."""
        kernel, origin, loss, C, *_ = self.settings
        count = min(self.cell_size, len(order) // _ROWS_PER_LANDMARK + 1, _MOST_LANDMARKS)
        rows, prepared = self._prepared(candidates := order[: max(count, self.n_classes)])
        low_rank = LowRank(prepared, self.n_classes or 1)
        coordinates, points = Coordinates.fitted(rows, prepared), []
        y, middle, unit, mean_weight = self.y, 0.0, 1.0, self.weights[order].mean()
        if not self.n_classes:
            if loss == "absolute":  # Least squares stands in for it, and so must get no outliers.
                low, high = np.quantile(y[order], [0.1, 0.9])
                y = y.clip(2 * low - high, 2 * high - low)
            middle, unit = y[order].mean(), y[order].std() or 1
        with self._bar("Low-rank model", len(order), " rows") as bar:
            for first in range(0, len(order), CHUNK):
                rows, prepared = self._prepared(index := order[first : first + CHUNK])
                targets = (y[index, None] - middle) / unit
                targets = targets == np.arange(self.n_classes) if self.n_classes else targets
                low_rank.add(prepared, targets, self.weights[index] / mean_weight)
                points.append(coordinates.of(rows, prepared))
                bar.update(len(index))
                if time.monotonic() > until:
                    break
        coef, offset = low_rank.solution(
            (unit if loss == "absolute" else 1) / (2 * C * mean_weight)
        )
        # The hinge aims at the sign of 2p − 1, which is steeper than what least squares aims at.
        unit *= 2 if loss == "hinge" else 1
        support, self._landmarks = candidates[low_rank.chosen], low_rank.landmarks
        given = self.X[support].astype(float), support, unit * coef, np.array([len(support)])
        form = dict(origin=origin, dense=not is_sparse(rows), balanced=False)
        shared = Model(as_given(kernel), *given, unit * offset + middle, **form)  # type: ignore[arg-type]
        return shared, coordinates, np.concatenate(points)

    def _with_cells(
        self,
        bare: LocalModel,
        members: list[np.ndarray],
        C: float,
        pace: "_Pace",
        deadline: float,
        name: str | None = None,
    ) -> LocalModel:
        """Fit each cell to its members, and complete the model. With a name, there is a bar."""
        settings, taken = self.settings._replace(C=C), []

        def tasks() -> Iterator[Any]:
            """Make each task only once a worker is free, when its size can suit the time left."""
            for k, index in enumerate(members):
                taken.append(index := index[: pace.size(len(index), len(members) - k)])
                scores = self._scored(bare.shared, index)
                given = self._rows(index), self.y[index], self.weights[index], scores
                # Dask keeps large arguments on one worker, and loses them if that worker dies.
                yield delayed(partial(fit_cell, settings, *given, deadline))()

        n_jobs = max(effective_n_jobs(None), cores()) if self.n_jobs is None else self.n_jobs
        options = dict(prefer="threads", batch_size=1, pre_dispatch="n_jobs", max_nbytes=None)
        cells, rows = [], []
        with self._bar(name, len(members), " cells") as bar:
            for k, cell in enumerate(Parallel(n_jobs, return_as="generator", **options)(tasks())):
                stop_if_abandoned()
                cells.append(cell)
                rows.append(taken[k][cell.model.support] if cell.model else taken[k][:0])
                pace.entries += len(taken[k]) ** 2
                bar.update()

        support = np.unique(np.concatenate(rows))
        for k, cell in enumerate(cells):
            if cell.model:
                places = support.searchsorted(rows[k]).astype(np.int32)
                cells[k] = cell._replace(model=replace(cell.model, support=places))
        return replace(bare, cells=cells, vectors=self.X[support], support=support)

    def _scored(self, shared: Model, index: np.ndarray) -> np.ndarray:
        """Give the low-rank model's values, each of which is computed once."""
        if len(new := index[np.isnan(self._scores[index, 0])]):
            sums = self._prepared(new)[1].sums(self._landmarks, shared.coef.astype(self._dtype))
            self._scores[new] = sums + shared.offset
        return self._scores[index]

    def _rows(self, index: np.ndarray) -> Matrix:
        rows, origin = self.X[index].astype(float), self.settings.origin
        return rows if origin is None else rows - origin

    def _prepared(self, index: np.ndarray, dtype: Any = None) -> tuple[Matrix, HostRows]:
        """Give some rows as the low-rank model takes them."""
        rows = self._rows(index).astype(dtype := dtype or self._dtype)
        return rows, HostRows.of(cast(self.settings.kernel, dtype), rows)

    @cached_property
    def _dtype(self) -> Any:
        """Float32 is twice as quick, and is used if it gives K on a sample of the rows."""
        sample, dtypes = even_sample(self.weights), (np.float32, np.float64)
        rough, exact = (self._prepared(sample, dtype)[1].symmetric_gram() for dtype in dtypes)
        return dtypes[not abs(rough - exact).max() <= 1e-3 * np.ptp(exact)]

    def _bar(self, name: str | None, total: int, unit: str) -> tqdm:
        return tqdm(desc=name, total=total, unit=unit, disable=not (self.verbose and name))


@dataclass
class _Pace:
    """Sizes the cells so that all end in time, by the rate at which entries of K have been used."""

    began: float
    deadline: float
    entries: int

    def size(self, whole: int, cells_left: int) -> int:
        """Halve a cell's rows until it is affordable. Other sizes would compile more programs."""
        now = time.monotonic()
        if now > self.deadline + (1 - _LAST_CELL) * (self.deadline - self.began):
            return 0
        affordable = max(self.entries, 1) / (now - self.began) * (self.deadline - now) / cells_left
        while whole**2 > affordable and whole >= 2 * _SMALLEST:
            whole //= 2
        return whole
