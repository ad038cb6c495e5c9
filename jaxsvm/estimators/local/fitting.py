"""Fit a `LocalModel`: one pass over the rows, and then a task of joblib for each cell."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs
from scipy.special import expit
from tqdm.auto import tqdm

from jaxsvm.estimators.local.first_pass import FirstPass
from jaxsvm.machines.local import Cell, LocalModel, fit_cell
from jaxsvm.machines.pairs import class_pairs, pair_columns
from jaxsvm.machines.partition import Partition
from jaxsvm.runtime.workers import cores, one_blas_thread, stop_if_abandoned
from jaxsvm.tuning.examples import is_clear

# The least rows that repay a pilot fit, and the most support vectors that are few, in cell sizes.
_PILOTED, _FEW = 16, 4
_FIRST_PASS = 0.45  # The share of the time after which the pass takes no further rows.
_LAST_CELL = 0.95  # The share by which the cells are planned to end.
_TRIED, _LOWER = 8, 8  # The cells in which a lower C is tried, and the factor by which it is.
_SMALLEST = 128  # The fewest rows to which a lack of time cuts a cell.


@dataclass
class LocalFit(FirstPass):
    n_jobs: int | None
    cell_cost: float | None = None  # The cells' C. A second run, after a calibration, keeps it.

    def has_few_support_vectors(self, order: np.ndarray) -> bool:
        """Tell from a cell of shuffled rows whether the exact machine would be the quicker.

        The share of support vectors falls as rows are added, so this overestimates their number.
        """
        if len(order) < _PILOTED * self.cell_size:
            return False
        index = order[: self.cell_size]
        given = self.y[index], self.weights[index], np.zeros((len(index), self.n_classes or 1))
        pilot = fit_cell(self.settings, self.rows(index), *given, np.inf).model
        share = len(pilot.support) / len(index) if pilot else 0
        return share * len(order) <= _FEW * self.cell_size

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
            C = self.cell_cost = self.cell_cost or self._cost_in_cells(
                bare, members, pace, deadline
            )
            cells = dict(enumerate(members))
            return self._with_cells(bare, cells, C, pace, deadline, self.verbose), used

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
        rest = {k: members[k][~np.isin(members[k], held)] for k in range(0, len(members), step)}
        unhurried = replace(pace, deadline=np.inf)
        models = (self._with_cells(bare, rest, own, unhurried, deadline) for own in (C, C / _LOWER))
        usual, lower = (self._losses(model.values(self.X[held]), self.y[held]) for model in models)
        return C / _LOWER if is_clear(self.weights[held] * (usual - lower)) else C

    def _losses(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Give each row's error, which for a classifier is a smooth count of the pairs it loses."""
        if not self.n_classes:
            return abs(values - y) ** (1 if self.settings.loss == "absolute" else 2)
        first, second = class_pairs(self.n_classes)
        signs = 1 * (y[:, None] == first) - (y[:, None] == second)
        margins = signs * pair_columns(values)
        return expit(-4 * margins / abs(margins[signs != 0]).mean()).sum(1)

    def _with_cells(
        self,
        bare: LocalModel,
        members: dict[int, np.ndarray],
        C: float,
        pace: "_Pace",
        deadline: float,
        verbose: bool = False,
    ) -> LocalModel:
        """Fit the cells of these numbers to their members, and complete the model."""
        settings, taken = self.settings._replace(C=C), []

        def tasks() -> Iterator[Any]:
            """Make each task only once a worker is free, when its size can suit the time left."""
            for k, index in enumerate(members.values()):
                taken.append(index := index[: pace.size(len(index), len(members) - k)])
                scores = self._scored(bare.shared, index)
                given = self.rows(index), self.y[index], self.weights[index], scores
                # Dask keeps large arguments on one worker, and loses them if that worker dies.
                yield delayed(partial(fit_cell, settings, *given, deadline))()

        n_jobs = max(effective_n_jobs(None), cores()) if self.n_jobs is None else self.n_jobs
        options = dict(prefer="threads", batch_size=1, pre_dispatch="n_jobs", max_nbytes=None)
        cells, rows = [Cell()] * len(bare.partition.reaches), {}
        found = Parallel(n_jobs, return_as="generator", **options)(tasks())
        bar = tqdm(found, "Cells", len(members), unit=" cells", disable=not verbose)
        for k, (cell, number) in enumerate(zip(bar, members, strict=True)):
            stop_if_abandoned()
            cells[number], rows[number] = cell, taken[k][cell.model.support if cell.model else []]
            pace.entries += len(taken[k]) ** 2

        support = np.unique(np.concatenate([*rows.values()]))
        for number, cell in enumerate(cells):
            if cell.model:
                places = support.searchsorted(rows[number]).astype(np.int32)
                cells[number] = cell._replace(model=replace(cell.model, support=places))
        return replace(bare, cells=cells, vectors=self.X[support], support=support)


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
