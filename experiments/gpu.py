"""Time fits, predictions and gradients on a GPU, and check each answer against the CPU's.

python experiments/gpu.py [--only PART ...] [--shrink N] [--placement]

The data is generated. Without a GPU it compares the CPU with itself, which `--shrink` makes brief.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.preprocessing import scale

import jaxsvm
from jaxsvm import fit_svc
from jaxsvm.dual import batches
from jaxsvm.gram.accelerated import Accelerated
from jaxsvm.gram.evaluation import HostRows, length
from jaxsvm.kernels import RBF
from jaxsvm.runtime import hardware
from jaxsvm.tuning import left_out

from measure import fit_seconds, print_header, print_machine, print_row, seconds

QUERIES = 10_000
PEER_WORK = 2e10  # Rows² × (width + 50) of the sample on which scikit-learn is timed.
AGREEMENT = 0.02  # The largest difference from the CPU's answer, as a share of its largest value.


class Job(NamedTuple):
    name: str
    work: Callable[[], Any]
    answer: Callable[[Any], Any] = lambda result: result
    peer_seconds: Callable[[], float] | None = None


def problem(n: int, width: int, classes: int = 2) -> tuple[np.ndarray, ...]:
    """Training rows, their labels, test rows and theirs. A twentieth of the labels are random."""
    settings = dict(n_informative=8, n_redundant=0, flip_y=0.05, random_state=0)
    X, y = make_classification(n + QUERIES, width, n_classes=classes, **settings)
    X = scale(X)
    return X[:n], y[:n], X[n:], y[n:]


def extrapolated_seconds(model: Any, X: np.ndarray, y: np.ndarray) -> float:
    """Estimate the time from that on a sample, as if it grew with the square of the rows."""
    n = min(int((PEER_WORK / (X.shape[1] + 50)) ** 0.5), len(y))
    return fit_seconds(model, X[:n], y[:n]) * (len(y) / n) ** 2


def estimators(shrink: int) -> Iterator[Job]:
    shapes = (100_000, 10, 2), (100_000, 128, 2), (100_000, 784, 2), (10_000, 128, 2)
    for n, width, classes in (*shapes, (50_000, 128, 5), (10_000, 128, 10)):
        X, y, X_test, _ = problem(n // shrink, width, classes)
        model = jaxsvm.SVC(cache_size=2000, decision_function_shape="ovo")
        yield Job(
            f"`SVC`, {len(X):,} × {width}, {classes} classes",
            partial(model.fit, X, y),
            lambda fitted, rows=X_test[:500]: fitted.decision_function(rows),
            partial(extrapolated_seconds, svm.SVC(cache_size=2000), X, y),
        )
        yield Job(f"Its values on {QUERIES:,} rows", partial(model.decision_function, X_test))


def functions(shrink: int) -> Iterator[Job]:
    """They compute in float32. The gradient is that of a validation loss in gamma and C."""

    def loss(point: jax.Array, X: Any, y: Any, X_test: Any, y_test: Any) -> jax.Array:
        values = fit_svc(RBF(point[0]), X, y, C=point[1]).decision_function(X_test)
        return jnp.logaddexp(0, (1 - 2 * y_test) * values).mean()

    point, many = np.array([1 / 32, 1]), np.c_[np.geomspace(0.01, 0.1, 256), np.ones(256)]
    for n in 1000, 50_000:
        data = problem(n // shrink, 32)
        yield Job(f"`fit_svc`, {len(data[0]):,} × 32", partial(jax.jit(loss), point, *data))
        yield Job("With its gradient", partial(jax.jit(jax.grad(loss)), point, *data))
    data, batched = problem(1000 // shrink, 32), jax.jit(jax.vmap(loss, (0, *[None] * 4)))
    yield Job(f"`vmap` of 256 fits, {len(data[0]):,} × 32", partial(batched, many, *data))


def learning(shrink: int) -> Iterator[Job]:
    X, y, X_test, y_test = problem(10_000 // shrink, 32)
    for model in jaxsvm.GradientSearchCV(jaxsvm.SVC(), max_evaluations=8), jaxsvm.AutoSVC():
        yield Job(
            f"`{type(model).__name__}`, {len(X):,} × 32",
            lambda model=model: clone(model).fit(X, y),
            lambda fitted: fitted.score(X_test, y_test),
        )


def placement(shrink: int) -> None:
    """Count the entries of K that fits send to the device, with an accelerator's settings."""
    counts: Counter[bool] = Counter()

    def counting(owner: Any, name: str, count: Callable[..., tuple[bool, int]]) -> Any:
        work = getattr(owner, name)

        def counted(*arguments: Any) -> Any:
            counts.update(dict([count(*arguments)]))
            return work(*arguments)

        return patch.object(owner, name, counted)

    print_header("Work", "Entries of K on the device")
    with (
        patch.object(hardware, "current", lambda: hardware.ACCELERATOR),
        counting(HostRows, "block", lambda _, a, A, b, B: (False, length(a) * length(b))),
        counting(batches, "solve", lambda pairs, *_: (False, pairs.size * pairs.linear.size)),
        counting(Accelerated, "sums", lambda rows, others, _: (True, len(rows) * len(others))),
        counting(Accelerated, "fill", lambda rows, *given: (True, len(rows) * len(given[-1]))),
        counting(Accelerated, "square", lambda rows: (True, len(rows) ** 2)),
        counting(left_out, "compiled", lambda size, *_: (True, size**2)),
    ):
        shapes = (50_000, 10, 2), (20_000, 128, 2), (8000, 784, 2), (20_000, 32, 5)
        for model, (n, *shape) in (
            *((jaxsvm.SVC(), s) for s in shapes),
            (jaxsvm.AutoSVC(), (8000, 16, 2)),
        ):
            counts.clear()
            model.fit(*problem(n // shrink, *shape)[:2])
            name = f"`{type(model).__name__}`, {n // shrink:,} × {shape[0]}, {shape[1]} classes"
            print_row(name, f"{counts[True] / counts.total():.1%}")


def measured(job: Job, runs: int) -> tuple[list[float], np.ndarray]:
    results: list[Any] = []
    times = [seconds(lambda: results.append(job.work()) or results[-1]) for _ in range(runs)]
    return times, np.asarray(job.answer(results[-1]))


def main() -> None:
    parts = {part.__name__: part for part in (estimators, functions, learning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--shrink", type=int, default=1, help="divide the numbers of rows by this")
    parser.add_argument("--placement", action="store_true", help="count entries of K instead")
    arguments, worst = parser.parse_args(), 0.0
    print_machine()
    if arguments.placement:
        return placement(arguments.shrink)
    print_header("Work", "First call", "Warm", "Over the CPU", "Over scikit-learn", "Difference")
    for job in (job for name in arguments.only for job in parts[name](arguments.shrink)):
        (first, warm), found = measured(job, 2)
        with jax.default_device(jax.devices("cpu")[0]):
            times, expected = measured(job, 1)
            # Compiling hardly shows in a long run.
            on_cpu = times[0] if times[0] > 20 else measured(job, 1)[0][0]
        cells = [f"{first:.2f} s", f"{warm:.3f} s", f"{on_cpu / warm:.1f}"]
        cells.append(f"{job.peer_seconds() / warm:,.0f}" if job.peer_seconds else "")
        difference = abs(found - expected).max() / abs(expected).max()
        print_row(job.name, *cells, f"{difference:.0e}")
        worst = np.maximum(worst, difference)
    sys.exit(None if worst <= AGREEMENT else "An answer differs from the CPU's.")


if __name__ == "__main__":
    main()
