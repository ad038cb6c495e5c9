"""Keeping many parameters, such as a network's weights, away from the rows that score them.

They would fit those very rows. So they are learned from each half of the rows, for as long as that
helps on the other half, and a fold is scored with the values from the half that lacks its held-out
rows. The best estimator gets those that were learned from all rows.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from jaxsvm.estimators.search.survey import Survey
from jaxsvm.kernels import Kernel, parameters
from jaxsvm.tuning.learning import Course
from jaxsvm.tuning.space import Parameter

_FEW = 16  # Up to so many entries of arrays descend on the folds, as single numbers do.

Split = tuple[np.ndarray, np.ndarray]


class Halves(NamedTuple):
    first: np.ndarray  # A mask of the rows in the first half.
    splits: list[Split]  # Each holds out rows of only one half.
    of_folds: list[int]  # For each fold, the other half, whose values it gets.

    @classmethod
    def of(cls, splits: list[Split], n: int) -> Self:
        """Deal the folds' held-out rows to the halves in turn. No row changes its half."""
        half_of_row, kept, others = np.full(n, -1), [], []
        for k, (train, test) in enumerate(splits):
            test = np.arange(n)[test]
            own = k % 2 if np.mean(half_of_row[test] == 1 - k % 2) <= 0.75 else 1 - k % 2
            test = test[half_of_row[test] != 1 - own]
            half_of_row[test] = own
            kept.append((train, test))
            others.append(1 - own)
        return cls(half_of_row == 0, kept, others)


def are_many(arrays: list[Parameter]) -> bool:
    return sum(len(p.flat(p.value)) for p in arrays) > _FEW


def arrays_among(tuned: list[Parameter]) -> list[Parameter]:
    """List the kernel's fields that have several entries, but not one for each feature."""
    return [p for p in tuned if p.path and not p.per_feature and len(p.flat(p.value)) > 1]


def learned_arrays(
    survey: Survey, tuned: list[Parameter], halves: Halves, groups: Any, deadline: float
) -> list[dict[str, Any]]:
    """Give the arrays' values by name: from the first half, from the second, and from all rows."""
    examples = survey.examples(groups)
    assert survey.kernel is not None and examples is not None
    course = Course.for_fields(survey.kernel, [p for p in tuned if p.path], examples)
    given = examples, np.random.default_rng(0), deadline, lambda *_: None
    found = course.run(*given, first_half=halves.first[survey.costs() > 0])

    def values_in(kernel: Kernel) -> dict[str, Any]:
        own = {field.path: field.value for field in parameters.fields(kernel)}
        return {p.name: p.decoded(p.encoded(p.flat(own[str(p.path)]))) for p in arrays_among(tuned)}

    return [values_in(result.kernel) for result in (*found.of_halves, found)]
