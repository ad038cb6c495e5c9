"""Work that is not one large fit, beside scikit-learn: many small fits, a path, and text.

python experiments/workloads.py [--data DIR] [--only NAME ...]
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
from scipy import sparse
from sklearn import svm
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer

import jaxsvm

import measure
import suite

Race = tuple[str, Callable[[], object], Callable[[], object]]  # the work, ours, scikit-learn's


def small() -> Iterator[Race]:
    """Noisy rings in 8 features, each problem with its own rows."""
    fit = jax.jit(jax.vmap(partial(jaxsvm.fit_svc, jaxsvm.kernels.RBF(0.125), C=10)))

    def loop(X: np.ndarray, y: np.ndarray) -> list[svm.SVC]:
        return [svm.SVC(C=10, gamma=0.125).fit(*problem) for problem in zip(X, y, strict=True)]

    random = np.random.default_rng(0)
    for problems, rows in (1000, 64), (200, 256):
        X = random.normal(size=(problems, rows, 8))
        y = np.sign((X[..., :4] ** 2).sum(-1) + random.normal(size=X.shape[:2]) - 3.4)
        yield f"{problems:,} fits of {rows} rows", partial(fit, X, y), partial(loop, X, y)


def path(folder: Path) -> Iterator[Race]:
    for case, X, y in suite.public(folder, "magic"):
        options = dict(gamma=case.gamma, cache_size=2000)
        ours, peer = partial(jaxsvm.SVC, warm_start=True, **options), partial(svm.SVC, **options)
        yield "20 values of C on magic", partial(_sweep, ours, X, y), partial(_sweep, peer, X, y)


def _sweep(make: Callable[[], svm.SVC], X: np.ndarray, y: np.ndarray) -> None:
    model = make()
    for C in np.geomspace(0.1, 100, 20):
        model.set_params(C=C).fit(X, y)


def documents(rows: int, words: int = 100_000, topics: int = 20) -> tuple[sparse.csr_matrix, ...]:
    """TF-IDF of Zipf's law. A fifth of a document's words come from its topic's own ranking."""
    random = np.random.default_rng(0)
    y, lengths = random.integers(topics, size=rows), random.lognormal(4.7, 0.5, rows).astype(int)
    row, zipf = np.repeat(np.arange(rows), lengths), 1 / np.arange(1, words + 1)
    rank = random.choice(words, len(row), p=zipf / zipf.sum())
    rankings = random.permuted(np.tile(np.arange(words), (topics, 1)), axis=1)
    word = np.where(random.random(len(row)) < 0.2, rankings[y[row], rank], rank)
    counts = sparse.csr_matrix((np.ones(len(row)), (row, word)), (rows, words))
    return TfidfTransformer().fit_transform(counts), y


def _corpora(
    folder: Path,
) -> Iterator[tuple[str, sparse.csr_matrix, np.ndarray, sparse.csr_matrix]]:
    if (file := folder / "trec_qc_trees.npz").exists():
        with np.load(file) as arrays:
            words = TfidfVectorizer()
            X = words.fit_transform(arrays["text"])
            yield "TREC", X, arrays["y"], words.transform(arrays["text_test"])
    X, y = documents(8_000)
    yield "Generated", X[:6_000], y[:6_000], X[6_000:]


def text(folder: Path) -> Iterator[Race]:
    for name, X, classes, X_test in _corpora(folder):
        halves = np.unique(classes, return_inverse=True)[1] % 2
        for kernel, y in ("linear", classes), ("rbf", classes), ("rbf", halves):
            work = f"{name}, {len(set(y))} classes, `SVC` {kernel}"
            models = [package.SVC(kernel=kernel, cache_size=2000) for package in (jaxsvm, svm)]
            yield f"{work}: fit", *(partial(model.fit, X, y) for model in models)
            if kernel == "linear":
                yield f"{work}: predict", *(partial(model.predict, X_test) for model in models)


def linear_text(folder: Path) -> Iterator[Race]:
    for name, X, y, _ in _corpora(folder):
        for penalty in "l2", "l1":
            models = [package.LinearSVC(penalty) for package in (jaxsvm, svm)]
            work = f"{name}, `LinearSVC` {penalty}"
            yield work, *(partial(model.fit, X, y) for model in models)
            ours, theirs = (_objective(model, X, y) for model in models)
            measure.print_row(f"{work}: objective", "", f"{ours:.4f}", f"{theirs:.4f}")


def _objective(model: svm.LinearSVC, X: sparse.csr_matrix, y: np.ndarray) -> float:
    """Of all classes against the rest, without liblinear's penalty on the intercept."""
    margins = np.where(y[:, None] == model.classes_, 1, -1) * model.decision_function(X)
    penalty = abs(model.coef_) if model.penalty == "l1" else model.coef_**2 / 2
    return penalty.sum() + ((1 - margins).clip(min=0) ** 2).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(), help="the folder that holds the sets")
    names = "small", "path", "text", "linear_text"
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    workloads = {work.__name__: partial(work, arguments.data) for work in (path, text, linear_text)}
    workloads |= dict(small=small)
    measure.print_machine()
    measure.print_header("Work", "First call", "Warm", "scikit-learn")
    for name in arguments.only:
        for work, ours, peer in workloads[name]():
            first, warm, theirs = measure.seconds(ours), *map(measure.median, (ours, peer))
            cells = f"{first:.3g} s", f"{warm:.3g} s", f"{theirs:.3g} s ({theirs / warm:.2g} ×)"
            measure.print_row(work, *cells)


if __name__ == "__main__":
    main()
