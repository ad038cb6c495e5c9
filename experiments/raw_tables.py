"""`AutoSVC` and `AutoSVR` on tables as `read_csv` leaves them, beside CatBoost at its defaults.

python experiments/raw_tables.py --data DIR [--only NAME ...] [--seeds 0 1 2] [--one-gamma]

DIR holds a CSV file for each table, and an index.json that gives its `target`, its `task`, and the
columns that are `dates` and `codes`.
"""

import argparse
import json
import time
from pathlib import Path
from timeit import repeat
from typing import Any
from unittest.mock import patch

import catboost
import jax
import numpy as np
import pandas as pd
from scipy.stats import gmean, spearmanr
from sklearn import metrics

from jaxsvm import AutoSVC, AutoSVR
from jaxsvm.tuning import table as kernel

from measure import print_machine

TRAIN, TEST, SHUFFLED = 8000, 10_000, 1000  # The most rows for each use.


def split(folder: Path, name: str, about: dict[str, Any], most: int = TRAIN) -> tuple[Any, ...]:
    """Shuffle, and train on three quarters, or on all but the test rows if that is more."""
    codes = dict.fromkeys(about["codes"], "category")
    table = pd.read_csv(next(folder.glob(f"{name}.csv*")), parse_dates=about["dates"], dtype=codes)
    table = table.iloc[np.random.default_rng(0).permutation(len(table))]
    y, n = table.pop(about["target"]).to_numpy(), max(3 * len(table) // 4, len(table) - TEST)
    return table[: min(n, most)], y[: min(n, most)], table[n:], y[n:]


def for_catboost(table: pd.DataFrame) -> pd.DataFrame:
    """Give each date its hour, weekday and day of the year, and each category a string."""
    columns = {}
    for name, column in table.items():
        if column.dtype.kind == "M":
            columns[name] = (column - pd.Timestamp(0, tz=column.dt.tz)).dt.total_seconds()
            parts = "hour", "day_of_week", "day_of_year"
            columns |= {f"{name} {part}": getattr(column.dt, part) for part in parts}
        elif column.dtype.kind in "biuf":
            columns[name] = column
        else:
            columns[name] = column.astype(object).fillna("").astype(str).astype("category")
    return pd.DataFrame(columns)


def catboost_for(table: pd.DataFrame, regression: bool) -> Any:
    kind = catboost.CatBoostRegressor if regression else catboost.CatBoostClassifier
    categories = list(table.select_dtypes("category"))
    return kind(verbose=0, allow_writing_files=False, cat_features=categories)


def error(model: Any, X: pd.DataFrame, y: np.ndarray) -> float:
    """Compute the root mean squared error, 1 − AUC for two classes, or the error rate for more."""
    if not hasattr(model, "predict_proba"):
        return metrics.root_mean_squared_error(y, model.predict(X))
    if len(model.classes_) == 2:
        return 1 - metrics.roc_auc_score(y, model.predict_proba(X)[:, 1])
    return np.mean(model.predict(X).ravel() != y)


def measured(model: Any, X: Any, y: Any, X_test: Any, y_test: Any) -> dict[str, float]:
    """Fit from cold, so that the time includes compiling."""
    jax.clear_caches()
    began = time.perf_counter()
    model.fit(X, y)
    found = dict(seconds=time.perf_counter() - began, error=error(model, X_test, y_test))
    if hasattr(model, "predict_proba"):
        found["log loss"] = metrics.log_loss(y_test, model.predict_proba(X_test))
    predict, row = getattr(model, "predict_proba", model.predict), X_test[:1]
    return found | {"one row": np.median(repeat(lambda: predict(row), number=1, repeat=30))}


def split_conformal_width(X: pd.DataFrame, y: np.ndarray) -> float:
    """Fit CatBoost to four fifths of the rows, and take 90% intervals from the others."""
    n = 4 * len(y) // 5
    errors = abs(catboost_for(X, True).fit(X[:n], y[:n]).predict(X[n:]) - y[n:])
    return 2 * np.quantile(errors, 0.9 * (1 + 1 / len(errors)), method="higher")


def agreement(model: Any, X: pd.DataFrame, y: np.ndarray) -> float:
    """Correlate the relevances' ranks with those of the ten highest permutation importances."""
    X, y, random = X[:SHUFFLED], y[:SHUFFLED], np.random.default_rng(0)

    def loss(rows: pd.DataFrame) -> float:
        if not hasattr(model, "predict_proba"):
            return error(model, rows, y)
        return metrics.log_loss(y, model.predict_proba(rows), labels=model.classes_)

    rises = [loss(X.assign(**{name: X[name].array[random.permutation(len(y))]})) for name in X]
    top = np.argsort(rises)[-10:]
    return spearmanr(np.take(rises, top), model.feature_relevances_[top]).statistic


def compared(parts: tuple[Any, ...], regression: bool, options: argparse.Namespace) -> dict:
    """Measure one table. Errors, times and widths are over CatBoost's."""
    X, y, X_test, y_test = parts
    plain, plain_test = for_catboost(X), for_catboost(X_test)
    peer = measured(catboost_for(plain, regression), plain, y, plain_test, y_test)
    models = [(AutoSVR if regression else AutoSVC)(random_state=seed) for seed in options.seeds]
    runs = pd.DataFrame([measured(model, *parts) for model in models]) / pd.Series(peer)
    row = {"CatBoost": peer["error"], "its seconds": peer["seconds"], **runs.mean()}
    row["worst error"], model = runs.error.max(), models[0]
    row["score's miss"] = abs(model.best_score_ - model.score(X_test, y_test))
    row["relevances"] = agreement(model, X_test, y_test)
    if regression:
        low, high = model.predict_interval(X_test).T
        row["coverage"] = np.mean((low <= y_test) & (y_test <= high))
        row["width"] = np.mean(high - low) / split_conformal_width(plain, y)
    if options.one_gamma:
        with patch.object(kernel, "STEPS", 0):
            row["one gamma"] = (
                error(model.set_params(cv=[]).fit(X, y), X_test, y_test) / peer["error"]
            )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--one-gamma", action="store_true", help="also without the learning")
    options = parser.parse_args()
    print_machine()
    index, rows = json.loads((options.data / "index.json").read_text()), {}
    for name in options.only or index:
        regression = index[name]["task"] == "regression"
        rows[name] = compared(split(options.data, name, index[name]), regression, options)
        print(name, {key: float(f"{value:.4g}") for key, value in rows[name].items()}, flush=True)
    table = pd.DataFrame(rows).T
    table.loc["Geometric mean"] = gmean(table.clip(lower=1e-9), nan_policy="omit")
    print(table.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
