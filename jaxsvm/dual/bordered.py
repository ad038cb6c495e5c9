"""The linear system of the free variables, [H_FF 1; 1ᵀ 0], which every derivative solves."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.dual.problem import Budget, Problem, default_max_steps, failed
from jaxsvm.dual.traced import solve
from jaxsvm.kernels.rows import Rows
from jaxsvm.mesh.sharing import on_shards, one_at_a_time
from jaxsvm.runtime import hardware
from jaxsvm.runtime.arrays import matmul
from jaxsvm.runtime.ordering import marked_first

Sides = tuple[Array, Array]  # one value per variable, and one per group

_COPIES = 4  # matrices that a dense solve holds at once


def solve_bordered(
    problem: Problem,
    free: Array,
    pinned: Array,
    top: Array,
    sums: Array,
    tol: Array,
    cache_size: float,
) -> Sides:
    """v and b with (Hv + b)_F = top_F and Σ v_F = sums, or NaN if the solve fails.

    The system is extended by the identity to the other variables, and to groups that are not
    `pinned` by any in F.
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

    # Each has a part in the other, since JAX cannot transpose a solve with a constant right side.
    sides = top + 0 * sums.sum(), sums + 0 * top.sum()
    return lax.custom_linear_solve(apply, sides, invert, symmetric=True)


def _stack_solver(cache_size: float) -> Any:
    """A function of one system and a stack of right sides.

    Under `vmap`, more right sides join the stack and share a factorisation.
    """

    def run(problem: Problem, free: Array, tol: Array, sides: Sides) -> Sides:
        sizes = dense_sizes(problem, cache_size)
        branches = [partial(_by_factoring, size, problem, free) for size in sizes]
        if sizes[-1] < problem.size:
            branches.append(partial(_by_block_solver, problem, free, tol, cache_size))
        n_free = problem.layout.sum(free)
        return lax.switch(sum(n_free > size for size in sizes), branches, *sides)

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
    """The few sizes to which F is padded, up to all the variables or the memory budget."""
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
    """The system on F, padded to a static size, with the sums eliminated by centring in each group.

    At an optimum the centred Hessian is positive semi-definite, even if the kernel is not.
    """

    variables: Array | None  # The one at each place. None if each is at its own.
    rows: Rows  # The prepared row at each place.
    matrix: Array  # The centred Hessian, which is what is left to factor.
    definite: Array  # A mask of the places with a term on the diagonal.
    units: Array
    members: Array
    averages: Array
    mean_rows: Array

    @classmethod
    def of(cls, size: int, problem: Problem, free: Array) -> Self:
        layout, prepared = problem.layout, problem.prepared()
        # If there is room for every variable, the free ones need not be gathered.
        whole = size == problem.size and layout.parts == 1
        index = (
            jnp.arange(size) if whole else layout.queued(marked_first(free, size), len(free), size)
        )

        def get(values: Array) -> Array:
            return values if whole else layout.get(values, index)

        used = get(free)
        if not whole or problem.row_map is not None:
            prepared = layout.rows(prepared, problem.rows_of(index))
        hessian = problem.kernel.gram(prepared, prepared).astype(problem.linear.dtype)
        hessian = jnp.where(used[:, None] & used, hessian, 0)
        diagonal = used * (0 if problem.diagonal is None else get(problem.diagonal))
        # In these units the diagonal is about 1, however much a small weight has raised one entry.
        heights = lax.stop_gradient(abs(hessian).max() + diagonal)
        units = lax.rsqrt(jnp.where(heights > 0, heights, 1))
        hessian = units[:, None] * (hessian + jnp.diag(diagonal)) * units

        members = units * (get(problem.members) & used)
        lengths = (members**2).sum(1, keepdims=True)
        averages = members / jnp.where(lengths > 0, lengths, 1)
        # The directions that centring removes, and the padding, get a curvature of 1.
        filler = matmul(members.T, averages) + jnp.diag(~used)
        matrix = _centred(_centred(hessian, members, averages).T, members, averages) + filler
        parts = matrix, diagonal > 0, units, members, averages, matmul(averages, hessian)
        return cls(None if whole else index, prepared, *parts)

    def get(self, values: Array, layout: Layout = ONE_DEVICE) -> Array:
        """The value at each place, from one for each variable."""
        return values if self.variables is None else layout.get(values, self.variables)

    def solve(self, top: Array, sums: Array, invert: Callable[[Array, Array], Array]) -> Sides:
        """v by place, and b, for a stack of right sides.

        `invert` solves with `matrix`, given the right sides and their magnitudes before centring.
        """
        top = self.units * top
        rest = top - matmul(sums, self.mean_rows)
        u = invert(_centred(rest, self.members, self.averages), jnp.linalg.norm(rest, axis=1))
        v = matmul(sums, self.averages) + _centred(u, self.members, self.averages)
        return self.units * v, matmul(top, self.averages.T) - matmul(v, self.mean_rows.T)


