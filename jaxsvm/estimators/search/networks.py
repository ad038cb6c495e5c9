"""Learning a kernel's large arrays, such as a network's weights, before the search proper.

So many parameters would fit the very rows that score them. So they are learned from each half of
the rows, for as long as that helps on the other half, and a fold is scored with the values from the
half that lacks its held-out rows. The best estimator gets those that were learned from all rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from jaxsvm.estimators.search.survey import Survey
from jaxsvm.kernels import Kernel, parameters
from jaxsvm.tuning.learning import Course
from jaxsvm.tuning.space import Parameter

_FEW = 16  # Up to so many entries of arrays descend on the folds, as single numbers do.

Split = tuple[np.ndarray, np.ndarray]


class Learned(NamedTuple):
    """The arrays' values, by the names that the SVM's `set_params` knows."""

    of_all: dict[str, Any]
    of_halves: list[dict[str, Any]]
    splits: list[Split]  # Each holds out rows of only one half.
    halves: list[int]  # For each fold, the half whose values it gets.

    @classmethod
    def of(
        cls,
        survey: Survey,
        tuned: list[Parameter],
        get_splits: Callable[[], list[Split]],
        groups: Any,
        until: float,
    ) -> Self | None:
        """Learn the arrays among the tuned parameters, if they are large and there are targets."""
        fields = [p for p in tuned if p.path]
        arrays = [p for p in fields if not p.per_feature and len(p.flat(p.value)) > 1]
        if sum(len(p.flat(p.value)) for p in arrays) <= _FEW or survey.kernel is None:
            return None
        if (examples := survey.examples(groups)) is None:
            return None
        half_of_row, splits, halves = _dealt(get_splits(), len(survey.data.y))
        course, first = Course.for_fields(survey.kernel, fields, examples), half_of_row == 0
        given = examples, np.random.default_rng(0), until, lambda *_: None
        found = course.run(*given, first_half=first[survey.costs() > 0])

        def values_in(kernel: Kernel) -> dict[str, Any]:
            own = {field.path: field.value for field in parameters.fields(kernel)}
            return {p.name: p.decoded(p.encoded(p.flat(own[str(p.path)]))) for p in arrays}

        of_halves = [values_in(half.kernel) for half in found.of_halves]
        return cls(values_in(found.kernel), of_halves, splits, halves)


def _dealt(splits: list[Split], n: int) -> tuple[np.ndarray, list[Split], list[int]]:
    """Deal the folds' held-out rows to two halves in turn. A row stays where it was first put."""
    half_of_row, kept, halves = np.full(n, -1), [], []
    for k, (train, test) in enumerate(splits):
        test = np.arange(n)[test]
        own = k % 2 if np.mean(half_of_row[test] == 1 - k % 2) <= 0.75 else 1 - k % 2
        test = test[half_of_row[test] != 1 - own]
        half_of_row[test] = own
        kept.append((train, test))
        halves.append(1 - own)
    return half_of_row, kept, halves
