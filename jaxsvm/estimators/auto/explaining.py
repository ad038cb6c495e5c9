"""What each column does to a model's outputs, found by giving it the values of other rows.

`columns` says for each feature which of the `n_columns` it comes from.
"""

from collections.abc import Callable

import numpy as np

Function = Callable[[np.ndarray], np.ndarray]

_BACKGROUND = 16  # The rows that stand for the training table.
_CANDIDATES = 1024  # The most rows among which they are chosen.
_ENTRIES = 2**22  # The most features in the rows that are evaluated at once.


def background(candidates: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Choose a few rows whose features have about this mean, by herding (Welling, 2009)."""
    if not len(candidates):
        return mean[None]
    candidates = candidates[:: len(candidates) // _CANDIDATES + 1]
    offsets, total, chosen = candidates - mean, np.zeros_like(mean), list[int]()
    lengths = (offsets**2).sum(1)
    for _ in range(min(_BACKGROUND, len(candidates))):
        chosen.append(k := int((lengths + 2 * offsets @ total).argmin()))
        total, lengths[k] = total + offsets[k], np.inf
    return candidates[chosen]


def contributions(
    f: Function, rows: np.ndarray, starts: np.ndarray, columns: np.ndarray, n_columns: int
) -> np.ndarray:
    """Estimate Shapley values by sampling orders of the columns (Štrumbelj and Kononenko, 2014).

    Each start becomes the row one column at a time, and a column is credited with the change in f.
    Every other order is the reverse of the one before. The orders are the same for all rows.
    """
    used, random = np.unique(columns), np.random.default_rng(0)
    at_rows, at_starts = f(rows), f(starts)
    total = np.zeros((len(rows), n_columns, *at_rows.shape[1:]))
    orders = [random.permutation(used) for _ in starts]
    for k, start in enumerate(starts):
        order = orders[k - 1][::-1] if k % 2 else orders[k]
        turns = order.argsort()[used.searchsorted(columns)]
        taken = turns < np.arange(1, len(used))[:, None]
        for part in _in_parts(np.arange(len(rows)), taken.size):
            path = np.empty((len(part), len(used) + 1, *at_rows.shape[1:]))
            path[:, 0], path[:, -1] = at_starts[k], at_rows[part]
            if len(taken):
                mixed = np.where(taken, rows[part, None], start).reshape(-1, len(columns))
                path[:, 1:-1] = f(mixed).reshape(path[:, 1:-1].shape)
            total[part[:, None], order] += np.diff(path, axis=1)
    return total / len(starts)


def relevances(
    f: Function, rows: np.ndarray, donors: np.ndarray, columns: np.ndarray, n_columns: int
) -> np.ndarray:
    """Give each column's share of the mean squared change in f, when it is taken from the donors.

    Where f is the conditional mean, that change is what shuffling the column adds to the error.
    """
    before, changes = f(rows), np.zeros(n_columns)
    for part in _in_parts(np.unique(columns), max(rows.size, before.size)):
        mixed = np.where((columns == part[:, None])[:, None], donors, rows)
        after = f(mixed.reshape(-1, len(columns))).reshape(len(part), -1)
        changes[part] = ((after - before.ravel()) ** 2).mean(1)
    return changes / (changes.sum() or 1)


def _in_parts(items: np.ndarray, entries: int) -> list[np.ndarray]:
    """Split items that each need so many entries, so that a part needs little memory."""
    return np.array_split(items, min(len(items) * entries // _ENTRIES + 1, len(items)))
