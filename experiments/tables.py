"""`AutoSVC` and `AutoSVR` on tables of numbers, beside boosted trees at their defaults.

python experiments/tables.py --data DIR [--only NAME ...] [--beside catboost unlearned grid]
"""

import argparse
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

import numpy as np
from sklearn import ensemble, svm
from sklearn.preprocessing import scale

from jaxsvm import AutoSVC, AutoSVR
from jaxsvm.tuning import table as kernel

from measure import fit_seconds, grid_seconds, print_header, print_machine, print_row

# The method was developed on the first six sets.
SETS = "spambase", "splice_scaled", "svmguide3", "letter", "cadata", "a9a"
SETS += "magic", "svmguide1", "ijcnn1", "cpusmall", "kin8nm"
REGRESSIONS = "cadata", "cpusmall", "kin8nm"


def split(folder: Path, name: str, seed: int) -> tuple[np.ndarray, ...]:
    """Up to 2,000 raw rows to train on and 4,000 to test. Targets are standardised."""
    with np.load(folder / f"{name}.npz") as arrays:
        X, y = (np.concatenate([arrays[k] for k in (a, f"{a}_test") if k in arrays]) for a in "Xy")
    order, n = np.random.default_rng(seed).permutation(len(y)), min(2000, 3 * len(y) // 4)
    train, test = order[:n], order[n : n + 4000]
    if name in REGRESSIONS:
        y = (y.astype(float) - y[train].mean()) / y[train].std()
    return X[train].astype(float), y[train], X[test].astype(float), y[test]


def rival(name: str, regression: bool) -> Any:
    if name == "trees":
        return getattr(
            ensemble, f"HistGradientBoosting{'Regressor' if regression else 'Classifier'}"
        )(random_state=0)
    if name == "catboost":
        import catboost

        kind = catboost.CatBoostRegressor if regression else catboost.CatBoostClassifier
        return kind(verbose=0, allow_writing_files=False)
    return AutoSVR() if regression else AutoSVC()


def measured(name: str, regression: bool, *parts: np.ndarray) -> tuple[float, float]:
    """The test error rate or root mean squared error, and the seconds to fit."""
    (X, y, X_test, y_test), model = parts, rival(name, regression)
    if name == "grid":
        # It has no error here, and a time of 100 s is a lower bound.
        return np.nan, grid_seconds(svm.SVR() if regression else svm.SVC(), scale(X), y, 20)[0]
    with patch.object(kernel, "STEPS", 0 if name == "unlearned" else kernel.STEPS):
        seconds = fit_seconds(model, X, y)
    found = model.predict(X_test).ravel()
    return np.mean((found - y_test) ** 2) ** 0.5 if regression else np.mean(
        found != y_test
    ), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=SETS)
    parser.add_argument(
        "--beside", nargs="+", choices=("catboost", "unlearned", "grid"), default=()
    )
    parser.add_argument("--seed", type=int, default=0, help="of the split")
    arguments = parser.parse_args()
    print_machine()
    print_header("Set", *(names := ["auto", "trees", *arguments.beside]))
    table = []
    for name in arguments.only:
        parts = split(arguments.data, name, arguments.seed)
        table.append([measured(one, name in REGRESSIONS, *parts) for one in names])
        print_row(name, *(f"{error:.4f} in {seconds:.1f} s" for error, seconds in table[-1]))
    errors, seconds = np.transpose(table)
    print_row("Error over the trees'", *(f"{geometric_mean(e / errors[1]):.3f}" for e in errors))
    print_row("Sets better than the trees", *(str((e < errors[1]).sum()) for e in errors))
    print_row("Time over auto's", *(f"{geometric_mean(s / seconds[0]):.2f}" for s in seconds))


if __name__ == "__main__":
    main()
