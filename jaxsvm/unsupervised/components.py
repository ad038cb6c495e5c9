"""Kernel PCA: the leading eigenvectors of the centred Gram matrix."""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jaxsvm.runtime.arrays import Values, matmul, namespace
from jaxsvm.unsupervised.base import GramMatrix, iterate

_SPARE = 6  # Vectors past the wanted ones, without which close eigenvalues converge slowly.
_BLOCKS = 4  # In the basis.
_SHORT = 512  # Rows up to which the whole matrix is decomposed.


class Components(NamedTuple):
    values: Values  # Descending.
    vectors: Values  # (rows, components) Orthonormal.
    means: Values  # Of each column of the Gram matrix.
    error: Values  # The largest residual ‖Kv − λv‖, over the largest eigenvalue.


class _State(NamedTuple):
    basis: Values  # Orthonormal. All but the last block are Ritz vectors, the best first.
    image: Values  # Of the basis under the centred matrix.
    found: Components
    steps: Values
    going: Values


def principal_components(
    gram: GramMatrix | Values, n_components: int, seed: int, tol: float, max_steps: int
) -> Components:
    """A few components of many rows need only products with the matrix, and never all of it.

    Where the matrix holds NaN or infinity, so do the means, and the rest has no meaning.
    """
    n, size = len(gram), _BLOCKS * (n_components + _SPARE)
    xp = namespace(gram)
    if n <= max(_SHORT, 2 * size):
        matrix = gram[:]
        values, vectors = xp.linalg.eigh(
            xp.nan_to_num(_centred(_centred(matrix).T), posinf=0, neginf=0)
        )
        values, vectors = (part[..., ::-1][..., :n_components] for part in (values, vectors))
        return Components(values, vectors, matrix.mean(0), 0.0)
    basis = np.linalg.qr(np.random.default_rng(seed).normal(size=(n, size)))[0]
    sums = matmul(gram, np.c_[_centred(basis), np.full(n, 1 / n)])
    found = Components(np.zeros(n_components), basis[:, :n_components], sums[:, -1], 0.0)
    state = _State(basis, _centred(sums[:, :-1]), found, 0, xp.isfinite(sums).all())
    return iterate(_step, state, gram, tol, max_steps).found


def _step(state: _State, gram: GramMatrix | Values, tol: float, max_steps: int) -> _State:
    """Block Lanczos with a thick restart: the leading residuals replace the worst Ritz vectors."""
    xp, k, block = namespace(gram), len(state.found.values), state.basis.shape[1] // _BLOCKS
    values, rotation = xp.linalg.eigh(matmul(state.basis.T, state.image))
    values, rotation = values[::-1], rotation[:, ::-1][:, :-block]
    kept, image = matmul(state.basis, rotation), matmul(state.image, rotation)
    residuals = image[:, :block] - values[:block] * kept[:, :block]
    # Centring cancels digits, so a residual as small as the mean's rounding counts as none.
    rounding = 64 * xp.finfo(values.dtype).eps * abs(state.found.means).sum()
    largest = xp.linalg.norm(residuals[:, :k], axis=0).max()
    error = xp.where(largest <= rounding, 0, largest / abs(values).max())
    new = xp.linalg.qr(xp.c_[kept, residuals])[0][:, -block:]
    new_image = _centred(matmul(gram, _centred(new)))
    found = Components(values[:k], kept[:, :k], state.found.means, error)
    going = (error > tol) & (state.steps + 1 < max_steps)
    return _State(xp.c_[kept, new], xp.c_[image, new_image], found, state.steps + 1, going)


def _centred(matrix: Values) -> Values:
    return matrix - matrix.mean(0)


class Pairs(NamedTuple):
    """Each view's components times its weights are scores with a variance of 1, or of 0."""

    x_weights: Values
    y_weights: Values
    correlations: Values  # of each pair of scores


def canonical_pairs(x: Values, y: Values, n_pairs: int, alpha: ArrayLike) -> Pairs:
    """The columns of x, and those of y, are centred and uncorrelated.

    So whitening is a scaling. The ridge is `alpha` times a view's whole variance, without which
    any two views in rich enough spaces would correlate perfectly.
    """
    xp = namespace(x, y, alpha)

    def inverse_root(squares: Values) -> Values:
        return xp.where(squares > 0, squares, xp.inf) ** -0.5

    scales = [inverse_root(v.var(0) + alpha * v.var(0).sum()) for v in (x, y)]
    left, _, right = xp.linalg.svd((x * scales[0]).T @ (y * scales[1]), full_matrices=False)
    weights = []
    for view, scale, directions in zip((x, y), scales, (left, right.T), strict=True):
        found = scale[:, None] * directions[:, :n_pairs]
        found = xp.pad(found, [(0, 0), (0, n_pairs - found.shape[1])])
        weights.append(found * inverse_root((view @ found).var(0)))
    return Pairs(weights[0], weights[1], ((x @ weights[0]) * (y @ weights[1])).mean(0))
