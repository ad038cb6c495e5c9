"""Coordinate descent, which goes first on wide sparse rows such as those of text.

With ½‖w‖² it runs on the rows' multipliers [1]_, and with ‖w‖₁ on the weights [2]_. Its points are
judged by the same duality gap as Newton's, which takes over if they improve too slowly.

References
----------
.. [1] Hsieh, Chang, Lin, Keerthi and Sundararajan (2008). A dual coordinate descent method for
   large-scale linear SVM. International Conference on Machine Learning.
.. [2] Yuan, Chang, Hsieh and Lin (2010). A comparison of optimization methods and software for
   large-scale L1-regularized linear classification. JMLR 11, 3183-3234.
"""

from collections.abc import Generator, Iterator
from functools import cached_property

import numpy as np
from scipy import sparse

from jaxsvm.primal.exact.newton import Iterate, LinearProblem
from jaxsvm.primal.exact.sweeps import Chunks, Sweeps, Terms
from jaxsvm.primal.exact.terms import Margins, Ridge
from jaxsvm.runtime.workers import stop_if_abandoned

_FIRST_SWEEPS = 4  # Between two checks of the gap. Later there are a third as many as so far.
_MOST_ENTRIES = 2**26  # That the sweeps of one call read, so that Ctrl-C is soon heard.
_PATIENCE = 400  # Sweeps in which the gap must halve. A few Newton steps cost as much.
_INTERCEPT = 0.25  # The square of its column's entries, over the mean square of a row's length.
_BEND = 0.6  # A step descends if it assumes over half of the most curvature that there can be.
_NEAR = 0.1


class CoordinateDescent:
    """For problems that share a sparse matrix, whose columns past `features` hold ones."""

    def __init__(self, matrix: sparse.csr_array, features: int) -> None:
        self._matrix, self._features = matrix, features

    def iterates(self, problem: LinearProblem, tol: float) -> Generator[Iterate, None, Iterate | None]:
        """Better and better points, for as long as they come quickly. It returns the last."""
        loss = problem.loss
        if not isinstance(loss, Margins):
            return None
        if isinstance(problem.penalty, Ridge):
            points = self._on_multipliers(problem, loss, tol)
        elif loss.loss.squared and not loss.loss.regression:
            points = self._on_weights(problem, loss, tol)
        else:
            return None
        mark, marked = np.inf, 0
        for entries, found in points:
            yield found
            if found.gap < mark / 2:
                mark, marked = found.gap, entries
            elif entries - marked > _PATIENCE * self._matrix.nnz:
                break
        return found

    def _on_multipliers(
        self, problem: LinearProblem, loss: Margins, tol: float
    ) -> Iterator[tuple[int, Iterate]]:
        """The variables are cost · α, and v is w.

        The intercept is a weight too, but it is charged for leaving its last value and not for
        leaving 0. That is the method of multipliers on Σ cost · α = 0.
        """
        costs, targets, (chunks, squares, units) = problem.costs[:, 0], loss.targets[:, 0], self._rows
        lower, upper = (costs * np.ravel(end) for end in loss.bounds)
        terms = Terms(targets, loss.loss.squared / (2 * costs), loss.epsilon, lower, upper, squares)
        sweeps, schedule = Sweeps(chunks, terms), _Schedule(np.diff(self._matrix.indptr))
        x, v, active = np.zeros(len(costs)), np.zeros(len(units)), np.ones(len(costs), bool)
        while True:
            x, v = sweeps(schedule.order(active), x, v)
            weights, alpha = (units * v)[:, None], (x / costs)[:, None]
            scores, pull = self._matrix @ weights, problem.pull(alpha)
            yield schedule.entries, problem.assessed(weights, scores, alpha, weights, pull, tol)
            v[self._features :] += units[self._features :] * x.sum()
            # A row rests if α is at a bound or at 0 and a small change of its score would keep it.
            blur = _NEAR * loss.unit
            ends = (loss.multipliers(scores + shift, alpha, blur) for shift in (-blur, blur))
            active = np.logical_or(*(end != alpha for end in ends))[:, 0]

    def _on_weights(
        self, problem: LinearProblem, loss: Margins, tol: float
    ) -> Iterator[tuple[int, Iterate]]:
        """The variables are w, and v is each row's margin less 1, times √(2 cost)."""
        chunks, lengths = self._columns
        roots, penalised = np.sqrt(2 * problem.costs[:, 0]), np.arange(len(lengths)) < self._features
        chunks = chunks.scaled(roots * loss.targets[:, 0])
        terms = Terms(0, 0, 1.0 * penalised, -np.inf, np.inf, _BEND * chunks.squares() + np.finfo(float).tiny)
        sweeps, schedule = Sweeps(chunks, terms, cap=0.0), _Schedule(lengths)
        x, v, active = np.zeros(len(lengths)), -roots, np.ones(len(lengths), bool)
        while True:
            x, v = sweeps(schedule.order(active), x, v)
            weights = x[:, None]
            scores = self._matrix @ weights
            pull = problem.pull(alpha := loss.multipliers(scores, scores, 0))
            u = np.sign(weights[: self._features])
            yield schedule.entries, problem.assessed(weights, scores, alpha, u, pull, tol)
            active = (x != 0) | (abs(pull[:, 0]) > 1 - _NEAR) | ~penalised

    @cached_property
    def _rows(self) -> tuple[Chunks, np.ndarray, np.ndarray]:
        """With the column of ones scaled, their squared lengths, and the factor on each column."""
        X, n = self._matrix, self._features
        units, own = np.ones(X.shape[1]), X.data[X.indices < n]
        units[n:] = np.sqrt(_INTERCEPT * (own @ own) / X.shape[0])
        chunks = Chunks.of(X).scaled(units)
        return chunks, chunks.squares() + np.finfo(float).tiny, units

    @cached_property
    def _columns(self) -> tuple[Chunks, np.ndarray]:
        """And the number of entries in each."""
        transposed = self._matrix.T.tocsr()
        return Chunks.of(transposed), np.diff(transposed.indptr)


class _Schedule:
    """Which variables to visit between two checks. It counts the entries that they have."""

    def __init__(self, lengths: np.ndarray) -> None:
        self._lengths, self._random = lengths, np.random.default_rng(0)
        self._sweeps = self.entries = 0

    def order(self, active: np.ndarray) -> np.ndarray:
        """Several sweeps, each in a new order, which takes far fewer than one order would."""
        stop_if_abandoned()
        index = np.flatnonzero(active)
        entries = int(self._lengths[index].sum()) + 1
        sweeps = min(max(self._sweeps // 3, _FIRST_SWEEPS), _MOST_ENTRIES // entries + 1)
        self._sweeps, self.entries = self._sweeps + sweeps, self.entries + sweeps * entries
        return self._random.permuted(np.tile(index, (sweeps, 1)), axis=1).ravel()
