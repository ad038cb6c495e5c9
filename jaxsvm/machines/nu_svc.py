"""Nu-support vector classification."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxsvm.dual.problem import Problem, Solution
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows
from jaxsvm.machines.fitting import CACHE_SIZE, fit, namespace
from jaxsvm.machines.machine import per_lane
from jaxsvm.machines.svc import Classifier, svc_problem


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class NuClassifier(Classifier):
    """The solver finds margins at ±ρ. As in LIBSVM, all but the gap is divided by ρ.

    The result is the `Classifier` of C = 1 / ρ, and has that machine's objectives.
    """

    @property
    def rho(self) -> Array:
        """Never below the gap: a smaller one cannot be told from 0, where there is no margin."""
        multipliers, xp = self.solution.multipliers, namespace(self.solution.multipliers)
        rho = xp.maximum((multipliers[..., 0] - multipliers[..., 1]) / 2, self.gap)
        return xp.where(rho == 0, 1, rho)

    @property
    def dual_coef(self) -> Array:
        return self.solution.coef / self.rho[..., None]

    @property
    def offset(self) -> Array:
        return self.solution.multipliers.mean(-1) / self.rho

    @property
    @per_lane
    def dual_objective(self) -> Array:
        """Σ|β| − ½‖w‖²."""
        return abs(self.problem.totals).sum() / self.rho - self._squared_norm() / 2

    @property
    @per_lane
    def primal_objective(self) -> Array:
        """½‖w‖² + Σ weight · ξ / ρ."""
        weights = self.problem.upper - self.problem.lower
        return self._squared_norm() / 2 + (weights * self.slack).sum() / self.rho

    @classmethod
    def scale(cls, problem: Problem, solution: Solution) -> Any:
        negative, positive = solution.multipliers.T
        return np.where(problem.totals.any(1), (negative - positive) / 2, np.inf)

    @classmethod
    def variables(cls, dual_coef: Array, problem: Problem) -> Array:
        size = abs(dual_coef).sum()
        return dual_coef * abs(problem.totals).sum() / jnp.where(size > 0, size, 1)


def fit_nu_svc(
    kernel: Kernel,
    X: Any,
    y: Any,
    *,
    nu: ArrayLike = 0.5,
    sample_weight: Any = None,
    tol: ArrayLike = 1e-3,
    max_steps: ArrayLike | None = None,
    cache_size: float = CACHE_SIZE,
    mesh: Mesh | None = None,
    init: Any = None,
) -> NuClassifier:
    """Minimise ½‖w‖² + Σ weight · (max(0, ρ − y f(x)) − nu ρ), then divide f by ρ.

    At most a share `nu` of the weight violates the margin, and at least that share is on support
    vectors. A `nu` above twice the lighter class's share is infeasible. The other arguments are
    those of `fit_svc`, and derivatives also reach `nu`.

    Examples:
        >>> from jaxsvm import kernels
        >>> machine = fit_nu_svc(kernels.Linear(), [[0], [1], [3], [4]], [0, 0, 1, 1])
        >>> machine.predict([[2.5]]).tolist()
        [1]
    """
    options = sample_weight, tol, max_steps, cache_size, mesh, init
    return fit(NuClassifier, nu_svc_problem, kernel, X, dict(y=y, nu=nu), *options)


def nu_svc_problem(kernel: Kernel, rows: Rows, y: Array, nu: Array, weights: Array) -> Problem:
    """p = 0, y·β between 0 and the weight, and half of nu Σ weight in each class."""
    xp = namespace(y, nu, weights)
    problem = svc_problem(kernel, rows, y, xp.ones_like(nu), weights)
    half = nu * weights.sum() / 2
    group = (y > 0).astype(xp.int32)
    return replace(problem, linear=0 * problem.linear, totals=xp.stack([-half, half]), group=group)
