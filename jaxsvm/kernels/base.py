"""The kernel protocol, and the sums, products and multiples of kernels.

A kernel needs only `pair`, the similarity of two rows. The library calls `prepare` once for a set
of rows, and then `gram` and `diagonal` on the *prepared rows*. Their defaults call `pair`.

The other members are optional, and their defaults are always correct:

- `shift_invariant` lets a fit centre the rows.
- `_keeps_sparse` and `_runs_in_numpy` say which forms of rows the formulas accept.
- `_needs_text` says that numbers are no valid input.
- `_less_constant` keeps the digits of a nearly constant K.
- `_features` gives φ(x), with which a fit can do without K.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from numbers import Number
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import sparse

from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.rows import (
    Rounded,
    Rows,
    as_rows,
    bulk_origin,
    count,
    even_sample,
    float_dtype,
    host_array,
)
from jaxsvm.kernels.sparse import dense, in_form_of
from jaxsvm.kernels.subclassing import KernelNode, set_up
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.settings import standard_numerics

_PAIR_BATCH = 2**22  # The most numbers that a vectorised `pair` is given at once.


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declare a hashable kernel field that is never traced, differentiated or tuned.

    Parameters
    ----------
    default : object, optional
        The field's default value. Without one, the field is a required argument.

    Returns
    -------
    field : dataclasses.Field
        The declaration, to assign to an annotated name in a `Kernel` subclass.
    """
    return dataclasses.field(default=default, metadata={"static": True})


def positive(default: Any = dataclasses.MISSING) -> Any:
    """Declare a kernel parameter that must stay positive, and so is tuned in log space.

    Parameters
    ----------
    default : float or array-like, optional
        The field's default value. Without one, the field is a required argument.

    Returns
    -------
    field : dataclasses.Field
        The declaration, to assign to an annotated name in a `Kernel` subclass.
    """
    return dataclasses.field(default=default, metadata={"positive": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, positive))
