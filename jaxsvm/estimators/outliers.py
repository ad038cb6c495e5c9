"""`OneClassSVM` and `SVDD`: detectors of outliers and novelties."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from jax.sharding import Mesh
from sklearn.base import OutlierMixin
from sklearn.utils import check_array

from jaxsvm.dual.problem import Problem
from jaxsvm.estimators import inputs
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.method import is_precomputed
from jaxsvm.machines import expansion
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.outliers import Ball, OneClass, one_class_problem, svdd_problem


@dataclass(eq=False, repr=False, kw_only=True)
class _Detector(OutlierMixin, DualEstimator):
    _statement: ClassVar[Callable[..., Problem]]

    nu: float = 0.5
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

    @inputs.fit_method
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the boundary to the rows X.

        Parameters
        ----------
        $X_fit $y_ignored $sample_weight

        Returns
        -------
        $self
        """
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
        """Compute `offset_` for the machine that has just been fitted."""
        raise NotImplementedError


class OneClassSVM(_Detector):
    """A one-class SVM: min ½‖w‖² + Σ weight · (max(0, −f(x)) − nu ρ), where f(x) = w·φ(x) − ρ.

    It separates the rows from the origin of the kernel's feature space by the widest margin. An
    outlier has f(x) < 0.

    Parameters
    ----------
    nu : float, default=0.5
        At most this share of the weight is on outliers, and at least this share is on support
        vectors.
    $kernel $degree $gamma $coef0 $tol
        It is scaled by min(1, nu Σ weight), and further if the kernel hardly varies.
    $shrinking $cache_size $verbose $max_iter $max_time $warm_start $mesh

    Attributes
    ----------
    $support_ $support_vectors_ $n_support_ $dual_coef_ $intercept_ $coef_ $kernel_ $machine_
    $converged_ $status_ $fit_status_ $gap_ $steps_ $n_iter_ $free_ $bounded_
    slack_ : ndarray of shape (n_samples,)
        The slack max(0, −f(x)) of each training row.
    $primal_objective_ $dual_objective_
    offset_ : ndarray of shape (1,)
        Minus `intercept_`, so that `decision_function` is `score_samples` minus `offset_`.
    $shape_fit_ $n_features_in_ $feature_names_in_

    References
    ----------
    - Schölkopf, Platt, Shawe-Taylor, Smola and Williamson (2001). Estimating the support of a
      high-dimensional distribution. Neural Computation 13(7), 1443-1471.

    Examples
    --------
    >>> OneClassSVM(nu=0.1, gamma=0.1).fit([[0], [1], [2]]).predict([[1], [9]]).tolist()
    [1, -1]
    """

    _kind, _statement = OneClass, staticmethod(one_class_problem)

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute f(x) for each row.

        Parameters
        ----------
        $X_new

        Returns
        -------
        values : ndarray of shape (n_queries,)
            The decision values, which are negative for outliers.
        """
        return self._values(self._new_rows(X))

    def score_samples(self, X: Any) -> np.ndarray:
        """Compute f(x) + `offset_`, each row's weighted similarity to the support vectors.

        Parameters
        ----------
        $X_new

        Returns
        -------
        scores : ndarray of shape (n_queries,)
            The scores, which are lower for more unusual rows.
        """
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """Tell inliers from outliers.

        Parameters
        ----------
        $X_new

        Returns
        -------
        labels : ndarray of shape (n_queries,)
            1 where f(x) ≥ 0, and −1 for an outlier.
        """
        return np.where(self.decision_function(X) >= 0, 1, -1)

    def _offset(self) -> np.ndarray:
        return -self.intercept_


class SVDD(_Detector):
    """Support vector data description: min radius² + Σ weight · ξ / (nu Σ weight).

    The slack is ξ = max(0, ‖φ(x) − centre‖² − radius²). The result is the smallest ball in the
    kernel's feature space that holds all but a share `nu` of the weight. If k(x, x) is constant,
    its boundary is that of `OneClassSVM`.

    With `kernel="precomputed"`, new rows need their k(x, x) as `diagonal`, unless the training rows
    all had the same.

    Parameters
    ----------
    nu : float, default=0.5
        At most this share of the weight is on outliers, and at least this share is on support
        vectors.
    $kernel $degree $gamma $coef0 $tol
        It is scaled by min(1, nu Σ weight), and further if the kernel hardly varies.
    $shrinking $cache_size $verbose $max_iter $max_time $warm_start $mesh

    Attributes
    ----------
    $support_ $support_vectors_ $n_support_
    dual_coef_ : ndarray or sparse matrix of shape (1, n_SV)
        The coefficients β of the centre, Σ β φ(support vector). They add up to 1.
    intercept_ : ndarray of shape (1,)
        The constant b in f(x) = 2 Σ β k(x, support vector) − k(x, x) + b.
    coef_ : ndarray or sparse matrix of shape (1, n_features)
        The centre, for the linear kernel only.
    $kernel_ $machine_ $converged_ $status_ $fit_status_ $gap_ $steps_ $n_iter_ $free_ $bounded_
    slack_ : ndarray of shape (n_samples,)
        The slack ξ of each training row.
    $primal_objective_ $dual_objective_
    radius_ : float
        The radius of the ball.
    offset_ : ndarray of shape (1,)
        Minus the squared radius, so that `decision_function` is `score_samples` minus `offset_`.
    $shape_fit_ $n_features_in_ $feature_names_in_

    References
    ----------
    - Tax and Duin (2004). Support vector data description. Machine Learning 54(1), 45-66.

    Examples
    --------
    >>> round(SVDD(kernel="linear", nu=0.1).fit([[0], [1], [4]]).radius_, 2)
    2.0
    """

    _kind, _statement = Ball, staticmethod(svdd_problem)

    def decision_function(self, X: Any, *, diagonal: Any = None) -> np.ndarray:
        """Compute f(x) = radius² − ‖φ(x) − centre‖² for each row.

        Parameters
        ----------
        $X_new
        diagonal : array-like of shape (n_queries,), default=None
            The value k(x, x) of each row. Only a precomputed kernel needs it, and only if it varied
            among the training rows.

        Returns
        -------
        values : ndarray of shape (n_queries,)
            The decision values, which are negative for outliers.
        """
        # scikit-learn relies on this identity to the last digit, on the boundary too.
        return self.score_samples(X, diagonal=diagonal) - self.offset_

    def score_samples(self, X: Any, *, diagonal: Any = None) -> np.ndarray:
        """Compute minus each row's squared distance from the centre.

        Parameters
        ----------
        $X_new
        diagonal : array-like of shape (n_queries,), default=None
            The value k(x, x) of each row. Only a precomputed kernel needs it, and only if it varied
            among the training rows.

        Returns
        -------
        scores : ndarray of shape (n_queries,)
            The scores, which are lower for more unusual rows.
        """
        rows = self._new_rows(X)
        if diagonal is None and self._training_rows is not None:
            X = inputs.any_rows(X)
            parts = (X[first : first + 64] for first in range(0, len(rows), 64))
            diagonal = np.concatenate(
                [self._called_kernel(part, part).diagonal() for part in parts]
            )
        diagonal = self._checked_diagonal(diagonal, rows.shape[0])
        return self._values(rows, diagonal=diagonal) + self.offset_

    def predict(self, X: Any, *, diagonal: Any = None) -> np.ndarray:
        """Tell inliers from outliers.

        Parameters
        ----------
        $X_new
        diagonal : array-like of shape (n_queries,), default=None
            The value k(x, x) of each row. Only a precomputed kernel needs it, and only if it varied
            among the training rows.

        Returns
        -------
        labels : ndarray of shape (n_queries,)
            1 for a row in the ball, and −1 for an outlier.
        """
        return np.where(self.decision_function(X, diagonal=diagonal) >= 0, 1, -1)

    def fit_predict(self, X: Any, y: Any = None, **parameters: Any) -> np.ndarray:
        """Fit the ball, and predict the same rows.

        Parameters
        ----------
        $X_fit $y_ignored
        **parameters : dict
            Further arguments of `fit`, such as `sample_weight`.

        Returns
        -------
        labels : ndarray of shape (n_samples,)
            1 for a row in the ball, and −1 for an outlier.
        """
        own = self.fit(X, **parameters)._machine.own_similarities
        return self.predict(X, diagonal=own)

    def _checked_diagonal(self, diagonal: Any, n: int) -> np.ndarray | None:
        if diagonal is not None:
            diagonal = check_array(diagonal, ensure_2d=False, input_name="diagonal")
            if diagonal.shape != (n,):
                raise ValueError(f"diagonal must have shape {(n,)}, got {diagonal.shape}.")
        elif is_precomputed(self.kernel_) and np.isnan(self._model.similarity):
            raise ValueError(
                "The distance from the centre needs each new row's k(x, x), which varies for this "
                "precomputed kernel. Pass it as diagonal=."
            )
        return diagonal

    def _offset(self) -> np.ndarray:
        squared_radius = expansion.on_host(self._machine).squared_radius
        self.radius_ = float(max(squared_radius, 0) ** 0.5)
        return np.array([-squared_radius])
