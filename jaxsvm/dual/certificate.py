"""A bound on the float64 gap of a solution found in float32, from recomputing a few rows.

Recomputing them all would cost as much as the fit.
"""

import jax
import numpy as np

from jaxsvm.dual.algorithm import State
from jaxsvm.dual.gram import Gram, StoredGram
from jaxsvm.dual.optimality import k_beta_noise, violating, violations
from jaxsvm.dual.problem import Problem
from jaxsvm.kernels.accelerated import accelerated
from jaxsvm.kernels.host import HostRows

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
        doubt = np.where(
            checked, 0, _SAFETY * abs(k_beta - state.k_beta).max(0, where=checked, initial=0)
        )
        high, low = (violations(problem, state.coef, k_beta + sign * doubt) for sign in (-1, 1))
        # Float64 has its own rounding, which recomputing in float64 repeats instead of revealing.
        noise = eps * k_beta_noise(problem, state.coef, gram.diagonal)
        return high._replace(lowest=low.lowest).gap + noise

    if isinstance(gram, StoredGram) and gram.rounding <= eps:
        return bound(gram.times(coef), live)
    if coef.ndim > 1:
        columns = [_exact(rows[:, k], own, live[:, k]) for k, own in enumerate(coef.T)]
        return bound(np.transpose(columns), live)
    found = violations(problem, state.coef, state.k_beta)
    decisive = problem.by_row(violating(problem, found, _BAND * tol))
    sample = _even_sample(live) | _even_sample(decisive)
    # The largest rows are rounded worst.
    leaves = jax.tree.leaves(rows.buckets[0].rows) if rows.dense else []
    flat = (leaf.reshape(len(leaf), -1) for leaf in leaves if leaf.dtype.kind == "f")
    sizes = sum((np.vecdot(leaf, leaf)[rows.index] for leaf in flat), gram.diagonal)
    sample[sizes.argpartition(-min(_SAMPLE, len(live)))[-_SAMPLE:]] = True
    # A kernel of distances subtracts the rows' norms, and loses as many digits as those are large.
    # That spoils only the few entries of near neighbours, which a sample would miss.
    norms = sum(abs(leaf[rows.index]) for leaf in leaves if leaf.ndim == 1)
    sample |= 4 * gram.rounding * norms * abs(coef).max() > tol
    k_beta, checked = state.k_beta, np.zeros_like(live)
    for wanted in sample & live, decisive & ~sample:
        compiles = checked.any() and wanted.sum() * np.count_nonzero(coef) > _NUMPY_ENTRIES
        k_beta = np.where(wanted, _exact(rows, coef, wanted, compiles), k_beta)
        if (worst := bound(k_beta, checked := checked | wanted)) <= 2 * tol:
            break
    return worst


def _exact(
    rows: HostRows, coef: np.ndarray, wanted: np.ndarray, compiles: bool = False
) -> np.ndarray:
    """Kβ in float64 on the wanted rows, and 0 on the others."""
    A, B, k_beta = rows[wanted], rows[coef != 0], np.zeros(len(coef))
    if compiles:
        A, B = accelerated(A, np.float64), accelerated(B, np.float64)
    k_beta[wanted] = A.sums(B, coef[coef != 0])
    return k_beta


def _even_sample(mask: np.ndarray) -> np.ndarray:
    return mask & (mask.cumsum() % (mask.sum() // _SAMPLE + 1) == 0)
