"""A Gram matrix computed once, where its entries would otherwise be computed many times."""

from itertools import combinations_with_replacement
from operator import itemgetter

import jax
import numpy as np

from jaxsvm.estimators import padding
from jaxsvm.estimators.workers import stop_if_abandoned
from jaxsvm.kernels import Kernel, Precomputed
from jaxsvm.kernels.rows import Rows, cast, count
from jaxsvm.kernels.wrappers import suited

_TILE = 256


def padded_rows(kernel: Kernel, rows: Rows, budget: float, devices: int = 1) -> tuple[Kernel, Rows]:
    """The kernel and padded rows to compute with: its matrix, if that fits in `budget` MB."""
    n, rows = count(rows), padding.training_rows(kernel, rows, devices)
    kernel, size = cast(suited(kernel, rows), np.float64), count(rows)
    if 8 * size**2 > budget * 2**20 or type(kernel) is Precomputed:
        return kernel, rows
    prepared, matrix = jax.device_get(prepare(kernel, rows)), np.zeros((size, size))
    length = min(size, _TILE)
    tiles = [slice(first, first + length) for first in range(0, n, length)]
    for a, b in combinations_with_replacement(tiles, 2):
        stop_if_abandoned()
        block = np.asarray(gram(kernel, *(jax.tree.map(itemgetter(t), prepared) for t in (a, b))))
        matrix[b, a], matrix[a, b] = block.T, block
    return Precomputed(), matrix


@jax.jit
def gram(kernel: Kernel, A: Rows, B: Rows) -> jax.Array:
    return kernel.gram(A, B)


@jax.jit
def prepare(kernel: Kernel, rows: Rows) -> Rows:
    return kernel.prepare(rows)
