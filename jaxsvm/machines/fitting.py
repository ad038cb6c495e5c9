"""What every `fit_*` function does before and after it builds its QP."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxsvm.dual.derivative import implicit, is_differentiated, prepared_for_derivative
from jaxsvm.dual.feasible import carry_over
from jaxsvm.dual.gram import BLOCK
from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.dual.problem import Budget, Problem, Solution, Status, default_max_steps, failed
from jaxsvm.dual.traced import has_stalled, solve
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rounded, Rows, as_array, take
from jaxsvm.machines import checks
from jaxsvm.machines.centring import centred, traced_sample
from jaxsvm.machines.inputs import Init, Inputs
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.padding import Resizing, can_pad
from jaxsvm.mesh.sharing import one_row_each
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.settings import standard_numerics

CACHE_SIZE = 1000  # MB
RESOLVED = 20  # A machine's own scale, such as a nu-classifier's margin, must span this many gaps.
REFINEMENTS = 5  # The most times that `tol` is lowered to achieve that.

M = TypeVar("M", bound=Machine)
BuildProblem = Callable[..., Problem]  # It takes a kernel, rows, `weights` and the SVM's arguments.


def starting_coef(machine_class: type[Machine], problem: Problem, init: Init) -> Array | None:
    """Return the coefficients to start from. None stands for β = 0, if that is feasible."""
    earlier, coef = init
    if earlier is not None:
        return carry_over(*lax.stop_gradient((earlier, coef, problem)))
    if coef is not None:
        return machine_class.variables(*lax.stop_gradient((coef, problem)))
    return None if machine_class.starts_at_zero(problem) else jnp.zeros_like(problem.linear)


def solved(
    machine_class: type[Machine],
    problem: Problem,
    start: Array | None,
    budget: Budget,
    cache_size: float,
    entering: Array,
) -> Solution:
    """Solve the problem from the coefficients `start`, as a differentiable function of it.

    `entering` tells whether a derivative may move the bounds of removed variables away from 0.
    The solver is a program of its own that never sees a tangent. So outside `jit`, a plain fit and
    its derivatives in every argument share one compilation of it.
    """
    budget = budget._replace(polishes=is_differentiated(problem))
    constants = *lax.stop_gradient((problem, start, budget)), entering
    # Newton's method is half of the solver's program, and most small problems never get to it. So
    # where the outcome can be read, it is compiled only once SMO alone has stalled.
    lazy = problem.size <= BLOCK and problem.layout == ONE_DEVICE and checks.is_known(constants)
    found, tol = _optimum(machine_class, cache_size, not lazy, *constants)
    if lazy and has_stalled(problem, found):
        found, tol = _optimum(machine_class, cache_size, True, *constants)
    return _differentiable(machine_class, cache_size, problem, found, tol)


@partial(bounded_jit, static_argnames=("machine_class", "cache_size", "finishes"))
@standard_numerics()
def _optimum(
    machine_class: type[Machine],
    cache_size: float,
    finishes: bool,
    problem: Problem,
    start: Array | None,
    budget: Budget,
    entering: Array,
) -> tuple[Solution, Array]:
    """Solve the problem without derivatives. Return the solution and the tolerance it used."""
    if budget.max_steps is None:
        budget = budget._replace(max_steps=jnp.int32(default_max_steps(problem.size)))
    if machine_class.gathers_rows(problem):
        problem = one_row_each(problem)
        start = None if start is None else jnp.pad(start, (0, problem.size - len(start)))
    run = partial(solve, problem, cache_size=cache_size, finishes=finishes)
    if machine_class.separates_two_classes and len(problem.totals) == 2:
        found, budget = _with_margin_resolved(run, start, budget)
    else:
        found = run(start, budget)
    return prepared_for_derivative(problem, found, budget.polishes, entering), budget.tol


@partial(bounded_jit, static_argnames=("machine_class", "cache_size"))
@standard_numerics()
def _differentiable(
    machine_class: type[Machine], cache_size: float, problem: Problem, found: Solution, tol: Array
) -> Solution:
    size = problem.size
    problem = one_row_each(problem) if machine_class.gathers_rows(problem) else problem
    # Without the checkpoint, a bare `grad` would compile a second program for the forward pass.
    found = jax.checkpoint(partial(implicit, cache_size), prevent_cse=False)(problem, found, tol)
    return found._replace(coef=found.coef[:size], margin_set=found.margin_set[:size])


def _with_margin_resolved(
    run: Callable[[Array | None, Budget], Solution], start: Array | None, budget: Budget
) -> tuple[Solution, Budget]:
    """Solve a nu-classifier's QP, and lower `tol` until it is well below the margin ρ.

    The machine is divided by ρ, and so is its error. Return the solution and the budget that was
    used.
    """

    def margin(found: Solution) -> Array:
        return (found.multipliers[0] - found.multipliers[1]) / 2

    def goes_on(state: tuple[Solution, Array, Array]) -> Array:
        found, tol, rounds = state
        unresolved = (found.status == Status.CONVERGED) & (margin(found) <= RESOLVED * tol)
        return (rounds == 0) | unresolved & (rounds <= REFINEMENTS)

    def refined(state: tuple[Solution, Array, Array]) -> tuple[Solution, Array, Array]:
        last, tol, rounds = state
        tol = jnp.where(rounds == 0, tol, tol / RESOLVED)
        left = budget._replace(tol=tol, max_steps=budget.max_steps - last.steps)
        found = run(last.coef, left)
        return found._replace(steps=last.steps + found.steps), tol, rounds + 1

    # The first round is in the loop too, so that the solver is compiled only once.
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, start, budget))._replace(coef=start)
    found, tol, rounds = lax.while_loop(goes_on, refined, (blank, budget.tol, jnp.int32(0)))
    enough = (found.gap <= budget.tol) & (margin(found) > RESOLVED * found.gap)
    # If steps remain and the gap still hides the margin, there is no margin at this precision.
    lost = (margin(found) <= 2 * found.gap) & (found.steps < budget.max_steps)
    ended = jnp.select([enough, lost], [Status.CONVERGED, Status.INFEASIBLE], Status.OUT_OF_STEPS)
    status = jnp.where((rounds == 1) | failed(found.status), found.status, ended)
    return found._replace(status=status), budget._replace(tol=tol)


def fit(
    machine_class: type[M],
    build_problem: BuildProblem,
    kernel: Kernel,
    X: Any,
    arguments: dict[str, Any],
    sample_weight: Any,
    tol: ArrayLike,
    max_steps: ArrayLike | None,
    cache_size: float,
    mesh: Mesh | None,
    init: Any,
    fit_intercept: bool = True,
) -> M:
    """Check the arguments, then build and solve the QP."""
    if not isinstance(fit_intercept, bool | np.bool_):
        raise TypeError(f"fit_intercept must be True or False, and static, got {fit_intercept!r}.")
    given = Inputs(kernel, X, mesh)

    def check(name: str, value: Any) -> Array:
        per_row = name == "y" or (name == "epsilon" and as_array(value, name).ndim > 0)
        return given.per_row(name, value) if per_row else given.number(name, value)

    checked = {name: check(name, value) for name, value in arguments.items()}
    checked["weights"] = given.weights(sample_weight)
    kept = checks.kept_rows(sample_weight, given.n)
    for name, value in arguments.items():
        checks.check_range(name, value, kept)
    if machine_class.separates_two_classes:
        checks.check_two_classes(arguments["y"], kept)
    rest = given.init(init, machine_class), given.budget(tol, max_steps), cache_size
    return fit_checked(
        machine_class, build_problem, given, kept, checked, *rest, bool(fit_intercept)
    )


def fit_checked(
    machine_class: type[M],
    build_problem: BuildProblem,
    given: Inputs,
    kept: np.ndarray,
    arguments: dict[str, Any],
    init: Init,
    budget: Budget,
    cache_size: float,
    fit_intercept: bool = True,
) -> M:
    """Build and solve the QP from checked `arguments`, which include the `weights`."""
    layout, (kernel, rows) = given.layout, given.for_fit(kept)
    pads = can_pad(layout, kernel, rows.rows, arguments, init, budget)

    def run(kernel: Kernel, rows: Rounded, arguments: dict, init: Init, budget: Budget) -> M:
        moves = fit_intercept and machine_class.moves_with_rows
        weights = None if kept.all() and not pads else arguments["weights"]
        rows, origin = centred(kernel, rows, weights, layout, moves)
        options = machine_class, build_problem, fit_intercept, layout
        problem, start, tol, entering = _stated(*options, kernel, rows, arguments, init, budget.tol)
        budget = budget._replace(tol=tol)
        solution = solved(machine_class, problem, start, budget, cache_size, entering)
        return machine_class.of(problem, solution, origin, tol)

    if not pads:
        return layout.entered(run)(kernel, rows, arguments, init, budget)
    resizing, (earlier, coef) = Resizing.padding(kernel, rows.rows), init
    init = resizing.problem(earlier), None if coef is None else resizing.per_variable(coef)
    machine = run(kernel, resizing.rows(rows), resizing.terms(arguments), init, budget)
    variables = len(arguments["linear"]) if "linear" in arguments else None
    return machine._resized(resizing.inverse(variables))


@partial(bounded_jit, static_argnames=("machine_class", "build_problem", "fit_intercept"))
@standard_numerics()
def _stated(
    machine_class: type[Machine],
    build_problem: BuildProblem,
    fit_intercept: bool,
    layout: Layout,
    kernel: Kernel,
    rows: Rows,
    arguments: dict[str, Array],
    init: Init,
    tol: Array,
) -> tuple[Problem, Array | None, Array, Array]:
    """Build the QP. Return it with the `start`, `tol` and `entering` that `solved` needs."""
    weights = arguments["weights"]
    checked = checks.weights_under(kernel, weights)
    if machine_class.separates_two_classes:
        # A negative weight makes a QP infeasible, and its derivative NaN.
        checked = jnp.where(checks.has_two_classes(arguments["y"], weights), checked, -1)
    arguments = arguments | dict(weights=checked)
    problem = replace(build_problem(kernel, layout.split(rows), **arguments), layout=layout)
    if not fit_intercept:
        problem = replace(problem, totals=problem.totals[:0])

    def sample_gram() -> Array:
        sample = take(kernel.prepare(rows), traced_sample(weights, layout))
        return kernel.gram(sample, sample).astype(tol.dtype)

    scaled_tol = lax.stop_gradient(machine_class.scaled_tol(tol, problem, sample_gram))
    entering = is_differentiated((weights, arguments.get("lower"), arguments.get("upper")))
    return problem, starting_coef(machine_class, problem, init), scaled_tol, entering
