"""Learning a kernel's parameters by descending the leave-one-out loss on samples of the rows.

A few parameters are fitted to one sample. Many would fit its noise, so they are learned in stages
by two learners, each on fresh samples from half of the rows. A stage is kept only as far as it
helps each learner on the other's half, and the result is the mean of the two. Stages that help in
full then go on with all the rows.

A point holds the kernel's parameters and then the logarithm of the ridge.

The loss is the leave-one-out error of a least-squares SVM, which has a closed form [1]_. It is
smooth, costs one inverse, and nearly agrees with an SVM on which kernel is good.

References
----------
.. [1] Cawley (2006). Leave-one-out cross-validation based model selection criteria for weighted
   LS-SVMs. International Joint Conference on Neural Networks, 1661-1668.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from scipy.linalg import blas, lapack

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.gram.gradients import kernel_gradient
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import cast
from jaxsvm.runtime.workers import on_all_cores
from jaxsvm.tuning.descent import Directions, Limits, adam, default_optimizer

SAMPLE = 512  # Rows. The time of an inverse grows with their cube.
_TAIL = 0.005  # The share of the values at each end that may be outliers.
_FEWEST = 16  # The rows that a sample takes from a rare class, if there is room.
_PERFECT = 1e-6  # A mean squared error that is as good as 0, for targets of about 1.


def clip_outliers(values: np.ndarray) -> np.ndarray:
    """Clip the values as far past their bulk as that is wide, so that outliers set no scale."""
    tail = min(math.ceil(_TAIL * len(values)), (len(values) - 1) // 2)
    low, high = np.sort(values)[[tail, -1 - tail]]
    reach = high - low or np.inf
    return values.clip(low - reach, high + reach)


def some_rows(kernel: Kernel, X: Matrix, index: np.ndarray) -> Matrix:
    """Select rows of X. Those of a precomputed kernel keep only their own columns."""
    return X[index][:, index] if holds_precomputed(kernel) else X[index]


def gram_matrix(kernel: Kernel, X: Matrix) -> np.ndarray:
    """Compute K(X, X) in float64."""
    return HostRows.of(cast(kernel, np.float64), X).symmetric_gram()


class Examples(NamedTuple):
    """Rows with a column of standardised targets, or a column of ±1 for each class."""

    rows: Matrix
    targets: np.ndarray
    weights: np.ndarray
    codes: np.ndarray | None  # Each row's class, if there are classes.

    @classmethod
    def of(cls, rows: Matrix, y: np.ndarray, weights: np.ndarray, labelled: bool) -> Self:
        if not labelled:
            y = clip_outliers(y)
            return cls(rows, ((y - y.mean()) / (y.std() or 1))[:, None], weights, None)
        codes = np.unique(y, return_inverse=True)[1]
        classes = np.arange(codes.max() + 1) if codes.max() > 1 else np.ones(1)
        return cls(rows, np.where(codes[:, None] == classes, 1.0, -1.0), weights, codes)

    def take(self, index: np.ndarray, kernel: Kernel) -> Self:
        """Select some of the examples, for this kernel."""
        rows = some_rows(kernel, self.rows, index)
        codes = None if self.codes is None else self.codes[index]
        return type(self)(rows, self.targets[index], self.weights[index], codes)

    def sample(self, among: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
        """The positions of some random rows, with a few of every class."""
        order = random.permutation(among)
        if self.codes is None or len(order) <= size:
            return order[:size]
        codes = self.codes[order]
        by_class, sizes = codes.argsort(kind="stable"), np.bincount(codes)
        ranks = np.empty(len(order), int)
        ranks[by_class] = np.arange(len(order)) - (sizes.cumsum() - sizes).repeat(sizes)
        return order[np.minimum(ranks, _FEWEST).argsort(kind="stable")[:size]]

    def constant_error(self) -> float:
        """The mean squared error of the best constant."""
        errors = self.targets - np.average(self.targets, 0, self.weights)
        return np.average((errors**2).sum(1), weights=self.weights)


class LeftOut(NamedTuple):
    errors: np.ndarray  # Each row's squared error had it been left out.
    rms: float  # The root of their weighted mean. It is NaN if K is indefinite.
    share: float  # That mean, over the best constant's.
    # It computes the gradient of the share in the kernel's fields, and in the ridge's logarithm.
    gradient: Callable[[], tuple[dict[str, Any], float]]


def left_out(kernel: Kernel, ridge: float, examples: Examples) -> LeftOut:
    """For the f that minimises ridge · ‖w‖² + Σ weight · (target − f(x))², with an intercept.

    With P the inverse of K + ridge / weight on the vectors that add up to 0, the coefficients are
    P · targets, and a row's residual is its coefficient over its entry on the diagonal of P.
    """
    rows, targets, weights, codes = examples
    ridges, shares = ridge * weights.mean() / weights, weights / weights.sum()
    inverse = _constrained_inverse(gram_matrix(kernel, rows), ridges)
    diagonal = inverse.diagonal()[:, None]
    residuals = (coef := inverse @ targets) / diagonal
    # A value beyond its class's margin is no error.
    felt = residuals if codes is None else residuals * (residuals * targets > 0)
    errors = (felt**2).sum(1)
    mean, unit = shares @ errors + _PERFECT, examples.constant_error() + _PERFECT

    def gradient() -> tuple[dict[str, Any], float]:
        by_coef = 2 * shares[:, None] * felt / (unit * diagonal)
        scaled = inverse * np.sqrt((by_coef * felt).sum(1))
        by_gram = scaled @ scaled.T
        by_gram -= (inverse @ by_coef) @ coef.T
        by_path = kernel_gradient(kernel, rows, lambda a, b: by_gram[a][:, b], np.arange(len(coef)))
        return by_path, by_gram.diagonal() @ ridges

    return LeftOut(errors, mean**0.5, mean / unit, gradient)


def like_least_squares(ridge: float, rms: float) -> tuple[float, float]:
    """C and epsilon for an SVM like the least-squares one, whose coefficients are error / ridge."""
    return rms / ridge, rms / 2


def _constrained_inverse(matrix: np.ndarray, ridges: np.ndarray) -> np.ndarray:
    """Invert matrix + diag(ridges) on the vectors that add up to 0. The matrix is overwritten."""
    matrix.flat[:: len(matrix) + 1] += ridges
    factor, failure = lapack.dpotrf(matrix.T, overwrite_a=True)
    if failure:
        return np.full_like(matrix, np.nan)
    half = lapack.dpotri(factor, overwrite_c=True)[0]
    inverse = half + half.T
    inverse.flat[:: len(matrix) + 1] /= 2
    sums = inverse.sum(0)
    return blas.dger(-1 / sums.sum(), sums, sums, a=inverse.T, overwrite_a=True).T


STEPS = 30  # In a stage.
LEVEL = 6  # The factor in gamma from one bandwidth level to the next.
RIDGE = 0.3  # At the start, beside the rows' variance in the kernel's space.
GAMMA_PRIOR = 2  # The standard deviation of a feature's log gamma, which is 1 for its log scale.
_LEVELS, _FLAT = 4, 0.03  # The most that are climbed, and a rise in the loss that may be chance.
_RATE = 0.25  # In standard deviations of the prior. It falls to 0 over a stage's second half.
_EVALUATIONS = 25  # The most for a few parameters.
_FEWEST = 16  # The rows in each half, below which no stage is tried.
_SHARES = 0, 0.5, 1  # Of a stage's move, among which the held-out rows choose.
_RIDGES = 1e-3, 1e2  # The lowest and the highest, beside the rows' variance in the kernel's space.


class Family(Protocol):
    """Kernels, as a function of one vector."""

    @property
    def limits(self) -> Limits: ...

    def kernel(self, x: np.ndarray) -> Kernel: ...

    def gradient(self, x: np.ndarray, by_path: dict[str, Any]) -> np.ndarray:
        """Chain a gradient in the kernel's fields to x."""


