"""Local SVMs: a low-rank model of all rows, and in each cell an exact SVM of what that leaves.

A cell's SVM has the usual objective in g, where f = low-rank model + g. Its QP is therefore the
usual one, with the low-rank model's values taken from the linear term.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxsvm.dual.layout import ONE_DEVICE
from jaxsvm.dual.problem import Problem, Status
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.machines.expansion import Record, like_own_rows
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.model import Model
from jaxsvm.machines.pairs import class_pairs
from jaxsvm.machines.partition import Coordinates, Partition
from jaxsvm.machines.solving import Solver, Task
from jaxsvm.machines.svc import classifier_for
from jaxsvm.machines.svr import Regressor, svr_problem_for
from jaxsvm.runtime.workers import on_all_cores, one_blas_thread

CHUNK = 2**13  # The rows that are prepared for the kernel at a time.
_ROWS, _VALUES = 2**18, 2**22  # The most rows, and values, that are predicted at a time.
_READY = 16  # The cells that are kept prepared for the next prediction.


class Settings(NamedTuple):
    """What every cell's QP has in common."""

    kernel: Kernel
    origin: np.ndarray | None
    loss: Any
    C: float
    epsilon: float | None  # It is None for a classifier.
    tol: float


class Cell(NamedTuple):
    """One cell's SVM. Its model lacks the kernel and the vectors, which all cells share."""

    model: Model | None = None  # There is none if the cell had one class, or no time was left.
    classes: np.ndarray | None = None
    status: int = Status.OUT_OF_STEPS.value
    gap: float = 0.0


def fit_cell(
    settings: Settings,
    rows: Matrix,
    y: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
    deadline: float,
) -> Cell:
    """Fit an SVM on top of the low-rank model's `scores`, which have a column for each class.

    The rows are less the origin. The deadline is by `time.time`, which other hosts share.
    """
    kernel, origin, loss, C, epsilon, tol = settings
    classes, codes = np.unique(y, return_inverse=True) if epsilon is None else (None, y)
    if (seconds := deadline - time.time()) <= 0 or not len(y):
        return Cell()
    if classes is not None and len(classes) == 1:
        return Cell(None, classes, Status.CONVERGED.value)
    limits = tol, None, CACHE_SIZE, time.monotonic() + seconds
    solver = Solver(Task(kernel, rows, origin, *limits, ONE_DEVICE), lambda steps, gap: None)
    machine: Any
    if classes is None:
        given = y - scores[:, 0], C, epsilon, weights
        machine = solver.single(Regressor, svr_problem_for(loss), None, *given)  # type: ignore[arg-type]
    elif len(classes) > 2:
        machine = solver.pairs(classifier_for(loss), codes, weights, C, None, scores[:, classes])
    else:
        kind, offsets = classifier_for(loss), scores[:, classes[1]] - scores[:, classes[0]]

        def statement(*arguments: Any) -> Problem:
            problem = kind.problem_of(*arguments)
            return replace(problem, linear=problem.linear - offsets)

        machine = solver.single(kind, statement, None, 2.0 * codes - 1, np.float64(C), weights)
    model = replace(Model.of(machine, kernel), kernel=None, vectors=None)  # type: ignore[arg-type]
    return Cell(model, classes, int(machine.status), float(machine.gap))


@dataclass(frozen=True, eq=False)
class LocalModel(Record):
    """It answers as a `Model` does. The names of the fields are part of the file format."""

    shared: Model  # The low-rank model. A classifier's estimates each class's probability.
    coordinates: Coordinates
    partition: Partition
    cells: list[Cell]  # The `support` of their models points into `vectors`.
    vectors: Matrix  # The support vectors of all cells, each once.
    support: np.ndarray  # The index of each among the training rows.
    present: np.ndarray | None  # A mask of a classifier's classes that had weight.

    def values(
        self, X: Matrix, then: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> np.ndarray:
        """Compute f for checked rows X, as `Model.values` does."""
        size = min(max(_VALUES // self.shared.offset.size**2, 1), _ROWS)
        parts = (self._blended(X[first : first + size]) for first in range(0, X.shape[0], size))
        return np.concatenate([then(part) for part in parts])

    @one_blas_thread()
    def _blended(self, X: Matrix) -> np.ndarray:
        shared = self.shared.values(X)
        if self.present is not None:
            first, second = class_pairs(len(self.present))
            shared = shared[:, first] - shared[:, second]
        chunks = (X[first : first + CHUNK] for first in range(0, len(shared), CHUNK))
        points = np.concatenate([self._points(chunk) for chunk in chunks])

        def of_cell(job: tuple[int, np.ndarray, np.ndarray]) -> np.ndarray:
            return job[2][:, None] * self._of_cell(job[0], X[job[1]], shared[job[1]])

        jobs = list(self.partition.weights(points))
        sums, totals = np.zeros(shared.shape), np.zeros((len(shared), 1))
        for (_, index, weights), found in zip(jobs, on_all_cores(of_cell, jobs), strict=True):
            sums[index] += found
            totals[index, 0] += weights
        if sums.size > len(sums):
            return sums / totals
        # The one function of two classes is positive for the second.
        return (sums / totals)[:, 0] * (1 if self.present is None else -1)

    def _points(self, X: Matrix) -> np.ndarray:
        rows = like_own_rows(self.shared.expansion, X)
        return self.coordinates.of(rows, HostRows.of(self.shared.expansion.kernel, rows))

    def _of_cell(self, number: int, X: Matrix, shared: np.ndarray) -> np.ndarray:
        """Add one cell's values to the shared ones, which are positive for a pair's first class."""
        model, classes, *_ = self.cells[number]
        own = 0 if model is None else self._whole(number).values(X).reshape(len(shared), -1)
        if classes is None:
            return shared + own
        seen = np.isin(np.arange(self.shared.offset.size), classes) * 1
        first, second = (seen[side] for side in class_pairs(len(seen)))
        # A class that the cell has wins by the margin at least against one that it lacks.
        winner = first - second
        values = np.where(winner, winner * np.maximum(winner * shared, 1), shared)
        values[:, first & second == 1] += own if len(classes) > 2 else -own
        return values

    @cached_property
    def _whole(self) -> Callable[[int], Model]:
        """A function that gives a cell's model its kernel and its vectors."""
        shared, cells, vectors = self.shared, self.cells, self.vectors

        @lru_cache(_READY)
        def whole(number: int) -> Model:
            model: Any = cells[number].model
            own = vectors[model.support].astype(float)
            return replace(model, kernel=shared.kernel, vectors=own, origin=shared.origin)

        return whole
