"""Time every feature on generated data beside its peers, and list the worst ratios first.

python experiments/wide.py [--rows 150 1700 9000] [--only PATTERN]

All times are warm. PATTERN is a regular expression for the names in the first column.
"""

import argparse
import re
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import jax
import joblib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import sparse
from sklearn import decomposition, svm
from sklearn.inspection import DecisionBoundaryDisplay
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import normalize

import jaxsvm
from jaxsvm import kernels, plot

import measure

Work = Callable[[], object]

NOTICED = 0.005  # The seconds below which a peer's time does not count in the summary.
GAMMA = 1 / 14  # For the 14 features of the dense rows.


class Case(NamedTuple):
    estimator: str
    data: str
    options: dict[str, Any] = {}  # noqa: RUF012
    most_rows: int = 10**9


CASES = [
    *(Case(name, "2 classes") for name in ("SVC", "NuSVC")),
    *(Case(name, "7 classes") for name in ("SVC", "NuSVC")),
    *(Case("SVC", data) for data in ("200 classes", "300 features", "sparse", "one-hot table")),
    *(Case("SVC", "2 classes", dict(kernel=name)) for name in ("linear", "poly")),
    Case("SVC", "7 classes", dict(kernel="linear"), 5000),
    Case("SVC", "7 classes", dict(kernel="precomputed"), 5000),
    Case("SVC", "2 classes", dict(C=100), 5000),
    *(Case("SVC", f"{k} classes", dict(probability=True), 5000) for k in (2, 7, 200)),
    *(Case(name, "targets") for name in ("SVR", "NuSVR", "QuantileSVR")),
    Case("SVR", "targets", dict(kernel="linear"), 5000),
    *(Case(name, "2 classes", dict(nu=0.1)) for name in ("OneClassSVM", "SVDD")),
    *(Case("LinearSVC", data) for data in ("2 classes", "7 classes", "300 features", "sparse")),
    *(Case("LinearSVC", data, dict(loss="hinge")) for data in ("7 classes", "sparse")),
    Case("LinearSVC", "sparse", dict(penalty="l1")),
    Case("LinearSVC", "200 classes", most_rows=5000),
    Case("LinearSVR", "targets"),
    *(Case(name, "2 classes") for name in ("PrimalSVC", "LocalSVC")),
    *(Case(name, "targets") for name in ("PrimalSVR", "LocalSVR")),
    Case("AutoSVC", "2 classes", most_rows=1000),
    Case("AutoSVR", "targets", most_rows=1000),
    Case("KernelPCA", "7 classes", dict(n_components=5, kernel="rbf"), 5000),
    *(
        Case(name, "7 classes", most_rows=5000)
        for name in ("KernelKMeans", "SupportVectorClustering")
    ),
]


