"""`AutoSVC`, with its probabilities and its threshold."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.ndimage import uniform_filter1d
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators import inputs, labels
from jaxsvm.estimators.auto.base import AutoEstimator
from jaxsvm.estimators.auto.training import Training
from jaxsvm.estimators.auto.validation import Judge, Validated, held_out
from jaxsvm.estimators.search.scoring import Scoring
from jaxsvm.estimators.svc import SVC
from jaxsvm.machines.calibration import Calibration
from jaxsvm.machines.pairs import class_pairs, pair_columns
from jaxsvm.tuning.learning import Result

_MOST_CLASSES = 500
_THRESHOLDS = 40  # The number that are tried.


def _calibrates(classifier: "AutoSVC") -> bool:
    if not classifier.probability:
        raise AttributeError("predict_proba is not available when probability=False.")
    return True


@dataclass(eq=False, repr=False, kw_only=True)
class AutoSVC(ClassifierMixin, AutoEstimator):
    """A support vector classifier that takes a raw table and learns its own kernel.

    It learns a sum of kernels with a scale and a warp for each column, as far as held-out rows
    support that. It ends as an exact `SVC` with a squared loss, or on a long table as a `LocalSVC`.
    Its probabilities are calibrated by cross-validation.

    Parameters
    ----------
    $auto_max_time
    scoring : str or callable, default=None
        The score that `best_score_` reports, as in `GradientSearchCV`. The default is accuracy. One
        that gains by it, such as "f1", moves `threshold_`. No score changes the probabilities.
    $auto_cv $auto_random_state $auto_verbose $auto_exact
    class_weight : dict or "balanced", default=None
        Each class's factor on its rows' weights. The probabilities are then those of a table in
        which the classes are so much more common.
    probability : bool, default=True
        Whether `predict_proba` is available. It does not change the fit.

    Attributes
    ----------
    $columns_ $auto_best_score_
    validation_predictions_ : ndarray of shape (n_samples, n_classes)
        The held-out probabilities behind that score, with NaN for a row that was not held out.
    threshold_ : float or ndarray of shape (n_classes,)
        The probability above which `predict` gives `classes_[1]`. With more classes, it gives the
        one whose probability is highest over its threshold. It may be set after `fit`.
    $auto_attributes
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    $n_features_in_ $feature_names_in_

    References
    ----------
    - Cawley and Talbot (2007). Preventing over-fitting during model selection via Bayesian
      regularisation of the hyper-parameters. Journal of Machine Learning Research 8, 841-861.

    Examples
    --------
    >>> X = [[age, colour] for age in range(20, 70, 2) for colour in ("red", "blue")]
    >>> y = [age > 45 and colour == "red" for age, colour in X]
    >>> AutoSVC().fit(X, y).predict([[65, "red"], [65, "blue"], [25, None]]).tolist()
    [True, False, False]
    """

    class_weight: dict[Any, float] | str | None = None
    probability: bool = True

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the values that `predict` decides by.

        Parameters
        ----------
        $X_table

        Returns
        -------
        values : ndarray of shape (n_queries,) or (n_queries, n_classes)
            With two classes, the log-odds of the second less those of `threshold_`. With more, each
            class's log-probability, less a constant if the thresholds differ.
        """
        return self._by_chunks(X, self._explained)

    @available_if(_calibrates)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Estimate the probability of each class.

        Parameters
        ----------
        $X_table

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes)
            The probability of each class, in the order of `classes_`.
        """
        return np.exp(self.predict_log_proba(X))

    @available_if(_calibrates)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Compute the logarithm of `predict_proba`.

        Parameters
        ----------
        $X_table

        Returns
        -------
        log_probabilities : ndarray of shape (n_queries, n_classes)
            The log-probability of each class, in the order of `classes_`.
        """
        return self._by_chunks(X, lambda features: self._model.predict_log_proba(features))

    @property
    def threshold_(self) -> Any:
        """The probability at which `predict` changes its answer."""
        check_is_fitted(self)
        shares = np.exp(self._model._handicaps())
        return float(shares[1] / shares.sum()) if len(shares) == 2 else shares / shares.sum()

    @threshold_.setter
    def threshold_(self, value: Any) -> None:
        shares = np.asarray(value, float)
        if shares.shape != np.shape(self.threshold_) or not ((shares > 0) & (shares < 1)).all():
            raise ValueError(
                f"threshold_ must be above 0 and below 1, with the shape "
                f"{np.shape(self.threshold_)}, got {value!r}."
            )
        if self._model._sigmoids is None:
            raise ValueError("This model was fitted without probabilities. Fit it again.")
        logs = np.log(shares if shares.ndim else [1 - shares, shares])
        self._model = copy(self._model)
        self._model._thresholds = logs - logs.mean()

    def _targets(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        inputs.choice("probability", self.probability, (True, False))
        y = pd.Series(y, dtype=object).infer_objects().to_numpy() if y.dtype == object else y
        k = len(set(y.tolist()))
        if k > _MOST_CLASSES or (y.dtype.kind in "iuf" and k > max(len(y) / 3, 50)):
            raise ValueError(
                f"y has {k:,} distinct values in {len(y):,} rows, which look continuous. For a "
                f"quantity, such as a price, use AutoSVR. The limit is {_MOST_CLASSES} classes."
            )
        self.classes_, codes = np.unique(y := inputs.targets(self, y), return_inverse=True)
        factors = labels.class_weights(self.class_weight, self.classes_, codes, weights)
        return y, codes, weights, factors[codes]

    def _losses(self, scoring: Scoring) -> tuple[str, ...]:
        return "squared_hinge", "squared"

    def _svm(self, learned: Result, data: Training, loss: Any) -> SVC:
        return SVC(kernel=learned.kernel, C=0.5 / learned.ridge, loss=loss)

    def _calibrated(self, data: Training, checks: list[Validated]) -> tuple[Calibration, Any]:
        """Fit the calibration. Give it with the rows' log-probabilities of the present classes."""
        present, codes = np.unique(data.y, return_inverse=True)
        rows, (first, second) = held_out(checks), class_pairs(len(present))
        parts = [np.zeros((0, len(first)))]
        for svm, _, values in checks:
            # A class that the fold never saw loses against any that it did.
            seen, values = svm._present() * 1.0, pair_columns(values)
            parts.append(np.where(svm._present_pairs(), values, seen[first] - seen[second]))
        given = np.concatenate(parts), codes[rows], data.weights[rows] / data.weights.mean()
        return Calibration.pooled(*given)

    def _held_out_loss(self, data: Training, check: Validated) -> float:
        logs, codes = self._calibrated(data, [check])[1], np.unique(data.y, return_inverse=True)[1]
        return -data.weights[check.rows] @ logs[np.arange(len(logs)), codes[check.rows]]

    def _conclude(self, data: Training, checks: list[Validated], judge: Judge) -> None:
        model, rows, present = self._model, held_out(checks), np.unique(data.y)
        model._calibration, found = self._calibrated(data, checks)
        model.probability = True
        logs = np.full((len(rows), len(self.classes_)), labels.ABSENT)
        logs[:, present] = found
        loss = score = np.nan
        if len(held := np.unique(data.y[rows])) > 1:
            judge = judge.take(data.firsts[rows], judge.weights[rows])
            values = np.concatenate([check.values for check in checks])

            def scored(handicaps: np.ndarray) -> float:
                return judge.score(
                    _Replay(self.classes_, held, logs, handicaps), checks[0].svm, values
                )

            if judge.scoring.thresholded:
                totals = np.bincount(data.y, data.weights, len(self.classes_))
                model._thresholds = _best_handicaps(scored, logs, totals)
            loss = -np.average(logs[np.arange(len(rows)), data.y[rows]], weights=data.weights[rows])
            score = scored(model._handicaps())
        self._report(data, rows, np.exp(logs), loss, score)

    def _explained(self, features: np.ndarray) -> np.ndarray:
        return self._model.decision_function(features)


@dataclass
class _Replay(ClassifierMixin, BaseEstimator):
    """A classifier that answers a scorer with the held-out outputs.

    Its scores are only those of the `held` classes, since a scorer expects rows of each.
    """

    classes: np.ndarray
    held: np.ndarray
    logs: np.ndarray
    handicaps: np.ndarray

    @property
    def classes_(self) -> np.ndarray:
        return self.classes[self.held]

    def predict(self, X: Any) -> np.ndarray:
        return labels.predicted(self.classes, self.logs - self.handicaps)

    def decision_function(self, X: Any) -> np.ndarray:
        scores = (self.logs - self.handicaps)[:, self.held]
        return scores if len(self.held) > 2 else scores[:, 1] - scores[:, 0]

    def predict_proba(self, X: Any) -> np.ndarray:
        return softmax(self.logs[:, self.held], 1)


def _best_handicaps(scored: Any, logs: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Choose the logarithms of the thresholds. They stay equal unless others score higher.

    With more than two classes, they are the classes' shares to some power.
    """
    if len(totals) == 2:
        odds = logs[:, 1] - logs[:, 0]
        shares = expit(np.linspace(-1, 1, _THRESHOLDS) * np.log(len(odds) / 2 + 1))
        candidates = np.quantile(odds, shares)[:, None] * [-0.5, 0.5]
    else:
        shares = np.log(np.where(totals > 0, totals, totals.max()))
        candidates = np.linspace(-0.5, 1.5, _THRESHOLDS // 2)[:, None] * (shares - shares.mean())
    scores = np.nan_to_num([*map(scored, candidates)], nan=-np.inf)
    # The score jumps from one threshold to the next, so each is judged with its neighbours.
    best = uniform_filter1d(scores, 3, mode="nearest").argmax()
    return candidates[best] * (scores[best] > scored(np.zeros(len(totals))))
