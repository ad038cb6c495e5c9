"""What leaving out each training row would do, estimated from one fit by the span."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.dual.bordered import DenseSystem, dense_sizes
from jaxsvm.dual.cholesky import ridge_solver
from jaxsvm.dual.layout import ONE_DEVICE
from jaxsvm.dual.problem import PER_VARIABLE, Problem
from jaxsvm.kernels.product import batch_max
from jaxsvm.kernels.rows import Rounded, Rows, count, take
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.machine import Machine, per_machine, prepare_new, with_new_rows
from jaxsvm.machines.outliers import Ball, OneClass
from jaxsvm.machines.padding import resized
from jaxsvm.machines.restoring import require_rows
from jaxsvm.machines.svc import NuClassifier
from jaxsvm.machines.svr import Regressor
from jaxsvm.runtime import hardware
from jaxsvm.runtime.arrays import at, marked_first, matmul, pieces, put
from jaxsvm.runtime.settings import standard_numerics
from jaxsvm.tuning.crossing import MOST, NearMargin

# For each row left out: in Kβ at the row itself, or else at each query, and in the multipliers.
Changes = tuple[Array, Array]


@standard_numerics()
def leave_one_out(machine: Machine, *, cache_size: float = CACHE_SIZE) -> Array:
    """Estimate each training row's decision value had it been left out: f(x) − β S².

    The span S is the distance in the kernel's feature space from the row to the affine hull of the
    other free support vectors. The estimate is exact if leaving the row out moves no other row onto
    or off the margin. So it is always exact for the least-squares SVM, whatever its `tol` was.

    The function composes with `jit`, `vmap` and `grad`. The values jump where a row enters or
    leaves the margin, and derivatives are those between the jumps.

    Parameters
    ----------
    machine : machine
        A binary classifier, a regressor, a one-class machine or a machine of `fit_dual`, in which
        no row may have two variables that are not 0. It may be a stack that `vmap` returned, or an
        estimator's `machine_`.
    cache_size : float, default=1000
        The working memory in MB for each machine, which limits the number of free support vectors.
        The default allows at least 4,096, and four times as much doubles that. It is static.

    Returns
    -------
    values : Array of shape (n_samples,)
        The decision value of each row, for the machine fitted with that row's weight at 0. A row
        without weight has its plain f(x). All are NaN if the fit did not converge, or if it has
        more free support vectors than `cache_size` allows.

    Notes
    -----
    With m free support vectors among s, the time is O(m² s) and the memory is O(m²), beside one
    prediction on the training rows. With a squared loss, every support vector is free.

    If no other support vector is free, the row nearest the margin takes over the coefficient.

    References
    ----------
    - Vapnik and Chapelle (2000). Bounds on error expectation for support vector machines. Neural
      Computation 12(9), 2013-2036.
    - Chapelle, Vapnik, Bousquet and Mukherjee (2002). Choosing multiple parameters for support
      vector machines. Machine Learning 46, 131-159.

    Examples
    --------
    >>> from jaxsvm import fit_svr, kernels
    >>> X, y = [[0], [1], [2]], [0, 1, 4]
    >>> machine = fit_svr(kernels.Linear(), X, y, C=1, epsilon=0, loss="squared")
    >>> [round(value, 2) for value in leave_one_out(machine).tolist()]
    [0.25, 2.0, 1.25]
    """
    _check("leave_one_out", machine)
    return _compiled(cache_size)(machine)


@standard_numerics()
def influence(machine: Machine, X: Any, *, cache_size: float = CACHE_SIZE) -> Array:
    """Estimate how each decision value would change without each training row, from the one fit.

    A row's coefficient goes to 0 while the other free support vectors stay on the margin, as in
    `leave_one_out`. That is exact if no other row moves onto or off the margin, and so always for
    the least-squares SVM. Otherwise ten steps of a solver, which all rows share, correct it. The
    gradient in the weights would give 0 for the rows on the margin,
    which often matter most.

    The function composes with `jit`, `vmap` and `grad`.

    Parameters
    ----------
    machine : machine
        One that `leave_one_out` takes.
    X : array-like, sparse matrix or pytree of arrays
        The n_queries rows to evaluate, in the form of the training rows.
    cache_size : float, default=1000
        The working memory in MB, as in `leave_one_out`. It is static.

    Returns
    -------
    changes : Array of shape (n_queries, n_samples)
        f(x) of the machine that is fitted without the row, less f(x). All are NaN if the fit did
        not converge, or if it has more free support vectors than `cache_size` allows.

    References
    ----------
    - Vapnik and Chapelle (2000). Bounds on error expectation for support vector machines. Neural
      Computation 12(9), 2013-2036.

    Examples
    --------
    >>> from jaxsvm import fit_svr, kernels
    >>> machine = fit_svr(kernels.Linear(), [[0], [1], [2]], [0, 1, 4], epsilon=0, loss="squared")
    >>> [round(change, 2) for change in influence(machine, [[2]])[0].tolist()]
    [-0.02, 0.33, -2.02]
    """
    _check("influence", machine)
    machine, rows = with_new_rows(machine, X)
    # The machine may have been padded with rows of weight 0.
    return resized(_compiled(cache_size)(machine, rows), machine.dual_coef.shape[-1], -1)


def _check(name: str, machine: Machine) -> None:
    require_rows(machine, name)
    if not isinstance(machine, Machine):
        raise TypeError(
            f"{name} needs one kernel machine, such as fit_svc's or an estimator's machine_, "
            f"got {type(machine).__name__}. Use cv_loss for several classes and for other models."
        )
    if not isinstance(shared := _shares_a_row(machine), jax.core.Tracer) and np.any(shared):
        raise ValueError(
            f"{name} needs each row to have at most one variable that is not 0, and this "
            "machine has a row with several. Use cv_loss."
        )


@cache
def _compiled(cache_size: float) -> Callable[..., Array]:
    return per_machine(partial(_left_out, cache_size=cache_size))


def _shares_a_row(machine: Machine) -> Any:
    """Tell whether a row has several variables that are not 0. A regressor's two act as one."""
    if machine.problem.row_map is None or isinstance(machine, Regressor):
        return np.False_
    places = -1 - jnp.arange(machine.problem.row_map.shape[-1])
    rows = jnp.where(machine.solution.coef != 0, machine.problem.row_map, places).sort()
    return (jnp.diff(rows) == 0).any(-1)


