"""The driver of the `fit_*` functions: the solver as one loop that `jit` and `vmap` can trace."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsvm.dual.algorithm import RUNNING, State, in_feature_space, iterate, start
from jaxsvm.dual.certificate import certified, noise
from jaxsvm.dual.gram import BLOCK, SHORT, WIDE, Gram, StoredGram, exact_sums, working_set_size
from jaxsvm.dual.layout import Layout
from jaxsvm.dual.newton import FeatureSpace, are_few
from jaxsvm.dual.problem import Budget, Problem, Solution
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.base import has_encode
from jaxsvm.kernels.distances import cancellation
from jaxsvm.kernels.product import chunked_sums
from jaxsvm.kernels.rows import Rows, cast, count, take
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.mesh.sharing import SOLUTION_AXES, on_shards, one_at_a_time
from jaxsvm.runtime import hardware
from jaxsvm.runtime.arrays import alternating, at, marked_first, pieces, power_of_two
from jaxsvm.runtime.compiling import bounded_jit

_WRITTEN, _READ = 64, 8  # The rows that the cache writes, and reads, at a time.

_SAMPLE = 16  # The rows from which the rounding error of Kβ is estimated.


def solve(
    problem: Problem, init: Array | None, budget: Budget, cache_size: float, finishes: bool = True
) -> Solution:
    """Solve the problem from the coefficients `init`. `derivative.implicit` adds a derivative.

    If `finishes` is False, a problem of one block ends when SMO stalls, without Newton's method.
    """
    run = partial(_solve_on_device, cache_size, finishes)

    @jax.custom_batching.custom_vmap
    def sharded(problem: Problem, init: Array | None, budget: Budget) -> Solution:
        return on_shards(run, problem, init, budget, axes=(0, None), out_axes=SOLUTION_AXES)

    sharded.def_vmap(partial(one_at_a_time, sharded, cache_size))
    return sharded(*lax.stop_gradient((problem, init, budget)))


def has_stalled(problem: Problem, found: Solution) -> bool:
    """Tell whether a solve with `finishes=False` ran long enough to need Newton's method."""
    in_feature_space = found.weights is not None  # That method always finishes.
    return not in_feature_space and int(found.steps) >= problem.layout.backend.newton_cost(
        problem.size, 0
    )


# With `jit`, this is traced once for each shape, although a `vmap` or a loop asks for it again.
@partial(bounded_jit, static_argnames=("cache_size", "finishes"))
def _solve_on_device(
    cache_size: float, finishes: bool, problem: Problem, init: Array | None, budget: Budget
) -> Solution:
    """Run the algorithm to its end on one device's rows, and check the gap against rounding."""
    gram, prepared = gram_of(problem), problem.prepared()

    def run(gram: Gram, state: State, budget: Budget, finishes: bool) -> State:
        return lax.while_loop(
            lambda carry: carry[0].status == RUNNING,
            lambda carry: iterate(problem, gram, *carry, budget, finishes),
            (state, cache_for(gram, cache_size)),
        )[0]

    features = problem.kernel._features(prepared)
    if are_few(features, count(prepared) * problem.layout.parts):
        # SMO goes first on a problem of one block, since it ends an easy one sooner.
        space = FeatureSpace.of(problem, features)
        if isinstance(gram, StoredGram):
            brief = budget.limited(problem.layout.backend.newton_cost(problem.size, space.width))
            state = in_feature_space(space, run(gram, start(problem, gram, init), brief, False))
        else:
            state = start(problem, space, init)
        state = run(space, state, budget, True)
        error = space.noise(state.primal.weights)
    else:
        state = run(gram, start(problem, gram, init), budget, finishes)
        state, error = _rechecked(problem, gram, state, cancellation(prepared))
    return certified(problem, state, error, budget.tol).solution(problem)


def _rechecked(
    problem: Problem, gram: "StoredGram | TracedGram", state: State, cancellation: Array
) -> tuple[State, Array]:
    """Return the state and an error bound on each row's Kβ, which all its updates have rounded.

    With a stored K, Kβ is computed anew. Otherwise the bound of the rows that are nearest to the
    margin is taken for all rows.
    """
    layout, coef = problem.layout, problem.by_row(state.coef)
    if isinstance(gram, StoredGram):
        terms = gram.matrix * coef
        return state._replace(k_beta=exact_sums(terms)), noise(terms, cancellation)
    nearness = -abs(state.negative_gradient(problem))
    index = problem.rows_of(layout.top(nearness, problem.live, _SAMPLE))
    cancellation = layout.get(jnp.zeros_like(coef) + cancellation, index)
    errors = noise(gram.whole_rows(index) * coef, cancellation)
    return state, jnp.full_like(coef, jnp.sqrt(layout.sum(errors**2) / _SAMPLE))


