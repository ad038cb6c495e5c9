"""Kernels that show another kernel a part of each row, or the row as a dict."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxsvm.kernels.base import Composite, Kernel, static
from jaxsvm.kernels.encoded import EncodingKernel, as_words, compressed, each_row, from_words
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import Rows
from jaxsvm.kernels.vectors import vectors
from jaxsvm.kernels.wrappers import is_users
from jaxsvm.runtime.arrays import Values


class OnView(Composite):
    """A kernel whose part gets a view of the rows."""

    kernel: Kernel

    _keeps_sparse = False

    def _view(self, X: Rows) -> Rows:
        raise NotImplementedError

    def prepare(self, X: Rows) -> Rows:
        return self.kernel.prepare(self._view(X))

    def gram(self, A: Rows, B: Rows) -> Values:
        return self.kernel.gram(A, B)

    def diagonal(self, A: Rows) -> Values:
        return self.kernel.diagonal(A)

    def _less_constant(self, A: Rows, live: Values) -> Rows:
        return self.kernel._less_constant(A, live)


class OnColumns(OnView):
    """A kernel on some of the columns: k(a[columns], b[columns]).

    Parameters
    ----------
    kernel : Kernel
        The kernel k, on numbers.
    columns : int, str, slice, mask or list
        The positions of the columns or, for rows that are dicts, the keys. The entries of several
        keys are joined in one vector. It is static.

    Examples
    --------
    >>> from jaxsvm.kernels import Linear
    >>> OnColumns(Linear(), [0, 2])([[1, 5, 2]], [[3, 5, 4]]).tolist()
    [[11.0]]
    """

    columns: Any = static()

    def __post_init__(self) -> None:
        if isinstance(self.kernel, Kernel) and (
            self.kernel._needs_encoding or holds_precomputed(self.kernel)
        ):
            raise ValueError(f"OnColumns takes a kernel on numbers, got {self.kernel!r}.")
        given = self.columns
        if isinstance(given, slice):
            if given.stop is None or min(given.start or 0, given.stop) < 0:
                raise ValueError(f"A slice of columns needs ends of 0 or more, got {given!r}.")
            given = range(given.stop)[given]
        found = np.array(given, ndmin=1)
        found = np.flatnonzero(found) if found.dtype == bool else found
        if found.ndim > 1 or not found.size or found.dtype.kind not in "iuUO":
            raise ValueError(f"columns must be one or more positions or keys, got {given!r}.")
        object.__setattr__(self, "columns", tuple(found.tolist()))

    def _view(self, X: Rows) -> Rows:
        if isinstance(X, Mapping):
            if not set(self.columns) <= X.keys():
                raise ValueError(f"OnColumns asks for {self.columns}, and the rows have {[*X]}.")
            parts = [X[key] for key in self.columns]
            return parts[0] if len(parts) == 1 else jnp.hstack([*map(vectors, parts)])
        if not all(isinstance(column, Integral) for column in self.columns):
            raise ValueError(
                f"OnColumns asks for {self.columns} by name, so the rows must be dicts. For a "
                'DataFrame, pass X.to_dict("records").'
            )
        if X.ndim < 2 or not -X.shape[1] <= min(self.columns) <= max(self.columns) < X.shape[1]:
            raise ValueError(f"OnColumns asks for {self.columns}, in rows of shape {X.shape[1:]}.")
        return X[:, np.array(self.columns)]


class OnDicts(OnView, EncodingKernel):
    """What an estimator puts around its kernel if the rows are dicts, to hold them in one array."""

    # For each key, the key, the shape of its entries, and whether they are integers.
    entries: tuple[tuple[Any, tuple[int, ...], bool], ...] = static()

    encode = EncodingKernel.encode
    shift_invariant = False
    _needs_encoding = True
    _runs_in_numpy = False
    _tile_entries = 2**18

    @classmethod
    def of(cls, kernel: Kernel, rows: np.ndarray) -> Self:
        """Wrap a kernel for these results of `dict_rows`. Only a user's may index by integers."""
        indexes = is_users(kernel)
        found = (
            (key, value.shape, indexes and all(row[key].dtype.kind != "f" for row in rows))
            for key, value in rows[0].items()
        )
        return cls(kernel, tuple(found))

    def _objects(self, X: Any) -> np.ndarray:
        return dict_rows(X, {key: shape for key, shape, _ in self.entries})

    def _encode_sparse(self, X: object) -> sparse.csr_array:
        rows, parts = self._objects(X), []
        for key, _, is_integer in self.entries:
            parts.append(np.array([row[key] for row in rows], float).reshape(len(rows), -1))
            if is_integer and (parts[-1] % 1).any():
                raise ValueError(f"The training rows had integers for {key!r}, and these do not.")
        # The last two integers tell a row from padding.
        return compressed(np.c_[as_words(np.hstack(parts)), np.ones((len(rows), 2), np.int32)])

    def _view(self, X: Array) -> dict[Any, Array]:
        # A user's kernel may have no value on zeros, so the first row stands in for padding.
        X, found, start = jnp.where(X.any(1)[:, None], X, X[:1]), {}, 0
        for key, shape, is_integer in self.entries:
            words = X[:, start : (start := start + 2 * math.prod(shape))]
            found[key] = from_words(words, int if is_integer else float).reshape(len(X), *shape)
        return found


def is_dict(X: Any) -> bool:
    """Tell whether X is a dict, and not the sparse matrix of SciPy's that inherits from one."""
    return isinstance(X, Mapping) and not sparse.issparse(X)


def are_dicts(X: Any) -> bool:
    """Tell whether X is a list of dicts, or a dict of arrays with a leading axis of rows."""
    is_list = isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1
    return is_dict(X) or (is_list and isinstance(next(iter(X), None), Mapping))


def dict_rows(X: Any, shapes: dict[Any, tuple[int, ...]] | None = None) -> np.ndarray:
    """Give a vector of dicts of arrays, which have these shapes, or else those of the first."""
    if isinstance(X, Mapping):
        if any(isinstance(column, jax.core.Tracer) for column in X.values()):
            raise TypeError(
                "An estimator reads dicts on the host. To trace them, use a fit_* function."
            )
        columns = [np.array(column, ndmin=1) for column in X.values()]
        if len(lengths := {len(column) for column in columns}) != 1:
            raise ValueError(f"The arrays of X must have one length, got {sorted(lengths)}.")
        X = [dict(zip(X, row, strict=True)) for row in zip(*columns, strict=True)]

    def checked(row: Any) -> dict[Any, np.ndarray]:
        nonlocal shapes
        arrays = {key: np.array(value) for key, value in dict(row).items()}
        for key, array in arrays.items():
            if array.dtype.kind not in "biuf":
                raise ValueError(f"{key!r} must hold numbers, not {row[key]!r:.40}.")
        own = {key: array.shape for key, array in arrays.items()}
        if own != (shapes := shapes or own) or not own:
            raise ValueError(f"its entries must have the shapes {shapes}, not {own}.")
        return arrays

    return each_row(X, checked, "dict")
