"""A fitted estimator as a search sees it: its values on new rows, and their hypergradient."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_outlier_detector

from jaxsvm.estimators import inputs, labels
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.linear import LinearSVC, LinearSVR
from jaxsvm.estimators.outliers import SVDD, OneClassSVM
from jaxsvm.estimators.svc import SVC, NuSVC
from jaxsvm.estimators.svr import SVR, NuSVR
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.primal.exact.solver import LinearFit
from jaxsvm.tuning.adjoint import hypergradient

_TUNABLE = SVC, NuSVC, SVR, NuSVR, OneClassSVM, SVDD, LinearSVC, LinearSVR
NUMBERS = "C", "nu", "epsilon"  # the continuous parameters of the formulations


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
        self, X: Matrix, values: np.ndarray, by_values: np.ndarray, in_kernel: bool
    ) -> dict[str, Any]:
        """From a gradient in the values, those in `NUMBERS`, `kernel` and `class_weight`."""
        model, (_, y, weights) = self.model, self.training
        classes = getattr(model, "classes_", None)
        codes = np.arange(0) if classes is None else np.searchsorted(classes, y)
        if self.linear_fits:
            by_fit, by_epsilon = self._of_linear_fits(X, by_values)
            logs, found = dict(C=by_fit.sum()), dict(epsilon=by_epsilon)
            # Against the rest, a class's weight counts only in its own fit.
            own_fit = codes if len(by_fit) > 1 else 0 * codes
            by_row = by_fit[own_fit, np.arange(len(codes))]
        else:
            options = dict(in_kernel=in_kernel, cache_size=model.cache_size)
            dual = hypergradient(model._machine, X, values, by_values, **options)
            logs, by_row = dict(C=dual.log_weights.sum(), nu=dual.log_nu), dual.log_weights
            found = dict(epsilon=dual.epsilon, kernel=dual.kernel)
        found |= {name: logs[name] / getattr(model, name) for name in logs if hasattr(model, name)}
        if classes is not None:
            stated = labels.class_weights(model.class_weight, classes, codes, weights)
            by_class = np.bincount(codes, by_row) / stated
            found["class_weight"] = dict(zip(classes.tolist(), by_class, strict=True))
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
    if not isinstance(model, _TUNABLE):
        raise TypeError(
            f"estimator must be one of jaxsvm's {[kind.__name__ for kind in _TUNABLE]}, or a "
            "Pipeline or TransformedTargetRegressor that ends in one, got "
            f"{type(model).__module__}.{model!r}."
        )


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
