"""All that the search knows about an estimator beyond scikit-learn's interface.

The search needs three things of an SVM: `fit` it, take `values_of` it on held-out rows, and turn a
loss's gradient in those values into the gradient in its parameters, which is the `Fit` protocol. No
other file of the search reads a private name of an estimator.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_outlier_detector
from sklearn.utils import get_tags

from jaxsvm.dual.problem import NoSolution
from jaxsvm.estimators import inputs, labels
from jaxsvm.estimators.classifier import DualClassifier
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.formulation import FormulationEstimator
from jaxsvm.estimators.linear import LinearSVC, LinearSVR
from jaxsvm.estimators.outliers import SVDD
from jaxsvm.gram.evaluation import unpadded
from jaxsvm.gram.gradients import GramGradient
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.capture import as_captured
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.machines.expansion import like_own_rows
from jaxsvm.machines.formulation import USUALLY_TUNED, Formulation
from jaxsvm.tuning.adjoint import Adjoint
from jaxsvm.tuning.examples import gram_matrix


class Data(NamedTuple):
    """Rows with their targets and weights."""

    X: Any
    y: np.ndarray
    weights: np.ndarray


class Gradient(NamedTuple):
    """A loss's gradient in what a fit depends on."""

    by_name: dict[str, Any]  # In `class_weight`, and in the numbers that `numbers` lists.
    by_gram: Any = None  # For a kernel SVM, the `GramGradient` on the training and held-out rows.


class Fit(Protocol):
    """An SVM that has been fitted on the training rows of a fold."""

    model: Any

    def gradient(self, X: Any, by_values: np.ndarray, by_multipliers: Any = 0) -> Gradient:
        """Chain a loss's gradient in `values_of(model, X)` and the multipliers through the fit."""


def fit(model: Any, training: Data) -> Fit:
    """Fit the model in place."""
    return (KernelFit if isinstance(model, DualEstimator) else LinearFit)(model, training)


class KernelFit:
    """The `Fit` of an estimator of the dual QP."""

    def __init__(self, model: Any, training: Data) -> None:
        self.model, self._training = model.fit(*training), training

    def gradient(self, X: Any, by_values: np.ndarray, by_multipliers: Any = 0) -> Gradient:
        model, (_, y, weights) = self.model, self._training
        machine, held_out = model._machine, model._new_rows(X)
        adjoint = Adjoint(machine, held_out, by_values, by_multipliers, model.cache_size)
        values = {name: float(getattr(model, name)) for name in numbers(model)}
        if isinstance(model, FormulationEstimator):
            data = checked_data(model, self._training)
            finite = {name: value for name, value in values.items() if 0 < value < np.inf}
            found = adjoint.in_parameters(lambda own: model._problem_at(*data, **own), finite)
        elif isinstance(model, DualClassifier):
            codes = np.searchsorted(model.classes_, y)
            by_row = dict(y=2 * codes - 1, weights=weights * model.class_weight_[codes])
            found = adjoint.in_arguments(model._kind.problem_of, **values, **by_row)
            found["class_weight"] = _by_label(model, np.bincount(codes, found["weights"] * weights))
        else:
            by_row = dict(weights=weights) | ({} if is_outlier_detector(model) else dict(y=y))
            found = adjoint.in_arguments(model._statement, **values, **by_row)
        return Gradient(found, adjoint.by_gram)

    def in_kernel(self, X: Any, by_gram: GramGradient) -> dict[str, Any]:
        """Chain a gradient in K, on the training rows and X, to the kernel's fields."""
        if isinstance(stored := self.model.kernel, StoredKernel):
            return by_gram.in_kernel(stored.kernel, stored.rows)
        machine, held_out = self.model._machine, self.model._new_rows(X)
        rows = stacked(unpadded(machine.rows), like_own_rows(machine, held_out))
        return by_gram.in_kernel(as_captured(machine.kernel), rows)


class LinearFit:
    """The `Fit` of a `LinearSVC` or `LinearSVR`, whose solver differentiates its own solutions."""

    def __init__(self, model: Any, training: Data) -> None:
        self.model, self._training, self._solutions = model, training, model._fit(*training)

    def gradient(self, X: Any, by_values: np.ndarray, by_multipliers: Any = 0) -> Gradient:
        model, (_, y, weights), solutions = self.model, self._training, self._solutions
        X, by_scores = inputs.new_rows(model, X), by_values.reshape(len(by_values), -1)
        if len(solutions[0].coef) > by_scores.shape[1]:
            by_scores = by_scores * [-1, 1]  # f is the second class's score less the first's.
        parts = zip(solutions, np.split(by_scores, len(solutions), axis=1), strict=True)
        slopes = [one.slopes((X.T @ by).T, by.sum(0)) for one, by in parts]
        by_log_costs, by_epsilon = map(np.array, zip(*slopes, strict=True))
        found = dict(C=by_log_costs.sum() / model.C, epsilon=by_epsilon.sum())
        if weighs_classes(model):
            codes = np.searchsorted(model.classes_, y)
            stated = labels.class_weights(model.class_weight, model.classes_, codes, weights)
            codes = codes[weights > 0]  # The solver left out the other rows.
            # Against the rest, a class's weight counts only in that class's own problem.
            by_row = by_log_costs[codes * (len(solutions) > 1), np.arange(len(codes))]
            by_class = np.bincount(codes, by_row, len(stated)) / stated
            found["class_weight"] = _by_label(model, by_class)
        return Gradient(found)


