"""From the user's `params`, `bounds` and `ard` to the space that is searched."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxsvm.dual.problem import NoSolution
from jaxsvm.estimators import labels
from jaxsvm.estimators.search.folds import Fold, of_present_classes
from jaxsvm.estimators.search.space import REACH, Parameter, Space, bounded
from jaxsvm.estimators.search.survey import Survey
from jaxsvm.estimators.search.tunable import Data
from jaxsvm.estimators.steps import Steps
from jaxsvm.estimators.svc import NuSVC, largest_nu
from jaxsvm.kernels import Kernel

_ROOM = 0.99  # of the largest feasible nu, at which one class has no free rows left


class Wishes(NamedTuple):
    """The user's arguments, for one combination of the `choices`."""

    params: Any
    bounds: Any
    ard: bool
    chosen: Collection[str]  # The names that this combination sets.
    elsewhere: Collection[str]  # The names that other combinations may have to tune.
    thresholded: bool  # Whether weighting the classes can raise the score.


class Selection:
    def __init__(self, survey: Survey, steps: Steps, wishes: Wishes) -> None:
        self._model, self._survey = steps.last, survey
        available = {steps.prefix + name: p for name, p in survey.available().items()}
        names = self._names(available, wishes)
        bounds = {} if wishes.bounds is None else wishes.bounds
        if not isinstance(bounds, dict) or not bounds.keys() <= {*names, *wishes.elsewhere}:
            raise ValueError(f"bounds must be a dict for some of {names}, got {bounds!r}.")
        self._given = [bounded(available[name], bounds.get(name)) for name in names]
        for p in self._given:
            if p.positive and p.name != "epsilon" and not (p.flat(p.value) > 0).all():
                raise ValueError(f"To be tuned, {p.name} must start above 0, got {p.value}.")
        self._tuned = survey.centre(self._given, wishes.ard, strict=not wishes.chosen)
        if wishes.params is None:
            self._tuned = [replace(p, descends=p.name != "class_weight") for p in self._tuned]
        self.per_feature = any(p.per_feature for p in self._tuned)

    def space(self, folds: list[Fold]) -> Space:
        """A nu for classes must be feasible in every fold, and on all rows for the refit."""
        if not isinstance(self._model, NuSVC):
            return Space(self._tuned)
        parts = self._survey.data, *(fold.training for fold in folds)
        most = _ROOM * min(_largest_nu(part, self._model.class_weight) for part in parts)
        return Space(
            [replace(p, high=min(p.high, most)) if p.name == "nu" else p for p in self._tuned]
        )

    def check_refit(self, params: dict[str, Any]) -> None:
        """Refuse a nu that is infeasible on all rows, which the folds' classes may yet allow."""
        if isinstance(self._model, NuSVC):
            own = self._model.get_params(deep=False) | params
            most = _largest_nu(self._survey.data, own["class_weight"])
            if own["nu"] > most and not np.isclose(own["nu"], most, rtol=1e-12, atol=0):
                raise NoSolution(
                    f"nu={own['nu']} is infeasible: on all rows it can be at most {most:.6g}."
                )

    def own_values(self) -> dict[str, Any]:
        return {p.name: p.value for p in self._given}

    def given(self, space: Space) -> dict[str, Any] | None:
        """The estimator's own values, if the user has set any, and they suit the data at all."""
        own, defaults = self._model.get_params(), type(self._model)().get_params()
        is_set = isinstance(own.get("kernel"), Kernel) or any(
            not np.array_equal(own[p.name], defaults[p.name]) for p in self._given
        )
        values = self.own_values()
        logarithms = space.point(values) - space.point({})
        return values if is_set and abs(logarithms).max(initial=0) < np.log(REACH) else None

    def relevances(self, params: dict[str, Any]) -> np.ndarray | None:
        if not self.per_feature:
            return None
        found = sum(params[p.name] for p in self._tuned if p.per_feature) * self._survey.variances()
        return found / (found.sum() or 1)

    def _names(self, available: dict[str, Parameter], wishes: Wishes) -> list[str]:
        if wishes.params is None:
            # A nu that suits some class weights may be infeasible with others.
            unset = getattr(self._model, "class_weight", "") is None and hasattr(self._model, "C")
            return [
                name
                for name, p in available.items()
                if name not in wishes.chosen
                and (p.name != "class_weight" or (unset and wishes.thresholded))
                and np.isfinite(p.flat(p.value)).all()
            ]
        given = [wishes.params] if isinstance(wishes.params, str) else wishes.params
        names = list(dict.fromkeys(given))
        if not (names or wishes.chosen) or not set(names) <= {*available, *wishes.elsewhere}:
            raise ValueError(
                f"params must be some of {list(available)}, got {names}. Discrete values go in "
                "choices."
            )
        return [name for name in names if name in available and name not in wishes.chosen]


def _largest_nu(data: Data, class_weight: Any) -> float:
    classes, codes = np.unique(data.y, return_inverse=True)
    stated = of_present_classes(class_weight, data.y)
    by_class = labels.class_weights(stated, classes, codes, data.weights)
    return largest_nu(by_class * np.bincount(codes, data.weights))
