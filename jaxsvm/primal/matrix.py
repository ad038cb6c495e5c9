"""Rows on the host, as a dense array or a CSR array."""

import math
from typing import Any

import numpy as np
from scipy import sparse

Matrix = Any

_DENSE = 0.25  # the share of entries from which dense products are quicker
_SLAB = 2**18  # entries


def dense(X: Matrix) -> np.ndarray:
    return X.toarray() if sparse.issparse(X) else X


def quickest_form(X: Matrix) -> Matrix:
    """The form depends on the entries alone, so that dense and sparse input give one result."""
    if sparse.issparse(X):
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
    """Runs of rows whose temporary copies stay in the cache, yet outweigh a result by column."""
    n, features = X.shape
    size = max(_SLAB, 256 * features) * n // max(X.size, 1) + 1
    return [slice(first, first + size) for first in range(0, max(n, 1), size)]
