"""The text of a LIBSVM model file: what it holds, how it is parsed, and how it is written.

The file is read a line at a time, so a foreign one is refused at its first line. No count in it
decides how much memory is allocated.
"""

import math
import re
from array import array
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, islice, pairwise
from typing import Any, NamedTuple, Self, TextIO

import numpy as np
from scipy import sparse

from jaxsvm.estimators import outcome
from jaxsvm.machines.pairs import class_pairs

CLASSIFIERS = "c_svc", "nu_svc"
KERNEL_PARAMETERS = {
    "linear": (),
    "polynomial": ("degree", "gamma", "coef0"),
    "rbf": ("gamma",),
    "sigmoid": ("gamma", "coef0"),
    "precomputed": (),
}
LARGEST = 2**31 - 1  # Labels, counts and indices are C's `int`.


class ModelFile(NamedTuple):
    """The content of a file, with LIBSVM's own names and signs.

    f(x) = Σ coef · k(x, vector) − rho. For a pair of classes, f is positive for the first.
    """

    svm_type: str
    kernel_type: str
    parameters: dict[str, float]  # The kernel's parameters.
    # The vectors are grouped by class, and have the columns of X. With a precomputed kernel, each
    # is a single 1 in the column that holds the similarities to its training row.
    vectors: sparse.csr_array
    coef: np.ndarray  # Row j is against the j-th of the classes other than a vector's own.
    rho: np.ndarray
    # Any of probA, probB and prob_density_marks. A pair's log-odds are −(probA · f + probB).
    probability: dict[str, np.ndarray]
    labels: np.ndarray  # This and the next are empty unless the model is a classifier.
    counts: np.ndarray  # The number of vectors in each class.

    def reordered(self, order: np.ndarray) -> Self:
        """List the classes as `labels[order]`. A pair whose classes swap changes its sign."""
        k, (first, second) = len(order), class_pairs(len(order))
        numbers = np.zeros((k, k), int)
        numbers[first, second] = numbers[second, first] = np.arange(len(first))
        pairs = numbers[order[first], order[second]]
        signs = np.sign(order[second] - order[first])

        starts, members, blocks = np.r_[0, self.counts.cumsum()], [], []
        for new, old in enumerate(order):
            rivals = np.delete(order, new)
            turned = (rivals > old) != (np.arange(k - 1) >= new)
            members.append(np.arange(starts[old], starts[old + 1]))
            block = self.coef[np.ix_(rivals - (rivals > old), members[-1])]
            blocks.append(np.where(turned[:, None], -block, block))
        return self._replace(
            vectors=self.vectors[np.concatenate(members)],
            coef=np.hstack(blocks),
            rho=signs * self.rho[pairs],
            probability={
                name: values[pairs] * (signs if name == "probB" else 1)
                for name, values in self.probability.items()
            },
            labels=self.labels[order],
            counts=self.counts[order],
        )


Line = tuple[int, str]  # Its number, from 1, and its text with any newline.
Entry = tuple[int, float]  # An index and its value.

_PROBABILITY = {
    "c_svc": ("probA", "probB"),
    "nu_svc": ("probA", "probB"),
    "one_class": ("prob_density_marks",),
    "epsilon_svr": ("probA",),
    "nu_svr": ("probA",),
}
_KEYS = (
    *("svm_type", "kernel_type", "degree", "gamma", "coef0", "nr_class", "total_sv", "rho"),
    *("label", "probA", "probB", "prob_density_marks", "nr_sv", "coef", "SV"),
)
_MARKS = 10
_LONGEST, _LONGEST_FIRST = 10**8, 10**4  # The characters in a line, and in the first line.
_MOST_BLANK = 10**4  # The blank lines in a row.
# Python's own conversions would also take underscores and the digits of other scripts.
_INTEGER = re.compile(r"[-+]?[0-9]{1,20}")
_REAL = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")


