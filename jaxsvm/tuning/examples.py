"""The rows that a kernel is learned from, and the batches that are drawn from them."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.precomputed import some_rows
from jaxsvm.kernels.rows import cast

_TAIL = 0.005  # The share of the values at each end that may be outliers.
_FEWEST = 16  # The rows that a batch takes from a rare class, if there is room.
_PART = 2**13  # The rows that are compared with the centres of neighbourhoods at a time.
_TOGETHER = 8  # The rows of one group that a random batch takes at a time.


def bulk(values: np.ndarray) -> np.ndarray:
    """Find the lowest and the highest value, but for the few at each end that may be outliers."""
    tail = min(math.ceil(_TAIL * len(values)), (len(values) - 1) // 2)
    return np.sort(values)[[tail, -1 - tail]]


def clip_outliers(values: np.ndarray) -> np.ndarray:
    """Clip the values as far past their bulk as that is wide, so that outliers set no scale."""
    low, high = bulk(values)
    reach = high - low or np.inf
    return values.clip(low - reach, high + reach)


def gram_matrix(kernel: Kernel, X: Matrix) -> np.ndarray:
    """Compute K(X, X) in float64."""
    return HostRows.of(cast(kernel, np.float64), X).symmetric_gram()


def ranks_within(codes: np.ndarray) -> np.ndarray:
    """For each code, count the earlier ones that equal it."""
    order, ranks = codes.argsort(kind="stable"), np.empty(len(codes), int)
    ranks[order] = np.arange(len(codes)) - codes[order].searchsorted(codes[order])
    return ranks


def classes_first(order: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Move a few rows of every class to the front of an order, so that any sample has them."""
    return order[np.minimum(ranks_within(codes[order]), _FEWEST).argsort(kind="stable")]


class Examples(NamedTuple):
    """Rows with a column of standardised targets, or a column of ±1 for each class."""

    rows: Matrix
    targets: np.ndarray
    weights: np.ndarray  # Their mean is 1.
    codes: np.ndarray | None  # Each row's class, if there are classes.
    groups: np.ndarray | None  # Each row's group, if some rows must be held out together.

    @classmethod
    def of(
        cls,
        rows: Matrix,
        y: np.ndarray,
        weights: np.ndarray,
        labelled: bool,
        groups: np.ndarray | None = None,
    ) -> Self:
        weights = weights / weights.mean()
        if groups is not None:
            names, groups = np.unique(groups, return_inverse=True)
            groups = groups if 1 < len(names) < len(y) else None
        if not labelled:
            y = clip_outliers(y)
            return cls(rows, ((y - y.mean()) / (y.std() or 1))[:, None], weights, None, groups)
        codes = np.unique(y, return_inverse=True)[1]
        classes = np.arange(codes.max() + 1) if codes.max() > 1 else np.ones(1)
        targets = np.where(codes[:, None] == classes, np.int8(1), np.int8(-1))
        return cls(rows, targets, weights, codes, groups)

    def take(self, index: np.ndarray, kernel: Kernel) -> Self:
        """Select some of the examples, for this kernel."""
        others: Any = (None if part is None else part[index] for part in self[1:])
        return type(self)(some_rows(kernel, self.rows, index), *others)

    def constant_error(self) -> float:
        """The mean squared error of the best constant."""
        errors = self.targets - np.average(self.targets, 0, self.weights)
        return np.average((errors**2).sum(1), weights=self.weights)

    def shuffled(self, among: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Put rows in a random order, which begins with a few of every class."""
        order = random.permutation(among)
        if self.groups is not None:
            groups = self.groups[order]
            parts = groups + len(self.groups) * (ranks_within(groups) // _TOGETHER)
            names, parts = np.unique(parts, return_inverse=True)
            order = order[random.permutation(len(names))[parts].argsort(kind="stable")]
        return order if self.codes is None else classes_first(order, self.codes)

    def halves(self, random: np.random.Generator) -> np.ndarray:
        """Mark about half of the rows, with whole groups and with half of each class."""
        n = len(self.weights)
        groups = np.arange(n) if self.groups is None else self.groups
        order = random.permutation(np.unique(groups, return_index=True)[1])
        if self.codes is not None:
            order = order[self.codes[order].argsort(kind="stable")]
        return np.isin(groups, groups[order[::2]])

    def neighbourhoods(
        self, kernel: Kernel, among: np.ndarray, centres: np.ndarray, size: int
    ) -> list[np.ndarray]:
        """List for each centre the rows that are nearest to it, in the kernel's own space."""
        kernel = cast(kernel, np.result_type(self.rows.dtype, np.float32))

        def distances_to(part: np.ndarray) -> np.ndarray:
            rows = HostRows.of(kernel, some_rows(kernel, self.rows, np.r_[centres, part]))
            others = rows[len(centres) :]
            return others.diagonal() - 2 * rows[: len(centres)].gram(others)

        distances = np.hstack([*map(distances_to, np.array_split(among, len(among) // _PART + 1))])
        return list(among[distances.argpartition(size)[:, :size]])

    def can_be_left_out(self, batch: np.ndarray) -> bool:
        """Tell whether leaving out any one group leaves a good part of the batch."""
        if self.groups is None:
            return True
        return bool(4 * np.bincount(self.groups[batch]).max() < 3 * len(batch))


def is_clear(gains: np.ndarray) -> bool:
    """Tell whether the mean gain on some examples is more than its standard error."""
    return bool(gains.mean() > gains.std() / gains.size**0.5)
