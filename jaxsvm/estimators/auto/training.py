"""The distinct rows of a training table, their groups, and the folds in which they are held out."""

from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.model_selection import check_cv

from jaxsvm.estimators import inputs
from jaxsvm.estimators.auto.cells import Cells
from jaxsvm.estimators.auto.columns import Columns
from jaxsvm.tuning import copies


class Fold(NamedTuple):
    """Positions among the distinct rows. No row is held out in two folds."""

    train: np.ndarray
    held_out: np.ndarray


class Training(NamedTuple):
    """The rows with weight. A row's copies are merged into its weight.

    The rows are sorted, so that the model does not depend on their order in X.
    """

    features: np.ndarray
    y: np.ndarray  # The targets, or the place of each row's class.
    weights: np.ndarray
    groups: np.ndarray  # Numbered from 0. Copies and near copies share a group.
    copies: np.ndarray  # Equal for the rows that differ only in y.
    firsts: np.ndarray  # The position of each in X.
    places: np.ndarray  # For each row of X, the position of its own or of its copy here, or −1.

    @classmethod
    def of(
        cls, columns: Columns, table: list[Cells], y: np.ndarray, weights: np.ndarray, groups: Any
    ) -> Self:
        """Find the distinct rows, and fit `columns` to them."""
        live = np.flatnonzero(weights)
        same = copies.first_copies(np.stack([cells.codes[live] for cells in table], 1) + 1.0)
        together = same if groups is None else copies.joined(same, _numbered(groups, len(y))[live])
        _, kept, merged = np.unique(np.c_[same, y[live]], True, True, axis=0)
        distinct = [cells.take(live[kept]) for cells in table]
        features = columns.learn(distinct, together[kept]).features(distinct)

        order = np.lexsort([y[live[kept]], *features.T])
        features, kept, merged = features[order], kept[order], order.argsort()[merged]
        places = np.full(len(y), -1)
        places[live] = merged
        # Ramps and ranks would magnify the small differences between near copies.
        plain = features[:, ~np.isin(columns.kinds_, ("ramp", "rank"))]
        groups = copies.joined(together[kept], copies.near_copies(plain))
        totals = np.bincount(merged, weights[live])
        return cls(features, y[live[kept]], totals, groups, same[kept], live[kept], places)

    def rows(self, index: np.ndarray) -> np.ndarray:
        """Give the features of some rows in float64. A long table holds them in float32."""
        return self.features[index].astype(float, copy=False)

    def dealt(self, count: int, stratified: bool, random: np.random.Generator) -> np.ndarray:
        """Deal the groups out in turn to so many parts, and give each row's part."""
        order = random.permutation(np.unique(self.groups, return_index=True)[1])
        order = order[self.y[order].argsort(kind="stable")] if stratified else order
        return (self.groups[order].argsort() % count)[self.groups]

    def folds(
        self, cv: Any, given: tuple[Any, ...], labelled: bool, random: np.random.Generator
    ) -> list[Fold]:
        """Make the folds of `cv`. A splitter gets the `given` X, y and groups."""
        rows, folds = np.arange(len(self.y)), []
        if isinstance(cv, Integral | None):
            count = inputs.count("cv", 5 if cv is None else cv, minimum=2)
            parts = self.dealt(count, labelled, random)
            splits = [(rows[parts != k], rows[parts == k]) for k in range(count)]
        else:
            found = check_cv(cv).split(*given)
            splits = [(self._distinct(train), self._distinct(test)) for train, test in found]
        # A class with one row is never held out, since no model could then predict it.
        unused = np.bincount(self.y)[self.y] > 1 if labelled else np.ones(len(rows), bool)
        for train, test in splits:
            train = train[~np.isin(self.copies[train], self.copies[test])]
            if len(np.unique(self.y[train])) > labelled and unused[test].any():
                folds.append(Fold(train, test[unused[test]]))
                unused[test] = False
        return folds

    def _distinct(self, part: np.ndarray) -> np.ndarray:
        return np.setdiff1d(self.places[part], [-1])


def _numbered(groups: Any, n: int) -> np.ndarray:
    if np.shape(groups) != (n,):
        raise ValueError(f"groups must have shape {(n,)}, one per row, got {np.shape(groups)}.")
    codes, names = pd.factorize(pd.Series(groups))
    if (codes < 0).any() or len(names) < 2:
        raise ValueError("groups must name a group for every row, and at least 2 groups in all.")
    return codes
