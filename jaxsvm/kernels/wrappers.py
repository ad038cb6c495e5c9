"""Kernels that change how another kernel sees its rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.io import legacy
from jaxsvm.kernels.base import Composite, Kernel, static
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import Rows, cast, count, float_dtype
from jaxsvm.kernels.sparse import SparseRows, dense
from jaxsvm.kernels.subclassing import is_user_class
from jaxsvm.runtime.arrays import Values, namespace

_DENSE_TILE = 2**22  # The most numbers in sparse rows that are made dense at once.
_Array = jax.Array | np.ndarray | np.generic


class Normalized(Composite):
    """A kernel scaled to a unit diagonal: k(a, b) / √(k(a, a) k(b, b)).

    The value is 0 for a row whose k(x, x) is 0.

    Parameters
    ----------
    kernel : Kernel
        The kernel k to normalise. It cannot be `Precomputed`.

    References
    ----------
    - Graf, Smola and Borer (2003). Classification in a normalized feature space using support
      vector machines. IEEE Transactions on Neural Networks 14(3), 597-605.

    Examples
    --------
    >>> from jaxsvm.kernels import Linear
    >>> round(Normalized(Linear())([[3.0, 4.0]], [[2.0, 0.0]]).item(), 4)
    0.6
    """

    kernel: Kernel

    def prepare(self, X: Rows) -> Rows:
        if holds_precomputed(self.kernel):
            raise ValueError("Normalized cannot know a precomputed k(x, x). Normalise the matrix.")
        rows = self.kernel.prepare(X)
        own = self.kernel.diagonal(rows)
        xp = namespace(own)
        return rows, xp.where(own == 0, 0, xp.where(own == 0, 1.0, own) ** -0.5)

    def gram(self, A: Rows, B: Rows) -> Values:
        return A[1][:, None] * self.kernel.gram(A[0], B[0]) * B[1]

    def diagonal(self, A: Rows) -> Values:
        return namespace(A[1]).sign(A[1])


class _Static(NamedTuple):
    """What `Transformed` keeps out of its leaves."""

    fn: Callable[[Any, Any], Any]
    structure: Any
    others: tuple[Any, ...]  # The leaves of `params` that are static, and None for the rest.
    dtype: np.dtype | None


class Transformed(Composite):
    """A kernel on features that can be learned: k(fn(params, a), fn(params, b)).

    Parameters
    ----------
    kernel : Kernel
        The kernel k that compares the features.
    fn : callable
        The function `fn(params, row)`, which maps one row of any shape to its features. It is
        static, and is applied once per row, in the dtype of `params`.
    params : pytree, default=None
        The parameters of `fn`, such as a network's weights. Arrays and Python floats are traced
        and differentiable. The other leaves are static.

    References
    ----------
    - Wilson, Hu, Salakhutdinov and Xing (2016). Deep kernel learning. International Conference on
      Artificial Intelligence and Statistics.

    Examples
    --------
    >>> from jaxsvm.kernels import Linear
    >>> Transformed(Linear(), lambda w, x: w * x, jnp.array([1.0, 0.0]))([[2.0, 5.0]]).tolist()
    [[4.0]]
    """

    kernel: Kernel
    fn: Callable[[Any, Any], Any] = static()
    params: Any = None

    shift_invariant = False
    _keeps_sparse = True
    _runs_in_numpy = False

    def prepare(self, X: Rows) -> Rows:
        dtype, closure = float_dtype(X), self._held().get("fn")
        mapped = partial(self._mapped, dtype)

        def features(row: Rows) -> Rows:
            arguments = self._arguments(dtype, dense(row))
            found = mapped(*arguments) if closure is None else closure(mapped, *arguments)
            return cast(found, dtype)

        return self.kernel.prepare(_by_tiles(features, X))

    def _arguments(self, dtype: np.dtype, row: Rows) -> tuple[Any, Rows]:
        """Return the leaves of `params` and the row, in the dtype of `params` if they have one."""
        (_, arrays), layout = self._flatten()
        inner = jax.dtypes.canonicalize_dtype(layout.dtype or dtype)
        return cast(arrays, inner), cast(row, inner)

    def _mapped(self, dtype: np.dtype, arrays: Any, row: Rows) -> Rows:
        """Compute the row's features, under the `params` whose traced leaves are `arrays`."""
        arrays = [jnp.asarray(array) for array in arrays]
        return cast(self.fn(self._unflatten(self._flatten()[1], (None, arrays)).params, row), dtype)

    def gram(self, A: Rows, B: Rows) -> Array:
        return self.kernel.gram(A, B)

    def diagonal(self, A: Rows) -> Array:
        return self.kernel.diagonal(A)

    def _less_constant(self, A: Rows, live: Values) -> Rows:
        return self.kernel._less_constant(A, live)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the tree's structure, whose markers some libraries know by their identity."""
        fields = dict(kernel=self.kernel, fn=self.fn, params=self.params)
        layout = self._flatten()[1]
        traces_floats = not any(isinstance(other, float) for other in layout.others)
        return fields | {"_dtype": layout.dtype, "_traces_floats": traces_floats}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(legacy.current(state))

    def _flatten(self) -> tuple[tuple[Any, Any], _Static]:
        return vars(self).get("_flat") or self._split(vars(self).get("_traces_floats", True))

    def _split(self, traces_floats: bool) -> tuple[tuple[Any, Any], _Static]:
        """Return the inner kernel with the traced leaves of `params`, and all that is static."""
        leaves, structure = jax.tree.flatten(self.params)
        traced = [
            isinstance(leaf, _Array) or (traces_floats and isinstance(leaf, float))
            for leaf in leaves
        ]
        arrays = [leaf for leaf, kept in zip(leaves, traced, strict=True) if kept]
        others = tuple(None if kept else leaf for leaf, kept in zip(leaves, traced, strict=True))
        dtypes = [array.dtype for array in arrays if isinstance(array, _Array)]
        floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
        dtype = max(floats, key=lambda dtype: dtype.itemsize, default=None)
        dtype = vars(self).get("_dtype", dtype)
        return (self.kernel, arrays), _Static(self.fn, structure, others, dtype)

    @classmethod
    def _unflatten(cls, layout: _Static, children: Any) -> Self:
        kernel, arrays = children
        rest = iter(arrays or [])
        leaves = [next(rest, None) if other is None else other for other in layout.others]
        rebuilt = cls(kernel, layout.fn, jax.tree.unflatten(layout.structure, leaves))
        # JAX puts placeholders that are no arrays into the leaves, and expects them back.
        vars(rebuilt)["_flat"] = (kernel, arrays), layout
        return rebuilt


