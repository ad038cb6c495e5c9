"""Nu-support vector classification."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxsvm.dual.problem import Problem, Solution
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows
from jaxsvm.machines.fitting import CACHE_SIZE, fit
from jaxsvm.machines.machine import per_machine
from jaxsvm.machines.svc import Classifier, svc_problem
from jaxsvm.runtime.arrays import Values, namespace


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class NuClassifier(Classifier):
    """The solver finds margins at ±ρ. As in LIBSVM, all but the gap is divided by ρ.

    The result is the `Classifier` of C = 1 / ρ, and has that machine's objectives.
    """

    n_groups: ClassVar[int] = 2

    @staticmethod
    def problem_of(kernel: Kernel, rows: Rows, y: Values, nu: Values, weights: Values) -> Problem:
        """A fold may allow a lower nu than the whole does, and a class without weight only 0."""
        xp, total = namespace(y, nu, weights), weights.sum(0)
        lighter = xp.minimum(*(xp.where(side, weights, 0).sum(0) for side in (y > 0, y <= 0)))
        largest = 2 * lighter / xp.where(total > 0, total, 1)
        return nu_svc_problem(kernel, rows, y, xp.where(nu > largest, largest, nu), weights)

    @property
    def unit(self) -> Values:
        return self.rho

    @property
    def rho(self) -> Values:
        """Never below the gap: a smaller one cannot be told from 0, where there is no margin."""
        multipliers, xp = self.solution.multipliers, namespace(self.solution.multipliers)
        rho = xp.maximum((multipliers[..., 0] - multipliers[..., 1]) / 2, self.gap)
        return xp.where(rho == 0, 1, rho)

    @property
    def dual_coef(self) -> Values:
        return self.solution.coef / self.rho[..., None]

    @property
    def offset(self) -> Values:
        return self.solution.multipliers.mean(-1) / self.rho

    @property
    @per_machine
    def dual_objective(self) -> Values:
        """Σ|β| − ½‖w‖²."""
        return abs(self.problem.totals).sum() / self.rho - self._squared_norm() / 2

    @property
    @per_machine
    def primal_objective(self) -> Values:
        """½‖w‖² + Σ weight · ξ / ρ."""
        weights = self.problem.upper - self.problem.lower
        return self._squared_norm() / 2 + (weights * self.slack).sum() / self.rho

    @classmethod
    def scale(cls, problem: Problem, solution: Solution) -> Values:
        negative, positive = solution.multipliers
        return np.where(problem.totals.any(0), (negative - positive) / 2, np.inf)

    @classmethod
    def variables(cls, dual_coef: Array, problem: Problem) -> Values:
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


def nu_svc_problem(kernel: Kernel, rows: Rows, y: Values, nu: Values, weights: Values) -> Problem:
    """p = 0, y·β between 0 and the weight, and half of nu Σ weight in each class."""
    xp = namespace(y, nu, weights)
    problem = svc_problem(kernel, rows, y, xp.ones_like(nu), weights)
    half = nu * weights.sum(0) / 2
    group = (y > 0).astype(xp.int32)
    return replace(problem, linear=0 * problem.linear, totals=xp.stack([-half, half]), group=group)
