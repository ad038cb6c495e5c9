"""Several classes, regression and outliers beside scikit-learn and oneDAL: quality and time.

python experiments/wider.py --data DIR [--only NAME ...]
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn import svm
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import StandardScaler

import jaxsvm

import measure
import suite


class Case(NamedTuple):
    name: str
    estimator: str
    options: dict[str, float]
    divisor: float | None = None  # of X; without one, X and regression targets are standardised


REGRESSION, OUTLIERS = dict(C=10, gamma=0.125), dict(nu=0.1, gamma=0.1)
CASES = [
    Case("letter", "SVC", dict(C=16, gamma=4), 15),
    Case("usps", "SVC", dict(C=10, gamma=0.01), 1),
    Case("pendigits", "SVC", dict(C=10, gamma=1), 100),
    *(Case(name, "SVR", REGRESSION) for name in ("cadata", "kin8nm", "cpusmall")),
    *(
        Case(name, "OneClassSVM", OUTLIERS)
        for name in ("magic", "odds_cardio", "odds_mammography", "odds_thyroid")
    ),
]


def load(case: Case, folder: Path) -> tuple[np.ndarray, ...]:
    X, y, X_test, y_test = suite.read_split(folder, case.name)
    if case.divisor:
        return X / case.divisor, y, X_test / case.divisor, y_test
    scaler = StandardScaler().fit(X)
    if case.estimator == "SVR":
        y, y_test = ((part - y.mean()) / y.std() for part in (y, y_test))
    return scaler.transform(X), y, scaler.transform(X_test), y_test


def quality(model: Any, X: np.ndarray, y: np.ndarray) -> float:
    """Accuracy, R², or the area under the ROC curve for the outliers y = 1."""
    if hasattr(model, "score"):
        return model.score(X, y)
    return roc_auc_score(y == 1, -model.decision_function(X))


def times(model: Any, form: Callable, X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> Any:
    """The warm seconds to fit, to predict float64 rows, and to predict float32 rows."""
    predictions = []
    for dtype in np.float64, np.float32:
        # oneDAL predicts in the dtype of its fit.
        rows, new = (part.astype(dtype) for part in (X, X_test))
        predictions.append(measure.median(partial(model.fit(rows, y).predict, new)))
    return np.array([measure.median_seconds(model, form(X), y), *predictions])


def race(case: Case, X: np.ndarray, y: np.ndarray, X_test: np.ndarray, y_test: np.ndarray) -> None:
    options = case.options | dict(tol=1e-3, cache_size=2000)
    model = getattr(jaxsvm, case.estimator)(**options)
    jax.clear_caches()
    first, ours = measure.fit_seconds(model, X, y), times(model, np.asarray, X, y, X_test)
    peers, ratios = {}, {}
    for name, (kind, form) in measure.peers(case.estimator).items():
        peers[name] = kind(**options)
        ratios[name] = times(peers[name], form, X, y, X_test) / ours
    measure.print_row(
        f"{case.estimator} on {case.name}",
        *(f"{quality(fitted, X_test, y_test):.4f}" for fitted in (model, peers["scikit-learn"])),
        f"{first:.1f} s",
        *(
            f"{seconds:.3f} s ({', '.join(f'{ratio[work]:.1f} ×' for ratio in ratios.values())})"
            for work, seconds in enumerate(ours)
        ),
    )


def probabilities(case: Case, *data: np.ndarray) -> None:
    X, y, X_test, y_test = data
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        models = (
            kind(probability=True, random_state=0, **case.options) for kind in (jaxsvm.SVC, svm.SVC)
        )
        losses = [log_loss(y_test, model.fit(X, y).predict_proba(X_test)) for model in models]
    measure.print_row(case.name, *(f"{loss:.4f}" for loss in losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=[case.name for case in CASES])
    parser.add_argument("--probabilities", action="store_true", help="compare log losses instead")
    arguments = parser.parse_args()
    cases = [case for case in CASES if case.name in arguments.only]
    measure.print_machine()
    if arguments.probabilities:
        measure.print_header("Set", "Log loss", "scikit-learn's")
        cases = [case for case in cases if case.estimator == "SVC"]
    else:
        times = "First call", "Fit", "Predict float64", "Predict float32"
        measure.print_header("Work", "Quality", "scikit-learn's", *times)
    for case in cases:
        (probabilities if arguments.probabilities else race)(case, *load(case, arguments.data))


if __name__ == "__main__":
    main()
