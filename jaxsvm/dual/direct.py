"""The direct method for the squared losses, whose QP is a linear system once the support is known.

Such a QP has a positive diagonal, and no bound but 0. Each step solves the system of the present
support by a Cholesky factorisation, and takes the next support from the signs of the residuals
[1]_. The least-squares SVM needs one step. SMO is quicker at a small C, but its steps grow with C,
so the host's driver comes here once SMO has spent a good part of what this method would.

References
----------
.. [1] Chapelle (2007). Training a support vector machine in the primal. Neural Computation 19(5),
   1155-1178.
"""

import time
from contextlib import suppress

import numpy as np
from scipy.linalg import cho_solve, lapack

from jaxsvm.dual.algorithm import RUNNING, State
from jaxsvm.dual.gram import BLOCK
from jaxsvm.dual.optimality import violations
from jaxsvm.dual.problem import Problem
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.runtime.workers import OutOfTime, in_shares

_PANEL = 256  # The columns that are factorised at a time.
_SUPPORTS = 24  # The most that are tried. Without a line search, the steps can cycle.
# The nanoseconds of a step of SMO, and of a multiplication with its addition on one core.
_STEP, _PRODUCT = 1500, 0.04


def is_due(problem: Problem, state: State, megabytes: float) -> bool:
    """Tell whether the method applies, fits in memory, and is likely to end before SMO would."""
    if problem.diagonal is None or problem.group is not None:
        return False
    m = np.count_nonzero(problem.by_row(_support(problem, _residuals(problem, state))))
    # Unless every row stays in the support, the steps that settle it take several factorisations.
    two_sided = problem.by_row(1.0 * (problem.lower < 0) + (problem.upper > 0)) > 1
    steps = 1 if two_sided.all() and m > 0.95 * len(problem.rows) else 8
    matrix = problem.rows.entry_cost * m**2
    cost = steps * (_PRODUCT * m**3 / 6 + matrix) / 2
    # SMO computes the support's K once for its steps, and again to check its result.
    rival = 3 * _STEP * float(state.steps) + 2 * matrix
    # A support that fits in a working set gets Newton's method there.
    if rival < cost or m <= BLOCK or 8 * m**2 > megabytes * 2**20:
        return False
    bounds = np.r_[problem.lower, problem.upper]
    return bool((problem.diagonal > 0).all() and np.isinf(bounds[bounds != 0]).all())


def solve(problem: Problem, rows: HostRows, state: State, tol: float, deadline: float) -> State:
    """Improve on a state of SMO. `rows` give K in float64.

    The state is returned as it is if K is indefinite, time runs out or the support does not settle.
    """
    assert problem.diagonal is not None
    linear, diagonal = problem.linear, problem.diagonal
    residuals = _residuals(problem, state)
    weights, factor = np.zeros(len(rows)), np.zeros((0, 0))
    with suppress(np.linalg.LinAlgError, OutOfTime):
        for _ in range(_SUPPORTS):
            # A row's variables in the support act as one, with their mean target.
            inside = _support(problem, residuals)
            last, weights = weights, problem.by_row(inside / diagonal)
            if not (used := weights > 0).any():
                break
            if not np.array_equal(weights, last):
                factor = _cholesky(rows[used], 1 / weights[used], deadline)
            targets = problem.by_row(inside * linear / diagonal)[used] / weights[used]
            own, intercept = _solved(factor, targets, problem.totals)

            k_beta = np.empty(len(rows))
            k_beta[used] = targets - intercept.sum() - own / weights[used]
            if not used.all():
                k_beta[~used] = rows[~used].sums(rows[used], own)
            residuals = linear - problem.by_variable(k_beta) - intercept.sum()
            coef = problem.best_response(residuals)
            # The solution's β belong to Kβ only if none has changed its sign or left 0.
            if np.array_equal(coef != 0, inside & (residuals != 0)):
                found = state._replace(coef=coef, k_beta=k_beta, multipliers=intercept)
                gap = violations(problem, coef, found.negative_gradient(problem)).gap
                return found._replace(status=np.int32(RUNNING)).ended(gap, np.asarray(tol))
    return state


def _residuals(problem: Problem, state: State) -> np.ndarray:
    """Compute p − f for each variable."""
    return state.negative_gradient(problem) + problem.diagonal * state.coef


def _support(problem: Problem, residuals: np.ndarray) -> np.ndarray:
    """Mark the variables that these residuals move away from 0."""
    return np.where(residuals >= 0, problem.upper != 0, problem.lower != 0)


def _solved(factor: np.ndarray, targets: np.ndarray, totals: np.ndarray) -> tuple[np.ndarray, ...]:
    """Solve Hβ + b = targets with Σβ = total, or with b = 0 if there is no total."""
    sides = np.c_[targets, np.ones(len(targets))]
    coef, per_unit = cho_solve((factor.T, False), sides, check_finite=False).T
    intercept = (coef.sum() - totals) / per_unit.sum()
    return coef - intercept.sum() * per_unit, intercept


def _cholesky(rows: HostRows, diagonal: np.ndarray, deadline: float) -> np.ndarray:
    """Find the lower triangle L with L Lᵀ = K + diag(diagonal), a panel of columns at a time.

    Unlike one call of LAPACK, this computes only half of K, and answers Ctrl-C and the clock.
    """
    n = len(rows)
    factor = np.empty((n, n))
    for first in range(0, n, _PANEL):
        if time.monotonic() > deadline:
            raise OutOfTime
        columns = slice(first, first + _PANEL)
        panel = rows[first:].gram(rows[columns])
        width, known = panel.shape[1], factor[columns, :first]
        corner = panel[:width] + np.diag(diagonal[columns]) - known @ known.T
        factor[columns, columns] = root = np.linalg.cholesky(corner)
        _eliminate(factor[first + width :], panel[width:], known, lapack.dtrtri(root, lower=1)[0])
    return factor


def _eliminate(
    below: np.ndarray, panel: np.ndarray, known: np.ndarray, inverse: np.ndarray
) -> None:
    """Fill in a panel's columns of L below its corner, whose factor has this `inverse`."""
    width, first = known.shape

    def of_share(some: slice) -> None:
        rest = panel[some] - below[some, :first] @ known.T
        below[some, first : first + width] = rest @ inverse.T

    in_shares(of_share, len(below), _PRODUCT * width * (first + width))
