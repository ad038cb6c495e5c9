"""A dense solve that survives the singular matrices that duplicate rows give."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxsvm.runtime.arrays import matmul

_ATTEMPTS, _REFINEMENTS = 5, 4


class _Factor(NamedTuple):
    cholesky: Array
    kept: Array
    ridge: Array
    attempts: Array
    settled: Array


def solve_semidefinite(matrix: Array, right: Array, magnitudes: Array, definite: Array) -> Array:
    """A solution of matrix · x = r for each row r of `right`, for a diagonal of about 1.

    Unknowns that depend on earlier ones are held at 0, the same ones for every r, so that forward
    and reverse mode agree. A solution is NaN if its residual is large beside its `magnitudes`.
    The `definite` unknowns can only seem dependent, through rounding, so their residual counts too.
    """
    factor = _factorise(matrix)

    def residual(x: Array, counted: Array) -> Array:
        return jnp.where(counted, right - matmul(x, matrix), 0)

    def refine(_: Array, x: Array) -> Array:
        return x + cho_solve((factor.cholesky, True), residual(x, factor.kept).T).T

    x = lax.fori_loop(0, _REFINEMENTS, refine, jnp.zeros_like(right))
    allowed = jnp.finfo(matrix.dtype).eps ** 0.25 * magnitudes
    errors = jnp.linalg.norm(residual(x, factor.kept | definite), axis=1)
    return jnp.where((errors <= allowed)[:, None], x, jnp.where(right == 0, right, jnp.nan))


def ridge_solver(matrix: Array) -> Callable[[Array], Array]:
    """A differentiable function that solves matrix · x = r for each row r, with one factorisation.

    No unknown is held at 0. The ridge stands in for the curvature that dependent ones lack, so
    they are all treated alike, and each has a huge entry on the diagonal of the inverse.
    """
    cholesky = _factorise(lax.stop_gradient(matrix), drops=False).cholesky

    def solve(_: object, right: Array) -> Array:
        return cho_solve((cholesky, True), right.T).T

    return lambda right: lax.custom_linear_solve(
        lambda x: matmul(x, matrix), right, solve, symmetric=True
    )


def _factorise(matrix: Array, drops: bool = True) -> _Factor:
    """Cholesky with a ridge just above rounding. A pivot that is only ridge is a dependent row."""

    def attempt(last: _Factor) -> _Factor:
        kept, ridge = last.kept, last.ridge
        reduced = jnp.where(kept[:, None] & kept, matrix, 0) + jnp.diag(jnp.where(kept, ridge, 1))
        cholesky = lax.linalg.cholesky(reduced, symmetrize_input=False)
        pivots = jnp.diag(cholesky) ** 2
        dependent, broke_down = drops & (pivots < 4 * ridge), jnp.isnan(pivots).any()
        return _Factor(
            cholesky,
            kept & ~dependent,
            jnp.where(broke_down, 8 * ridge, ridge),
            last.attempts + 1,
            ~broke_down & ~dependent.any(),
        )

    ridge = jnp.asarray(jnp.finfo(matrix.dtype).eps * len(matrix) ** 0.5, matrix.dtype)
    kept = jnp.ones(len(matrix), bool)
    first = _Factor(jnp.zeros_like(matrix), kept, ridge, jnp.array(0), jnp.array(False))
    return lax.while_loop(lambda last: ~last.settled & (last.attempts < _ATTEMPTS), attempt, first)
