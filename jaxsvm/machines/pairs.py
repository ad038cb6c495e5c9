"""One against one: a binary machine for each pair of classes, and the rules that combine them.

The fits, the diagnostics and the search's gradient all take a pair's rows and its QP from here.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from scipy import sparse

from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.dual.problem import Problem, Solution
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.matrix import Matrix, quickest_form
from jaxsvm.kernels.rows import Rounded, Rows, count, take
from jaxsvm.machines.calling import takes_one_row
from jaxsvm.machines.ensembles import Multiclass
from jaxsvm.machines.machine import per_machine, prepare_new, with_new_rows
from jaxsvm.machines.padding import Resizing, padded_length
from jaxsvm.machines.svc import Classifier
from jaxsvm.runtime.arrays import Values, at, namespace, put
from jaxsvm.runtime.pytrees import pytree
from jaxsvm.runtime.settings import standard_numerics

_FEW_CLASSES = 8  # Up to this many, a (pairs, rows) matrix is filled well enough to be dense.


class Pair(NamedTuple):
    """The rows of two classes. For a batch of pairs, each array has a last axis over them."""

    number: Values  # Its place in the order (0, 1), (0, 2) … (1, 2) …
    rows: Values  # The first class's rows and then the second's, padded with the number of rows.
    signs: Values  # 1 for the first class, and −1 for the second.
    variables: Values  # Where each row's variable is, in the flattened (classes − 1, rows) layout.


class _Members(NamedTuple):
    """The rows of each class, as consecutive runs of `order`."""

    order: Values  # The rows, sorted by class.
    starts: Values  # Where each class begins in that order.
    sizes: Values


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class OneAgainstOne(Multiclass):
    """One binary machine for each pair of classes. A class scores its least value against another.

    So a class that wins all its pairs has the only positive score.

    `binaries` holds only the solution. As in LIBSVM, its values by variable have the shape
    (classes − 1, rows), where [j, i] is for row i against the j-th of the other classes. That needs
    no padding, however uneven the classes are.
    """

    labels: Values  # Each row's class, or the number of classes for a row that is in none.
    weights: Values
    setting: Values  # C, or nu.
    class_size: int = field(metadata={"static": True})  # No class has more rows.

    @classmethod
    def unsolved(
        cls,
        machine_class: type[Classifier],
        kernel: Kernel,
        rows: Rows,
        origin: Values | None,
        labels: Values,
        weights: Values,
        setting: Values,
        *,
        n_classes: int,
        class_size: int,
        layout: Layout = ONE_DEVICE,
    ) -> Self:
        """Build the machine with a solution of zeros, to be filled in by `with_solutions`."""
        xp, pairs = namespace(labels, weights), n_classes * (n_classes - 1) // 2
        coef = xp.zeros((n_classes - 1, len(labels)), weights.dtype)
        multipliers = xp.zeros((pairs, machine_class.n_groups), weights.dtype)
        counts, gaps = xp.zeros(pairs, np.int32), multipliers[:, 0]
        solution = Solution(coef, multipliers, coef != 0, counts, counts, gaps, multipliers != 0)
        present = _counts(labels, n_classes) > 0
        given = present, labels, weights, setting, class_size
        return cls(kernel, rows, origin, _bare(machine_class, solution), *given, layout=layout)

    @takes_one_row
    def pairwise(self, X: Rows) -> Array:
        """Compute f(x) for each pair of classes.

        Parameters
        ----------
        X : array-like, sparse matrix or pytree of arrays
            The n_queries rows to evaluate, in the form of the training rows, or a single row.

        Returns
        -------
        values : Array of shape (n_queries, n_pairs)
            The pairs are (0, 1), (0, 2) … (1, 2) …, and each value is positive for its first class.
        """
        machine, rows = with_new_rows(self, X)
        return machine._pairwise(rows)

    @property
    @per_machine
    def dual_coef(self) -> Values:
        return dense_by_pair(self.by_rival, self.labels)

    @property
    @standard_numerics()
    def offset(self) -> Values:
        if isinstance(self.present, np.ndarray) and self.present.all():
            return self.binaries.offset
        first, second = (1 * self.present[..., side] for side in class_pairs(self.n_classes))
        return namespace(first).where(first & second, self.binaries.offset, first - second)

    @property
    def n_classes(self) -> int:
        return self.present.shape[-1]

    @property
    def by_rival(self) -> Values:
        """(classes − 1, rows): each row's coefficient against each of the other classes."""
        coef = self.binaries.solution.coef
        return coef / self.binaries.unit[self._pair_numbers()]

    @property
    def bounded_by_rival(self) -> Values:
        """(classes − 1, rows): a mask of the coefficients that are at their bound."""
        coef, signs = self.binaries.solution.coef, np.ones_like(self.weights)
        problem = self.binaries.problem_of(self.kernel, None, signs, self.setting, self.weights)
        return (coef != 0) & (abs(coef) >= problem.upper)

    def as_start_of(self, other: "OneAgainstOne") -> Self | None:
        """Resize this machine to the rows of `other`, or return None if it cannot start that."""
        if type(self.binaries) is not type(other.binaries) or self.n_classes != other.n_classes:
            return None
        index, own = np.arange(len(other.labels)), self.binaries.solution
        own = own._replace(coef=at(own.coef, index), margin_set=at(own.margin_set, index))
        binaries, labels = replace(self.binaries, solution=own), at(self.labels, index)
        return replace(self, binaries=binaries, labels=labels, weights=at(self.weights, index))

    def class_members(self) -> _Members:
        """Sort the rows by class."""
        sizes = _counts(self.labels, self.n_classes)
        return _Members(self.labels.argsort(stable=True), sizes.cumsum() - sizes, sizes)

    def pair_sizes(self) -> Values:
        """Count the rows of each pair of classes."""
        sizes, (first, second) = _counts(self.labels, self.n_classes), class_pairs(self.n_classes)
        return sizes[first] + sizes[second]

    def pair(self, members: _Members, number: Values, length: int) -> Pair:
        """Gather the pair with this `number`, or a batch of pairs, padded to `length` rows."""
        (order, starts, sizes), xp, n = members, namespace(*members), len(members.order)
        first, second = (xp.asarray(side)[number] for side in class_pairs(self.n_classes))
        places = xp.arange(length).reshape(-1, *[1] * np.ndim(number))
        of_first, exists = places < sizes[first], places < sizes[first] + sizes[second]
        ranks = places + xp.where(of_first, starts[first], starts[second] - sizes[first])
        rows = at(order, xp.where(exists, ranks, n), n)
        variables = xp.where(of_first, second - 1, first) * n + rows
        variables = xp.where(exists, variables, (self.n_classes - 1) * n)
        return Pair(number, rows, xp.where(of_first, 1, -1).astype(self.weights.dtype), variables)

    def pair_problem(
        self, pair: Pair, kernel: Kernel, rows: Rows, weights: Values = None
    ) -> Problem:
        """State the QP of a pair. `rows`, and any other `weights` to use, are that pair's own."""
        weights = at(self.weights, pair.rows) if weights is None else weights
        return self.binaries.problem_of(kernel, rows, pair.signs, self.setting, weights)

    def pair_solution(self, pair: Pair) -> Solution:
        """Take a pair's part of the solution."""
        whole = self.binaries.solution
        found = take(whole._replace(coef=None, margin_set=None), pair.number)
        coef, margin_set = (
            at(part.ravel(), pair.variables) for part in (whole.coef, whole.margin_set)
        )
        return found._replace(coef=coef, margin_set=margin_set)

    def with_solutions(self, solved: Iterable[tuple[Pair, Solution]]) -> Self:
        """Put in the solutions of pairs or batches, which together must cover all pairs."""
        whole, xp = self.binaries.solution, namespace(self.labels)

        def joined(parts: Iterable[Values], *shape: int) -> Values:
            return xp.concatenate([xp.asarray(part).T.reshape(-1, *shape) for part in parts])

        pairs, solutions = zip(*solved, strict=True)
        order = joined(pair.number for pair in pairs).argsort()
        variables, fields = joined(pair.variables for pair in pairs), {}
        for name, parts in zip(Solution._fields, zip(*solutions, strict=True), strict=True):
            blank = getattr(whole, name)
            if name in ("coef", "margin_set"):
                zeros = xp.zeros(blank.size, blank.dtype)
                fields[name] = put(zeros, variables, joined(parts)).reshape(blank.shape)
            elif name == "weights":
                fields[name] = None if parts[0] is None else joined(parts, len(parts[0]))[order]
            else:
                fields[name] = joined(parts, *blank.shape[1:])[order].astype(blank.dtype)
        return replace(self, binaries=replace(self.binaries, solution=Solution(**fields)))

    def map_pairs(
        self, function: Callable[[Pair, Classifier], Rows], layout: Layout | None = None
    ) -> Rows:
        """Stack function(pair, its machine) over the pairs, which `layout` shares out."""
        length = min(2 * self.class_size, len(self.labels))
        length += -length % self.layout.devices
        kernel, prepared = self._prepared()

        def of_pair(number: Values, machine: Self, members: _Members, prepared: Rows) -> Rows:
            pair = machine.pair(members, number, length)
            problem = machine.pair_problem(pair, machine.kernel, take(prepared, pair.rows))
            problem = replace(problem, layout=self.layout.of_one)
            solution = machine.pair_solution(pair)
            return function(pair, replace(machine.binaries, problem=problem, solution=solution))

        numbers = self.layout.xp.arange(len(self.binaries.status))
        common = replace(self, kernel=kernel, rows=None), self.class_members(), prepared
        return (layout or self.layout.of_one).map(of_pair, numbers, *common)

    def resolved(
        self, solve: Callable[[Classifier], Solution], layout: Layout | None = None
    ) -> Self:
        """Replace each pair's solution by solve(its machine), in a compiled loop."""
        found = self.map_pairs(lambda pair, binary: (pair, solve(binary)), layout)
        return self.with_solutions([jax.tree.map(lambda leaf: leaf.T, found)])

    def starting_from(self, dual_coef: Values) -> Self:
        """Put these (pairs, rows) coefficients in the solution, as a start for the solver."""
        coef = namespace(dual_coef).take_along_axis(dual_coef, self._pair_numbers(), 0)
        return self.with_coef(coef * (self.labels < self.n_classes))

    def with_coef(self, coef: Values) -> Self:
        """Put this β, of shape (classes − 1, rows), in the solution."""
        solution = self.binaries.solution._replace(coef=coef)
        return replace(self, binaries=replace(self.binaries, solution=solution))

    def _resized(self, resizing: Resizing) -> Self:
        labels = resizing.per_row(self.labels, fill=self.n_classes)
        own = dict(labels=labels, weights=resizing.per_row(self.weights))
        # The size of a class is static, so each new one would compile.
        size = padded_length(self.class_size, least=1)
        return replace(super()._resized(resizing), **own, class_size=size)

    def _pair_numbers(self) -> Values:
        return pair_numbers(self.labels, self.n_classes)

    @per_machine
    def _pairwise(self, X: Rounded) -> Values:
        return self._pair_values(prepare_new(self.kernel, X, self.rows, self.origin))

    def _pair_values(self, new: Rows) -> Values:
        """Compute the (rows, pairs) values f(x)."""
        if self._primal_coef is not None:
            return super()._raw_scores(new)
        involved = self.binaries.solution.involved.any(0)
        old = self.kernel._less_constant(self.kernel.prepare(self.rows), involved)
        return self._from_sums(pair_sums(self, new, old, self.by_rival, involved))

    def _raw_scores(self, new: Rows) -> Values:
        return least_values(self._pair_values(new), self.present)

    def _each(self, function: Callable[[Classifier], Values], by_row: bool = False) -> Values:
        def of_pair(pair: Pair, binary: Classifier) -> Values:
            values, xp = function(binary), self.layout.xp
            if by_row:
                return put(xp.zeros(len(self.labels), values.dtype), pair.rows, values)
            return values

        return self.map_pairs(of_pair)


