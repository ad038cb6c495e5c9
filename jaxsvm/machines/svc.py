"""Support vector classification of two classes, in its C form and its nu form."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxsvm.dual.problem import Problem, Solution
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows
from jaxsvm.machines.calling import takes_one_row
from jaxsvm.machines.descriptions import described
from jaxsvm.machines.fitting import CACHE_SIZE, fit
from jaxsvm.machines.machine import Machine, per_machine
from jaxsvm.machines.terms import costs_of, squared_costs
from jaxsvm.runtime.arrays import Values, namespace
from jaxsvm.runtime.pytrees import pytree

Loss = Literal["hinge", "squared_hinge", "squared"]


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Classifier(Machine):
    """A machine that separates two classes by the sign of f(x) = Σ β k(x, row) + b.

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
    margin : array of shape ()
        The width of the margin, 2 / ‖w‖.
    """

    n_groups: ClassVar[int] = 1  # The number of groups in its QP.
    separates_two_classes: ClassVar[bool] = True

    @staticmethod
    def problem_of(kernel: Kernel, rows: Rows, y: Values, C: Values, weights: Values) -> Problem:
        """Build the QP of one pair of classes."""
        return svc_problem(kernel, rows, y, C, weights)

    @takes_one_row
    def predict(self, X: Any) -> Array:
        """Predict the class of each row.

        Parameters
        ----------
        X : array-like, sparse matrix or pytree of arrays
            The n_queries rows to evaluate, in the form of the training rows, or a single row.

        Returns
        -------
        labels : Array of shape (n_queries,)
            1 where f(x) > 0, and −1 elsewhere. It is 0, which is no label, where f(x) is NaN or
            the fit failed.

        Raises
        ------
        ValueError
            If X is known to hold NaN or infinity, or this one machine's fit to have failed.
        """
        return self._labels(self.decision_function(X), _side, 0)

    @property
    @per_machine
    def slack(self) -> Values:
        """The slack ξ = max(0, 1 − y f(x)) of each training row, or 0 if it has no weight."""
        return self.layout.xp.maximum(self._shortfall(), 0)

    @property
    @per_machine
    def margin(self) -> Values:
        """The width of the margin in the kernel's feature space, 2 / ‖w‖."""
        return 2 / self.layout.xp.sqrt(self._squared_norm())

    @property
    @per_machine
    def primal_objective(self) -> Values:
        """The objective ½‖w‖² + C Σ weight · loss(ξ). A hard margin has only the first term."""
        return (
            self._squared_norm() / 2 + self.problem.losses(self.problem.linear * self.slack).sum()
        )

    @property
    def _positive(self) -> Values:
        """A mask of the training rows that have weight and are in the positive class."""
        return self.problem.upper > 0

    def _shortfall(self) -> Values:
        """Compute 1 − y f(x) for each training row, or 0 if it has no weight."""
        live, xp = self.problem.live, self.layout.xp
        values = self._k_beta(live) + self.offset
        return xp.where(live, 1 - xp.where(self._positive, values, -values), 0)


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class SquaredHingeClassifier(Classifier):
    """The `Classifier` whose loss is max(0, 1 − y f(x))²."""

    @staticmethod
    def problem_of(kernel: Kernel, rows: Rows, y: Values, C: Values, weights: Values) -> Problem:
        """Build the QP, in which a diagonal of 1 / (2 C · weight) replaces the bound C · weight."""
        limits, diagonal = squared_costs(C, weights)
        one = namespace(limits).ones_like(C)
        return replace(svc_problem(kernel, rows, y, one, limits), diagonal=diagonal)


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class LeastSquaresClassifier(Classifier):
    """The `Classifier` whose loss is (1 − y f(x))², so that β may have either sign."""

    @staticmethod
    def problem_of(kernel: Kernel, rows: Rows, y: Values, C: Values, weights: Values) -> Problem:
        """Build the squared hinge's QP without its constraints on the signs."""
        problem = SquaredHingeClassifier.problem_of(kernel, rows, y, C, weights)
        limits = problem.upper - problem.lower
        return replace(problem, lower=-limits, upper=limits)

    @property
    @per_machine
    def slack(self) -> Values:
        """The slack ξ = 1 − y f(x) of each training row, which is negative beyond the margin."""
        return self._shortfall()

    @property
    def _positive(self) -> Values:
        return self.problem.live & (self.problem.linear > 0)


_CLASSIFIERS = dict(
    hinge=Classifier, squared_hinge=SquaredHingeClassifier, squared=LeastSquaresClassifier
)


