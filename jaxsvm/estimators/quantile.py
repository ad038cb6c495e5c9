"""`QuantileSVR`: kernel quantile regression behind scikit-learn's interface."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from jax.sharding import Mesh
from sklearn.metrics import d2_pinball_score

from jaxsvm.estimators import inputs
from jaxsvm.estimators.dual import Fitted
from jaxsvm.estimators.svr import DualRegressor
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.quantile import QuantileRegressor, Quantiles, quantile_problem, rearranged
from jaxsvm.machines.solving import Solver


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
    cache_size : float, default=1000
        The working memory in MB.
    verbose : bool, default=False
        Whether to show a progress bar.
    max_iter : int, default=-1
        The limit on SMO steps for each quantile. -1 stands for a million plus 10,000 per row.
    max_time : float, default=None
        The seconds after which the fit stops where it is, with a warning.
    warm_start : bool, default=False
        Whether to start from the last fit. Rows may have been appended since.
    mesh : jax.sharding.Mesh, default=None
        The devices of this process over which to spread the rows.

    Attributes
    ----------
    support_ : ndarray of shape (n_SV,)
        The indices of the support vectors among the training rows, which are nearly all of them.
    support_vectors_ : ndarray or sparse matrix of shape (n_SV, n_features)
        The support vectors. It is empty if the kernel is precomputed or a function.
    dual_coef_ : ndarray or sparse matrix of shape (n_quantiles, n_SV)
        The coefficients β in f(x) = Σ β k(x, support vector) + b, before any sorting.
    intercept_ : ndarray of shape (n_quantiles,)
        The constant b of each quantile.
    coef_ : ndarray or sparse matrix of shape (n_quantiles, n_features)
        The weights w, for the linear kernel only.
    kernel_ : Kernel
        The kernel, with gamma resolved to its value.
    machine_ : machine
        A property that gives the fitted machine, a pytree whose `predict` can be compiled and
        differentiated.
    converged_, status_, gap_, steps_ : bool, Status, float, int
        Whether `tol` was met, how the fit ended, the maximal KKT violation, and the SMO steps.
    free_, bounded_, slack_ : ndarray of shape (n_samples,) or (n_quantiles, n_samples)
        Masks of the rows that f passes through and of the other support vectors, and |y − f(x)|.
    primal_objective_, dual_objective_ : float or ndarray of shape (n_quantiles,)
        The two objectives, which are equal at the optimum.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had column names that are all strings.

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

    _kind = QuantileRegressor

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
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, in the form of the training rows. For a precomputed kernel, X has shape
            (n_queries, n_samples).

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
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, in the form of the training rows.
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
