"""What `KernelPCA`, `KernelKMeans` and the views of `KernelCCA` do around their functions."""

from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.utils import check_random_state

from jaxsvm.estimators import inputs, padding, stored
from jaxsvm.estimators.method import KernelMethod
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows, cast, count
from jaxsvm.kernels.wrappers import suited
from jaxsvm.unsupervised.base import Sums


class Padded(NamedTuple):
    kernel: Kernel
    rows: Rows
    weights: np.ndarray


class SummingEstimator(KernelMethod):
    """Once fitted, it sees a new row through weighted sums of the kernel over the training rows."""

    cache_size: float

    def _begin(self, X: Any, weights: np.ndarray) -> tuple[Sums, Padded]:
        """The sums, as yet without coefficients, and what the function takes."""
        kernel, rows, origin = self._kernel_and_rows(X, weights)
        self._remember(kernel, X)
        budget = inputs.number("cache_size", self.cache_size)
        working, padded = stored.padded_rows(kernel, rows, budget)
        sums = Sums(cast(suited(kernel, rows), np.float64), rows, origin, None)
        return sums, Padded(working, padded, padding.pad_last(weights, count(padded)))


def key_of(random_state: Any) -> jax.Array:
    return jax.random.key(check_random_state(random_state).randint(2**31 - 1))
