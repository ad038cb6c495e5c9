"""What an estimator has to tune, and where the data says to start."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_outlier_detector, is_regressor

from jaxsvm.estimators import inputs, labels
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.search.tunable import Data, kernel_and_rows, numbers, weighs_classes
from jaxsvm.estimators.svc import SVC
from jaxsvm.estimators.svr import SVR
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import (
    RBF,
    Kernel,
    Laplacian,
    Matern,
    OnColumns,
    PoweredExponential,
    Transformed,
    parameters,
)
from jaxsvm.kernels.precomputed import some_rows
from jaxsvm.kernels.rows import cast
from jaxsvm.sgd.scaling import Moments
from jaxsvm.tuning import widths
from jaxsvm.tuning.copies import with_copies
from jaxsvm.tuning.examples import Examples, clip_outliers
from jaxsvm.tuning.left_out import like_least_squares
from jaxsvm.tuning.space import Parameter, kernel_parameters

_TUBE = 0.1  # The first epsilon, in standard deviations of y.
_LEAST_NU = 0.02  # The lowest first nu, since a margin that is nearly hard is slow to fit.
_CONSTANT = 1e-20  # A variance below this share of the largest is only rounding.
_COPYING = 10  # The nanoseconds in which a fold takes an entry from a stored K, and checks it.


class Survey:
    """Statistics of the preprocessed data, from which an SVM's starting parameters are chosen."""

    def __init__(self, model: Any, data: Data) -> None:
        self._model, self.data = model, data
        self.kernel: Kernel | None = None
        self.is_costly = False  # Whether the kernel is JAX code, whose entries may take any time.
        self.is_wide = False  # Whether its entries take longer to compute than to copy.
        self._directions: dict[str, int] = {}
        if isinstance(model, DualEstimator):
            kernel, self._rows = kernel_and_rows(model, data)
            self.kernel = parameters.with_arrays(kernel)
            self.is_costly = widths.is_costly(self.kernel)
            self._sample = widths.sample_of(self.kernel, self._rows, np.flatnonzero(data.weights))
            if kernel._runs_in_numpy:
                rows = HostRows.of(cast(kernel, np.float64), self._sample)
                # With explicit features the solver may need no K, and a flat K would lose digits.
                plain = rows.features() is None and rows.less_constant_if_flat() is rows
                self.is_wide = rows.entry_cost > _COPYING and plain
        # The C of a squared loss does not depend on the units of y.
        self._is_squared = isinstance(model, SVC | SVR) and "squared" in model.loss
        self._unit = 1.0  # The standard deviation of a regressor's targets.
        if is_regressor(model):
            moments = Moments.of(clip_outliers(data.y)[:, None], data.weights)
            self._unit = math.sqrt(moments.variance[0]) or 1.0

    def available(self) -> list[Parameter]:
        """List every continuous parameter, with the estimator's own value."""
        model, found = self._model, []
        for name in numbers(model):
            value = inputs.number(name, getattr(model, name), strict=name != "epsilon", inf=True)
            found.append(Parameter(name, value, high=1.0 if name == "nu" else None))
        prefix = "kernel__" if isinstance(getattr(model, "kernel", None), Kernel) else ""
        vectors = self._may_be_vectors()
        for p in kernel_parameters(self.kernel, prefix) if self.kernel else ():
            found.append(replace(p, per_feature=p.path in vectors and np.ndim(p.value) > 0))
        if weighs_classes(model):
            found.append(Parameter("class_weight", self._class_weights(model.class_weight)))
        return found

    def centre(self, tuned: list[Parameter], ard: bool, strict: bool) -> list[Parameter]:
        """Move the parameters to the first guess. If `strict`, `ard` must find a gamma."""
        if self.kernel:
            paths = [p.path for p in tuned if p.path and p.positive]
            self.kernel, self._directions = widths.responsive(self.kernel, paths, self._sample)
        guess = self.guess(tuned)
        tuned = [replace(p, value=guess.get(p.name, p.value)) for p in tuned]
        return self._spread_out(tuned, strict) if ard else tuned

    def guess(self, tuned: list[Parameter], level: int = 0, c_factor: float = 1) -> dict[str, Any]:
        """Guess a start. A higher `level` narrows the kernel, and `c_factor` multiplies C."""
        kernel = self.kernel and widths.at_level(self.kernel, self._directions, level)
        values = {
            field.path: field.value for field in (parameters.fields(kernel) if kernel else ())
        }
        found = {p.name: values[p.path] for p in tuned if p.path in self._directions}
        unit = 1 if self._is_squared else self._unit
        cost = c_factor * unit / self.spread(kernel) / self._mean_weight()
        nu = 0.5 if is_regressor(self._model) else 0.5 / math.sqrt(c_factor)
        return found | dict(C=cost, epsilon=_TUBE * self._unit, nu=nu)

    def like_least_squares(self, ridge: float, rms: float) -> dict[str, float]:
        """Choose the parameters of an SVM like the least-squares one with this ridge and error."""
        C, epsilon = like_least_squares(ridge, rms)
        # The squared error of labels is near the share of the rows that are within the margins.
        nu = 0.5 if is_regressor(self._model) else np.clip(rms**2, _LEAST_NU, 0.5)
        C = 0.5 / ridge if self._is_squared else C * self._unit
        return dict(C=C / self._mean_weight(), epsilon=epsilon * self._unit, nu=nu)

    def examples(self, groups: Any = None) -> Examples | None:
        """Give the rows that have weight to a `Learner`, if the model has a kernel and targets."""
        if self.kernel is None or is_outlier_detector(self._model):
            return None
        y, weights = self.data.y, self.costs()
        live = np.flatnonzero(weights)
        rows = self._rows if weights.all() else some_rows(self.kernel, self._rows, live)
        groups = with_copies(rows, None if groups is None else np.asarray(groups)[live])
        return Examples.of(rows, y[live], weights[live], is_classifier(self._model), groups)

    def costs(self) -> np.ndarray:
        """Multiply each row's weight by that of its class."""
        _, y, weights = self.data
        if not is_classifier(self._model):
            return weights
        classes, codes = np.unique(y, return_inverse=True)
        stated = self._model.class_weight if weighs_classes(self._model) else None
        return weights * labels.class_weights(stated, classes, codes, weights)[codes]

    def spread(self, kernel: Kernel | None = None) -> float:
        """Compute the rows' variance in a kernel's feature space. C matters only times that."""
        if kernel := kernel or self.kernel:
            return widths.variance(kernel, self._sample)
        variance = self.variances().sum()
        return variance if 0 < variance < np.inf else 1.0

    def balanced(self, power: float) -> dict[str, Any]:
        """Compute the class weights that balance the classes, to this power."""
        if not weighs_classes(self._model):
            return {}
        weights = self._class_weights("balanced")
        return {"class_weight": {label: weight**power for label, weight in weights.items()}}

    def tilt(self) -> dict[str, Any]:
        """Compute class weights that favour the rarest class twice as much as the commonest."""
        balanced = self._class_weights("balanced")
        logs = np.log(list(balanced.values()))
        if np.ptp(logs) < math.log(2):
            # Even classes give no direction, unless there are two, which leave only one.
            logs = np.array([-1.0, 1.0]) if len(logs) == 2 else 0 * logs
        weights = 2 ** (logs / (np.ptp(logs) or 1))
        return {"class_weight": dict(zip(balanced, weights.tolist(), strict=True))}

    def standardising(self, tuned: list[Parameter], values: dict[str, Any]) -> dict[str, Any]:
        """Rescale the gammas so that each varying feature counts the same, keeping their total."""
        variances = self.variances()
        varies = variances > _CONSTANT * variances.max()

        def even(gamma: np.ndarray) -> np.ndarray:
            gamma = gamma * np.ones(len(variances))
            share = gamma @ variances / max(varies.sum(), 1)
            return np.divide(share, variances, out=gamma.copy(), where=varies)

        return values | {p.name: even(values.get(p.name, p.value)) for p in tuned if p.per_feature}

    def variances(self) -> np.ndarray:
        """Compute the weighted variance of each feature."""
        X, _, weights = self.data
        return Moments.of(X.reshape(X.shape[0], -1), weights).variance

    def _spread_out(self, tuned: list[Parameter], strict: bool) -> list[Parameter]:
        """Replace each gamma that may be a vector by one with an entry for each feature."""
        paths = self._may_be_vectors()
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

    def _may_be_vectors(self) -> set[str]:
        fields = parameters.fields(self.kernel) if self.kernel and self.data.X.ndim > 1 else ()
        return {field.path for field in fields if self._takes_vector(field)}

    def _takes_vector(self, field: parameters.Field) -> bool:
        """Tell whether a field is the gamma of a kernel of distances between rows of X."""
        hidden = tuple(
            outer.path
            for outer in parameters.fields(self.kernel)
            if isinstance(outer.owner, Transformed | OnColumns)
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
