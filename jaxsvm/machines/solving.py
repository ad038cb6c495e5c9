"""How an estimator fits a machine: it builds the QP in NumPy and gives it to the host's driver."""

import time
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from scipy import sparse

from jaxsvm.dual.feasible import carry_over, carry_over_by_row
from jaxsvm.dual.gram import BLOCK
from jaxsvm.dual.host import HostDriver, Policy, Progress
from jaxsvm.dual.layout import HostLayout, Layout
from jaxsvm.dual.newton import are_few
from jaxsvm.dual.presolve import Presolve, first_equal
from jaxsvm.dual.problem import Budget, Problem, Solution, Status, default_max_steps
from jaxsvm.gram.evaluation import HostRows, OnHost
from jaxsvm.gram.table import MOST_ROWS
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.precomputed import Precomputed, holds_precomputed
from jaxsvm.kernels.rows import cast, even_sample, take
from jaxsvm.machines.fitting import REFINEMENTS, RESOLVED, BuildProblem
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.padding import padded_length
from jaxsvm.machines.pairs import OneAgainstOne, Pair, class_pairs
from jaxsvm.machines.svc import Classifier
from jaxsvm.mesh.sharing import keeps_busy
from jaxsvm.runtime import hardware, workers
from jaxsvm.runtime.arrays import padded, pieces

M = TypeVar("M", bound=Machine)

_BATCH_VARIABLES = 2**17  # The most in one batch of pairs, with their padding.
# Pairs of more rows than the first repay compiling, if together they have more than the second.
_LONG_PAIR, _WORTH_COMPILING = 256, 2**14


class Task(NamedTuple):
    """The checked rows, with their origin subtracted, and the settings of the solver."""

    kernel: Kernel
    rows: Matrix  # Text is a sparse matrix of integers.
    origin: np.ndarray | None
    tol: float
    max_steps: int | None
    cache_size: float
    deadline: float  # On the clock of `time.monotonic`.
    layout: Layout  # The devices to use.
    policy: Policy | None = None  # By default, the one that suits this process.

    @property
    def encoded(self) -> bool:
        return sparse.issparse(self.rows) and self.rows.dtype.kind in "iu"


class _Batch(NamedTuple):
    """Pairs of classes that are solved together, or one pair by itself."""

    numbers: np.ndarray | np.intp  # Each is fit × pairs + pair, since folds are several fits.
    length: int  # The rows to which each pair is padded.
    classes: np.ndarray | None = None  # For short pairs, the classes whose rows of K they share.


