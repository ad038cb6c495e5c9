"""The largest difference from LIBSVM's outputs, for models read from its files and written to them.

python experiments/libsvm_files.py --data DIR [--rows N] [--only NAME ...]
"""

import argparse
import tempfile
import warnings
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
from libsvm import svm, svmutil
from scipy import sparse
from sklearn.exceptions import PositiveSpectrumWarning
from sklearn.preprocessing import MaxAbsScaler

from jaxsvm import SVC, SVR, NuSVC, NuSVR, OneClassSVM, read_libsvm, write_libsvm

import suite
from measure import print_header, print_machine, print_row

KINDS = SVC, NuSVC, OneClassSVM, SVR, NuSVR  # They are in the order of LIBSVM's option -s.
KERNELS = "linear", "poly", "rbf", "sigmoid"
SETS = {
    "svmguide1": (SVC, NuSVC),
    "a9a": (SVC,),
    "pendigits": (SVC, NuSVC),
    "usps": (SVC,),
    "cadata": (SVR,),
    "cpusmall": (NuSVR,),
    "odds_cardio": (OneClassSVM,),
}


def their_values(path: Path, X: Any) -> np.ndarray:
    """LIBSVM's decision values, with the pairs in the order and the signs of sorted labels."""
    model = svmutil.svm_load_model(str(path))
    k, rows = model.get_nr_class(), sparse.csr_array(X)
    first, second = np.triu_indices(k, 1)
    values = np.zeros((rows.shape[0], len(first)))
    # `svm_predict` leaves room for only one value of a nu-SVC, so this calls the library itself.
    for out, start, end in zip(values, rows.indptr, rows.indptr[1:], strict=False):
        nodes, _ = svm.gen_svm_nodearray((rows.indices[start:end], rows.data[start:end]))
        svm.libsvm.svm_predict_values(model, nodes, np.ctypeslib.as_ctypes(out))
    if not model.label:
        return values[:, 0]
    order, table = np.argsort(model.get_labels()), np.zeros((len(values), k, k))
    table[:, first, second], table[:, second, first] = values, -values
    values = table[:, order[first], order[second]]
    return values if k > 2 else -values[:, 0]


def their_predictions(path: Path, X: np.ndarray) -> np.ndarray:
    model = svmutil.svm_load_model(str(path))
    return np.array([svm.libsvm.svm_predict(model, svm.gen_svm_nodearray(row)[0]) for row in X])


def their_probabilities(path: Path, X: np.ndarray) -> np.ndarray:
    model = svmutil.svm_load_model(str(path))
    _, _, probabilities = svmutil.svm_predict([], X, model, "-q -b 1")
    return np.array(probabilities)[:, np.argsort(model.get_labels())]


def our_values(model: Any, X: Any) -> np.ndarray:
    model = copy(model)
    model.decision_function_shape = "ovo"
    return getattr(model, "decision_function", model.predict)(X)


def compare(kind: type, X: np.ndarray, y: np.ndarray, new: np.ndarray, path: Path) -> list[str]:
    """Over the four kernels. The labels and the probabilities are those of the RBF kernel."""
    gamma, read, written = 1 / X.shape[1], [], []

    def trained(options: str) -> Any:
        options = f"-q -s {KINDS.index(kind)} -g {gamma} -n 0.2 {options}"
        svmutil.svm_save_model(str(path), svmutil.svm_train(y, X, options))
        return read_libsvm(path)

    for number, kernel in enumerate(KERNELS):
        read.append(abs(our_values(trained(f"-t {number}"), new) - their_values(path, new)).max())
        model = kind(kernel=kernel, gamma=gamma, **({"nu": 0.2} if hasattr(kind, "nu") else {}))
        write_libsvm(model.fit(X, y), path)
        written.append(abs(our_values(model, new) - their_values(path, new)).max())
    cells = [f"{max(read):.0e}", f"{max(written):.0e}"]
    if kind not in (SVC, NuSVC):
        return [*cells, "", "", ""]
    model = trained("")
    differ = model.predict(new) != their_predictions(path, new)
    votes = np.sort(model.decision_function(new).reshape(len(new), -1).round())
    tied = (votes == votes[:, -1:]).sum(1) > 1
    apart = abs(trained("-b 1").predict_proba(new) - their_probabilities(path, new)).max()
    return [*cells, str(tied.sum()), str(differ.sum()), f"{apart:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--only", nargs="+", metavar="NAME", choices=SETS, default=SETS)
    arguments = parser.parse_args()
    print_machine()
    # The sigmoid kernel is not positive semi-definite, which does not matter to a file.
    warnings.simplefilter("ignore", PositiveSpectrumWarning)
    print_header("Set", "Model", "Read", "Written", "Tied rows", "Other labels", "Probabilities")
    for name in arguments.only:
        X, y, new, _ = suite.read_split(arguments.data, name)
        random, scaler = np.random.default_rng(0), MaxAbsScaler().fit(X)
        some, others = (random.permutation(len(part))[: arguments.rows] for part in (X, new))
        X, y, new = scaler.transform(X[some]), y[some], scaler.transform(new[others])
        for kind in SETS[name]:
            with tempfile.TemporaryDirectory() as folder:
                print_row(name, kind.__name__, *compare(kind, X, y, new, Path(folder, "model")))


if __name__ == "__main__":
    main()
