"""From a user's labels and class weights to targets of ±1, and from scores back to labels."""

from typing import Any

import numpy as np
from sklearn.utils import compute_class_weight

ABSENT = -1e9  # The log-probability of a class that had no weight.


def class_weights(
    class_weight: Any, classes: np.ndarray, codes: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Compute each class's factor on C, and check that two classes are left with weight."""
    present = _present(classes, codes, weights)
    if isinstance(class_weight, str) and class_weight == "balanced":
        by_class, totals = np.ones(len(classes)), np.bincount(codes, weights, len(classes))[present]
        by_class[present] = totals.sum() / (len(totals) * totals)
    else:
        by_class = stated_weights(class_weight, classes)
    _present(classes, codes, weights * by_class[codes])
    return by_class


def stated_weights(class_weight: Any, classes: np.ndarray) -> np.ndarray:
    """Check a `class_weight` that is a dict or None, and return the factor of each class."""
    if class_weight is None:
        return np.ones(len(classes))
    if not isinstance(class_weight, dict):
        raise ValueError(f"class_weight must be a dict, 'balanced' or None, got {class_weight!r}.")
    by_class = compute_class_weight(class_weight, classes=classes, y=classes)
    if not (np.isfinite(by_class) & (by_class >= 0)).all():
        raise ValueError(f"Each class_weight must be finite and zero or more, got {by_class}.")
    return by_class


def against_rest(codes: np.ndarray, n_classes: int) -> np.ndarray:
    """Make a column of ±1 for each class, or with two classes only for the second."""
    columns = np.arange(n_classes) if n_classes > 2 else np.array([1])
    return np.where(codes[:, None] == columns, 1.0, -1.0)


def with_absent(coef: np.ndarray, intercept: np.ndarray, present: np.ndarray) -> tuple[Any, Any]:
    """Let each class that had no weight score 1 below the mean of the others, and never win."""
    mean_coef, mean_intercept = coef[present].mean(0), intercept[present].mean()
    return np.where(present[:, None], coef, mean_coef), np.where(
        present, intercept, mean_intercept - 1
    )


def decisions(scores: np.ndarray) -> np.ndarray:
    """Check (rows, outputs) scores, and give them the shape that scikit-learn does."""
    if not np.isfinite(scores).all():
        raise ValueError("X gave scores of NaN or infinity. Scale it as the training rows were.")
    return scores[:, 0] if scores.shape[1] == 1 else scores


def predicted(classes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Choose the class with the highest score, or by the sign of a single score."""
    return classes[scores.argmax(1) if scores.ndim == 2 else (scores > 0).astype(int)]


def _present(classes: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return a mask of the classes that have weight, of which there must be two."""
    present = np.bincount(codes, weights, len(classes)) > 0
    if present.sum() < 2:
        raise ValueError(
            f"A classifier needs 2 classes with weight above zero, got {present.sum()} class."
        )
    return present
