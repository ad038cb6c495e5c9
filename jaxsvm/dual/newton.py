"""Proximal steps, each solved by Newton's method: the finish for problems on which SMO stalls [1]_.

A proximal step minimises the QP plus ridge · ‖β − centre‖² / 2. For a function f and multipliers
b, the best coefficients are then

    β(f, b) = clip(centre + (p − f − b − d · centre) / (d + ridge), lower, upper)

and it remains to find the f and b at which f = Kβ and the sums hold. That is the minimum of a
convex, piecewise quadratic function, the SVM's primal objective with its kinks rounded off. Its
Newton system has only the free variables, and the ridge keeps it regular where K is singular.

f is held either as coefficients of the kernel (`KernelSpace`) or as weights of the features
(`FeatureSpace`). Like `algorithm.py`, this runs in NumPy or in JAX.

References
----------
.. [1] Niu, Wang, Tang, Wang and Chen (2019). A sparse semismooth Newton based augmented Lagrangian
   method for large-scale support vector machines. arXiv:1910.01312.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from jaxsvm.dual.layout import Layout
from jaxsvm.dual.optimality import violations
from jaxsvm.dual.problem import Problem
from jaxsvm.dual.smo import Subproblem
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.kernels.vectors import squares
from jaxsvm.runtime.arrays import Values, matmul, namespace, put

SHRINKING = 4  # The factor by which the ridge falls from one proximal step to the next.
MOST_STEPS = 100  # The most Newton steps in one proximal step.
_MOST_BLOCK_STEPS = 400
_NEARLY_FLAT = 0.1  # The share of its first slope at which a line search ends.
_BISECTIONS = 60
_CAUTION = 8  # On a block, the first proximal step is this much shorter, and far easier.
_MOST_FEATURES = 1024  # With more features, a linear kernel is solved like any other.
_SUM_ROUNDING = 4  # In units of eps, the error of a long sum relative to the sizes of its terms.


class Direction(NamedTuple):
    """A Newton step."""

    weights: Values  # The change in the weights that represent f.
    multipliers: Values
    values: Values  # The change in f + b, for each variable.
    squared_norm: Values  # The squared norm of the change in f, in the kernel's feature space.
    descent: Values  # The rate at which the objective falls at the start of the step.


class Space(Protocol):
    def direction(
        self, weights: Values, coef: Values, responses: Values, excess: Values, damping: Values
    ) -> Direction:
        """Compute the Newton step at the function f of these `weights`, where β(f, b) is `coef`.

        `responses` is how fast each β falls as f + b rises, which is 0 at a bound. `excess` is how
        far each group's sum is past its total, and `damping` is a curvature added for its
        multiplier.
        """


class Proximal(NamedTuple):
    """The state of a proximal step, which its Newton steps update."""

    weights: Values
    multipliers: Values
    negative_gradient: Values  # p − f − b − d · centre
    unclipped: Values  # β before clipping. Recomputing it would lose digits to a small ridge.
    steps: Values
    solved: Values


def proximal_step(
    problem: Problem, space: Space, centre: Values, ridge: Values, start: Proximal, limit: Values
) -> tuple[Values, Proximal]:
    """Take Newton steps until one stays on its quadratic piece, or the count reaches `limit`.

    Return the new coefficients and the last state. If the proximal step was not solved, the
    coefficients are `centre`.
    """
    xp, layout, lower, upper = problem.xp, problem.layout, problem.lower, problem.upper
    rates = problem.live / (ridge if problem.diagonal is None else ridge + problem.diagonal)
    rates, eps = xp.where(problem.live, rates, 0), np.finfo(centre.dtype).eps

    def clipped(unclipped: Values) -> Values:
        return xp.minimum(xp.maximum(unclipped, lower), upper)

    def excess_of(coef: Values) -> Values:
        excess = problem.sums(coef) - problem.totals
        return xp.where(abs(excess) > 4 * eps * problem.sums(abs(coef)), excess, 0)

    def newton_step(old: Proximal) -> Proximal:
        coef = clipped(old.unclipped)
        free, excess = problem.live & (coef == old.unclipped), excess_of(coef)
        # With no free variable, a multiplier has no curvature. Damping lets it pass every kink.
        reach = 2 * layout.max(abs(old.negative_gradient) + ridge * abs(centre), problem.live)
        damping = xp.where(excess == 0, 1, abs(excess) / reach) * (problem.counts(free) == 0)
        step = space.direction(old.weights, coef, free * rates, excess, damping)
        move = rates * step.values

        def slope(length: Values) -> Values:
            by_variables = step.values * (coef - clipped(old.unclipped - length * move))
            return length * step.squared_norm + layout.sum(by_variables) - step.descent

        after = clipped(old.unclipped - move)
        same_piece = layout.sum(after != xp.where(free, old.unclipped - move, coef)) == 0
        length = _line_search(layout, slope, step.descent, same_piece)
        return Proximal(
            old.weights + length * step.weights,
            old.multipliers + length * step.multipliers,
            old.negative_gradient - length * step.values,
            old.unclipped - length * move,
            xp.where(xp.isfinite(step.descent), old.steps + 1, limit).astype(np.int32),
            same_piece & (excess_of(after) == 0).all(),
        )

    first = start._replace(unclipped=centre + rates * start.negative_gradient, solved=np.False_)
    end = layout.backend.while_loop(lambda s: ~s.solved & (s.steps < limit), newton_step, first)
    coef = xp.where(end.solved, clipped(end.unclipped), centre)
    if problem.diagonal is not None:
        moved = problem.diagonal * (coef - centre)
        end = end._replace(negative_gradient=end.negative_gradient - moved)
    return coef, end


def _line_search(layout: Layout, slope: Values, descent: Values, whole: Values) -> Values:
    """Find a step length in (0, 1] at which a rising slope has nearly reached 0.

    The length may be any order of magnitude, so it shrinks ever faster until it is bracketed.
    """
    choose, one = layout.backend.choose, layout.xp.ones_like(descent)[()]

    def bisect(state: tuple) -> tuple:
        length, low, high, turn, _ = state
        found = slope(length)
        done = (abs(found) <= _NEARLY_FLAT * descent) | (length == 1) & (found < 0)
        low, high = choose(found < 0, length, low), choose(found < 0, high, length)
        middle = choose(low > 0, low**0.5 * high**0.5, high * layout.backend.smaller(high, 0.5))
        done |= (turn == _BISECTIONS) | (middle <= low) | (middle >= high)
        return choose(done, length, middle), low, high, turn + 1, done

    start = one, 0 * one, one, 0, whole | ~(descent > 0)
    return layout.backend.while_loop(lambda state: ~state[-1], bisect, start)[0]


def first_ridge(problem: Problem, coef: Values, gap: Values, curvature: Values) -> Values:
    """Choose the ridge with which the worst violator could just cross its box.

    Without bounds, the violator could move as far as the largest coefficient, or as one SMO step.
    """
    xp, widths = problem.xp, problem.upper - problem.lower
    sizes = xp.where(xp.isfinite(widths), widths, abs(coef) + gap / curvature)
    return gap / problem.layout.max(sizes, problem.live)


@dataclass(frozen=True)
class KernelSpace:
    """f = K · weights, on a block. The Newton system has a row for each free variable."""

    problem: Problem
    gram: Values

    def direction(
        self, weights: Values, coef: Values, responses: Values, excess: Values, damping: Values
    ) -> Direction:
        problem, layout, xp = self.problem, self.problem.layout, self.problem.xp
        mismatch, free = coef - weights, responses > 0
        # The weights of the bounded variables go straight to their coefficients.
        bounded = xp.where(free, 0, mismatch)
        moving = layout.backend.selected(bounded != 0)
        by_bounded = matmul(bounded[moving], self.gram[moving])

        index = layout.backend.selected(free)
        rows, used = self.gram[index], free[index]
        ridges = 1 / xp.where(used, responses[index], 1)
        system = rows.take(index, 1) if xp is np else xp.where(used[:, None] & used, rows, 0)
        system += xp.diag(ridges)
        members = (problem.members[:, index] & used).astype(coef.dtype)
        right = used * (ridges * mismatch[index] - by_bounded[index])
        solved = layout.backend.solve_positive(system, xp.concatenate([right[None], members]).T)
        # The sums are eliminated through their Schur complement.
        sums = matmul(members, solved)
        lacking = sums[:, :1] + (excess - matmul(members, mismatch[index]))[:, None]
        multipliers = layout.backend.solve_positive(sums[:, 1:] + xp.diag(damping), lacking)[:, 0]
        of_free = solved[:, 0] - matmul(solved[:, 1:], multipliers)

        change = put(bounded, index, bounded[index] + of_free)
        values = by_bounded + matmul(of_free, rows)
        squared_norm = xp.maximum(matmul(change, values), 0)
        values += problem.spread(multipliers)
        descent = squared_norm + matmul(responses, values**2) + matmul(damping, multipliers**2)
        return Direction(change, multipliers, values, squared_norm, descent)


def optimise(layout: Layout, given: Subproblem) -> tuple[Values, Values, Values]:
    """Optimise a block. Return its coefficients, the step count, and whether the method helped.

    It helped if it reached `tol` or halved the gap. Each proximal step lowers the objective, so if
    one fails, the progress before it is kept.
    """
    xp, dtype, whole = layout.xp, given.coef.dtype, given
    kept = layout.backend.selected(given.lower < given.upper)
    vectors = (None if vector is None else vector[..., kept] for vector in given[1:-2])
    given = Subproblem._make((xp.asarray(given.gram)[kept][:, kept], *vectors, *given[-2:]))
    live = given.lower < given.upper
    group = None if len(given.members) <= 1 else given.members.argmax(0)
    totals = (given.members * given.coef).sum(1)
    box = given.lower, given.upper, totals, given.diagonal
    problem = Problem(None, None, given.coef, *box, group=group, layout=layout)  # type: ignore[arg-type]
    gram = xp.asarray(given.gram, dtype)
    gram = xp.where(live[:, None] & live, gram + gram.T, 0) / 2
    gram, sizes = _about_central_row(gram, live) if len(totals) else (gram, abs(gram.diagonal()))
    space, limit = KernelSpace(problem, gram), xp.minimum(given.max_steps, _MOST_BLOCK_STEPS)
    # Rounding errors in K must not make the Newton system indefinite.
    least = np.finfo(given.gram.dtype).eps * len(gram) ** 0.5 * sizes

    def gap_of(coef: Values, negative_gradient: Values) -> Values:
        return violations(problem, coef, negative_gradient).gap

    def advance(state: tuple) -> tuple:
        centre, ridge, gap, old = state
        own_limit = xp.minimum(old.steps + MOST_STEPS, limit)
        coef, new = proximal_step(problem, space, centre, ridge + least, old, own_limit)
        gap = xp.where(new.solved, gap_of(coef, new.negative_gradient), gap)
        return coef, ridge / SHRINKING, gap, new

    def going(state: tuple) -> Values:
        return (state[2] > given.tol) & state[3].solved & (state[3].steps < limit)

    first_gap = gap_of(given.coef, given.negative_gradient)
    ridge = _CAUTION * first_ridge(problem, given.coef, first_gap, sizes.mean())
    numbers = xp.zeros_like(totals), given.negative_gradient, given.coef, np.int32(0), np.True_
    start = given.coef, ridge, first_gap, Proximal(given.coef, *numbers)
    with layout.backend.on_one_thread():
        coef, _, gap, end = layout.backend.while_loop(going, advance, start)
    return put(whole.coef, kept, coef), end.steps, gap <= xp.maximum(given.tol, first_gap / 2)


def _about_central_row(gram: Values, live: Values) -> tuple[Values, Values]:
    """Move the origin of the feature space to one row. Return K and the size of each row's entries.

    Steps that keep the sums are unaffected, and a K that was positive semi-definite only up to a
    constant becomes so outright.
    """
    k = namespace(gram).where(live, abs(gram).sum(0), np.inf).argmin()
    half = gram[k] - gram[k, k] / 2
    return gram - half - half[:, None], abs(gram.diagonal()) + 2 * abs(half)


def are_few(features: Values | None, n_rows: float) -> bool:
    """Tell whether the features are dense, and few enough to solve in feature space."""
    if features is None or isinstance(features, SparseRows):
        return False
    return 0 < features.shape[1] <= min(n_rows, _MOST_FEATURES)


@dataclass(frozen=True)
class FeatureSpace:
    """f = Z · weights, for a linear kernel K = ZZᵀ. The solver keeps w = Zᵀβ itself.

    With unscaled columns the terms of Kβ are many orders of magnitude larger than their sum, and
    even the last digit of β can spoil f. But f = Zw has no such cancellation, and a Newton system
    in w does not feel the scales of the columns. It has a row for each feature, however many
    variables are free.
    """

    problem: Problem
    features: Values  # Z, with a row for each row of the problem. On the host it may be sparse.
    sizes: Values  # |Z|
    diagonal: Values  # k(row, row) for each row.

    @classmethod
    def of(cls, problem: Problem, features: Values) -> Self:
        return cls(problem, features, abs(features), squares(features))

    @property
    def width(self) -> int:
        return self.features.shape[1]

    @property
    def eps(self) -> float:
        return float(np.finfo(self.diagonal.dtype).eps)

    @property
    def rounding(self) -> float:
        """The relative error of βᵀKβ, which is the square of the relative error of w."""
        return (64 * self.eps) ** 2

    def weights_of(self, coef: Values) -> Values:
        return self._total(matmul(self.problem.by_row(coef), self.features))

    def times(self, weights: Values) -> Values:
        return matmul(self.features, weights)

    def drift(self, weights: Values, coef: Values) -> Values:
        """Bound how far each row's f is from Kβ, beyond what the last digits of Z could cause."""
        terms = self._total(matmul(abs(self.problem.by_row(coef)), self.sizes)) + abs(weights)
        excess = abs(weights - self.weights_of(coef)) - _SUM_ROUNDING * self.eps * terms
        return matmul(self.sizes, self.problem.xp.maximum(excess, 0))

    def noise(self, weights: Values) -> Values:
        """Bound the rounding error of each row's f."""
        return self.eps * matmul(self.sizes, abs(weights))

    def direction(
        self, weights: Values, coef: Values, responses: Values, excess: Values, damping: Values
    ) -> Direction:
        problem, layout, xp, n = self.problem, self.problem.layout, self.problem.xp, len(weights)
        by_row = problem.by_row(xp.concatenate([coef[None], problem.members * responses]).T)
        sums = self._total(matmul(by_row.T, self.features))
        gram = layout.backend.weighted_gram(self.features, problem.by_row(responses))
        gram = self._total(gram) + xp.eye(n, dtype=gram.dtype)
        corner = xp.diag(problem.sums(responses) + damping)
        hessian = xp.block([[gram, sums[1:].T], [sums[1:], corner]])
        # Where few variables are free, rounding may hide the identity beside their large rows.
        hessian += 4 * len(hessian) ** 0.5 * self.eps * xp.diag(hessian.diagonal())
        downhill = xp.concatenate([sums[0] - weights, excess])
        step = layout.agreed(layout.backend.solve_positive(hessian, downhill[:, None])[:, 0])
        values = problem.by_variable(self.times(step[:n])) + problem.spread(step[n:])
        squared_norm = matmul(step[:n], step[:n])
        return Direction(step[:n], step[n:], values, squared_norm, matmul(downhill, step))

    def _total(self, own: Values) -> Values:
        """Add up the values that each device has computed from its own rows."""
        return self.problem.layout.sum(own[None])
