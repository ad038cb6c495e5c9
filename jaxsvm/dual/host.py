"""The driver of the estimators: the solver as a Python loop over NumPy arrays.

Between two outer iterations it can show progress, answer Ctrl-C and watch the clock. A small fit
runs in NumPy alone. A larger one hands SMO and the kernel's products to a few compiled programs,
whose shapes do not depend on the number of rows. That choice follows counts of rows and steps, so
the same call always gives the same result.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

import jax
import numpy as np
from jax import lax

from jaxsvm.dual import smo
from jaxsvm.dual.algorithm import RUNNING, State, failed, iterate, start
from jaxsvm.dual.certificate import gap_bound
from jaxsvm.dual.gram import BLOCK, Gram, working_set_size
from jaxsvm.dual.host_gram import HostGram, stored_gram
from jaxsvm.dual.layout import ONE_DEVICE, Function, Layout
from jaxsvm.dual.problem import Budget, Problem, Solution, Status, default_max_steps
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.host import HostRows
from jaxsvm.kernels.programs import program
from jaxsvm.kernels.rows import Rows, take
from jaxsvm.runtime.arrays import padded, power_of_two

# NumPy takes this many SMO steps in about the time that compiling them takes.
_NUMPY_STEPS = 8192
NUMPY_ROWS = 2048  # Up to this many, NumPy evaluates a built-in kernel however long the fit is.
_BATCH_ENTRIES = 2**18  # In the matrices of the small problems that one compiled call optimises.
_SMALLEST = 64  # The least size to which a compiled block is padded.
_RECHECKS = 2

Progress = Callable[[int, float], None]  # It is told the new steps and the present gap.


@jax.tree_util.register_static
class HostLayout(Layout):
    """All rows in NumPy arrays, for one fit. It counts that fit's steps in NumPy."""

    xp = np
    operations = smo.NumPyOperations()

    def __init__(self) -> None:
        self.numpy_steps = _NUMPY_STEPS  # How many are left.

    def compile(self) -> None:
        """Use the compiled programs from now on."""
        self.numpy_steps = 0

    @property
    def compiled(self) -> bool:
        return self.numpy_steps <= 0

    def top(self, scores: np.ndarray, eligible: np.ndarray, k: int) -> np.ndarray:
        index = np.flatnonzero(eligible)
        if len(index) > k:
            return index[scores[index].argpartition(-k)[-k:]]
        return np.append(index, np.full(k - len(index), len(scores)))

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
            if self.compiled:
                coef, steps, progressed = map(np.asarray, _optimise_one(_padded(given)))
                return coef[: len(given.coef)], steps, progressed
            return self._in_numpy(given)
        # From here on the batch is on the first axis.
        batch = jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), given._replace(gram=None))
        batch = batch._replace(gram=given.gram)
        found = batch.coef.copy(), np.zeros_like(batch.max_steps), batch.max_steps <= 0
        waiting, size = np.flatnonzero(batch.max_steps > 0), len(given.coef)
        while len(waiting):
            if self.compiled:
                places = max(_BATCH_ENTRIES // padded_block(size) ** 2, 1)
                some = waiting[:places]
                own = take(batch, np.append(some, np.full(places - len(some), some[0])))
                own.max_steps[len(some) :] = 0
                results = jax.device_get(_optimise_batch(_padded(own)))
            else:
                some = waiting[:1]
                results = self._in_numpy(jax.tree.map(itemgetter(some[0]), batch))
                results = [np.asarray(result)[None] for result in results]
            found[0][some] = results[0][: len(some), :size]
            found[1][some], found[2][some] = results[1][: len(some)], results[2][: len(some)]
            waiting = waiting[len(some) :]
        return found[0].T, *found[1:]

    def _in_numpy(self, given: smo.Subproblem) -> tuple[np.ndarray, ...]:
        limit = min(int(given.max_steps), self.numpy_steps)
        found = smo.optimise(self.operations, given._replace(tol=given.tol[()], max_steps=limit))
        self.numpy_steps -= found[1]
        return found


def padded_block(size: int) -> int:
    """The size at which a block of so many variables is compiled."""
    return power_of_two(max(size, _SMALLEST))


def _padded(given: smo.Subproblem) -> smo.Subproblem:
    size = padded_block(given.coef.shape[-1])
    vectors = jax.tree.map(lambda leaf: padded(leaf, size), given[1:-2])
    limits = given.tol, given.max_steps.astype(np.int32)
    return smo.Subproblem(padded(given.gram, size, size), *vectors, *limits)


# On JAX 0.10 the older code generator compiles the step sooner, and it then runs up to twice as fast.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_optimise_one = program(ONE_DEVICE.optimise, **_OPTIONS)
_optimise_batch = program(partial(lax.map, ONE_DEVICE.optimise), **_OPTIONS)


@dataclass(frozen=True)
class HostDriver:
    """Solves problems whose rows are `HostRows` and whose layout is a `HostLayout`."""

    cache_size: float
    deadline: float  # On the clock of `time.monotonic`. After it no more steps are taken.
    progress: Progress
    devices: Sequence[jax.Device] = ()  # That share the kernel's products.
    stores: bool = True  # Whether a problem of one block has its whole matrix computed.

    def solve(self, problem: Problem, init: np.ndarray, budget: Budget) -> Solution:
        """Solve one problem, or a batch of one-block problems, to a gap that holds in float64.

        Long problems of dense rows use float32 entries of K as far as those go. If the gap may
        then be past 2 × `tol`, Kβ is recomputed and the solver goes on in float64.
        """
        rows, compiled = problem.rows, lambda: problem.layout.compiled
        if problem.size <= BLOCK and self.stores:
            gram: Gram = stored_gram(rows, problem.live_rows)
        else:
            gram = HostGram(rows, rows.diagonal(), working_set_size(problem.size))
        state, used = start(problem, gram, init), gram
        if self._accelerates(gram):
            state = self._run(problem, gram, state, budget, until=compiled)
            if state.status == RUNNING:
                state, used = self._in_float32(problem, gram, state, budget)
        state = self._run(problem, self._in_float64(problem, gram, state), state, budget)

        for rechecks in range(_RECHECKS + 1):
            worst = gap_bound(problem, used, state, budget.tol)
            doubted = (state.status == Status.CONVERGED) & ~(worst <= 2 * budget.tol)
            again = doubted | (state.status == Status.OUT_OF_STEPS) & (rechecks == 0)
            if rechecks == _RECHECKS or not again.any() or time.monotonic() > self.deadline:
                break
            # A new start from the same coefficients computes Kβ from scratch.
            fresh, used = start(problem, gram, state.coef), gram
            status = np.where(again, fresh.status, state.status)
            state = fresh._replace(status=status, steps=state.steps, gap=state.gap)
            state = self._run(problem, self._in_float64(problem, gram, state), state, budget)
        status = np.where(doubted, np.int32(Status.OUT_OF_STEPS), state.status)
        solution = state.solution(problem)
        return solution._replace(status=status, gap=np.where(doubted, worst, state.gap))

    def _accelerates(self, gram: Gram) -> bool:
        """A short problem's products take NumPy less time than a call to a program takes."""
        least = BLOCK if self.devices else NUMPY_ROWS
        return isinstance(gram, HostGram) and gram.rows.dense and len(gram.rows) > least

    def _run(
        self,
        problem: Problem,
        gram: Gram,
        state: State,
        budget: Budget,
        until: Callable[[], bool] = lambda: False,
    ) -> State:
        cache = None
        while (state.status == RUNNING).any() and not until():
            if cache is None and isinstance(gram, HostGram):
                cache = gram.cache(self.cache_size)
            if time.monotonic() > self.deadline:
                budget = budget._replace(max_steps=0 * budget.max_steps)
            if isinstance(gram, HostGram) and problem.layout.compiled and gram.size == BLOCK:
                gram.size = working_set_size(problem.size, n_free=problem.free(state.coef).sum())
            before = state.steps
            state, cache = iterate(problem, gram, state, cache, budget)
            self.progress(int((state.steps - before).sum()), state.gap.max())
        return state

    def _in_float32(
        self, problem: Problem, gram: HostGram, state: State, budget: Budget
    ) -> tuple[State, Gram]:
        """Float32 is three times as quick. If it fails, the state comes back as it was given."""
        rough = replace(gram, rows=gram.rows.accelerated(np.float32, self.devices))
        # A problem that float32 makes wander must leave steps for float64.
        limit = np.minimum(budget.max_steps, default_max_steps(problem.size) // 10)
        found = self._run(problem, rough, state, budget._replace(max_steps=limit))
        return (state, gram) if failed(found.status) else (found, rough)

    def _in_float64(self, problem: Problem, gram: Gram, state: State) -> Gram:
        if self._accelerates(gram) and problem.layout.compiled and state.status == RUNNING:
            return replace(gram, rows=gram.rows.accelerated(np.float64, self.devices))
        return gram
