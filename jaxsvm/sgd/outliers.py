"""Rows and targets so large that a mean or a variance with them in it would hide all the others."""

from jaxsvm.kernels.matrix import Matrix, dense, is_sparse
from jaxsvm.linear.losses import Loss
from jaxsvm.runtime.arrays import Values, namespace
from jaxsvm.sgd.frame import Moments

_WILD_ROW, _WILD_TARGET = 1e3, 1e2  # These are multiples of the upper quartile.
_SWAMPED = 1e4  # The factor by which wild rows must raise a variance to matter.
WILD_ROWS = (
    "Some rows of X are over 1,000 times as large as most and have a loss, so descent cannot reach "
    "the optimum. Clip or impute such values, or use LinearSVC or LinearSVR, which solve exactly."
)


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
