"""`fit_dual`: any SVM whose dual is a QP in a box, with fixed sums."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxsvm.dual.derivative import is_differentiated
from jaxsvm.dual.feasible import reachable
from jaxsvm.dual.layout import HostLayout
from jaxsvm.dual.problem import NoSolution, Problem
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows, as_array, count, fresh_views, on_host
from jaxsvm.machines.checks import check_range
from jaxsvm.machines.descriptions import described
from jaxsvm.machines.fitting import CACHE_SIZE, fit_checked
from jaxsvm.machines.inputs import Init, Inputs
from jaxsvm.machines.machine import Machine, per_machine
from jaxsvm.machines.terms import costs_of, tol_for_targets
from jaxsvm.mesh.layouts import fetched, with_inner_type
from jaxsvm.runtime.arrays import Values, namespace
from jaxsvm.runtime.pytrees import pytree


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class DualMachine(Machine):
    """The solution of the QP that `fit_dual` was given, with f(x) = Σ β k(x, row) + b.

    Attributes
    ----------
    beta : array of shape (n_variables,)
        The optimal β.
    multipliers : array of shape (n_groups,)
        The Lagrange multiplier of each group's sum. There are none if `total` was None.
    dual_coef : array of shape (n_samples,)
        The sum of β over the variables of each training row.
    intercept : array of shape ()
        The constant b, which is the mean of the multipliers, or 0 if there are none.
    coef : array of shape (n_features,)
        The weights w, for the `Linear` kernel only.
    support, free, bounded : array of shape (n_samples,)
        Masks of the support vectors, of those with a variable strictly inside its bounds, and of
        the others.
    slack : array of shape (n_samples,)
        The sum, over a row's variables, of the residuals that the primal objective charges for.
    primal_objective, dual_objective : array of shape ()
        The two objectives, which are equal at the optimum. They are minus the QP's minimum.
    converged, status, steps, gap : array of shape ()
        Whether `tol` was met, the `Status`, the SMO steps, and the maximal KKT violation.
    """

    moves_with_rows: ClassVar[bool] = False

    @classmethod
    def scaled_tol(cls, tol: Values, problem: Problem, sample_gram: Callable[[], Values]) -> Values:
        return tol_for_targets(tol, problem, problem.linear, problem.live)

    @classmethod
    def starts_at_zero(cls, problem: Problem) -> bool:
        return False

    @classmethod
    def gathers_rows(cls, problem: Problem) -> bool:
        """Tell whether to copy the row of each variable, as a mesh or unused rows call for.

        A device must hold the rows of its variables, and unused rows must cost nothing.
        """
        wasteful = problem.layout.devices > 1 or problem.size < count(problem.rows)
        return problem.row_map is not None and wasteful

    @property
    def beta(self) -> Values:
        """The optimal β, with an entry for each variable."""
        return self.solution.coef

    @property
    def multipliers(self) -> Values:
        """The Lagrange multiplier of each group's sum."""
        return self.solution.multipliers

    @property
    def dual_coef(self) -> Values:
        """The sum of β over the variables of each training row."""
        return self._by_row(self.beta)

    @property
    def free(self) -> Values:
        """A mask of the support vectors that have a variable strictly inside its bounds."""
        return self.support & self._by_row(self.problem.free(self.beta))

    @property
    @per_machine
    def slack(self) -> Values:
        """The sum of |linear − f| over each row's variables that the primal objective penalises."""
        residuals = self._residuals()
        return self.problem.by_row(abs(residuals) * (self.problem.best_response(residuals) != 0))

    @property
    @per_machine
    def primal_objective(self) -> Values:
        """The primal objective ½‖w‖² + Σ multiplier · total + the variables' losses."""
        return self._primal_objective()

    def _by_row(self, values: Values) -> Values:
        def of_one(problem: Problem, values: Values) -> Values:
            return problem.by_row(values)

        for _ in values.shape[1:] if self.problem.row_map is not None else ():
            of_one = jax.vmap(of_one)
        return of_one(self.problem, values)


