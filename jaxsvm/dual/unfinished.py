"""A usable model from an estimator's unfinished fit.

SMO improves the dual objective. Until it is nearly done, the function that its coefficients give
can be far worse in the primal objective than a constant is.
"""

import numpy as np

from jaxsvm.dual.algorithm import State
from jaxsvm.dual.certificate import certified
from jaxsvm.dual.problem import Budget, Problem, Solution, Status

_SCALES = 0.25 ** np.arange(32)  # The multiples of f that are tried.
_BISECTIONS = 64


def usable_solution(problem: Problem, state: State, error: np.ndarray, budget: Budget) -> Solution:
    """Return the state's solution. An unfinished f is scaled down until no constant is better."""
    solution = state.solution(problem)
    if state.status != Status.OUT_OF_STEPS or (constant := _constant_coef(problem)) is None:
        return solution
    scale, multipliers = _usable_scale(problem, state, error, solution.multipliers)
    scaled = state._replace(
        coef=state.coef if scale == 1 else scale * state.coef + (1 - scale) * constant,
        k_beta=scale * state.k_beta,
        primal=state.primal and state.primal._replace(weights=scale * state.primal.weights),
    )
    scaled = certified(problem, scaled, scale * error, budget.tol)
    return scaled.solution(problem)._replace(multipliers=multipliers)


def _constant_coef(problem: Problem) -> np.ndarray | None:
    """Find feasible coefficients with Kβ = 0, if there are any and every error has a finite cost.

    Hard margins, nu-SVC and the one-class machines have none.
    """
    widths = np.where(problem.spread(problem.totals) == 0, 0, problem.upper - problem.lower)
    coef = widths * problem.spread(problem.totals / problem.sums(widths).clip(min=1e-30))
    hard = np.isinf(problem.upper - problem.lower)
    hard &= True if problem.diagonal is None else ~(problem.diagonal > 0)
    outside = (coef < problem.lower) | (coef > problem.upper)
    return None if (hard | outside).any() or problem.by_row(coef).any() else coef


def _usable_scale(
    problem: Problem, state: State, error: np.ndarray, multipliers: np.ndarray
) -> tuple[float, np.ndarray]:
    """Find a multiple of f and multipliers that are no worse than f = 0, despite rounding."""
    f, error = (np.where(problem.live, problem.by_variable(v), 0) for v in (state.k_beta, error))
    if state.primal is None:
        squared_norm = max((state.coef * f + abs(state.coef) * error).sum(), 0)
    else:
        squared_norm = (state.primal.weights**2).sum()

    def objective(scale: float, multipliers: np.ndarray) -> float:
        residuals = problem.linear - scale * f - problem.spread(multipliers)
        # Adding constant coefficients that are not 0 rounds β as much at any scale.
        errors = (scale > 0 if problem.totals.any() else scale) * error
        losses = np.maximum(problem.losses(residuals - errors), problem.losses(residuals + errors))
        return scale**2 * squared_norm / 2 + losses.sum() + multipliers @ problem.totals

    of_constant = _best_multipliers(problem, problem.linear)
    limit = objective(0, of_constant)
    if objective(1, multipliers) <= limit:
        return 1, multipliers
    for scale in _SCALES:
        multipliers = _best_multipliers(problem, problem.linear - scale * f)
        if objective(scale, multipliers) <= limit:
            return scale, multipliers
    return 0, of_constant


def _best_multipliers(problem: Problem, residuals: np.ndarray) -> np.ndarray:
    """Find by bisection the multipliers at which `best_response` has the right sums."""
    low, high = -problem.maxima(-residuals, problem.live), problem.maxima(residuals, problem.live)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        coef = problem.best_response(residuals - problem.spread(middle))
        too_low = problem.sums(coef) > problem.totals
        low, high = np.where(too_low, middle, low), np.where(too_low, high, middle)
    return high
