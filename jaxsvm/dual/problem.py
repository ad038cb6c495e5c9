"""The quadratic program (QP) that every SVM is a case of, and what solving it returns."""

import enum
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows, count
from jaxsvm.runtime.arrays import Values, at, namespace
from jaxsvm.runtime.pytrees import pytree

PER_VARIABLE = "linear", "lower", "upper", "diagonal", "row_map", "group"


class Status(enum.IntEnum):
    """How a fit ended. A machine's `status` is an integer array that compares with these.

    Examples
    --------
    >>> Status(0).name
    'CONVERGED'
    """

    CONVERGED = 0
    """The gap is within `tol`."""
    OUT_OF_STEPS = 1
    """`max_steps` ran out, or rounding errors are as large as `tol`. Scale X, or use float64."""
    INFEASIBLE = 2
    """There is no solution: a hard margin on classes that overlap, or a negative C or weight."""
    NON_FINITE = 3
    """The input holds NaN or infinity, or the kernel overflowed."""


class NoSolution(ValueError):
    """An estimator's parameters are valid, and yet give no model on these rows."""


def failed(status: Values) -> Values:
    """Tell whether the status means that the coefficients are invalid, and not merely rough."""
    return (status == Status.INFEASIBLE.value) | (status == Status.NON_FINITE.value)


@pytree
@dataclass(frozen=True)
class Problem:
    """min ½ βᵀHβ − pᵀβ with H = K[r, r] + diag d, in a box, with a fixed sum in each group.

    A variable whose bounds are both 0 is removed, which serves padding, folds and weights. There
    may be no group at all, and then no sum is fixed and f has no intercept.

    The host solves many small problems as a batch. Every array then has a last axis over the
    problems, so that the same formulas broadcast, and there is no row map.
    """

    kernel: Kernel
    rows: Rows
    linear: Values  # (variables,) p, the linear term.
    lower: Values
    upper: Values
    totals: Values  # (groups,) Σβ in each.
    diagonal: Values | None = None  # d, which is added to the diagonal of K. None means 0.
    row_map: Values | None = None  # r, the row of each variable. None is the identity.
    group: Values | None = None  # The group of each variable. None is one group, or none.
    layout: Layout = field(default=ONE_DEVICE, metadata={"static": True})

    @property
    def xp(self) -> ModuleType:
        return self.layout.xp

    @property
    def size(self) -> int:
        """The number of variables, on all devices."""
        return len(self.linear) * self.layout.parts

    @property
    def members(self) -> Values:
        """A (groups, variables) mask of the variables in each group."""
        xp, n_groups = self.xp, len(self.totals)
        if self.group is None:
            return xp.ones((n_groups, *self.linear.shape), bool)
        return self.group == xp.arange(n_groups).reshape(-1, *[1] * self.linear.ndim)

    @property
    def live(self) -> Values:
        """A mask of the variables that have room to move."""
        return self.lower < self.upper

    @property
    def live_rows(self) -> Values:
        return self.by_row(self.live)

    @property
    def balanced(self) -> Values:
        """Whether Σβ = 0, so that a constant in K changes nothing."""
        return (self.totals.sum(0) == 0) & (len(self.totals) > 0)

    def free(self, coef: Values) -> Values:
        return (self.lower < coef) & (coef < self.upper)

    def with_rows(self, kernel: Kernel | None, rows: Rows) -> Self:
        """Return a copy with this kernel and these rows. Both may be None if stored elsewhere."""
        return replace(self, kernel=kernel, rows=rows)  # type: ignore[arg-type]

    def take(self, variables: np.ndarray) -> Self:
        """Return the problem restricted to these variables. The rows stay as they are."""
        own = {name: getattr(self, name) for name in PER_VARIABLE}
        return replace(self, **jax.tree.map(lambda values: values[variables], own))

    def negative_gradient(self, coef: Values, k_beta: Values, estimates: Values = None) -> Values:
        """Return p − Hβ, the direction in which the objective falls, given Kβ for each row.

        Any `estimates` of the multipliers are subtracted from p first, which keeps the digits of a
        small Kβ.
        """
        linear = self.linear if estimates is None else self.linear - self.spread(estimates)
        direction = linear - self.by_variable(k_beta)
        return direction if self.diagonal is None else direction - self.diagonal * coef

    def best_response(self, residuals: Values) -> Values:
        """Return, for each residual p − f, the β in its box that maximises residual · β − d β² / 2.

        That maximum is the variable's loss in the primal objective.
        """
        xp = self.xp
        coef = xp.where(residuals > 0, self.upper, self.lower)
        if self.diagonal is None:
            return coef
        curved = self.diagonal > 0
        inside = xp.clip(residuals / xp.where(curved, self.diagonal, 1), self.lower, self.upper)
        return xp.where(curved, inside, coef)

    def losses(self, residuals: Values) -> Values:
        """Return each variable's loss in the primal objective. A hard constraint counts as 0."""
        coef = self.best_response(residuals)
        coef = self.xp.where(self.xp.isinf(coef), 0, coef)
        return coef * (residuals if self.diagonal is None else residuals - self.diagonal * coef / 2)

    def prepared(self) -> Rows:
        """Prepare the rows for `kernel.gram`, which may then give K less a constant if Σβ = 0."""
        return self.kernel._less_constant(
            self.kernel.prepare(self.rows), self.live_rows & self.balanced
        )

    def k_beta(self, coef: Values, wanted: Values, columns: Values) -> Values:
        """Compute Kβ, differentiably, for the rows of the `wanted` variables.

        `coef` must be 0 outside the variables that the mask `columns` marks.
        """
        rows = self.prepared()
        weights, wanted, columns = map(self.by_row, (coef, wanted, columns))
        return self.layout.product(self.kernel, rows, rows, weights, wanted=wanted, columns=columns)

    def rows_of(self, variables: Values) -> Values:
        """Return the index of each variable's row. An index past the end stays past the end."""
        if self.row_map is None:
            return variables
        return at(self.row_map, variables, count(self.rows)).astype(variables.dtype)

    def by_variable(self, per_row: Values) -> Values:
        """Give each variable the value of its row."""
        return per_row if self.row_map is None else per_row[self.row_map]

    def by_row(self, per_variable: Values) -> Values:
        """Add up the values of each row's variables. For a mask, tell whether any is set."""
        if self.row_map is None:
            return per_variable
        n, dtype = count(self.rows), per_variable.dtype
        if (xp := namespace(per_variable, self.row_map)) is not np:
            zeros = xp.zeros((n, *per_variable.shape[1:]), dtype).at[self.row_map]
            return zeros.max(per_variable) if dtype.kind == "b" else zeros.add(per_variable)
        if per_variable.ndim > 1:
            return np.array([self.by_row(column) for column in per_variable.T]).T
        return np.bincount(self.row_map, per_variable, n).astype(dtype)

    def by_group(self, mask: Values) -> Values:
        """Split a mask of variables into a (variables, groups) mask, with a column per group."""
        if self.group is None and len(self.totals) == 1:
            return mask[:, None]
        return (mask & self.members).swapaxes(0, 1)

    def spread(self, per_group: Values, otherwise: Values = 0) -> Values:
        """Give each variable the value of its group, or `otherwise` if there are no groups."""
        if self.group is None:
            return per_group[0] if len(per_group) else otherwise
        return self.xp.take_along_axis(per_group, self.group, 0)

    def sums(self, values: Values, mask: Values = None) -> Values:
        """Return the sum of the masked values in each group."""
        masks = self.members.swapaxes(0, 1) if mask is None else self.by_group(mask)
        return self.layout.sum(self.xp.where(masks, values[:, None], 0))

    def sum_each(self, *terms: Values) -> Values:
        """Sum each term over the variables, in one reduction, which compiles faster than many."""
        return self.layout.sum(self.xp.stack(terms, 1))

    def maxima(self, values: Values, mask: Values) -> Values:
        """Return the largest masked value in each group, or −inf where there is none."""
        return self.layout.max(values[:, None], self.by_group(mask))

    def counts(self, mask: Values) -> Values:
        """Count the masked variables in each group."""
        return self.layout.sum(self.by_group(mask))

    def means(self, values: Values, mask: Values) -> Values:
        """Return the mean of the masked values in each group, or 0 where there are none."""
        return self.sums(values, mask) / self.xp.maximum(self.counts(mask), 1)


