"""The check that a gap is true, although rounding errors in Kβ may hide violations.

Each driver bounds the error of every row's Kβ, and a fit counts as converged only if the gap is
small enough despite those errors. The host first recomputes Kβ in float64, for as few rows
as it can, since recomputing all would cost as much as the fit.
"""

import numpy as np

from jaxsvm.dual.algorithm import State
from jaxsvm.dual.gram import Gram, StoredGram, exact_sums
from jaxsvm.dual.optimality import violating, violations
from jaxsvm.dual.problem import Problem, Status
from jaxsvm.gram.accelerated import accelerated
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels.distances import cancellation
from jaxsvm.kernels.rows import squared_sizes
from jaxsvm.runtime.arrays import Values, namespace
from jaxsvm.runtime.workers import in_shares, on_all_cores

# Rounding an entry of K and its product leaves a relative error of about 0.4 eps. This is three
# times as much.
_DEVIATIONS = 1.2
_SAMPLE = 128  # The rows in a sample.
_BAND = 10  # A row within this many `tol` of violating counts as deciding the gap.
_SAFETY = 2  # An unchecked row may have this many times the error of the worst recomputed row.
_NUMPY_ENTRIES = 2**22  # A product with more entries of K repays compiling.
_TERMS = 2**20  # The most terms of Kβ that are held at once.
_EPS = np.finfo(float).eps


def noise(terms: Values, cancellation: Values) -> Values:
    """Estimate how far rounding each term K · β may move the sum of its row."""
    eps = np.finfo(terms.dtype).eps
    return _DEVIATIONS * eps * (1 + cancellation) * namespace(terms).sqrt((terms**2).sum(1))


def worst_gap(problem: Problem, state: State, error: Values) -> Values:
    """Return the largest gap that the state may have, given an error bound on each row's Kβ."""
    # The linear term has been rounded too.
    error = problem.by_variable(error) + np.finfo(state.coef.dtype).eps / 2 * abs(problem.linear)
    return violations(problem, state.coef, state.negative_gradient(problem), error=error).gap


def certified(problem: Problem, state: State, error: Values, tol: Values) -> State:
    """Keep the status `CONVERGED` only if the `worst_gap` is within 2 × `tol`.

    A state that has not converged reports that worst gap.
    """
    xp, worst = problem.xp, worst_gap(problem, state, error)
    uncertain = (state.status == Status.CONVERGED) & ~(worst <= 2 * tol)
    status = xp.where(uncertain, np.int32(Status.OUT_OF_STEPS), state.status)
    gap = xp.where(status == Status.OUT_OF_STEPS, worst, state.gap)
    return state._replace(status=status, gap=gap)


