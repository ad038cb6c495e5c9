"""`OneClassSVM` and `SVDD`: detectors of outliers and novelties."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin
from sklearn.utils import check_array

from jaxsvm.dual.problem import Problem
from jaxsvm.estimators import inputs
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.kernel_params import is_precomputed
from jaxsvm.machines import expansion
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.outliers import Ball, OneClass, one_class_problem, svdd_problem


class _Detector(OutlierMixin, DualEstimator):
    _statement: Callable[..., Problem]

    def __init__(
        self,
        *,
        nu: float = 0.5,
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

    @inputs.fit_method
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to the rows X, and ignore y. A weight of k counts as k copies of its row."""
        X = self._unlabelled(X)
        weights = inputs.row_weights(sample_weight, inputs.shape_of(X)[0])
        nu = inputs.share("nu", self.nu)
        with self._solver(X, weights) as solver:
            statement, earlier = type(self)._statement, self._earlier()
            machine = solver.single(self._kind, statement, earlier, nu=nu, weights=weights)
            self._adopt(machine, solver, X, weights)
        self.offset_ = self._offset()
        return self

    def _offset(self) -> np.ndarray:
        raise NotImplementedError


class OneClassSVM(_Detector):
    """Parts the rows from the origin of the kernel's space, by the widest margin.

    Parameters:
        nu: The most weight that may be on outliers, and the least that is on support vectors, as a
            share.

    The other parameters and the attributes are those of `SVR`, with scikit-learn's `offset_`.

    Examples:
        >>> OneClassSVM(nu=0.1, gamma=0.1).fit([[0], [1], [2]]).predict([[1], [9]]).tolist()
        [1, -1]
    """

    _kind, _statement = OneClass, one_class_problem

    def decision_function(self, X: Any) -> np.ndarray:
        """f(x) for each row, which is negative for an outlier."""
        return self._values(self._new_rows(X))

    def score_samples(self, X: Any) -> np.ndarray:
        """f(x) + `offset_`: the weighted similarity to the support vectors."""
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """1 for each row with f(x) ≥ 0, and −1 for an outlier."""
        return np.where(self.decision_function(X) >= 0, 1, -1)

    def _offset(self) -> np.ndarray:
        return -self.intercept_


class SVDD(_Detector):
    """The smallest ball in the kernel's space that holds all but a share `nu` of the weight.

    The parameters and attributes are those of `OneClassSVM`, and so is the boundary if k(x, x) is
    constant. `dual_coef_` adds up to 1, `coef_` is the centre, `radius_` is the radius, and
    `offset_` is minus its square.

    With `kernel="precomputed"`, new rows need their k(x, x) as `diagonal`, unless the training
    rows all had the same.

    Examples:
        >>> round(SVDD(kernel="linear", nu=0.1).fit([[0], [1], [4]]).radius_, 2)
        2.0
    """

    _kind, _statement = Ball, svdd_problem

    def decision_function(self, X: Any, *, diagonal: Any = None) -> np.ndarray:
        """radius² − distance² for each row, which is negative for an outlier."""
        # scikit-learn relies on this identity to the last digit, on the boundary too.
        return self.score_samples(X, diagonal=diagonal) - self.offset_

    def score_samples(self, X: Any, *, diagonal: Any = None) -> np.ndarray:
        """Minus each row's squared distance from the centre."""
        rows = self._new_rows(X)
        if diagonal is None and self._training_rows is not None:
            X = inputs.any_rows(X)
            parts = (X[first : first + 64] for first in range(0, len(rows), 64))
            diagonal = np.concatenate(
                [self._called_kernel(part, part).diagonal() for part in parts]
            )
        diagonal = self._checked_diagonal(diagonal, rows.shape[0])
        values = expansion.decision_values(self._machine, rows, self._layout(), diagonal=diagonal)
        return values + self.offset_

    def predict(self, X: Any, *, diagonal: Any = None) -> np.ndarray:
        """1 for each row in the ball, and −1 for an outlier."""
        return np.where(self.decision_function(X, diagonal=diagonal) >= 0, 1, -1)

    def fit_predict(self, X: Any, y: Any = None, **parameters: Any) -> np.ndarray:
        """Fit, and predict the same rows."""
        own = self.fit(X, **parameters)._machine.own_similarities
        return self.predict(X, diagonal=own)

    def _checked_diagonal(self, diagonal: ArrayLike | None, n: int) -> np.ndarray | None:
        if diagonal is not None:
            diagonal = check_array(diagonal, ensure_2d=False, input_name="diagonal")
            if diagonal.shape != (n,):
                raise ValueError(f"diagonal must have shape {(n,)}, got {diagonal.shape}.")
        elif is_precomputed(self.kernel_) and np.isnan(self._machine.common_similarity):
            raise ValueError(
                "The distance from the centre needs each new row's k(x, x), which varies for this "
                "precomputed kernel. Pass it as diagonal=."
            )
        return diagonal

    def _offset(self) -> np.ndarray:
        squared_radius = expansion.on_host(self._machine).squared_radius
        self.radius_ = float(max(squared_radius, 0) ** 0.5)
        return np.array([-squared_radius])
