"""The gradient of a solved machine's values on new rows, without solving it again."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.dual.derivative import implicit
from jaxsvm.dual.lanes import own_part
from jaxsvm.dual.problem import Solution
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows, Values, take
from jaxsvm.kernels.wrappers import Prepared, prepared_rows, suited
from jaxsvm.machines.ensembles import OneAgainstOne, pair_rows
from jaxsvm.machines.fitting import Statement
from jaxsvm.machines.machine import Machine


class Point(NamedTuple):
    """What a solution depends on, or the slopes in those."""

    kernel: Kernel
    arguments: dict[str, Values]  # the formulation's own, such as C
    weights: Values


class Solved(NamedTuple):
    rows: Rows
    y: Values
    solution: Solution  # stacked, if there are members
    members: Values  # as `OneAgainstOne` has them, or None for a single machine
    tol: Values


@partial(jax.jit, static_argnames=("kind", "statement", "cache_size"))
@partial(jax.grad, allow_int=True)
def slopes(
    point: Point,
    solved: Solved,
    new: Rows,
    factors: Array,
    *,
    kind: type[Machine],
    statement: Statement,
    cache_size: float,
) -> Any:
    """The gradient of Σ factors · f(new), where f has a column for each pair if there are pairs."""
    kernel, members = suited(point.kernel, solved.rows), solved.members

    def machine(kernel: Kernel, rows: Rows, y: Array, weights: Array, found: Solution) -> Any:
        problem = statement(kernel, rows, y, weights=weights, **point.arguments)
        return kind(problem, implicit(cache_size, problem, found, solved.tol), None)

    if members is None:
        single = machine(kernel, solved.rows, solved.y, point.weights, solved.solution)
        return jnp.vdot(factors, single.decision_function(new))

    prepared = prepared_rows(kernel, solved.rows)
    signs = jnp.repeat(jnp.array([1.0, -1.0]), members.shape[1])

    @jax.checkpoint
    def of_pair(lane: tuple[Array, Solution]) -> Any:
        index, found = lane
        weights = point.weights.at[index].get(mode="fill", fill_value=0)
        binary = machine(Prepared(kernel), take(prepared, index), signs, weights, found)
        return replace(binary, problem=own_part(binary.problem))

    binaries = lax.map(of_pair, (pair_rows(members), solved.solution))
    pairs = OneAgainstOne(
        kernel, solved.rows, None, binaries, jnp.ones(len(members), bool), members
    )
    return jnp.vdot(factors, pairs.pairwise(new))
