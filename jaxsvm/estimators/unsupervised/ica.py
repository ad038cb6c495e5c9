"""`KernelICA`: the independent sources of a linear mixture."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.method import KernelEstimator
from jaxsvm.kernels.rows import cast
from jaxsvm.machines.padding import padded_length, resized
from jaxsvm.runtime.settings import own_settings
from jaxsvm.unsupervised.ica import Signals, unmixing

_MOST_FEATURES = 1024  # The limit on components times rank. A step's time grows with its cube.
_NULL = 1e-7  # A spread that is this share of a column's usual deviation is only rounding.


@dataclass(eq=False, repr=False)
class KernelICA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, KernelEstimator):
    """Kernel independent component analysis: find the sources s of a linear mixture x = A s.

    The fit whitens the rows, and rotates them until no functions of two components correlate. It
    minimises Bach and Jordan's kernel generalised variance. That assumes no shape for the sources,
    so it also separates skewed and bimodal ones.

    Parameters
    ----------
    n_components : int, default=None
        The number of sources. The default is the rank of the centred rows.
    kernel : str or Kernel, default="rbf"
        One of "rbf", "linear", "poly" and "sigmoid", or a `Kernel`, which overrides `gamma`,
        `degree` and `coef0`. It is applied to one component, of variance 1, at a time.
    $degree
    gamma : str or float, default="scale"
        The coefficient of the "rbf", "poly" and "sigmoid" kernels. On one component of variance 1,
        both "scale" and "auto" are 1.
    $coef0
    alpha : float, default=2e-3
        The ridge on the covariance of the kernel's features.
    max_rank : int, default=16
        The rank of each component's Gram matrix. Its product with `n_components` may be at most
        1,024.
    n_init : int, default=1
        The number of starts, of which the best result is kept.
    max_iter : int, default=500
        The limit on the steps from each start.
    tol : float, default=1e-4
        The descent ends once a step turns by no more than this angle, in radians.
    random_state : int or RandomState instance, default=None
        The seed of the starts.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The unmixing matrix, which maps centred rows to their sources.
    mixing_ : ndarray of shape (n_features, n_components)
        The mixing matrix A, which is the pseudo-inverse of `components_`.
    mean_ : ndarray of shape (n_features,)
        The mean of the training rows.
    whitening_ : ndarray of shape (n_components, n_features)
        The matrix that whitens the centred rows.
    contrast_ : float
        The dependence that is left between the sources, which is 0 for none.
    n_iter_ : int
        The number of steps of the best run.
    $n_features_in_ $feature_names_in_

    References
    ----------
    - Bach and Jordan (2002). Kernel independent component analysis. Journal of Machine Learning
      Research 3, 1-48.

    Examples
    --------
    >>> sources = np.random.default_rng(0).exponential(size=(200, 2))
    >>> found = KernelICA(random_state=0).fit_transform(sources @ [[1, 2], [1, -1]])
    >>> bool(abs(np.corrcoef(found.T, sources.T)[:2, 2:]).max(1).min() > 0.99)
    True
    """

    n_components: int | None = None
    _: KW_ONLY
    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    alpha: float = 2e-3
    max_rank: int = 16
    n_init: int = 1
    max_iter: int = 500
    tol: float = 1e-4
    random_state: Any = None

    @inputs.fit_method
    @own_settings()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the sources of the rows X.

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
                "KernelICA differentiates a kernel on numbers. Give a name or a Kernel."
            )
        rows = inputs.dense(inputs.training_data(self, X, np.ones(inputs.shape_of(X)[:1]))[0])
        rank = inputs.count("max_rank", self.max_rank)
        limit = inputs.count("max_iter", self.max_iter)
        white = self._whitened(rows, inputs.rounding(X))
        n, m = white.shape
        if m * rank > _MOST_FEATURES:
            raise ValueError(
                f"n_components={m} times max_rank={rank} is past the limit of {_MOST_FEATURES:,}. "
                "Lower either."
            )
        kernel = cast(self._make_kernel(np.array([[-1.0], [1.0]]), np.ones(2)), np.float64)
        size, alpha = padded_length(n), inputs.number("alpha", self.alpha)
        signals = Signals(resized(white, size, 0, None), np.arange(size) < n, kernel, alpha)
        shape = inputs.count("n_init", self.n_init), m, m
        starts = np.linalg.qr(check_random_state(self.random_state).normal(size=shape))[0]
        found = unmixing(signals, starts, rank, inputs.number("tol", self.tol), limit)
        outcome.raise_unless_finite(found.contrast)
        if found.turn > self.tol:
            outcome.warn(
                f"The last step turned by {found.turn:.2g} at max_iter={limit}. Raise it or tol."
            )
        self.components_ = found.matrix.T @ self.whitening_
        self.mixing_, self._n_features_out = np.linalg.pinv(self.components_), m
        self.contrast_, self.n_iter_ = found.contrast, found.steps
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Recover the sources of each row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The mixed rows.

        Returns
        -------
        sources : ndarray of shape (n_queries, n_components)
            The sources. On the training rows, each has a variance of 1.
        """
        return (inputs.dense(inputs.new_rows(self, X)) - self.mean_) @ self.components_.T

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Mix sources back into rows.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_components)
            The sources.

        Returns
        -------
        rows : ndarray of shape (n_queries, n_features)
            The rows that these sources mix to.
        """
        check_is_fitted(self)
        return check_array(X, dtype=np.float64) @ self.mixing_.T + self.mean_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = False
        return tags

    def _whitened(self, X: np.ndarray, rounding: float) -> np.ndarray:
        self.mean_ = X.mean(0)
        _, spreads, axes = np.linalg.svd((X - self.mean_) / np.sqrt(len(X)), full_matrices=False)
        rank = min(_rank(X, rounding), int((spreads > np.finfo(float).eps * spreads[0]).sum()))
        m = rank if self.n_components is None else inputs.count("n_components", self.n_components)
        if not 0 < m <= rank:
            raise ValueError(
                f"n_components={m} must be between 1 and the rank of the centred rows, which is "
                f"{rank} for n_samples={len(X)} and n_features={X.shape[1]}."
            )
        self.whitening_ = axes[:m] / spreads[:m, None]
        return (X - self.mean_) @ self.whitening_.T


def _rank(X: np.ndarray, rounding: float) -> int:
    """Find the rank of the centred rows, measuring each column against its own rounding.

    Beside the largest spread, one huge entry would make all others look like rounding.
    """
    deviations = X - np.median(X, axis=0)
    noise = np.maximum(_NULL * np.quantile(abs(deviations), 0.9, axis=0), rounding * abs(X).max(0))
    scaled = (deviations - deviations.mean(0)) / np.where(noise > 0, noise, 1)
    return int(np.linalg.matrix_rank(scaled, tol=np.sqrt(X.size)))
