"""The gradient of a held-out loss through a QP that is already solved, by the adjoint method [1]_.

The free variables F and the multipliers solve a linear system. With b and c the loss's gradients in
those two, the adjoint (u, v) solves the same system with another right side:

    [H_FF  1] [u]   [b]
    [1ᵀ    0] [v] = [c]

Then u is the loss's gradient in the QP's linear term, v that in its totals, and −u βᵀ that in K.
This is the transpose of the rule in `dual/derivative.py`. It runs in NumPy, because the size of F
changes at every step. JAX differentiates all else, on padded arrays: the formula for f, the
function that states the QP, and, in `gram/gradients.py`, the kernel.

A name such as `by_sums` stands for the loss's gradient in `sums`.

References
----------
.. [1] Keerthi, Sindhwani and Chapelle (2007). An efficient method for gradient-based adaptation of
   hyperparameters in SVM models. Advances in Neural Information Processing Systems 19.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import sparse

from jaxsvm.dual.host import HostDriver
from jaxsvm.dual.layout import HostLayout
from jaxsvm.dual.problem import Budget, Problem, Solution
from jaxsvm.gram.evaluation import HostRows, OnHost, unpadded
from jaxsvm.gram.gradients import GramGradient
from jaxsvm.kernels import Linear
from jaxsvm.kernels.capture import as_captured
from jaxsvm.kernels.matrix import Matrix, quickest_form
from jaxsvm.kernels.subclassing import Closure
from jaxsvm.kernels.wrappers import Prepared
from jaxsvm.machines.expansion import like_own_rows
from jaxsvm.machines.fitting import BuildProblem
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.stack import Stack
from jaxsvm.runtime.arrays import Values, at, namespace, padded, put
from jaxsvm.runtime.compiling import program
from jaxsvm.runtime.settings import own_settings
from jaxsvm.runtime.workers import stop_if_abandoned
from jaxsvm.tuning.solved import SolvedQPs

Terms = dict[str, Values]  # A gradient in some fields of a `Problem`, under their names.

_FACTORED = 3072  # The most free variables whose system is factored. SMO solves a larger one.
_RIDGE = 1e-10  # Relative to the entries of K. It makes the system regular where rows repeat.
_RESIDUAL, _STEPS = 1e-3, 100  # The share of b that SMO may leave, and its steps for each variable.
_STEP = 1e-5  # The relative step of a central difference.
_LEAST, _SHORTEST = 1024, 256  # The least padded length of one QP, and of each in a batch.
_BATCH = 2**14  # The variables in a batch of QPs.
_EPS = np.finfo(float).eps


def padded_length(n: int, least: int = _LEAST) -> int:
    """Round a length up to `least` times a power of 4, so that few programs compile."""
    return least if n <= least else 4 * padded_length(-(-n // 4), least)


class Adjoint:
    """A loss's gradient in the terms of a machine's QPs, and in its kernel's values.

    `by_values` is the gradient in the machine's values on the held-out rows X, with a column for
    each QP. The loss may also read the multipliers themselves.

    Attributes
    ----------
    by_gram : GramGradient
        The gradient in the Gram matrix of the training rows followed by those of X.
    """

    def __init__(
        self,
        machine: Machine | Stack,
        X: Matrix,
        by_values: np.ndarray,
        by_multipliers: np.ndarray | float,
        cache_size: float,
    ) -> None:
        kernel, qps = as_captured(machine.kernel), SolvedQPs.of(machine)
        rows = HostRows.of(kernel, unpadded(machine.rows))
        held_out = HostRows.of(kernel, like_own_rows(machine, X))
        whole = machine.binaries if isinstance(machine, Stack) else machine
        shape = len(rows), whole.solution.status.size
        coef, involved = qps.by_row(qps.coef, shape), np.unique(qps.row[qps.involved])

        sums = _product(held_out, rows, coef)
        by_sums, by_own, through_f, by_totals = _through_values(whole, sums, by_values)
        by_coef, weights = np.zeros(shape), quickest_form(by_sums)
        for a, b, block in held_out.blocks(rows[involved]):
            by_coef[involved[b]] += block.T @ weights[a]
        pinned = whole.solution.pinned.reshape(through_f.shape)
        free = qps.margin_set & _by_variable(qps, pinned, True)
        given = by_coef[qps.row, qps.qp], through_f + by_multipliers
        u, v = _solve(qps, free, pinned, rows, *given, cache_size)
        by_k_beta = -qps.by_row(u, shape)
        by_coef[involved] += _product(rows[involved], rows, by_k_beta)

        self._qps, self._diagonal = qps, rows.diagonal()
        self._by_terms = _in_terms(qps, free, u, v, by_coef[qps.row, qps.qp])
        self._by_totals = v + by_totals
        self.by_gram = GramGradient(
            left=sparse.vstack([by_k_beta, sparse.csr_array(by_sums)], "csr"),
            right=sparse.vstack([coef, sparse.csr_array(by_sums.shape)], "csr"),
            diagonal=np.r_[np.zeros(len(rows)), by_own],
        )

    def in_arguments(self, build: BuildProblem, **arguments: Any) -> dict[str, Any]:
        """Chain the gradient to the arguments from which `build` stated the QPs.

        An argument is a number, or has an entry for each training row. If `build` reads
        k(row, row), the gradient in that is added to `by_gram`.
        """
        qps, n = self._qps, len(self._diagonal)
        found = {name: np.zeros(np.shape(value)) for name, value in arguments.items()}
        # A row has one variable in a pair of classes, and else may have two consecutive ones.
        per_row = max(qps.starts[1] // n, 1)
        for numbers, count, variables in _batches(qps.starts):
            first = variables[:, ::per_row]
            # The added rows have no weight, and their variables come last.
            rows = at(qps.row, first, n)
            own = {
                name: at(np.asarray(value, float), rows)
                if np.ndim(value)
                else np.full(len(numbers), value, float)
                for name, value in arguments.items()
            }
            if qps.y is not None:
                own["y"] = at(qps.y, first)
            if qps.quantile is not None:
                own["quantile"] = qps.quantile[first[:, 0]]
            by_terms = {name: at(by, variables) for name, by in self._by_terms.items()}
            by_terms["totals"] = self._by_totals[numbers]
            chained = _through_statement(Partial(build), own, at(self._diagonal, rows), by_terms)
            by_own, by_diagonal = jax.tree.map(lambda by, k=count: np.asarray(by)[:k], chained)
            by_row = partial(np.bincount, rows[:count].ravel(), minlength=n)
            self.by_gram.diagonal[:n] += by_row(by_diagonal.ravel())[:n]
            for name, total in found.items():
                total += by_row(by_own[name].ravel())[:n] if total.ndim else by_own[name].sum()
        return found

    def in_parameters(
        self, state: Callable[[dict[str, Values]], Problem], values: dict[str, float]
    ) -> dict[str, Any]:
        """Chain the gradient to the positive numbers from which a user's function stated the QP.

        The function is traced anew, and compiles only if its code or its shapes have changed. If it
        is NumPy code that JAX cannot trace, central differences take the place of its derivative.
        """
        by_terms = self._by_terms | dict(totals=self._by_totals[0])

        def change(values: dict[str, Values], by_terms: Terms = by_terms) -> Values:
            return _inner(by_terms, state(values))

        def difference(name: str, value: float) -> float:
            low, high = (change(values | {name: value * (1 + step)}) for step in (-_STEP, _STEP))
            return (high - low) / (2 * _STEP * value)

        try:
            with own_settings():
                traced = Closure.of(change, values, by_terms)
        except (TypeError, ValueError, IndexError):
            return {name: difference(name, value) for name, value in values.items()}
        return jax.device_get(_through_closure(traced, values, by_terms))


def _batches(starts: np.ndarray) -> Iterator[tuple[np.ndarray, int, np.ndarray]]:
    """Yield the numbers of some QPs, how many of those count, and their padded variables.

    The batches have a few shapes. A short one is filled up with repeats.
    """
    sizes, many = np.diff(starts), len(starts) > 2
    lengths = np.array([padded_length(size, _SHORTEST if many else _LEAST) for size in sizes])
    for length in np.unique(lengths[sizes > 0]):
        chosen = np.flatnonzero((lengths == length) & (sizes > 0))
        count = max(_BATCH // length, 1) if many else 1
        for some in np.split(chosen, range(count, len(chosen), count)):
            numbers, places = np.resize(some, count), np.arange(length)
            exists = places < sizes[numbers, None]
            yield numbers, len(some), np.where(exists, starts[numbers, None] + places, starts[-1])


def _by_variable(qps: SolvedQPs, per_group: np.ndarray, otherwise: float) -> np.ndarray | float:
    """Give each variable its entry of a (QPs, groups) array, or `otherwise` without groups."""
    return per_group[qps.qp, qps.group] if per_group.size else otherwise


def _product(rows: HostRows, columns: HostRows, weights: Matrix) -> np.ndarray:
    """Compute K(rows, columns) @ weights, from only the columns that have weight."""
    used = np.flatnonzero(abs(weights).sum(1))
    if not len(used):
        return np.zeros((len(rows), weights.shape[1]))
    return rows.sums(columns[used], quickest_form(weights[used].T))


def _solve(
    qps: SolvedQPs,
    free: np.ndarray,
    pinned: np.ndarray,
    rows: HostRows,
    b: np.ndarray,
    c: np.ndarray,
    cache_size: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Find u, with an entry for each variable, and v, of the shape (QPs, groups).

    `free` marks the variables in F, and `pinned` the groups that have any.
    """
    u, v = np.zeros(len(b)), np.zeros(c.shape)
    if (ends := qps.margin_set & ~free).any():
        # A group with no free variable takes its multiplier from the mean over an interval's ends.
        groups = qps.qp[ends] * c.shape[1] + qps.group[ends]
        u[ends] = c.take(groups) / np.bincount(groups)[groups]
        wanted, places = np.unique(qps.row[free], return_inverse=True)
        moved = _product(rows[wanted], rows, qps.by_row(u, (len(rows), len(c))))
        b = put(b, np.flatnonzero(free), -moved[places, qps.qp[free]], add=True)
    index, used = np.flatnonzero(free), np.unique(qps.row[free])
    # Many small systems take their matrices from one, which is quicker than a call for each.
    shared = rows[used].symmetric_gram() if len(c) > 1 and 0 < len(used) <= _FACTORED else None
    for k, own in enumerate(np.split(index, index.searchsorted(qps.starts[1:-1]))):
        if not len(own):
            continue
        diagonal = None if qps.diagonal is None else qps.diagonal[own]
        system = diagonal, np.flatnonzero(pinned[k])[:, None] == qps.group[own], b[own]
        if len(own) > _FACTORED:
            solved = _by_smo(rows[qps.row[own]], *system, c[k, pinned[k]], cache_size)
        elif shared is None:
            solved = _by_lu(rows[qps.row[own]].symmetric_gram(), *system, c[k, pinned[k]])
        else:
            places = used.searchsorted(qps.row[own])
            solved = _by_lu(shared[places[:, None], places], *system, c[k, pinned[k]])
        u[own], v[k, pinned[k]] = solved
    return u, v


