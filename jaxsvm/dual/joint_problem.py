"""Crammer and Singer's QP, and the linear systems on its free variables.

The QP has a sum for each row, so it is not a case of `Problem`. A face is the set of directions
that move only free variables and keep each row's sum. P is the projection on the face.
"""

from functools import partial
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxsvm.dual.cholesky import TiledMatrix, solve_semidefinite
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.product import batch_max, product
from jaxsvm.kernels.rows import Rows, take
from jaxsvm.runtime.arrays import marked_first, matmul


class JointProblem(NamedTuple):
    """min ½ tr(βᵀKβ) − Σ Y∘β with β ≤ cost · Y, where each row of β adds up to 0.

    β has a column for each class, and Y marks each row's own. A variable below its bound is free.
    """

    kernel: Kernel
    rows: Rows  # The prepared rows.
    own: Array  # (rows, classes) Y, as a mask.
    costs: Array  # (rows,) C · weight.
    present: Array  # (classes,) A mask of the classes that take part.
    gram: Array | None = None  # K, if it is stored.

    @property
    def live(self) -> Array:
        """A mask of the variables that have room to move. The others are 0."""
        return (self.costs > 0)[:, None] & self.present

    @property
    def upper(self) -> Array:
        return jnp.where(self.own & self.live, self.costs[:, None], 0)

    @property
    def diagonal(self) -> Array:
        """A (rows, 1) column of |k(x, x)|, with 0 for the rows without weight."""
        sizes = abs(self.kernel.diagonal(self.rows)).astype(self.costs.dtype)
        return jnp.where(self.costs > 0, sizes, 0)[:, None]

    @property
    def features(self) -> Array | None:
        """φ(row) as a matrix, if products through it are cheaper than those with K."""
        features = self.kernel._features(self.rows)
        cheaper = isinstance(features, Array) and 2 * features.shape[1] < len(features)
        return features if cheaper else None

    def stored(self, cache_size: float) -> Self:
        """Return the problem with K stored, if that saves work and fits a quarter of the cache."""
        memory = len(self.costs) ** 2 * self.costs.dtype.itemsize
        if self.features is not None or 4 * memory > cache_size * 2**20:
            return self
        return self._replace(gram=self.kernel.gram(self.rows, self.rows).astype(self.costs.dtype))

    def block(self, index: Array) -> Array:
        """Return K[index, index]."""
        if self.gram is not None:
            return self.gram.take(index, 0, mode="clip").take(index, 1, mode="clip")
        rows = take(self.rows, index)
        return self.kernel.gram(rows, rows).astype(self.costs.dtype)

    def times(self, coef: Array, wanted: Array | None = None) -> Array:
        """Return Kβ, which is valid at least on the `wanted` rows."""
        if self.gram is not None:
            return matmul(self.gram, coef)
        if (features := self.features) is not None:
            return matmul(features, matmul(features.T, coef))
        wanted = jnp.ones(len(coef), bool) if wanted is None else wanted
        columns = (coef != 0).any(1)
        return product(self.kernel, self.rows, self.rows, coef, wanted=wanted, columns=columns)

    def projected(self, point: Array, among: Array) -> tuple[Array, Array]:
        """Project `point` on the feasible set, with the variables outside `among` at their bounds.

        Return β = min(upper, point − multiplier), with a multiplier for each row, and a mask of its
        free variables. Those are the variables furthest below their bounds, and as many of them as
        give the lowest multiplier.
        """
        upper = self.upper
        excess = jnp.where(among, point - upper, jnp.inf)
        sets = excess[:, None, :] <= excess[:, :, None]
        candidates = jnp.where(sets, point[:, None], upper[:, None]).sum(2) / sets.sum(
            2, point.dtype
        )
        candidates = jnp.where(among, candidates, jnp.inf)
        multiplier = candidates.min(1, keepdims=True)
        last = jnp.where(candidates == multiplier, excess, jnp.inf).min(1, keepdims=True)
        free = among & (excess <= last)
        return jnp.where(free, jnp.minimum(point - multiplier, upper), upper), free

    def excess(self, scores: Array) -> Array:
        """Return Y − Kβ less each row's minimum. At the optimum it is 0 on the free variables."""
        descent = self.own - scores
        return descent - jnp.where(self.present, descent, jnp.inf).min(1, keepdims=True)

    def gap(self, coef: Array, scores: Array) -> Array:
        """Return the largest violation of the optimality conditions, given the scores Kβ."""
        return jnp.where(self.live & (coef < self.upper), self.excess(scores), 0).max()

    def slack(self, scores: Array) -> Array:
        """Return ξ = max(0, 1 + best rival's score − own score), or 0 for a row without weight."""
        return jnp.where(self.own & self.live, self.excess(scores), 0).sum(1)

    def rounding(self, coef: Array) -> Array:
        """Estimate the rounding error in a difference of two scores."""
        sizes = self.diagonal
        return (
            2 * jnp.finfo(coef.dtype).eps * jnp.sqrt(sizes.max() * (sizes * coef**2).sum(0).max())
        )


_COPIES = 5  # Matrices that a dense solve holds at once, with a share for the stored K.
_HALVED, _SMALL, _LARGE = 64, 256, 1024  # Numbers of unknowns.
_FEW_ITERATIONS, _NEWTON_ITERATIONS, _DERIVATIVE_ITERATIONS = 20, 1000, 5000
_NEWTON_ERROR = 0.01
# Factoring m unknowns takes as long as m³ / `_FACTORING_SPEED` terms of a product.
_FACTORING_SPEED = 2.0


