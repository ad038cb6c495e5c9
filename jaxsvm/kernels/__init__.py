"""Kernels: the similarity of two rows, as frozen pytrees that compare by value.

`kernel(A, B)` is the Gram matrix. `+`, `*`, `/` and `**` give kernels.
"""

from jaxsvm.kernels.base import Constant, Kernel, positive, static
from jaxsvm.kernels.columns import OnColumns
from jaxsvm.kernels.distances import RBF, Laplacian, Matern, Periodic, PoweredExponential
from jaxsvm.kernels.graphs import WeisfeilerLehman
from jaxsvm.kernels.parameters import constrain, unconstrain
from jaxsvm.kernels.precomputed import Precomputed
from jaxsvm.kernels.series import GlobalAlignment
from jaxsvm.kernels.strings import Spectrum, Subsequence
from jaxsvm.kernels.trees import SubsetTree
from jaxsvm.kernels.vectors import Linear, Polynomial, Sigmoid
from jaxsvm.kernels.wrappers import Normalized, Transformed

__all__ = [
    "RBF",
    "Constant",
    "GlobalAlignment",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "Normalized",
    "OnColumns",
    "Periodic",
    "Polynomial",
    "PoweredExponential",
    "Precomputed",
    "Sigmoid",
    "Spectrum",
    "Subsequence",
    "SubsetTree",
    "Transformed",
    "WeisfeilerLehman",
    "constrain",
    "positive",
    "static",
    "unconstrain",
]
