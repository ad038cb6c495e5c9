"""Whole scripts in new processes, with imports and no compile cache, beside scikit-learn.

python experiments/first_answer.py [--data DIR] [--only short long uneven] [--runs N]
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxsvm

import suite
from measure import print_header, print_machine, print_row

# Each script imports its estimators from LIBRARY, and may read the file that PATH names.
SHORT = {
    "Iris": """
from sklearn.datasets import load_iris
from LIBRARY import SVC
X, y = load_iris(return_X_y=True)
SVC().fit(X, y).score(X, y)
""",
    "One fit of 4,000 rows": """
from sklearn.datasets import make_classification
from LIBRARY import SVC
X, y = make_classification(5000, 20, n_informative=10, random_state=0)
SVC().fit(X[:4000], y[:4000]).score(X[4000:], y[4000:])
""",
    "Four small sets of different widths": """
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from LIBRARY import SVC
for load in load_iris, load_wine, load_breast_cancer, load_digits:
    X, y = load(return_X_y=True)
    make_pipeline(StandardScaler(), SVC()).fit(X, y).score(X, y)
""",
    "Five growing folds of an `SVR`": """
from sklearn.datasets import make_friedman1
from sklearn.model_selection import TimeSeriesSplit, cross_val_score
from LIBRARY import SVR
X, y = make_friedman1(3000, noise=1, random_state=0)
cross_val_score(SVR(), X, y, cv=TimeSeriesSplit(5))
""",
    "60 steps of `RFE` on 62 × 1,500": """
from sklearn.datasets import make_classification
from sklearn.feature_selection import RFE
from LIBRARY import SVC
X, y = make_classification(62, 1500, random_state=0)
RFE(SVC(kernel="linear"), n_features_to_select=1440).fit(X, y)
""",
}
LONG = """
import numpy as np
from LIBRARY import SVC
with np.load(PATH) as data:
    SVC(C=3, gamma=0.3).fit(data["X"], data["y"])
"""
CLASSES = """
import numpy as np
from LIBRARY import SVC
random, y = np.random.default_rng(0), np.repeat(np.arange(len(SIZES)), SIZES)
X = random.normal(size=(len(y), 6)) + 2 * random.normal(size=(len(SIZES), 6))[y]
SVC(cache_size=50).fit(X, y).predict(random.normal(size=(NEW, 6)))
"""
UNEVEN = {
    "60 classes: one of 3,000 rows, the rest of 10": "SIZES, NEW = [3000] + 59 * [10], 1" + CLASSES,
    "The same with 150 classes": "SIZES, NEW = [3000] + 149 * [10], 1" + CLASSES,
    "150 classes of 15 rows; predict 20,000 rows": "SIZES, NEW = 150 * [15], 20_000" + CLASSES,
    "2,000 sparse rows of 20 entries, and one of 5,000": """
import numpy as np
from scipy import sparse
from LIBRARY import SVC
parts = [sparse.random(n, 50_000, k / 50_000, rng=0) for n, k in ((2000, 20), (1, 5000))]
X, y = sparse.vstack(parts, "csr"), np.arange(2001) % 2
SVC().fit(X, y).predict(X)
""",
    "20 texts hashed to 2³⁰ columns": """
from sklearn.feature_extraction.text import HashingVectorizer
from LIBRARY import SVC
X = HashingVectorizer(n_features=2**30).transform([f"w{k % 2} and w{k}" for k in range(20)])
SVC().fit(X, [0, 1] * 10).predict(X)
""",
    "All 1,000 steps of `RFE` on 62 × 2,000": SHORT["60 steps of `RFE` on 62 × 1,500"]
    .replace("1500", "2000")
    .replace("1440", "1000"),
    "Predict batches of 20, 130, 300 and 1,000 rows": """
from sklearn.datasets import make_classification
from LIBRARY import SVC
X, y = make_classification(2000, random_state=0)
model = SVC().fit(X, y)
for size in 20, 130, 300, 1000:
    model.predict(X[:size])
""",
}
# The kernel's own high-water mark, since `ru_maxrss` starts from that of the parent process.
PEAK = """
import re
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def run(script: str) -> tuple[float, float]:
    """The seconds and the peak MB of a new process. The peak is known only on Linux."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_COMPILATION")}
    script += PEAK if sys.platform == "linux" else "print('nan')"
    began = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
    return time.perf_counter() - began, float(printed) / 1024


def warm_up() -> None:
    """Give both libraries their bytecode, as an installation does, and a warm disk."""
    compileall.compile_dir(Path(jaxsvm.__file__).parent, quiet=1)
    run("from jaxsvm import SVC\nimport sklearn.svm\n")


def race(name: str, script: str, runs: int) -> float:
    """Print a row, and return our time over scikit-learn's. The two take turns."""
    names = ("jaxsvm", "jax"), ("sklearn.svm", "sklearn")
    scripts = [script.replace("LIBRARY", own).replace("BESIDE", other) for own, other in names]
    ours, theirs = np.median([[run(each) for each in scripts] for _ in range(runs)], axis=0)
    cells = (f"{seconds:.2f} s, {megabytes:.0f} MB" for seconds, megabytes in (ours, theirs))
    print_row(name, *cells, f"{ours[0] / theirs[0]:.2f}")
    return ours[0] / theirs[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that holds cod_rna_scaled")
    groups = "short", "long", "uneven"
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--runs", type=int, default=3, help="of each script but the long one")
    arguments = parser.parse_args()
    print_machine()
    warm_up()
    print_header("Script", "jaxsvm", "scikit-learn", "Time over scikit-learn's")
    if "short" in arguments.only:
        ratios = [race(name, script, arguments.runs) for name, script in SHORT.items()]
        print_row("Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}")
        floor = SHORT["Iris"].replace("from LIBRARY", "import BESIDE\nfrom sklearn.svm")
        race("For comparison, scikit-learn on iris after `import jax`", floor, arguments.runs)
    if "long" in arguments.only:
        sets = (
            suite.public(arguments.data, "cod_rna_scaled") if arguments.data else suite.generated()
        )
        for case, X, y in list(sets)[:1]:
            with tempfile.TemporaryDirectory() as folder:
                np.savez(path := f"{folder}/data.npz", X=X, y=y)
                race(f"{case.name}, {len(y):,} rows", f"PATH = {path!r}{LONG}", 1)
    for name, script in UNEVEN.items() if "uneven" in arguments.only else ():
        race(name, script, arguments.runs)


if __name__ == "__main__":
    main()
