"""What a stored model offers in place of its machine: a pytree for JAX, and a warm start.

Both need a little more than prediction does. `with_states` adds one byte for each coefficient,
which is 1 if the coefficient is at its bound, plus twice the rank of its variable among those of
its row. It also adds the `unit`, the factor by which the solver's β exceeds the coefficients.
"""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.dual.feasible import ranks_in_rows
from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.dual.problem import Problem, Solution
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.capture import as_captured
from jaxsvm.kernels.matrix import dense
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import Rounded, Rows, as_array, cast, count, take
from jaxsvm.kernels.vectors import times
from jaxsvm.machines.calling import takes_one_row
from jaxsvm.machines.dual import DualMachine
from jaxsvm.machines.expansion import for_jax
from jaxsvm.machines.machine import (
    Machine,
    Outcome,
    linear_coef,
    per_machine,
    prepare_new,
    with_new_rows,
)
from jaxsvm.machines.model import Model
from jaxsvm.machines.outliers import ball_values
from jaxsvm.machines.padding import Resizing
from jaxsvm.machines.pairs import (
    OneAgainstOne,
    dense_by_pair,
    least_values,
    pair_numbers,
    pair_sums,
)
from jaxsvm.machines.quantile import Quantiles
from jaxsvm.machines.stack import Stack
from jaxsvm.machines.svr import Regressor
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.pytrees import pytree

_NEED_ALL_ROWS = (
    *("slack", "margin", "primal_objective", "dual_objective", "beta", "targets"),
    *("problem", "solution", "binaries"),
)


class DroppedRows(ValueError, AttributeError):
    """The answer needs training rows that a stored or compact model no longer has."""

    @classmethod
    def needed_for(cls, purpose: str) -> Self:
        return cls(
            f"{purpose} needs training rows that this model dropped when it was saved, pickled or "
            "made compact. Fit it again, or store it with save(..., keep_rows=True) or as a pickle "
            "of jaxsvm.keep_rows(model)."
        )


def require_rows(machine: object, purpose: str) -> None:
    """Raise `DroppedRows` if `machine` is that of a stored model."""
    if isinstance(machine, SupportMachine):
        raise DroppedRows.needed_for(purpose)


def with_states(model: Model, machine: Any) -> Model:
    """Add to the model what `SupportMachine` and `warm_start` need of its machine."""
    if model.has_pairs:
        states, unit = machine.bounded_by_rival, machine.binaries.unit
    else:
        singles = machine.unstacked() if model.offset.ndim else [machine]
        states = np.array([single.bounded + 2 * _ranks(single) for single in singles])
        unit = singles[0].unit
    states = states[:, model.support].astype(np.uint8)
    unit = None if np.all(unit == 1) else np.asarray(unit)
    epsilon = float(machine.epsilon) if isinstance(machine, Regressor) else None
    return replace(model, states=states, unit=unit, epsilon=epsilon, variables=_variables(machine))


def _variables(machine: Any) -> np.ndarray | None:
    """List the row, state and value of each nonzero variable, if a user's rows have several."""
    if not isinstance(machine, DualMachine):
        return None
    problem, coef = machine.problem, machine.solution.coef
    if len(used := np.flatnonzero(coef)) == np.count_nonzero(machine.dual_coef):
        return None
    states = ~problem.free(coef) + 2 * ranks_in_rows(problem)
    return np.array([problem.rows_of(used), states[used], coef[used]])


def _ranks(machine: Machine) -> np.ndarray:
    """Find for each row which of its variables is not 0, counting from 0."""
    ranks, used = np.zeros(len(machine.dual_coef), int), np.flatnonzero(machine.solution.coef)
    ranks[machine.problem.rows_of(used)] = ranks_in_rows(machine.problem)[used]
    return ranks.clip(max=127)


