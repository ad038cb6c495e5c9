"""Array and index operations that work on both NumPy and JAX, so a formula is written once.

Compiled code needs static shapes, so an index array is padded with the position one past the end.
Reading there gives a filler, and writing there does nothing. The helpers that round sizes, and that
pad and align NumPy arrays for compiled programs, are here too.
"""

import math
from numbers import Integral
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

# An array or scalar of NumPy or of JAX, whose annotations disagree too often to share a type.
Values: TypeAlias = Any


def namespace(*arrays: object) -> ModuleType:
    """Return `jax.numpy` if any array is JAX's, and otherwise `numpy`, which compiles nothing."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def at(values: Values, index: Values, filler: float = 0) -> Values:
    """Return values[..., index], with `filler` for an index past the end."""
    if namespace(values, index) is jnp:
        return jnp.asarray(values).at[..., index].get(mode="fill", fill_value=filler)
    found, past = values.take(index, -1, mode="clip"), index >= values.shape[-1]
    np.copyto(found, filler, "unsafe", past)
    return found


def put(values: Values, index: Values, new: Values, *, add: bool = False) -> Values:
    """Return a copy with values[index] set to `new`, or increased by it if `add` is True."""
    if namespace(values, index, new) is jnp:
        places = jnp.asarray(values).at[index]
        return (places.add if add else places.set)(new, mode="drop")
    values, used = values.copy(), index < len(values)
    new = new[used] if np.ndim(new) else new
    if add:
        np.add.at(values, index[used], new)
    else:
        values[index[used]] = new
    return values


def matmul(A: Values, B: Values) -> Values:
    """Return A @ B in full precision. By default an accelerator would round float32 to 10 bits."""
    return A @ B if namespace(A, B) is np else jnp.matmul(A, B, precision="highest")


def whole_power(values: Values, exponent: int) -> Values:
    """Return values ** exponent by squaring. NumPy's `pow` is up to 50 times as slow."""
    if namespace(values) is jnp or not isinstance(exponent, Integral) or exponent <= 2:
        return values**exponent
    result = whole_power(values * values, int(exponent) // 2)
    return result * values if exponent % 2 else result


def padded(values: np.ndarray, *sizes: int, dtype: DTypeLike | None = None) -> np.ndarray:
    """Append zeros to the last axes of the array, until they have these sizes."""
    shape = values.shape[: values.ndim - len(sizes)] + sizes
    if shape == values.shape:
        return np.asarray(values, dtype) if dtype else values
    larger = np.zeros(shape, dtype or values.dtype)
    larger[tuple(map(slice, values.shape))] = values
    return larger


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Allocate an empty array aligned to 64 bytes, which JAX reads on a CPU without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def power_of_two(least: int) -> int:
    """Return the smallest power of two that is at least `least`."""
    return 1 << (int(least) - 1).bit_length()


Size = TypeVar("Size", int, Array, np.ndarray)


def pieces(total: Size, size: int) -> Size:
    """Count the pieces of `size` that cover `total`, which is their quotient rounded up."""
    return -(-total // size)


def marked_first(mask: Values, size: int) -> Values:
    """Return the indices where `mask` holds, padded to `size` with the index one past the end."""
    xp = namespace(mask)
    return _placed(xp.where(mask, xp.cumsum(mask, dtype=np.int32) - 1, size), size)


def alternating(weights: Values, size: int) -> Values:
    """Return the indices of the nonzero weights, with signs alternating, padded to `size`.

    The terms nearly cancel. Summed in this order, the partial sums stay small, and so does the
    rounding: in float32, by a factor of ten. A vectorised sum adds up every 8th or 16th term
    first, so pairs are flipped in the Thue–Morse pattern, which balances at every such stride.
    """
    xp, negative = namespace(weights), weights < 0
    positive = (weights != 0) & ~negative
    ups, downs = xp.cumsum(xp.stack([positive, negative]), axis=1, dtype=np.int32)
    up_places = ups - 1 + xp.minimum(ups - 1, downs[-1])
    down_places = downs - 1 + xp.minimum(downs, ups[-1])
    places = xp.where(positive, up_places, xp.where(negative, down_places, size))
    paired = places < xp.minimum(2 * xp.minimum(ups[-1], downs[-1]), size - size % 2)
    return _placed(places ^ (paired * xp.bitwise_count(places >> 1) & 1), size)


def _placed(places: Values, size: int) -> Values:
    xp, n = namespace(places), len(places)
    return put(xp.full(size, n, np.int32), places, xp.arange(n, dtype=np.int32))
