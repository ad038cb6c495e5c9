"""G. Betancourt's experiment in "Las máquinas de soporte vectorial (SVMs)", on our own spirals.

    python experiments/two_spirals.py [PICTURE]

An RBF machine with σ = 1 is fitted to 200 points at three values of C, and with the hard margin.
The paper's points are not published. Each of its fits took under a second.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

from jaxsvm import SVC, datasets, kernels, plot

import measure

CS = {"C = 100": 1e2, "C = 1,000": 1e3, "C = 10,000": 1e4, "C = ∞": np.inf}


def print_fits(models: dict[str, SVC], X: np.ndarray, y: np.ndarray) -> None:
    """Fit each model. The first fit of all compiles the solver."""
    columns = "Training accuracy", "Support vectors", "Bounded", "Margin", "First call", "Warm"
    measure.print_header("Fit", *columns)
    for name, model in models.items():
        times = measure.fit_seconds(model, X, y), measure.median_seconds(model, X, y)
        counts = f"{model.score(X, y):.1%}", str(len(model.support_)), str(model.bounded_.sum())
        measure.print_row(name, *counts, f"{model.margin_:.4f}", *(f"{t:.3f} s" for t in times))


def print_coefficients(models: dict[str, SVC], X: np.ndarray) -> None:
    """The signed coefficients of every row that is a support vector of some model."""
    table = np.transpose([model.machine_.dual_coef for model in models.values()])
    measure.print_header("x1", "x2", *models)
    for row in np.flatnonzero(table.any(1)):
        measure.print_row(*(f"{value:.4f}" if value else "" for value in (*X[row], *table[row])))
    measure.print_row("intercept", "", *(f"{m.intercept_[0]:.4f}" for m in models.values()))


def draw(models: dict[str, SVC], X: np.ndarray, y: np.ndarray) -> Figure:
    figure = Figure(figsize=(12.4, 9.6), layout="compressed")
    *singles, together = figure.subplots(2, 2, subplot_kw={"aspect": "equal"}).flat
    for ax, (name, model) in zip(singles, models.items(), strict=False):
        plot.boundary(model, X, y, legend=ax is singles[1], ax=ax).set_title(name)
    plot.overlay(models, X, y, ax=together).set_title("Toward the hard margin")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="two_spirals.png")
    picture = parser.parse_args().picture

    X, y = datasets.make_two_spirals(200)
    models = {name: SVC(kernel=kernels.RBF.from_sigma(1.0), C=C) for name, C in CS.items()}
    print_fits(models, X, y)
    print_coefficients(models, X)
    draw(models, X, y).savefig(picture, dpi=90)
    print(f"\nSaved {picture}")


if __name__ == "__main__":
    main()
