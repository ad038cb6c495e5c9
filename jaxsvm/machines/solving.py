"""How an estimator fits a machine: it builds the QP in NumPy and gives it to the host's driver."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from jaxsvm.dual.feasible import carry_over, carry_over_by_row
from jaxsvm.dual.features import are_few
from jaxsvm.dual.gram import BLOCK, SHORT
from jaxsvm.dual.host import HostDriver, HostLayout, Progress, padded_block
from jaxsvm.dual.host_gram import ClassBlocks
from jaxsvm.dual.layout import Layout
from jaxsvm.dual.presolve import Presolve, first_equal
from jaxsvm.dual.problem import Budget, Problem, Solution, Status, default_max_steps
from jaxsvm.gram.evaluation import HostRows, OnHost
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.precomputed import Precomputed, holds_precomputed
from jaxsvm.kernels.rows import cast, even_sample, take
from jaxsvm.machines.fitting import REFINEMENTS, RESOLVED, BuildProblem
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.pairs import OneAgainstOne, Pair
from jaxsvm.machines.svc import Classifier
from jaxsvm.mesh.sharing import keeps_busy
from jaxsvm.runtime import hardware, workers

M = TypeVar("M", bound=Machine)

# With more rows than this in all its pairs or repeats, a fit compiles SMO at once.
_NUMPY_ROWS = 2**14

_SHARING = 8  # The most repeats that share the steps which one fit may take in NumPy.
_AT_ONCE = 2**21  # Numbers in the arrays of one batch of problems.
_MOST_PADDING = 2**15  # Rows, in all pairs of one length.
_ON_DEMAND = 256  # In a batch of longer problems, dense rows of K are computed only when needed.
_VECTORS = 16  # About how many a problem holds, if it has no matrix.


class Task(NamedTuple):
    """Checked rows, less their origin, and the settings of the solver."""

    kernel: Kernel
    rows: Matrix  # Text is a sparse matrix of integers.
    origin: np.ndarray | None
    tol: float
    max_steps: int | None
    cache_size: float
    deadline: float  # On the clock of `time.monotonic`.
    layout: Layout  # The devices to use.
    repeats: int = 1  # About how many such fits the caller will make, which may repay compiling.

    @property
    def is_text(self) -> bool:
        return sparse.issparse(self.rows) and self.rows.dtype.kind in "iu"


class _Batch(NamedTuple):
    """Pairs of classes that are solved together, or one pair by itself."""

    numbers: np.ndarray | np.intp
    length: int  # The rows to which each pair is padded.
    on_demand: bool = False  # Whether rows of K are computed only when they are needed.


class Solver:
    """Fits machines to a task's rows, which it prepares once."""

    def __init__(self, task: Task, progress: Progress) -> None:
        self.task, self.kernel = task, cast(task.kernel, np.float64)
        self.limit_reached: str | None = None  # The parameter that has cut a solve short.
        self.unresolved = False  # Whether a machine's own scale was lost in the gap.
        self.missed_tol = task.tol  # The lowest tolerance that a solve was held to, and missed.
        self._rows, self._host = HostRows.of(self.kernel, task.rows), HostLayout()
        self._driver = HostDriver(task.cache_size, task.deadline, progress)
        n = len(self._rows)
        if task.repeats > 1 and task.repeats * n > _NUMPY_ROWS:
            self._host.compile()
        self._host.numpy_steps //= min(task.repeats, _SHARING)
        # An entry costs so much on text that the whole matrix is quicker than its parts.
        if task.is_text and (n <= BLOCK or 8 * n**2 <= task.cache_size * 2**20):
            try:
                self._rows = HostRows.of(Precomputed(), self._rows.symmetric_gram(task.deadline))
            except workers.OutOfTime:
                self._driver = replace(self._driver, stores=False)
        merges = n > BLOCK and not holds_precomputed(self.kernel)
        self._row_ids = self._by_index(first_equal(task.rows) if merges else np.arange(n))

    def single(
        self,
        machine_class: type[M],
        build_problem: BuildProblem,
        earlier: object,
        *arguments: np.ndarray | float,
        **named: np.ndarray | float,
    ) -> M:
        """A machine on all rows. It starts from the `earlier` one, if that is of its class."""
        built = build_problem(OnHost(self.kernel), self._rows, *arguments, **named)
        problem = replace(built, layout=self._host)
        init, tol = np.zeros(problem.size), self.task.tol
        tol = machine_class.scaled_tol(tol, problem, lambda: self.sample_gram(problem.live_rows))
        if type(earlier) is machine_class:
            init = carry_over_by_row(earlier.problem, earlier.solution.coef, problem)
        driver = replace(
            self._driver,
            devices=self.task.layout.device_list,
            keeps_weights=are_few(self._rows.features(), len(self._rows)),
        )
        problem = replace(problem, rows=problem.prepared())
        solution, used = self._presolved(driver, machine_class, problem, init, tol)
        problem = built.with_rows(self.kernel, self.task.rows)
        return machine_class.of(problem, solution, self.task.origin, used)

    def pairs(
        self,
        machine_class: type[Classifier],
        codes: np.ndarray,
        weights: np.ndarray,
        setting: float,
        earlier: object,
    ) -> OneAgainstOne:
        """A machine for each pair of classes, with this C or nu.

        Pairs of one block are solved in batches, which costs less than a start for each. On a
        mesh each device takes pairs of its own, unless they are few and long.
        """
        task, k = self.task, int(codes.max()) + 1
        labels, largest = np.where(weights > 0, codes, k), int(np.bincount(codes).max())
        given = self.kernel, task.rows, task.origin, labels, weights, np.float64(setting)
        machine = OneAgainstOne.unsolved(machine_class, *given, n_classes=k, class_size=largest)
        last = earlier.as_start_of(machine) if isinstance(earlier, OneAgainstOne) else None
        members, sizes = machine.class_members(), machine.pair_sizes()
        many = sizes.sum() > _NUMPY_ROWS
        if many or sizes.max() > SHORT:
            self._host.compile()
        # A short problem by itself would spend most of its time in Python.
        small = (sizes <= (SHORT if many else BLOCK)) & self._driver.stores
        items = list(self._batches(sizes, small))
        short = sizes.max() <= SHORT
        threads = workers.THREADS if self._host.compiled and self._leaves_cores_idle(short) else 1
        whole = short or keeps_busy(task.layout, len(items))
        devices = task.layout.device_list if whole and self._host.compiled else []
        driver = replace(
            self._driver,
            cache_size=task.cache_size / threads,
            devices=() if whole else task.layout.device_list,
            keeps_weights=are_few(self._rows.features(), sizes.mean()),
            class_blocks=ClassBlocks(self._by_index(labels), task.cache_size / 2),
        )
        rows = self._rows.lowered()

        def solve(item: _Batch) -> tuple[Pair, Solution]:
            pair = machine.pair(members, item.numbers, item.length)
            built = machine.pair_problem(pair, OnHost(self.kernel), take(rows, pair.rows))
            problem, init = replace(built, layout=self._host), np.zeros(pair.rows.shape)
            if last is not None:
                before = last.pair_problem(pair, self.kernel, None)
                init = carry_over(before, last.pair_solution(pair).coef, problem)
            method = self._presolved if init.ndim == 1 else self._refined
            own = replace(driver, on_demand=item.on_demand)
            return pair, method(own, machine_class, problem, init, task.tol)[0]

        if len(items) > 1 and (threads > 1 or devices):
            return machine.with_solutions(
                workers.side_by_side(solve, items, threads, devices=devices)
            )
        return machine.with_solutions(map(solve, items))

    def sample_gram(self, weights: np.ndarray) -> np.ndarray:
        """K on an even sample of the rows that have weight."""
        sample = self._rows[even_sample(weights)]
        return sample.gram(sample)

    def _leaves_cores_idle(self, short: bool) -> bool:
        """Whether one pair of classes uses a single core, so that pairs gain by running together.

        Short pairs of sparse rows spend their time in SciPy, and dense ones may wait for a GPU.
        """
        return not hardware.current().is_cpu if self._rows.dense else short

    def _by_index(self, values: np.ndarray) -> np.ndarray:
        """A value for each row, at the row's place in `HostRows`."""
        table = np.zeros(self._rows.index.max() + 1, int)
        table[self._rows.index] = values
        return table

    def _batches(self, sizes: np.ndarray, small: np.ndarray) -> Iterator[_Batch]:
        """Group the pairs. A batch keeps its method even if the fit compiles SMO later."""
        for number in np.flatnonzero(~small):
            yield _Batch(number, max(sizes[number], 1))
        lengths = np.array([padded_block(size) for size in sizes.tolist()]) * small
        on_demand = self._host.compiled & self._rows.dense & (lengths > _ON_DEMAND)
        longer = lengths.max()
        for length in np.unique(lengths[on_demand])[::-1]:
            # Each length is compiled, which a little more padding avoids.
            own = lengths == length
            longer = longer if own.sum() * (longer - length) <= _MOST_PADDING else length
            lengths[own] = longer
        for length in np.unique(lengths[small]):
            lazy = bool(on_demand[lengths == length].any())
            each = length * (_VECTORS if lazy else length)
            numbers, most = np.flatnonzero(lengths == length), max(_AT_ONCE // each, 1)
            for first in range(0, len(numbers), most):
                some = numbers[first : first + most]
                own_length = length if self._host.compiled else max(sizes[some].max(), 1)
                yield _Batch(some, own_length, lazy)

    def _presolved(
        self,
        driver: HostDriver,
        machine_class: type[Machine],
        problem: Problem,
        init: np.ndarray,
        tol: float,
    ) -> tuple[Solution, np.ndarray]:
        """`_refined`, for one problem, without its removed variables and its duplicates."""
        presolve = Presolve.of(problem, self._row_ids[problem.rows.index])
        smaller = presolve.smaller(problem)
        solution, used = self._refined(driver, machine_class, smaller, presolve.summed(init), tol)
        return presolve.restored(problem, smaller, solution), used

    def _refined(
        self,
        driver: HostDriver,
        machine_class: type[Machine],
        problem: Problem,
        coef: np.ndarray,
        tol: float,
    ) -> tuple[Solution, np.ndarray]:
        """Solve, and lower the tolerance while it is not well below the machine's own scale.

        The tolerance that was used comes second.
        """
        limit = self.task.max_steps
        limit = default_max_steps(problem.size) if limit is None else limit
        tols, steps = np.full(coef.shape[1:], tol, float), np.zeros(coef.shape[1:], np.int32)
        for refinements in range(REFINEMENTS + 1):
            found = driver.solve(problem, coef, Budget(tols, limit - steps))
            coef, steps = found.coef, steps + found.steps
            unresolved = RESOLVED * tols > machine_class.scale(problem, found)
            again = unresolved & (found.status == Status.CONVERGED)
            if refinements == REFINEMENTS or not again.any():
                break
            tols = np.where(again, tols / RESOLVED, tols)
        if unresolved.any():
            self.unresolved = True
        if (steps >= limit).any():
            self.limit_reached = "max_iter"
        elif time.monotonic() > self.task.deadline:
            self.limit_reached = "max_time"
        enough = (found.status == Status.OUT_OF_STEPS) & (found.gap <= tol) & (tols < tol)
        status = np.where(enough, np.int32(Status.CONVERGED), found.status)
        if (status != Status.CONVERGED).any():
            self.missed_tol = min(self.missed_tol, tol)
        return found._replace(steps=np.asarray(steps), status=status), tols
