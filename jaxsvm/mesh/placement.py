"""`shard_rows`: each process's rows, padded and placed on its devices."""

import zlib
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh
from scipy import sparse

from jaxsvm.kernels.rows import on_host
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.mesh.layouts import spread_over
from jaxsvm.runtime.arrays import pieces


def shard_rows(mesh: Mesh, X: Any, *others: Any, sample_weight: Any = None) -> tuple[Any, ...]:
    """Spread rows over a mesh, padded with copies of weight 0 so that every device has as many.

    With several processes, all call it at once, and each gives only its own rows, in any number.
    Each process's padding follows its rows.

    Parameters
    ----------
    mesh : jax.sharding.Mesh
        The devices over which to spread the rows.
    X : array-like, sparse matrix or pytree of arrays
        The n_samples rows, as the `fit_*` functions take them. Text must first go through its
        kernel's `encode`.
    *others : array-like
        More arrays with an entry for each row, such as y or a saved `dual_coef`.
    sample_weight : array-like of shape (n_samples,), default=None
        The weight of each row, which is 1 by default.

    Returns
    -------
    sharded : tuple
        X, each of the other arrays, and the weights, all padded and placed on the devices. The
        weights must be passed on to the fit as `sample_weight`.

    Examples
    --------
    >>> from jaxsvm import fit_svc, kernels
    >>> mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    >>> X, y, weights = shard_rows(mesh, [[0.0], [1.0], [3.0]], [-1, -1, 1])
    >>> machine = fit_svc(kernels.Linear(), X, y, C=10, sample_weight=weights, mesh=mesh)
    >>> machine.predict([[0.5], [2.5]]).tolist()
    [-1, 1]
    """
    layout = spread_over(mesh)
    if sparse.issparse(X):
        longest = np.diff(sparse.csr_array(X).indptr).max(initial=0)
        X = SparseRows.of(X, _of_each_process(mesh, [longest]).max())
    # The arrays stay on the host until they are split, since one device may not hold them.
    given = X, *others, sample_weight
    parts = list(jax.tree.map(on_host, given, is_leaf=lambda node: isinstance(node, list)))
    n = _common_count(mesh, parts)
    parts[-1] = np.ones(n) if sample_weight is None else parts[-1]
    devices = len(mesh.local_devices)
    size = devices * _of_each_process(mesh, [pieces(n, devices)]).max()
    parts[-1] = np.pad(parts[-1], (0, size - n))

    def placed(leaf: np.ndarray) -> jax.Array:
        # This is a copy even without padding, since JAX may go on reading it in place.
        padded = leaf[np.arange(size).clip(max=min(len(leaf), size) - 1)]
        return jax.make_array_from_process_local_data(layout.callers_sharding(), padded)

    return tuple(jax.tree.map(placed, parts))


def _common_count(mesh: Mesh, parts: list[Any]) -> int:
    """Check the arrays of all processes, and return the number of rows in this process.

    All processes raise the same error, so that none is left waiting.
    """
    leaves = jax.tree.leaves(parts)
    counts = _of_each_process(mesh, [len(leaf) if leaf.ndim else 0 for leaf in leaves])
    if (counts != counts[:, :1]).any() or not counts.all():
        raise ValueError(
            "X, the other arrays and sample_weight must have the same rows, and at least one, "
            f"got {counts.squeeze().tolist()}."
        )
    form = [getattr(parts[0], "width", ""), *(f"{leaf.dtype}{leaf.shape[1:]}" for leaf in leaves)]
    if len(np.unique(_of_each_process(mesh, [zlib.crc32(str(form).encode()) >> 1]))) > 1:
        raise ValueError(f"All processes must give rows of one dtype and shape. Here: {form}.")
    return len(leaves[0])


def _of_each_process(mesh: Mesh, numbers: list[int]) -> np.ndarray:
    own = np.array(numbers, np.int32)
    return process_allgather(own) if mesh.is_multi_process else own[None]
