"""The cross-validated loss of a classifier, and its gradient, with all folds in one program."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.dual.bursts import solve_in_bursts
from jaxsvm.dual.derivative import implicit
from jaxsvm.dual.feasible import carry_over
from jaxsvm.dual.lanes import over_lanes, own_part
from jaxsvm.dual.problem import Problem, Solution
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows
from jaxsvm.kernels.wrappers import suited
from jaxsvm.machines.svc import svc_lanes
from jaxsvm.tuning.losses import smoothed_hinge


class Folds(NamedTuple):
    """Folds as weights on the same rows: a weight of 0 leaves a row out."""

    rows: Rows
    signs: Any
    training: Any  # (folds, rows)
    validation: Any  # (folds, rows)


class Point(NamedTuple):
    kernel: Kernel
    C: Any


class Evaluation(NamedTuple):
    loss: float
    gradient: Point
    accuracies: np.ndarray  # by fold
    solutions: Solution  # by fold


class CrossValidation:
    """Evaluates one point after another, starting each fold from its last solution."""

    def __init__(self, folds: Folds, tol: float, max_steps: int, cache_size: float) -> None:
        self._folds = jax.device_put(folds)
        self._tol, self._max_steps, self._cache_size = tol, max_steps, cache_size
        self._last: tuple[Problem, Array] | None = None

    def __call__(self, point: Point) -> Evaluation:
        folds = self._folds
        problems = _problems(point, folds)
        earlier, coef = self._last or (problems, np.zeros(folds.training.shape))
        init = _carry_over(own_part(earlier), coef, own_part(problems))
        solutions = solve_in_bursts(problems, init, self._tol, self._max_steps, self._cache_size)
        self._last = problems, solutions.coef
        found = _loss_and_gradient(point, folds, solutions, self._tol, self._cache_size)
        (loss, accuracies), gradient = jax.device_get(jax.block_until_ready(found))
        return Evaluation(float(loss), gradient, accuracies, solutions)


def _problems(point: Point, folds: Folds) -> Problem:
    kernel = suited(point.kernel, folds.rows)
    return svc_lanes(kernel, folds.rows, folds.signs, point.C, folds.training)


_carry_over = jax.jit(jax.vmap(carry_over))


@partial(jax.jit, static_argnames="cache_size")
@partial(jax.value_and_grad, has_aux=True, allow_int=True)
def _loss_and_gradient(
    point: Point, folds: Folds, solutions: Solution, tol: Array, cache_size: float
) -> tuple[Array, Array]:
    def validate(problem: Problem, solution: Solution, weights: Array) -> tuple[Array, Array]:
        coef, multipliers, *_ = implicit(cache_size, problem, solution, tol)
        decision = problem.field(coef, weights > 0, coef != 0) + multipliers[0]
        correct = (decision > 0) == (folds.signs > 0)
        losses = smoothed_hinge(decision, folds.signs)
        return jnp.average(losses, weights=weights), jnp.average(correct, weights=weights)

    problems = _problems(point, folds)
    losses, accuracies = over_lanes(validate, problems, solutions, folds.validation)
    return losses.mean(), accuracies
