"""Tuning as pure functions: estimates of the test loss, a descent on them, and a path over C."""

from jaxsvm.tuning.descent import descend
from jaxsvm.tuning.folds import cv_loss
from jaxsvm.tuning.path import c_path
from jaxsvm.tuning.radius import radius_margin
from jaxsvm.tuning.span import leave_one_out

__all__ = ["c_path", "cv_loss", "descend", "leave_one_out", "radius_margin"]
