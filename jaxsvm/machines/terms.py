"""From the terms of a QP as a user states them to a `Problem`, for both drivers."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxsvm.dual.derivative import is_differentiated
from jaxsvm.dual.feasible import reachable
from jaxsvm.dual.host import HostLayout
from jaxsvm.dual.problem import NoSolution, Problem
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows, as_array, on_host
from jaxsvm.machines.checks import check_range
from jaxsvm.machines.fitting import costs_of
from jaxsvm.mesh.meshes import fetched
from jaxsvm.runtime.arrays import Values, namespace

_MOST_GROUPS = 1024  # The solver holds a mask of the variables for each.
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
    """The arguments of `dual_problem` for n rows: each in NumPy unless it is traced."""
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
    """The bounds, made 0 on rows without weight. Those that are 0 already keep their derivative."""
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
    """A weight multiplies the bounds of its row's variables, and divides their diagonal."""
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
    """Name the cause if the terms allow no β, and return a mask of the rows known to be in use.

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
    """In NumPy, unless it is traced."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return as_array(values, name)
    return on_host(fetched(values), name)
