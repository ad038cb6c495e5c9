"""Newton's linear system, solved by whichever of iterating and factoring is quicker."""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator, cg

from jaxsvm.kernels.matrix import Matrix, dense, is_sparse, slabs

Map = Callable[[np.ndarray], np.ndarray]

_ITERATIONS = 200  # The most steps of conjugate gradients.
_FACTORED = 2000  # The order of the largest matrix that is factored.
_SMALL = 300  # The order of a matrix that is quick to factor, however it comes about.
_SPARSE_GRAM = 0.05  # The share of nonzero entries below which a sparse XᵀX is quicker.
_STORED_ROWS = 1000  # The most rows whose X Xᵀ is stored, and factored at each step.
_CONDITION = 1e11  # Past this condition number, Woodbury's identity needs a damped diagonal.


def column_squares(matrix: Matrix, weights: np.ndarray) -> np.ndarray:
    """Compute Σ weight · x² over the rows, for each column of `weights`."""
    if is_sparse(matrix):
        return _squared(matrix).T @ weights
    return reduce(np.add, ((matrix[slab] ** 2).T @ weights[slab] for slab in slabs(matrix)))


def row_squares(matrix: Matrix, weights: np.ndarray) -> np.ndarray:
    """Compute Σ weight · x² over the columns, for each column of `weights`."""
    if is_sparse(matrix):
        return _squared(matrix) @ weights
    return np.concatenate([matrix[slab] ** 2 @ weights for slab in slabs(matrix)])


