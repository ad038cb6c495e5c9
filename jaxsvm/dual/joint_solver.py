"""The solver of Crammer and Singer's QP, and its derivative.

As in `dual/newton.py`, it takes proximal steps, each solved by Newton's method. A proximal step
minimises the QP plus ridge · ‖β − centre‖² / 2. For scores f = K · weights, the best coefficients
β(f) are the projection of centre + (Y − f) / ridge on the feasible set. It remains to find the
weights that equal β(f), which minimise a convex, piecewise quadratic function.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.dual.derivative import nan_unless_zero
from jaxsvm.dual.joint_problem import JointProblem, on_face, solve_face
from jaxsvm.dual.problem import Budget, Status
from jaxsvm.kernels.product import product

_MOST_ROUNDS = 100  # The most proximal steps.
_MOST_STEPS = 50  # The most Newton steps in one proximal step.
_EASY = 3  # The ridge falls faster after a proximal step of at most this many Newton steps.
_PATIENCE = 4  # The proximal steps to try once rounding errors seem to prevent progress.
_NEARLY_FLAT, _BISECTIONS = 0.1, 30  # When a line search ends, as in `dual/newton.py`.
_ROUGHEST = 1e-3  # The largest rounding error in the scores that still allows a derivative.


class JointSolution(NamedTuple):
    coef: Array  # (rows, classes) β
    scores: Array  # Kβ
    status: Array
    steps: Array
    gap: Array
    polished: Array  # Whether the gap is so small that the free variables are known.


class _Round(NamedTuple):
    coef: Array
    scores: Array
    ridge: Array
    steps: Array
    rounds: Array
    idle: Array  # The rounds that count toward `_PATIENCE`.


def solve(problem: JointProblem, start: Array, budget: Budget, cache_size: float) -> JointSolution:
    """Solve the QP from any `start`. The scores are recomputed after each proximal step."""
    eps, sizes = jnp.finfo(start.dtype).eps, problem.diagonal
    # Rounding errors in K must not make the Newton system indefinite.
    least = 4 * eps * len(start) ** 0.5 * sizes

    def judged(state: _Round) -> JointSolution:
        coef, scores = state.coef, state.scores
        gap, rounding = problem.gap(coef, scores), problem.rounding(coef)
        # The margin is at most ‖w‖ / Σβ. A hard margin is infeasible if that is lost in rounding.
        total = jnp.where(problem.upper == jnp.inf, coef, 0).sum()
        overlap = (total > 0) & ((coef * scores).sum() <= eps * sizes.max() * total**2)
        status = jnp.where(overlap, Status.INFEASIBLE, Status.OUT_OF_STEPS)
        status = jnp.where(gap + rounding <= budget.tol, Status.CONVERGED, status)
        status = jnp.where(
            jnp.isfinite(gap + scores.sum() + sizes.sum()), status, Status.NON_FINITE
        )
        small = eps ** (2 / 3) * jnp.minimum(abs(scores).max(), 1) + 4 * rounding
        polished = (gap <= small) & (rounding <= _ROUGHEST) & (status <= Status.OUT_OF_STEPS)
        return JointSolution(coef, scores, status.astype(jnp.int32), state.steps, gap, polished)

    def going(state: _Round) -> Array:
        found = judged(state)
        unpolished = (found.status == Status.CONVERGED) & budget.polishes & ~found.polished
        hopeful = (state.rounds < _MOST_ROUNDS) & (state.idle < _PATIENCE)
        wanted = (found.status == Status.OUT_OF_STEPS) | unpolished
        return wanted & hopeful & (state.steps < budget.max_steps)

    def advance(old: _Round) -> _Round:
        limit = jnp.minimum(_MOST_STEPS, budget.max_steps - old.steps)
        coef, steps, solved = _proximal_step(problem, old, old.ridge + least, limit, cache_size)
        factor = jnp.where(solved, jnp.where(steps <= _EASY, 1 / 30, 1 / 4), 8)
        ridge = jnp.maximum(old.ridge, least.mean()) * factor.astype(coef.dtype)
        rounding = problem.rounding(old.coef)
        stalled = (old.ridge <= least.mean()) & (rounding > budget.tol) | (steps == _MOST_STEPS)
        idle = old.idle + (stalled | (problem.gap(old.coef, old.scores) <= 4 * rounding))
        return _Round(coef, problem.times(coef), ridge, old.steps + steps, old.rounds + 1, idle)

    coef = _feasible(problem, start)
    scores, zero = problem.times(coef), jnp.int32(0)
    # With this ridge the worst violator could just cross its box, or go far beyond one SMO step.
    reach = jnp.minimum(problem.costs.max(), 100 / sizes.max())
    first = _Round(coef, scores, problem.gap(coef, scores) / reach, zero, zero, zero)
    return _usable(problem, judged(lax.while_loop(going, advance, first)))


def _feasible(problem: JointProblem, start: Array) -> Array:
    """Make `start` feasible. Feasible rows are kept, since rounding would move them off bounds."""
    start = jnp.where(problem.live & jnp.isfinite(start), start, 0)
    balanced = abs(start.sum(1)) <= 4 * jnp.finfo(start.dtype).eps * abs(start).sum(1)
    kept = balanced & (start <= problem.upper).all(1)
    return jnp.where(kept[:, None], start, problem.projected(start, problem.live)[0])


def _proximal_step(
    problem: JointProblem, old: _Round, ridge: Array, limit: Array, cache_size: float
) -> tuple[Array, Array, Array]:
    """Take one proximal step. Return the new β, the Newton steps, and whether it was solved.

    It is solved once a Newton step stays on its quadratic piece. Otherwise β is unchanged.
    """
    live = problem.live

    def newton_step(state: tuple) -> tuple:
        weights, point, coef, free, steps, _ = state
        mismatch = coef - weights
        by_mismatch = problem.times(mismatch)
        on_free = solve_face(problem, free, -by_mismatch, ridge, cache_size)
        change, by_change = mismatch + on_free, by_mismatch + problem.times(on_free)
        move, descent = by_change / ridge, (by_change * mismatch).sum()

        def bisect(search: tuple) -> tuple:
            """Try one step length. It may be of any magnitude, so it shrinks ever faster."""
            _, _, _, length, low, high, turn, _ = search
            new, new_free = problem.projected(point - length * move, live)
            slope = (by_change * (weights + length * change - new)).sum()
            whole = (turn == 0) & ((new_free == free).all() | ~(slope > 0) | ~(descent > 0))
            done = whole | (abs(slope) <= _NEARLY_FLAT * descent) | (turn == _BISECTIONS)
            low, high = jnp.where(slope < 0, length, low), jnp.where(slope < 0, high, length)
            middle = jnp.where(low > 0, jnp.sqrt(low * high), high * jnp.minimum(high, 0.5))
            return new, new_free, length, middle, low, high, turn + 1, done

        one = jnp.ones_like(descent)
        search = coef, free, one, one, jnp.zeros_like(one), one, 0, False
        new, new_free, length, *_ = lax.while_loop(lambda search: ~search[-1], bisect, search)
        solved = (length == 1) & (new_free == free).all()
        return weights + length * change, point - length * move, new, new_free, steps + 1, solved

    def going(state: tuple) -> Array:
        return ~state[-1] & (state[-2] < limit) & jnp.isfinite(state[0]).all()

    point = old.coef + problem.excess(old.scores) / ridge
    first = old.coef, point, *problem.projected(point, live), jnp.int32(0), jnp.array(False)
    weights, _, _, free, steps, solved = lax.while_loop(going, newton_step, first)
    # The weights now equal β(f), and have the digits that dividing by the ridge loses.
    coef = problem.projected(weights, free)[0]
    solved &= jnp.isfinite(weights).all()
    return jnp.where(solved, coef, old.coef), steps, solved


def _usable(problem: JointProblem, found: JointSolution) -> JointSolution:
    """Scale an unfinished β down, possibly to 0, if that lowers the primal objective."""
    factors = jnp.append(0.5 ** jnp.arange(15), 0).astype(found.coef.dtype)
    slack = jax.vmap(lambda factor: problem.slack(factor * found.scores))(factors)
    objectives = factors**2 * (found.coef * found.scores).sum() / 2 + (slack * problem.costs).sum(1)
    rough = (found.status == Status.OUT_OF_STEPS) & ~found.polished & jnp.isfinite(objectives[0])
    factor = jnp.where(rough, factors[objectives.argmin()], 1)
    coef, scores = factor * found.coef, factor * found.scores
    return found._replace(coef=coef, scores=scores, gap=problem.gap(coef, scores))


def implicit(
    problem: JointProblem,
    held: JointProblem,
    found: JointSolution,
    entering: Array,
    cache_size: float,
) -> tuple[Array, Array]:
    """Return β as a differentiable function of the problem, and a mask of the rows involved.

    The bounded variables follow their bounds, and the free ones keep P (Kβ − Y) = 0, where P is the
    projection on their face. `held` is the same problem without derivatives. If `entering`, weights
    of 0 may grow, and each such row that violates the margin pushes against its best rival.
    """
    own, removed = held.own & held.present, ~held.live.any(1, keepdims=True)
    best = jnp.where(held.present, held.excess(found.scores), jnp.inf).argmin(1, keepdims=True)
    free = jnp.where(
        removed, best == jnp.arange(own.shape[1]), held.live & (found.coef < held.upper)
    )
    involved = (free & ~own).any(1) & (~removed[:, 0] | entering) | ~found.polished

    rise = jnp.where(own & ~free, _change(problem.costs)[:, None], 0)
    share = free / jnp.maximum(free.sum(1, rise.dtype, keepdims=True), 1)
    following = found.coef + rise - share * rise.sum(1, keepdims=True)

    def conditions(v: Array) -> Array:
        """Return the optimality conditions on the face, and the identity off the face."""
        rows, move, wanted = problem.rows, on_face(v, free), free.sum(1) > 1
        coef = following + move
        scores = product(problem.kernel, rows, rows, coef, wanted=wanted, columns=involved)
        return on_face(scores - own, free) + v - move

    def invert(_: Any, top: Array) -> Array:
        along = on_face(top, free)
        v = solve_face(held, free, along, None, cache_size)
        return jnp.where((along == 0).all(), 0, v) + top - along

    def solve_linearised(apply: Any, top: Array) -> Array:
        return lax.custom_linear_solve(apply, top, invert, symmetric=True)

    # Under `vmap` the root must be batched as its derivative is, which plain zeros would not be.
    v = lax.custom_root(conditions, 0 * found.coef, lambda _, v: v, solve_linearised)
    # An unpolished fit has no derivative. The NaN depends on every input, as reverse mode needs.
    leaves = jax.tree.leaves(problem)
    inputs = sum(_change(leaf).sum() for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating))
    flaw = nan_unless_zero(jnp.full_like(v, inputs), ~found.polished)
    return following + on_face(v, free) + flaw, involved


def _change(values: Array) -> Array:
    """Return zeros that have the derivative of the values."""
    values = jnp.where(jnp.isfinite(values), values, 0)
    return values - lax.stop_gradient(values)
