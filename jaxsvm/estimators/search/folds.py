"""The folds of a search: each with its own rows, fitted as the estimator itself would be."""

import math
import time
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn import config_context
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold
from sklearn.utils import _safe_indexing, get_tags

from jaxsvm.estimators import inputs, labels, outcome
from jaxsvm.estimators.search.metadata import Metadata, of_rows
from jaxsvm.estimators.search.scoring import Judged, Scoring
from jaxsvm.estimators.search.tunable import Data, Fitted, checked_rows, values_of, weighs_classes
from jaxsvm.estimators.steps import Steps
from jaxsvm.kernels.matrix import Matrix


class Tested(NamedTuple):
    fitted: Fitted
    rows: Matrix  # The held-out ones, checked.
    values: np.ndarray
    judged: Judged
    seconds: tuple[float, float]  # Those of the fit, and those of the scoring.


@dataclass(frozen=True)
class Fold:
    steps: Steps  # With the earlier ones fitted on this fold.
    template: Any  # Of the last step.
    training: Data  # As the last step sees it, like the next.
    held_out: Data
    scored: tuple[Any, np.ndarray, dict[str, Any]]  # X, y, and each scorer's keyword arguments.
    names: list[Any]  # Of the last step's columns, if they are needed.

    def test(self, params: dict[str, Any], scoring: Scoring, near: Tested | None) -> Tested:
        """Fit with these parameters, starting from an earlier solution, and judge the result."""
        model = copy(self.template if near is None else near.fitted.model).set_params(**params)
        if weighs_classes(model):
            model.class_weight = of_present_classes(model.class_weight, self.training.y)
        with outcome.silence(), config_context(skip_parameter_validation=True):
            began = time.perf_counter()
            fitted = Fitted.of(model, self.training)
            fitted_at = time.perf_counter()
            rows = checked_rows(model, self.held_out.X) if near is None else near.rows
            values = values_of(model, rows)
            loss, *gradient = scoring.loss(model, values, *self.held_out[1:])
            scores = scoring.scores(self.steps.with_last(model), *self.scored, loss)
        seconds = fitted_at - began, time.perf_counter() - fitted_at
        return Tested(fitted, rows, values, Judged(scores, loss, *gradient), seconds)


def of_present_classes(class_weight: Any, y: np.ndarray) -> Any:
    """Drop the weights of the classes that y lacks."""
    if not isinstance(class_weight, dict):
        return class_weight
    seen = np.unique(y).tolist()
    return {label: weight for label, weight in class_weight.items() if label in seen}


def splitter_of(cv: Any, stratified: bool, grouped: bool, random_state: Any) -> Any:
    """Turn a number of folds into a shuffling splitter, which keeps any groups together."""
    if not (isinstance(cv, Integral) or (cv is None and grouped)):
        return cv
    kinds = (GroupKFold, StratifiedGroupKFold) if grouped else (KFold, StratifiedKFold)
    return kinds[stratified](5 if cv is None else cv, shuffle=True, random_state=random_state)


def seen_by_last(
    steps: Steps, X: Any, y: np.ndarray, params: dict[str, Any], weights: np.ndarray | None
) -> tuple[Steps, Data]:
    """The steps with the earlier ones fitted, and what they hand to the last."""
    steps, (X, y, routed) = steps.fit_earlier(X, y, params)
    # The estimator's own check has the better message for data without rows.
    own = inputs.row_weights(routed, len(y)) if len(y) else np.ones(0)
    return steps, Data(X, np.ravel(y), own if weights is None else own * weights)


def make_folds(
    steps: Steps,
    X: Any,
    y: np.ndarray,
    metadata: Metadata,
    splits: Iterable[tuple[Any, Any]],
    *,
    template: Any,
    named: bool,
    main: str,
) -> list[Fold]:
    """Fit the earlier steps on each training part. Rows without weight are left out.

    The smooth loss weighs the held-out rows as the scorer called `main` does.
    """
    n, folds = len(y), []
    weights = np.ones(n) if metadata.weights is None else metadata.weights
    costs = weights * _stated_weights(steps.last, y)
    # A row without weight still counts for a scorer that has declined the weights.
    counts = (weights > 0) | any(
        own.get("sample_weight") is not weights for own in metadata.score.values()
    )
    for split in splits:
        train, test = (np.arange(n)[part] for part in split)
        train, test = train[costs[train] > 0], test[counts[test]]
        if is_classifier(template) and len(np.unique(y[train])) < 2:
            raise ValueError(
                "A training fold has only 1 class. Give each class more rows, or change cv."
            )
        if not len(test):
            raise ValueError("Each fold of cv must validate on a row with weight above zero.")
        X_train, X_test = (_safe_indexing(X, index) for index in (train, test))
        if get_tags(steps.whole).input_tags.pairwise:
            X_train, X_test = (inputs.any_rows(part) for part in (X_train, X_test))
            X_train, X_test = (_safe_indexing(part, train, axis=1) for part in (X_train, X_test))
        given = (
            of_rows(metadata.fit, train, n),
            None if metadata.weights is None else weights[train],
        )
        own, training = seen_by_last(steps, X_train, y[train], *given)
        arguments = {name: of_rows(own, test, n) for name, own in metadata.score.items()}
        scored = X_test, y[test], arguments
        held_weights = inputs.row_weights(arguments[main].get("sample_weight"), len(test))
        held_out = Data(own.transform(X_test), own.transform_targets(y[test]), held_weights)
        names = own.column_names(math.prod(inputs.shape_of(training.X)[1:])) if named else []
        folds.append(Fold(own, template, training, held_out, scored, names))
    return folds


def template_of(model: Any, y: np.ndarray) -> Any:
    """The SVM as a fold fits it: quietly, warm, and on one device."""
    settings: dict[str, Any] = dict(verbose=0, warm_start=True, mesh=None)
    if hasattr(model, "kernel") and is_regressor(model):
        # `tol` is in the units of y, and the search's cost should not depend on those.
        settings["tol"] = inputs.number("tol", model.tol) * max(y.std(), 1)
    return clone(model).set_params(**{k: v for k, v in settings.items() if hasattr(model, k)})


def _stated_weights(model: Any, y: np.ndarray) -> Any:
    if not isinstance(getattr(model, "class_weight", None), dict):
        return 1
    classes, codes = np.unique(y, return_inverse=True)
    return labels.stated_weights(model.class_weight, classes)[codes]