class StoredKernel:
    """A model's kernel, computed once on all of some rows, for the folds that share those rows.

    It is a callable kernel of scikit-learn's kind, whose X is a column of positions among the rows.
    """

    def __init__(self, model: Any, data: Data) -> None:
        self._given, (self.kernel, self.rows) = (
            _kernel_settings(model),
            kernel_and_rows(model, data),
        )
        self.matrix = gram_matrix(self.kernel, self.rows)

    def is_that_of(self, model: Any) -> bool:
        return self._given == _kernel_settings(model)

    def __call__(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        if not np.isfinite(block := self.matrix[A, B.T]).all():
            raise NoSolution("The kernel gave NaN or infinity. Scale X, or narrow the bounds.")
        return block


def _kernel_settings(model: Any) -> list[Any]:
    return [model.kernel, *(np.ravel(getattr(model, name)).tolist() for name in ("gamma", "coef0"))]


def values_of(model: Any, X: Any) -> np.ndarray:
    """Compute f(X), with a column for each class, pair or quantile if there are several."""
    if isinstance(model, SVDD):  # This also asks a callable kernel for each k(x, x).
        return model.decision_function(X)
    is_dual = isinstance(model, DualEstimator)
    return model._values(model._new_rows(X)) if is_dual else model._scores(X)


def formulation_of(model: FormulationEstimator) -> Formulation:
    """Build the model's formulation, with the model's values for its parameters."""
    return model._formulation()


def check_tunable(model: Any) -> None:
    """Refuse a last step that the search cannot differentiate or score."""
    if not isinstance(model, DualEstimator | LinearSVC | LinearSVR):
        raise TypeError(
            "estimator must be one of jaxsvm's exact kernel SVMs, LinearSVC, LinearSVR or a "
            "FormulationEstimator, or a Pipeline or TransformedTargetRegressor that ends in one, "
            f"got {type(model).__module__}.{model!r}."
        )
    if get_tags(model).estimator_type is None:
        raise TypeError(
            f"To be scored, {type(model).__name__} must inherit from RegressorMixin, "
            "ClassifierMixin or OutlierMixin."
        )


def numbers(model: Any) -> list[str]:
    """List the continuous parameters of the model's formulation, such as C."""
    names = model.formulation.tunable if isinstance(model, FormulationEstimator) else USUALLY_TUNED
    return [name for name in names if hasattr(model, name)]


def weighs_classes(model: Any) -> bool:
    """Tell whether the model has a `class_weight` to tune."""
    return isinstance(model, DualClassifier | LinearSVC)


def checked_data(model: Any, data: Data) -> Data:
    """Check and convert the rows and the targets as the model's `fit` would."""
    (X, y, weights), model = data, clone(model)
    if is_outlier_detector(model):
        return Data(model._training_data(X, np.ones(len(y)))[0], y, weights)
    dual = isinstance(model, DualEstimator)
    X, y = model._training_data(X, y) if dual else inputs.training_data(model, X, y)
    return Data(X, y, weights)


def kernel_and_rows(model: Any, data: Data) -> tuple[Kernel, Matrix]:
    """Give the kernel that a kernel SVM would use on checked data, and the rows in its form."""
    task = model._task(data.X, data.weights)
    return task.kernel, task.rows


def stacked(A: Any, B: Any) -> Any:
    """Put the rows of B after those of A. Encoded texts may differ in their width."""
    if not (sparse.issparse(A) or sparse.issparse(B)):
        return np.concatenate([A, B])
    A, B, width = sparse.csr_array(A), sparse.csr_array(B), max(A.shape[1], B.shape[1])
    parts = [sparse.csr_array((X.data, X.indices, X.indptr), (X.shape[0], width)) for X in (A, B)]
    return sparse.vstack(parts, "csr")


def _by_label(model: Any, by_class: np.ndarray) -> dict[Any, float]:
    return dict(zip(model.classes_.tolist(), by_class, strict=True))
