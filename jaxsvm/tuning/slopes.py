"""The gradient of a solved machine's values on new rows, without solving it again."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsvm.dual.derivative import implicit
from jaxsvm.dual.problem import Solution
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows
from jaxsvm.kernels.wrappers import suited
from jaxsvm.machines.fitting import BuildProblem
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.pairs import OneAgainstOne
from jaxsvm.runtime.arrays import Values


class Point(NamedTuple):
    """What a solution depends on, or the slopes in those."""

    kernel: Kernel
    arguments: dict[str, Values]  # the formulation's own, such as C
    weights: Values


class Solved(NamedTuple):
    rows: Rows
    y: Values  # The targets, or for pairs the labels.
    solution: Solution
    tol: Values


@partial(jax.jit, static_argnames=("kind", "statement", "class_size", "cache_size"))
@partial(jax.grad, allow_int=True)
def slopes(
    point: Point,
    solved: Solved,
    new: Rows,
    factors: Array,
    *,
    kind: Any,
    statement: BuildProblem,
    class_size: int | None,
    cache_size: float,
) -> Array:
    """The gradient of Σ factors · f(new). With a `class_size`, f has a column for each pair."""
    kernel, (rows, y, solution, tol) = suited(point.kernel, solved.rows), solved

    @jax.checkpoint
    def differentiable(machine: Machine) -> Solution:
        return implicit(cache_size, machine.problem, machine.solution, tol)

    if class_size is None:
        problem = statement(kernel, rows, y, weights=point.weights, **point.arguments)
        single = kind(problem, implicit(cache_size, problem, solution, tol), None)
        return jnp.vdot(factors, single.decision_function(new))

    present, (setting,) = jnp.ones(len(solution.coef) + 1, bool), point.arguments.values()
    given = present, y, point.weights, setting, class_size
    pairs = OneAgainstOne(kernel, rows, None, kind(None, solution, None), *given)
    return jnp.vdot(factors, pairs.resolved(differentiable).pairwise(new))
