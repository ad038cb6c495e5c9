"""Tuning as pure functions: estimates of the test loss, a descent on them, and a path over C."""

from jaxsvm.tuning.descent import descend
from jaxsvm.tuning.estimates import leave_one_out, radius_margin
from jaxsvm.tuning.refits import c_path, cv_loss

__all__ = ["c_path", "cv_loss", "descend", "leave_one_out", "radius_margin"]
