"""`GradientSearchCV` beside a grid: quality, cost, ARD and scale.

    python experiments/tuning.py --data DIR [--only NAME ...] [--without-peers]

Every choice is made by five-fold cross-validation on the training part.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import first_answer
import numpy as np
from sklearn import svm
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils import shuffle

from jaxsvm import SVC, SVR, AutoSVC, GradientSearchCV

import measure
import suite

Split = tuple[np.ndarray, ...]  # X, y, X_test, y_test

IDA = "banana", "breast_cancer", "german", "heart", "image", "ringnorm", "titanic", "waveform"
COST_ROWS = dict(ida_german=700, kin8nm=700, magic=1200, svmguide1=2000, spambase=2500, letter=2500)

SCRIPT = """
import numpy as np
{}
data = np.load(PATH)
search.fit(data["X"], data["y"])
np.savetxt(PATH + ".txt", [search.score(data["X_test"], data["y_test"])])
"""
OURS = "from jaxsvm import KIND, GradientSearchCV\nsearch = GradientSearchCV(KIND())"
THEIRS = """
from sklearn.model_selection import GridSearchCV
from sklearn.svm import KIND
points = dict(C=np.geomspace(0.1, 1000 if "KIND" == "SVC" else 100, 5), gamma=[0.001, 0.01, 0.1, 1])
search = GridSearchCV(KIND(), points, n_jobs=-1)
"""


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


def ida(folder: Path, peers: bool) -> None:
    searches = {"One gamma": GradientSearchCV(SVC()), "AutoSVC": AutoSVC()}
    searches |= {"Grid": grid(svm.SVC())} if peers else {}
    measure.print_header("Test error", "Splits", *searches)
    means = []
    for name in IDA:
        splits = list(ida_splits(folder, name))
        scores = [[test_score(search, split) for search in searches.values()] for split in splits]
        means.append(1 - np.mean(scores, 0))
        measure.print_row(name, str(len(splits)), *(f"{error:.2%}" for error in means[-1]))
    measure.print_row("Mean", "", *(f"{error:.2%}" for error in np.mean(means, 0)))


def script(folder: Path, peers: bool) -> None:
    """Whole scripts in new processes, on 2,500 rows, against a grid of 20 points."""
    first_answer.warm_up()
    measure.print_header("Set", "Search", *["Grid"] * peers)
    for name in "svmguide1", "spambase", "letter", "cadata":
        kind, cells = "SVR" if name == "cadata" else "SVC", []
        parts = scaled(folder, name, 2500, regression=kind == "SVR")
        with tempfile.TemporaryDirectory() as scratch:
            path = f"{scratch}/data.npz"
            np.savez(path, **dict(zip(("X", "y", "X_test", "y_test"), parts, strict=True)))
            for search in [OURS, *[THEIRS] * peers]:
                text = SCRIPT.format(search).replace("KIND", kind).replace("PATH", repr(path))
                seconds = first_answer.run(text)[0]
                cells.append(f"{np.loadtxt(f'{path}.txt'):.4f} in {seconds:.1f} s")
        measure.print_row(name, *cells)


def cost(folder: Path, peers: bool) -> None:
    """The warm search beside the reference grid, which is stopped if it would take over 225 s."""
    measure.print_header("Set", "Evaluations", "First call", "Warm", *["Grid"] * peers)
    for name, rows in COST_ROWS.items():
        kind = SVR if name == "kin8nm" else SVC
        X, y, *test = scaled(folder, name, rows, regression=kind is SVR)
        search = GradientSearchCV(kind())
        first, warm = measure.fit_seconds(search, X, y), measure.fit_seconds(search, X, y)
        cells = [str(search.n_evaluations_), f"{first:.1f} s"]
        cells.append(f"{search.score(*test):.4f} in {warm:.1f} s")
        if peers:
            seconds, finished = measure.grid_seconds(getattr(svm, kind.__name__)(), X, y, 45)
            cells.append(f"{'' if finished else 'over '}{seconds:.0f} s ({seconds / warm:.0f} ×)")
        measure.print_row(f"{name}, {len(y):,} rows", *cells)


def noise(folder: Path, peers: bool) -> None:
    """Five of magic's features, and then with forty columns of noise."""
    measure.print_header("Test error", "One gamma", "ARD")
    X, y, X_test, y_test = scaled(folder, "magic", 2000)
    for width in 0, 40:
        random = np.random.default_rng(0)
        A, B = (np.c_[Z[:, ::2], random.normal(size=(len(Z), width))] for Z in (X, X_test))
        searches = (GradientSearchCV(SVC(), ard=on) for on in (False, True))
        errors = (f"{1 - test_score(search, (A, y, B, y_test)):.2%}" for search in searches)
        measure.print_row(f"{width} columns of noise", *errors)


def ard(folder: Path, peers: bool) -> None:
    measure.print_header("Test error", "One gamma", "ARD", "AutoSVC")
    for name in "madelon", "splice_scaled":
        models = GradientSearchCV(SVC()), GradientSearchCV(SVC(), ard=True), AutoSVC()
        split = scaled(folder, name)
        measure.print_row(name, *(f"{1 - test_score(model, split):.2%}" for model in models))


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
    parts: dict[str, Callable[..., None]] = {
        f.__name__: f for f in (ida, script, cost, noise, ard, scale)
    }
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
