"""Statistics of the data, and from them coordinates in which one learning rate suits any data.

Those statistics must leave out *outliers*: rows or targets so large that a mean or a variance with
them in it would hide all the others.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from scipy import sparse

from jaxsvm.kernels.matrix import Matrix, dense, is_sparse
from jaxsvm.runtime.arrays import Values, matmul, namespace
from jaxsvm.sgd.losses import AnyLoss, is_of_residuals

MOMENTUM = 0.97  # Of the optimiser whose training can be differentiated.
_OUTLIER_ROW, _OUTLIER_TARGET = 1e3, 1e2  # These are multiples of the upper quartile.
_DOMINATED = 1e4  # The factor by which outliers must raise a variance to matter.
OUTLIERS_WITH_LOSS = (
    "Some rows of X are over 1,000 times as large as most and have a loss, so descent cannot limit "
    "the optimum. Clip or impute such values, or use LinearSVC or LinearSVR, which solve exactly."
)


class Weights(NamedTuple):
    coef: Values  # (features, outputs)
    intercept: Values  # (outputs,)


class Moments(NamedTuple):
    """Weighted statistics of a matrix's columns, in NumPy or JAX arrays."""

    weight: Any  # The sum of the rows' weights.
    mean: Any
    variance: Any
    filled: Any  # The share of entries that are not 0.

    @classmethod
    def of(cls, matrix: Any, weights: Any) -> Self:
        """Compute the statistics of a (rows, columns) matrix, with a weight for each row."""
        shares = weights / weights.sum()
        mean = matmul(shares, matrix)
        if sparse.issparse(matrix):
            variance = (shares @ matrix.power(2) - mean**2).clip(min=0)
        else:
            variance = matmul(shares, (matrix - mean) ** 2)
        return cls(weights.sum(), mean, variance, matmul(shares, matrix != 0))

    def joined(self, other: "Moments") -> "Moments":
        """Combine the statistics of two sets of rows."""
        weight, shift = self.weight + other.weight, other.mean - self.mean
        old, new = self.weight / weight, other.weight / weight
        variance = old * self.variance + new * other.variance + old * new * shift**2
        filled = old * self.filled + new * other.filled
        return Moments(weight, self.mean + new * shift, variance, filled)


class Coordinates(NamedTuple):
    """A diagonal preconditioner: the optimiser moves a *point*, from which the weights follow.

    At a point, f(x) = offset + unit · ((x − origin) · units · coef + intercept). With the defaults,
    the point is the weights.
    """

    origin: Any = 0.0
    units: Any = 1.0
    offset: Any = 0.0
    unit: Any = 1.0

    @classmethod
    def suited_to(cls, loss: AnyLoss, cost: Array, features: Moments, targets: Moments) -> Self:
        """Centre and standardise the features and targets. `cost` is C Σ weight."""
        follows = is_of_residuals(loss, targets.mean, targets.variance)
        offset, spread = follows * targets.mean, follows * targets.variance[0]
        unit = jnp.sqrt(jnp.where(spread > 0, spread, 1))
        # A rare feature is measured where it is present. Its variance would ask for huge steps.
        squares = features.variance / jnp.where(features.filled > 0, features.filled, 1)
        penalty = (1 if loss.squared else unit) / cost
        return cls(features.mean, (squares + penalty)[:, None] ** -0.5, offset, unit)

    def weights(self, point: Weights) -> Weights:
        coef = self.unit * self.units * point.coef
        return Weights(coef, self.offset + self.unit * point.intercept - self._at_origin(coef))

    def point(self, weights: Weights) -> Weights:
        intercept = weights.intercept + self._at_origin(weights.coef) - self.offset
        return Weights(weights.coef / (self.unit * self.units), intercept / self.unit)

    def rate(self, features: Moments) -> Array:
        """Return the step, in every coordinate at once, that moves a typical score by one unit."""
        return (1 + (features.variance[:, None] * self.units**2).sum()) ** -0.5

    def _at_origin(self, coef: Array) -> Array:
        return (self.origin * coef.T).sum(1)


def curvature_bound(coordinates: Coordinates, X: Array, shares: Array, batch_size: int) -> Array:
    """Bound a squared loss's curvature, so that steps of the gradient over it are stable.

    Adam alone lengthens its steps until they are unstable. It recovers, but the derivative of the
    training grows with each such step. The bound covers the mean curvature, found by power
    iteration, and its noise between batches.
    """
    rows = jnp.c_[(X - coordinates.origin) * coordinates.units.T, jnp.ones(len(X), X.dtype)]
    squares = (rows**2).sum(1)
    direction = 1 + jnp.sin(jnp.arange(rows.shape[1], dtype=X.dtype))
    for _ in range(8):
        direction = matmul(shares * matmul(rows, direction / jnp.linalg.norm(direction)), rows)
    noise = matmul(shares**2, squares**2) / matmul(shares, squares) * (len(X) / batch_size - 1)
    return (2 * jnp.linalg.norm(direction) + 1) * (1 - MOMENTUM) / 2 + 2 * noise


def outlier_rows(X: Values | Matrix) -> Values:
    """Mark the rows whose largest entry dwarfs 1, and that of most other rows."""
    if is_sparse(X):
        sizes = dense(abs(X).max(1)).ravel()
    else:
        sizes = namespace(X).maximum(X.max(1, initial=0), -X.min(1, initial=0))
    return sizes > _OUTLIER_ROW * _upper_quartile(sizes).clip(min=1)


def dominated_columns(without: Moments, whole: Moments) -> Values:
    """Mark the columns whose variance, and so whose step size, the outliers would set.

    The two arguments are the statistics without the outliers and with them.
    """
    return (without.variance > 0) & ~(whole.variance <= _DOMINATED * without.variance)


def clipped_targets(loss: AnyLoss, X: Values | Matrix, targets: Values, weights: Values) -> Values:
    """Clip outlying targets, for the statistics alone, if the loss is a regressor's with kinks.

    Such a loss has the same slope for an outlier as for any other target. An outlying row may
    explain its own target, which is therefore kept.
    """
    if loss.squared or not loss.regression:
        return targets
    xp, live = namespace(targets, weights), weights > 0
    median = xp.nanmedian(xp.where(live, targets[:, 0], xp.nan))
    limit = _OUTLIER_TARGET * _upper_quartile(live * abs(targets[:, 0] - median))
    return xp.where(outlier_rows(X)[:, None], targets, targets.clip(median - limit, median + limit))


def _upper_quartile(sizes: Values) -> Values:
    """Find the upper quartile of the sizes that are not 0."""
    return namespace(sizes).sort(sizes)[len(sizes) - 1 - (sizes > 0).sum() // 4]
