"""Sequential minimal optimisation (SMO) on one block of variables: the solver's inner loop.

The step is written once. `Operations` supplies the few things that differ between NumPy, XLA, a
GPU kernel (`loops.py`) and a program for problems of any length (`chunked.py`).
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple, Self, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxsvm.runtime.arrays import Values, namespace, power_of_two

T = TypeVar("T")
# A function that picks some entries out of a vector: all of them, a chunk, or a single one.
Reader: TypeAlias = Callable[[Values], Values]


class Subproblem(NamedTuple):
    """The QP in the variables of a working set, while all others are held still."""

    gram: Values  # (size, size) K on these variables. Its dtype is that of the arithmetic.
    gram_diagonal: Values
    diagonal: Values | None  # d, which is added to K.
    lower: Values
    upper: Values
    members: Values  # (groups, size) A mask of each group.
    coef: Values  # β. Its dtype may be wider than that of K, which keeps its sums exact.
    negative_gradient: Values  # Less a constant in each group, which brings the violators near 0.
    tol: Values
    max_steps: Values


class Block(NamedTuple):
    """The data of a subproblem that stay the same from one SMO step to the next."""

    hessian: Values
    diagonal: Values  # Of the Hessian.
    lower: Values
    upper: Values
    members: Values  # A mask for each group.


class Iterate(NamedTuple):
    """The vectors that each SMO step updates."""

    coef: Values
    negative_gradient: Values
    # A barrier is 0 for the variables in I_up, or in I_low, and infinite for the others. Adding
    # barriers is three times quicker than comparing every coefficient with its bounds at every
    # step.
    up_barrier: Values
    low_barrier: Values

    @classmethod
    def of(cls, block: Block, coef: Values, negative_gradient: Values, dtype: DTypeLike) -> Self:
        """Start at these coefficients, with barriers of this dtype."""
        xp, zero = namespace(coef), np.zeros((), dtype)
        up, low = (
            xp.where(room, zero, np.inf) for room in (coef < block.upper, coef > block.lower)
        )
        return cls(coef, negative_gradient, up, low)


class Move(NamedTuple):
    """The change that an SMO step makes to one variable."""

    index: Values
    value: Values
    change: Values  # In the dtype of the Hessian.


class Operations:
    """The primitives of the SMO step, for XLA. A vector's length is 2ᵏ or 3 × 2ᵏ."""

    xp: ModuleType = jnp
    first_index: Values = np.uint32(0)  # In the dtype that `argmax` gives.
    # These two are applied to single numbers.
    choose: Callable[..., Values] = staticmethod(jnp.where)
    smaller: Callable[..., Values] = staticmethod(jnp.minimum)

    def get(self, values: Values, i: Values) -> Values:
        return values[i]

    def set(self, values: Values, i: Values, new: Values) -> Values:
        return values.at[i].set(new)

    def row(self, hessian: Values, i: Values) -> Values:
        return hessian[i]

    def argmax(self, values: Values) -> Values:
        """Return the index of a value that is largest to about 13 bits.

        This is several times as fast as `jnp.argmax`.
        """
        index, size = jnp.arange(len(values), dtype=jnp.int32), power_of_two(len(values))
        return index_of_largest(sort_keys(values.astype(jnp.float32), index, size), size)

    def best(self, terms: Callable[[Reader], Sequence[Values]]) -> Sequence[Values]:
        """Return the variable with the highest score, followed by its values.

        `terms` computes the score and then those values, elementwise, from vectors that it reads
        through its argument.
        """
        score, *values = terms(lambda vector: vector)
        i = self.argmax(score)
        return i, *(self.get(vector, i) for vector in values)

    def after_moves(self, gradient: Values, hessian: Values, moves: Sequence[Move]) -> Values:
        """Subtract each move's change, times its row of the Hessian, from the negative gradient."""
        for move in moves:
            gradient = gradient - move.change * hessian[move.index]
        return gradient

    def while_loop(self, going: Callable[[T], Values], step: Callable[[T], T], state: T) -> T:
        return lax.while_loop(going, step, state)

    def cond(self, holds: Values, if_so: Callable[[], T], if_not: Callable[[], T]) -> T:
        return lax.cond(holds, if_so, if_not)

    def for_each(self, n: int, step: Callable[[Values, T], T], state: T) -> T:
        """Replace the state by step(k, state) for each k below n.

        This is a loop even if n is 2. XLA would fuse two steps in a row, at several times the cost.
        """
        return over_range(self.while_loop, 0, n, 1, step, state)

    def repeat(self, going: Callable[[T], Values], sweep: Callable[[T], T], state: T) -> T:
        """Run the outermost loop. A subclass may run extra sweeps, which change nothing."""
        return self.while_loop(going, sweep, state)


