"""The hypergradient of a machine that the host has solved, by the adjoint method [1]_.

It is the transpose of the rule in `dual/derivative.py`, in NumPy, so that it compiles nothing for
a new size. A loss's gradient b in the free coefficients, and c in the multipliers, go through

    [H_FF  1] [u]   [b]
    [1ᵀ    0] [v] = [c]

Then u is the loss's gradient in the QP's linear term, v that in its totals, and −u βᵀ that in K.

References
----------
.. [1] Keerthi, Sindhwani and Chapelle (2007). An efficient method for gradient-based adaptation of
   hyperparameters in SVM models. Advances in Neural Information Processing Systems 19.
"""

from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import NamedTuple, Self

import jax
import numpy as np
from scipy import sparse

from jaxsvm.dual.host import HostDriver, HostLayout
from jaxsvm.dual.problem import Budget, Problem
from jaxsvm.gram.evaluation import HostRows, OnHost, unpadded
from jaxsvm.gram.gradients import added, gram_with_pullback
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.capture import as_captured
from jaxsvm.kernels.matrix import Matrix, dense
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.machines.dual import DualMachine
from jaxsvm.machines.expansion import like_own_rows
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.outliers import Ball
from jaxsvm.machines.pairs import OneAgainstOne, class_pairs
from jaxsvm.machines.svc import NuClassifier
from jaxsvm.runtime.workers import on_all_cores, stop_if_abandoned

_TILE = 512  # The rows and the columns of K that are differentiated at once.
_FACTORED = 3072  # The most free variables whose system is factored. SMO solves a larger one.
_RIDGE = 1e-10  # Beside the entries of K. It makes the system regular where rows repeat.
_RESIDUAL, _STEPS = 1e-3, 100  # The share of b that SMO may leave, and its steps for each variable.
_EPS = np.finfo(float).eps


class Hypergradient(NamedTuple):
    """A loss's gradient in what a machine depends on. C moves as all the weights together do."""

    kernel: Kernel  # It is 0 unless it was asked for.
    log_weights: np.ndarray  # In the logarithm of each training row's weight.
    log_nu: float
    epsilon: float
    # For a user's programme, the change in the loss between two problems near its own.
    in_problem: Callable[[Problem, Problem], float]


