"""SMO as one compiled program, for any number of problems of any length and with any kernel.

XLA compiles a program for fixed shapes, which takes far longer than a small fit. So the arrays of
this program have one length, and their unused part is never read: each pass over the variables is
a loop over chunks, whose number is a value. K comes from a table that the host has filled.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.dual import smo
from jaxsvm.gram.table import CHUNK
from jaxsvm.runtime.arrays import Values, aligned_empty
from jaxsvm.runtime.compiling import native_loop, program
from jaxsvm.runtime.hardware import cpu
from jaxsvm.runtime.workers import in_shares

PLACES = 2**13  # The variables in one call, whose problems lie end to end.
_SMO_COST = 50  # A guess at the nanoseconds that SMO takes for each variable.

T = TypeVar("T")

# With the default preset, XLA would launch each operation of a step by itself, which takes several
# times as long. Further optimisation would only lengthen the compiling.
_OPTIONS: dict[str, Any] = dict(xla_backend_optimization_level=1)
if jax.__version_info__ >= (0, 10):
    _OPTIONS["xla_cpu_opt_preset"] = "CPU_OPT_PRESET_FAST_COMPILE"


class Result(NamedTuple):
    coef: Values
    k_beta: Values  # It is computed from scratch.
    steps: Values  # (problems,)


class Hessian(NamedTuple):
    """The position of H in the table: H[i, j] = table[start[i] + column[j]], plus d[i] if i = j.

    Each array has the shape (problems, length). Within a chunk of `CHUNK` places, the columns are
    consecutive. Those of a smaller chunk may be any, and are gathered.
    """

    start: Values
    column: Values
    diagonal: Values | None  # d


class _Row(NamedTuple):
    start: Array


@dataclass(frozen=True)
class _InChunks(smo.Operations):
    """The operations on one problem, whose variables lie from `first_index` up to `end`."""

    table: Array
    column: Array
    chunk: int
    _: KW_ONLY
    first_index: Array
    end: Array

    def row(self, hessian: Hessian, i: Array) -> _Row:
        return _Row(hessian.start[i])

    def best(self, terms: Callable[[smo.Reader], Sequence[Array]]) -> Sequence[Array]:
        def with_chunk(place: Array, keys: Array) -> Array:
            score = terms(partial(self._read, place, self.chunk))[0]
            return lax.max(keys, smo.sort_keys(score, place + jnp.arange(self.chunk), PLACES))

        keys = self._over_chunks(with_chunk, jnp.full(self.chunk, np.iinfo(np.int64).min))
        i = smo.index_of_largest(keys, PLACES)
        return i, *terms(lambda vector: self._read(i, 1, vector)[0])[1:]

    def after_moves(self, gradient: Array, hessian: Hessian, moves: Sequence[smo.Move]) -> Array:
        rows = [self.row(hessian, move.index) for move in moves]

        def with_chunk(place: Array, gradient: Array) -> Array:
            read = partial(self._read, place, self.chunk)
            chunk = read(gradient)
            for (k, _, change), row in zip(moves, rows, strict=True):
                entries = read(row)
                if hessian.diagonal is not None:
                    entries += (place + jnp.arange(self.chunk) == k) * read(hessian.diagonal)
                chunk -= change * entries
            return lax.dynamic_update_slice(gradient, chunk, (place,))

        return self._over_chunks(with_chunk, gradient)

    def _over_chunks(self, body: Callable[[Array, T], T], state: T) -> T:
        return smo.over_range(lax.while_loop, self.first_index, self.end, self.chunk, body, state)

    def _read(self, place: Array, size: int, vector: Array | _Row) -> Array:
        if not isinstance(vector, _Row):
            return lax.dynamic_slice(vector, (place,), (size,))
        if size in (1, CHUNK):
            return self._read(vector.start + self.column[place], size, self.table)
        places = vector.start + self._read(place, size, self.column)
        return self.table.at[places].get(mode="promise_in_bounds")


def optimise(
    table: np.ndarray,
    chunk: int,
    block: smo.Block,
    group: np.ndarray | None,
    coef: np.ndarray,
    negative_gradient: np.ndarray,
    tol: np.ndarray,
    max_steps: np.ndarray,
) -> Result:
    """Run SMO on each problem, on all cores, and then compute its Kβ from scratch.

    The vectors have the shape (problems, length), in whole chunks. `tol` and `max_steps` have a
    value for each problem. `block.hessian` is a `Hessian`. `block.members` holds a None for each
    group, since `group` gives the group of each variable.
    """
    start, (n, length) = smo.Iterate.of(block, coef, negative_gradient, np.float32), coef.shape
    leaves, structure = jax.tree.flatten((block, group, start, tol, max_steps.astype(np.int32)))

    def call(some: slice) -> Result:
        count = some.stop - some.start
        # JAX reads an aligned array where it lies, and would copy any other.
        rooms = aligned_empty((len(leaves), PLACES), float)
        staged = [
            room.view(leaf.dtype)[: PLACES if leaf.ndim > 1 else PLACES // chunk]
            for room, leaf in zip(rooms, leaves, strict=True)
        ]
        for room, leaf in zip(staged, leaves, strict=True):
            room[: count * leaf[0].size] = leaf[some].ravel()
        sizes = np.array([length, count * length], np.uint32)
        found = _program(table, sizes, *jax.tree.unflatten(structure, staged))
        coef, k_beta = (np.asarray(own)[: count * length].reshape(count, -1) for own in found[:2])
        return Result(coef, k_beta, np.asarray(found.steps)[:count])

    def of_share(share: slice) -> list[Result]:
        firsts = range(share.start, share.stop, PLACES // length)
        return [call(slice(first, min(first + firsts.step, share.stop))) for first in firsts]

    parts = chain.from_iterable(in_shares(of_share, n, _SMO_COST * length))
    return Result._make(map(np.concatenate, zip(*parts, strict=True)))


@partial(program, device=cpu, options=_OPTIONS)
def _program(
    table: Values,
    sizes: Values,
    block: smo.Block,
    group: Array | None,
    start: smo.Iterate,
    tol: Array,
    max_steps: Array,
) -> Result:
    (length, end), gram = sizes, block.hessian._replace(diagonal=None)
    chunk = PLACES // len(tol)  # There is room for a problem in each chunk.
    if group is not None:
        block = block._replace(members=group == jnp.arange(len(block.members))[:, None])

    def of_problem(first: Array, state: tuple) -> tuple:
        (iterate, k_beta, steps), k = state, lax.div(first, length)
        ops = _InChunks(table, gram.column, chunk, first_index=first, end=first + length)
        iterate, taken = smo.take_steps(ops, block, iterate, tol[k], steps[k])

        def add_row(i: Array, k_beta: Array) -> Array:
            own = replace(ops, end=first + length * (iterate.coef[i] != 0))
            return own.after_moves(k_beta, gram, [smo.Move(i, None, -iterate.coef[i])])

        k_beta = smo.over_range(lax.while_loop, first, first + length, 1, add_row, k_beta)
        return iterate, k_beta, steps.at[k].set(taken)

    state = start, jnp.zeros_like(start.coef), max_steps
    last, k_beta, steps = smo.over_range(native_loop, np.uint32(0), end, length, of_problem, state)
    return Result(last.coef, k_beta, steps)
