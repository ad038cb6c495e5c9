"""Rows of any width, for a model whose file does not state one. A column that is missing is 0.

Columns past those of the support vectors add nothing to a dot product, and only their norm to a
distance. So for the RBF kernel both sides get one more column, which holds that norm.
"""

import numpy as np
from scipy import sparse

from jaxsvm.kernels import RBF, Kernel, Precomputed
from jaxsvm.kernels.matrix import Matrix, is_sparse
from jaxsvm.kernels.vectors import squares


def to_width(X: Matrix, width: int, kernel: Kernel) -> Matrix:
    """X with `width` columns, and for the RBF kernel the norm of any others."""
    if X.shape[1] < width and type(kernel) is Precomputed:
        raise ValueError(
            f"X has {X.shape[1]} columns, but a precomputed kernel needs one for each training "
            f"row, and this model reads the first {width}."
        )
    if X.shape[1] < width or is_sparse(X):
        # Sparse rows are widened at no cost, even to billions of columns.
        X = sparse.csr_array(X)
        X = sparse.csr_array((X.data, X.indices, X.indptr), (X.shape[0], max(X.shape[1], width)))
    if type(kernel) is not RBF:
        return X[:, :width]
    with np.errstate(over="ignore"):
        # An infinite norm would give NaN in its product with the other side's 0.
        norms = np.sqrt(np.nan_to_num(squares(X[:, width:])))[:, None]
    if is_sparse(X):
        return sparse.hstack([X[:, :width], sparse.csr_array(norms)], format="csr")
    return np.hstack([X[:, :width], norms])
