"""The kernel protocol, and the sums, products and multiples that it is closed under."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable
from copy import copy, deepcopy
from functools import wraps
from numbers import Number
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import sparse

from jaxsvm.kernels.closures import Closure
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.origin import Rounded, bulk_origin, even_sample, host_array
from jaxsvm.kernels.rows import Rows, as_rows, count, float_dtype
from jaxsvm.kernels.sparse import dense, in_form_of
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.pytrees import pytree
from jaxsvm.runtime.settings import standard_numerics

# How many numbers a `pair` function may be given at once.
_PAIR_BATCH = 2**22
# These describe the library's own formulas, and so cannot be inherited with a user's changes.
_INSIGHTS = {"_runs_in_numpy", "_lowered", "_features"}
_SHORTCUTS = {"prepare", "gram", "diagonal", "shift_invariant", "_keeps_sparse", *_INSIGHTS}
_FORMULAS = "pair", "prepare", "gram", "diagonal"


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
class Kernel:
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

    # What `capture` finds is kept in slots, so that no file, pickle or `vars` holds it.
    __slots__ = "__dict__", "__weakref__", "_captured", "_closures"
    # Makes `numpy_number * kernel` reach `__rmul__`.
    __array_ufunc__ = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        outdated = _outdated(cls, "pair", _SHORTCUTS) | _outdated(cls, "encode", {"_encoded"})
        if any(_is_users(_owner(cls, name)) for name in _SHORTCUTS):
            outdated |= _INSIGHTS
        for name in outdated:
            setattr(cls, name, vars(Kernel)[name])
        for name in _FORMULAS:
            method = inspect.getattr_static(cls, name)
            is_new = method is not vars(Kernel)[name] and not hasattr(method, "_plain")
            if is_new and _is_users(_owner(cls, name)):
                setattr(cls, name, _with_closure(name, method))
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        if _is_users(cls) or cls._flatten is not Kernel._flatten:
            _register_with_closures(cls)
        else:
            pytree(cls)

    def _flatten(self) -> tuple[tuple[Any, ...], Any]:
        """The values of the fields that are traced, and of those that are static."""
        traced, static = _field_names(type(self))
        return tuple(getattr(self, n) for n in traced), tuple(getattr(self, n) for n in static)

    @classmethod
    def _unflatten(cls, layout: Any, children: Any) -> Self:
        traced, static = _field_names(cls)
        return cls(**dict(zip(traced + static, (*children, *layout), strict=True)))

    def _held(self) -> dict[str, Closure]:
        """The captured closure of each function of the user's, by name."""
        return getattr(self, "_closures", {})

    def _holding(self, closures: dict[str, Closure]) -> Self:
        """Give these closures to a kernel that has just been built, and return it."""
        object.__setattr__(self, "_closures", closures)
        return self

    def _without_closures(self) -> Self:
        def holds_them(node: object) -> bool:
            return isinstance(node, dict) and any(type(part) is Closure for part in node.values())

        return jax.tree.map(lambda node: {} if holds_them(node) else node, self, is_leaf=holds_them)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the fields, and share the captured values, which never change."""
        copied = copy(self)
        vars(copied).update(deepcopy(vars(copied), memo))
        for slot in "_closures", "_captured":
            if hasattr(self, slot):
                object.__setattr__(copied, slot, getattr(self, slot))
        return copied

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

    def _lowered(self, A: Rows, live: Values) -> Rows:
        """Prepared rows against which `gram` may give k less a constant, to suit the `live` ones.

        Coefficients that add up to 0 do not feel the constant. A nearly flat kernel would spend
        most of its digits on it.
        """
        return A

    def _features(self, A: Rows) -> Values | None:
        """φ(row) for prepared rows, as a matrix, if the kernel has them at hand."""
        return None

    @property
    def shift_invariant(self) -> bool:
        """Whether k(a + c, b + c) = k(a, b). If so, rows are centred, which saves digits."""
        return False

    @property
    def _keeps_sparse(self) -> bool:
        """Whether `prepare` takes `SparseRows`."""
        return False

    @property
    def _runs_in_numpy(self) -> bool:
        """Whether `prepare`, `gram` and `diagonal` take NumPy and CSR arrays, and give NumPy."""
        return False

    @property
    def _needs_text(self) -> bool:
        """Whether it takes nothing but text, and the integers that its `encode` makes of text."""
        return False

    @property
    def _has_encode(self) -> bool:
        return callable(getattr(self, "encode", None))

    @property
    def _tile_entries(self) -> int:
        """How many integers of text a compiled call can take in a fraction of a second."""
        return 2**12

    def _reads_text(self, X: object) -> bool:
        """Whether X is to be encoded. A user's `encode` may also be meant for something else."""
        return self._needs_text or (self._has_encode and _holds_objects(X))

    def _encoded(self: Any, X: object) -> sparse.csr_array:
        """What `encode` gives, without its padding."""
        return sparse.csr_array(np.asarray(self.encode(X)))

    def _rows(self: Any, X: Any) -> Rows:
        """A user's X as rows for this kernel."""
        return as_rows(self.encode(X) if not is_encoded(X) and self._reads_text(X) else X)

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

    def _is_vector(self, X: Any) -> bool:
        """Whether X may be meant as one row. To a user's kernel, integers may name many."""
        array = X if isinstance(X, Array) else host_array(X)
        if array is None or array.ndim != 1:
            return False
        return self._runs_in_numpy or jnp.issubdtype(array.dtype, jnp.floating)

    @standard_numerics()
    def _matrix(self, X: Any, Z: Any = None) -> Array:
        """The Gram matrix, in which each entry of a vector counts as a row."""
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

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Kernel):
            return NotImplemented
        return self._value() == other._value()

    def __hash__(self) -> int:
        return hash(self._value())

    def _value(self) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(self._without_closures())
        return structure, *((np.shape(leaf), *np.ravel(leaf).tolist()) for leaf in leaves)


