"""The bordered system [H_FF 1; 1ᵀ 0] of the free variables F, which every derivative solves."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.dual.cholesky import Index, TiledMatrix, solve_semidefinite
from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.dual.problem import Budget, Problem, default_max_steps, failed
from jaxsvm.dual.traced import solve
from jaxsvm.kernels.rows import Rows
from jaxsvm.mesh.sharing import on_shards, one_at_a_time
from jaxsvm.runtime import hardware
from jaxsvm.runtime.arrays import marked_first, matmul, pieces

Sides = tuple[Array, Array]  # A value for each variable, and a value for each group.

_COPIES = 4  # The matrices of the system's size that a dense solve may hold at once.
_CPU_TILE, _ACCELERATOR_TILE = 256, 1024
_SMALL_ROOM = 512  # The free variables that the smaller of the two matrices has room for.


def solve_bordered(
    problem: Problem,
    free: Array,
    pinned: Array,
    top: Array,
    sums: Array,
    tol: Array,
    cache_size: float,
) -> Sides:
    """Solve (Hv + b)_F = top_F and Σ v_F = sums for v and b, which are NaN if the solve fails.

    The system acts as the identity on the other variables, and on the groups that have no variable
    in F, which are those that are not `pinned`.
    """
    active = free, pinned

    def where_active(sides: Any, others: Any) -> Sides:
        return jax.tree.map(jnp.where, active, sides, others)

    def apply(unknowns: Sides) -> Sides:
        v, b = unknowns
        hessian_v = problem.by_variable(problem.k_beta(jnp.where(free, v, 0), free, free))
        if problem.diagonal is not None:
            hessian_v += problem.diagonal * v
        return where_active((hessian_v + problem.spread(b), problem.sums(v, free)), unknowns)

    def invert(_: Any, sides: Sides) -> Sides:
        stack = tuple(side[None] for side in where_active(sides, (0, 0)))
        v, b = _stack_solver(cache_size)(problem, free, tol, stack)
        return where_active((v[0], b[0]), sides)

    # Each side depends on the other, since JAX cannot transpose a solve with a constant right side.
    sides = top + 0 * sums.sum(), sums + 0 * top.sum()
    return lax.custom_linear_solve(apply, sides, invert, symmetric=True)


def _stack_solver(cache_size: float) -> Any:
    """Return a function that solves one system for a stack of right sides.

    Under `vmap`, more right sides join the stack and share a factorisation.
    """

    def run(problem: Problem, free: Array, tol: Array, sides: Sides) -> Sides:
        size = dense_sizes(problem, cache_size)[-1]
        # XLA clears the room for a matrix before use, so a small system is given less of it.
        rooms = [size] if size <= 2 * _SMALL_ROOM else [_SMALL_ROOM, size]
        branches = [partial(_by_factoring, size, room, problem, free) for room in rooms]
        if size < problem.size:
            branches.append(partial(_by_block_solver, problem, free, tol, cache_size))
        n_free = problem.layout.sum(free)
        return lax.switch(sum(n_free > room for room in rooms), branches, *sides)

    @jax.custom_batching.custom_vmap
    def solve_stack(problem: Problem, *rest: Any) -> Sides:
        return on_shards(run, problem, *rest, axes=(0, None, (1, None)), out_axes=(1, None))

    @solve_stack.def_vmap
    def _(size: int, batched: list, *arguments: Any) -> tuple[Sides, tuple[bool, bool]]:
        if any(jax.tree.leaves(batched[:-1])):
            return one_at_a_time(solve_stack, cache_size, size, batched, *arguments)
        *system, sides = arguments
        top, sums = (
            side if is_batched else jnp.broadcast_to(side, (size, *side.shape))
            for side, is_batched in zip(sides, batched[-1], strict=True)
        )
        v, b = solve_stack(*system, (lax.collapse(top, 0, 2), lax.collapse(sums, 0, 2)))
        return (v.reshape(top.shape), b.reshape(sums.shape)), (True, True)

    return solve_stack


def dense_sizes(problem: Problem, cache_size: float) -> list[int]:
    """List the sizes to which F may be padded, up to all the variables or the memory limit."""
    # Every device factors the whole matrix, within its own share of the memory.
    memory = min(cache_size / problem.layout.parts, hardware.current().memory) * 2**20
    n, numbers = problem.size, memory / problem.linear.dtype.itemsize
    sizes = [min(256, n)]
    for size in (min(1024 << k, n) for k in itertools.count()):
        if sizes[-1] == n or _COPIES * size**2 > numbers:
            break
        sizes.append(size)
    return sizes


class DenseSystem(NamedTuple):
    """The system on F, with the sums eliminated by centring in each group.

    The free variables fill the first of `size` places, and the others are padding. At an optimum
    the centred Hessian is positive semi-definite, even if the kernel is not.
    """

    variables: Array | None  # (size,) The variable at each place. None is the identity.
    rows: Rows  # The prepared row at each place.
    centred: TiledMatrix  # The centred Hessian, which is what is left to factor.
    definite: Array  # (size,) A mask of the places with a term on the diagonal.
    units: Array  # (size,) The scale of each unknown, in which the diagonal is about 1.
    members: Array  # (groups, size) The coefficients of each group's sum, in those units.
    averages: Array  # (groups, size) `members`, with each row divided by its squared norm.
    mean_rows: Array  # (groups, size) The averages times the Hessian.

    @classmethod
    def of(
        cls, size: int, problem: Problem, free: Array, tiling: tuple[int, int] | None = None
    ) -> Self:
        """Gather the system. `tiling` gives the number of tiles across, and the side of a tile.

        By default the matrix is a single tile, and is differentiable.
        """
        layout, prepared, dtype = problem.layout, problem.prepared(), problem.linear.dtype
        across, tile = tiling or (1, size)
        # If one tile has room for every variable, the free ones need not be gathered.
        whole = tile == size == problem.size and layout.parts == 1
        index = (
            jnp.arange(size) if whole else layout.queued(marked_first(free, size), len(free), size)
        )

        def get(values: Array) -> Array:
            return values if whole else layout.get(values, index)

        used = get(free)
        if not whole or problem.row_map is not None:
            prepared = layout.rows(prepared, problem.rows_of(index))
        count = 1 if across == 1 else pieces(used.sum(), tile).astype(jnp.uint32)
        blank = TiledMatrix(jnp.empty((across, across, tile, tile), dtype), count)
        part = blank.part

        def gram_tile(i: Index, j: Index, _: Array) -> Array:
            A, B = (jax.tree.map(partial(part, i=k, axis=0), prepared) for k in (i, j))
            entries = problem.kernel.gram(A, B).astype(dtype)
            return jnp.where(part(used, i)[:, None] & part(used, j), entries, 0)

        gram = blank.map(gram_tile)
        diagonal = used * (0 if problem.diagonal is None else get(problem.diagonal))
        # A small weight can raise one entry of the diagonal far above the others.
        heights = lax.stop_gradient(gram.largest() + diagonal)
        units = lax.rsqrt(jnp.where(heights > 0, heights, 1))
        members = units * (get(problem.members) & used)
        lengths = (members**2).sum(1, keepdims=True)
        averages = members / jnp.where(lengths > 0, lengths, 1)
        mean_rows = units * (gram.times(units * averages) + diagonal * units * averages)
        # Centring subtracts Mᵀ W + Wᵀ M, for the members M and this W. The directions that it
        # removes get a curvature of 1, and so does the padding.
        shifts = mean_rows - (matmul(matmul(mean_rows, averages.T), members) + averages) / 2

        def centred_tile(i: Index, j: Index, entries: Array) -> Array:
            own = jnp.diag((i == j) * part(units**2 * diagonal + ~used, i))
            scaled = part(units, i)[:, None] * entries * part(units, j)
            by_rows = matmul(part(shifts, i).T, part(members, j))
            return scaled + own - by_rows - matmul(part(members, i).T, part(shifts, j))

        parts = gram.map(centred_tile), diagonal > 0, units, members, averages, mean_rows
        return cls(None if whole else index, prepared, *parts)

    @property
    def matrix(self) -> Array:
        """The centred Hessian of a system that has a single tile."""
        return self.centred.tiles[0, 0]

    def get(self, values: Array, layout: Layout = ONE_DEVICE) -> Array:
        """Gather the value at each place from `values`, which has one for each variable."""
        return values if self.variables is None else layout.get(values, self.variables)

    def solve(self, top: Array, sums: Array, invert: Callable[[Array, Array], Array]) -> Sides:
        """Return v, with an entry for each place, and b, for a stack of right sides.

        `invert` solves with `matrix`, given the right sides and their magnitudes before centring.
        """
        top = self.units * top
        rest = top - matmul(sums, self.mean_rows)
        u = invert(_centred(rest, self.members, self.averages), jnp.linalg.norm(rest, axis=1))
        v = matmul(sums, self.averages) + _centred(u, self.members, self.averages)
        return self.units * v, matmul(top, self.averages.T) - matmul(v, self.mean_rows.T)


def _centred(vectors: Array, members: Array, averages: Array) -> Array:
    return vectors - matmul(matmul(vectors, averages.T), members)


def _by_factoring(
    size: int, room: int, problem: Problem, free: Array, top: Array, sums: Array
) -> Sides:
    """Solve a system of at most `room` free variables, whose vectors are padded to `size`."""
    tile = min(_CPU_TILE if hardware.current().is_cpu else _ACCELERATOR_TILE, size)
    system = DenseSystem.of(tile * pieces(size, tile), problem, free, (pieces(room, tile), tile))
    invert = partial(solve_semidefinite, system.centred, definite=system.definite)
    v, b = system.solve(system.get(top, problem.layout), sums, invert)
    if system.variables is not None:
        v = jnp.zeros_like(top).at[:, system.variables].set(v, mode="drop")
    return v, b


def _by_block_solver(
    problem: Problem, free: Array, tol: Array, cache_size: float, top: Array, sums: Array
) -> Sides:
    """Solve the system with the QP solver, as the optimum of a QP that has no bounds on F."""
    unbounded = jnp.where(free, jnp.inf, jnp.zeros_like(problem.upper))
    tol = jnp.maximum(tol / 10, jnp.finfo(top.dtype).eps ** (2 / 3))
    budget = Budget(tol, jnp.asarray(default_max_steps(problem.size), jnp.int32))
    counts = jnp.maximum(problem.counts(free), 1)

    def solve_one(sides: Sides) -> Sides:
        top, sums = sides
        scale = jnp.maximum(problem.layout.max(abs(top), free), abs(sums / counts).max(initial=0))
        scale = jnp.where(scale == 0, 1, scale)
        system = replace(
            problem, linear=top / scale, lower=-unbounded, upper=unbounded, totals=sums / scale
        )
        solution = solve(system, problem.spread(system.totals / counts) * free, budget, cache_size)
        scale = jnp.where(~failed(solution.status) & (solution.gap <= 10 * tol), scale, jnp.nan)
        return scale * solution.coef, scale * solution.multipliers

    return lax.map(solve_one, (top, sums))
