"""The methods of a search that its refitted best estimator answers."""

from typing import Any

import numpy as np
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted


def if_refitted(method: str) -> Any:
    """Offer a method only if the search refits, and its estimator has this one."""

    def check(search: Any) -> bool:
        if not search.refit:
            raise AttributeError("With refit=False there is no best_estimator_ to predict with.")
        return hasattr(getattr(search, "best_estimator_", search.estimator), method)

    return available_if(check)


class RefittedMixin:
    """Predictions with `best_estimator_`."""

    best_estimator_: Any

    @if_refitted("predict")
    def predict(self, X: Any) -> np.ndarray:
        """Predict with the best estimator.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, as the estimator takes them.

        Returns
        -------
        predictions : ndarray of shape (n_queries,)
            The predicted labels or targets.
        """
        check_is_fitted(self)
        return self.best_estimator_.predict(X)

    @if_refitted("decision_function")
    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the best estimator's decision values.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, as the estimator takes them.

        Returns
        -------
        values : ndarray
            The result of `best_estimator_.decision_function`, with an entry or a row for each row
            of X.
        """
        check_is_fitted(self)
        return self.best_estimator_.decision_function(X)

    @if_refitted("predict_proba")
    def predict_proba(self, X: Any) -> np.ndarray:
        """Compute the best estimator's class probabilities.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, as the estimator takes them.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes)
            The probability of each class, in the order of `classes_`.
        """
        check_is_fitted(self)
        return self.best_estimator_.predict_proba(X)

    @if_refitted("predict_log_proba")
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Compute the logarithms of the best estimator's class probabilities.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, as the estimator takes them.

        Returns
        -------
        log_probabilities : ndarray of shape (n_queries, n_classes)
            The log-probability of each class, in the order of `classes_`.
        """
        check_is_fitted(self)
        return self.best_estimator_.predict_log_proba(X)

    @if_refitted("score_samples")
    def score_samples(self, X: Any) -> np.ndarray:
        """Compute the best outlier detector's scores.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The rows, as the estimator takes them.

        Returns
        -------
        scores : ndarray of shape (n_queries,)
            The result of `best_estimator_.score_samples`, which is lower for outliers.
        """
        check_is_fitted(self)
        return self.best_estimator_.score_samples(X)