class Stage(NamedTuple):
    name: str
    directions: Directions


@dataclass
class Learner:
    family: Family
    examples: Examples
    variance: float  # Of the rows, in the space of a typical kernel of the family.
    random: np.random.Generator
    deadline: float  # On the clock of `time.monotonic`.
    report: Callable[[str, np.ndarray, float], None] = lambda stage, point, loss: None

    def __post_init__(self) -> None:
        ends = zip(self.family.limits, np.log(_RIDGES) + np.log(self.variance), strict=True)
        self._limits = tuple(np.append(end, ridge) for end, ridge in ends)
        self._rows = np.arange(len(self.examples.weights))
        self._sample = self.examples.sample(self._rows, SAMPLE, self.random)

    def left_out(self, point: np.ndarray, rows: np.ndarray | None = None) -> LeftOut:
        """On these rows, or on the one sample."""
        kernel = self.family.kernel(point[:-1])
        examples = self.examples.take(self._sample if rows is None else rows, kernel)
        return left_out(kernel, np.exp(point[-1]), examples)

    def best_of(self, ladders: Iterable[Callable[[int], np.ndarray]]) -> np.ndarray | None:
        """The best start at any bandwidth level, or None if K is indefinite at all of them."""
        losses: dict[bytes, float] = {}

        def loss(level: int, ladder: Callable[[int], np.ndarray]) -> float:
            point = ladder(level).clip(*self._limits)
            if point.tobytes() not in losses and (not losses or time.monotonic() < self.deadline):
                losses[point.tobytes()] = self.left_out(point).share
            return losses.get(point.tobytes(), np.nan)

        for ladder in ladders:
            climb(partial(loss, ladder=ladder))
        usable = {point: loss for point, loss in losses.items() if np.isfinite(loss)}
        return np.frombuffer(min(usable, key=usable.__getitem__)) if usable else None

    def fitted(self, start: np.ndarray, stage: Stage) -> np.ndarray:
        """The optimum of a few parameters on the one sample."""
        count = 0

        def objective(point: np.ndarray) -> tuple[float, Callable[[], np.ndarray]]:
            nonlocal count
            count, found = count + 1, self._objective(point)
            self.report(stage.name, point, found[0])
            return found

        def allowed() -> bool:
            return count < _EVALUATIONS and time.monotonic() < self.deadline

        origin, optimizer = start.clip(*self._limits), default_optimizer()
        return stage.directions.descend(objective, origin, self._limits, optimizer, allowed)

    def refined(self, start: np.ndarray, stages: Iterable[Stage]) -> np.ndarray:
        """The point after those stages that help on held-out rows."""
        order = self.random.permutation(self._rows)
        if self.examples.codes is not None:
            order = order[self.examples.codes[order].argsort(kind="stable")]
        halves, points = (order[::2], order[1::2]), np.array([start, start])
        clear: list[tuple[Directions, np.ndarray]] = []  # With the learners' mean shifts.
        for stage in stages if len(order) >= 2 * _FEWEST else ():
            shifts = self._descended(points, np.zeros((2, len(stage.directions))), halves, stage)
            moves = (points + shifts @ stage.directions.matrix.T).clip(*self._limits) - points
            share = self._useful_share(points, moves, halves[::-1]) if moves.any() else 0
            points = points + share * moves
            if share == 1:
                clear.append((stage.directions, shifts.mean(0)))
        return self._on_all_rows(points.mean(0), clear) if clear else points.mean(0)

    def _on_all_rows(
        self, point: np.ndarray, stages: list[tuple[Directions, np.ndarray]]
    ) -> np.ndarray:
        """Go on with these stages from their shifts, which undoes what only one half supported."""
        directions = reduce(add, [directions for directions, _ in stages])
        shifts = np.concatenate([shifts for _, shifts in stages])
        origin = point - directions.matrix @ shifts
        twice = np.array([origin, origin]), np.array([shifts, shifts]), (self._rows, self._rows)
        shifts = self._descended(*twice, Stage("all rows", directions)).mean(0)
        return (origin + directions.matrix @ shifts).clip(*self._limits)

    def _descended(
        self, origins: np.ndarray, shifts: np.ndarray, halves: tuple[np.ndarray, ...], stage: Stage
    ) -> np.ndarray:
        """Each learner's shifts after a stage. Both take their steps side by side."""
        directions = stage.directions
        optimizer = adam(lambda k: _RATE * min(1, 2 - 2 * k / STEPS), b1=0.7, b2=0.95, eps=1e-3)
        state = optimizer.init(shifts)
        reach = np.stack([directions.limits(origin, self._limits) for origin in origins], 1)

        def evaluated(job: tuple[np.ndarray, np.ndarray]) -> tuple[float, np.ndarray]:
            loss, gradient = self._objective(*job)
            # The logarithm of a mean squared error is 2 / rows times a negative log-likelihood.
            return loss, np.nan_to_num(gradient() / loss) @ directions.matrix

        for _ in range(STEPS):
            if time.monotonic() > self.deadline:
                break
            points = (origins + shifts @ directions.matrix.T).clip(*self._limits)
            samples = [self.examples.sample(half, SAMPLE, self.random) for half in halves]
            found = on_all_cores(evaluated, list(zip(points, samples, strict=True)))
            losses, gradients = map(np.array, zip(*found, strict=True))
            self.report(stage.name, points.mean(0), losses.mean())
            gradients += 2 / len(halves[0]) * directions.penalised * _prior_gradient(shifts)
            moves, state = optimizer.update(gradients, state)
            shifts = (shifts + moves).clip(*reach)
        return shifts

    def _useful_share(
        self, points: np.ndarray, moves: np.ndarray, held_out: tuple[np.ndarray, ...]
    ) -> float:
        """The best share of the moves, or 0 unless its gain is more than one standard error."""
        samples = [self.examples.sample(half, 2 * SAMPLE, self.random) for half in held_out]

        def weighted_errors(share: float, k: int) -> np.ndarray:
            errors = self.left_out(points[k] + share * moves[k], samples[k]).errors
            return errors * self.examples.weights[samples[k]]

        errors = np.array(
            [np.concatenate(on_all_cores(partial(weighted_errors, s), range(2))) for s in _SHARES]
        )
        gains = np.nan_to_num(errors[0] - errors, nan=-1)
        best = gains.mean(1).argmax()
        return _SHARES[best] * (gains[best].mean() > gains[best].std() / gains.shape[1] ** 0.5)

    def _objective(
        self, point: np.ndarray, rows: np.ndarray | None = None
    ) -> tuple[float, Callable[[], np.ndarray]]:
        found = self.left_out(point, rows)

        def gradient() -> np.ndarray:
            by_path, by_ridge = found.gradient()
            return np.append(self.family.gradient(point[:-1], by_path), by_ridge)

        return found.share, gradient


def climb(loss_at: Callable[[int], float]) -> None:
    """Try the usual bandwidth and a wider one, and narrower ones until the loss clearly rises.

    A target that changes quickly leaves the loss flat until the kernel is narrow enough for it.
    """
    best = np.fmin(loss_at(0), loss_at(-1))
    for level in range(1, _LEVELS + 1):
        if not (loss := loss_at(level)) < best + _FLAT * abs(best):
            return
        best = min(best, loss)


def _prior_gradient(shifts: np.ndarray) -> np.ndarray:
    """Of the negative log-density of Student's t, with 3 degrees of freedom and a variance of 1.

    It holds most shifts near 0, and yet lets the few that the data insists on go far.
    """
    return 4 * shifts / (1 + shifts**2)