class _Variables(NamedTuple):
    """Those that are not 0, or may leave 0, of one machine or of every pair's."""

    place: np.ndarray  # In the solution.
    row: np.ndarray
    machine: np.ndarray
    group: np.ndarray
    coef: np.ndarray
    anchors: np.ndarray
    diagonal: np.ndarray

    @classmethod
    def of(cls, fitted: Machine | OneAgainstOne) -> Self:
        if isinstance(fitted, OneAgainstOne):
            solution, n = fitted.binaries.solution, len(fitted.labels)
            place = np.flatnonzero(solution.involved)
            (rival, row), machine = np.divmod(place, n), fitted._pair_numbers().ravel()[place]
            group = (rival >= fitted.labels[row]) * (fitted.binaries.n_groups - 1)
            diagonal = 0.0 * place
        else:
            solution, problem = fitted.solution, fitted.problem
            place = np.flatnonzero(solution.involved)
            row, machine = place if problem.row_map is None else problem.row_map[place], 0 * place
            group = machine if problem.group is None else problem.group[place]
            diagonal = 0.0 * place if problem.diagonal is None else problem.diagonal[place]
        values = solution.coef.ravel()[place], solution.anchors.ravel()[place]
        return cls(place, row, machine, group, *values, diagonal)

    def by_row(self, values: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
        """A (rows, machines) matrix of the values."""
        used = values != 0
        return sparse.csr_array((values[used], (self.row[used], self.machine[used])), shape)


def hypergradient(
    fitted: Machine | OneAgainstOne,
    X: Matrix,
    values: np.ndarray,
    by_values: np.ndarray,
    *,
    in_kernel: bool,
    cache_size: float,
    by_multipliers: np.ndarray | float = 0,
) -> Hypergradient:
    """From a loss's gradient in the machine's `values` on X, which have a column for each pair.

    The loss may also read the multipliers themselves.
    """
    binary = fitted.binaries if isinstance(fitted, OneAgainstOne) else fitted
    kernel, old, new = as_captured(fitted.kernel), unpadded(fitted.rows), like_own_rows(fitted, X)
    rows, new_rows = HostRows.of(kernel, old), HostRows.of(kernel, new)
    own, pinned = _Variables.of(fitted), np.atleast_2d(binary.solution.pinned)
    shape, is_ball = (len(rows), len(pinned)), isinstance(binary, Ball)

    # Each f is (Σ β k + the mean multiplier) / unit. A ball's is twice that, less k(x, x).
    values, by_values = (array.reshape(len(array), -1) for array in (values, by_values))
    by_sums = by_values * (1 + is_ball) / binary.unit
    by_multipliers = (
        by_multipliers + np.ones(pinned.shape) / pinned.shape[1] * by_sums.sum(0)[:, None]
    )
    if isinstance(binary, NuClassifier):
        by_multipliers -= np.outer((by_sums * values).sum(0), [0.5, -0.5])

    u, v = _adjoints(own, rows, new_rows, pinned, by_sums, by_multipliers, cache_size)

    coef = own.by_row(own.coef, shape)
    parts = (new, new_rows, sparse.csr_array(by_sums)), (old, rows, own.by_row(-u, shape))
    found = [_through_gram(*part, old, rows, coef, kernel if in_kernel else None) for part in parts]
    gradients = [gradient for _, tiles in found for gradient in tiles]
    # A bounded coefficient moves with its weight. For a free one these terms cancel.
    own_v = v[own.machine, own.group] if v.size else np.zeros(len(u))
    by_totals = own_v * own.coef
    log_weights = found[0][0] + found[1][0] - np.bincount(own.row, by_totals, len(rows))
    log_nu = np.bincount(own.machine, by_totals, len(v))
    if isinstance(binary, Ball):
        # Its linear term is total · k(row, row) / 2, and its unit is that total too.
        anchored = np.unique(own.row[own.anchors])
        by_own = np.bincount(own.row, u, len(rows)) * binary.unit / 2
        log_nu += by_own[anchored] @ rows.diagonal()[anchored]
        log_nu -= by_values[:, 0] @ (values[:, 0] + _own_similarities(binary, new_rows))
        if in_kernel and not holds_precomputed(kernel):
            gradients += _through_diagonal(kernel, old[anchored], by_own[anchored])
            gradients += _through_diagonal(kernel, new, -by_values[:, 0])

    def in_problem(before: Problem, after: Problem) -> float:
        solved = binary.problem.take(own.place)
        bounded, at_upper = ~solved.free(own.coef), own.coef == solved.upper
        at_bound = rows[own.row[bounded]]
        by_bound = at_bound.sums(new_rows, by_sums[:, 0]) - (own.diagonal * u + own_v)[bounded]
        by_bound -= at_bound.sums(rows[own.row[own.anchors]], u[own.anchors])

        def level(problem: Problem) -> np.ndarray:
            part = problem.take(own.place)
            linear = part.linear - (0 if part.diagonal is None else part.diagonal * own.coef)
            return np.r_[linear, np.where(at_upper, part.upper, part.lower)[bounded], part.totals]

        return np.r_[u, by_bound, v[0]] @ (level(after) - level(before))

    return Hypergradient(
        reduce(added, gradients, jax.tree.map(np.zeros_like, kernel)),
        log_weights + _through_totals(fitted, log_nu),
        log_nu.sum(),
        # A regression's variables alternate between y − ε and y + ε.
        u @ (2 * (own.place % 2) - 1),
        in_problem,
    )


def _adjoints(
    own: _Variables,
    rows: HostRows,
    new_rows: HostRows,
    pinned: np.ndarray,
    by_sums: np.ndarray,
    by_multipliers: np.ndarray,
    cache_size: float,
) -> tuple[np.ndarray, np.ndarray]:
    """u for each variable, and v for each machine and group."""
    anchors = np.flatnonzero(own.anchors)
    anchors = anchors[own.machine[anchors].argsort(kind="stable")]
    anchored, places = np.unique(own.row[anchors], return_inverse=True)
    rows, weights = rows[anchored], sparse.csc_array(by_sums.T)
    by_coef = np.zeros((len(pinned), len(rows)))
    for a, b, block in new_rows.blocks(rows):
        by_coef[:, b] += weights[:, a] @ block
    # Pairs share their rows, and one large matrix is quicker than many small ones.
    whole = rows.gram(rows) if len(rows) <= _FACTORED else None
    u, v = np.zeros(len(own.row)), np.zeros(pinned.shape)
    ends = own.machine[anchors].searchsorted(range(len(pinned) + 1))
    for k, (first, last) in enumerate(pairwise(ends)):
        variables, index = anchors[first:last], places[first:last]
        group, b, c = own.group[variables], by_coef[k, index], by_multipliers[k]
        free = pinned[k, group] if pinned.size else np.ones(len(group), bool)
        if not free.all():
            # With no free variable, a group's multiplier is the mean over the ends of an interval.
            u[variables] = np.where(free, 0, c[group] / np.bincount(group)[group])
            b = b - rows[index].sums(rows[index], u[variables])
        members = np.flatnonzero(pinned[k])[:, None] == group[free]
        index, sides = index[free], (own.diagonal[variables[free]], members, b[free], c[pinned[k]])
        if len(index) > _FACTORED:
            u[variables[free]], v[k, pinned[k]] = _by_smo(rows[index], *sides, cache_size)
        elif len(index):
            gram = rows[index].square() if whole is None else whole[index[:, None], index]
            u[variables[free]], v[k, pinned[k]] = _factored(gram, *sides)
    return u, v


def _factored(
    gram: np.ndarray, diagonal: np.ndarray, members: np.ndarray, b: np.ndarray, c: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    n, index = len(b), np.arange(len(b))
    size, system = abs(gram.trace()) / n, np.zeros((n + len(c),) * 2)
    system[:n, :n] = gram
    system[index, index] += _RIDGE * abs(size - gram.sum() / n**2) + n * _EPS * (size or 1)
    system[index, index] += diagonal
    system[n:, :n], system[:n, n:] = members, members.T
    solved = np.linalg.solve(system, np.append(b, c))
    return solved[:n], solved[n:]


def _by_smo(
    rows: HostRows,
    diagonal: np.ndarray,
    members: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    cache_size: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The system states the optimum of our QP with infinite bounds."""
    box = np.full(len(b), -np.inf), np.full(len(b), np.inf), c, diagonal if diagonal.any() else None
    group = members.argmax(0) if len(members) > 1 else None
    problem = Problem(OnHost(rows.kernel), rows, b, *box, group=group, layout=HostLayout())
    driver = HostDriver(cache_size, np.inf, lambda *_: stop_if_abandoned())
    budget = Budget(np.float64(_RESIDUAL * abs(b).max()), np.int32(_STEPS * len(b)))
    return driver.solve(problem, np.zeros(len(b)), budget)[:2]


def _through_gram(
    X: Matrix,
    prepared: HostRows,
    by_sums: sparse.csr_array,
    old: Matrix,
    old_prepared: HostRows,
    coef: sparse.csr_array,
    kernel: Kernel | None,
) -> tuple[np.ndarray, list[Kernel]]:
    """From a gradient in K(X, old) @ coef, those in each old row's log coef and in the kernel."""
    used, support = (np.flatnonzero(np.diff(matrix.indptr)) for matrix in (by_sums, coef))

    def of_tile(tile: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, Kernel | None]:
        stop_if_abandoned()
        a, b = tile
        by_gram = by_sums[a] @ dense(coef[b]).T
        if kernel is None:
            return np.einsum("ij,ij->j", by_gram, prepared[a].gram(old_prepared[b])), None
        A, B = (X[a][:, b], old[b][:, b]) if holds_precomputed(kernel) else (X[a], old[b])
        gram, pull = gram_with_pullback(kernel, A, B)
        return np.einsum("ij,ij->j", by_gram, gram), pull(by_gram)

    tiles = [(a, b) for a in _pieces(used) for b in _pieces(support)]
    total, gradients = np.zeros(len(old_prepared)), []
    for (_, b), (sums, gradient) in zip(tiles, on_all_cores(of_tile, tiles), strict=True):
        total[b] += sums
        gradients += [] if gradient is None else [gradient]
    return total, gradients


def _through_diagonal(kernel: Kernel, X: Matrix, by_diagonal: np.ndarray) -> list[Kernel]:
    parts = _pieces(np.arange(len(by_diagonal)))
    return [gram_with_pullback(kernel, X[a], X[a])[1](np.diag(by_diagonal[a])) for a in parts]


def _through_totals(fitted: Machine | OneAgainstOne, log_totals: np.ndarray) -> np.ndarray:
    """Each machine's totals are in proportion to the sum of its rows' weights.

    A user's may not be, and its parameters go through `in_problem` instead.
    """
    if not log_totals.any() or type(fitted) is DualMachine:
        return np.zeros(1)
    if isinstance(fitted, Machine):
        weights = fitted.problem.by_row(fitted.problem.upper - fitted.problem.lower)
        return log_totals * weights / weights.sum()
    k, sides = fitted.n_classes, class_pairs(fitted.n_classes)
    by_class = np.bincount(fitted.labels, fitted.weights, k + 1)
    rates = np.nan_to_num(log_totals / sum(by_class[side] for side in sides))
    return fitted.weights * np.bincount(np.ravel(sides), np.tile(rates, 2), k + 1)[fitted.labels]


def _own_similarities(ball: Ball, rows: HostRows) -> np.ndarray:
    return ball.common_similarity if holds_precomputed(ball.kernel) else rows.diagonal()


def _pieces(index: np.ndarray) -> list[np.ndarray]:
    return [index[first : first + _TILE] for first in range(0, len(index), _TILE)]
