"""`SVC` and `NuSVC`: scikit-learn's interfaces to support vector classification."""

from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.classifier import DualClassifier
from jaxsvm.estimators.dual import Fitted
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.host import Solver
from jaxsvm.machines.nu_svc import NuClassifier
from jaxsvm.machines.svc import Classifier


def largest_nu(class_totals: np.ndarray) -> float:
    """Twice the lighter class's share, in the most uneven pair."""
    present = class_totals[class_totals > 0]
    return 2 * present.min() / (present.min() + present.max())


class SVC(DualClassifier):
    """A support vector classifier: min ½‖w‖² + C Σ weight · max(0, 1 − y f(x)).

    More than two classes are fitted in pairs, which vote.

    Parameters:
        C: The cost of violating the margin; `inf` is the hard margin.
        kernel: "linear", "poly", "rbf", "sigmoid", "precomputed", a function of two matrices, or
            a `Kernel`, which overrides `gamma`, `degree` and `coef0`.
        degree: Of the "poly" kernel.
        gamma: "scale" (1 / (features · variance of X)), "auto" (1 / features), a number, or for
            "rbf" one number per feature.
        coef0: Of the "poly" and "sigmoid" kernels.
        tol: The largest violation of the optimality conditions to accept.
        shrinking: Accepted as in scikit-learn, and without effect.
        cache_size: Working memory in MB.
        verbose: Whether to show a progress bar.
        max_iter: A limit on each machine's pair updates; -1 is a million and 10,000 per row that is
            solved for, where repeated rows may count once.
        max_time: Seconds after which the fit stops where it is, with a warning.
        warm_start: Whether to start from the last fit, if that had as many rows.
        mesh: Devices of this process over which to spread the rows, or the pairs of classes.
        probability: Whether to calibrate `predict_proba`, by five further fits.
        class_weight: A factor on a row's weight by label, or "balanced".
        decision_function_shape: "ovr" for a score per class, or "ovo" for a value per pair.
        break_ties: Whether the pairs' values decide between classes with as many votes.
        random_state: Draws the folds of `probability`.

    Attributes:
        kernel_: The kernel, with "scale" resolved.
        machine_: The fitted machine, whose `decision_function` can be compiled and differentiated.

    It also has scikit-learn's `support_`, `support_vectors_`, `n_support_`, `dual_coef_`,
    `intercept_`, `coef_`, `classes_`, `class_weight_`, `n_iter_`, `fit_status_` and `shape_fit_`.
    `converged_`, `status_`, `steps_` and `gap_` tell how the fit ended. `free_`, `bounded_`,
    `slack_`, `margin_`, `primal_objective_` and `dual_objective_` are the machine's own.

    Examples:
        >>> SVC(kernel="linear").fit([[0], [1], [3]], ["no", "no", "yes"]).predict([[2.5]]).tolist()
        ['yes']
    """

    _kind, _if_infeasible = Classifier, outcome.NOT_SEPARABLE

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        cache_size: float = CACHE_SIZE,
        verbose: bool = False,
        max_iter: int = -1,
        max_time: float | None = None,
        warm_start: bool = False,
        mesh: Mesh | None = None,
        probability: bool = False,
        class_weight: dict[Any, float] | str | None = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = True,
        random_state: Any = None,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.max_time = max_time
        self.warm_start = warm_start
        self.mesh = mesh
        self.probability = probability
        self.class_weight = class_weight
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state

    def _setting(self, class_totals: np.ndarray) -> float:
        return inputs.number("C", self.C, inf=True)


class NuSVC(DualClassifier):
    """A support vector classifier in which `nu` takes the place of C.

    Parameters:
        nu: For each pair of classes, the most weight that may violate the margin, and the least
            that is on support vectors, as a share. It is at most twice the lighter class's share.

    The other parameters and the attributes are those of `SVC`.

    Examples:
        >>> NuSVC(kernel="linear").fit([[0], [1], [3], [4]], [0, 0, 1, 1]).predict([[2.5]]).tolist()
        [1]
    """

    _kind = NuClassifier

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        cache_size: float = CACHE_SIZE,
        verbose: bool = False,
        max_iter: int = -1,
        max_time: float | None = None,
        warm_start: bool = False,
        mesh: Mesh | None = None,
        probability: bool = False,
        class_weight: dict[Any, float] | str | None = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = True,
        random_state: Any = None,
    ) -> None:
        self.nu = nu
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.max_time = max_time
        self.warm_start = warm_start
        self.mesh = mesh
        self.probability = probability
        self.class_weight = class_weight
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state

    def _setting(self, class_totals: np.ndarray) -> float:
        largest = largest_nu(class_totals)
        if inputs.share("nu", self.nu) > largest * (1 + 1e-12):
            raise ValueError(
                f"The specified nu is infeasible: nu={self.nu}, and for classes of these weights "
                f"the largest feasible nu is {largest:.6g}."
            )
        return float(self.nu)

    def _adopt(self, machine: Fitted, solver: Solver, X: Any, weights: np.ndarray) -> None:
        super()._adopt(machine, solver, X, weights)
        if self.converged_ and solver.unresolved:
            outcome.warn(
                f"With nu={self.nu} the classes leave no margin that can be told from 0, so the "
                "model may be arbitrary. Raise nu, scale X, or choose a more flexible kernel."
            )
