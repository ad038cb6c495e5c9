"""`PrimalSVC` and `PrimalSVR`: support vector machines trained by optax, batch by batch."""

from typing import Any, Self

import numpy as np
from jax.sharding import Mesh
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import unique_labels

from jaxsvm.estimators import inputs, labels
from jaxsvm.estimators.training import PrimalEstimator
from jaxsvm.primal.chunks import Data


class PrimalSVC(ClassifierMixin, PrimalEstimator):
    """A classifier that descends ½‖w‖² + C Σ weight · loss(1 − y f(x)) by mini-batch subgradients.

    Several classes are each trained against the rest, all at once.

    Parameters:
        C: The cost of violating the margin, as in `SVC`.
        loss: "hinge" or "squared_hinge".
        kernel: "linear", or "rbf", "poly", "sigmoid" or a `Kernel`, which a feature map stands for.
        gamma: As in `SVC`, and so are `degree` and `coef0`.
        n_components: The size of the feature map.
        feature_map: "nystroem", or for the RBF kernel "fourier".
        optimizer: An optax name, a function that returns an optimiser, or an optax object. Adam by
            default. Its rate is chosen from the data and annealed, unless it has its own.
        batch_size: The most rows in a step, by default 256, or fewer for short data.
        max_iter: A limit on the epochs of `fit`, by default 1,000, or enough for 20,000 steps.
        tol: `fit` stops once twice as many epochs change the objective by less than this share.
            "auto" is 0.003, or 0.03 with a feature map, which is an approximation already. With
            `None` it anneals once, over `max_iter` epochs.
        class_weight: A factor on C by label, or for `fit`, "balanced".
        n_samples: The rows in the whole stream, for `partial_fit`. By default, those seen so far.
        random_state: Draws the feature map and shuffles the rows.
        verbose: Whether to show a progress bar.
        mesh: Devices of this process over which to spread each batch.

    Attributes:
        history_: The objective after each epoch, summed over the classes.
        n_iter_: The epochs.
        steps_: The optimiser's steps.
        kernel_: The kernel, with "scale" resolved.

    It also has scikit-learn's `classes_` and `intercept_`, and with the linear kernel `coef_`.

    Examples:
        >>> PrimalSVC().fit([[0], [1], [3]], ["no", "no", "yes"]).predict([[2.5]]).tolist()
        ['yes']
    """

    _regression = False

    def __init__(
        self,
        *,
        C: float = 1.0,
        loss: str = "hinge",
        kernel: Any = "linear",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        n_components: int = 1000,
        feature_map: str = "nystroem",
        optimizer: Any = None,
        batch_size: int | None = None,
        max_iter: int | None = None,
        tol: float | str | None = "auto",
        class_weight: dict[Any, float] | str | None = None,
        n_samples: int | None = None,
        random_state: Any = 0,
        verbose: bool = False,
        mesh: Mesh | None = None,
    ) -> None:
        self.C = C
        self.loss = loss
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.n_components = n_components
        self.feature_map = feature_map
        self.optimizer = optimizer
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.tol = tol
        self.class_weight = class_weight
        self.n_samples = n_samples
        self.random_state = random_state
        self.verbose = verbose
        self.mesh = mesh

    @inputs.fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from the start, until the objective settles."""
        X, y = self._training_data(X, y)
        weights = inputs.row_weights(sample_weight, len(y))
        self.classes_, codes = np.unique(y, return_inverse=True)
        costs = (
            weights * labels.class_weights(self.class_weight, self.classes_, codes, weights)[codes]
        )
        self._fit(Data(X, labels.against_rest(codes, len(self.classes_)), costs))
        return self

    @inputs.fit_method
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Go on training with one pass over these rows. The first call lists all the `classes`."""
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

    def decision_function(self, X: Any) -> np.ndarray:
        """f(x) for each row and class. With two classes, one value: positive for `classes_[1]`."""
        return self._scores(X)

    def predict(self, X: Any) -> np.ndarray:
        """The label of each row."""
        scores = self._scores(X)
        return labels.predicted(self.classes_, scores)

    @property
    def coef_(self) -> np.ndarray:
        """w in f(x) = w·x + b, with a row for each output, for the linear kernel."""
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
        if len(self.classes_) > 2:
            seen = self._survey.highest > 0
            self.intercept_ = np.where(seen, self.intercept_, labels.ABSENT)


class PrimalSVR(RegressorMixin, PrimalEstimator):
    """A regressor that descends ½‖w‖² + C Σ weight · loss(|y − f(x)| − ε) by subgradients.

    Parameters:
        epsilon: The half-width of the tube in which an error costs nothing.
        loss: "epsilon_insensitive" or "squared_epsilon_insensitive".

    The other parameters and the attributes are those of `PrimalSVC`.

    Examples:
        >>> model = PrimalSVR(C=10, epsilon=0).fit([[0], [1], [3]], [1, 3, 7])
        >>> model.predict([[2]]).round(1).tolist()
        [5.0]
    """

    _regression = True

    def __init__(
        self,
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
        loss: str = "epsilon_insensitive",
        kernel: Any = "linear",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        n_components: int = 1000,
        feature_map: str = "nystroem",
        optimizer: Any = None,
        batch_size: int | None = None,
        max_iter: int | None = None,
        tol: float | str | None = "auto",
        n_samples: int | None = None,
        random_state: Any = 0,
        verbose: bool = False,
        mesh: Mesh | None = None,
    ) -> None:
        self.C = C
        self.epsilon = epsilon
        self.loss = loss
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.n_components = n_components
        self.feature_map = feature_map
        self.optimizer = optimizer
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.tol = tol
        self.n_samples = n_samples
        self.random_state = random_state
        self.verbose = verbose
        self.mesh = mesh

    @inputs.fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from the start, until the objective settles."""
        X, y = self._training_data(X, y)
        self._fit(Data(X, y[:, None], inputs.row_weights(sample_weight, len(y))))
        return self

    @inputs.fit_method
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Go on training with one pass over these rows."""
        X, y = self._training_data(X, y, reset=not self.__sklearn_is_fitted__())
        weights = inputs.row_weights(sample_weight, len(y), may_be_empty=True)
        self._partial_fit(Data(X, y[:, None], weights))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """f(x) for each row."""
        return self._scores(X)

    @property
    def coef_(self) -> np.ndarray:
        """w in f(x) = w·x + b, for the linear kernel."""
        return self._coef()[0]
