"""Kernels: the similarity of two rows, as frozen pytrees that compare by value.

`kernel(A, B)` is the Gram matrix. `+`, `*` and multiplication by a positive weight give kernels.
"""

from jaxsvm.kernels.base import Kernel, positive, static
from jaxsvm.kernels.parameters import constrain, unconstrain
from jaxsvm.kernels.precomputed import Precomputed
from jaxsvm.kernels.vectors import RBF, Linear, Polynomial, Sigmoid

__all__ = [
    "RBF",
    "Kernel",
    "Linear",
    "Polynomial",
    "Precomputed",
    "Sigmoid",
    "constrain",
    "positive",
    "static",
    "unconstrain",
]
