"""Kernel PCA, and canonical correlation between two views' principal components."""

from typing import NamedTuple

import numpy as np

from jaxsvm.unsupervised.base import GramMatrix

_SPARE = 3  # The vectors past the wanted ones, without which close eigenvalues converge slowly.
_BLOCKS = 6  # The most blocks in the Lanczos basis.
_SHORT = 256  # Up to this many rows, the whole matrix is decomposed.
# With close eigenvalues, so is one of up to the first number of rows, once the Lanczos steps have
# taken as long as that would. The second number of rows counts as one step.
_AFFORDABLE, _ROWS_PER_STEP = 2048, 8


class Components(NamedTuple):
    """The leading eigenpairs of the centred Gram matrix."""

    values: np.ndarray  # (components,) In descending order.
    vectors: np.ndarray  # (rows, components) Orthonormal.
    means: np.ndarray  # (rows,) The mean of each column of the Gram matrix.
    error: float  # The largest residual ‖Kv − λv‖, over the largest eigenvalue.


def principal_components(
    gram: GramMatrix, k: int, seed: int, tol: float, max_steps: int
) -> Components:
    """Find the k leading components, by block Lanczos with a thick restart if the rows are many.

    That method needs only products with the matrix. If the matrix holds NaN or infinity, so do the
    means, and the rest of the result has no meaning.
    """
    n, block = len(gram), k + _SPARE
    if n <= max(_SHORT, 4 * _BLOCKS * block):
        return _decomposed(gram[:], k)
    basis = np.linalg.qr(np.random.default_rng(seed).normal(size=(n, block)))[0]
    sums = gram @ np.c_[_centred(basis), np.full(n, 1 / n)]
    image, means = _centred(sums[:, :-1]), sums[:, -1]  # `image` is the centred matrix times basis.
    if not np.isfinite(sums).all():
        return Components(np.zeros(k), basis[:, :k], means, 0.0)
    # Centring cancels digits, so a residual as small as the means' rounding counts as none.
    rounding = 64 * np.finfo(float).eps * abs(means).sum()
    for step in range(max_steps):
        if n <= _AFFORDABLE and step > n // _ROWS_PER_STEP:
            return _decomposed(gram[:], k)
        values, rotation = np.linalg.eigh(basis.T @ image)
        values, rotation = values[::-1], rotation[:, ::-1][:, : (_BLOCKS - 1) * block]
        ritz, image = basis @ rotation, image @ rotation
        residuals = image[:, :block] - values[:block] * ritz[:, :block]
        largest = np.linalg.norm(residuals[:, :k], axis=0).max()
        error = 0 if largest <= rounding else largest / abs(values).max()
        if not error > tol:
            break
        # The leading residuals join the basis, where they soon replace the worst Ritz vectors.
        # A second pass of Gram-Schmidt removes the rounding errors of the first.
        new = residuals
        for _ in range(2):
            new = np.linalg.qr(new - ritz @ (ritz.T @ new))[0]
        basis, image = np.c_[ritz, new], np.c_[image, _centred(gram @ _centred(new))]
    return Components(values[:k], ritz[:, :k], means, error)


def _decomposed(matrix: np.ndarray, k: int) -> Components:
    centred = np.nan_to_num(_centred(_centred(matrix).T), posinf=0, neginf=0)
    values, vectors = np.linalg.eigh(centred)
    return Components(values[::-1][:k], vectors[:, ::-1][:, :k], matrix.mean(0), 0.0)


def _centred(matrix: np.ndarray) -> np.ndarray:
    return matrix - matrix.mean(0)


def canonical_pairs(
    x: np.ndarray, y: np.ndarray, n_pairs: int, alpha: float
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each view's weights, of shape (components, n_pairs), and each pair's correlation.

    x and y are the views' principal components. Their columns are centred and uncorrelated, so
    whitening is a scaling. The ridge is `alpha` times a view's whole variance, without which any
    two views in rich enough spaces would correlate perfectly. A view's components times its weights
    are scores with a variance of 1, or of 0 past the view's rank.
    """

    def inverse_root(squares: np.ndarray) -> np.ndarray:
        return np.where(squares > 0, squares, np.inf) ** -0.5

    scales = [inverse_root(v.var(0) + alpha * v.var(0).sum()) for v in (x, y)]
    left, _, right = np.linalg.svd((x * scales[0]).T @ (y * scales[1]), full_matrices=False)
    weights = []
    for view, scale, directions in zip((x, y), scales, (left, right.T), strict=True):
        found = scale[:, None] * directions[:, :n_pairs]
        found = np.pad(found, [(0, 0), (0, n_pairs - found.shape[1])])
        weights.append(found * inverse_root((view @ found).var(0)))
    return weights, ((x @ weights[0]) * (y @ weights[1])).mean(0)
