"""A kernel's fields by name, and in the unconstrained space where they are tuned."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.kernels.base import Kernel
from jaxsvm.kernels.columns import OnDicts
from jaxsvm.kernels.wrappers import Transformed

K = TypeVar("K", bound=Kernel)


class Field(NamedTuple):
    path: str  # Such as "left__gamma".
    value: Any
    positive: bool
    static: bool
    owner: Kernel
    highest: float | None  # The highest value that a search may try.
    pace: float  # A factor on a search's steps. Below 1, the search starts from the given value.


def fields(kernel: Any, prefix: str = "") -> Iterator[Field]:
    """Yield every field of a kernel and of the kernels inside it. `OnDicts` is passed over."""
    kernel = kernel.kernel if type(kernel) is OnDicts else kernel
    for field in dataclasses.fields(kernel):
        path, value = prefix + field.name, getattr(kernel, field.name)
        marks = field.metadata
        yield Field(
            path,
            value,
            "positive" in marks,
            "static" in marks,
            kernel,
            marks.get("highest"),
            marks.get("pace", 1),
        )
        if isinstance(value, Kernel):
            yield from fields(value, f"{path}__")
        elif isinstance(value, tuple | list):
            for position, part in enumerate(value):
                if isinstance(part, Kernel):
                    yield from fields(part, f"{path}__{position}__")


def replace(kernel: Any, path: str, value: Any) -> Any:
    """Copy the kernel, with a new value in the field at `path`."""
    if type(kernel) is OnDicts:
        return dataclasses.replace(kernel, kernel=replace(kernel.kernel, path, value))
    name, _, rest = path.partition("__")
    if isinstance(kernel, tuple | list):
        parts = list(kernel)
        parts[int(name)] = replace(parts[int(name)], rest, value)
        return type(kernel)(parts)
    if rest:
        value = replace(getattr(kernel, name), rest, value)
    replaced = dataclasses.replace(kernel, **{name: value})
    if isinstance(kernel, Transformed):
        vars(replaced)["_traces_floats"] = kernel.__getstate__()["_traces_floats"]
    return replaced


def with_arrays(kernel: K) -> K:
    """Make an array of each positive field that is a list of numbers."""
    for field in fields(kernel):
        if field.positive and isinstance(field.value, list | tuple):
            kernel = replace(kernel, field.path, np.array(field.value, float))
    return kernel


def unconstrain(kernel: K) -> K:
    """Take the logarithm of each positive field, so that an optimiser can move it freely.

    Parameters
    ----------
    kernel : Kernel
        A kernel with its parameters in their natural units.

    Returns
    -------
    unconstrained : Kernel
        A copy that holds the logarithms. Pass it through `constrain` before evaluating it.

    Examples
    --------
    >>> from jaxsvm.kernels import RBF
    >>> float(unconstrain(RBF(1.0)).gamma)
    0.0
    """
    return _map_positive(jnp.log, kernel)


def constrain(kernel: K) -> K:
    """Take the exponential of each positive field, which is the inverse of `unconstrain`.

    Parameters
    ----------
    kernel : Kernel
        A kernel whose positive fields hold logarithms.

    Returns
    -------
    constrained : Kernel
        A copy with its parameters in their natural units.

    Examples
    --------
    >>> from jaxsvm.kernels import RBF
    >>> float(constrain(RBF(0.0)).gamma)
    1.0
    """
    return _map_positive(jnp.exp, kernel)


def _map_positive(function: Callable[[Array], Array], kernel: K) -> K:
    for field in fields(kernel):
        if field.positive:
            kernel = replace(kernel, field.path, jax.tree.map(function, field.value))
    return kernel
