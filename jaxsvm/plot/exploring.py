"""The numbers behind `explore`: its data, and each fit with its validation loss and gradient."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.datasets import make_moons

from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.search import tunable
from jaxsvm.estimators.search.scoring import Scoring
from jaxsvm.estimators.svc import SVC
from jaxsvm.kernels.matrix import dense
from jaxsvm.runtime.workers import one_blas_thread

_FOLDS = 3
_TOLERANCE = 1e-6  # The usual one would leave noise in the digits of the loss that are shown.
_PATIENCE = 2.0  # The seconds after which a fit stops, so that no move blocks the notebook.


def explore(X: Any = None, y: Any = None) -> Any:
    """Make a notebook widget in which to choose an `SVC`'s kernel, C and gamma, and add points.

    It shows the picture of `boundary`, and the cross-validated loss with its gradient in log C and
    log gamma. It needs anywidget and matplotlib, which the `notebooks` extra installs.

    Parameters
    ----------
    X : array-like of shape (n_samples, 2), default=None
        The points to start from. Without X and y, they are 60 points on two noisy half-moons.
    y : array-like of shape (n_samples,), default=None
        Their labels. There must be two classes or more, each with two points or more.

    Returns
    -------
    explorer : ipywidgets.VBox
        The widget. Its `model` is the fitted `SVC` that it shows, and its `data` is the pair of
        X and y with the added points.

    Examples
    --------
    >>> explore().model.kernel
    'rbf'
    """
    try:
        from jaxsvm.plot.widget import Explorer
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"plot.explore needs {error.name}. Run `pip install anywidget matplotlib`, and then "
            "reload the notebook's page."
        ) from error
    if (X is None) != (y is None):
        raise ValueError("Give both X and y, or neither for a small default set.")
    if X is None:
        X, y = make_moons(60, noise=0.25, random_state=0)
    return Explorer(Points.checked(X, y))


class Points(NamedTuple):
    """Labelled points in the plane, and the names of the two columns if they came with any."""

    X: np.ndarray
    y: np.ndarray
    columns: list[Any] | None

    @classmethod
    def checked(cls, X: Any, y: Any) -> Self:
        rows, y = inputs.training_data(SVC(), X, y)
        if rows.shape[1] != 2:
            raise ValueError(
                f"X must have 2 columns, got {rows.shape[1]}. Choose two features, or explore "
                "PCA(n_components=2).fit_transform(X)."
            )
        classes, counts = np.unique(y, return_counts=True)
        if len(classes) < 2:
            raise ValueError(f"y must have 2 classes or more, got only {classes[0]}.")
        if counts.min() < 2:
            raise ValueError(
                f"To be cross-validated, each class needs 2 points or more, and class "
                f"{classes[counts.argmin()]} has 1."
            )
        return cls(dense(rows).copy(), y.copy(), [*X.columns] if hasattr(X, "columns") else None)

    @property
    def data(self) -> tuple[Any, np.ndarray]:
        """X and y, with X as a data frame if it was given as one."""
        return self.X if self.columns is None else pd.DataFrame(self.X, None, self.columns), self.y

    @property
    def folds(self) -> np.ndarray:
        """Deal each class's points to the folds in turn, so that a new point moves no other."""
        return pd.Series(self.y).groupby(self.y).cumcount().to_numpy() % _FOLDS

    def plus(self, point: np.ndarray, label: Any) -> Self:
        return self._replace(X=np.vstack([self.X, point]), y=np.append(self.y, label))

    def first(self, n: int) -> Self:
        return self._replace(X=self.X[:n], y=self.y[:n])


class Visit(NamedTuple):
    """A model that is fitted on all points, and its loss on held-out ones."""

    points: Points
    model: SVC
    loss: float
    gradient: np.ndarray  # In log C and log gamma.
    converged: bool


def visit(points: Points, kernel: str, C: float, gamma: float) -> Visit:
    """Fit the model and its folds. The loss is the one that `GradientSearchCV` descends."""
    model = SVC(kernel=kernel, C=C, gamma=gamma, coef0=1.0, tol=_TOLERANCE, max_time=_PATIENCE)
    (X, y, _), folds, ones = points, points.folds, np.ones(len(points.y))
    scoring = Scoring(None, True, model, np.unique(y))
    loss, gradient = 0.0, np.zeros(2)
    with outcome.silence(), one_blas_thread():
        converged = model.fit(*points.data).converged_
        for held in (folds == k for k in np.unique(folds)):
            fit = tunable.KernelFit(clone(model), tunable.Data(X[~held], y[~held], ones[~held]))
            found = scoring.loss(model, tunable.values_of(fit.model, X[held]), y[held], ones[held])
            by_name, by_gram = fit.gradient(X[held], found.by_values)
            by_gamma = 0 if kernel == "linear" else fit.in_kernel(X[held], by_gram)["gamma"]
            loss += held.mean() * found.value
            gradient += held.mean() * np.array([C * by_name["C"], gamma * by_gamma])
            converged &= fit.model.converged_
    return Visit(points, model, loss, gradient, bool(converged))
