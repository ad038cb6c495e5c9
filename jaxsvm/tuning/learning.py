"""`learn_kernel`, and the course of a learning: a start, a few parameters, and then stages."""

import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax
from scipy import sparse

from jaxsvm.kernels import Kernel, parameters
from jaxsvm.kernels.base import encodes
from jaxsvm.kernels.capture import as_given, captured_on_host
from jaxsvm.kernels.encoded import encode_sparse, padded_rows
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.precomputed import holds_precomputed, some_rows
from jaxsvm.kernels.wrappers import is_users
from jaxsvm.runtime.hardware import cpu
from jaxsvm.runtime.settings import own_settings
from jaxsvm.runtime.workers import one_blas_thread
from jaxsvm.tuning import widths
from jaxsvm.tuning.copies import with_copies
from jaxsvm.tuning.descent import STILL, Directions
from jaxsvm.tuning.examples import Examples
from jaxsvm.tuning.learner import EVALUATIONS, PRIOR, RIDGE, Learner, Stage
from jaxsvm.tuning.space import Family, Parameter, Space, kernel_parameters

# A kernel so narrow that K is diagonal has no gradient, so chance must not choose it as the start.
_CAUTION = 0.02
_NETWORK_REACH = 3  # The factor by which a width may move before a network has learned anything.
_FEW_ROWS = 1024  # Up to here, an accelerator would only wait for the host.


class LearnedKernel(NamedTuple):
    """What `learn_kernel` returns.

    Attributes
    ----------
    kernel : Kernel
        The kernel that was given, with the learned values in its fields.
    history : list of dict
        The `stage`, `loss` and `ridge` of each step. The loss is the mean squared leave-one-out
        error of the step's batches, over that of a constant. The last dict is that of the result.
    """

    kernel: Kernel
    history: list[dict[str, Any]]


