"""A bound on the float64 gap of a solution found in float32, from recomputing a few rows.

Recomputing them all would cost as much as the fit.
"""

import numpy as np

from jaxsvm.dual.algorithm import State
from jaxsvm.dual.gram import Gram, StoredGram
from jaxsvm.dual.optimality import k_beta_noise, violating, violations
from jaxsvm.dual.problem import Problem

_SAMPLE = 128  # Rows.
_BAND = 10  # In units of tol, how near a violation a row counts as deciding the gap.
_SAFETY = 2  # How many times the error of the worst recomputed row another may have.
_NUMPY_ENTRIES = 2**22  # More than these repay compiling their product.


def gap_bound(problem: Problem, gram: Gram, state: State, tol: np.ndarray) -> np.ndarray:
    """The gap at worst, of a state that was found with this Gram matrix.

    Only a sample of rows is recomputed, if that shows that the gap is within 2 × `tol`.
    """
    rows, live, coef = problem.rows, problem.live_rows, problem.by_row(state.coef)
    eps = np.finfo(float).eps

    def bound(k_beta: np.ndarray, checked: np.ndarray) -> np.ndarray:
        doubt = np.where(checked, 0, _SAFETY * abs(k_beta - state.k_beta).max(0))
        high, low = (violations(problem, state.coef, k_beta + sign * doubt) for sign in (-1, 1))
        # Float64 has its own rounding, which recomputing in float64 repeats instead of revealing.
        noise = eps * k_beta_noise(problem, state.coef, gram.diagonal)
        return high._replace(lowest=low.lowest).gap + noise

    if isinstance(gram, StoredGram) and gram.rounding <= eps:
        return bound(gram.times(coef), live)
    found = violations(problem, state.coef, state.k_beta)
    decisive = problem.by_row(violating(problem, found, _BAND * tol))
    sample = _even_sample(live) | _even_sample(decisive)
    # The largest rows are rounded worst.
    sizes = np.where(live, gram.diagonal + rows.magnitudes(), -np.inf)
    sample[sizes.argpartition(-min(_SAMPLE, len(live)))[-_SAMPLE:]] = True
    k_beta, checked, support = state.k_beta.copy(), np.zeros_like(live), np.flatnonzero(coef)
    for wanted in sample & live, decisive & ~sample:
        A, B = rows[wanted].gathered(), rows[support].gathered()
        if checked.any() and len(A) * len(B) > _NUMPY_ENTRIES:
            A, B = A.accelerated(np.float64), B.accelerated(np.float64)
        k_beta[wanted], checked = A.sums(B, coef[support]), checked | wanted
        if (worst := bound(k_beta, checked)) <= 2 * tol:
            break
    return worst


def _even_sample(mask: np.ndarray) -> np.ndarray:
    return mask & (mask.cumsum() % (mask.sum() // _SAMPLE + 1) == 0)
