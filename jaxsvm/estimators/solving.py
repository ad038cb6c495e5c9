"""Programmes that are stated in NumPy, padded, and solved in bursts."""

import os
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxsvm.dual.bursts import Progress, solve_in_bursts
from jaxsvm.dual.feasible import carry_over
from jaxsvm.dual.gram import SHORT
from jaxsvm.dual.lanes import own_part, with_shared
from jaxsvm.dual.problem import Problem, Solution, Status, default_max_steps
from jaxsvm.estimators import padding
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows, Values, cast, count
from jaxsvm.kernels.wrappers import Prepared, prepared_rows, suited
from jaxsvm.machines.fitting import SAMPLE
from jaxsvm.machines.machine import Machine

M = TypeVar("M", bound=Machine)

_PER_VARIABLE = "linear", "lower", "upper", "group"
_RESOLVED = 20  # how many gaps a machine's own scale must span
_REFINEMENTS = 3
_BRIEF = 128  # rows up to which a part is solved sooner than it is handed to a thread
_THREADS = 4  # more would only wait for the interpreter


class Task(NamedTuple):
    """Checked rows, less their origin, and the settings of the solver."""

    kernel: Kernel
    rows: Rows
    origin: np.ndarray | None
    tol: float
    max_steps: int | None
    cache_size: float
    deadline: float  # on the clock of `time.monotonic`

    def step_limit(self, variables: int) -> int:
        return default_max_steps(variables) if self.max_steps is None else self.max_steps


