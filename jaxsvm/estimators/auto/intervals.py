"""Conformal prediction intervals, whose width follows a model of the held-out errors' size.

See Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018), Distribution-free predictive inference
for regression, section 5.2.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import cross_val_predict

from jaxsvm.estimators.auto.numbers import Numbers
from jaxsvm.gram.evaluation import HostRows

_NEIGHBOURS, _COMPARED = 3, 1024  # A row's novelty is its distance to so many, among so many.
_FEWEST = 10  # Fewer held-out rows give no model of the errors.
_SLAB = 4096  # The rows whose distances are held at once.


class Spread(NamedTuple):
    """The log of an error's size is linear in the features, the prediction and the novelty."""

    curves: list[Numbers]  # Of the prediction and of the novelty.
    coef: np.ndarray
    limits: np.ndarray  # The lowest and the highest value of that logarithm.
    ratios: np.ndarray  # The held-out errors over their expected sizes.
    weights: np.ndarray

    @classmethod
    def fitted(
        cls, features: np.ndarray, signs: list[np.ndarray], errors: np.ndarray, weights: np.ndarray
    ) -> Self:
        """`signs` holds the held-out predictions and their rows' novelty."""
        curves, sizes = [Numbers.of(values, 4) for values in signs], abs(errors)
        terms = _terms(curves, features, signs)
        coef, logs = np.zeros(terms.shape[1]), np.zeros(len(sizes))
        if len(sizes) >= _FEWEST and sizes.any():
            # The constant keeps the tiny errors from deciding the fit.
            targets = np.log(sizes + np.median(sizes[sizes > 0]) / 2)
            found = RidgeCV(len(sizes) ** 0.5 * np.geomspace(0.1, 1e3, 9)).fit(terms, targets)
            logs = cross_val_predict(Ridge(found.alpha_), terms, targets) - found.intercept_
            coef = found.coef_
        limits, order = np.array([logs.min(), logs.max() + 1]), (sizes / np.exp(logs)).argsort()
        return cls(curves, coef, limits, (sizes / np.exp(logs))[order], weights[order])

    def half_widths(self, features: np.ndarray, signs: list[np.ndarray], coverage: float) -> Any:
        if (level := coverage * (1 + 1 / len(self.ratios))) > 1:
            raise ValueError(
                f"{len(self.ratios)} held-out rows support a coverage of at most "
                f"{coverage / level:.4g}, got {coverage}."
            )
        ratio = np.quantile(self.ratios, level, weights=self.weights, method="inverted_cdf")
        return ratio * np.exp((_terms(self.curves, features, signs) @ self.coef).clip(*self.limits))


def novelty(svm: Any, features: np.ndarray) -> np.ndarray:
    """Measure how far rows are from the nearest support vectors, in the kernel's space."""
    if len(vectors := svm.support_vectors_) < _NEIGHBOURS:
        return np.zeros(len(features))
    known = HostRows.of(svm.kernel_, vectors[:: len(vectors) // _COMPARED + 1].astype(float))

    def of(part: np.ndarray) -> np.ndarray:
        new = HostRows.of(svm.kernel_, part)
        distances = np.partition(known.diagonal() - 2 * new.gram(known), _NEIGHBOURS - 1)
        return distances[:, :_NEIGHBOURS].mean(1) + new.diagonal()

    return np.concatenate([of(features[k : k + _SLAB]) for k in range(0, len(features), _SLAB)])


def _terms(curves: list[Numbers], features: np.ndarray, signs: list[np.ndarray]) -> np.ndarray:
    return np.hstack([features, *map(Numbers.features_of, curves, signs)])
