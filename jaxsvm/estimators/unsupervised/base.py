"""What `KernelPCA`, `KernelKMeans` and the views of `KernelCCA` do around their functions."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from jaxsvm.estimators import inputs
from jaxsvm.estimators.method import KernelMethod
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import Linear, Precomputed
from jaxsvm.kernels.rows import cast
from jaxsvm.machines.expansion import linear_weights
from jaxsvm.unsupervised.base import GramMatrix, Sums


class SummingEstimator(KernelMethod):
    """An estimator that sees a new row through weighted sums of the kernel on its training rows."""

    cache_size: float

    def _begin(self, X: ArrayLike, weights: np.ndarray) -> tuple[Sums, GramMatrix]:
        """Return the sums, as yet with coefficients of 0, and the training rows' Gram matrix."""
        kernel, rows, origin = self._kernel_and_rows(X, weights)
        self._remember(kernel, X)
        budget = inputs.number("cache_size", self.cache_size)
        sums = Sums(cast(kernel, np.float64), rows, origin, np.zeros((len(weights), 1)))
        return sums, GramMatrix(HostRows.of(sums.kernel, rows), budget)

    def _drop_rows(self) -> None:
        self._reduce_sums()

    def _compact(self) -> None:
        self._reduce_sums()
        vars(self).pop("X_fit_", None)

    def _reduce_sums(self) -> None:
        """Drop the rows that the sums do not need: all, with a linear or a precomputed kernel."""
        if (sums := getattr(self, "_sums", None)) is None:
            return
        if type(sums.kernel) is Precomputed:
            self._sums = replace(sums, rows=np.empty((0, 0)))
        elif type(sums.kernel) is Linear:
            weights = linear_weights(sums.dual_coef.T, sums.expansion.rows)
            self._sums = replace(sums, rows=weights, dual_coef=np.eye(weights.shape[0]))
            vars(self).pop("X_fit_", None)


def seed_of(random_state: int | np.random.RandomState | None) -> int:
    return check_random_state(random_state).randint(2**31 - 1)
