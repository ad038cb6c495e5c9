"""`PrimalSVC` and `PrimalSVR`: support vector machines trained by optax, batch by batch."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jax.sharding import Mesh
from scipy.special import log_expit, softmax
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import unique_labels

from jaxsvm.estimators import inputs, labels
from jaxsvm.estimators.linear import ScoreClassifier, ScoreRegressor
from jaxsvm.estimators.training import PrimalEstimator
from jaxsvm.sgd.scaling import Weights
from jaxsvm.sgd.stream import Data


@dataclass(eq=False, repr=False, kw_only=True)
class PrimalSVC(ScoreClassifier, PrimalEstimator):
    """A classifier that descends ½‖w‖² + C Σ weight · loss(1 − y f(x)) by mini-batch subgradients.

    The decision function is f(x) = w·φ(x) + b, where φ is an explicit feature map. With several
    classes, each is trained against the rest, all at once.

    Parameters
    ----------
    C : float, default=1.0
        The cost of violating the margin, on the same scale as in `SVC`. It must be finite.
    loss : {"hinge", "squared_hinge", "logistic"} or callable, default="hinge"
        The loss is max(0, ·), its square, or log(1 + exp(−y f)), which also gives probabilities.
        A JAX function `loss(f, y)` gives each row's loss, for y = ±1.
    kernel : str or Kernel, default="linear"
        One of "linear", "rbf", "poly" and "sigmoid", or a `Kernel`, which overrides `gamma`,
        `degree` and `coef0`. A feature map approximates any kernel but the linear one.
    $degree $gamma $coef0
    n_components : int, default=1000
        The number of features in the feature map.
    feature_map : {"nystroem", "fourier"}, default="nystroem"
        The Nyström method, or random Fourier features, which need the RBF kernel.
    optimizer : str, callable or optax.GradientTransformation, default=None
        An optax optimiser, its name, or a function that returns one. The default is Adam. The
        learning rate is chosen from the data and annealed, unless the optimiser has its own.
    batch_size : int, default=None
        The most rows in a step. The default is 256, or fewer for small data.
    max_iter : int, default=None
        The limit on the epochs of `fit`. The default is 1,000, or enough for 20,000 steps if that
        is more. With that default and the default optimiser, the exact linear solver finishes a fit
        that has not settled.
    tol : float, "auto" or None, default="auto"
        `fit` stops once doubling the epochs changes the objective by less than this share. "auto"
        is 0.003, or 0.03 with a feature map, which is an approximation already. With `None`, the
        learning rate is annealed once, over `max_iter` epochs.
    class_weight : dict or "balanced", default=None
        A factor on C, by label. "balanced" gives all classes the same total weight, and works only
        with `fit`.
    n_samples : int, default=None
        The number of rows in the whole stream, for `partial_fit`. The default is the number seen so
        far.
    random_state : int or RandomState instance, default=0
        The seed that draws the feature map and shuffles the rows.
    $verbose
    mesh : jax.sharding.Mesh, default=None
        The devices of this process over which to spread each batch.

    Attributes
    ----------
    $classes_
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The weights w, for the linear kernel only. Two classes share one row.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The constant b of each decision function.
    history_ : ndarray of shape (n_iter_,)
        The objective after each epoch, summed over the classes.
    n_iter_ : int
        The number of epochs.
    steps_ : int
        The number of the optimiser's steps.
    $kernel_ $n_features_in_ $feature_names_in_

    References
    ----------
    - Shalev-Shwartz, Singer, Srebro and Cotter (2011). Pegasos: primal estimated sub-gradient
      solver for SVM. Mathematical Programming 127(1), 3-30.
    - Williams and Seeger (2001). Using the Nyström method to speed up kernel machines. Advances in
      Neural Information Processing Systems 13.
    - Rahimi and Recht (2007). Random features for large-scale kernel machines. Advances in Neural
      Information Processing Systems 20.

    Examples
    --------
    >>> PrimalSVC().fit([[0], [1], [3]], ["no", "no", "yes"]).predict([[2.5]]).tolist()
    ['yes']
    """

    _regression = False

    C: float = 1.0
    loss: Any = "hinge"
    kernel: Any = "linear"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    n_components: int = 1000
    feature_map: str = "nystroem"
    optimizer: Any = None
    batch_size: int | None = None
    max_iter: int | None = None
    tol: float | str | None = "auto"
    class_weight: dict[Any, float] | str | None = None
    n_samples: int | None = None
    random_state: Any = 0
    verbose: bool = False
    mesh: Mesh | None = None

    @inputs.fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from the start, until the objective settles.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows, or strings for a kernel on text.
        y : array-like of shape (n_samples,)
            The class labels.
        sample_weight : array-like of shape (n_samples,), default=None
            A factor on each row's loss, which is 1 by default.

        Returns
        -------
        $self
        """
        X, y = self._training_data(X, y)
        weights = inputs.row_weights(sample_weight, len(y))
        self.classes_, codes = np.unique(y, return_inverse=True)
        by_class = labels.class_weights(self.class_weight, self.classes_, codes, weights)
        self._fit(Data(X, labels.against_rest(codes, len(by_class)), weights * by_class[codes]))
        return self

    @inputs.fit_method
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Continue training with one pass over these rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows, or strings for a kernel on text.
        y : array-like of shape (n_samples,)
            The class labels.
        classes : array-like of shape (n_classes,), default=None
            All the labels in the stream. The first call must give them.
        sample_weight : array-like of shape (n_samples,), default=None
            A factor on each row's loss, which is 1 by default.

        Returns
        -------
        $self
        """
        first = not self.__sklearn_is_fitted__()
        X, y = self._training_data(X, y, reset=first)
        weights = inputs.row_weights(sample_weight, len(y), may_be_empty=True)
        codes = self._codes(y, classes, first)
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all the labels at once. For partial_fit, pass a "
                "dict, such as compute_class_weight gives for a sample."
            )
        costs = weights * labels.stated_weights(self.class_weight, self.classes_)[codes]
        self._partial_fit(Data(X, labels.against_rest(codes, len(self.classes_)), costs))
        return self

    @available_if(lambda self: self.loss == "logistic")
    def predict_proba(self, X: Any) -> np.ndarray:
        """Estimate the probability of each class. It needs `loss="logistic"`.

        Parameters
        ----------
        $X_new

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes)
            The sigmoid of each class's f(x), scaled so that they add up to 1.
        """
        values = self.decision_function(X)
        return softmax(log_expit(np.c_[-values, values] if values.ndim == 1 else values), axis=1)

    @property
    def coef_(self) -> np.ndarray:
        """The weights w in f(x) = w·x + b, with a row for each output, for the linear kernel."""
        return self._coef()

    def _codes(self, y: np.ndarray, classes: Any, first: bool) -> np.ndarray:
        if first:
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            self.classes_ = unique_labels(classes)
            if len(self.classes_) < 2:
                raise ValueError(f"A classifier needs 2 classes, got {len(self.classes_)} class.")
        elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
            raise ValueError(f"classes={classes!r} differs from the earlier {self.classes_!r}.")
        unknown = ~np.isin(y, self.classes_)
        if unknown.any():
            raise ValueError(f"y holds {y[unknown][0]!r}, which is not in classes {self.classes_}.")
        return np.searchsorted(self.classes_, y)

    def _finish(self, history: Any) -> None:
        super()._finish(history)
        self.intercept_ = self._weights().intercept

    def _weights(self) -> Weights:
        (coef, intercept), seen = self._state.weights, self._survey.highest > 0
        if len(self.classes_) > 2 and not seen.all():
            coef, intercept = labels.with_absent(coef.T, intercept, seen)
            return Weights(coef.T, intercept)
        return self._state.weights


@dataclass(eq=False, repr=False, kw_only=True)
class PrimalSVR(ScoreRegressor, PrimalEstimator):
    """A regressor that descends ½‖w‖² + C Σ weight · loss(|y − f(x)| − ε) by subgradients.

    The prediction is f(x) = w·φ(x) + b, where φ is an explicit feature map. Each step uses a
    mini-batch of rows.

    Parameters
    ----------
    C : float, default=1.0
        The cost of a target outside the tube. It must be finite.
    epsilon : float, default=0.1
        The half-width of the tube in which an error costs nothing.
    loss : str or callable, default="epsilon_insensitive"
        The loss is max(0, ·), or for "squared_epsilon_insensitive" its square. A JAX function
        `loss(f, y)` gives each row's loss, and does not use `epsilon`.
    kernel : str or Kernel, default="linear"
        One of "linear", "rbf", "poly" and "sigmoid", or a `Kernel`, which overrides `gamma`,
        `degree` and `coef0`. A feature map approximates any kernel but the linear one.
    $degree $gamma $coef0
    n_components : int, default=1000
        The number of features in the feature map.
    feature_map : {"nystroem", "fourier"}, default="nystroem"
        The Nyström method, or random Fourier features, which need the RBF kernel.
    optimizer : str, callable or optax.GradientTransformation, default=None
        An optax optimiser, its name, or a function that returns one. The default is Adam. The
        learning rate is chosen from the data and annealed, unless the optimiser has its own.
    batch_size : int, default=None
        The most rows in a step. The default is 256, or fewer for small data.
    max_iter : int, default=None
        The limit on the epochs of `fit`. The default is 1,000, or enough for 20,000 steps if that
        is more. With that default and the default optimiser, the exact linear solver finishes a fit
        that has not settled.
    tol : float, "auto" or None, default="auto"
        `fit` stops once doubling the epochs changes the objective by less than this share. "auto"
        is 0.003, or 0.03 with a feature map, which is an approximation already. With `None`, the
        learning rate is annealed once, over `max_iter` epochs.
    n_samples : int, default=None
        The number of rows in the whole stream, for `partial_fit`. The default is the number seen so
        far.
    random_state : int or RandomState instance, default=0
        The seed that draws the feature map and shuffles the rows.
    $verbose
    mesh : jax.sharding.Mesh, default=None
        The devices of this process over which to spread each batch.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The weights w, for the linear kernel only.
    intercept_ : ndarray of shape (1,)
        The constant b.
    history_ : ndarray of shape (n_iter_,)
        The objective after each epoch.
    n_iter_ : int
        The number of epochs.
    steps_ : int
        The number of the optimiser's steps.
    $kernel_ $n_features_in_ $feature_names_in_

    References
    ----------
    - Drucker, Burges, Kaufman, Smola and Vapnik (1997). Support vector regression machines.
      Advances in Neural Information Processing Systems 9.
    - Shalev-Shwartz, Singer, Srebro and Cotter (2011). Pegasos: primal estimated sub-gradient
      solver for SVM. Mathematical Programming 127(1), 3-30.
    - Williams and Seeger (2001). Using the Nyström method to speed up kernel machines. Advances in
      Neural Information Processing Systems 13.
    - Rahimi and Recht (2007). Random features for large-scale kernel machines. Advances in Neural
      Information Processing Systems 20.

    Examples
    --------
    >>> model = PrimalSVR(C=10, epsilon=0).fit([[0], [1], [3]], [1, 3, 7])
    >>> model.predict([[2]]).round(1).tolist()
    [5.0]
    """

    _regression = True

    C: float = 1.0
    epsilon: float = 0.1
    loss: Any = "epsilon_insensitive"
    kernel: Any = "linear"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    n_components: int = 1000
    feature_map: str = "nystroem"
    optimizer: Any = None
    batch_size: int | None = None
    max_iter: int | None = None
    tol: float | str | None = "auto"
    n_samples: int | None = None
    random_state: Any = 0
    verbose: bool = False
    mesh: Mesh | None = None

    @inputs.fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from the start, until the objective settles.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows, or strings for a kernel on text.
        y : array-like of shape (n_samples,)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            A factor on each row's loss, which is 1 by default.

        Returns
        -------
        $self
        """
        X, y = self._training_data(X, y)
        self._fit(Data(X, y[:, None], inputs.row_weights(sample_weight, len(y))))
        return self

    @inputs.fit_method
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Continue training with one pass over these rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows, or strings for a kernel on text.
        y : array-like of shape (n_samples,)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            A factor on each row's loss, which is 1 by default.

        Returns
        -------
        $self
        """
        X, y = self._training_data(X, y, reset=not self.__sklearn_is_fitted__())
        weights = inputs.row_weights(sample_weight, len(y), may_be_empty=True)
        self._partial_fit(Data(X, y[:, None], weights))
        return self

    @property
    def coef_(self) -> np.ndarray:
        """The weights w in f(x) = w·x + b, for the linear kernel."""
        return self._coef()[0]
