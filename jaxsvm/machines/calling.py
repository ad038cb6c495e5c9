"""Calling a machine as a function of one row, and indexing a stack of machines."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jaxsvm.runtime.arrays import Values, namespace


def takes_one_row(method: Callable[..., Array]) -> Callable[..., Array]:
    """Let a method take a single row too, as `grad` and `vmap` pass, and drop that axis again."""

    @wraps(method)
    def called(machine: Any, X: Any, *arguments: Any, **options: Any) -> Array:
        if not machine._is_one_row(X):
            return method(machine, X, *arguments, **options)
        rows = jax.tree.map(lambda part: _as_array(part)[None], X, is_leaf=_is_list)
        return method(machine, rows, *arguments, **options).squeeze(np.ndim(machine._ended))

    return called


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def _as_array(values: Any) -> Values:
    return namespace(*jax.tree.leaves(values)).asarray(values)


def shapes_of(X: Any) -> list[tuple[int, ...]]:
    """List the shapes of the arrays of X, in which a list counts as an array."""
    return [*map(_shape, jax.tree.leaves(X, _is_list))]


def _shape(values: Any) -> tuple[int, ...]:
    """Find the shape of an array, or of nested lists from their first items."""
    if isinstance(values, list):
        return len(values), *(_shape(values[0]) if values else ())
    return np.shape(values)


class Result:
    """What all results of the `fit_*` functions share, and the stacks that `vmap` makes of them."""

    @property
    def _ended(self) -> Values:
        """An array with one entry for each machine of a stack."""
        raise NotImplementedError

    def _is_one_row(self, X: Any) -> bool:
        raise NotImplementedError

    def __call__(self, X: Any) -> Array:
        """Compute `decision_function(X)`, so that `jax.grad` and `vmap` can take the machine."""
        return self.decision_function(X)  # type: ignore[attr-defined]

    def __getitem__(self, index: Any) -> Self:
        """Select machines from a stack that `vmap` returned, as from an array."""
        if not (shape := np.shape(self._ended)):
            raise TypeError("This is one machine. Only a stack that vmap returned can be indexed.")
        # JAX would clip an index that is out of range, and so never end a loop over the stack.
        xp = namespace(*jax.tree.leaves(index, lambda part: isinstance(part, slice)))
        places = xp.arange(math.prod(shape)).reshape(shape)[index]
        return jax.tree.map(
            lambda leaf: leaf.reshape(math.prod(shape), *leaf.shape[len(shape) :])[places], self
        )
