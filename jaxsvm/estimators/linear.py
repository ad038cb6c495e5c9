"""`LinearSVC` and `LinearSVR`: scikit-learn's interface to the exact linear solver."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.validation import check_is_fitted

from jaxsvm.dual.problem import NoSolution
from jaxsvm.estimators import inputs, labels, outcome
from jaxsvm.estimators.base import Estimator
from jaxsvm.kernels.matrix import Matrix, dense
from jaxsvm.linear.solver import LinearFit, LinearSolver, Settings
from jaxsvm.linear.terms import loss_named


class ScoreClassifier(ClassifierMixin):
    """The predictions of a classifier that has a score for each class, or one for two classes."""

    _scores: Callable[[Any], np.ndarray]

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute f(x) for each row and class.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows to evaluate.

        Returns
        -------
        scores : ndarray of shape (n_queries,) or (n_queries, n_classes)
            A score for each class. With two classes there is one value per row, which is positive
            for `classes_[1]`.
        """
        return self._scores(X)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class of each row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows to evaluate.

        Returns
        -------
        labels : ndarray of shape (n_queries,)
            The label of the class with the highest score.
        """
        scores = self._scores(X)
        return labels.predicted(self.classes_, scores)


class ScoreRegressor(RegressorMixin):
    """The predictions of a regressor, which are its scores."""

    _scores: Callable[[Any], np.ndarray]

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target of each row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows to evaluate.

        Returns
        -------
        values : ndarray of shape (n_queries,)
            The value f(x) of each row.
        """
        return self._scores(X)


class _LinearEstimator(Estimator):
    tol: float
    fit_intercept: bool
    verbose: int
    max_iter: int
    coef_: Any
    intercept_: Any

    def _locate(self, X: Matrix, spread: float) -> None:
        """Keep the mean of dense rows and the spread of f, by which `to_onnx` judges float32."""
        self._centre, self._spread = None if sparse.issparse(X) else X.mean(0), spread

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @contextmanager
    def _solver(self, X: Matrix, weights: np.ndarray, l1: bool = False) -> Iterator[LinearSolver]:
        intercept = inputs.choice("fit_intercept", self.fit_intercept, (True, False))
        tol = inputs.number("tol", self.tol)
        steps = inputs.count("max_iter", self.max_iter, minimum=0)
        try:
            with outcome.progress_bar(self.verbose, self.tol) as bar, np.errstate(over="raise"):
                yield LinearSolver(X, weights, Settings(l1, intercept, tol, steps, bar))
        except FloatingPointError as error:
            raise NoSolution(
                "The objective overflowed. Scale X, for example with StandardScaler, or lower C."
            ) from error

    def _conclude(self, fits: list[LinearFit]) -> None:
        self.n_iter_ = max(fit.steps for fit in fits)
        self.gap_ = float(max(fit.gap for fit in fits))
        self.converged_ = bool(self.gap_ <= self.tol)
        if not self.fit_intercept and not self.intercept_.any():
            self.intercept_ = 0.0
        if not self.converged_:
            limit = "max_iter" if self.n_iter_ == self.max_iter else None
            outcome.warn_of_gap(self.gap_, self.tol, limit)

    def _scores(self, X: Any) -> np.ndarray:
        X = inputs.new_rows(self, X)
        scores = safe_sparse_dot(X, self.coef_.T, dense_output=True) + self.intercept_
        return labels.decisions(scores.reshape(X.shape[0], -1))


