"""What the estimators of the dual QP share: their rows, their solver, their attributes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from jaxsvm.dual.problem import Status
from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.base import MeshEstimator
from jaxsvm.estimators.dropped import Dropped, predictor_of, summing_order
from jaxsvm.estimators.method import KernelMethod, is_precomputed
from jaxsvm.kernels import Linear
from jaxsvm.kernels.matrix import Matrix, dense, is_sparse
from jaxsvm.machines import expansion
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.outliers import Ball
from jaxsvm.machines.predictor import Predictor, Remainder
from jaxsvm.machines.solving import Solver, Task
from jaxsvm.machines.stack import Stack

Fitted = Machine | Stack

_predictors: WeakKeyDictionary["DualEstimator", Predictor] = WeakKeyDictionary()


def diagnostic(name: str) -> property:
    def read(estimator: "DualEstimator") -> np.ndarray:
        check_is_fitted(estimator)
        return np.asarray(getattr(expansion.on_host(estimator._machine), name))[()]

    return property(read, doc=f"The machine's `{name}`, computed on demand.")


class DualEstimator(KernelMethod, MeshEstimator):
    tol: float
    cache_size: float
    verbose: bool
    max_iter: int
    max_time: float | None
    warm_start: bool

    _if_infeasible = "The problem has no solution."
    _repeats = 1  # A search raises this on the copies that it fits again and again.

    _compact: Remainder | None = None  # It takes the place of the machine in a compact estimator.
    _machine: Any = Dropped("this needs all training rows")
    support_: Any = Dropped("with the linear kernel that is coef_ and intercept_")
    dual_coef_: Any = Dropped("with the linear kernel that is coef_ and intercept_")

    def __setstate__(self, state: dict[str, object]) -> None:
        """Before format 4 the machine was stored under its public name."""
        super().__setstate__(
            {"_machine" if key == "machine_" else key: state[key] for key in state}
        )

    @property
    def machine_(self) -> Fitted:
        """The fitted machine, whose `decision_function` can be compiled and differentiated."""
        check_is_fitted(self)
        return expansion.traceable(self._machine)

    @property
    def coef_(self) -> Matrix:
        """The weights w in f(x) = w·x + b, with a row for each machine, for the linear kernel."""
        check_is_fitted(self)
        if type(self.kernel_) is not Linear:
            raise AttributeError("coef_ is only available when using a linear kernel.")
        model = self._predictor
        weights = expansion.centred_weights(model)
        if issubclass(self._kind, Ball) and model.origin is not None:
            weights = weights + model.origin.ravel()
        return _read_only(self._as_fitted(weights).copy())

    @property
    def _predictor(self) -> Any:
        """The machine, or what a compact estimator has of it."""
        if self._compact is None:
            return self._machine
        if self not in _predictors or _predictors[self].rest is not self._compact:
            _predictors[self] = predictor_of(self)
        return _predictors[self]

    free_ = diagnostic("free")
    bounded_ = diagnostic("bounded")
    slack_ = diagnostic("slack")
    primal_objective_ = diagnostic("primal_objective")
    dual_objective_ = diagnostic("dual_objective")

    def _restored(self) -> None:
        for name in vars(self).keys() & {"dual_coef_", "intercept_"}:
            _read_only(getattr(self, name))

    def _task(self, X: Any, weights: np.ndarray) -> Task:
        limit = (
            np.inf if self.max_time is None else inputs.number("max_time", self.max_time, inf=True)
        )
        deadline = time.monotonic() + limit
        tol = inputs.number("tol", self.tol)
        cache_size = inputs.number("cache_size", self.cache_size)
        max_iter = inputs.count("max_iter", self.max_iter, minimum=-1)
        max_steps = None if max_iter == -1 else min(max_iter, 2**31 - 1)
        layout, (kernel, rows, origin) = self._layout(), self._kernel_and_rows(X, weights)
        settings = tol, max_steps, cache_size, deadline, layout, self._repeats
        return Task(kernel, rows, origin, *settings)

    @contextmanager
    def _solver(self, X: Any, weights: np.ndarray) -> Iterator[Solver]:
        task = self._task(X, weights)
        with outcome.progress_bar(self.verbose) as progress:
            yield Solver(task, progress)

    def _earlier(self) -> Fitted | None:
        """The machine to start from, if any."""
        return getattr(self, "_machine", None) if self.warm_start else None

    def _adopt(self, machine: Fitted, solver: Solver, X: Any, weights: np.ndarray) -> None:
        """Keep a machine, set the attributes that restate it, and tell how its fit ended."""
        outcome.raise_if_failed(machine.status, self._if_infeasible)
        task = solver.task
        self._remember(task.kernel, X)
        self.__dict__.pop("_compact", None)
        self._machine = machine
        support, coef = self._support()
        self.support_ = support.astype(np.int32)
        self.support_vectors_ = np.empty((0, 0)) if is_precomputed(task.kernel) else X[support]
        self.dual_coef_, self.intercept_ = self._as_fitted(coef), np.array(machine.offset, ndmin=1)
        if type(task.kernel) is Linear and task.origin is not None:
            origin = np.zeros((1, *X.shape[1:]))
            self.intercept_ = expansion.decision_values(machine, origin).ravel()
        self._restored()
        self.status_, self.converged_ = Status(int(machine.status)), bool(machine.converged)
        self.steps_, self.gap_ = int(machine.steps), float(machine.gap)
        self.n_iter_: Any = self.steps_
        self.n_support_ = np.array([len(support)], np.int32)
        self.fit_status_ = int(not self.converged_)
        if not outcome.known_definite(task.kernel):
            outcome.warn_if_indefinite(solver.sample_gram(weights))
        if not self.converged_:
            limit, has_C = solver.limit_reached, hasattr(self, "C")
            outcome.warn_of_gap(self.gap_, task.tol, limit, used=solver.missed_tol, has_C=has_C)

    def _support(self) -> tuple[np.ndarray, np.ndarray]:
        """The support vectors' rows and their coefficients, as scikit-learn lays them out."""
        coef = np.atleast_2d(self._machine.dual_coef)
        return np.flatnonzero(coef.any(0)), coef[:, coef.any(0)]

    def _values(self, X: Matrix, **options: Any) -> np.ndarray:
        """f(X) for checked rows, with the options of `expansion.decision_values`."""
        if (
            self._compact is not None
            and self._training_rows is None
            and is_precomputed(self.kernel_)
        ):
            X = X[:, self.support_[summing_order(self)]]
        return expansion.decision_values(self._predictor, X, self._layout(), **options)

    def _as_fitted(self, matrix: Matrix) -> Matrix:
        """Sparse if the training rows were, as in scikit-learn."""
        vectors = self.support_vectors_
        return type(vectors)(matrix) if sparse.issparse(vectors) else dense(matrix)


def _read_only(matrix: Matrix) -> Matrix:
    """Predictions do not read such an attribute, so a change to it would be lost without a word."""
    (matrix.data if is_sparse(matrix) else matrix).flags.writeable = False
    return matrix