def parse(file: TextIO, zero_based: bool | str) -> ModelFile:
    """Read a model. The message of any `ValueError` starts with the number of the line at fault."""
    lines = _lines(file)
    header = _Header(lines)
    header.take("SV", 0, str)
    (svm_type,) = header.take("svm_type", 1, partial(_choice, options=_PROBABILITY))
    (kernel_type,) = header.take("kernel_type", 1, partial(_choice, options=KERNEL_PARAMETERS))
    parameters = _parameters(header, kernel_type)

    (k,), (n,) = header.take("nr_class", 1, _integer), header.take("total_sv", 1, _integer)
    classifies, pairs = svm_type in CLASSIFIERS, k * (k - 1) // 2
    header.check("nr_class", k >= 2, f"must be at least 2, got {k}.")
    header.check("nr_class", classifies or k == 2, f"must be 2 for {svm_type}, got {k}.")
    header.check("nr_class", pairs <= _LONGEST, f"is {k}, which is more than the file can hold.")
    rho, probability = np.array(header.take("rho", pairs, _real)), {}
    if header.lines.keys() & _PROBABILITY[svm_type]:
        size = _MARKS if svm_type == "one_class" else pairs
        probability = {
            key: np.array(header.take(key, size, _real)) for key in _PROBABILITY[svm_type]
        }

    features = partial(_features, least=int(zero_based is False))
    read = _row_number if kernel_type == "precomputed" else features
    vectors, coef, (number, text) = _body(islice(lines, n + 1), k - 1, read, header.lines["SV"])
    found = f"{vectors.shape[0]} vectors follow, up to line {number}"
    header.check("total_sv", vectors.shape[0] >= n, f"is {n}, but {found}. Is the file truncated?")
    header.check("total_sv", vectors.shape[0] <= n, f"is {n}, but at least {found}.")
    if zero_based is not True and vectors.indices.all():
        parts = vectors.data, vectors.indices - 1, vectors.indptr
        vectors = sparse.csr_array(parts, (n, max(vectors.shape[1] - 1, 1)))

    # R's e1071 also writes these two lines for other models, where LIBSVM ignores them.
    labels, counts = (
        header.take(key, k, partial(_integer, least=least))
        if classifies or key in header.lines
        else []
        for key, least in (("label", -LARGEST - 1), ("nr_sv", 0))
    )
    if classifies:
        header.check("label", len(set(labels)) == k, "names a class twice.")
        header.check("nr_sv", sum(counts) == n, f"adds up to {sum(counts)}, but total_sv is {n}.")
    for key in header.lines:
        header.check(key, key in header.taken, f"has no place in {svm_type}.")
    if not text.endswith("\n"):
        outcome.warn(
            f"No newline ends line {number} of {file.name}. All {n} vectors are there, but if the "
            "file was truncated, the last one has lost entries or digits.",
            UserWarning,
        )
    classes = np.array([labels, counts] if classifies else [[], []], int)
    return ModelFile(svm_type, kernel_type, parameters, vectors, coef, rho, probability, *classes)


def _lines(file: TextIO) -> Iterator[Line]:
    """Yield the lines that are not blank, within limits that an endless file soon reaches."""
    longest, latest = _LONGEST_FIRST, 0
    for number in count(1):
        if not (text := file.readline(longest + 1)):
            return
        if len(text) > longest:
            raise ValueError(f"line {number}: it is past the limit of {longest:,} characters.")
        if not text.isspace():
            longest, latest = _LONGEST, number
            yield number, text
        elif number - latest > _MOST_BLANK:
            raise ValueError(f"line {number}: it is past the limit of {_MOST_BLANK:,} blank lines.")


class _Header:
    """The lines up to and including 'SV', in any order."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self.lines: dict[str, Line] = {}
        self.taken = {"coef"}
        number, previous = 0, ""
        for number, text in lines:
            key = text.split(maxsplit=1)[0]
            # ThunderSVM follows its line 'coef' with a line of weights, which the vectors imply.
            if previous == "coef" and key not in _KEYS:
                previous = key
                continue
            with _at(number, text):
                if _choice(key, _KEYS) in self.lines:
                    raise ValueError(f"{key} was already given on line {self.lines[key][0]}.")
            self.lines[key], previous = (number, text), key
            if key == "SV":
                return
        raise ValueError(f"line {number + 1}: the file ends before 'SV'. It is empty or truncated.")

    def take(self, key: str, size: int, read: Callable[[str], Any]) -> list[Any]:
        """Read the `size` values on the line of `key`, each with the function `read`."""
        self.check("SV", key in self.lines, f"ends a header that has no {key}.")
        words = self.lines[key][1].split()[1:]
        self.check(key, len(words) == size, f"has {len(words)} values, and needs {size}.")
        self.taken.add(key)
        with _at(*self.lines[key]):
            return [read(word) for word in words]

    def check(self, key: str, holds: bool, otherwise: str) -> None:
        """Raise the message `otherwise` for the line of `key`, unless the condition `holds`."""
        with _at(*self.lines[key]):
            if not holds:
                raise ValueError(f"{key} {otherwise}")


def _parameters(header: _Header, kernel_type: str) -> dict[str, float]:
    """Read the kernel's parameters. As in LIBSVM, any other is checked and then ignored."""
    readers: dict[str, Any] = dict(degree=_integer, gamma=partial(_real, least=0), coef0=_real)
    needed = KERNEL_PARAMETERS[kernel_type]
    keys = [key for key in readers if key in needed or key in header.lines]
    values = {key: header.take(key, 1, readers[key])[0] for key in keys}
    return {key: values[key] for key in needed}