@dataclass(eq=False, repr=False)
class LinearSVC(ScoreClassifier, _LinearEstimator):
    """A linear classifier, solved exactly: min penalty(w) + C Σ weight · loss(1 − y (w·x + b)).

    The intercept is not penalised, so the hinge loss gives the model of `SVC(kernel="linear")`.

    Parameters
    ----------
    penalty : {"l2", "l1"}, default="l2"
        "l2" is ½‖w‖². "l1" is ‖w‖₁, which sets some weights to exactly 0.
    loss : {"squared_hinge", "hinge"}, default="squared_hinge"
        The hinge loss is max(0, ·), and the squared hinge loss is its square.
    dual : "auto" or bool, default="auto"
        It is accepted as in scikit-learn, and has no effect.
    tol : float, default=1e-4
        The duality gap to accept, as a share of the objective.
    C : float, default=1.0
        The cost of violating the margin. It must be finite.
    multi_class : {"ovr", "crammer_singer"}, default="ovr"
        "ovr" fits each class against the rest. "crammer_singer" fits all classes in one QP, with
        the hinge loss and the "l2" penalty whatever `loss` and `penalty` say.
    fit_intercept : bool, default=True
        Whether to fit b. Otherwise it is 0.
    intercept_scaling : float, default=1
        It is accepted as in scikit-learn, and has no effect.
    class_weight : dict or "balanced", default=None
        A factor on C, by label. "balanced" gives all classes the same total weight.
    verbose : int, default=0
        Any value but 0 shows a progress bar.
    random_state : int or RandomState instance, default=None
        It is accepted as in scikit-learn, and has no effect.
    max_iter : int, default=1000
        The limit on steps, which are Newton steps or rounds of coordinate descent.

    Attributes
    ----------
    $classes_
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The weights w, with one row for two classes and otherwise a row for each class.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The constant b for each row of `coef_`. Without `fit_intercept` it is 0.0.
    $converged_
    gap_ : float
        The relative duality gap, or the largest if there are several fits.
    n_iter_ : int
        The number of steps, or the largest if there are several fits.
    $n_features_in_ $feature_names_in_

    References
    ----------
    - Cortes and Vapnik (1995). Support-vector networks. Machine Learning 20(3), 273-297.
    - Bradley and Mangasarian (1998). Feature selection via concave minimization and support vector
      machines. International Conference on Machine Learning.
    - Crammer and Singer (2001). On the algorithmic implementation of multiclass kernel-based vector
      machines. Journal of Machine Learning Research 2, 265-292.

    Examples
    --------
    >>> model = LinearSVC(loss="hinge", C=10).fit([[0], [1], [3]], ["no", "no", "yes"])
    >>> model.coef_.round(3).tolist(), model.intercept_.round(3).tolist()
    ([[1.0]], [-2.0])
    """

    penalty: str = "l2"
    loss: str = "squared_hinge"
    _: KW_ONLY
    dual: bool | str = "auto"
    tol: float = 1e-4
    C: float = 1.0
    multi_class: str = "ovr"
    fit_intercept: bool = True
    intercept_scaling: float = 1
    class_weight: dict[Any, float] | str | None = None
    verbose: int = 0
    random_state: Any = None
    max_iter: int = 1000

    @inputs.fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the classifier.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The class labels.
        $sample_weight

        Returns
        -------
        $self
        """
        self._fit(X, y, sample_weight)
        return self

    def sparsify(self) -> Self:
        """Store `coef_` as a sparse array, which saves memory after an "l1" fit.

        Returns
        -------
        $self
        """
        check_is_fitted(self)
        self.coef_ = sparse.csr_array(self.coef_)
        return self

    def densify(self) -> Self:
        """Store `coef_` as a NumPy array again.

        Returns
        -------
        $self
        """
        check_is_fitted(self)
        self.coef_ = np.asfortranarray(dense(self.coef_))
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> list[LinearFit]:
        X, y = inputs.training_data(self, X, y)
        weights = inputs.row_weights(sample_weight, len(y))
        self.classes_, codes = np.unique(y, return_inverse=True)
        by_class = labels.class_weights(self.class_weight, self.classes_, codes, weights)
        C, loss = inputs.number("C", self.C), loss_named(self.loss, regression=False)
        l1 = inputs.choice("penalty", self.penalty, ("l1", "l2")) == "l1"
        joint = inputs.choice("multi_class", self.multi_class, ("ovr", "crammer_singer")) != "ovr"

        X, codes, weights = inputs.weighted_rows(X, codes, weights * (by_class[codes] > 0))
        present, costs = np.unique(codes), C * weights * by_class[codes]
        with self._solver(X, weights, l1 and not joint) as solver:
            if joint:
                fits = [solver.crammer_singer(1.0 * (codes[:, None] == present), costs)]
            elif len(present) == 2:
                fits = [solver.margins(loss, np.where(codes == present[1], 1.0, -1.0), costs)]
            else:

                def against_rest(k: int) -> tuple[np.ndarray, np.ndarray]:
                    """As in scikit-learn, a class's weight counts only in its own fit."""
                    own = codes == present[k]
                    return 2.0 * own - 1, np.where(own, costs, C * weights)

                fits = solver.classifiers(loss, against_rest, len(present))
        coef = np.hstack([fit.coef.T for fit in fits]).T
        self._arrange(coef, np.concatenate([fit.intercept for fit in fits]), present)
        self._locate(X, 1.0)
        self._conclude(fits)
        return fits

    def _arrange(self, coef: np.ndarray, intercept: np.ndarray, present: np.ndarray) -> None:
        """Set `coef_` and `intercept_` from the w and b of the classes that have weight."""
        k = len(self.classes_)
        if k == 2 and len(coef) == 2:
            coef, intercept = np.diff(coef, axis=0), np.diff(intercept)
        elif len(present) < k:
            if len(coef) == 1:
                coef, intercept = np.r_[-coef, coef], np.r_[-intercept, intercept]
            seen = np.isin(np.arange(k), present)
            ranks = seen.cumsum() - 1
            coef, intercept = labels.with_absent(coef[ranks], intercept[ranks], seen)
        # In any other order, SciPy would copy all weights for each product with sparse rows.
        self.coef_, self.intercept_ = np.asfortranarray(coef), intercept


