"""Learning a kernel's parameters by descending the leave-one-out loss of batches of rows.

A few parameters are fitted to one sample. Many would fit its noise, so they are learned in stages
by two learners, each on fresh batches from half of the rows. A stage goes on while it helps each
learner on the other's half, and is kept only if it clearly does. The mean of the two learners then
goes on with all the rows.

Every other batch is one row's nearest neighbours, since random rows never show the fine structure
of a long table. A *point* holds the kernel's parameters and then the logarithm of the ridge.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from jaxsvm.kernels import Kernel
from jaxsvm.runtime.arrays import pieces, power_of_two
from jaxsvm.runtime.workers import on_all_cores
from jaxsvm.tuning import left_out
from jaxsvm.tuning.descent import Directions, Optimizer, adam, default_optimizer
from jaxsvm.tuning.examples import Examples, is_clear
from jaxsvm.tuning.left_out import LeftOut
from jaxsvm.tuning.space import Family

BATCH = 512  # Rows. The time of an inverse grows with their cube.
RIDGE = 0.3  # At the start, beside the rows' variance in the kernel's space.
PRIOR = 2  # The standard deviation of a feature's log gamma, which is 1 for its log scale.
_LEVELS, _FLAT = 4, 0.03  # The most that are climbed, and a rise in the loss that may be chance.
_RATE = 0.1  # In standard deviations of the prior. It falls to 0 over a stage's second half.
_RETREAT = 0.9  # The share of its shifts that a learner keeps if K is indefinite.
EVALUATIONS = 25  # The most for a few parameters.
_FEWEST = 16  # The rows in each half, below which no stage is tried.
_CHECKS = 3  # The times that a stage is tried on held-out rows.
_CHECKED = 4  # The most batches of them for each learner.
_CENTRES = 8  # The neighbourhoods that are found at a time.
_RIDGES = 1e-3, 1e2  # The lowest and the highest, beside the rows' variance in the kernel's space.
_ASTRAY = 1.3  # A loss so many times an earlier one is no chance.
_PERFECT = 1e-4  # A mean squared error that is as good as 0, for targets of about 1.


class Stage(NamedTuple):
    name: str
    moving: np.ndarray  # A mask of the directions that it takes.
    steps: int
    # A network soon fits noise, and its random start is not worth holding on to. So it is checked
    # after 2, 4, 8 … steps, any gain is kept, and all rows get as many steps as have helped.
    of_network: bool = False


class Learned(NamedTuple):
    point: np.ndarray
    of_halves: np.ndarray  # The points of the two learners. Neither has seen the other's half.


@dataclass
class Learner:
    family: Family
    examples: Examples
    variance: float  # Of the rows, in the space of a typical kernel of the family.
    random: np.random.Generator
    deadline: float  # On the clock of `time.monotonic`.
    report: Callable[[str, np.ndarray, float], None] = lambda stage, point, loss: None
    compiles: bool = False  # Whether a step is one compiled program, which needs dense rows.
    optimizer: Optimizer | None = None

    def __post_init__(self) -> None:
        ends = zip(self.family.limits, np.log(_RIDGES) + np.log(self.variance), strict=True)
        self.limits = tuple(np.append(end, ridge) for end, ridge in ends)
        self._rows = np.arange(n := len(self.examples.weights))
        self._unit = self.examples.constant_error() + _PERFECT
        self.batch_size = BATCH
        self._evaluate: Callable[[Kernel, float, Examples], LeftOut] = left_out.on_host
        if self.compiles:
            # One program serves the halves and the whole, and there are few sizes of it.
            self.batch_size = min(BATCH, 64 if n <= 64 else 128 * pieces(n, 128))
            self._evaluate = partial(left_out.compiled, self.batch_size)
        sample = self.examples.shuffled(self._rows, self.random)
        self._sample = [sample[: self.batch_size]]
        if self.compiles and n > self.batch_size:  # A second core takes a second batch.
            self._sample.append(sample[: 2 * self.batch_size][-self.batch_size :])

    def loss(self, point: np.ndarray) -> float:
        """The mean squared error on the one sample, over the best constant's, or else NaN."""
        return self._on_sample(point)[0]

    def best_of(
        self, ladders: Iterable[Callable[[int], np.ndarray]], caution: float = 0
    ) -> np.ndarray | None:
        """The best start at any bandwidth level, or None if K is indefinite at all of them.

        Each narrower level must lower the loss by the share `caution`.
        """
        losses: dict[bytes, float] = {}
        factors: dict[bytes, float] = {}

        def loss(level: int, ladder: Callable[[int], np.ndarray]) -> float:
            point = ladder(level).clip(*self.limits)
            if point.tobytes() not in losses and (not losses or self.has_time()):
                losses[point.tobytes()] = self.loss(point)
                factors[point.tobytes()] = 1 + caution * max(level, 0)
            return losses.get(point.tobytes(), np.nan)

        for ladder in ladders:
            climb(partial(loss, ladder=ladder))
        usable = {
            point: loss * factors[point] for point, loss in losses.items() if np.isfinite(loss)
        }
        return np.frombuffer(min(usable, key=usable.__getitem__)) if usable else None

    def fitted(
        self, start: np.ndarray, stage: str, directions: Directions, reach: float = np.inf
    ) -> np.ndarray:
        """The optimum of a few parameters on the one sample, within this factor of the start."""
        count = 0

        def objective(point: np.ndarray) -> tuple[float, Callable[[], np.ndarray]]:
            nonlocal count
            count, found = count + 1, self._on_sample(point)
            self.report(stage, point, found[0])
            return found

        def allowed() -> bool:
            return count < EVALUATIONS and self.has_time()

        origin = start.clip(*self.limits)
        room = np.append(np.full(len(origin) - 1, np.log(reach)), np.inf)
        limits = (
            np.maximum(self.limits[0], origin - room),
            np.minimum(self.limits[1], origin + room),
        )
        return directions.descend(objective, origin, limits, default_optimizer(), allowed)

    def refined(
        self,
        origin: np.ndarray,
        directions: Directions,
        stages: list[Stage],
        first_half: np.ndarray | None = None,
    ) -> Learned:
        """Take those stages that help on held-out rows. `first_half` is a mask of the rows."""
        first_half = self.examples.halves(self.random) if first_half is None else first_half
        halves = [self._rows[first_half], self._rows[~first_half]]
        descent = _Descent(self, origin, directions)
        shifts, kept = np.zeros((2, len(directions))), None
        usable = all(
            len(half) >= _FEWEST and self.examples.can_be_left_out(half) for half in halves
        )
        for stage in stages if usable else ():
            if (found := descent.as_far_as_helps(shifts, stage, halves)) is not None:
                (helped, shifts), kept = found, stage
        mean = shifts.mean(0)
        if kept is not None:
            count = helped if kept.of_network else max(stage.steps for stage in stages)
            last = Stage("all rows", kept.moving, count)
            *_, (_, both) = descent.steps(np.array([mean, mean]), last, [self._rows] * 2)
            # No held-out row checks these steps, so a fall back guards against their going astray.
            ends = [both.mean(0), mean, *shifts, 0 * mean]
            losses = np.nan_to_num([self.loss(descent.points(end)) for end in ends], nan=np.inf)
            mean = ends[np.argmax(losses <= _ASTRAY * losses.min())]
        return Learned(descent.points(mean), descent.points(shifts))

    def batches(self, among: np.ndarray, kernel: Callable[[], Kernel]) -> Iterator[np.ndarray]:
        """Yield batches of these rows without end. `kernel` gives the present one."""
        while True:
            near: list[np.ndarray | None] = [None] * _CENTRES
            if len(among) > self.batch_size:
                # Each search is a pass over all rows, so a long table finds more at a time.
                centres = self.random.choice(among, _CENTRES * min(pieces(len(among), 2**15), 4))
                near = [*self.examples.neighbourhoods(kernel(), among, centres, self.batch_size)]
            for batch in near:
                yield self.examples.shuffled(among, self.random)[: self.batch_size]
                if batch is not None and self.examples.can_be_left_out(batch):
                    yield batch

    def on_batch(self, point: np.ndarray, batch: np.ndarray) -> tuple[np.ndarray, Callable]:
        """Give the errors over the best constant's, and a function for their sum's gradient."""
        kernel = self.family.kernel(point[:-1])
        found = self._evaluate(kernel, np.exp(point[-1]), self.examples.take(batch, kernel))

        def gradient() -> np.ndarray:
            by_path, by_ridge = found.gradient()
            return np.append(self.family.gradient(point[:-1], by_path), by_ridge) / self._unit

        return found.errors / self._unit, gradient

    def _on_sample(self, point: np.ndarray) -> tuple[float, Callable[[], np.ndarray]]:
        found = on_all_cores(partial(self.on_batch, point), self._sample)
        total = sum(self.examples.weights[batch].sum() for batch in self._sample)
        loss = sum(errors.sum() for errors, _ in found) / total + _PERFECT
        return loss, lambda: np.sum([gradient() for _, gradient in found], 0) / total

    def has_time(self) -> bool:
        return time.monotonic() < self.deadline


