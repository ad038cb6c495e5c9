"""Warm fits of 100 to 5,000 rows through `fit`, as speed over scikit-learn's.

python experiments/small_fits.py --data DIR [--C 1] [--only NAME ...] [--rows N ...]
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import svm
from sklearn.preprocessing import StandardScaler

import jaxsvm

from measure import fit_seconds, print_header, print_machine, print_row

SETS = {
    **dict.fromkeys(("magic", "spambase", "a9a", "ijcnn1", "letter", "pendigits", "usps"), "SVC"),
    **dict.fromkeys(("cadata", "kin8nm"), "SVR"),
}
ROWS = 100, 300, 1000, 2000, 3000, 5000


def seconds(model: Any, X: np.ndarray, y: np.ndarray) -> float:
    """Give the median time of at least five fits after the first, and of a third of a second."""
    times: list[float] = []
    model.fit(X, y)
    while len(times) < 5 or sum(times) < 1 / 3:
        times.append(fit_seconds(model, X, y))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--C", type=float, default=1)
    parser.add_argument("--only", nargs="+", default=SETS)
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    arguments = parser.parse_args()
    print_machine()
    print_header("Set", *(f"{n:,} rows" for n in arguments.rows))
    ratios = []
    for name in arguments.only:
        with np.load(arguments.data / f"{name}.npz") as arrays:
            X, y = StandardScaler().fit_transform(arrays["X"].astype(float)), arrays["y"]
        y = (y - y.mean()) / y.std() if SETS[name] == "SVR" else y
        order = np.random.default_rng(0).permutation(len(y))
        models = [getattr(library, SETS[name])(C=arguments.C) for library in (jaxsvm, svm)]
        times = [[seconds(m, X[order[:n]], y[order[:n]]) for m in models] for n in arguments.rows]
        ratios.append([theirs / ours for ours, theirs in times])
        print_row(
            name, *(f"{1000 * ours:.1f} ms ({theirs / ours:.1f} ×)" for ours, theirs in times)
        )
    print_row("Geometric mean", *(f"{mean:.2f} ×" for mean in np.exp(np.log(ratios).mean(0))))


if __name__ == "__main__":
    main()
