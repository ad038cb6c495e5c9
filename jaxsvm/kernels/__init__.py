"""Kernels: the similarity of two rows, as frozen pytrees that compare by value.

`kernel(A, B)` is the Gram matrix. `+`, `*` and multiplication by a positive weight give kernels.
"""

from jaxsvm.kernels.base import Kernel, positive, static
from jaxsvm.kernels.distances import RBF, Laplacian, Matern, PoweredExponential
from jaxsvm.kernels.parameters import constrain, unconstrain
from jaxsvm.kernels.precomputed import Precomputed
from jaxsvm.kernels.strings import Spectrum, Subsequence
from jaxsvm.kernels.trees import SubsetTree
from jaxsvm.kernels.vectors import Linear, Polynomial, Sigmoid
from jaxsvm.kernels.wrappers import Normalized, Transformed

__all__ = [
    "RBF",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "Normalized",
    "Polynomial",
    "PoweredExponential",
    "Precomputed",
    "Sigmoid",
    "Spectrum",
    "Subsequence",
    "SubsetTree",
    "Transformed",
    "constrain",
    "positive",
    "static",
    "unconstrain",
]
