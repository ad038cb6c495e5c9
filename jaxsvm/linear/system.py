"""Newton's linear system, solved by whichever of iterating and factoring is quicker."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from scipy import sparse
from scipy.linalg import cho_solve
from scipy.sparse.linalg import LinearOperator, cg

from jaxsvm.kernels.matrix import Matrix, dense, is_sparse, slabs

Map = Callable[[np.ndarray], np.ndarray]

_ITERATIONS = 200
_FACTORED = 2000  # the largest matrix to factor
_SMALL = 300  # a matrix that is quick to factor, however it comes about
_SPARSE_GRAM = 0.05  # the share of entries below which a sparse XᵀX is quicker


def column_squares(matrix: Matrix, weights: np.ndarray) -> np.ndarray:
    """Σ weight · x² over the rows, for each column of `weights`."""
    if is_sparse(matrix):
        return _squared(matrix).T @ weights
    return reduce(np.add, ((matrix[slab] ** 2).T @ weights[slab] for slab in slabs(matrix)))


def row_squares(matrix: Matrix, weights: np.ndarray) -> np.ndarray:
    """Σ weight · x² over the columns, for each column of `weights`."""
    if is_sparse(matrix):
        return _squared(matrix) @ weights
    return np.concatenate([matrix[slab] ** 2 @ weights for slab in slabs(matrix)])


def _squared(matrix: sparse.csr_array) -> sparse.csr_array:
    """SciPy's own power, and a slab of rows, would each copy the indices too."""
    return sparse.csr_array((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)


def newton_step(
    matrix: Matrix,
    weights: np.ndarray,
    response: Map,
    diagonal: np.ndarray,
    gradient: np.ndarray,
    residual: float,
) -> np.ndarray:
    """Solve diagonal · v + Xᵀ response(X v) = −gradient by conjugate gradients, to this residual.

    `weights` is about the diagonal of the response. A diagonal preconditioner is given as long as
    factoring would take. After that each output's own Hessian is factored, which for one output
    ends the solve in a single iteration.
    """
    shape, transposed = gradient.shape, matrix.T

    def operator(function: Map) -> LinearOperator:
        size = gradient.size
        return LinearOperator((size, size), lambda v: function(v.reshape(shape)), dtype=float)

    hessian = operator(lambda v: diagonal * v + transposed @ response(matrix @ v))
    solve = partial(cg, hessian, -gradient.ravel(), rtol=residual)
    factorable = min(matrix.shape) <= _FACTORED
    iterations = min(_factoring_cost(matrix), _ITERATIONS) if factorable else _ITERATIONS
    if not factors_at_once(matrix):
        # The whole diagonal would scatter the many eigenvalues that the penalty alone sets.
        heights = diagonal + column_squares(matrix, weights) / 100
        step, unfinished = solve(maxiter=iterations, M=operator(lambda v: v / heights))
        if not (unfinished and factorable):
            return step.reshape(shape)

    inverses = [_inverse(matrix, *column) for column in zip(weights.T, diagonal.T, strict=True)]
    inverse = operator(lambda v: np.stack([f(x) for f, x in zip(inverses, v.T, strict=True)], 1))
    return solve(maxiter=_ITERATIONS, M=inverse)[0].reshape(shape)


def factors_at_once(matrix: Matrix) -> bool:
    return min(matrix.shape) <= _FACTORED and _factoring_cost(matrix) <= 5


def _factoring_cost(matrix: Matrix) -> int:
    """In iterations. Each entry of one takes as long as 60 operations inside a dense product."""
    short, long = sorted(matrix.shape)
    density = matrix.size / max(short * long, 1)
    operations = short**2 * (long * min(density / _SPARSE_GRAM, 1) ** 2 + short / 2)
    return int(operations / (60 * (matrix.size + 30_000)))


def _inverse(matrix: Matrix, weights: np.ndarray, diagonal: np.ndarray) -> Map:
    """v ↦ (diagonal + Xᵀ weights X)⁻¹ v, factored over the columns or, if fewer, the rows."""
    used = np.flatnonzero(weights)
    if len(diagonal) <= max(len(used), _SMALL):
        parts = (slab for slab in slabs(matrix) if slab.start < len(used))
        grams = (_gram(_weighted(matrix, weights, used[slab])) for slab in parts)
        return _cholesky(sum(grams, np.diag(diagonal)))
    rows = _weighted(matrix, weights, used)
    # Woodbury's identity loses as many digits as the diagonal is smaller than the rest.
    units = (diagonal + 1e-9 * (rows**2).sum(0)) ** -0.5
    rows = rows * units
    rows = rows.tocsr() if sparse.issparse(rows) else rows
    inner = _cholesky(_gram(rows.T) + np.eye(len(used)))
    return lambda v: units * (units * v - rows.T @ inner(rows @ (units * v)))


def _weighted(matrix: Matrix, weights: np.ndarray, used: np.ndarray) -> Matrix:
    rows = matrix[used] * np.sqrt(weights[used, None])
    return rows.tocsr() if sparse.issparse(rows) else rows


def _gram(matrix: Matrix) -> np.ndarray:
    if matrix.size >= _SPARSE_GRAM * math.prod(matrix.shape):
        matrix = dense(matrix)
    return dense(matrix.T @ matrix)


def _cholesky(matrix: np.ndarray) -> Map:
    matrix[np.diag_indices_from(matrix)] *= 1 + 1e-12
    # NumPy factors, because SciPy's own BLAS threads would compete with those of the products.
    return partial(cho_solve, (np.linalg.cholesky(matrix).T, False), check_finite=False)
