"""A fitted kernel machine: f(x) = Σ β k(x, row) + b, with its diagnostics."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.dual.problem import Problem, Solution, Status
from jaxsvm.kernels import Kernel, Linear
from jaxsvm.kernels.product import product
from jaxsvm.kernels.rows import Rows, as_rows, cast, check_like, count


def per_lane(method: Callable[..., Array]) -> Callable[..., Array]:
    """Compile a method, and let it serve the stack of machines that `vmap` returns."""

    @jax.jit
    @wraps(method)
    def mapped(machine: "Machine", *arguments: Any) -> Array:
        def one(machine: "Machine") -> Array:
            return method(machine, *arguments)

        for _ in machine.status.shape:
            one = jax.vmap(one)
        return one(machine)

    return mapped


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Machine:
    """What a `fit_*` function returns: a pytree that can be compiled, vmapped and differentiated.

    A failed fit is a machine too: check `converged`. The three fields are internal.
    """

    problem: Problem
    solution: Solution
    origin: Any  # subtracted from every row, where that leaves the model unchanged, or None

    def decision_function(self, X: Any) -> Array:
        """f(x) for each row of X. It costs only the support vectors."""
        origin = self.origin
        if type(X) is type(origin) is np.ndarray and X.shape[1:] == origin.shape:
            # An estimator's origin has digits that JAX would round away unless x64 is on.
            return replace(self, origin=None)._decision_function(as_rows(X - origin))
        return self._decision_function(as_rows(X))

    @property
    def kernel(self) -> Kernel:
        return self.problem.kernel

    @property
    def dual_coef(self) -> Array:
        """The signed coefficient β of each training row."""
        return self.solution.coef

    @property
    def intercept(self) -> Array:
        """b in f(x) = Σ β k(x, row) + b."""
        offset = self.solution.multipliers[..., 0]
        if type(self.kernel) is Linear and self.origin is not None:
            return offset - (self.coef * self.origin.reshape(*offset.shape, -1)).sum(-1)
        return offset

    @property
    def coef(self) -> Array:
        """w in f(x) = w·x + b, for the `Linear` kernel."""
        if type(self.kernel) is not Linear:
            raise AttributeError("Only a machine with the Linear kernel has a coef.")
        vectors = self.problem.rows.reshape(*self.dual_coef.shape, -1)
        return (self.dual_coef[..., None] * vectors).sum(-2)

    @property
    def status(self) -> Array:
        """How the fit ended, to compare with `Status`."""
        return self.solution.status

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED.value

    @property
    def steps(self) -> Array:
        """The number of pair updates."""
        return self.solution.steps

    @property
    def gap(self) -> Array:
        """The largest violation of the optimality conditions, in the units of `tol`."""
        return self.solution.gap

    @property
    def support(self) -> Array:
        """A mask of the training rows whose coefficient is not 0."""
        return self.dual_coef != 0

    @property
    def free(self) -> Array:
        """A mask of the support vectors strictly inside their bounds."""
        return self.problem.free(self.solution.coef)

    @property
    def bounded(self) -> Array:
        """A mask of the support vectors at their bound."""
        return self.support & ~self.free

    @property
    @per_lane
    def dual_objective(self) -> Array:
        """The objective that the solver maximised, pᵀβ − ½ βᵀHβ."""
        problem, coef = self.problem, self.solution.coef
        return (coef * (problem.linear + problem.ascent(coef, self._field(self.support)))).sum() / 2

    def __repr__(self) -> str:
        shown = "kernel", "converged", "steps", "gap"
        return (
            f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)}' for name in shown)})"
        )

    def _field(self, wanted: Array) -> Array:
        """Kβ at the wanted training rows. The solver's own copy has no derivative."""
        return self.problem.field(self.solution.coef, wanted, self.support)

    @per_lane
    def _decision_function(self, X: Rows) -> Array:
        check_like(X, self.problem.rows)
        X = cast(X, self.dual_coef.dtype)
        new = self.kernel.prepare(X if self.origin is None else X - self.origin)
        old = self.kernel.prepare(self.problem.rows)
        wanted = jnp.ones(count(X), bool)
        sums = product(self.kernel, new, old, self.dual_coef, wanted=wanted, columns=self.support)
        return sums + self.solution.multipliers[0]
