"""The binary suite: its data, its settings and its known optima. See docs/data.md."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_svmlight_file, load_svmlight_files, make_classification
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

# Where the Debian package dataset-fashion-mnist puts its files.
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")

# Hsu, Chang and Lin's grid.
GRID = {"C": 2.0 ** np.arange(-5, 16, 2), "gamma": 2.0 ** np.arange(-15, 4, 2)}

POSITIVE = 1, "1", "g"  # how these sets write their positive class


class Case(NamedTuple):
    name: str
    C: float
    gamma: float
    objective: float | None = None  # LIBSVM's dual objective
    standardise: bool = False
    published_as: str | None = None  # the file's name at its origin, if that differs


SUITE = [
    Case("spambase", 10, 0.01, 5892.12, True, "spambase.data"),
    Case("magic", 10, 0.1, 53711.38, True, "magic04.data"),
    Case("a9a", 1, 0.05, 10725.85),
    Case("ijcnn1", 32, 2, 60076.8),
    Case("w8a", 8, 0.05, 7972.0),
    Case("cod_rna_scaled", 10, 0.125, 63599.5, True, "cod-rna"),
    Case("fashion_0_6", 10, 0.01, 20342.3),
]


def read(folder: Path, *names: str) -> tuple[np.ndarray, np.ndarray]:
    """Dense float64 rows and labels of ±1, from the first file in the folder with such a name."""
    for path in (folder / f"{name}{end}" for name in names for end in (".npz", "", ".txt", ".bz2")):
        if not path.is_file():
            continue
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                X, y = arrays["X"], arrays["y"]
        elif path.suffix == ".data":
            table = np.loadtxt(path, delimiter=",", dtype=str)
            X, y = table[:, :-1], table[:, -1]
        else:
            X, y = load_svmlight_file(str(path))
            X = X.toarray()
        return X.astype(np.float64), np.array(
            [1 if label in POSITIVE else -1 for label in y.tolist()]
        )
    raise FileNotFoundError(f"no file named {' or '.join(names)} in {folder}")


def read_split(folder: Path, name: str) -> tuple[np.ndarray, ...]:
    """Training and test rows and targets. Without a test part, a seeded fifth is held out."""
    if (folder / f"{name}.npz").exists():
        with np.load(folder / f"{name}.npz") as arrays:
            parts = [arrays[key] for key in ("X", "y", "X_test", "y_test") if key in arrays]
    else:
        files = [folder / name, *folder.glob(f"{name}.t")]
        parts = [part.toarray() if part.ndim == 2 else part for part in load_svmlight_files(files)]
    parts = [part.astype(np.float64) for part in parts]
    if len(parts) == 2:
        X, X_test, y, y_test = train_test_split(*parts, test_size=0.2, random_state=0)
        return X, y, X_test, y_test
    return tuple(parts)


def read_fashion(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """T-shirts against shirts, from Fashion-MNIST's training files."""
    images, labels = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"
    folder = folder if (folder / images).exists() else DEBIAN_FASHION
    X = np.frombuffer(gzip.decompress((folder / images).read_bytes()), np.uint8, offset=16)
    y = np.frombuffer(gzip.decompress((folder / labels).read_bytes()), np.uint8, offset=8)
    kept = np.isin(y, (0, 6))
    return X.reshape(len(y), -1)[kept] / 255, np.where(y[kept] == 6, 1, -1)


def load(case: Case, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    if case.name == "fashion_0_6":
        return read_fashion(folder)
    X, y = read(folder, *filter(None, (case.name, case.published_as)))
    return StandardScaler().fit_transform(X) if case.standardise else X, y


def public(folder: Path, *names: str) -> Iterator[tuple[Case, np.ndarray, np.ndarray]]:
    """The sets with these names, or all of them."""
    for case in (case for case in SUITE if case.name in names or not names):
        try:
            yield case, *load(case, folder)
        except FileNotFoundError as error:
            print(f"Skipping {case.name}: {error}")


def generated() -> Iterator[tuple[Case, np.ndarray, np.ndarray]]:
    """Three shapes, then noisy labels with a large C, then one positive row in twenty."""
    for name, rows, features, C, options in (
        ("long", 20_000, 10, 10, {}),
        ("middle", 10_000, 60, 10, {}),
        ("wide", 6_000, 400, 10, {}),
        ("noisy", 8_000, 10, 300, dict(flip_y=0.2)),
        ("skewed", 30_000, 20, 10, dict(weights=[0.95], flip_y=0.01)),
    ):
        shape = dict(n_informative=8, n_clusters_per_class=4, flip_y=0.03) | options
        X, y = make_classification(rows, features, random_state=0, **shape)
        yield Case(name, C, 1 / features), StandardScaler().fit_transform(X), 2 * y - 1
