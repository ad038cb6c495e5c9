"""The driver of the estimators: the solver as a Python loop over NumPy arrays.

Between two outer iterations it can show progress, answer Ctrl-C and watch the clock. A small fit
runs in NumPy alone. A larger one hands SMO and the kernel's products to a few compiled programs,
whose shapes do not depend on the number of rows. That choice follows counts of rows and steps, so
the same call always gives the same result.
"""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from types import ModuleType
from typing import ClassVar

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from scipy.linalg import lapack

from jaxsvm.dual import loops, on_demand, smo
from jaxsvm.dual.algorithm import RUNNING, State, in_feature_space, iterate, start
from jaxsvm.dual.certificate import certified
from jaxsvm.dual.features import FeatureSpace
from jaxsvm.dual.gram import BLOCK, SHORT, Gram, grown_size, working_set_size
from jaxsvm.dual.host_gram import ClassBlocks, HostGram, stored_gram
from jaxsvm.dual.layout import Function, Layout
from jaxsvm.dual.problem import Budget, Problem, Solution, Status, default_max_steps, failed
from jaxsvm.dual.recheck import rechecked, rechecked_batch
from jaxsvm.dual.unfinished import usable_solution
from jaxsvm.gram.accelerated import Accelerated, accelerated
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.gram.programs import program
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.matrix import Matrix, dense
from jaxsvm.kernels.rows import Rows
from jaxsvm.runtime.arrays import padded
from jaxsvm.runtime.blas import one_blas_thread
from jaxsvm.runtime.devices import cpu
from jaxsvm.runtime.settings import forked
from jaxsvm.runtime.workers import on_all_cores

# NumPy takes this many SMO steps in about the time that compiling them takes.
_NUMPY_STEPS = 2**14
NUMPY_ROWS = 2 * BLOCK  # A problem of more rows is compiled from its start.
_TRIAL_STEPS = _NUMPY_STEPS // 8
# Microseconds: a step in NumPy, and a compiled one on a whole block.
_NUMPY_STEP, _COMPILED_STEP = 20, 1
_BATCH_ENTRIES = 2**19  # In the matrices of the small problems that one compiled call optimises.
_FEW = 8  # Fewer problems than this do not share a call.
_SMALLEST = 32  # The least size to which a compiled block is padded.
_FINE = 1e-4  # A lower `tol` would be out of float32's reach too often.
_RECHECKS = 2

Progress = Callable[[int, float], None]  # It is told the new steps and the present gap.
_Ending = tuple[State, np.ndarray]  # A certified state, and the doubt about each row's Kβ.


