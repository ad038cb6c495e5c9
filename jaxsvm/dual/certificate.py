"""Whether a gap is true: the solver's Kβ has rounding errors, which may hide violations."""

import numpy as np

from jaxsvm.dual.algorithm import State
from jaxsvm.dual.optimality import violations
from jaxsvm.dual.problem import Problem, Status
from jaxsvm.runtime.arrays import Values, namespace

# Rounding an entry of K and its product leaves a relative error of about 0.4 eps. This is three
# times as much.
_DEVIATIONS = 1.2


def noise(terms: Values, cancellation: Values) -> Values:
    """How far each row's sum of the terms K · β may be off, through the rounding of each term."""
    eps = np.finfo(terms.dtype).eps
    return _DEVIATIONS * eps * (1 + cancellation) * namespace(terms).sqrt((terms**2).sum(1))


def worst_gap(problem: Problem, state: State, error: Values) -> Values:
    """Return the largest gap that the state may have, given an error bound on each row's Kβ."""
    # The linear term has been rounded too.
    error = problem.by_variable(error) + np.finfo(state.coef.dtype).eps / 2 * abs(problem.linear)
    return violations(problem, state.coef, state.negative_gradient(problem), doubt=error).gap


def certified(problem: Problem, state: State, error: Values, tol: Values) -> State:
    """Keep the status `CONVERGED` only if the `worst_gap` is within 2 × `tol`.

    A state that has not converged gets that gap as its own.
    """
    xp, worst = problem.xp, worst_gap(problem, state, error)
    uncertain = (state.status == Status.CONVERGED) & ~(worst <= 2 * tol)
    status = xp.where(uncertain, np.int32(Status.OUT_OF_STEPS), state.status)
    gap = xp.where(status == Status.OUT_OF_STEPS, worst, state.gap)
    return state._replace(status=status, gap=gap)
