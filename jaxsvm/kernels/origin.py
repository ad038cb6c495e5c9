"""Where rows are centred. Far from that point, a·b keeps few digits of what tells them apart."""

import numpy as np

from jaxsvm.runtime.arrays import Values, namespace

SAMPLE = 64  # The rows by which all are judged.
_FAR = 64  # The factor by which a subtraction may coarsen a number.


def even_sample(kept: np.ndarray) -> np.ndarray:
    """The index of `SAMPLE` rows, spread evenly over those with a weight. Some may repeat."""
    index = np.flatnonzero(kept)
    return index[np.linspace(0, len(index) - 1, SAMPLE).astype(int)]


def bulk_origin(rows: Values, sample: Values) -> Values:
    """In each column, the number nearest 0 between the quartiles of the rows at `sample`.

    One wild cell would drag the mean away from all other rows. Even this origin would round off
    the digits of rows near 0 if most lie far from it, and such a column is left where it is.
    """
    xp = namespace(rows, sample)
    ordered = xp.sort(rows[sample], axis=0)
    low, high = ordered[SAMPLE // 4], ordered[-1 - SAMPLE // 4]
    origin = xp.minimum(xp.maximum(low, 0), high)
    distant = abs(origin) > _FAR * (high - low)
    if xp is np and not distant.any():
        return origin
    bound = abs(origin) / _FAR
    coarsened = ((rows != 0) & (-bound < rows) & (rows < bound)).any(0)
    return xp.where(xp.isfinite(origin) & ~(distant & coarsened), origin, 0)
