"""Coordinates in which one learning rate suits any data: centred, and in each feature's units."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from scipy import sparse

from jaxsvm.kernels.matrix import Matrix, dense, is_sparse
from jaxsvm.linear.terms import Loss
from jaxsvm.runtime.arrays import Values, matmul, namespace

MOMENTUM = 0.97
_WILD_ROW, _WILD_TARGET = 1e3, 1e2  # These are multiples of the upper quartile.
_SWAMPED = 1e4  # The factor by which wild rows must raise a variance to matter.
WILD_ROWS = (
    "Some rows of X are over 1,000 times as large as most and have a loss, so descent cannot reach "
    "the optimum. Clip or impute such values, or use LinearSVC or LinearSVR, which solve exactly."
)


class Weights(NamedTuple):
    coef: Values  # (features, outputs)
    intercept: Values  # (outputs,)


class Moments(NamedTuple):
    """Weighted statistics of a matrix's columns, in NumPy or JAX arrays."""

    weight: Any
    mean: Any
    variance: Any
    filled: Any  # the share of entries that are not 0

    @classmethod
    def of(cls, matrix: Any, weights: Any) -> Self:
        shares = weights / weights.sum()
        mean = matmul(shares, matrix)
        if sparse.issparse(matrix):
            variance = (shares @ matrix.power(2) - mean**2).clip(min=0)
        else:
            variance = matmul(shares, (matrix - mean) ** 2)
        return cls(weights.sum(), mean, variance, matmul(shares, matrix != 0))

    def joined(self, other: "Moments") -> "Moments":
        weight, shift = self.weight + other.weight, other.mean - self.mean
        old, new = self.weight / weight, other.weight / weight
        variance = old * self.variance + new * other.variance + old * new * shift**2
        filled = old * self.filled + new * other.filled
        return Moments(weight, self.mean + new * shift, variance, filled)


class Frame(NamedTuple):
    """f(x) = level + unit · ((x − origin) · units · coef + intercept). The default is no change."""

    origin: Any = 0.0
    units: Any = 1.0
    level: Any = 0.0
    unit: Any = 1.0

    @classmethod
    def fitting(cls, loss: Loss, cost: Array, features: Moments, targets: Moments) -> Self:
        """The frame for these data, whose rows cost `cost` = C Σ weight in all."""
        level, spread = loss.regression * targets.mean, loss.regression * targets.variance[0]
        unit = jnp.sqrt(jnp.where(spread > 0, spread, 1))
        # A rare feature is measured where it is present. Its variance would ask for huge steps.
        squares = features.variance / jnp.where(features.filled > 0, features.filled, 1)
        penalty = (1 if loss.squared else unit) / cost
        return cls(features.mean, (squares + penalty)[:, None] ** -0.5, level, unit)

    def weights(self, point: Weights) -> Weights:
        coef = self.unit * self.units * point.coef
        return Weights(coef, self.level + self.unit * point.intercept - self._at_origin(coef))

    def point(self, weights: Weights) -> Weights:
        intercept = weights.intercept + self._at_origin(weights.coef) - self.level
        return Weights(weights.coef / (self.unit * self.units), intercept / self.unit)

    def rate(self, features: Moments) -> Array:
        """A step in every coordinate at once that moves a typical score by one unit."""
        return (1 + (features.variance[:, None] * self.units**2).sum()) ** -0.5

    def _at_origin(self, coef: Array) -> Array:
        return (self.origin * coef.T).sum(1)


def stiffness(frame: Frame, X: Array, shares: Array, batch_size: int) -> Array:
    """For a squared loss, a step of the gradient over this is stable with `MOMENTUM`.

    Adam alone lengthens its steps until they are not. It recovers, but the derivative of the
    training grows with each such step. The curvature of the mean and its noise each set a limit.
    """
    rows = jnp.c_[(X - frame.origin) * frame.units.T, jnp.ones(len(X), X.dtype)]
    squares = (rows**2).sum(1)
    direction = 1 + jnp.sin(jnp.arange(rows.shape[1], dtype=X.dtype))
    for _ in range(8):
        direction = matmul(shares * matmul(rows, direction / jnp.linalg.norm(direction)), rows)
    noise = matmul(shares**2, squares**2) / matmul(shares, squares) * (len(X) / batch_size - 1)
    return (2 * jnp.linalg.norm(direction) + 1) * (1 - MOMENTUM) / 2 + 2 * noise


def wild_rows(X: Values | Matrix) -> Values:
    """A mask of the rows whose largest entry dwarfs 1, and that of most other rows."""
    if is_sparse(X):
        sizes = dense(abs(X).max(1)).ravel()
    else:
        sizes = namespace(X).maximum(X.max(1, initial=0), -X.min(1, initial=0))
    return sizes > _WILD_ROW * _upper_quartile(sizes).clip(min=1)


def swamped_columns(tame: Moments, whole: Moments) -> Values:
    """A mask of the columns whose variance, and so whose step size, the wild rows would set."""
    return (tame.variance > 0) & ~(whole.variance <= _SWAMPED * tame.variance)


def tamed_targets(loss: Loss, X: Values | Matrix, targets: Values, weights: Values) -> Values:
    """The targets that set the scale. Unless its loss is squared, a far one pulls like any other.

    A wild row may explain its own target, which therefore stays.
    """
    if loss.squared or not loss.regression:
        return targets
    xp, live = namespace(targets, weights), weights > 0
    median = xp.nanmedian(xp.where(live, targets[:, 0], xp.nan))
    reach = _WILD_TARGET * _upper_quartile(live * abs(targets[:, 0] - median))
    return xp.where(wild_rows(X)[:, None], targets, targets.clip(median - reach, median + reach))


def _upper_quartile(sizes: Values) -> Values:
    """That of the sizes which are not 0."""
    return namespace(sizes).sort(sizes)[len(sizes) - 1 - (sizes > 0).sum() // 4]
