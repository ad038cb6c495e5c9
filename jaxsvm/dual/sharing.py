"""How devices share the work: each takes some rows of a problem, or some problems of many."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxsvm.dual.layout import ONE_DEVICE, Axes, Function, Layout
from jaxsvm.dual.problem import Problem, Solution
from jaxsvm.kernels.rows import Rows, count
from jaxsvm.kernels.wrappers import Prepared, prepared_rows

SOLUTION_AXES = Solution(coef=0, multipliers=None, anchors=0, status=None, steps=None, gap=None)


def axes_of(problem: Problem) -> Any:
    per_row = "rows", "linear", "lower", "upper", "diagonal", "row_map", "group"
    axes: dict[str, Any] = dict.fromkeys(per_row, 0)
    axes.update(kernel=None, totals=None)
    return replace(problem, **axes)


def as_shard(part: Problem, rows: int) -> Problem:
    """A device's part as a problem of its own. Its variables must be those of its `rows`."""
    row_map = None if part.row_map is None else part.layout.own(part.row_map, rows)
    return replace(part, row_map=row_map, layout=part.layout.shard)


def on_shards(
    function: Function, problem: Problem, *arguments: Any, axes: Axes, out_axes: Axes
) -> Any:
    """function(problem, *arguments), in which each device has only its own rows."""
    if not problem.layout.device_list:
        return function(problem, *arguments)

    def of_part(part: Problem, *arguments: Any) -> Any:
        return function(as_shard(part, count(part.rows)), *arguments)

    # A precomputed row learns its position here, and must learn it among all rows.
    rows = prepared_rows(problem.kernel, problem.rows)
    problem = replace(problem, kernel=Prepared(problem.kernel), rows=rows)
    sharded = problem.layout.by_shard(of_part, (axes_of(problem), *axes), out_axes)
    return sharded(problem, *arguments)


def parted(layout: Layout, axes: Axes, lanes: Any) -> Any:
    """NumPy lanes, whose `axes` are those of one lane, as `layout.each` takes them."""

    def of_array(axis: int | None, array: np.ndarray) -> np.ndarray:
        if axis is None:
            return np.broadcast_to(array, (layout.devices, *array.shape))
        return array.reshape(len(array), layout.devices, -1, *array.shape[2:]).swapaxes(0, 1)

    return layout.placed(_by_axes(of_array, axes, lanes)) if layout.device_list else lanes


def joined(layout: Layout, axes: Axes, parts: Any) -> Any:
    """The inverse of `parted`."""

    def of_array(axis: int | None, array: np.ndarray) -> np.ndarray:
        return array[0] if axis is None else np.concatenate(array, 1)

    return _by_axes(of_array, axes, parts) if layout.device_list else parts


def _by_axes(function: Function, axes: Axes, tree: Any) -> Any:
    def of_subtree(axis: int | None, subtree: Any) -> Any:
        return jax.tree.map(partial(function, axis), subtree)

    return jax.tree.map(of_subtree, axes, tree, is_leaf=lambda axis: axis is None)


def shared_out(layout: Layout, lanes: int, rows: Rows, cache_size: float) -> tuple[Layout, Layout]:
    """The layout that maps over several problems on these rows, and that of each problem.

    Dealt out whole they exchange nothing, but every device then needs all rows.
    """
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(rows))
    deals = keeps_busy(layout, lanes) and size <= cache_size * 2**20
    return (layout, ONE_DEVICE) if deals else (ONE_DEVICE, layout)


def keeps_busy(layout: Layout, lanes: int) -> bool:
    """Whether so many problems, dealt out whole, give most of several devices some work."""
    return 2 * lanes > layout.devices > 1


def lane_by_lane(
    function: Function, cache_size: float, lanes: int, batched: list[Any], *arguments: Any
) -> tuple[Any, Any]:
    """A `custom_vmap` rule for a function whose first argument is a problem.

    Lanes run in turn, or one to a device. Batched, each would last as long as the slowest, run
    both sides of every branch, and be in memory at once.
    """
    leaves, structure = jax.tree.flatten(arguments)
    stacked = {i: leaves[i] for i, is_stacked in enumerate(jax.tree.leaves(batched)) if is_stacked}
    across, within = shared_out(arguments[0].layout, lanes, arguments[0].rows, cache_size)

    def of_lane(own: dict[int, Any], common: dict[int, Any]) -> Any:
        problem, *rest = jax.tree.unflatten(structure, jax.tree.leaves(common | own))
        return function(replace(problem, layout=within), *rest)

    common = {i: leaf for i, leaf in enumerate(leaves) if i not in stacked}
    results = across.map(of_lane, stacked, common)
    return results, jax.tree.map(lambda _: True, results)
