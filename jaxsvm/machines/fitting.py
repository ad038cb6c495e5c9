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
from jaxsvm.kernels import Kernel, Linear
from jaxsvm.kernels.capture import captured
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.product import whole_gram
from jaxsvm.kernels.rows import (
    SAMPLE,
    Rounded,
    Rows,
    as_array,
    bulk_origin,
    cast,
    copied,
    count,
    even_sample,
    float_dtype,
    take,
)
from jaxsvm.kernels.wrappers import suited
from jaxsvm.machines import checks
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.padding import Resizing, can_pad, is_eager
from jaxsvm.mesh.layouts import layout_of, with_inner_type
from jaxsvm.mesh.sharing import one_row_each
from jaxsvm.runtime.arrays import Values, namespace
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.settings import standard_numerics

CACHE_SIZE = 1000  # MB
RESOLVED = 20  # A machine's own scale, such as a nu-classifier's margin, must span this many gaps.
REFINEMENTS = 5  # The most times that `tol` is lowered to achieve that.

M = TypeVar("M", bound=Machine)
BuildProblem = Callable[..., Problem]  # It takes a kernel, rows, `weights` and the SVM's arguments.
# A warm start: (an earlier problem, its β), or (None, a `dual_coef`), or (None, None).
Init = tuple[Problem | None, Array | None]


class Inputs:
    """A function's arguments, checked for shape and cast to the dtype of X."""

    def __init__(self, kernel: Kernel, X: Any, mesh: Mesh | None = None) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError(f"kernel must be a Kernel, such as kernels.RBF(0.5), got {kernel!r}.")
        rows = kernel._rows(X)
        self.n, self.dtype = count(rows), float_dtype(rows)
        if self.n == 0:
            raise ValueError("X has no rows.")
        self.layout = layout_of(mesh)
        if self.n % self.layout.devices:
            raise ValueError(
                f"The mesh's {self.layout.devices} devices cannot share X's {self.n} rows equally. "
                "jaxsvm.shard_rows pads them with rows of weight 0."
            )
        rows = self.layout.placed(rows)
        self._kernel, self._X, self.rows = suited(kernel, rows), X, cast(rows, self.dtype)

    @property
    def kernel(self) -> Kernel:
        return self._adopted(self._with_defaults(np.ones(self.n, bool)))

    def _with_defaults(self, kept: np.ndarray) -> Kernel:
        """Complete the kernel from the `kept` rows, or from all if the weights are traced."""

        def rows() -> Rows:
            found = np.asarray(self.rows) if checks.is_known(self.rows) else self.rows
            return found[kept] if kept.any() else found

        return self._kernel._with_defaults(rows)

    def for_fit(self, kept: np.ndarray) -> tuple[Kernel, Rounded]:
        """Check the kernel and the `kept` rows, and return the kernel and the rows to fit on."""
        checks.check_kernel(self._kernel)
        checks.check_rows(self._kernel, self.rows, kept)
        kernel = self._adopted(captured(self._with_defaults(kept), self.rows))
        if checks.may_be_asymmetric(kernel) and kept.any() and is_eager(kernel, self.rows):
            self._check_symmetric(kernel, even_sample(kept)[::8])
        if _is_movable(kernel):
            remainder = Rounded.of(self._X, self.rows).remainder
            return kernel, Rounded(self.rows, self.layout.placed(remainder))
        if getattr(self.rows, "dtype", None) == np.float32:  # Integers may index, and stay exact.
            checks.check_digits(self._X, self.rows)
        return kernel, Rounded(self.rows)

    def _check_symmetric(self, kernel: Kernel, index: np.ndarray) -> None:
        if checks.is_known((kernel, self.rows)):
            rows = take(jax.device_get(self.rows), index)
            rows = rows.take(index, 1, mode="clip") if holds_precomputed(kernel) else rows
            checks.check_symmetric(np.asarray(whole_gram(kernel, rows)))

    def _adopted(self, kernel: Kernel) -> Kernel:
        return cast(with_inner_type(self.layout.adopted(copied(kernel))), self.dtype)

    def number(self, name: str, value: ArrayLike) -> Array:
        if np.ndim(value) != 0:
            raise ValueError(
                f"{name} must be one number, got shape {np.shape(value)}. Use jax.vmap for several."
            )
        return with_inner_type(jnp.asarray(self.layout.adopted(copied(value)), self.dtype))

    def per_row(self, name: str, values: Any) -> Array:
        array = as_array(values, name)
        if array.shape != (self.n,):
            raise ValueError(
                f"{name} must have shape {(self.n,)}, one per row of X, got {array.shape}."
            )
        if array.dtype != self.dtype and checks.is_known(array):
            # JAX would compile this conversion for each length.
            array = jax.device_put(np.asarray(array, self.dtype))
        return self.layout.placed(array).astype(self.dtype)

    def weights(self, sample_weight: Any) -> Array:
        return self.per_row(
            "sample_weight", np.ones(self.n) if sample_weight is None else sample_weight
        )

    def budget(self, tol: ArrayLike, max_steps: ArrayLike | None) -> Budget:
        """Build the budget. A `max_steps` of None stays None until the QP's size is known."""
        if max_steps is not None:
            if not isinstance(max_steps, jax.Array):
                max_steps = np.minimum(max_steps, np.iinfo(np.int32).max)
            max_steps = jnp.asarray(self.layout.adopted(max_steps), jnp.int32)
        return Budget(self.number("tol", tol), max_steps)

    def init(self, init: Any, machine_class: type[Machine]) -> Init:
        """Convert the user's `init` into a warm start for a machine of this class."""
        coef = None if init is None else self.per_row("init", getattr(init, "dual_coef", init))
        return self.earlier(init) if type(init) is machine_class else (None, coef)

    def earlier(self, machine: Machine) -> Init:
        problem = replace(machine.problem.with_rows(None, None), layout=self.layout)
        return cast(self.layout.adopted((problem, machine.solution.coef)), self.dtype)


