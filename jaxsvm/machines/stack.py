"""Several machines on the same rows, which share one evaluation of the kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax.numpy as jnp

from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.kernels import Kernel, Linear
from jaxsvm.kernels.rows import Rows, count, take
from jaxsvm.kernels.vectors import times
from jaxsvm.kernels.wrappers import Prepared, prepared_rows
from jaxsvm.machines.machine import Outcome, linear_coef, per_machine
from jaxsvm.machines.padding import Resizing
from jaxsvm.runtime.arrays import Values


def by_output(name: str, by_row: bool = False) -> property:
    """Make a property that stacks this attribute of each machine. `by_row` is as in `_each`."""

    @per_machine
    def read(machine: "Stack") -> Values:
        return machine._each(lambda binary: getattr(binary, name), by_row)

    return property(read, doc=f"Each machine's `{name}`.")


@dataclass(frozen=True, eq=False, repr=False)
class Stack(Outcome):
    """A stack of machines on the same rows. The fields are internal.

    `dual_coef`, `intercept`, `coef` and the diagnostics have an axis over the machines, while
    `support`, `status`, `steps` and `gap` sum them up.
    """

    kernel: Kernel
    rows: Rows
    origin: Values | None
    binaries: Any  # The machines, stacked, without a kernel or rows of their own.
    layout: Layout = field(default=ONE_DEVICE, kw_only=True, metadata={"static": True})

    @property
    def dual_coef(self) -> Values:
        return self.binaries.dual_coef

    @property
    def offset(self) -> Values:
        return self.binaries.offset

    @property
    def intercept(self) -> Values:
        if type(self.kernel) is not Linear or self.origin is None:
            return self.offset
        return self.offset - (self.coef * self.origin.reshape(*self.status.shape, 1, -1)).sum(-1)

    @property
    def coef(self) -> Values:
        if self._primal_coef is not None:
            return self._primal_coef
        return linear_coef(self.kernel, self.rows, self.dual_coef)

    @property
    def status(self) -> Values:
        return self.binaries.status.max(-1)

    @property
    def steps(self) -> Values:
        return self.binaries.steps.sum(-1)

    @property
    def gap(self) -> Values:
        return self.binaries.gap.max(-1)

    @property
    def support(self) -> Values:
        return (self.dual_coef != 0).any(-2)

    free = by_output("free", by_row=True)
    bounded = by_output("bounded", by_row=True)
    slack = by_output("slack", by_row=True)
    primal_objective = by_output("primal_objective")
    dual_objective = by_output("dual_objective")

    @property
    def _primal_coef(self) -> Values:
        return self.binaries._primal_coef

    def _raw_scores(self, new: Rows) -> Values:
        """Compute the (rows, machines) values f(x) of prepared rows."""
        if self._primal_coef is not None:
            return self._from_sums(times(self.kernel._features(new), self._primal_coef.T))
        weights, columns = self.dual_coef.T, self.binaries.solution.involved.any(0)
        old = self.kernel._less_constant(self.kernel.prepare(self.rows), columns)
        wanted = jnp.ones(count(new), bool)
        sums = self.layout.product(self.kernel, new, old, weights, wanted=wanted, columns=columns)
        return self._from_sums(sums)

    @property
    def _balanced(self) -> bool:
        return True

    def _each(self, function: Callable[[Any], Values], by_row: bool = False) -> Values:
        """Stack function(machine) over the machines. If `by_row`, it has a value for each row."""
        kernel, rows = self._prepared()

        def of_machine(number: Values) -> Values:
            own = take(self.binaries, number)
            layout = self.layout if self.layout.xp is not jnp else own.layout
            return function(own._moved(kernel, rows, layout))

        return self.layout.of_one.map(of_machine, self.layout.xp.arange(len(self.binaries.status)))

    def _prepared(self) -> tuple[Kernel, Rows]:
        """Return a kernel and rows with which the machines share the work of preparing."""
        if self.layout.xp is not jnp:
            return self.kernel, self.rows
        return Prepared(self.kernel), prepared_rows(self.kernel, self.rows)

    def _resized(self, resizing: Resizing) -> Self:
        """Return the same machines with rows of weight 0 appended or cut off."""
        binaries = self.binaries and self.binaries._resized(resizing)
        return replace(self, rows=resizing.rows(self.rows), binaries=binaries)

    def _moved(self, kernel: Kernel, rows: Rows, layout: Layout) -> Self:
        """Return the same machines with their rows in another form."""
        return replace(self, kernel=kernel, rows=rows, layout=layout)
