"""`GradientSearchCV` beside a grid and Optuna's TPE: quality, cost, ARD and scale.

    python experiments/tuning.py --data DIR [--only NAME ...] [--without-peers]

Every choice is made by five-fold cross-validation on the training part.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from sklearn import svm
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils import shuffle

from jaxsvm import SVC, SVR, GradientSearchCV

import measure
import suite

Split = tuple[np.ndarray, ...]  # X, y, X_test, y_test

IDA = "banana", "breast_cancer", "german", "heart", "image", "ringnorm", "titanic", "waveform"
# The whole reference grid would take hours on these.
NARROW_GRIDS = {
    "letter": {"C": 2.0 ** np.arange(1, 10, 2), "gamma": 2.0 ** np.arange(-7, 0, 2)},
    "cpusmall": {"C": 2.0 ** np.arange(-1, 8, 2), "gamma": 2.0 ** np.arange(-9, 0, 2)},
    "kin8nm": {"C": 2.0 ** np.arange(-1, 8, 2), "gamma": 2.0 ** np.arange(-7, 0, 2)},
}


def ida_splits(folder: Path, name: str) -> Iterator[Split]:
    with np.load(folder / f"ida_{name}.npz") as arrays:
        X, y = (np.r_[arrays[key], arrays[f"{key}_test"]] for key in "Xy")
        for train, test in zip(arrays["train_idx"], arrays["test_idx"], strict=True):
            yield X[train].astype(float), y[train], X[test].astype(float), y[test]


def scaled(folder: Path, name: str, rows: int | None = None, regression: bool = False) -> Split:
    """Some of a set's training rows, standardised, or for svmguide1 scaled to [−1, 1]."""
    X, y, X_test, y_test = suite.read_split(folder, name)
    X, y = (part[:rows] for part in shuffle(X, y, random_state=0))
    scaler = (MinMaxScaler((-1, 1)) if name == "svmguide1" else StandardScaler()).fit(X)
    if regression:
        y, y_test = ((part - y.mean()) / y.std() for part in (y, y_test))
    return scaler.transform(X), y, scaler.transform(X_test), y_test


def test_score(search: Any, split: Split) -> float:
    return search.fit(*split[:2]).score(*split[2:])


def grid(estimator: Any, points: dict[str, np.ndarray] = suite.GRID) -> GridSearchCV:
    return GridSearchCV(estimator, points, n_jobs=-1)


class Optuna:
    """Forty trials of TPE in the grid's ranges, with the folds of a trial on every core."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> svm.SVC:
        import optuna

        def objective(trial: optuna.Trial) -> float:
            ranges = {name: values[[0, -1]] for name, values in suite.GRID.items()}
            params = {k: trial.suggest_float(k, *ends, log=True) for k, ends in ranges.items()}
            return cross_val_score(svm.SVC(**params), X, y, n_jobs=-1).mean()

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(seed=0)
        )
        study.optimize(objective, n_trials=40)
        self.score = (model := svm.SVC(**study.best_params).fit(X, y)).score
        return model


def ida(folder: Path, peers: bool) -> None:
    searches = {"One gamma": GradientSearchCV(SVC()), "ARD": GradientSearchCV(SVC(), ard=True)}
    searches |= {"Grid": grid(svm.SVC())} if peers else {}
    measure.print_header("Test error", "Splits", *searches)
    means = []
    for name in IDA:
        splits = list(ida_splits(folder, name))
        scores = [[test_score(search, split) for search in searches.values()] for split in splits]
        means.append(1 - np.mean(scores, 0))
        measure.print_row(name, str(len(splits)), *(f"{error:.2%}" for error in means[-1]))
    measure.print_row("Mean", "", *(f"{error:.2%}" for error in np.mean(means, 0)))


def wider(folder: Path, peers: bool) -> None:
    measure.print_header("Accuracy or R²", "Gradient", *["Grid"] * peers)
    for name, rows, kind in ("letter", 4000, SVC), ("cpusmall", 3000, SVR), ("kin8nm", 3000, SVR):
        split = scaled(folder, name, rows, regression=kind is SVR)
        peer = grid(getattr(svm, kind.__name__)(), NARROW_GRIDS[name])
        cells = []
        for search in [GradientSearchCV(kind()), *[peer] * peers]:
            seconds = measure.fit_seconds(search, *split[:2])
            cells.append(f"{search.score(*split[2:]):.4f} in {seconds:.0f} s")
        measure.print_row(f"{name}, {rows:,} rows", *cells)


def cost(folder: Path, peers: bool) -> None:
    rivals = {"Grid": grid(svm.SVC()), "Optuna": Optuna()} if peers else {}
    measure.print_header("Set", "Evaluations", "First call", "Warm", *rivals)
    ratios = []
    for name in "svmguide1", "spambase", "magic":
        X, y, *test = scaled(folder, name, 5000)
        search = GradientSearchCV(SVC())
        first, warm = measure.fit_seconds(search, X, y), measure.median_seconds(search, X, y)
        ratios.append([measure.fit_seconds(rival, X, y) / warm for rival in rivals.values()])
        cells = (
            f"{rival.score(*test):.2%} in {ratio * warm:.0f} s ({ratio:.1f} ×)"
            for rival, ratio in zip(rivals.values(), ratios[-1], strict=True)
        )
        ours = f"{search.score(*test):.2%} in {warm:.1f} s"
        measure.print_row(name, str(search.n_evaluations_), f"{first:.1f} s", ours, *cells)
    means = (f"{geometric_mean(column):.1f} ×" for column in zip(*ratios, strict=True))
    measure.print_row("Geometric mean", "", "", "", *means)


def ard(folder: Path, peers: bool) -> None:
    measure.print_header("Set", "ARD", "Evaluations", "Cross-validated error", "Test error")
    for name in "madelon", "splice_scaled":
        split = scaled(folder, name)
        for on in False, True:
            search = GradientSearchCV(SVC(), ard=on, max_evaluations=60)
            errors = (
                f"{1 - score:.2%}" for score in (test_score(search, split), search.best_score_)
            )
            measure.print_row(name, str(on), str(search.n_evaluations_), *reversed(list(errors)))


def scale(folder: Path, peers: bool) -> None:
    measure.print_header("Accuracy or R²", "As given", "X × 1,000", "X × 0.001", "y × 1,000")
    for name, model in ("svmguide1", SVC()), ("kin8nm", SVR()):
        X, y, X_test, y_test = scaled(folder, name, 1000, regression=not is_classifier(model))
        factors = [(1, 1), (1e3, 1), (1e-3, 1), *[(1, 1e3)] * (not is_classifier(model))]
        scores = (
            test_score(GradientSearchCV(clone(model)), (a * X, b * y, a * X_test, b * y_test))
            for a, b in factors
        )
        measure.print_row(name, *(f"{score:.4f}" for score in scores))


def main() -> None:
    parts: dict[str, Callable[..., None]] = {f.__name__: f for f in (ida, wider, cost, ard, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--without-peers", action="store_true")
    arguments = parser.parse_args()
    measure.print_machine()
    for name in arguments.only:
        parts[name](arguments.data, not arguments.without_peers)


if __name__ == "__main__":
    main()
