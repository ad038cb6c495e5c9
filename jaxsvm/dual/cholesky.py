"""Dense solves that survive the singular matrices which duplicate rows give.

The size of a system is known only when the program runs. So its matrix is held in square tiles,
with room for the largest size, and the loops visit only the tiles in use. One compiled program
then serves every size, and its running time follows the actual one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxsvm.runtime.arrays import matmul

T = TypeVar("T")
Index = Array | int  # A tile's index. An array is unsigned, so its uses need no sign check.

_ATTEMPTS, _REFINEMENTS = 5, 4


@dataclass(frozen=True)
class TiledMatrix:
    """A square matrix, of which only the leading `count` × `count` tiles are ever read."""

    tiles: Array  # (room, room, side, side)
    count: Index = 1

    @classmethod
    def of(cls, matrix: Array) -> Self:
        """Hold a matrix as a single tile."""
        return cls(jnp.asarray(matrix)[None, None])

    @property
    def side(self) -> int:
        return self.tiles.shape[-1]

    def part(self, values: Array, i: Index, axis: int = -1) -> Array:
        """Return the entries of `values` that belong to the i-th row of tiles."""
        return lax.dynamic_slice_in_dim(values, i * self.side, self.side, axis)

    def with_part(self, values: Array, i: Index, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(values, part, i * self.side, -1)

    def fold(self, step: Callable[[Index, Index, T], T], first: T) -> T:
        """Apply step(i, j, ·) to `first` for each tile in use."""
        return _loop(0, self.count, lambda i, c: _loop(0, self.count, partial(step, i), c), first)

    def map(self, function: Callable[[Index, Index, Array], Array]) -> Self:
        """Replace each tile in use by function(i, j, tile)."""

        def step(i: Index, j: Index, tiles: Array) -> Array:
            return _with_tile(tiles, i, j, function(i, j, tiles[i, j]))

        return replace(self, tiles=self.fold(step, self.tiles))

    def largest(self) -> Array:
        """Return the largest magnitude of an entry."""

        def step(i: Index, j: Index, largest: Array) -> Array:
            tile = self.tiles[i, j]
            return jnp.maximum(largest, jnp.maximum(tile.max(), -tile.min()))

        return self.fold(step, jnp.zeros((), self.tiles.dtype))

    def times(self, vectors: Array) -> Array:
        """Return vectors @ matrix, for a stack of row vectors."""

        def step(i: Index, j: Index, total: Array) -> Array:
            term = matmul(self.part(vectors, i), self.tiles[i, j])
            return self.with_part(total, j, self.part(total, j) + term)

        return self.fold(step, jnp.zeros_like(vectors))


class _Factor(NamedTuple):
    lower: Array  # The tiles of the Cholesky factor L, on and below the diagonal.
    kept: Array  # A mask of the unknowns that do not depend on earlier ones.
    ridge: Array
    attempts: Array
    final: Array


def solve_semidefinite(
    matrix: TiledMatrix, right: Array, magnitudes: Array, definite: Array
) -> Array:
    """Solve matrix · x = r for each row r of `right`. The matrix's diagonal should be about 1.

    Unknowns that depend on earlier ones are held at 0. They are the same ones for every r, so that
    forward and reverse mode agree. A solution is NaN if its residual is large relative to its entry
    of `magnitudes`. The mask `definite` marks unknowns that can seem dependent only through
    rounding, so their residuals count too.
    """
    factor = _factorise(matrix, len(definite))
    lower = replace(matrix, tiles=factor.lower)

    def refine(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x = state[0] + _substituted(lower, jnp.where(factor.kept, state[1], 0))
        return x, right - matrix.times(x)

    x, residual = lax.fori_loop(0, _REFINEMENTS, refine, (jnp.zeros_like(right), right))
    allowed = jnp.finfo(right.dtype).eps ** 0.25 * magnitudes
    errors = jnp.linalg.norm(jnp.where(factor.kept | definite, residual, 0), axis=1)
    return jnp.where((errors <= allowed)[:, None], x, jnp.where(right == 0, right, jnp.nan))


def ridge_solver(matrix: Array) -> Callable[[Array], Array]:
    """Factor the matrix, and return a differentiable function that solves matrix · x = r by row.

    No unknown is held at 0. A tiny ridge supplies the curvature that dependent unknowns lack, so
    they are all treated alike, and each has a huge entry on the diagonal of the inverse.
    """
    lower = _factorise(TiledMatrix.of(lax.stop_gradient(matrix)), len(matrix), False).lower[0, 0]

    def solve(_: object, right: Array) -> Array:
        return cho_solve((lower, True), right.T).T

    return lambda right: lax.custom_linear_solve(
        lambda x: matmul(x, matrix), right, solve, symmetric=True
    )


def _factorise(matrix: TiledMatrix, size: int, drops: bool = True) -> _Factor:
    """Factor the matrix of `size` unknowns, adding a tiny ridge that is raised after a failure.

    A pivot that is about as small as the ridge marks a dependent unknown. If `drops` is True, the
    matrix is factored again without those unknowns.
    """

    def attempt(last: _Factor) -> _Factor:
        lower, pivots = _cholesky(matrix, last.kept, last.ridge, last.lower)
        dependent, broke_down = drops & (pivots < 4 * last.ridge), jnp.isnan(pivots).any()
        ridge = jnp.where(broke_down, 8 * last.ridge, last.ridge)
        final = ~broke_down & ~dependent.any()
        return _Factor(lower, last.kept & ~dependent, ridge, last.attempts + 1, final)

    shape, dtype = matrix.tiles.shape, matrix.tiles.dtype
    ridge = jnp.finfo(dtype).eps * jnp.sqrt(jnp.asarray(matrix.count * matrix.side, dtype))
    kept = jnp.ones(size, bool)
    first = _Factor(jnp.empty(shape, dtype), kept, ridge, jnp.array(0), jnp.array(False))
    return lax.while_loop(lambda last: ~last.final & (last.attempts < _ATTEMPTS), attempt, first)


def _cholesky(matrix: TiledMatrix, kept: Array, ridge: Array, room: Array) -> tuple[Array, Array]:
    """Factor matrix + ridge on the `kept` unknowns into `room`. Also return the squared pivots."""

    def remainder(i: Index, j: Index, lower: Array) -> Array:
        """Return tile (i, j), less what the earlier columns of the factor account for."""
        tile = jnp.where(
            matrix.part(kept, i)[:, None] & matrix.part(kept, j), matrix.tiles[i, j], 0
        )
        return _loop(0, j, lambda k, rest: rest - matmul(lower[i, k], lower[j, k].T), tile)

    def column(j: Index, state: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, pivots = state
        corner = remainder(j, j, lower) + jnp.diag(jnp.where(matrix.part(kept, j), ridge, 1))
        corner = lax.linalg.cholesky(corner, symmetrize_input=False)

        def below(i: Index, lower: Array) -> Array:
            return _with_tile(lower, i, j, _divided(remainder(i, j, lower), corner, True))

        lower = _loop(j + 1, matrix.count, below, _with_tile(lower, j, j, corner))
        return lower, matrix.with_part(pivots, j, jnp.diag(corner) ** 2)

    return _loop(0, matrix.count, column, (room, jnp.ones(len(kept), room.dtype)))


def _substituted(lower: TiledMatrix, right: Array) -> Array:
    """Solve L Lᵀ x = r for each row r of `right`, by forward and then backward substitution."""
    tiles, part = lower.tiles, lower.part

    def forward(i: Index, x: Array) -> Array:
        rest = _loop(0, i, lambda k, rest: rest - matmul(part(x, k), tiles[i, k].T), part(x, i))
        return lower.with_part(x, i, _divided(rest, tiles[i, i], True))

    def backward(turn: Index, x: Array) -> Array:
        i, end = lower.count - 1 - turn, lower.count
        rest = _loop(i + 1, end, lambda k, rest: rest - matmul(part(x, k), tiles[k, i]), part(x, i))
        return lower.with_part(x, i, _divided(rest, tiles[i, i], False))

    return _loop(0, lower.count, backward, _loop(0, lower.count, forward, right))


def _divided(rows: Array, triangle: Array, transposed: bool) -> Array:
    """Return rows @ triangle⁻¹ for a lower triangle, or rows @ triangle⁻ᵀ if `transposed`."""
    return lax.linalg.triangular_solve(triangle, rows, lower=True, transpose_a=transposed)


def _with_tile(tiles: Array, i: Index, j: Index, tile: Array) -> Array:
    return lax.dynamic_update_slice(tiles, tile[None, None], (i, j, 0 * i, 0 * i))


def _loop(start: Index, stop: Index, step: Callable[[Index, T], T], state: T) -> T:
    """Run `lax.fori_loop`, or compile no loop at all if the matrix is a single tile."""
    if isinstance(start, int) and isinstance(stop, int):
        return step(start, state) if start < stop else state
    return lax.fori_loop(jnp.uint32(start), stop, step, state)
