"""`SupportVectorClustering` and `KernelKMeans`: the estimators that cluster."""

from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.neighbors import NearestNeighbors
from sklearn.utils import check_array

from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.method import KernelMethod, is_precomputed
from jaxsvm.estimators.outliers import SVDD
from jaxsvm.estimators.unsupervised.base import SummingEstimator, seed_of
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels.base import has_encode
from jaxsvm.kernels.encoded import objects
from jaxsvm.kernels.matrix import Matrix, dense
from jaxsvm.kernels.rows import bulk_origin, even_sample
from jaxsvm.machines import expansion
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.unsupervised import clusters
from jaxsvm.unsupervised.base import GramMatrix, Sums
from jaxsvm.unsupervised.clusters import Partition, from_centres, k_means, plus_plus

_DISTINCT = 16  # With fewer distinct rows, neighbours say nothing of the density.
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
    $degree
    gamma : str, float or array-like of shape (n_features,), default="neighbors"
        The coefficient of the "rbf", "poly" and "sigmoid" kernels. "neighbors" takes a width from
        the distances between nearby rows. "scale" is 1 / (n_features · variance of X), and "auto"
        is 1 / n_features. For "rbf" it may be one number per feature.
    $coef0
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
    $kernel_ $n_features_in_ $feature_names_in_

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
        $y_ignored

        Returns
        -------
        $self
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
        ball, inside = self.svdd_.fit(X)._model, self.svdd_.predict(X) > 0
        if hasattr(self, "feature_names_in_"):
            self.svdd_.feature_names_in_ = self.feature_names_in_
        roots = clusters.groups(ball, X, inside, neighbors)
        sizes = np.bincount(roots, inside, n)
        self.n_clusters_ = int((sizes >= least).sum())
        ranks = np.argsort(-sizes, kind="stable").argsort()[roots]
        self._members = np.where(ranks < self.n_clusters_, ranks, -1)
        self._member_rows = expansion.like_own_rows(ball.expansion, X[self._members >= 0])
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
        ball, members = self.svdd_._model.expansion, np.flatnonzero(self._members >= 0)
        if not len(members):
            return np.full(X.shape[0], -1)
        old = HostRows.of(ball.kernel, self._member_rows)
        cosines, index = clusters.nearest(expansion.new_rows(ball, X), old, 1)
        close = (cosines >= self._least_cosine) & (cosines > 0)
        return np.where(close, self._members[members[index]], -1)[:, 0]

    def _gamma(self, X: np.ndarray, weights: np.ndarray) -> Any:
        if isinstance(self.gamma, str) and self.gamma == "neighbors":
            return _local_gamma(X - bulk_origin(X, even_sample(weights)))
        return super()._gamma(X, weights)


def _local_gamma(X: np.ndarray) -> float:
    """Choose a gamma that just bridges the gaps within most neighbourhoods."""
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
    """Find the distance within which nine rows in ten have about √rows / 2 others."""
    size = min(len(rows), 2 + int(np.sqrt(len(rows)) / 2))
    finder = NearestNeighbors(n_neighbors=size, algorithm=algorithm).fit(rows)
    return np.quantile(finder.kneighbors(rows)[0][:, -1], 0.9)


