"""The estimators' parameters and attributes, and their checks of the input."""

import time
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxsvm.dual.presolve import first_equal
from jaxsvm.dual.problem import Status
from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.classifier import PairClassifier
from jaxsvm.estimators.local.fitting import LocalFit
from jaxsvm.estimators.method import KernelMethod
from jaxsvm.estimators.svc import SVC
from jaxsvm.estimators.svr import SVR, KernelRegressor
from jaxsvm.kernels.columns import are_dicts
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.rows import even_sample
from jaxsvm.machines import svc, svr
from jaxsvm.machines.centring import origin_of
from jaxsvm.machines.local import LocalModel, Settings
from jaxsvm.tuning.examples import classes_first, gram_matrix, ranks_within

CELL_SIZE = 2048
_STEPS = 16  # An exact fit that replaces the cells has so many steps for each row of a cell.
_FOLDS, _HELD_OUT = 5, 2**14  # One row in so many calibrates the probabilities, up to so many.


class LocalEstimator(KernelMethod):
    C: float
    loss: Any
    tol: float
    cell_size: int
    n_jobs: int | None
    max_time: float | None
    random_state: Any
    verbose: bool

    converged_: bool
    _exact: type[SVC | SVR]
    _model: Any  # A `LocalModel`, or the exact machine's `Model` if there is one cell.

    @inputs.fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the low-rank model and the cells.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The class labels or regression targets.
        $sample_weight

        Returns
        -------
        $self
        """
        if not self._is_jax_kernel_on_numbers() or are_dicts(X):
            raise ValueError(
                f"{type(self).__name__} cuts a space of vectors into cells, so it takes no text, "
                f"dicts, precomputed kernel or plain function. Use {self._exact.__name__}."
            )
        X, y = self._training_data(X, y)
        self._fit_checked(X, y, inputs.row_weights(sample_weight, len(y)))
        return self

    @property
    def support_(self) -> np.ndarray:
        """The indices of the training rows that are support vectors in any cell."""
        check_is_fitted(self)
        return self._model.support.copy()

    @property
    def support_vectors_(self) -> Matrix:
        """Those rows."""
        check_is_fitted(self)
        return self._model.vectors

    def _fit_checked(self, X: Matrix, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Fit to checked rows, which may be float32, and list those that were used."""
        deadline = time.monotonic() + inputs.time_limit(self.max_time)
        size, X = inputs.count("cell_size", self.cell_size, minimum=16), inputs.dense_if_narrow(X)
        targets, costs = self._targets(y, weights)
        # The copies of a row and its target act as one row, with the sum of their weights.
        live = np.flatnonzero(costs)
        firsts = live[first_equal(np.c_[first_equal(X)[live], targets[live]])]
        merged, self.n_samples_used_ = np.bincount(firsts, costs[live], len(y)), len(live)
        if np.count_nonzero(merged) <= size:
            self._fit_exactly(X, y, weights, max_time=max(deadline - time.monotonic(), 1e-3))
            return live

        kernel, n_classes = self._make_kernel(X, weights), len(getattr(self, "classes_", ()))
        origin = origin_of(kernel, X, even_sample(weights))
        C, tol = inputs.number("C", self.C, inf=True), inputs.number("tol", self.tol)
        settings = Settings(kernel, origin, self.loss, C, self._epsilon(), tol)
        fit = LocalFit(settings, X, targets, merged, n_classes, size, self.verbose, self.n_jobs)
        order = check_random_state(self.random_state).permutation(np.flatnonzero(merged))
        order = classes_first(order, targets) if n_classes else order
        if not outcome.known_definite(kernel):
            outcome.warn_if_indefinite(gram_matrix(kernel, fit.rows(order[:64])))
        if np.isinf(deadline) and fit.has_few_support_vectors(order):
            # A calibration must see the copies, or a row's other labels would count against it.
            calibrates = getattr(self, "_calibrates", False)
            own = weights if calibrates else np.bincount(firsts, weights[live], len(y))
            # The limit on the steps bounds the loss of time if the pilot has misled.
            with outcome.silence():
                self._fit_exactly(X, y, own, max_iter=_STEPS * size)
            if self.converged_:
                return live

        self._remember(kernel, X)
        self._model, used = self._run(fit, order, deadline)
        self.n_cells_ = len(self._model.cells)
        statuses = np.array([cell.status for cell in self._model.cells])
        outcome.raise_if_failed(statuses, self._exact._if_infeasible)
        self.converged_ = bool((statuses == Status.CONVERGED).all())
        gap = max(cell.gap for cell in self._model.cells)
        if not self.converged_ and gap > tol and time.monotonic() < deadline:
            outcome.warn_of_gap(gap, tol, None)
        self.n_samples_used_ = len(used := live[np.isin(firsts, used)])
        return used

    def _fit_exactly(self, X: Matrix, y: np.ndarray, weights: np.ndarray, **limit: Any) -> Any:
        names = self._exact().get_params().keys() & self.get_params(deep=False).keys()
        params = {name: getattr(self, name) for name in names}
        exact = self._exact(**params | limit).fit(X, y, weights)
        self._remember(exact.kernel_, X)
        self._model, self.converged_, self.n_cells_ = exact._model, exact.converged_, 1
        return exact

    def _run(
        self, fit: LocalFit, order: np.ndarray, deadline: float
    ) -> tuple[LocalModel, np.ndarray]:
        return fit.run(order, deadline - time.monotonic())

    def _targets(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return y as numbers, and each row's factor on C."""
        raise NotImplementedError

    def _epsilon(self) -> float | None:
        """Check the loss, and return the half-width of a regressor's tube."""
        raise NotImplementedError

    def _values(self, X: Matrix, **options: Any) -> np.ndarray:
        return self._model.values(X, **options)


@dataclass(eq=False, repr=False, kw_only=True)
class LocalSVC(PairClassifier, LocalEstimator):
    """An approximate `SVC` whose time is linear in the rows, and whose predictions' is constant.

    It fits a low-rank model to all rows, and corrects that by an exact SVM in each of many
    overlapping cells. Predictions blend the cells near a row. With one cell it is the exact `SVC`.

    Parameters
    ----------
    C : float, default=1.0
        The cost of violating the margin.
    loss : {"hinge", "squared_hinge", "squared"}, default="hinge"
        The loss, as in `SVC`.
    $local_parameters
    probability : bool, default=False
        Whether to calibrate probabilities. That takes a second fit, without a fifth of the rows.
    class_weight : dict or "balanced", default=None
        A factor on C, by label. "balanced" gives all classes the same total weight.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        Whether `decision_function` has a column for each class or for each pair of classes.

    Attributes
    ----------
    $classes_
    class_weight_ : ndarray of shape (n_classes,)
        Each class's factor on C.
    $local_attributes

    References
    ----------
    - Meister and Steinwart (2016). Optimal learning rates for localized SVMs. Journal of Machine
      Learning Research 17(194), 1-44.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(400, 2))
    >>> model = LocalSVC(cell_size=100).fit(X, X[:, 0] * X[:, 1] > 0)
    >>> model.n_cells_, model.predict([[1, 1], [1, -1]]).tolist()
    (8, [True, False])
    """

    _exact = SVC
    break_ties = True

    C: float = 1.0
    loss: svc.Loss = "hinge"
    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    cell_size: int = CELL_SIZE
    n_jobs: int | None = None
    max_time: float | None = None
    random_state: Any = 0
    verbose: bool = False
    probability: bool = False
    class_weight: dict[Any, float] | str | None = None
    decision_function_shape: str = "ovr"

    def _targets(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._begin(y, weights)

    def _epsilon(self) -> None:
        svc.classifier_for(self.loss)

    def _fit_exactly(self, X: Matrix, y: np.ndarray, weights: np.ndarray, **limit: Any) -> None:
        self._calibration = super()._fit_exactly(X, y, weights, **limit)._calibration

    def _run(
        self, fit: LocalFit, order: np.ndarray, deadline: float
    ) -> tuple[LocalModel, np.ndarray]:
        """Calibrate on a fit without some rows of each class, and then fit to all."""
        self._calibration = None
        if self._calibrates:
            codes, copies = fit.y[order], first_equal(fit.X)[order]
            leading = ranks_within(codes) == 0
            # Rows that differ only in their labels go together, and each class keeps a row.
            chosen = copies[ranks_within(copies) == 0][::_FOLDS][:_HELD_OUT]
            held = np.isin(copies, np.setdiff1d(chosen, copies[leading]))
            self._model, _ = fit.run(order[~held], 0.4 * (deadline - time.monotonic()))
            # A class without a held-out row is judged by a fit that saw it.
            rows = order[held | leading & ~np.isin(codes, codes[held])]
            tile = np.arange(len(rows)), self._values(fit.X[rows])
            self._calibration = self._calibrated([tile], fit.y[rows], fit.weights[rows])
        return super()._run(fit, order, deadline)


@dataclass(eq=False, repr=False, kw_only=True)
class LocalSVR(KernelRegressor, LocalEstimator):
    """An approximate `SVR` whose time is linear in the rows, and whose predictions' is constant.

    It fits a low-rank model to all rows, and corrects that by an exact SVM in each of many
    overlapping cells. Predictions blend the cells near a row. With one cell it is the exact `SVR`.

    Parameters
    ----------
    C : float, default=1.0
        The cost of a target outside the tube.
    epsilon : float, default=0.1
        The half-width of the tube in which an error costs nothing.
    loss : {"absolute", "squared"}, default="absolute"
        The loss, as in `SVR`.
    $local_parameters

    Attributes
    ----------
    $local_attributes

    References
    ----------
    - Meister and Steinwart (2016). Optimal learning rates for localized SVMs. Journal of Machine
      Learning Research 17(194), 1-44.

    Examples
    --------
    >>> X = np.linspace(0, 10, 400)[:, None]
    >>> model = LocalSVR(gamma=1, epsilon=0.01, cell_size=100).fit(X, np.sin(X[:, 0]))
    >>> model.predict([[np.pi / 2]]).round(1).tolist()
    [1.0]
    """

    _exact = SVR

    C: float = 1.0
    epsilon: float = 0.1
    loss: svr.Loss = "absolute"
    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    cell_size: int = CELL_SIZE
    n_jobs: int | None = None
    max_time: float | None = None
    random_state: Any = 0
    verbose: bool = False

    def _targets(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.__dict__.pop("_floor", None)
        return y, weights

    def _epsilon(self) -> float:
        svr.svr_problem_for(self.loss)
        return inputs.number("epsilon", self.epsilon, strict=False)
