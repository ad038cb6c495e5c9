"""The parameters that a search tunes, as one vector of logarithms."""

from typing import Any

import numpy as np

from jaxsvm.estimators import inputs
from jaxsvm.estimators.solving import Task
from jaxsvm.estimators.svc import SVC
from jaxsvm.kernels import Kernel, parameters
from jaxsvm.kernels.rows import cast
from jaxsvm.tuning.folds import Point

_REACH = 1e5  # how far a parameter without bounds may move from its start


class SearchSpace:
    """Translates between that vector, `set_params` names, and the kernel and C of a fit."""

    def __init__(
        self,
        estimator: SVC,
        task: Task,
        names: list[str] | None,
        bounds: dict[str, Any] | None,
    ) -> None:
        self._fixed = Point(task.kernel, inputs.number("C", estimator.C, inf=True))
        self._prefix = "kernel__" if isinstance(estimator.kernel, Kernel) else ""
        values = self._named(self._fixed)
        if names is None:
            names = [name for name in values if name != "C" or np.isfinite(self._fixed.C)]
        self.names = list(dict.fromkeys([names] if isinstance(names, str) else names))
        if not self.names or not set(self.names) <= values.keys():
            raise ValueError(f"params must be some of {list(values)}, got {self.names}.")
        bounds = bounds or {}
        if not bounds.keys() <= set(self.names):
            raise ValueError(f"bounds must be for some of {self.names}, got {list(bounds)}.")
        self._shapes = {name: np.shape(values[name]) for name in self.names}

        lowest, highest = {}, {}
        for name in self.names:
            value = np.asarray(values[name], float)
            if not (np.isfinite(value) & (value > 0)).all():
                raise ValueError(f"To be tuned, {name} must start finite and above 0, got {value}.")
            low, high = bounds.get(name, (None, None))
            low = value / _REACH if low is None else low
            high = value * _REACH if high is None else high
            if not np.all(
                np.greater_equal(low, 0) & np.less_equal(low, high) & np.greater(high, 0)
            ):
                raise ValueError(
                    f"bounds for {name} must have 0 <= low <= high, got {(low, high)}."
                )
            lowest[name], highest[name] = np.maximum(low, np.finfo(float).tiny), high
        self._range = self._flat(lowest), self._flat(highest)
        self.start = np.log(self._flat(values))
        self.limits = np.log(self._range[0]), np.log(self._range[1])

    def params(self, logs: np.ndarray) -> dict[str, Any]:
        """The arguments for `set_params`."""
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes.values()])
        parts = np.split(np.clip(np.exp(logs), *self._range), ends[:-1])
        return {
            name: part.reshape(shape) if shape else part.item()
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def point(self, logs: np.ndarray) -> Point:
        params, kernel = self.params(logs), self._fixed.kernel
        C = params.pop("C", self._fixed.C)
        for name, value in params.items():
            kernel = parameters.replace(kernel, name.removeprefix(self._prefix), value)
        return cast(Point(kernel, C), np.float64)

    def gradient(self, logs: np.ndarray, gradient: Point) -> np.ndarray:
        """A gradient in natural units as one in the logarithms."""
        return np.exp(logs) * self._flat(self._named(gradient))

    def _named(self, point: Point) -> dict[str, Any]:
        fields = parameters.fields(point.kernel, self._prefix)
        return {"C": point.C} | {field.path: field.value for field in fields if field.positive}

    def _flat(self, values: dict[str, Any]) -> np.ndarray:
        parts = (np.broadcast_to(values[name], shape) for name, shape in self._shapes.items())
        return np.concatenate([part.ravel() for part in parts], dtype=float)
