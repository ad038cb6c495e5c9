"""What the kernel classifiers share: pairs of classes, their votes and their probabilities."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if

from jaxsvm.estimators import inputs, labels, outcome
from jaxsvm.estimators.dual import DualEstimator, Fitted, diagnostic
from jaxsvm.estimators.method import KernelMethod
from jaxsvm.kernels.matrix import dense
from jaxsvm.machines.calibration import Calibration, IteratedCalibration, Tile, held_out_values
from jaxsvm.machines.model import Model
from jaxsvm.machines.pairs import class_pairs, pair_columns, votes
from jaxsvm.machines.solving import Solver
from jaxsvm.machines.svc import Classifier
from jaxsvm.runtime.workers import OutOfTime

_FOLDS = 5
_SAMPLE = 2048  # The rows that calibrate the probabilities once `max_time` has passed.
_UNFINISHED = (
    "A fit that calibrates the probabilities did not converge, so they and the predictions may be "
    "off. Raise {}."
)
_OFF = False, "deprecated"  # The second is scikit-learn's default for `probability`.


def _has_probabilities(classifier: "PairClassifier") -> bool:
    """Make the methods for probabilities available only with `probability=True`."""
    if not classifier._calibrates:
        raise AttributeError("predict_proba is not available when probability=False.")
    return True


class PairClassifier(ClassifierMixin, KernelMethod):
    """A classifier that predicts from a value for each pair of classes."""

    probability: bool
    class_weight: Any
    decision_function_shape: str
    break_ties: bool

    _model: Any
    _values: Callable[..., np.ndarray]
    _calibration: Any
    _places: np.ndarray | None = None  # Where each class was listed, if read from a LIBSVM file.
    _thresholds: np.ndarray | None = None  # The logarithms of those that an `AutoSVC` has set.

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the decision values of each row.

        Parameters
        ----------
        $X_new

        Returns
        -------
        values : ndarray of shape (n_queries,), (n_queries, n_classes) or (n_queries, n_pairs)
            With two classes, f(x), which is positive for `classes_[1]`. With more, each class's
            votes plus a fraction for its confidence, or for "ovo", each pair's f(x). With
            `probability`, log-odds take the place of f(x), and log-probabilities that of the votes.
        """
        rows = self._new_rows(X)
        if len(self.classes_) > 2 and self.decision_function_shape == "ovr":
            return self._values(rows, then=self._class_scores) - self._handicaps()
        values = pair_columns(self._values(rows))
        if self._sigmoids is not None:
            pairs = self._present_pairs()
            values[:, pairs] = self._sigmoids.log_odds(values[:, pairs])
        return values if len(self.classes_) > 2 else -values[:, 0] - np.diff(self._handicaps())

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class of each row.

        Parameters
        ----------
        $X_new

        Returns
        -------
        labels : ndarray of shape (n_queries,)
            For each row, one of `classes_`.
        """
        return self._values(self._new_rows(X), then=self._labels)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Compute the logarithm of `predict_proba`. It needs `probability=True`.

        Parameters
        ----------
        $X_new

        Returns
        -------
        log_probabilities : ndarray of shape (n_queries, n_classes)
            The log-probability of each class, in the order of `classes_`.
        """
        rows = self._new_rows(X)
        if self._sigmoids is None:
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False."
            )
        return np.where(self._present(), self._values(rows, then=self._class_scores), labels.ABSENT)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Estimate the probability of each class. It needs `probability=True`.

        Parameters
        ----------
        $X_new

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes)
            The columns are in the order of `classes_`. The highest is that of `predict`'s label.
        """
        return np.exp(self.predict_log_proba(X))

    def _begin(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Forget the last fit's classes, and return each row's class and its factor on C."""
        self.classes_, self.class_weight_, costs = self._weigh(y, weights)
        self.__dict__.pop("_places", None)
        self.__dict__.pop("_thresholds", None)
        inputs.choice("decision_function_shape", self.decision_function_shape, ("ovr", "ovo"))
        inputs.choice("probability", self.probability, (True, *_OFF))
        return np.searchsorted(self.classes_, y), costs

    def _weigh(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the classes, their weights, and each row's weight times that of its class."""
        classes, codes = np.unique(y, return_inverse=True)
        by_class = labels.class_weights(self.class_weight, classes, codes, weights)
        return classes, by_class, weights * by_class[codes]

    @property
    def _calibrates(self) -> bool:
        return self.probability not in _OFF

    def _calibrated(
        self, tiles: Iterable[Tile], codes: np.ndarray, costs: np.ndarray
    ) -> Calibration:
        """Fit the probabilities to held-out values, which include rows of each present class."""
        pairs = slice(None) if self._present().all() else self._present_pairs()
        tiles = ((index, pair_columns(values)[:, pairs]) for index, values in tiles)
        return Calibration.fitted(tiles, np.unique(codes, return_inverse=True)[1], costs)

    @property
    def _sigmoids(self) -> Calibration | IteratedCalibration | None:
        """The calibration, unless `probability` has been switched off since the fit."""
        return self._calibration if self._calibrates else None

    def _labels(self, values: np.ndarray) -> np.ndarray:
        """Predict the labels from the values of the model's functions."""
        if self.break_ties or self._sigmoids is not None:
            scores = self._class_scores(values) - self._handicaps()
        else:
            values = np.where(values == 0, self._values_for_zero(), values)
            scores = self._class_scores(values).round()
        order = self._tie_order()
        return self.classes_[order[scores[:, order].argmax(1)]]

    def _handicaps(self) -> np.ndarray:
        """Give what is taken from each class's log-probability before the highest is chosen."""
        return np.zeros(len(self.classes_)) if self._thresholds is None else self._thresholds

    def _listed_places(self) -> np.ndarray:
        """Give each class's place in LIBSVM's list of labels, by which whole votes are counted.

        With the second of two classes listed first, LIBSVM's values have scikit-learn's sign.
        """
        k = len(self.classes_)
        if self._places is not None:
            return self._places
        return np.array([1, 0]) if k == 2 else np.arange(k)

    def _values_for_zero(self) -> np.ndarray:
        """Give the sign that each machine's 0 counts as: a vote for the class listed later."""
        places = self._listed_places()
        first, second = places[np.array(class_pairs(len(places)))]
        return np.sign(second - first if len(places) == 2 else first - second)

    def _tie_order(self) -> np.ndarray:
        """Order the classes so that, of those with equal scores, the earliest is predicted."""
        return np.arange(len(self.classes_)) if self._places is None else self._places.argsort()

    def _class_scores(self, values: np.ndarray) -> np.ndarray:
        """Compute (rows, classes) votes or log-probabilities. An absent class scores lowest."""
        present, values = self._present(), pair_columns(values)
        if not (complete := present.all()):
            values = values[:, self._present_pairs()]
        if self._sigmoids is None:
            found, absent = votes(values, int(np.count_nonzero(present))), -1.0
        else:
            found = self._sigmoids.log_probabilities(values)
            absent = found.min(1, keepdims=True) - 1
        if complete:
            return found
        scores = np.full((len(values), len(present)), absent)
        scores[:, present] = found
        return scores

    def _present(self) -> np.ndarray:
        """Return a mask of the classes that had weight."""
        return self._model.present

    def _present_pairs(self) -> np.ndarray:
        """Return a mask of the pairs in which both classes had weight."""
        present = self._present()
        return np.outer(present, present)[class_pairs(len(present))]


class DualClassifier(PairClassifier, DualEstimator):
    """A classifier that solves one QP for each pair, on all of the pair's rows."""

    random_state: Any
    _kind: type[Classifier]

    @inputs.fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the classifier.

        Parameters
        ----------
        $X_fit
        y : array-like of shape (n_samples,)
            The class labels.
        $sample_weight

        Returns
        -------
        $self
        """
        X, y = self._training_data(X, y)
        weights = inputs.row_weights(sample_weight, len(y))
        codes, costs = self._begin(y, weights)
        setting = self._setting(np.bincount(codes, costs))
        with self._solver(X, weights) as solver:
            machine = self._solve(solver, codes, setting, costs, self._earlier())
            self._adopt(machine, solver, X, costs)
            self._calibration = (
                self._calibrate(solver, codes, setting, costs) if self._calibrates else None
            )
        self.n_iter_ = np.atleast_1d(getattr(machine, "binaries", machine).steps)
        return self

    margin_ = diagnostic("margin")

    def _setting(self, class_totals: np.ndarray) -> float:
        """Check C or nu, which must suit classes of these total weights, and return it."""
        raise NotImplementedError

    def _solve(
        self, solver: Solver, codes: np.ndarray, setting: float, costs: np.ndarray, earlier: object
    ) -> Fitted:
        """Fit one machine for two classes, or one for each pair, starting from `earlier`."""
        if len(self.classes_) > 2:
            return solver.pairs(self._kind, codes, costs, setting, earlier)
        arguments = 2.0 * codes - 1, np.float64(setting), costs
        return solver.single(self._kind, self._kind.problem_of, earlier, *arguments)

    def _calibrate(
        self, solver: Solver, codes: np.ndarray, setting: float, costs: np.ndarray
    ) -> Calibration:
        """Fit the probabilities to each row's values under the machines that did not see its fold.

        The class weights count here too, or the calibration would undo them.
        """
        seed = 0 if self.random_state is None else self.random_state
        live = check_random_state(seed).permutation(np.flatnonzero(costs))
        live = live[codes[live].argsort(kind="stable")]
        # The only row of a class cannot be left out, and is judged by the machines that saw it.
        alone = np.bincount(codes[live])[codes[live]] == 1
        folds = np.full(len(costs), -1)
        folds[live] = np.where(alone, _FOLDS, np.arange(len(live)) % _FOLDS)

        # The sigmoids will be applied to the machine that saw every row, so a fold's values must
        # have its scale and its level. At a small C, the scale follows each class's cost.
        numbers, totals = np.unique(folds[live[~alone]]), np.bincount(codes, costs)
        rests = np.where(folds == numbers[:, None], 0, costs)
        for rest in rests:
            kept = np.bincount(codes, rest)
            rest *= (totals / np.where(kept > 0, kept, 1))[codes]
        try:
            refits = solver.refits(self._machine, codes, costs, setting, rests)
        except OutOfTime:
            return self._calibrate_in_haste(solver, live, codes, costs)
        machines = dict(zip(numbers, refits, strict=True))
        for machine in refits:
            outcome.raise_if_failed(machine.status, self._if_infeasible)
        if self.converged_ and not all(machine.converged for machine in machines.values()):
            outcome.warn(_UNFINISHED.format(solver.limit_reached or "tol"))
        machines[_FOLDS] = self._machine
        tiles, live = held_out_values(machines, folds, codes, solver.task.layout), np.sort(live)
        tiles = ((live.searchsorted(index), values) for index, values in tiles)
        return self._calibrated(tiles, codes[live], costs[live])

    def _calibrate_in_haste(
        self, solver: Solver, live: np.ndarray, codes: np.ndarray, costs: np.ndarray
    ) -> Calibration:
        """Use a sample of the rows, which are sorted by class, and estimate leaving each out.

        That takes β S² from a row's value. The distance of a row from the span of a few others
        stands in for S, and errs toward less certain probabilities.
        """
        outcome.warn(_UNFINISHED.format("max_time"))
        firsts = live[np.unique(codes[live], return_index=True)[1]]
        rows = np.union1d(firsts, live[:: len(live) // _SAMPLE + 1])
        model, gram = Model.of(self._machine, self._machine.kernel), solver.sample_gram(costs)
        ridge = 1e-9 * (abs(gram).max() or 1) * np.eye(len(gram))
        squared_span = np.mean(1 / abs(np.linalg.inv(gram + ridge).diagonal()))
        values = model.values(self._machine.rows[rows])
        _, own, vectors = np.intersect1d(rows, model.support, return_indices=True)
        coef = dense(model.by_function(model.coef)[..., vectors]).T
        values[own] -= squared_span * coef
        return self._calibrated([(np.arange(len(rows)), values)], codes[rows], costs[rows])
