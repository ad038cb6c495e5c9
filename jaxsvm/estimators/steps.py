"""An estimator taken apart into its last step, which is the SVM, and the steps before it."""

import math
from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils import Tags, get_tags

from jaxsvm.estimators.inputs import shape_of

_PREDICTING = "predict", "decision_function", "predict_proba", "predict_log_proba", "score_samples"


class Steps:
    """The parts of any nest of Pipelines and TransformedTargetRegressors, fitted or not."""

    def __init__(self, whole: Any) -> None:
        self.whole, self.last, self.prefix, earlier = whole, whole, "", []
        self.of_targets: list[TransformedTargetRegressor] = []
        while isinstance(self.last, Pipeline | TransformedTargetRegressor):
            if isinstance(self.last, Pipeline):
                *others, (name, self.last) = self.last.steps
                earlier += [step for _, step in others if step not in (None, "passthrough")]
            else:
                self.of_targets.append(self.last)
                name, self.last = "regressor", getattr(self.last, "regressor_", self.last.regressor)
            self.prefix += f"{name}__"
        self._earlier = make_pipeline(*earlier) if earlier else None

    @property
    def transforms(self) -> bool:
        return self._earlier is not None

    def with_last(self, last: Any) -> Any:
        """Return the whole estimator with another last step. The earlier steps are shared."""
        return _with_last(self.whole, last)

    def fit_earlier(self, X: Any, y: Any, params: Mapping[str, Any]) -> tuple["Steps", tuple]:
        """Fit a copy's earlier steps. Return it, and the X, y and weights that reach its SVM.

        The whole is fitted with a recorder for its SVM, so that scikit-learn routes `params`.
        """
        recorded = Steps(clone(self.with_last(_Recorder(self.last))).fit(X, y, **params))
        return Steps(recorded.with_last(recorded.last.model)), recorded.last.arguments_

    def transform(self, X: Any) -> Any:
        return X if self._earlier is None else self._earlier.transform(X)

    def transform_targets(self, y: np.ndarray) -> np.ndarray:
        for regressor in self.of_targets:
            y = np.ravel(regressor.transformer_.transform(y[:, None]))
        return y

    def column_names(self, seen: Any) -> list[Any]:
        """Name the columns of `seen`, the last step's X, so that folds can be matched by them."""
        steps = [step for _, step in self._earlier.steps] if self._earlier else []
        # Steps that learn nothing give every fold the same columns.
        while steps and not get_tags(steps[0]).requires_fit:
            steps.pop(0)
        if not steps:
            return list(range(math.prod(shape_of(seen)[1:])))
        try:
            names = make_pipeline(*steps).get_feature_names_out()
        except AttributeError as error:
            raise ValueError(
                "One gamma per feature needs the columns' names, since each fold fits the earlier "
                f"steps anew and may get other columns. {error}"
            ) from error
        if len(set(names)) < len(names):
            raise ValueError("One gamma per feature needs a different name for each column.")
        return list(names)


class _Recorder(BaseEstimator):
    """A last step that asks for the same metadata as `model`, and keeps what it is fitted on."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **others: Any) -> Self:
        if others:
            raise TypeError(f"{type(self.model).__name__}.fit does not take {list(others)}.")
        self.arguments_ = X, y, sample_weight
        return self

    def predict(self, X: Any) -> np.ndarray:
        """A `TransformedTargetRegressor` checks that its regressor has this method."""
        raise NotImplementedError

    def get_metadata_routing(self) -> Any:
        return self.model.get_metadata_routing()

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.model)


def _with_last(whole: Any, last: Any) -> Any:
    if not isinstance(whole, Pipeline | TransformedTargetRegressor):
        return last
    whole = copy(whole)
    if isinstance(whole, Pipeline):
        *earlier, (name, inner) = whole.steps
        whole.steps = [*earlier, (name, _with_last(inner, last))]
    elif hasattr(whole, "regressor_"):
        whole.regressor_ = _with_last(whole.regressor_, last)
        whole.regressor = clone(whole.regressor_)
    else:
        whole.regressor = _with_last(whole.regressor, last)
    return whole


def check_predicts_as_usual(estimator: Any, function: str) -> None:
    """Refuse to export a subclass that overrides a method of prediction."""
    for base in type(estimator).__mro__:
        own = [method for method in _PREDICTING if method in vars(base)]
        if own and not base.__module__.startswith(("jaxsvm.", "sklearn.")):
            name = type(estimator).__name__
            raise TypeError(f"{function} cannot convert {name}, which has its own {own[0]}.")
