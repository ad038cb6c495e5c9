"""The pass over all rows, which fits the low-rank model and finds each row's coordinates."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels.capture import as_given
from jaxsvm.kernels.matrix import Matrix, is_sparse
from jaxsvm.kernels.rows import cast, even_sample
from jaxsvm.machines.local import CHUNK, Settings
from jaxsvm.machines.low_rank import LowRank
from jaxsvm.machines.model import Model
from jaxsvm.machines.partition import Coordinates

_ROWS_PER_LANDMARK, _MOST_LANDMARKS = 16, 4096  # Nor are there more than a cell has rows.


@dataclass
class FirstPass:
    """`y` holds the targets or the classes' numbers."""

    settings: Settings
    X: Matrix
    y: np.ndarray
    weights: np.ndarray
    n_classes: int  # It is 0 for a regressor.
    cell_size: int
    verbose: bool

    def _first_pass(self, order: np.ndarray, until: float) -> tuple[Model, Coordinates, np.ndarray]:
        """Fit the low-rank model, and give each row its coordinates."""
        kernel, origin, loss, C, *_ = self.settings
        count = min(self.cell_size, len(order) // _ROWS_PER_LANDMARK + 1, _MOST_LANDMARKS)
        rows, prepared = self._prepared(candidates := order[: max(count, self.n_classes)])
        low_rank = LowRank(prepared, self.n_classes or 1)
        coordinates, points = Coordinates.fitted(rows, prepared), []
        y, middle, unit, mean_weight = self.y, 0.0, 1.0, self.weights[order].mean()
        if not self.n_classes:
            if loss == "absolute":  # Least squares stands in for it, and so must get no outliers.
                low, high = np.quantile(y[order], [0.1, 0.9])
                y = y.clip(2 * low - high, 2 * high - low)
            middle, unit = y[order].mean(), y[order].std() or 1
        with tqdm(
            None, "Low-rank model", len(order), unit=" rows", disable=not self.verbose
        ) as bar:
            for first in range(0, len(order), CHUNK):
                rows, prepared = self._prepared(index := order[first : first + CHUNK])
                targets = (y[index, None] - middle) / unit
                targets = targets == np.arange(self.n_classes) if self.n_classes else targets
                low_rank.add(prepared, targets, self.weights[index] / mean_weight)
                points.append(coordinates.of(rows, prepared))
                bar.update(len(index))
                if time.monotonic() > until:
                    break
        coef, offset = low_rank.solution(
            (unit if loss == "absolute" else 1) / (2 * C * mean_weight)
        )
        # The hinge aims at the sign of 2p − 1, which is steeper than what least squares aims at.
        unit *= 2 if loss == "hinge" else 1
        support, self._landmarks = candidates[low_rank.chosen], low_rank.landmarks
        given = self.X[support].astype(float), support, unit * coef, np.array([len(support)])
        form = dict(origin=origin, dense=not is_sparse(rows), balanced=False)
        shared = Model(as_given(kernel), *given, unit * offset + middle, **form)  # type: ignore[arg-type]
        self._scores = np.full((len(y), len(offset)), np.nan)
        return shared, coordinates, np.concatenate(points)

    def _scored(self, shared: Model, index: np.ndarray) -> np.ndarray:
        """Give the low-rank model's values, each of which is computed once."""
        if len(new := index[np.isnan(self._scores[index, 0])]):
            sums = self._prepared(new)[1].sums(self._landmarks, shared.coef.astype(self._dtype))
            self._scores[new] = sums + shared.offset
        return self._scores[index]

    def rows(self, index: np.ndarray) -> Matrix:
        """Give some rows in float64, less the origin."""
        rows, origin = self.X[index].astype(float), self.settings.origin
        return rows if origin is None else rows - origin

    def _prepared(self, index: np.ndarray, dtype: Any = None) -> tuple[Matrix, HostRows]:
        """Give some rows as the low-rank model takes them."""
        rows = self.rows(index).astype(dtype := dtype or self._dtype)
        return rows, HostRows.of(cast(self.settings.kernel, dtype), rows)

    @cached_property
    def _dtype(self) -> Any:
        """Float32 is twice as quick, and is used if it gives K on a sample of the rows."""
        sample, dtypes = even_sample(self.weights), (np.float32, np.float64)
        rough, exact = (self._prepared(sample, dtype)[1].symmetric_gram() for dtype in dtypes)
        return dtypes[not abs(rough - exact).max() <= 1e-3 * np.ptp(exact)]
