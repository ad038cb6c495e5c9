"""A fitted estimator as a search sees it: its values on new rows, and their slopes."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsvm.estimators import inputs, labels, padding
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.linear import LinearSVC, LinearSVR
from jaxsvm.estimators.svc import SVC, NuSVC
from jaxsvm.estimators.svr import SVR, NuSVR
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.ordering import pieces
from jaxsvm.kernels.rows import cast
from jaxsvm.machines.pairs import OneAgainstOne
from jaxsvm.primal.exact.solver import LinearFit
from jaxsvm.runtime.arrays import padded
from jaxsvm.tuning.slopes import Point, Solved, slopes

_TUNABLE = SVC, NuSVC, SVR, NuSVR, LinearSVC, LinearSVR
NUMBERS = "C", "nu", "epsilon"  # the continuous parameters of the formulations

_CLASS_STEP = 32  # classes are padded to a multiple of so many rows


class Data(NamedTuple):
    X: Any
    y: np.ndarray
    weights: np.ndarray


class Outputs(NamedTuple):
    values: np.ndarray  # f, with a column for each class or pair if there are over two classes
    paired: bool  # whether the columns are pairs
    predictions: np.ndarray


class Fitted(NamedTuple):
    model: Any
    training: Data
    linear_fits: list[LinearFit]

    @classmethod
    def of(cls, model: Any, training: Data) -> "Fitted":
        if isinstance(model, DualEstimator):
            return cls(model.fit(*training), training, [])
        return cls(model, training, model._fit(*training))

    def slopes(self, X: Matrix, factors: np.ndarray, largest_class: int) -> dict[str, Any]:
        """The gradient of Σ factors · values in each of `NUMBERS`, `kernel` and `class_weight`."""
        if self.linear_fits:
            return self._linear_slopes(X, factors)
        model, (_, y, weights) = self.model, self.training
        if not hasattr(model, "classes_"):
            found = _dual_slopes(model, y, weights, X, factors, 0)
            return found.arguments | {"kernel": found.kernel}
        codes = np.searchsorted(model.classes_, y)
        costs = weights * model.class_weight_[codes]
        found = _dual_slopes(model, 2.0 * codes - 1, costs, X, factors, largest_class)
        by_class = np.bincount(codes, weights * found.weights[: len(y)])
        return found.arguments | {"kernel": found.kernel, "class_weight": self._labelled(by_class)}

    def _linear_slopes(self, X: Matrix, factors: np.ndarray) -> dict[str, Any]:
        model, fits, (_, y, weights) = self.model, self.linear_fits, self.training
        factors = factors.reshape(len(factors), -1)
        if len(fits[0].coef) > factors.shape[1]:
            factors = factors * [-1, 1]
        parts = zip(fits, np.split(factors, len(fits), axis=1), strict=True)
        found = [fit.slopes((X.T @ part).T, part.sum(0)) for fit, part in parts]
        by_log_cost, by_epsilon = map(np.array, zip(*found, strict=True))
        by_name = {"C": by_log_cost.sum() / model.C, "epsilon": by_epsilon.sum()}
        if not hasattr(model, "classes_"):
            return by_name
        codes = np.searchsorted(model.classes_, y)
        # Against the rest, a class's weight counts only in its own fit.
        own = by_log_cost[codes % len(fits), np.arange(len(y))]
        by_class = labels.class_weights(model.class_weight, model.classes_, codes, weights)
        return by_name | {"class_weight": self._labelled(np.bincount(codes, own) / by_class)}

    def _labelled(self, by_class: np.ndarray) -> dict[Any, float]:
        return dict(zip(self.model.classes_.tolist(), by_class, strict=True))


def check_tunable(model: Any) -> None:
    if not isinstance(model, _TUNABLE):
        raise TypeError(
            f"estimator must be one of jaxsvm's {[kind.__name__ for kind in _TUNABLE]}, or a "
            f"Pipeline that ends in one, got {type(model).__module__}.{model!r}."
        )


def checked_data(model: Any, X: Any, y: np.ndarray) -> tuple[Any, np.ndarray]:
    dual = isinstance(model, DualEstimator)
    return model._training_data(X, y) if dual else inputs.training_data(model, X, y)


def checked_rows(model: Any, X: Any) -> Matrix:
    """New rows, in the form that `outputs` and `slopes` take."""
    return model._new_rows(X) if isinstance(model, DualEstimator) else inputs.new_rows(model, X)


def outputs(model: Any, X: Matrix) -> Outputs:
    dual = isinstance(model, DualEstimator)
    values = model._values(X) if dual else model._scores(X)
    if not hasattr(model, "classes_"):
        return Outputs(values, False, values)
    predictions = model._labels(values) if dual else labels.predicted(model.classes_, values)
    return Outputs(values, dual and values.ndim == 2, predictions)


def _dual_slopes(
    model: Any, y: np.ndarray, costs: np.ndarray, X: Matrix, factors: np.ndarray, largest_class: int
) -> Point:
    """Pads everything, so that all folds share one compiled program."""
    machine, n = model._machine, len(y)
    size, new_size = padding.padded_size(n), padding.padded_size(X.shape[0])
    if isinstance(machine, OneAgainstOne):
        class_size = _CLASS_STEP * pieces(largest_class, _CLASS_STEP)
        solution, variables = machine.binaries.solution, size
        y = np.pad(machine.labels, (0, size - n), constant_values=machine.n_classes)
    else:
        class_size, solution, y = None, machine.solution, padded(y, size)
        variables = len(solution.coef) // n * size
    coef, anchors = padded(solution.coef, variables), padded(solution.anchors, variables)
    solution = solution._replace(coef=coef, anchors=anchors, weights=None)
    arguments = {name: np.float64(getattr(model, name)) for name in NUMBERS if hasattr(model, name)}
    statement = model._kind.problem_of if hasattr(model, "classes_") else type(model)._statement
    found = slopes(
        Point(cast(model.kernel_, np.float64), arguments, padded(costs, size)),
        Solved(padding.traced_rows(machine, None, size), y, solution, np.float64(model.tol)),
        padding.traced_rows(machine, X, new_size),
        padded(factors.T, new_size).T,
        kind=model._kind,
        statement=statement,
        class_size=class_size,
        cache_size=model.cache_size,
    )
    return jax.device_get(found)