def _left_out(machine: Machine, X: Rounded | None = None, *, cache_size: float) -> Array:
    """Compute `leave_one_out`, or with the queries X, `influence`."""
    problem, coef, margin_set = _by_row(machine)
    queries = None if X is None else prepare_new(problem.kernel, X, machine.rows, machine.origin)
    multipliers, n = machine.solution.multipliers, len(coef)
    k_beta = machine.unit * machine._k_beta(jnp.ones(n, bool))
    excess = problem.negative_gradient(coef, k_beta, multipliers)
    free, closed = problem.free(coef), jnp.array(False)
    if is_nu_regressor := isinstance(machine, Regressor) and problem.group is not None:
        # If a row lies on both sides of nu's tube, that has closed, and the two groups act as one.
        closed = (machine.solution.coef.reshape(-1, 2) != 0).all(1).any()
        problem = replace(problem, group=problem.group * ~closed)
    # A row on the margin can take over from a free one even if its own coefficient is 0. A
    # duplicate is such a row, and has the same excess however large the gap is.
    tied = jnp.isin(excess, jnp.where(free, excess, jnp.inf), method="sort")
    free |= problem.live & (coef == 0) & (margin_set | tied)
    alone = problem.spread(problem.counts(free), 2) <= free  # No other row of its group is free.

    # With nu, the totals are in proportion to the weight, so they lose the row's share of it.
    shares = None
    if isinstance(machine, OneClass | NuClassifier) or is_nu_regressor:
        weights = problem.upper - problem.lower
        shares = jnp.where(alone | closed, 0, weights / weights.sum())

    # A ball's linear term is in proportion to its total.
    linear = problem.linear * isinstance(machine, Ball)
    given = problem, coef, excess, free, machine._involved & ~alone, shares, linear, queries
    sizes = dense_sizes(problem, cache_size)
    fits = free.sum() <= sizes[-1]
    # Without the checkpoint, reverse mode would store the matrices of every size.
    branches = [jax.checkpoint(partial(_by_span, size)) for size in sizes]
    branch = batch_max(fits * sum(free.sum() > size for size in sizes))
    d_k_beta, d_multipliers = lax.switch(branch, branches, *given)
    if len(multipliers):
        own, level = _by_handing_over(machine, problem, coef, k_beta, free, queries)
        hands_over = alone & (coef != 0)
        d_k_beta += jnp.where(hands_over[:, None], own, 0)
        d_multipliers += jnp.where(problem.by_group(hands_over), level[:, None], 0)
        d_multipliers = jnp.where(closed, d_multipliers[:, :1], d_multipliers)

    # A machine reads its unit and its offset from a stack of multipliers, here one for each row.
    totals = problem.totals if shares is None else problem.totals * (1 - shares[:, None])
    without = replace(
        machine,
        problem=replace(machine.problem, totals=totals),
        solution=machine.solution._replace(multipliers=multipliers + d_multipliers),
    )
    if queries is None:
        diagonal = machine.own_similarities if isinstance(machine, Ball) else None
        values = without._from_sums((k_beta + d_k_beta[:, 0]) / without.unit, given=diagonal)
    else:
        # A ball's k(x, x) is the same with and without a row, so 0 stands in for it.
        sums, zero = machine._sums(queries)[:, None], jnp.zeros((), coef.dtype)
        values = without._from_sums((machine.unit * sums + d_k_beta.T) / without.unit, given=zero)
        values -= machine._from_sums(sums, given=zero)
    return values * jnp.where(machine.converged & fits & ~_shares_a_row(machine), 1, jnp.nan)


