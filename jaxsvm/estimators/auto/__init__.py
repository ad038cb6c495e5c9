"""`AutoSVC` and `AutoSVR`, and the step that turns a table's columns into features for them."""

from jaxsvm.estimators.auto.estimator import AutoSVC, AutoSVR

__all__ = ["AutoSVC", "AutoSVR"]
