"""A fitted machine cut down to its support vectors, which can predict and do nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from jaxsvm.kernels import Kernel
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.outliers import Ball, ball_values
from jaxsvm.machines.stack import Stack
from jaxsvm.runtime.arrays import Values


class Remainder(NamedTuple):
    """What prediction needs besides an estimator's support vectors and their coefficients."""

    offset: np.ndarray  # The intercept of each function, for rows less the origin.
    origin: np.ndarray | None = None
    dense: bool = True  # Whether the kernel takes the rows dense, whatever form they were given in.
    balanced: bool = False  # Whether each function's coefficients add up to 0.
    present: np.ndarray | None = None  # With pairs of classes, a mask of those that had weight.
    similarity: float | None = None  # For a ball, the k(x, x) that all its rows had, or NaN.
    coef: Matrix | None = None  # For the linear kernel, w for each function, in place of any rows.
    any_width: bool = False  # Whether X may have any number of columns, as for a LIBSVM file.
    unused: dict[str, np.ndarray] | None = None  # Lines of that file that are only written back.

    @classmethod
    def of(cls, machine: Machine | Stack, coef: Matrix | None) -> Self:
        return cls(
            np.asarray(machine.offset),
            machine.origin,
            isinstance(machine.rows, np.ndarray),
            bool(machine._balanced),
            getattr(machine, "present", None),
            float(machine.common_similarity) if isinstance(machine, Ball) else None,
            coef,
        )


@dataclass(frozen=True, eq=False)
class Predictor:
    """f(x) = weights · k(x − origin, rows) + offset. A ball has twice that sum, less k(x, x)."""

    kernel: Kernel
    rows: Matrix  # The origin has been subtracted.
    weights: Matrix  # A vector over the rows, or a matrix with such a row for each function.
    rest: Remainder

    @property
    def origin(self) -> np.ndarray | None:
        return self.rest.origin

    @property
    def present(self) -> np.ndarray:
        return np.ones(2, bool) if self.rest.present is None else self.rest.present

    @property
    def common_similarity(self) -> float | None:
        return self.rest.similarity

    @property
    def _balanced(self) -> bool:
        return self.rest.balanced

    def _weights(self) -> Matrix:
        return self.weights

    def _from_sums(self, sums: Values, own: Callable[[], Values], given: Values = None) -> Values:
        if self.rest.similarity is None:
            return sums + self.rest.offset
        return ball_values(self, sums, own, given) + self.rest.offset
