"""`SVC`: scikit-learn's interface to C-support vector classification."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxsvm.dual.bursts import solve_in_bursts
from jaxsvm.dual.problem import Status, default_max_steps
from jaxsvm.estimators import inputs, labels, outcome, padding
from jaxsvm.estimators.kernel_params import KernelEstimator, is_precomputed
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import cast
from jaxsvm.machines.fitting import CACHE_SIZE, origin_of
from jaxsvm.machines.svc import Classifier, svc_lanes


class Task(NamedTuple):
    """Checked data and settings, with the rows centred and padded for the solver."""

    kernel: Kernel
    C: float
    rows: np.ndarray
    origin: np.ndarray | None
    signs: np.ndarray
    tol: float
    max_steps: int
    cache_size: float


def _diagnostic(name: str) -> property:
    def read(estimator: "SVC") -> Any:
        check_is_fitted(estimator)
        with jax.enable_x64(True):
            return np.asarray(getattr(estimator.machine_, name))[()]

    return property(read, doc=f"The machine's `{name}`, computed on demand.")


class SVC(ClassifierMixin, KernelEstimator):
    """A support vector classifier for two classes: min ½‖w‖² + C Σ weight · max(0, 1 − y f(x)).

    Parameters:
        C: The cost of violating the margin; `inf` is the hard margin.
        kernel: "linear", "poly", "rbf", "sigmoid", "precomputed", a function of two matrices, or
            a `Kernel`, which overrides `gamma`, `degree` and `coef0`.
        degree: Of the "poly" kernel.
        gamma: "scale" (1 / (features · variance of X)), "auto" (1 / features), a number, or for
            "rbf" one number per feature.
        coef0: Of the "poly" and "sigmoid" kernels.
        tol: The largest violation of the optimality conditions to accept.
        cache_size: Working memory in MB.
        class_weight: A factor on C by label, or "balanced".
        verbose: Whether to show a progress bar.
        max_iter: A limit on pair updates; -1 is a million and 10,000 per row.

    Attributes:
        classes_, class_weight_, support_, support_vectors_, n_support_, dual_coef_, intercept_,
            coef_, n_iter_, fit_status_, shape_fit_: As in scikit-learn.
        converged_, status_, steps_, gap_, free_, bounded_, slack_, margin_, primal_objective_,
            dual_objective_: The machine's diagnostics.
        kernel_: The kernel, with "scale" resolved.
        machine_: The fitted machine, whose `decision_function` can be compiled and differentiated.

    >>> SVC(kernel="linear").fit([[0], [1], [3]], ["no", "no", "yes"]).predict([[2.5]]).tolist()
    ['yes']
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        cache_size: float = CACHE_SIZE,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool = False,
        max_iter: int = -1,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter

    @inputs.fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows X and labels y. A weight of k counts as k copies of its row."""
        X, y = inputs.training_data(self, X, y)
        X, weights = inputs.dense(X), inputs.row_weights(sample_weight, len(y))
        self.classes_, self.class_weight_, costs = self._weigh(y, weights)
        task = self._task(X, y, weights)
        costs = padding.pad_last(costs[None], len(task.rows))
        kernel, C = cast((task.kernel, task.C), np.float64)
        problems = svc_lanes(kernel, task.rows, task.signs, C, costs)
        with outcome.progress_bar(self.verbose) as progress:
            solutions = solve_in_bursts(
                problems, np.zeros_like(costs), task.tol, task.max_steps, task.cache_size, progress
            )
        machine = padding.unpadded(Classifier(problems, solutions, task.origin), len(y))
        outcome.raise_if_failed(machine.solution)
        self.kernel_, self.machine_ = task.kernel, machine
        self._describe(X)
        if not self.converged_:
            outcome.warn_of_gap(self.gap_, task.tol, self.steps_, task.max_steps, stacklevel=4)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """f(x) for each row, which is positive for `classes_[1]`."""
        check_is_fitted(self)
        if is_precomputed(self.kernel_) and self._training_rows is None:
            shape = np.shape(X)
            if len(shape) == 2 and shape[1] != self.n_features_in_:
                raise ValueError(
                    f"X has {shape[1]} features, but SVC is expecting {self.n_features_in_} "
                    f"features as input: a precomputed kernel has a column for each training row, "
                    f"so the expected shape is {(shape[0], self.n_features_in_)}."
                )
        X = inputs.dense(inputs.new_rows(self, X))
        if self._training_rows is not None:
            X = self._called_kernel(X, self._training_rows)
        return padding.decision_values(self.machine_, X)

    def predict(self, X: Any) -> np.ndarray:
        """The label of each row."""
        positive = self.decision_function(X) > 0
        return self.classes_[positive.astype(int)]

    @property
    def coef_(self) -> np.ndarray:
        """w in f(x) = w·x + b, with shape (1, features), for the linear kernel."""
        check_is_fitted(self)
        return np.asarray(self.machine_.coef)[None]

    free_ = _diagnostic("free")
    bounded_ = _diagnostic("bounded")
    slack_ = _diagnostic("slack")
    margin_ = _diagnostic("margin")
    primal_objective_ = _diagnostic("primal_objective")
    dual_objective_ = _diagnostic("dual_objective")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _weigh(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """The classes, their weights, and each row's factor on C."""
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) > 2:
            raise ValueError(
                f"Only binary classification is supported, and y has {len(classes)} classes. "
                "Wrap the estimator in OneVsOneClassifier."
            )
        by_class = labels.class_weights(self.class_weight, classes, codes, weights)
        return classes, by_class, weights * by_class[codes]

    def _task(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Task:
        C, tol = inputs.number("C", self.C, inf=True), inputs.number("tol", self.tol)
        cache_size = inputs.number("cache_size", self.cache_size)
        max_iter = inputs.count("max_iter", self.max_iter, minimum=-1)
        max_steps = default_max_steps(len(y)) if max_iter == -1 else min(max_iter, 2**31 - 1)
        kernel = self._make_kernel(X, weights)
        if self._is_callable_kernel():
            X = self._called_kernel(X, X)
        origin = origin_of(kernel, X, weights)
        rows = padding.training_rows(kernel, X, origin)
        signs = padding.pad_last(np.where(y == np.unique(y)[1], 1.0, -1.0), len(rows))
        return Task(kernel, C, rows, origin, signs, tol, max_steps, cache_size)

    def _describe(self, X: np.ndarray) -> None:
        """Set the attributes that restate the machine."""
        machine = self.machine_
        coef = np.asarray(machine.dual_coef)
        by_class = np.flatnonzero(coef < 0), np.flatnonzero(coef > 0)
        self.support_ = np.concatenate(by_class).astype(np.int32)
        self.n_support_ = np.array([len(indices) for indices in by_class], np.int32)
        self.support_vectors_ = (
            np.empty((0, 0)) if is_precomputed(self.kernel_) else X[self.support_]
        )
        self.dual_coef_ = coef[None, self.support_]
        self.intercept_ = np.array([machine.intercept])
        self.status_, self.converged_ = Status(int(machine.status)), bool(machine.converged)
        self.steps_, self.gap_ = int(machine.steps), float(machine.gap)
        self.n_iter_ = np.array([self.steps_], np.int32)
        self.fit_status_, self.shape_fit_ = int(not self.converged_), X.shape
        self._training_rows = X.copy() if self._is_callable_kernel() else None
