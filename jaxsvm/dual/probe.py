"""A bound on the float64 gap of a solution found in float32, from recomputing a few rows.

Recomputing them all would cost as much as the fit.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsvm.dual.gram import Gram, MixedGram, StoredGram
from jaxsvm.dual.optimality import field_noise, near_violation, violations
from jaxsvm.dual.problem import Problem
from jaxsvm.dual.state import State

_SAMPLE = 128  # rows
_BAND = 10  # times tol
_SAFETY = 2  # how much worse than the worst probed row another may be


def probed_rows(
    problem: Problem, state: State, gram: MixedGram, tol: Array, thorough: Array
) -> Array:
    """An even sample of the rows, and the largest, which are rounded worst.

    Of those that decide the gap it takes another sample or, if `thorough`, all.
    """
    live = problem.by_row(problem.live)
    found = violations(problem, state)
    decisive = problem.by_row(near_violation(problem, found, _BAND * tol))
    floats = (leaf for leaf in jax.tree.leaves(gram.exact.rows) if leaf.dtype.kind == "f")
    sizes = sum(((leaf**2).reshape(len(leaf), -1).sum(1) for leaf in floats), gram.diagonal)
    chosen = _sample(live) | _sample(decisive) | thorough & decisive
    return chosen.at[problem.layout.top(sizes, live, _SAMPLE)].set(True, mode="drop")


def _sample(mask: Array) -> Array:
    return mask & (jnp.cumsum(mask) % (mask.sum() // _SAMPLE + 1) == 0)


def stored_gap(problem: Problem, state: State, gram: StoredGram) -> Array:
    """`worst_gap` where K is at hand, so that one product recomputes every row."""
    live = problem.by_row(problem.live)
    fresh = state._replace(field=gram.times(problem.by_row(state.coef)), awake=live)
    return worst_gap(problem, state, fresh, live, gram)


def worst_gap(problem: Problem, state: State, fresh: State, probed: Array, gram: Gram) -> Array:
    """The gap of `state` at worst, given that `fresh` has the exact field on the probed rows."""
    error = problem.layout.max(abs(fresh.field - state.field), probed)
    doubt = jnp.where(probed, 0, _SAFETY * error)
    high = violations(problem, fresh._replace(field=fresh.field - doubt))
    low = violations(problem, fresh._replace(field=fresh.field + doubt))
    # Float64 has its own rounding, which recomputing in float64 repeats instead of revealing.
    return high._replace(lowest=low.lowest).gap + gram.rounding * field_noise(problem, state, gram)
