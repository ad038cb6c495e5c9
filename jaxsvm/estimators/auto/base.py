"""What `AutoSVC` and `AutoSVR` share: learn a kernel, validate it, and fit an SVM with it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm.auto import tqdm

from jaxsvm.estimators import inputs
from jaxsvm.estimators.auto import explaining
from jaxsvm.estimators.auto.cells import as_table
from jaxsvm.estimators.auto.columns import Columns, read, reading_tables
from jaxsvm.estimators.auto.fitting import fit_in_time, in_cells
from jaxsvm.estimators.auto.training import Fold, Training
from jaxsvm.estimators.auto.validation import Judge, Validated, validate
from jaxsvm.estimators.base import Estimator
from jaxsvm.estimators.search.scoring import Scoring
from jaxsvm.tuning import copies, table
from jaxsvm.tuning.examples import Examples, classes_first
from jaxsvm.tuning.learning import Result

_LONG = 10_000  # A table with more distinct rows gets cells.
# The shares of `max_time` by which the stages have ended.
_LEARNING, _VALIDATION, _VALIDATION_OF_CELLS, _END = 0.4, 0.7, 0.55, 0.97
_READ, _LEAST_READ = 10**5, 20_000  # The values that are read for each second, and the least rows.
_LAST_FIT = 1  # The seconds that the last fit may always take, since without it there is no model.
_PAIR = 5e-5  # The further seconds that are kept for it, for each pair of classes.
_SHUFFLED, _SHUFFLING = (8, 512), 2**26  # The rows for relevances, and the entries of K they take.


@dataclass(eq=False, repr=False, kw_only=True)
class AutoEstimator(Estimator):
    max_time: float | None = None
    scoring: Any = None
    cv: Any = None
    random_state: Any = 0
    verbose: int = 0
    exact: bool = False

    @inputs.fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Learn a kernel for the table, validate it, and fit an SVM with it to all rows.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            A DataFrame of pandas or polars, an Arrow table, a list of dicts, an array or a sparse
            matrix. A column may hold numbers, dates, categories or text, and missing values.
        y : array-like of shape (n_samples,)
            The class labels or regression targets.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row, in the learning, the score and the fit. Only the ratios count.
        groups : array-like of shape (n_samples,), default=None
            The group of each row, such as its customer. A group is always held out as a whole, so
            that the model and `best_score_` are those for new groups.

        Returns
        -------
        $self
        """
        began, limit = time.monotonic(), inputs.time_limit(self.max_time)
        inputs.choice("exact", self.exact, (True, False))
        y, X = validate_data(self, y=y), as_table(X)
        cells, self._columns = read(self, X, reset=True), Columns()
        read(self._columns, X, reset=True)
        check_consistent_length(cells[0], y)
        y, targets, weights, factors = self._targets(y, inputs.row_weights(sample_weight, len(y)))
        if np.count_nonzero(weights * factors) < 2:
            raise ValueError("Learning a kernel needs 2 rows or more with weight, got 1 sample.")
        scoring = Scoring(self.scoring, False, self, getattr(self, "classes_", None))

        spare = max(limit - _PAIR * self._n_pairs, 0)

        random = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        costs = self._affordable(weights * factors, targets, limit, random)
        data = Training.of(self._columns, cells, targets, costs, groups)
        folds = data.folds(self.cv, (X, y, groups), is_classifier(self), random)
        self.history_: list[dict[str, Any]] = []
        learned = self._learned(data, folds, random, began + _LEARNING * spare)
        judge = Judge(scoring, X, y, data.weights / factors[data.firsts])

        def svm_for(fold: int, loss: str) -> Any:
            return self._svm(learned.of_halves[1 - fold % 2], data, loss)

        losses, in_parts = self._losses(scoring), self._has_cells(data)
        deadline = began + (_VALIDATION_OF_CELLS if in_parts else _VALIDATION) * spare
        with tqdm(folds, "Validating", unit="fold", disable=not self.verbose) as bar:
            checks = validate(self, svm_for, losses, data, y, bar, random, deadline)

        svm = self._svm(learned, data, checks[0].svm.loss if checks else losses[0])
        svm = (in_cells(svm) if in_parts else svm).set_params(verbose=self.verbose)
        least = time.monotonic() + _LAST_FIT + _PAIR * self._n_pairs
        given = svm, data, y, random.permutation(len(data.y)), max(began + _END * limit, least)
        self._model, used = fit_in_time(*given, last=True)
        self._model.set_params(max_time=None, verbose=False)
        self.n_samples_used_ = int(np.isin(data.places, used).sum())
        self.kernel_ = self._model.kernel_
        self._conclude(data, checks, judge)
        mean = (data.weights / data.weights.sum()).astype(data.features.dtype) @ data.features
        self._background = explaining.background(self._model.support_vectors_, mean).astype(float)
        self.feature_relevances_ = self._relevances(data, random, began + limit)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class or the target of each row.

        Parameters
        ----------
        $X_table

        Returns
        -------
        predictions : ndarray of shape (n_queries,)
            The predicted labels or targets.
        """
        return self._by_chunks(X, lambda features: self._model.predict(features))

    def explain(self, X: Any) -> np.ndarray:
        """Split each row's prediction, or a classifier's decision value, among the columns.

        The contributions estimate Shapley values, against 16 rows that stand for the training
        table. A row takes as long as 16 predictions for each column.

        Parameters
        ----------
        $X_table

        Returns
        -------
        contributions : ndarray of shape (n_queries, n_features_in_)
            With `baseline_`, a row's contributions add up to its value. For more than two classes
            there is a last axis of classes. The columns are in the order that `fit` saw.
        """

        def of_chunk(features: np.ndarray) -> np.ndarray:
            given = self._background, self._columns.columns_, self.n_features_in_
            return explaining.contributions(self._explained, features, *given)

        return self._by_chunks(X, of_chunk)

    @property
    def baseline_(self) -> Any:
        """The mean value of the rows against which `explain` compares."""
        check_is_fitted(self)
        return self._explained(self._background).mean(0)

    @property
    def columns_(self) -> pd.DataFrame:
        """How each column was read, or why it was dropped."""
        check_is_fitted(self)
        return self._columns.summary()

    @property
    def best_estimator_(self) -> Pipeline:
        """The fitted Pipeline of the step that makes features, and the SVM."""
        check_is_fitted(self)
        return Pipeline([("columns", self._columns), ("svm", self._model)])

    def __sklearn_tags__(self) -> Tags:
        return reading_tables(super().__sklearn_tags__())

    @property
    def _n_pairs(self) -> int:
        """About the number of machines: one for each pair of classes."""
        return len(getattr(self, "classes_", ())) ** 2 // 2 + 1

    def _targets(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return y checked, y as numbers, the weights, and each row's factor on its weight."""
        raise NotImplementedError

    def _losses(self, scoring: Scoring) -> tuple[str, ...]:
        """List the losses that may suit the score, with the likeliest first."""
        raise NotImplementedError

    def _svm(self, learned: Result, data: Training, loss: str) -> Any:
        """Make the SVM for a learned kernel, and for weights whose mean is 1."""
        raise NotImplementedError

    def _held_out_loss(self, data: Training, check: Validated) -> float:
        """Judge a fold's values, if there are several losses to choose among."""
        raise NotImplementedError

    def _conclude(self, data: Training, checks: list[Validated], judge: Judge) -> None:
        """Finish the model from the held-out values, and set the attributes that report them."""
        raise NotImplementedError

    def _explained(self, features: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _by_chunks(self, X: Any, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Apply a function to the features of new rows, which are made a chunk at a time."""
        check_is_fitted(self)
        inputs.refuse_tracers(self, X)
        chunks = self._columns.chunks(read(self, X, reset=False))
        return np.concatenate([function(features) for features in chunks])

    def _has_cells(self, data: Training) -> bool:
        return len(data.y) > _LONG and not self.exact

    def _affordable(
        self, costs: np.ndarray, y: np.ndarray, seconds: float, random: np.random.Generator
    ) -> np.ndarray:
        """Take the weight from rows that there is no time even to read."""
        live = np.flatnonzero(costs)
        if len(live) <= (most := max(seconds * _READ / self.n_features_in_, _LEAST_READ)):
            return costs
        order = random.permutation(live)
        order = classes_first(order, y) if is_classifier(self) else order
        return costs * np.isin(np.arange(len(y)), order[: int(most)])

    def _compact(self) -> None:
        self.__dict__.pop("validation_predictions_", None)

    def _learned(
        self, data: Training, folds: list[Fold], random: np.random.Generator, deadline: float
    ) -> Result:
        """Learn the kernel. The even folds' rows are one half, and the odd folds' the other."""
        held_in = data.dealt(2, is_classifier(self), random)
        for k, fold in enumerate(folds):
            held_in[fold.held_out] = 2 + k
        groups = data.groups
        if not isinstance(self.cv, Integral | None) and len(folds) >= 4:
            # The user's own folds, such as spans of time, say how new rows will differ.
            blocks = copies.joined(groups, np.where(held_in > 1, held_in, -1 - groups))
            groups = blocks if blocks.max() >= 3 else groups
        start, rows = table.start_for(data.features, self._columns.for_kernel())
        examples = Examples.of(rows, data.y, data.weights, is_classifier(self), groups)
        width, variances = data.features.shape[1], table.variances(data.features)

        def report(stage: str, kernel: table.TableKernel, loss: float, ridge: float) -> None:
            shares = kernel.mean_gammas()[:width] * variances
            shares = np.bincount(self._columns.columns_, shares, self.n_features_in_)
            step = dict(stage=stage, loss=loss, power=kernel.mean_power())
            self.history_.append(step | dict(relevances=shares / (shares.sum() or 1)))
            bar.set_postfix(stage=stage, loss=f"{loss:.4f}", refresh=False)
            bar.update()

        course = table.course_for(start, len(rows))
        look = dict(total=course.most_steps, unit=" steps", disable=not self.verbose)
        with tqdm(desc="Learning the kernel", **look) as bar:
            found = course.run(examples, random, deadline, report, first_half=held_in % 2 == 0)
            bar.total = bar.n
        halves = tuple(half._replace(kernel=half.kernel.plain(width)) for half in found.of_halves)
        return found._replace(kernel=found.kernel.plain(width), of_halves=halves)

    def _report(
        self, data: Training, rows: np.ndarray, outputs: np.ndarray, loss: float, score: float
    ) -> None:
        """Set the attributes of the validation, from the outputs for these held-out rows."""
        by_row = np.full((len(data.y) + 1, *outputs.shape[1:]), np.nan)
        by_row[rows] = outputs
        self.validation_predictions_, self.best_score_ = by_row[data.places], score
        if len(rows):
            step = dict(stage="validation", loss=float(loss), C=self._model.C, score=score)
            self.history_.append(step)

    def _relevances(
        self, data: Training, random: np.random.Generator, deadline: float
    ) -> np.ndarray:
        """Shuffle each column on as many training rows as a fixed amount of work allows."""
        svm = self._model
        columns, terms = self._columns.columns_, np.clip(len(svm.support_), 1, _LONG)
        cost = len(np.unique(columns)) * terms * len(getattr(svm, "classes_", [0]))
        count = np.clip(_SHUFFLING // cost * (time.monotonic() < deadline), *_SHUFFLED)
        count = min(count, max(len(data.y), 128))
        rows = np.resize(random.permutation(len(data.y)), count)
        donors = random.choice(len(data.y), count, p=data.weights / data.weights.sum())
        given = data.rows(rows), data.rows(donors), columns, self.n_features_in_
        return explaining.relevances(svm._values, *given)