@described
def fit_dual(
    kernel: Kernel,
    X: Any,
    *,
    linear: Any,
    lower: Any,
    upper: Any,
    total: Any = 0.0,
    diagonal: Any = None,
    rows: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    tol: ArrayLike = 1e-3,
    max_steps: ArrayLike | None = None,
    cache_size: float = CACHE_SIZE,
    mesh: Mesh | None = None,
    init: Any = None,
) -> DualMachine:
    """Fit an SVM of your own: minimise ½ βᵀ(K[rows, rows] + diag(diagonal))β − linearᵀβ.

    The minimum is over lower ≤ β ≤ upper, with Σβ = total in each group. The decision function is
    f(x) = Σ β k(x, row) + b, where b is the mean of the groups' Lagrange multipliers.

    The function composes with `jit`, `vmap`, `grad`, `jvp` and `hessian`, and computes in JAX's
    dtype for X. Derivatives reach the kernel's parameters, X, the weights and every real term.

    Parameters
    ----------
    kernel : Kernel
        The kernel, whose Gram matrix on X is K.
    $X
    linear : float or array-like of shape (n_variables,)
        The linear term. For a variable strictly inside its bounds, it is the value that f takes,
        less diagonal · β.
    lower, upper : float or array-like of shape (n_variables,)
        The bounds, which may be infinite. A variable whose bounds are both 0 is removed.
    total : float, array-like of shape (n_groups,) or None, default=0.0
        The sum of β in each group. None drops the sum, and with it the intercept.
    diagonal : float or array-like of shape (n_variables,), default=None
        What is added to the diagonal of K. It must be 0 or more.
    rows : array-like of int of shape (n_variables,), default=None
        The row of X that each variable belongs to. By default each row has one variable.
    groups : array-like of int of shape (n_variables,), default=None
        The group of each variable, from 0 to at most 1023 without a gap. By default all are in one.
        If it is traced, `total` must have an entry for each group.
    sample_weight : array-like of shape (n_samples,), default=None
        A weight of k counts as k copies of the row: it multiplies the bounds of its variables and
        divides their `diagonal`. It leaves `total` as it is.
    tol : float, default=1e-3
        The solver stops once the maximal KKT violation, the machine's `gap`, is at most this. It is
        in the units of `linear`, and is scaled down if that spans less than 1.
    max_steps : int, default=None
        The limit on SMO steps. The default is a million plus 10,000 per variable.
    $cache_size $mesh
    init : machine or array-like of shape (n_variables,), default=None
        An earlier machine with as many variables, or its `beta`, to start from. It carries no
        gradient.

    Returns
    -------
    machine : DualMachine
        The fitted machine, a pytree with the method `decision_function`. Its attributes include
        `beta`, `multipliers`, `dual_coef`, `intercept` and `support`. Check `converged`, or
        `status` for the cause.

    Raises
    ------
    ValueError
        If a shape is wrong. Also if a term or X holds NaN, bounds cross, a total is out of their
        reach, or an index is out of range. If a term is traced, the fit has a failed `status`
        instead.

    References
    ----------
    - Chang and Lin (2011). LIBSVM: a library for support vector machines. ACM Transactions on
      Intelligent Systems and Technology 2(3), article 27.
    - Steinwart, Hush and Scovel (2011). Training SVMs without offset. Journal of Machine Learning
      Research 12, 141-202.

    Examples
    --------
    The classifier with C = 10, whose labels are the linear term:

    >>> from jaxsvm import kernels
    >>> box = dict(lower=[-10, -10, 0], upper=[0, 0, 10])
    >>> machine = fit_dual(kernels.Linear(), [[0], [1], [3]], linear=[-1, -1, 1], **box)
    >>> machine.beta.tolist(), machine.decision_function([[2], [4]]).tolist()
    ([0.0, -0.5, 0.5], [0.0, 2.0])
    """
    given = Inputs(kernel, X, mesh)
    box = dict(linear=linear, lower=lower, upper=upper, total=total, diagonal=diagonal)
    terms = checked_terms(
        given.n, given.dtype, **box, rows=rows, groups=groups, sample_weight=sample_weight
    )
    kept = check_feasible(terms)
    terms = with_inner_type(jax.tree.map(jnp.asarray, given.layout.adopted(fresh_views(terms))))
    start, budget = _start(given, init, terms["linear"].shape), given.budget(tol, max_steps)
    return fit_checked(DualMachine, dual_problem, given, kept, terms, start, budget, cache_size)