class Kernel(KernelNode):
    """The base class of kernels: k(a, b) = φ(a)·φ(b), the similarity of two rows.

    A subclass becomes a frozen dataclass and a pytree that compares by value. It declares its
    fields and defines `pair`. Overriding `prepare`, `gram` and `diagonal` only makes it faster.

    `kernel(A, B)` is the Gram matrix. The sum or product of two kernels is a kernel, and so is a
    positive multiple of one.

    References
    ----------
    - Schölkopf and Smola (2002). Learning with Kernels. MIT Press.

    Examples
    --------
    >>> class Cauchy(Kernel):
    ...     width: float = positive(1.0)
    ...
    ...     def pair(self, a, b):
    ...         return 1 / (1 + jnp.sum((a - b) ** 2) / self.width)
    >>> Cauchy(4.0)([[0.0]], [[0.0], [2.0]]).tolist()
    [[1.0, 0.5]]
    """

    # This makes `numpy_number * kernel` reach `__rmul__`.
    __array_ufunc__ = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        set_up(cls, Kernel)

    def pair(self, a: Rows, b: Rows) -> Array:
        """Compute k(a, b) for two single rows.

        The default `gram` and `diagonal` call it with prepared rows.

        Parameters
        ----------
        a : array or pytree of arrays
            One row.
        b : array or pytree of arrays
            Another row.

        Returns
        -------
        value : Array of shape ()
            The similarity of the two rows.
        """
        raise NotImplementedError(f"{type(self).__name__} must define pair(self, a, b).")

    def prepare(self, X: Rows) -> Rows:
        """Do the work that is needed only once per row, such as computing norms.

        Parameters
        ----------
        X : array or pytree of arrays
            The rows, along the leading axis.

        Returns
        -------
        prepared : array or pytree of arrays
            The rows in the form that `gram` and `diagonal` take. By default this is X itself.
        """
        return X

    def gram(self, A: Rows, B: Rows) -> Values:
        """Compute the Gram matrix k(A[i], B[j]) of prepared rows.

        Parameters
        ----------
        A : array or pytree of arrays
            The result of `prepare` for n_a rows.
        B : array or pytree of arrays
            The result of `prepare` for n_b rows.

        Returns
        -------
        gram : array of shape (n_a, n_b)
            The kernel value of each row of A with each row of B.
        """

        @jax.checkpoint
        def against_B(a: Rows) -> Array:
            return jax.vmap(lambda b: self.pair(a, b))(B)

        numbers = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(B))
        batch_size = max(1, min(_PAIR_BATCH // max(numbers, 1), count(A)))
        return lax.map(against_B, A, batch_size=batch_size)

    def diagonal(self, A: Rows) -> Values:
        """Compute the vector k(A[i], A[i]) of prepared rows.

        Parameters
        ----------
        A : array or pytree of arrays
            The result of `prepare` for n_a rows.

        Returns
        -------
        diagonal : array of shape (n_a,)
            The kernel value of each row with itself.
        """
        return jax.vmap(self.pair)(A, A)

    def _less_constant(self, A: Rows, live: Values) -> Rows:
        """Return prepared rows B for which `gram(·, B)` may give K − c, for some constant c.

        With Σβ = 0 the model is unchanged, and digits are kept when K ≈ 1. The constant suits the
        rows of A that the mask `live` marks.
        """
        return A

    def _features(self, A: Rows) -> Values | None:
        """Return φ(x) for the prepared rows as a matrix, or None if φ is not explicit."""
        return None

    @property
    def shift_invariant(self) -> bool:
        """Whether k(a + c, b + c) = k(a, b). If so, rows are centred, which saves digits."""
        return False

    @property
    def _keeps_sparse(self) -> bool:
        """Whether `prepare` takes `SparseRows`. If not, rows are made dense a few at a time."""
        return False

    @property
    def _runs_in_numpy(self) -> bool:
        """Whether `prepare`, `gram` and `diagonal` take NumPy and CSR arrays, and give NumPy."""
        return False

    @property
    def _needs_text(self) -> bool:
        """Whether the kernel takes only text, and the integers that its `encode` makes of text."""
        return False

    def __call__(self, A: Any, B: Any = None) -> Array:
        """Compute the Gram matrix between the rows of A and those of B.

        Parameters
        ----------
        A : array-like, sparse matrix, pytree of arrays or list of str
            The first n_a rows. Only a kernel on text takes strings.
        B : array-like, sparse matrix, pytree of arrays or list of str, default=None
            The other n_b rows. By default they are those of A.

        Returns
        -------
        gram : array of shape (n_a, n_b)
            The kernel value of each row of A with each row of B.
        """
        if B is not None and self._is_vector(A) and self._is_vector(B):
            raise ValueError(
                "A kernel is called on two arrays of rows, got two vectors. For their similarity, "
                "call kernel.pair(a, b). For rows of one feature each, pass A[:, None]."
            )
        return self._matrix(A, B)

    def _rows(self: Any, X: Any) -> Rows:
        """Convert a user's X to rows of JAX arrays, encoding it first if it is text."""
        return as_rows(self.encode(X) if not is_encoded(X) and reads_text(self, X) else X)

    def _is_vector(self, X: Any) -> bool:
        """Tell whether X may be meant as one row. To a user's kernel, integers may be indices."""
        array = X if isinstance(X, Array) else host_array(X)
        if array is None or array.ndim != 1:
            return False
        return self._runs_in_numpy or jnp.issubdtype(array.dtype, jnp.floating)

    @standard_numerics()
    def _matrix(self, X: Any, Z: Any = None) -> Array:
        """Compute the Gram matrix of X and Z, taking each entry of a vector for a row."""
        A = self._rows(X)
        B = A if Z is None else self._rows(Z)
        B = B if self._keeps_sparse else dense(B)
        A = in_form_of(A, B)
        if self.shift_invariant and isinstance(B, Array) and len(B) and A.shape[1:] == B.shape[1:]:
            A, B = _centred(Rounded.of(X, A), Rounded.of(X if Z is None else Z, B))
        return self.gram(self.prepare(A), self.prepare(B))

    def __add__(self, other: Kernel | int) -> Kernel:
        if isinstance(other, Kernel):
            return Sum(self, other)
        # Python's `sum` starts from 0.
        return self if isinstance(other, Number) and other == 0 else NotImplemented

    __radd__ = __add__

    def __mul__(self, other: Kernel | ArrayLike) -> Kernel:
        if isinstance(other, Kernel):
            return Product(self, other)
        if np.ndim(other) != 0 or not (
            isinstance(other, jax.core.Tracer) or np.asarray(other) >= 0
        ):
            raise ValueError(f"A kernel's weight must be one number, 0 or more, got {other!r}.")
        return Scaled(other, self)

    __rmul__ = __mul__


class Composite(Kernel):
    """A kernel made of others, each of which may need its rows prepared."""

    def pair(self, a: Rows, b: Rows) -> Array:
        return self._matrix(*jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], (a, b)))[0, 0]

    def encode(self, X: Any) -> np.ndarray:
        """Encode text as rows of integers, if the kernel's parts are kernels on text.

        Parameters
        ----------
        X : array-like of str, of shape (n_samples,)
            The strings or bracketed trees. All parts must encode them alike.

        Returns
        -------
        rows : ndarray of shape (n_samples, width)
            One row of integers for each text, padded with zeros.
        """
        return common_encoding(self, lambda part: part.encode(X))

    @property
    def _needs_text(self) -> bool:
        return any(part._needs_text for part in self._parts())

    @property
    def _runs_in_numpy(self) -> bool:
        return all(part._runs_in_numpy for part in self._parts())

    @property
    def shift_invariant(self) -> bool:
        return all(part.shift_invariant for part in self._parts())

    @property
    def _keeps_sparse(self) -> bool:
        return all(part._keeps_sparse for part in self._parts())

    def _parts(self) -> list[Kernel]:
        return [value for value in vars(self).values() if isinstance(value, Kernel)]


