"""Support vector machines in JAX that can be compiled, vmapped and differentiated."""

from jaxsvm import features, kernels
from jaxsvm.dual.problem import Status
from jaxsvm.estimators.linear import LinearSVC, LinearSVR
from jaxsvm.estimators.primal import PrimalSVC, PrimalSVR
from jaxsvm.estimators.search import GradientSearchCV
from jaxsvm.estimators.svc import SVC
from jaxsvm.machines.svc import fit_svc
from jaxsvm.primal.fit import fit_primal

__all__ = [
    "SVC",
    "GradientSearchCV",
    "LinearSVC",
    "LinearSVR",
    "PrimalSVC",
    "PrimalSVR",
    "Status",
    "features",
    "fit_primal",
    "fit_svc",
    "kernels",
]
