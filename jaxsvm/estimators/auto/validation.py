"""Fit SVMs to the folds of a training table, and score what they say of the held-out rows."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import _safe_indexing

from jaxsvm.estimators import outcome
from jaxsvm.estimators.auto.fitting import fit_in_time, in_cells
from jaxsvm.estimators.auto.training import Fold, Training
from jaxsvm.estimators.search.scoring import Scoring

_COARSER = 20  # The factor on `tol` in a fold, whose SVM is only scored.
_ALIKE = 0.9  # With this share of support vectors, the squared losses give nearly one model.
_FOLD_ROWS = 8000  # The most rows that a fold's exact SVM is fitted to.
_CELL_SIZE = 1024  # That of a fold's local SVM, which sees all of the fold's training rows.
_HELD_OUT = 2**13  # The most rows that a fold predicts, unless `cv` is given.
_ENOUGH = 3000  # No further fold is begun once so many rows are validated, unless `cv` is given.
_VALUES = 2**22  # The most values of pairs of classes that the validation holds.


class Validated(NamedTuple):
    """A fold's SVM, and its values on the fold's held-out rows."""

    svm: Any
    rows: np.ndarray
    values: np.ndarray


class Judge(NamedTuple):
    """Scores the outputs for some of the training rows, by the estimator's `scoring`."""

    scoring: Scoring
    X: Any
    y: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray, weights: np.ndarray) -> "Judge":
        X = np.zeros((len(rows), 1)) if self.scoring.only_predicts else _safe_indexing(self.X, rows)
        return Judge(self.scoring, X, self.y[rows], weights)

    def score(self, replay: Any, svm: Any, values: np.ndarray) -> float:
        """`replay` is an estimator that answers with the held-out outputs, whatever it is given."""
        scoring, weighted = self.scoring, np.ptp(self.weights) > 0
        if scoring.scorers[scoring.main] is None:
            return -scoring.loss(svm, values, self.y, self.weights).value
        params = {scoring.main: dict(sample_weight=self.weights) if weighted else {}}
        return float(scoring.scores(replay, self.X, self.y, params, np.nan)[scoring.key])


def validate(
    auto: Any,
    svm_for: Callable[[int, str], Any],
    losses: Sequence[str],
    data: Training,
    y: np.ndarray,
    folds: Iterable[Fold],
    random: np.random.Generator,
    deadline: float,
) -> list[Validated]:
    """Choose the loss on the first fold, and fit the others with it, as the estimator `auto` does.

    `svm_for` takes a fold's number and a loss, and gives an SVM whose kernel never saw that fold.
    """
    most, checks = _VALUES // auto._n_pairs, list[Validated]()
    each = min(most, _HELD_OUT) if auto.cv is None else most
    for k, fold in enumerate(folds):
        done = sum(len(check.rows) for check in checks)
        if done >= most or (auto.cv is None and done >= _ENOUGH):
            break
        train = random.permutation(fold.train)[: None if auto._has_cells(data) else _FOLD_ROWS]
        rows, tried = np.sort(random.permutation(fold.held_out)[:each]), []
        for loss in losses:
            if time.monotonic() >= deadline:
                break
            svm = svm_for(k, loss)
            svm.set_params(tol=_COARSER * svm.tol)
            svm = in_cells(svm, cell_size=_CELL_SIZE) if auto._has_cells(data) else svm
            with outcome.silence():
                svm, used = fit_in_time(svm, data, y, train, deadline)
            if svm.converged_ or auto._has_cells(data) or time.monotonic() < deadline:
                tried.append(Validated(svm, rows, svm._values(data.rows(rows))))
                svm._drop_rows()
            if len(svm.support_) > _ALIKE * len(used):
                break
        if not tried:
            break
        if len(tried) > 1:
            tried.sort(key=lambda check: auto._held_out_loss(data, check))
        checks.append(tried[0])
        losses = (tried[0].svm.loss,)
    return checks


def held_out(checks: list[Validated]) -> np.ndarray:
    """List the rows that these folds have validated, in their order."""
    return np.concatenate([np.zeros(0, int), *(check.rows for check in checks)])