class NumPyOperations(Operations):
    """The primitives for the host, where plain Python is far faster than NumPy on scalars."""

    xp = np
    smaller = staticmethod(min)

    @staticmethod
    def choose(holds: bool, if_so: float, if_not: float) -> float:
        return if_so if holds else if_not

    def set(self, values: np.ndarray, i: int, new: float) -> np.ndarray:
        values[i] = new
        return values

    def argmax(self, values: np.ndarray) -> np.intp:
        return values.argmax()

    def while_loop(self, going: Callable[[T], Values], step: Callable[[T], T], state: T) -> T:
        while going(state):
            state = step(state)
        return state

    def cond(self, holds: Values, if_so: Callable[[], T], if_not: Callable[[], T]) -> T:
        return if_so() if holds else if_not()


def over_range(
    loop: Callable,
    first: Values,
    end: Values,
    stride: Values,
    body: Callable[[Values, T], T],
    state: T,
) -> T:
    """Replace the state by body(k, state) for each k in range(first, end, stride)."""
    return loop(
        lambda own: own[0] < end, lambda own: (own[0] + stride, body(*own)), (first, state)
    )[1]


def sort_keys(values: Values, index: Values, size: int) -> Values:
    """Turn floats into integers of the same order, whose low bits are replaced by their index.

    One vectorised maximum then finds both the largest value and its place. `size` is a power of
    two that is above every index.
    """
    keys, bits = lax.bitcast_convert_type(values, index.dtype), jnp.iinfo(index.dtype)
    keys ^= (keys >> (bits.bits - 1)) & bits.max
    return (keys & -size) | index