@cache
def class_pairs(n_classes: int) -> tuple[np.ndarray, ...]:
    """List the first and the second classes of the pairs (0, 1), (0, 2) … (1, 2) …

    They are int32 because JAX remembers the dtype that it gave an array, and these cached ones must
    suit it both with and without x64.
    """
    return tuple(side.astype(np.int32) for side in np.triu_indices(n_classes, 1))


def pair_numbers(labels: Values, k: int) -> Values:
    """Find the pair of each of the (classes − 1, rows) variables. A row in no class gets any."""
    xp = namespace(labels)
    own, rivals = xp.minimum(labels, k - 1), xp.arange(k - 1)[:, None]
    first, second = xp.minimum(own, rivals), xp.where(rivals >= own, rivals + 1, own)
    return first * (2 * k - first - 3) // 2 + second - 1


def by_pair(by_rival: np.ndarray, labels: np.ndarray) -> Matrix:
    """Rearrange (classes − 1, rows) values as (pairs, rows), which is sparse for many classes."""
    k, n = len(by_rival) + 1, len(labels)
    numbers, shape = pair_numbers(labels, k), (k * (k - 1) // 2, n)
    if k > _FEW_CLASSES:
        rivals, rows = by_rival.nonzero()
        return sparse.csr_array((by_rival[rivals, rows], (numbers[rivals, rows], rows)), shape)
    values = np.zeros(shape)
    values[numbers, np.arange(n)] = by_rival
    return values


def pair_columns(values: np.ndarray) -> np.ndarray:
    """Give the values a column for each pair, which is positive for the pair's first class.

    The single function of two classes is positive for the second, so it changes its sign.
    """
    return values if values.ndim == 2 else -values[:, None]


def dense_by_pair(by_rival: Values, labels: Values) -> Values:
    """Do the same in a form that JAX can trace, which is always dense."""
    xp, (first, second) = namespace(by_rival, labels), class_pairs(len(by_rival) + 1)
    zero = np.zeros((), by_rival.dtype)
    of_second = xp.where(labels == second[:, None], by_rival[first], zero)
    return xp.where(labels == first[:, None], by_rival[second - 1], of_second)


def pair_sums(machine: Any, new: Rows, old: Rows, by_rival: Values, involved: Values) -> Values:
    """Compute the (new rows, pairs) sums Σ β k, with one product for each class's `old` rows."""
    layout, k = machine.layout, len(by_rival) + 1
    wanted, (first, second) = layout.xp.ones(count(new), bool), class_pairs(k)

    @jax.checkpoint
    def of_class(label: Values) -> Values:
        columns = involved & (machine.labels == label)
        return layout.product(machine.kernel, new, old, by_rival.T, wanted=wanted, columns=columns)

    sums = ONE_DEVICE.map(of_class, layout.xp.arange(k))
    return (sums[first, :, second - 1] + sums[second, :, first]).T


def least_values(values: Values, present: Values) -> Values:
    """Score each class by its least value against another present class, as the functions do."""
    xp, k = namespace(values, present), len(present)
    first, second = class_pairs(k)
    counts = present[first] & present[second] | (present.sum() < 2)
    both = xp.where(xp.tile(counts, 2), xp.concatenate([values, -values], 1), np.inf)
    return both[:, np.r_[first, second].argsort(kind="stable").reshape(k, k - 1)].min(2)


def votes(values: np.ndarray, n_classes: int) -> np.ndarray:
    """Score each class by its wins, plus under a third of a vote for its values.

    This is the estimators' rule. `values` is (rows, pairs), and the result is (rows, classes).
    """
    sides = _sides(n_classes)
    confidence, wins = (sides @ values.T).T, (sides @ (values.T >= 0).astype(np.float32)).T
    return np.arange(n_classes) + wins + confidence / (3 * (abs(confidence) + 1))


@cache
def _sides(n_classes: int) -> Matrix:
    """Build the (classes, pairs) matrix with 1 for a pair's first class and −1 for its second."""
    first, second = class_pairs(n_classes)
    signs = np.array([1, -1], np.float32).repeat(len(first))
    pairs = np.tile(np.arange(len(first)), 2)
    return quickest_form(sparse.csr_array((signs, (np.r_[first, second], pairs))))


def _bare(machine_class: type[Classifier], solution: Solution) -> Classifier:
    """Make binary machines without a problem, which `pair_problem` builds when one is needed."""
    return machine_class(None, solution, None)  # type: ignore[arg-type]


def _counts(labels: Values, n_classes: int) -> Values:
    """Count the rows of each class."""
    xp = namespace(labels)
    return put(xp.zeros(n_classes, np.int32), labels, 1, add=True)