class Solution(NamedTuple):
    """The coefficients and multipliers that the solver found, and how it ended.

    Pickles hold these fields by position, so a new field goes last and has a default.
    """

    coef: Values  # (variables,) β
    multipliers: Values  # (groups,) One for each sum. With one group, it is the intercept.
    margin_set: Values  # (variables,) A mask. Each multiplier is the mean of p − Hβ over these.
    status: Values
    steps: Values
    gap: Values  # The maximal KKT violation.
    pinned: Values = None  # (groups,) True if the multiplier is unique, and not just a midpoint.
    weights: Values = None  # w = Σ β φ(row), if the solver kept it. It has digits that β lacks.

    @property
    def involved(self) -> Values:
        """A mask of the variables that are not 0, or may leave 0 if the problem changes."""
        return (self.coef != 0) | self.margin_set


class Budget(NamedTuple):
    """The solver's stopping criteria."""

    tol: Values
    max_steps: Values
    polishes: Values = False  # Whether to go on past `tol`, until the active set is certain.
    restarts: bool | None = None  # Whether this is a warm start. Only the host's driver sets it.

    def limited(self, steps: Values) -> "Budget":
        return self._replace(max_steps=namespace(self.max_steps).minimum(self.max_steps, steps))


def default_max_steps(n_variables: int) -> int:
    """Return a finite step limit that is far above what a well-scaled problem needs."""
    return min(10**6 + 10**4 * n_variables, 2 * 10**9)
