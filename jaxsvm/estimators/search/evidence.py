"""Which features have earned a gamma of their own.

A gamma for every feature fits the noise of small folds. So a feature leaves the others only when
the folds agree that its slope differs from theirs.
"""

import numpy as np

# With few rows a wrongly freed feature costs the most, so the bar is higher, in standard errors.
_FEW, _CAUTION = 1000, 0.5
_AMPLE = 50  # rows for each feature, which are too many for its gamma to fit their noise


def outstanding(slopes: np.ndarray, shares: np.ndarray, rows: int) -> np.ndarray:
    """A mask of the features whose mean slope is further from the others' than chance allows.

    `slopes` has a row for each fold, in the log gammas. A slope grows with its feature's share of
    the distances, gamma · variance, so that is divided out.
    """
    folds, counts = len(slopes), shares > 0
    if folds < 2 or counts.sum() < 2 or rows >= _AMPLE * counts.sum():
        return counts
    rates = slopes[:, counts] / shares[counts]
    rates -= np.median(rates, 1, keepdims=True)
    # A few folds give a poor variance, so each feature's is drawn toward the usual one.
    variances = rates.var(0, ddof=1)
    errors = np.sqrt((variances + np.median(variances)) / 2 / folds)
    largest_by_chance = np.sqrt(2 * np.log(counts.sum()))
    counts[counts] = abs(rates.mean(0)) > (largest_by_chance + _CAUTION * (rows < _FEW)) * errors
    return counts