def rechecked(
    problem: Problem, gram: Gram, state: State, tol: np.ndarray
) -> tuple[State, np.ndarray]:
    """Certify a state that the host found with this Gram matrix.

    Return the state, with a status and a gap that are true, and an error bound on each row's Kβ.
    """
    rows, coef = problem.rows, problem.by_row(state.coef)
    # Float64 has its own rounding, which recomputing repeats instead of revealing. This bounds it.
    lost = rows.by_row(cancellation)
    rounding = rounding_bound(gram.diagonal, coef, lost)

    if isinstance(gram, StoredGram) and gram.rounding <= _EPS:
        k_beta, error = gram.times(coef, problem.layout.backend, np.inf), rounding
    else:
        k_beta, error = _by_sample(problem, gram, state, rounding, tol)
    found = certified(problem, state._replace(k_beta=k_beta), error, tol)
    if gram.rounding > _EPS or found.status != Status.OUT_OF_STEPS or _is_far(state, error, tol):
        return found, error

    # The loose bound may be all that prevents convergence, so sum the rows it affects exactly.
    band = problem.by_variable(error)
    seen = violations(problem, state.coef, found.negative_gradient(problem), error=band)
    decisive = problem.by_row(violating(problem, seen, band))
    index, support = np.flatnonzero(decisive & (error > tol / 10)), rows[coef != 0].gathered()
    for some in np.array_split(index, len(index) * len(support) // _TERMS + 1):
        terms = rows[some].gram(support) * coef[coef != 0]
        k_beta[some], error[some] = exact_sums(terms), noise(terms, lost[some])
    return certified(problem, state._replace(k_beta=k_beta), error, tol), error


def rechecked_batch(
    problem: Problem, state: State, diagonal: np.ndarray, eps: float, tol: np.ndarray
) -> tuple[State, np.ndarray]:
    """Do the same for a batch whose K had the precision `eps`.

    Only the rows that may set a gap are recomputed in float64.
    """
    rounding = rounding_bound(diagonal, state.coef, problem.rows.by_row(cancellation))
    band = _SAFETY * eps / _EPS * rounding * np.sqrt(1 + state.steps / len(rounding))
    seen = violations(problem, state.coef, state.negative_gradient(problem), error=band)
    decisive, k_beta = violating(problem, seen, band), state.k_beta.copy()
    # The band does not hold if the dtype has overflowed or underflowed, which any row will show.
    decisive[abs(state.coef).argmax(0), np.arange(len(tol))] = True

    def recompute(k: int) -> None:
        rows, coef, wanted = problem.rows[:, k], state.coef[:, k], decisive[:, k]
        k_beta[wanted, k] = rows[wanted].sums(rows[coef != 0], coef[coef != 0])

    on_all_cores(recompute, range(len(tol)))
    worst = abs(k_beta - state.k_beta).max(0)
    error = np.where(decisive, rounding, np.maximum(band, _SAFETY * worst))
    return certified(problem, state._replace(k_beta=k_beta), error, tol), error


def rounding_bound(diagonal: np.ndarray, coef: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """Bound the error of float64 in each row's Kβ. `lost` is each row's `cancellation`."""
    roots = np.sqrt(abs(diagonal))
    return _EPS * (len(coef) ** 0.5 + lost) * roots * (roots * abs(coef)).sum(0)


def _by_sample(
    problem: Problem, gram: Gram, state: State, rounding: np.ndarray, tol: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return Kβ and its error bounds, from a sample of rows or else from all near the margin."""
    rows, live, coef = problem.rows, problem.live_rows, problem.by_row(state.coef)
    found = violations(problem, state.coef, state.negative_gradient(problem))
    decisive = problem.by_row(violating(problem, found, _BAND * tol))
    sample = _even_sample(live) | _even_sample(decisive)
    # The largest rows are rounded worst.
    sizes = gram.diagonal + (rows.by_row(squared_sizes) if rows.dense else 0)
    sample[sizes.argpartition(-min(_SAMPLE, len(live)))[-_SAMPLE:]] = True
    # Cancellation spoils only the few entries of near neighbours, which a sample would miss.
    sample |= 2 * gram.rounding * rows.by_row(cancellation) * abs(coef).max() > tol
    k_beta, checked = state.k_beta, np.zeros_like(live)
    for wanted in sample & live, decisive & ~sample:
        compiles = checked.any() and wanted.sum() * np.count_nonzero(coef) > _NUMPY_ENTRIES
        k_beta = np.where(wanted, _exact(rows, coef, wanted, compiles), k_beta)
        checked |= wanted
        worst = abs(k_beta - state.k_beta).max(where=checked, initial=0)
        error = rounding + np.where(checked, 0, _SAFETY * worst)
        status = certified(problem, state._replace(k_beta=k_beta), error, tol).status
        if status == Status.CONVERGED or _is_far(state, error, tol):
            break
    return k_beta, error


def _is_far(state: State, error: np.ndarray, tol: np.ndarray) -> bool:
    """Tell whether a fit has stopped so early that a smaller error would hardly change its gap."""
    return bool(state.gap > _BAND * max(tol, error.max()))


def _exact(
    rows: HostRows, coef: np.ndarray, wanted: np.ndarray, compiles: bool = False
) -> np.ndarray:
    """Compute Kβ in float64 on the wanted rows. The others get 0."""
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
