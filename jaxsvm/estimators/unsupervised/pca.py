"""`KernelPCA`, and `KernelCCA`, which correlates the principal components of two views."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import linalg, sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.utils import Tags, check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsvm.estimators import inputs
from jaxsvm.estimators.method import KernelEstimator, is_precomputed
from jaxsvm.estimators.unsupervised.base import MAX_ITER, TOL, View, seed_of
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import Kernel, Linear, Normalized, parameters
from jaxsvm.kernels.base import encodes
from jaxsvm.kernels.capture import as_captured
from jaxsvm.kernels.rows import cast
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.restoring import DroppedRows
from jaxsvm.unsupervised.base import Sums
from jaxsvm.unsupervised.components import canonical_pairs

_NEGATIVE = 1e-5  # A negative eigenvalue past this share of the largest is no rounding error.


@dataclass(eq=False, repr=False)
class KernelPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, View):
    """Kernel principal component analysis: solve K v = λ v for the centred Gram matrix K.

    The eigenvectors give the principal components in the kernel's feature space.

    Parameters
    ----------
    n_components : int, default=None
        The number of components. By default all whose eigenvalue is above 0 are kept.
    kernel : str, callable or Kernel, default="linear"
        One of "linear", "poly", "rbf", "sigmoid", "cosine" and "precomputed", a function of two
        single rows, or a `Kernel`. A `Kernel` overrides `gamma`, `degree` and `coef0`.
    gamma : str, float or array-like of shape (n_features,), default=None
        The coefficient of the "rbf", "poly" and "sigmoid" kernels, by default 1 / n_features.
        "scale" is 1 / (n_features · variance of X), and "auto" is 1 / n_features. For "rbf" it may
        be one number per feature.
    $degree
    coef0 : float, default=1
        The constant term of the "poly" and "sigmoid" kernels.
    kernel_params : dict, default=None
        Keyword arguments for a function that is given as `kernel`.
    alpha : float, default=1.0
        The strength of the ridge regression that learns `inverse_transform`.
    fit_inverse_transform : bool, default=False
        Whether to learn `inverse_transform`, by a ridge regression that holds the whole Gram
        matrix.
    eigen_solver : {"auto", "dense", "arpack", "randomized"}, default="auto"
        It is accepted as in scikit-learn, and has no effect.
    tol : float, default=0
        A few components of many rows are found by Lanczos steps, which stop once the residual over
        the largest eigenvalue is at most this. 0 stands for 1e-10.
    max_iter : int, default=None
        The limit on the Lanczos steps, which is 1,000 by default.
    iterated_power : int or "auto", default="auto"
        It is accepted as in scikit-learn, and has no effect.
    remove_zero_eig : bool, default=False
        Whether to drop the components whose eigenvalue is 0.
    random_state : int or RandomState instance, default=None
        The seed of the Lanczos steps. The result depends on it only within `tol`.
    copy_X : bool, default=True
        It is accepted as in scikit-learn, and has no effect.
    n_jobs : int, default=None
        It is accepted as in scikit-learn, and has no effect.
    cache_size : float, default=1000
        The Gram matrix is kept if it fits in this many MB, and is otherwise recomputed.

    Attributes
    ----------
    eigenvalues_ : ndarray of shape (n_components,)
        The eigenvalues of the centred Gram matrix, from the largest down.
    eigenvectors_ : ndarray of shape (n_samples, n_components)
        Their eigenvectors.
    dual_coef_ : ndarray of shape (n_samples, n_features)
        The coefficients of the inverse transform, with `fit_inverse_transform` only.
    X_transformed_fit_ : ndarray of shape (n_samples, n_components)
        The scores of the training rows, with `fit_inverse_transform` only.
    X_fit_ : ndarray or sparse matrix of shape (n_samples, n_features)
        A copy of the training rows.
    gamma_ : float or ndarray of shape (n_features,)
        The value of gamma that was used.
    $kernel_ $n_features_in_ $feature_names_in_

    References
    ----------
    - Schölkopf, Smola and Müller (1998). Nonlinear component analysis as a kernel eigenvalue
      problem. Neural Computation 10(5), 1299-1319.
    - Bakır, Weston and Schölkopf (2004). Learning to find pre-images. Advances in Neural
      Information Processing Systems 16.

    Examples
    --------
    >>> KernelPCA(1).fit([[0, 0], [3, 4], [12, 16]]).transform([[8, 32 / 3]]).round(3).tolist()
    [[5.0]]
    """

    n_components: int | None = None
    _: KW_ONLY
    kernel: Any = "linear"
    gamma: Any = None
    degree: int = 3
    coef0: float = 1
    kernel_params: dict[str, Any] | None = None
    alpha: float = 1.0
    fit_inverse_transform: bool = False
    eigen_solver: str = "auto"
    tol: float = 0
    max_iter: int | None = None
    iterated_power: int | str = "auto"
    remove_zero_eig: bool = False
    random_state: Any = None
    copy_X: bool = True
    n_jobs: int | None = None
    cache_size: float = CACHE_SIZE

    @inputs.fit_method
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the principal components of the rows X.

        Parameters
        ----------
        $X_fit $y_ignored

        Returns
        -------
        $self
        """
        inputs.choice("eigen_solver", self.eigen_solver, ("auto", "dense", "arpack", "randomized"))
        given, X = X, self._unlabelled(X)
        if self.fit_inverse_transform:
            self._check_invertible(X)
        values = super().fit(given).eigenvalues_
        if values[-1] < -_NEGATIVE * abs(values).max():
            raise ValueError(
                f"The Gram matrix has a significant negative eigenvalue, {values[-1]:.3g}, so the "
                "kernel is not positive semi-definite on these rows. Change it, or lower "
                "n_components."
            )
        kept = (values > 0) | (self.n_components is not None and not self.remove_zero_eig)
        self.eigenvalues_ = values[kept].clip(min=0)
        self.eigenvectors_ = self.eigenvectors_[:, kept]
        self._project()
        self.X_fit_, self.gamma_ = X.copy(), getattr(self.kernel_, "gamma", self.gamma)
        if self.gamma_ is None and hasattr(self, "n_features_in_"):
            self.gamma_ = 1 / self.n_features_in_
        for name in "dual_coef_", "X_transformed_fit_", "_mean":
            self.__dict__.pop(name, None)
        if self.fit_inverse_transform:
            self._fit_inverse(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Find the principal components, and project the same rows onto them.

        Parameters
        ----------
        $X_fit $y_ignored

        Returns
        -------
        scores : ndarray of shape (n_samples, n_components)
            Each row's score on each component.
        """
        return self.fit(X)._training_scores()

    def transform(self, X: Any) -> np.ndarray:
        """Project rows onto the principal components.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, in the form of the training rows. For a precomputed kernel, X has shape
            (n_queries, n_samples).

        Returns
        -------
        scores : ndarray of shape (n_queries, n_components)
            Each row's score on each component.
        """
        return self._scores(X)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Find approximate pre-images of scores.

        It needs a fit with `fit_inverse_transform=True`.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_components)
            The scores.

        Returns
        -------
        rows : ndarray of shape (n_queries, n_features)
            Rows that have about these scores.
        """
        if not hasattr(self, "dual_coef_"):
            raise NotFittedError("inverse_transform needs a fit with fit_inverse_transform=True.")
        gram = self._between_scores(check_array(X, dtype=np.float64))
        return gram @ self.dual_coef_ + getattr(self, "_mean", 0)

    @cached_property
    def X_fit_(self) -> Any:
        """The training rows. `fit` sets them, so this runs only if they have been dropped."""
        check_is_fitted(self)
        raise DroppedRows.needed_for("X_fit_")

    @cached_property
    def _sums(self) -> Sums:
        """The sums of a stored model, which `_drop_rows` has left out. `fit` sets them itself."""
        rows = inputs.dense_if_narrow(self.X_fit_)
        rows = rows if self._origin is None else rows - self._origin
        kernel = cast(as_captured(self.kernel_), np.float64)
        return Sums(kernel, rows, self._origin, self._coefficients())

    def _drop_rows(self) -> None:
        """Store numeric rows only as `X_fit_`, from which the sums can be rebuilt."""
        super()._drop_rows()
        if "X_fit_" in vars(self) and len(self.shape_fit_) > 1 and self._training_rows is None:
            self._origin = self.__dict__.pop("_sums").origin

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)

    def _settings(self) -> tuple[int, float, int]:
        seed = seed_of(0 if self.random_state is None else self.random_state)
        limit = MAX_ITER if self.max_iter is None else inputs.count("max_iter", self.max_iter)
        return seed, inputs.number("tol", self.tol, strict=False) or TOL, limit

    def _fit_inverse(self, X: np.ndarray) -> None:
        """Regress the rows on their scores, with a ridge unless the kernel is linear."""
        self.X_transformed_fit_ = scores = self._training_scores()
        alpha = inputs.number("alpha", self.alpha, strict=False)
        # The scores are centred, so a kernel that vanishes at 0 cannot give the rows' mean.
        try:
            at_zero = self._between_scores(0 * scores[:1])
        except (TypeError, ValueError) as error:
            raise ValueError(
                "fit_inverse_transform applies the kernel to the scores, and this kernel does not "
                f"take rows of {scores.shape[1]} numbers: {error}"
            ) from error
        if not np.nan_to_num(at_zero).any():
            self._mean = np.mean(X, 0)
            X = X - self._mean
        if type(self.kernel_) is Linear:
            scaled = scores / np.where(self.eigenvalues_ > 0, self.eigenvalues_, np.inf)
            self.dual_coef_ = scaled @ (scaled.T @ X)
        else:
            gram = self._between_scores(scores)
            gram.flat[:: len(gram) + 1] += alpha
            self.dual_coef_ = linalg.solve(gram, X, assume_a="pos", overwrite_a=True)

    def _check_invertible(self, X: Any) -> None:
        if is_precomputed(self.kernel) or encodes(self.kernel, X) or sparse.issparse(X):
            raise ValueError(
                "fit_inverse_transform needs dense vectors, not sparse rows, text or a precomputed "
                "kernel."
            )
        inputs.check_dense_size((len(X), len(X)), "Set fit_inverse_transform=False.")

    def _between_scores(self, scores: np.ndarray) -> np.ndarray:
        if self._training_rows is not None:
            return self._called_kernel(scores, self.X_transformed_fit_)
        kernel = _for_width(self._sums.kernel, self.X_transformed_fit_.shape[1])
        A, B = (HostRows.of(kernel, rows) for rows in (scores, self.X_transformed_fit_))
        return A.gram(B)

    def _make_kernel(self, X: Any, weights: np.ndarray) -> Kernel:
        cosine = isinstance(self.kernel, str) and self.kernel == "cosine"
        return Normalized(Linear()) if cosine else super()._make_kernel(X, weights)

    def _gamma(self, X: np.ndarray, weights: np.ndarray) -> Any:
        return 1 / X.shape[1] if self.gamma is None else super()._gamma(X, weights)

    def _called_kernel(self, A: Any, B: Any) -> np.ndarray:
        return pairwise_kernels(A, B, metric=self.kernel, **self.kernel_params or {}).astype(float)


