"""A fitted kernel machine: f(x) = Σ β k(x, row) + b, with its diagnostics."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxsvm.dual.layout import Layout
from jaxsvm.dual.problem import Problem, Solution, Status, failed
from jaxsvm.io import legacy
from jaxsvm.kernels import Kernel, Linear
from jaxsvm.kernels.base import has_encode, is_encoded
from jaxsvm.kernels.capture import as_given
from jaxsvm.kernels.rows import (
    Rounded,
    Rows,
    cast,
    check_like,
    count,
    float_dtype,
    fresh_views,
    host_array,
)
from jaxsvm.kernels.sparse import SparseRows, in_form_of
from jaxsvm.kernels.vectors import times
from jaxsvm.kernels.wrappers import is_users
from jaxsvm.machines.calling import Result, shapes_of, takes_one_row
from jaxsvm.machines.checks import check_rows, known
from jaxsvm.machines.padding import Resizing, call_padded, map_padded
from jaxsvm.runtime.arrays import Values, matmul, namespace
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.pytrees import pytree
from jaxsvm.runtime.settings import standard_numerics

M = TypeVar("M", bound=Any)


def per_machine(method: Callable[..., Values]) -> Callable[..., Values]:
    """Compile a machine's method, and let it serve the stack of machines that `vmap` returns.

    For a machine on the host, the method runs in NumPy as it is.
    """

    @standard_numerics()
    def mapped(machine: Any, *arguments: Rows) -> Values:
        def one(machine: Outcome) -> Values:
            return method(machine, *arguments)

        for _ in machine.status.shape:
            one = jax.vmap(one)
        return machine.layout.whole(one(machine))

    @bounded_jit
    @wraps(method)
    def compiled(machine: Any, *arguments: Rows) -> Values:
        return machine.layout.entered(mapped)(machine, *arguments)

    @wraps(method)
    def called(machine: Any, *arguments: Rows) -> Values:
        if machine.layout.xp is np:
            with np.errstate(all="ignore"):
                return method(machine, *arguments)
        return call_padded(compiled, fresh_views(machine), *machine.layout.adopted(arguments))

    return called


@partial(bounded_jit, static_argnames=("rule", "filler"))
def _labels(values: Array, status: Array, rule: Callable[[Array], Array], filler: int) -> Array:
    """Apply `rule` to the values, and put `filler` where they are NaN or the fit failed."""
    labels = rule(values)
    undefined = jnp.isnan(values).any(tuple(range(labels.ndim, values.ndim)))
    return jnp.where(undefined | failed(status).reshape(*status.shape, 1), filler, labels)


class Outcome(Result):
    """The base class of every fitted machine, single or stacked, which tells how the fit ended."""

    @property
    def status(self) -> Values:
        raise NotImplementedError

    @property
    def _ended(self) -> Values:
        return self.status

    def _is_one_row(self: Any, X: Any) -> bool:
        rows, axes = self.rows, np.ndim(self.status) + 1
        if isinstance(rows, SparseRows):
            return not sparse.issparse(X) and shapes_of(X) == [(rows.width,)]
        if has_encode(self.kernel) and getattr(rows, "dtype", np.dtype(float)).kind in "iu":
            # A vector of numbers is one encoded row, or one series.
            return isinstance(X, Array | np.ndarray) and X.dtype.kind in "iuf" and X.ndim == 1
        return shapes_of(X) == [leaf.shape[axes:] for leaf in jax.tree.leaves(rows)]

    @property
    def converged(self) -> Values:
        return self.status == Status.CONVERGED.value

    @property
    def offset(self) -> Values:
        """The intercept for rows from which the origin has been subtracted."""
        raise NotImplementedError

    def _from_sums(
        self, sums: Values, own: Callable[[], Values] | None = None, given: Values | None = None
    ) -> Values:
        """Compute f(x) from Σ β k(x, row). An SVDD is `given` k(x, x), or calls `own` for it."""
        return sums + self.offset

    def _raise_if_failed(self) -> None:
        """Raise if this is one machine, and its fit is known to have failed."""
        status = known(self.status)
        if status is not None and not status.shape and failed(status):
            raise ValueError(
                f"This machine's fit failed with the status {Status(status.item()).name}, so it "
                "has no decision function. See jaxsvm.Status for the causes."
            )

    def _labels(self, values: Array, rule: Callable[[Array], Array], filler: int) -> Array:
        """Turn values into labels by `rule`. `filler` is no label, and marks a failure."""
        self._raise_if_failed()
        label = partial(_labels, status=self.status, rule=rule, filler=filler)
        return label(values) if self.status.shape else map_padded(label, values)

    def __getstate__(self) -> dict[str, Any]:
        return legacy.stamped(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(legacy.current(state))

    def __repr__(self) -> str:
        shown = {
            name: getattr(self, name) for name in ("kernel", "converged", "status", "steps", "gap")
        }
        if not isinstance(self.status, jax.core.Tracer) and not self.status.shape:
            shown["status"] = Status(int(self.status)).name
        return f"{type(self).__name__}({', '.join(f'{key}={shown[key]}' for key in shown)})"


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Machine(Outcome):
    """What a `fit_*` function returns: a pytree that can be compiled, vmapped and differentiated.

    A failed fit is a machine too: check `converged`. The fields are internal.
    """

    problem: Problem
    solution: Solution
    origin: Values | None  # Subtracted from every row, where that leaves the model unchanged.

    moves_with_rows: ClassVar[bool] = True  # Whether a linear machine follows a shift of the rows.
    separates_two_classes: ClassVar[bool] = False  # Whether y holds two labels.

    @classmethod
    def of(cls, problem: Problem, solution: Solution, origin: Values | None, tol: Values) -> Self:
        """Build the machine of a solution that was found with the tolerance `tol`."""
        return cls(problem, solution, origin)

    @classmethod
    def scaled_tol(cls, tol: Values, problem: Problem, sample_gram: Callable[[], Values]) -> Values:
        """Return the gap to reach. `sample_gram` computes K on some rows that have weight."""
        return tol

    @classmethod
    def scale(cls, problem: Problem, solution: Solution) -> Values:
        """Return a size that the gap must be well below for f to mean anything."""
        return np.inf

    @classmethod
    def starts_at_zero(cls, problem: Problem) -> bool:
        """Tell whether β = 0 is known to be feasible before tracing."""
        return isinstance(problem.totals, np.ndarray) and not problem.totals.any()

    @classmethod
    def gathers_rows(cls, problem: Problem) -> bool:
        """Tell whether the traced solver needs a copy of the row for each variable."""
        return False

    @takes_one_row
    def decision_function(self, X: Any) -> Array:
        """Compute f(x) for each row, from the support vectors alone.

        Parameters
        ----------
        X : array-like, sparse matrix or pytree of arrays
            The n_queries rows to evaluate, in the form of the training rows, or a single row.

        Returns
        -------
        values : Array of shape (n_queries,)
            The value of the decision function.
        """
        machine, rows = with_new_rows(self, X)
        return machine._decision_function(rows)

    @property
    def kernel(self) -> Kernel:
        return as_given(self.problem.kernel)

    @property
    def rows(self) -> Rows:
        return self.problem.rows

    @property
    def layout(self) -> Layout:
        return self.problem.layout

    @property
    def dual_coef(self) -> Values:
        """The signed coefficient β of each training row."""
        return self.solution.coef

    @property
    def unit(self) -> Values:
        """The factor by which the solver's β exceeds `dual_coef`."""
        return namespace(self.gap).ones_like(self.gap)

    @property
    def offset(self) -> Values:
        multipliers = self.solution.multipliers
        return multipliers.sum(-1) / max(multipliers.shape[-1], 1)

    @property
    def intercept(self) -> Values:
        """b in f(x) = Σ β k(x, row) + b."""
        offset = self.offset
        if type(self.problem.kernel) is Linear and self.origin is not None:
            return offset - (self.coef * self.origin.reshape(*offset.shape, -1)).sum(-1)
        return offset

    @property
    def coef(self) -> Values:
        """w in f(x) = w·x + b, for the `Linear` kernel."""
        if type(self.problem.kernel) is Linear and self._primal_coef is not None:
            return self._primal_coef
        return linear_coef(self.problem.kernel, self.rows, self.dual_coef[..., None, :])[..., 0, :]

    @property
    def status(self) -> Values:
        """How the fit ended, to compare with `Status`."""
        return self.solution.status

    @property
    def steps(self) -> Values:
        """The number of SMO steps."""
        return self.solution.steps

    @property
    def gap(self) -> Values:
        """The largest violation of the optimality conditions, in the units of `tol`."""
        return self.solution.gap

    @property
    def support(self) -> Values:
        """A mask of the training rows whose coefficient is not 0."""
        return self.dual_coef != 0

    @property
    def free(self) -> Values:
        """A mask of the support vectors strictly inside their bounds."""
        return self.problem.free(self.solution.coef)

    @property
    def bounded(self) -> Values:
        """A mask of the support vectors at their bound."""
        return self.support & ~self.free

    @property
    @per_machine
    def dual_objective(self) -> Values:
        """The objective that the solver maximised, pᵀβ − ½ βᵀHβ."""
        problem, coef = self.problem, self.solution.coef
        linear = (
            problem.linear
            if problem.diagonal is None
            else problem.linear - problem.diagonal * coef / 2
        )
        return (coef * linear).sum() - self._squared_norm() / 2

    @classmethod
    def variables(cls, dual_coef: Array, problem: Problem) -> Values:
        """Convert `dual_coef` back to the variables of the QP, as a start for the solver."""
        return dual_coef

    @property
    def _primal_coef(self) -> Values:
        """The weights w = Σ β φ(row) if the solver kept them, and otherwise None."""
        weights = self.solution.weights
        return None if weights is None else weights / self.unit[..., None]

    @property
    def _balanced(self) -> Values:
        return self.problem.balanced

    @property
    def _involved(self) -> Values:
        """A mask of the training rows whose coefficient, or its derivative, may not be 0."""
        return self.problem.by_row(self.solution.involved)

    def _k_beta(self, wanted: Array) -> Values:
        """Compute Kβ at the `wanted` training rows. The solver's own copy has no derivative."""
        return self._sums(self.problem.kernel.prepare(self.rows), wanted)

    def _squared_norm(self) -> Values:
        """Compute ‖w‖² = βᵀKβ."""
        if self._primal_coef is not None:
            return (self._primal_coef**2).sum()
        return self.layout.xp.maximum((self.dual_coef * self._k_beta(self._involved)).sum(), 0)

    def _residuals(self) -> Values:
        """Compute p − Kβ less the multiplier for each variable, or 0 for a removed one."""
        problem = self.problem
        used = (problem.lower != 0) | (problem.upper != 0)
        residuals = problem.linear - problem.by_variable(self._k_beta(problem.by_row(used)))
        return problem.xp.where(used, residuals - problem.spread(self.solution.multipliers), 0)

    def _primal_objective(self) -> Values:
        """Compute the objective of the problem whose dual is the QP."""
        tied = (self.problem.totals * self.solution.multipliers).sum()
        return self._squared_norm() / 2 + self.problem.losses(self._residuals()).sum() + tied

    @per_machine
    def _decision_function(self, X: Rounded, diagonal: Array | None = None) -> Values:
        new = prepare_new(self.problem.kernel, X, self.rows, self.origin)
        return self._from_sums(self._sums(new), lambda: self.problem.kernel.diagonal(new), diagonal)

    def _moved(self, kernel: Kernel, rows: Rows, layout: Layout) -> Self:
        """Return the same machine with its rows in another form."""
        return replace(self, problem=replace(self.problem, kernel=kernel, rows=rows, layout=layout))

    def _resized(self, resizing: Resizing) -> Self:
        """Return the same machine with rows of weight 0 appended or cut off."""
        problem, solution = resizing.problem(self.problem), resizing.solution(self.solution)
        return replace(self, problem=problem, solution=solution)

    def _sums(self, new: Rows, wanted: Array | None = None) -> Values:
        """Compute Σ β k(x, row) for prepared rows, or only for the `wanted` ones."""
        if self._primal_coef is not None:
            return times(self.problem.kernel._features(new), self._primal_coef)
        return self.layout.product(
            self.problem.kernel,
            new,
            self.problem.prepared(),
            self.dual_coef,
            wanted=jnp.ones(count(new), bool) if wanted is None else wanted,
            columns=self._involved,
        )


