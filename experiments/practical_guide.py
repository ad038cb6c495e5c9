"""Reproduce the accuracies of Hsu, Chang and Lin's practical guide.

    python experiments/practical_guide.py --data DIR

DIR holds the LIBSVM text files svmguide1, svmguide1.t, svmguide3 and svmguide3.t.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from jaxsvm import SVC

import suite

# The guide's tuned parameters, and its accuracies: raw, scaled, and scaled and tuned.
GUIDE = {
    "svmguide1": (dict(C=2, gamma=2), (66.925, 96.15, 96.875)),
    "svmguide3": (dict(C=128, gamma=0.125), (2.439, 12.1951, 87.8049)),
}


def split(folder: Path, name: str) -> tuple[np.ndarray, ...]:
    """Training and test parts, without the columns that are 0 throughout training."""
    (X, y), (X_test, y_test) = suite.read(folder, name), suite.read(folder, f"{name}.t")
    used = np.flatnonzero(X.any(0))
    return X[:, used], y, X_test[:, used], y_test


def reproduce(folder: Path) -> None:
    for name, (tuned, published) in GUIDE.items():
        X, y, X_test, y_test = split(folder, name)
        models = {
            "raw": SVC(gamma="auto"),
            "scaled": make_pipeline(MinMaxScaler((-1, 1)), SVC(gamma="auto")),
            "scaled and tuned": make_pipeline(MinMaxScaler((-1, 1)), SVC(**tuned)),
        }
        for (label, model), expected in zip(models.items(), published, strict=True):
            accuracy = 100 * model.fit(X, y).score(X_test, y_test)
            print(f"{name}, {label}: {accuracy:.4f}% (the guide: {expected}%)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    reproduce(parser.parse_args().data)
