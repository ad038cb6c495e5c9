"""The methods that go first on short dense rows with ½‖w‖², for several problems at once.

On such rows a step of `newton.py` spends its time in Python. These steps are plainer, and each
serves a batch of problems, such as each class against the rest. A squared loss takes Newton steps
[1]_, and a loss with kinks takes those of an interior-point method [2]_. They only propose a point:
`newton.py` judges it by the duality gap, and goes on from it if need be.

Targets, costs and α have the shape (problems, rows), and weights (problems, columns).

References
----------
.. [1] Keerthi and DeCoste (2005). A modified finite Newton method for fast solution of large scale
   linear SVMs. JMLR 6, 341-361.
.. [2] Ferris and Munson (2002). Interior-point methods for massive support vector machines. SIAM
   Journal on Optimization 13(3), 783-804.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from jaxsvm.kernels.matrix import Matrix, is_sparse
from jaxsvm.linear.terms import Margins

BATCH = 2**14  # The most rows times problems in a batch. More would only miss the cache.
_MOST_WORK = 2**21  # The most multiplications in one problem's Hessian.
_MOST_INTERIOR = 2**12  # On more rows, interior steps cost more than those of `newton.py`.
_STEPS = 40  # Problems that need more steps are badly conditioned, and are left to `newton.py`.
_HALVINGS = 30  # The lengths at which a Newton step is tried.
_INSIDE = 0.995  # The share of the way to the nearest bound that an interior step may go.
# The estimated gap has to reach this share of `tol`, or else this floor. A derivative needs to know
# which rows are on the margin, and that is clear only so near the optimum.
_GOAL, _FLOOR = 1e-4, 1e-12
_SIDES = np.array([[1.0], [-1.0]])  # How α moves its distances from its lower and upper bound.


class _NewtonPoint(NamedTuple):
    weights: np.ndarray
    alpha: np.ndarray
    gap: np.ndarray  # An estimate of the relative duality gap.
    objective: np.ndarray
    descent: np.ndarray  # The objective's negative gradient.


class _InteriorPoint(NamedTuple):
    """The product of `room` and `prices` falls to 0, and its sum is then the duality gap."""

    weights: np.ndarray
    alpha: np.ndarray
    gap: np.ndarray
    room: np.ndarray  # (problems, 2, rows) The distances of α from its two bounds.
    prices: np.ndarray  # The multipliers of those bounds.


class Start(NamedTuple):
    """A point near one problem's optimum."""

    weights: np.ndarray  # (columns,)
    alpha: np.ndarray  # (rows,)
    steps: int