def _centred(vectors: Array, members: Array, averages: Array) -> Array:
    return vectors - matmul(matmul(vectors, averages.T), members)


def _by_factoring(size: int, problem: Problem, free: Array, top: Array, sums: Array) -> Sides:
    system = DenseSystem.of(size, problem, free)
    invert = partial(solve_semidefinite, system.matrix, definite=system.definite)
    v, b = system.solve(system.get(top, problem.layout), sums, invert)
    if system.variables is not None:
        v = jnp.zeros_like(top).at[:, system.variables].set(v, mode="drop")
    return v, b


def _by_block_solver(
    problem: Problem, free: Array, tol: Array, cache_size: float, top: Array, sums: Array
) -> Sides:
    """The system is the optimality condition of a QP with no bounds on F, so solve that."""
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


_ATTEMPTS, _REFINEMENTS = 5, 4


class _Factor(NamedTuple):
    cholesky: Array
    kept: Array
    ridge: Array
    attempts: Array
    settled: Array


def solve_semidefinite(matrix: Array, right: Array, magnitudes: Array, definite: Array) -> Array:
    """A solution of matrix · x = r for each row r of `right`, for a diagonal of about 1.

    Unknowns that depend on earlier ones are held at 0, the same ones for every r, so that forward
    and reverse mode agree. A solution is NaN if its residual is large beside its `magnitudes`.
    The `definite` unknowns can only seem dependent, through rounding, so their residual counts too.
    """
    factor = _factorise(matrix)

    def residual(x: Array, counted: Array) -> Array:
        return jnp.where(counted, right - matmul(x, matrix), 0)

    def refine(_: Array, x: Array) -> Array:
        return x + cho_solve((factor.cholesky, True), residual(x, factor.kept).T).T

    x = lax.fori_loop(0, _REFINEMENTS, refine, jnp.zeros_like(right))
    allowed = jnp.finfo(matrix.dtype).eps ** 0.25 * magnitudes
    errors = jnp.linalg.norm(residual(x, factor.kept | definite), axis=1)
    return jnp.where((errors <= allowed)[:, None], x, jnp.where(right == 0, right, jnp.nan))


def ridge_solver(matrix: Array) -> Callable[[Array], Array]:
    """A differentiable function that solves matrix · x = r for each row r, with one factorisation.

    No unknown is held at 0. The ridge stands in for the curvature that dependent ones lack, so
    they are all treated alike, and each has a huge entry on the diagonal of the inverse.
    """
    cholesky = _factorise(lax.stop_gradient(matrix), drops=False).cholesky

    def solve(_: object, right: Array) -> Array:
        return cho_solve((cholesky, True), right.T).T

    return lambda right: lax.custom_linear_solve(
        lambda x: matmul(x, matrix), right, solve, symmetric=True
    )


def _factorise(matrix: Array, drops: bool = True) -> _Factor:
    """Cholesky with a ridge just above rounding. A pivot that is only ridge is a dependent row."""

    def attempt(last: _Factor) -> _Factor:
        kept, ridge = last.kept, last.ridge
        reduced = jnp.where(kept[:, None] & kept, matrix, 0) + jnp.diag(jnp.where(kept, ridge, 1))
        cholesky = lax.linalg.cholesky(reduced, symmetrize_input=False)
        pivots = jnp.diag(cholesky) ** 2
        dependent, broke_down = drops & (pivots < 4 * ridge), jnp.isnan(pivots).any()
        return _Factor(
            cholesky,
            kept & ~dependent,
            jnp.where(broke_down, 8 * ridge, ridge),
            last.attempts + 1,
            ~broke_down & ~dependent.any(),
        )

    ridge = jnp.asarray(jnp.finfo(matrix.dtype).eps * len(matrix) ** 0.5, matrix.dtype)
    kept = jnp.ones(len(matrix), bool)
    first = _Factor(jnp.zeros_like(matrix), kept, ridge, jnp.array(0), jnp.array(False))
    return lax.while_loop(lambda last: ~last.settled & (last.attempts < _ATTEMPTS), attempt, first)
