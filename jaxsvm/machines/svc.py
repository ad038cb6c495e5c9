"""C-support vector classification."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxsvm.dual.problem import Problem
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows
from jaxsvm.machines.fitting import CACHE_SIZE, costs_of, fit
from jaxsvm.machines.machine import Machine, per_machine
from jaxsvm.runtime.arrays import Values, namespace

Loss = Literal["hinge", "squared_hinge"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Classifier(Machine):
    """A machine that separates two classes."""

    n_groups: ClassVar[int] = 1  # Of its QP.

    @staticmethod
    def problem_of(kernel: Kernel, rows: Rows, y: Values, C: Values, weights: Values) -> Problem:
        """The QP of one pair of classes."""
        return svc_problem(kernel, rows, y, C, weights)

    @property
    def unit(self) -> Values:
        """The solver's β over `dual_coef`."""
        return namespace(self.gap).ones_like(self.gap)

    def predict(self, X: Any) -> Values:
        """1 where f(x) > 0, and −1 elsewhere."""
        return jnp.where(self.decision_function(X) > 0, 1, -1)

    @property
    @per_machine
    def slack(self) -> Values:
        """ξ = max(0, 1 − y f(x)) for each training row, and 0 for a row without weight."""
        live, xp = self.problem.live, self.layout.xp
        shortfall = 1 - xp.where(self.problem.upper > 0, 1, -1) * (self._k_beta(live) + self.offset)
        return xp.where(live, xp.maximum(shortfall, 0), 0)

    @property
    @per_machine
    def margin(self) -> Values:
        """2 / ‖w‖, the width of the margin in the kernel's feature space."""
        return 2 / self.layout.xp.sqrt(self._squared_norm())

    @property
    @per_machine
    def primal_objective(self) -> Values:
        """½‖w‖² + C Σ weight · loss(ξ). A hard margin has only the first term."""
        problem, xp = self.problem, self.layout.xp
        if problem.diagonal is None:
            costs = problem.upper - problem.lower
            losses = xp.where(xp.isinf(costs), 0, costs) * self.slack
        else:
            losses = _half_reciprocal(problem.diagonal) * self.slack**2
        return self._squared_norm() / 2 + losses.sum()


def fit_svc(
    kernel: Kernel,
    X: Any,
    y: Any,
    *,
    C: ArrayLike = 1.0,
    loss: Loss = "hinge",
    sample_weight: Any = None,
    tol: ArrayLike = 1e-3,
    max_steps: ArrayLike | None = None,
    cache_size: float = CACHE_SIZE,
    mesh: Mesh | None = None,
    init: Any = None,
) -> Classifier:
    """Minimise ½‖w‖² + C Σ weight · loss(1 − y f(x)), where f(x) = w·φ(x) + b.

    It composes with `jit`, `vmap`, `grad`, `jvp` and `hessian`. Derivatives reach the kernel's
    parameters, C, the weights and X. It computes in JAX's dtype for X.

    Args:
        kernel: The similarity φ(a)·φ(b).
        X: The training rows: an array, or a pytree of arrays with a common leading axis.
        y: One label per row; `y > 0` is the positive class.
        C: The cost of violating the margin; `inf` is the hard margin.
        loss: `"hinge"` or `"squared_hinge"`.
        sample_weight: A factor on C for each row; 0 removes the row.
        tol: The largest violation of the optimality conditions to accept.
        max_steps: A limit on pair updates, by default a million and 10,000 per row.
        cache_size: Working memory in MB, per `vmap` lane.
        mesh: Devices over which to spread the rows, whose number they must divide: see
            `shard_rows`. Under `vmap` they may take a lane each instead.
        init: An earlier machine, or its `dual_coef`, to start from. Its C, kernel and weights may
            differ. It carries no gradient.

    Returns:
        A machine. A failed fit raises nothing: check `converged`.

    Examples:
        >>> from jaxsvm import kernels
        >>> machine = fit_svc(kernels.Linear(), [[0.0], [1.0], [3.0]], [-1, -1, 1], C=10)
        >>> machine.predict([[0.5], [2.5]]).tolist(), round(float(machine.margin), 3)
        ([-1, 1], 2.0)
    """
    if loss not in ("hinge", "squared_hinge"):
        raise ValueError(f"loss must be 'hinge' or 'squared_hinge', got {loss!r}.")
    statement = svc_problem if loss == "hinge" else squared_hinge_problem
    options = sample_weight, tol, max_steps, cache_size, mesh, init
    return fit(Classifier, statement, kernel, X, dict(y=y, C=C), *options)


def svc_problem(kernel: Kernel, rows: Rows, y: Values, C: Values, weights: Values) -> Problem:
    """The dual: p = ±1, Σβ = 0, and y·β between 0 and C · weight."""
    xp = namespace(y, C, weights)
    signs = xp.where(xp.isnan(y) & (weights != 0), y, xp.where(y > 0, 1, -1))
    limits = costs_of(C, weights)
    lower, upper = xp.where(signs > 0, 0, -limits), xp.where(signs > 0, limits, 0)
    return Problem(kernel, rows, signs, lower, upper, xp.zeros_like(signs[:1]))


def squared_hinge_problem(
    kernel: Kernel, rows: Rows, y: Values, C: Values, weights: Values
) -> Problem:
    """No upper bound, and 1 / (2 C · weight) on the diagonal instead."""
    costs = costs_of(C, weights)
    xp = namespace(costs)
    unbounded = svc_problem(kernel, rows, y, xp.array(xp.inf, costs.dtype), costs)
    return replace(unbounded, diagonal=_half_reciprocal(xp.where(xp.isinf(costs), 0, costs)))


def _half_reciprocal(values: Values) -> Values:
    """1 / (2 values), and 0 with a finite derivative where they are 0."""
    xp = namespace(values)
    return xp.where(values > 0, 0.5 / xp.where(values > 0, values, 1), 0)
