"""Times, peak memory and tables, for the experiments."""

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


def fit_seconds(model: Any, X: Any, y: np.ndarray) -> float:
    began = time.perf_counter()
    model.fit(X, y)
    return time.perf_counter() - began


def median_seconds(model: Any, X: Any, y: np.ndarray) -> float:
    """The median of three fits, or one fit that takes over 10 s."""
    first = fit_seconds(model, X, y)
    if first > 10:
        return first
    return statistics.median([first, fit_seconds(model, X, y), fit_seconds(model, X, y)])


def sparse_if_quicker(X: np.ndarray) -> Any:
    return sparse.csr_matrix(X) if (X != 0).mean() < 0.15 else X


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
