"""Strings, trees, clustering and components, each beside a peer or a known result.

    python experiments/methods.py [--data DIR] [--only NAME ...]

Only `text` reads DIR.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import decomposition
from sklearn.cross_decomposition import CCA
from sklearn.datasets import make_circles, make_classification, make_moons
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import StratifiedKFold, cross_val_score

from jaxsvm import SVC, KernelCCA, KernelICA, KernelKMeans, KernelPCA, SupportVectorClustering
from jaxsvm.kernels import Normalized, Spectrum, SubsetTree

import measure


def mixture(n: int, m: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows and their mixing matrix. Each source has one of six shapes, drawn with the seed."""
    random = np.random.default_rng(seed)
    shapes = [
        random.uniform(size=(m, n)),
        random.laplace(size=(m, n)),
        random.exponential(size=(m, n)),
        random.gamma(4, size=(m, n)),
        random.normal(size=(m, n)) + 4 * (random.random((m, n)) < 0.5),
        random.normal(size=(m, n)) + 4 * (random.random((m, n)) < 0.25),
    ]
    sources = np.array(shapes)[random.integers(len(shapes), size=m), np.arange(m)].T
    left, _, right = np.linalg.svd(random.normal(size=(m, m)))
    mixing = left * random.uniform(1, 2, m) @ right
    return sources / sources.std(0) @ mixing.T, mixing


def amari(product: np.ndarray) -> float:
    """0 for a scaled permutation, and at most 1."""
    sizes, m = abs(product), len(product)
    return sum((sizes.sum(axis) / sizes.max(axis) - 1).sum() for axis in (0, 1)) / (2 * m * (m - 1))


def linked_views(n: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The second view's first column is the square of the first's. The other columns are noise."""
    random = np.random.default_rng(seed)
    X, Y = random.uniform(-1, 1, (2, n, 2))
    Y[:, 0] = 2 * X[:, 0] ** 2 + random.normal(scale=0.1, size=n)
    return X, Y


def correlation(model: Any, X: np.ndarray, Y: np.ndarray) -> float:
    return np.corrcoef(*(scores[:, 0] for scores in model.transform(X, Y)))[0, 1]


def tree_accuracy(folder: Path) -> float:
    with np.load(folder / "trec_qc_trees.npz") as data:
        model = SVC(kernel=Normalized(SubsetTree(0.4)), C=10).fit(data["X"], data["y"])
        return model.score(data["X_test"], data["y_test"])


def text(folder: Path | None) -> None:
    if folder is None:
        return
    measure.print_header("Set", "Kernel", "Accuracy", "Peak memory and time")
    with np.load(folder / "promoters_strings.npz") as data:
        model, folds = (
            SVC(kernel=Normalized(Spectrum(5)), C=10),
            StratifiedKFold(5, shuffle=True, random_state=0),
        )
        score = cross_val_score(model, data["X"], data["y"], cv=folds).mean()
    measure.print_row("promoters_strings", "Spectrum(5)", f"{score:.1%}", "")
    score, cost = measure.in_new_process(tree_accuracy, folder)
    measure.print_row("trec_qc_trees", "SubsetTree(0.4)", f"{score:.1%}", cost)


def clusters(folder: Path | None) -> None:
    measure.print_header("10,000 rows", "Estimator", "Adjusted Rand index", "First call", "Warm")
    rings = make_circles(10_000, noise=0.05, factor=0.3, random_state=0)
    moons = make_moons(10_000, noise=0.05, random_state=0)
    for name, (X, y), model in [
        ("Rings", rings, SupportVectorClustering()),
        ("Moons", moons, SupportVectorClustering()),
        ("Rings", rings, KernelKMeans(2, gamma=5, random_state=0)),
    ]:
        times = measure.fit_seconds(model, X, y), measure.median_seconds(model, X, y)
        index = adjusted_rand_score(y, model.labels_)
        measure.print_row(name, repr(model), f"{index:.4f}", *(f"{t:.1f} s" for t in times))


def pca(folder: Path | None) -> None:
    X, y = make_classification(10_000, 20, n_informative=10, random_state=0)
    ours = KernelPCA(10, kernel="rbf")
    first, warm = measure.fit_seconds(ours, X, y), measure.median_seconds(ours, X, y)
    measure.print_header("10 components of 10,000 × 20", "Time", "Largest difference in a score")
    measure.print_row("jaxsvm", f"{warm:.1f} s warm, {first:.1f} s at first", "")
    for solver in "auto", "arpack":
        peer = decomposition.KernelPCA(10, kernel="rbf", eigen_solver=solver)
        seconds = measure.median_seconds(peer, X, y)
        difference = abs(abs(ours.transform(X[:500])) - abs(peer.transform(X[:500]))).max()
        cells = f"{seconds:.1f} s ({seconds / warm:.1f} ×)", f"{difference:.0e}"
        measure.print_row(f"scikit-learn, {solver}", *cells)


def cca(folder: Path | None) -> None:
    measure.print_header("Estimator", "Correlation on new rows")
    for model in KernelCCA(1), CCA(1):
        found = correlation(model.fit(*linked_views(500, 0)), *linked_views(500, 1))
        measure.print_row(type(model).__name__, f"{found:.3f}")


def ica(folder: Path | None) -> None:
    measure.print_header("Mean Amari error of 20 mixtures", "KernelICA", "FastICA")
    for n, m in (250, 2), (1000, 4), (2000, 8):
        cells = []
        for model in (
            KernelICA(random_state=0),
            decomposition.FastICA(max_iter=2000, random_state=0),
        ):
            errors, times = [], []
            for X, mixing in (mixture(n, m, seed) for seed in range(20)):
                times.append(measure.fit_seconds(model, X, None))
                errors.append(amari(model.components_ @ mixing))
            cells.append(f"{np.mean(errors):.4f} in {np.median(times):.2g} s")
        measure.print_row(f"{m} sources, {n:,} rows", *cells)


def main() -> None:
    parts: dict[str, Callable[..., None]] = {f.__name__: f for f in (text, clusters, pca, cca, ica)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    measure.print_machine()
    for name in arguments.only:
        parts[name](arguments.data)


if __name__ == "__main__":
    main()
