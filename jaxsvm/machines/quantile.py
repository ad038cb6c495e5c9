"""Quantile regression with the pinball loss."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxsvm.dual.layout import ONE_DEVICE
from jaxsvm.dual.problem import Problem
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rounded, Rows, take
from jaxsvm.machines.calling import takes_one_row
from jaxsvm.machines.descriptions import described
from jaxsvm.machines.dual import DualMachine
from jaxsvm.machines.fitting import CACHE_SIZE, fit
from jaxsvm.machines.machine import per_machine, prepare_new, with_new_rows
from jaxsvm.machines.stack import Stack
from jaxsvm.machines.terms import costs_of
from jaxsvm.runtime.arrays import Values, namespace
from jaxsvm.runtime.pytrees import pytree


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class QuantileRegressor(DualMachine):
    """A machine that predicts a quantile of the target as f(x) = Σ β k(x, row) + b.

    Attributes
    ----------
    dual_coef : array of shape (n_samples,)
        The signed coefficient β of each training row.
    intercept : array of shape ()
        The constant b in the decision function.
    coef : array of shape (n_features,)
        The weights w, for the `Linear` kernel only.
    support, free, bounded : array of shape (n_samples,)
        Masks of the support vectors, of those that f passes through, and of the others.
    slack : array of shape (n_samples,)
        The distance |y − f(x)| of each training row.
    primal_objective, dual_objective : array of shape ()
        The two objectives, which are equal at the optimum.
    converged, status, steps, gap : array of shape ()
        Whether `tol` was met, the `Status`, the SMO steps, and the maximal KKT violation.
    quantile : array of shape ()
        The quantile that was fitted.
    """

    moves_with_rows: ClassVar[bool] = True

    @classmethod
    def starts_at_zero(cls, problem: Problem) -> bool:
        return True

    @takes_one_row
    def predict(self, X: Any) -> Array:
        """Predict the quantile of each row's target.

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
    def targets(self) -> Values:
        """The target y of each training row."""
        return self.problem.linear

    @property
    def quantile(self) -> Values:
        """The quantile that was fitted."""
        above, below = self.problem.upper.sum(-1), -self.problem.lower.sum(-1)
        return above / (above + below)


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Quantiles(Stack):
    """A stack of machines, one for each quantile, which an estimator fits for several quantiles."""

    @classmethod
    def of(cls, machines: list[QuantileRegressor]) -> Self:
        bare = (replace(m._moved(None, None, ONE_DEVICE), origin=None) for m in machines)  # type: ignore[arg-type]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *bare)
        return cls(machines[0].problem.kernel, machines[0].rows, machines[0].origin, stacked)

    def unstacked(self) -> list[QuantileRegressor]:
        parts = (take(self.binaries, np.intp(k)) for k in range(len(self.binaries.status)))
        moved = (part._moved(self.kernel, self.rows, ONE_DEVICE) for part in parts)
        return [replace(part, origin=self.origin) for part in moved]

    @takes_one_row
    def decision_function(self, X: Any) -> Array:
        """Compute each quantile's own f(x), with a column for each. These may cross."""
        machine, rows = with_new_rows(self, X)
        return machine._values(rows)

    @takes_one_row
    def predict(self, X: Any) -> Array:
        """Predict with a column for each quantile, sorted so that they do not cross."""
        return rearranged(self.decision_function(X), self.quantile)

    @property
    def quantile(self) -> Values:
        return self.binaries.quantile

    @property
    def targets(self) -> Values:
        return self.binaries.targets[0]

    @per_machine
    def _values(self, X: Rounded) -> Values:
        return self._raw_scores(prepare_new(self.kernel, X, self.rows, self.origin))


def rearranged(values: Values, quantiles: Values) -> Values:
    """Sort each row's values into the order of the quantiles, so that they do not cross."""
    return namespace(values).sort(values)[:, quantiles.argsort().argsort()]


@described
def fit_quantile(
    kernel: Kernel,
    X: Any,
    y: Any,
    *,
    quantile: ArrayLike = 0.5,
    C: ArrayLike = 1.0,
    sample_weight: Any = None,
    tol: ArrayLike = 1e-3,
    max_steps: ArrayLike | None = None,
    cache_size: float = CACHE_SIZE,
    mesh: Mesh | None = None,
    init: Any = None,
) -> QuantileRegressor:
    """Fit a quantile: minimise ½‖w‖² + C Σ weight · max(q r, (q − 1) r), with r = y − f(x).

    At most a share q of the training weight lies below f(x) = w·φ(x) + b, and at most 1 − q above.

    The function composes with `jit`, `vmap`, `grad`, `jvp` and `hessian`, and computes in JAX's
    dtype for X. Derivatives reach the kernel's parameters, C, `quantile`, y, the weights and X.

    Parameters
    ----------
    $kernel $X
    y : array-like of shape (n_samples,)
        The targets.
    quantile : float, default=0.5
        q, strictly between 0 and 1.
    C : float, default=1.0
        The cost of an error.
    $sample_weight
    tol : float, default=1e-3
        The solver stops once the maximal KKT violation, the machine's `gap`, is at most this. It is
        in the units of y, and is scaled down if the targets span less than 1.
    $max_steps $cache_size $mesh $init

    Returns
    -------
    machine : QuantileRegressor
        The fitted machine, a pytree with the methods `decision_function` and `predict`. Its
        attributes include `dual_coef`, `intercept`, `support` and `slack`. Check `converged`, or
        `status` for the cause.

    Raises
    ------
    ValueError
        If a value is invalid, such as NaN in X or a negative weight. If that value is traced, the
        fit has a failed `status` instead.

    References
    ----------
    - Takeuchi, Le, Sears and Smola (2006). Nonparametric quantile estimation. Journal of Machine
      Learning Research 7, 1231-1264.

    Examples
    --------
    >>> from jaxsvm import kernels
    >>> machine = fit_quantile(kernels.Linear(), [[0], [0], [0]], [1, 2, 9], quantile=0.9)
    >>> machine.predict([[0]]).tolist()
    [9.0]
    """
    options = sample_weight, tol, max_steps, cache_size, mesh, init
    arguments = dict(y=y, quantile=quantile, C=C)
    return fit(QuantileRegressor, quantile_problem, kernel, X, arguments, *options)


def quantile_problem(
    kernel: Kernel, rows: Rows, y: Values, quantile: Values, C: Values, weights: Values
) -> Problem:
    """Build the quantile QP: p = y, Σβ = 0, and β between (q − 1) C · weight and q C · weight."""
    xp = namespace(y, quantile, C, weights)
    y = xp.where((weights == 0) & ~xp.isfinite(y), 0, y)
    weights = xp.where((quantile <= 0) | (quantile >= 1), -1, weights)
    lower, upper = -costs_of(C, (1 - quantile) * weights), costs_of(C, quantile * weights)
    return Problem(kernel, rows, y, lower, upper, np.zeros(1, y.dtype))


def pinball(f: Values, y: Values, quantile: Values) -> Values:
    """Return the pinball loss of each prediction."""
    return namespace(f, y, quantile).maximum(quantile * (y - f), (quantile - 1) * (y - f))
