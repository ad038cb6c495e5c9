"""The size of a stored SVM in each form, beside scikit-learn's pickle.

python experiments/compact_sizes.py --data DIR
"""

import argparse
import pickle
import tempfile
from pathlib import Path

import numpy as np
from sklearn import svm

import jaxsvm

import measure
import suite

CASES = (  # The set, the most rows to use, the estimator and its parameters.
    ("ripley", 100, "SVC", {}),
    ("heart_scale", None, "SVC", {}),
    ("svmguide1", None, "SVC", {}),
    ("svmguide1", None, "SVC", dict(kernel="linear", C=0.01)),
    ("pendigits", 200, "SVC", {}),
    ("usps", None, "SVC", dict(C=10, gamma=0.01)),
    ("kin8nm", 100, "SVR", {}),
    ("kin8nm", None, "SVR", {}),
    ("w8a", None, "SVC", dict(C=8, gamma=0.05)),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    folder = parser.parse_args().data
    forms = "All rows", "Pickle", "File", "Compact", "scikit-learn"
    measure.print_header("Set", "Rows", "Model", *forms, "Same outputs")
    for name, rows, kind, options in CASES:
        X, y, X_test, _ = suite.read_split(folder, name)
        chosen = np.sort(np.random.default_rng(0).permutation(len(y))[:rows])
        X, y = measure.sparse_if_quicker(X[chosen]), y[chosen]
        model, peer = (getattr(module, kind)(**options).fit(X, y) for module in (jaxsvm, svm))
        forms = jaxsvm.keep_rows(model), model, jaxsvm.compact(model), peer
        sizes = [len(pickle.dumps(form)) for form in forms]
        with tempfile.TemporaryDirectory() as temporary:
            jaxsvm.save(model, path := Path(temporary, "model.npz"))
            sizes.insert(2, path.stat().st_size)
            same = np.array_equal(model.predict(X_test), jaxsvm.load(path).predict(X_test))
        cells = (f"{size / 1e3:,.1f} kB" for size in sizes)
        measure.print_row(name, f"{len(y):,}", f"{kind}, {model.kernel}", *cells, str(same))


if __name__ == "__main__":
    main()
