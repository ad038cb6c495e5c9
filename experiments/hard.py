"""Problems on which SMO stalls, and gradients at the default `tol`.

python experiments/hard.py --data DIR [--only suite raw gradients]
"""

import argparse
import statistics
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import svm
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler, scale

import jaxsvm

import suite
from measure import fit_seconds, median_seconds, print_header, print_machine, print_row

PEER_STEPS = 30_000_000


def hard_suite(folder: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray, dict[str, Any]]]:
    def sample(name: str, n: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        X, y = suite.read(folder, name)
        kept = np.random.default_rng(0).permutation(len(X))[:n] if n else slice(None)
        return scale(X[kept]), y[kept]

    yield "Raw breast cancer", *load_breast_cancer(return_X_y=True), dict(kernel="linear", C=100)
    yield "ida_german", *sample("ida_german"), dict(kernel="linear", C=1000)
    yield "svmguide1", *sample("svmguide1"), dict(C=2**15, gamma=0.125)
    quadratic = dict(kernel="poly", degree=2, gamma=0.02, coef0=1, C=1000)
    yield "spambase", *sample("spambase", 3450), quadratic
    yield "magic", *sample("magic", 5000), dict(C=3000, gamma=0.03)


def print_suite(folder: Path) -> None:
    print_header("Set", "Rows", "Dual objective", "Steps", "First call", "Warm", "scikit-learn")
    ratios = []
    for name, X, y, options in hard_suite(folder):
        model = jaxsvm.SVC(cache_size=2000, **options)
        peer = svm.SVC(cache_size=2000, max_iter=PEER_STEPS, **options)
        first, warm = fit_seconds(model, X, y), median_seconds(model, X, y)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            seconds = median_seconds(peer, X, y)
        ratios.append(seconds / warm)
        cells = f"{len(X):,}", f"{model.dual_objective_:.2f}", f"{model.steps_:,}", f"{first:.2f} s"
        against = f"{seconds:.2f} s ({ratios[-1]:.1f} ×){', unfinished' * peer.fit_status_}"
        print_row(name, *cells, f"{warm:.3f} s", against)
    print_row("Geometric mean", *[""] * 5, f"{statistics.geometric_mean(ratios):.1f} ×")


def duality_gap(model: Any, X: np.ndarray, y: np.ndarray) -> float:
    """As a share of the objective, from `coef_` and `dual_coef_` in long double."""
    X, w, beta = (np.asarray(a, np.longdouble) for a in (X, model.coef_[0], model.dual_coef_[0]))
    values = X @ w + model.intercept_[0]
    if epsilon := getattr(model, "epsilon", 0):
        losses, gain = (
            abs(y - values) - epsilon,
            y[model.support_] @ beta - epsilon * abs(beta).sum(),
        )
    else:
        losses, gain = 1 - y * values, abs(beta).sum()
    primal = w @ w / 2 + model.C * np.maximum(losses, 0).sum()
    pull = beta @ (X - X.mean(0))[model.support_]
    return float(1 - (gain - pull @ pull / 2) / primal)


def print_raw(folder: Path) -> None:
    print_header("Raw columns", "C = 1", "C = 100")
    for name in "spambase", "magic", "cadata", "cpusmall":
        if name in ("spambase", "magic"):
            kind, (X, y) = jaxsvm.SVC, suite.read(folder, name)
        else:
            with np.load(folder / f"{name}.npz") as arrays:
                kind, X, y = jaxsvm.SVR, arrays["X"].astype(float), arrays["y"].astype(float)
        models = [kind(kernel="linear", C=C) for C in (1, 100)]
        times = [median_seconds(model, X, y) for model in models]
        gaps = [duality_gap(model, X, y) for model in models]
        print_row(f"`{kind.__name__}` on {name}", *map("{:.2f} s, {:.0e}".format, times, gaps))


@jax.jit
@partial(jax.grad, has_aux=True)
def hypergradient(logs: jax.Array, tol: float, *data: jax.Array) -> tuple[jax.Array, jax.Array]:
    (gamma, C), (X, y, X_test, y_test) = jnp.exp(logs), data
    machine = jaxsvm.fit_svc(jaxsvm.kernels.RBF(gamma), X, y, C=C, tol=tol)
    return jax.nn.softplus(-y_test * machine.decision_function(X_test)).mean(), machine.converged


def print_gradients(folder: Path) -> None:
    print_header("Set", "Not certified", "NaN", "Over 10% off", "Over 1% off", "Median error")
    points = np.random.default_rng(0).uniform(np.log([1e-4, 1]), np.log([1, 1e4]), (150, 2))
    for name in "ida_banana", "ida_german":
        X, y, X_test, y_test = suite.read_split(folder, name)
        scaled = StandardScaler().fit(X[:400]).transform
        data = [
            np.float32(a) for a in (scaled(X[:400]), y[:400], scaled(X_test[:300]), y_test[:300])
        ]
        found = [hypergradient(point, 1e-3, *data) for point in points]
        rough, converged = map(np.array, zip(*found, strict=True))
        with jax.enable_x64(True):
            data = [np.float64(a) for a in data]
            exact = np.array([hypergradient(point, 1e-9, *data)[0] for point in points])
        errors = (np.linalg.norm(rough - exact, axis=1) / np.linalg.norm(exact, axis=1))[converged]
        counts = ~converged, np.isnan(errors), errors > 0.1, errors > 0.01
        print_row(name, *(str(count.sum()) for count in counts), f"{np.nanmedian(errors):.3%}")


def main() -> None:
    tables = dict(suite=print_suite, raw=print_raw, gradients=print_gradients)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the sets")
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    arguments = parser.parse_args()
    warnings.simplefilter("error", ConvergenceWarning)
    print_machine()
    for name in arguments.only:
        tables[name](arguments.data)


if __name__ == "__main__":
    main()
