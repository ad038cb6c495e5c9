"""Support vector regression, with a given tube or a given share of rows outside it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxsvm.dual.problem import Problem
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows
from jaxsvm.machines.fitting import CACHE_SIZE, costs_of, fit
from jaxsvm.machines.machine import Machine, per_machine
from jaxsvm.runtime.arrays import Values, namespace


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Regressor(Machine):
    """A machine whose rows have two variables each: for lying above the tube, then below it."""

    @classmethod
    def scaled_tol(cls, tol: Values, problem: Problem, sample_gram: Callable[[], Values]) -> Values:
        """The gap is in the units of y, so for small targets any f would be within `tol`."""
        targets, live = _targets(problem), problem.live[::2]
        xp = namespace(targets, live)
        spread = xp.where(live, targets, -xp.inf).max() - xp.where(live, targets, xp.inf).min()
        reachable = 256 * xp.finfo(targets.dtype).eps * abs(problem.linear).max()
        return xp.where(spread > 0, xp.minimum(tol, xp.maximum(tol * spread, reachable)), tol)

    def predict(self, X: Any) -> Values:
        """f(x) for each row of X."""
        return self.decision_function(X)

    @property
    def dual_coef(self) -> Values:
        return self.solution.coef[..., ::2] + self.solution.coef[..., 1::2]

    @property
    def offset(self) -> Values:
        return self.solution.multipliers.mean(-1)

    @property
    def targets(self) -> Values:
        return _targets(self.problem)

    @property
    def epsilon(self) -> Values:
        """The half-width of the tube, which the nu form finds for itself."""
        linear, multipliers = self.problem.linear, self.solution.multipliers
        stated = (linear[..., 1::2] - linear[..., ::2]).mean(-1, where=self.problem.live[..., ::2])
        return (stated + multipliers[..., 0] - multipliers[..., -1]) / 2

    @property
    def free(self) -> Values:
        return self.support & (abs(self.dual_coef) < self.problem.upper[..., ::2])

    @property
    @per_machine
    def slack(self) -> Values:
        """How far each training row lies outside the tube, and 0 for a row without weight."""
        problem, xp = self.problem, self.layout.xp
        live = problem.live[::2]
        excess = problem.linear - problem.by_variable(self._k_beta(live))
        excess = excess - problem.spread(self.solution.multipliers)
        return xp.where(live, xp.maximum(xp.maximum(excess[::2], -excess[1::2]), 0), 0)

    @property
    @per_machine
    def primal_objective(self) -> Values:
        """½‖w‖² + C Σ weight · ξ, and in the nu form, C nu ε Σ weight."""
        costs, xp = self.problem.upper[::2], self.layout.xp
        losses = (xp.where(xp.isinf(costs), 0, costs) * self.slack).sum()
        tied = (self.problem.totals * self.solution.multipliers).sum()
        return self._squared_norm() / 2 + losses + tied

    @classmethod
    def variables(cls, dual_coef: Array, problem: Problem) -> Values:
        return jnp.stack([dual_coef.clip(min=0), dual_coef.clip(max=0)], 1).ravel()


def _targets(problem: Problem) -> Values:
    return (problem.linear[..., ::2] + problem.linear[..., 1::2]) / 2


def fit_svr(
    kernel: Kernel,
    X: Any,
    y: Any,
    *,
    C: ArrayLike = 1.0,
    epsilon: ArrayLike = 0.1,
    sample_weight: Any = None,
    tol: ArrayLike = 1e-3,
    max_steps: ArrayLike | None = None,
    cache_size: float = CACHE_SIZE,
    mesh: Mesh | None = None,
    init: Any = None,
) -> Regressor:
    """Minimise ½‖w‖² + C Σ weight · max(0, |y − f(x)| − epsilon).

    The other arguments are those of `fit_svc`. Derivatives also reach `epsilon` and y.

    Examples:
        >>> from jaxsvm import kernels
        >>> machine = fit_svr(kernels.Linear(), [[0], [2]], [0, 3], C=10, epsilon=0.5)
        >>> machine.predict([[0], [4]]).round(3).tolist()
        [0.5, 4.5]
    """
    options = sample_weight, tol, max_steps, cache_size, mesh, init
    return fit(Regressor, svr_problem, kernel, X, dict(y=y, C=C, epsilon=epsilon), *options)


def fit_nu_svr(
    kernel: Kernel,
    X: Any,
    y: Any,
    *,
    C: ArrayLike = 1.0,
    nu: ArrayLike = 0.5,
    sample_weight: Any = None,
    tol: ArrayLike = 1e-3,
    max_steps: ArrayLike | None = None,
    cache_size: float = CACHE_SIZE,
    mesh: Mesh | None = None,
    init: Any = None,
) -> Regressor:
    """Minimise ½‖w‖² + C Σ weight · (max(0, |y − f(x)| − ε) + nu ε) over ε too.

    At most a share `nu` of the weight lies outside the tube. C is finite. The other arguments are
    those of `fit_svc`, and derivatives also reach `nu` and y.

    Examples:
        >>> from jaxsvm import kernels
        >>> fit_nu_svr(kernels.Linear(), [[0], [2]], [0, 3], C=10).predict([[4]]).round(2).tolist()
        [6.0]
    """
    options = sample_weight, tol, max_steps, cache_size, mesh, init
    return fit(Regressor, nu_svr_problem, kernel, X, dict(y=y, C=C, nu=nu), *options)


def svr_problem(
    kernel: Kernel, rows: Rows, y: Values, C: Values, epsilon: Values, weights: Values
) -> Problem:
    """p = y ∓ ε, Σβ = 0, and ±β between 0 and C · weight."""
    xp = namespace(y, C, epsilon, weights)
    y = xp.where((weights == 0) & ~xp.isfinite(y), 0, y)
    limits, zero = costs_of(C, xp.where(epsilon < 0, -1, weights)), xp.zeros_like(y)
    sides = (y - epsilon, y + epsilon), (zero, -limits), (limits, zero)
    linear, lower, upper = (xp.stack(side, 1).ravel() for side in sides)
    row_map = xp.arange(len(y), dtype=xp.int32).repeat(2)
    return Problem(kernel, rows, linear, lower, upper, zero[:1], row_map=row_map)


def nu_svr_problem(
    kernel: Kernel, rows: Rows, y: Values, C: Values, nu: Values, weights: Values
) -> Problem:
    """No ε, and half of C nu Σ weight on each side of the tube instead."""
    xp = namespace(y, C, nu, weights)
    problem = svr_problem(kernel, rows, y, C, xp.zeros_like(C), weights)
    half = xp.where(nu > 1, -1, C * nu * weights.sum() / 2)
    group = xp.arange(2 * len(y), dtype=xp.int32) % 2
    return replace(problem, totals=xp.stack([half, -half]), group=group)