@dataclass
class _Descent:
    """Two learners that move away from one origin, each by a row of shifts along the directions."""

    learner: Learner
    origin: np.ndarray
    directions: Directions

    def points(self, shifts: np.ndarray) -> np.ndarray:
        return (self.origin + (self.directions.matrix @ shifts.T).T).clip(*self.learner.limits)

    def as_far_as_helps(
        self, start: np.ndarray, stage: Stage, halves: list[np.ndarray]
    ) -> tuple[int, np.ndarray] | None:
        """Give the best step and shifts for held-out rows, or None if they gain too little."""
        if not (stage.steps and self.learner.has_time()):
            return None
        held_out = [
            (k, batch)
            for k, half in enumerate(halves[::-1])
            for batch in islice(
                self._batches(half, start[k]),
                min(_CHECKED, pieces(len(half), self.learner.batch_size)),
            )
        ]

        def errors_at(shifts: np.ndarray) -> np.ndarray:
            points = self.points(shifts)
            found = on_all_cores(
                lambda job: self.learner.on_batch(points[job[0]], job[1]), held_out
            )
            return np.nan_to_num(np.concatenate([errors for errors, _ in found]), nan=np.inf)

        before, best, least, helped = errors_at(start), start, np.array(np.inf), 0
        for step, shifts in self.steps(start, stage, halves):
            if is_clear(gains := (errors := errors_at(shifts)) - least):
                break
            if gains.mean() < 0:
                best, least, helped = shifts, errors, step
        if (errors := errors_at(halfway := (start + best) / 2)).mean() < least.mean():
            best, least = halfway, errors
        gains = before - least
        return (
            (helped, best) if (gains.mean() > 0 if stage.of_network else is_clear(gains)) else None
        )

    def steps(
        self, shifts: np.ndarray, stage: Stage, rows: list[np.ndarray]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Take a stage's steps side by side, and yield the step and the shifts now and then."""
        learner, directions = self.learner, self.directions
        optimizer = learner.optimizer or adam(
            lambda k: _RATE * min(1, 2 - 2 * k / stage.steps), b1=0.8, b2=0.97, eps=1e-4
        )
        states = [optimizer.init(own) for own in shifts]
        reach = directions.limits(self.origin, learner.limits)
        raises_ridge = np.eye(1, len(directions), len(directions) - 1)[0] / 4
        shifts = shifts.copy()
        streams = [self._batches(rows[k], shifts[k]) for k in range(2)]

        def evaluated(job: tuple[np.ndarray, np.ndarray]) -> tuple[float, np.ndarray]:
            errors, gradient = learner.on_batch(*job)
            total = learner.examples.weights[job[1]].sum()
            loss = errors.sum() / total
            # The logarithm of a mean squared error is 2 / rows times a negative log-likelihood.
            slopes = gradient() / total / (loss + 10 * _PERFECT)
            return loss, slopes @ directions.matrix

        for step in range(1, stage.steps + 1):
            if not learner.has_time():
                break
            points = self.points(shifts)
            found = on_all_cores(evaluated, list(zip(points, map(next, streams), strict=True)))
            learner.report(stage.name, points.mean(0), (found[0][0] + found[1][0]) / 2)
            for k, (_, gradient) in enumerate(found):
                if not np.isfinite(gradient).all():
                    # Rounding has left K indefinite, so go back a little, and raise the ridge.
                    shifts[k] = (_RETREAT * shifts[k] + raises_ridge).clip(*reach)
                    continue
                gradient += 2 / len(rows[k]) * directions.penalised * _prior_gradient(shifts[k])
                moves, states[k] = optimizer.update(stage.moving * gradient, states[k], shifts[k])
                shifts[k] = (shifts[k] + stage.moving * np.asarray(moves)).clip(*reach)
            doubled = step > 1 and step == power_of_two(step)
            due = doubled if stage.of_network else step % pieces(stage.steps, _CHECKS) == 0
            if due and step < stage.steps:
                yield step, shifts.copy()
        yield stage.steps, shifts

    def _batches(self, rows: np.ndarray, shifts: np.ndarray) -> Iterator[np.ndarray]:
        """Yield batches for one learner, whose `shifts` may change in place meanwhile."""
        kernel_at = self.learner.family.kernel
        return self.learner.batches(rows, lambda: kernel_at(self.points(shifts)[:-1]))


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
