"""The derivative of a solution, from the optimality conditions rather than the solver's steps."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxsvm.dual.bordered import solve_bordered
from jaxsvm.dual.problem import Problem, Solution, Status, failed
from jaxsvm.runtime.arrays import matmul
from jaxsvm.runtime.settings import standard_numerics


@jax.custom_jvp
def is_differentiated(values: Any) -> Array:
    """Tell whether a derivative is being taken with respect to any of the values."""
    return jnp.array(False)


@partial(is_differentiated.defjvp, symbolic_zeros=True)
def _is_differentiated_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Any]:
    return jnp.array(bool(_moving(tangents))), np.zeros((), jax.dtypes.float0)


def prepared_for_derivative(
    problem: Problem, solution: Solution, differentiated: Array, entering: Array
) -> Solution:
    """Blank out an infeasible solution. If `entering`, add the removed variables to the margin set.

    A blank solution has NaN values. But a caller could not mask the gradient of NaN values, so
    while a derivative is being taken the values are 0, and only the gradient is NaN.
    """
    blank, missing = solution.status == Status.INFEASIBLE, jnp.where(differentiated, 0, jnp.nan)
    # With no groups there is no multiplier to carry the NaN, so the coefficients carry it.
    blank, filler = (blank, 0) if len(problem.totals) else (failed(solution.status), missing)
    coef, weights = jax.tree.map(
        lambda v: jnp.where(blank, filler, v), (solution.coef, solution.weights)
    )
    return solution._replace(
        coef=coef,
        weights=weights,
        multipliers=jnp.where(blank, missing, solution.multipliers),
        margin_set=solution.margin_set | blank & differentiated | entering & ~problem.live,
        pinned=solution.pinned & ~blank,
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def implicit(cache_size: float, problem: Problem, solution: Solution, tol: Array) -> Solution:
    """Return the solution unchanged, as a differentiable function of the problem that it solves."""
    return solution


@partial(implicit.defjvp, symbolic_zeros=True)
@standard_numerics()
def _implicit_jvp(
    cache_size: float, primals: tuple[Problem, Solution, Array], tangents: tuple[Problem, Any, Any]
) -> tuple[Solution, Solution]:
    """Differentiate the optimality conditions.

    The free variables F keep p − Hβ equal to their multiplier, and the others move with their
    bounds:

        H_FF dβ_F + db = d(p − Hβ)_F with β_F held still,   Σ dβ = d totals.

    The rule calls `implicit` again, which gives derivatives of every order.
    """
    (problem, _, tol), d_problem = primals, tangents[0]
    solution = implicit(cache_size, *primals)
    coef, margin_set = solution.coef, solution.margin_set & problem.live
    any_free = solution.pinned
    free = margin_set & problem.spread(any_free, ~failed(solution.status))
    d_lower, d_upper, d_totals = map(_dense, (d_problem.lower, d_problem.upper, d_problem.totals))
    rising, rates = coef == problem.upper, problem.live & ~free
    if _moving((d_problem.lower, d_problem.upper)):
        rising, rates = _with_entering(problem, solution, rising, rates)
    d_bounded = jnp.where(rates != 0, rates * jnp.where(rising, d_upper, d_lower), 0)

    def negative_gradient(problem: Problem, coef: Array) -> Array:
        return problem.negative_gradient(coef, problem.k_beta(coef, margin_set, solution.involved))

    d_negative_gradient = _tangent(negative_gradient, (problem, coef), (d_problem, d_bounded))
    d_sums = jnp.where(any_free, d_totals - problem.sums(d_bounded), 0)
    d_free, d_multipliers = solve_bordered(
        problem, free, any_free, jnp.where(free, d_negative_gradient, 0), d_sums, tol, cache_size
    )
    # A group with no free variable takes its multiplier from the ends of an interval, and those
    # ends move with the free variables of the other groups.
    if problem.group is not None:
        d_negative_gradient -= problem.by_variable(problem.k_beta(d_free, margin_set & ~free, free))
    d_multipliers = jnp.where(
        any_free, d_multipliers, problem.means(d_negative_gradient, margin_set)
    )

    # A failed fit has no derivative. The NaN depends on every input, so reverse mode sees it too.
    inputs = sum(tangent.sum() for tangent in _moving(d_problem).values())
    changes = dict(coef=d_bounded + d_free, multipliers=d_multipliers)
    if solution.weights is not None:
        changes["weights"] = _tangent(_weights, (problem, coef), (d_problem, changes["coef"]))
    flaws = {name: jnp.full_like(change, inputs) for name, change in changes.items()}
    changes = jax.tree.map(jnp.add, changes, nan_unless_zero(flaws, failed(solution.status)))
    return solution, jax.tree.map(_zero_tangent, solution)._replace(**changes)


def _with_entering(
    problem: Problem, solution: Solution, rising: Array, rates: Array
) -> tuple[Array, Array]:
    """Extend `rising` and `rates` to the removed variables, whose bounds may move away from 0.

    `rising` marks the variables that follow their upper bound, and `rates` says how fast each
    follows its bound.

    As its box opens, a removed variable follows the bound toward which its gradient points. With a
    term on the diagonal, it moves in proportion to that gradient.
    """
    entering = solution.margin_set & ~problem.live
    columns = solution.involved & problem.live | (solution.coef != 0)
    k_beta = problem.k_beta(solution.coef, entering, columns)
    excess = problem.negative_gradient(solution.coef, k_beta, solution.multipliers)
    own_rates = jnp.isfinite(excess)
    if problem.diagonal is not None:
        softened = own_rates & (problem.diagonal > 0) & (solution.coef == 0)
        own_rates = jnp.where(softened, abs(excess), own_rates)
    return jnp.where(entering, excess > 0, rising), jnp.where(entering, own_rates, rates)


def nan_unless_zero(tangents: Any, holds: Array) -> Any:
    """Return zeros, or if `holds` is True, NaN wherever a tangent or cotangent is not 0.

    A product with NaN would also spoil a gradient that the caller has masked. A linear solve is
    used because it is the one operation that JAX transposes without looking inside.
    """

    def solve(_: Any, sides: Any) -> Any:
        return jax.tree.map(
            lambda v: jnp.where(holds & (v != 0), jnp.nan, jnp.zeros_like(v)), sides
        )

    return lax.custom_linear_solve(lambda same: same, tangents, solve, symmetric=True)


def _weights(problem: Problem, coef: Array) -> Array:
    return matmul(problem.by_row(coef), problem.kernel._features(problem.prepared()))


def _tangent(function: Any, primals: tuple, tangents: tuple) -> Array:
    """Apply `jax.jvp` along only the leaves that move, so that a constant X costs nothing."""
    leaves, structure = jax.tree.flatten(primals)
    moving = _moving(tangents)

    def of_moving(moved: dict[int, Array]) -> Array:
        return function(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | moved).values()))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


def _moving(tangents: Any) -> dict[int, Array]:
    """Return the tangent leaves that are not known to be 0, keyed by position."""
    leaves = enumerate(jax.tree.leaves(tangents))
    return {i: t for i, t in leaves if type(t) is not SymbolicZero and t.dtype != jax.dtypes.float0}


def _dense(tangent: Any) -> Array:
    return jnp.zeros(tangent.shape, tangent.dtype) if type(tangent) is SymbolicZero else tangent


def _zero_tangent(primal: Array) -> Any:
    if jnp.issubdtype(primal.dtype, jnp.floating):
        return jnp.zeros_like(primal)
    return np.zeros(primal.shape, jax.dtypes.float0)
