"""Time and peak memory against the number of rows, on cod_rna_scaled repeated with noise.

python experiments/scaling.py --data DIR [--picture FILE]
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxsvm

import measure
import suite

ROWS = 1_000, 4_000, 16_000, 64_000, 500_000
PEERS_UP_TO = 64_000


def cost(library: str, rows: int, folder: Path) -> tuple[float, float]:
    """The seconds of a warm fit, and the process's peak memory in GB."""
    case, X, y = next(suite.public(folder, "cod_rna_scaled"))
    random = np.random.default_rng(0)
    index = np.resize(random.permutation(len(y)), rows)
    X, y = X[index] + 0.01 * random.normal(size=(rows, X.shape[1])), y[index]
    kind, form = (jaxsvm.SVC, np.asarray) if library == "jaxsvm" else measure.peers("SVC")[library]
    model = kind(C=case.C, gamma=case.gamma, cache_size=1000)
    if library == "jaxsvm":
        model.fit(X, y)  # compiles
    seconds = measure.median_seconds(model, form(X), y)
    if model.fit_status_:
        raise RuntimeError(f"{library} did not converge on {rows} rows.")
    return seconds, measure.peak_gigabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--picture", type=Path, default="scaling.png")
    arguments = parser.parse_args()
    measure.print_machine()
    measure.print_header("Library", "Rows", "Fit", "Peak memory")
    figure, ax = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
    for library, marker in zip(("jaxsvm", *measure.peers("SVC")), "os^", strict=False):
        sizes, times = [rows for rows in ROWS if library == "jaxsvm" or rows <= PEERS_UP_TO], []
        for rows in sizes:
            (seconds, peak), _ = measure.in_new_process(cost, library, rows, arguments.data)
            measure.print_row(library, f"{rows:,}", f"{seconds:.3g} s", f"{peak:.2f} GB")
            times.append(seconds)
        ax.loglog(sizes, times, marker=marker, label=library)
    ax.set(xlabel="Training rows", ylabel="Seconds to fit, once compiled")
    ax.grid(alpha=0.3)
    ax.legend()
    figure.savefig(arguments.picture, dpi=120)


if __name__ == "__main__":
    main()
