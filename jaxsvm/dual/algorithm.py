"""The solver: a decomposition method that optimises one working set after another [1]_.

An outer iteration checks the optimality conditions, picks the worst violators as the working set,
improves them by SMO, or by Newton's method once SMO stalls, and adds their changes to Kβ. With a
linear kernel of few features, it takes one proximal step on all variables instead.

This file holds every choice of variables and every stopping rule. It runs in NumPy or in JAX, as
the problem's layout has it, and two drivers repeat `iterate`: `host.py` in a Python loop and
`traced.py` in a compiled one.

References
----------
.. [1] Joachims (1999). Making large-scale SVM learning practical. In Advances in Kernel Methods,
   169-184. It introduced the large working sets and the shrinking that are used here.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxsvm.dual import newton
from jaxsvm.dual.feasible import project
from jaxsvm.dual.gram import BLOCK, SHORT, Cache, Gram, StoredGram, TiledGram
from jaxsvm.dual.newton import FeatureSpace
from jaxsvm.dual.optimality import Violations, k_beta_noise, solution_of, violating, violations
from jaxsvm.dual.problem import Budget, Problem, Solution, Status, failed
from jaxsvm.dual.smo import Subproblem
from jaxsvm.runtime.arrays import Values, alternating, at, pieces, put

RUNNING = -1  # The status of a state that has not ended.

# Work is counted in evaluations of one kernel entry.
STEP_COST = 2048  # An SMO step takes about as long as this many entries.
_UNSHRINKING_COST = 2**23  # The bookkeeping of making all rows active again.

_STEPS_PER_ITERATION = 20 * BLOCK
_WORTH_SHRINKING = 0.7  # Rows are shrunk only if less than this share of them stays active.
_OVERSHOOT = 16  # A warm start is scaled down if it is over this many times its best multiple.
_MOST_FREE = 0.6  # A working set is crowded if the free variables would fill more than this share.
_POLISHED = 1e-6  # Polishing goes on to this share of `tol`, where the active set is certain.
_STEPS_PER_FREE = 8  # About how many SMO steps it takes to find each free variable.
_PROXIMAL_STEPS = 80  # The most proximal steps that are taken in feature space.
_UNSOLVED = 8  # A proximal step that is not solved counts as this many.


class Decomposition(NamedTuple):
    """The part of the state that only a problem of more than one block needs.

    Only active rows have their Kβ kept up to date. A shrunk row has the Kβ of earlier coefficients
    until unshrinking adds K @ pending. A warm start is the case in which all rows begin shrunk.
    A short problem that starts from `init=None` never shrinks, and has None for all but `kept`.
    """

    active: Values  # (rows,) A mask.
    last_k_beta: Values  # (rows,) Kβ when all rows were last active.
    pending: Values  # (rows,) The change in β that the shrunk rows have yet to receive.
    unshrinking: Values  # Whether the shrunk rows are now receiving that change.
    work: Values  # The work done since all rows were last active.
    kept: Values  # The half of the last working set that stays for the next.


class Primal(NamedTuple):
    """The part of the state that only the solver in feature space needs."""

    weights: Values  # w, from which Kβ is computed.
    ridge: Values  # The largest ridge that the next proximal step may have.
    spent: Values  # The proximal steps counted so far toward `_PROXIMAL_STEPS`.


class State(NamedTuple):
    """All that is needed to resume the solver."""

    coef: Values  # (variables,) β
    k_beta: Values  # (rows,) Kβ
    multipliers: Values  # (groups,) The current estimates of the multipliers.
    status: Values
    steps: Values
    # The SMO steps that count toward the switch to Newton's method. It is set negative after that
    # method fails, to delay the next try.
    stalled: Values
    gap: Values  # The maximal KKT violation among the active rows.
    attainable: Values  # A gap at which SMO was seen to make no progress.
    is_cone: Values  # Whether every multiple of β is feasible, as with a hard margin.
    # Each of these is None except with one kind of Gram matrix, which mypy cannot follow.
    decomposition: Decomposition | Any = None
    primal: Primal | Any = None

    def negative_gradient(self, problem: Problem) -> Values:
        return problem.negative_gradient(self.coef, self.k_beta, self.multipliers)

    def ended(self, gap: np.ndarray, tol: np.ndarray) -> "State":
        """End a state of the host at this gap. One that has already ended keeps its status."""
        status = np.where(gap <= tol, Status.CONVERGED, Status.OUT_OF_STEPS)
        status = np.where(self.status == RUNNING, status, self.status)
        return self._replace(status=status.astype(np.int32), gap=gap)

    def solution(self, problem: Problem) -> Solution:
        found = solution_of(problem, *self[:5], self.gap)
        return found._replace(weights=self.primal and self.primal.weights)


def start(problem: Problem, gram: Gram | None, init: Values | None) -> State:
    """Return the initial state, whose coefficients are `init` made feasible.

    `init=None` stands for β = 0 in a problem that allows it, which leaves much less to compile. If
    `gram` is None, the caller must compute Kβ.
    """
    xp, lower, upper = problem.xp, problem.lower, problem.upper
    coef, reachable = (xp.zeros_like(lower), True) if init is None else project(problem, init)
    limited = xp.isfinite(lower) & (lower != 0) | xp.isfinite(upper) & (upper != 0)
    limited |= False if problem.diagonal is None else problem.live & (problem.diagonal != 0)
    unknown = xp.isnan(lower) | xp.isnan(upper)
    any_unknown, any_crossed, any_limited = problem.sum_each(unknown, lower > upper, limited) > 0
    status = xp.where(reachable & ~any_crossed, RUNNING, Status.INFEASIBLE)
    status = xp.where(any_unknown | xp.isnan(problem.totals).any(0), Status.NON_FINITE, status)
    is_cone = ~any_limited & (problem.totals == 0).all(0)
    zero, by_row = xp.zeros_like(coef[0]), problem.by_row(coef)
    counts = status.astype(np.int32), zero.astype(np.int32), zero.astype(np.int32)
    k_beta, multipliers = xp.zeros_like(by_row), xp.zeros_like(problem.totals)
    state = State(coef, k_beta, multipliers, *counts, zero + np.inf, zero, is_cone)
    if gram is None:
        return state
    if isinstance(gram, FeatureSpace):
        return in_feature_space(gram, state)
    if isinstance(gram, StoredGram):
        ops = problem.layout.backend
        return state if init is None else state._replace(k_beta=gram.times(by_row, ops))
    kept = xp.full(gram.size // 2, len(coef), np.int32)
    if init is not None:
        kept = problem.layout.top(0 * coef, problem.free(coef), len(kept)).astype(np.int32)
    own = Decomposition(k_beta != 0, k_beta, by_row, xp.asarray(True), zero, kept)
    if init is None and problem.size <= SHORT:
        own = Decomposition(None, None, None, None, None, kept)
    return state._replace(decomposition=own)


def in_feature_space(space: FeatureSpace, state: State) -> State:
    """Recompute w from β and reset the status, which may come from rounding in K."""
    xp, weights = space.problem.xp, space.weights_of(state.coef)
    unbounded = (state.status == Status.INFEASIBLE) & (state.steps > 0)
    status = xp.where(failed(state.status) & ~unbounded, state.status, np.int32(RUNNING))
    zero = xp.zeros_like(state.gap)
    primal = Primal(weights, zero + np.inf, xp.zeros_like(state.steps))
    return state._replace(
        k_beta=space.times(weights), status=status, attainable=zero, primal=primal
    )


def iterate(
    problem: Problem,
    gram: Gram[Cache],
    state: State,
    cache: Cache,
    budget: Budget,
    finishes: bool = True,
) -> tuple[State, Cache]:
    """Take one outer iteration. A state that has ended is returned unchanged.

    If `finishes` is False, a problem of one block ends when SMO stalls, without Newton's method.
    """
    if isinstance(gram, FeatureSpace):
        return _iterate_in_feature_space(problem, gram, state, budget), cache
    if not isinstance(gram, StoredGram):
        return _iterate_on_working_set(problem, gram, state, cache, budget)
    state, found, _ = _check(problem, gram, state, budget)
    new = _optimise(problem, gram, state, found, None, budget, finishes)
    change, error = problem.by_row(new.coef - state.coef), _goal(problem, state, budget) / 10
    k_beta = state.k_beta + gram.times(change, problem.layout.backend, error)
    return new._replace(k_beta=k_beta), cache


def _iterate_in_feature_space(
    problem: Problem, space: FeatureSpace, state: State, budget: Budget
) -> State:
    """Take one proximal step on all variables."""
    xp, error = problem.xp, space.drift(state.primal.weights, state.coef)
    state, *_ = _check(problem, space, state, budget, problem.by_variable(error))
    own, curvature = state.primal, problem.layout.max(space.diagonal, problem.live_rows)
    ridge = newton.first_ridge(problem, state.coef, state.gap, curvature)
    # After a proximal step the gap is at most the ridge times its longest move.
    least = ridge * _goal(problem, state, budget) / state.gap / newton.SHRINKING
    ridge = xp.maximum(xp.minimum(ridge, own.ridge), least)
    steps = xp.minimum(budget.max_steps - state.steps, newton.MOST_STEPS)
    limit = state.steps + (state.status == RUNNING) * steps
    centred = state.negative_gradient(problem)
    first = newton.Proximal(own.weights, state.multipliers, centred, state.coef, state.steps, False)
    coef, end = newton.proximal_step(problem, space, state.coef, ridge, first, limit)
    ridge = xp.where(end.solved, ridge / newton.SHRINKING, ridge)
    spent = own.spent + xp.where(end.solved, 1, _UNSOLVED)
    return state._replace(
        coef=coef,
        k_beta=space.times(end.weights),
        multipliers=end.multipliers,
        steps=end.steps,
        attainable=xp.where(spent < _PROXIMAL_STEPS, state.attainable, np.inf),
        primal=Primal(end.weights, ridge, spent.astype(np.int32)),
    )


def _iterate_on_working_set(
    problem: Problem, gram: TiledGram[Cache], old: State, cache: Cache, budget: Budget
) -> tuple[State, Cache]:
    """Take one outer iteration on a problem of several blocks, and update Kβ by one product.

    It optimises a working set and adds the changes to the active rows. While unshrinking, it adds
    one block of pending changes to the shrunk rows instead.
    """
    xp, layout, n = problem.xp, problem.layout, len(old.k_beta)
    cond = layout.backend.cond

    # Cached rows are whole, and a short problem's products cost less than unshrinking does.
    may_shrink = cache is None and problem.size > 2 * BLOCK

    def pending_block() -> tuple[State, Values, Values]:
        pending = old.decomposition.pending
        own = alternating(pending, pieces(gram.size, layout.parts))
        rows = layout.queued(own, n, gram.size)
        return old, rows, layout.get(pending, rows)

    def new_block() -> tuple[State, Values, Values]:
        if old.decomposition.active is None:
            state, found, _ = _check(problem, gram, old, budget)
            goes_on = state.status == RUNNING
        else:
            state, found = _check_and_shrink(problem, gram, old, budget, may_shrink)
            goes_on = (state.status == RUNNING) & ~state.decomposition.unshrinking
        nothing = state, xp.full(gram.size, n, np.int32), xp.zeros(gram.size, old.coef.dtype)
        return cond(goes_on, lambda: _improve(problem, gram, state, found, budget), lambda: nothing)

    if old.decomposition.active is None:
        state, rows, change = new_block()
        cache, k_change = gram.product(cache, problem.live_rows, rows, change)
        return state._replace(k_beta=state.k_beta + k_change), cache
    catching_up = old.decomposition.unshrinking & (layout.sum(old.decomposition.pending != 0) > 0)
    state, rows, change = cond(catching_up, pending_block, new_block)
    own = state.decomposition
    wanted = cond(catching_up, lambda: problem.live_rows & ~own.active, lambda: own.active)
    cache, k_change = gram.product(cache, wanted, rows, change)
    entries = layout.sum(wanted).astype(change.dtype) * (change != 0).sum()
    steps = (state.steps - old.steps).astype(change.dtype)
    own = own._replace(
        pending=put(own.pending, rows, xp.where(catching_up, -change, change), add=True),
        work=own.work + entries + gram.size**2 + STEP_COST * steps,
    )
    return state._replace(k_beta=state.k_beta + k_change, decomposition=own), cache


def _check_and_shrink(
    problem: Problem, gram: Gram, state: State, budget: Budget, may_shrink: bool
) -> tuple[State, Violations]:
    """Check the active rows, and decide whether to shrink more of them or to unshrink all."""
    xp, total, own = problem.xp, problem.layout.sum, state.decomposition
    live = problem.live_rows
    active = own.active | own.unshrinking & live
    n_shrunk = total(live & ~active)
    last_k_beta, pending, work = problem.layout.backend.cond(
        n_shrunk == 0,
        lambda: (state.k_beta, xp.zeros_like(own.pending), xp.zeros_like(own.work)),
        lambda: (own.last_k_beta, own.pending, own.work),
    )
    own = own._replace(active=active, last_k_beta=last_k_beta, pending=pending, work=work)
    state, found, needed = _check(problem, gram, state._replace(decomposition=own), budget)

    # Convergence on the active rows has to be confirmed on all rows. Rows that were shrunk by
    # mistake also waste iterations, so unshrink whenever that is cheap beside the work since last
    # time.
    own, stopped = state.decomposition, state.status != RUNNING
    cost = n_shrunk.astype(work.dtype) * total(own.pending != 0) * 8 + _UNSHRINKING_COST
    unshrinking = (n_shrunk > 0) & ~failed(state.status) & (stopped | (work > cost))
    status = xp.where(unshrinking, RUNNING, state.status)
    k_beta = state.k_beta
    if may_shrink:
        # Rows at a bound and in no violating pair can be shrunk, if they are enough to repay the
        # cost of unshrinking.
        needed = problem.by_row(needed)
        worthwhile = ~stopped & ~unshrinking & (total(needed) < _WORTH_SHRINKING * total(live))
        leaving = worthwhile & active & ~needed
        active, k_beta = active & ~leaving, xp.where(leaving, own.last_k_beta, k_beta)
        staying = problem.by_variable(active)
        found = found._replace(up=found.up & staying, low=found.low & staying)
    own = own._replace(active=active, unshrinking=unshrinking)
    return state._replace(k_beta=k_beta, status=status, decomposition=own), found


def _check(
    problem: Problem, gram: Gram, state: State, budget: Budget, error: Values = None
) -> tuple[State, Violations, Values]:
    """Set the gap and the status. Also return the violations, and a mask of their variables."""
    xp, layout, running = problem.xp, problem.layout, state.status == RUNNING
    state, unbounded = layout.backend.cond(
        (running & (state.is_cone | (state.steps == 0))).any(),
        lambda: _rescale(problem, gram, state),
        lambda: (state, xp.zeros_like(running)),
    )
    active = state.decomposition and state.decomposition.active
    found = violations(problem, state.coef, state.negative_gradient(problem), active, error)
    needed, gap = violating(problem, found), found.gap
    if state.primal is None:
        state = state._replace(multipliers=state.multipliers + found.middle)
    resolution = _resolution(problem, gram, state, needed)
    broken, floor = xp.isposinf(resolution), xp.maximum(state.attainable, resolution)
    goal = _goal(problem, state, budget)
    stopped = (gap <= xp.fmax(goal, floor)) | (state.steps >= budget.max_steps)
    status = xp.where(gap <= budget.tol, Status.CONVERGED, Status.OUT_OF_STEPS)
    status = xp.where(unbounded, Status.INFEASIBLE, xp.where(stopped, status, RUNNING))
    status = xp.where(running, xp.where(broken, Status.NON_FINITE, status), state.status)
    gap = xp.where(running, xp.where(broken, np.nan, gap), state.gap)
    return state._replace(status=status.astype(np.int32), gap=gap), found, needed


def _goal(problem: Problem, state: State, budget: Budget) -> Values:
    """Return the gap at which to stop: `tol`, or far less when polishing for a derivative.

    Many free variables are not polished. One more or less then hardly changes a derivative, and
    polishing them all would take as long as the fit.
    """
    if budget.polishes is False:
        return budget.tol
    few = state.decomposition is None or problem.layout.sum(problem.free(state.coef)) <= BLOCK // 2
    return (
        problem.xp.where(budget.polishes & few, _POLISHED, 1).astype(state.gap.dtype) * budget.tol
    )


def _resolution(problem: Problem, gram: Gram, state: State, needed: Values) -> Values:
    """Return the gap below which violations are rounding errors of Kβ, β or a float32 K.

    It is infinite if any variable's gradient is not finite.
    """
    xp, eps = problem.xp, np.finfo(state.coef.dtype).eps
    linear = problem.linear - problem.spread(state.multipliers)
    sizes = 2 * (abs(linear) + abs(problem.by_variable(state.k_beta)))
    if problem.diagonal is not None:
        sizes += abs(problem.diagonal * state.coef)
    if state.primal is None:
        sizes += problem.free(state.coef) * abs(state.coef * problem.by_variable(gram.diagonal))
    broken = problem.live & ~xp.isfinite(sizes)
    resolution = eps * problem.layout.max(xp.where(broken, np.inf, sizes), needed | broken)
    if gram.rounding > eps:
        noise = gram.rounding * k_beta_noise(problem, state.coef, gram.diagonal)
        resolution += xp.where(xp.isfinite(noise), noise, 0)
    return resolution


def _rescale(problem: Problem, gram: Gram, state: State) -> tuple[State, Values]:
    """Move β to its best multiple, pᵀβ / βᵀHβ, where that helps. Also tell if the QP is unbounded.

    With a hard margin any multiple is feasible. When the classes overlap, SMO alone makes β grow
    linearly. Rescaling makes it grow geometrically, until βᵀKβ is lost in rounding. And a warm
    start that is far too large is scaled down, or its rounding errors would outlive it.
    """
    xp, coef, k_beta = problem.xp, state.coef, problem.by_variable(state.k_beta)
    linear, quadratic, mass, without_zero = problem.sum_each(
        problem.linear * coef,
        coef * (k_beta if problem.diagonal is None else k_beta + problem.diagonal * coef),
        abs(coef) * xp.sqrt(abs(problem.by_variable(gram.diagonal))),
        (problem.lower > 0) | (problem.upper < 0),
    )
    linear = xp.maximum(linear, 0)
    allowed = (state.status == RUNNING) & (without_zero == 0) & (problem.totals == 0).all(0)
    rising = allowed & state.is_cone & (linear > 0)
    unbounded = rising & (quadratic <= gram.rounding * mass**2)
    too_small = rising & ~unbounded & (linear > 1.25 * quadratic)
    too_large = allowed & (state.steps == 0) & (quadratic > _OVERSHOOT * linear)
    scale = xp.where(too_small | too_large, linear / quadratic, 1)
    if (own := state.decomposition) and own.active is not None:
        own = own._replace(last_k_beta=scale * own.last_k_beta, pending=scale * own.pending)
    primal = state.primal and state.primal._replace(weights=scale * state.primal.weights)
    coef, k_beta = scale * state.coef, scale * state.k_beta
    return state._replace(coef=coef, k_beta=k_beta, decomposition=own, primal=primal), unbounded


def _improve(
    problem: Problem, gram: TiledGram, state: State, found: Violations, budget: Budget
) -> tuple[State, Values, Values]:
    """Optimise a working set. Also return its rows and their changes in β, to be added to Kβ."""
    get = problem.layout.get
    index = working_set(problem, found, state.decomposition.kept, gram.size)
    new = _optimise(problem, gram, state, found, problem.layout.in_order(index), budget)
    lower, upper, before, after = (
        get(values, index) for values in (problem.lower, problem.upper, state.coef, new.coef)
    )
    # Free variables are kept first, and then the newest, which takes far fewer iterations than any
    # other choice.
    free_first = problem.xp.argsort(~((lower < after) & (after < upper)), stable=True)
    own = state.decomposition._replace(kept=index[free_first[: gram.size // 2]])
    return new._replace(decomposition=own), problem.rows_of(index), after - before


def working_set(problem: Problem, found: Violations, kept: Values, size: int) -> Values:
    """Select the next working set: each group's worst violators, and the `kept` variables.

    Keeping half of the last working set stops iterations from undoing each other.
    """
    xp, n = problem.xp, len(found.up)
    # Measured from the middle, the gradient keeps its digits in float32 however small the gap.
    scores = found.negative_gradient - problem.spread(found.middle)
    kept = xp.where(at(found.up | found.low, kept), kept, n)
    groups = problem.members if len(problem.totals) else [True]
    if len(groups) > 2:
        # The worst group makes sure of progress, and all others compete for the remaining places.
        groups = groups[(found.highest - found.lowest).argmax()], True
    share = (size - len(kept)) // (2 * len(groups))
    unused, picks = put(xp.ones(n, bool), kept, False), []
    for members in groups:
        for sign, eligible in (1, found.up & members), (-1, found.low & members):
            picks.append(problem.layout.top(sign * scores, eligible & unused, share))
            unused = put(unused, picks[-1], False)
    return xp.concatenate([*picks, kept]).astype(np.int32)


def _optimise(
    problem: Problem,
    gram: StoredGram | TiledGram,
    state: State,
    found: Violations,
    index: Values | None,
    budget: Budget,
    finishes: bool = True,
) -> State:
    """Optimise the variables at `index`, or all of them if it is None. Kβ is not updated.

    SMO runs first. Newton's method takes over once SMO has spent as long on one tolerance as
    Newton's method would need.
    """
    xp, layout, movable = problem.xp, problem.layout, found.up | found.low

    def get(values: Values | None) -> Values | None:
        return values if index is None or values is None else layout.get(values, index)

    # Solving a working set much further than the rest of the problem is wasted work. A set that
    # holds all the violators stops only so that its gradient can be centred again. Going past the
    # goal leaves room for rounding.
    needed = movable if index is None else violating(problem, found)
    goal = _goal(problem, state, budget)
    holds_all = index is None or layout.sum(at(needed, index)) == layout.sum(needed)
    tol = xp.where(
        holds_all, xp.maximum(goal / 10, state.gap / 200), xp.maximum(goal / 2, state.gap / 10)
    )
    centred = found.negative_gradient - problem.spread(found.middle)
    block = gram.block(problem.row_map if index is None else problem.rows_of(index))
    diagonals = problem.by_variable(gram.diagonal), problem.diagonal
    vectors = [*map(get, (*diagonals, problem.lower, problem.upper, problem.members, state.coef))]
    negative_gradient = xp.where(get(movable), get(centred), 0)
    left = (state.status == RUNNING) * (budget.max_steps - state.steps)
    subproblem = Subproblem._make((block, *vectors, negative_gradient, tol, left))
    n_free = ((subproblem.lower < subproblem.coef) & (subproblem.coef < subproblem.upper)).sum(0)
    patience = layout.backend.newton_cost(len(subproblem.coef), n_free) - state.stalled
    if budget.restarts:
        # SMO would find the free variables all over again, unless Newton's method has failed.
        patience -= (holds_all & (state.stalled >= 0)) * _STEPS_PER_FREE * n_free
    # If the free variables are many, those outside the working set would undo an exact solve. So
    # SMO's steps then count as a stall only if it cannot solve even the working set.
    crowded = index is not None and layout.sum(problem.free(state.coef)) > _MOST_FREE * len(index)

    def by_smo() -> tuple[Values, ...]:
        limit = xp.minimum(left, xp.clip(patience, 0, _STEPS_PER_ITERATION)).astype(np.int32)
        coef, steps, progressed = layout.backend.optimise(subproblem._replace(max_steps=limit))
        stalled = state.stalled + xp.where(crowded & (steps < limit), 0, steps)
        return coef, steps, progressed & (patience > 0), stalled

    def by_newton() -> tuple[Values, ...]:
        tol = xp.where(holds_all | crowded, goal / 10, subproblem.tol)
        coef, steps, helped = newton.optimise(layout.of_one, subproblem._replace(tol=tol))
        # After a failure, SMO takes as many steps again as it has so far before the next try.
        return coef, steps, np.True_, xp.where(helped, 0, -state.steps)

    stalls = finishes and (patience <= 0) & (left > 0)
    outcome = layout.backend.cond(stalls, by_newton, by_smo) if finishes else by_smo()
    coef, steps, progressed, stalled = layout.agreed(outcome)
    if index is not None:
        # NaN in K stalls the pairs that it touches, and would then never reach Kβ.
        live = subproblem.lower < subproblem.upper
        sound = layout.backend.cond(
            progressed, lambda: np.True_, lambda: xp.isfinite(block).all(where=live[:, None] & live)
        )
        coef = put(state.coef, index, xp.where(layout.agreed(sound) | ~live, coef, np.nan))
    return state._replace(
        coef=coef,
        steps=state.steps + steps,
        stalled=stalled,
        attainable=xp.where(progressed, state.attainable, state.gap),
    )
