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


def certified(problem: Problem, state: State, doubt: Values, tol: Values) -> State:
    """The state, converged only if its gap is within 2 × `tol` in spite of each row's doubt.

    The linear term has been rounded too. If it has not converged, its gap is the worst possible.
    """
    xp, eps = problem.xp, np.finfo(state.coef.dtype).eps
    doubt = problem.by_variable(doubt) + eps / 2 * abs(problem.linear)
    worst = violations(problem, state.coef, state.negative_gradient(problem), doubt=doubt).gap
    doubted = (state.status == Status.CONVERGED) & ~(worst <= 2 * tol)
    status = xp.where(doubted, np.int32(Status.OUT_OF_STEPS), state.status)
    gap = xp.where(status == Status.OUT_OF_STEPS, worst, state.gap)
    return state._replace(status=status, gap=gap)