class Densified(Composite):
    """A wrapper that shows sparse rows, a tile at a time, to a kernel that needs dense ones."""

    kernel: Kernel

    _keeps_sparse = True
    _runs_in_numpy = False

    def prepare(self, X: SparseRows) -> SparseRows:
        return X

    def gram(self, A: SparseRows, B: SparseRows) -> Array:
        def against_B(a: SparseRows) -> Array:
            return _by_tiles(lambda b: self.kernel.gram(self._one(a), self._one(b))[0, 0], B)

        return lax.map(jax.checkpoint(against_B), A)

    def diagonal(self, A: SparseRows) -> Array:
        return _by_tiles(lambda a: self.kernel.diagonal(self._one(a))[0], A)

    def _one(self, row: SparseRows) -> Rows:
        return self.kernel.prepare(row.dense()[None])


class Prepared(Composite):
    """A wrapper for rows from `prepared_rows`, so that subsets of them need no new preparing."""

    kernel: Kernel

    def prepare(self, X: Rows) -> Rows:
        return X

    def gram(self, A: Rows, B: Rows) -> Array:
        return self.kernel.gram(A[0], B[0])

    def diagonal(self, A: Rows) -> Array:
        return A[1]

    def _less_constant(self, A: Rows, live: Values) -> Rows:
        rows = self.kernel._less_constant(A[0], live)
        return A if rows is A[0] else (rows, self.kernel.diagonal(rows))

    def _features(self, A: Rows) -> Values | None:
        return self.kernel._features(A[0])


def prepared_rows(kernel: Kernel, X: Rows) -> tuple[Rows, Array]:
    rows = kernel.prepare(X)
    return rows, kernel.diagonal(rows)


def is_users(kernel: object) -> bool:
    """Tell whether a `Kernel` runs code of the user's own, which may make sense of NaN."""
    if not isinstance(kernel, Kernel):
        return False
    own = type(kernel) is Transformed or is_user_class(type(kernel))
    return own or any(map(is_users, vars(kernel).values()))


def suited(kernel: Kernel, rows: Rows) -> Kernel:
    """Wrap the kernel in `Densified` if it cannot take these rows as they are."""
    return (
        Densified(kernel) if isinstance(rows, SparseRows) and not kernel._keeps_sparse else kernel
    )


def _by_tiles(function: Callable[[Rows], Any], X: Rows) -> Any:
    """Apply a function to each row, on so few sparse rows at once that they can be made dense."""
    if not isinstance(X, SparseRows):
        return jax.vmap(function)(X)
    size = max(min(_DENSE_TILE // X.width, count(X)), 1)
    return lax.map(jax.checkpoint(function), X, batch_size=size)
