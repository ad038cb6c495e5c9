"""`Formulation`: a user's own SVM, stated once for the functions and the estimators."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxsvm.kernels import Kernel
from jaxsvm.machines.dual import (
    DualMachine,
    checked_terms,
    fit_dual,
    held_out_bounds,
    known_or_traced,
)
from jaxsvm.machines.inputs import Inputs
from jaxsvm.runtime.arrays import namespace
from jaxsvm.runtime.pytrees import pytree

USUALLY_TUNED = "C", "nu", "epsilon"
_NEEDED = "linear", "lower", "upper"
_OPTIONAL = "total", "diagonal", "rows", "groups", "sample_weight"


class Formulation:
    """The base class of an SVM of your own, which states its dual QP in `dual`.

    A subclass is a frozen dataclass and a pytree. Its annotated attributes are its parameters, and
    each needs a default. Mark one that is not a real number with `kernels.static`. Call `fit` for a
    machine that JAX can transform, or name the class in a `FormulationEstimator`.

    Attributes
    ----------
    tunable : tuple of str
        The parameters that `GradientSearchCV` tunes, each a positive number. By default they are
        those that are called `C`, `nu` or `epsilon`.

    Examples
    --------
    Regression with Huber's loss, which is the squared error until its slope reaches C:

    >>> from jaxsvm import kernels
    >>> class Huber(Formulation):
    ...     C: float = 1.0
    ...     ridge: float = 0.1
    ...     tunable = "C", "ridge"
    ...
    ...     def dual(self, X, y, weights):
    ...         box = dict(lower=-self.C, upper=self.C, sample_weight=weights)
    ...         return dict(linear=y, diagonal=self.ridge, **box)
    >>> machine = Huber(C=10).fit(kernels.Linear(), [[0], [1], [2]], [0, 1, 2])
    >>> round(float(machine.coef[0]), 3)
    0.952
    """

    tunable: ClassVar[tuple[str, ...]] = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        pytree(dataclass(frozen=True, eq=False, kw_only=True)(cls))
        names = [field.name for field in fields(cls)]
        if isinstance(cls.tunable, str) or not set(cls.tunable) <= set(names):
            raise TypeError(
                f"{cls.__name__}.tunable must be a tuple of its parameters, which are {names}, got "
                f"{cls.tunable!r}. A parameter needs an annotation, as in `C: float = 1.0`."
            )
        if not any("tunable" in vars(base) for base in cls.__mro__ if base is not Formulation):
            cls.tunable = tuple(name for name in names if name in USUALLY_TUNED)

    def dual(self, X: Any, y: Any, weights: Any) -> dict[str, Any]:
        """State the dual QP. Every subclass defines this.

        It may use NumPy, unless `fit` is to be traced: then it needs `jax.numpy`.

        Parameters
        ----------
        X : array-like, sparse matrix or pytree of arrays
            The n_samples training rows, which most formulations do not need.
        y : array of shape (n_samples,) or None
            The targets. An estimator that classifies gives each row's class as 0, 1, 2 …
        weights : array of shape (n_samples,)
            The weight of each row, which is 1 by default. Return it as `sample_weight`, or build
            it into the terms. If no term depends on it, it is applied as `sample_weight`.

        Returns
        -------
        terms : dict
            Arguments of `fit_dual`: `linear`, `lower` and `upper`, and any of `total`, `diagonal`,
            `rows`, `groups` and `sample_weight`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define dual(self, X, y, weights).")

    def loss(self, f: Array, y: Array, multipliers: Array) -> Array:
        """Give the validation loss that `GradientSearchCV` descends. A subclass may define this.

        Without it, the search treats f as a regressor's prediction or a binary classifier's score.
        It must be written in `jax.numpy`, and must not read a parameter that is tuned.

        Parameters
        ----------
        f : Array of shape (n_queries,)
            Σ β k(x, row) + b on the held-out rows.
        y : Array of shape (n_queries,)
            Their targets, in the form in which `dual` gets them.
        multipliers : Array of shape (n_groups,)
            The Lagrange multiplier of each group's sum. Their mean is b.

        Returns
        -------
        losses : Array of shape (n_queries,) or ()
            The loss of each row, or of all.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no loss.")

    def fit(
        self, kernel: Kernel, X: Any, y: Any = None, *, sample_weight: Any = None, **options: Any
    ) -> DualMachine:
        """Solve the dual QP with `fit_dual`. Derivatives reach this object's parameters too.

        Parameters
        ----------
        kernel : Kernel
            The kernel.
        X : array-like, sparse matrix or pytree of arrays
            The n_samples training rows.
        y : array-like of shape (n_samples,), default=None
            The targets, if `dual` needs any.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row, which is 1 by default.
        **options : dict
            Any of `tol`, `max_steps`, `cache_size`, `mesh` and `init`, as `fit_dual` takes them.

        Returns
        -------
        machine : DualMachine
            The machine that `fit_dual` returns.
        """
        given = Inputs(kernel, X)
        weights = np.ones(given.n) if sample_weight is None else sample_weight
        y = None if y is None else known_or_traced("y", y)
        terms = self._stated(X, y, known_or_traced("sample_weight", weights), given.dtype)
        return fit_dual(kernel, X, **terms, **options)

    def _stated(self, X: Any, y: Any, weights: Any, dtype: DTypeLike) -> dict[str, Any]:
        """Return the terms of `dual`, with the weights applied if `dual` has ignored them."""
        terms = self.dual(X, y, weights)
        if not (isinstance(terms, dict) and {*_NEEDED} <= terms.keys() <= {*_NEEDED, *_OPTIONAL}):
            raise TypeError(
                f"{type(self).__name__}.dual must return a dict with the keys {_NEEDED} and any of "
                f"{_OPTIONAL}, got {list(terms) if isinstance(terms, dict) else terms!r}."
            )
        if "sample_weight" in terms:
            return terms
        n = len(weights)
        reweighted = self.dual(X, y, weights * np.linspace(0.5, 0.9, n, dtype=dtype))
        own, other = (checked_terms(n, dtype, **stated) for stated in (terms, reweighted))
        xp, ignored = namespace(weights, *own.values()), True
        for first, second in zip(*map(jax.tree.leaves, (own, other)), strict=True):
            ignored &= xp.array_equal(first, second, equal_nan=True)
        applied = dict(sample_weight=xp.where(ignored, weights, 1))
        return terms | held_out_bounds(own, weights) | applied