class Solver:
    """Fits machines to a task's rows, which it prepares once."""

    def __init__(self, task: Task, progress: Progress) -> None:
        self.task, self.kernel = task, cast(task.kernel, np.float64)
        self.limit_reached: str | None = None  # The parameter that has cut a solve short.
        self.unresolved = False  # Whether a machine's own scale was lost in the gap.
        self.missed_tol = task.tol  # The lowest tolerance that a solve failed to reach.
        self._rows, policy = HostRows.of(self.kernel, task.rows), task.policy or Policy.of_process()
        self._driver = HostDriver(task.cache_size, task.deadline, progress, policy)
        n = len(self._rows)
        # An entry costs so much on text that the whole matrix is quicker than its parts.
        if task.encoded and (n <= BLOCK or 8 * n**2 <= task.cache_size * 2**20):
            try:
                self._rows = HostRows.of(Precomputed(), self._rows.symmetric_gram(task.deadline))
            except workers.OutOfTime:
                self._driver = replace(self._driver, stores=False)
        merges = n > BLOCK and not holds_precomputed(self.kernel)
        self._row_ids = self._rows.by_index(first_equal(task.rows)) if merges else None

    def single(
        self,
        machine_class: type[M],
        build_problem: BuildProblem,
        earlier: object,
        *arguments: np.ndarray | float,
        **named: np.ndarray | float,
    ) -> M:
        """Fit a machine on all rows. It starts from `earlier`, if that is of the same class."""
        built = build_problem(OnHost(self.kernel), self._rows, *arguments, **named)
        problem = replace(built, layout=HostLayout())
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
        scores: np.ndarray | None = None,
    ) -> OneAgainstOne:
        """Fit a machine for each pair of classes. `setting` is C or nu.

        With (rows, classes) `scores`, a machine is fitted as an addition to its pair's difference.
        """
        machine = self._unsolved(machine_class, codes, weights, setting)
        last = earlier.as_start_of(machine) if isinstance(earlier, OneAgainstOne) else None
        return self._solved(machine, weights[None], last, scores)[0]

    def refits(
        self,
        fitted: Any,
        codes: np.ndarray,
        weights: np.ndarray,
        setting: float,
        by_fold: np.ndarray,
    ) -> list[Any]:
        """Fit a classifier again with each fold's weights in place of its own `weights`.

        `by_fold` has the shape (folds, rows). Past the deadline this raises `OutOfTime`.
        """
        if isinstance(fitted, OneAgainstOne):
            return self._solved(fitted, by_fold, fitted, deadline=self.task.deadline)
        # Two classes are a single pair, whose first class is the positive one.
        start = self._unsolved(type(fitted), 1 - codes, weights, setting)
        start = start.with_coef(fitted.solution.coef[None])
        given = self.kernel, fitted.rows, 2.0 * codes - 1, setting
        return [
            replace(
                fitted,
                problem=fitted.problem_of(*given, fold.weights),
                solution=take(fold.binaries.solution, 0),
            )
            for fold in self._solved(start, by_fold, start, deadline=self.task.deadline)
        ]

    def sample_gram(self, weights: np.ndarray) -> np.ndarray:
        """Compute K on an even sample of the rows that have weight."""
        sample = self._rows[even_sample(weights)]
        return sample.gram(sample)

    def _unsolved(
        self, kind: type[Classifier], codes: np.ndarray, weights: np.ndarray, setting: float
    ) -> OneAgainstOne:
        task, k = self.task, int(codes.max()) + 1
        labels, largest = np.where(weights > 0, codes, k), int(np.bincount(codes).max())
        given = self.kernel, task.rows, task.origin, labels, weights, np.float64(setting)
        return OneAgainstOne.unsolved(kind, *given, n_classes=k, class_size=largest)

    def _solved(
        self,
        machine: OneAgainstOne,
        by_fit: np.ndarray,
        last: OneAgainstOne | None,
        scores: np.ndarray | None = None,
        deadline: float = np.inf,
    ) -> list[OneAgainstOne]:
        """Solve every pair under each fit's weights, which are (fits, rows), starting from `last`.

        Short pairs are solved in batches, which share rows of K and the work in Python. On a mesh
        each device takes long pairs of its own, unless they are few. Past the `deadline` this
        raises `OutOfTime`.
        """
        task, labels, machine_class = self.task, machine.labels, type(machine.binaries)
        members, sizes = machine.class_members(), machine.pair_sizes()
        driver = replace(self._driver, keeps_weights=are_few(self._rows.features(), sizes.mean()))
        batches, long = _grouped(np.tile(sizes, len(by_fit)), members.sizes, driver, self._rows)
        whole = keeps_busy(task.layout, len(long))
        devices = task.layout.device_list if whole and driver.policy.compiles else []
        # While one pair of dense rows waits for a GPU, another can use the host.
        waits = (
            long and driver.policy.compiles and self._rows.dense and not hardware.current().is_cpu
        )
        threads = workers.THREADS if waits else 1
        driver = replace(
            driver,
            cache_size=task.cache_size / threads,
            devices=() if whole else task.layout.device_list,
        )
        rows, weights = self._rows.less_constant(), padded(by_fit, len(labels) + 1)

        def check_time() -> None:
            if time.monotonic() > deadline:
                raise workers.OutOfTime

        def solve(item: _Batch) -> tuple[Pair, Solution]:
            check_time()
            fit, number = divmod(item.numbers, len(sizes))
            pair = machine.pair(members, number, item.length)
            given = OnHost(self.kernel), take(rows, pair.rows), weights[fit, pair.rows]
            built = machine.pair_problem(pair, *given)
            problem, init = replace(built, layout=HostLayout()), np.zeros(pair.rows.shape)
            if scores is not None:
                places = pair.rows.clip(max=len(scores) - 1)
                sides = class_pairs(machine.n_classes)
                first, second = (scores[places, side[number]] for side in sides)
                problem = replace(problem, linear=problem.linear - first + second)
            if last is not None:
                before = last.pair_problem(pair, self.kernel, None)
                init = carry_over(before, last.pair_solution(pair).coef, problem)
            if not item.numbers.shape:
                return pair, self._presolved(driver, machine_class, problem, init, task.tol)[0]
            own = driver
            if item.classes is not None:
                shared = members.order[np.isin(labels[members.order], item.classes)]
                own = replace(driver, shared_rows=rows[shared if len(shared) else slice(1)])
            return pair, self._refined(own, machine_class, problem, init, task.tol)[0]

        found = list(map(solve, batches))
        if len(long) > 1 and (threads > 1 or devices):
            found += workers.side_by_side(solve, long, threads, devices=devices)
        else:
            found += map(solve, long)
        check_time()
        return [
            replace(machine, weights=of_fit).with_solutions(
                _of_fit(fit, len(sizes), batches + long, found)
            )
            for fit, of_fit in enumerate(by_fit)
        ]

    def _presolved(
        self,
        driver: HostDriver,
        machine_class: type[Machine],
        problem: Problem,
        init: np.ndarray,
        tol: float,
    ) -> tuple[Solution, np.ndarray]:
        """Solve one problem by `_refined`, with removed variables dropped and duplicates merged."""
        if self._row_ids is None and problem.live.all():
            return self._refined(driver, machine_class, problem, init, tol)
        index = problem.rows.index
        presolve = Presolve.of(problem, index if self._row_ids is None else self._row_ids[index])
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
        """Solve, and lower the tolerance until it is well below the machine's own scale.

        Return the solution and the tolerance that was used.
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


def _of_fit(
    fit: int, n_pairs: int, items: list[_Batch], found: list[tuple[Pair, Solution]]
) -> Iterator[tuple[Pair, Solution]]:
    """Take one fit's pairs, with their solutions, out of batches that may hold several fits."""
    for item, solved in zip(items, found, strict=True):
        if (wanted := item.numbers // n_pairs == fit).all():
            yield solved
        elif wanted.any():
            yield jax.tree.map(itemgetter((..., wanted)), solved)


def _grouped(
    sizes: np.ndarray, class_sizes: np.ndarray, driver: HostDriver, rows: HostRows
) -> tuple[list[_Batch], list[_Batch]]:
    """Sort pairs of these sizes into batches, and return those and the pairs that go alone."""
    most, batches = driver.short_rows(rows), list[_Batch]()
    left = np.ones(len(sizes), bool)
    if most and rows.dense and class_sizes.sum() > MOST_ROWS:
        # No table holds all classes, so the pairs of each length may get a program of their own.
        longest = most if driver.keeps_weights else MOST_ROWS
        lengths = np.vectorize(padded_length)(sizes) * (sizes > _LONG_PAIR) * (sizes <= longest)
        for length in np.unique(lengths[lengths > 0]):
            numbers = np.flatnonzero(lengths == length)
            if sizes[numbers].sum() > _WORTH_COMPILING:
                parts = np.array_split(numbers, pieces(len(numbers) * length, _BATCH_VARIABLES))
                batches += [_Batch(part, length) for part in parts]
                left[numbers] = False
    batches += _short_batches(np.flatnonzero(left & (sizes <= most)), class_sizes)
    return batches, [_Batch(k, max(sizes[k], 1)) for k in np.flatnonzero(left & (sizes > most))]


def _short_batches(numbers: np.ndarray, class_sizes: np.ndarray) -> Iterator[_Batch]:
    """Halve a set of short pairs until each part fits in one table, and needs little padding."""
    if not len(numbers):
        return
    first, second = (side[numbers % len(side)] for side in class_pairs(len(class_sizes)))
    classes, sizes = np.union1d(first, second), class_sizes[first] + class_sizes[second]
    variables = len(numbers) * sizes.max()
    if variables > 2 * sizes.sum() + _BATCH_VARIABLES // 16:
        order = sizes
    elif class_sizes[classes].sum() > MOST_ROWS or variables > _BATCH_VARIABLES:
        # Pairs of neighbouring classes have the most rows in common.
        order = max(
            first, second, key=lambda side: class_sizes[np.unique(side)].sum() * (np.ptp(side) > 0)
        )
    else:
        yield _Batch(numbers, max(sizes.max(), 1), classes)
        return
    low = order <= (order.min() + order.max()) // 2
    yield from _short_batches(numbers[low], class_sizes)
    yield from _short_batches(numbers[~low], class_sizes)
