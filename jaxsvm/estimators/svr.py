"""`SVR` and `NuSVR`: scikit-learn's interfaces to support vector regression."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jax.sharding import Mesh
from sklearn.base import RegressorMixin

from jaxsvm.dual.problem import Problem
from jaxsvm.estimators import inputs
from jaxsvm.estimators.dual import DualEstimator, Fitted
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.solving import Solver
from jaxsvm.machines.svr import Regressor, nu_svr_problem, svr_problem


class DualRegressor(RegressorMixin, DualEstimator):
    _kind: type[Machine] = Regressor
    _statement: Callable[..., Problem]
    _if_infeasible = "No function of this kernel keeps every target in the tube. Use a finite C."

    @inputs.fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the regressor.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows. For a precomputed kernel, X is their (n_samples, n_samples) Gram
            matrix. A `Kernel` may also take strings, or rows with more axes.
        y : array-like of shape (n_samples,)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row, which is 1 by default. A weight of k counts as k copies of its
            row.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        X, y = self._training_data(X, y)
        weights = inputs.row_weights(sample_weight, len(y))
        arguments = dict(self._arguments(), y=y, weights=weights)
        with self._solver(X, weights) as solver:
            self._adopt(self._solve(solver, **arguments), solver, X, weights)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target of each row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, in the form of the training rows. For a precomputed kernel, X has shape
            (n_queries, n_samples).

        Returns
        -------
        values : ndarray of shape (n_queries,)
            The value f(x) of each row.
        """
        return self._values(self._new_rows(X))

    def _arguments(self) -> dict[str, float]:
        raise NotImplementedError

    def _solve(self, solver: Solver, **arguments: Any) -> Fitted:
        return solver.single(Regressor, type(self)._statement, self._earlier(), **arguments)


