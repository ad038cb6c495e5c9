"""Compare the models of `to_onnx`, run by onnxruntime, with the estimators that they came from.

    python experiments/onnx_models.py --data DIR

DIR holds the sets named in CASES, as .npz files. The estimator gets the test rows in float64, and
onnxruntime gets them in float32. An error is the largest difference in any output, as a share of
that output's standard deviation. For the last column the estimator gets the rounded rows too, so
it shows the error of the graph alone. The two are equal if float32 holds the rows exactly.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.preprocessing import StandardScaler

from jaxsvm import SVC, SVDD, SVR, AutoSVC, AutoSVR, LinearSVC, OneClassSVM, to_onnx
from jaxsvm.kernels import RBF, Laplacian, Matern

import measure
import suite

TRAINING_ROWS, TEST_ROWS = 1000, 4000
METHODS = dict(prediction="predict", decision="decision_function", probabilities="predict_proba")
CASES = [
    ("svmguide1", "SVC, C=1000", SVC(C=1000)),
    ("svmguide1", "SVC, sum and product", SVC(kernel=RBF(1e-3) + Matern(1e-4) * Laplacian(0.01))),
    ("magic", "SVC, cubic", SVC(kernel="poly", coef0=1)),
    ("spambase", "LinearSVC", LinearSVC()),
    ("pendigits", "SVC, probabilities", SVC(C=100, probability=True)),
    ("letter", "SVC, probabilities", SVC(C=10, probability=True)),
    ("cadata", "SVR, C=1e6", SVR(C=1e6, epsilon=1e4)),
    ("cpusmall", "SVR, C=1000", SVR(C=1000)),
    ("odds_thyroid", "OneClassSVM", OneClassSVM(nu=0.05)),
    ("odds_cardio", "SVDD", SVDD(nu=0.1)),
    ("magic", "AutoSVC, probabilities", AutoSVC(probability=True)),
    ("cadata", "AutoSVR", AutoSVR()),
    ("cpusmall", "AutoSVR", AutoSVR()),
]


def sample(X: np.ndarray, y: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.random.default_rng(0).permutation(len(y))[:size]
    return X[rows], y[rows]


def exported_outputs(model: Any, X: np.ndarray) -> dict[str, np.ndarray]:
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"X": X.astype(np.float32)}), strict=True))


def error(model: Any, X: np.ndarray, outputs: dict[str, np.ndarray]) -> float:
    names = [name for name, values in outputs.items() if values.dtype.kind == "f"]
    expected = {name: getattr(model, METHODS[name])(X) for name in names}
    return max(
        abs(outputs[name] - values).max() / values.std() for name, values in expected.items()
    )


def compare(folder: Path) -> None:
    print(f"onnxruntime {onnxruntime.__version__}")
    measure.print_header("Data", "Model", "Columns", "Rows", "Same label", "Error", "Graph's error")
    for name, label, svm in CASES:
        X, y, X_test, y_test = suite.read_split(folder, name)
        (X, y), (X_test, _) = sample(X, y, TRAINING_ROWS), sample(X_test, y_test, TEST_ROWS)
        y = y.astype(str) if is_classifier(svm) else y
        scaled = StandardScaler().fit(X).transform
        forms = {"raw": (X, X_test), "standardised": (scaled(X), scaled(X_test))}
        for columns, (known, new) in forms.items():
            model = clone(svm).fit(known, y)
            outputs = exported_outputs(model, new)
            same = np.mean(outputs["prediction"] == model.predict(new))
            rounded = new.astype(np.float32).astype(np.float64)
            errors = (f"{error(model, rows, outputs):.0e}" for rows in (new, rounded))
            agreement = "" if is_regressor(svm) else f"{same:.3%}"
            measure.print_row(name, label, columns, str(len(X_test)), agreement, *errors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    compare(parser.parse_args().data)
