"""The linear system of the free variables, [H_FF 1; 1ᵀ 0], which every derivative solves."""

import itertools
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.dual.problem import Budget, Problem, default_max_steps
from jaxsvm.dual.semidefinite import solve_semidefinite
from jaxsvm.dual.solver import solve
from jaxsvm.dual.state import failed
from jaxsvm.kernels.ordering import marked_first
from jaxsvm.kernels.rows import take

Sides = tuple[Array, Array]  # one value per variable, and one per group

_COPIES = 4  # matrices that a dense solve holds at once
_matmul = partial(jnp.matmul, precision="highest")


def solve_bordered(
    problem: Problem, free: Array, top: Array, sums: Array, tol: Array, cache_size: float
) -> Sides:
    """v and b with (Hv + b)_F = top_F and Σ v_F = sums, or NaN if the solve fails.

    The system is extended by the identity to the other variables, and to groups with none in F.
    """
    n, any_free = len(free), (problem.members & free).any(1)
    active = jnp.append(free, any_free)

    def apply(unknowns: Array) -> Array:
        v, b = unknowns[:n], unknowns[n:]
        hessian_v = problem.by_variable(problem.field(v, free, free))
        if problem.diagonal is not None:
            hessian_v += problem.diagonal * v
        sides = jnp.append(hessian_v + problem.spread(b), problem.sums(v, free))
        return jnp.where(active, sides, unknowns)

    def invert(_: Any, sides: Array) -> Array:
        stack = jnp.where(active, sides, 0)[None]
        v, b = _lane_solver(cache_size)((problem, free, tol), (stack[:, :n], stack[:, n:]))
        return jnp.where(active, jnp.append(v, b), sides)

    # One vector, since JAX cannot transpose a solve that has a constant among its right sides.
    unknowns = lax.custom_linear_solve(apply, jnp.append(top, sums), invert, symmetric=True)
    return unknowns[:n], unknowns[n:]


def _lane_solver(cache_size: float) -> Any:
    """A function of one system and a stack of right sides.

    Under `vmap`, more right sides join the stack and share a factorisation. Different systems run
    in turn, so that each takes its own branch and only one is in memory.
    """

    @jax.custom_batching.custom_vmap
    def solve_stack(system: tuple[Problem, Array, Array], sides: Sides) -> Sides:
        problem, free, tol = system
        sizes = _dense_sizes(len(free), cache_size * 2**20 / problem.linear.dtype.itemsize)
        branches = [partial(_by_factoring, size, problem, free) for size in sizes]
        if sizes[-1] < len(free):
            branches.append(partial(_by_block_solver, problem, free, tol, cache_size))
        return lax.switch(sum(free.sum() > size for size in sizes), branches, *sides)

    @solve_stack.def_vmap
    def _(lanes: int, batched: list, system: Any, sides: Sides) -> tuple[Sides, tuple[bool, bool]]:
        if any(jax.tree.leaves(batched[0])):
            axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
            in_turn = jax.custom_batching.sequential_vmap(solve_stack)
            return jax.vmap(in_turn, axes)(system, sides), (True, True)
        top, sums = (
            side if is_batched else jnp.broadcast_to(side, (lanes, *side.shape))
            for side, is_batched in zip(sides, batched[1], strict=True)
        )
        v, b = solve_stack(system, (lax.collapse(top, 0, 2), lax.collapse(sums, 0, 2)))
        return (v.reshape(top.shape), b.reshape(sums.shape)), (True, True)

    return solve_stack


def _dense_sizes(n: int, numbers: float) -> list[int]:
    """The few sizes to which F is padded, up to all n variables or the memory budget."""
    sizes = [min(256, n)]
    for size in (min(1024 << k, n) for k in itertools.count()):
        if sizes[-1] == n or _COPIES * size**2 > numbers:
            break
        sizes.append(size)
    return sizes


def _by_factoring(size: int, problem: Problem, free: Array, top: Array, sums: Array) -> Sides:
    """Eliminate the sums by centring within each group, and factor what is left.

    At an optimum the centred Hessian is positive semi-definite, even if the kernel is not.
    """
    index = marked_first(free, size)
    used = index < len(free)
    rows = index if problem.row_map is None else take(problem.row_map, index)
    prepared = take(problem.kernel.prepare(problem.rows), rows)
    hessian = problem.kernel.gram(prepared, prepared).astype(top.dtype)
    hessian = jnp.where(used[:, None] & used, hessian, 0)
    diagonal = used * (0 if problem.diagonal is None else take(problem.diagonal, index))
    # In these units the diagonal is about 1, however much a small weight has raised one entry.
    heights = abs(jnp.diag(hessian)).max() + diagonal
    units = lax.rsqrt(jnp.where(heights > 0, heights, 1))
    hessian = units[:, None] * (hessian + jnp.diag(diagonal)) * units

    members = units * (take(problem.members.T, index).T & used)
    lengths = (members**2).sum(1, keepdims=True)
    averages = members / jnp.where(lengths > 0, lengths, 1)

    def centre(vectors: Array) -> Array:
        return vectors - _matmul(_matmul(vectors, averages.T), members)

    # The directions that centring removes, and the padding, get a curvature of 1.
    filler = _matmul(members.T, averages) + jnp.diag(~used)
    matrix = centre(centre(hessian).T) + filler
    mean_rows = _matmul(averages, hessian)
    top_free = jnp.where(used, units * take(top.T, index).T, 0)
    rest = top_free - _matmul(sums, mean_rows)
    u = solve_semidefinite(matrix, centre(rest), jnp.linalg.norm(rest, axis=1), diagonal > 0)
    v = _matmul(sums, averages) + centre(u)
    b = _matmul(top_free, averages.T) - _matmul(v, mean_rows.T)
    return jnp.zeros_like(top).at[:, index].set(units * v, mode="drop"), b


def _by_block_solver(
    problem: Problem, free: Array, tol: Array, cache_size: float, top: Array, sums: Array
) -> Sides:
    """The system states the optimum of our own programme, with no bounds on F."""
    unbounded = jnp.where(free, jnp.inf, jnp.zeros_like(problem.upper))
    tol = jnp.maximum(tol / 10, jnp.finfo(top.dtype).eps ** (2 / 3))
    budget = Budget(tol, jnp.asarray(default_max_steps(len(free)), jnp.int32))
    counts = jnp.maximum((problem.members & free).sum(1), 1)

    def solve_one(sides: Sides) -> Sides:
        top, sums = sides
        scale = jnp.maximum(abs(top).max(), abs(sums / counts).max())
        scale = jnp.where(scale == 0, 1, scale)
        system = replace(
            problem, linear=top / scale, lower=-unbounded, upper=unbounded, totals=sums / scale
        )
        solution = solve(system, problem.spread(system.totals / counts) * free, budget, cache_size)
        scale = jnp.where(~failed(solution.status) & (solution.gap <= 10 * tol), scale, jnp.nan)
        return scale * solution.coef, scale * solution.multipliers

    return lax.map(solve_one, (top, sums))