def _start(given: Inputs, init: Any, shape: tuple[int, ...]) -> Init:
    if init is None:
        return None, None
    own = type(init) is DualMachine
    coef = init.beta if own else as_array(getattr(init, "dual_coef", init), "init")
    if coef.shape != shape:
        raise ValueError(f"init must have shape {shape}, one per variable, got {coef.shape}.")
    return given.earlier(init) if own else (None, given.layout.adopted(coef).astype(given.dtype))


_MOST_GROUPS = 1024  # The solver holds a mask of the variables for each group.
_BOUNDS = "lower", "upper"


def checked_terms(
    n: int,
    dtype: DTypeLike,
    *,
    linear: Any,
    lower: Any,
    upper: Any,
    total: Any = 0.0,
    diagonal: Any = None,
    rows: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
) -> dict[str, Values]:
    """Check the terms, and return the arguments of `dual_problem`, in NumPy unless traced."""
    row_map = (
        None if rows is None else _indices("rows", rows, n, np.size(known_or_traced("rows", rows)))
    )
    size = n if row_map is None else len(row_map)
    if size == 0:
        raise ValueError("rows is empty, so the programme has no variables.")
    group = None if groups is None else _indices("groups", groups, _MOST_GROUPS, size)
    return dict(
        linear=_broadcast("linear", linear, size, dtype),
        lower=_broadcast("lower", lower, size, dtype),
        upper=_broadcast("upper", upper, size, dtype),
        diagonal=None if diagonal is None else _broadcast("diagonal", diagonal, size, dtype),
        totals=_totals(total, group, dtype),
        row_map=row_map,
        group=group,
        weights=_broadcast(
            "sample_weight", 1 if sample_weight is None else sample_weight, n, dtype, "row of X"
        ),
    )


def held_out_bounds(terms: dict[str, Values], weights: Values) -> dict[str, Values]:
    """Return the bounds, set to 0 on rows without weight. A bound of 0 keeps its derivative."""
    xp = namespace(weights, *terms.values())
    kept = xp.asarray(weights != 0)
    kept = kept if terms["row_map"] is None else kept[terms["row_map"]]
    return {end: xp.where(kept | (terms[end] == 0), terms[end], 0) for end in _BOUNDS}


def dual_problem(
    kernel: Kernel,
    rows: Rows,
    linear: Values,
    lower: Values,
    upper: Values,
    diagonal: Values | None,
    totals: Values,
    row_map: Values | None,
    group: Values | None,
    weights: Values,
) -> Problem:
    """Build the QP. A row's weight multiplies its variables' bounds and divides their diagonal."""
    xp = namespace(linear, weights)
    invalid = (lower > upper) | xp.isposinf(lower) | xp.isneginf(upper)
    if row_map is not None:
        invalid |= (row_map < 0) | (row_map >= len(weights))
        row_map = row_map.clip(0, len(weights) - 1)
    own = weights if row_map is None else weights[row_map]
    if group is not None:
        invalid |= (group < 0) | (group >= len(totals))
        group = group.clip(0, len(totals) - 1)
    if diagonal is not None:
        invalid |= diagonal < 0
        if xp is not np:
            # The one-sided derivative in a weight of 0 is the derivative in a tiny weight.
            tiny = is_differentiated(weights) & (own == 0) & xp.isfinite(linear)
            own += tiny * xp.finfo(own.dtype).eps
    invalid |= own < 0
    lower, upper = -costs_of(-lower, own), costs_of(upper, own)
    removed = (lower == 0) & (upper == 0)
    if diagonal is not None:
        diagonal = xp.where(removed, 0, diagonal / xp.where(removed, 1, own))
    linear = xp.where(removed & ~xp.isfinite(linear), 0, linear)
    # The solver reports crossed bounds as infeasible.
    lower, upper = xp.where(invalid, 1, lower), xp.where(invalid, 0, upper)
    return Problem(kernel, rows, linear, lower, upper, totals, diagonal, row_map, group)


