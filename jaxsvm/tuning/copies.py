"""Find the rows that are copies of one another, and so must be held out together.

A row's copy makes leaving it out look free, which drives a kernel to remember rows. In a table of
a few discrete columns, equal rows are no copies: new rows will equal them too.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from jaxsvm.dual.presolve import first_equal
from jaxsvm.kernels.matrix import Matrix, dense

_CHANCE = 0.05  # Equal rows are copies if chance gives a row fewer equals than this.
_WIDEST = 64  # Sparse rows with more columns are never equal by chance.
_LARGEST = 16  # The most rows in a cluster of near copies.
_GAP = 2  # Such a cluster is this many times as far from any other row as it is wide.
_MOST = 0.6  # Near copies count if this share of the rows has some, which chance never gives.
_TRIED, _DISTANCES = 256, 2**22  # The rows that are tried first; the most distances held at once.


def first_copies(table: Matrix) -> np.ndarray:
    """Give the position of each row's first copy, which may be its own."""
    first, own = first_equal(table), np.arange(table.shape[0])
    if (first == own).all() or (sparse.issparse(table) and table.shape[1] > _WIDEST):
        return first
    # The chance of a row is the product of its values' shares, were the columns independent.
    logs = np.log(len(own))
    for column in dense(table).reshape(len(own), -1).T:
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        logs = logs + np.log(counts[codes] / len(own))
    return np.where(logs < np.log(_CHANCE), first, own)


def with_copies(table: Matrix, groups: np.ndarray | None) -> np.ndarray:
    """Number groups of rows, so that any given groups and all copies stay together."""
    return joined(first_copies(table), *([] if groups is None else [groups]))


def joined(*groupings: np.ndarray) -> np.ndarray:
    """Number the smallest groups that split no group of these."""
    n, links = len(groupings[0]), []
    for groups in groupings:
        _, firsts, codes = np.unique(groups, return_index=True, return_inverse=True)
        links.append(firsts[codes])
    ends = np.tile(np.arange(n), len(links)), np.concatenate(links)
    return connected_components(sparse.coo_array((np.ones(n * len(links)), ends), (n, n)))[1]


def near_copies(rows: np.ndarray) -> np.ndarray:
    """Number the groups of a table that consists of tight clusters, as snapshots of customers do.

    In any other table, each row is a group of its own.
    """
    own = np.arange(len(rows))
    if len(rows) <= 4 * _LARGEST or len(np.unique(first_equal(rows))) < len(rows) / 2:
        return own
    # Snapshots often agree exactly in most columns, though those have many distinct values.
    shares = np.array([len(np.unique(column)) for column in rows.T]) / len(rows)
    if (fixed := (shares >= 1 / _LARGEST) & (shares <= 1 - _MOST / 2)).mean() >= 0.5:
        firsts = first_copies(rows[:, fixed])
        if (np.bincount(firsts)[firsts] > 1).mean() > _MOST:
            return firsts
    rows = (rows - rows.mean(0)).astype(np.float32)
    if (_clusters(rows, own[:: -(-len(rows) // _TRIED)])[1] > 1).mean() < _MOST:
        return own
    parts = np.array_split(own, len(rows) ** 2 // _DISTANCES + 1)
    firsts, sizes = np.concatenate([_clusters(rows, part) for part in parts], 1)
    # All the rows of a true cluster agree on it.
    agreed = (sizes > 1) & (np.bincount(firsts, minlength=len(rows))[firsts] == sizes)
    return np.where(agreed, firsts, own) if agreed.mean() > _MOST else own


def _clusters(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Find the first row and the size of each centre's cluster, up to the last clear gap."""
    norms = (rows**2).sum(1)
    squared = norms - 2 * rows[centres] @ rows.T + norms[centres, None]
    nearest = squared.argpartition(_LARGEST)[:, : _LARGEST + 1]
    squared = np.take_along_axis(squared, nearest, 1)
    nearest, squared = np.take_along_axis(nearest, squared.argsort(), 1), np.sort(squared)
    # The second term is above the rounding of these distances.
    gaps = squared[:, 1:] > _GAP**2 * squared[:, :-1] + 1e-5 * norms[centres, None]
    sizes = (gaps * np.arange(1, _LARGEST + 1)).max(1).clip(min=1)
    inside = np.arange(_LARGEST + 1) < sizes[:, None]
    return np.array([nearest.min(1, where=inside, initial=len(rows)), sizes])
