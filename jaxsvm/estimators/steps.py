"""An estimator taken apart into its last step, which is the SVM, and the steps before it."""

from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils import get_tags


class Steps:
    """The parts are those of `whole` itself, so fitting them fits it."""

    def __init__(self, whole: Any) -> None:
        self.whole, self.last, self.prefix, earlier = whole, whole, "", []
        while isinstance(self.last, Pipeline):
            *others, (name, self.last) = self.last.steps
            earlier += [step for _, step in others if step not in (None, "passthrough")]
            self.prefix += f"{name}__"
        self._earlier = make_pipeline(*earlier) if earlier else None

    @property
    def transforms(self) -> bool:
        return self._earlier is not None

    def unfitted(self) -> "Steps":
        return Steps(clone(self.whole))

    def fit_transform(self, X: Any, y: np.ndarray) -> Any:
        return X if self._earlier is None else self._earlier.fit_transform(X, y)

    def transform(self, X: Any) -> Any:
        return X if self._earlier is None else self._earlier.transform(X)

    def column_names(self, width: int) -> list[Any]:
        """Names by which the columns that the last step sees can be matched between folds."""
        steps = [step for _, step in self._earlier.steps] if self._earlier else []
        # Steps that learn nothing give every fold the same columns.
        while steps and not get_tags(steps[0]).requires_fit:
            steps.pop(0)
        if not steps:
            return list(range(width))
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
