"""Overlapping cells of equal size, from a tree of cuts along principal axes.

This is a spill tree [1]_. Each row belongs to one cell, and a cell also trains on as many of the
rows just outside it. A new row's value blends those of the cells that it is in or near.

References
----------
.. [1] Liu, Moore, Gray and Yang (2004). An investigation of practical approximate nearest neighbor
   algorithms. Advances in Neural Information Processing Systems 17.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import numpy as np
from scipy import sparse

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels.matrix import Matrix, dense, is_sparse
from jaxsvm.runtime.arrays import pieces

_AXES = 32  # The most coordinates in which the cuts are made.
_SAMPLE = 512  # The rows from which principal axes are found.
_OVERLAP = 2  # A cell trains on so many times its own rows.
_BLEND = 0.5  # A cell's weight falls to 0 at this share of the distance to its farthest row.


class Coordinates(NamedTuple):
    """A few principal components of rows as the kernel has prepared them, so with its scales."""

    axes: Matrix
    centre: np.ndarray

    @classmethod
    def fitted(cls, rows: Matrix, prepared: HostRows) -> Self:
        """Find the axes of these rows, which must be in a random order."""
        sample = _vectors(rows, prepared)[:_SAMPLE].astype(float)
        centred = sample if is_sparse(sample) else sample - sample.mean(0)
        values, mixtures = np.linalg.eigh(dense(centred @ centred.T))
        count = np.clip(np.count_nonzero(values > 1e-10 * values[-1]), 1, _AXES)
        # The axes have one length, which makes the coordinates about 1 in any unit of the rows.
        lengths = np.sqrt(values[-count:].clip(min=1e-150))
        mixtures = mixtures[:, -count:] / lengths / lengths[-1]
        axes = centred.T @ (sparse.csr_array(mixtures) if is_sparse(sample) else mixtures)
        return cls(sparse.csr_array(axes) if is_sparse(axes) else axes, (sample @ axes).mean(0))

    def of(self, rows: Matrix, prepared: HostRows) -> np.ndarray:
        found = dense(_vectors(rows, prepared) @ self.axes) - self.centre
        return np.nan_to_num(found.clip(-1e15, 1e15)).astype(np.float32)


def _vectors(rows: Matrix, prepared: HostRows) -> Matrix:
    """Join the vectors that a kernel has made of dense rows. Sparse rows stay as they are."""
    if is_sparse(rows):
        return rows
    leaves = [leaf for leaf in jax.tree.leaves(prepared.buckets[0].rows) if leaf.ndim > 1]
    return np.nan_to_num(np.hstack([leaf.reshape(len(rows), -1) for leaf in leaves or [rows]]))


class Partition(NamedTuple):
    """A node holds a range of cells, and is cut at its middle. Cut k lies before cell k."""

    normals: np.ndarray
    thresholds: np.ndarray
    reaches: np.ndarray  # The distance from each cell at which its weight falls to 0.

    @classmethod
    def fitted(cls, points: np.ndarray, cell_size: int) -> tuple[Self, list[np.ndarray]]:
        """Cut up points that are in a random order. List each cell's: its own, then the nearest."""
        n, cells = len(points), list[np.ndarray]()
        count = pieces(_OVERLAP * n, cell_size) if n > cell_size else 1
        tree = cls(np.zeros((count, points.shape[1]), np.float32), *np.zeros((2, count)))

        def grow(first: int, end: int, own: np.ndarray, near: np.ndarray, gaps: np.ndarray) -> None:
            """`gaps` has the distance of each `near` point from the node."""
            nearest = gaps.argsort(kind="stable")[: (end - first) * cell_size - len(own)]
            near, gaps = near[nearest], gaps[nearest]
            if end - first == 1:
                tree.reaches[first] = _BLEND * gaps.max(initial=0)
                cells.append(np.r_[own, near])
                return
            middle = (first + end) // 2
            tree.normals[middle] = _principal_axis(points[own[:_SAMPLE]])
            heights = points[own] @ tree.normals[middle]
            order = heights.argsort(kind="stable")
            place = len(own) * (middle - first) // (end - first)
            tree.thresholds[middle] = heights[order[place - 1 : place + 1]].mean()
            heights = np.r_[heights, points[near] @ tree.normals[middle]] - tree.thresholds[middle]
            everyone, gaps = np.r_[own, near], np.r_[np.zeros(len(own)), gaps]
            sides = (first, middle, order[:place], 1), (middle, end, order[place:], -1)
            for low, high, inside, sign in sides:
                others, beyond = (np.delete(a, inside) for a in (everyone, sign * heights))
                distances = np.hypot(np.delete(gaps, inside), beyond.clip(min=0))
                grow(low, high, np.sort(own[inside]), others, distances)

        grow(0, count, np.arange(n), np.arange(0), np.zeros(0))
        return tree, cells

    def weights(self, points: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield cells, with their points and those points' weights, which are 1 inside the cell."""
        nodes = [(0, len(self.reaches), np.arange(len(points)), np.zeros(len(points)))]
        while nodes:
            first, end, index, gaps = nodes.pop()
            reach = self.reaches[first:end].max() + np.finfo(float).tiny
            if not (within := gaps < reach).any():
                continue
            index, gaps, middle = index[within], gaps[within], (first + end) // 2
            if end - first == 1:
                yield first, index, 1 - gaps / reach
                continue
            heights = points[index] @ self.normals[middle] - self.thresholds[middle]
            nodes.append((first, middle, index, np.hypot(gaps, heights.clip(min=0))))
            nodes.append((middle, end, index, np.hypot(gaps, heights.clip(max=0))))


def _principal_axis(points: np.ndarray) -> np.ndarray:
    centred = points - points.mean(0, float)
    return np.linalg.eigh(centred.T @ centred)[1][:, -1]
