"""`LocalSVC` and `LocalSVR`: kernel SVMs whose time is linear in the rows."""

from jaxsvm.estimators.local.estimators import LocalSVC, LocalSVR

__all__ = ["LocalSVC", "LocalSVR"]
