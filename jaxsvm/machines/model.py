"""The fitted model of a kernel SVM, which prediction, files, pickles, ONNX and LIBSVM all read.

A *machine* is the solution of a quadratic program, and holds every training row. The *model* holds
only the support vectors, their coefficients and the intercepts, as LIBSVM's `svm_model` does.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.gram.evaluation import unpadded
from jaxsvm.kernels import RBF, Kernel, Linear, Precomputed
from jaxsvm.kernels.base import Scaled
from jaxsvm.kernels.capture import as_captured
from jaxsvm.kernels.encoded import encode_sparse
from jaxsvm.kernels.matrix import Matrix, dense, is_sparse
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.rows import cast
from jaxsvm.kernels.vectors import squares
from jaxsvm.machines.expansion import Expansion, Record, linear_weights
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.outliers import Ball
from jaxsvm.machines.pairs import OneAgainstOne, by_pair
from jaxsvm.machines.stack import Stack
from jaxsvm.machines.svc import Classifier

_FEW_FUNCTIONS = 64  # Up to this many, an identity matrix is dense, which is quicker.


@dataclass(frozen=True, eq=False)
class Model(Record):
    """f(x) = Σ coef · k(x − origin, vector − origin) + offset, for one function or for several.

    An SVDD has twice that sum, less k(x, x). The names of the fields are part of the file format.
    """

    kernel: Kernel
    # The support vectors, in the form that the user gave. A classifier's are grouped by class.
    vectors: Any
    # The next two are None once `compact` has replaced a linear model's vectors by `primal`.
    support: Any  # (vectors,) The index of each among the training rows.
    coef: Any  # (functions, vectors). With pairs of classes, row j is against the j-th other class.
    counts: np.ndarray  # The number of vectors in each class, or else their total.
    offset: np.ndarray  # () or (functions,): the intercepts, for rows less the origin.
    origin: np.ndarray | None = None
    dense: bool = True  # Whether the kernel takes the rows dense, whatever form they were given in.
    balanced: bool = True  # Whether each function's coefficients add up to 0.
    absent: np.ndarray | None = None  # A mask of the classes that had no weight, if any had none.
    similarity: Any = None  # For an SVDD, the k(x, x) that all its rows had, or NaN.
    primal: Matrix | None = None  # (functions, features) A linear model's w, if it is stored.

    # A stored model has these in place of its machine: see `restoring`.
    states: np.ndarray | None = None
    unit: np.ndarray | None = None
    variables: np.ndarray | None = None
    epsilon: float | None = None  # The half-width of a regressor's tube.

    # A model that was read from a LIBSVM file has these.
    any_width: bool = False  # Whether X may have any number of columns.
    unused: dict[str, np.ndarray] | None = None  # Lines of the file that are only written back.

    @classmethod
    def of(cls, machine: Machine | Stack, kernel: Kernel, X: Any = None) -> Self:
        """Take the support vectors of an estimator's machine from its training rows X.

        Without X they come from the machine, and the model takes rows less the machine's origin.
        """
        if isinstance(machine, OneAgainstOne):
            coef, classes, k = machine.by_rival, machine.labels, machine.n_classes
        elif isinstance(machine, Classifier):
            coef, classes, k = machine.dual_coef[None], 1 * machine._positive, 2
        else:
            coef = np.atleast_2d(machine.dual_coef)
            classes, k = np.zeros(coef.shape[1], int), 1
        support = np.flatnonzero(coef.any(0))
        support = support[classes[support].argsort(kind="stable")]
        if _is_plain_matrix(kernel):
            vectors = np.empty((0, 0))
        else:
            own = X is None or holds_precomputed(kernel)
            vectors = (unpadded(machine.rows) if own else X)[support]
        is_dense, present = isinstance(machine.rows, np.ndarray), getattr(machine, "present", True)
        # The solver's own w has digits that the sum over the support vectors would lose.
        primal = machine._primal_coef if type(kernel) is Linear else None
        if primal is not None:
            primal = (np.asarray if is_dense else sparse.csr_array)(np.atleast_2d(primal))
        return cls(
            kernel,
            vectors,
            support.astype(np.int32),
            coef[:, support],
            np.bincount(classes[support], minlength=k).astype(np.int32),
            np.asarray(machine.offset),
            origin=None if X is None else machine.origin,
            dense=is_dense,
            balanced=bool(machine._balanced),
            absent=None if np.all(present) else ~np.asarray(present, bool),
            similarity=float(machine.common_similarity) if isinstance(machine, Ball) else None,
            primal=primal,
        )

    def values(
        self,
        X: Matrix,
        layout: Layout = ONE_DEVICE,
        *,
        diagonal: np.ndarray | None = None,
        then: Callable[[np.ndarray], np.ndarray] = np.asarray,
        columns: np.ndarray | None = None,
        error: float = 0,
    ) -> np.ndarray:
        """Compute f for checked rows X, with shape (len(X),) or (len(X), functions).

        `diagonal` is k(x, x), if that is known. `then` maps the values of one tile of rows at a
        time, so that those of all rows are never in memory at once. For a precomputed kernel,
        `columns` says which columns of X are the support vectors', and is `support` by default.
        `error` is how far rounding to float32 may move a value.
        """
        if not self.counts.any():
            return then(np.zeros((X.shape[0], *self.offset.shape)) + self.offset)
        if _is_plain_matrix(self.kernel):
            columns = self.support if columns is None else columns
            # `take` is quicker than indexing, but would first copy an X with any other layout.
            X = X.take(columns, 1) if not is_sparse(X) and X.flags.c_contiguous else X[:, columns]
        parts = []
        for tile, new, sums in self.expansion.tiles(X, layout, error):
            if self.similarity is not None and diagonal is not None:
                sums = 2 * sums - diagonal[tile]
            elif self.similarity is not None:
                own = self.similarity if holds_precomputed(self.kernel) else new.diagonal()
                sums = 2 * sums - own
            parts.append(then(sums + self.offset))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    @cached_property
    def expansion(self) -> Expansion:
        """The sums in f. With the linear kernel, each function's w is usually its only row."""
        kernel = cast(as_captured(self.kernel), np.float64)
        k = self.offset.size
        # With many pairs of classes, their w would take more memory than the vectors do.
        few = not self.has_pairs or (self.dense and k <= self.counts.sum())
        if type(kernel) is Linear and (few or self.primal is not None):
            w = self.centred_weights
            identity = np.eye(k) if k <= _FEW_FUNCTIONS else sparse.eye_array(k, format="csr")
            return Expansion(kernel, w, self.origin, identity if self.offset.ndim else np.ones(1))
        used = self.support if holds_precomputed(kernel) and not _is_plain_matrix(kernel) else None
        weights = self.by_function(self.coef)
        return Expansion(kernel, self.rows(), self.origin, weights, self.balanced, used)

    @cached_property
    def centred_weights(self) -> Matrix:
        """(functions, features): the w of the linear kernel, for rows less the origin."""
        if self.primal is not None:
            return self.primal
        if self.counts.any():
            return linear_weights(self.by_function(self.coef), self.rows())
        shape = self.offset.size, int(np.prod(self.vectors.shape[1:]))
        return np.zeros(shape) if self.dense else sparse.csr_array(shape)

    @property
    def weights(self) -> Matrix:
        """(functions, features): the w of the linear kernel, or the centre of an SVDD."""
        if self.similarity is None or self.origin is None:
            return self.centred_weights
        return self.centred_weights + self.origin.ravel()

    @property
    def intercept(self) -> np.ndarray:
        """(functions,): the intercepts for rows as the user gives them."""
        if type(self.kernel) is Linear and self.origin is not None:
            return self.values(np.zeros((1, *self.origin.shape))).ravel()
        return np.array(self.offset, ndmin=1)

    @cached_property
    def present(self) -> np.ndarray:
        """A mask of a classifier's classes that had weight."""
        return np.ones(len(self.counts), bool) if self.absent is None else ~self.absent

    @property
    def has_pairs(self) -> bool:
        """Whether this is a classifier of more than two classes, with a function for each pair."""
        return len(self.counts) > 2

    @property
    def classes(self) -> np.ndarray:
        """(vectors,): the number of each support vector's class."""
        return np.arange(len(self.counts)).repeat(self.counts)

    def by_function(self, values: np.ndarray) -> Matrix:
        """Rearrange values of the shape of `coef` as (vectors,), or (functions, vectors)."""
        if self.has_pairs:
            return by_pair(values, self.classes)
        return values if self.offset.ndim else values[0]

    def without_vectors(self) -> Self:
        """Replace the support vectors of a linear model by its weights."""
        primal, vectors = self.centred_weights, self.vectors[:0].copy()
        return replace(self, vectors=vectors, support=None, coef=None, states=None, primal=primal)

    def rows(self) -> Matrix:
        """Put the support vectors in the form that the kernel takes, less the origin."""
        vectors = self.vectors
        if _is_plain_matrix(self.kernel):
            # Such a row is only a position among the columns of X.
            return np.broadcast_to(0.0, (len(self.support),) * 2)
        if holds_precomputed(self.kernel):
            rows = np.zeros((vectors.shape[1],) * 2)
            rows[self.support] = vectors
            return rows
        if vectors.ndim == 1:
            return encode_sparse(self.kernel, vectors) if len(vectors) else sparse.csr_array((0, 1))
        rows = dense(vectors) if self.dense else sparse.csr_array(vectors)
        rows = rows if self.origin is None else rows - self.origin
        return to_width(rows, rows.shape[1], self.kernel) if self.any_width else rows


