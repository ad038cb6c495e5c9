"""Support vector regression, with a given tube or a given share of rows outside it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxsvm.dual.problem import Problem
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows
from jaxsvm.machines.calling import takes_one_row
from jaxsvm.machines.descriptions import described
from jaxsvm.machines.fitting import CACHE_SIZE, fit
from jaxsvm.machines.machine import Machine, per_machine
from jaxsvm.machines.terms import costs_of, squared_costs, tol_for_targets
from jaxsvm.runtime.arrays import Values, namespace
from jaxsvm.runtime.pytrees import pytree

Loss = Literal["absolute", "squared"]


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Regressor(Machine):
    """A machine that predicts f(x) = Σ β k(x, row) + b.

    Its QP has two variables per row. The first is for a target above the tube, and the second for a
    target below it.

    Attributes
    ----------
    dual_coef : array of shape (n_samples,)
        The signed coefficient β of each training row.
    intercept : array of shape ()
        The constant b in the decision function.
    coef : array of shape (n_features,)
        The weights w, for the `Linear` kernel only.
    support, free, bounded : array of shape (n_samples,)
        Masks of the support vectors, of those strictly inside their bounds, and of the others.
    slack : array of shape (n_samples,)
        The slack variable ξ of each training row.
    primal_objective, dual_objective : array of shape ()
        The two objectives, which are equal at the optimum.
    converged, status, steps, gap : array of shape ()
        Whether `tol` was met, the `Status`, the SMO steps, and the maximal KKT violation.
    epsilon : array of shape ()
        The half-width of the tube, or its mean if it differs from row to row.
    """

    @classmethod
    def scaled_tol(cls, tol: Values, problem: Problem, sample_gram: Callable[[], Values]) -> Values:
        return tol_for_targets(tol, problem, _targets(problem), problem.live[::2])

    @takes_one_row
    def predict(self, X: Any) -> Array:
        """Predict the target of each row.

        Parameters
        ----------
        X : array-like, sparse matrix or pytree of arrays
            The n_queries rows to evaluate, in the form of the training rows, or a single row.

        Returns
        -------
        values : Array of shape (n_queries,)
            The value f(x) of each row.
        """
        return self.decision_function(X)

    @property
    def dual_coef(self) -> Values:
        """The signed coefficient β of each training row, which is the sum of its two variables."""
        return self.solution.coef[..., ::2] + self.solution.coef[..., 1::2]

    @property
    def targets(self) -> Values:
        """The target y of each training row."""
        return _targets(self.problem)

    @property
    def epsilon(self) -> Values:
        """The half-width of the tube, which the nu form finds for itself."""
        linear, multipliers = self.problem.linear, self.solution.multipliers
        stated = (linear[..., 1::2] - linear[..., ::2]).mean(-1, where=self.problem.live[..., ::2])
        return (stated + (multipliers[..., :1] - multipliers[..., -1:]).sum(-1)) / 2

    @property
    def free(self) -> Values:
        """A mask of the support vectors strictly inside their bounds, on the edge of the tube."""
        return self.support & (abs(self.dual_coef) < self.problem.upper[..., ::2])

    @property
    @per_machine
    def slack(self) -> Values:
        """How far each training row lies outside the tube, and 0 for a row without weight."""
        excess, xp = self._residuals(), self.layout.xp
        return xp.maximum(xp.maximum(excess[::2], -excess[1::2]), 0)

    @property
    @per_machine
    def primal_objective(self) -> Values:
        """The objective ½‖w‖² + C Σ weight · loss(ξ). The nu form adds C nu ε Σ weight."""
        return self._primal_objective()

    @classmethod
    def variables(cls, dual_coef: Array, problem: Problem) -> Values:
        return jnp.stack([dual_coef.clip(min=0), dual_coef.clip(max=0)], 1).ravel()


def _targets(problem: Problem) -> Values:
    return (problem.linear[..., ::2] + problem.linear[..., 1::2]) / 2


@described
def fit_svr(
    kernel: Kernel,
    X: Any,
    y: Any,
    *,
    C: ArrayLike = 1.0,
    epsilon: Any = 0.1,
    loss: Loss = "absolute",
    fit_intercept: bool = True,
    sample_weight: Any = None,
    tol: ArrayLike = 1e-3,
    max_steps: ArrayLike | None = None,
    cache_size: float = CACHE_SIZE,
    mesh: Mesh | None = None,
    init: Any = None,
) -> Regressor:
    """Fit a regressor: minimise ½‖w‖² + C Σ weight · loss(max(0, |y − f(x)| − epsilon)).

    The prediction is f(x) = w·φ(x) + b. The squared loss with `epsilon=0` gives the least-squares
    SVM, which is kernel ridge regression with an intercept and a ridge of 1 / (2 C).

    The function composes with `jit`, `vmap`, `grad`, `jvp` and `hessian`, and computes in JAX's
    dtype for X. Derivatives reach the kernel's parameters, C, `epsilon`, y, the weights and X.

    Parameters
    ----------
    $kernel $X
    y : array-like of shape (n_samples,)
        The targets.
    C : float, default=1.0
        The cost of a target outside the tube.
    epsilon : float or array-like of shape (n_samples,), default=0.1
        The half-width of the tube in which an error costs nothing, for all rows or for each.
    loss : {"absolute", "squared"}, default="absolute"
        Whether the distance from the tube counts as it is, or squared. It is static.
    fit_intercept : bool, default=True
        Whether f has the constant b. It is static.
    $sample_weight
    tol : float, default=1e-3
        The solver stops once the maximal KKT violation, the machine's `gap`, is at most this. It is
        in the units of y, and is scaled down if the targets span less than 1.
    max_steps : int, default=None
        The limit on SMO steps. The default is a million plus 10,000 per variable of the QP, which
        has two variables per row.
    $cache_size $mesh $init

    Returns
    -------
    machine : Regressor
        The fitted machine, a pytree with the methods `decision_function` and `predict`. Its
        attributes include `dual_coef`, `intercept`, `support`, `slack` and `epsilon`. Check
        `converged`, or `status` for the cause.

    Raises
    ------
    ValueError
        If a value is invalid, such as NaN in X or a negative weight. If that value is traced, the
        fit has a failed `status` instead.

    References
    ----------
    - Drucker, Burges, Kaufman, Smola and Vapnik (1997). Support vector regression machines.
      Advances in Neural Information Processing Systems 9.
    - Smola and Schölkopf (2004). A tutorial on support vector regression. Statistics and Computing
      14(3), 199-222.
    - Suykens, Van Gestel, De Brabanter, De Moor and Vandewalle (2002). Least Squares Support Vector
      Machines. World Scientific.

    Examples
    --------
    >>> from jaxsvm import kernels
    >>> machine = fit_svr(kernels.Linear(), [[0], [2]], [0, 3], C=10, epsilon=0.5)
    >>> machine.predict([[0], [4]]).round(3).tolist()
    [0.5, 4.5]
    """
    build_problem = svr_problem_for(loss)
    options = sample_weight, tol, max_steps, cache_size, mesh, init, fit_intercept
    return fit(Regressor, build_problem, kernel, X, dict(y=y, C=C, epsilon=epsilon), *options)


@described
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
    """Fit a nu-regressor: minimise ½‖w‖² + C Σ weight · (max(0, |y − f(x)| − ε) + nu ε).

    The minimum is over f(x) = w·φ(x) + b and also over ε, the half-width of the tube.

    The function composes with `jit`, `vmap`, `grad`, `jvp` and `hessian`, and computes in JAX's
    dtype for X. Derivatives reach the kernel's parameters, C, `nu`, y, the weights and X.

    Parameters
    ----------
    $kernel $X
    y : array-like of shape (n_samples,)
        The targets.
    C : float, default=1.0
        The cost of a target outside the tube. It must be finite.
    nu : float, default=0.5
        At most this share of the weight lies outside the tube, and at least this share is on
        support vectors.
    $sample_weight
    tol : float, default=1e-3
        The solver stops once the maximal KKT violation, the machine's `gap`, is at most this. It is
        in the units of y, and is scaled down if the targets span less than 1.
    max_steps : int, default=None
        The limit on SMO steps. The default is a million plus 10,000 per variable of the QP, which
        has two variables per row.
    $cache_size $mesh $init

    Returns
    -------
    machine : Regressor
        The fitted machine, a pytree with the methods `decision_function` and `predict`. Its
        attributes include `dual_coef`, `intercept`, `support`, `slack` and the `epsilon` that was
        found. Check `converged`, or `status` for the cause.

    Raises
    ------
    ValueError
        If a value is invalid, such as NaN in X or a negative weight. If that value is traced, the
        fit has a failed `status` instead.

    References
    ----------
    - Schölkopf, Smola, Williamson and Bartlett (2000). New support vector algorithms. Neural
      Computation 12(5), 1207-1245.
    - Chang and Lin (2011). LIBSVM: a library for support vector machines. ACM Transactions on
      Intelligent Systems and Technology 2(3), article 27.

    Examples
    --------
    >>> from jaxsvm import kernels
    >>> fit_nu_svr(kernels.Linear(), [[0], [2]], [0, 3], C=10).predict([[4]]).round(2).tolist()
    [6.0]
    """
    options = sample_weight, tol, max_steps, cache_size, mesh, init
    return fit(Regressor, nu_svr_problem, kernel, X, dict(y=y, C=C, nu=nu), *options)


def svr_problem_for(loss: Loss) -> Callable[..., Problem]:
    """Return the function that builds the QP of this loss."""
    if loss not in ("absolute", "squared"):
        raise ValueError(f"loss must be 'absolute' or 'squared', got {loss!r}.")
    return svr_problem if loss == "absolute" else squared_svr_problem


def svr_problem(
    kernel: Kernel, rows: Rows, y: Values, C: Values, epsilon: Values, weights: Values
) -> Problem:
    """Build the regression QP: p = y ∓ ε, Σβ = 0, and ±β between 0 and C · weight."""
    xp = namespace(y, C, epsilon, weights)
    y, epsilon = (xp.where((weights == 0) & ~xp.isfinite(v), 0, v) for v in (y, epsilon))
    limits, zero = costs_of(C, xp.where(epsilon < 0, -1, weights)), xp.zeros_like(y)
    sides = (y - epsilon, y + epsilon), (zero, -limits), (limits, zero)
    linear, lower, upper = (xp.stack(side, 1).ravel() for side in sides)
    row_map = xp.arange(len(y), dtype=xp.int32).repeat(2)
    return Problem(kernel, rows, linear, lower, upper, np.zeros(1, y.dtype), row_map=row_map)


def squared_svr_problem(
    kernel: Kernel, rows: Rows, y: Values, C: Values, epsilon: Values, weights: Values
) -> Problem:
    """Build the squared loss's QP, where a diagonal of 1 / (2 C · weight) replaces ±C · weight."""
    limits, diagonal = squared_costs(C, weights)
    problem = svr_problem(kernel, rows, y, namespace(limits).ones_like(C), epsilon, limits)
    return replace(problem, diagonal=diagonal.repeat(2))


def nu_svr_problem(
    kernel: Kernel, rows: Rows, y: Values, C: Values, nu: Values, weights: Values
) -> Problem:
    """Build the nu-regression QP: p = y, and Σβ = ±C nu Σ weight / 2 on each side of the tube."""
    xp = namespace(y, C, nu, weights)
    problem = svr_problem(kernel, rows, y, C, xp.zeros_like(C), weights)
    half = xp.where(nu > 1, -1, C * nu * weights.sum() / 2)
    group = xp.arange(2 * len(y), dtype=xp.int32) % 2
    return replace(problem, totals=xp.stack([half, -half]), group=group)