@jax.tree_util.register_static
class HostLayout(Layout):
    """All rows in NumPy arrays, for one fit. It counts that fit's steps in NumPy."""

    xp: ClassVar[ModuleType] = np
    operations = smo.NumPyOperations()

    def __init__(self) -> None:
        self.numpy_steps = sys.maxsize if forked() else _NUMPY_STEPS  # How many are left.

    def compile(self) -> None:
        """Use the compiled programs from now on, unless JAX cannot run in this process."""
        if not forked():
            self.numpy_steps = 0

    @property
    def compiled(self) -> bool:
        return self.numpy_steps <= 0

    def top(self, scores: np.ndarray, eligible: np.ndarray, k: int) -> np.ndarray:
        index = np.flatnonzero(eligible)
        if len(index) > k:
            return index[scores[index].argpartition(-k)[-k:]]
        return np.append(index, np.full(k - len(index), len(scores)))

    def in_order(self, index: np.ndarray) -> np.ndarray:
        return np.sort(index)

    def selected(self, mask: np.ndarray) -> np.ndarray:
        return np.flatnonzero(mask)

    def weighted_gram(self, features: Matrix, weights: np.ndarray) -> np.ndarray:
        index, total = np.flatnonzero(weights), np.zeros((features.shape[1],) * 2)
        for first in range(0, len(index), SHORT):
            some = index[first : first + SHORT]
            rows = dense(features[some]) * np.sqrt(weights[some, None])
            total += rows.T @ rows
        return total

    def solve_positive(self, matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
        if len(matrix) <= 1:
            return right / matrix.diagonal()[:, None]
        _, solution, failure = lapack.dposv(matrix.T, right, lower=True)
        return solution * np.nan if failure else solution

    def on_one_thread(self) -> AbstractContextManager:
        return one_blas_thread()

    def newton_cost(self, size: int, n_free: np.ndarray) -> np.ndarray:
        microseconds = 30 * (150 + size * n_free // 1000 + n_free**2 // 200 + n_free**3 // 60_000)
        compiled = _COMPILED_STEP * max(size // BLOCK, 1)
        return microseconds // (compiled if self.compiled else _NUMPY_STEP)

    def map(self, function: Function, batch: Rows, *common: object) -> Rows:
        return np.stack([function(item, *common) for item in batch])

    def product(
        self,
        kernel: Kernel,
        A: HostRows,
        B: HostRows,
        weights: np.ndarray,
        *,
        wanted: np.ndarray,
        columns: np.ndarray,
    ) -> np.ndarray:
        sums = np.zeros((len(A), *weights.shape[1:]))
        sums[wanted] = A[wanted].sums(B[columns], weights[columns].T)
        return sums

    def optimise(self, given: smo.Subproblem) -> tuple[np.ndarray, ...]:
        """SMO on one block, or on each of a batch that has any steps to take."""
        if given.coef.ndim == 1:
            return self._optimise_one(given)
        # From here on the batch is on the first axis.
        batch = jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), given._replace(gram=None))
        waiting, size = np.flatnonzero(batch.max_steps > 0), len(given.coef)
        found = batch.coef.copy(), np.zeros_like(batch.max_steps), batch.max_steps <= 0

        def alone(k: np.intp) -> None:
            own = jax.tree.map(itemgetter(k), batch)._replace(gram=given.gram[k])
            found[0][k], found[1][k], found[2][k] = self._optimise_one(own)

        def together(some: np.ndarray) -> None:
            # A run of neighbours needs no copy of its matrices.
            whole = some[-1] - some[0] + 1 == len(some) == places
            index = slice(some[0], some[-1] + 1) if whole else np.resize(some, places)
            own = jax.tree.map(itemgetter(index), batch._replace(gram=given.gram))
            own.max_steps[len(some) :] = 0
            coef, steps, fell = (np.asarray(a)[: len(some)] for a in _compiled_batch(_padded(own)))
            found[0][some], found[1][some], found[2][some] = coef[:, :size], steps, fell

        places = _BATCH_ENTRIES // padded_block(size) ** 2
        if not self.compiled:
            list(map(alone, waiting))
        elif places < _FEW:
            on_all_cores(alone, list(waiting))
        else:
            on_all_cores(
                together, [waiting[k : k + places] for k in range(0, len(waiting), places)]
            )
        return found[0].T, *found[1:]

    def _optimise_one(self, given: smo.Subproblem) -> tuple[np.ndarray, ...]:
        if self.compiled:
            coef, steps, progressed = map(np.asarray, _compiled_one(_padded(given)))
            return coef[: len(given.coef)], steps, progressed
        limit = min(int(given.max_steps), self.numpy_steps)
        given = given._replace(tol=given.tol[()], max_steps=limit)
        found = smo.optimise(partial(smo.descend, self.operations), given)
        self.numpy_steps -= found[1]
        return found


def padded_block(size: int) -> int:
    """The size at which a block of so many variables is compiled."""
    return smo.block_length(max(size, _SMALLEST))


def _padded(given: smo.Subproblem) -> smo.Subproblem:
    size = padded_block(given.coef.shape[-1])
    vectors = jax.tree.map(lambda leaf: padded(leaf, size), given[1:-2])
    limits = given.tol, given.max_steps.astype(np.int32)
    return smo.Subproblem._make((padded(given.gram, size, size), *vectors, *limits))


_optimise = partial(smo.optimise, loops.for_estimators)
_compiled_one = program(_optimise, cpu)
_compiled_batch = program(partial(lax.map, _optimise), cpu)


@dataclass(frozen=True)
class HostDriver:
    """Solves problems whose rows are `HostRows` and whose layout is a `HostLayout`."""

    cache_size: float
    deadline: float  # On the clock of `time.monotonic`. After it no more steps are taken.
    progress: Progress
    devices: Sequence[jax.Device] = ()  # That share the kernel's products.
    stores: bool = True  # Whether a problem of one block has its whole matrix computed.
    keeps_weights: bool = False  # Whether the solver ends in feature space.
    class_blocks: ClassBlocks | None = None  # What the problems of a batch have in common.
    on_demand: bool = False  # Whether a batch is sized for `on_demand.solve_batch`.

    @np.errstate(all="ignore")
    @one_blas_thread()
    def solve(self, problem: Problem, init: np.ndarray, budget: Budget) -> Solution:
        """Solve one problem, or a batch of one-block problems, to a gap that holds in float64."""
        if problem.linear.ndim > 1:
            return self._solve_batch(problem, init, budget)
        method = self._in_feature_space if self.keeps_weights else self._with_kernel
        return usable_solution(problem, *method(problem, init, budget), budget)

    def _with_kernel(self, problem: Problem, init: np.ndarray, budget: Budget) -> _Ending:
        """Long problems of dense rows use float32 entries of K as far as those go.

        If the gap may then be past 2 × `tol`, Kβ is recomputed and the solver goes on in float64.
        """
        gram, n_free = self._gram(problem, np.float32), np.count_nonzero(init[problem.free(init)])
        budget = budget._replace(restarts=bool(n_free))
        if isinstance(gram, HostGram) and gram.rounding <= np.finfo(float).eps:
            # In NumPy a working set may have any size, so the half that stays holds the free ones.
            gram.size = int(np.clip(8 * (n_free // 4 + 4), gram.size, BLOCK))
        rough = gram.rounding > np.finfo(float).eps
        # A problem that float32 makes wander must leave steps for float64.
        first = budget.limited(default_max_steps(problem.size) // 10) if rough else budget
        state = self._run(problem, gram, start(problem, gram, init), first)
        if rough and failed(state.status):
            gram = self._gram(problem, np.float64)
            state = self._run(problem, gram, start(problem, gram, init), budget)

        for rechecks in range(_RECHECKS + 1):
            again = state.status == Status.CONVERGED or rechecks == 0
            state, doubt = rechecked(problem, gram, state, budget.tol)
            again &= state.status == Status.OUT_OF_STEPS and rechecks < _RECHECKS
            if not again or time.monotonic() > self.deadline:
                break
            # A new start from the same coefficients computes Kβ from scratch.
            gram = self._gram(problem, np.float64)
            fresh = start(problem, gram, state.coef)._replace(steps=state.steps)
            state = self._run(problem, gram, fresh, budget)
        return state, doubt

    def _in_feature_space(self, problem: Problem, init: np.ndarray, budget: Budget) -> _Ending:
        """SMO goes first on a problem of one block, since it ends an easy one sooner."""
        space = FeatureSpace.of(problem, problem.rows.features())
        if problem.size <= BLOCK:
            gram = self._gram(problem, np.float64)
            brief = budget.limited(problem.layout.newton_cost(problem.size, space.width))
            state = self._run(problem, gram, start(problem, gram, init), brief, finishes=False)
            state = in_feature_space(space, state)
        else:
            state = start(problem, space, init)
        state = self._run(problem, space, state, budget)
        doubt = space.noise(state.primal.weights)
        return certified(problem, state, doubt, budget.tol), doubt

    def _solve_batch(self, problem: Problem, init: np.ndarray, budget: Budget) -> Solution:
        """SMO takes the problems together. Any that it leaves unfinished are then solved alone."""
        if self.on_demand:
            state = self._with_rows_on_demand(problem, init, budget)
        else:
            gram = stored_gram(problem.rows, problem.live_rows, self.class_blocks)
            state = self._run(problem, gram, start(problem, gram, init), budget, finishes=False)
            state = rechecked(problem, gram, state, budget.tol)[0]
        found = state.solution(problem)
        if self.keeps_weights:
            columns = enumerate(found.coef.T)
            weights = [coef @ problem.rows[:, k].features() for k, coef in columns]
            found = found._replace(weights=np.transpose(weights))
        for k in np.flatnonzero(found.status != Status.CONVERGED):
            arrays = problem.with_rows(None, None), found, budget[:2]
            own, begun, (tol, limit) = jax.tree.map(lambda leaf, k=k: leaf[..., k], arrays)
            own = own.with_rows(problem.kernel, problem.rows[:, k])
            alone = self.solve(own, begun.coef, Budget(tol, limit - begun.steps))
            alone = alone._replace(steps=alone.steps + begun.steps)
            for whole, part in zip(*map(jax.tree.leaves, (found, alone)), strict=True):
                whole[..., k] = part
        return found

    def _with_rows_on_demand(self, problem: Problem, init: np.ndarray, budget: Budget) -> State:
        rows = accelerated(problem.rows, np.float32 if budget.tol.min() >= _FINE else np.float64)
        assert isinstance(rows, Accelerated)
        state = start(problem, None, init)
        most = problem.layout.newton_cost(problem.size, problem.size // 4)
        brief = budget.limited(most * (state.status == RUNNING))
        found = on_demand.solve_batch(problem, rows, state.coef, brief, self.deadline)._asdict()
        diagonal = found.pop("diagonal")
        status = np.where(found["gap"] <= budget.tol, Status.CONVERGED, Status.OUT_OF_STEPS)
        status = np.where(state.status == RUNNING, status, state.status).astype(np.int32)
        state = state._replace(status=status, **found)
        self.progress(int(state.steps.sum()), state.gap.max())
        return rechecked_batch(problem, state, diagonal, np.finfo(rows.dtype).eps, budget.tol)

    def _gram(self, problem: Problem, dtype: DTypeLike) -> Gram:
        """K in this dtype if there is enough work to accelerate it, and otherwise in float64."""
        rows = problem.rows
        assert isinstance(problem.layout, HostLayout)
        if len(rows) > (BLOCK if problem.layout.compiled or self.devices else NUMPY_ROWS):
            problem.layout.compile()
            rows = accelerated(rows, dtype, self.devices)
        if problem.size <= BLOCK and self.stores:
            return stored_gram(rows, problem.live_rows)
        in_numpy = len(rows) <= NUMPY_ROWS and rows.dtype == np.float64
        size = working_set_size(problem.size, small_blocks=in_numpy)
        return HostGram.of(rows, problem.rows.diagonal(), size, self.cache_size)

    def _run(
        self, problem: Problem, gram: Gram, state: State, budget: Budget, finishes: bool = True
    ) -> State:
        first_gap = np.inf
        assert isinstance(problem.layout, HostLayout)
        while (state.status == RUNNING).any():
            if time.monotonic() > self.deadline:
                budget = budget._replace(max_steps=0 * budget.max_steps)
            if isinstance(gram, HostGram):
                # A gap that has not begun to fall foretells many more steps.
                first_gap = first_gap if np.isfinite(first_gap) else state.gap
                slow = state.steps > (_TRIAL_STEPS if state.gap > first_gap else 4 * problem.size)
                gram.size = grown_size(gram.size, problem.free(state.coef).sum(), slow)
                if slow and gram.size >= BLOCK:
                    problem.layout.compile()
            before, cold = state.steps, isinstance(gram, HostGram) and not state.coef.any()
            state, _ = iterate(problem, gram, state, None, budget, finishes)
            if cold and isinstance(gram, HostGram) and gram.cache:
                gram.cache.expect(np.count_nonzero(state.coef) / gram.size, self.deadline)
            self.progress(int((state.steps - before).sum()), state.gap.max())
        return state
