"""The record of a search, as the tables that its attributes hold."""

from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

TIMES = "mean_fit_time", "mean_score_time", "std_fit_time", "std_score_time"


class Record(NamedTuple):
    """One evaluation."""

    params: dict[str, Any]
    loss: float
    scores: dict[str, np.ndarray]  # Each has a value for each fold. It is empty without a solution.
    converged: bool
    start: bool  # Whether the point was a guess, and not a step of the descent.
    seconds: np.ndarray | None = None  # For each fold, the time to fit and the time to score.
    failure: str = ""  # The reason why there is no solution, if there is none.

    def score(self, key: str) -> float:
        return float(np.mean(self.scores.get(key, np.nan)))


def best_index(records: list[Record], key: str) -> int:
    """Of those that converged, the one with the highest score, and then the lowest loss."""
    merits = [
        (record.converged, *np.nan_to_num([record.score(key), -record.loss], nan=-np.inf))
        for record in records
    ]
    return merits.index(max(merits))


def history(records: list[Record], key: str) -> list[dict[str, Any]]:
    return [
        r.params | dict(loss=r.loss, score=r.score(key), converged=r.converged, start=r.start)
        for r in records
    ]


def cv_results(records: list[Record]) -> dict[str, Any]:
    """Under the keys that `GridSearchCV` uses."""
    params, converged = [r.params for r in records], [r.converged for r in records]
    names = dict.fromkeys(name for own in params for name in own)
    solved = next(r for r in records if r.scores)
    seconds = [np.full((1, 2), np.nan) if r.seconds is None else r.seconds for r in records]
    times = np.transpose([np.r_[own.mean(0), own.std(0)] for own in seconds])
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
    """With one entry for each evaluation, whatever a value is, and a masked NaN for none."""
    values = [own.get(name, np.nan) for own in params]
    kind = float if all(isinstance(value, float) for value in values) else object
    return np.ma.MaskedArray(np.fromiter(values, kind), [name not in own for own in params])
