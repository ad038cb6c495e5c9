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
