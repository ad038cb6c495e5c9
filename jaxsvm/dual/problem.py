"""The quadratic programme that every SVM is a case of, and what solving it returns."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows, Values, count


class Status(enum.IntEnum):
    """How a fit ended. A machine's `status` is an integer array that compares with these.

    Examples:
        >>> Status(0).name
        'CONVERGED'
    """

    CONVERGED = 0
    """The gap is within `tol`."""
    OUT_OF_STEPS = 1
    """`max_steps` ran out, or rounding left no step that helps. Scale X, or use float64."""
    INFEASIBLE = 2
    """There is no solution: a hard margin on classes that overlap, or a negative C or weight."""
    NON_FINITE = 3
    """The input holds NaN or infinity, or the kernel overflowed."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """min ½ βᵀHβ − pᵀβ with H = K[r, r] + diag d, in a box, with a fixed sum in each group.

    A variable whose bounds are both 0 is removed, which serves padding, folds and weights.
    """

    kernel: Kernel
    rows: Rows
    linear: Values  # p
    lower: Values
    upper: Values
    totals: Values  # Σβ in each group
    diagonal: Values = None  # d; None is 0
    row_map: Values = None  # r, the row of each variable; None is the identity
    group: Values = None  # the group of each variable; None is a single group
    layout: Layout = field(default=ONE_DEVICE, metadata={"static": True})

    @property
    def size(self) -> int:
        """The number of variables, on all devices."""
        return self.linear.shape[-1] * self.layout.parts

    @property
    def members(self) -> Array:
        """A (groups, variables) mask of the variables in each group."""
        if self.group is None:
            return jnp.ones((1, len(self.linear)), bool)
        return self.group == jnp.arange(len(self.totals))[:, None]

    @property
    def live(self) -> Array:
        """A mask of the variables that have room to move."""
        return self.lower < self.upper

    def free(self, coef: Values) -> Values:
        return (self.lower < coef) & (coef < self.upper)

    def ascent(self, coef: Array, field: Array) -> Array:
        """p − Hβ, the direction in which the objective improves, from field = Kβ by row."""
        ascent = self.linear - self.by_variable(field)
        return ascent if self.diagonal is None else ascent - self.diagonal * coef

    def field(self, coef: Array, wanted: Array, columns: Array) -> Array:
        """Kβ by row, differentiably, at the `wanted` variables, where β is 0 outside `columns`."""
        rows = self.kernel.prepare(self.rows)
        weights, wanted, columns = map(self.by_row, (coef, wanted, columns))
        return self.layout.product(self.kernel, rows, rows, weights, wanted=wanted, columns=columns)

    def by_variable(self, per_row: Array) -> Array:
        """The value of each variable's row."""
        if self.row_map is None:
            return per_row

        def looked_up(per_row: Array, row_map: Array) -> Array:
            return per_row[self.layout.own(row_map, len(per_row))]

        return self.layout.by_shard(looked_up, 0, 0)(per_row, self.row_map)

    def by_row(self, per_variable: Array) -> Array:
        """The sum over each row's variables, or for a mask, whether any is set."""
        if self.row_map is None:
            return per_variable
        n = count(self.rows) // self.layout.devices

        def gathered(values: Array, row_map: Array) -> Array:
            zeros = jnp.zeros(n, values.dtype).at[self.layout.own(row_map, n)]
            return zeros.max(values) if values.dtype == bool else zeros.add(values)

        return self.layout.by_shard(gathered, 0, 0)(per_variable, self.row_map)

    def spread(self, per_group: Array) -> Array:
        """The value of each variable's group."""
        return per_group[0] if self.group is None else per_group[self.group]

    def sums(self, values: Array, mask: Array | bool = True) -> Array:
        """The sum of the masked values in each group."""
        return self.layout.sum(jnp.where(self.members & mask, values, 0))

    def counts(self, mask: Array) -> Array:
        """The number of masked variables in each group."""
        return self.layout.sum(self.members & mask)

    def means(self, values: Array, mask: Array) -> Array:
        """The mean of the masked values in each group, or 0 where there are none."""
        return self.sums(values, mask) / jnp.maximum(self.counts(mask), 1)


class Solution(NamedTuple):
    coef: Values  # β
    multipliers: Values  # of each group's sum; with one group, the intercept
    anchors: Values  # a mask: each multiplier is the mean of p − Hβ over these
    status: Values
    steps: Values
    gap: Values
    pinned: Values = None  # whether each group's anchors are on the margin, or an interval's ends

    @property
    def involved(self) -> Values:
        """A mask of the variables that are not 0, or may leave 0 if the problem changes."""
        return (self.coef != 0) | self.anchors


class Budget(NamedTuple):
    """When to stop."""

    tol: Values
    max_steps: Values


def default_max_steps(n_variables: int) -> int:
    """Far more pair updates than a well-scaled problem needs, and few enough to end."""
    return min(10**6 + 10**4 * n_variables, 2 * 10**9)