def _body(
    lines: Iterator[Line], rivals: int, read: Callable[[list[str]], Iterator[Entry]], last: Line
) -> tuple[sparse.csr_array, np.ndarray, Line]:
    """Read the vectors, with index j in column j, their coefficients and the last line."""
    coef, values, columns, starts = array("d"), array("d"), array("q"), [0]
    for line in lines:
        words, last = line[1].split(), line
        with _at(*line):
            if len(words) < rivals or ":" in words[rivals - 1]:
                raise ValueError(f"too few coefficients: each vector starts with {rivals}.")
            coef.extend(map(_real, words[:rivals]))
            for index, value in read(words[rivals:]):
                columns.append(index)
                values.append(value)
        starts.append(len(values))
    shape = len(starts) - 1, max(columns, default=0) + 1
    vectors = sparse.csr_array((np.array(values), np.array(columns), starts), shape)
    return vectors, np.array(coef).reshape(shape[0], rivals).T, last


def _features(words: list[str], least: int) -> Iterator[Entry]:
    """Parse words of the form index:value, whose indices must increase from `least`."""
    previous = -1
    for word in words:
        left, colon, right = word.partition(":")
        if not colon:
            raise ValueError(f"expected index:value, got {word[:40]!r}.")
        if (index := _integer(left)) < least:
            raise ValueError("indices start at 1 with zero_based=False, but this one is 0.")
        if index <= previous:
            raise ValueError(f"indices must increase, but {index} follows {previous}.")
        yield index, _real(right)
        previous = index


def _row_number(words: list[str]) -> Iterator[Entry]:
    """Parse a vector of a precomputed kernel, which is the number of its training row, from 1."""
    if len(words) != 1 or not words[0].startswith("0:"):
        raise ValueError("with a precomputed kernel, each vector is one entry, 0:row.")
    yield _integer(words[0][2:], least=1), 1.0


@contextmanager
def _at(number: int, text: str) -> Iterator[None]:
    """Put the number of the line in front of any `ValueError`."""
    try:
        yield
    except ValueError as error:
        cut = "" if text.endswith("\n") else " No newline ends it, so the file may be truncated."
        raise ValueError(f"line {number}: {error}{cut}") from None


def _choice(word: str, options: Collection[str]) -> str:
    if word not in options:
        raise ValueError(f"expected one of {', '.join(options)}, got {word[:40]!r}.")
    return word


def _integer(word: str, least: int = 0) -> int:
    if not (_INTEGER.fullmatch(word) and least <= (value := int(word)) <= LARGEST):
        raise ValueError(f"expected an integer from {least} to {LARGEST}, got {word[:40]!r}.")
    return value


def _real(word: str, least: float = -math.inf) -> float:
    if not (_REAL.fullmatch(word) and math.isfinite(value := float(word))):
        raise ValueError(f"expected a finite number, got {word[:40]!r}.")
    if value < least:
        raise ValueError(f"expected a number of at least {least}, got {value}.")
    return value


def lines(model: ModelFile) -> Iterator[str]:
    """Yield the lines of the file in LIBSVM's order, which has nr_class before the lists.

    Python prints enough digits to give each float back exactly.
    """
    header = {
        "svm_type": model.svm_type,
        "kernel_type": model.kernel_type,
        **model.parameters,
        "nr_class": len(model.coef) + 1,
        "total_sv": model.vectors.shape[0],
        "rho": model.rho,
        "label": model.labels,
        **model.probability,
        "nr_sv": model.counts,
    }
    for key, value in header.items():
        if words := np.ravel(value).tolist():
            yield f"{key} {' '.join(map(str, words))}\n"
    yield "SV\n"
    vectors = model.vectors.copy()
    vectors.sum_duplicates()  # This also sorts the indices, which LIBSVM relies on.
    vectors.eliminate_zeros()
    for coef, (start, end) in zip(model.coef.T, pairwise(vectors.indptr), strict=True):
        columns, values = vectors.indices[start:end].tolist(), vectors.data[start:end].tolist()
        entries = (f"{column + 1}:{value}" for column, value in zip(columns, values, strict=True))
        yield " ".join([*map(str, coef.tolist()), *entries]) + "\n"
