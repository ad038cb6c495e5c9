"""The kernel protocol, and the sums, products, multiples and powers of kernels.

A kernel needs only `pair`, the similarity of two rows. The library calls `prepare` once for a set
of rows, and then `gram` and `diagonal` on the *prepared rows*. Their defaults call `pair`.

The other members are optional, and their defaults are always correct:

- `shift_invariant` lets a fit centre the rows.
- `_keeps_sparse` and `_runs_in_numpy` say which forms of rows the formulas accept.
- `_needs_encoding` says that X is a list of objects, which `encode` makes into rows.
- `_with_defaults` chooses from the training rows the fields that were left open.
- `_less_constant` keeps the digits of a nearly constant K.
- `_features` gives φ(x), with which a fit can do without K.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from numbers import Integral, Number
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
from jaxsvm.runtime.arrays import Values, namespace, whole_power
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

    `kernel(A, B)` is the Gram matrix. The sum or product of two kernels is a kernel, and so are
    `2 * kernel`, `kernel / 2`, `kernel + 1` and `kernel ** 2`.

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
    def _needs_encoding(self) -> bool:
        """Whether the kernel takes only objects, such as text, and what `encode` makes of them."""
        return False

    @property
    def _reads_rows(self) -> bool:
        """Whether the kernel looks at its rows. If not, it can join a kernel on any objects."""
        return True

    def _is_encoded(self, X: object) -> bool:
        """Tell whether X is a result of `encode`."""
        return is_encoded(X)

    def _with_defaults(self, rows: Callable[[], Rows]) -> Kernel:
        """Choose the fields that were left open. `rows` gives the training rows, if asked."""
        return self

    def __call__(self, A: Any, B: Any = None) -> Array:
        """Compute the Gram matrix between the rows of A and those of B.

        Parameters
        ----------
        A : array-like, sparse matrix, pytree of arrays or list
            The first n_a rows. Some kernels take a list of strings, graphs or series.
        B : array-like, sparse matrix, pytree of arrays or list, default=None
            The other n_b rows. By default they are those of A.

        Returns
        -------
        gram : array of shape (n_a, n_b)
            The kernel value of each row of A with each row of B.
        """
        if B is not None and not self._needs_encoding and self._is_vector(A) and self._is_vector(B):
            raise ValueError(
                "A kernel is called on two arrays of rows, got two vectors. For their similarity, "
                "call kernel.pair(a, b). For rows of one feature each, pass A[:, None]."
            )
        return self._matrix(A, B)

    def _rows(self: Any, X: Any) -> Rows:
        """Convert a user's X to rows of JAX arrays, encoding it first if need be."""
        return as_rows(self.encode(X) if not self._is_encoded(X) and encodes(self, X) else X)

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
        kernel = self._with_defaults(lambda: B)
        return kernel.gram(kernel.prepare(A), kernel.prepare(B))

    def __add__(self, other: Kernel | ArrayLike) -> Kernel:
        if isinstance(other, Kernel):
            return Sum(self, other)
        # Python's `sum` starts from 0.
        if isinstance(other, Number) and other == 0:
            return self
        return Sum(self, Constant(_not_negative("constant", other)))

    __radd__ = __add__

    def __mul__(self, other: Kernel | ArrayLike) -> Kernel:
        if isinstance(other, Kernel):
            return Product(self, other)
        return Scaled(_not_negative("weight", other), self)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Kernel:
        return NotImplemented if isinstance(divisor, Kernel) else self * (1 / divisor)

    def __pow__(self, exponent: int) -> Kernel:
        return Power(self, exponent)


def _not_negative(name: str, value: Any) -> ArrayLike:
    is_traced = isinstance(value, jax.core.Tracer)
    is_number = is_traced or np.asarray(value).dtype.kind in "biuf"
    if not is_number or np.ndim(value) != 0 or not (is_traced or value >= 0):
        raise ValueError(f"A kernel's {name} must be one number, 0 or more, got {value!r}.")
    return value


class Constant(Kernel):
    """The kernel k(a, b) = value, on rows of any kind. `kernel + 1` adds one.

    An SVM's intercept makes up for a constant. So it matters in a product or a power, as in
    `(Linear() + 1) ** 2`, and in a fit without an intercept.

    Parameters
    ----------
    value : float, default=1.0
        The positive constant.

    Examples
    --------
    >>> Constant(2.0)([[0.0]], [[1.0], [5.0]]).tolist()
    [[2.0, 2.0]]
    """

    value: ArrayLike = positive(1.0)

    shift_invariant = _keeps_sparse = _runs_in_numpy = True
    _reads_rows = False

    def pair(self, a: Rows, b: Rows) -> Array:
        return jnp.asarray(self.value, float_dtype(a))

    def prepare(self, X: Rows) -> Values:
        xp = namespace(*jax.tree.leaves((X, self.value)))
        dtype = np.result_type(X.dtype, np.float32) if xp is np else float_dtype(X)
        return xp.ones(count(X), dtype)

    def gram(self, A: Values, B: Values) -> Values:
        return A[:, None] * B * self.value

    def diagonal(self, A: Values) -> Values:
        return A * self.value


