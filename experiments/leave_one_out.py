"""`tuning.leave_one_out` beside real refits: how often the signs agree, and its time in fits.

python experiments/leave_one_out.py --data DIR [--rows N] [--only NAME ...]
"""

import argparse
from functools import partial
from pathlib import Path

import jax
import numpy as np
from sklearn.preprocessing import StandardScaler

from jaxsvm import fit_svc, kernels, tuning

import suite
from measure import median, print_header, print_machine, print_row


def compare(case: suite.Case, X: np.ndarray, y: np.ndarray) -> list[str]:
    """In float32, at the default tol. Each refit starts from zero, with one weight at 0."""
    fit = partial(fit_svc, kernels.RBF(case.gamma), *jax.device_put((X, y)), C=case.C)
    machine, rows = fit(), np.arange(len(y))
    estimates = np.asarray(tuning.leave_one_out(machine))
    fitting, estimating = median(fit), median(partial(tuning.leave_one_out, machine))
    refits = np.array([fit(sample_weight=rows != i).decision_function(X[[i]])[0] for i in rows])
    return [
        f"{machine.free.sum()} of {machine.support.sum()}",
        f"{np.mean((estimates > 0) == (refits > 0)):.1%}",
        f"{np.mean((machine.decision_function(X) > 0) == (refits > 0)):.1%}",
        f"{np.mean(y * estimates <= 0):.1%}, {np.mean(y * refits <= 0):.1%}",
        f"{1000 * estimating:.1f} ms ({estimating / fitting:.2f} fits)",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--only", nargs="+", metavar="NAME", default=["magic"])
    arguments = parser.parse_args()
    print_machine()
    print_header(
        "Set", "Free", "Same sign", "Same sign for f itself", "Error: estimate, refits", "Time"
    )
    for case, X, y in suite.public(arguments.data, *arguments.only):
        some = np.random.default_rng(0).permutation(len(y))[: arguments.rows]
        rows = StandardScaler().fit_transform(X[some]) if case.standardise else X[some]
        print_row(case.name, *compare(case, rows, y[some]))


if __name__ == "__main__":
    main()
