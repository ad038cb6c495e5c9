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
from functools import partial
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxsvm.linear.newton import Iterate, LinearProblem
from jaxsvm.linear.system import factors_at_once
from jaxsvm.linear.terms import LOSSES, Margins
from jaxsvm.runtime.arrays import Values, aligned_empty, power_of_two
from jaxsvm.runtime.compiling import native_loop, program
from jaxsvm.runtime.hardware import cpu
from jaxsvm.runtime.workers import stop_if_abandoned

_FEW_ENTRIES = 2**13  # A matrix with no more entries does not repay compiling.
_TALL = 4  # With this many rows for each column, Newton's method is quicker.
_FIRST_SWEEPS = 8  # The sweeps between two checks of the gap, until a third of all so far is more.
_STEP_COST = 16  # What a step costs apart from its entries, counted in entries.
_MOST_ENTRIES = 2**26  # The entries that are read between two checks, unless one sweep has more.
# About the passes over X in which Newton's method halves the gap, without and with any kink.
_SMOOTH_PASSES, _KINKED_PASSES = 50, 1000
_INTERCEPT = 0.25  # The square of the intercept's feature, over the rows' mean squared length.
_STEP_CURVATURE = 0.6  # A step descends if it assumes over half of the highest possible curvature.
_SHRINKING = 0.1  # A variable at a bound is still visited if so small a change would free it.
_TINY = np.finfo(float).tiny
_WIDTH = 8  # The entries in a chunk.
_STEPS = 2**17  # The most steps in one compiled call.
_LEAST = 2**15  # The least length of an array. All are powers of two, since each compiles anew.


class _Point(NamedTuple):
    """The arguments of `LinearProblem.with_gap`."""

    weights: np.ndarray
    scores: np.ndarray
    alpha: np.ndarray
    u: np.ndarray
    dual_weights: np.ndarray


