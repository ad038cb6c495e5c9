"""What the estimators of the dual QP share: their solver, their model and their attributes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted

from jaxsvm.dual.problem import Status
from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.base import MeshEstimator
from jaxsvm.estimators.method import KernelMethod, is_precomputed
from jaxsvm.kernels import Linear
from jaxsvm.kernels.matrix import Matrix, dense, is_sparse
from jaxsvm.machines import expansion
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.model import Model, to_width
from jaxsvm.machines.restoring import DroppedRows, SupportMachine, warm_start, with_states
from jaxsvm.machines.solving import Solver, Task
from jaxsvm.machines.stack import Stack

Fitted = Machine | Stack


def diagnostic(name: str) -> property:
    """Make a property of an estimator that reads this attribute of its machine."""

    def read(estimator: "DualEstimator") -> np.ndarray:
        check_is_fitted(estimator)
        machine = estimator._machine
        machine = estimator.machine_ if machine is None else expansion.on_host(machine)
        return np.asarray(getattr(machine, name))[()]

    return property(read, doc=f"The machine's `{name}`, computed on demand.")


class DualEstimator(KernelMethod, MeshEstimator):
    """An estimator that solves the dual QP, and predicts from the `Model` that it makes of that.

    The machine has every training row. Only diagnostics and the search's gradient read it, and a
    stored estimator has dropped it.
    """

    tol: float
    cache_size: float
    verbose: bool
    max_iter: int
    max_time: float | None
    warm_start: bool

    _if_infeasible = "The problem has no solution."

    _quicker: str | None = None  # The approximate estimator for the same task, if there is one.
    _model: Model
    _machine: Any = None
    # Where the support vectors are among the rows that a function kernel has kept, if not all.
    _support_columns: np.ndarray | None = None

    @property
    def machine_(self) -> Fitted | SupportMachine:
        """The fitted machine, whose `decision_function` can be compiled and differentiated."""
        check_is_fitted(self)
        if self._machine is not None:
            return expansion.traceable(self._machine)
        if self._model.states is None:
            raise DroppedRows.needed_for("machine_")
        names = "status", "steps", "gap", "radius", "multipliers"
        extras = {name: getattr(self, f"{name}_", None) for name in names}
        if hasattr(self, "_quantiles"):
            extras["quantile"] = self._quantiles.reshape(self._model.offset.shape)
        return SupportMachine.of(self._model, self._kind, self.shape_fit_[0], **extras)

    @property
    def support_(self) -> np.ndarray:
        """The indices of the support vectors among the training rows."""
        return _read_only(self._model_with_vectors("support_").support.view())

    @property
    def support_vectors_(self) -> Matrix:
        """The support vectors, in the form of the training rows."""
        check_is_fitted(self)
        return np.empty((0, 0)) if is_precomputed(self.kernel_) else self._model.vectors

    @property
    def n_support_(self) -> np.ndarray:
        """The number of support vectors, for a classifier in each class."""
        check_is_fitted(self)
        return self._model.counts.copy()

    @property
    def dual_coef_(self) -> Matrix:
        """The coefficients of the support vectors, laid out as in scikit-learn."""
        return self._as_attribute(self._model_with_vectors("dual_coef_").coef)

    @property
    def intercept_(self) -> np.ndarray:
        """The constant b of each decision function."""
        check_is_fitted(self)
        return _read_only(self._model.intercept)

    @property
    def coef_(self) -> Matrix:
        """The weights w in f(x) = w·x + b, with a row for each function, for the linear kernel."""
        check_is_fitted(self)
        if type(self.kernel_) is not Linear:
            raise AttributeError("coef_ is only available when using a linear kernel.")
        return self._as_attribute(self._model.weights)

    free_ = diagnostic("free")
    bounded_ = diagnostic("bounded")
    slack_ = diagnostic("slack")
    primal_objective_ = diagnostic("primal_objective")
    dual_objective_ = diagnostic("dual_objective")

    def _task(self, X: Any, weights: np.ndarray) -> Task:
        """Check the solver's parameters, and build the kernel and the rows that it will get."""
        deadline = time.monotonic() + inputs.time_limit(self.max_time)
        tol = inputs.number("tol", self.tol)
        cache_size = inputs.number("cache_size", self.cache_size)
        max_iter = inputs.count("max_iter", self.max_iter, minimum=-1)
        max_steps = None if max_iter == -1 else min(max_iter, 2**31 - 1)
        layout, (kernel, rows, origin) = self._layout(), self._kernel_and_rows(X, weights)
        settings = tol, max_steps, cache_size, deadline, layout
        return Task(kernel, rows, origin, *settings)

    @contextmanager
    def _solver(self, X: Any, weights: np.ndarray) -> Iterator[Solver]:
        """Open a solver for these rows, with a progress bar if `verbose` is set."""
        task = self._task(X, weights)
        with outcome.progress_bar(self.verbose, task.tol) as progress:
            yield Solver(task, progress)

    def _earlier(self) -> Fitted | None:
        """Return the machine to start from, if any."""
        if not (self.warm_start and hasattr(self, "_model")):
            return None
        if self._machine is None and self._model.states is not None:
            return warm_start(self._model, self._kind, self.shape_fit_[0])
        return self._machine

    def _adopt(self, machine: Fitted, solver: Solver, X: Any, weights: np.ndarray) -> None:
        """Keep a machine, build its model, and tell the user if the fit ended badly."""
        self.status_ = Status(int(machine.status))
        outcome.raise_if_failed(self.status_, self._if_infeasible)
        task = solver.task
        self._remember(task.kernel, X)
        self.__dict__.pop("_support_columns", None)
        self._machine, self._model = machine, Model.of(machine, self.kernel_, X)
        self.converged_ = self.status_ is Status.CONVERGED
        self.steps_, self.gap_ = int(machine.steps), float(machine.gap)
        self.n_iter_: Any = self.steps_
        self.fit_status_ = int(not self.converged_)
        if not outcome.known_definite(task.kernel):
            outcome.warn_if_indefinite(solver.sample_gram(weights))
        if not self.converged_:
            hints = dict(used=solver.missed_tol, has_C=hasattr(self, "C"), quicker=self._quicker)
            outcome.warn_of_gap(self.gap_, task.tol, solver.limit_reached, **hints)  # type: ignore[arg-type]

    def _new_rows(self, X: Any) -> Matrix:
        """Check new rows. Dense float32 stays so, which tells `_values` that it may round."""
        if hasattr(self, "_model") and self._model.any_width:
            X = X if self._is_ready(X) else inputs.new_rows(self, X)
            return to_width(X, self.shape_fit_[-1], self.kernel_)
        rows = super()._new_rows(X)
        narrow = type(X) is np.ndarray and X.dtype == np.float32
        return X if narrow and self._is_jax_kernel_on_numbers() and X.shape == rows.shape else rows

    def _values(self, X: Matrix, **options: Any) -> np.ndarray:
        """Compute f(X) for rows from `_new_rows`, with the options of `Model.values`."""
        options |= dict(error=self.tol / 2) if X.dtype == np.float32 else {}
        return self._model.values(X, self._layout(), columns=self._support_columns, **options)

    def _drop_rows(self) -> None:
        if (machine := self.__dict__.pop("_machine", None)) is None:
            return
        self._model = with_states(self._model, machine)
        if self._training_rows is not None:
            self._training_rows = _safe_indexing(self._training_rows, self._model.support)
            self._support_columns = np.arange(len(self._model.support), dtype=np.int32)

    def _compact(self) -> None:
        self._drop_rows()
        if hasattr(self, "_model") and type(self.kernel_) is Linear:
            self._model = self._model.without_vectors()

    def _require_rows(self, purpose: str) -> None:
        if hasattr(self, "_model") and self._machine is None:
            raise DroppedRows.needed_for(purpose)

    def _model_with_vectors(self, purpose: str) -> Model:
        check_is_fitted(self)
        if self._model.support is None:
            raise DroppedRows.needed_for(purpose)
        return self._model

    def _as_attribute(self, matrix: Matrix) -> Matrix:
        """Make a read-only copy, which is sparse if the training rows were, as in scikit-learn."""
        vectors = self._model.vectors
        return _read_only(
            (type(vectors)(matrix) if sparse.issparse(vectors) else dense(matrix)).copy()
        )


def _read_only(matrix: Matrix) -> Matrix:
    """Refuse changes to an attribute's value, since they would not reach the predictions."""
    (matrix.data if is_sparse(matrix) else matrix).flags.writeable = False
    return matrix
