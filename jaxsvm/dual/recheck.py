"""Kβ recomputed in float64 on the host, for as few rows as it takes to certify a gap.

Recomputing them all would cost as much as the fit.
"""

import jax
import numpy as np

from jaxsvm.dual.algorithm import State
from jaxsvm.dual.certificate import certified, noise
from jaxsvm.dual.gram import Gram, StoredGram, exact_sums
from jaxsvm.dual.optimality import violating, violations
from jaxsvm.dual.problem import Problem, Status
from jaxsvm.gram.accelerated import accelerated
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels.distances import cancellation
from jaxsvm.runtime.workers import in_shares

_SAMPLE = 128  # Rows.
_BAND = 10  # In units of tol, how near a violation a row counts as deciding the gap.
_SAFETY = 2  # How many times the error of the worst recomputed row another may have.
_NUMPY_ENTRIES = 2**22  # More than these repay compiling their product.
_TERMS = 2**20  # The most that are held at once.
_EPS = np.finfo(float).eps


def rechecked(
    problem: Problem, gram: Gram, state: State, tol: np.ndarray
) -> tuple[State, np.ndarray]:
    """The state that was found with this Gram matrix, with a status and a gap that are true.

    The doubt about each row's Kβ comes second.
    """
    rows, coef = problem.rows, problem.by_row(state.coef)
    # Float64 has its own rounding, which recomputing repeats instead of revealing. This bounds it.
    lost = rows.by_row(cancellation)
    rounding = rounding_bound(gram.diagonal, coef, lost)

    if isinstance(gram, StoredGram) and gram.rounding <= _EPS:
        k_beta, doubt = gram.times(coef, problem.layout.operations, np.inf), rounding
    else:
        k_beta, doubt = _by_sample(problem, gram, state, rounding, tol)
    found = certified(problem, state._replace(k_beta=k_beta), doubt, tol)
    if gram.rounding > _EPS or found.status != Status.OUT_OF_STEPS:
        return found, doubt

    # That bound may be all that is in the way, so look closely at the rows that it leaves in doubt.
    band = problem.by_variable(doubt)
    seen = violations(problem, state.coef, found.negative_gradient(problem), doubt=band)
    decisive = problem.by_row(violating(problem, seen, band))
    index, support = np.flatnonzero(decisive & (doubt > tol / 10)), rows[coef != 0].gathered()
    for some in np.array_split(index, len(index) * len(support) // _TERMS + 1):
        terms = rows[some].gram(support) * coef[coef != 0]
        k_beta[some], doubt[some] = exact_sums(terms), noise(terms, lost[some])
    return certified(problem, state._replace(k_beta=k_beta), doubt, tol), doubt


def rounding_bound(diagonal: np.ndarray, coef: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """Bound the error of float64 in each row's Kβ. `lost` is each row's `cancellation`."""
    roots = np.sqrt(abs(diagonal))
    return _EPS * (len(coef) ** 0.5 + lost) * roots * (roots * abs(coef)).sum(0)


def _by_sample(
    problem: Problem, gram: Gram, state: State, rounding: np.ndarray, tol: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Kβ and the doubt about it, from a sample of rows, or else from all near the margin."""
    rows, live, coef = problem.rows, problem.live_rows, problem.by_row(state.coef)
    found = violations(problem, state.coef, state.negative_gradient(problem))
    decisive = problem.by_row(violating(problem, found, _BAND * tol))
    sample = _even_sample(live) | _even_sample(decisive)
    # The largest rows are rounded worst.
    leaves = jax.tree.leaves(rows.buckets[0].rows) if rows.dense else []
    flat = (leaf.reshape(len(leaf), -1) for leaf in leaves if leaf.dtype.kind == "f")
    sizes = sum((np.vecdot(leaf, leaf)[rows.index] for leaf in flat), gram.diagonal)
    sample[sizes.argpartition(-min(_SAMPLE, len(live)))[-_SAMPLE:]] = True
    # Cancellation spoils only the few entries of near neighbours, which a sample would miss.
    sample |= 2 * gram.rounding * rows.by_row(cancellation) * abs(coef).max() > tol
    k_beta, checked = state.k_beta, np.zeros_like(live)
    for wanted in sample & live, decisive & ~sample:
        compiles = checked.any() and wanted.sum() * np.count_nonzero(coef) > _NUMPY_ENTRIES
        k_beta = np.where(wanted, _exact(rows, coef, wanted, compiles), k_beta)
        checked |= wanted
        error = abs(k_beta - state.k_beta).max(where=checked, initial=0)
        doubt = rounding + np.where(checked, 0, _SAFETY * error)
        if certified(problem, state._replace(k_beta=k_beta), doubt, tol).status == Status.CONVERGED:
            break
    return k_beta, doubt


def _exact(
    rows: HostRows, coef: np.ndarray, wanted: np.ndarray, compiles: bool = False
) -> np.ndarray:
    """Kβ in float64 on the wanted rows, and 0 on the others."""
    A, B, weights, k_beta = rows[wanted], rows[coef != 0], coef[coef != 0], np.zeros(len(coef))
    if compiles and rows.dense:
        k_beta[wanted] = accelerated(A, np.float64).sums(accelerated(B, np.float64), weights)
    elif len(A):
        # The support vectors are the more numerous, so each core gathers only its share of them.
        cost = len(A) * A.entry_cost
        k_beta[wanted] = sum(in_shares(lambda some: A.sums(B[some], weights[some]), len(B), cost))
    return k_beta


def _even_sample(mask: np.ndarray) -> np.ndarray:
    return mask & (mask.cumsum() % (mask.sum() // _SAMPLE + 1) == 0)
