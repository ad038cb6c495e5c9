"""Tune C and gamma by gradient on handwritten digits, and draw the descent.

python experiments/demo.py [PICTURE]
"""

import argparse

from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from jaxsvm import SVC, GradientSearchCV, plot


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
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    plot.surface(search, X, y, resolution=6, ax=left)
    plot.convergence(search, ax=right)
    figure.savefig(picture, dpi=110)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main()
