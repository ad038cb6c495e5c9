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

    X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    print(f"How far does diabetes advance in a year? {len(X)} patients, {X.shape[1]} raw columns.")
    model = AutoSVR(verbose=1).fit(X, y)
    print(model.columns_)
    (prediction,), ((low, high),) = model.predict(X[:1]), model.predict_interval(X[:1])
    print(f"The first patient: {prediction:.0f}, and with 90% coverage {low:.0f} to {high:.0f}.")
    print("R² on held-out patients, in five folds:")
    for rival in SVR(), HistGradientBoostingRegressor(), AutoSVR():
        print(f"{cross_val_score(rival, X, y).mean():8.3f}  {rival}")
    print("docs/accuracy.md compares AutoSVC and AutoSVR with CatBoost on 14 raw tables.")
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    plot.convergence(model, ax=left)
    plot.relevances(model, ax=middle)
    plot.explanation(model, X, ax=right)
    figure.savefig(picture, dpi=90)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main()
