"""One combination of a search's discrete choices, and the parameters that are tuned for it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import clone, is_outlier_detector

from jaxsvm.dual.problem import NoSolution
from jaxsvm.estimators import inputs, labels
from jaxsvm.estimators.search.folds import Fold, Metadata, of_present_classes, seen_by_last
from jaxsvm.estimators.search.halves import Halves, are_many, arrays_among, learned_arrays
from jaxsvm.estimators.search.results import Record
from jaxsvm.estimators.search.scoring import Scoring
from jaxsvm.estimators.search.survey import Survey
from jaxsvm.estimators.search.tunable import Data, checked_data
from jaxsvm.estimators.steps import Steps
from jaxsvm.estimators.svc import NuSVC, largest_nu
from jaxsvm.kernels import Kernel
from jaxsvm.tuning.space import REACH, Parameter, Space, bounded

_ROOM = 0.99  # The share of the largest feasible nu that is allowed. At 1, no row would be free.


@dataclass
class Shared:
    """What all candidates of one search have in common."""

    search: Any  # The `GradientSearchCV`, for its arguments.
    X: Any
    y: np.ndarray
    metadata: Metadata
    scoring: Scoring
    split: Callable[..., list[tuple[Any, Any]]]
    records: list[Record] = field(default_factory=list)

    @cached_property
    def splits(self) -> list[tuple[Any, Any]]:
        """The (train, test) pairs. They are made after the SVM's own checks, which say more."""
        return self.split(self.X, self.y, **self.metadata.split)

    @cached_property
    def halves(self) -> Halves:
        return Halves.of(self.splits, len(self.y))

    @property
    def has_scores(self) -> bool:
        """Whether any evaluation so far had a solution."""
        return any(record.scores for record in self.records)