class Solver:
    """Solves programmes on a task's rows, or on parts of them. The rows are prepared once."""

    def __init__(self, task: Task, progress: Progress | None) -> None:
        self.task, self.kernel = task, cast(suited(task.kernel, task.rows), np.float64)
        self._progress, self._steps, self._n = progress, 0, count(task.rows)
        self.limit_reached: str | None = None  # the parameter that has cut a solve short
        self.blurred = False  # whether a machine's own scale was lost in the gap
        self._abandoned = False
        rows = padding.training_rows(task.kernel, task.rows)
        self._prepared = jax.device_get(_prepared_rows(self.kernel, rows))

    def whole(
        self, kind: type[M], statement: Callable[..., Problem], earlier: Any, **arguments: Any
    ) -> M:
        """A machine on all rows. It starts from the `earlier` one, if that is of its shape."""
        rows = jax.tree.map(lambda leaf: leaf[: self._n], self._prepared)
        problem = own_part(statement(Prepared(self.kernel), rows, **arguments))
        used = np.arange(len(problem.linear))
        machine = self._solved(kind, problem, earlier, used, self._prepared)
        problem = with_shared(problem, self.kernel, self.task.rows)
        return replace(machine, problem=problem, origin=self.task.origin)

    def part(
        self, kind: type[M], problem: Problem, earlier: Any, index: np.ndarray, size: int
    ) -> M:
        """A machine without rows of its own, on those at `index`, of which at most `size` exist."""
        used = np.flatnonzero(index < self._n)
        rows = padding.pad_rows(self._prepared, padding.padded_size(size), index[used])
        return self._solved(kind, problem, earlier, used, rows)

    def each(self, solve: Callable[[int], M], parts: int, size: int) -> list[M]:
        """Solve many parts. A short one cannot keep several cores busy, so those get one each."""
        # The first goes alone, so that only one thread compiles.
        first, rest = solve(0), range(1, parts)
        if not _BRIEF < size <= SHORT:
            return [first, *map(solve, rest)]

        def in_float64(part: int) -> M:
            with jax.enable_x64(True):
                return solve(part)

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _THREADS)) as pool:
            try:
                futures = [pool.submit(in_float64, part) for part in rest]
                return [first, *map(_result, futures)]
            except BaseException:
                self._abandoned = True
                pool.shutdown(cancel_futures=True)
                raise

    def sample_gram(self, weights: Values) -> np.ndarray:
        live = np.flatnonzero(weights)
        index = live[np.linspace(0, len(live) - 1, SAMPLE).astype(int)]
        return np.asarray(_gram(self.kernel, padding.pad_rows(self._prepared, SAMPLE, index)[0]))

    def _solved(
        self, kind: type[M], problem: Problem, earlier: Any, used: np.ndarray, rows: Rows
    ) -> M:
        size = count(rows)
        lane = _lane(problem, used, size)
        coef = np.zeros_like(lane.linear)
        if type(earlier) is kind and earlier.problem.linear.shape == problem.linear.shape:
            start = padding.pad_last(earlier.solution.coef[None, used], coef.shape[1])
            coef = np.asarray(_carry_over(_lane(earlier.problem, used, size), start, lane))
        lane = with_shared(lane, Prepared(self.kernel), rows)

        wanted = tol = kind.scaled_tol(
            self.task.tol, problem, lambda: self.sample_gram(problem.live)
        )
        limit, steps = self.task.step_limit(len(used)), 0
        for refinements in range(_REFINEMENTS + 1):
            found = self._bursts(lane, coef, tol, limit - steps)
            coef, steps = found.coef, steps + int(found.steps[0])
            solution = _unpadded(found, used, len(problem.linear))._replace(steps=np.int32(steps))
            blurred = _RESOLVED * tol > kind.scale(problem, solution)
            if solution.status != Status.CONVERGED or not blurred or refinements == _REFINEMENTS:
                break
            tol /= _RESOLVED
        self.blurred |= blurred
        if solution.status == Status.OUT_OF_STEPS and refinements and solution.gap <= wanted:
            solution = solution._replace(status=np.int32(Status.CONVERGED))
        return kind.of(problem, solution, None, np.float64(tol))

    def _bursts(self, lane: Problem, coef: np.ndarray, tol: float, max_steps: int) -> Solution:
        reported = 0

        def report(steps: int, gap: float) -> None:
            nonlocal reported
            if self._abandoned:
                raise CancelledError
            self._steps, reported = self._steps + steps - reported, steps
            if self._progress:
                self._progress(self._steps, gap)

        task = self.task
        # Short problems may run side by side, and then share the memory.
        cache_size = task.cache_size / (_THREADS if count(lane.rows) <= SHORT else 1)
        found = solve_in_bursts(lane, coef, tol, max_steps, cache_size, report, task.deadline)
        if found.steps[0] >= max_steps:
            self.limit_reached = "max_iter"
        elif time.monotonic() > task.deadline:
            self.limit_reached = "max_time"
        return found


def _result(future: Future[M]) -> M:
    """Waits in short spells, since not every interrupt wakes a thread that waits for good."""
    while not future.done():
        wait([future], timeout=0.1)
    return future.result()


def _lane(problem: Problem, used: np.ndarray, size: int) -> Problem:
    """The used variables of a problem, padded to `size` rows, as a stack of one."""
    copies = 1 if problem.row_map is None else 2
    own = {name: getattr(problem, name) for name in _PER_VARIABLE}
    own = jax.tree.map(lambda values: padding.pad_last(values[used], copies * size), own)
    row_map = None if copies == 1 else np.arange(size, dtype=np.int32).repeat(copies)
    return jax.tree.map(lambda leaf: leaf[None], replace(own_part(problem), **own, row_map=row_map))


def _unpadded(lanes: Solution, used: np.ndarray, variables: int) -> Solution:
    def placed(values: np.ndarray) -> np.ndarray:
        whole = np.zeros(variables, values.dtype)
        whole[used] = values[: len(used)]
        return whole

    solution = jax.tree.map(lambda leaf: leaf[0], lanes)
    return solution._replace(coef=placed(solution.coef), anchors=placed(solution.anchors))


_prepared_rows = jax.jit(prepared_rows)
_carry_over = jax.jit(jax.vmap(carry_over))


@jax.jit
def _gram(kernel: Kernel, rows: Rows) -> jax.Array:
    return kernel.gram(rows, rows)
