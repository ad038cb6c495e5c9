"""Tuning as functions: estimates of the test loss, a descent, a path over C, kernel learning."""

from jaxsvm.tuning.descent import descend
from jaxsvm.tuning.learning import learn_kernel
from jaxsvm.tuning.radius import radius_margin
from jaxsvm.tuning.refits import c_path, cv_loss
from jaxsvm.tuning.span import influence, leave_one_out

__all__ = [
    "c_path",
    "cv_loss",
    "descend",
    "influence",
    "learn_kernel",
    "leave_one_out",
    "radius_margin",
]