class Candidate:
    """An estimator on which the `chosen` values of the search's `choices` have been set.

    `other_names` are the parameters of the other candidates, which `params` and `bounds` may name.
    A network's weights are learned at once, `until` this time, and then count as chosen.
    """

    def __init__(
        self,
        estimator: Any,
        chosen: dict[str, Any],
        shared: Shared,
        other_names: Collection[str],
        until: float,
    ) -> None:
        self.unfitted_steps, self._chosen, self.shared = Steps(estimator), chosen, shared
        given = shared.X, shared.y, shared.metadata.fit, shared.metadata.weights
        self.steps, self._data = seen_by_last(self.unfitted_steps, *given)
        self.model = self.steps.last
        self.survey = Survey(self.model, checked_data(self.model, self._data))
        self._given = self._selected(other_names)
        self.learned: list[dict[str, Any]] = []  # The arrays from each half, if there are many.
        if self._learns(arrays_among(self._given)):
            self._learn_arrays(until)
        ard = inputs.choice("ard", shared.search.ard, (True, False))
        self._tuned = self.survey.centre(self._given, ard, strict=not chosen)
        if shared.search.params is None:
            self._tuned = [replace(p, descends=p.name != "class_weight") for p in self._tuned]
        self.per_feature = [p for p in self._tuned if p.per_feature]
        self.has_many_gammas = self._learns(self.per_feature)

    @property
    def halves(self) -> Halves | None:
        """The halves of the rows, if the folds get parameters that were learned from them."""
        return self.shared.halves if self.learned or self.has_many_gammas else None

    def space(self, folds: list[Fold]) -> Space:
        """Build the space to search. A nu must be feasible in every fold, and on all rows."""
        if not isinstance(self.model, NuSVC):
            return Space(self._tuned)
        parts = self.survey.data, *(fold.training for fold in folds)
        most = _ROOM * min(_largest_nu(part, self.model.class_weight) for part in parts)
        return Space(
            [replace(p, high=min(p.high, most)) if p.name == "nu" else p for p in self._tuned]
        )

    def check_refit(self, params: dict[str, Any]) -> None:
        """Refuse a nu that is infeasible on all rows, which the folds' classes may yet allow."""
        if isinstance(self.model, NuSVC):
            own = self.model.get_params(deep=False) | params
            most = _largest_nu(self.survey.data, own["class_weight"])
            if own["nu"] > most and not np.isclose(own["nu"], most, rtol=1e-12, atol=0):
                raise NoSolution(
                    f"nu={own['nu']} is infeasible: on all rows it can be at most {most:.6g}."
                )

    def users_start(self, space: Space) -> dict[str, Any] | None:
        """Give the estimator's own values, if the user has set any and they are within reach."""
        own, defaults = self.model.get_params(), type(self.model)().get_params()
        is_set = isinstance(own.get("kernel"), Kernel) or any(
            not np.array_equal(own[p.name], defaults[p.name]) for p in self._given
        )
        values = {p.name: p.value for p in self._given}
        logarithms = space.point(values) - space.point({})
        return values if is_set and abs(logarithms).max(initial=0) < np.log(REACH) else None

    def full_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Name the SVM's tuned parameters as the whole estimator does, and add the choices."""
        return self._chosen | {self.steps.prefix + name: value for name, value in params.items()}

    def unfitted(self, params: dict[str, Any]) -> Any:
        """Build the whole estimator, with these parameters for its SVM."""
        return clone(self.unfitted_steps.with_last(clone(self.model).set_params(**params)))

    def fitted(self, params: dict[str, Any]) -> Any:
        """Fit the SVM with these parameters on all rows, and join it to the fitted steps."""
        return self.steps.with_last(clone(self.model).set_params(**params).fit(*self._data))

    def relevances(self, params: dict[str, Any]) -> np.ndarray | None:
        """Compute each feature's share of Σ gamma · variance, if each has its own gamma."""
        if not self.per_feature:
            return None
        found = sum(params[p.name] for p in self.per_feature) * self.survey.variances()
        return found / (found.sum() or 1)

    def _learns(self, arrays: list[Parameter]) -> bool:
        return are_many(arrays) and not is_outlier_detector(self.model)

    def _learn_arrays(self, deadline: float) -> None:
        halves, groups = self.shared.halves, self.shared.metadata.split.get("groups")
        *self.learned, values = learned_arrays(self.survey, self._given, halves, groups, deadline)
        self.model, self._chosen = clone(self.model).set_params(**values), self.full_params(values)
        self._given = [p for p in self._given if p.name not in values]
        self.survey = Survey(self.model, self.survey.data)

    def _selected(self, other_names: Collection[str]) -> list[Parameter]:
        """List the parameters that the search's `params` selects, with its `bounds`."""
        search = self.shared.search
        available = {self.steps.prefix + p.name: p for p in self.survey.available()}
        if search.params is None:
            names = [name for name, p in available.items() if self._is_tuned_by_default(p)]
        else:
            names = [search.params] if isinstance(search.params, str) else [*search.params]
            if not (names or self._chosen) or not set(names) <= {*available, *other_names}:
                raise ValueError(
                    f"params must be some of {list(available)}, got {names}. Discrete values go in "
                    "choices."
                )
        names = [name for name in dict.fromkeys(names) if name in available.keys() - self._chosen]
        bounds = {} if search.bounds is None else search.bounds
        if not isinstance(bounds, dict) or not bounds.keys() <= {*names, *other_names}:
            raise ValueError(f"bounds must be a dict for some of {names}, got {bounds!r}.")
        selected = [bounded(available[name], bounds.get(name)) for name in names]
        for p in selected:
            if p.positive and p.name != "epsilon" and not (p.flat(p.value) > 0).all():
                raise ValueError(f"To be tuned, {p.name} must start above 0, got {p.value}.")
        return selected

    def _is_tuned_by_default(self, parameter: Parameter) -> bool:
        if parameter.name != "class_weight":
            return bool(np.isfinite(parameter.flat(parameter.value)).all())
        # A nu that suits some class weights may be infeasible with others.
        is_free = self.model.class_weight is None and hasattr(self.model, "C")
        return is_free and self.shared.scoring.thresholded


def _largest_nu(data: Data, class_weight: Any) -> float:
    classes, codes = np.unique(data.y, return_inverse=True)
    stated = of_present_classes(class_weight, data.y)
    by_class = labels.class_weights(stated, classes, codes, data.weights)
    return largest_nu(by_class * np.bincount(codes, data.weights))