def users_methods(cls: type[Kernel]) -> dict[str, Callable[..., Any]]:
    """The formulas that a user wrote for this class, as plain functions of a kernel and rows."""
    methods = {name: getattr(cls, name) for name in _FORMULAS}
    return {name: method._plain for name, method in methods.items() if hasattr(method, "_plain")}


def _with_closure(name: str, method: Any) -> Callable[..., Any]:
    """Make a user's method read the values that were captured for it, if there are any."""

    def plain(kernel: Kernel, *rows: Rows, **options: Any) -> Any:
        return method.__get__(kernel, type(kernel))(*rows, **options)

    @wraps(method)
    def called(kernel: Kernel, *rows: Rows, **options: Any) -> Any:
        if options or name not in kernel._held():
            return plain(kernel, *rows, **options)
        return kernel._held()[name](plain, kernel._without_closures(), *rows)

    vars(called)["_plain"] = plain
    return called


def _field_names(cls: Any) -> tuple[list[str], list[str]]:
    """The fields that are traced, and those that are static."""
    fields = [field for field in dataclasses.fields(cls) if field.init]
    static = [field.name for field in fields if field.metadata.get("static")]
    return [field.name for field in fields if field.name not in static], static


def _register_with_closures(cls: type[Kernel]) -> None:
    """Register a class that runs a user's code as a pytree, whose last child is its closures.

    The fields are looked up at each call, because joblib's workers get a class before its fields.
    """

    def flatten(kernel: Kernel) -> tuple[tuple[Any, ...], Any]:
        children, layout = kernel._flatten()
        return (*children, kernel._held()), (cls, layout)

    def with_keys(kernel: Kernel) -> tuple[list[Any], Any]:
        children, layout = flatten(kernel)
        keys = map(jax.tree_util.GetAttrKey, [*_field_names(cls)[0], "_closures"])
        return list(zip(keys, children, strict=True)), layout

    def unflatten(layout: Any, children: Any) -> Kernel:
        *fields, closures = children
        return cls._unflatten(layout[1], fields)._holding(closures)

    jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, flatten)


