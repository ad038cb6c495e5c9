"""The directions in which a descent may move a point, so that some entries move as one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from jaxsvm.tuning.descent import Limits, Objective, Optimizer, descend_on_host

STILL = -1  # The group of an entry that does not move.


@dataclass(frozen=True)
class Directions:
    """A point moves by `matrix` @ shifts. Adding two sets of directions joins them."""

    matrix: sparse.csc_array
    penalised: np.ndarray  # A mask of the shifts that a prior holds near 0.

    @classmethod
    def of(cls, groups: np.ndarray, pace: float = 1, penalised: bool = False) -> Self:
        """A shift for each distinct group, a unit of which moves the group's entries by `pace`."""
        entries = np.flatnonzero(groups != STILL)
        distinct, columns = np.unique(groups[entries], return_inverse=True)
        parts = np.full(len(entries), float(pace)), (entries, columns)
        matrix = sparse.csc_array(parts, (len(groups), len(distinct)))
        return cls(matrix, np.full(len(distinct), penalised))

    def __add__(self, other: Self) -> Self:
        matrix = sparse.hstack([self.matrix, other.matrix], format="csc")
        return type(self)(matrix, np.r_[self.penalised, other.penalised])

    def __len__(self) -> int:
        return len(self.penalised)

    def limits(self, origin: np.ndarray, limits: Limits) -> Limits:
        """The shifts at which every entry that they move has reached its limit."""
        entries, paces, starts = self.matrix.indices, self.matrix.data, self.matrix.indptr[:-1]
        low, high = ((end - origin)[entries] / paces for end in limits)
        return np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)

    def descend(
        self,
        objective: Objective,
        origin: np.ndarray,
        limits: Limits,
        optimizer: Optimizer,
        allowed: Callable[[], bool],
    ) -> np.ndarray:
        """`descend_on_host`, along these directions."""
        if not len(self):
            return origin

        def point(shifts: np.ndarray) -> np.ndarray:
            return (origin + self.matrix @ shifts).clip(*limits)

        def of_shifts(shifts: np.ndarray) -> tuple[float, Callable[[], np.ndarray]]:
            loss, gradient = objective(point(shifts))
            return loss, lambda: gradient() @ self.matrix

        start, reach = np.zeros(len(self)), self.limits(origin, limits)
        return point(descend_on_host(of_shifts, start, reach, optimizer, allowed))