def _is_plain_matrix(kernel: Kernel) -> bool:
    """Tell whether the kernel reads only the support vectors' columns of a precomputed matrix."""
    return (
        _is_plain_matrix(kernel.kernel) if type(kernel) is Scaled else type(kernel) is Precomputed
    )


def to_width(X: Matrix, width: int, kernel: Kernel) -> Matrix:
    """Give X `width` columns, for a model whose file states no width. A missing column is 0.

    Further columns add nothing to a dot product, and only their norm to a distance. So for the RBF
    kernel the result has one more column, which holds that norm.
    """
    if X.shape[1] < width and type(kernel) is Precomputed:
        raise ValueError(
            f"X has {X.shape[1]} columns, but a precomputed kernel needs one for each training "
            f"row, and this model reads the first {width}."
        )
    if X.shape[1] < width or is_sparse(X):
        # Sparse rows are widened at no cost, even to billions of columns.
        X = sparse.csr_array(X)
        X = sparse.csr_array((X.data, X.indices, X.indptr), (X.shape[0], max(X.shape[1], width)))
    if type(kernel) is not RBF:
        return X[:, :width]
    with np.errstate(over="ignore"):
        # An infinite norm would give NaN in its product with the other side's 0.
        norms = np.sqrt(np.nan_to_num(squares(X[:, width:])))[:, None]
    if is_sparse(X):
        return sparse.hstack([X[:, :width], sparse.csr_array(norms)], format="csr")
    return np.hstack([X[:, :width], norms])
