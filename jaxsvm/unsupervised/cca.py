"""Canonical correlation with a ridge, between two views' kernel principal components."""

from typing import NamedTuple

from jax.typing import ArrayLike

from jaxsvm.runtime.arrays import Values, namespace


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
