"""From the text of a model file to a `Model`. No count in it decides how much is allocated."""

import math
import re
from array import array
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from jaxsvm.estimators.libsvm.model import CLASSIFIERS, KERNEL_PARAMETERS, LARGEST, Model

Line = tuple[int, str]  # Its number, from 1, and its text.

_PROBABILITY = {
    "c_svc": ("probA", "probB"),
    "nu_svc": ("probA", "probB"),
    "one_class": ("prob_density_marks",),
    "epsilon_svr": ("probA",),
    "nu_svr": ("probA",),
}
_KEYS = (
    *("svm_type", "kernel_type", "degree", "gamma", "coef0", "nr_class", "total_sv", "rho"),
    *("label", "probA", "probB", "prob_density_marks", "nr_sv", "SV"),
)
_MARKS = 10
# Python's own conversions would also take underscores and the digits of other scripts.
_INTEGER = re.compile(r"[-+]?[0-9]{1,20}")
_REAL = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")


def parse(text: str) -> Model:
    """The message of any `ValueError` starts with the number of the line at fault."""
    *whole, unfinished = text.split("\n")
    lines = [(number, line) for number, line in enumerate(whole, 1) if line.strip()]
    header = _Header(lines)
    with _at(len(whole) + 1):
        # The newline is the only sign that the last vector has all its entries and digits.
        if unfinished.strip():
            raise ValueError("no newline ends it, so the file may be truncated. If not, add one.")
        if not lines:
            raise ValueError("the file is empty. It was truncated, or never written.")
        if "SV" not in header.lines:
            raise ValueError("the file ends before the line 'SV', so it is truncated.")
    body = lines[len(header.lines) :]
    header.take("SV", 0, str)
    (svm_type,) = header.take("svm_type", 1, partial(_choice, options=_PROBABILITY))
    (kernel_type,) = header.take("kernel_type", 1, _kernel_type)
    parameters = _parameters(header, kernel_type)

    (k,), (n,) = header.take("nr_class", 1, _integer), header.take("total_sv", 1, _integer)
    classifies, pairs = svm_type in CLASSIFIERS, k * (k - 1) // 2
    header.check("nr_class", k >= 2, f"must be at least 2, got {k}.")
    header.check("nr_class", classifies or k == 2, f"must be 2 for {svm_type}, got {k}.")
    header.check("nr_class", pairs <= len(text), f"is {k}, which is more than the file can hold.")
    found = f"{len(body)} vectors follow, up to line {lines[-1][0]}"
    header.check("total_sv", n == len(body), f"is {n}, but {found}. Is the file truncated?")
    rho, probability = np.array(header.take("rho", pairs, _real)), {}
    if header.lines.keys() & _PROBABILITY[svm_type]:
        size = _MARKS if svm_type == "one_class" else pairs
        probability = {
            key: np.array(header.take(key, size, _real)) for key in _PROBABILITY[svm_type]
        }
    labels, counts = [], []
    if classifies:
        labels = header.take("label", k, partial(_integer, least=-LARGEST - 1))
        counts = header.take("nr_sv", k, _integer)
        header.check("label", len(set(labels)) == k, "names a class twice.")
        header.check("nr_sv", sum(counts) == n, f"adds up to {sum(counts)}, but total_sv is {n}.")
    for key in header.lines:
        header.check(key, key in header.taken, f"has no place in {svm_type}.")
    classes = np.array(labels, int), np.array(counts, int)
    return Model(svm_type, kernel_type, parameters, *_body(body, k - 1), rho, probability, *classes)


class _Header:
    """The lines up to and including 'SV', in any order."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines: dict[str, tuple[int, list[str]]] = {}
        self.taken: set[str] = set()
        for number, line in lines:
            key, *words = line.split()
            with _at(number):
                if _choice(key, _KEYS) in self.lines:
                    raise ValueError(f"{key} was already given on line {self.lines[key][0]}.")
            self.lines[key] = number, words
            if key == "SV":
                break

    def take(self, key: str, size: int, read: Callable[[str], Any]) -> list[Any]:
        self.check("SV", key in self.lines, f"ends a header that has no {key}.")
        number, words = self.lines[key]
        self.check(key, len(words) == size, f"has {len(words)} values, and needs {size}.")
        self.taken.add(key)
        with _at(number):
            return [read(word) for word in words]

    def check(self, key: str, holds: bool, otherwise: str) -> None:
        with _at(self.lines[key][0]):
            if not holds:
                raise ValueError(f"{key} {otherwise}")


def _parameters(header: _Header, kernel_type: str) -> dict[str, float]:
    """One that the kernel does not have must be valid, and has no effect, as in LIBSVM."""
    readers: dict[str, Any] = dict(degree=_integer, gamma=partial(_real, least=0), coef0=_real)
    needed = KERNEL_PARAMETERS[kernel_type]
    keys = [key for key in readers if key in needed or key in header.lines]
    values = {key: header.take(key, 1, readers[key])[0] for key in keys}
    return {key: values[key] for key in needed}


def _body(lines: list[Line], rivals: int) -> tuple[sparse.csr_array, np.ndarray]:
    """The support vectors and their coefficients."""
    coef, values, columns, starts = array("d"), array("d"), array("q"), [0]
    for number, line in lines:
        words, previous = line.split(), 0
        with _at(number):
            if len(words) < rivals or ":" in words[rivals - 1]:
                raise ValueError(f"too few coefficients: each vector starts with {rivals}.")
            coef.extend(map(_real, words[:rivals]))
            for word in words[rivals:]:
                left, colon, right = word.partition(":")
                if not colon:
                    raise ValueError(f"expected index:value, got {word[:40]!r}.")
                if (index := _integer(left)) == 0:
                    raise ValueError("indices start at 1, but this one is 0. Add 1 to every index.")
                if index <= previous:
                    raise ValueError(f"indices must increase, but {index} follows {previous}.")
                columns.append(index - 1)
                values.append(_real(right))
                previous = index
        starts.append(len(values))
    shape = len(lines), max(columns, default=0) + 1
    vectors = sparse.csr_array((np.array(values), np.array(columns), starts), shape)
    return vectors, np.array(coef).reshape(len(lines), rivals).T


@contextmanager
def _at(number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"line {number}: {error}") from None


def _choice(word: str, options: Collection[str]) -> str:
    if word not in options:
        raise ValueError(f"expected one of {', '.join(options)}, got {word[:40]!r}.")
    return word


def _kernel_type(word: str) -> str:
    if word == "precomputed":
        raise ValueError(
            "the kernel is 'precomputed', so the file holds row numbers in place of its support "
            "vectors. Fit an estimator with kernel='precomputed' on the same matrix."
        )
    return _choice(word, KERNEL_PARAMETERS)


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
