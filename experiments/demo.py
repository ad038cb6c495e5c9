"""Tune C and gamma by gradient on handwritten digits, and draw the descent.

python experiments/demo.py [PICTURE]
"""

import argparse
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from jaxsvm import SVC, GradientSearchCV


def draw(history: list[dict[str, Any]], best: int) -> Figure:
    C, gamma, loss = (np.array([row[key] for row in history]) for key in ("C", "gamma", "loss"))
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    path, curve = figure.subplots(1, 2)
    for axes, x, y in (path, C, gamma), (curve, 1 + np.arange(len(loss)), loss):
        axes.plot(x, y, ".-", color="#0072B2")
        axes.plot(x[0], y[0], "s", color="black", label="first")
        axes.plot(x[best], y[best], "*", color="#D55E00", markersize=15, label="chosen")
    path.set(xscale="log", yscale="log", xlabel="C", ylabel="gamma", title="Path of the search")
    curve.set(xlabel="Evaluation", ylabel="Smoothed hinge", title="Cross-validated loss")
    curve.xaxis.set_major_locator(MaxNLocator(integer=True))
    curve.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="descent.png")
    picture = parser.parse_args().picture

    X, digit = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, digit % 2, test_size=0.5, random_state=0)
    print(f"Odd or even? {len(X)} handwritten digits to train on. The first step compiles.")
    search = GradientSearchCV(SVC(), verbose=1).fit(X, y)
    chosen = ", ".join(f"{name} = {value:.3g}" for name, value in search.best_params_.items())
    print(f"Default test accuracy: {SVC().fit(X, y).score(X_test, y_test):.2%}")
    print(f"Tuned test accuracy:   {search.score(X_test, y_test):.2%} ({chosen})")
    print(f"Evaluations:           {search.n_evaluations_}")
    draw(search.history_, search.best_index_).savefig(picture, dpi=110)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main()
