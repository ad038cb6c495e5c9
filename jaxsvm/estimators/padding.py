"""Padding to a few sizes, for programs that JAX differentiates, whose shapes follow the rows."""

import numpy as np

from jaxsvm.dual.gram import BLOCK
from jaxsvm.kernels.rows import Rows, count, take
from jaxsvm.kernels.sparse import padded_width
from jaxsvm.runtime.arrays import power_of_two


def padded_size(n: int) -> int:
    """A power of two from 64 up to one block, and beyond it one of four sizes per doubling."""
    return power_of_two(max(n, 64)) if n <= BLOCK else padded_width(n)


def pad_rows(rows: Rows, size: int, filler: int = 0) -> Rows:
    """The rows, filled up with one of them, since not every kernel is defined at 0."""
    return take(
        rows, np.pad(np.arange(count(rows)), (0, size - count(rows)), constant_values=filler)
    )
