"""`KernelKMeans`: k-means in a kernel's space."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils import check_array

from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.method import is_precomputed
from jaxsvm.estimators.unsupervised.base import SummingEstimator, seed_of
from jaxsvm.kernels.base import has_encode
from jaxsvm.kernels.matrix import dense
from jaxsvm.kernels.text import texts
from jaxsvm.machines import expansion
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.unsupervised.base import GramMatrix, Sums
from jaxsvm.unsupervised.kmeans import Partition, from_centres, k_means, plus_plus


@dataclass(eq=False, repr=False)
class KernelKMeans(ClusterMixin, SummingEstimator):
    """Kernel k-means: min Σ weight · ‖φ(x) − the mean of its cluster‖², by Lloyd's algorithm.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    kernel : str, callable or Kernel, default="rbf"
        One of "linear", "poly", "rbf", "sigmoid" and "precomputed", a function of two matrices that
        returns their Gram matrix, or a `Kernel`. A `Kernel` overrides `gamma`, `degree` and
        `coef0`.
    degree : int, default=3
        The degree of the "poly" kernel.
    gamma : str, float or array-like of shape (n_features,), default="scale"
        The coefficient of the "rbf", "poly" and "sigmoid" kernels. "scale" is
        1 / (n_features · variance of X), and "auto" is 1 / n_features. For "rbf" it may be one
        number per feature.
    coef0 : float, default=0.0
        The constant term of the "poly" and "sigmoid" kernels.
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
    kernel_ : Kernel
        The kernel, with gamma resolved to its value.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had column names that are all strings.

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
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows. For a precomputed kernel, X is their (n_samples, n_samples) Gram
            matrix. A `Kernel` may also take strings, or rows with more axes.
        y : None, default=None
            It is ignored, and is accepted for scikit-learn's interface.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row, which is 1 by default. A weight of k counts as k copies of its
            row.

        Returns
        -------
        self : object
            The fitted estimator.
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
        n, given = self.shape_fit_[0], np.asarray(dense(self.init))
        if given.shape == (n,) and given.dtype.kind in "iu" and np.isin(given, range(k)).all():
            return [Partition(given.astype(int), np.zeros(n), np.zeros(k))]
        text = len(self.shape_fit_) == 1 and has_encode(self.kernel_)
        given = texts(given) if text else given
        if given.shape != (k, *self.shape_fit_[1:]) or is_precomputed(self.kernel_):
            raise ValueError(
                f"init must be 'k-means++', {n} labels from 0 to {k - 1}, or {k} rows like those "
                f"of X if the kernel is not precomputed or a function, got shape {given.shape}."
            )
        rows = self._new_rows(given) if text else check_array(given, dtype=float, allow_nd=True)
        return [from_centres(gram, expansion.new_rows(sums, rows))]
