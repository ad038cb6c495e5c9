"""Padding to a few sizes, for programs that JAX differentiates, whose shapes follow the rows."""

from typing import Any

import numpy as np
from scipy import sparse

from jaxsvm.dual.gram import BLOCK
from jaxsvm.kernels.host import unpadded
from jaxsvm.kernels.matrix import Matrix, dense
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import Rows, count, take
from jaxsvm.kernels.sparse import SparseRows, padded_width
from jaxsvm.kernels.text.base import lengths_of, padded_texts
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.pairs import OneAgainstOne
from jaxsvm.runtime.arrays import padded, power_of_two


def padded_size(n: int) -> int:
    """A power of two from 64 up to one block, and beyond it one of four sizes per doubling."""
    return power_of_two(max(n, 64)) if n <= BLOCK else padded_width(n)


def pad_rows(rows: Rows, size: int, filler: int = 0) -> Rows:
    """The rows, filled up with one of them, since not every kernel is defined at 0."""
    return take(
        rows, np.pad(np.arange(count(rows)), (0, size - count(rows)), constant_values=filler)
    )


def traced_rows(machine: Machine | OneAgainstOne, X: Matrix | None, size: int) -> Rows:
    """New rows, or else the training rows, as a compiled program takes them: `size` of them.

    Sparse rows and texts are at least as long as the training rows, so that few shapes compile.
    """
    training: Any = unpadded(machine.rows)
    if X is None:
        rows = training
    elif sparse.issparse(training):
        rows = sparse.csr_array(X)
    else:
        rows = dense(X) if machine.origin is None else dense(X) - machine.origin
    if holds_precomputed(machine.kernel):
        rows = padded(rows, padded_size(len(training)))
    if not sparse.issparse(rows):
        return pad_rows(rows, size)
    if rows.dtype.kind == "f":
        return pad_rows(SparseRows.of(rows, np.diff(training.indptr).max()), size)
    # The cost of a kernel on text grows with the text, so the shortest one fills up.
    texts = padded_texts(rows, max(lengths_of(training).max(), 16))
    return pad_rows(texts, size, filler=int(lengths_of(rows).argmin()))
