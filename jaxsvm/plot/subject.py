"""One view of a fitted model for all pictures, be it an estimator, a Pipeline or a machine."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import ClusterMixin, is_classifier, is_regressor
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.estimators.steps import Steps
from jaxsvm.kernels.base import encodes
from jaxsvm.kernels.matrix import dense
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.machines.ensembles import Multiclass
from jaxsvm.machines.expansion import on_host
from jaxsvm.machines.machine import Machine, Outcome
from jaxsvm.machines.pairs import least_values
from jaxsvm.machines.quantile import QuantileRegressor, Quantiles
from jaxsvm.machines.restoring import SupportMachine
from jaxsvm.machines.stack import Stack
from jaxsvm.machines.svc import Classifier
from jaxsvm.machines.svr import Regressor
from jaxsvm.plot.style import Axes, literal
from jaxsvm.runtime.settings import enable_x64
from jaxsvm.sgd.fit import PrimalMachine

_RESOLUTION = 300  # The grid's points along each feature.
_PADDING = 0.08  # The space around the rows, as a share of their range.


class Model:
    """A model to draw.

    `last` is the SVM itself, taken out of any search or Pipeline, and `machine` is its dual
    solution. `functional` says that the model is the result of a `fit_*` function.
    """

    def __init__(self, given: Any) -> None:
        self.functional = isinstance(given, Outcome | PrimalMachine)
        if not self.functional:
            check_is_fitted(given)
        elif stacked_axes(given):
            raise ValueError(
                "This is a stack of machines. Draw them with plot.overlay, or take one with "
                "jax.tree.map(lambda leaf: leaf[0], machines)."
            )
        elif isinstance(given, Outcome):
            given._raise_if_failed()
        if getattr(given, "refit", True) is False:
            raise ValueError("With refit=False the search has no best_estimator_ to draw.")
        self.steps = Steps(getattr(given, "best_estimator_", given))
        # The margins of an SVM on transformed targets are not in the units of the picture.
        self.last = last = [*self.steps.of_targets, self.steps.last][0]
        self.clusters, self.ball = isinstance(last, ClusterMixin), getattr(last, "svdd_", None)
        fitted = getattr(self.ball or last, "machine_", None)
        self.machine: Any = last if isinstance(last, Outcome) else fitted
        if isinstance(last, PrimalMachine):
            self.regresses, self.classifies = last.regression, not last.regression
        elif self.functional:
            self.regresses = isinstance(last, Regressor | QuantileRegressor | Quantiles)
            self.classifies = isinstance(last, Classifier | Multiclass)
        else:
            self.regresses, self.classifies = is_regressor(last), is_classifier(last)

    def precision(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.functional else enable_x64(True)


def stacked_axes(machine: Any) -> tuple[int, ...]:
    """Return the shape of the axes that `vmap` has stacked."""
    return np.shape(machine.steps)


class Subject(Model):
    """A model to draw, with rows of one or two features and a grid that covers them.

    `ticks` chooses another grid, by a row of coordinates for each feature.
    """

    def __init__(self, given: Any, X: Any, y: Any, ticks: np.ndarray | None = None) -> None:
        super().__init__(given)
        if isinstance(given, PrimalMachine) and given.diverged:
            raise ValueError("This machine's training diverged. plot.convergence shows how.")
        if encodes(getattr(self.last, "kernel", None)) or not hasattr(self.last, "predict"):
            raise ValueError(
                "A picture needs a model that predicts from numbers. For text or components, draw "
                "a model that is fitted on KernelPCA(n_components=2).fit_transform(X)."
            )
        finite = "allow-nan" if self.steps.transforms else True
        rows = check_array(X, accept_sparse=True, ensure_all_finite=finite)
        if rows.shape[1] > 2:
            raise ValueError(
                f"A picture can show 1 or 2 features, and X has {rows.shape[1]}. Fit a model on "
                "two of them, or on PCA(n_components=2).fit_transform(X), and draw that."
            )
        self.X, self._given = dense(rows).astype(float), X
        self.y = None if y is None else column_or_1d(y)
        check_consistent_length(self.X, self.y)
        self.ticks = self._covering_ticks() if ticks is None else ticks
        self.grid = np.stack(np.meshgrid(*self.ticks), -1)
        self.predicted = self._predictions()

    @property
    def flat(self) -> bool:
        """Whether there is one feature, so that the other axis is free to show f."""
        return len(self.ticks) == 1

    def label(self, ax: Axes, upright: str) -> None:
        """Label the axes. `upright` names the vertical one if there is no second feature."""
        columns = getattr(self._given, "columns", None)
        plain = ["$x$"] if self.flat else ["$x_1$", "$x_2$"]
        names = [*(plain if columns is None else map(literal, columns)), upright]
        ax.set(xlabel=names[0], ylabel=names[1], xlim=self.ticks[0, [0, -1]])

    def call(self, method: str, points: np.ndarray) -> np.ndarray:
        """Call the model's method on points whose last axis is over the features."""
        return _shaped(getattr(self.steps.whole, method)(self._rows(points)), points)

    @cached_property
    def scores(self) -> np.ndarray | None:
        """The decision function on the grid. A clustering has that of its ball, or None."""
        if self.ball is None:
            return None if self.clusters else self.call("decision_function", self.grid)
        rows = dense(check_array(self.steps.transform(self._rows(self.grid)), accept_sparse=True))
        return _shaped(self.ball._values(rows), self.grid)

    def borders(self) -> list[np.ndarray]:
        """List fields on the grid that change their sign where the prediction changes."""
        if self.scores is None or self.scores.ndim == self.grid.ndim:
            return [(self.predicted == name) - 0.5 for name in np.unique(self.predicted)]
        return [self.scores]

    def raw_scores(self, points: np.ndarray) -> np.ndarray:
        """Compute a classifier's f, or one f for each class, without votes or calibration."""
        if not isinstance(self.last, DualEstimator):
            return self.call("decision_function", points)
        values = self._values(points)
        scores = values if values.ndim == 1 else least_values(values, self.last._model.present)
        return _shaped(scores, points)

    def support(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the support vectors, a mask of the bounded ones, and their indices.

        All three are empty if the support vectors cannot be placed in the picture.
        """
        nothing = self.X[:0], np.zeros(0, bool), np.zeros(0, int)
        if not isinstance(self.machine, Machine | Stack | SupportMachine):
            return nothing
        machine: Any = self.machine
        if not (self.functional or isinstance(machine, SupportMachine)):
            machine = on_host(machine)
        index, bounded = np.flatnonzero(machine.support), np.atleast_2d(machine.bounded).sum(0) > 0
        vectors = self._support_vectors(index)
        if vectors is not None and not self.steps.transforms:
            return vectors, bounded[index], index
        # The machine knows its rows only as the earlier steps left them, so X must be those rows.
        if len(bounded) != len(self.X):
            return nothing
        seen = dense(self.steps.transform(self._given))[index]
        same = vectors is None or np.allclose(seen, vectors, atol=1e-6, rtol=1e-4)
        return (self.X[index], bounded[index], index) if same else nothing

    def _values(self, points: np.ndarray) -> Any:
        return self.last._values(self.last._new_rows(self.steps.transform(self._rows(points))))

    def _predictions(self) -> np.ndarray:
        return self.call("predict", self.grid)

    def _covering_ticks(self) -> np.ndarray:
        low, high = np.nanmin(self.X, 0), np.nanmax(self.X, 0)
        padding = np.where(high > low, _PADDING * (high - low), 1)
        # An earlier step may take a logarithm or a root.
        least = np.where(self.steps.transforms & (low >= 0), low / 2, -np.inf)
        return np.linspace(np.maximum(low - padding, least), high + padding, _RESOLUTION).T

    def _support_vectors(self, index: np.ndarray) -> np.ndarray | None:
        rows, origin = self.machine.rows, self.machine.origin
        if holds_precomputed(self.machine.kernel) or isinstance(rows, SparseRows):
            return None
        if isinstance(self.machine, SupportMachine):
            index = self.machine.index.argsort()
        return np.asarray(rows)[index] + (0 if origin is None else np.asarray(origin))

    def _rows(self, points: np.ndarray) -> Any:
        """Flatten points to rows, in a data frame if that is what the model was given."""
        rows = points.reshape(-1, points.shape[-1])
        if self.functional or not hasattr(self._given, "columns"):
            return rows
        return type(self._given)(dict(zip(self._given.columns, rows.T, strict=True)))


class Sketch(Subject):
    """An `SVC` to draw quickly on a coarse grid, where its functions are computed only once."""

    def borders(self) -> list[np.ndarray]:
        """Scale each class's field by its score, so that the contours do not show the grid."""
        scores = self.raw_scores(self.grid)
        if scores.ndim == 2:
            return [scores]
        inside = self.predicted[..., None] == self.last.classes_
        return [*np.moveaxis(np.where(inside, 1, -1) * abs(scores), -1, 0)]

    @cached_property
    def _on_grid(self) -> np.ndarray:
        return super()._values(self.grid)

    def _values(self, points: np.ndarray) -> np.ndarray:
        return self._on_grid if points is self.grid else super()._values(points)

    def _predictions(self) -> np.ndarray:
        return _shaped(self.last._labels(self._on_grid), self.grid)


def _shaped(values: Any, points: np.ndarray) -> np.ndarray:
    return np.asarray(values).reshape(*points.shape[:-1], *np.shape(values)[1:])