@np.errstate(all="ignore")
def check_feasible(terms: dict[str, Values]) -> np.ndarray:
    """Raise `NoSolution` if the terms allow no β. Return a mask of the rows known to be in use.

    With traced terms, the check is left to the solver.
    """
    if namespace(*terms.values()) is not np:
        return np.zeros(len(terms["weights"]), bool)
    lower, upper, diagonal = terms["lower"], terms["upper"], terms["diagonal"]
    if len(crossed := np.flatnonzero((lower > upper) | (lower == np.inf) | (upper == -np.inf))):
        k = crossed[0]
        raise NoSolution(
            f"No value lies between the bounds of variable {k}: lower is {lower[k]:g}, and upper "
            f"is {upper[k]:g}."
        )
    for name, values in ("diagonal", diagonal), ("sample_weight", terms["weights"]):
        if values is not None and (values < 0).any():
            raise NoSolution(f"{name} must be 0 or more, and holds {values.min():g}.")
    check_range("sample_weight", terms["weights"])
    built = dual_problem(None, terms["weights"], **terms)  # type: ignore[arg-type]
    problem = replace(built, layout=HostLayout())
    for name in "linear", "lower", "upper", "diagonal", "totals":
        values = getattr(problem, name)
        values = np.zeros(0) if values is None else values
        if len(wrong := values[np.isnan(values) if name in _BOUNDS else ~np.isfinite(values)]):
            raise NoSolution(f"{name.removesuffix('s')} must not hold {wrong[0]}.")
    lowest, highest = problem.sums(problem.lower), problem.sums(problem.upper)
    for k in np.flatnonzero(~reachable(problem)):
        raise NoSolution(
            f"total is {problem.totals[k]:g}{f' in group {k}' * (len(lowest) > 1)}, but between "
            f"their bounds the variables add up to at least {lowest[k]:g} and at most "
            f"{highest[k]:g}."
        )
    return problem.live_rows


def _totals(total: Any, group: Values | None, dtype: DTypeLike) -> Values:
    if total is None:
        if group is not None:
            raise ValueError("groups says which variables share a total, so total cannot be None.")
        return np.zeros(0, dtype)
    total = known_or_traced("total", total)
    if group is None or isinstance(group, np.ndarray):
        counts = np.ones(1) if group is None else np.bincount(group, minlength=total.size)
        if not counts.all():
            raise ValueError(
                f"Group {counts.argmin()} has no variable. Number the groups 0, 1, 2 … without a "
                "gap, and give total one number or an entry for each."
            )
        size = len(counts)
    elif not total.ndim:
        raise ValueError("When groups is traced, total must have an entry for each group.")
    else:
        size = total.size
    if not 0 < size <= _MOST_GROUPS:
        raise ValueError(f"There may be 1 to {_MOST_GROUPS} groups, and total has {size} entries.")
    return _broadcast("total", total, size, dtype, "group")


def _indices(name: str, values: Any, end: int, size: int) -> Values:
    index = known_or_traced(name, values)
    if index.shape != (size,) or (size and index.dtype.kind not in "iu" + "b" * (name != "rows")):
        raise ValueError(
            f"{name} must be integers of shape {(size,)}, one per variable, got {index.dtype} of "
            f"shape {index.shape}."
        )
    if isinstance(index, np.ndarray) and len(wrong := index[(index < 0) | (index >= end)]):
        raise ValueError(f"{name} must be from 0 to {end - 1}, and holds {wrong[0]}.")
    return index.astype(np.int32)


def _broadcast(name: str, values: Any, size: int, dtype: DTypeLike, of: str = "variable") -> Values:
    array = known_or_traced(name, values)
    if array.shape not in ((), (size,)):
        raise ValueError(
            f"{name} must be one number or have shape {(size,)}, one per {of}, got {array.shape}."
        )
    return namespace(array).broadcast_to(array, size).astype(dtype)


def known_or_traced(name: str, values: Any) -> Values:
    """Return the values as a NumPy array, or as a JAX array if they are traced."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return as_array(values, name)
    return on_host(fetched(values), name)
