"""`SVR`, `NuSVR` and `QuantileSVR`: support vector regression with scikit-learn's interface."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from jax.sharding import Mesh
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_pinball_score

from jaxsvm.dual.problem import Problem
from jaxsvm.estimators import inputs
from jaxsvm.estimators.dual import DualEstimator, Fitted
from jaxsvm.estimators.method import KernelMethod
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.quantile import QuantileRegressor, Quantiles, quantile_problem, rearranged
from jaxsvm.machines.solving import Solver
from jaxsvm.machines.svr import Loss, Regressor, nu_svr_problem, svr_problem_for


class KernelRegressor(RegressorMixin, KernelMethod):
    """A regressor that predicts the values of its model."""

    _values: Callable[..., np.ndarray]
    _floor = -np.inf  # The lowest prediction, which an `AutoSVR` may raise.

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target of each row.

        Parameters
        ----------
        $X_new

        Returns
        -------
        values : ndarray of shape (n_queries,)
            The value f(x) of each row.
        """
        return np.maximum(self._values(self._new_rows(X)), self._floor)


class DualRegressor(KernelRegressor, DualEstimator):
    _kind: type[Machine] = Regressor
    _statement: Callable[..., Problem]
    _if_infeasible = "No function of this kernel keeps every target in the tube. Use a finite C."

    @inputs.fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the regressor.

        Parameters
        ----------
        $X_fit
        y : array-like of shape (n_samples,)
            The targets.
        $sample_weight

        Returns
        -------
        $self
        """
        X, y = self._training_data(X, y)
        weights = inputs.row_weights(sample_weight, len(y))
        arguments = dict(self._arguments(), y=y, weights=weights)
        self.__dict__.pop("_floor", None)
        with self._solver(X, weights) as solver:
            self._adopt(self._solve(solver, **arguments), solver, X, weights)
        return self

    def _arguments(self) -> dict[str, float]:
        """Check the parameters that `_statement` takes, and return them by name."""
        raise NotImplementedError

    def _solve(self, solver: Solver, **arguments: Any) -> Fitted:
        return solver.single(Regressor, self._statement, self._earlier(), **arguments)


@dataclass(eq=False, repr=False, kw_only=True)
class SVR(DualRegressor):
    """A support vector regressor: min ½‖w‖² + C Σ weight · loss(max(0, |y − f(x)| − epsilon)).

    The prediction is f(x) = w·φ(x) + b. The dual problem is solved by sequential minimal
    optimisation (SMO).

    Parameters
    ----------
    C : float, default=1.0
        The cost of a target outside the tube.
    epsilon : float, default=0.1
        The half-width of the tube in which an error costs nothing.
    loss : {"absolute", "squared"}, default="absolute"
        Whether the distance from the tube counts as it is, which aims at the median, or squared,
        which aims at the mean. With `epsilon=0` the squared loss gives the least-squares SVM, in
        which every row is a support vector.
    $kernel $degree $gamma $coef0 $tol
        It is in the units of y, and is scaled down if the targets span less than 1.
    $shrinking $cache_size $verbose $max_iter $max_time $warm_start $mesh

    Attributes
    ----------
    $support_ $support_vectors_ $n_support_ $dual_coef_ $intercept_ $coef_ $kernel_ $machine_
    $converged_ $status_ $fit_status_ $gap_ $steps_ $n_iter_ $free_ $bounded_
    slack_ : ndarray of shape (n_samples,)
        How far each training row lies outside the tube.
    $primal_objective_ $dual_objective_ $shape_fit_ $n_features_in_ $feature_names_in_

    References
    ----------
    - Drucker, Burges, Kaufman, Smola and Vapnik (1997). Support vector regression machines.
      Advances in Neural Information Processing Systems 9.
    - Smola and Schölkopf (2004). A tutorial on support vector regression. Statistics and Computing
      14(3), 199-222.
    - Fan, Chen and Lin (2005). Working set selection using second order information for training
      support vector machines. Journal of Machine Learning Research 6, 1889-1918.

    Examples
    --------
    >>> model = SVR(kernel="linear", C=10, epsilon=0.5).fit([[0], [2]], [0, 3])
    >>> model.predict([[4]]).round(3).tolist()
    [4.5]
    """

    _quicker = "LocalSVR"

    C: float = 1.0
    epsilon: float = 0.1
    loss: Loss = "absolute"
    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    shrinking: bool = True
    cache_size: float = CACHE_SIZE
    verbose: bool = False
    max_iter: int = -1
    max_time: float | None = None
    warm_start: bool = False
    mesh: Mesh | None = None

    @property
    def _statement(self) -> Callable[..., Problem]:  # type: ignore[override]
        return svr_problem_for(self.loss)

    def _arguments(self) -> dict[str, float]:
        C = inputs.number("C", self.C, inf=True)
        return dict(C=C, epsilon=inputs.number("epsilon", self.epsilon, strict=False))


@dataclass(eq=False, repr=False, kw_only=True)
class NuSVR(DualRegressor):
    """A nu-support vector regressor: min ½‖w‖² + C Σ weight · (max(0, |y − f(x)| − ε) + nu ε).

    The minimum is over f(x) = w·φ(x) + b and also over ε, so the fit finds the width of its tube.

    Parameters
    ----------
    nu : float, default=0.5
        At most this share of the weight lies outside the tube, and at least this share is on
        support vectors.
    C : float, default=1.0
        The cost of a target outside the tube. It must be finite.
    $kernel $degree $gamma $coef0 $tol
        It is in the units of y, and is scaled down if the targets span less than 1.
    $shrinking $cache_size $verbose $max_iter $max_time $warm_start $mesh

    Attributes
    ----------
    $support_ $support_vectors_ $n_support_ $dual_coef_ $intercept_ $coef_ $kernel_ $machine_
    $converged_ $status_ $fit_status_ $gap_ $steps_ $n_iter_ $free_ $bounded_
    slack_ : ndarray of shape (n_samples,)
        How far each training row lies outside the tube.
    $primal_objective_ $dual_objective_ $shape_fit_ $n_features_in_ $feature_names_in_

    References
    ----------
    - Schölkopf, Smola, Williamson and Bartlett (2000). New support vector algorithms. Neural
      Computation 12(5), 1207-1245.
    - Chang and Lin (2011). LIBSVM: a library for support vector machines. ACM Transactions on
      Intelligent Systems and Technology 2(3), article 27.

    Examples
    --------
    >>> NuSVR(kernel="linear", C=10).fit([[0], [2]], [0, 3]).predict([[4]]).round(3).tolist()
    [6.0]
    """

    _statement = staticmethod(nu_svr_problem)

    nu: float = 0.5
    C: float = 1.0
    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    shrinking: bool = True
    cache_size: float = CACHE_SIZE
    verbose: bool = False
    max_iter: int = -1
    max_time: float | None = None
    warm_start: bool = False
    mesh: Mesh | None = None

    def _arguments(self) -> dict[str, float]:
        return dict(C=inputs.number("C", self.C), nu=inputs.share("nu", self.nu))


@dataclass(eq=False, repr=False, kw_only=True)
class QuantileSVR(DualRegressor):
    """A quantile regressor: min ½‖w‖² + C Σ weight · max(q r, (q − 1) r), with r = y − f(x).

    At most a share q of the training weight lies below f(x) = w·φ(x) + b, and at most 1 − q above.
    Several quantiles are fitted one by one, and each row's predictions are then sorted. So they
    never cross, and their pinball loss is no higher for it.

    Parameters
    ----------
    quantile : float or array-like of shape (n_quantiles,), default=0.5
        q, strictly between 0 and 1. With a list, `predict` has a column for each, in its order.
    C : float, default=1.0
        The cost of an error. It should grow with the scale of y.
    $kernel $degree $gamma $coef0 $tol
        It is in the units of y, and is scaled down if the targets span less than 1.
    $cache_size $verbose $max_iter $max_time $warm_start $mesh

    Attributes
    ----------
    support_ : ndarray of shape (n_SV,)
        The indices of the support vectors among the training rows, which are nearly all of them.
    $support_vectors_
    dual_coef_ : ndarray or sparse matrix of shape (n_quantiles, n_SV)
        The coefficients β in f(x) = Σ β k(x, support vector) + b, before any sorting.
    intercept_ : ndarray of shape (n_quantiles,)
        The constant b of each quantile.
    coef_ : ndarray or sparse matrix of shape (n_quantiles, n_features)
        The weights w, for the linear kernel only.
    $kernel_
    machine_ : machine
        A property that gives the fitted machine, a pytree whose `predict` can be compiled and
        differentiated.
    converged_, status_, gap_, steps_ : bool, Status, float, int
        Whether `tol` was met, how the fit ended, the maximal KKT violation, and the SMO steps.
    free_, bounded_, slack_ : ndarray of shape (n_samples,) or (n_quantiles, n_samples)
        Masks of the rows that f passes through and of the other support vectors, and |y − f(x)|.
    primal_objective_, dual_objective_ : float or ndarray of shape (n_quantiles,)
        The two objectives, which are equal at the optimum.
    $n_features_in_ $feature_names_in_

    References
    ----------
    - Takeuchi, Le, Sears and Smola (2006). Nonparametric quantile estimation. Journal of Machine
      Learning Research 7, 1231-1264.
    - Chernozhukov, Fernández-Val and Galichon (2010). Quantile and probability curves without
      crossing. Econometrica 78(3), 1093-1125.

    Examples
    --------
    >>> model = QuantileSVR(quantile=[0.1, 0.5, 0.9]).fit([[0], [0], [0]], [1, 2, 9])
    >>> model.predict([[0]]).round(3).tolist()
    [[1.0, 2.0, 9.0]]
    """

    _kind, _statement = QuantileRegressor, staticmethod(quantile_problem)

    quantile: Any = 0.5
    C: float = 1.0
    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    cache_size: float = CACHE_SIZE
    verbose: bool = False
    max_iter: int = -1
    max_time: float | None = None
    warm_start: bool = False
    mesh: Mesh | None = None

    def predict(self, X: Any) -> np.ndarray:
        """Predict the quantiles of each row's target.

        Parameters
        ----------
        $X_new

        Returns
        -------
        values : ndarray of shape (n_queries,) or (n_queries, n_quantiles)
            It has columns if `quantile` is a list. A higher quantile's value is never lower.
        """
        values = self._values(self._new_rows(X))
        return values if values.ndim == 1 else rearranged(values, self._quantiles)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the share of the best constant's pinball loss that the model removes.

        That is `sklearn.metrics.d2_pinball_score`. R² would favour the mean over any quantile.

        Parameters
        ----------
        $X_new
        y : array-like of shape (n_queries,)
            Their targets.
        sample_weight : array-like of shape (n_queries,), default=None
            The weight of each row in the score.

        Returns
        -------
        score : float
            Its mean over the quantiles. The best is 1.
        """
        columns = zip(np.atleast_2d(self.predict(X).T), self._quantiles, strict=True)
        scores = [d2_pinball_score(y, f, sample_weight=sample_weight, alpha=q) for f, q in columns]
        return float(np.mean(scores))

    def _arguments(self) -> dict[str, Any]:
        given = np.atleast_1d(np.asarray(self.quantile, object))
        if not len(given) or not all(isinstance(q, Real) and 0 < float(q) < 1 for q in given):
            raise ValueError(
                "quantile must be a number or a list of numbers strictly between 0 and 1, got "
                f"{self.quantile!r}."
            )
        return dict(C=inputs.number("C", self.C), quantiles=given.astype(float))

    def _solve(self, solver: Solver, **arguments: Any) -> Fitted:
        self._quantiles, earlier = arguments.pop("quantiles"), self._earlier()
        starts = dict(enumerate(earlier.unstacked() if type(earlier) is Quantiles else [earlier]))
        machines = [
            solver.single(self._kind, quantile_problem, starts.get(k), quantile=q, **arguments)
            for k, q in enumerate(self._quantiles)
        ]
        return Quantiles.of(machines) if np.ndim(self.quantile) else machines[0]
