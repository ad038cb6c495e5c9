"""`fit_multiclass`: one class against another, against the rest, or all classes together."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxsvm.dual.derivative import is_differentiated
from jaxsvm.dual.layout import Layout
from jaxsvm.dual.problem import Budget, Problem, Solution
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.rows import Rounded, Rows, as_array, cast
from jaxsvm.kernels.wrappers import Prepared, prepared_rows
from jaxsvm.machines import checks
from jaxsvm.machines.centring import centred
from jaxsvm.machines.crammer_singer import fit_crammer_singer
from jaxsvm.machines.descriptions import described
from jaxsvm.machines.ensembles import Multiclass
from jaxsvm.machines.fitting import CACHE_SIZE, solved
from jaxsvm.machines.inputs import Inputs
from jaxsvm.machines.padding import Resizing, can_pad, padded_length
from jaxsvm.machines.pairs import OneAgainstOne
from jaxsvm.machines.svc import Classifier, svc_problem
from jaxsvm.mesh.layouts import fetched, with_inner_type
from jaxsvm.mesh.sharing import shared_out
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.settings import standard_numerics


@standard_numerics()
@described
def fit_multiclass(
    kernel: Kernel,
    X: Any,
    y: Any,
    *,
    n_classes: int | None = None,
    C: ArrayLike = 1.0,
    strategy: Literal["ovr", "ovo", "crammer_singer"] = "ovr",
    max_class_size: int | None = None,
    sample_weight: Any = None,
    tol: ArrayLike = 1e-3,
    max_steps: ArrayLike | None = None,
    cache_size: float = CACHE_SIZE,
    mesh: Mesh | None = None,
    init: Any = None,
) -> Multiclass:
    """Fit several classes by minimising ½‖w‖² + C Σ weight · ξ, in binary machines or jointly.

    In a binary machine the slack is ξ = max(0, 1 − y f(x)) with y = ±1, as in `fit_svc`. C, `tol`
    and `max_steps` apply to each binary machine.

    With "crammer_singer" there is one joint QP, and no intercept. ‖w‖² is summed over the classes,
    and ξ is the amount by which a row's own class fails to outscore every other by 1.

    The function composes with `jit`, `vmap`, `grad`, `jvp` and `hessian`, and computes in JAX's
    dtype for X. Derivatives reach the kernel's parameters, C, the weights and X.

    Parameters
    ----------
    $kernel $X
    y : array-like of shape (n_samples,)
        The labels, in 0 … n_classes − 1. A row without weight may have any other.
    n_classes : int, default=None
        The number of classes, which is static. By default it is read from y, so it must be given if
        y is traced.
    C : float, default=1.0
        The cost of violating the margin. `inf` gives the hard margin.
    strategy : {"ovr", "ovo", "crammer_singer"}, default="ovr"
        Whether to fit each class against the rest ("ovr"), each pair of classes ("ovo"), or all
        classes together ("crammer_singer"). The last needs float64 if X is badly scaled, and is
        slower than the others on thousands of rows.
    max_class_size : int, default=None
        The most rows in a class, for "ovo". It is static. By default it is read from y, or is the
        number of rows if y is traced. A class with more rows of nonzero weight makes the fit
        infeasible.
    $sample_weight $tol
    max_steps : int, default=None
        The limit on SMO steps. The default is a million plus 10,000 per variable of the QP, which
        has one variable per row. With "crammer_singer" it counts Newton steps, 5,000 by default.
    $cache_size
    mesh : jax.sharding.Mesh, default=None
        The devices to use. Their number must divide the number of rows, which `shard_rows`
        arranges. Each binary machine is assigned to one device if there are enough machines and the
        rows fit in `cache_size`. Otherwise the rows are spread over the devices. "crammer_singer"
        takes no mesh.
    init : machine or array-like of shape (n_machines, n_samples), default=None
        An earlier machine, or its `dual_coef`, to start from. Its hyperparameters, kernel and
        weights may differ. It carries no gradient.

    Returns
    -------
    machine : Multiclass
        The fitted machine, a pytree. Its `decision_function` gives a score for each class, and
        `predict` the class with the highest. `dual_coef`, `intercept`, `slack` and `margin` have an
        axis over the binary machines. With "crammer_singer", `dual_coef` and `intercept` have an
        axis over the classes, and `slack` and `margin` have none. Check `converged`, or `status`
        for the cause.

    Raises
    ------
    ValueError
        If a value is invalid, such as NaN in X or a negative weight. If that value is traced, the
        fit has a failed `status` instead.

    References
    ----------
    - Cortes and Vapnik (1995). Support-vector networks. Machine Learning 20(3), 273-297.
    - Crammer and Singer (2001). On the algorithmic implementation of multiclass kernel-based vector
      machines. Journal of Machine Learning Research 2, 265-292.
    - Hsu and Lin (2002). A comparison of methods for multiclass support vector machines. IEEE
      Transactions on Neural Networks 13(2), 415-425.
    - Lee, Maji, Ravichandran and Soatto (2019). Meta-learning with differentiable convex
      optimization. IEEE Conference on Computer Vision and Pattern Recognition.

    Examples
    --------
    >>> from jaxsvm import kernels
    >>> machine = fit_multiclass(kernels.RBF(1.0), [[0], [2], [4]], [0, 1, 2], strategy="ovo")
    >>> machine.predict([[3.9], [0.1]]).tolist()
    [2, 0]
    """
    if strategy not in ("ovr", "ovo", "crammer_singer"):
        raise ValueError(f"strategy must be 'ovr', 'ovo' or 'crammer_singer', got {strategy!r}.")
    if strategy == "crammer_singer" and mesh is not None:
        raise ValueError("strategy='crammer_singer' runs on one device. For a mesh, use 'ovr'.")
    if strategy == "crammer_singer" and max_class_size is not None:
        raise ValueError("max_class_size is for strategy='ovo', and not for 'crammer_singer'.")
    given = Inputs(kernel, X, mesh)
    labels = given.per_row("y", y)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(y)):
        if n_classes is None:
            raise ValueError("n_classes must be given when y is traced.")
        largest = given.n
    else:
        classes, sizes = np.unique(np.nan_to_num(np.asarray(fetched(y), float)), return_counts=True)
        n_classes, largest = n_classes or int(classes.max()) + 1, int(sizes.max())
    if n_classes < 2:
        raise ValueError(f"n_classes must be at least 2, got {n_classes}.")
    size = (max_class_size or largest) if strategy == "ovo" else None
    outputs = n_classes if size is None else n_classes * (n_classes - 1) // 2
    start = np.zeros((outputs, given.n)) if init is None else getattr(init, "dual_coef", init)
    start = cast(given.layout.adopted(as_array(start, "init")), given.dtype)
    if start.shape != (outputs, given.n):
        raise ValueError(f"init must have shape {(outputs, given.n)}, got {start.shape}.")
    cost, weights = given.number("C", C), given.weights(sample_weight)
    kept, budget = checks.kept_rows(sample_weight, given.n), given.budget(tol, max_steps)
    checks.check_range("C", C)
    checks.check_classes(y, n_classes, kept)
    kernel, rows = given.for_fit(kept)
    pads = can_pad(given.layout, kernel, rows.rows, labels, cost, weights, start, budget)
    padded_size = size
    if pads:
        resizing = Resizing.padding(kernel, rows.rows)
        rows, labels = resizing.rows(rows), resizing.per_row(labels, fill=-1)
        weights, start = resizing.per_row(weights), resizing.per_row(start)
        padded_size = size and (max_class_size or padded_length(size, least=1))
    run = given.layout.entered(partial(_fit, n_classes, padded_size, cache_size, given.layout))
    if strategy == "crammer_singer":
        run = partial(fit_crammer_singer, cache_size)
    machine = run(kernel, rows, labels, cost, weights, start, budget)
    machine = machine._resized(resizing.inverse()) if pads else machine
    # The class size is static, so it must be the one that a traced fit would have.
    return machine if size is None else replace(machine, class_size=size)


@partial(bounded_jit, static_argnames=("n_classes", "size", "cache_size"))
def _fit(
    n_classes: int,
    size: int | None,
    cache_size: float,
    layout: Layout,
    kernel: Kernel,
    given: Rounded,
    y: Array,
    C: Array,
    weights: Array,
    start: Array,
    budget: Budget,
) -> Multiclass:
    rows, origin = centred(kernel, given, weights, layout)
    labelled = y == jnp.arange(n_classes)[:, None]
    belongs = labelled & (weights != 0)
    sizes, prepared = belongs.sum(1), prepared_rows(kernel, rows)
    placed = (sizes.sum() == (weights != 0).sum()) & (sizes.max() <= (size or len(y)))
    # A negative weight makes a QP infeasible, and its derivative NaN.
    weights = jnp.where(placed, checks.weights_under(kernel, weights), -1)
    across, within = shared_out(layout, len(start), prepared, cache_size)

    entering = is_differentiated(weights)

    def solution_of(problem: Problem, coef: Array) -> Solution:
        problem = replace(problem, layout=within)
        return solved(Classifier, problem, coef, budget, cache_size, entering)

    def of_class(item: tuple[Array, Array], prepared: Rows, weights: Array) -> Classifier:
        own_kernel, own_C = with_inner_type((Prepared(kernel), C))
        problem = svc_problem(own_kernel, prepared, item[0].astype(weights.dtype), own_C, weights)
        bare = replace(problem.with_rows(None, None), layout=within)
        return Classifier(bare, solution_of(problem, item[1]), None)

    if size is None:
        binaries = across.map(of_class, (labelled, start), prepared, weights)
        return Multiclass(kernel, rows, origin, binaries, sizes > 0, layout=layout)

    # A row of weight 0 has a gradient in its weight only if it joins its pairs, so add it where
    # they have room.
    belongs |= labelled & ((sizes > 0) & (labelled.sum(1) <= size))[:, None] & entering
    labels = jnp.where(belongs.any(0), belongs.argmax(0), n_classes)
    labels = jnp.where(placed, labels, jnp.arange(len(y)) % n_classes).astype(jnp.int32)
    shape: dict[str, Any] = dict(n_classes=n_classes, class_size=size, layout=layout)
    machine = OneAgainstOne.unsolved(Classifier, kernel, rows, origin, labels, weights, C, **shape)
    machine = machine.starting_from(lax.stop_gradient(start))
    return machine.resolved(lambda binary: solution_of(binary.problem, binary.dual_coef), across)