def _squared(matrix: sparse.csr_array) -> sparse.csr_array:
    """Square the entries. SciPy's own power would copy the indices too."""
    return sparse.csr_array((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)


def stored_row_gram(matrix: Matrix, features: int) -> np.ndarray | None:
    """Compute X Xᵀ for the first `features` columns, if the rows are dense, few and wide.

    With the penalty ½‖w‖², every Newton step can then factor a part of this one matrix. Such rows
    nearly all lie at the margin, and inexact steps would find them only a few at a time.
    """
    n = matrix.shape[0]
    suits = not is_sparse(matrix) and n <= _STORED_ROWS and features > max(n, _SMALL)
    return matrix[:, :features] @ matrix[:, :features].T if suits else None


class Hessian(NamedTuple):
    """The matrix of the map v ↦ diagonal · v + Xᵀ response(X v), for v of (columns, outputs)."""

    matrix: Matrix  # X, on the rows that have any curvature.
    weights: np.ndarray  # (rows, outputs) About the diagonal of `response`.
    response: Map
    diagonal: np.ndarray
    row_gram: np.ndarray | None  # From `stored_row_gram`, for the columns whose diagonal is 1.

    def solve(self, target: np.ndarray, residual: float) -> np.ndarray:
        """Solve H v = target by conjugate gradients, to this relative residual.

        A diagonal preconditioner is given as long as factoring would take. After that each output's
        own Hessian is factored, which for one output is the solution already.
        """
        matrix, shape, transposed = self.matrix, target.shape, self.matrix.T

        def product(v: np.ndarray) -> np.ndarray:
            return self.diagonal * v + transposed @ self.response(matrix @ v)

        def operator(function: Map) -> LinearOperator:
            size = target.size
            return LinearOperator((size, size), lambda v: function(v.reshape(shape)), dtype=float)

        def iterate(preconditioner: Map, steps: int) -> tuple[np.ndarray, int]:
            options = dict(rtol=residual, maxiter=steps, M=operator(preconditioner))
            found, unfinished = cg(operator(product), target.ravel(), **options)
            return found.reshape(shape), unfinished

        if self.row_gram is None and not factors_at_once(matrix):
            factorable = min(matrix.shape) <= _FACTORED
            steps = min(_factoring_cost(matrix), _ITERATIONS) if factorable else _ITERATIONS
            # The whole diagonal would scatter the many eigenvalues that the penalty alone sets.
            heights = self.diagonal + column_squares(matrix, self.weights) / 100
            found, unfinished = iterate(lambda v: v / heights, steps)
            if not (unfinished and factorable):
                return found
        inverses = list(map(self._inverse, self.weights.T, self.diagonal.T))

        def inverse(v: np.ndarray) -> np.ndarray:
            return np.array([f(column) for f, column in zip(inverses, v.T, strict=True)]).T

        if len(inverses) == 1:
            found = inverse(target)
            if np.linalg.norm(product(found) - target) < residual * np.linalg.norm(target):
                return found
        return iterate(inverse, _ITERATIONS)[0]

    def _inverse(self, weights: np.ndarray, diagonal: np.ndarray) -> Map:
        """Return v ↦ (diagonal + Xᵀ weights X)⁻¹ v, factored over the columns or the rows."""
        matrix, used = self.matrix, np.flatnonzero(weights)
        if len(diagonal) <= max(len(used), _SMALL):
            parts = (slab for slab in slabs(matrix) if slab.start < len(used))
            grams = (_gram(_weighted(matrix, weights, used[slab])) for slab in parts)
            return _cholesky(sum(grams, np.diag(diagonal)))
        if self.row_gram is not None and weights @ self.row_gram.diagonal() < _CONDITION:
            # Woodbury's identity. The intercept's column of ones adds a constant to X Xᵀ.
            is_intercept, roots = diagonal != 1, np.sqrt(weights[used])
            scales = 1 / (diagonal + 1e-9 * weights.sum() * is_intercept)
            gram = self.row_gram[used][:, used] + scales[is_intercept].sum()
            inner = _cholesky(roots[:, None] * gram * roots + np.eye(len(used)))

            def inverse(v: np.ndarray) -> np.ndarray:
                by_row = roots * inner(roots * (matrix @ (scales * v))[used])
                return scales * (v - np.bincount(used, by_row, len(weights)) @ matrix)

            return inverse
        rows = _weighted(matrix, weights, used)
        # Woodbury's identity loses as many digits as the diagonal is smaller than the rest.
        units = (diagonal + 1e-9 * (rows**2).sum(0)) ** -0.5
        rows = rows * units
        rows = rows.tocsr() if sparse.issparse(rows) else rows
        inner = _cholesky(_gram(rows.T) + np.eye(len(used)))
        return lambda v: units * (units * v - rows.T @ inner(rows @ (units * v)))


def factors_at_once(matrix: Matrix) -> bool:
    """Tell whether factoring costs no more than a few steps of conjugate gradients."""
    return min(matrix.shape) <= _FACTORED and _factoring_cost(matrix) <= 5


def _factoring_cost(matrix: Matrix) -> int:
    """Estimate the time of factoring, in steps of conjugate gradients.

    In such a step, each entry takes as long as 60 operations do inside a dense product.
    """
    short, long = sorted(matrix.shape)
    density = matrix.size / max(short * long, 1)
    operations = short**2 * (long * min(density / _SPARSE_GRAM, 1) ** 2 + short / 2)
    return int(operations / (60 * (matrix.size + 30_000)))


def _weighted(matrix: Matrix, weights: np.ndarray, used: np.ndarray) -> Matrix:
    if is_sparse(matrix):
        return (matrix[used] * np.sqrt(weights[used, None])).tocsr()
    rows = matrix.take(used, 0)
    rows *= np.sqrt(weights[used, None])
    return rows


def _gram(matrix: Matrix) -> np.ndarray:
    if matrix.size >= _SPARSE_GRAM * math.prod(matrix.shape):
        matrix = dense(matrix)
    return dense(matrix.T @ matrix)


def _cholesky(matrix: np.ndarray) -> Map:
    matrix.flat[:: len(matrix) + 1] *= 1 + 1e-12
    # NumPy factors, because SciPy's own BLAS threads would compete with those of the products.
    factor = np.linalg.cholesky(matrix).T
    return lambda v: lapack.dpotrs(factor, v)[0] if len(v) else v
