"""One combination of a search's discrete choices: its estimator, its space and its folds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import clone

from jaxsvm.estimators.search.folds import make_folds, seen_by_last, template_of
from jaxsvm.estimators.search.metadata import Metadata
from jaxsvm.estimators.search.results import Record
from jaxsvm.estimators.search.scoring import Scoring
from jaxsvm.estimators.search.selection import Selection, Wishes
from jaxsvm.estimators.search.survey import Survey
from jaxsvm.estimators.search.trials import Allowance, Trials
from jaxsvm.estimators.search.tunable import checked_data
from jaxsvm.estimators.steps import Steps


@dataclass
class Shared:
    """What all candidates have in common."""

    X: Any
    y: np.ndarray
    metadata: Metadata
    scoring: Scoring
    split: Callable[[], list[tuple[Any, Any]]]

    @cached_property
    def splits(self) -> list[tuple[Any, Any]]:
        """They are made after the estimator has checked the data, since its errors say more."""
        return self.split()


class Candidate:
    def __init__(
        self, estimator: Any, chosen: dict[str, Any], shared: Shared, wishes: Wishes
    ) -> None:
        self._unfitted, self._chosen, self._shared = Steps(estimator), chosen, shared
        given = shared.X, shared.y, shared.metadata.fit, shared.metadata.weights
        self._steps, self._data = seen_by_last(self._unfitted, *given)
        checked = checked_data(clone(self._steps.last), self._data)
        self.survey, self.y = Survey(self._steps.last, checked), checked.y
        self.has_groups = bool(shared.metadata.split)
        self.selection = Selection(self.survey, self._steps, wishes)

    def trials(self, allowance: Allowance, note: Callable[["Candidate", Record], None]) -> Trials:
        shared, last, named = self._shared, self._steps.last, self.selection.per_feature
        data = shared.X, shared.y, shared.metadata, shared.splits
        template = template_of(last, self.y)
        folds = make_folds(
            self._unfitted, *data, template=template, named=named, main=shared.scoring.main
        )
        names = self._steps.column_names(len(self.survey.variances())) if named else []
        devices = last._layout().device_list if hasattr(last, "mesh") else []

        def on_record(record: Record) -> None:
            own = {self._steps.prefix + name: value for name, value in record.params.items()}
            note(self, record._replace(params=self._chosen | own))

        space = self.selection.space(folds)
        check = self.selection.check_refit
        return Trials(space, folds, shared.scoring, names, allowance, devices, check, on_record)

    def unfitted(self, params: dict[str, Any]) -> Any:
        return clone(self._unfitted.with_last(self._last_with(params)))

    def fitted(self, params: dict[str, Any]) -> Any:
        return self._steps.with_last(self._last_with(params).fit(*self._data))

    def relevances(self, params: dict[str, Any]) -> np.ndarray | None:
        return self.selection.relevances(self._tuned(params))

    def _last_with(self, params: dict[str, Any]) -> Any:
        return clone(self._steps.last).set_params(**self._tuned(params))

    def _tuned(self, params: dict[str, Any]) -> dict[str, Any]:
        """As the last step names them."""
        prefix = self._steps.prefix
        return {k.removeprefix(prefix): v for k, v in params.items() if k not in self._chosen}
