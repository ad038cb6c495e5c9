"""The parameters that a search tunes, as one vector whose entries all move at about one pace."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import jax
import numpy as np

from jaxsvm.kernels import Kernel, parameters
from jaxsvm.tuning.descent import STILL

REACH = 1e4  # how far a positive parameter without bounds may move from its start

_PACE, _ARRAY_PACE = 0.5, 0.1  # of what is not positive, as a share of its size


@dataclass(frozen=True)
class Parameter:
    """A positive parameter moves in its logarithm, and any other in steps of its own size."""

    name: str  # as the last step's `set_params` knows it
    value: Any  # a number, an array, or a pytree of those
    positive: bool = True
    path: str | None = None  # in the kernel, if it is the kernel's
    low: Any = None
    high: Any = None
    per_feature: bool = False
    descends: bool = True  # If not, the true score chooses among a few values.

    @cached_property
    def range(self) -> tuple[np.ndarray, np.ndarray]:
        start = self.flat(self.value)
        if {np.size(self.low), np.size(self.high)} - {1, len(start)}:
            raise ValueError(
                f"Each of the bounds for {self.name} must have 1 or {len(start)} values."
            )
        low, high = (start / REACH, start * REACH) if self.positive else (-np.inf, np.inf)
        # An end that is given may lie past the other's default.
        low = (
            self.low
            if self.low is not None
            else np.fmin(low, np.inf if self.high is None else self.high)
        )
        high = self.high if self.high is not None else np.fmax(high, low)
        low = np.maximum(low, np.finfo(float).tiny) if self.positive else low
        return np.broadcast_to(np.ravel(low), start.shape), np.broadcast_to(
            np.ravel(high), start.shape
        )

    def flat(self, value: Any) -> np.ndarray:
        """The continuous entries of a value or a gradient that is shaped like this one."""
        pairs = zip(jax.tree.leaves(self.value), jax.tree.leaves(value), strict=True)
        parts = (np.broadcast_to(leaf, np.shape(own)) for own, leaf in pairs if self._moves(own))
        return _joined(map(np.ravel, parts))

    def encoded(self, numbers: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(numbers) if self.positive else numbers / self._unit

    def numbers(self, x: np.ndarray) -> np.ndarray:
        return np.clip(np.exp(x) if self.positive else x * self._unit, *self.range)

    def decoded(self, x: np.ndarray) -> Any:
        rest = self.numbers(x)

        def refilled(leaf: Any) -> Any:
            nonlocal rest
            if not self._moves(leaf):
                return leaf
            own, rest = np.split(rest, [np.size(leaf)])
            if isinstance(leaf, Real):
                return own.item()
            return own.reshape(leaf.shape).astype(leaf.dtype if leaf.dtype.kind == "f" else float)

        return jax.tree.map(refilled, self.value)

    def chained(self, x: np.ndarray, gradient: Any) -> np.ndarray:
        """A gradient in the parameter's own units, as one in x."""
        return self.flat(gradient) * (self.numbers(x) if self.positive else self._unit)

    def _moves(self, leaf: Any) -> bool:
        """Numbers inside a network's parameters are its settings, but for those in arrays."""
        if isinstance(leaf, np.ndarray | np.generic) and (leaf.dtype.kind == "f" or self.positive):
            return True
        return isinstance(leaf, Real) and (self.positive or leaf is self.value)

    @cached_property
    def _unit(self) -> float:
        start = self.flat(self.value)
        return (np.sqrt(np.mean(start**2)) or 1) * (_PACE if len(start) == 1 else _ARRAY_PACE)


class Space:
    """Translates between that vector and the arguments of `set_params`."""

    def __init__(self, tuned: list[Parameter]) -> None:
        self.tuned = tuned
        sizes = [len(parameter.flat(parameter.value)) for parameter in tuned]
        self._ends = np.cumsum([0, *sizes])
        self.limits = tuple(_joined(p.encoded(p.range[end]) for p in tuned) for end in (0, 1))
        # For an entry that is one feature's value, its parameter's place from 1, and otherwise 0.
        self.families = np.repeat([(k + 1) * p.per_feature for k, p in enumerate(tuned)], sizes)
        self._descends = np.repeat([p.descends for p in tuned], sizes)

    def groups(self, tied: bool) -> np.ndarray:
        """For `Directions.of`. If `tied`, a parameter's values for the features move as one."""
        own = len(self.tuned) + 1 + np.arange(len(self.families))
        groups = np.where(tied & (self.families > 0), self.families, own)
        return np.where(self._descends, groups, STILL).astype(int)

    def features(self) -> np.ndarray:
        """The groups in which each feature's value moves by itself, and nothing else moves."""
        return np.where(self.families > 0, np.arange(len(self.families)), STILL)

    def point(self, values: dict[str, Any]) -> np.ndarray:
        """Where the parameters have these values, or else their starts. It is not clipped."""
        return _joined(p.encoded(p.flat(values.get(p.name, p.value))) for p in self.tuned)

    def params(self, x: np.ndarray) -> dict[str, Any]:
        return {p.name: p.decoded(part) for p, part in self._parts(x)}

    def gradient(self, x: np.ndarray, gradient: dict[str, Any]) -> np.ndarray:
        return _joined(p.chained(part, gradient[p.name]) for p, part in self._parts(x))

    def named(self, gradient: dict[str, Any]) -> dict[str, Any]:
        """A fit's hypergradient by the names of the tuned parameters."""
        kernel: Kernel | None = gradient.get("kernel")
        by_path = {field.path: field.value for field in parameters.fields(kernel)} if kernel else {}
        found = {p.name: by_path[p.path] if p.path else gradient[p.name] for p in self.tuned}
        for p in self.tuned:
            if p.name == "class_weight":
                found[p.name] = {label: found[p.name].get(label, 0) for label in p.value}
        return found

    def _parts(self, x: np.ndarray) -> zip:
        return zip(self.tuned, np.split(x, self._ends)[1:-1], strict=True)


def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *parts], dtype=float)


def bounded(parameter: Parameter, bounds: Any) -> Parameter:
    """With the user's bounds, where `None` keeps an end as it is."""
    if bounds is None:
        return parameter
    least = 0 if parameter.positive else -np.inf
    try:
        low, high = bounds
        ends = (least if low is None else low), (np.inf if high is None else high)
        valid: Any = np.all(
            np.less_equal(least, ends[0]) & np.less_equal(*ends) & np.less(least, ends[1])
        )
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(
            f"bounds for {parameter.name} must be (low, high) with {least} <= low <= high, "
            f"got {bounds!r}."
        )
    if high is not None and parameter.high is not None:
        high = np.minimum(high, parameter.high)
    return replace(
        parameter,
        low=parameter.low if low is None else low,
        high=parameter.high if high is None else high,
    )