@dataclass(eq=False, repr=False, kw_only=True)
class SVR(DualRegressor):
    """A support vector regressor: min ½‖w‖² + C Σ weight · max(0, |y − f(x)| − epsilon).

    The prediction is f(x) = w·φ(x) + b. The dual problem is solved by sequential minimal
    optimisation (SMO).

    Parameters
    ----------
    C : float, default=1.0
        The cost of a target outside the tube.
    epsilon : float, default=0.1
        The half-width of the tube in which an error costs nothing.
    kernel : str, callable or Kernel, default="rbf"
        One of "linear", "poly", "rbf", "sigmoid" and "precomputed", a function of two matrices that
        returns their Gram matrix, or a `Kernel`. A `Kernel` overrides `gamma`, `degree` and
        `coef0`.
    degree : int, default=3
        The degree of the "poly" kernel.
    gamma : str, float or array-like of shape (n_features,), default="scale"
        The coefficient of the "rbf", "poly" and "sigmoid" kernels. "scale" is
        1 / (n_features · variance of X), and "auto" is 1 / n_features. For "rbf" it may be one
        number per feature.
    coef0 : float, default=0.0
        The constant term of the "poly" and "sigmoid" kernels.
    tol : float, default=1e-3
        The solver stops once the maximal KKT violation, `gap_`, is at most this. It is in the units
        of y, and is scaled down if the targets span less than 1.
    shrinking : bool, default=True
        It is accepted as in scikit-learn, and has no effect.
    cache_size : float, default=1000
        The working memory in MB.
    verbose : bool, default=False
        Whether to show a progress bar.
    max_iter : int, default=-1
        The limit on SMO steps. -1 stands for a million plus 10,000 per variable of the quadratic
        program (QP). It has two variables per row, and duplicate rows may count once.
    max_time : float, default=None
        The seconds after which the fit stops where it is, with a warning.
    warm_start : bool, default=False
        Whether to start from the last fit. Rows may have been appended since.
    mesh : jax.sharding.Mesh, default=None
        The devices of this process over which to spread the rows.

    Attributes
    ----------
    support_ : ndarray of shape (n_SV,)
        The indices of the support vectors among the training rows.
    support_vectors_ : ndarray or sparse matrix of shape (n_SV, n_features)
        The support vectors. It is empty if the kernel is precomputed or a function.
    n_support_ : ndarray of shape (1,)
        The number of support vectors.
    dual_coef_ : ndarray or sparse matrix of shape (1, n_SV)
        The coefficients β in f(x) = Σ β k(x, support vector) + b.
    intercept_ : ndarray of shape (1,)
        The constant b in the decision function.
    coef_ : ndarray or sparse matrix of shape (1, n_features)
        The weights w, for the linear kernel only.
    kernel_ : Kernel
        The kernel, with gamma resolved to its value.
    machine_ : machine
        A property that gives the fitted machine, a pytree whose `decision_function` can be compiled
        and differentiated.
    converged_ : bool
        Whether `tol` was met.
    status_ : Status
        How the fit ended.
    fit_status_ : int
        0 if the fit converged, and 1 otherwise.
    gap_ : float
        The maximal KKT violation at the end of the fit.
    steps_ : int
        The number of SMO steps.
    n_iter_ : int
        The same number, under scikit-learn's name.
    free_ : ndarray of shape (n_samples,)
        A mask of the support vectors whose coefficient is strictly inside its bounds.
    bounded_ : ndarray of shape (n_samples,)
        A mask of the support vectors whose coefficient is at its bound.
    slack_ : ndarray of shape (n_samples,)
        How far each training row lies outside the tube.
    primal_objective_ : float
        The primal objective at the solution.
    dual_objective_ : float
        The dual objective, which equals the primal one at the optimum.
    shape_fit_ : tuple of int
        The shape of the training X.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had column names that are all strings.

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

    _statement = svr_problem

    C: float = 1.0
    epsilon: float = 0.1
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
    kernel : str, callable or Kernel, default="rbf"
        One of "linear", "poly", "rbf", "sigmoid" and "precomputed", a function of two matrices that
        returns their Gram matrix, or a `Kernel`. A `Kernel` overrides `gamma`, `degree` and
        `coef0`.
    degree : int, default=3
        The degree of the "poly" kernel.
    gamma : str, float or array-like of shape (n_features,), default="scale"
        The coefficient of the "rbf", "poly" and "sigmoid" kernels. "scale" is
        1 / (n_features · variance of X), and "auto" is 1 / n_features. For "rbf" it may be one
        number per feature.
    coef0 : float, default=0.0
        The constant term of the "poly" and "sigmoid" kernels.
    tol : float, default=1e-3
        The solver stops once the maximal KKT violation, `gap_`, is at most this. It is in the units
        of y, and is scaled down if the targets span less than 1.
    shrinking : bool, default=True
        It is accepted as in scikit-learn, and has no effect.
    cache_size : float, default=1000
        The working memory in MB.
    verbose : bool, default=False
        Whether to show a progress bar.
    max_iter : int, default=-1
        The limit on SMO steps. -1 stands for a million plus 10,000 per variable of the quadratic
        program (QP). It has two variables per row, and duplicate rows may count once.
    max_time : float, default=None
        The seconds after which the fit stops where it is, with a warning.
    warm_start : bool, default=False
        Whether to start from the last fit. Rows may have been appended since.
    mesh : jax.sharding.Mesh, default=None
        The devices of this process over which to spread the rows.

    Attributes
    ----------
    support_ : ndarray of shape (n_SV,)
        The indices of the support vectors among the training rows.
    support_vectors_ : ndarray or sparse matrix of shape (n_SV, n_features)
        The support vectors. It is empty if the kernel is precomputed or a function.
    n_support_ : ndarray of shape (1,)
        The number of support vectors.
    dual_coef_ : ndarray or sparse matrix of shape (1, n_SV)
        The coefficients β in f(x) = Σ β k(x, support vector) + b.
    intercept_ : ndarray of shape (1,)
        The constant b in the decision function.
    coef_ : ndarray or sparse matrix of shape (1, n_features)
        The weights w, for the linear kernel only.
    kernel_ : Kernel
        The kernel, with gamma resolved to its value.
    machine_ : machine
        A property that gives the fitted machine, a pytree whose `decision_function` can be compiled
        and differentiated.
    converged_ : bool
        Whether `tol` was met.
    status_ : Status
        How the fit ended.
    fit_status_ : int
        0 if the fit converged, and 1 otherwise.
    gap_ : float
        The maximal KKT violation at the end of the fit.
    steps_ : int
        The number of SMO steps.
    n_iter_ : int
        The same number, under scikit-learn's name.
    free_ : ndarray of shape (n_samples,)
        A mask of the support vectors whose coefficient is strictly inside its bounds.
    bounded_ : ndarray of shape (n_samples,)
        A mask of the support vectors whose coefficient is at its bound.
    slack_ : ndarray of shape (n_samples,)
        How far each training row lies outside the tube.
    primal_objective_ : float
        The primal objective at the solution.
    dual_objective_ : float
        The dual objective, which equals the primal one at the optimum.
    shape_fit_ : tuple of int
        The shape of the training X.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had column names that are all strings.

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

    _statement = nu_svr_problem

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
