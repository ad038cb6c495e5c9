"""Pair-wise ascent (SMO) on one block: the solver's inner loop."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


class Block(NamedTuple):
    """A small programme whose Hessian is at hand. Its size is a power of two."""

    hessian: Array
    lower: Array
    upper: Array
    members: Array  # (groups, size)


class _Iterate(NamedTuple):
    coef: Array
    ascent: Array
    # 0 where a variable can rise, or fall, and infinite where not. Adding these is three times
    # quicker than comparing every coefficient with its bounds at every step.
    rise_barrier: Array
    fall_barrier: Array
    steps: Array
    moving: Array


def ascend_pairs(
    block: Block, coef: Array, ascent: Array, tol: Array, max_steps: Array
) -> tuple[Array, Array, Array]:
    """Move pairs until no two violate optimality by more than `tol`.

    `ascent` is p − Hβ, less a constant per group that brings the violators near 0. The coefficients
    may have a wider dtype than the Hessian, which keeps their sums exact.

    Returns the coefficients, the number of steps, and whether the objective improved.
    """
    diagonal = jnp.diag(block.hessian)
    ascent, tol = ascent.astype(diagonal.dtype), tol.astype(diagonal.dtype)

    def sweep(iterate: _Iterate) -> _Iterate:
        iterate = iterate._replace(moving=jnp.array(False))
        for members in block.members if len(block.members) > 1 else [jnp.array(True)]:
            iterate = _move_pair(block, diagonal, members, tol, iterate)
        return iterate

    barriers = _barriers(coef, block.lower, block.upper, ascent.dtype)
    start = _Iterate(coef, ascent, *barriers, jnp.zeros_like(max_steps), jnp.array(True))
    end = lax.while_loop(lambda it: it.moving & (it.steps < max_steps), sweep, start)
    return end.coef, end.steps, ((end.coef - coef) * (ascent + end.ascent)).sum() > 0


def _move_pair(
    block: Block, diagonal: Array, members: Array, tol: Array, iterate: _Iterate
) -> _Iterate:
    """Raise the steepest variable, and lower the partner with which the objective gains most."""
    hessian, lower, upper, _ = block
    coef, ascent, rise_barrier, fall_barrier, steps, moving = iterate

    rising = jnp.where(members, ascent - rise_barrier, -jnp.inf)
    i = _near_argmax(rising)
    slope = rising[i] - jnp.where(members, ascent + fall_barrier, jnp.inf)
    # Equal rows have no curvature between them, and an indefinite kernel may have less.
    least = jnp.finfo(hessian.dtype).eps * abs(diagonal[i]) + 1e-30
    curvature = jnp.maximum(diagonal[i] + diagonal - 2 * hessian[i], least)
    j = _near_argmax(jnp.where(slope > tol, slope * slope / curvature, -1))

    room_i, room_j = upper[i] - coef[i], coef[j] - lower[j]
    move = jnp.minimum(jnp.minimum(room_i, room_j), slope[j] / curvature[j])
    # A variable left a rounding error short of its bound would count as free, and so would
    # decide the intercept and the derivative.
    reach = move + 2 * jnp.finfo(coef.dtype).eps * (abs(coef[i]) + abs(coef[j]) + move)
    violates = slope[j] > tol
    new_i = jnp.where(violates, jnp.where(reach >= room_i, upper[i], coef[i] + move), coef[i])
    new_j = jnp.where(violates, jnp.where(reach >= room_j, lower[j], coef[j] - move), coef[j])

    change_i = (new_i - coef[i]).astype(ascent.dtype)
    change_j = (new_j - coef[j]).astype(ascent.dtype)
    moved = (change_i != 0) | (change_j != 0)
    rise_i, fall_i = _barriers(new_i, lower[i], upper[i], ascent.dtype)
    rise_j, fall_j = _barriers(new_j, lower[j], upper[j], ascent.dtype)
    return _Iterate(
        coef.at[i].set(new_i).at[j].set(new_j),
        ascent - change_i * hessian[i] - change_j * hessian[j],
        rise_barrier.at[i].set(rise_i).at[j].set(rise_j),
        fall_barrier.at[i].set(fall_i).at[j].set(fall_j),
        steps + moved,
        moving | moved,
    )


def _barriers(coef: Array, lower: Array, upper: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    zero = jnp.zeros((), dtype)
    return jnp.where(coef < upper, zero, jnp.inf), jnp.where(coef > lower, zero, jnp.inf)


def _near_argmax(values: Array) -> Array:
    """The index of a value that is largest to about 13 bits, several times quicker than argmax.

    Floats become integers of the same order, whose low bits are replaced by the index, so that one
    vectorised maximum finds both. The index is unsigned, which spares each use of it a check.
    """
    low_bits = len(values) - 1
    keys = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
    keys ^= (keys >> 31) & 0x7FFFFFFF
    keys = (keys & ~low_bits) | jnp.arange(len(values), dtype=jnp.int32)
    while len(keys) > 16:
        keys = jnp.maximum(*jnp.split(keys, 2))
    return (keys.max() & low_bits).astype(jnp.uint32)
