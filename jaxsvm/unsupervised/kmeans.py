"""Kernel k-means: Lloyd's algorithm with centres that are weighted sums of rows."""

import math
from typing import NamedTuple

import numpy as np

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.unsupervised.base import GramMatrix

_TIE = 1e-9  # A relative difference in inertia that is only rounding.


class Partition(NamedTuple):
    labels: np.ndarray  # Of each row's nearest centre.
    distances: np.ndarray  # Squared, to that centre.
    norms: np.ndarray  # ‖centre‖² less the Gram matrix's constant, or infinity if it is empty.
    centres: np.ndarray = np.empty((0, 0))  # (rows, clusters) Each row's share. Empty in a start.
    steps: int = 0


def k_means(
    gram: GramMatrix, weights: np.ndarray, starts: list[Partition], max_steps: int
) -> Partition:
    """The best of the runs from these starts.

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
    """Starts from the rows that greedy k-means++ has drawn [1]_.

    References
    ----------
    .. [1] Arthur and Vassilvitskii (2007). k-means++: the advantages of careful seeding. SODA.
    """
    # In an order of their own, shuffled or repeated rows give the same draws.
    order = np.where(weights > 0, (gram @ weights[:, None])[:, 0], np.inf).argsort(kind="stable")
    diagonal = gram.rows.diagonal()

    def drawn(odds: np.ndarray, size: int) -> np.ndarray:
        """The squared distances of some drawn rows from all."""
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
    distances = _distances(gram.diagonal_of(centres), centres.gram(gram.rows), gram.rows.diagonal())
    return Partition(distances.argmin(0), distances.min(0), np.zeros(len(centres)))


def _distances(left: np.ndarray, gram: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.maximum(left[:, None] - 2 * gram + right, 0)


def _means(labels: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    members = (labels[:, None] == np.arange(k)) * weights[:, None]
    return members / np.where(members.any(0), members.sum(0), 1)


def _refilled(run: Partition, weights: np.ndarray) -> np.ndarray:
    """The labels, with the rows furthest from their centres moved to the empty clusters."""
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
