"""`AutoSVC` and `AutoSVR`, and the step that turns a table's columns into features for them."""

from jaxsvm.estimators.auto.classifier import AutoSVC
from jaxsvm.estimators.auto.regressor import AutoSVR

__all__ = ["AutoSVC", "AutoSVR"]
