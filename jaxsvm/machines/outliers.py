"""Outlier detection: the one-class SVM, and support vector data description (SVDD).

The first separates the rows from the origin by a plane, and the second encloses them in a ball.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxsvm.dual.problem import Problem, Solution
from jaxsvm.kernels import Kernel, Linear
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import Rows, as_array
from jaxsvm.machines.calling import takes_one_row
from jaxsvm.machines.descriptions import described
from jaxsvm.machines.fitting import CACHE_SIZE, fit
from jaxsvm.machines.machine import Machine, per_machine, with_new_rows
from jaxsvm.runtime.arrays import Values, namespace
from jaxsvm.runtime.pytrees import pytree


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class OneClass(Machine):
    """A machine whose f(x) = Σ β k(x, row) + b is negative for outliers.

    Rows on the boundary have f = 0 only to within the tolerance. That much `leeway` is added to f,
    so that rounding makes none of them an outlier.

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
    """

    leeway: Values

    moves_with_rows: ClassVar[bool] = False

    @classmethod
    def of(cls, problem: Problem, solution: Solution, origin: Values | None, tol: Values) -> Self:
        return cls(problem, solution, origin, tol)

    @classmethod
    def scaled_tol(cls, tol: Values, problem: Problem, sample_gram: Callable[[], Values]) -> Values:
        """Scale `tol` to the range of f, which is about Σβ times the variance of φ(row).

        Either factor may be tiny.
        """
        gram, total = sample_gram(), problem.totals[0]
        xp = namespace(gram, total)
        variance = abs(gram.diagonal().mean() - gram.mean())
        reachable = 256 * xp.finfo(gram.dtype).eps * total * abs(gram).max()
        return xp.minimum(tol * total.clip(max=1), xp.maximum(tol * total * variance, reachable))

    @classmethod
    def scale(cls, problem: Problem, solution: Solution) -> Values:
        """Return ρ, which is all that separates f at a distant row from f on the boundary."""
        return abs(problem.means(problem.linear, solution.margin_set) - solution.multipliers)[0]

    @takes_one_row
    def predict(self, X: Any) -> Array:
        """Tell inliers from outliers.

        Parameters
        ----------
        X : array-like, sparse matrix or pytree of arrays
            The n_queries rows to evaluate, in the form of the training rows, or a single row.

        Returns
        -------
        labels : Array of shape (n_queries,)
            1 where f(x) ≥ 0, and −1 for an outlier. It is 0, which is no label, where f(x) is NaN
            or the fit failed.

        Raises
        ------
        ValueError
            If X is known to hold NaN or infinity, or this one machine's fit to have failed.
        """
        return self._labels(self.decision_function(X), _inside, 0)

    @property
    def offset(self) -> Values:
        """The intercept, with the leeway, for rows from which the origin has been subtracted."""
        return self.solution.multipliers[..., 0] + self.leeway

    @property
    @per_machine
    def slack(self) -> Values:
        """The slack ξ = max(0, −f(x)) of each training row, or 0 if it has no weight.

        Here f is taken without the leeway.
        """
        return self._shortfall()

    @property
    @per_machine
    def primal_objective(self) -> Values:
        """The primal objective ½‖w‖² + Σ weight · (ξ − nu ρ)."""
        tied = (self.problem.totals * self.solution.multipliers).sum()
        return self._squared_norm() / 2 + (self.problem.upper * self.slack).sum() + tied

    @classmethod
    def variables(cls, dual_coef: Array, problem: Problem) -> Values:
        size = abs(dual_coef).sum()
        return dual_coef * problem.totals[0] / jnp.where(size > 0, size, 1)

    def _shortfall(self) -> Values:
        problem, (coef, multipliers, *_) = self.problem, self.solution
        k_beta = self.unit * self._k_beta(problem.live)
        excess = problem.negative_gradient(coef, k_beta) - multipliers[0]
        return problem.xp.where(problem.live, problem.xp.maximum(excess, 0), 0)


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Ball(OneClass):
    """A machine with f(x) = radius² − ‖φ(x) − centre‖², which is negative for outliers.

    The centre is Σ β φ(row), where Σβ = 1. The solver and its gap work in the units of `OneClass`,
    which are nu Σ weight times larger.

    Attributes
    ----------
    dual_coef : array of shape (n_samples,)
        The signed coefficient β of each training row.
    intercept : array of shape ()
        The constant b in the decision function.
    coef : array of shape (n_features,)
        The centre, for the `Linear` kernel only.
    support, free, bounded : array of shape (n_samples,)
        Masks of the support vectors, of those strictly inside their bounds, and of the others.
    slack : array of shape (n_samples,)
        The slack variable ξ of each training row.
    primal_objective, dual_objective : array of shape ()
        The two objectives, which are equal at the optimum.
    converged, status, steps, gap : array of shape ()
        Whether `tol` was met, the `Status`, the SMO steps, and the maximal KKT violation.
    radius : array of shape ()
        The radius of the ball in the kernel's feature space.
    """

    moves_with_rows: ClassVar[bool] = True

    @takes_one_row
    def decision_function(self, X: Any, diagonal: Any = None) -> Array:
        """Compute f(x) = radius² − ‖φ(x) − centre‖² for each row.

        Parameters
        ----------
        X : array-like, sparse matrix or pytree of arrays
            The n_queries rows to evaluate, in the form of the training rows, or a single row.
        diagonal : array-like of shape (n_queries,), default=None
            The value k(x, x) of each row, which a precomputed kernel needs. The default for that
            kernel is the training rows' common value, or NaN if they have none.

        Returns
        -------
        values : Array of shape (n_queries,)
            The decision values, which are negative for outliers.
        """
        machine, rows = with_new_rows(self, X)
        given = None if diagonal is None else as_array(diagonal, "diagonal")
        return machine._decision_function(rows, given)

    @property
    def unit(self) -> Values:
        return self.problem.totals[..., 0]

    @property
    def dual_coef(self) -> Values:
        """The coefficient β of each training row in the centre. They add up to 1."""
        return self.solution.coef / self.problem.totals

    @property
    def offset(self) -> Values:
        """The intercept for rows from which the origin has been subtracted."""
        return 2 * super().offset / self.problem.totals[..., 0]

    @property
    def coef(self) -> Values:
        """The centre, for the `Linear` kernel."""
        centre = super().coef
        return centre if self.origin is None else centre + self.origin.reshape(centre.shape)

    @property
    def intercept(self) -> Values:
        """The constant b in f(x) = 2 Σ β k(x, row) − k(x, x) + b."""
        if type(self.kernel) is not Linear or self.origin is None:
            return self.offset
        origin = self.origin.reshape(self.coef.shape)
        return self.offset - ((2 * self.coef - origin) * origin).sum(-1)

    @property
    @per_machine
    def radius(self) -> Values:
        """The radius of the ball in the kernel's feature space."""
        return self.layout.xp.sqrt(self.layout.xp.maximum(self.squared_radius, 0))

    @property
    def squared_radius(self) -> Values:
        """The square of the radius, before it is clipped at 0."""
        return self.offset + self._squared_norm()

    @property
    @per_machine
    def slack(self) -> Values:
        """How far each training row's squared distance exceeds radius², or 0 without weight."""
        return 2 * self._shortfall() / self.problem.totals[0]

    @property
    @per_machine
    def primal_objective(self) -> Values:
        """The primal objective radius² + Σ weight · ξ / (nu Σ weight)."""
        problem = self.problem
        rest = 2 * self.solution.multipliers[0] + (problem.upper * self.slack).sum()
        return self._squared_norm() + rest / problem.totals[0]

    @property
    @per_machine
    def dual_objective(self) -> Values:
        """The dual objective Σ β k(row, row) − ‖centre‖²."""
        return (self.dual_coef * self.own_similarities).sum() - self._squared_norm()

    @property
    def own_similarities(self) -> Values:
        """The value k(row, row) of each training row."""
        return 2 * self.problem.linear / self.problem.totals

    @property
    def common_similarity(self) -> Values:
        """The k(row, row) that all training rows share, or NaN."""
        own, live = self.own_similarities, self.problem.live
        xp = namespace(own)
        lowest, highest = xp.where(live, own, xp.inf).min(), xp.where(live, own, -xp.inf).max()
        return xp.where(highest - lowest <= 1e-5 * highest, (lowest + highest) / 2, xp.nan)

    def _from_sums(
        self, sums: Values, own: Callable[[], Values] | None = None, given: Values | None = None
    ) -> Values:
        return ball_values(self, sums, own, given) + self.offset


