"""The base classes of `KernelKMeans` and `KernelPCA`, which also serve the views of `KernelCCA`."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state
from sklearn.utils.extmath import svd_flip

from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.method import KernelMethod, is_precomputed
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import Linear, Precomputed
from jaxsvm.kernels.rows import cast
from jaxsvm.machines.expansion import linear_weights
from jaxsvm.unsupervised.base import GramMatrix, Sums
from jaxsvm.unsupervised.components import principal_components

TOL, MAX_ITER = 1e-10, 1000  # The defaults for the Lanczos steps.
_NULL = 1e-12  # An eigenvalue below this share of the largest counts as 0.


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
        self.__dict__.pop("X_fit_", None)

    def _reduce_sums(self) -> None:
        """Drop the rows that the sums do not need: all, with a linear or a precomputed kernel."""
        if (sums := getattr(self, "_sums", None)) is None:
            return
        if type(sums.kernel) is Precomputed:
            self._sums = replace(sums, rows=np.empty((0, 0)))
        elif type(sums.kernel) is Linear:
            weights = linear_weights(sums.dual_coef.T, sums.expansion.rows)
            self._sums = replace(sums, rows=weights, dual_coef=np.eye(weights.shape[0]))
            self.__dict__.pop("X_fit_", None)


class View(SummingEstimator):
    """One view of the rows, as their scores on the principal components in a kernel's space."""

    def __init__(
        self,
        n_components: int | None,
        kernel: Any,
        degree: int,
        gamma: Any,
        coef0: float,
        cache_size: float,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.cache_size = cache_size

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the leading eigenvalues, which may be negative. `_project` must follow."""
        given, X = X, self._unlabelled(X)
        n, most = inputs.shape_of(X)[0], self.n_components
        most = None if most is None else inputs.count("n_components", most)
        inputs.check_dense_size((n, min(most or n, n)), "Lower n_components.")
        self._sums, gram = self._begin(X, np.ones(n))
        seed, tol, limit = self._settings()
        found = principal_components(gram, min(most or n, n), seed, tol, limit)
        outcome.raise_unless_finite(found.values, found.means)
        if found.error > tol:
            outcome.warn(
                f"The eigenvectors' residual is {found.error:.2g} after max_iter={limit} steps, "
                f"above tol={tol:g}. Raise either."
            )
        values, vectors, self._means = found[:3]
        rounding = 16 * np.finfo(float).eps * abs(self._means).sum()
        if is_precomputed(self.kernel):
            rounding = max(rounding, inputs.rounding(given) * np.linalg.norm(self._sums.rows))
        self.eigenvalues_ = np.where(abs(values) > max(_NULL * values[0], rounding), values, 0)
        self.eigenvectors_ = svd_flip(vectors.copy(), None)[0]
        return self

    def _settings(self) -> tuple[int, float, int]:
        """Return the seed, the tolerance and the limit of the Lanczos steps."""
        return seed_of(0), TOL, MAX_ITER

    def _training_scores(self) -> np.ndarray:
        return self.eigenvectors_ * np.sqrt(self.eigenvalues_.clip(min=0))

    def _project(self, weights: np.ndarray | None = None) -> None:
        """Make `_scores` give the scores on the components, times the matrix `weights` if any."""
        coef = self._coefficients(weights)
        self._sums, self._offset = replace(self._sums, dual_coef=coef), -self._means @ coef

    def _coefficients(self, weights: np.ndarray | None = None) -> np.ndarray:
        values = self.eigenvalues_
        coef = self.eigenvectors_ / np.sqrt(np.where(values > 0, values, np.inf))
        coef = coef if weights is None else coef @ weights
        return coef - coef.mean(0)

    def _scores(self, X: Any) -> np.ndarray:
        rows = self._new_rows(X)
        return self._sums.at(rows) + self._offset


def seed_of(random_state: int | np.random.RandomState | None) -> int:
    return check_random_state(random_state).randint(2**31 - 1)
