"""`SVC` and `NuSVC`: scikit-learn's interfaces to support vector classification."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxsvm.dual.problem import NoSolution
from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.classifier import DualClassifier
from jaxsvm.estimators.dual import Fitted
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.solving import Solver
from jaxsvm.machines.svc import Classifier, Loss, NuClassifier, classifier_for


def largest_nu(class_totals: np.ndarray) -> float:
    """Compute the largest feasible nu: twice the lighter class's share in the most uneven pair."""
    present = class_totals[class_totals > 0]
    return 2 * present.min() / (present.min() + present.max())


@dataclass(eq=False, repr=False, kw_only=True)
class SVC(DualClassifier):
    """A support vector classifier: min ½‖w‖² + C Σ weight · loss(1 − y f(x)).

    The decision function is f(x) = w·φ(x) + b, and the labels y are ±1. The dual problem is solved
    by sequential minimal optimisation (SMO). More than two classes are fitted in
    n_pairs = n_classes (n_classes − 1) / 2 pairs, which vote.

    Parameters
    ----------
    C : float, default=1.0
        The cost of violating the margin. `inf` gives the hard margin.
    loss : {"hinge", "squared_hinge", "squared"}, default="hinge"
        The loss is max(0, ·), its square, or the plain square of the least-squares SVM. The hinge
        aims at the likelier class. The squared losses aim at its probability, and so rank noisy
        rows better, but they make most or all rows support vectors.
    $classifier_parameters

    Attributes
    ----------
    $classifier_attributes

    References
    ----------
    - Boser, Guyon and Vapnik (1992). A training algorithm for optimal margin classifiers. Workshop
      on Computational Learning Theory, 144-152.
    - Cortes and Vapnik (1995). Support-vector networks. Machine Learning 20(3), 273-297.
    - Fan, Chen and Lin (2005). Working set selection using second order information for training
      support vector machines. Journal of Machine Learning Research 6, 1889-1918.
    - Platt (1999). Probabilistic outputs for support vector machines and comparisons to regularized
      likelihood methods. Advances in Large Margin Classifiers, MIT Press.
    - Wu, Lin and Weng (2004). Probability estimates for multi-class classification by pairwise
      coupling. Journal of Machine Learning Research 5, 975-1005.

    Examples
    --------
    >>> SVC(kernel="linear").fit([[0], [1], [3]], ["no", "no", "yes"]).predict([[2.5]]).tolist()
    ['yes']
    """

    _if_infeasible = outcome.NOT_SEPARABLE
    _quicker = "LocalSVC"

    C: float = 1.0
    loss: Loss = "hinge"
    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    shrinking: bool = True
    cache_size: float = CACHE_SIZE
    verbose: bool = False
    max_iter: int = -1
    max_time: float | None = None
    warm_start: bool = False
    mesh: Mesh | None = None
    probability: bool = False
    class_weight: dict[Any, float] | str | None = None
    decision_function_shape: str = "ovr"
    break_ties: bool = True
    random_state: Any = None

    @property
    def _kind(self) -> type[Classifier]:  # type: ignore[override]
        return classifier_for(self.loss)

    def _setting(self, class_totals: np.ndarray) -> float:
        return inputs.number("C", self.C, inf=True)


@dataclass(eq=False, repr=False, kw_only=True)
class NuSVC(DualClassifier):
    """A nu-support vector classifier: min ½‖w‖² + Σ weight · (max(0, ρ − y f(x)) − nu ρ).

    Here `nu` takes the place of C. The minimum is over ρ and f(x) = w·φ(x) + b, and the labels y
    are ±1. As in LIBSVM, f is then divided by ρ, which puts the margins at ±1. More than two
    classes are fitted in n_pairs = n_classes (n_classes − 1) / 2 pairs, which vote.

    Parameters
    ----------
    nu : float, default=0.5
        For each pair of classes, at most this share of the weight violates the margin, and at least
        this share is on support vectors. It is at most twice the lighter class's share. A nu that
        is too small for the classes' overlap leaves no margin, and raises a `ValueError`.
    $classifier_parameters

    Attributes
    ----------
    $classifier_attributes

    References
    ----------
    - Schölkopf, Smola, Williamson and Bartlett (2000). New support vector algorithms. Neural
      Computation 12(5), 1207-1245.
    - Chang and Lin (2011). LIBSVM: a library for support vector machines. ACM Transactions on
      Intelligent Systems and Technology 2(3), article 27.
    - Platt (1999). Probabilistic outputs for support vector machines and comparisons to regularized
      likelihood methods. Advances in Large Margin Classifiers, MIT Press.
    - Wu, Lin and Weng (2004). Probability estimates for multi-class classification by pairwise
      coupling. Journal of Machine Learning Research 5, 975-1005.

    Examples
    --------
    >>> NuSVC(kernel="linear").fit([[0], [1], [3], [4]], [0, 0, 1, 1]).predict([[2.5]]).tolist()
    [1]
    """

    _kind = NuClassifier

    nu: float = 0.5
    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    shrinking: bool = True
    cache_size: float = CACHE_SIZE
    verbose: bool = False
    max_iter: int = -1
    max_time: float | None = None
    warm_start: bool = False
    mesh: Mesh | None = None
    probability: bool = False
    class_weight: dict[Any, float] | str | None = None
    decision_function_shape: str = "ovr"
    break_ties: bool = True
    random_state: Any = None

    def _setting(self, class_totals: np.ndarray) -> float:
        largest = largest_nu(class_totals)
        if inputs.share("nu", self.nu) > largest * (1 + 1e-12):
            raise NoSolution(
                f"The specified nu is infeasible: nu={self.nu}, and for classes of these weights "
                f"the largest feasible nu is {largest:.6g}."
            )
        return float(self.nu)

    def _adopt(self, machine: Fitted, solver: Solver, X: Any, weights: np.ndarray) -> None:
        super()._adopt(machine, solver, X, weights)
        if not (self.converged_ and solver.unresolved):
            return
        if not outcome.is_silent():
            limit = f" within {solver.limit_reached}" if solver.limit_reached else ""
            raise NoSolution(
                f"With nu={self.nu} two classes overlap so much that they leave no margin that can "
                f"be told from 0{limit}, and so no model. Raise nu, scale X, choose a more "
                "flexible kernel, or use SVC."
            )
        self.converged_ = False  # A search then passes over this nu.