def on_face(values: Array, free: Array) -> Array:
    """Project (rows, classes) values on the face: centre each row's free entries, zero the rest."""
    values = jnp.where(free, values, 0)
    counts = jnp.maximum(free.sum(1, values.dtype, keepdims=True), 1)
    return jnp.where(free, values - values.sum(1, keepdims=True) / counts, 0)


def solve_face(
    problem: JointProblem, free: Array, top: Array, ridge: Array | None, cache_size: float
) -> Array:
    """Solve P (K + ridge) v = P top for v on the face of the `free` variables.

    The system is factored, or solved by conjugate gradients where factoring would be slower or take
    too much memory. With a ridge for each row, v is a Newton step, which may be rough. With
    `ridge=None`, v is a derivative, which is NaN unless it is accurate.
    """
    most = len(free) * (free.shape[1] - 1)
    sizes = [_SMALL] if most > _SMALL else [most // 2, most][most < _HALVED :]
    while sizes[-1] < most:
        size = min(max(_LARGE, 2 * sizes[-1]), most)
        if _COPIES * size**2 * top.dtype.itemsize > cache_size * 2**20:
            break
        sizes.append(size)
    branches = [partial(_by_factoring, size, problem, free, top, ridge) for size in sizes]
    unknowns = free.sum() - free.any(1).sum()
    if most <= _SMALL:
        return lax.switch(batch_max(1 * (unknowns > sizes[0])), branches)

    # Iterations are tried for about as long as factoring would take, if that is worth a try.
    width = len(free) if problem.features is None else 2 * problem.features.shape[1]
    worth = unknowns.astype(top.dtype) ** 3 / (_FACTORING_SPEED * width * free.size)
    worth = jnp.where((worth > _FEW_ITERATIONS) & (unknowns > _SMALL), worth, 0)
    cap = _DERIVATIVE_ITERATIONS if ridge is None else _NEWTON_ITERATIONS
    limit = jnp.where(unknowns > sizes[-1], cap, jnp.minimum(worth, cap))
    v, solved = _by_iterating(problem, free, top, ridge, limit)
    v = jnp.where(solved | (ridge is not None), v, jnp.nan)
    factored = ~solved & (unknowns <= sizes[-1])
    needed = batch_max(jnp.where(factored, unknowns, 0))
    branch = sum(needed > size for size in [0, *sizes[:-1]])
    return jnp.where(factored, lax.switch(branch, [lambda: v, *branches]), v)


def _by_factoring(
    size: int, problem: JointProblem, free: Array, top: Array, ridge: Array | None
) -> Array:
    """Solve the system of `solve_face` by a Cholesky factor with room for `size` unknowns.

    Each unknown raises one free variable, and lowers the first free variable of its row.
    """
    classes, first = jnp.arange(free.shape[1]), free.argmax(1)
    index = marked_first((free & (classes != first[:, None])).ravel(), size)
    used = index < free.size
    row, raised = jnp.divmod(jnp.minimum(index, free.size - 1), len(classes))
    lowered = first[row]
    moves = (raised[:, None] == classes).astype(top.dtype) - (lowered[:, None] == classes)
    moves = jnp.where(used[:, None], moves, 0)

    gram = problem.block(row)
    if ridge is not None:
        gram += jnp.where(row[:, None] == row, ridge[row], 0)
    matrix = gram * (moves @ moves.T) + jnp.diag(~used)
    right = jnp.where(moves != 0, moves * top[row], 0).sum(1)
    if ridge is not None:
        x = cho_solve((lax.linalg.cholesky(matrix, symmetrize_input=False), True), right)
    else:
        units = lax.rsqrt(jnp.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
        matrix, right = units[:, None] * matrix * units, (units * right)[None]
        magnitudes = jnp.linalg.norm(right, axis=1)
        x = (
            units
            * solve_semidefinite(TiledMatrix.of(matrix), right, magnitudes, jnp.zeros_like(used))[0]
        )
    return jnp.zeros_like(top).at[row].add(x[:, None] * moves)


def _by_iterating(
    problem: JointProblem, free: Array, top: Array, ridge: Array | None, limit: Array
) -> tuple[Array, Array]:
    """Solve by conjugate gradients. Return v, and whether the residual became small enough.

    After a Newton step, residual / ridge is the error in β, so that must be small relative to v.
    """
    right, wanted = on_face(top, free), free.sum(1) > 1
    first, shift = (right**2).sum(), 0 if ridge is None else ridge

    def iterate(state: tuple) -> tuple:
        v, residual, direction, squares, count = state
        image = on_face(problem.times(direction, wanted) + shift * direction, free)
        length = squares / (direction * image).sum()
        v, residual = v + length * direction, on_face(residual - length * image, free)
        new = (residual**2).sum()
        return v, residual, residual + new / squares * direction, new, count + 1

    def allowed(v: Array) -> Array:
        return jnp.finfo(top.dtype).eps ** 1.4 * first + ((_NEWTON_ERROR * shift * v) ** 2).sum()

    def going(state: tuple) -> Array:
        return (state[3] > allowed(state[0])) & (state[4] < limit)

    v, _, _, last, _ = lax.while_loop(going, iterate, (jnp.zeros_like(top), right, right, first, 0))
    return v, last <= allowed(v)