def _by_lu(
    gram: np.ndarray, diagonal: np.ndarray | None, members: np.ndarray, b: np.ndarray, c: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Factor the system. `members` is a (groups, variables) mask."""
    n, system = len(b), np.zeros((len(b) + len(c),) * 2)
    size = abs(gram.trace()) / n
    ridge = _RIDGE * abs(size - gram.mean()) + n * _EPS * (size or 1)
    system[:n, :n], system[n:, :n], system[:n, n:] = gram, members, members.T
    system[np.diag_indices(n)] += ridge if diagonal is None else ridge + diagonal
    solved = np.linalg.solve(system, np.append(b, c))
    return solved[:n], solved[n:]


def _by_smo(
    rows: HostRows,
    diagonal: np.ndarray | None,
    members: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    cache_size: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Solve the system as the library's QP with infinite bounds, whose optimum it states."""
    box = np.full(len(b), -np.inf), np.full(len(b), np.inf), c, diagonal
    group = members.argmax(0) if len(members) > 1 else None
    problem = Problem(OnHost(rows.kernel), rows, b, *box, group=group, layout=HostLayout())
    driver = HostDriver(cache_size, np.inf, lambda *_: stop_if_abandoned())
    budget = Budget(np.float64(_RESIDUAL * abs(b).max()), np.int32(_STEPS * len(b)))
    return driver.solve(problem, np.zeros(len(b)), budget)[:2]


def _in_terms(
    qps: SolvedQPs, free: np.ndarray, u: np.ndarray, v: np.ndarray, by_coef: np.ndarray
) -> Terms:
    """Give the gradient in each variable's terms. A variable outside F moves with its bound."""
    found, by_bound = dict(linear=u), by_coef - _by_variable(qps, v, 0)
    if qps.diagonal is not None:
        found["diagonal"], by_bound = -u * qps.coef, by_bound - qps.diagonal * u
    by_bound = np.where(qps.involved & ~free, by_bound, 0)
    at_upper = qps.coef - qps.lower > qps.upper - qps.coef
    return found | dict(lower=by_bound * ~at_upper, upper=by_bound * at_upper)


def _through_values(
    whole: Machine, sums: np.ndarray, by_values: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Chain a gradient in f to the sums Σ β k, to k(x, x), to the multipliers and to the totals.

    The first has the shape (held-out rows, QPs), and the last two have (QPs, groups).
    """
    m, n_qps = sums.shape
    multipliers, length = whole.solution.multipliers, padded_length(m)
    # What f does not read is left out, so that the program does not depend on the training rows.
    totals = 0 * multipliers if whole.problem is None else whole.problem.totals
    problem = Problem(None, None, None, None, None, totals)  # type: ignore[arg-type]
    solution = Solution(None, multipliers, None, None, None, whole.gap)
    bare = replace(whole, problem=problem, solution=solution, origin=None)
    arrays = (padded(array.reshape(m, -1).T, length).T for array in (sums, by_values))
    by_machine, by_sums, by_own = jax.device_get(_values_gradient(bare, *arrays))
    by_group = by_machine.solution.multipliers, by_machine.problem.totals
    return by_sums[:m], by_own[:m, 0], *(by.reshape(n_qps, by.shape[-1]) for by in by_group)


@program
def _values_gradient(machine: Machine, sums: Values, by_values: Values) -> Any:
    def change(machine: Machine, sums: Values, own: Values) -> Values:
        return jnp.vdot(by_values, machine._from_sums(sums / machine.unit, given=own))

    return jax.grad(change, (0, 1, 2))(machine, sums, jnp.zeros((len(sums), 1)))


@program
def _through_statement(
    build: BuildProblem, arguments: dict[str, Values], diagonal: Values, by_terms: Terms
) -> Any:
    """Chain a gradient in the terms to the arguments, and to k(row, row), for a batch of QPs."""

    def change(arguments: dict[str, Values], diagonal: Values, by_terms: Terms) -> Values:
        # A `Prepared` kernel reads its diagonal from its rows, and a statement needs no more.
        return _inner(by_terms, build(Prepared(Linear()), (None, diagonal), **arguments))

    return jax.vmap(jax.grad(change, (0, 1)))(arguments, diagonal, by_terms)


@program
def _through_closure(change: Any, values: dict[str, Values], by_terms: Terms) -> Any:
    return jax.grad(lambda values: change(None, values, by_terms))(values)


def _inner(by_terms: Terms, problem: Problem) -> Values:
    """Compute Σ gradient · term, which changes as the loss does. Infinite bounds have no part."""
    terms = [getattr(problem, name) for name in by_terms]
    xp, pairs = namespace(*terms, *by_terms.values()), zip(by_terms.values(), terms, strict=True)
    return sum(xp.vdot(by, xp.where(by != 0, term, 0)) for by, term in pairs)
