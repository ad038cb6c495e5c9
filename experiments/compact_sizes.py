"""The size of a pickled SVC, whole and compact, beside scikit-learn's.

python experiments/compact_sizes.py --data DIR
"""

import argparse
import pickle
from pathlib import Path

import numpy as np
from sklearn import svm

import jaxsvm

import measure
import suite

CASES = (
    ("usps", dict(C=10, gamma=0.01)),
    ("w8a", dict(C=8, gamma=0.05)),
    ("svmguide1", {}),
    ("svmguide1", dict(kernel="linear", C=0.01)),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    folder = parser.parse_args().data
    measure.print_header("Set", "Kernel", "Whole", "Compact", "scikit-learn", "Same outputs")
    for name, options in CASES:
        X, y, X_test, _ = suite.read_split(folder, name)
        X = measure.sparse_if_quicker(X)
        whole, peer = jaxsvm.SVC(**options).fit(X, y), svm.SVC(**options).fit(X, y)
        small = jaxsvm.compact(whole)
        sizes = (f"{len(pickle.dumps(model)) / 1e3:,.1f} kB" for model in (whole, small, peer))
        same = np.array_equal(whole.decision_function(X_test), small.decision_function(X_test))
        measure.print_row(name, whole.kernel, *sizes, str(same))


if __name__ == "__main__":
    main()
