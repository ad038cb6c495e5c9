"""Several classes, as binary machines of one class against another or against the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.dual.lanes import with_shared
from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.kernels import Kernel, Linear
from jaxsvm.kernels.rows import Rows, Values, count, take
from jaxsvm.kernels.wrappers import Prepared, prepared_rows
from jaxsvm.machines.fitting import namespace
from jaxsvm.machines.machine import Outcome, linear_coef, per_lane, prepare_new, with_new_rows
from jaxsvm.machines.svc import Classifier


def _by_output(name: str, by_row: bool = False) -> property:
    @per_lane
    def read(machine: "Multiclass") -> Array:
        values = machine._each(lambda binary: getattr(binary, name))
        return machine._on_all_rows(values) if by_row else values

    return property(read, doc=f"Each binary machine's `{name}`.")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Multiclass(Outcome):
    """One binary machine for each class against the rest. The fields are internal.

    `dual_coef`, `intercept`, `coef` and the diagnostics have an axis over the binary machines,
    while `support`, `status`, `steps` and `gap` sum them up.
    """

    kernel: Kernel
    rows: Rows
    origin: Any
    binaries: Classifier  # stacked, without a kernel or rows of their own
    present: Values  # a mask of the classes that have weight
    layout: Layout = field(default=ONE_DEVICE, kw_only=True, metadata={"static": True})

    def decision_function(self, X: Any) -> Array:
        """A score for each row and class. A class without weight scores 1 below the lowest."""
        machine, rows = with_new_rows(self, X)
        return machine._scores(rows)

    def predict(self, X: Any) -> Array:
        """The class with the highest score."""
        return self.decision_function(X).argmax(-1)

    @property
    def dual_coef(self) -> Array:
        return self.binaries.dual_coef

    @property
    def offset(self) -> Array:
        return self.binaries.offset

    @property
    def intercept(self) -> Array:
        if type(self.kernel) is not Linear or self.origin is None:
            return self.offset
        return self.offset - (self.coef * self.origin.reshape(*self.status.shape, 1, -1)).sum(-1)

    @property
    def coef(self) -> Array:
        return linear_coef(self.kernel, self.rows, self.dual_coef)

    @property
    def status(self) -> Array:
        return self.binaries.status.max(-1)

    @property
    def steps(self) -> Array:
        return self.binaries.steps.sum(-1)

    @property
    def gap(self) -> Array:
        return self.binaries.gap.max(-1)

    @property
    def support(self) -> Array:
        return (self.dual_coef != 0).any(-2)

    free = _by_output("free", by_row=True)
    bounded = _by_output("bounded", by_row=True)
    slack = _by_output("slack", by_row=True)
    margin = _by_output("margin")
    primal_objective = _by_output("primal_objective")
    dual_objective = _by_output("dual_objective")

    @per_lane
    def _scores(self, X: Rows) -> Array:
        scores = self._raw_scores(prepare_new(self.kernel, X, self.rows, self.origin))
        lowest = scores.min(1, keepdims=True, where=self.present, initial=jnp.inf)
        return jnp.where(self.present, scores, lowest - 1)

    def _raw_scores(self, new: Rows) -> Array:
        old, wanted = self.kernel.prepare(self.rows), jnp.ones(count(new), bool)
        weights, columns = self.dual_coef.T, self.binaries.solution.involved.any(0)
        sums = self.layout.product(self.kernel, new, old, weights, wanted=wanted, columns=columns)
        return sums + self.offset

    def _each(self, function: Callable[[Classifier], Array]) -> Array:
        prepared = prepared_rows(self.kernel, self.rows)

        def of_binary(lane: tuple[Classifier, Array | None]) -> Array:
            binary, index = lane
            rows = prepared if index is None else take(prepared, index)
            problem = with_shared(binary.problem, Prepared(self.kernel), rows)
            return function(replace(binary, problem=problem))

        return lax.map(of_binary, (self.binaries, self._index()))

    def _index(self) -> Array | None:
        """The training rows of each binary machine, unless it has them all."""
        return None

    def _on_all_rows(self, values: Array) -> Array:
        return values


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class OneAgainstOne(Multiclass):
    """One binary machine for each pair of classes. A class scores its least value against another.

    So a class that wins all its pairs has the only positive score.
    """

    members: Values  # (classes, size): each class's rows, padded with the number of rows

    def pairwise(self, X: Any) -> Array:
        """f(x) for the pairs (0, 1), (0, 2) … (1, 2) …, each positive for its first class."""
        machine, rows = with_new_rows(self, X)
        return machine._pairwise(rows)

    @property
    @per_lane
    def dual_coef(self) -> Array:
        return self._on_all_rows(self.binaries.dual_coef)

    @property
    def offset(self) -> Array:
        first, second = (1 * self.present[..., side] for side in self.pairs)
        return namespace(first).where(first & second, self.binaries.offset, first - second)

    @property
    def pairs(self) -> tuple[np.ndarray, ...]:
        return class_pairs(self.present.shape[-1])

    @property
    def against(self) -> Array:
        """(classes, size, classes): the coefficient of each class's members against each class."""
        return self._by_class(self.binaries.dual_coef)

    def from_sums(self, sums: Values) -> Values:
        """The pairs' f(x), from Σ β k over each class's members: (classes, rows, classes)."""
        first, second = self.pairs
        return (sums[first, :, second] + sums[second, :, first]).T + self.offset

    @per_lane
    def _pairwise(self, X: Rows) -> Array:
        return self._pair_values(prepare_new(self.kernel, X, self.rows, self.origin))

    def _pair_values(self, new: Rows) -> Array:
        old, wanted = self.kernel.prepare(self.rows), jnp.ones(count(new), bool)

        def class_sums(part: tuple[Array, Array, Array]) -> Array:
            members, weights, columns = part
            return self.layout.product(
                self.kernel, new, take(old, members), weights, wanted=wanted, columns=columns
            )

        involved = self._by_class(self.binaries.solution.involved).any(2)
        return self.from_sums(lax.map(class_sums, (self.members, self.against, involved)))

    def _by_class(self, by_pair: Array) -> Array:
        (k, size), (first, second) = self.members.shape, self.pairs
        halves = by_pair.reshape(2 * len(first), size)
        place = np.zeros((k, k), int)
        place[first, second], place[second, first] = np.arange(len(halves)).reshape(-1, 2).T
        return halves[place].transpose(0, 2, 1) * ~np.eye(k, dtype=bool)[:, None]

    def _raw_scores(self, new: Rows) -> Array:
        return least_values(self._pair_values(new), self.present)

    def _index(self) -> Array:
        return pair_rows(self.members)

    def _on_all_rows(self, values: Array) -> Array:
        zeros = jnp.zeros((len(values), count(self.rows)), values.dtype)
        return zeros.at[jnp.arange(len(values))[:, None], self._index()].set(values, mode="drop")


@cache
def class_pairs(n_classes: int) -> tuple[np.ndarray, ...]:
    """The first and the second classes of the pairs (0, 1), (0, 2) … (1, 2) …

    JAX remembers the dtype that it gave an array, so a kept one must suit it with and without x64.
    """
    return tuple(side.astype(np.int32) for side in np.triu_indices(n_classes, 1))


def least_values(values: Array, present: Array) -> Array:
    """From a column for each pair, each class's least value against another that is present."""
    first, second = class_pairs(len(present))
    rivals = present[first] & present[second] | (present.sum() < 2)
    scores = jnp.full((len(values), len(present)), jnp.inf, values.dtype)
    scores = scores.at[:, first].min(jnp.where(rivals, values, jnp.inf))
    return scores.at[:, second].min(jnp.where(rivals, -values, jnp.inf))


def pair_rows(members: Values) -> Values:
    """For each pair of classes, the members of the first and then those of the second."""
    return members[np.stack(class_pairs(len(members)), 1)].reshape(-1, 2 * members.shape[1])
