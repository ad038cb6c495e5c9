"""Rows on the host, as a dense array or a CSR array."""

import math
from typing import TypeAlias, TypeGuard

import numpy as np
from scipy import sparse

Matrix: TypeAlias = np.ndarray | sparse.csr_array

_DENSE = 0.25  # The share of nonzero entries from which dense products are quicker.
_SPARSE_PRODUCT = 400  # SciPy multiplies two entries in the time that BLAS takes for so many.
_FEW_ENTRIES = 2**13  # A product with fewer entries does not repay splitting its columns.
_SORTING = 16  # Sorting an entry takes about as long as passing over this many columns.
_SLAB = 2**18  # The entries in a slab of rows.


def is_sparse(X: object) -> TypeGuard[sparse.csr_array]:
    """Call `sparse.issparse`, in a form that narrows a `Matrix` for mypy."""
    return sparse.issparse(X)


def dense(X: Matrix) -> np.ndarray:
    return X.toarray() if is_sparse(X) else X


def quickest_form(X: Matrix) -> Matrix:
    """Make X dense or sparse by its entries alone, so that either input gives one result."""
    if is_sparse(X):
        X = sparse.csr_array(X)
        if not (X.has_canonical_format and X.data.all()):
            X = X.copy()
            X.sum_duplicates()
            X.eliminate_zeros()
        return X if X.nnz < _DENSE * math.prod(X.shape) else X.toarray()
    filled = X != 0
    if np.count_nonzero(filled) >= _DENSE * X.size:
        return X
    # Several times quicker than SciPy's own conversion, which goes through `np.nonzero` on X.
    rows, columns = np.divmod(np.flatnonzero(filled), X.shape[1])
    starts = np.searchsorted(rows, np.arange(len(X) + 1))
    return sparse.csr_array((X[rows, columns], columns, starts), X.shape)


def slabs(X: Matrix) -> list[slice]:
    """Cut the rows into runs that fit in the CPU's cache, but outweigh a result by column."""
    n, features = X.shape
    size = max(_SLAB, 256 * features) * n // max(X.size, 1) + 1
    return [slice(first, first + size) for first in range(0, max(n, 1), size)]


def without_empty_columns(X: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the matrix on the columns that hold entries, and the indices of those columns."""
    if X.shape[1] > _SORTING * X.nnz:
        columns, places = np.unique(X.indices, return_inverse=True)
    else:
        used = np.zeros(X.shape[1], bool)
        used[X.indices] = True
        columns, places = np.flatnonzero(used), (used.cumsum(dtype=X.indices.dtype) - 1)[X.indices]
    return sparse.csr_array((X.data, places, X.indptr), (X.shape[0], len(columns))), columns


def narrowed(A: sparse.csr_array, B: sparse.csr_array) -> tuple[sparse.csr_array, ...]:
    """Restrict A and B to the columns that A uses, plus one for all other entries of B.

    SciPy's products allocate memory for every column, and hashed features have billions.
    """
    if A.shape[1] <= _SORTING * (A.nnz + B.nnz):
        return A, B
    A, columns = without_empty_columns(A)
    places = np.searchsorted(columns, B.indices)
    places[np.r_[columns, -1][places] != B.indices] = len(columns)
    parts = (A.data, A.indices, A.indptr), (B.data, places, B.indptr)
    return tuple(sparse.csr_array(part, (len(part[2]) - 1, len(columns) + 1)) for part in parts)


def sparse_dots(A: sparse.csr_array, B: sparse.csr_array) -> np.ndarray:
    """Compute A @ B.T. Columns that many rows use, such as common words, are multiplied dense."""
    A, B = narrowed(A, B)
    entries = A.shape[0] * B.shape[0]
    if entries < _FEW_ENTRIES:
        return (B @ A.T).toarray().T
    pairs = math.prod(np.bincount(side.indices, minlength=A.shape[1]) for side in (A, B))
    common = pairs * _SPARSE_PRODUCT > entries
    places = np.r_[0, common.cumsum()]

    def split(X: sparse.csr_array) -> tuple[np.ndarray, sparse.csr_array]:
        moves, rows = common[X.indices], np.arange(X.shape[0]).repeat(np.diff(X.indptr))
        part = np.zeros((X.shape[0], places[-1]), X.dtype)
        part[rows[moves], places[X.indices[moves]]] = X.data[moves]
        starts = np.r_[0, (~moves).cumsum()][X.indptr]
        return part, sparse.csr_array((X.data[~moves], X.indices[~moves], starts), X.shape)

    (dense_A, A), (dense_B, B) = split(A), split(B)
    found = (A @ B.T).toarray()
    found += dense_A @ dense_B.T
    return found


def row_sums(X: sparse.csr_array, terms: np.ndarray) -> np.ndarray:
    """Sum the `terms`, of which there is one for each stored entry, within each row."""
    # `reduceat` gives an empty row the entry at which it would start.
    sums = np.add.reduceat(np.r_[terms, 0], X.indptr[:-1])
    return np.where(np.diff(X.indptr) > 0, sums, 0)


def variance(X: Matrix, weights: np.ndarray) -> float:
    """Compute the variance of all entries together. A row of weight k counts as k copies."""
    shares, width = weights / weights.sum(), X.shape[1]
    if not is_sparse(X):
        means = shares @ X
        return (shares @ (X - means) ** 2).mean() + means.var()
    mean, square = (shares @ row_sums(X, X.data**power) / width for power in (1, 2))
    return square - mean**2