def warm_start(model: Model, kind: Any, n: int) -> Machine | Stack:
    """Rebuild what a solver reads of an earlier machine of this class: β, and which are bounded."""
    assert model.states is not None
    k, bounded, unit = len(model.counts), model.states % 2 == 1, model.unit
    if model.has_pairs:
        coef = model.coef * (1 if unit is None else unit[pair_numbers(model.classes, k)])
        # A row has the same bound in all its pairs. One that never reaches it may have any.
        bounds = abs(coef).max(0) * np.where(bounded.any(0), 1, 2)
        coef = np.where(bounded, np.sign(coef) * bounds, coef)
        labels, weights, coef = (
            _by_row(v, model.support, n) for v in (model.classes, bounds, coef)
        )
        given = model.kernel, None, None, labels, weights, np.float64(1)
        machine = OneAgainstOne.unsolved(kind, *given, n_classes=k, class_size=n)
        return machine.with_coef(coef)

    support, all_states, all_coef = model.support, model.states, model.coef
    if model.variables is not None:
        (support,), all_states, all_coef = model.variables[:, None]
    each = int(all_states.max(initial=0)) // 2 + 1  # The variables for each row.
    rows, row_map, zero, machines = np.zeros((n, 0)), np.arange(n).repeat(each), np.zeros(()), []
    for own, states in zip(all_coef, all_states.astype(int), strict=True):
        places = support.astype(int) * each + states // 2
        coef = _by_row(own * (1 if unit is None else unit), places, n * each)
        bounds = _by_row(2 - states % 2, places, n * each) * coef
        lower, upper = bounds.clip(max=0), bounds.clip(min=0)
        problem = Problem(model.kernel, rows, coef, lower, upper, np.ones(1), row_map=row_map)
        solution = Solution(coef, np.zeros(1), coef != 0, zero, zero, zero)
        machines.append(kind.of(problem, solution, None, zero))
    return Quantiles.of(machines) if model.offset.ndim else machines[0]


def _by_row(values: Values, index: Values, n: int) -> Values:
    """Place the values at `index` along a last axis of length n, among zeros."""
    shape = *values.shape[:-1], n
    if not (isinstance(values, np.ndarray) and isinstance(index, np.ndarray)):
        return jnp.zeros(shape, values.dtype).at[..., index].set(values)
    whole = np.zeros(shape, values.dtype)
    whole[..., index] = values
    return whole


