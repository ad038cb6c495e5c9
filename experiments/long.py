"""`LocalSVC`, `LocalSVR` and the Auto estimators on long problems.

python experiments/long.py --data DIR [--only exact linear skin tables max_time]

DIR has beijing_pm25.npz and skin.npz, and raw_tables.py's folder tables.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd
import raw_tables
from sklearn.base import is_classifier
from sklearn.preprocessing import scale

from jaxsvm import SVC, SVR, AutoSVC, AutoSVR, LocalSVC, LocalSVR

import measure

TEST = 10_000
TABLES = "bank_marketing", "electricity", "diamonds", "metro_traffic"


def noisy(n: int, regression: bool = False) -> tuple[np.ndarray, ...]:
    """Twenty normal features, of which eight make a smooth signal as strong as the noise."""
    random = np.random.default_rng(0)
    X = random.normal(size=(n + 10 * TEST, 20))
    y = np.sin(1.5 * X[:, 0]) + X[:, 1] * X[:, 2] / 2 + abs(X[:, 3]) + X[:, 4:8].sum(1) / 4
    y = scale(y) + random.normal(size=len(y))
    y = y if regression else y > 0
    return X[:n], y[:n], X[n:], y[n:]


def shuffled(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(folder / f"{name}.npz") as arrays:
        order = np.random.default_rng(0).permutation(len(arrays["y"]))
        return arrays["X"][order].astype(float), arrays["y"][order].astype(float)


def beijing(folder: Path, n: int, regression: bool, raw: bool = False) -> tuple[np.ndarray, ...]:
    """The concentration, or whether it is above its median. Unless `raw`, all is standardised."""
    X, y = shuffled(folder, "beijing_pm25")
    X, y = (X, y) if raw else (scale(X), scale(y))
    y = y if regression else y > np.median(y)
    return X[:n], y[:n], X[-TEST:], y[-TEST:]


def measured(model: Any, X: Any, y: Any, X_test: Any, y_test: Any) -> tuple[float, float]:
    """The error rate or the root mean squared error, and the seconds to fit."""
    seconds, found = measure.fit_seconds(model, X, y), model.predict(X_test)
    if is_classifier(model):
        return np.mean(found != y_test), seconds
    return np.mean((found - y_test) ** 2) ** 0.5, seconds


def problems(folder: Path, n: int) -> Iterator[tuple[str, bool, tuple[np.ndarray, ...]]]:
    for regression in False, True:
        yield "generated", regression, noisy(n, regression)
        yield "beijing_pm25", regression, beijing(folder, n, regression)


def beside_exact(name: str, regression: bool, parts: tuple[np.ndarray, ...]) -> None:
    models = (LocalSVR(), SVR()) if regression else (LocalSVC(), SVC())
    (error, seconds), (exact, exact_seconds) = (measured(model, *parts) for model in models)
    cells = f"{error:.4f} in {seconds:.1f} s", f"{exact:.4f} in {exact_seconds:.1f} s"
    ratios = f"{error / exact:.3f}", f"{exact_seconds / seconds:.1f}"
    measure.print_row(f"{name}, {type(models[0]).__name__}", f"{len(parts[1]):,}", *cells, *ratios)


def exact(folder: Path) -> None:
    measure.print_header("Problem", "Rows", "Local", "Exact", "Error over exact", "Speed-up")
    for problem in problems(folder, 100_000):
        beside_exact(*problem)
    beside_exact("beijing_pm25", False, beijing(folder, 350_000, False))


def skin(folder: Path) -> None:
    X, y = shuffled(folder, "skin")
    measure.print_header("Problem", "Rows", "Local", "Exact", "Error over exact", "Speed-up")
    for name in "skin, with compiling", "skin":
        beside_exact(name, False, (scale(X)[:-TEST], y[:-TEST], scale(X)[-TEST:], y[-TEST:]))


def one_length(n: int) -> str:
    parts, model = noisy(n), LocalSVC()
    before = measure.peak_gigabytes()
    error, seconds = measured(model, *parts)
    predicting = measure.seconds(lambda: model.predict(parts[2]))
    beyond = measure.peak_gigabytes() - before
    return f"{error:.4f} | {seconds:.1f} s | {beyond:.2f} GB | {predicting:.1f} s"


def linear(folder: Path) -> None:
    measure.print_header("Rows", "Error", "Fit", "Memory beyond the data", "100,000 predictions")
    for n in 100_000, 1_000_000:
        measure.print_row(f"{n:,}", measure.in_new_process(one_length, n)[0])


def full_length(folder: Path) -> Iterator[tuple[str, bool, tuple[Any, ...]]]:
    index = json.loads((folder / "tables/index.json").read_text())
    for name in TABLES:
        parts = raw_tables.split(folder / "tables", name, index[name], most=10**9)
        yield name, index[name]["task"] == "regression", parts
    X, y, X_test, y_test = beijing(folder, -TEST, True, raw=True)
    yield "beijing_pm25", True, (pd.DataFrame(X), y, pd.DataFrame(X_test), y_test)


def tables(folder: Path) -> None:
    measure.print_header("Table", "Rows", "CatBoost", "Our error over it", "Our fit")
    ratios = []
    for name, regression, (X, y, X_test, y_test) in full_length(folder):
        plain, plain_test = map(raw_tables.for_catboost, (X, X_test))
        peer = raw_tables.catboost_for(plain, regression)
        theirs = raw_tables.measured(peer, plain, y, plain_test, y_test)
        ours = raw_tables.measured(AutoSVR() if regression else AutoSVC(), X, y, X_test, y_test)
        ratios.append([ours[key] / theirs[key] for key in ("error", "seconds")])
        cells = f"{theirs['error']:.4g} in {theirs['seconds']:.0f} s", f"{ratios[-1][0]:.2f}"
        measure.print_row(name, f"{len(y):,}", *cells, f"{ours['seconds']:.0f} s")
    error, seconds = map(geometric_mean, np.transpose(ratios))
    measure.print_row("Geometric mean", "", "", f"{error:.2f}", f"{seconds:.1f} times CatBoost's")


def timed(kind: Any, seconds: int, parts: tuple[np.ndarray, ...]) -> str:
    error, took = measured(model := kind(max_time=seconds), *parts)
    return f"{error:.4g} in {took:.1f} s, {model.n_samples_used_:,} rows"


def max_time(folder: Path) -> None:
    """Each fit has a new process, so its time includes compiling."""
    measure.print_header("Estimator", "3,000 rows, 10 s", "10 s", "30 s", "60 s")
    for kind in AutoSVR, AutoSVC, LocalSVR:
        given = folder, 350_000, not is_classifier(kind()), kind is not LocalSVR
        X, y, *test = parts = beijing(*given)
        runs = (10, (X[:3000], y[:3000], *test)), (10, parts), (30, parts), (60, parts)
        cells = (measure.in_new_process(timed, kind, *run)[0] for run in runs)
        measure.print_row(kind.__name__, *cells)


def main() -> None:
    parts = {f.__name__: f for f in (exact, linear, skin, tables, max_time)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    measure.print_machine()
    for name in options.only:
        parts[name](options.data)


if __name__ == "__main__":
    main()