def _by_row(machine: Machine) -> tuple[Problem, Array, Array]:
    """Restate the QP with one variable for each row. Return it, β, and the rows on the margin."""
    problem, solution = replace(machine.problem, layout=ONE_DEVICE), machine.solution
    margin_set = solution.margin_set & problem.live & problem.spread(solution.pinned, True)
    if problem.row_map is None:
        return problem, solution.coef, margin_set
    coef, size = problem.by_row(solution.coef), problem.size
    # A row's variable is the one that has the sign of their sum, or else one on the margin.
    leading = jnp.sign(solution.coef) * problem.by_variable(coef) > 0
    ranks = (2 * leading + margin_set) * size + jnp.arange(size)
    best = jnp.full(count(problem.rows), -1).at[problem.row_map].max(ranks)
    own = {name: getattr(problem, name) for name in PER_VARIABLE if name != "row_map"}
    index = jnp.where(best < 0, size, best % size)
    own, margin_set = jax.tree.map(lambda values: at(values, index), (own, margin_set))
    if isinstance(machine, Regressor) and problem.diagonal is not None:
        # Without a tube the squared loss has no corner, so every row is free.
        margin_set |= problem.linear[::2] == problem.linear[1::2]
    return replace(problem, row_map=None, **own), coef, margin_set