class Scaled(Composite):
    """The kernel weight · k(a, b), written `weight * kernel`."""

    weight: ArrayLike = positive()
    kernel: Kernel

    def prepare(self, X: Rows) -> Rows:
        return self.kernel.prepare(X)

    def gram(self, A: Rows, B: Rows) -> Values:
        return self.kernel.gram(A, B) * self.weight

    def diagonal(self, A: Rows) -> Values:
        return self.kernel.diagonal(A) * self.weight

    def _less_constant(self, A: Rows, live: Values) -> Rows:
        return self.kernel._less_constant(A, live)


class _Combination(Composite):
    """Two kernels, whose values are combined entry by entry."""

    left: Kernel
    right: Kernel

    def _join(self, left: Values, right: Values) -> Values:
        raise NotImplementedError

    def prepare(self, X: Rows) -> Rows:
        return self.left.prepare(X), self.right.prepare(X)

    def gram(self, A: Rows, B: Rows) -> Values:
        return self._join(self.left.gram(A[0], B[0]), self.right.gram(A[1], B[1]))

    def diagonal(self, A: Rows) -> Values:
        return self._join(self.left.diagonal(A[0]), self.right.diagonal(A[1]))


class Sum(_Combination):
    """The kernel left(a, b) + right(a, b), written `left + right`."""

    def _join(self, left: Values, right: Values) -> Values:
        return left + right

    def _less_constant(self, A: Rows, live: Values) -> Rows:
        return self.left._less_constant(A[0], live), self.right._less_constant(A[1], live)


class Product(_Combination):
    """The kernel left(a, b) · right(a, b), written `left * right`."""

    def _join(self, left: Values, right: Values) -> Values:
        return left * right


def has_encode(kernel: Kernel) -> bool:
    """Tell whether the kernel, or any part of it, has an `encode` method for text."""
    if isinstance(kernel, Composite):
        return any(map(has_encode, kernel._parts()))
    return callable(getattr(kernel, "encode", None))


def reads_text(kernel: object, X: object = None) -> bool:
    """Tell whether the kernel takes X as text or, without X, whether it takes nothing else.

    A user's `encode` may be meant for something else, so it is applied only to non-numbers.
    """
    if not isinstance(kernel, Kernel):
        return False
    return kernel._needs_text or (has_encode(kernel) and _holds_objects(X))


def common_encoding(kernel: Composite, encode: Callable[[Any], Matrix]) -> Matrix:
    """Return `encode(part)`, which must be the same for every part of the kernel."""
    if all(map(has_encode, kernel._parts())):
        first, *others = map(encode, kernel._parts())
        if all(first.shape == other.shape and not (first != other).sum() for other in others):
            return first
    raise ValueError(
        f"The parts of {kernel!r} must all take strings, or all take trees, encoded alike."
    )


def is_encoded(X: object) -> bool:
    """Tell whether X has the form that `encode` gives, which is a matrix of integers."""
    return isinstance(X, jax.Array | np.ndarray) and X.dtype.kind in "iu" and X.ndim == 2


def _holds_objects(X: object) -> bool:
    """Tell whether X holds strings, or anything else that is not a number."""
    leaves = (leaf for leaf in jax.tree.leaves(X) if not isinstance(leaf, jax.Array))
    arrays = (np.asarray(leaf) for leaf in leaves if not sparse.issparse(leaf))
    return any(not isinstance(item, Number | np.bool_) for a in arrays for item in a.flat[:1])


@bounded_jit
def _centred(A: Rounded, B: Rounded) -> tuple[Array, Array]:
    """Move the rows of A and B by the same vector, so that most of B lies around 0."""
    rows = lax.stop_gradient(B.rows).astype(float_dtype(B.rows))
    origin = bulk_origin(rows, even_sample(np.ones(len(rows))))
    return A.less(origin), B.less(origin)