def classifier_for(loss: Loss) -> type[Classifier]:
    """Return the class of the machines that have this loss."""
    if not isinstance(loss, str) or loss not in _CLASSIFIERS:
        raise ValueError(f"loss must be 'hinge', 'squared_hinge' or 'squared', got {loss!r}.")
    return _CLASSIFIERS[loss]


def _side(values: Array) -> Array:
    return jnp.where(values > 0, 1, -1)


@described
def fit_svc(
    kernel: Kernel,
    X: Any,
    y: Any,
    *,
    C: ArrayLike = 1.0,
    loss: Loss = "hinge",
    fit_intercept: bool = True,
    sample_weight: Any = None,
    tol: ArrayLike = 1e-3,
    max_steps: ArrayLike | None = None,
    cache_size: float = CACHE_SIZE,
    mesh: Mesh | None = None,
    init: Any = None,
) -> Classifier:
    """Fit a classifier: minimise ½‖w‖² + C Σ weight · loss(1 − y f(x)).

    The decision function is f(x) = w·φ(x) + b. The dual quadratic program (QP) is solved by
    sequential minimal optimisation (SMO).

    The function composes with `jit`, `vmap`, `grad`, `jvp` and `hessian`, and computes in JAX's
    dtype for X. Derivatives reach the kernel's parameters, C, the weights and X.

    Parameters
    ----------
    $kernel $X
    y : array-like of shape (n_samples,)
        Two labels, such as ±1 or 0 and 1. One is above 0, and marks the positive class.
    C : float, default=1.0
        The cost of violating the margin. `inf` gives the hard margin.
    loss : {"hinge", "squared_hinge", "squared"}, default="hinge"
        The loss is max(0, ·), its square, or the plain square of the least-squares SVM. It is
        static.
    fit_intercept : bool, default=True
        Whether f has the constant b. It is static.
    $sample_weight $tol $max_steps $cache_size $mesh $init

    Returns
    -------
    machine : Classifier
        The fitted machine, a pytree with the methods `decision_function` and `predict`. Its
        attributes include `dual_coef`, `intercept`, `support`, `slack` and `margin`. Check
        `converged`, or `status` for the cause.

    Raises
    ------
    ValueError
        If a value is invalid, such as NaN in X, a negative C or a third label. If that value is
        traced, the fit has a failed `status` instead.

    References
    ----------
    - Boser, Guyon and Vapnik (1992). A training algorithm for optimal margin classifiers. Workshop
      on Computational Learning Theory, 144-152.
    - Cortes and Vapnik (1995). Support-vector networks. Machine Learning 20(3), 273-297.
    - Fan, Chen and Lin (2005). Working set selection using second order information for training
      support vector machines. Journal of Machine Learning Research 6, 1889-1918.
    - Suykens and Vandewalle (1999). Least squares support vector machine classifiers. Neural
      Processing Letters 9(3), 293-300.

    Examples
    --------
    >>> from jaxsvm import kernels
    >>> machine = fit_svc(kernels.Linear(), [[0.0], [1.0], [3.0]], [-1, -1, 1], C=10)
    >>> machine.predict([[0.5], [2.5]]).tolist(), round(float(machine.margin), 3)
    ([-1, 1], 2.0)
    """
    kind = classifier_for(loss)
    options = sample_weight, tol, max_steps, cache_size, mesh, init, fit_intercept
    return fit(kind, kind.problem_of, kernel, X, dict(y=y, C=C), *options)


