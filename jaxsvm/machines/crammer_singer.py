"""Crammer and Singer's multiclass machine and its fit: one joint QP, with no intercept."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.dual.derivative import is_differentiated
from jaxsvm.dual.joint_problem import JointProblem
from jaxsvm.dual.joint_solver import JointSolution, implicit, solve
from jaxsvm.dual.layout import ONE_DEVICE
from jaxsvm.dual.problem import Budget, Status, failed
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.product import product
from jaxsvm.kernels.rows import Rounded, Rows, count
from jaxsvm.machines.centring import centred
from jaxsvm.machines.checks import weights_under
from jaxsvm.machines.ensembles import Multiclass
from jaxsvm.machines.machine import per_machine
from jaxsvm.machines.padding import Resizing
from jaxsvm.machines.terms import costs_of
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.pytrees import pytree

_MAX_STEPS = 5000


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class CrammerSinger(Multiclass):
    """A score f(x) = Σ β k(x, row) for each class, all fitted together. The fields are internal.

    Attributes
    ----------
    dual_coef : array of shape (n_classes, n_samples)
        The coefficients β. Those of a row add up to 0, and only that of its own class is positive.
    intercept : array of shape (n_classes,)
        Zeros.
    coef : array of shape (n_classes, n_features)
        The weights w, for the `Linear` kernel only.
    support, free, bounded : array of shape (n_samples,)
        Masks of the support vectors, of those whose own β is below C · weight, and of the others.
    slack : array of shape (n_samples,)
        The slack variable ξ of each training row.
    primal_objective, dual_objective : array of shape ()
        The two objectives, which are equal at the optimum.
    converged, status, steps, gap : array of shape ()
        Whether `tol` was met, the `Status`, the Newton steps, and the maximal KKT violation.
    margin : array of shape ()
        √(2 / Σ‖w‖²), which for two classes is the width of the margin.

    References
    ----------
    - Crammer and Singer (2001). On the algorithmic implementation of multiclass kernel-based vector
      machines. Journal of Machine Learning Research 2, 265-292.
    """

    own: Array  # A mask of each row's class.
    costs: Array
    solution: JointSolution
    involved: Array  # A mask of the rows whose coefficients, or their derivatives, may not be 0.
    blank: Array  # NaN if the fit failed, and otherwise 0.

    @property
    def dual_coef(self) -> Values:
        return self.solution.coef.mT

    @property
    def offset(self) -> Values:
        return jnp.broadcast_to(self.blank[..., None], self.present.shape)

    @property
    def status(self) -> Values:
        return self.solution.status

    @property
    def steps(self) -> Values:
        return self.solution.steps

    @property
    def gap(self) -> Values:
        return self.solution.gap

    @property
    def free(self) -> Values:
        return self.support & ~self.bounded

    @property
    def bounded(self) -> Values:
        return self.support & (self.solution.coef.max(-1) >= self.costs)

    @property
    @per_machine
    def slack(self) -> Values:
        rows = self.kernel.prepare(self.rows)
        problem = JointProblem(self.kernel, rows, self.own, self.costs, self.present)
        return problem.slack(self._raw_scores(rows)) + self.blank

    @property
    @per_machine
    def margin(self) -> Values:
        return jnp.sqrt(2 / self._squared_norm())

    @property
    @per_machine
    def primal_objective(self) -> Values:
        losses = jnp.where(jnp.isinf(self.costs), 0, self.costs) * self.slack
        return self._squared_norm() / 2 + losses.sum()

    @property
    @per_machine
    def dual_objective(self) -> Values:
        return (self.own * self.solution.coef).sum() - self._squared_norm() / 2

    @property
    def _primal_coef(self) -> None:
        return None

    def _resized(self, resizing: Resizing) -> Self:
        per_row = partial(resizing.per_row, axis=0)
        own = {name: per_row(getattr(self, name)) for name in ("own", "costs", "involved")}
        coef, scores = per_row(self.solution.coef), per_row(self.solution.scores)
        solution = self.solution._replace(coef=coef, scores=scores)
        return replace(super()._resized(resizing), **own, solution=solution)

    def _squared_norm(self) -> Array:
        scores = self._raw_scores(self.kernel.prepare(self.rows))
        return jnp.maximum((self.solution.coef * scores).sum(), 0)

    def _raw_scores(self, new: Rows) -> Values:
        old, coef = self.kernel.prepare(self.rows), self.solution.coef
        wanted = jnp.ones(count(new), bool)
        sums = product(self.kernel, new, old, coef, wanted=wanted, columns=self.involved)
        return self._from_sums(sums)


@partial(bounded_jit, static_argnames="cache_size")
def fit_crammer_singer(
    cache_size: float,
    kernel: Kernel,
    given: Rounded,
    y: Array,
    C: Array,
    weights: Array,
    start: Array,
    budget: Budget,
) -> CrammerSinger:
    """Fit the machine from checked arguments. `start` is a (classes, rows) `dual_coef`."""
    # No intercept can make up for a shift of a linear kernel's rows.
    rows, origin = centred(kernel, given, weights, ONE_DEVICE, moves_with_rows=False)
    own, costs = y[:, None] == jnp.arange(len(start)), costs_of(C, weights)
    present = (own & (weights != 0)[:, None]).any(0)
    problem = JointProblem(kernel, kernel.prepare(rows), own, costs, present)

    invalid = (C < 0) | ((weights < 0) | (weights != 0) & ~own.any(1)).any() | ~present.any()
    unknown = jnp.isnan(C) | jnp.isnan(weights_under(kernel, weights)).any()
    held = lax.stop_gradient(problem._replace(costs=jnp.where(invalid | unknown, 0, costs)))
    held, differentiated = held.stored(cache_size), is_differentiated((kernel, rows, costs))
    max_steps = _MAX_STEPS if budget.max_steps is None else budget.max_steps
    budget = Budget(lax.stop_gradient(budget.tol), max_steps, differentiated)
    # Vectorised, every fit of a batch would take as many steps as the slowest, in every loop.
    in_turn = jax.custom_batching.sequential_vmap(partial(solve, cache_size=cache_size))
    found = in_turn(held, lax.stop_gradient(start.T), budget)

    status = jnp.where(
        unknown, Status.NON_FINITE, jnp.where(invalid, Status.INFEASIBLE, found.status)
    )
    found = found._replace(
        coef=jnp.where(failed(status), 0, found.coef),
        status=status,
        gap=jnp.where(invalid | unknown, jnp.nan, found.gap),
        polished=found.polished & held.live.any(),
    )
    coef, involved = implicit(problem, held, found, is_differentiated(costs), cache_size)
    # A caller could not mask the gradient of NaN values, so under differentiation only the gradient
    # is NaN.
    blank = jnp.where(failed(status) & ~differentiated, jnp.nan, jnp.zeros_like(C))
    fields = own, costs, found._replace(coef=coef), involved, blank
    return CrammerSinger(kernel, rows, origin, None, present, *fields)  # type: ignore[arg-type]
