"""Support vector machines in JAX that can be compiled, vmapped and differentiated."""

from jaxsvm import kernels
from jaxsvm.dual.problem import Status
from jaxsvm.estimators.search import GradientSearchCV
from jaxsvm.estimators.svc import SVC
from jaxsvm.machines.svc import fit_svc

__all__ = ["SVC", "GradientSearchCV", "Status", "fit_svc", "kernels"]
