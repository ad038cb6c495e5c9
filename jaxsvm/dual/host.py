"""The driver of the estimators: the solver as a Python loop over NumPy arrays.

A short problem goes to `short.py`, and a batch of long pairs of classes to `batches.py`. Any other
problem, and any that those two leave unfinished, goes to the decomposition method of
`algorithm.py`, which `direct.py` may finish if the loss is squared. Between two compiled calls the
driver can show progress, answer Ctrl-C and watch the clock. The programs that it calls have a few
shapes, whatever the number of rows.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxsvm.dual import batches, direct, short
from jaxsvm.dual.algorithm import RUNNING, State, iterate, start
from jaxsvm.dual.certificate import certified, rechecked
from jaxsvm.dual.gram import BLOCK, Gram, StoredGram
from jaxsvm.dual.layout import HostLayout
from jaxsvm.dual.newton import FeatureSpace
from jaxsvm.dual.problem import Budget, Problem, Solution, Status, default_max_steps, failed
from jaxsvm.dual.unfinished import usable_solution
from jaxsvm.gram.accelerated import accelerated
from jaxsvm.gram.cache import HostGram
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.gram.table import MOST_ROWS
from jaxsvm.runtime.forks import forked
from jaxsvm.runtime.hardware import cpu
from jaxsvm.runtime.workers import one_blas_thread

_SHORT_WORK = 2**29  # The most steps × variables of SMO in one call, so that Ctrl-C acts soon.
_FEW_UNSOLVED = 64  # Past the deadline, more problems of a batch than this stay as they are.
_RECHECKS = 2
_PROXIMAL_SOLVES = 3  # About the subproblems that Newton's method solves in feature space.

Progress = Callable[[int, float], None]  # It receives the number of new steps and the gap.
_Ending = tuple[State, np.ndarray]  # A certified state, and an error bound on each row's Kβ.


class Policy(NamedTuple):
    """How a fit runs. It is chosen once, before the fit starts."""

    compiles: bool = True  # Whether SMO is compiled. Otherwise NumPy takes the same steps.
    short_rows: int = MOST_ROWS  # The most rows of a problem that goes to `short.py`.
    numpy_rows: float = BLOCK  # With more dense rows, the decomposition method compiles K.

    @classmethod
    def of_process(cls) -> Self:
        """Choose the quickest methods that can run here. `short.py` needs JAX on a CPU."""
        if forked():
            return cls(compiles=False, short_rows=0, numpy_rows=np.inf)
        return cls() if cpu().platform == "cpu" else cls(short_rows=0)


@dataclass(frozen=True)
class HostDriver:
    """Solves problems whose rows are `HostRows` and whose layout is a `HostLayout`."""

    cache_size: float
    deadline: float  # On the clock of `time.monotonic`. After it no more steps are taken.
    progress: Progress
    policy: Policy = field(default_factory=Policy.of_process)
    devices: Sequence[jax.Device] = ()  # Those that share the kernel's products.
    stores: bool = True  # Whether a problem of one block has its whole matrix computed.
    keeps_weights: bool = False  # Whether the solver ends in feature space.
    shared_rows: HostRows | None = None  # All the rows that the problems of a batch have.

    def short_rows(self, rows: HostRows) -> int:
        """Tell how many such rows a short problem may have.

        With more rows, feature space or a dense K that is compiled in float32 is quicker.
        """
        most = BLOCK if self.keeps_weights else 2 * BLOCK if rows.dense else MOST_ROWS
        return min(self.policy.short_rows, most) * self.stores

    @np.errstate(all="ignore")
    @one_blas_thread()
    def solve(self, problem: Problem, init: np.ndarray, budget: Budget) -> Solution:
        """Solve one problem, or a batch, to a gap that holds in float64."""
        problem = replace(problem, layout=HostLayout(self.policy.compiles))
        # Finding a feasible start would take a tenth of a small fit.
        moves = (
            init.any() or problem.totals.any() or ((problem.lower > 0) | (problem.upper < 0)).any()
        )
        state = start(problem, None, init if moves else None)
        limits = self._for_smo(problem, state, budget), self.deadline, self.progress
        is_short = len(problem.rows) <= self.short_rows(problem.rows)
        if init.ndim > 1 and self.shared_rows is None:
            state, error = batches.solve(problem, state, *limits)
        elif is_short and (packing := short.Packing.of(problem, self.shared_rows)):
            state, error = short.solve(problem, packing, state, *limits)
        else:
            return self._decomposed(problem, state, budget)
        if init.ndim == 1:
            return self._finished(problem, state, error, budget)
        found = state.solution(problem)
        if self.keeps_weights:
            weights = [own @ problem.rows[:, k].features() for k, own in enumerate(found.coef.T)]
            found = found._replace(weights=np.transpose(weights))
        for k in (unsolved := np.flatnonzero(found.status != Status.CONVERGED)):
            if len(unsolved) > _FEW_UNSOLVED and time.monotonic() > self.deadline:
                break
            arrays = problem.with_rows(None, None), state, error, budget[:2]
            own, ending, bound, (tol, max_steps) = jax.tree.map(itemgetter((..., k)), arrays)
            own = own.with_rows(problem.kernel, problem.rows[:, k])
            alone = self._finished(own, ending, bound, Budget(tol, max_steps))
            for whole, part in zip(*map(jax.tree.leaves, (found, alone)), strict=True):
                whole[..., k] = part
        return found

    def _for_smo(self, problem: Problem, state: State, budget: Budget) -> Budget:
        """Give SMO on all variables about as long as Newton's method would take to finish."""
        n_free = problem.rows.width if self.keeps_weights else problem.size // 4
        steps = problem.layout.backend.newton_cost(problem.size, n_free)
        steps *= _PROXIMAL_SOLVES if self.keeps_weights else 1
        return budget.limited(min(steps, _SHORT_WORK // problem.size) * (state.status == RUNNING))

    def _finished(
        self, problem: Problem, state: State, error: np.ndarray, budget: Budget
    ) -> Solution:
        """Finish a short problem that SMO has left unsolved, if steps and time remain."""
        spent = state.steps >= budget.max_steps or time.monotonic() > self.deadline
        if state.status != Status.CONVERGED and not (spent and np.isfinite(state.gap)):
            return self._decomposed(problem, state, budget)
        found = usable_solution(problem, state, error, budget)
        if not self.keeps_weights:
            return found
        return found._replace(weights=problem.by_row(found.coef) @ problem.rows.features())

    def _decomposed(self, problem: Problem, begun: State, budget: Budget) -> Solution:
        """Run the decomposition method from the coefficients of an earlier state."""
        method = self._in_feature_space if self.keeps_weights else self._with_kernel
        budget = budget._replace(max_steps=budget.max_steps - begun.steps)
        found = usable_solution(problem, *method(problem, begun, budget), budget)
        return found._replace(steps=found.steps + begun.steps)

    def _with_kernel(self, problem: Problem, begun: State, budget: Budget) -> _Ending:
        """Solve with K. A long problem of dense rows first uses float32 entries.

        If the gap may then be past 2 × `tol`, Kβ is recomputed and the solver goes on in float64.
        """
        # A problem on which SMO has already stalled is too badly conditioned for float32.
        gram, init = self._gram(problem, np.float64 if begun.steps else np.float32), begun.coef
        budget = budget._replace(restarts=bool(init[problem.free(init)].any()))
        narrow = gram.rounding > np.finfo(float).eps
        # If float32 stalls the solver, steps must remain for float64.
        first = budget.limited(default_max_steps(problem.size) // 10) if narrow else budget
        state = start(problem, gram, init)
        if isinstance(gram, StoredGram):
            state = state._replace(stalled=begun.steps)

        def is_due(state: State) -> bool:
            possible = isinstance(gram, HostGram) and state.steps < budget.max_steps
            return bool(possible) and direct.is_due(problem, state, self.cache_size)

        state = self._run(problem, gram, state, first, until=is_due)
        if state.status == RUNNING:
            # Ending without more steps brings the shrunk rows' Kβ up to date.
            state = self._run(problem, gram, state, budget.limited(0))
            if state.status == Status.OUT_OF_STEPS:
                rows = self._rows(problem, np.float64)
                state = direct.solve(problem, rows, state, budget.tol, self.deadline)
        if narrow and failed(state.status):
            gram = self._gram(problem, np.float64)
            state = self._run(problem, gram, start(problem, gram, init), budget)

        for rechecks in range(_RECHECKS + 1):
            again = state.status == Status.CONVERGED or rechecks == 0
            state, error = rechecked(problem, gram, state, budget.tol)
            again &= state.status == Status.OUT_OF_STEPS and rechecks < _RECHECKS
            if not again or time.monotonic() > self.deadline:
                break
            # A new start from the same coefficients computes Kβ from scratch.
            gram = self._gram(problem, np.float64)
            fresh = start(problem, gram, state.coef)._replace(steps=state.steps)
            state = self._run(problem, gram, fresh, budget)
        return state, error

    def _in_feature_space(self, problem: Problem, begun: State, budget: Budget) -> _Ending:
        """Solve with the features of a linear kernel, by proximal steps on all variables."""
        space = FeatureSpace.of(problem, problem.rows.features())
        state = self._run(problem, space, start(problem, space, begun.coef), budget)
        error = space.noise(state.primal.weights)
        return certified(problem, state, error, budget.tol), error

    def _rows(self, problem: Problem, dtype: DTypeLike) -> HostRows:
        """Return rows that give K in this dtype if it is compiled, and otherwise in float64."""
        compiles = len(problem.rows) > self.policy.numpy_rows
        return accelerated(problem.rows, dtype, self.devices) if compiles else problem.rows

    def _gram(self, problem: Problem, dtype: DTypeLike) -> Gram:
        """Give access to the K of `_rows`."""
        rows = self._rows(problem, dtype)
        if problem.size <= BLOCK and self.stores:
            matrix = rows.gram(rows)
            return StoredGram(matrix, matrix.diagonal().copy())
        return HostGram.of(rows, problem.rows.diagonal(), BLOCK, self.cache_size)

    def _run(
        self,
        problem: Problem,
        gram: Gram,
        state: State,
        budget: Budget,
        until: Callable[[State], bool] = lambda state: False,
    ) -> State:
        """Iterate to the end, or return a running state as soon as `until` holds for it."""
        while state.status == RUNNING and not until(state):
            if time.monotonic() > self.deadline:
                budget = budget.limited(0)
            # Working sets that lack many of the free variables undo each other's progress.
            if isinstance(gram, HostGram) and problem.free(state.coef).sum() > 1.25 * BLOCK:
                gram.size = 2 * BLOCK
            before, cold = state.steps, not state.coef.any()
            state, _ = iterate(problem, gram, state, None, budget)
            if cold and isinstance(gram, HostGram) and gram.cache:
                gram.cache.expect(np.count_nonzero(state.coef) / gram.size, self.deadline)
            self.progress(int(state.steps - before), state.gap)
        return state
