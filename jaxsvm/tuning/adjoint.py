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
from typing import Any, NamedTuple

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
from jaxsvm.machines.pairs import OneAgainstOne
from jaxsvm.machines.quantile import QuantileRegressor, Quantiles
from jaxsvm.machines.stack import Stack
from jaxsvm.runtime.arrays import Values, namespace, padded
from jaxsvm.runtime.compiling import program
from jaxsvm.runtime.settings import own_settings
from jaxsvm.runtime.workers import stop_if_abandoned

Terms = dict[str, Values]  # A gradient in some fields of a `Problem`, under their names.

_FACTORED = 3072  # The most free variables whose system is factored. SMO solves a larger one.
_RIDGE = 1e-10  # Relative to the entries of K. It makes the system regular where rows repeat.
_RESIDUAL, _STEPS = 1e-3, 100  # The share of b that SMO may leave, and its steps for each variable.
_STEP = 1e-5  # The relative step of a central difference.
_EPS = np.finfo(float).eps


def padded_length(n: int) -> int:
    """Round a number of rows up to 1,024 times a power of 4, so that few programs compile."""
    return 1024 if n <= 1024 else 4 * padded_length(-(-n // 4))


class _QP(NamedTuple):
    """One of a machine's solved QPs, such as that of a pair of classes."""

    problem: Problem
    solution: Solution
    rows: np.ndarray  # The position of each of its rows among the training rows.
    arguments: dict[str, Values]  # The arguments of its statement that differ between the QPs.

    @property
    def row_of(self) -> np.ndarray:
        """The training row of each variable."""
        return self.problem.by_variable(self.rows)

    @property
    def group_of(self) -> np.ndarray:
        """The group of each variable."""
        return 0 * self.row_of if self.problem.group is None else self.problem.group

    @property
    def in_system(self) -> np.ndarray:
        """A mask of the variables in F."""
        return self.solution.margin_set & np.append(self.solution.pinned, True)[self.group_of]


class Adjoint:
    """A loss's gradient in the terms of a machine's QPs, and in its kernel's values.

    `by_values` is the gradient in the machine's values on the held-out rows X, with a column for
    each QP. The loss may also read the multipliers themselves.

    Attributes
    ----------
    by_terms : list of dict
        For each QP, the gradient in `linear`, `lower`, `upper`, `totals` and any `diagonal`.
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
        kernel, qps = as_captured(machine.kernel), list(_qps_of(machine))
        rows = HostRows.of(kernel, unpadded(machine.rows))
        held_out, n = HostRows.of(kernel, like_own_rows(machine, X)), len(rows)
        coef = _by_row(qps, [qp.solution.coef for qp in qps], n)
        involved = np.unique(np.concatenate([qp.row_of[qp.solution.involved] for qp in qps]))

        sums = _product(held_out, rows, coef)
        by_sums, by_own, through_f, by_totals = _through_values(machine, sums, by_values)
        by_coef, weights = np.zeros((n, len(qps))), quickest_form(by_sums)
        for a, b, block in held_out.blocks(rows[involved]):
            by_coef[involved[b]] += block.T @ weights[a]
        c = through_f + by_multipliers
        solved = [
            _solve(qp, rows, by_coef[qp.row_of, k], c[k], cache_size) for k, qp in enumerate(qps)
        ]
        by_k_beta = -_by_row(qps, [u for u, _ in solved], n)
        by_coef[involved] += _product(rows[involved], rows, by_k_beta)

        self._qps, self._diagonal = qps, rows.diagonal()
        self.by_terms = [
            _in_terms(qp, *solved[k], by_coef[qp.row_of, k], by_totals[k])
            for k, qp in enumerate(qps)
        ]
        self.by_gram = GramGradient(
            left=sparse.vstack([by_k_beta, sparse.csr_array(by_sums)], "csr"),
            right=sparse.vstack([coef, sparse.csr_array(by_sums.shape)], "csr"),
            diagonal=np.r_[np.zeros(n), by_own],
        )

    def in_arguments(self, build: BuildProblem, **arguments: Any) -> dict[str, Any]:
        """Chain the gradient to the arguments from which `build` stated the QPs.

        An argument is a number, or has an entry for each training row. If `build` reads
        k(row, row), the gradient in that is added to `by_gram`.
        """
        found = {name: np.zeros(np.shape(value)) for name, value in arguments.items()}
        for qp, by_terms in zip(self._qps, self.by_terms, strict=True):
            own = {name: v[qp.rows] if np.ndim(v) else v for name, v in arguments.items()}
            given = own | qp.arguments, self._diagonal[qp.rows]
            # The added rows have no weight, and their variables come last.
            length, per_row = padded_length(len(qp.rows)), len(qp.row_of) // len(qp.rows)
            own, diagonal = jax.tree.map(partial(_padded, length=length), given)
            by_padded = {name: _padded(by, length * per_row) for name, by in by_terms.items()}
            by_padded["totals"] = by_terms["totals"]
            by_own, by_diagonal = _through_statement(Partial(build), own, diagonal, by_padded)
            self.by_gram.diagonal[qp.rows] += np.asarray(by_diagonal)[: len(qp.rows)]
            for name, total in found.items():
                by = np.asarray(by_own[name])
                total[qp.rows if total.ndim else ()] += by[: len(qp.rows)] if total.ndim else by
        return found

    def in_parameters(
        self, state: Callable[[dict[str, Values]], Problem], values: dict[str, float]
    ) -> dict[str, Any]:
        """Chain the gradient to the positive numbers from which a user's function stated the QP.

        The function is traced anew, and compiles only if its code or its shapes have changed. If it
        is NumPy code that JAX cannot trace, central differences take the place of its derivative.
        """
        (by_terms,) = self.by_terms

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


def _qps_of(machine: Machine | Stack) -> Iterator[_QP]:
    if isinstance(machine, OneAgainstOne):
        members = machine.class_members()
        for number, size in enumerate(machine.pair_sizes()):
            pair = machine.pair(members, np.intp(number), size)
            problem = machine.pair_problem(pair, machine.kernel, None)
            yield _QP(problem, machine.pair_solution(pair), pair.rows, dict(y=pair.signs))
        return
    rows = np.arange(machine.rows.shape[0])
    for one in machine.unstacked() if isinstance(machine, Quantiles) else [machine]:
        assert isinstance(one, Machine)
        own = dict(quantile=one.quantile) if isinstance(one, QuantileRegressor) else {}
        yield _QP(one.problem, one.solution, rows, own)


def _by_row(qps: list[_QP], vectors: list[np.ndarray], n: int) -> sparse.csr_array:
    """Sum each QP's vector over the variables of each row, into a column of an (n, QPs) matrix."""
    rows, values = np.concatenate([qp.row_of for qp in qps]), np.concatenate(vectors)
    columns, used = np.arange(len(qps)).repeat([*map(len, vectors)]), values != 0
    return sparse.csr_array((values[used], (rows[used], columns[used])), (n, len(qps)))


def _product(rows: HostRows, columns: HostRows, weights: Matrix) -> np.ndarray:
    """Compute K(rows, columns) @ weights, from only the columns that have weight."""
    used = np.flatnonzero(abs(weights).sum(1))
    if not len(used):
        return np.zeros((len(rows), weights.shape[1]))
    return rows.sums(columns[used], quickest_form(weights[used].T))


def _solve(
    qp: _QP, rows: HostRows, b: np.ndarray, c: np.ndarray, cache_size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Find u, with an entry for each variable, and v, with one for each group."""
    free, group, pinned = qp.in_system, qp.group_of, qp.solution.pinned
    u, v, b, on_margin = np.zeros(len(b)), np.zeros(len(c)), b[free], rows[qp.row_of[free]]
    if (ends := qp.solution.margin_set & ~free).any():
        # A group with no free variable takes its multiplier from the mean over an interval's ends.
        u[ends] = c[group[ends]] / np.bincount(group[ends])[group[ends]]
        b = b - on_margin.sums(rows[qp.row_of[ends]], u[ends])
    if free.any():
        diagonal = None if qp.problem.diagonal is None else qp.problem.diagonal[free]
        system = on_margin, diagonal, np.flatnonzero(pinned)[:, None] == group[free], b, c[pinned]
        u[free], v[pinned] = _by_smo(*system, cache_size) if len(b) > _FACTORED else _by_lu(*system)
    return u, v


def _by_lu(
    rows: HostRows, diagonal: np.ndarray | None, members: np.ndarray, b: np.ndarray, c: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Factor the system. `members` is a (groups, variables) mask."""
    gram, n = rows.gram(rows), len(b)
    size = abs(gram.trace()) / n
    ridge = _RIDGE * abs(size - gram.mean()) + n * _EPS * (size or 1)
    gram[np.diag_indices(n)] += ridge if diagonal is None else ridge + diagonal
    system = np.block([[gram, members.T], [members, np.zeros((len(c), len(c)))]])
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
    qp: _QP, u: np.ndarray, v: np.ndarray, by_coef: np.ndarray, by_totals: np.ndarray
) -> Terms:
    """Give the gradient in each term of the QP. A variable outside F moves with its bound."""
    problem, coef = qp.problem, qp.solution.coef
    found = dict(linear=u, totals=v + by_totals)
    by_bound = by_coef - np.append(v, 0)[qp.group_of]
    if problem.diagonal is not None:
        found["diagonal"], by_bound = -u * coef, by_bound - problem.diagonal * u
    by_bound = np.where(qp.solution.involved & ~qp.in_system, by_bound, 0)
    at_upper = coef - problem.lower > problem.upper - coef
    return found | dict(lower=by_bound * ~at_upper, upper=by_bound * at_upper)


def _through_values(
    machine: Machine | Stack, sums: np.ndarray, by_values: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Chain a gradient in f to the sums Σ β k, to k(x, x), to the multipliers and to the totals.

    The first has the shape (held-out rows, QPs), and the last two have (QPs, groups).
    """
    whole, (m, n_qps) = machine.binaries if isinstance(machine, Stack) else machine, sums.shape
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
    """Chain a gradient in the terms to the arguments, and to k(row, row)."""

    def change(arguments: dict[str, Values], diagonal: Values) -> Values:
        # A `Prepared` kernel reads its diagonal from its rows, and a statement needs no more.
        return _inner(by_terms, build(Prepared(Linear()), (None, diagonal), **arguments))

    return jax.grad(change, (0, 1))(arguments, diagonal)


@program
def _through_closure(change: Any, values: dict[str, Values], by_terms: Terms) -> Any:
    return jax.grad(lambda values: change(None, values, by_terms))(values)


def _inner(by_terms: Terms, problem: Problem) -> Values:
    """Compute Σ gradient · term, which changes as the loss does. Infinite bounds have no part."""
    terms = [getattr(problem, name) for name in by_terms]
    xp, pairs = namespace(*terms, *by_terms.values()), zip(by_terms.values(), terms, strict=True)
    return sum(xp.vdot(by, xp.where(by != 0, term, 0)) for by, term in pairs)


def _padded(values: Values, length: int) -> np.ndarray:
    """Convert to float64, and append zeros to a vector."""
    return padded(values, length, dtype=float) if np.ndim(values) else np.array(values, float)
