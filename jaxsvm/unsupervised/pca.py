"""Kernel PCA: the leading eigenvectors of the centred Gram matrix."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rows, Values, float_dtype
from jaxsvm.kernels.vectors import matmul
from jaxsvm.unsupervised.base import iterate, times

_SPARE = 6  # vectors past the wanted ones, without which close eigenvalues converge slowly
_BLOCKS = 4  # in the basis
_SHORT = 512  # rows up to which the whole matrix is decomposed


class Components(NamedTuple):
    values: Array  # descending
    vectors: Array  # (rows, components), orthonormal
    means: Array  # of each column of the Gram matrix
    error: Array  # the largest residual ‖Kv − λv‖, over the largest eigenvalue


class _State(NamedTuple):
    basis: Array  # orthonormal; all but the last block are Ritz vectors, the best first
    image: Array  # of the basis under the centred matrix
    found: Components
    steps: Array
    going: Array


def principal_components(
    kernel: Kernel,
    rows: Rows,
    live: Values,
    n_components: int,
    key: Array,
    tol: ArrayLike,
    max_steps: ArrayLike,
) -> Components:
    """A few components of many rows need only products with the matrix, and never all of it."""
    block = n_components + _SPARE
    if len(live) <= max(_SHORT, 2 * _BLOCKS * block):
        return _decomposed(kernel, rows, live, n_components)
    rows = jax.device_put(rows)
    state = _begin(kernel, rows, live, key, n_components)
    return iterate(_step, state, kernel, rows, live, tol, max_steps).found


@partial(jax.jit, static_argnames="n_components")
def _decomposed(kernel: Kernel, rows: Rows, live: Array, n_components: int) -> Components:
    prepared = kernel.prepare(rows)
    gram = jnp.where(live[:, None] & live, kernel.gram(prepared, prepared), 0)
    centred = _centred(_centred(gram, live).T, live)
    # The padding goes below every eigenvalue.
    padding = jnp.diag(~live) * (2 * jnp.linalg.norm(centred) + jnp.finfo(gram.dtype).tiny)
    values, vectors = (
        part[..., ::-1][..., :n_components] for part in jnp.linalg.eigh(centred - padding)
    )
    return Components(values, vectors, gram.sum(0) / live.sum(), jnp.zeros((), gram.dtype))


@partial(jax.jit, static_argnames="n_components")
def _begin(kernel: Kernel, rows: Rows, live: Array, key: Array, n_components: int) -> _State:
    shape, dtype = (len(live), _BLOCKS * (n_components + _SPARE)), float_dtype(rows)
    basis = jnp.linalg.qr(live[:, None] * jax.random.normal(key, shape, dtype))[0]
    sums = times(kernel, rows, live, jnp.c_[_centred(basis, live), live / live.sum()])
    unknown = jnp.zeros(n_components, dtype)
    found = Components(unknown, basis[:, :n_components], sums[:, -1], unknown[0])
    return _State(basis, _centred(sums[:, :-1], live), found, jnp.int32(0), jnp.array(True))


@jax.jit
def _step(
    state: _State, kernel: Kernel, rows: Rows, live: Array, tol: Array, max_steps: Array
) -> _State:
    """Block Lanczos with a thick restart: the leading residuals replace the worst Ritz vectors."""
    k, block = len(state.found.values), state.basis.shape[1] // _BLOCKS
    values, rotation = jnp.linalg.eigh(matmul(state.basis.T, state.image))
    values, rotation = values[::-1], rotation[:, ::-1][:, :-block]
    kept, image = matmul(state.basis, rotation), matmul(state.image, rotation)
    residuals = image[:, :block] - values[:block] * kept[:, :block]
    # Centring cancels digits, so a residual as small as the mean's rounding counts as none.
    rounding = 64 * jnp.finfo(values.dtype).eps * abs(state.found.means).sum()
    largest = jnp.linalg.norm(residuals[:, :k], axis=0).max()
    error = jnp.where(largest <= rounding, 0, largest / abs(values).max())
    new = jnp.linalg.qr(jnp.c_[kept, residuals])[0][:, -block:]
    new_image = _centred(times(kernel, rows, live, _centred(new, live)), live)
    found = Components(values[:k], kept[:, :k], state.found.means, error)
    going = (error > tol) & (state.steps + 1 < max_steps)
    return _State(jnp.c_[kept, new], jnp.c_[image, new_image], found, state.steps + 1, going)


def _centred(matrix: Array, live: Array) -> Array:
    return jnp.where(live[:, None], matrix - matrix.mean(0, where=live[:, None]), 0)
