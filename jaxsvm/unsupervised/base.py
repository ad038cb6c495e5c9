"""What the methods share: the loop that drives them, and the Gram matrix of the training rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from jaxsvm.kernels import Kernel, Precomputed
from jaxsvm.kernels.accelerated import accelerated
from jaxsvm.kernels.host import HostRows
from jaxsvm.kernels.rows import Rows

State = TypeVar("State", bound=Any)

_NUMPY_ROWS = 2048  # Past this many, a matrix that is not stored is recomputed by a program.


@dataclass(frozen=True, eq=False)
class Sums:
    """The functions x ↦ Σ coef · k(x − origin, row), one for each column of `dual_coef`."""

    kernel: Kernel
    rows: Rows
    origin: np.ndarray | None
    dual_coef: np.ndarray

    def _weights(self) -> np.ndarray:
        return self.dual_coef.T


class GramMatrix:
    """K on the host. It is stored if it fits in so many MB, and is otherwise recomputed."""

    def __init__(self, rows: HostRows, megabytes: float) -> None:
        self.rows, self._stored = rows, None
        if type(rows.kernel) is Precomputed:
            self._stored = rows.buckets[0].rows.matrix
        elif 8 * len(rows) ** 2 <= megabytes * 2**20:
            self._stored = rows.symmetric_gram()
        self._quick = rows
        if self._stored is None and len(rows) > _NUMPY_ROWS:
            self._quick = accelerated(rows, np.float64)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        """Some whole rows."""
        return self.rows[index].gram(self.rows) if self._stored is None else self._stored[index]

    def __matmul__(self, matrix: np.ndarray) -> np.ndarray:
        if self._stored is None:
            return self._quick.sums(self._quick, matrix.T)
        return self._stored @ matrix


def iterate(step: Callable[..., State], state: State, *arguments: object) -> State:
    """Take steps while `state.going` holds. Unless it is traced, Ctrl-C can come between."""
    if isinstance(state.going, jax.core.Tracer):
        return lax.while_loop(lambda s: s.going, lambda s: step(s, *arguments), state)
    while state.going:
        state = step(state, *arguments)
    return state
