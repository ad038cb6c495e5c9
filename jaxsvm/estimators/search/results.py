"""What a fitted search offers: tables of its evaluations, and its best estimator's methods."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

TIMES = "mean_fit_time", "mean_score_time", "std_fit_time", "std_score_time"


class Record(NamedTuple):
    """One evaluation. Where a fold had no solution, only the reason is given as `failure`."""

    candidate: Any
    tuned: dict[str, Any]  # The parameters, as the SVM names them.
    start: bool  # Whether the point was a guess, and not a step of the descent.
    loss: float = np.nan
    scores: Mapping[str, np.ndarray] = {}  # Each has a value for each fold.
    converged: bool = False
    seconds: np.ndarray = np.full((1, 2), np.nan)  # For each fold, the times to fit and to score.
    failure: str = ""

    @property
    def params(self) -> dict[str, Any]:
        """The choices and the tuned parameters, as the whole estimator names them."""
        return self.candidate.full_params(self.tuned)

    def score(self, key: str) -> float:
        return float(np.mean(self.scores.get(key, np.nan)))


def best_index(records: list[Record], key: str) -> int:
    """Find the converged evaluation with the highest score, and then the lowest loss."""
    merits = [
        (record.converged, *np.nan_to_num([record.score(key), -record.loss], nan=-np.inf))
        for record in records
    ]
    return merits.index(max(merits))


def history(records: list[Record], key: str) -> list[dict[str, Any]]:
    """Give a dict for each evaluation, in which `score` is the score called `key`."""
    return [
        r.params | dict(loss=r.loss, score=r.score(key), converged=r.converged, start=r.start)
        for r in records
    ]


def cv_results(records: list[Record]) -> dict[str, Any]:
    """Tabulate the evaluations under the keys that `GridSearchCV` uses."""
    params, converged = [r.params for r in records], [r.converged for r in records]
    names = dict.fromkeys(name for own in params for name in own)
    solved = next(r for r in records if r.scores)
    times = np.transpose([np.r_[r.seconds.mean(0), r.seconds.std(0)] for r in records])
    found: dict[str, Any] = dict(zip(TIMES, times, strict=True))
    found |= {f"param_{name}": _column(name, params) for name in names}
    found["params"] = params
    for key, first in solved.scores.items():
        scores = np.array([r.scores.get(key, np.nan * first) for r in records], float)
        merits = np.nan_to_num(np.where(converged, scores.mean(1), np.nan), nan=-np.inf)
        found |= {f"split{k}_test_{key}": column for k, column in enumerate(scores.T)}
        found[f"mean_test_{key}"], found[f"std_test_{key}"] = scores.mean(1), scores.std(1)
        found[f"rank_test_{key}"] = rankdata(-merits, "min").astype(np.int32)
    return found


def _column(name: str, params: list[dict[str, Any]]) -> np.ndarray:
    """List a parameter's value in each evaluation, with a masked NaN where it had none."""
    values = [own.get(name, np.nan) for own in params]
    kind = float if all(isinstance(value, float) for value in values) else object
    return np.ma.MaskedArray(np.fromiter(values, kind), [name not in own for own in params])


def if_refitted(method: str) -> Any:
    """Offer a method only if the search refits, and its estimator has this one."""

    def check(search: Any) -> bool:
        if not search.refit:
            raise AttributeError("With refit=False there is no best_estimator_ to predict with.")
        return hasattr(getattr(search, "best_estimator_", search.estimator), method)

    return available_if(check)


def _delegated(name: str, result: str) -> Callable[[Any, Any], np.ndarray]:
    """Make a method of the search that calls its namesake on `best_estimator_`."""

    def method(self: Any, X: Any) -> np.ndarray:
        """Call `{name}` of the best estimator.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, as the estimator takes them.

        Returns
        -------
        result : ndarray
            {result}
        """
        check_is_fitted(self)
        return getattr(self.best_estimator_, name)(X)

    method.__name__, method.__doc__ = name, str(method.__doc__).format(name=name, result=result)
    return if_refitted(name)(method)


class RefittedMixin:
    """Predictions with `best_estimator_`."""

    predict = _delegated("predict", "The predicted label or target of each row.")
    decision_function = _delegated("decision_function", "The decision values of each row.")
    predict_proba = _delegated("predict_proba", "Each row's probabilities of the `classes_`.")
    predict_log_proba = _delegated("predict_log_proba", "The logarithms of `predict_proba`.")
    score_samples = _delegated("score_samples", "Each row's score, which is lower for outliers.")