def svc_problem(kernel: Kernel, rows: Rows, y: Values, C: Values, weights: Values) -> Problem:
    """Build the classifier's QP: p = ±1, Σβ = 0, and y·β between 0 and C · weight."""
    xp = namespace(y, C, weights)
    signs = xp.where(xp.isnan(y) & (weights != 0), y, xp.where(y > 0, 1, -1))
    limits = costs_of(C, weights)
    lower, upper = xp.where(signs > 0, 0, -limits), xp.where(signs > 0, limits, 0)
    return Problem(kernel, rows, signs, lower, upper, np.zeros((1, *signs.shape[1:]), signs.dtype))


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class NuClassifier(Classifier):
    """The machine of nu-support vector classification, scaled to have its margins at f = ±1.

    The solver finds margins at ±ρ. As in LIBSVM, everything but the gap is then divided by ρ. The
    result is the `Classifier` of C = 1 / ρ, and has that machine's objectives.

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
    margin : array of shape ()
        The width of the margin, 2 / ‖w‖.
    """

    n_groups: ClassVar[int] = 2

    @staticmethod
    def problem_of(kernel: Kernel, rows: Rows, y: Values, nu: Values, weights: Values) -> Problem:
        """Build the QP of one pair of classes, with nu lowered to the largest feasible value.

        A fold may allow a lower nu than all the rows do, and a class without weight allows only 0.
        """
        xp, total = namespace(y, nu, weights), weights.sum(0)
        lighter = xp.minimum(*(xp.where(side, weights, 0).sum(0) for side in (y > 0, y <= 0)))
        largest = 2 * lighter / xp.where(total > 0, total, 1)
        return nu_svc_problem(kernel, rows, y, xp.where(nu > largest, largest, nu), weights)

    @property
    def unit(self) -> Values:
        return self.rho

    @property
    def rho(self) -> Values:
        """The position ρ of the margins before the scaling.

        It is never below the gap, because a smaller ρ cannot be told from 0, where there is no
        margin.
        """
        multipliers, xp = self.solution.multipliers, namespace(self.solution.multipliers)
        rho = xp.maximum((multipliers[..., 0] - multipliers[..., 1]) / 2, self.gap)
        return xp.where(rho == 0, 1, rho)

    @property
    def dual_coef(self) -> Values:
        """The signed coefficient β of each training row, after the division by ρ."""
        return self.solution.coef / self.rho[..., None]

    @property
    def offset(self) -> Values:
        """The intercept for rows from which the origin has been subtracted."""
        return self.solution.multipliers.mean(-1) / self.rho

    @property
    @per_machine
    def dual_objective(self) -> Values:
        """The dual objective Σ|β| − ½‖w‖²."""
        return abs(self.problem.totals).sum() / self.rho - self._squared_norm() / 2

    @property
    @per_machine
    def primal_objective(self) -> Values:
        """The primal objective ½‖w‖² + Σ weight · ξ / ρ."""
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


@described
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
    """Fit a nu-classifier: minimise ½‖w‖² + Σ weight · (max(0, ρ − y f(x)) − nu ρ).

    The minimum is over ρ and f(x) = w·φ(x) + b. As in LIBSVM, f is then divided by ρ, which puts
    the margins at ±1.

    The function composes with `jit`, `vmap`, `grad`, `jvp` and `hessian`, and computes in JAX's
    dtype for X. Derivatives reach the kernel's parameters, `nu`, the weights and X.

    Parameters
    ----------
    $kernel $X
    y : array-like of shape (n_samples,)
        Two labels, such as ±1 or 0 and 1. One is above 0, and marks the positive class.
    nu : float, default=0.5
        At most this share of the weight violates the margin, and at least this share is on support
        vectors. A value above twice the lighter class's share is infeasible. One that is too small
        for the classes' overlap leaves no margin. Either gives the status `INFEASIBLE`.
    $sample_weight
    tol : float, default=1e-3
        The solver stops once the maximal KKT violation, the machine's `gap`, is at most this. Both
        refer to the solution before the division by ρ, and `tol` is lowered if ρ is small.
    $max_steps $cache_size $mesh $init

    Returns
    -------
    machine : NuClassifier
        The fitted machine, a pytree with the methods `decision_function` and `predict`. Its
        attributes include `dual_coef`, `intercept`, `support`, `slack` and `margin`. Check
        `converged`, or `status` for the cause.

    Raises
    ------
    ValueError
        If a value is invalid, such as NaN in X, a nu above 1 or a third label. If that value is
        traced, the fit has a failed `status` instead.

    References
    ----------
    - Schölkopf, Smola, Williamson and Bartlett (2000). New support vector algorithms. Neural
      Computation 12(5), 1207-1245.
    - Chang and Lin (2011). LIBSVM: a library for support vector machines. ACM Transactions on
      Intelligent Systems and Technology 2(3), article 27.

    Examples
    --------
    >>> from jaxsvm import kernels
    >>> machine = fit_nu_svc(kernels.Linear(), [[0], [1], [3], [4]], [0, 0, 1, 1])
    >>> machine.predict([[2.5]]).tolist()
    [1]
    """
    options = sample_weight, tol, max_steps, cache_size, mesh, init
    return fit(NuClassifier, nu_svc_problem, kernel, X, dict(y=y, nu=nu), *options)


def nu_svc_problem(kernel: Kernel, rows: Rows, y: Values, nu: Values, weights: Values) -> Problem:
    """Build the nu-classifier's QP: p = 0, 0 ≤ y·β ≤ weight, and Σβ = ±nu Σ weight / 2 by class."""
    xp = namespace(y, nu, weights)
    problem = svc_problem(kernel, rows, y, xp.ones_like(nu), weights)
    half = nu * weights.sum(0) / 2
    group = (y > 0).astype(xp.int32)
    return replace(problem, linear=0 * problem.linear, totals=xp.stack([-half, half]), group=group)
