"""Several classes, as binary machines of each class against the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.kernels import Kernel, Linear
from jaxsvm.kernels.rows import Rows, count
from jaxsvm.kernels.vectors import times
from jaxsvm.kernels.wrappers import Prepared, prepared_rows
from jaxsvm.machines.machine import Outcome, linear_coef, per_machine, prepare_new, with_new_rows
from jaxsvm.machines.svc import Classifier
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.pytrees import pytree


def _by_output(name: str, by_row: bool = False) -> property:
    @per_machine
    def read(machine: "Multiclass") -> Values:
        return machine._each(lambda binary: getattr(binary, name), by_row)

    return property(read, doc=f"Each binary machine's `{name}`.")


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Multiclass(Outcome):
    """One binary machine for each class against the rest. The fields are internal.

    `dual_coef`, `intercept`, `coef` and the diagnostics have an axis over the binary machines,
    while `support`, `status`, `steps` and `gap` sum them up.
    """

    kernel: Kernel
    rows: Rows
    origin: Values | None
    binaries: Classifier  # stacked, without a kernel or rows of their own
    present: Values  # a mask of the classes that have weight
    layout: Layout = field(default=ONE_DEVICE, kw_only=True, metadata={"static": True})

    def decision_function(self, X: Any) -> Array:
        """Compute a score for each row and class.

        Parameters
        ----------
        X : array-like, sparse matrix or pytree of arrays
            The n_queries rows to evaluate, in the form of the training rows.

        Returns
        -------
        scores : Array of shape (n_queries, n_classes)
            A class without weight scores 1 below the lowest.
        """
        machine, rows = with_new_rows(self, X)
        return machine._scores(rows)

    def predict(self, X: Any) -> Array:
        """Predict the class of each row.

        Parameters
        ----------
        X : array-like, sparse matrix or pytree of arrays
            The n_queries rows to evaluate, in the form of the training rows.

        Returns
        -------
        labels : Array of shape (n_queries,)
            The class with the highest score, in 0 … n_classes − 1.
        """
        return self.decision_function(X).argmax(-1)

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

    free = _by_output("free", by_row=True)
    bounded = _by_output("bounded", by_row=True)
    slack = _by_output("slack", by_row=True)
    margin = _by_output("margin")
    primal_objective = _by_output("primal_objective")
    dual_objective = _by_output("dual_objective")

    @per_machine
    def _scores(self, X: Rows) -> Values:
        scores = self._raw_scores(prepare_new(self.kernel, X, self.rows, self.origin))
        lowest = scores.min(1, keepdims=True, where=self.present, initial=jnp.inf)
        return jnp.where(self.present, scores, lowest - 1)

    @property
    def _primal_coef(self) -> Values:
        return self.binaries._primal_coef

    def _raw_scores(self, new: Rows) -> Values:
        if self._primal_coef is not None:
            return self._from_sums(times(self.kernel._features(new), self._primal_coef.T))
        weights, columns = self.dual_coef.T, self.binaries.solution.involved.any(0)
        old = self.kernel._lowered(self.kernel.prepare(self.rows), columns)
        wanted = jnp.ones(count(new), bool)
        sums = self.layout.product(self.kernel, new, old, weights, wanted=wanted, columns=columns)
        return self._from_sums(sums)

    def _each(self, function: Callable[[Classifier], Values], by_row: bool = False) -> Values:
        """The function of each binary machine, stacked. If `by_row`, it has a value per row."""
        kernel, rows = self._prepared()

        def of_binary(binary: Classifier) -> Values:
            return function(replace(binary, problem=binary.problem.with_rows(kernel, rows)))

        return lax.map(of_binary, self.binaries)

    def _prepared(self) -> tuple[Kernel, Rows]:
        """A kernel and rows with which the binary machines share the work of preparing."""
        if self.layout.xp is np:
            return self.kernel, self.rows
        return Prepared(self.kernel), prepared_rows(self.kernel, self.rows)

    def _moved(self, kernel: Kernel, rows: Rows, layout: Layout) -> Self:
        """The same machine, with its rows in another form."""
        return replace(self, kernel=kernel, rows=rows, layout=layout)


def __getattr__(name: str) -> type:
    """Pickles from before format 4 look for `OneAgainstOne` in this module."""
    if name != "OneAgainstOne":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("jaxsvm.machines.pairs").OneAgainstOne
