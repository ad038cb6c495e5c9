"""Programmes that are stated in NumPy, padded, and solved in bursts."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxsvm.dual.bursts import Progress, solve_in_bursts
from jaxsvm.dual.feasible import carry_over
from jaxsvm.dual.gram import BLOCK, SHORT
from jaxsvm.dual.lanes import own_part, with_shared
from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.dual.problem import Problem, Solution, Status, default_max_steps
from jaxsvm.dual.sharing import keeps_busy
from jaxsvm.estimators import padding, stored, workers
from jaxsvm.estimators.twins import Twins
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.ordering import pieces
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import Rows, Values, cast, count
from jaxsvm.kernels.wrappers import Prepared, prepared_rows, suited
from jaxsvm.machines.fitting import SAMPLE
from jaxsvm.machines.machine import Machine

M = TypeVar("M", bound=Machine)
Start = tuple[Problem, np.ndarray] | None  # an earlier problem and its variables

_PER_VARIABLE = "linear", "lower", "upper", "group"
_RESOLVED = 20  # how many gaps a machine's own scale must span
_REFINEMENTS = 3
_AT_ONCE = 2**21  # numbers in the matrices, or the rows, of the parts that one call solves


class Task(NamedTuple):
    """Checked rows, less their origin, and the settings of the solver."""

    kernel: Kernel
    rows: Rows
    origin: np.ndarray | None
    tol: float
    max_steps: int | None
    cache_size: float
    deadline: float  # on the clock of `time.monotonic`
    layout: Layout

    def as_new(self, X: Any) -> Any:
        """The training X as `expansion` takes new rows."""
        return self.rows if holds_precomputed(self.kernel) or self.kernel._reads_text else X

    def step_limit(self, variables: int) -> int:
        return default_max_steps(variables) if self.max_steps is None else self.max_steps


class Solver:
    """Solves programmes on a task's rows, or on parts of them. The rows are prepared once."""

    def __init__(self, task: Task, progress: Progress) -> None:
        self.task, self.kernel = task, cast(suited(task.kernel, task.rows), np.float64)
        self._progress, self._steps, self._n = progress, 0, count(task.rows)
        self.limit_reached: str | None = None  # the parameter that has cut a solve short
        self.blurred = False  # whether a machine's own scale was lost in the gap
        # Only on text does an entry cost so much that the whole matrix is quicker than its parts.
        budget = task.cache_size if task.kernel._reads_text else 0
        # One block is one device's work.
        self._layout = layout = task.layout if self._n > BLOCK else ONE_DEVICE
        self._working, rows = stored.padded_rows(task.kernel, task.rows, budget, layout.devices)
        self._prepared = jax.device_get(_prepared_rows(self._working, layout.placed(rows)))

    def whole(
        self, kind: type[M], statement: Callable[..., Problem], earlier: Any, **arguments: Any
    ) -> M:
        """A machine on all rows. It starts from the `earlier` one, if that is of its shape."""
        rows = jax.tree.map(lambda leaf: leaf[: self._n], self._prepared)
        problem = own_part(statement(Prepared(self._working), rows, **arguments))
        tol = kind.scaled_tol(self.task.tol, problem, lambda: self.sample_gram(problem.live))
        start = None
        if type(earlier) is kind and earlier.problem.linear.shape == problem.linear.shape:
            start = own_part(earlier.problem), earlier.solution.coef
        if twins := self._twins(problem):
            solution, tol = self._merged(kind, problem, start, twins, tol)
        else:
            places = np.arange(len(problem.linear))
            solution, tol = self._alone(kind, problem, start, places, self._prepared, tol)
        problem = with_shared(problem, self.kernel, self.task.rows)
        return kind.of(problem, solution, self.task.origin, tol)

    def parts(self, kind: type[M], problems: Problem, earlier: Any, index: np.ndarray) -> M:
        """A stack of machines without rows of their own, each on those at its row of `index`.

        Parts of one block are solved many to a call, which costs less than starting one for each.
        Short ones cannot keep several cores busy, so the calls run side by side. On a mesh each
        device takes calls of its own, unless the parts are few and long.
        """
        exists = index < self._n
        places = np.argsort(~exists, kind="stable")[:, : exists.sum(1).max()]
        dealt = places.shape[1] <= SHORT or keeps_busy(self.task.layout, len(index))
        across, within = (self.task.layout, ONE_DEVICE) if dealt else (ONE_DEVICE, self._layout)
        size = padding.padded_size(places.shape[1], within.devices)
        index = padding.pad_last(np.take_along_axis(index * exists, places, 1), size)
        start = earlier and (earlier.problem, earlier.solution.coef)
        width = sum(leaf[0].size for leaf in jax.tree.leaves(self._prepared))
        most = max(_AT_ONCE // (size * max(size, width)), 1) if size <= BLOCK else 1
        calls = max(pieces(len(index), most), min(across.devices, len(index)))
        # The last call repeats a part if it lacks one, so that all have one shape.
        batches = np.arange(calls * pieces(len(index), calls)).clip(max=len(index) - 1)

        def solve(lanes: np.ndarray) -> Solution:
            own, own_start = jax.tree.map(itemgetter(lanes), (problems, start))
            rows = jax.tree.map(itemgetter(index[lanes]), self._prepared)
            return self._solved(kind, own, own_start, places[lanes], rows, self.task.tol, within)[0]

        threads = workers.THREADS if calls > 1 and size <= SHORT else 1
        each = partial(workers.side_by_side, threads=threads, devices=across.device_list)
        found = (each if threads * across.devices > 1 else map)(solve, np.split(batches, calls))
        solutions = jax.tree.map(lambda *leaves: np.concatenate(leaves)[: len(index)], *found)
        return kind(problems, solutions, None)

    def sample_gram(self, weights: Values) -> np.ndarray:
        live = np.flatnonzero(weights)
        index = live[np.linspace(0, len(live) - 1, SAMPLE).astype(int)]
        rows = padding.pad_rows(self._prepared, SAMPLE, index)[0]
        return np.asarray(stored.gram(self._working, rows, rows))

    def _twins(self, problem: Problem) -> Twins | None:
        """The repeated rows, if the problem is long and merging them makes it a size shorter."""
        if self._n <= BLOCK or holds_precomputed(self._working):
            return None
        twins = Twins.of(problem, self.task.rows)
        return twins if self._merged_size(twins) < count(self._prepared) else None

    def _merged_size(self, twins: Twins) -> int:
        """At least a block, since a smaller size would save less than it costs to compile."""
        return padding.padded_size(max(len(twins.rows), BLOCK), self._layout.devices)

    def _merged(
        self, kind: type[Machine], problem: Problem, start: Start, twins: Twins, tol: float
    ) -> tuple[Solution, float]:
        rows = padding.pad_rows(self._prepared, self._merged_size(twins), twins.rows, filler=-1)
        start = start and (twins.merged(start[0]), twins.summed(start[1]))
        found, tol = self._alone(kind, twins.merged(problem), start, twins.places, rows, tol)
        return twins.shared(problem, found), tol

    def _alone(
        self,
        kind: type[Machine],
        problem: Problem,
        start: Start,
        places: np.ndarray,
        rows: Rows,
        tol: float,
    ) -> tuple[Solution, float]:
        """`_solved`, for one problem that is not in a stack."""
        layout = self._layout if count(rows) > BLOCK else ONE_DEVICE
        problems, start, places, rows = jax.tree.map(
            itemgetter(None), (problem, start, places, rows)
        )
        found = self._solved(kind, problems, start, places, rows, tol, layout)
        return jax.tree.map(itemgetter(0), found)

    def _solved(
        self,
        kind: type[Machine],
        problems: Problem,
        start: Start,
        places: np.ndarray,
        rows: Rows,
        tol: float,
        layout: Layout,
    ) -> tuple[Solution, np.ndarray]:
        """Solve a stack for its variables at `places`. The gaps that were aimed for come second."""
        size = jax.tree.leaves(rows)[0].shape[1]
        lanes = _lanes(problems, places, size)
        coef = np.zeros_like(lanes.linear)
        if start:
            coef = padding.pad_last(np.take_along_axis(start[1], places, 1), coef.shape[1])
            coef = np.asarray(_carry_over(_lanes(start[0], places, size), coef, lanes))
        lanes = replace(lanes, kernel=Prepared(self._working), rows=rows, layout=layout)

        limit = self.task.step_limit(places.shape[1])
        tols, steps = np.full(len(coef), tol, np.float64), np.zeros(len(coef), np.int32)
        for refinements in range(_REFINEMENTS + 1):
            found = self._bursts(lanes, coef, tols, limit - steps, size)
            coef, steps = found.coef, steps + found.steps
            blurred = _RESOLVED * tols > kind.scale(lanes, found)
            again = blurred & (found.status == Status.CONVERGED)
            if refinements == _REFINEMENTS or not again.any():
                break
            tols = np.where(again, tols / _RESOLVED, tols)
        if blurred.any():
            self.blurred = True
        enough = (found.status == Status.OUT_OF_STEPS) & (found.gap <= tol) & (tols < tol)
        status = np.where(enough, np.int32(Status.CONVERGED), found.status)
        found = found._replace(steps=steps, status=status)
        return _unpadded(found, places, problems.linear.shape[1]), tols

    def _bursts(
        self, lanes: Problem, coef: np.ndarray, tol: np.ndarray, max_steps: np.ndarray, size: int
    ) -> Solution:
        reported = 0

        def report(steps: int, gap: float) -> None:
            nonlocal reported
            self._steps, reported = self._steps + steps - reported, steps
            self._progress(self._steps, gap)

        task = self.task
        # Short problems may run side by side, and then share the memory.
        cache_size = task.cache_size / (workers.THREADS if size <= SHORT else 1)
        found = solve_in_bursts(lanes, coef, tol, max_steps, cache_size, report, task.deadline)
        if (found.steps >= max_steps).any():
            self.limit_reached = "max_iter"
        elif time.monotonic() > task.deadline:
            self.limit_reached = "max_time"
        return found


def _lanes(problems: Problem, places: np.ndarray, size: int) -> Problem:
    """The variables at `places` of each problem, padded to `size` rows."""
    copies = 1 if problems.row_map is None else 2

    def gathered(values: np.ndarray) -> np.ndarray:
        return padding.pad_last(np.take_along_axis(values, places, 1), copies * size)

    own = jax.tree.map(gathered, {name: getattr(problems, name) for name in _PER_VARIABLE})
    row_map = None if copies == 1 else np.arange(size, dtype=np.int32).repeat(copies)[None]
    return replace(problems, **own, row_map=row_map)


def _unpadded(solutions: Solution, places: np.ndarray, variables: int) -> Solution:
    def placed(values: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(values), variables), values.dtype)
        np.put_along_axis(whole, places, values[:, : places.shape[1]], 1)
        return whole

    return solutions._replace(coef=placed(solutions.coef), anchors=placed(solutions.anchors))


_prepared_rows = jax.jit(prepared_rows)
_carry_over = jax.jit(jax.vmap(carry_over))
