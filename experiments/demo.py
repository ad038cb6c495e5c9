"""Learn a kernel for a real table, compare it with boosted trees, and draw what was learned.

python experiments/demo.py [PICTURE]
"""

import argparse

from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import cross_val_score

from jaxsvm import SVR, AutoSVR, plot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="kernel.png")
    picture = parser.parse_args().picture

    patients = load_diabetes(scaled=False)
    X, y = patients.data, patients.target
    print(f"How far does diabetes advance in a year? {len(X)} patients, {X.shape[1]} raw columns.")
    model = AutoSVR(verbose=1).fit(X, y)
    print("R² on held-out patients, in five folds:")
    for rival in SVR(), HistGradientBoostingRegressor(), AutoSVR():
        print(f"{cross_val_score(rival, X, y).mean():8.3f}  {rival}")
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot.convergence(model, ax=left)
    plot.relevances(model, names=patients.feature_names, ax=right)
    figure.savefig(picture, dpi=90)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main()
