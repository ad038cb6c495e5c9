"""Padding to a few sizes, so that nearby shapes share one compiled program."""

import jax
import numpy as np

from jaxsvm.dual.gram import BLOCK
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import Rows, count

_SMALLEST = 64


def padded_size(n: int, devices: int = 1) -> int:
    """A power of two up to one block, and beyond it one of four sizes per doubling."""
    power = max(1 << (n - 1).bit_length(), _SMALLEST)
    step = power if power <= BLOCK else power // 8
    size = n + -n % step
    return size + -size % devices


def pad_last(values: np.ndarray, size: int) -> np.ndarray:
    """Zeros after the last axis. As weights, they remove the rows that padding adds."""
    padded = np.zeros((*values.shape[:-1], size), values.dtype)
    padded[..., : values.shape[-1]] = values
    return padded


def pad_rows(rows: Rows, size: int, index: np.ndarray | None = None, filler: int = 0) -> Rows:
    """The rows at `index`, filled up with one of them, since not every kernel is defined at 0."""
    index = np.arange(count(rows)) if index is None else index
    index = np.pad(index, (0, size - len(index)), constant_values=filler)
    return jax.tree.map(lambda leaf: leaf[index], rows)


def cheapest(kernel: Kernel, rows: Rows) -> int:
    """The row to fill up with. The cost of a kernel on text grows with the text."""
    return int(np.count_nonzero(rows, axis=1).argmin()) if kernel._reads_text else 0


def training_rows(kernel: Kernel, rows: Rows, devices: int = 1) -> Rows:
    size, filler = padded_size(count(rows), devices), cheapest(kernel, rows)
    return pad_rows(pad_last(rows, size) if holds_precomputed(kernel) else rows, size, None, filler)
