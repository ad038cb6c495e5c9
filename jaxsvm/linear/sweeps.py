"""The compiled loop of coordinate descent: one step on each of a list of variables."""

from functools import partial
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxsvm.runtime.arrays import Values, aligned_empty, power_of_two
from jaxsvm.runtime.compiling import native_loop, program
from jaxsvm.runtime.hardware import cpu
from jaxsvm.runtime.workers import stop_if_abandoned

_WIDTH = 8  # The entries in a chunk.
_STEPS = 2**17  # The most steps in one compiled call.
_LEAST = 2**15  # The least length of an array. All are powers of two, since each compiles anew.

_Counted = tuple[Array, Array]  # A loop's counter, and the array that it works on.
_put = partial(lax.dynamic_update_index_in_dim, axis=0)


class Chunks(NamedTuple):
    """A sparse matrix whose rows are cut into chunks of one width, and padded with zeros.

    Its arrays are longer than they need be. The first and the last chunk belong to no row.
    """

    data: Values  # (chunks, width)
    places: Values  # (chunks, width) An entry's column, plus the number of rows.
    row_of: Values  # (chunks,) The row of each chunk.
    first_of: Values  # (rows + 1,) The first chunk of each row.
    rows: int

    @classmethod
    def of(cls, A: sparse.csr_array) -> Self:
        lengths, n = np.diff(A.indptr), A.shape[0]
        counts = np.maximum(-(-lengths // _WIDTH), 1)
        starts = np.r_[1, counts].cumsum()
        index = np.arange(A.nnz) + np.repeat(_WIDTH * starts[:-1] - A.indptr[:-1], lengths)
        shape = _length(starts[-1] + 1), _WIDTH
        data, places = aligned_empty(shape, float), aligned_empty(shape, np.uint32)
        for array, values in (data, A.data), (places, A.indices + n):
            array[: starts[-1]] = 0
            array.ravel()[index] = values
        row_of = np.r_[n, np.arange(n).repeat(counts), n]
        return cls(
            data, places, _padded(row_of.astype(np.uint32)), _padded(starts.astype(np.uint32)), n
        )

    def scaled(self, factors: np.ndarray) -> Self:
        """Multiply each column by its factor."""
        data, used = aligned_empty(self.data.shape, float), slice(self.first_of[self.rows])
        by_entry = np.r_[np.zeros(self.rows), factors].take(self.places[used])
        np.multiply(self.data[used], by_entry, out=data[used])
        return self._replace(data=data)

    def squares(self) -> np.ndarray:
        """Compute the squared length of each row."""
        data = self.data[: self.first_of[self.rows]]
        return np.add.reduceat(np.einsum("ij,ij->i", data, data), self.first_of[: self.rows])


class Terms(NamedTuple):
    """A variable's own part of the objective: ½ curvature x² − linear x + kink |x|, in a box."""

    linear: Values
    curvature: Values
    kink: Values
    lower: Values
    upper: Values
    step_curvature: Values  # The curvature that a step assumes for the rest of the objective.


class Sweeps:
    """Steps that minimise ½ ‖min(v, cap)‖² plus each variable's `Terms`, where v = v₀ + Aᵀx."""

    def __init__(self, A: Chunks, terms: Terms, cap: float = np.inf) -> None:
        table = np.column_stack(np.broadcast_arrays(*terms))
        self._fixed = A, _padded(table), cap

    def __call__(self, order: np.ndarray, x: np.ndarray, v: np.ndarray) -> list[np.ndarray]:
        """Take a step on each variable of `order` in turn, and return the new x and v."""
        joined = _padded(np.r_[x, v])
        for first in range(0, len(order), _STEPS):
            stop_if_abandoned()
            some = order[first : first + _STEPS].astype(np.uint32)
            joined = np.asarray(_steps(*self._fixed, _padded(some, _STEPS), len(some), joined))
        return np.split(joined[: len(x) + len(v)].copy(), [len(x)])


def _length(needed: int, least: int = _LEAST) -> int:
    return power_of_two(max(needed, least))


def _padded(values: np.ndarray, least: int = _LEAST) -> np.ndarray:
    larger = aligned_empty((_length(len(values), least), *values.shape[1:]), values.dtype)
    larger[: len(values)] = values
    return larger


@partial(program, device=cpu)
def _steps(A: Chunks, table: Values, cap: float, order: Values, n: int, joined: Values) -> Array:
    """Take the first n steps of `order` on `joined`, which is x followed by v.

    XLA makes one function of these loops only if each has a few operations, or a single chain of
    them. That is why x and v share an array, and the inner loops find a row's ends by themselves.
    """

    def step(state: _Counted) -> _Counted:
        k, joined = state
        j = order[k]

        def gather(state: _Counted) -> _Counted:
            chunk, sums = state
            entries = joined.at[A.places[chunk]].get(mode="promise_in_bounds")
            return chunk + 1, sums + A.data[chunk] * jnp.minimum(entries, cap)

        first = A.first_of[j], jnp.zeros(_WIDTH)
        end, sums = lax.while_loop(lambda state: A.row_of[state[0]] == j, gather, first)
        own, old = Terms(*table[j]), joined[j]
        numerator = own.step_curvature * old + own.linear - sums.sum()
        numerator -= jnp.clip(numerator, -own.kink, own.kink)
        new = jnp.clip(numerator / (own.step_curvature + own.curvature), own.lower, own.upper)
        change = new - old

        def moves(state: _Counted) -> Array:
            return jnp.where(A.row_of[state[0] - 1] == j, change, 0) != 0

        def scatter(state: _Counted) -> _Counted:
            chunk, joined = state[0] - 1, _put(state[1], new, j)
            for place in np.arange(_WIDTH, dtype=np.uint32):
                i = A.places[chunk, place]
                joined = _put(joined, joined[i] + change * A.data[chunk, place], i)
            return chunk, joined

        return k + 1, lax.while_loop(moves, scatter, (end, joined))[1]

    return native_loop(lambda state: state[0] < n, step, (jnp.uint32(0), joined))[1]
