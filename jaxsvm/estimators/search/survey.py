"""What an estimator has to tune, and where the data says to start."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from sklearn.base import is_classifier, is_outlier_detector, is_regressor

from jaxsvm.estimators import inputs, labels
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.search.space import Parameter
from jaxsvm.estimators.search.tunable import Data, numbers, weighs_classes
from jaxsvm.kernels import (
    RBF,
    Kernel,
    Laplacian,
    Matern,
    Polynomial,
    PoweredExponential,
    Transformed,
    parameters,
)
from jaxsvm.kernels.base import Scaled
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.sgd.scaling import Moments
from jaxsvm.tuning.learner import LEVEL, Examples, like_least_squares, tamed
from jaxsvm.tuning.responsive import responsive, spread

_SAMPLE = 128  # rows
_TUBE = 0.1  # in standard deviations of y
_LEAST_NU = 0.02  # at the start, since a margin that is nearly hard is slow to fit
_CONSTANT = 1e-20  # beside the largest, a variance that is only rounding


class Survey:
    """Of the last step, on all the rows as it sees them."""

    def __init__(self, model: Any, data: Data) -> None:
        self._model, self.data = model, data
        X, y, weights = data
        self.kernel: Kernel | None = None
        self._directions: dict[str, int] = {}
        if isinstance(model, DualEstimator):
            task, live = model._task(X, weights), np.flatnonzero(weights)
            index = live[np.linspace(0, len(live) - 1, _SAMPLE).astype(int)]
            self.kernel, self._rows, self._sample = task.kernel, task.rows, task.rows[index]
            if holds_precomputed(task.kernel):
                self._sample = self._sample[:, index]
        self._unit = 1.0
        if is_regressor(model):
            self._unit = math.sqrt(Moments.of(tamed(y)[:, None], weights).variance[0]) or 1.0

    def available(self) -> dict[str, Parameter]:
        """Every continuous parameter, with the estimator's own value."""
        model, found = self._model, []
        for name in numbers(model):
            value = inputs.number(name, getattr(model, name), strict=name != "epsilon", inf=True)
            found.append(Parameter(name, value, high=1.0 if name == "nu" else None))
        prefix = "kernel__" if isinstance(getattr(model, "kernel", None), Kernel) else ""
        for field in parameters.fields(self.kernel) if self.kernel else ():
            holds_kernels = any(map(_is_kernel, jax.tree.leaves(field.value, is_leaf=_is_kernel)))
            name = prefix + field.path
            parameter = Parameter(name, field.value, field.positive, field.path, high=field.highest)
            if field.static or holds_kernels or not len(parameter.flat(field.value)):
                continue
            if type(field.owner) is Polynomial and not field.positive:
                # Below 0 the kernel is indefinite.
                parameter = replace(parameter, low=min(float(field.value), 0))
            vector = self._takes_vector(field) and np.ndim(field.value) > 0
            found.append(replace(parameter, per_feature=vector))
        if weighs_classes(model):
            found.append(Parameter("class_weight", self._class_weights(model.class_weight)))
        return {parameter.name: parameter for parameter in found}

    def centre(self, tuned: list[Parameter], ard: bool, strict: bool) -> list[Parameter]:
        """With the values that the data suggests. If `strict`, `ard` must find a gamma."""
        if self.kernel:
            widths = [p for p in tuned if p.path and p.positive]
            paths = [p.path for p in widths if p.path]
            self.kernel, directions = responsive(self.kernel, paths, self._sample)
            self._directions = dict(zip(paths, directions, strict=True))
        guess = self.guess(tuned)
        tuned = [replace(p, value=guess.get(p.name, p.value)) for p in tuned]
        return self._spread_out(tuned, strict) if ard else tuned

    def guess(self, tuned: list[Parameter], level: int = 0, stiffness: float = 1) -> dict[str, Any]:
        """A start. A higher bandwidth level narrows the kernel, and `stiffness` multiplies C."""
        kernel, values = self.kernel, {}
        for field in parameters.fields(kernel) if kernel else ():
            if field.path in self._directions:
                direction = 0 if type(field.owner) is Scaled else self._directions[field.path]
                value = field.value * float(LEVEL) ** (level * direction)
                values[field.path] = min(value, field.highest) if field.highest else value
                kernel = parameters.replace(kernel, field.path, values[field.path])
        found = {p.name: values[p.path] for p in tuned if p.path in values}
        cost = stiffness * self._unit / self.spread(kernel) / self._mean_weight()
        nu = 0.5 if is_regressor(self._model) else 0.5 / math.sqrt(stiffness)
        return found | dict(C=cost, epsilon=_TUBE * self._unit, nu=nu)

    def like_least_squares(self, ridge: float, rms: float) -> dict[str, float]:
        """The parameters of an SVM that is like a least-squares one with this error."""
        C, epsilon = like_least_squares(ridge, rms)
        # The squared error of labels is near the share of the rows that are within the margins.
        nu = 0.5 if is_regressor(self._model) else np.clip(rms**2, _LEAST_NU, 0.5)
        return dict(C=C * self._unit / self._mean_weight(), epsilon=epsilon * self._unit, nu=nu)

    def examples(self) -> Examples | None:
        """The rows that have weight, if the model has a kernel and targets."""
        if self.kernel is None or is_outlier_detector(self._model):
            return None
        _, y, weights = self.data
        if is_regressor(self._model):
            examples = Examples(self._rows, y, weights, None)
        else:
            classes, codes = np.unique(y, return_inverse=True)
            stated = self._model.class_weight if weighs_classes(self._model) else None
            by_class = labels.class_weights(stated, classes, codes, weights)
            examples = Examples(self._rows, y, weights * by_class[codes], codes)
        if not examples.weights.all():
            examples = examples.take(np.flatnonzero(examples.weights), self.kernel)
        return Examples.of(
            examples.rows, examples.targets, examples.weights, is_classifier(self._model)
        )

    def spread(self, kernel: Kernel | None = None) -> float:
        """The rows' variance in the space of this kernel, or of the model's."""
        kernel = kernel or self.kernel
        variance = spread(kernel, self._sample) if kernel else self.variances().sum()
        return variance if 0 < variance < np.inf else 1.0

    def balanced(self, power: float) -> dict[str, Any]:
        """The class weights that balance the classes, to this power."""
        if not weighs_classes(self._model):
            return {}
        weights = self._class_weights("balanced")
        return {"class_weight": {label: weight**power for label, weight in weights.items()}}

    def tilt(self) -> dict[str, Any]:
        """Class weights that favour the rarest class twice as much as the commonest."""
        balanced = self._class_weights("balanced")
        logs = np.log(list(balanced.values()))
        if np.ptp(logs) < math.log(2):
            # Even classes give no direction, unless there are two, which leave only one.
            logs = np.array([-1.0, 1.0]) if len(logs) == 2 else 0 * logs
        weights = 2 ** (logs / (np.ptp(logs) or 1))
        return {"class_weight": dict(zip(balanced, weights.tolist(), strict=True))}

    def evened(self, tuned: list[Parameter], values: dict[str, Any]) -> dict[str, Any]:
        """With gammas under which every feature that varies counts the same, and all as much."""
        variances = self.variances()
        varies = variances > _CONSTANT * variances.max()

        def even(gamma: np.ndarray) -> np.ndarray:
            gamma = gamma * np.ones(len(variances))
            share = gamma @ variances / max(varies.sum(), 1)
            return np.divide(share, variances, out=gamma.copy(), where=varies)

        return values | {p.name: even(values.get(p.name, p.value)) for p in tuned if p.per_feature}

    def variances(self) -> np.ndarray:
        X, _, weights = self.data
        return Moments.of(X.reshape(X.shape[0], -1), weights).variance

    def _spread_out(self, tuned: list[Parameter], strict: bool) -> list[Parameter]:
        """With one gamma for each feature."""
        fields = parameters.fields(self.kernel) if self.kernel else ()
        paths = {field.path for field in fields if self._takes_vector(field)}
        if strict and not any(p.path in paths for p in tuned):
            raise ValueError(
                "ard=True needs the gamma of a kernel of distances, such as RBF, on X itself among "
                f"the tuned parameters, which are {[p.name for p in tuned]}."
            )
        ones = np.ones(math.prod(self.data.X.shape[1:]))
        return [
            replace(p, value=ones * np.ravel(p.value), per_feature=True) if p.path in paths else p
            for p in tuned
        ]

    def _takes_vector(self, field: parameters.Field) -> bool:
        hidden = tuple(
            outer.path
            for outer in parameters.fields(self.kernel)
            if isinstance(outer.owner, Transformed)
        )
        on_features = isinstance(field.owner, RBF | Laplacian | Matern | PoweredExponential)
        on_features &= getattr(field.owner, "projection", None) is None
        return on_features and field.path.endswith("gamma") and not field.path.startswith(hidden)

    def _mean_weight(self) -> float:
        return self.data.weights.mean(where=self.data.weights > 0)

    def _class_weights(self, class_weight: Any) -> dict[Any, float]:
        classes, codes = np.unique(self.data.y, return_inverse=True)
        by_class = labels.class_weights(class_weight, classes, codes, self.data.weights)
        return dict(zip(classes.tolist(), by_class.tolist(), strict=True))


def _is_kernel(value: Any) -> bool:
    return isinstance(value, Kernel)
