"""The last steps of an `AutoSVC` or `AutoSVR`: a search on real folds, for its few parameters."""

import time
from typing import Any

import numpy as np
from sklearn.base import clone, is_regressor

from jaxsvm.dual.gram import BLOCK
from jaxsvm.estimators.search import GradientSearchCV
from jaxsvm.estimators.search.candidate import Candidate
from jaxsvm.estimators.search.space import Space
from jaxsvm.estimators.search.starts import Rough
from jaxsvm.tuning.left_out import SAMPLE, Examples, tamed

_ROWS, _FOLDS = 3000, 5  # The most of each.
# The kernel has seen these rows, so a long descent would follow its overfitting to a huge C.
# A third of the evaluations may be starts, so only a long table gets a second.
_EVALUATIONS, _WITH_MANY_ROWS, _WITH_CLASS_WEIGHTS = 4, 6, 16


class _Refinement(GradientSearchCV):
    """It starts from the estimator's own values, and keeps the shape of its kernel."""

    _fixed = "kernel__power", "kernel__projection"

    def _rough(self, candidate: Candidate, space: Space, deadline: float) -> Rough:
        """A second start is narrower, since more rows than a sample has can resolve more."""
        values, samples = candidate.selection.own_values(), len(candidate.y) / SAMPLE
        gamma = values["kernel__gamma"] * max(samples, 1) ** 0.5
        return Rough(values | {"kernel__gamma": gamma}, informative=True, pace=0)


def refined(
    svm: Any,
    examples: Examples,
    y: np.ndarray,
    random: np.random.Generator,
    deadline: float,
    thresholded: bool,
    options: dict[str, Any],
) -> tuple[Any, list[dict[str, Any]]]:
    """The SVM with the best parameters, unfitted, and a record of the steps."""
    rows = examples.sample(np.arange(len(y)), _ROWS, random)
    rows = rows[y[rows].argsort(kind="stable")]
    # The search scales a regressor's `tol` by the targets itself.
    plain = clone(svm).set_params(tol=1e-3)
    if is_regressor(svm):
        y, k = tamed(y), min(_FOLDS, len(rows) // 2)
    else:
        # Every fold needs a row of every class, so a class of one row is left out.
        classes, sizes = np.unique(y[rows], return_counts=True)
        classes, sizes = classes[sizes > 1], sizes[sizes > 1]
        rows = rows[np.isin(y[rows], classes)]
        k = int(sizes.min(initial=_FOLDS)) * (len(classes) > 1)
        if isinstance(stated := svm.class_weight, dict):
            plain.class_weight = {label: stated.get(label, 1) for label in classes.tolist()}
    k = min(k, 3) if len(rows) > BLOCK else k  # Long folds vary less, and cost more.
    if k < 2 or (seconds := deadline - time.monotonic()) <= 0:
        return svm, []
    held = [np.arange(len(rows)) % k == fold for fold in range(k)]
    evaluations = _WITH_MANY_ROWS if len(rows) > BLOCK else _EVALUATIONS
    evaluations = _WITH_CLASS_WEIGHTS if thresholded else evaluations
    limits: dict[str, Any] = dict(max_evaluations=evaluations, max_time=seconds, refit=False)
    search = _Refinement(plain, cv=[(~test, test) for test in held], **limits, **options)
    search.fit(examples.rows[rows], y[rows])
    steps = [
        dict(stage="validation", loss=step["loss"], C=step["C"], score=step["score"])
        for step in search.history_
    ]
    return svm.set_params(**search.best_params_), steps