def _inside(values: Array) -> Array:
    return jnp.where(values >= 0, 1, -1)


def ball_values(
    ball: Any, sums: Values, own: Callable[[], Values] | None, given: Values | None
) -> Values:
    """Return 2 Σ β k(x, row) − k(x, x), given the `sums` Σ β k(x, row).

    k(x, x) is `given`, or computed by `own`, or else the value that all training rows share.
    """
    if given is None:
        given = ball.common_similarity if own is None or holds_precomputed(ball.kernel) else own()
    return 2 * sums - given


@described
def fit_one_class(
    kernel: Kernel,
    X: Any,
    *,
    nu: ArrayLike = 0.5,
    sample_weight: Any = None,
    tol: ArrayLike = 1e-3,
    max_steps: ArrayLike | None = None,
    cache_size: float = CACHE_SIZE,
    mesh: Mesh | None = None,
    init: Any = None,
) -> OneClass:
    """Fit a one-class SVM: minimise ½‖w‖² + Σ weight · (max(0, −f(x)) − nu ρ).

    The decision function is f(x) = w·φ(x) − ρ, which is negative for outliers.

    The function composes with `jit`, `vmap`, `grad`, `jvp` and `hessian`, and computes in JAX's
    dtype for X. Derivatives reach the kernel's parameters, `nu`, the weights and X.

    Parameters
    ----------
    $kernel $X
    nu : float, default=0.5
        At most this share of the weight is on outliers, and at least this share is on support
        vectors.
    $sample_weight
    tol : float, default=1e-3
        The solver stops once the maximal KKT violation, the machine's `gap`, is at most this. It is
        scaled by min(1, nu Σ weight), and further if the kernel hardly varies.
    $max_steps $cache_size $mesh $init

    Returns
    -------
    machine : OneClass
        The fitted machine, a pytree with the methods `decision_function` and `predict`. Its
        attributes include `dual_coef`, `intercept`, `support`, `slack` and `gap`. Check
        `converged`, or `status` for the cause.

    Raises
    ------
    ValueError
        If a value is invalid, such as NaN in X or a negative weight. If that value is traced, the
        fit has a failed `status` instead.

    References
    ----------
    - Schölkopf, Platt, Shawe-Taylor, Smola and Williamson (2001). Estimating the support of a
      high-dimensional distribution. Neural Computation 13(7), 1443-1471.

    Examples
    --------
    >>> from jaxsvm import kernels
    >>> fit_one_class(kernels.RBF(0.1), [[0], [1], [2]], nu=0.1).predict([[1], [9]]).tolist()
    [1, -1]
    """
    options = sample_weight, tol, max_steps, cache_size, mesh, init
    return fit(OneClass, one_class_problem, kernel, X, dict(nu=nu), *options)


