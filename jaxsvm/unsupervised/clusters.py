"""Support vector clustering, and kernel k-means.

In the first, two rows are joined if the segment between them stays inside the SVDD ball. The second
is Lloyd's algorithm, with centres that are weighted sums of rows in the kernel's space.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.machines import expansion
from jaxsvm.machines.model import Model
from jaxsvm.unsupervised.base import GramMatrix

_STOPS = 0.5, 0.25, 0.75, 0.125, 0.375, 0.625, 0.875  # The points tested on a segment.
_BATCH = 2**21  # The entries of the Gram matrix that are held at once.
_COSINE_TIE = 1e-6  # A relative difference between cosines that is only rounding.
_TIE = 1e-9  # A relative difference in inertia that is only rounding.


def groups(ball: Model, X: np.ndarray, inside: np.ndarray, n_neighbors: int) -> np.ndarray:
    """Give each row a number, which joined rows share. A row that is not `inside` stays alone.

    Each pass tests the segments from a row to its nearest rows in other groups. The first pass
    covers the graph of neighbours, and later ones bridge clumps that have no neighbours but
    themselves.
    """
    n, rows = len(X), expansion.new_rows(ball.expansion, X)
    found, members = np.arange(n), np.flatnonzero(inside)
    while len(members):
        own = found[members]
        cosines, others = nearest(rows[members], rows[members], n_neighbors, own)
        # A long segment could step over a gap, so each end must be among the other's nearest.
        near = (cosines > 0) & (cosines >= (1 - _COSINE_TIE) * cosines.min(1)[others])
        a, b = members[near.nonzero()[0]], members[others[near]]
        for share in _STOPS:
            if len(a):
                clear = ball.values(X[a] + share * (X[b] - X[a])) >= 0
                a, b = a[clear], b[clear]
        if not len(a):
            break
        links = sparse.coo_array((np.ones(len(a)), (found[a], found[b])), (n, n))
        found = connected_components(links, directed=False)[1][found]
    return found


def nearest(
    A: HostRows, B: HostRows, k: int, apart: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Find the k highest cosines of each row of A with rows of B, and the indices of those rows.

    If A is B, `apart` may give a group for each row, and rows of the same group then do not count.
    """
    B, k, size = B.gathered(), min(k, len(B)), max(_BATCH // len(B), 1)
    with np.errstate(all="ignore"):
        scales, parts = [rows.diagonal() ** -0.5 for rows in (A, B)], []
        for some in (slice(first, first + size) for first in range(0, len(A), size)):
            cosines = (scales[0][some, None] * A[some].gram(B) * scales[1]).astype(np.float32)
            same_group = apart is not None and apart[some, None] == apart
            cosines[np.isnan(cosines) | same_group] = -np.inf
            index = cosines.argmax(1)[:, None] if k == 1 else cosines.argpartition(-k)[:, -k:]
            parts.append((np.take_along_axis(cosines, index, 1), index.copy()))
    cosines, index = map(np.concatenate, zip(*parts, strict=True))
    return cosines, index


class Partition(NamedTuple):
    """The state of one run of k-means."""

    labels: np.ndarray  # (rows,) The nearest centre to each row.
    distances: np.ndarray  # (rows,) The squared distance to that centre.
    norms: np.ndarray  # ‖centre‖² less the Gram matrix's constant, or infinity if it is empty.
    centres: np.ndarray = np.empty((0, 0))  # (rows, clusters) Each row's share. Empty in a start.
    steps: int = 0


def k_means(
    gram: GramMatrix, weights: np.ndarray, starts: list[Partition], max_steps: int
) -> Partition:
    """Run Lloyd's algorithm from each start, and return the result of least inertia.

    The runs take their steps together, so each entry of the Gram matrix serves them all.
    """
    runs, going = list(starts), list(range(len(starts)))
    live, diagonal = weights > 0, gram.rows.diagonal()
    for steps in range(1, max_steps + 1):
        all_centres = [
            _means(_refilled(runs[r], weights), weights, len(runs[r].norms)) for r in going
        ]
        all_sums = np.hsplit(gram @ np.hstack(all_centres), len(going))
        for r, centres, sums in zip(list(going), all_centres, all_sums, strict=True):
            norms = np.where(centres.any(0), (centres * sums).sum(0), np.inf)
            labels = (norms - 2 * sums).argmin(1).astype(np.int32)
            distances = np.where(live, np.maximum(diagonal + (norms - 2 * sums).min(1), 0), 0)
            if (labels == runs[r].labels)[live].all():
                going.remove(r)
            runs[r] = Partition(labels, distances, norms, centres, steps)
        if not going:
            break
    return runs[_first_least(np.array([run.distances @ weights for run in runs]))]


def plus_plus(
    gram: GramMatrix, weights: np.ndarray, random: np.random.Generator, n_starts: int, k: int
) -> list[Partition]:
    """Draw starts of k centres each, by Arthur and Vassilvitskii's greedy k-means++."""
    # In an order of their own, shuffled or repeated rows give the same draws.
    order = np.where(weights > 0, (gram @ weights[:, None])[:, 0], np.inf).argsort(kind="stable")
    diagonal = gram.rows.diagonal()

    def drawn(odds: np.ndarray, size: int) -> np.ndarray:
        """Draw rows with these odds, and return their squared distances from all rows."""
        totals = odds[order].cumsum()
        index = order.take(totals.searchsorted(totals[-1] * (1 - random.random(size))), mode="clip")
        return _distances(diagonal[index], gram[index], diagonal)

    def start() -> Partition:
        labels, nearest = np.zeros(len(weights), int), drawn(weights, 1)[0]
        for centre in range(1, k):
            options = drawn(weights * nearest, 2 + int(math.log(k)))
            best = options[_first_least(np.minimum(options, nearest) @ weights)]
            labels, nearest = np.where(best < nearest, centre, labels), np.minimum(best, nearest)
        return Partition(labels, nearest, np.zeros(k))

    return [start() for _ in range(n_starts)]


def from_centres(gram: GramMatrix, centres: HostRows) -> Partition:
    """Make a start from centres that are rows."""
    distances = _distances(gram.diagonal_of(centres), centres.gram(gram.rows), gram.rows.diagonal())
    return Partition(distances.argmin(0), distances.min(0), np.zeros(len(centres)))


def _distances(left: np.ndarray, gram: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.maximum(left[:, None] - 2 * gram + right, 0)


def _means(labels: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    members = (labels[:, None] == np.arange(k)) * weights[:, None]
    return members / np.where(members.any(0), members.sum(0), 1)


def _refilled(run: Partition, weights: np.ndarray) -> np.ndarray:
    """Return the labels, with the rows furthest from their centres moved to the empty clusters."""
    empty = np.flatnonzero(np.bincount(run.labels, weights, len(run.norms)) == 0)
    if not len(empty):
        return run.labels
    labels, distances = run.labels.copy(), np.where(weights > 0, run.distances, 0)
    furthest = np.argsort(-distances, kind="stable")[: len(empty)]
    moves = distances[furthest] > _TIE * (distances.max() + abs(run.norms).min())
    labels[furthest[moves]] = empty[moves]
    return labels


def _first_least(inertias: np.ndarray) -> int:
    return int((inertias <= inertias.min() * (1 + _TIE)).argmax())
