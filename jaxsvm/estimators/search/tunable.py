"""A fitted estimator as a search sees it: its values on new rows, and their hypergradient."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone, is_outlier_detector
from sklearn.utils import get_tags

from jaxsvm.estimators import inputs, labels
from jaxsvm.estimators.classifier import DualClassifier
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.formulation import FormulationEstimator
from jaxsvm.estimators.linear import LinearSVC, LinearSVR
from jaxsvm.gram.gradients import added
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.linear.solver import LinearFit
from jaxsvm.machines.formulation import USUALLY_TUNED
from jaxsvm.machines.quantile import Quantiles
from jaxsvm.tuning.adjoint import Hypergradient, hypergradient

_STEP = 1e-5  # Relative, for the central differences of a user's programme.


class Data(NamedTuple):
    X: Any
    y: np.ndarray
    weights: np.ndarray


class Fitted(NamedTuple):
    model: Any
    training: Data
    linear_fits: list[LinearFit]

    @classmethod
    def of(cls, model: Any, training: Data) -> "Fitted":
        if isinstance(model, DualEstimator):
            return cls(model.fit(*training), training, [])
        return cls(model, training, model._fit(*training))

    def hypergradient(
        self,
        X: Matrix,
        values: np.ndarray,
        by_values: np.ndarray,
        in_kernel: bool,
        by_multipliers: np.ndarray | float = 0,
    ) -> dict[str, Any]:
        """From a gradient in the values, those in the `numbers`, `kernel` and `class_weight`."""
        model, (_, y, weights) = self.model, self.training
        options: dict[str, Any] = dict(
            in_kernel=in_kernel, cache_size=getattr(model, "cache_size", None)
        )
        if isinstance(model, FormulationEstimator):
            options["by_multipliers"] = by_multipliers
            return self._of_formulation(
                hypergradient(model._machine, X, values, by_values, **options)
            )
        if isinstance(stack := getattr(model, "_machine", None), Quantiles):
            columns = zip(stack.unstacked(), values.T, by_values.T, strict=True)
            each = [hypergradient(machine, X, *own, **options) for machine, *own in columns]
            by_C = sum(one.log_weights.sum() for one in each) / model.C
            return dict(C=by_C, kernel=reduce(added, (one.kernel for one in each)))
        classes = getattr(model, "classes_", None)
        codes = np.arange(0) if classes is None else np.searchsorted(classes, y)
        if self.linear_fits:
            by_fit, by_epsilon = self._of_linear_fits(X, by_values)
            logs, found = dict(C=by_fit.sum()), dict(epsilon=by_epsilon)
            # Against the rest, a class's weight counts only in its own fit.
            own_fit = codes if len(by_fit) > 1 else 0 * codes
            by_row = by_fit[own_fit, np.arange(len(codes))]
        else:
            dual = hypergradient(model._machine, X, values, by_values, **options)
            logs, by_row = dict(C=dual.log_weights.sum(), nu=dual.log_nu), dual.log_weights
            found = dict(epsilon=dual.epsilon, kernel=dual.kernel)
        found |= {name: logs[name] / getattr(model, name) for name in logs if hasattr(model, name)}
        if classes is not None:
            stated = labels.class_weights(model.class_weight, classes, codes, weights)
            by_class = np.bincount(codes, by_row) / stated
            found["class_weight"] = dict(zip(classes.tolist(), by_class, strict=True))
        return found

    def _of_formulation(self, dual: Hypergradient) -> dict[str, Any]:
        """Only the user's statement of the QP is differenced, which lets it be written in NumPy."""
        model, found = self.model, dict[str, Any](kernel=dual.kernel)
        data = checked_data(clone(model), self.training)
        for name in numbers(model):
            if 0 < (value := getattr(model, name)) < np.inf:
                ends = ({name: value * (1 + step)} for step in (-_STEP, _STEP))
                change = dual.in_problem(*(model._problem_at(*data, **end) for end in ends))
                found[name] = change / (2 * _STEP * value)
        return found

    def _of_linear_fits(self, X: Matrix, by_values: np.ndarray) -> tuple[np.ndarray, Any]:
        """The gradient in each fit's logarithm of each row's cost, and in epsilon."""
        fits, factors = self.linear_fits, by_values.reshape(len(by_values), -1)
        if len(fits[0].coef) > factors.shape[1]:
            factors = factors * [-1, 1]  # f is the second class's score less the first's.
        parts = zip(fits, np.split(factors, len(fits), axis=1), strict=True)
        found = [fit.slopes((X.T @ part).T, part.sum(0)) for fit, part in parts]
        by_log_cost, by_epsilon = map(np.array, zip(*found, strict=True))
        # The fits left out the rows without weight.
        by_fit = np.zeros((len(fits), len(self.training.y)))
        by_fit[:, self.training.weights > 0] = by_log_cost
        return by_fit, by_epsilon.sum()


def check_tunable(model: Any) -> None:
    if not isinstance(model, DualEstimator | LinearSVC | LinearSVR):
        raise TypeError(
            "estimator must be one of jaxsvm's kernel SVMs, LinearSVC, LinearSVR or a "
            "FormulationEstimator, or a Pipeline or TransformedTargetRegressor that ends in one, "
            f"got {type(model).__module__}.{model!r}."
        )
    if get_tags(model).estimator_type is None:
        raise TypeError(
            f"To be scored, {type(model).__name__} must inherit from RegressorMixin, "
            "ClassifierMixin or OutlierMixin."
        )


def numbers(model: Any) -> list[str]:
    """The continuous parameters of the model's formulation."""
    own = isinstance(model, FormulationEstimator)
    return [
        name
        for name in (model.formulation.tunable if own else USUALLY_TUNED)
        if hasattr(model, name)
    ]


def weighs_classes(model: Any) -> bool:
    return isinstance(model, DualClassifier | LinearSVC)


def checked_data(model: Any, data: Data) -> Data:
    X, y, weights = data
    if is_outlier_detector(model):
        return data._replace(X=model._unlabelled(X))
    dual = isinstance(model, DualEstimator)
    X, y = model._training_data(X, y) if dual else inputs.training_data(model, X, y)
    return Data(X, y, weights)


def checked_rows(model: Any, X: Any) -> Matrix:
    """New rows, in the form that `values_of` and `hypergradient` take."""
    return model._new_rows(X) if isinstance(model, DualEstimator) else inputs.new_rows(model, X)


def values_of(model: Any, X: Matrix) -> np.ndarray:
    """f, with a column for each class or pair if there are over two classes."""
    return model._values(X) if isinstance(model, DualEstimator) else model._scores(X)