def with_new_rows(machine: M, X: Any) -> tuple[M, Rounded]:
    """Check a user's X, and return the machine to evaluate and the rows for `prepare_new`."""
    origin = machine.origin
    # An estimator's origin has digits that JAX would round away, so NumPy subtracts that one.
    exact = host_array(X) if type(origin) is np.ndarray else None
    if exact is not None and exact.shape[1:] == origin.shape:
        machine, X = replace(machine, origin=None), exact - origin
    rows = machine.kernel._rows(X)
    check_rows(machine.kernel, rows)
    return machine, Rounded(rows) if machine.origin is None else Rounded.of(X, rows)


def prepare_new(kernel: Kernel, given: Rounded, training: Rows, origin: Array | None) -> Rows:
    """Give new rows the form and dtype of the `training` rows, centre them and prepare them."""
    X = in_form_of(given.rows, training)
    if not (has_encode(kernel) and is_encoded(training)):
        check_like(X, training)
    X = cast(X, float_dtype(training))
    if not is_users(kernel):
        # A kernel may have a finite limit at infinity, whereas NaN always reaches f.
        X = jax.tree.map(_without_infinity, X)
    return kernel.prepare(given._replace(rows=X).less(origin))


def _without_infinity(values: Array) -> Array:
    return jnp.where(jnp.isinf(values), jnp.nan, values) if values.dtype.kind == "f" else values


@standard_numerics()
def linear_coef(kernel: Kernel, rows: Rows, dual_coef: Array) -> Values:
    """Compute w = Σ β row for each row of `dual_coef`."""
    if type(kernel) is not Linear:
        raise AttributeError("Only a machine with the Linear kernel has a coef.")
    if isinstance(rows, SparseRows):

        def add_up(indices: Array, values: Array, coef: Array) -> Values:
            return jnp.zeros(rows.width, coef.dtype).at[indices].add(coef[:, None] * values)

        entries = rows.indices[..., None, :, :], rows.values[..., None, :, :]
        return jnp.vectorize(add_up, signature="(n,k),(n,k),(n)->(d)")(*entries, dual_coef)
    return matmul(dual_coef, rows.reshape(*dual_coef.shape[:-2], dual_coef.shape[-1], -1))
