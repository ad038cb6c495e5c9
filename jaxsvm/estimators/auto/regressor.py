"""`AutoSVR`, with its prediction intervals."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators import inputs
from jaxsvm.estimators.auto.base import AutoEstimator
from jaxsvm.estimators.auto.intervals import Spread, novelty
from jaxsvm.estimators.auto.training import Training
from jaxsvm.estimators.auto.validation import Judge, Validated, held_out
from jaxsvm.estimators.search.scoring import Scoring
from jaxsvm.estimators.svr import SVR
from jaxsvm.tuning.examples import bulk, clip_outliers
from jaxsvm.tuning.learning import Result
from jaxsvm.tuning.left_out import like_least_squares

_GAP = 10  # A target is an outlier if its gap to the others is so many times their range.


@dataclass(eq=False, repr=False, kw_only=True)
class AutoSVR(RegressorMixin, AutoEstimator):
    """A support vector regressor that takes a raw table and learns its own kernel.

    It learns a sum of kernels with a scale and a warp for each column, as far as held-out rows
    support that, and ends as an exact `SVR`, or on a long table as a `LocalSVR`. If no target is
    negative, no prediction is.

    Parameters
    ----------
    $auto_max_time
    scoring : str or callable, default=None
        The score that `best_score_` reports, as in `GradientSearchCV`. The default is R². A score
        of absolute errors gets the absolute loss, which aims at the median. Any other gets the
        squared loss, which aims at the mean.
    $auto_cv $auto_random_state $auto_verbose $auto_exact

    Attributes
    ----------
    $columns_ $auto_best_score_
    validation_predictions_ : ndarray of shape (n_samples,)
        The held-out predictions behind that score, with NaN for a row that was not held out.
    $auto_attributes $n_features_in_ $feature_names_in_

    References
    ----------
    - Cawley and Talbot (2007). Preventing over-fitting during model selection via Bayesian
      regularisation of the hyper-parameters. Journal of Machine Learning Research 8, 841-861.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(200, 4))
    >>> model = AutoSVR().fit(X, np.sin(2 * X[:, 1]))
    >>> int(model.feature_relevances_.argmax())
    1
    """

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Give conformal limits for each row's target, which are wider where errors are larger.

        Parameters
        ----------
        $X_table
        coverage : float, default=0.9
            The share of new rows whose targets should lie within their limits. It holds on average
            for rows like those that were held out.

        Returns
        -------
        limits : ndarray of shape (n_queries, 2)
            The lower and the upper limit.
        """
        check_is_fitted(self)
        coverage = inputs.share("coverage", coverage)
        if (spread := self._spread) is None:
            raise ValueError(
                "Intervals need held-out errors, and this model has none. Fit it again, with a "
                "longer max_time if it had one."
            )

        def of_chunk(features: np.ndarray) -> np.ndarray:
            centres = self._model.predict(features)
            half = spread.half_widths(features, [centres, novelty(self._model, features)], coverage)
            return np.c_[centres - half, centres + half].clip(min=self._model._floor)

        return self._by_chunks(X, of_chunk)

    def _targets(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        y = inputs.targets(self, y)
        distinct = np.unique(y[weights > 0])
        low, high = bulk(distinct)
        lowest = -_last_inlier(-distinct[::-1], -high, -low)
        return y, y, weights, 1.0 * ((lowest <= y) & (y <= _last_inlier(distinct, low, high)))

    def _losses(self, scoring: Scoring) -> tuple[str, ...]:
        return ("absolute",) if scoring.absolute else ("squared",)

    def _svm(self, learned: Result, data: Training, loss: Any) -> SVR:
        unit = float(clip_outliers(data.y).std()) or 1.0
        C, epsilon = 0.5 / learned.ridge, 0.0
        if loss == "absolute":
            C, epsilon = like_least_squares(learned.ridge, unit * min(learned.loss, 1) ** 0.5)
            epsilon /= 4
        return SVR(kernel=learned.kernel, C=C, epsilon=epsilon, loss=loss, tol=1e-3 * max(unit, 1))

    def _conclude(self, data: Training, checks: list[Validated], judge: Judge) -> None:
        self._model._floor = floor = 0.0 if data.y.min() >= 0 else -np.inf
        rows, self._spread, loss, score = held_out(checks), None, np.nan, np.nan
        found = np.concatenate([np.zeros(0), *(check.values for check in checks)]).clip(min=floor)
        if checks:
            errors, weights = found - data.y[rows], data.weights[rows]
            novel = np.concatenate([novelty(svm, data.rows(own)) for svm, own, _ in checks])
            self._spread = Spread.fitted(data.rows(rows), [found, novel], errors, weights)
            loss = np.average(errors**2, weights=weights)
            score = judge.take(data.firsts[rows], weights).score(_Replay(found), self._model, found)
        self._report(data, rows, found, loss, score)

    def _explained(self, features: np.ndarray) -> np.ndarray:
        return self._model.predict(features)


@dataclass
class _Replay(RegressorMixin, BaseEstimator):
    """A regressor that answers a scorer with the held-out predictions."""

    predictions: np.ndarray

    def predict(self, X: Any) -> np.ndarray:
        return self.predictions


def _last_inlier(ordered: np.ndarray, low: float, high: float) -> float:
    """Find the highest target before a gap that only a mistake explains, like 99999 for none."""
    ends = ordered[:-1][(np.diff(ordered) > _GAP * (ordered[:-1] - low)) & (ordered[:-1] >= high)]
    return ends[0] if len(ends) and len(ordered) > 2 * _GAP else np.inf