def _for_width(kernel: Kernel, width: int) -> Kernel:
    """Suit the kernel to rows of this width, by averaging any gammas for another width."""
    for field in parameters.fields(kernel):
        if field.path.rpartition("__")[2] == "gamma" and np.size(field.value) not in (1, width):
            kernel = parameters.replace(kernel, field.path, np.asarray(np.mean(field.value)))
    return kernel


@dataclass(eq=False, repr=False)
class KernelCCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, KernelEstimator):
    """Kernel canonical correlation analysis: max corr(f(x), g(y)) over functions f and g.

    X and y are two views of the same rows. The fit finds the pairs of functions, one in each
    kernel's feature space, that correlate the most.

    Parameters
    ----------
    n_components : int, default=2
        The number of pairs. Those past the rank of a view are 0.
    $kernel
    kernel_y : str, callable or Kernel, default=None
        The second view's kernel. By default it is `kernel`.
    $degree
    gamma : str, float or array-like of shape (n_features,), default="scale"
        The coefficient of the "rbf", "poly" and "sigmoid" kernels. "scale" is
        1 / (n_features · variance of X), and "auto" is 1 / n_features. For "rbf" it may be one
        number per feature. Each view resolves "scale" for itself.
    $coef0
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
    $n_features_in_ $feature_names_in_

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
        $self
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
        weights, self.correlations_ = canonical_pairs(x_scores, y_scores, n_pairs, alpha)
        for view, own in zip(self._views, weights, strict=True):
            view._project(own)
            del view.eigenvectors_  # They are larger than all the rest, and no longer needed.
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
        vector = len(inputs.shape_of(y)) == 1 and not encodes(self._views[1].kernel, y)
        return np.asarray(y)[:, None] if vector else y


@contextmanager
def _in_y() -> Iterator[None]:
    """Say that an error concerns the second view."""
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"In the second view, y, which is the X of what follows: {error}"
        ) from error