class Composite(Kernel):
    """A kernel made of others, each of which may need its rows prepared."""

    def pair(self, a: Rows, b: Rows) -> Array:
        if self._needs_encoding:
            return pair_of_objects(self, a, b)
        return self._matrix(*jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], (a, b)))[0, 0]

    def encode(self, X: Any) -> np.ndarray:
        """Encode objects as rows of integers, if the kernel's parts do.

        Parameters
        ----------
        X : list or array-like
            The n_samples strings, trees, graphs or series. All parts must encode them alike.

        Returns
        -------
        rows : ndarray of shape (n_samples, width)
            One row of integers for each, padded with zeros.
        """
        return common_encoding(self, lambda part: part.encode(X))

    @property
    def _needs_encoding(self) -> bool:
        return any(part._needs_encoding for part in self._parts())

    @property
    def _runs_in_numpy(self) -> bool:
        return all(part._runs_in_numpy for part in self._parts())

    @property
    def shift_invariant(self) -> bool:
        return all(part.shift_invariant for part in self._parts())

    @property
    def _keeps_sparse(self) -> bool:
        return all(part._keeps_sparse for part in self._parts())

    @property
    def _reads_rows(self) -> bool:
        return bool(self._readers())

    def _is_encoded(self, X: object) -> bool:
        return all(part._is_encoded(X) for part in self._parts())

    def _with_defaults(self, rows: Callable[[], Rows]) -> Kernel:
        parts = {name: part for name, part in vars(self).items() if isinstance(part, Kernel)}
        filled: Any = {name: part._with_defaults(rows) for name, part in parts.items()}
        same = all(filled[name] is part for name, part in parts.items())
        return self if same else dataclasses.replace(self, **filled)

    def _parts(self) -> list[Kernel]:
        return [value for value in vars(self).values() if isinstance(value, Kernel)]

    def _readers(self) -> list[Kernel]:
        return [part for part in self._parts() if part._reads_rows]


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


class Power(Composite):
    """The kernel k(a, b)^exponent, written `kernel ** exponent`."""

    kernel: Kernel
    exponent: int = static()

    def __post_init__(self) -> None:
        if not isinstance(self.exponent, Integral) or self.exponent < 1:
            raise ValueError(
                "A kernel's exponent must be a whole number of at least 1, since any other may not "
                f"give a kernel, got {self.exponent!r}."
            )

    def prepare(self, X: Rows) -> Rows:
        return self.kernel.prepare(X)

    def gram(self, A: Rows, B: Rows) -> Values:
        return whole_power(self.kernel.gram(A, B), int(self.exponent))

    def diagonal(self, A: Rows) -> Values:
        return whole_power(self.kernel.diagonal(A), int(self.exponent))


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


def pair_of_objects(kernel: Kernel, a: Any, b: Any) -> Array:
    """Compute k(a, b) for two objects, or for two encoded rows."""
    A, B = (row[None] if isinstance(row, Array | np.ndarray) else [row] for row in (a, b))
    return kernel._matrix(A, B)[0, 0]


def has_encode(kernel: Kernel) -> bool:
    """Tell whether the kernel, or any part of it, has an `encode` method."""
    if isinstance(kernel, Composite):
        return kernel._needs_encoding or any(map(has_encode, kernel._parts()))
    return callable(getattr(kernel, "encode", None))


def encodes(kernel: object, X: object = None) -> bool:
    """Tell whether the kernel encodes X or, without X, whether it encodes anything it gets.

    A user's `encode` may be meant for something else, so it is applied only to non-numbers.
    """
    if not isinstance(kernel, Kernel):
        return False
    return kernel._needs_encoding or (has_encode(kernel) and _holds_objects(X))


def common_encoding(kernel: Composite, encode: Callable[[Any], Matrix]) -> Matrix:
    """Return `encode(part)`, which must be the same for every part of the kernel."""
    if (parts := kernel._readers()) and all(map(has_encode, parts)):
        first, *others = map(encode, parts)
        if all(first.shape == other.shape and _are_equal(first, other) for other in others):
            return first
    raise ValueError(f"The parts of {kernel!r} must all take one kind of object, encoded alike.")


def _are_equal(A: Matrix, B: Matrix) -> bool:
    return isinstance(A, jax.core.Tracer) or not (A != B).sum()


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
