"""Padding to a few sizes, so that nearby shapes share one compiled program."""

from dataclasses import replace

import jax
import numpy as np

from jaxsvm.dual.gram import BLOCK
from jaxsvm.dual.lanes import own_part, with_shared
from jaxsvm.estimators.kernel_params import is_precomputed
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import cast
from jaxsvm.machines.machine import Machine

_SMALLEST = 64


def padded_size(n: int) -> int:
    """A power of two up to one block, and beyond it one of four sizes per doubling."""
    power = max(1 << (n - 1).bit_length(), _SMALLEST)
    step = power if power <= BLOCK else power // 8
    return n + -n % step


def pad_last(values: np.ndarray, size: int) -> np.ndarray:
    """Zeros after the last axis. As weights, they remove the rows that padding adds."""
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, size - values.shape[-1])])


def pad_rows(X: np.ndarray, size: int, origin: np.ndarray | None = None) -> np.ndarray:
    """X less its origin, filled up with its first row, since not every kernel is defined at 0."""
    rows = np.empty((size, X.shape[1]))
    np.subtract(X, 0 if origin is None else origin, out=rows[: len(X)])
    rows[len(X) :] = rows[0]
    return rows


def training_rows(kernel: Kernel, X: np.ndarray, origin: np.ndarray | None) -> np.ndarray:
    size = padded_size(len(X))
    return pad_rows(pad_last(X, size) if is_precomputed(kernel) else X, size, origin)


def decision_values(machine: Machine, X: np.ndarray) -> np.ndarray:
    """f(X) in float64, by tiles whose shape does not depend on the number of support vectors."""
    kernel, coef, rows = machine.kernel, np.asarray(machine.dual_coef), machine.problem.rows
    size = padded_size(len(coef))
    if is_precomputed(kernel):
        # Such a training row is known by its position alone.
        X, chunks = pad_last(X, size), [(np.zeros((size, 1)), pad_last(coef, size))]
    else:
        size, support = min(size, BLOCK), np.flatnonzero(coef)
        parts = (support[first : first + size] for first in range(0, len(support), size))
        chunks = [(pad_rows(rows[part], size), pad_last(coef[part], size)) for part in parts]

    values = np.full(len(X), machine.solution.multipliers[0])
    tile_size = min(padded_size(len(X)), BLOCK)
    with jax.enable_x64(True):
        kernel, chunks = jax.device_put((cast(kernel, np.float64), chunks))
        for first in range(0, len(X), tile_size):
            part = X[first : first + tile_size]
            tile = jax.device_put(pad_rows(part, tile_size, machine.origin))
            for sums in [_tile_product(kernel, tile, *chunk) for chunk in chunks]:
                values[first : first + tile_size] += np.asarray(sums)[: len(part)]
    if not np.isfinite(values).all():
        raise ValueError(
            "The kernel gave NaN or infinity on X. Scale it as the training rows were."
        )
    return values


@jax.jit
def _tile_product(kernel: Kernel, A: jax.Array, B: jax.Array, weights: jax.Array) -> jax.Array:
    return (kernel.gram(kernel.prepare(A), kernel.prepare(B)) * weights).sum(1)


def unpadded(machine: Machine, n: int) -> Machine:
    """The machine of the only lane of a padded fit, on the user's n rows, in NumPy arrays."""
    problem, solution = machine.problem, machine.solution
    rows = problem.rows[:n, :n] if is_precomputed(problem.kernel) else problem.rows[:n]
    lanes = jax.device_get((own_part(problem), solution))
    own, solution = jax.tree.map(lambda leaf: leaf[0, :n] if leaf.ndim == 2 else leaf[0], lanes)
    return replace(machine, problem=with_shared(own, problem.kernel, rows), solution=solution)