def _by_span(
    size: int,
    problem: Problem,
    coef: Array,
    excess: Array,
    free: Array,
    wanted: Array,
    shares: Array | None,
    linear: Array,
    queries: Rows | None,
) -> Changes:
    """Find the changes that take a row's β to 0 while the free rows F stay on the margin.

    With M = [H_FF 1; 1ᵀ 0], those in β_F and b are β M⁻¹ [K_Fi; 1] for a bounded row i. For a free
    one they are the multiple of column i of M⁻¹ that cancels its β.
    """
    system, prepared, n = DenseSystem.of(size, problem, free), problem.prepared(), len(coef)
    invert = ridge_solver(system.matrix)
    solve = partial(system.solve, invert=lambda right, _: invert(right))
    used, variables = system.get(free), system.get(jnp.arange(n))
    similarities = problem.kernel.diagonal(prepared)

    # Two changes come first. A Newton step removes what `tol` left of a squared loss's residual,
    # and the row's share is taken from the totals.
    fitted, steps, common = coef, jnp.zeros((n, 2), coef.dtype), jnp.zeros((2, n), coef.dtype)
    widths = 1 if queries is None else count(queries), len(problem.totals)
    d_k_beta, d_multipliers = (jnp.zeros((n, width), coef.dtype) for width in widths)
    if problem.diagonal is not None or shares is not None:
        tops = jnp.stack([system.definite * system.get(excess), used * system.get(linear)])
        v, b = solve(tops, jnp.stack([0 * problem.totals, problem.totals]))
        common = common.at[:, variables].add(used * v)
        steps = steps.at[:, 0].set(1).at[:, 1].set(0 if shares is None else -shares)
        places = prepared if queries is None else queries
        everywhere = jnp.ones(count(places), bool)
        k_v = problem.layout.product(
            problem.kernel, places, prepared, common.T, wanted=everywhere, columns=free
        )
        coef = coef + (steps * common.T).sum(1)
        if queries is None:
            d_k_beta = (steps * k_v).sum(1, keepdims=True)
        else:
            # The Newton step would move f with the row as well, so it is no part of a change.
            steps = steps.at[:, 0].set(0)
            d_k_beta = matmul(steps, k_v.T)
        d_multipliers = matmul(steps, b)
    if queries is not None:
        near = NearMargin.of(size, problem, fitted, excess, free)
        # This matrix takes the changes of the free rows to their places among those.
        placed = (used[:, None] & (variables[:, None] == near.places)).astype(coef.dtype)
        to_queries = problem.kernel.gram(queries, near.rows).T.astype(coef.dtype)

    def of_tile(index: Array) -> Changes:
        own = take(prepared, index)
        gram = problem.kernel.gram(own, system.rows).astype(coef.dtype)
        gram, is_free, beta = jnp.where(used, gram, 0), at(free, index), at(coef, index)
        itself = used & (index[:, None] == variables)
        sums = (at(problem.members, index) & ~is_free).T.astype(coef.dtype)
        v, b = solve(jnp.where(is_free[:, None], itself, gram), sums)
        step = (beta / jnp.where(is_free, -(v * itself).sum(1), 1))[:, None]
        lost, levels = jnp.where(is_free, 0, beta)[:, None], step * b
        if queries is None:
            return step * (gram * v).sum(1, keepdims=True) - lost * at(similarities, index)[
                :, None
            ], levels
        moves = matmul(step * v, placed)
        if size <= MOST:
            by_totals = matmul(matmul(steps[index], common[:, variables]), placed)
            gains = lost * problem.kernel.gram(own, near.rows).astype(coef.dtype)
            gains += steps[index, 1:] * linear[near.places]
            further = near.corrections(
                index, moves + by_totals, gains, levels + d_multipliers[index]
            )
            moves, levels = moves + further[0], levels + further[1]
        own_terms = lost * problem.kernel.gram(queries, own).T.astype(coef.dtype)
        return matmul(moves, to_queries) - own_terms, levels

    @jax.checkpoint
    def if_used(tile: tuple[Array, Array]) -> Changes:
        index, holds_any = tile
        zeros = jnp.zeros_like(d_k_beta[:length]), jnp.zeros_like(d_multipliers[:length])
        return lax.cond(holds_any, of_tile, lambda _: zeros, index)

    length = min(hardware.current().square, n)
    tiles = marked_first(wanted, length * pieces(n, length)).reshape(-1, length)
    own, levels = lax.map(if_used, (tiles, jnp.arange(0, n, length) < batch_max(wanted.sum())))
    return put(d_k_beta, tiles, own, add=True), put(d_multipliers, tiles, levels, add=True)


def _by_handing_over(
    machine: Machine, by_row: Problem, coef: Array, k_beta: Array, free: Array, queries: Rows | None
) -> tuple[Array, Array]:
    """Find the changes in Kβ and in a row's group's multiplier, if no other row there is free.

    The span is then not defined. The multiplier moves until a variable with room, the heir, reaches
    the margin and takes over the coefficient. Without an heir there is no solution.
    """
    problem, solution, kernel = machine.problem, machine.solution, machine.problem.kernel
    excess = problem.negative_gradient(solution.coef, k_beta, solution.multipliers)
    # Each group has one heir for the positive coefficients, and one for the negative ones.
    room = solution.coef < problem.upper, solution.coef > problem.lower
    able = jnp.concatenate([problem.members & side & ~problem.by_variable(free) for side in room])
    signs = jnp.repeat(jnp.array([1, -1]), len(problem.totals))
    heirs = jnp.where(able, signs[:, None] * excess, -jnp.inf).argmax(1)
    own = by_row.members.argmax(0) + len(problem.totals) * (coef < 0)

    prepared, rows = problem.prepared(), problem.rows_of(heirs)
    across = kernel.gram(prepared, take(prepared, rows))[jnp.arange(len(coef)), own]
    similarities = kernel.diagonal(prepared)
    heights = similarities[rows] + (0 if problem.diagonal is None else problem.diagonal[heirs])
    level = excess[heirs][own] - coef * (heights[own] - across)
    if queries is None:
        gained = (across - similarities)[:, None]
    else:
        gram = kernel.gram(queries, prepared).T
        gained = gram[rows[own]] - gram
    return coef[:, None] * gained, jnp.where(able.any(1)[own], level, jnp.nan)
