"""Time SVC beside scikit-learn, and beside oneDAL if it is installed, and check every answer.

python experiments/benchmark.py [--data DIR] [--only NAME ...] [--rows N] [--without-peers]
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils import gen_batches

import jaxsvm

import suite
from measure import (
    fit_seconds,
    median_seconds,
    peers,
    print_header,
    print_machine,
    print_row,
)

TOL, CACHE_SIZE = 1e-3, 2000
COLUMNS = "Set", "Rows × features", "Dual objective", "Gap", "First call", "Warm"


def objective_and_gap(model: Any, X: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Both from the returned coefficients alone, in NumPy float64."""
    coef = np.zeros(len(y))
    coef[model.support_] = sparse.csr_array(model.dual_coef_).toarray()[0]
    vectors, weights = X[model.support_], coef[model.support_]
    batches = gen_batches(len(y), 1024)
    field = np.concatenate([rbf_kernel(X[b], vectors, model.gamma) @ weights for b in batches])
    ascent = y - field
    can_rise, can_fall = coef < model.C * (y > 0), coef > -model.C * (y < 0)
    return coef @ (y - field / 2), ascent[can_rise].max() - ascent[can_fall].min()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the suite's folder; else generated problems")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run only these sets")
    parser.add_argument("--rows", type=int, help="fit a seeded sample of so many rows")
    parser.add_argument("--without-peers", action="store_true")
    arguments = parser.parse_args()

    others = {} if arguments.without_peers else peers("SVC")
    print_machine()
    print_header(*COLUMNS, *others)
    ratios, times, misses = {name: [] for name in others}, [], []
    for case, X, y in suite.public(arguments.data) if arguments.data else suite.generated():
        if arguments.only and case.name not in arguments.only:
            continue
        if arguments.rows:
            sample = np.random.default_rng(0).permutation(len(y))[: arguments.rows]
            case, X, y = case._replace(objective=None), X[sample], y[sample]
        options = dict(C=case.C, gamma=case.gamma, tol=TOL, cache_size=CACHE_SIZE)
        model = jaxsvm.SVC(**options)
        jax.clear_caches()
        first, warm = fit_seconds(model, X, y), median_seconds(model, X, y)
        times.append(warm)
        cells, fitted = [], {}
        for name, (kind, form) in others.items():
            fitted[name] = kind(**options)
            seconds = median_seconds(fitted[name], form(X), y)
            ratios[name].append(seconds / warm)
            cells.append(f"{seconds:.3g} s ({seconds / warm:.1f} ×)")

        objective, gap = objective_and_gap(model, X, y)
        best = case.objective or 0
        if others:
            best = max(best, objective_and_gap(fitted["scikit-learn"], X, y)[0])
        if objective < best * (1 - 1e-5) or gap > 2 * TOL:
            misses.append(case.name)
        figures = f"{objective:.2f}", f"{gap:.4f}", f"{first:.1f} s", f"{warm:.3g} s"
        print_row(case.name, f"{len(X):,} × {X.shape[1]}", *figures, *cells)

    if not times:
        sys.exit("No set was found.")
    means = (f"{statistics.geometric_mean(values):.1f} ×" for values in ratios.values())
    warm = f"{statistics.geometric_mean(times):.3g} s"
    print_row("Geometric mean", *[""] * (len(COLUMNS) - 2), warm, *means)
    if misses:
        sys.exit(f"Short of LIBSVM's objective, or past twice tol, on: {', '.join(misses)}")


if __name__ == "__main__":
    main()
