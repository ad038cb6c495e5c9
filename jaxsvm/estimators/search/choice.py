"""From the user's `params`, `bounds` and `ard` to the space that is searched."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from jaxsvm.estimators import labels
from jaxsvm.estimators.search.folds import Fold
from jaxsvm.estimators.search.space import REACH, Space, bounded
from jaxsvm.estimators.search.survey import Survey
from jaxsvm.estimators.steps import Steps
from jaxsvm.estimators.svc import largest_nu
from jaxsvm.kernels import Kernel

_ROOM = 0.99  # of the largest feasible nu, at which one class has no free rows left


class Choice:
    def __init__(self, survey: Survey, steps: Steps, names: Any, bounds: Any, ard: bool) -> None:
        self._model, self._survey = steps.last, survey
        available = {steps.prefix + name: p for name, p in survey.available().items()}
        if names is None:
            names = [
                name
                for name, p in available.items()
                if p.name != "class_weight" and np.isfinite(p.flat(p.value)).all()
            ]
        names = list(dict.fromkeys([names] if isinstance(names, str) else names))
        if not names or not set(names) <= available.keys():
            raise ValueError(f"params must be some of {list(available)}, got {names}.")
        bounds = {} if bounds is None else bounds
        if not isinstance(bounds, dict) or not bounds.keys() <= set(names):
            raise ValueError(f"bounds must be a dict for some of {names}, got {bounds!r}.")
        self._given = [bounded(available[name], bounds.get(name)) for name in names]
        for p in self._given:
            if p.positive and p.name != "epsilon" and not (p.flat(p.value) > 0).all():
                raise ValueError(f"To be tuned, {p.name} must start above 0, got {p.value}.")
        self._tuned = survey.centre(self._given, ard)
        self.per_feature = any(p.per_feature for p in self._tuned)

    @property
    def ignores_empty_columns(self) -> bool:
        """A named gamma, a vector of them and a user's own kernel may all depend on the width."""
        kernel, names = getattr(self._model, "kernel", None), [p.name for p in self._tuned]
        if not isinstance(kernel, str) or kernel == "precomputed" or self.per_feature:
            return False
        return kernel == "linear" or "gamma" in names or isinstance(self._model.gamma, float)

    def space(self, folds: list[Fold]) -> Space:
        """A nu for classes must be feasible in every fold."""
        if not (is_classifier(self._model) and hasattr(self._model, "nu")):
            return Space(self._tuned)
        most = _ROOM * min(map(self._largest_nu, folds))
        return Space(
            [replace(p, high=min(p.high, most)) if p.name == "nu" else p for p in self._tuned]
        )

    def given(self, space: Space) -> dict[str, Any] | None:
        """The estimator's own values, if the user has set any, and they suit the data at all."""
        own, defaults = self._model.get_params(), type(self._model)().get_params()
        is_set = isinstance(own.get("kernel"), Kernel) or any(
            repr(own[p.name]) != repr(defaults[p.name]) for p in self._given
        )
        values = {p.name: p.value for p in self._given}
        logarithms = space.point(values) - space.point({})
        return values if is_set and abs(logarithms).max() < np.log(REACH) else None

    def relevances(self, params: dict[str, Any]) -> np.ndarray | None:
        if not self.per_feature:
            return None
        found = sum(params[p.name] for p in self._tuned if p.per_feature) * self._survey.variances()
        return found / (found.sum() or 1)

    def _largest_nu(self, fold: Fold) -> float:
        _, y, weights = fold.training
        classes, codes = np.unique(y, return_inverse=True)
        stated = fold.class_weight(self._model.class_weight)
        by_class = labels.class_weights(stated, classes, codes, weights)
        return largest_nu(by_class * np.bincount(codes, weights))
