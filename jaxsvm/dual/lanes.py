"""Lanes: problems that share a kernel, and stack all their other arrays.

Short pairs of classes are lanes, and any other fit is one lane.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax import lax

from jaxsvm.dual.problem import Problem


def own_part(problems: Problem) -> Problem:
    """Without the kernel and the rows."""
    return with_shared(problems, None, None)


def with_shared(own: Problem, kernel: Any, rows: Any) -> Problem:
    return replace(own, kernel=kernel, rows=rows)


def over_lanes(function: Callable[..., Any], problems: Problem, *arguments: Any) -> Any:
    """function(problem, *arguments) for each lane in turn, stacked."""

    def of_lane(lane: tuple[Any, ...]) -> Any:
        return function(with_shared(lane[0], problems.kernel, lane[0].rows), *lane[1:])

    return lax.map(of_lane, (with_shared(problems, None, problems.rows), *arguments))
