"""The coverage of `QuantileSVR`'s intervals, and the time of a warm start on appended rows."""

import argparse
from copy import copy
from pathlib import Path

import numpy as np
from sklearn.preprocessing import StandardScaler

from jaxsvm import SVC, SVR, QuantileSVR

import measure
import suite

APPENDING = [
    ("magic", SVC(C=10, gamma=0.1)),
    ("magic", SVC()),
    ("spambase", SVC(C=10, gamma=0.01)),
    ("svmguide1", SVC(C=100)),
    ("ijcnn1", SVC(C=10)),
    ("pendigits", SVC(C=10)),
    ("kin8nm", SVR()),
    ("cadata", SVR(C=10)),
]


def coverage(folder: Path) -> None:
    X, y, X_test, y_test = suite.read_split(folder, "cadata")
    scaler = StandardScaler().fit(X)
    measure.print_header("cadata", "Held-out rows covered", "Mean width / std of y")
    for name, scaled, C in ("Raw", False, 1), ("Standardised", True, y.std()):
        rows, new = (scaler.transform(part) if scaled else part for part in (X, X_test))
        low, high = QuantileSVR(quantile=[0.05, 0.95], C=C).fit(rows, y).predict(new).T
        covered = np.mean((low <= y_test) & (y_test <= high))
        measure.print_row(name, f"{covered:.1%}", f"{np.mean(high - low) / y.std():.2f}")


def appending(folder: Path, name: str, cold: SVC | SVR) -> None:
    X, y, *_ = suite.read_split(folder, name)
    some = np.random.default_rng(0).permutation(len(y))[:3050]
    X, y = StandardScaler().fit_transform(X)[some], y[some]
    y = (y - y.mean()) / y.std() if isinstance(cold, SVR) else y
    earlier = copy(cold).set_params(warm_start=True).fit(X[:3000], y[:3000])
    times = [measure.median(lambda m=model: copy(m).fit(X, y)) for model in (cold, earlier)]
    measure.print_row(name, repr(cold), *(f"{t:.3f}" for t in times), f"{times[1] / times[0]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of public sets")
    data = parser.parse_args().data
    measure.print_machine()
    measure.print_header("50 rows after 3,000", "Model", "Cold, s", "Warm, s", "Ratio")
    for case in APPENDING:
        appending(data, *case)
    coverage(data)
