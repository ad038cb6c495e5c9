"""The record of a search, as the tables that its attributes hold."""

from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata


class Record(NamedTuple):
    """One evaluation."""

    params: dict[str, Any]
    loss: float
    scores: dict[str, np.ndarray]  # Each has a value for each fold. It is empty without a solution.
    converged: bool
    start: bool  # Whether the point was a guess, and not a step of the descent.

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
    found: dict[str, Any] = {f"param_{name}": _column(name, params) for name in names}
    found["params"] = params
    for key, first in records[0].scores.items():
        scores = np.array([r.scores.get(key, np.nan * first) for r in records], float)
        merits = np.nan_to_num(np.where(converged, scores.mean(1), np.nan), nan=-np.inf)
        found |= {f"split{k}_test_{key}": column for k, column in enumerate(scores.T)}
        found[f"mean_test_{key}"], found[f"std_test_{key}"] = scores.mean(1), scores.std(1)
        found[f"rank_test_{key}"] = rankdata(-merits, "min").astype(np.int32)
    return found


def _column(name: str, params: list[dict[str, Any]]) -> np.ndarray:
    """With one entry for each evaluation, whatever a value is, and NaN where there is none."""
    values = [own.get(name, np.nan) for own in params]
    return np.fromiter(values, float if all(isinstance(v, float) for v in values) else object)
