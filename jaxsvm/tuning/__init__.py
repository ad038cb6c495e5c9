"""Tuning as pure functions: a cross-validated loss, a descent on it, and a path over C."""

from jaxsvm.tuning.descent import descend
from jaxsvm.tuning.folds import cv_loss
from jaxsvm.tuning.path import c_path

__all__ = ["c_path", "cv_loss", "descend"]
