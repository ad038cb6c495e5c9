"""`KernelCCA`: what two views of the same rows have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsvm.estimators import inputs
from jaxsvm.estimators.method import KernelEstimator
from jaxsvm.estimators.unsupervised.pca import View
from jaxsvm.kernels.base import reads_text
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.unsupervised.cca import canonical_pairs


@dataclass(eq=False, repr=False)
class KernelCCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, KernelEstimator):
    """Kernel canonical correlation analysis: max corr(f(x), g(y)) over functions f and g.

    X and y are two views of the same rows. The fit finds the pairs of functions, one in each
    kernel's feature space, that correlate the most.

    Parameters
    ----------
    n_components : int, default=2
        The number of pairs. Those past the rank of a view are 0.
    kernel : str, callable or Kernel, default="rbf"
        One of "linear", "poly", "rbf", "sigmoid" and "precomputed", a function of two matrices that
        returns their Gram matrix, or a `Kernel`. A `Kernel` overrides `gamma`, `degree` and
        `coef0`.
    kernel_y : str, callable or Kernel, default=None
        The second view's kernel. By default it is `kernel`.
    degree : int, default=3
        The degree of the "poly" kernel.
    gamma : str, float or array-like of shape (n_features,), default="scale"
        The coefficient of the "rbf", "poly" and "sigmoid" kernels. "scale" is
        1 / (n_features · variance of X), and "auto" is 1 / n_features. For "rbf" it may be one
        number per feature. Each view resolves "scale" for itself.
    coef0 : float, default=0.0
        The constant term of the "poly" and "sigmoid" kernels.
    alpha : float, default=1e-3
        The ridge, as a share of a view's variance in its kernel's feature space. Near 0, linear
        kernels give classical CCA, and rich kernels correlate anything.
    max_rank : int, default=256
        The number of principal components of each view that are used.
    cache_size : float, default=1000
        The Gram matrix is kept if it fits in this many MB, and is otherwise recomputed.

    Attributes
    ----------
    correlations_ : ndarray of shape (n_components,)
        The correlation of each pair on the training rows, where the scores have a variance of 1.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had column names that are all strings.

    References
    ----------
    - Lai and Fyfe (2000). Kernel and nonlinear canonical correlation analysis. International
      Journal of Neural Systems 10(5), 365-377.
    - Bach and Jordan (2002). Kernel independent component analysis. Journal of Machine Learning
      Research 3, 1-48.
    - Hardoon, Szedmak and Shawe-Taylor (2004). Canonical correlation analysis: an overview with
      application to learning methods. Neural Computation 16(12), 2639-2664.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 30)[:, None]
    >>> KernelCCA(1).fit(x, x**2).correlations_.round(2).tolist()
    [1.0]
    """

    _kernel_names = "kernel", "kernel_y"

    n_components: int = 2
    _: KW_ONLY
    kernel: Any = "rbf"
    kernel_y: Any = None
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    alpha: float = 1e-3
    max_rank: int = 256
    cache_size: float = CACHE_SIZE

    @inputs.fit_method
    def fit(self, X: Any, y: Any) -> Self:
        """Find the canonical pairs of two views of the same rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The first view.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The second view. A vector is one column.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        validate_data(self, X, y, skip_check_array=True)
        n_pairs = inputs.count("n_components", self.n_components)
        rank = inputs.count("max_rank", self.max_rank, minimum=n_pairs)
        alpha = inputs.number("alpha", self.alpha, strict=False)
        kernels = self.kernel, self.kernel if self.kernel_y is None else self.kernel_y
        self._views = first, second = [
            View(rank, kernel, self.degree, self.gamma, self.coef0, self.cache_size)
            for kernel in kernels
        ]
        y = self._columns(y)
        check_consistent_length(X, y)
        x_scores = first.fit(X)._training_scores()
        with _in_y():
            y_scores = second.fit(y)._training_scores()
        *weights, self.correlations_ = canonical_pairs(x_scores, y_scores, n_pairs, alpha)
        for view, own in zip(self._views, weights, strict=True):
            view._project(own)
            del view.eigenvectors_  # which are larger than all the rest
        self._n_features_out = n_pairs
        return self

    def transform(self, X: Any, y: Any = None) -> Any:
        """Compute the scores f(X), and also g(y) if y is given.

        `fit_transform` gives only f(X).

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Rows of the first view.
        y : array-like of shape (n_queries,) or (n_queries, n_targets), default=None
            Rows of the second view.

        Returns
        -------
        scores : ndarray of shape (n_queries, n_components), or a pair of them
            The scores f(X), or with y, the pair f(X), g(y).
        """
        check_is_fitted(self)
        scores = self._views[0]._scores(X)
        with _in_y():
            return scores if y is None else (scores, self._views[1]._scores(self._columns(y)))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags

    def _columns(self, y: Any) -> Any:
        y = y if hasattr(y, "shape") or isinstance(y, list | tuple) else np.asarray(y)
        vector = len(inputs.shape_of(y)) == 1 and not reads_text(self._views[1].kernel, y)
        return np.asarray(y)[:, None] if vector else y


@contextmanager
def _in_y() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"In the second view, y, which is the X of what follows: {error}"
        ) from error