def _is_movable(kernel: Kernel, moves_with_rows: bool = True) -> bool:
    """Tell whether a shift of all rows leaves the model unchanged."""
    return kernel.shift_invariant or (type(kernel) is Linear and moves_with_rows)


def origin_of(
    kernel: Kernel, rows: Rows, sample: Values, moves_with_rows: bool = True
) -> Values | None:
    """Choose a point among the rows at `sample`, if moving it to 0 leaves the model unchanged."""
    return _origin(rows, sample) if _is_movable(kernel, moves_with_rows) else None


def _origin(rows: Rows, sample: Values) -> Values | None:
    if not isinstance(rows, jax.Array | np.ndarray):
        return None
    return bulk_origin(rows.astype(float_dtype(rows)) if rows.dtype.kind != "f" else rows, sample)


def traced_sample(weights: Array, layout: Layout) -> Array:
    """Pick indices evenly among the rows with weight, as `even_sample` does, in compiled code."""
    live = layout.by_shard(layout.shard.cumsum, 0, 0)(weights > 0)
    ranks = jnp.linspace(1, live.max(), SAMPLE).astype(live.dtype)
    return jnp.searchsorted(live, ranks, method="compare_all")


def centred(
    kernel: Kernel,
    given: Rounded,
    weights: Array | None,
    layout: Layout,
    moves_with_rows: bool = True,
) -> tuple[Rows, Array | None]:
    """Return the rows to solve with, and the origin that has been subtracted from them.

    `weights` may be None if no row has a weight of 0, which leaves less to compile.
    """
    return _centred(_is_movable(kernel, moves_with_rows), layout, given, lax.stop_gradient(weights))


@partial(bounded_jit, static_argnames="movable")
@standard_numerics()
def _centred(
    movable: bool, layout: Layout, given: Rounded, weights: Array | None
) -> tuple[Rows, Array | None]:
    sample: Values
    if weights is None:
        rows, sample = given.rows, even_sample(np.ones(count(given.rows)))
    else:
        rows = jax.tree.map(partial(_made_finite, weights), given.rows)
        sample = traced_sample(weights, layout)
    origin = _origin(lax.stop_gradient(rows), sample) if movable else None
    return given._replace(rows=rows).less(origin), origin


def _made_finite(weights: Array, values: Array) -> Array:
    """Replace NaN and infinity in the rows of weight 0 by the heaviest row's values."""
    removed = (weights == 0).reshape(-1, *[1] * (values.ndim - 1))
    return jnp.where(removed & ~jnp.isfinite(values), take(values, weights.argmax()[None]), values)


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


def costs_of(C: Values, weights: Values) -> Values:
    """Return C · weight, with no NaN in value or derivative where C = inf meets a weight of 0."""
    xp = namespace(C, weights)
    hard = xp.isposinf(C)
    costs = xp.where(xp.isfinite(C) | (weights != 0) & ~hard, C, 0) * weights
    return xp.where(hard & (weights != 0), xp.where(weights > 0, xp.inf, weights), costs)


def squared_costs(C: Values, weights: Values) -> tuple[Values, Values]:
    """Return a squared loss's bounds, which are infinite, and its diagonal, 1 / (2 C · weight).

    A row without weight keeps the bound 2 C · weight, which is the rate at which it would enter.
    """
    costs = costs_of(C, weights)
    xp, soft = namespace(costs), namespace(costs).isfinite(costs) & (costs > 0)
    diagonal = xp.where(soft, 0.5 / xp.where(soft, costs, 1), costs == 0)
    return xp.where(costs > 0, xp.inf, 2 * costs), diagonal


def tol_for_targets(tol: Values, problem: Problem, targets: Values, live: Values) -> Values:
    """Scale `tol` down if the targets span less than 1.

    The gap is in the units of y, so for small targets any f would otherwise be within `tol`.
    """
    xp = namespace(targets, live)
    spread = xp.where(live, targets, -xp.inf).max() - xp.where(live, targets, xp.inf).min()
    reachable = 256 * xp.finfo(targets.dtype).eps * abs(problem.linear).max()
    return xp.where(spread > 0, xp.minimum(tol, xp.maximum(tol * spread, reachable)), tol)