def learn_kernel(
    kernel: Kernel,
    X: Any,
    y: Any,
    *,
    task: str | None = None,
    sample_weight: Any = None,
    groups: Any = None,
    steps: int = 100,
    optimizer: optax.GradientTransformation | None = None,
    max_time: float | None = None,
    random_state: int | None = 0,
) -> LearnedKernel:
    """Learn all of a kernel's fields, by descending the leave-one-out loss of batches of rows.

    The loss is that of a least-squares SVM, and JAX differentiates the kernel. The widths are
    fitted first. Then all entries are learned twice, on two halves of the rows, for as long as that
    helps each half's kernel on the other half. If it clearly does, the learning goes on with all
    rows. So a small or noisy table gets little more than its widths. A network's weights are
    checked after 2, 4, 8 … steps, and keep any gain.

    It is a loop on the host, and cannot be traced. With over 1,024 dense rows, its steps run on
    JAX's default device. They compute in float32 if X is float32, and otherwise in float64.

    Parameters
    ----------
    kernel : Kernel
        The start: a built-in kernel, one of your own, or a `Transformed` one with a network. Every
        field that is not static is learned. For one gamma per feature, give it a vector.
    X : array-like, sparse matrix or list of str
        The n_samples rows, in a form that the kernel takes.
    y : array-like of shape (n_samples,)
        The class labels or the targets.
    task : {"classification", "regression"}, default=None
        By default, floats with more than two values are targets, and anything else is a label.
    sample_weight : array-like of shape (n_samples,), default=None
        The weight of each row. A row without weight is left out.
    groups : array-like of shape (n_samples,), default=None
        Rows of one group are held out together. So are copies of a row, unless the table has so
        few distinct rows that chance explains them.
    steps : int, default=100
        The most steps on the halves, and the number on all rows.
    optimizer : optax.GradientTransformation, default=None
        The optimiser of those steps. It moves a vector, in which 1 is a factor of e² for a
        positive field, and a fifth of the typical entry for any other array. The default is Adam
        at a rate of 0.1, which decays. A line search is not supported.
    max_time : float, default=None
        The seconds after which no more steps are taken.
    random_state : int, default=0
        The seed of the batches and the halves.

    Returns
    -------
    result : LearnedKernel
        A named tuple of the learned `kernel` and the `history`. For the squared losses, a good C is
        `0.5 / history[-1]["ridge"]`.

    Raises
    ------
    ValueError
        If an argument is invalid, or the kernel is indefinite on these rows.

    References
    ----------
    - Cawley and Talbot (2007). Preventing over-fitting during model selection via Bayesian
      regularisation of the hyper-parameters. Journal of Machine Learning Research 8, 841-861.

    Examples
    --------
    >>> from jaxsvm.kernels import RBF
    >>> X = np.random.default_rng(0).normal(size=(200, 4))
    >>> kernel, history = learn_kernel(RBF(np.ones(4)), X, np.sin(2 * X[:, 1]))
    >>> int(kernel.gamma.argmax())
    1
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a Kernel, such as kernels.RBF(), got {kernel!r}.")
    if not (isinstance(steps, int | np.integer) and steps >= 0):
        raise ValueError(f"steps must be an integer, 0 or more, got {steps!r}.")
    if max_time is not None and not max_time > 0:
        raise ValueError(f"max_time must be above 0, got {max_time!r}.")
    deadline = time.monotonic() + (np.inf if max_time is None else max_time)
    kernel = parameters.with_arrays(jax.device_get(kernel))
    examples = _checked(kernel, X, y, task, sample_weight, groups)
    kernel = kernel._with_defaults(lambda: padded_rows(examples.rows))
    if not encodes(kernel, X):
        kernel = captured_on_host(kernel, examples.rows)

    history: list[dict[str, Any]] = []

    def report(stage: str, _: Any, loss: float, ridge: float) -> None:
        history.append(dict(stage=stage, loss=loss, ridge=ridge))

    course = Course.for_fields(kernel, kernel_parameters(kernel), examples, steps)
    random = np.random.default_rng(random_state)
    found = course.run(examples, random, deadline, report, optimizer)
    report("result", None, found.loss, found.ridge)
    return LearnedKernel(as_given(found.kernel), history)


class Result(NamedTuple):
    kernel: Any
    ridge: float
    loss: float = np.nan  # The mean squared error on a sample, over that of a constant.
    of_halves: tuple["Result", ...] = ()  # What was learned from each half alone.


@dataclass(frozen=True)
class Course:
    """What to learn, and in which order. Fields are named by their paths."""

    kernel: Kernel
    ladders: Iterable[Callable[[int], Kernel]]  # Each gives a start at any bandwidth level.
    first: tuple[str, list[str]]  # A stage's name, and the fields that each move as one number.
    stages: list[tuple[str, list[str], int]]  # The name, the fields and the steps of each.
    variance: Callable[[Kernel], float]  # That of the rows, in the space of a kernel.
    reach: float = np.inf  # The factor by which the first stage may move a field.
    ridge: float = RIDGE  # At the start, over that variance.
    of_network: bool = False  # As in `Stage`.

    @classmethod
    def for_fields(
        cls, kernel: Kernel, fields: list[Parameter], examples: Examples, steps: int = 100
    ) -> Self:
        """Plan to fit the widths among these fields of any kernel, and then to learn them all."""
        positive = [str(p.path) for p in fields if p.positive]
        with own_settings():
            sample = widths.sample_of(kernel, examples.rows, np.arange(len(examples.weights)))
            guess, directions = widths.responsive(kernel, positive, sample)
        course = cls(
            guess,
            ladders=[lambda level: widths.at_level(guess, directions, level), lambda level: kernel],
            first=("widths", positive),
            stages=[("all fields", [str(p.path) for p in fields], steps)],
            variance=lambda kernel: widths.variance(kernel, sample),
        )
        if all(p.positive or len(p.flat(p.value)) == 1 for p in fields):
            return course
        # A network's first features may say nothing of the width, and a narrow one has no gradient.
        wide = [lambda level: widths.at_level(guess, directions, min(level, 0) - 1)]
        return replace(course, ladders=wide, reach=_NETWORK_REACH, of_network=True)

    @property
    def most_steps(self) -> int:
        """The steps if no stage ends early. The last stage is as long as the longest."""
        steps = [count for *_, count in self.stages]
        return EVALUATIONS + sum(steps) + max(steps, default=0)

    def run(
        self,
        examples: Examples,
        random: np.random.Generator,
        deadline: float,
        report: Callable[[str, Any, float, float], None],
        optimizer: optax.GradientTransformation | None = None,
        first_half: np.ndarray | None = None,
    ) -> Result:
        """Learn. `report` is told each step's stage, kernel, loss and ridge."""
        space = Space(kernel_parameters(self.kernel))
        family, paths = Family(self.kernel, space), np.array([p.path for p in space.tuned], object)

        def result(point: np.ndarray) -> Result:
            return Result(family.kernel(point[:-1]), float(np.exp(point[-1])))

        def on_step(stage: str, point: np.ndarray, loss: float) -> None:
            kernel, ridge, *_ = result(point)
            report(stage, kernel, float(loss), ridge)

        def start(ladder: Callable[[int], Kernel]) -> Callable[[int], np.ndarray]:
            def point(level: int) -> np.ndarray:
                values = {field.path: field.value for field in parameters.fields(ladder(level))}
                x = space.point(values).clip(*space.limits)
                return np.append(x, np.log(self.ridge * self.variance(family.kernel(x))))

            return point

        def among(fields: list[str]) -> np.ndarray:
            """Mark the entries of a point that are these fields', and the ridge."""
            return np.append(np.isin(paths, fields)[space.owners], True)

        owners = np.append(space.owners, len(paths))
        tied = Directions.of(np.where(among(self.first[1]), owners, STILL))
        # A field of one number is well supported by the rows, and needs no prior. Nor does a
        # network, which stops early instead.
        alone = np.bincount(owners)[owners] == 1
        each = Directions(
            Directions.of(np.arange(len(owners)), PRIOR).matrix, ~alone & (not self.of_network)
        )
        stages = [
            Stage(name, among(fields), steps, self.of_network)
            for name, fields, steps in self.stages
        ]

        for stage in stages if self.of_network else ():
            stage.moving[-1] = False  # The ridge would fall to 0 as soon as the network fits noise.

        rows = examples.rows
        compiles = isinstance(rows, np.ndarray) and not holds_precomputed(self.kernel)
        on_cpu = jax.default_device(cpu()) if rows.shape[0] <= _FEW_ROWS else nullcontext()
        with own_settings(), on_cpu, one_blas_thread(), np.errstate(all="ignore"):
            given = family, examples, self.variance(self.kernel), random, deadline, on_step
            learner = Learner(*given, compiles and time.monotonic() < deadline, optimizer)
            if (point := learner.best_of(map(start, self.ladders), _CAUTION)) is None:
                raise ValueError("The kernel is indefinite on these rows, or gives NaN.")
            point = learner.fitted(point, self.first[0], tied, self.reach)
            point, of_halves = learner.refined(point, each, stages, first_half)
            loss = float(learner.loss(point))
        halves = tuple(result(half)._replace(loss=loss) for half in of_halves)
        return result(point)._replace(loss=loss, of_halves=halves)


