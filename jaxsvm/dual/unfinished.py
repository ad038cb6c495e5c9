"""A usable model from an unfinished fit.

SMO improves the dual objective. Until it is nearly done, the function that its coefficients give
can be far worse in the primal objective than a constant is.
"""

from typing import NamedTuple

from jaxsvm.dual.algorithm import State
from jaxsvm.dual.certificate import certified
from jaxsvm.dual.problem import Budget, Problem, Solution, Status
from jaxsvm.runtime.arrays import Values

_SHRINKING = 4  # The factor between one multiple of f and the next that is tried.
_TRIALS = 32
_BISECTIONS = 64


class _Trial(NamedTuple):
    number: Values
    scale: Values  # The multiple of f.
    multipliers: Values  # The best multipliers for that multiple.
    objective: Values


def usable_solution(problem: Problem, state: State, error: Values, budget: Budget) -> Solution:
    """Return the state's solution. An unfinished f is scaled down until no constant is better.

    Scaling needs feasible coefficients with Kβ = 0, which nu-SVC and the one-class machines lack,
    and a finite cost for every error. It is skipped while a derivative is being taken, since that
    is taken where the solver stopped.
    """
    xp, cond, solution = problem.xp, problem.layout.backend.cond, state.solution(problem)

    def if_possible() -> Solution:
        widths = xp.where(problem.spread(problem.totals) == 0, 0, problem.upper - problem.lower)
        resting = widths * problem.spread(problem.totals / problem.sums(widths).clip(min=1e-30))
        softened = False if problem.diagonal is None else problem.diagonal > 0
        hard = xp.isinf(problem.upper - problem.lower) & ~xp.asarray(softened)
        outside = (resting < problem.lower) | (resting > problem.upper)
        felt = problem.by_variable(problem.by_row(resting) != 0)
        obstacles = problem.layout.sum(hard | outside | felt)
        return cond(obstacles == 0, lambda: no_worse(resting), lambda: solution)

    def no_worse(resting: Values) -> Solution:
        found = _best_trial(problem, state, error, solution.multipliers, problem.totals.any())
        scale = found.scale
        scaled = state._replace(
            coef=xp.where(scale == 1, state.coef, scale * state.coef + (1 - scale) * resting),
            k_beta=scale * state.k_beta,
            primal=state.primal and state.primal._replace(weights=scale * state.primal.weights),
        )
        scaled = certified(problem, scaled, scale * error, budget.tol)
        return scaled.solution(problem)._replace(multipliers=found.multipliers)

    unfinished = (state.status == Status.OUT_OF_STEPS) & ~xp.asarray(budget.polishes)
    return cond(unfinished, if_possible, lambda: solution)


def _best_trial(
    problem: Problem, state: State, error: Values, multipliers: Values, mixes: Values
) -> _Trial:
    """Scale f down until its primal objective, with rounding errors, is no worse than f = 0."""
    xp, layout = problem.xp, problem.layout
    f, error = (xp.where(problem.live, problem.by_variable(v), 0) for v in (state.k_beta, error))
    if state.primal is None:
        squared_norm = layout.sum(state.coef * f + abs(state.coef) * error).clip(min=0)
    else:
        squared_norm = (state.primal.weights**2).sum()

    def objective(scale: Values, multipliers: Values) -> Values:
        residuals = problem.linear - scale * f - problem.spread(multipliers)
        errors = xp.where(mixes, scale > 0, scale) * error
        losses = xp.maximum(*(problem.losses(residuals + sign * errors) for sign in (-1, 1)))
        tied = (multipliers * problem.totals).sum()
        return scale**2 * squared_norm / 2 + layout.sum(losses) + tied

    def trial(number: Values, scale: Values) -> _Trial:
        best = _best_multipliers(problem, problem.linear - scale * f)
        return _Trial(number, scale, best, objective(scale, best))

    def smaller(last: _Trial) -> _Trial:
        divisor = xp.where(last.number == 0, 1, _SHRINKING).astype(f.dtype)
        return trial(last.number + 1, last.scale / divisor)

    one = xp.ones_like(squared_norm)
    constant = trial(0, 0 * one)
    found = layout.backend.while_loop(
        lambda last: ~(last.objective <= constant.objective) & (last.number < _TRIALS),
        smaller,
        _Trial(0, one, multipliers, objective(one, multipliers)),
    )
    better = found.objective <= constant.objective
    return _Trial._make(xp.where(better, *pair) for pair in zip(found, constant, strict=True))


def _best_multipliers(problem: Problem, residuals: Values) -> Values:
    """Find by bisection the multipliers at which `best_response` has the right sums."""

    def bisect(state: tuple) -> tuple:
        turn, low, high = state
        middle = (low + high) / 2
        coef = problem.best_response(residuals - problem.spread(middle))
        too_low, where = problem.sums(coef) > problem.totals, problem.xp.where
        return turn + 1, where(too_low, middle, low), where(too_low, high, middle)

    ends = -problem.maxima(-residuals, problem.live), problem.maxima(residuals, problem.live)
    loop = problem.layout.backend.while_loop
    return loop(lambda state: state[0] < _BISECTIONS, bisect, (0, *ends))[2]
