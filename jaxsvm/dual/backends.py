"""The solver's arithmetic on one device, in JAX for the functions and in NumPy for the estimators.

A backend supplies the array library, branches and loops, SMO on a block, the linear algebra of
Newton's method, and the cost of that method in SMO steps.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from scipy.linalg import lapack

from jaxsvm.dual import loops, smo
from jaxsvm.kernels.matrix import Matrix, dense
from jaxsvm.kernels.rows import take
from jaxsvm.runtime.arrays import Values, at, marked_first, matmul, padded, pieces, power_of_two
from jaxsvm.runtime.compiling import program
from jaxsvm.runtime.hardware import cpu
from jaxsvm.runtime.workers import one_blas_thread

_JAX_ROWS, _NUMPY_ROWS = 512, 4096  # How many rows `weighted_gram` gathers at a time.
_SMALLEST_BLOCK = 256  # The least size to which the host pads a block for compiled SMO.
_NUMPY_STEP = 20  # How many times as long an SMO step takes in NumPy as compiled.


class JaxBackend(smo.Operations):
    """Arithmetic that can be traced, and so has static shapes."""

    def optimise(self, given: smo.Subproblem) -> tuple[Values, ...]:
        """Run `smo.optimise` on the block, padded to a power of two."""
        n, lacking = len(given.coef), power_of_two(len(given.coef)) - len(given.coef)
        vectors = jax.tree.map(
            lambda leaf: jnp.pad(leaf, [(0, 0)] * (leaf.ndim - 1) + [(0, lacking)]), given[1:-2]
        )
        given = smo.Subproblem._make((jnp.pad(given.gram, (0, lacking)), *vectors, *given[-2:]))
        coef, *rest = smo.optimise(loops.on_any_device, given)
        return coef[:n], *rest

    def selected(self, mask: Values) -> slice | np.ndarray:
        """Return an index that covers the masked places. With static shapes, it covers all."""
        return slice(None)

    def weighted_gram(self, features: Values, weights: Values) -> Values:
        """Return Zᵀ diag(weights) Z for this device's rows, skipping those of weight 0."""
        if len(weights) <= _JAX_ROWS:
            return matmul(features.T * weights, features)
        index = marked_first(weights != 0, pieces(len(weights), _JAX_ROWS) * _JAX_ROWS)

        def add(k: Array, total: Array) -> Array:
            some = index.reshape(-1, _JAX_ROWS)[k]
            return total + self.weighted_gram(take(features, some), at(weights, some))

        zeros = jnp.zeros((features.shape[1],) * 2, weights.dtype)
        return lax.fori_loop(0, pieces((weights != 0).sum(), _JAX_ROWS), add, zeros)

    def solve_positive(self, matrix: Values, right: Values) -> Values:
        """Return matrix⁻¹ @ right, or NaN if the matrix is not positive definite."""
        if len(matrix) <= 1:
            return right / matrix.diagonal()[:, None]
        return cho_solve((lax.linalg.cholesky(matrix, symmetrize_input=False), True), right)

    def on_one_thread(self) -> AbstractContextManager:
        """Return the context in which to run a loop of small matrix operations."""
        return nullcontext()

    def newton_cost(self, size: int, n_free: Values) -> Values:
        """Estimate how many SMO steps on a block take as long as a Newton finish."""
        return 1000 + size**3 // 1500


class NumPyBackend(smo.NumPyOperations, JaxBackend):
    """Arithmetic on the host, which works on just the entries that matter."""

    def __init__(self, compiles: bool) -> None:
        self.compiles = compiles  # Whether SMO is compiled. Otherwise NumPy takes the same steps.

    def selected(self, mask: np.ndarray) -> np.ndarray:
        return np.flatnonzero(mask)

    def weighted_gram(self, features: Matrix, weights: np.ndarray) -> np.ndarray:
        index, total = np.flatnonzero(weights), np.zeros((features.shape[1],) * 2)
        for first in range(0, len(index), _NUMPY_ROWS):
            some = index[first : first + _NUMPY_ROWS]
            rows = dense(features[some]) * np.sqrt(weights[some, None])
            total += rows.T @ rows
        return total

    def solve_positive(self, matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
        if len(matrix) <= 1:
            return right / matrix.diagonal()[:, None]
        _, solution, failure = lapack.dposv(matrix.T, right, lower=True)
        return solution * np.nan if failure else solution

    def on_one_thread(self) -> AbstractContextManager:
        return one_blas_thread()

    def newton_cost(self, size: int, n_free: np.ndarray) -> np.ndarray:
        microseconds = 30 * (150 + size * n_free // 1000 + n_free**2 // 200 + n_free**3 // 60_000)
        return microseconds // (max(size // 1024, 1) if self.compiles else _NUMPY_STEP)

    def optimise(self, given: smo.Subproblem) -> tuple[np.ndarray, ...]:
        if not self.compiles:
            given = given._replace(tol=given.tol[()], max_steps=int(given.max_steps))
            return smo.optimise(partial(smo.descend, self), given)
        n, size = len(given.coef), max(power_of_two(len(given.coef)), _SMALLEST_BLOCK)
        vectors = jax.tree.map(lambda leaf: padded(leaf, size), given[1:-2])
        limits = given.tol, given.max_steps.astype(np.int32)
        given = smo.Subproblem._make((padded(given.gram, size, size), *vectors, *limits))
        coef, steps, progressed = map(np.asarray, _compiled_smo(given))
        return coef[:n], steps, progressed


_compiled_smo = program(partial(smo.optimise, loops.for_estimators), cpu)
