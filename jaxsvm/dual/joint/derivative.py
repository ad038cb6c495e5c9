"""The derivative of Crammer and Singer's solution, from its optimality conditions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.dual.derivative import nan_unless_zero
from jaxsvm.dual.joint.face import on_face, solve_face
from jaxsvm.dual.joint.programme import Programme
from jaxsvm.dual.joint.solver import JointSolution
from jaxsvm.kernels.product import product


def implicit(
    programme: Programme, held: Programme, found: JointSolution, entering: Array, cache_size: float
) -> tuple[Array, Array]:
    """β as a differentiable function of the programme, and a mask of the rows that it involves.

    The bounded variables follow their bounds, and the free ones keep P (Kβ − Y) = 0, where P is the
    projection on their face. `held` is the same programme without derivatives. If rows without
    weight are `entering`, each one that violates the margin pushes against its best rival.
    """
    own, removed = held.own & held.present, ~held.live.any(1, keepdims=True)
    best = jnp.where(held.present, held.excess(found.scores), jnp.inf).argmin(1, keepdims=True)
    free = jnp.where(
        removed, best == jnp.arange(own.shape[1]), held.live & (found.coef < held.upper)
    )
    involved = (free & ~own).any(1) & (~removed[:, 0] | entering) | ~found.settled

    rise = jnp.where(own & ~free, _change(programme.costs)[:, None], 0)
    share = free / jnp.maximum(free.sum(1, rise.dtype, keepdims=True), 1)
    following = found.coef + rise - share * rise.sum(1, keepdims=True)

    def conditions(v: Array) -> Array:
        """They are extended by the identity to the directions off the face."""
        rows, move, wanted = programme.rows, on_face(v, free), free.sum(1) > 1
        coef = following + move
        scores = product(programme.kernel, rows, rows, coef, wanted=wanted, columns=involved)
        return on_face(scores - own, free) + v - move

    def invert(_: Any, top: Array) -> Array:
        along = on_face(top, free)
        v = solve_face(held, free, along, None, cache_size)
        return jnp.where((along == 0).all(), 0, v) + top - along

    def solve_linearised(apply: Any, top: Array) -> Array:
        return lax.custom_linear_solve(apply, top, invert, symmetric=True)

    # Under `vmap` the root must be batched as its derivative is, which plain zeros would not be.
    v = lax.custom_root(conditions, 0 * found.coef, lambda _, v: v, solve_linearised)
    # A rough fit has no derivative. Every input has a part in the NaN, as reverse mode needs.
    leaves = jax.tree.leaves(programme)
    inputs = sum(_change(leaf).sum() for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating))
    flaw = nan_unless_zero(jnp.full_like(v, inputs), ~found.settled)
    return following + on_face(v, free) + flaw, involved


def _change(values: Array) -> Array:
    """Zeros that have the derivative of the values."""
    values = jnp.where(jnp.isfinite(values), values, 0)
    return values - lax.stop_gradient(values)
