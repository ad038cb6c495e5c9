"""The parameters that are tuned, as one vector whose entries all move at about one pace."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import jax
import numpy as np

from jaxsvm.kernels import Kernel, Polynomial, parameters
from jaxsvm.tuning.descent import STILL, Limits

REACH = 1e4  # The factor by which a positive parameter without bounds may move from its start.

# The step of a number, and of an array, that need not be positive, as a share of its size.
_PACE, _ARRAY_PACE = 0.5, 0.1


@dataclass(frozen=True)
class Parameter:
    """A positive parameter moves in its logarithm, and any other in steps of its own size."""

    name: str  # As the SVM's `set_params` knows it.
    value: Any  # The start: a number, an array, or a pytree of those.
    positive: bool = True
    path: str | None = None  # Its path in the kernel, if it is a field of the kernel.
    low: Any = None
    high: Any = None
    pace: float = 1  # The change in a positive parameter's logarithm for each unit of x.
    per_feature: bool = False  # Whether it has an entry for each feature.
    descends: bool = True  # If not, the true score chooses among a few values.

    @cached_property
    def range(self) -> tuple[np.ndarray, ...]:
        """The lowest and the highest value of each entry."""
        start = self.flat(self.value)
        if {np.size(self.low), np.size(self.high)} - {1, len(start)}:
            raise ValueError(
                f"Each of the bounds for {self.name} must have 1 or {len(start)} values."
            )
        low, high = (start / REACH, start * REACH) if self.positive else (-np.inf, np.inf)
        # An end that is given may lie past the other's default.
        low = low if self.high is None else np.fmin(low, self.high)
        low = low if self.low is None else self.low
        high = np.fmax(high, low) if self.high is None else self.high
        low = np.maximum(low, np.finfo(float).tiny) if self.positive else low
        return tuple(np.broadcast_to(np.ravel(end), start.shape) for end in (low, high))

    def flat(self, value: Any) -> np.ndarray:
        """Gather the continuous entries of a value or a gradient that is shaped like `value`."""
        pairs = zip(jax.tree.leaves(self.value), jax.tree.leaves(value), strict=True)
        parts = (np.broadcast_to(leaf, np.shape(own)) for own, leaf in pairs if self._moves(own))
        return _joined(map(np.ravel, parts))

    def encoded(self, numbers: np.ndarray) -> np.ndarray:
        """Convert flat entries to the units of x."""
        with np.errstate(divide="ignore"):
            return np.log(numbers) / self.pace if self.positive else numbers / self._unit

    def numbers(self, x: np.ndarray) -> np.ndarray:
        """Convert x to flat entries within their range."""
        return np.clip(np.exp(self.pace * x) if self.positive else x * self._unit, *self.range)

    def decoded(self, x: np.ndarray) -> Any:
        """Convert x to a value with the structure and the types of `value`."""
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
        """Convert a gradient in the parameter's own units to one in x."""
        if self.name == "class_weight":  # A fold may lack a class.
            gradient = {label: gradient.get(label, 0) for label in self.value}
        return self.flat(gradient) * (self.pace * self.numbers(x) if self.positive else self._unit)

    def _moves(self, leaf: Any) -> bool:
        """Tell whether a leaf is tuned. A plain number among a network's arrays is a setting."""
        if isinstance(leaf, np.ndarray | np.generic) and (leaf.dtype.kind == "f" or self.positive):
            return True
        return isinstance(leaf, Real) and (self.positive or leaf is self.value)

    @cached_property
    def _unit(self) -> float:
        start = self.flat(self.value)
        return (np.sqrt(np.mean(start**2)) or 1) * (_PACE if len(start) == 1 else _ARRAY_PACE)


class Space:
    """A translation between a point x (one vector) and the arguments of `set_params`."""

    def __init__(self, tuned: list[Parameter]) -> None:
        self.tuned = tuned
        sizes = [len(parameter.flat(parameter.value)) for parameter in tuned]
        self._ends = np.cumsum([0, *sizes])
        self.limits = tuple(_joined(p.encoded(p.range[end]) for p in tuned) for end in (0, 1))
        # For an entry that is one feature's value, its parameter's place from 1, and otherwise 0.
        self.families = np.repeat([(k + 1) * p.per_feature for k, p in enumerate(tuned)], sizes)
        self._descends = np.repeat([p.descends for p in tuned], sizes)
        # The place of each entry's parameter.
        self.owners = np.repeat(np.arange(len(tuned)), sizes)

    def groups(self, tied: bool) -> np.ndarray:
        """Group the entries for `Directions.of`. If `tied`, all features' values move as one."""
        own = len(self.tuned) + 1 + np.arange(len(self.families))
        groups = np.where(tied & (self.families > 0), self.families, own)
        return np.where(self._descends, groups, STILL).astype(int)

    def features(self) -> np.ndarray:
        """Give the groups in which each feature's value moves alone, and nothing else moves."""
        return np.where(self.families > 0, np.arange(len(self.families)), STILL)

    def point(self, values: dict[str, Any]) -> np.ndarray:
        """Find the x of these values, without clipping it. A missing parameter has its start."""
        return _joined(p.encoded(p.flat(values.get(p.name, p.value))) for p in self.tuned)

    def params(self, x: np.ndarray) -> dict[str, Any]:
        return {p.name: p.decoded(part) for p, part in self._parts(x)}

    def gradient(
        self, x: np.ndarray, by_name: Mapping[str, Any] = {}, by_path: Mapping[Any, Any] = {}
    ) -> np.ndarray:
        """Chain a gradient in the SVM's parameters and the kernel's fields to x. Any other is 0."""
        found = ((by_path.get(p.path) if p.path else by_name.get(p.name)) for p in self.tuned)
        parts = zip(self._parts(x), found, strict=True)
        return _joined(0 * own if by is None else p.chained(own, by) for (p, own), by in parts)

    def _parts(self, x: np.ndarray) -> zip:
        return zip(self.tuned, np.split(x, self._ends)[1:-1], strict=True)


@dataclass(frozen=True)
class Family:
    """A kernel as a function of the point x of a space of its fields."""

    base: Kernel
    space: Space

    @property
    def limits(self) -> Limits:
        return self.space.limits

    def kernel(self, x: np.ndarray) -> Kernel:
        kernel, values = self.base, self.space.params(x)
        for p in self.space.tuned:
            kernel = parameters.replace(kernel, str(p.path), values[p.name])
        return kernel

    def gradient(self, x: np.ndarray, by_path: dict[str, Any]) -> np.ndarray:
        """Chain a gradient in the kernel's fields to x."""
        return self.space.gradient(x, by_path=by_path)


def kernel_parameters(kernel: Kernel, prefix: str = "") -> list[Parameter]:
    """List the kernel's continuous fields. Each is named by the prefix and its path."""
    found = []
    for field in parameters.fields(kernel):
        holds_kernels = any(map(_is_kernel, jax.tree.leaves(field.value, is_leaf=_is_kernel)))
        name = prefix + field.path
        parameter = Parameter(
            name, field.value, field.positive, field.path, high=field.highest, pace=field.pace
        )
        if field.static or holds_kernels or not len(parameter.flat(field.value)):
            continue
        if type(field.owner) is Polynomial and not field.positive:
            # Below 0 the kernel is indefinite.
            parameter = replace(parameter, low=min(float(field.value), 0))
        found.append(parameter)
    return found


def _is_kernel(value: Any) -> bool:
    return isinstance(value, Kernel)


def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *parts], dtype=float)


def bounded(parameter: Parameter, bounds: Any) -> Parameter:
    """Check and apply the user's bounds, in which `None` keeps an end as it is."""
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