class RowCache(NamedTuple):
    """A ring buffer of rows of K. Writes are contiguous, so XLA makes them in place."""

    values: Array  # (slots, rows)
    stamps: Array  # For each row, the value of `written` just after it was cached, or 0.
    written: Array

    def load(self, index: Array, compute: Callable[[Array], Array], layout: Layout) -> "RowCache":
        """Return a cache that holds the rows at `index`. Missing rows come from `compute`.

        On a mesh each device has its own columns of every cached row, and its own rows' stamps.
        """
        # Rows that this very call might overwrite count as missing too.
        oldest_safe = jnp.maximum(self.written + len(index) + _WRITTEN - self._ring, 0)
        missing = layout.get(self.stamps <= oldest_safe, index)
        places = marked_first(missing, len(index)).reshape(-1, _WRITTEN)
        chunks = at(index, places, len(self.stamps))

        def write(c: Array, cache: RowCache) -> RowCache:
            slot = cache.written % self._ring
            values = lax.dynamic_update_slice_in_dim(
                cache.values, compute(chunks[c]), slot, 0, allow_negative_indices=False
            )
            stamps = cache.written + jnp.arange(1, _WRITTEN + 1, dtype=cache.written.dtype)
            stamps = cache.stamps.at[chunks[c]].set(stamps, mode="drop")
            return RowCache(values, stamps, cache.written + _WRITTEN)

        return lax.fori_loop(0, pieces(missing.sum(), _WRITTEN), write, self)

    def product(self, index: Array, weights: Array, used: Array, layout: Layout) -> Array:
        """Return weights @ K[index] for the first `used` entries, whose rows must be loaded."""
        slots = (layout.get(self.stamps, index) - 1) % self._ring
        slots = slots.astype(jnp.uint32).reshape(-1, _READ)
        weights = weights.reshape(slots.shape)

        def add(k: Array, total: Array) -> Array:
            """Add several rows in one pass over the total, which is twice as quick as one each."""
            terms = zip(weights[k], slots[k], strict=True)
            return total + sum(weight * self.values[slot] for weight, slot in terms)

        return lax.fori_loop(0, pieces(used, _READ), add, jnp.zeros_like(self.values[0]))

    @property
    def _ring(self) -> int:
        return len(self.values)


def empty_cache(slots: int, n: int, dtype: DTypeLike) -> RowCache:
    values = jnp.zeros((slots - slots % _WRITTEN, n), dtype)
    return RowCache(values, jnp.zeros(n, jnp.int32), jnp.zeros((), jnp.int32))


@dataclass(frozen=True)
class TracedGram:
    """K evaluated on demand, in loops over tiles. It implements `dual.gram.TiledGram`."""

    kernel: Kernel
    rows: Rows  # The prepared rows.
    diagonal: Array
    layout: Layout
    size: int

    @property
    def rounding(self) -> float:
        return float(jnp.finfo(self.diagonal.dtype).eps)

    def block(self, index: Array) -> Array:
        rows = self.layout.rows(self.rows, index)
        return self._entries(rows, rows)

    def product(
        self, cache: RowCache | None, wanted: Array, index: Array, weights: Array
    ) -> tuple[RowCache | None, Array]:
        moved, n_moved = alternating(weights, len(index)), (weights != 0).sum()
        index, weights = at(index, moved, len(wanted)), at(weights, moved)
        if cache is None:
            return cache, self._computed_product(wanted, index, weights, n_moved)
        cache = cache.load(index, self.whole_rows, self.layout)
        return cache, jnp.where(wanted, cache.product(index, weights, n_moved, self.layout), 0)

    def _entries(self, A: Rows, B: Rows) -> Array:
        return self.kernel.gram(A, B).astype(self.diagonal.dtype)

    def _computed_product(self, wanted: Array, index: Array, weights: Array, used: Array) -> Array:
        n, (tile, chunk, *_) = len(wanted), hardware.current()
        size = min(tile * self.size // BLOCK, power_of_two(n))
        tiles = marked_first(wanted, pieces(n, size) * size).reshape(-1, size)
        columns = self.layout.rows(self.rows, index.reshape(-1, chunk))
        weights = weights.reshape(-1, chunk)

        def fill_tile(t: Array, sums: Array) -> Array:
            rows = take(self.rows, tiles[t])
            total = chunked_sums(self.kernel, rows, columns, weights, pieces(used, chunk))
            return sums.at[tiles[t]].set(total, mode="drop")

        n_tiles = jnp.where(used > 0, pieces(wanted.sum(), size), 0)
        return lax.fori_loop(0, n_tiles, fill_tile, jnp.zeros(n, weights.dtype))

    def whole_rows(self, index: Array) -> Array:
        return self._entries(self.layout.rows(self.rows, index), self.rows)


def gram_of(problem: Problem) -> StoredGram | TracedGram:
    """Give access to the problem's K, which is stored if it is one block on one device."""
    dtype = problem.linear.dtype
    kernel, rows = cast((problem.kernel, problem.prepared()), dtype)
    diagonal = kernel.diagonal(rows).astype(dtype)
    if problem.size <= BLOCK and problem.layout.parts == 1:
        return StoredGram(kernel.gram(rows, rows).astype(dtype), diagonal)
    size = working_set_size(problem.size, small_blocks=hardware.current().is_cpu)
    return TracedGram(kernel, rows, diagonal, problem.layout, size)


def cache_for(gram: Gram, cache_size: float) -> RowCache | None:
    """Return an empty cache of at most `cache_size` MB over all devices, or None if none helps."""
    if not isinstance(gram, TracedGram):
        return None

    def is_sparse(node: object) -> bool:
        return isinstance(node, SparseRows)

    n, dtype = len(gram.diagonal) * gram.layout.parts, gram.diagonal.dtype
    width = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(gram.rows))
    slow = has_encode(gram.kernel) or any(map(is_sparse, jax.tree.leaves(gram.rows, is_sparse)))
    cache_size = min(cache_size, hardware.current().memory * gram.layout.parts)
    # Clearing a slot costs a third of filling it, and few problems have more rows on the margin.
    room = cache_size * 2**20 / (n * dtype.itemsize)
    slots = int(min(room, max(6 * BLOCK, n // 8), n + 2 * BLOCK))
    pays = (slow or (width >= WIDE and n > SHORT)) and slots >= 2 * BLOCK
    return empty_cache(slots, len(gram.diagonal), dtype) if pays else None
