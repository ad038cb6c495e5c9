"""How devices share the work: each takes some rows of a problem, or some problems of many."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxsvm.dual.layout import ONE_DEVICE, Axes, Function, Layout
from jaxsvm.dual.problem import PER_VARIABLE, Problem, Solution
from jaxsvm.kernels.rows import Rows, count, take
from jaxsvm.kernels.wrappers import Prepared, prepared_rows
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.settings import standard_numerics

SOLUTION_AXES = Solution(coef=0, multipliers=None, margin_set=0, status=None, steps=None, gap=None)


def axes_of(problem: Problem) -> Any:
    axes: Axes = dict.fromkeys(("rows", *PER_VARIABLE), 0) | dict(kernel=None, totals=None)
    return replace(problem, **axes)


def as_shard(part: Problem, rows: int) -> Problem:
    """Make a device's part a problem of its own. Its variables must belong to its own rows."""
    row_map = None if part.row_map is None else part.layout.own(part.row_map, rows)
    return replace(part, row_map=row_map, layout=part.layout.shard)


def one_row_each(problem: Problem) -> Problem:
    """Give each variable its own copy of its row, which removes the row map.

    Removed variables are appended until the number of devices divides the number of variables.
    """
    lacking = -problem.size % problem.layout.devices
    own = {name: getattr(problem, name) for name in PER_VARIABLE}
    own = jax.tree.map(lambda values: jnp.pad(values, (0, lacking)), own)
    rows = take(prepared_rows(problem.kernel, problem.rows), own["row_map"])
    own = problem.layout.split(own | dict(rows=rows, row_map=None))
    return replace(problem, kernel=Prepared(problem.kernel), **own)


def on_shards(
    function: Function, problem: Problem, *arguments: Any, axes: Axes, out_axes: Axes
) -> Any:
    """Call function(problem, *arguments) on each device, with only that device's rows."""
    if not problem.layout.device_list:
        return function(problem, *arguments)

    def of_part(part: Problem, *arguments: Any) -> Any:
        return function(as_shard(part, count(part.rows)), *arguments)

    # A precomputed row records its position when it is prepared, so prepare before splitting.
    rows = prepared_rows(problem.kernel, problem.rows)
    problem = replace(problem, kernel=Prepared(problem.kernel), rows=rows)
    problem = replace(problem, rows=problem.prepared())
    sharded = problem.layout.by_shard(of_part, (axes_of(problem), *axes), out_axes)
    return sharded(problem, *arguments)


def shared_out(layout: Layout, size: int, rows: Rows, cache_size: float) -> tuple[Layout, Layout]:
    """Return the layout that maps over a batch of `size` problems, and the layout of each one.

    Problems that are assigned whole to a device exchange nothing, but each device needs all rows.
    """
    memory = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(rows))
    whole = keeps_busy(layout, size) and memory <= cache_size * 2**20
    return (layout, ONE_DEVICE) if whole else (ONE_DEVICE, layout)


def keeps_busy(layout: Layout, problems: int) -> bool:
    """Tell whether there are several devices, and this many problems would occupy most of them."""
    return 2 * problems > layout.devices > 1


@standard_numerics()
def one_at_a_time(
    function: Function, cache_size: float, size: int, batched: list[Any], *arguments: Any
) -> tuple[Any, Any]:
    """Batch a function whose first argument is a problem. This is a `custom_vmap` rule.

    The problems run in turn, or one on each device. If they were vectorised, each would last as
    long as the slowest and run both sides of every branch, and all would be in memory at once.
    """
    leaves, structure = jax.tree.flatten(arguments)
    stacked = {i: leaves[i] for i, is_stacked in enumerate(jax.tree.leaves(batched)) if is_stacked}
    across, within = shared_out(arguments[0].layout, size, arguments[0].rows, cache_size)

    def of_problem(own: dict[int, Values], common: dict[int, Values]) -> Any:
        problem, *rest = jax.tree.unflatten(structure, jax.tree.leaves(common | own))
        return function(replace(problem, layout=within), *rest)

    common = {i: leaf for i, leaf in enumerate(leaves) if i not in stacked}
    results = across.map(of_problem, stacked, common)
    return results, jax.tree.map(lambda _: True, results)
