"""Coordinate descent, which goes first on wide sparse rows such as those of text.

With ½‖w‖² it runs on the rows' multipliers [1]_, and with ‖w‖₁ on the weights [2]_. Its points are
judged by the same duality gap as those of Newton's method, which takes over if they come slowly.

References
----------
.. [1] Hsieh, Chang, Lin, Keerthi and Sundararajan (2008). A dual coordinate descent method for
   large-scale linear SVM. International Conference on Machine Learning.
.. [2] Yuan, Chang, Hsieh and Lin (2010). A comparison of optimization methods and software for
   large-scale L1-regularized linear classification. JMLR 11, 3183-3234.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from jaxsvm.linear.newton import Iterate, LinearProblem
from jaxsvm.linear.sweeps import Chunks, Sweeps, Terms
from jaxsvm.linear.system import Hessian, column_squares, factors_at_once
from jaxsvm.linear.terms import LOSSES, Loss, Margins
from jaxsvm.runtime.arrays import pieces

# The most entries that do not repay compiling, without and with a kink in the objective.
_FEW_SMOOTH, _FEW_KINKED = 2**13, 2**10
_TALL = 4  # With this many rows for each column, Newton's method is quicker.
_SWEEPS = 8  # The sweeps between two checks of the gap, until a third of all so far is more.
_FIRST_L1_SWEEPS = 3  # With ‖w‖₁ the first check comes sooner, to drop the weights that stay 0.
_STEP_COST = 16  # What a step costs apart from its entries, counted in entries.
_CALL_ENTRIES = 2**19  # The entries that repay a compiled call.
_MOST_ENTRIES = 2**26  # The entries that are read between two checks, unless one sweep has more.
# About the passes over X in which Newton's method halves the gap, without and with any kink.
_SMOOTH_PASSES, _KINKED_PASSES = 50, 1000
_CHEAP_PASSES = 100  # The same with a kink, on a matrix on which its steps are cheap.
_INTERCEPT = 0.25  # The square of the intercept's feature, over the rows' mean squared length.
_STEP_CURVATURE = 0.6  # A step descends if it assumes over half of the highest possible curvature.
_SHRINKING = 0.1  # A variable at a bound is still visited if so small a change would free it.
# A Newton step follows those sweeps that change at most this share of the weights' signs.
_SETTLED = 0.3
_DAMPING, _RESIDUAL = 1e-6, 0.01  # That step's added curvature, and the share of the gradient left.
_HALVINGS = 8  # The lengths at which it is tried.
_TINY = np.finfo(float).tiny


class _Point(NamedTuple):
    """The arguments of `LinearProblem.with_gap`."""

    weights: np.ndarray
    scores: np.ndarray
    alpha: np.ndarray
    u: np.ndarray
    dual_weights: np.ndarray


class _Schedule:
    """The plan of which variables to visit between two checks of the gap, and when to give up."""

    def __init__(self, lengths: np.ndarray, goal: float, first: int, patience: int) -> None:
        self._lengths, self._goal, self._patience = lengths + _STEP_COST, goal, patience
        self._random, self._entries = np.random.default_rng(0), int(self._lengths.sum())
        self._done, self._next = 0, first
        self._halved, self._passes = np.inf, 0.0  # The gap when it last halved; the passes since.

    def orders(self, active: np.ndarray) -> list[np.ndarray]:
        """List the `active` variables for several sweeps, each in a new random order.

        Short sweeps are joined, so that each list repays a compiled call.
        """
        index = np.flatnonzero(active)
        entries = int(self._lengths[index].sum()) + 1
        sweeps = min(self._next, _MOST_ENTRIES // entries + 1)
        self._done += sweeps
        self._passes += 1 + sweeps * entries / self._entries
        orders = self._random.permuted(np.tile(index, (sweeps, 1)), axis=1)
        calls = min(pieces(sweeps * entries, _CALL_ENTRIES), sweeps)
        return [some.ravel() for some in np.array_split(orders, calls)]

    def goes_on(self, gap: float) -> bool:
        """Plan the next sweeps from the rate so far, and tell whether that rate is good enough."""
        self._next = max(self._done // 3, _SWEEPS)
        if self._goal < gap < 1 / 2:
            needed = self._done * math.log(self._goal / gap) / math.log(gap)
            self._next = min(self._next, math.ceil(1.5 * needed) + 1)
        if gap < self._halved / 2:
            self._halved, self._passes = gap, 0
        return self._passes <= self._patience


class CoordinateDescent:
    """The method for problems that share a penalty and a matrix.

    The columns past `features` hold ones.
    """

    def __init__(self, matrix: sparse.csr_array, features: int, l1: bool) -> None:
        self._matrix, self._features, self._l1 = matrix, features, l1
        self._newton_is_cheap = matrix.nnz <= _FEW_SMOOTH or factors_at_once(matrix)
        self._units = np.ones(matrix.shape[1])
        if l1:
            variables = self._columns = matrix.T.tocsr()
        else:
            own = matrix.data[matrix.indices < features]
            self._units[features:] = np.sqrt(_INTERCEPT * (own**2).sum() / matrix.shape[0])
            parts = matrix.data * self._units[matrix.indices], matrix.indices, matrix.indptr
            variables = sparse.csr_array(parts, matrix.shape)
        self._chunks, self._lengths = Chunks.of(variables), np.diff(variables.indptr)
        # With ‖w‖₁ each problem scales the entries in its own way first.
        self._squares = None if l1 else self._chunks.squares() + _TINY

    @classmethod
    def if_quicker(cls, matrix: sparse.csr_array, features: int, l1: bool) -> Self | None:
        """Set up the method, unless the rows are so few or so narrow that Newton's is quicker."""
        wide = _TALL * matrix.shape[1] > matrix.shape[0]
        return cls(matrix, features, l1) if wide and matrix.nnz > _FEW_KINKED else None

    def suits(self, loss: Loss) -> bool:
        """Tell whether the method converges under this loss, and sooner than Newton's.

        Single weights can move only under a smooth loss. Newton's method needs just a few steps if
        the whole objective is smooth, so it keeps those problems while its steps are cheap.
        """
        if self._l1:
            return loss == LOSSES["squared_hinge"]
        return not (loss.squared and self._newton_is_cheap)

    def iterates(self, problem: LinearProblem, tol: float) -> Iterator[Iterate]:
        """Yield this method's points for as long as the gap falls quickly, and then Newton's."""
        # With dual steps, the objective's excess is nearly the whole gap, where other methods
        # leave far less. A lower goal makes up for that with a few more sweeps.
        goal, method = (tol, self._on_weights) if self._l1 else (tol / 20, self._on_multipliers)
        loss = problem.loss
        assert isinstance(loss, Margins)
        smooth = loss.loss.squared and not self._l1
        first = _FIRST_L1_SWEEPS if self._l1 else _SWEEPS
        kinked = _CHEAP_PASSES if self._newton_is_cheap else _KINKED_PASSES
        schedule = _Schedule(self._lengths, goal, first, _SMOOTH_PASSES if smooth else kinked)
        for point in method(problem, loss, schedule):
            found = problem.with_gap(*point, goal)
            if math.isnan(found.gap):
                raise FloatingPointError("Coordinate descent overflowed.")
            if not schedule.goes_on(found.gap):
                break
            if not goal < found.gap <= tol:
                yield found
        yield (found := problem.with_gap(*point, tol))
        yield from problem.iterates(tol, found)

    def _on_multipliers(
        self, problem: LinearProblem, loss: Margins, schedule: _Schedule
    ) -> Iterator[_Point]:
        """Run dual coordinate descent. In the terms of `Sweeps`, x is cost · α and v is w.

        The intercept is a weight too, but its penalty is on the distance from its last value and
        not from 0. That is the method of multipliers on the constraint Σ cost · α = 0, whose
        multiplier is updated after each of `orders`.
        """
        costs, n, near = problem.costs[:, 0], self._features, _SHRINKING * loss.unit
        lower, upper = (costs * np.ravel(end) for end in loss.bounds)
        curvature = loss.loss.squared / (2 * costs.clip(_TINY))
        terms = Terms(loss.targets[:, 0], curvature, loss.epsilon, lower, upper, self._squares)
        sweeps, active = Sweeps(self._chunks, terms), np.ones(len(costs), bool)
        x, v = np.zeros(len(costs)), np.zeros(len(self._units))
        while True:
            for order in schedule.orders(active):
                v[n:] += self._units[n:] * x.sum()
                x, v = sweeps(order, x, v)
            weights, alpha = (self._units * v)[:, None], (x / costs.clip(_TINY))[:, None]
            scores = self._matrix @ weights
            yield _Point(weights, scores, alpha, weights[:n], problem.dual_weights(alpha))
            low, high = (loss.multipliers(scores + shift, alpha, near) for shift in (near, -near))
            active = (low < high)[:, 0] | (low != alpha)[:, 0]

    def _on_weights(
        self, problem: LinearProblem, loss: Margins, schedule: _Schedule
    ) -> Iterator[_Point]:
        """Run primal coordinate descent, where x is w and v is √(2 cost) · (margin − 1).

        Sweeps find the weights that are not 0, and Newton's method then finds their values.
        """
        roots, n = np.sqrt(2 * problem.costs[:, 0]), self._features
        chunks = self._chunks.scaled(factors := roots * loss.targets[:, 0])
        penalised = np.arange(len(self._units)) < n
        terms = Terms(0, 0, penalised, -np.inf, np.inf, _STEP_CURVATURE * chunks.squares() + _TINY)
        sweeps, x, v = Sweeps(chunks, terms, cap=0.0), np.zeros(len(penalised)), -roots
        active, signs = np.ones(len(x), bool), np.zeros(len(x))
        while True:
            x, v = sweeps(np.concatenate(schedule.orders(active)), x, v)
            signs, before = np.sign(x), signs
            if np.count_nonzero(signs != before) <= _SETTLED * np.count_nonzero(x):
                support = np.flatnonzero((x != 0) | ~penalised)
                columns = (self._columns[support] * factors).T.tocsr()
                x[support], v = _newton_on_support(columns, x[support], v, penalised[support])
            scores = self._matrix @ (weights := x[:, None])
            dual_weights = problem.dual_weights(alpha := loss.multipliers(scores, scores, 0))
            yield _Point(weights, scores, alpha, np.sign(weights[:n]), dual_weights)
            active = (x != 0) | (abs(dual_weights[:, 0]) > 1 - _SHRINKING) | ~penalised


def _newton_on_support(
    A: sparse.csr_array, x: np.ndarray, v: np.ndarray, penalised: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Take a Newton step on Σ penalised · |x| + ½ ‖min(v, 0)‖², where v moves by A times x's move.

    While no weight changes its sign, the penalty is linear. A weight that would change it stops at
    0. Such a step removes the slow zigzag of single weights along columns that are much alike.
    """

    def objective(x: np.ndarray, v: np.ndarray) -> float:
        return abs(x) @ penalised + (v.clip(max=0) ** 2).sum() / 2

    signs, rows = np.sign(x) * penalised, A[v < 0]
    ones, gradient = np.ones((rows.shape[0], 1)), signs + rows.T @ v[v < 0]
    damping = _DAMPING * column_squares(A, np.ones((len(v), 1)))
    hessian = Hessian(rows, ones, np.asarray, damping, None)
    step = hessian.solve(-gradient[:, None], _RESIDUAL)[:, 0]
    for length in 0.5 ** np.arange(_HALVINGS):
        moved = np.where(signs * (x + length * step) < 0, 0, x + length * step)
        if objective(moved, shifted := v + A @ (moved - x)) < objective(x, v):
            return moved, shifted
    return x, v
