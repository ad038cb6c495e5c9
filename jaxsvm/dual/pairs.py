"""Pair-wise ascent (SMO) on one block: the solver's inner loop."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


class Block(NamedTuple):
    """A small programme whose Hessian is at hand. Its size is a power of two."""

    hessian: Array
    diagonal: Array
    lower: Array
    upper: Array
    members: Sequence[Array]  # a mask for each group


class _Iterate(NamedTuple):
    coef: Array
    ascent: Array
    # 0 where a variable can rise, or fall, and infinite where not. Adding these is three times
    # quicker than comparing every coefficient with its bounds at every step.
    rise_barrier: Array
    fall_barrier: Array
    steps: Array
    moving: Array


class Indexing:
    """How a step reaches single entries of a vector."""

    def get(self, values: Array, i: Array) -> Array:
        return values[i]

    def set(self, values: Array, i: Array, new: Array) -> Array:
        return values.at[i].set(new)

    def argmax(self, values: Array) -> Array:
        return _near_argmax(values)


def ascend_pairs(
    block: Block, coef: Array, ascent: Array, tol: Array, max_steps: Array, indexing: Indexing
) -> tuple[Array, Array, Array]:
    """Move pairs until no two violate optimality by more than `tol`.

    `ascent` is p − Hβ, less a constant per group that brings the violators near 0. It and `tol`
    have the Hessian's dtype. The coefficients may have a wider one, which keeps their sums exact.

    Returns the coefficients, the ascent and the number of steps.
    """

    def sweep(iterate: _Iterate) -> _Iterate:
        iterate = iterate._replace(moving=jnp.zeros((), bool))
        for members in block.members if len(block.members) > 1 else [None]:
            iterate = _move_pair(block, members, tol, indexing, iterate)
        return iterate

    barriers = _barriers(coef, block.lower, block.upper, ascent.dtype)
    start = _Iterate(coef, ascent, *barriers, jnp.zeros_like(max_steps), jnp.ones((), bool))
    end = lax.while_loop(lambda it: it.moving & (it.steps < max_steps), sweep, start)
    return end.coef, end.ascent, end.steps


def _move_pair(
    block: Block, members: Array | None, tol: Array, indexing: Indexing, iterate: _Iterate
) -> _Iterate:
    """Raise the steepest variable, and lower the partner with which the objective gains most."""
    hessian, diagonal, lower, upper, _ = block
    coef, ascent, rise_barrier, fall_barrier, steps, moving = iterate
    get, put = indexing.get, indexing.set

    rising, falling = ascent - rise_barrier, ascent + fall_barrier
    if members is not None:
        rising, falling = jnp.where(members, rising, -jnp.inf), jnp.where(members, falling, jnp.inf)
    i = indexing.argmax(rising)
    slope = get(rising, i) - falling
    # Equal rows have no curvature between them, and an indefinite kernel may have less.
    height = get(diagonal, i)
    least = jnp.finfo(hessian.dtype).eps * abs(height) + 1e-30
    curvature = jnp.maximum(height + diagonal - 2 * hessian[i], least)
    j = indexing.argmax(jnp.where(slope > tol, slope * slope / curvature, -1))

    old_i, lower_i, upper_i = (get(values, i) for values in (coef, lower, upper))
    old_j, lower_j, upper_j = (get(values, j) for values in (coef, lower, upper))
    room_i, room_j, slope_j = upper_i - old_i, old_j - lower_j, get(slope, j)
    move = jnp.minimum(jnp.minimum(room_i, room_j), slope_j / get(curvature, j))
    # A variable left a rounding error short of its bound would count as free, and so would
    # decide the intercept and the derivative.
    reach = move + 2 * jnp.finfo(coef.dtype).eps * (abs(old_i) + abs(old_j) + move)
    violates = slope_j > tol
    new_i = jnp.where(violates, jnp.where(reach >= room_i, upper_i, old_i + move), old_i)
    new_j = jnp.where(violates, jnp.where(reach >= room_j, lower_j, old_j - move), old_j)

    change_i = (new_i - old_i).astype(ascent.dtype)
    change_j = (new_j - old_j).astype(ascent.dtype)
    moved = (change_i != 0) | (change_j != 0)
    rise_i, fall_i = _barriers(new_i, lower_i, upper_i, ascent.dtype)
    rise_j, fall_j = _barriers(new_j, lower_j, upper_j, ascent.dtype)
    return _Iterate(
        put(put(coef, i, new_i), j, new_j),
        ascent - change_i * hessian[i] - change_j * hessian[j],
        put(put(rise_barrier, i, rise_i), j, rise_j),
        put(put(fall_barrier, i, fall_i), j, fall_j),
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