def index_of_largest(keys: Values, size: int) -> Values:
    """Return the index held in the largest key. It is unsigned, so uses need no sign check."""
    # XLA stops vectorising past six halvings.
    shortest = max(16, len(keys) // 64)
    while len(keys) > shortest:
        keys = lax.max(*lax.split(keys, [len(keys) // 2] * 2))
    return (keys.max() & (size - 1)).astype(jnp.uint32)


def optimise(loop: Callable[..., tuple], given: Subproblem) -> tuple[Values, Values, Values]:
    """Run SMO, and return the new coefficients, the step count, and whether the objective fell.

    `loop` is `descend` with its operations already chosen, such as a function of `loops.py`.
    """
    hessian, diagonal = given.gram, given.gram_diagonal.astype(given.gram.dtype)
    if given.diagonal is not None:
        extra = given.diagonal.astype(hessian.dtype)
        hessian, diagonal = hessian + namespace(hessian, extra).diag(extra), diagonal + extra
    block = Block(hessian, diagonal, given.lower, given.upper, given.members)
    before, tol = given.negative_gradient.astype(hessian.dtype), given.tol.astype(hessian.dtype)
    coef, after, steps = loop(block, given.coef.copy(), before, tol, given.max_steps)
    return coef, steps, ((coef - given.coef) * (before + after)).sum() > 0


def descend(
    ops: Operations,
    block: Block,
    coef: Values,
    negative_gradient: Values,
    tol: Values,
    max_steps: Values,
) -> tuple[Values, Values, Values]:
    """Run `take_steps`, and return the coefficients, the negative gradient and the step count."""
    first = Iterate.of(block, coef, negative_gradient, tol.dtype)
    last, steps = take_steps(ops, block, first, tol, max_steps)
    return last.coef, last.negative_gradient, steps


def take_steps(
    ops: Operations, block: Block, iterate: Iterate, tol: Values, max_steps: Values
) -> tuple[Iterate, Values]:
    """Take steps in each group in turn, until no pair violates optimality by more than `tol`.

    Without groups, the steps of pairs alternate with those of single variables. Return the last
    iterate and the number of steps.
    """
    zero, n_groups, coef = np.zeros((), tol.dtype)[()], len(block.members), iterate.coef
    rounding = jnp.finfo(tol.dtype).eps, 2 * jnp.finfo(coef.dtype).eps
    pair, single = partial(_pair_step, ops, block, rounding), partial(_single_step, ops, block)

    # Each step is applied at the start of the next. XLA can then update the vectors in place,
    # where it would otherwise copy them for the sake of the step that is still reading them.
    def turn(state: tuple, step: Callable[..., tuple[Move, Move]]) -> tuple:
        iterate, moves, steps = state
        iterate = _applied(ops, block, iterate, moves)
        moves = step(iterate, ops.choose(steps < max_steps, tol, np.inf))
        # A change of NaN must not count as a step, or the loop would never end.
        return iterate, moves, steps + (abs(moves[0].change) + abs(moves[1].change) > 0)

    def of_group(k: Values, iterate: Iterate, tol: Values) -> tuple[Move, Move]:
        if n_groups:
            return pair(iterate, tol, block.members[k])
        return ops.cond(k == 0, lambda: pair(iterate, tol), lambda: single(iterate, tol))

    # A sweep in which nothing moves ends the loop, and leaves nothing to apply.
    def sweep(before: tuple) -> tuple:
        if n_groups == 1:
            state = turn(before[:-1], pair)
        else:
            state = ops.for_each(
                n_groups or 2, lambda k, state: turn(state, partial(of_group, k)), before[:-1]
            )
        return *state, state[2] > before[2]

    still = Move(ops.first_index, ops.get(coef, ops.first_index), zero)
    start = iterate, (still, still), 0 * max_steps, max_steps > 0
    iterate, _, steps, _ = ops.repeat(lambda state: state[-1], sweep, start)
    return iterate, steps


def _pair_step(
    ops: Operations,
    block: Block,
    rounding: tuple[np.floating, np.floating],
    iterate: Iterate,
    tol: Values,
    members: Values | None = None,
) -> tuple[Move, Move]:
    """Choose one SMO step, with second-order working-set selection [1]_.

    i has the largest negative gradient in I_up. j, from I_low, gives the largest decrease of the
    objective before clipping to the bounds. Then β_i rises, and β_j falls by as much.

    References
    ----------
    .. [1] Fan, Chen and Lin (2005). Working set selection using second order information for
       training support vector machines. JMLR 6, 1889-1918.
    """
    hessian, diagonal, lower, upper, _ = block
    coef, negative_gradient, up_barrier, low_barrier = iterate
    xp, get, choose = ops.xp, ops.get, ops.choose

    def in_group(values: Values, read: Reader, otherwise: float) -> Values:
        return values if members is None else xp.where(read(members), values, otherwise)

    def rising(read: Reader) -> tuple[Values, Values]:
        up = in_group(read(negative_gradient) - read(up_barrier), read, -np.inf)
        return up, up

    def falling(read: Reader) -> tuple[Values, Values, Values]:
        slope = highest - in_group(read(negative_gradient) + read(low_barrier), read, np.inf)
        # Equal rows have no curvature between them, and an indefinite kernel may have less.
        curvature = xp.maximum(height + read(diagonal) - 2 * read(row), least_curvature)
        return xp.where(slope > tol, slope * slope / curvature, -1.0), slope, curvature

    i, highest = ops.best(rising)
    row, height = ops.row(hessian, i), get(diagonal, i)
    least_curvature = rounding[0] * abs(height) + 1e-30
    j, slope_j, curvature_j = ops.best(falling)

    old_i, old_j, upper_i, lower_j = get(coef, i), get(coef, j), get(upper, i), get(lower, j)
    room_i, room_j = upper_i - old_i, old_j - lower_j
    move = ops.smaller(ops.smaller(room_i, room_j), slope_j / curvature_j)
    # A variable left a rounding error short of its bound would count as free, and so would
    # decide the intercept and the derivative.
    reach = move + rounding[1] * (abs(old_i) + abs(old_j) + move)
    violates = slope_j > tol
    new_i = choose(violates, choose(reach >= room_i, upper_i, old_i + move), old_i)
    new_j = choose(violates, choose(reach >= room_j, lower_j, old_j - move), old_j)
    change_i, change_j = (new_i - old_i).astype(height.dtype), (new_j - old_j).astype(height.dtype)
    return Move(i, new_i, change_i), Move(j, new_j, change_j)


def _single_step(ops: Operations, block: Block, iterate: Iterate, tol: Values) -> tuple[Move, Move]:
    """Move the one variable that gains most by itself. The second move changes nothing."""
    (coef, negative_gradient, up_barrier, low_barrier), xp, get = iterate, ops.xp, ops.get

    def gains(read: Reader) -> tuple[Values, Values]:
        slope = read(negative_gradient)
        allowed = (slope > read(up_barrier)) | (slope < -read(low_barrier))
        slope = xp.where(allowed & (abs(slope) > tol), slope, 0)
        move = slope / xp.maximum(read(block.diagonal), 1e-30)
        return xp.where(slope == 0, -1.0, slope * move), move

    i, move = ops.best(gains)
    old = get(coef, i)
    new = -ops.smaller(-ops.smaller(old + move, get(block.upper, i)), -get(block.lower, i))
    change = (new - old).astype(move.dtype)
    return Move(i, new, change), Move(i, new, 0 * change)


def _applied(ops: Operations, block: Block, iterate: Iterate, moves: Sequence[Move]) -> Iterate:
    coef, negative_gradient, up_barrier, low_barrier = iterate
    zero = up_barrier.dtype.type(0)
    negative_gradient = ops.after_moves(negative_gradient, block.hessian, moves)
    for k, value, _ in moves:
        coef = ops.set(coef, k, value)
        up_barrier = ops.set(
            up_barrier, k, ops.choose(value < ops.get(block.upper, k), zero, np.inf)
        )
        low_barrier = ops.set(
            low_barrier, k, ops.choose(value > ops.get(block.lower, k), zero, np.inf)
        )
    return Iterate(coef, negative_gradient, up_barrier, low_barrier)