@dataclass(frozen=True)
class ShortRows:
    """A dense matrix X, with the Hessian of the penalty on its weights."""

    X: np.ndarray
    columns: np.ndarray  # Xᵀ, as a contiguous copy.
    penalty: np.ndarray  # The diagonal of that Hessian: 1, or 0 for the intercept.

    @classmethod
    def if_quicker(cls, matrix: Matrix, features: int) -> Self | None:
        """Set up the methods, if the Hessian of all rows is quick to form and to factor."""
        n, width = matrix.shape
        if is_sparse(matrix) or max(n, width) * width**2 > _MOST_WORK:
            return None
        return cls(matrix, np.ascontiguousarray(matrix.T), 1.0 * (np.arange(width) < features))

    @np.errstate(all="ignore")
    def starts(
        self, loss: Margins, costs: np.ndarray, tol: float, max_steps: int
    ) -> list[Start | None]:
        """Find each problem's first point within `tol`, or None if it does not come soon."""
        found: list[Start | None] = [None] * len(costs)
        zeros, numbers = np.zeros((len(costs), len(self.penalty))), np.arange(len(costs))
        step: Callable
        point: Any
        if loss.loss.squared:
            step, point = self._newton_step, self._at(loss, costs, zeros)
        elif not loss.epsilon and len(self.X) <= _MOST_INTERIOR:
            step, point = self._interior_step, _first_interior_point(loss, zeros)
        else:
            return found
        goal = max(_GOAL * tol, _FLOOR)
        with suppress(np.linalg.LinAlgError):
            for steps in range(1, min(max_steps, _STEPS) + 1):
                point = step(loss, costs, point)
                if (going := point.gap > goal).all():
                    continue
                for k in np.flatnonzero(point.gap <= goal):
                    found[numbers[k]] = Start(point.weights[k], point.alpha[k], steps)
                if not going.any():
                    break
                point, numbers = point._make(part[going] for part in point), numbers[going]
                loss, costs = replace(loss, targets=loss.targets[going]), costs[going]
        return found

    def _at(self, loss: Margins, costs: np.ndarray, weights: np.ndarray) -> _NewtonPoint:
        """Evaluate a squared loss, which is α² / 4. Its gap is about the squared gradient."""
        alpha = loss.multipliers(weights @ self.columns, 0, 0)
        objective = weights**2 @ self.penalty / 2 + np.vecdot(costs * alpha, alpha) / 4
        descent = self._descent(weights, costs * alpha)
        gap = np.vecdot(descent, descent) / objective
        return _NewtonPoint(weights, alpha, gap, objective, descent)

    def _newton_step(self, loss: Margins, costs: np.ndarray, old: _NewtonPoint) -> _NewtonPoint:
        """Take a Newton step, which is halved until it lowers its problem's objective."""
        step = _solved(self._hessian(2 * costs * (old.alpha != 0)), old.descent)
        for _ in range(_HALVINGS):
            new = self._at(loss, costs, old.weights + step)
            if not (worse := new.objective > old.objective * (1 + 1e-12)).any():
                break
            step[worse] /= 2
        return new

    def _interior_step(
        self, loss: Margins, costs: np.ndarray, old: _InteriorPoint
    ) -> _InteriorPoint:
        """Take a step of Mehrotra's predictor-corrector method."""
        weights, alpha, _, room, prices = old
        residuals, ratios = loss.targets - weights @ self.columns, prices / room
        freedom = 1 / (ratios[:, 0] + ratios[:, 1])
        hessian = self._hessian(costs * freedom)

        def direction(aims: np.ndarray) -> tuple[np.ndarray, ...]:
            """Linearise room · prices = room · aims, and find how far that step may go."""
            right = residuals + aims[:, 0] - aims[:, 1]
            step = _solved(hessian, self._descent(weights, costs * (alpha + freedom * right)))
            in_room = _SIDES * (freedom * (right - step @ self.columns))[:, None]
            in_prices = aims - prices - ratios * in_room
            nearest = np.minimum(in_room / room, in_prices / prices).min((1, 2), keepdims=True)
            return step, in_room, in_prices, _INSIDE / np.maximum(-nearest, _INSIDE)

        def gap_of(room: np.ndarray, prices: np.ndarray) -> np.ndarray:
            return np.vecdot(room * prices, costs[:, None]).sum(1)

        _, in_room, in_prices, length = direction(np.zeros((1, 2, 1)))
        gap = gap_of(room, prices)
        progress = gap_of(room + length * in_room, prices + length * in_prices) / gap
        centre = (progress**3 * gap / (2 * costs.sum(1)))[:, None, None]
        step, in_room, in_prices, length = direction((centre - in_room * in_prices) / room)
        room, prices = room + length * in_room, prices + length * in_prices
        weights, alpha = weights + length[:, 0] * step, alpha + length[:, 0] * in_room[:, 0]
        errors = self._descent(weights, costs * alpha)
        objective = np.vecdot(costs * alpha, loss.targets) - weights**2 @ self.penalty / 2
        gap = gap_of(room, prices) + np.vecdot(errors, errors)
        return _InteriorPoint(weights, alpha, gap / abs(objective), room, prices)

    def _descent(self, weights: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """Compute Xᵀ coef less the penalty's gradient, which is 0 at the optimum."""
        return coef @ self.X - self.penalty * weights

    def _hessian(self, curvature: np.ndarray) -> np.ndarray:
        """Compute each problem's Xᵀ curvature X, plus the penalty's Hessian."""
        # The tiny term keeps the matrix regular where no row has any curvature.
        return (self.columns * curvature[:, None]) @ self.X + np.diag(self.penalty + 1e-300)


def _first_interior_point(loss: Margins, zeros: np.ndarray) -> _InteriorPoint:
    """Start at weights of 0, with α midway between its bounds."""
    lower, upper = (np.broadcast_to(end, loss.targets.shape) for end in loss.bounds)
    room = np.stack([(upper - lower) / 2] * 2, 1)
    prices = loss.unit + (-_SIDES * loss.targets[:, None]).clip(min=0)
    return _InteriorPoint(zeros, (lower + upper) / 2, np.ones(len(zeros)), room, prices)


def _solved(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.linalg.solve(matrices, vectors[..., None])[..., 0]
