"""The leave-one-out loss of a least-squares SVM on a batch of rows, and its gradient.

The loss has a closed form [1]_, which extends to leaving out whole groups [2]_. It is smooth, costs
one inverse, and nearly agrees with an SVM on which kernel is good. Its gradient in K has a closed
form too, and JAX takes that on to the kernel's parameters.

References
----------
.. [1] Cawley (2006). Leave-one-out cross-validation based model selection criteria for weighted
   LS-SVMs. International Joint Conference on Neural Networks, 1661-1668.
.. [2] An, Liu and Venkatesh (2007). Fast cross-validation algorithms for least squares support
   vector machine and kernel ridge regression. Pattern Recognition 40(8), 2154-2162.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import lapack

from jaxsvm.gram.gradients import by_path, float_leaves, kernel_gradient
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import cast, fresh_views
from jaxsvm.runtime.arrays import Values, namespace, padded
from jaxsvm.runtime.compiling import program
from jaxsvm.tuning.examples import Examples, gram_matrix


class LeftOut(NamedTuple):
    errors: np.ndarray  # Each row's weight times its squared error, had it been left out.
    # It computes the gradient of their sum in the kernel's fields, and in the ridge's logarithm.
    gradient: Callable[[], tuple[dict[str, Any], float]]


def on_host(kernel: Kernel, ridge: float, batch: Examples) -> LeftOut:
    """Evaluate the loss in NumPy, which takes every form of rows. It is NaN if K is indefinite."""
    errors, slopes = _left_out(gram_matrix(kernel, batch.rows), ridge, batch)

    def gradient() -> tuple[dict[str, Any], float]:
        (by_gram, by_ridge), index = slopes(), np.arange(len(errors))
        return kernel_gradient(kernel, batch.rows, lambda a, b: by_gram[a][:, b], index), by_ridge

    return LeftOut(errors, gradient)


def compiled(size: int, kernel: Kernel, ridge: float, batch: Examples) -> LeftOut:
    """Do the same for dense rows in their own dtype, by one program for batches of this size."""
    n, dtype = len(batch.weights), batch.rows.dtype
    kernel = fresh_views(cast(kernel, dtype if dtype.kind == "f" else np.float64))
    parts: Any = (None if part is None else padded(part.T, size).T for part in batch[1:])
    batch = Examples(batch.rows[np.arange(size) % n], *parts)
    errors, leaves, by_ridge = jax.device_get(_with_gradient(kernel, ridge, batch))
    return LeftOut(errors[:n].astype(float), lambda: (by_path(kernel, leaves), float(by_ridge)))


@program
def _with_gradient(kernel: Kernel, ridge: Values, batch: Examples) -> tuple[Any, ...]:
    def gram_of(kernel: Kernel) -> Values:
        prepared = kernel.prepare(batch.rows)
        return kernel.gram(prepared, prepared)

    gram, to_kernel = jax.vjp(gram_of, kernel)
    errors, slopes = _left_out(gram, ridge, batch)
    by_gram, by_ridge = slopes()
    return errors, float_leaves(to_kernel(by_gram)), by_ridge


def _left_out(
    gram: Values, ridge: Values, batch: Examples
) -> tuple[Values, Callable[[], tuple[Values, Values]]]:
    """Give the errors, and a function for the gradient of their sum in K and in the log ridge.

    They are those of the f that minimises ridge · ‖w‖² + Σ weight · (target − f(x))², with an
    intercept. Let P be the inverse of K + ridge / weight on the vectors that add up to 0. The
    coefficients are P · targets, and a group's residuals are its coefficients over its block of P.
    A row without weight is padding.
    """
    xp = namespace(gram)
    targets, weights = (part.astype(gram.dtype) for part in (batch.targets, batch.weights))
    live = (weights > 0).astype(gram.dtype)
    ridges = (ridge * live / (weights + 1 - live)).astype(gram.dtype)
    inverse = _inverse(gram * live * live[:, None] + xp.diag(ridges + 1 - live))
    sums = inverse @ live
    inverse = inverse - sums[:, None] * (sums / sums.sum())
    coef = inverse @ targets

    if batch.groups is None:
        diagonal = inverse.diagonal()[:, None]
        residuals = coef / diagonal
    else:
        same = batch.groups[:, None] == batch.groups
        blocks = _inverse(inverse * same)
        residuals = blocks @ coef
    # A value beyond its class's margin is no error.
    felt = residuals if batch.codes is None else residuals * (residuals * targets > 0)

    def slopes() -> tuple[Values, Values]:
        by_residuals = 2 * weights[:, None] * felt
        if batch.groups is None:
            by_coef = by_residuals / diagonal
            left = inverse * (by_coef * residuals).sum(1)
        else:
            by_coef = blocks @ by_residuals
            left = inverse @ (by_coef @ residuals.T * same)
        by_gram = left @ inverse - (inverse @ by_coef) @ coef.T
        return by_gram, by_gram.diagonal() @ ridges

    return weights * (felt**2).sum(1), slopes


def _inverse(matrix: Values) -> Values:
    """Invert a positive definite matrix. Any other gives NaN."""
    if namespace(matrix) is jnp:
        factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        identity = jnp.eye(len(matrix), dtype=matrix.dtype)
        root = jax.scipy.linalg.solve_triangular(factor, identity, lower=True)
        return root.T @ root
    factor, failure = lapack.dpotrf(matrix.T, overwrite_a=True)
    if failure:
        return np.full_like(matrix, np.nan)
    half = lapack.dpotri(factor, overwrite_c=True)[0]
    return half + half.T - np.diag(half.diagonal())


def like_least_squares(ridge: float, rms: float) -> tuple[float, float]:
    """C and epsilon for an SVM like the least-squares one, whose coefficients are error / ridge."""
    return rms / ridge, rms / 2