@dataclass(eq=False, repr=False, kw_only=True)
class LinearSVR(ScoreRegressor, _LinearEstimator):
    """A linear regressor, solved exactly: min ½‖w‖² + C Σ weight · loss(|y − w·x − b| − ε).

    The intercept is not penalised.

    Parameters
    ----------
    epsilon : float, default=0.0
        The half-width of the tube in which an error costs nothing.
    tol : float, default=1e-4
        The duality gap to accept, as a share of the objective.
    C : float, default=1.0
        The cost of a target outside the tube. It must be finite.
    loss : {"epsilon_insensitive", "squared_epsilon_insensitive"}, default="epsilon_insensitive"
        The loss is max(0, ·) or its square.
    fit_intercept : bool, default=True
        Whether to fit b. Otherwise it is 0.
    intercept_scaling : float, default=1.0
        It is accepted as in scikit-learn, and has no effect.
    dual : "auto" or bool, default="auto"
        It is accepted as in scikit-learn, and has no effect.
    verbose : int, default=0
        Any value but 0 shows a progress bar.
    random_state : int or RandomState instance, default=None
        It is accepted as in scikit-learn, and has no effect.
    max_iter : int, default=1000
        The limit on steps, which are Newton steps or rounds of coordinate descent.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The weights w.
    intercept_ : ndarray of shape (1,)
        The constant b. Without `fit_intercept` it is 0.0.
    $converged_
    gap_ : float
        The relative duality gap.
    n_iter_ : int
        The number of steps.
    $n_features_in_ $feature_names_in_

    References
    ----------
    - Drucker, Burges, Kaufman, Smola and Vapnik (1997). Support vector regression machines.
      Advances in Neural Information Processing Systems 9.
    - Smola and Schölkopf (2004). A tutorial on support vector regression. Statistics and Computing
      14(3), 199-222.

    Examples
    --------
    >>> LinearSVR(C=10).fit([[0], [1], [3]], [1001, 1003, 1007]).intercept_.round(2).tolist()
    [1001.0]
    """

    epsilon: float = 0.0
    tol: float = 1e-4
    C: float = 1.0
    loss: str = "epsilon_insensitive"
    fit_intercept: bool = True
    intercept_scaling: float = 1.0
    dual: bool | str = "auto"
    verbose: int = 0
    random_state: Any = None
    max_iter: int = 1000

    @inputs.fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the regressor.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The targets.
        $sample_weight

        Returns
        -------
        $self
        """
        self._fit(X, y, sample_weight)
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> list[LinearFit]:
        X, y = inputs.training_data(self, X, y)
        X, y, weights = inputs.weighted_rows(X, y, inputs.row_weights(sample_weight, len(y)))
        C, loss = inputs.number("C", self.C), loss_named(self.loss, regression=True)
        epsilon = inputs.number("epsilon", self.epsilon, strict=False)
        with self._solver(X, weights) as solver:
            fit = solver.margins(loss, y, C * weights, epsilon)
        self.coef_, self.intercept_ = fit.coef[0], fit.intercept
        self._locate(X, float(y.std()))
        self._conclude([fit])
        return [fit]