def generated(kind: str, n: int) -> tuple[Any, np.ndarray]:
    """Make 2n rows: noisy clusters, a noisy smooth target, categories, or Zipf's words."""
    random = np.random.default_rng(0)
    k = int(kind.split()[0]) if "classes" in kind else 2
    y = random.permutation(np.arange(n) % min(k, n // 2))
    y = np.r_[y, y]
    if kind == "sparse":
        words = (random.zipf(1.2, (2 * n, 60)) * (1 + y[:, None] * (np.arange(60) < 6))) % 20_000
        places = np.arange(2 * n).repeat(60), words.ravel()
        return normalize(sparse.csr_matrix((np.ones(words.size), places), (2 * n, 20_000))), y
    if kind == "one-hot table":
        levels = random.geometric(0.3 + 0.1 * y[:, None], (2 * n, 20)).clip(max=10)
        return pd.get_dummies(pd.DataFrame(levels).astype(str)), y
    width = 300 if kind == "300 features" else 14
    X = random.normal(size=(2 * n, width))
    if kind == "targets":
        return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.3 * random.normal(size=2 * n)
    return X + 2 * random.normal(size=(k, width))[y] / width**0.5, y


def peers_of(case: Case) -> list[Any]:
    """List scikit-learn's model for the case, and then oneDAL's. An RBF ball is a one-class SVM."""
    name = "OneClassSVM" if case.estimator == "SVDD" else case.estimator
    kinds = [getattr(decomposition, name, None)]
    if hasattr(svm, name):
        kinds = [kind for kind, _ in measure.peers(name).values()]
    # oneDAL leaves these options to scikit-learn, and would fit 200 classes for minutes.
    left = "probability" in case.options or case.options.get("kernel") == "precomputed"
    plain = not left and case.data != "200 classes"
    return [kind(**case.options) for kind in kinds[: 1 + plain] if kind]


def of_estimator(case: Case, n: int) -> Iterator[tuple[str, Work, list[Work]]]:
    X, y = generated(case.data, n)
    if case.options.get("kernel") == "precomputed":
        X = rbf_kernel(X, X[:n])
    models = getattr(jaxsvm, case.estimator)(**case.options), *peers_of(case)
    forms = list(zip(models, (X, X, X.astype(np.float32)), strict=False))
    ours, *theirs = (partial(model.fit, rows[:n], y[:n]) for model, rows in forms)
    yield "fit", ours, theirs
    names = "predict_proba" if case.options.get("probability") else "predict", "transform"
    method = next(name for name in names if hasattr(models[0], name))
    for name, new in (method, slice(n, None)), ("one row", slice(n, n + 1)):
        ours, *theirs = (partial(getattr(model, method), rows[new]) for model, rows in forms)
        yield name, ours, theirs


def of_function(name: str, n: int) -> Iterator[tuple[str, Work, list[Work]]]:
    """Time a function under `jit`, beside the fit of scikit-learn's estimator for it."""
    data, peer, options = FUNCTIONS[name]
    X, y = generated(data, n)
    targets = () if isinstance(peer, svm.OneClassSVM) else (y[:n],)

    def values(gamma: float) -> jax.Array:
        if name == "fit_primal":
            return jaxsvm.fit_primal(X[:n], *targets, C=gamma)(X[n : n + 100]).sum()
        fit = getattr(jaxsvm, name.split(",")[0])
        return fit(kernels.RBF(gamma), X[:n], *targets, **options)(X[n : n + 100]).sum()

    yield (
        "fit",
        partial(jax.jit(values), GAMMA),
        [partial(peer.fit, X[:n], *targets)] if peer else [],
    )
    yield "gradient", partial(jax.jit(jax.grad(values)), GAMMA), []


FUNCTIONS: dict[str, tuple[str, Any, dict[str, Any]]] = dict(
    fit_svc=("2 classes", svm.SVC(gamma=GAMMA), {}),
    fit_nu_svc=("2 classes", svm.NuSVC(gamma=GAMMA), {}),
    fit_svr=("targets", svm.SVR(gamma=GAMMA), {}),
    fit_nu_svr=("targets", svm.NuSVR(gamma=GAMMA), {}),
    fit_quantile=("targets", None, {}),
    fit_one_class=("2 classes", svm.OneClassSVM(gamma=GAMMA), {}),
    fit_svdd=("2 classes", svm.OneClassSVM(gamma=GAMMA), {}),
    fit_primal=("2 classes", None, {}),
) | {
    "fit_multiclass, ovr": ("7 classes", OneVsRestClassifier(svm.SVC(gamma=GAMMA)), {}),
    "fit_multiclass, ovo": ("7 classes", svm.SVC(gamma=GAMMA), dict(strategy="ovo")),
}


def of_files_and_plots(n: int) -> Iterator[tuple[str, Work, list[Work]]]:
    X, y = generated("2 classes", n)
    X, y = X[:n, :2], y[:n]
    ours, theirs = jaxsvm.SVC().fit(X, y), svm.SVC().fit(X, y)
    with tempfile.TemporaryDirectory() as folder:
        a, b = Path(folder, "a"), Path(folder, "b")
        yield "save", partial(jaxsvm.save, ours, a), [partial(joblib.dump, theirs, b)]
        yield "load", partial(jaxsvm.load, a), [partial(joblib.load, b)]
    draw = partial(DecisionBoundaryDisplay.from_estimator, theirs, X, grid_resolution=200)
    yield (
        "plot.boundary",
        lambda: plot.boundary(ours, X, y, ax=Figure().add_subplot()),
        [lambda: draw(ax=Figure().add_subplot())],
    )


def groups(n: int) -> Iterator[tuple[str, Iterator[tuple[str, Work, list[Work]]]]]:
    for case in CASES:
        if n <= case.most_rows:
            options = (f"{name}={value}" for name, value in case.options.items())
            yield ", ".join([case.estimator, case.data, *options]), of_estimator(case, n)
    for name in FUNCTIONS:
        yield name, of_function(name, n)
    yield "Files and plots", of_files_and_plots(n)


def warm_seconds(work: Work) -> float:
    """Give the median of the runs after the first, which go on for a tenth of a second."""
    if (first := measure.seconds(work)) > 10:
        return first
    times = [measure.seconds(work)]
    while sum(times) < 0.1:
        times.append(measure.seconds(work))
    return statistics.median(times)


class Row(NamedTuple):
    name: str
    work: str
    n: int
    seconds: float
    peers: list[float]  # The seconds of scikit-learn, and then of oneDAL, if they do this work.

    @property
    def ratios(self) -> list[float]:
        return [peer / self.seconds for peer in self.peers]

    @property
    def is_noticed(self) -> bool:
        return bool(self.peers) and self.peers[0] > NOTICED


def summarise(title: str, rows: list[Row], key: Callable[[Row], str]) -> None:
    """Print the geometric mean and the worst of each group's ratios to each peer."""
    measure.print_header(title, "scikit-learn", "oneDAL")
    for name in dict.fromkeys(map(key, rows)):
        ratios = zip_longest(*(row.ratios for row in rows if key(row) == name))
        by_peer = [[ratio for ratio in of_peer if ratio] for of_peer in ratios]
        cells = (f"{statistics.geometric_mean(own):.1f} ({min(own):.2f})" for own in by_peer)
        measure.print_row(name, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=(150, 1700, 9000))
    parser.add_argument("--only", default="", metavar="PATTERN")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # liblinear stops early, and the peers deprecate options.
    measure.print_machine()
    rows = [
        Row(name, work, n, warm_seconds(ours), [*map(warm_seconds, theirs)])
        for n in arguments.rows
        for name, works in groups(n)
        if re.search(arguments.only, name)
        for work, ours, theirs in works
    ]
    measure.print_header("Feature", "Work", "Rows", "Time", "scikit-learn", "oneDAL")
    for row in sorted(rows, key=lambda row: (not row.is_noticed, row.ratios)):
        peers = (f"{1000 * peer:.1f} ms ({peer / row.seconds:.2f} ×)" for peer in row.peers)
        measure.print_row(*row[:2], f"{row.n:,}", f"{1000 * row.seconds:.1f} ms", *peers)
    noticed = [row for row in rows if row.is_noticed]
    summarise("Where scikit-learn takes over 5 ms", noticed, lambda row: row.name.split(",")[0])
    kernel_svms = [row for row in rows if row.peers and re.match("(Nu)?SV|OneClass", row.name)]
    summarise("All kernel SVMs", kernel_svms, lambda row: f"{row.work}, {row.n:,} rows")


if __name__ == "__main__":
    main()
