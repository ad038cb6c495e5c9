"""`SVR` and `NuSVR`: scikit-learn's interfaces to support vector regression."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from jax.sharding import Mesh
from sklearn.base import RegressorMixin

from jaxsvm.dual.problem import Problem
from jaxsvm.estimators import inputs
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.svr import Regressor, nu_svr_problem, svr_problem


class _DualRegressor(RegressorMixin, DualEstimator):
    _kind = Regressor
    _statement: Callable[..., Problem]
    _if_infeasible = "No function of this kernel keeps every target in the tube. Use a finite C."

    @inputs.fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows X and targets y. A weight of k counts as k copies of its row."""
        X, y = self._training_data(X, y)
        weights = inputs.row_weights(sample_weight, len(y))
        arguments = dict(self._arguments(), y=y, weights=weights)
        with self._solver(X, weights) as solver:
            machine = solver.single(Regressor, type(self)._statement, self._earlier(), **arguments)
            self._adopt(machine, solver, X, weights)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """f(x) for each row."""
        return self._values(self._new_rows(X))

    def _arguments(self) -> dict[str, float]:
        raise NotImplementedError


class SVR(_DualRegressor):
    """A support vector regressor: min ½‖w‖² + C Σ weight · max(0, |y − f(x)| − epsilon).

    Parameters:
        C: The cost of leaving the tube.
        epsilon: The half-width of the tube.

    The other parameters and the attributes are those of `SVC`, less what is about classes.

    Examples:
        >>> model = SVR(kernel="linear", C=10, epsilon=0.5).fit([[0], [2]], [0, 3])
        >>> model.predict([[4]]).round(3).tolist()
        [4.5]
    """

    _statement = svr_problem

    def __init__(
        self,
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        cache_size: float = CACHE_SIZE,
        verbose: bool = False,
        max_iter: int = -1,
        max_time: float | None = None,
        warm_start: bool = False,
        mesh: Mesh | None = None,
    ) -> None:
        self.C = C
        self.epsilon = epsilon
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.max_time = max_time
        self.warm_start = warm_start
        self.mesh = mesh

    def _arguments(self) -> dict[str, float]:
        C = inputs.number("C", self.C, inf=True)
        return dict(C=C, epsilon=inputs.number("epsilon", self.epsilon, strict=False))


class NuSVR(_DualRegressor):
    """A support vector regressor that finds the width of its tube.

    Parameters:
        nu: The most weight that may lie outside the tube, and the least that is on support
            vectors, as a share.
        C: The cost of leaving the tube, which is finite.

    The other parameters and the attributes are those of `SVR`.

    Examples:
        >>> NuSVR(kernel="linear", C=10).fit([[0], [2]], [0, 3]).predict([[4]]).round(3).tolist()
        [6.0]
    """

    _statement = nu_svr_problem

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        cache_size: float = CACHE_SIZE,
        verbose: bool = False,
        max_iter: int = -1,
        max_time: float | None = None,
        warm_start: bool = False,
        mesh: Mesh | None = None,
    ) -> None:
        self.nu = nu
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.max_time = max_time
        self.warm_start = warm_start
        self.mesh = mesh

    def _arguments(self) -> dict[str, float]:
        return dict(C=inputs.number("C", self.C), nu=inputs.share("nu", self.nu))
