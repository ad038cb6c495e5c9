"""The folds of a search: each with its own rows, fitted as the estimator itself would be."""

import math
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.utils import _safe_indexing, get_tags

from jaxsvm.estimators import inputs, labels, outcome
from jaxsvm.estimators.search.scoring import Judged, Scoring
from jaxsvm.estimators.search.tunable import Data, Fitted, checked_rows, outputs
from jaxsvm.estimators.steps import Steps
from jaxsvm.kernels.matrix import Matrix


class Tested(NamedTuple):
    fitted: Fitted
    rows: Matrix  # the held-out ones, checked
    judged: Judged


@dataclass(frozen=True)
class Fold:
    template: Any
    training: Data
    held_out: Data
    names: list[Any]  # of its columns, if they are needed

    def test(self, params: dict[str, Any], scoring: Scoring, near: Tested | None) -> Tested:
        """Fit with these parameters, starting from an earlier solution, and judge the result."""
        model = copy(self.template if near is None else near.fitted.model).set_params(**params)
        if is_classifier(model):
            model.class_weight = self.class_weight(model.class_weight)
        with outcome.silence(), config_context(skip_parameter_validation=True):
            fitted = Fitted.of(model, self.training)
            rows = checked_rows(model, self.held_out.X) if near is None else near.rows
            judged = scoring.judge(model, outputs(model, rows), *self.held_out[1:])
        return Tested(fitted, rows, judged)

    def class_weight(self, stated: Any) -> Any:
        """Without the classes that this fold lacks."""
        if not isinstance(stated, dict):
            return stated
        seen = np.unique(self.training.y).tolist()
        return {label: weight for label, weight in stated.items() if label in seen}


def make_folds(
    steps: Steps, data: Data, splits: Iterable[tuple[Any, Any]], named: bool
) -> list[Fold]:
    """Fit the earlier steps on each training part. Rows without weight are left out."""
    X, y, weights = data
    template, costs = _template(steps.last, data), weights * _stated_weights(steps.last, y)
    folds = []
    for split in splits:
        train, test = (np.arange(len(y))[part] for part in split)
        train, test = train[costs[train] > 0], test[weights[test] > 0]
        if is_classifier(template) and len(np.unique(y[train])) < 2:
            raise ValueError(
                "A training fold has only 1 class. Give each class more rows, or change cv."
            )
        if not len(test):
            raise ValueError("Each fold of cv must validate on a row with weight above zero.")
        parts = [_safe_indexing(X, index) for index in (train, test)]
        if get_tags(steps.whole).input_tags.pairwise:
            parts = [_safe_indexing(part, train, axis=1) for part in parts]
        own = steps.unfitted()
        parts = [own.fit_transform(parts[0], y[train]), own.transform(parts[1])]
        names = own.column_names(math.prod(inputs.shape_of(parts[0])[1:])) if named else []
        training, held_out = (
            Data(part, y[index], weights[index])
            for part, index in zip(parts, (train, test), strict=True)
        )
        folds.append(Fold(template, training, held_out, names))
    if not folds:
        raise ValueError("cv gave no folds. A generator is spent after one use: make it a list.")
    return folds


def widen(folds: list[Fold]) -> None:
    """Give sparse folds one width, in columns of zeros. Each vocabulary would compile anew."""
    parts = [data.X for fold in folds for data in (fold.training, fold.held_out)]
    if all(sparse.issparse(part) and part.format == "csr" for part in parts):
        width = max(part.shape[1] for part in parts)
        for part in parts:
            part.resize(part.shape[0], width)


def _template(model: Any, data: Data) -> Any:
    """The estimator as a fold fits it: quietly, warm, on one device, and with no calibration."""
    settings: dict[str, Any] = dict(verbose=0, warm_start=True, probability=False, mesh=None)
    if hasattr(model, "kernel") and not is_classifier(model):
        # `tol` is in the units of y, and the search's cost should not depend on those.
        settings["tol"] = inputs.number("tol", model.tol) * max(data.y.std(), 1)
    return clone(model).set_params(**{k: v for k, v in settings.items() if hasattr(model, k)})


def _stated_weights(model: Any, y: np.ndarray) -> Any:
    if not isinstance(getattr(model, "class_weight", None), dict):
        return 1
    classes, codes = np.unique(y, return_inverse=True)
    return labels.stated_weights(model.class_weight, classes)[codes]
