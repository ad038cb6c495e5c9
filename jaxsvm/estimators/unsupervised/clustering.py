"""`SupportVectorClustering`: the contours of the SVDD ball, as clusters."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.neighbors import NearestNeighbors

from jaxsvm.estimators import inputs
from jaxsvm.estimators.method import KernelMethod
from jaxsvm.estimators.outliers import SVDD
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.rows import bulk_origin, even_sample
from jaxsvm.machines import expansion
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.unsupervised import clusters

_DISTINCT = 16  # rows, among which neighbours say something of the density
_RESOLVED = 1e-5  # Dot products give a distance that is at least this share of the largest entry.


@dataclass(eq=False, repr=False, kw_only=True)
class SupportVectorClustering(ClusterMixin, KernelMethod):
    """Support vector clustering: the clusters are the connected parts of an `SVDD`'s ball.

    Two rows are in one cluster if a path between them stays inside the ball. The method finds the
    number of clusters itself, and a higher gamma gives more. A row outside the clusters joins the
    nearest if it is close, and otherwise has the label −1.

    Parameters
    ----------
    nu : float, default=0.1
        The share of the rows that may lie outside the contours. Raise it to ignore noise, or to
        separate clusters that touch.
    kernel : str or Kernel, default="rbf"
        One of "rbf", "linear", "poly" and "sigmoid", or a `Kernel` on vectors, which overrides
        `gamma`, `degree` and `coef0`. It should fall with distance.
    degree : int, default=3
        The degree of the "poly" kernel.
    gamma : str, float or array-like of shape (n_features,), default="neighbors"
        The coefficient of the "rbf", "poly" and "sigmoid" kernels. "neighbors" takes a width from
        the distances between nearby rows. "scale" is 1 / (n_features · variance of X), and "auto"
        is 1 / n_features. For "rbf" it may be one number per feature.
    coef0 : float, default=0.0
        The constant term of the "poly" and "sigmoid" kernels.
    n_neighbors : int, default=8
        The number of segments from each row that are tested in one pass.
    min_cluster_size : int, default=5
        A contour around fewer rows than this is not a cluster.
    min_similarity : float, default=0.1
        The normalised kernel value from which a row counts as close to a cluster's member. With 0,
        every row that has some similarity gets a cluster.
    tol : float, default=1e-3
        The maximal KKT violation that the `SVDD` accepts.
    cache_size : float, default=1000
        The working memory of the `SVDD`, in MB.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Each training row's cluster, numbered from the largest down, or −1.
    n_clusters_ : int
        The number of clusters.
    svdd_ : SVDD
        The fitted ball, which has the support vectors and tells which rows are inside.
    kernel_ : Kernel
        The kernel, with gamma resolved to its value.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had column names that are all strings.

    References
    ----------
    - Ben-Hur, Horn, Siegelmann and Vapnik (2001). Support vector clustering. Journal of Machine
      Learning Research 2, 125-137.

    Examples
    --------
    >>> X = np.r_[np.linspace(0, 1, 30), np.linspace(3, 4, 20)][:, None]
    >>> SupportVectorClustering().fit(X).predict([[0.5], [3.5], [9]]).tolist()
    [0, 1, -1]
    """

    nu: float = 0.1
    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "neighbors"
    coef0: float = 0.0
    n_neighbors: int = 8
    min_cluster_size: int = 5
    min_similarity: float = 0.1
    tol: float = 1e-3
    cache_size: float = CACHE_SIZE

    @inputs.fit_method
    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the rows X.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : None, default=None
            It is ignored, and is accepted for scikit-learn's interface.

        Returns
        -------
        self : object
            The fitted estimator.
        """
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
        """Give each row the cluster of the nearest member of any cluster.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows to evaluate.

        Returns
        -------
        labels : ndarray of shape (n_queries,)
            Each row's cluster, or −1 if the nearest member is not close.
        """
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
            return _local_gamma(X - bulk_origin(X, even_sample(weights)))
        return super()._gamma(X, weights)


def _local_gamma(X: np.ndarray) -> float:
    """A kernel that is wide enough to bridge the gaps within most neighbourhoods, and no wider."""
    rows = np.unique(X, axis=0)
    reach = np.ptp(X, axis=0).max() / 10 or 1  # for a few points that are repeated
    if len(rows) > 1 and len(rows) >= min(len(X), _DISTINCT):
        found = _neighbourhood(rows, "auto")
        if found < _RESOLVED * abs(rows).max():
            # A tree subtracts the rows themselves, which is slower on many features.
            found = _neighbourhood(rows, "ball_tree")
        reach = found or reach
    return float(0.6 / reach**2)


def _neighbourhood(rows: np.ndarray, algorithm: str) -> float:
    """The distance within which nine rows in ten have about √rows / 2 others."""
    size = min(len(rows), 2 + int(np.sqrt(len(rows)) / 2))
    finder = NearestNeighbors(n_neighbors=size, algorithm=algorithm).fit(rows)
    return np.quantile(finder.kneighbors(rows)[0][:, -1], 0.9)