class _Schedule:
    """The plan of which variables to visit between two checks of the gap, and when to give up."""

    def __init__(self, lengths: np.ndarray, goal: float, patience: int) -> None:
        self._lengths, self._goal, self._patience = lengths + _STEP_COST, goal, patience
        self._random, self._entries = np.random.default_rng(0), int(self._lengths.sum())
        self._done, self._next = 0, _FIRST_SWEEPS
        self._halved, self._passes = np.inf, 0.0  # The gap when it last halved; the passes since.

    def order(self, active: np.ndarray) -> np.ndarray:
        """List the `active` variables for several sweeps, each in a new random order."""
        index = np.flatnonzero(active)
        entries = int(self._lengths[index].sum()) + 1
        sweeps = min(self._next, _MOST_ENTRIES // entries + 1)
        self._done += sweeps
        self._passes += 1 + sweeps * entries / self._entries
        return self._random.permuted(np.tile(index, (sweeps, 1)), axis=1).ravel()

    def goes_on(self, gap: float) -> bool:
        """Plan the next sweeps from the rate so far, and tell whether that rate is good enough."""
        self._next = max(self._done // 3, _FIRST_SWEEPS)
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
        self._units = np.ones(matrix.shape[1])
        if l1:
            variables = matrix.T.tocsr()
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
        wide = _TALL * matrix.shape[1] > matrix.shape[0] and not factors_at_once(matrix)
        return cls(matrix, features, l1) if wide and matrix.nnz > _FEW_ENTRIES else None

    def suits(self, problem: LinearProblem) -> bool:
        """Tell whether the method converges. Single weights can move only under a smooth loss."""
        loss = problem.loss
        return isinstance(loss, Margins) and (not self._l1 or loss.loss == LOSSES["squared_hinge"])

    def iterates(self, problem: LinearProblem, tol: float) -> Iterator[Iterate]:
        """Yield this method's points for as long as the gap falls quickly, and then Newton's."""
        # With dual steps, the objective's excess is nearly the whole gap, where other methods
        # leave far less. A lower goal makes up for that with a few more sweeps.
        goal, method = (tol, self._on_weights) if self._l1 else (tol / 20, self._on_multipliers)
        loss = problem.loss
        assert isinstance(loss, Margins)
        smooth = loss.loss.squared and not self._l1
        schedule = _Schedule(self._lengths, goal, _SMOOTH_PASSES if smooth else _KINKED_PASSES)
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
        not from 0. That is the method of multipliers on the constraint Σ cost · α = 0.
        """
        costs, n, near = problem.costs[:, 0], self._features, _SHRINKING * loss.unit
        lower, upper = (costs * np.ravel(end) for end in loss.bounds)
        curvature = loss.loss.squared / (2 * costs.clip(_TINY))
        terms = Terms(loss.targets[:, 0], curvature, loss.epsilon, lower, upper, self._squares)
        sweeps, active = Sweeps(self._chunks, terms), np.ones(len(costs), bool)
        x, v = np.zeros(len(costs)), np.zeros(len(self._units))
        while True:
            x, v = sweeps(schedule.order(active), x, v)
            weights, alpha = (self._units * v)[:, None], (x / costs.clip(_TINY))[:, None]
            scores = self._matrix @ weights
            yield _Point(weights, scores, alpha, weights[:n], problem.dual_weights(alpha))
            v[n:] += self._units[n:] * x.sum()
            low, high = (loss.multipliers(scores + shift, alpha, near) for shift in (near, -near))
            active = (low < high)[:, 0] | (low != alpha)[:, 0]

    def _on_weights(
        self, problem: LinearProblem, loss: Margins, schedule: _Schedule
    ) -> Iterator[_Point]:
        """Run primal coordinate descent, where x is w and v is √(2 cost) · (margin − 1)."""
        roots, n = np.sqrt(2 * problem.costs[:, 0]), self._features
        chunks = self._chunks.scaled(roots * loss.targets[:, 0])
        penalised = np.arange(len(self._units)) < n
        terms = Terms(0, 0, penalised, -np.inf, np.inf, _STEP_CURVATURE * chunks.squares() + _TINY)
        sweeps, x, v = Sweeps(chunks, terms, cap=0.0), np.zeros(len(penalised)), -roots
        active = np.ones(len(x), bool)
        while True:
            x, v = sweeps(schedule.order(active), x, v)
            scores = self._matrix @ (weights := x[:, None])
            dual_weights = problem.dual_weights(alpha := loss.multipliers(scores, scores, 0))
            yield _Point(weights, scores, alpha, np.sign(weights[:n]), dual_weights)
            active = (x != 0) | (abs(dual_weights[:, 0]) > 1 - _SHRINKING) | ~penalised


_Counted = tuple[Array, Array]  # A loop's counter, and the array that it works on.
_put = partial(lax.dynamic_update_index_in_dim, axis=0)


class Chunks(NamedTuple):
    """A sparse matrix whose rows are cut into chunks of one width, and padded with zeros.

    Its arrays are longer than they need be. The first and the last chunk belong to no row.
    """

    data: Values  # (chunks, width)
    places: Values  # (chunks, width) Numbers entry's column, plus the number of rows.
    row_of: Values  # (chunks,) The row of each chunk.
    first_of: Values  # (rows + 1,) The first chunk of each row.
    rows: int

    @classmethod
    def of(cls, A: sparse.csr_array) -> Self:
        lengths, n = np.diff(A.indptr), A.shape[0]
        counts = np.maximum(-(-lengths // _WIDTH), 1)
        starts = np.r_[1, counts].cumsum()
        index = np.arange(A.nnz) + np.repeat(_WIDTH * starts[:-1] - A.indptr[:-1], lengths)
        shape = _length(starts[-1] + 1), _WIDTH
        data, places = aligned_empty(shape, float), aligned_empty(shape, np.uint32)
        for array, values in (data, A.data), (places, A.indices + n):
            array[: starts[-1]] = 0
            array.ravel()[index] = values
        row_of = np.r_[n, np.arange(n).repeat(counts), n]
        return cls(
            data, places, _padded(row_of.astype(np.uint32)), _padded(starts.astype(np.uint32)), n
        )

    def scaled(self, factors: np.ndarray) -> Self:
        """Multiply each column by its factor."""
        data, used = aligned_empty(self.data.shape, float), slice(self.first_of[self.rows])
        by_entry = np.r_[np.zeros(self.rows), factors].take(self.places[used])
        np.multiply(self.data[used], by_entry, out=data[used])
        return self._replace(data=data)

    def squares(self) -> np.ndarray:
        """Compute the squared length of each row."""
        data = self.data[: self.first_of[self.rows]]
        return np.add.reduceat(np.einsum("ij,ij->i", data, data), self.first_of[: self.rows])


class Terms(NamedTuple):
    """A variable's own part of the objective: ½ curvature x² − linear x + kink |x|, in a box."""

    linear: Values
    curvature: Values
    kink: Values
    lower: Values
    upper: Values
    step_curvature: Values  # The curvature that a step assumes for the rest of the objective.


class Sweeps:
    """Steps that minimise ½ ‖min(v, cap)‖² plus each variable's `Terms`, where v = v₀ + Aᵀx."""

    def __init__(self, A: Chunks, terms: Terms, cap: float = np.inf) -> None:
        table = np.column_stack(np.broadcast_arrays(*terms))
        self._fixed = A, _padded(table), cap

    def __call__(self, order: np.ndarray, x: np.ndarray, v: np.ndarray) -> list[np.ndarray]:
        """Take a step on each variable of `order` in turn, and return the new x and v."""
        joined = _padded(np.r_[x, v])
        for first in range(0, len(order), _STEPS):
            stop_if_abandoned()
            some = order[first : first + _STEPS].astype(np.uint32)
            joined = np.asarray(_steps(*self._fixed, _padded(some, _STEPS), len(some), joined))
        return np.split(joined[: len(x) + len(v)].copy(), [len(x)])


def _length(needed: int, least: int = _LEAST) -> int:
    return power_of_two(max(needed, least))


def _padded(values: np.ndarray, least: int = _LEAST) -> np.ndarray:
    larger = aligned_empty((_length(len(values), least), *values.shape[1:]), values.dtype)
    larger[: len(values)] = values
    return larger


@partial(program, device=cpu)
def _steps(A: Chunks, table: Values, cap: float, order: Values, n: int, joined: Values) -> Array:
    """Take the first n steps of `order` on `joined`, which is x followed by v.

    XLA makes one function of these loops only if each has a few operations, or a single chain of
    them. That is why x and v share an array, and the inner loops find a row's ends by themselves.
    """

    def step(state: _Counted) -> _Counted:
        k, joined = state
        j = order[k]

        def gather(state: _Counted) -> _Counted:
            chunk, sums = state
            entries = joined.at[A.places[chunk]].get(mode="promise_in_bounds")
            return chunk + 1, sums + A.data[chunk] * jnp.minimum(entries, cap)

        first = A.first_of[j], jnp.zeros(_WIDTH)
        end, sums = lax.while_loop(lambda state: A.row_of[state[0]] == j, gather, first)
        own, old = Terms(*table[j]), joined[j]
        numerator = own.step_curvature * old + own.linear - sums.sum()
        numerator -= jnp.clip(numerator, -own.kink, own.kink)
        new = jnp.clip(numerator / (own.step_curvature + own.curvature), own.lower, own.upper)
        change = new - old

        def moves(state: _Counted) -> Array:
            return jnp.where(A.row_of[state[0] - 1] == j, change, 0) != 0

        def scatter(state: _Counted) -> _Counted:
            chunk, joined = state[0] - 1, _put(state[1], new, j)
            for place in np.arange(_WIDTH, dtype=np.uint32):
                i = A.places[chunk, place]
                joined = _put(joined, joined[i] + change * A.data[chunk, place], i)
            return chunk, joined

        return k + 1, lax.while_loop(moves, scatter, (end, joined))[1]

    return native_loop(lambda state: state[0] < n, step, (jnp.uint32(0), joined))[1]
