"""Tuning as functions: estimates of the test loss, a descent, a path over C, kernel learning."""

from jaxsvm.tuning.descent import descend
from jaxsvm.tuning.estimates import leave_one_out, radius_margin
from jaxsvm.tuning.learning import learn_kernel
from jaxsvm.tuning.refits import c_path, cv_loss

__all__ = ["c_path", "cv_loss", "descend", "learn_kernel", "leave_one_out", "radius_margin"]
