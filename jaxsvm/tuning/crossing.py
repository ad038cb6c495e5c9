"""A correction of the span estimate for the rows that cross a bound or the margin.

With few free support vectors, the span asks far more of their coefficients than their bounds allow.
So a few steps of ADMM [1]_ go on from it, on the rows nearest the margin. The problems of all left
out rows differ only in their vectors, and share one inverse. An exact estimate stays exact.

References
----------
.. [1] Boyd, Parikh, Chu, Peleato and Eckstein (2011). Distributed optimization and statistical
   learning via the alternating direction method of multipliers. Foundations and Trends in Machine
   Learning 3(1), 1-122.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.dual.problem import Problem
from jaxsvm.kernels.rows import Rows, take
from jaxsvm.runtime.arrays import Values, matmul

MOST = 512  # The most rows that may move. With more free ones, the span is left as it is.
_STEPS = 10
_STIFFNESS = 30  # It holds the rows that are far from the margin at their bounds.


class NearMargin(NamedTuple):
    """The QP on the free rows and on those that are nearest to the margin."""

    places: Array
    rows: Rows
    hessian: Array
    members: Array  # (groups, rows)
    excess: Array  # The negative gradient, which is 0 for a free row.
    room: tuple[Array, Array]  # How far each coefficient may fall and rise.
    penalty: Array
    inverse: Array  # Of [H + diag(penalty), membersᵀ; members, 0].

    @classmethod
    def of(cls, size: int, problem: Problem, coef: Array, excess: Array, free: Array) -> Self:
        """Take so many rows of a problem that has one variable for each."""
        distances = jnp.where(free, -1, jnp.where(problem.live, abs(excess), jnp.inf))
        index: Values = distances.argsort()[:size]
        own, rows, coef = problem.take(index), take(problem.prepared(), index), coef[index]
        hessian = problem.kernel.gram(rows, rows).astype(coef.dtype)
        hessian += 0 if own.diagonal is None else jnp.diag(own.diagonal)
        # What `tol` has left of the fit's own violations is no effect of leaving out a row.
        excess = excess[index] * (own.live & ~free[index])
        excess = jnp.where(jnp.where(excess > 0, coef < own.upper, coef > own.lower), 0, excess)
        # ADMM is quickest if a row's penalty is about its gradient over a typical coefficient.
        typical = (coef**2).sum() / abs(coef).sum().clip(min=1e-30)
        penalty = (_STIFFNESS * abs(excess) + abs(excess).mean()) / typical.clip(min=1e-30)
        penalty = lax.stop_gradient(penalty + 1e-2 * abs(hessian - hessian.mean()).mean() + 1e-30)
        members = problem.members[: len(problem.totals), index].astype(coef.dtype)
        corner = jnp.diag(members.sum(1) == 0).astype(coef.dtype)
        top = hessian + jnp.diag(penalty)
        inverse = jnp.linalg.inv(jnp.block([[top, members.T], [members, corner]]))
        room = own.lower - coef, own.upper - coef
        return cls(index, rows, hessian, members, excess, room, penalty, inverse[: len(index)])

    def corrections(
        self, left_out: Array, moves: Array, gains: Array, levels: Array
    ) -> tuple[Array, Array]:
        """Find further changes in β and in the multipliers, with a row for each left out row.

        The span has changed these rows' β by `moves` and the multipliers by `levels`. Their
        negative gradient has also gained `gains`, as from a bounded row's own coefficient.
        """
        excess = self.excess - matmul(moves, self.hessian) + gains - matmul(levels, self.members)
        low, high = (
            jnp.where(left_out[:, None] == self.places, 0, end - moves) for end in self.room
        )

        def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            solution, duals = state
            wanted = solution[:, : len(self.places)] + duals
            allowed = wanted.clip(low, high)
            right = excess + self.penalty * (2 * allowed - wanted)
            return (matmul(right, self.inverse), wanted - allowed), None

        start = jnp.zeros_like(jnp.c_[moves, levels]), excess / self.penalty
        solution = lax.scan(step, start, length=_STEPS)[0][0]
        return solution[:, : len(self.places)], solution[:, len(self.places) :]
