"""What the methods share: the training rows' Gram matrix, and weighted sums of the kernel."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxsvm.gram.accelerated import accelerated
from jaxsvm.gram.evaluation import HostRows, unpadded
from jaxsvm.kernels import Kernel, Precomputed
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.rows import Rows
from jaxsvm.machines.expansion import Expansion, Record

_NUMPY_ROWS = 2048  # Past this many, a matrix that is not stored is recomputed by a program.


@dataclass(frozen=True, eq=False)
class Sums(Record):
    """The functions x ↦ Σ coef · k(x − origin, row), one for each column of `dual_coef`."""

    kernel: Kernel
    rows: Rows
    origin: np.ndarray | None
    dual_coef: np.ndarray

    @cached_property
    def expansion(self) -> Expansion:
        rows = unpadded(self.rows)
        if type(self.kernel) is Precomputed:
            # Such a row is only a position among the columns of X, so its values are not stored.
            rows = np.broadcast_to(0.0, (len(self.dual_coef),) * 2)
        return Expansion(self.kernel, rows, self.origin, self.dual_coef.T, True)

    def at(self, X: Matrix) -> np.ndarray:
        """Compute the functions' values, with k less a constant if it is nearly flat."""
        return self.expansion.at(X)


class GramMatrix:
    """The training rows' K, which is stored if it fits in `megabytes` and is else recomputed.

    A constant is taken out of a nearly flat K. That changes neither distances nor the centred
    matrix.
    """

    def __init__(self, rows: HostRows, megabytes: float) -> None:
        self._plain, rows = rows, rows.less_constant_if_flat()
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
        """Return some whole rows of K."""
        return self.rows[index].gram(self.rows) if self._stored is None else self._stored[index]

    def diagonal_of(self, others: HostRows) -> np.ndarray:
        """Compute k(x, x) for other rows, less the same constant."""
        if self.rows is self._plain:
            return others.diagonal()
        return (others.diagonal() - self._plain[:1].diagonal()) + self.rows[:1].diagonal()

    def __matmul__(self, matrix: np.ndarray) -> np.ndarray:
        if self._stored is None:
            return self._quick.sums(self._quick, matrix.T)
        return self._stored @ matrix
