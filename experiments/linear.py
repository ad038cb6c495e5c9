"""The linear and primal estimators beside liblinear and SGDClassifier: optimum, time and memory.

python experiments/linear.py [--data DIR] [--only PART ...]
"""

import argparse
import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import linear_model, svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split

from jaxsvm import SVC, LinearSVC, PrimalSVC

import measure
import suite

LINEAR_SUITE = "a9a", "ijcnn1", "w8a"
FEATURES = 50  # of the generated rows


def objective(model: Any, X: Any, y: np.ndarray) -> float:
    """With the hinge and C = 1, from the returned weights alone."""
    coef = model.coef_[0]
    return coef @ coef / 2 + np.maximum(1 - y * (X @ coef + model.intercept_[0]), 0).sum()


def cases(folder: Path | None, *names: str) -> Iterator[tuple[suite.Case, np.ndarray, np.ndarray]]:
    return suite.public(folder, *names) if folder else suite.generated()


def generated(rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, FEATURES))
    return X, np.where(X[:, :10].sum(1) + random.normal(size=rows) > 1, 1, -1)


def optimum(folder: Path | None) -> None:
    measure.print_header("Set", "Optimum", "LinearSVC", "liblinear", "PrimalSVC", "SGDClassifier")
    ratios = []
    for case, X, y in cases(folder, *LINEAR_SUITE):
        X = measure.sparse_if_quicker(X)
        best = objective(LinearSVC(loss="hinge", tol=1e-9).fit(X, y), X, y)
        models = (
            LinearSVC(loss="hinge"),
            svm.LinearSVC(loss="hinge", random_state=0),
            PrimalSVC().fit(X, y),
            linear_model.SGDClassifier(alpha=1 / len(y), random_state=0),
        )
        seconds = [measure.median_seconds(model, X, y) for model in models]
        excesses = [objective(model, X, y) / best - 1 for model in models]
        ratios.append(seconds[0] / seconds[1])
        cells = map("{:.4%} in {:.2f} s".format, excesses, seconds)
        measure.print_row(case.name, f"{best:.2f}", *cells)
    if ratios:
        print(f"\nLinearSVC takes {statistics.geometric_mean(ratios):.2f} × liblinear's time.")


def scaling(folder: Path | None) -> None:
    measure.print_header("Estimator", "100,000 rows", "1,000,000 rows", "Ratio")
    X, y = generated(10**6)
    for model in LinearSVC(), LinearSVC(loss="hinge"), PrimalSVC().fit(X[: 10**5], y[: 10**5]):
        short, long = (measure.median_seconds(model, X[:n], y[:n]) for n in (10**5, 10**6))
        measure.print_row(repr(model), f"{short:.2f} s", f"{long:.2f} s", f"{long / short:.1f}")


def stream_of_ten_million() -> str:
    model, peaks = PrimalSVC(), []
    for seed in range(100):
        model.partial_fit(*generated(10**5, seed), classes=[-1, 1])
        peaks.append(measure.peak_gigabytes())
    held_out = generated(10**6, seed=100)
    exact = LinearSVC(loss="hinge").fit(*generated(10**6))
    return (
        f"{peaks[9]:.2f} GB after one million rows, {peaks[-1]:.2f} GB after ten; "
        f"accuracy {model.score(*held_out):.2%} "
        f"(LinearSVC on one million: {exact.score(*held_out):.2%})"
    )


def wide_fit(model: Any) -> float:
    random, rows, columns = np.random.default_rng(0), 20_000, 10**6
    where = np.arange(rows).repeat(100), random.integers(columns, size=100 * rows)
    X = sparse.csr_matrix((random.normal(size=100 * rows), where), (rows, columns))
    y = X @ random.normal(size=columns) > 0
    return model.fit(X, y).score(X, y)


def memory(folder: Path | None) -> None:
    print(f"\npartial_fit: {measure.in_new_process(stream_of_ten_million)[0]}")
    measure.print_header("20,000 × 1,000,000, sparse", "Training accuracy", "Peak memory and time")
    for model in LinearSVC(), LinearSVC(loss="hinge"), PrimalSVC(tol=None, max_iter=10):
        accuracy, cost = measure.in_new_process(wide_fit, model)
        measure.print_row(repr(model), f"{accuracy:.2%}", cost)


def kernel(folder: Path | None) -> None:
    measure.print_header("Set", "SVC", "PrimalSVC, Nyström", "PrimalSVC, Fourier")
    for case, X, y in cases(folder, "cod_rna_scaled"):
        X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, random_state=0)
        options, cells = dict(kernel="rbf", C=case.C, gamma=case.gamma), []
        for model in (
            SVC(**options),
            PrimalSVC(**options),
            PrimalSVC(**options, feature_map="fourier"),
        ):
            seconds = measure.fit_seconds(model, X, y)
            cells.append(f"{model.score(X_test, y_test):.2%} in {seconds:.1f} s")
        measure.print_row(case.name, *cells)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (optimum, scaling, memory, kernel)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the suite's folder; else generated problems")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    # liblinear stops at its default max_iter, and the table shows how far off it is then.
    warnings.filterwarnings("ignore", "Liblinear", ConvergenceWarning)
    measure.print_machine()
    for name in arguments.only:
        parts[name](arguments.data)
