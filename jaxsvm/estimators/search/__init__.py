"""`GradientSearchCV` and its parts: the folds, the scores, the parameters and the strategy."""

from jaxsvm.estimators.search.estimator import GradientSearchCV

__all__ = ["GradientSearchCV"]
