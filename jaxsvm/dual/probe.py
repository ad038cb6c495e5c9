"""A bound on the float64 gap of a solution found in float32, from recomputing a few rows.

Recomputing them all would cost as much as the fit.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsvm.dual.gram import Gram, MixedGram
from jaxsvm.dual.optimality import field_noise, near_violation, violations
from jaxsvm.dual.problem import Problem
from jaxsvm.dual.state import State

_SAMPLE = 128  # rows
_BAND = 10  # times tol
_SAFETY = 2  # how much worse than the worst probed row another may be


def probed_rows(problem: Problem, state: State, gram: Gram, tol: Array) -> Array:
    """The rows that decide the gap, an even sample, and the largest, which are rounded worst."""
    live, layout = problem.by_row(problem.live), gram.layout
    if not isinstance(gram, MixedGram):
        return live
    decisive = near_violation(problem, violations(problem, state, layout), _BAND * tol)
    sample = live & (jnp.cumsum(live) % (live.sum() // _SAMPLE + 1) == 0)
    floats = (leaf for leaf in jax.tree.leaves(gram.exact.rows) if leaf.dtype.kind == "f")
    sizes = sum(((leaf**2).reshape(len(leaf), -1).sum(1) for leaf in floats), gram.diagonal)
    return layout.put(problem.by_row(decisive) | sample, layout.top(sizes, live, _SAMPLE), True)


def worst_gap(problem: Problem, state: State, fresh: State, probed: Array, gram: Gram) -> Array:
    """The gap of `state` at worst, given that `fresh` has the exact field on the probed rows."""
    layout = gram.layout
    doubt = jnp.where(probed, 0, _SAFETY * layout.max(abs(fresh.field - state.field), probed))
    high = violations(problem, fresh._replace(field=fresh.field - doubt), layout)
    low = violations(problem, fresh._replace(field=fresh.field + doubt), layout)
    # Float64 has its own rounding, which recomputing in float64 repeats instead of revealing.
    return high._replace(lowest=low.lowest).gap + gram.rounding * field_noise(problem, state, gram)