def _owner(cls: type, name: str) -> type:
    """The class from which `cls` has this attribute, which may be a mixin."""
    return next((base for base in cls.__mro__ if name in vars(base)), Kernel)


def _is_users(cls: type) -> bool:
    return not cls.__module__.startswith("jaxsvm.")


def _outdated(cls: type, method: str, shortcuts: set[str]) -> set[str]:
    """The inherited shortcuts that were written for a `method` which has since been overridden."""
    author = _owner(cls, method)
    earlier = cls.__mro__[cls.__mro__.index(author) + 1 :]
    # A mixin's method outdates only the shortcuts of a class that had such a method itself.
    stale = [base for base in earlier if author is cls or _owner(base, method) is not Kernel]
    return {name for name in shortcuts if _owner(cls, name) in stale}


@jax.jit
def _centred(A: Rounded, B: Rounded) -> tuple[Array, Array]:
    rows = lax.stop_gradient(B.rows).astype(float_dtype(B.rows))
    origin = bulk_origin(rows, even_sample(np.ones(len(rows))))
    return A.less(origin), B.less(origin)


def is_encoded(X: object) -> bool:
    """Whether X has the form that `encode` gives: a matrix of integers."""
    return isinstance(X, jax.Array | np.ndarray) and X.dtype.kind in "iu" and X.ndim == 2


def _holds_objects(X: object) -> bool:
    """Whether X holds strings, or anything else that is not a number."""
    leaves = (leaf for leaf in jax.tree.leaves(X) if not isinstance(leaf, jax.Array))
    arrays = (np.asarray(leaf) for leaf in leaves if not sparse.issparse(leaf))
    return any(not isinstance(item, Number | np.bool_) for a in arrays for item in a.flat[:1])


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
        return self._common_encoding(lambda part: part.encode(X))

    def _encoded(self, X: object) -> sparse.csr_array:
        return self._common_encoding(lambda part: part._encoded(X))

    def _common_encoding(self, encode: Callable[[Any], Matrix]) -> Matrix:
        if all(part._has_encode for part in self._parts()):
            first, *others = map(encode, self._parts())
            if all(first.shape == other.shape and not (first != other).sum() for other in others):
                return first
        raise ValueError(
            f"The parts of {self!r} must all take strings, or all take trees, encoded alike."
        )

    @property
    def _needs_text(self) -> bool:
        return any(part._needs_text for part in self._parts())

    @property
    def _has_encode(self) -> bool:
        return any(part._has_encode for part in self._parts())

    @property
    def _tile_entries(self) -> int:
        return min(part._tile_entries for part in self._parts())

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
    """weight · k(a, b), written `weight * kernel`."""

    weight: ArrayLike = positive()
    kernel: Kernel

    def prepare(self, X: Rows) -> Rows:
        return self.kernel.prepare(X)

    def gram(self, A: Rows, B: Rows) -> Values:
        return self.kernel.gram(A, B) * self.weight

    def diagonal(self, A: Rows) -> Values:
        return self.kernel.diagonal(A) * self.weight

    def _lowered(self, A: Rows, live: Values) -> Rows:
        return self.kernel._lowered(A, live)


class _Combination(Composite):
    """Two kernels, joined entry by entry."""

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
    """left(a, b) + right(a, b), written `left + right`."""

    def _join(self, left: Values, right: Values) -> Values:
        return left + right

    def _lowered(self, A: Rows, live: Values) -> Rows:
        return self.left._lowered(A[0], live), self.right._lowered(A[1], live)


class Product(_Combination):
    """left(a, b) · right(a, b), written `left * right`."""

    def _join(self, left: Values, right: Values) -> Values:
        return left * right
