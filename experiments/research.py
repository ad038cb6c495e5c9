"""Graphs, time series, influence, the primal trainer's losses and a search over a network.

python experiments/research.py --data DIR [--only graphs series influence primal network]

DIR has graphs/NCI1 in the TU format, and italy_power_demand.npz, gun_point.npz and magic.npz.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.preprocessing import scale

from jaxsvm import SVC, GradientSearchCV, PrimalSVC, fit_primal, fit_svc, kernels, tuning

import measure


def read_graphs(folder: Path) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray]:
    def read(name: str) -> np.ndarray:
        return np.loadtxt(next(folder.glob(f"*_{name}.txt*")), int, delimiter=",")

    edges, owners, labels = read("A") - 1, read("graph_indicator") - 1, read("node_labels")
    firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    edges = edges[edges[:, 0].argsort()]
    parts = np.split(edges, edges[:, 0].searchsorted(firsts[1:])), np.split(labels, firsts[1:])
    found = [(own - first, names) for first, own, names in zip(firsts, *parts, strict=True)]
    return found, read("graph_labels")


def graphs(folder: Path) -> None:
    """Ten shuffled folds. Each chooses C on its own training rows."""
    X, y = read_graphs(folder / "graphs/NCI1")
    kernel = kernels.Normalized(kernels.WeisfeilerLehman())
    seconds = measure.median_seconds(SVC(kernel=kernel), X, y)
    search = GridSearchCV(SVC(kernel="precomputed"), dict(C=[1, 10, 100, 1000]), cv=3)
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    scores = cross_val_score(search, np.asarray(kernel(X), float), y, cv=folds)
    print(
        f"NCI1: {scores.mean():.1%} ± {scores.std():.1%}; a fit to all graphs takes {seconds:.1f} s"
    )


def series(folder: Path) -> None:
    measure.print_header("Set", "Default", "Learned", "Sigma: default, learned", "Search")
    for name in "italy_power_demand", "gun_point":
        data, model = np.load(folder / f"{name}.npz"), SVC(kernel=kernels.GlobalAlignment())
        seconds = measure.fit_seconds(search := GradientSearchCV(model), data["X"], data["y"])
        both = model.fit(data["X"], data["y"]), search.best_estimator_
        scores = (f"{one.score(data['X_test'], data['y_test']):.1%}" for one in both)
        sigmas = ", ".join(f"{one.kernel_.sigma:.2f}" for one in both)
        measure.print_row(name, *scores, sigmas, f"{seconds:.0f} s")


def magic(folder: Path, n: int, seed: int = 0) -> tuple[np.ndarray, ...]:
    data = np.load(folder / "magic.npz")
    order = np.random.default_rng(seed).permutation(len(data["y"]))
    X, y = scale(data["X"].astype(float))[order], data["y"][order] == data["y"][0]
    return X[:n], y[:n], X[-5000:], y[-5000:]


def influence(folder: Path) -> None:
    """The changes at 100 new rows, beside those of 300 refits."""
    X, y, new, _ = jax.device_put(magic(folder, 300))
    new = new[:100]
    measure.print_header("C", "Correlation", "That of the gradient in the weights", "Time")
    for C in 1, 10:
        fit = partial(fit_svc, kernels.RBF(0.1), X, y, C=C)
        machine = fit()
        real = np.transpose([fit(sample_weight=1 - out)(new) - machine(new) for out in np.eye(300)])
        slopes = jax.jacfwd(lambda weights, fit=fit: fit(sample_weight=weights)(new))(np.ones(300))
        estimate = partial(tuning.influence, machine, new)
        found = (np.corrcoef(real.ravel(), one.ravel())[0, 1] for one in (estimate(), -slopes))
        cost = measure.median(estimate) / measure.median(fit)
        measure.print_row(str(C), *(f"{value:.2f}" for value in found), f"{cost:.1f} fits")


def primal(folder: Path) -> None:
    measure.print_header("Rows", "Logistic: PrimalSVC", "fit_primal", "The hinge's derivative in C")
    for n in 300, 10_000:
        X, y, new, labels = magic(folder, n)
        expected = LogisticRegression(tol=1e-10).fit(X, y).decision_function(new)
        models = PrimalSVC(loss="logistic").fit(X, y), fit_primal(X, y, loss="logistic")
        errors = (f"{abs(one.decision_function(new) - expected).max():.4f}" for one in models)

        def loss(C: float, fit: Any, new: Any = new, labels: Any = labels) -> jax.Array:
            return jnp.logaddexp(0, -(2.0 * labels - 1) * fit(C=C)(new)).mean()

        fits = partial(fit_primal, X, y), partial(fit_svc, kernels.Linear(), X, y)
        ours, exact = (jax.grad(loss)(0.1, fit) for fit in fits)
        measure.print_row(f"{n:,}", *errors, f"{ours / exact:.3f} times fit_svc's")


def _layers(weights: list[np.ndarray], row: jax.Array) -> jax.Array:
    return jnp.tanh(row @ weights[0] + weights[1]) @ weights[2]


def network(folder: Path) -> None:
    """A network of 10, 32 and 8 units under an RBF kernel, on 600 rows of magic."""
    measure.print_header("Seed", "Reported", "Test", "Tuned RBF's test", "Search")
    for seed in range(4):
        (X, y, *test), normal = magic(folder, 600, seed), np.random.default_rng(seed).normal
        weights = [
            normal(size=(10, 32)) / 10**0.5,
            normal(size=32) / 10,
            normal(size=(32, 8)) / 32**0.5,
        ]
        search = GradientSearchCV(SVC(kernel=kernels.Transformed(kernels.RBF(), _layers, weights)))
        seconds, plain = measure.fit_seconds(search, X, y), GradientSearchCV(SVC()).fit(X, y)
        scores = search.best_score_, search.score(*test), plain.score(*test)
        measure.print_row(str(seed), *(f"{score:.3f}" for score in scores), f"{seconds:.0f} s")


def main() -> None:
    parts = {f.__name__: f for f in (graphs, series, influence, primal, network)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    measure.print_machine()
    for name in options.only:
        parts[name](options.data)


if __name__ == "__main__":
    main()