@dataclass(eq=False, repr=False)
class KernelKMeans(ClusterMixin, SummingEstimator):
    """Kernel k-means: min Σ weight · ‖φ(x) − the mean of its cluster‖², by Lloyd's algorithm.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    $kernel $degree $gamma $coef0
    init : "k-means++" or array-like, default="k-means++"
        "k-means++" draws the starts. An array is one start, with either a row for each cluster or a
        label for each training row.
    n_init : int, default=10
        The number of k-means++ starts, of which the best result is kept.
    max_iter : int, default=300
        The limit on the steps, which otherwise go on until no label changes.
    random_state : int or RandomState instance, default=None
        The seed of the starts.
    cache_size : float, default=1000
        The Gram matrix is kept if it fits in this many MB, and is otherwise recomputed.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Each training row's cluster.
    inertia_ : float
        The weighted sum of squared distances that was minimised.
    n_iter_ : int
        The number of steps of the best run.
    $kernel_ $n_features_in_ $feature_names_in_

    References
    ----------
    - Schölkopf, Smola and Müller (1998). Nonlinear component analysis as a kernel eigenvalue
      problem. Neural Computation 10(5), 1299-1319.
    - Dhillon, Guan and Kulis (2004). Kernel k-means, spectral clustering and normalized cuts. ACM
      SIGKDD Conference on Knowledge Discovery and Data Mining, 551-556.
    - Arthur and Vassilvitskii (2007). k-means++: the advantages of careful seeding. ACM-SIAM
      Symposium on Discrete Algorithms, 1027-1035.

    Examples
    --------
    >>> model = KernelKMeans(2, kernel="linear", init=[[0], [3]]).fit([[0], [2], [7], [9]])
    >>> model.predict([[4], [5]]).tolist(), round(model.inertia_, 6)
    ([0, 1], 4.0)
    """

    n_clusters: int = 8
    _: KW_ONLY
    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    init: Any = "k-means++"
    n_init: int = 10
    max_iter: int = 300
    random_state: Any = None
    cache_size: float = CACHE_SIZE

    @inputs.fit_method
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows X.

        Parameters
        ----------
        $X_fit $y_ignored $sample_weight

        Returns
        -------
        $self
        """
        X = self._unlabelled(X)
        n, k = inputs.shape_of(X)[0], inputs.count("n_clusters", self.n_clusters)
        weights = inputs.row_weights(sample_weight, n)
        limit = inputs.count("max_iter", self.max_iter)
        if n < k:
            raise ValueError(f"n_samples={n} should be >= n_clusters={k}.")
        sums, gram = self._begin(X, weights)
        found = k_means(gram, weights, self._starts(sums, gram, weights, k), limit)
        self.inertia_, self.n_iter_ = float(found.distances @ weights), found.steps
        outcome.raise_unless_finite(self.inertia_)
        self._sums, self._norms = replace(sums, dual_coef=found.centres), found.norms
        self.labels_ = found.labels
        if self.n_iter_ >= limit:
            outcome.warn(
                f"k-means stopped at max_iter={limit}, so labels may still move. Raise it."
            )
        elif (filled := np.isfinite(found.norms).sum()) < k:
            outcome.warn(f"The rows are too alike for n_clusters={k}: only {filled} were found.")
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Find the cluster whose mean is nearest to each row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, in the form of the training rows. For a precomputed kernel, X has shape
            (n_queries, n_samples).

        Returns
        -------
        labels : ndarray of shape (n_queries,)
            Each row's cluster.
        """
        rows = self._new_rows(X)
        return (self._norms - 2 * self._sums.at(rows)).argmin(1).astype("i4")

    def _starts(self, sums: Sums, gram: GramMatrix, weights: np.ndarray, k: int) -> list[Partition]:
        if isinstance(self.init, str):
            inputs.choice("init", self.init, ("k-means++",))
            random = np.random.default_rng(seed_of(self.random_state))
            return plus_plus(gram, weights, random, inputs.count("n_init", self.n_init), k)
        n, encoded = self.shape_fit_[0], len(self.shape_fit_) == 1 and has_encode(self.kernel_)
        are_rows = encoded and not isinstance(next(iter(self.init), 0), Integral)
        given = objects(self.kernel_, self.init) if are_rows else np.asarray(dense(self.init))
        if given.shape == (n,) and given.dtype.kind in "iu" and np.isin(given, range(k)).all():
            return [Partition(given.astype(int), np.zeros(n), np.zeros(k))]
        if given.shape != (k, *self.shape_fit_[1:]) or is_precomputed(self.kernel_):
            raise ValueError(
                f"init must be 'k-means++', {n} labels from 0 to {k - 1}, or {k} rows like those "
                f"of X if the kernel is not precomputed or a function, got shape {given.shape}."
            )
        rows = self._new_rows(given) if encoded else check_array(given, dtype=float, allow_nd=True)
        return [from_centres(gram, expansion.new_rows(sums, rows))]