@described
def fit_svdd(
    kernel: Kernel,
    X: Any,
    *,
    nu: ArrayLike = 0.5,
    sample_weight: Any = None,
    tol: ArrayLike = 1e-3,
    max_steps: ArrayLike | None = None,
    cache_size: float = CACHE_SIZE,
    mesh: Mesh | None = None,
    init: Any = None,
) -> Ball:
    """Fit a ball: minimise radius² + Σ weight · max(0, −f(x)) / (nu Σ weight).

    This is support vector data description. The decision function is
    f(x) = radius² − ‖φ(x) − centre‖², which is negative for outliers. Where k(x, x) is constant,
    the boundary is that of `fit_one_class`. `tol` and `gap` are in that function's units.

    The function composes with `jit`, `vmap`, `grad`, `jvp` and `hessian`, and computes in JAX's
    dtype for X. Derivatives reach the kernel's parameters, `nu`, the weights and X.

    Parameters
    ----------
    $kernel $X
    nu : float, default=0.5
        At most this share of the weight is on outliers, and at least this share is on support
        vectors.
    $sample_weight
    tol : float, default=1e-3
        The solver stops once the maximal KKT violation, the machine's `gap`, is at most this. It is
        scaled by min(1, nu Σ weight), and further if the kernel hardly varies.
    $max_steps $cache_size $mesh $init

    Returns
    -------
    machine : Ball
        The fitted machine, a pytree with the methods `decision_function` and `predict`. Its
        attributes include `dual_coef`, `intercept`, `support`, `slack` and `radius`. Check
        `converged`, or `status` for the cause.

    Raises
    ------
    ValueError
        If a value is invalid, such as NaN in X or a negative weight. If that value is traced, the
        fit has a failed `status` instead.

    References
    ----------
    - Tax and Duin (2004). Support vector data description. Machine Learning 54(1), 45-66.

    Examples
    --------
    >>> from jaxsvm import kernels
    >>> round(float(fit_svdd(kernels.Linear(), [[0], [1], [4]], nu=0.1).radius), 2)
    2.0
    """
    options = sample_weight, tol, max_steps, cache_size, mesh, init
    return fit(Ball, svdd_problem, kernel, X, dict(nu=nu), *options)


def one_class_problem(kernel: Kernel, rows: Rows, nu: Values, weights: Values) -> Problem:
    """Build the one-class QP: p = 0, β between 0 and the weight, and Σβ = nu Σ weight."""
    xp = namespace(nu, weights)
    zero, total = xp.zeros_like(weights), nu * weights.sum()
    return Problem(kernel, rows, zero, zero, weights, xp.where(total == 0, -1.0, total)[None])


def svdd_problem(kernel: Kernel, rows: Rows, nu: Values, weights: Values) -> Problem:
    """Build SVDD's QP, which is the one-class QP with p = Σβ · k(row, row) / 2."""
    problem = one_class_problem(kernel, rows, nu, weights)
    return replace(problem, linear=problem.totals * kernel.diagonal(kernel.prepare(rows)) / 2)