@pytree
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SupportMachine(Outcome):
    """The `machine_` of a stored model, which has the support vectors and no other row.

    It has the values, derivatives, coefficients and masks of the machine that was fitted. The other
    diagnostics, such as `slack`, raise `DroppedRows`. The fields are internal.
    """

    kernel: Kernel
    rows: Rows  # The support vectors less the origin.
    origin: Values | None
    index: Values  # (vectors,) The place of each support vector among the training rows.
    weights: Values  # (vectors,) or (functions, vectors). With pairs it is (classes − 1, vectors).
    labels: Values | None  # With pairs, the class of each vector.
    at_bound: Values  # A mask of the weights.
    intercept: Values
    primal: Values | None  # (functions, features) The solver's own w, if it kept that.
    extras: dict[str, Values]  # The attributes that only some machines have, such as `epsilon`.
    offset: Values = None
    status: Values = None
    kind: Any = field(metadata={"static": True})  # The class of the machine that was fitted.
    n_rows: int = field(metadata={"static": True})
    balanced: bool = field(metadata={"static": True})

    layout: ClassVar[Layout] = ONE_DEVICE

    @classmethod
    def of(cls, model: Model, kind: type, n: int, *, status: Any, **extras: Any) -> Self:
        """Build it from a model of n training rows. `extras` are further attributes."""
        assert model.states is not None
        kernel, rows = cast(as_captured(model.kernel), np.float64), model.rows()
        if holds_precomputed(kernel) and rows.shape[0] != n:
            rows = np.broadcast_to(0.0, (n, n))
        kernel, rows = for_jax(kernel, rows) if rows.shape[0] else (kernel, np.zeros(rows.shape))
        extras |= dict(epsilon=model.epsilon, common_similarity=model.similarity)
        extras["present"] = model.present if model.has_pairs else None
        functions = slice(None) if model.offset.ndim else 0
        return cls(
            kernel=kernel,
            rows=rows,
            origin=model.origin,
            index=model.support,
            weights=model.coef[functions],
            labels=model.classes if model.has_pairs else None,
            at_bound=model.states[functions] % 2 == 1,
            intercept=model.intercept.reshape(model.offset.shape),
            primal=None if model.primal is None else dense(model.primal),
            extras={name: np.asarray(value) for name, value in extras.items() if value is not None},
            offset=model.offset,
            kind=OneAgainstOne if model.has_pairs else Quantiles if model.offset.ndim else kind,
            n_rows=n,
            balanced=model.balanced,
            status=np.int32(status),
        )

    @takes_one_row
    def decision_function(self, X: Any, diagonal: Any = None) -> Array:
        """Compute the decision values of the rows X, as the machine that was fitted does."""
        machine, rows = with_new_rows(self, X)
        return machine._scores(rows, None if diagonal is None else as_array(diagonal, "diagonal"))

    @takes_one_row
    def pairwise(self, X: Any) -> Array:
        """Compute f(x) for each pair of classes, with shape (n_queries, n_pairs)."""
        machine, rows = with_new_rows(self, X)
        return machine._pairwise(rows)

    @takes_one_row
    def predict(self, X: Any) -> Array:
        """Predict for the rows X, as the machine that was fitted does."""
        return self.kind.predict(self, X)

    @property
    def dual_coef(self) -> Values:
        """The signed coefficient β of each training row."""
        return _by_row(self._by_function(self.weights), self.index, self.n_rows)

    @property
    def coef(self) -> Values:
        """The weights w in f(x) = w·x + b, for the `Linear` kernel."""
        coef = self.primal
        if coef is None:
            coef = linear_coef(
                self.kernel, self.rows, jnp.atleast_2d(self._by_function(self.weights))
            )
        if "common_similarity" in self.extras and self.origin is not None:
            coef = coef + self.origin.ravel()
        return coef.reshape(*self.offset.shape, -1)

    @property
    def support(self) -> Values:
        """A mask of the training rows whose coefficient is not 0."""
        return _by_row(self.index >= 0, self.index, self.n_rows)

    @property
    def bounded(self) -> Values:
        """A mask of the support vectors at their bound."""
        return _by_row(self._by_function(self.at_bound), self.index, self.n_rows)

    @property
    def free(self) -> Values:
        """A mask of the support vectors strictly inside their bounds."""
        return (self.dual_coef != 0) & ~self.bounded

    def __getattr__(self, name: str) -> Values:
        if name in vars(self).get("extras", ()):
            return self.extras[name]
        if name in _NEED_ALL_ROWS:
            raise DroppedRows.needed_for(name)
        raise AttributeError(f"This machine has no attribute {name!r}.")

    def _by_function(self, values: Values) -> Values:
        """Rearrange values of the shape of `weights`, to have a row for each function."""
        return values if self.labels is None else dense_by_pair(values, self.labels)

    def _resized(self, resizing: Resizing) -> Self:
        """Pad the support vectors, so that stored models of like size share a compiled program."""
        padded = replace(self, rows=resizing.rows(self.rows))
        if resizing.square:
            return padded
        own = {name: getattr(self, name) for name in ("index", "weights", "labels", "at_bound")}
        return replace(padded, n_rows=0, **jax.tree.map(resizing.per_row, own))

    @per_machine
    def _scores(self, X: Rounded, diagonal: Array | None) -> Values:
        values = self._values(X, diagonal)
        if "present" not in self.extras:
            return values
        scores = least_values(values, self.present)
        lowest = scores.min(1, keepdims=True, where=self.present, initial=jnp.inf)
        return jnp.where(self.present, scores, lowest - 1)

    @per_machine
    def _pairwise(self, X: Rounded) -> Values:
        return self._values(X, None)

    def _values(self, X: Rounded, diagonal: Array | None) -> Values:
        if not self.weights.size:
            return jnp.zeros((count(X.rows), *self.offset.shape)) + self.offset
        kernel, weights = self.kernel, self.weights.T
        new, old = prepare_new(kernel, X, self.rows, self.origin), kernel.prepare(self.rows)
        if holds_precomputed(kernel):
            old = take(old, self.index)
        wanted, columns = jnp.ones(count(new), bool), jnp.ones(count(old), bool)
        old = kernel._less_constant(old, columns & self.balanced)
        if self.primal is not None:
            sums = times(kernel._features(new), self.primal.T).reshape(-1, *self.offset.shape)
        elif self.labels is not None:
            sums = pair_sums(self, new, old, self.weights, columns)
        else:
            sums = self.layout.product(kernel, new, old, weights, wanted=wanted, columns=columns)
        if "common_similarity" in self.extras:
            sums = ball_values(self, sums, lambda: kernel.diagonal(new), diagonal)
        return sums + self.offset