def _checked(
    kernel: Kernel, X: Any, y: Any, task: str | None, sample_weight: Any, groups: Any
) -> Examples:
    """Check a user's data, and leave out the rows without weight."""
    rows, y = _rows(kernel, X), np.asarray(y)
    n = rows.shape[0]
    weights = np.ones(n) if sample_weight is None else np.asarray(sample_weight, float)
    for name, values in dict(y=y, sample_weight=weights, groups=groups).items():
        if values is not None and np.shape(values) != (n,):
            raise ValueError(f"{name} must have shape {(n,)}, one per row, got {np.shape(values)}.")
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise ValueError("y holds NaN or infinity.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("Each sample_weight must be finite, and zero or more.")
    if len(live := np.flatnonzero(weights)) < 2:
        raise ValueError(f"Learning a kernel needs 2 rows with weight, got {len(live)}.")
    if task not in (None, "classification", "regression"):
        raise ValueError(f"task must be 'classification', 'regression' or None, got {task!r}.")

    n_values = len(np.unique(y[live]))
    labelled = task == "classification" if task else y.dtype.kind != "f" or n_values == 2
    if task is None and labelled and n_values > max(n / 10, 20):
        raise ValueError(
            f"y has {n_values} distinct values in {n} rows. Pass task='regression' if they are "
            "targets, or task='classification' if they are labels."
        )
    rows, y = some_rows(kernel, rows, live), (y if labelled else y.astype(float))[live]
    groups = with_copies(rows, None if groups is None else np.asarray(groups)[live])
    if kernel.shift_invariant and isinstance(rows, np.ndarray) and rows.dtype.kind == "f":
        rows = rows - np.median(rows, 0)
    return Examples.of(rows, y, weights[live], labelled, groups)


def _rows(kernel: Kernel, X: Any) -> Matrix:
    if encodes(kernel, X):
        return encode_sparse(kernel, X)
    rows = sparse.csr_array(X, dtype=float) if sparse.issparse(X) else np.asarray(X)
    if rows.dtype.kind not in "biuf" or rows.ndim < 2:
        raise ValueError(f"X must be rows of numbers, got {rows.dtype} of shape {rows.shape}.")
    if is_users(kernel):
        return rows
    if not np.isfinite(rows.data if sparse.issparse(rows) else rows).all():
        raise ValueError("X holds NaN or infinity.")
    return rows if rows.dtype == np.float32 else rows.astype(float)
