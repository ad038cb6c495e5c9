"""Support vector clustering [1]_: rows are joined by a path that stays inside the SVDD ball.

References
----------
.. [1] Ben-Hur, Horn, Siegelmann and Vapnik (2001). Support vector clustering. JMLR 2, 125-137.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.machines import expansion
from jaxsvm.machines.outliers import Ball

_STOPS = 0.5, 0.25, 0.75, 0.125, 0.375, 0.625, 0.875  # On a segment, the likeliest to fail first.
_BATCH = 2**21  # Entries of the Gram matrix at once.
_TIE = 1e-6


def groups(ball: Ball, X: np.ndarray, inside: np.ndarray, n_neighbors: int) -> np.ndarray:
    """A number for each row, which joined rows share. A row that is not inside stays alone.

    Each pass tests the segments from a row to its nearest ones in other groups. The first is over
    the neighbours' graph, and later ones bridge clumps that have no neighbours but themselves.
    """
    n, rows = len(X), expansion.new_rows(ball, X)
    found, members = np.arange(n), np.flatnonzero(inside)
    while len(members):
        own = found[members]
        cosines, others = nearest(rows[members], rows[members], n_neighbors, own)
        # A long segment could step over a gap, so each end must be among the other's nearest.
        near = (cosines > 0) & (cosines >= (1 - _TIE) * cosines.min(1)[others])
        a, b = members[near.nonzero()[0]], members[others[near]]
        for share in _STOPS:
            if len(a):
                clear = expansion.decision_values(ball, X[a] + share * (X[b] - X[a])) >= 0
                a, b = a[clear], b[clear]
        if not len(a):
            break
        links = sparse.coo_array((np.ones(len(a)), (found[a], found[b])), (n, n))
        found = connected_components(links, directed=False)[1][found]
    return found


def nearest(
    A: HostRows, B: HostRows, k: int, apart: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of A, its k highest cosines with rows of B, and which rows those are.

    If A is B, `apart` may give a group for each row, and rows of one group then do not count.
    """
    B, k, size = B.gathered(), min(k, len(B)), max(_BATCH // len(B), 1)
    with np.errstate(all="ignore"):
        scales, parts = [rows.diagonal() ** -0.5 for rows in (A, B)], []
        for some in (slice(first, first + size) for first in range(0, len(A), size)):
            cosines = (scales[0][some, None] * A[some].gram(B) * scales[1]).astype(np.float32)
            cosines[
                np.isnan(cosines) | (apart is not None and apart[some, None] == apart)
            ] = -np.inf
            index = cosines.argmax(1)[:, None] if k == 1 else cosines.argpartition(-k)[:, -k:]
            parts.append((np.take_along_axis(cosines, index, 1), index.copy()))
    cosines, index = map(np.concatenate, zip(*parts, strict=True))
    return cosines, index
