"""Times, peak memory and tables, for the experiments."""

import importlib.util
import multiprocessing
import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid, train_test_split

from suite import GRID


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - began


def median(work: Callable[[], object]) -> float:
    """The seconds of one run that takes over 10, or else the median of three, or more if brief."""
    first = seconds(work)
    more = 0 if first > 10 else 2 if first > 0.01 else 50
    return statistics.median([first, *(seconds(work) for _ in range(more))])


def fit_seconds(model: Any, X: Any, y: np.ndarray) -> float:
    return seconds(lambda: model.fit(X, y))


def median_seconds(model: Any, X: Any, y: np.ndarray) -> float:
    return median(lambda: model.fit(X, y))


def sparse_if_quicker(X: np.ndarray) -> Any:
    return sparse.csr_matrix(X) if (X != 0).mean() < 0.15 else X


def peers(estimator: str) -> dict[str, tuple[Any, Callable[[np.ndarray], Any]]]:
    """Each peer's class of this name, and the form of X in which it is quickest."""
    found = {"scikit-learn": (getattr(svm, estimator), sparse_if_quicker)}
    if importlib.util.find_spec("sklearnex"):
        import sklearnex.svm

        if hasattr(sklearnex.svm, estimator):
            found["oneDAL"] = getattr(sklearnex.svm, estimator), lambda X: X.astype(np.float32)
    return found


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def in_new_process(job: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    """The job's result, and its peak memory and time."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_measured, job, *arguments).result()


def _measured(job: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    began = time.perf_counter()
    result = job(*arguments)
    return result, f"{peak_gigabytes():.2f} GB, {time.perf_counter() - began:.1f} s with compiling"


def print_machine() -> None:
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "scikit-learn"))
    device = jax.devices()[0].device_kind
    print(f"{platform.machine()}, {os.cpu_count()} cores, {device}; {versions}")


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def grid_seconds(estimator: Any, X: np.ndarray, y: np.ndarray, cap: float) -> tuple[float, bool]:
    """The time of the reference grid on all cores, as five times that of one of its five folds.

    The fold is stopped after `cap` seconds. The flag tells whether it finished, or the time is only
    a lower bound.
    """
    split = train_test_split(X, y, test_size=0.2, random_state=0)
    jobs = [(clone(estimator).set_params(**point), *split) for point in ParameterGrid(GRID)]
    with multiprocessing.get_context("forkserver").Pool() as pool:
        pool.starmap(_fold_score, jobs[: 2 * (os.cpu_count() or 1)], 1)
        began, result = time.perf_counter(), pool.starmap_async(_fold_score, jobs[::-1], 1)
        result.wait(cap)
        return 5 * (time.perf_counter() - began), result.ready()


def _fold_score(model: Any, X: Any, X_test: Any, y: np.ndarray, y_test: np.ndarray) -> float:
    return model.fit(X, y).score(X_test, y_test)
