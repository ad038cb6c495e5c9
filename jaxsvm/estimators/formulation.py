"""`FormulationEstimator`: a user's `Formulation` behind scikit-learn's interface."""

import inspect
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax.sharding import Mesh
from sklearn.base import (
    ClassifierMixin,
    OutlierMixin,
    RegressorMixin,
    is_classifier,
    is_outlier_detector,
    is_regressor,
)
from sklearn.utils import check_array, get_tags
from sklearn.utils.metaestimators import available_if

from jaxsvm.dual.problem import Problem
from jaxsvm.estimators import inputs
from jaxsvm.estimators.dual import DualEstimator
from jaxsvm.machines.dual import DualMachine, check_feasible, checked_terms, dual_problem
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.formulation import Formulation
from jaxsvm.runtime.arrays import namespace
from jaxsvm.runtime.settings import own_settings


@dataclass(eq=False, repr=False, kw_only=True)
class FormulationEstimator(DualEstimator):
    """The base class that makes a scikit-learn estimator of a `Formulation`.

    A subclass names its `formulation`, and inherits from `RegressorMixin`, `ClassifierMixin` or
    `OutlierMixin` too. Its constructor takes the formulation's parameters and those below. It works
    in a `Pipeline`, in `GradientSearchCV`, and with `save` and `load`.

    Parameters
    ----------
    $kernel $degree $gamma $coef0 $tol
        It is in the units of the programme's linear term, and is scaled down if that spans less
        than 1.
    $cache_size $verbose $max_iter $max_time $warm_start $mesh

    Attributes
    ----------
    multipliers_ : ndarray of shape (n_groups,)
        The Lagrange multiplier of each group's sum.
    intercept_ : ndarray of shape (1,)
        The constant b, which is their mean.
    support_, support_vectors_, dual_coef_ : ndarray
        The indices of the support vectors, their rows, and their coefficients in
        f(x) = Σ β k(x, support vector) + b, laid out as in `SVR`.
    classes_ : ndarray of shape (n_classes,)
        The labels, for a classifier.
    $kernel_
    machine_ : machine
        A property that gives the fitted machine, as `fit_dual` returns it.
    converged_, status_, gap_, steps_ : bool, Status, float, int
        Whether `tol` was met, how the fit ended, the maximal KKT violation, and the SMO steps.
    free_, bounded_, slack_, primal_objective_, dual_objective_, coef_ : ndarray or float
        The machine's attributes of these names.

    Examples
    --------
    >>> from sklearn.base import RegressorMixin
    >>> class Median(Formulation):
    ...     C: float = 1.0
    ...
    ...     def dual(self, X, y, weights):
    ...         return dict(linear=y, lower=-self.C * weights, upper=self.C * weights)
    >>> class MedianSVR(RegressorMixin, FormulationEstimator):
    ...     formulation = Median
    >>> MedianSVR(C=5, kernel="linear").fit([[0], [0], [0]], [1, 2, 9]).predict([[0]]).tolist()
    [2.0]
    """

    formulation: ClassVar[type[Formulation]] = Formulation

    _kind = DualMachine
    _if_infeasible = "The programme has no minimum. Give it finite bounds, or a diagonal."

    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    cache_size: float = CACHE_SIZE
    verbose: bool = False
    max_iter: int = -1
    max_time: float | None = None
    warm_start: bool = False
    mesh: Mesh | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        """Give the constructor the formulation's parameters."""
        super().__init_subclass__(**options)
        if not (isinstance(cls.formulation, type) and issubclass(cls.formulation, Formulation)):
            raise TypeError(
                f"{cls.__name__}.formulation must be a subclass of Formulation, got "
                f"{cls.formulation!r}."
            )
        later = cls.__mro__[cls.__mro__.index(FormulationEstimator) :]
        if {ClassifierMixin, OutlierMixin, RegressorMixin} & {*later}:
            raise TypeError(f"{cls.__name__} must list its mixin before FormulationEstimator.")
        annotations = inspect.get_annotations(cls)
        # A value in the class's body is a new default, with or without an annotation.
        annotations |= {own.name: own.type for own in fields(cls) if own.name in vars(cls)}
        if "formulation" in vars(cls):
            # A parent's formulation takes its parameters with it.
            for old in getattr(super(cls, cls).formulation, "__dataclass_fields__", ()):
                annotations.setdefault(old, ClassVar)
            for own in fields(cls.formulation):
                if hasattr(FormulationEstimator, own.name) or own.default is MISSING:
                    raise TypeError(
                        f"The parameter {own.name!r} of {cls.formulation.__name__} needs a "
                        "default, and a name that FormulationEstimator does not use itself."
                    )
                annotations[own.name] = own.type
                setattr(cls, own.name, vars(cls).get(own.name, own.default))
        cls.__annotations__ = annotations
        dataclass(eq=False, repr=False, kw_only=True)(cls)

    @inputs.fit_method
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Solve the formulation's programme on these rows.

        Parameters
        ----------
        $X_fit
        y : array-like of shape (n_samples,), default=None
            The class labels or the targets. An outlier detector ignores them.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row, which is 1 by default.

        Returns
        -------
        $self
        """
        if is_outlier_detector(self) or (y is None and not get_tags(self).target_tags.required):
            X, y = self._unlabelled(X), None
        else:
            X, y = self._training_data(X, y)
        weights = inputs.row_weights(sample_weight, inputs.shape_of(X)[0])
        if is_classifier(self):
            self.classes_ = self._classes(y, weights)
        terms = self._terms(self._formulation(), X, y, weights)
        for name in "linear", "lower", "upper", "diagonal", "totals":
            if terms[name] is not None:
                numbers = terms[name][~np.isinf(terms[name]) | (name not in ("lower", "upper"))]
                check_array(numbers, ensure_2d=False, ensure_min_samples=0, input_name=name)
        check_feasible(terms)
        with self._solver(X, weights) as solver:
            machine = solver.single(DualMachine, dual_problem, self._earlier(), **terms)
            self._adopt(machine, solver, X, weights)
        self.multipliers_ = machine.multipliers.copy()
        return self

    @available_if(lambda self: not is_regressor(self))
    def decision_function(self, X: Any) -> np.ndarray:
        """Compute f(x) = Σ β k(x, support vector) + b. A regressor has it as `predict`.

        Parameters
        ----------
        $X_new

        Returns
        -------
        values : ndarray of shape (n_queries,)
            The value f(x) of each row.
        """
        return self._values(self._new_rows(X))

    def predict(self, X: Any) -> np.ndarray:
        """Predict from f(x). A subclass may override this, and must for more than two classes.

        Parameters
        ----------
        $X_new

        Returns
        -------
        predictions : ndarray of shape (n_queries,)
            For a classifier, `classes_[1]` where f > 0, and `classes_[0]` elsewhere. For an outlier
            detector, −1 where f < 0, and 1 elsewhere. For any other estimator, f.
        """
        f = self._values(self._new_rows(X))
        if is_classifier(self):
            return self.classes_[(f > 0).astype(int)]
        return np.where(f < 0, -1, 1) if is_outlier_detector(self) else f

    def _formulation(self) -> Formulation:
        """Build the formulation from the estimator's present parameters."""
        if self.formulation is Formulation:
            raise TypeError(f"{type(self).__name__} needs a class attribute `formulation`.")
        values = {own.name: getattr(self, own.name) for own in fields(self.formulation)}
        return self.formulation(**values)

    def _classes(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if len(np.unique(y[weights > 0])) < 2:
            raise ValueError("The rows with weight have only 1 class, and need 2 or more.")
        classes = np.unique(y)
        if len(classes) > 2 and type(self).predict is FormulationEstimator.predict:
            raise ValueError(
                f"Only binary classification is supported, and y has {len(classes)} classes. For "
                f"more, give {type(self).__name__} its own predict, or use OneVsRestClassifier."
            )
        return classes

    def _terms(self, formulation: Formulation, X: Any, y: Any, weights: np.ndarray) -> dict:
        """Call the user's `dual`, and check the terms of the QP that it returns."""
        y = np.searchsorted(self.classes_, y) if is_classifier(self) else y
        with own_settings():
            stated = formulation._stated(
                X, None if is_outlier_detector(self) else y, weights, float
            )
        return checked_terms(len(weights), np.float64, **stated)

    def _problem_at(self, X: Any, y: Any, weights: np.ndarray, **values: float) -> Problem:
        """State the QP, without a kernel or rows, at values of parameters that may be traced."""
        terms = self._terms(replace(self._formulation(), **values), X, y, weights)
        terms = jax.tree.map(namespace(*values.values()).asarray, terms)
        return dual_problem(None, None, **terms)  # type: ignore[arg-type]


def defined_estimators(base: Any = FormulationEstimator) -> Iterator[Any]:
    """Yield the subclasses that this process has defined, each after its earlier namesakes."""
    for kind in base.__subclasses__():
        yield kind
        yield from defined_estimators(kind)
