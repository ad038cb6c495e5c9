"""`SupportVectorClustering`: the contours of the SVDD ball, as clusters."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.neighbors import NearestNeighbors

from jaxsvm.estimators import inputs
from jaxsvm.estimators.method import KernelMethod
from jaxsvm.estimators.outliers import SVDD
from jaxsvm.kernels.host import HostRows
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.machines import expansion
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.unsupervised import clusters

_DISTINCT = 16  # rows, among which neighbours say something of the density


class SupportVectorClustering(ClusterMixin, KernelMethod):
    """Rows are in one cluster if a path between them stays inside the ball of an `SVDD`.

    This is the method of Ben-Hur et al. It finds the number of clusters itself, and a higher gamma
    gives more. A row outside them joins the nearest if it is close, or else has the label −1.

    Parameters:
        nu: The share of the rows that may lie outside the contours. Raise it to ignore noise, or
            to part clusters that touch.
        kernel: With `degree` and `coef0`, as for `SVC`, on vectors. It should fall with distance.
        gamma: As for `SVC`, or "neighbors": a width from the distances between near rows.
        n_neighbors: How many segments from each row are tested in a round.
        min_cluster_size: Contours around fewer rows are no clusters.
        min_similarity: The normalised kernel value at which a row is close to a cluster's member.
            With 0, every row that has some similarity gets a cluster.
        tol: As for `SVDD`.
        cache_size: As for `SVDD`.

    Attributes:
        labels_: Each training row's cluster, from the largest down, or −1.
        n_clusters_: Their number.
        svdd_: The fitted `SVDD`, which has the support vectors, and tells what is inside.
        kernel_: The kernel, with gamma resolved.

    Examples:
        >>> X = np.r_[np.linspace(0, 1, 30), np.linspace(3, 4, 20)][:, None]
        >>> SupportVectorClustering().fit(X).predict([[0.5], [3.5], [9]]).tolist()
        [0, 1, -1]
    """

    def __init__(
        self,
        *,
        nu: float = 0.1,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "neighbors",
        coef0: float = 0.0,
        n_neighbors: int = 8,
        min_cluster_size: int = 5,
        min_similarity: float = 0.1,
        tol: float = 1e-3,
        cache_size: float = CACHE_SIZE,
    ) -> None:
        self.nu = nu
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.n_neighbors = n_neighbors
        self.min_cluster_size = min_cluster_size
        self.min_similarity = min_similarity
        self.tol = tol
        self.cache_size = cache_size

    @inputs.fit_method
    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the rows X, and ignore y."""
        if not self._is_jax_kernel_on_numbers():
            raise ValueError(
                "Support vector clustering needs the kernel between the rows, so give a name or a "
                "Kernel on vectors. KernelKMeans takes any kernel."
            )
        X = inputs.dense(self._unlabelled(X))
        n = len(X)
        neighbors = inputs.count("n_neighbors", self.n_neighbors)
        least = inputs.count("min_cluster_size", self.min_cluster_size)
        self._least_cosine = inputs.number("min_similarity", self.min_similarity, strict=False)
        self._remember(self._make_kernel(X, np.ones(n)), X)
        self.svdd_ = SVDD(nu=self.nu, kernel=self.kernel_, tol=self.tol, cache_size=self.cache_size)
        ball, inside = self.svdd_.fit(X)._machine, self.svdd_.predict(X) > 0
        if hasattr(self, "feature_names_in_"):
            self.svdd_.feature_names_in_ = self.feature_names_in_
        roots = clusters.groups(ball, X, inside, neighbors)
        sizes = np.bincount(roots, inside, n)
        self.n_clusters_ = int((sizes >= least).sum())
        ranks = np.argsort(-sizes, kind="stable").argsort()[roots]
        self._members = np.where(ranks < self.n_clusters_, ranks, -1)
        self.labels_ = np.where(self._members >= 0, self._members, self._nearest(X))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The cluster of each row's nearest member, or −1 if that is not close."""
        return self._nearest(self._new_rows(X))

    def _nearest(self, X: Matrix) -> np.ndarray:
        ball, members = self.svdd_._machine, np.flatnonzero(self._members >= 0)
        if not len(members):
            return np.full(X.shape[0], -1)
        old = HostRows.of(ball.kernel, ball.rows[members])
        cosines, index = clusters.nearest(expansion.new_rows(ball, X), old, 1)
        close = (cosines >= self._least_cosine) & (cosines > 0)
        return np.where(close, self._members[members[index]], -1)[:, 0]

    def _gamma(self, X: np.ndarray, weights: np.ndarray) -> Any:
        if isinstance(self.gamma, str) and self.gamma == "neighbors":
            return _local_gamma(X - X[0])
        return super()._gamma(X, weights)


def _local_gamma(X: np.ndarray) -> float:
    """A kernel that is wide enough to bridge the gaps within most neighbourhoods, and no wider."""
    rows = np.unique(X, axis=0)
    reach = np.ptp(X, axis=0).max() / 10 or 1  # for a few points that are repeated
    if len(rows) > 1 and len(rows) >= min(len(X), _DISTINCT):
        finder = NearestNeighbors(n_neighbors=min(len(rows), 2 + int(np.sqrt(len(rows)) / 2)))
        reach = np.quantile(finder.fit(rows).kneighbors(rows)[0][:, -1], 0.9) or reach
    return float(0.6 / reach**2)
