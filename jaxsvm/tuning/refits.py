"""Functions that call a `fit_*` function many times: cross-validation, and a path over C."""

from collections.abc import Callable, Iterable
from functools import partial
from numbers import Integral
from typing import Any, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxsvm.dual.problem import Status
from jaxsvm.kernels.rows import Rows, as_array, as_rows, count, take
from jaxsvm.machines.checks import check_digits
from jaxsvm.machines.ensembles import Multiclass
from jaxsvm.machines.formulation import Formulation
from jaxsvm.machines.quantile import QuantileRegressor, pinball
from jaxsvm.machines.svc import Classifier
from jaxsvm.machines.svr import Regressor
from jaxsvm.mesh.layouts import explicit_mesh, fetched, layout_of
from jaxsvm.runtime.arrays import pieces
from jaxsvm.runtime.settings import standard_numerics
from jaxsvm.tuning import losses

# For each fold, how often each row trains, and the held-out rows, padded at the end with n.
Folds = tuple[Array, Array]
M = TypeVar("M")


@runtime_checkable
class Splitter(Protocol):
    """What scikit-learn's splitters have in common."""

    def split(self, X: Any, y: Any, groups: Any) -> Iterable[tuple[Any, Any]]: ...

    def get_n_splits(self, X: Any, y: Any, groups: Any) -> int: ...


@standard_numerics()
def cv_loss(
    fit: Callable[..., Any],
    X: Any,
    y: Any = None,
    *,
    cv: int | Splitter | Iterable[tuple[Any, Any]] = 5,
    groups: Any = None,
    loss: Callable[..., Array] | None = None,
    sample_weight: Any = None,
    mesh: Mesh | None = None,
) -> Array:
    """Compute the cross-validated loss: the mean over the folds of the mean held-out loss.

    The function composes with `jit`, `vmap` and `grad`. If a fold does not converge, the loss and
    its derivatives are NaN, but see "Raises" for float32.

    Parameters
    ----------
    fit : callable
        A `fit_*` function with its kernel and settings bound, as by `functools.partial`. It is
        called as `fit(X, y, sample_weight=...)`, and without y if there is none.
    X : array-like, sparse matrix or pytree of arrays
        The n_samples rows.
    y : array-like of shape (n_samples,), default=None
        The labels or targets, if `fit` takes any.
    cv : int, splitter or iterable, default=5
        A number of folds, to which the rows are assigned in turn after sorting by y. It may also be
        a scikit-learn splitter, or (train, test) pairs of indices. It is static. A splitter sees
        the number of rows, `groups`, and y unless that is traced, so under `jit` a stratified one
        needs a y that the function closes over. One that shuffles needs an integer `random_state`
        to give the same folds in every call.
    groups : array-like of shape (n_samples,), default=None
        The group of each row, for a splitter such as `GroupKFold`. It is static.
    loss : callable, default=None
        `loss(f, y)`, or `loss(f)` without y, which gives a value for each row. Without
        `sample_weight` it may give one number for the fold. The default is a smoothed hinge loss
        for a kernel classifier, the squared error for a kernel regressor, the pinball loss for
        `fit_quantile`, and a formulation's own `loss` if `fit` is a `partial` of its `fit`.
    sample_weight : array-like of shape (n_samples,), default=None
        The weight of each row. It counts in the fits and in the means.
    mesh : jax.sharding.Mesh, default=None
        The devices to use. Each fold is assigned to one of them. For rows that one device cannot
        hold, give the mesh to `fit` instead.

    Returns
    -------
    loss : Array of shape ()
        The cross-validated loss.

    Raises
    ------
    FloatingPointError
        If a fold stops short of `tol` in float32, as it may with a large C. Under `jit` or `vmap`
        the loss is NaN instead.

    References
    ----------
    - Keerthi, Sindhwani and Chapelle (2007). An efficient method for gradient-based adaptation of
      hyperparameters in SVM models. Advances in Neural Information Processing Systems 19.

    Examples
    --------
    >>> from functools import partial
    >>> from jaxsvm import fit_svr, kernels
    >>> fit = partial(fit_svr, kernels.Linear(), C=100, epsilon=0)
    >>> round(float(cv_loss(fit, [[0], [1], [2], [3]], [1, 3, 5, 7], cv=2)), 3)
    0.0
    """
    _refuse_explicit_axes((X, y, sample_weight), mesh)
    if mesh is not None:
        y = fetched(y)  # a fold cannot close over an array that lies on the mesh
    layout, rows = layout_of(mesh), as_rows(X)
    check_digits(X, rows)
    n = count(rows)
    weights = as_array(np.ones(n) if sample_weight is None else sample_weight, "sample_weight")
    if weights.shape != (n,):
        raise ValueError(f"sample_weight must have shape {(n,)}, got {weights.shape}.")

    if isinstance(cv, Splitter):
        cv = _split(cv, n, y, groups)
    elif groups is not None:
        raise ValueError("groups needs a splitter as cv, such as scikit-learn's GroupKFold().")
    folds, sizes = _interleaved(int(cv), n, y) if isinstance(cv, Integral | int) else _listed(cv, n)

    def of_fold(fold: Folds, rows: Rows, weights: Array, y: Any = y) -> tuple[Array, ...]:
        copies, held = fold
        targets = () if y is None else (y,)
        machine = fit(rows, *targets, sample_weight=copies * weights)
        size, held_weights = (held < n).sum(), weights.at[held].get(mode="fill", fill_value=0)
        # A row without weight may hold NaN.
        held = jnp.where(held_weights > 0, held, weights.argmax())
        f = machine.decision_function(take(rows, held))
        wanted = [as_array(target, "y")[held] for target in targets]
        if own := loss or _stated_loss(fit, machine):
            found = _on_first(own, size, sizes, f, *wanted)
            value = losses.averaged(found, held_weights, weighted=sample_weight is not None)
        else:
            value = _default_loss(machine)(f, wanted[0], held_weights)
        unfinished = jnp.any(getattr(machine, "status", None) == Status.OUT_OF_STEPS.value)
        value *= jnp.where(getattr(machine, "converged", True), 1, jnp.nan)
        return value, unfinished & (f.dtype == np.float32), ~jnp.isfinite(f).all()

    # Known labels are closed over, so that a fit can still count their classes.
    traced = [y] if isinstance(y, jax.core.Tracer) else []
    values, short, failed = layout.map(of_fold, *layout.adopted((folds, rows, weights, *traced)))
    if not _is_traced(failed) and failed.any():
        # The folds are traced, and cannot raise. A plain fit names any input that is invalid.
        fit(X, *() if y is None else (y,), sample_weight=weights)
    if not _is_traced(short) and short.any():
        raise FloatingPointError(
            "A fold stopped short of tol in float32, whose rounding errors grow with C. Compute in "
            'float64: call jax.config.update("jax_enable_x64", True) first, and pass X as float64. '
            "Or raise tol, or max_steps if you have set it."
        )
    return values.mean()


def _on_first(loss: Callable[..., Array], size: Array, sizes: list[int], *arrays: Array) -> Array:
    """Apply a loss to padded arrays. One that gives one number sees only the first `size` rows.

    `size` is traced, and is one of `sizes`, which are sorted.
    """
    if jnp.shape(found := loss(*arrays)) or len(sizes) == 1:
        return found
    branches = [lambda k=k: loss(*(array[:k] for array in arrays)) for k in sizes]
    return jax.lax.switch((jnp.array(sizes) < size).sum(), branches)


def _stated_loss(fit: Callable[..., Any], machine: Any) -> Callable[..., Array] | None:
    """Find the loss of the formulation whose `fit` this is, if it defines one."""
    if not isinstance(fit, partial):
        return None
    owner = getattr(fit.func, "__self__", None)
    if not isinstance(owner, Formulation) or type(owner).loss is Formulation.loss:
        return None
    return lambda f, y=None: owner.loss(f, y, machine.multipliers)


def _refuse_explicit_axes(data: Any, mesh: Mesh | None) -> None:
    """Refuse a mesh's explicit axes, since rows that are split over them cannot be sorted."""
    arrays = [leaf for leaf in jax.tree.leaves(data) if isinstance(leaf, jax.Array)]
    split = any(any(jax.typeof(array).sharding.spec) for array in arrays)
    if split or (mesh is not None and explicit_mesh(arrays)):
        raise ValueError(
            "cv_loss cannot work on a mesh's explicit axes. Call it and shard_rows outside "
            "jax.set_mesh, or set a mesh with automatic axes, such as "
            'jax.sharding.Mesh(jax.devices(), ("rows",)).'
        )


def _default_loss(machine: Any) -> losses.Surrogate:
    if isinstance(machine, Classifier | Multiclass):
        return losses.error
    if isinstance(machine, Regressor):
        return losses.squared_error
    if isinstance(machine, QuantileRegressor):
        return lambda f, y, weights: losses.averaged(pinball(f, y, machine.quantile), weights)
    raise ValueError("Only kernel classifiers and regressors have a default loss. Pass loss=.")


def _interleaved(k: int, n: int, y: Any) -> tuple[Folds, list[int]]:
    """Deal the rows to k folds. The list has the distinct numbers of held-out rows."""
    if not 2 <= k <= n:
        raise ValueError(f"cv must be between 2 and the number of rows, {n}, got {k}.")
    order = jnp.arange(n) if y is None else as_array(y, "y").argsort()
    held = jnp.pad(order, (0, k * pieces(n, k) - n), constant_values=n).reshape(-1, k).T
    copies = jnp.ones((k, n)).at[jnp.arange(k)[:, None], held].set(0, mode="drop")
    return (copies, held), sorted({n // k, pieces(n, k)})


def _split(splitter: Splitter, n: int, y: Any, groups: Any) -> list[tuple[Any, Any]]:
    """List the splitter's (train, test) pairs. It runs in NumPy, so it sees nothing traced."""
    remedy = "Close over it instead of passing it through jit or vmap, or give cv as index pairs."
    if _is_traced(groups):
        raise TypeError(f"A splitter cannot read groups, which is traced. {remedy}")
    known = None if _is_traced(y) else fetched(y)
    try:
        return list(splitter.split(np.zeros((n, 1)), known, groups))
    except (TypeError, ValueError) as error:
        if not _is_traced(y):
            raise
        raise TypeError(
            f"{type(splitter).__name__} failed without y, which is traced. {remedy} "
            f"The splitter said: {error}"
        ) from error


def _is_traced(values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _listed(cv: Iterable[tuple[Any, Any]], n: int) -> tuple[Folds, list[int]]:
    if not isinstance(cv, Iterable) or isinstance(cv, str):
        raise TypeError(f"cv must be a number, a splitter or (train, test) pairs, got {cv!r}.")
    splits = [[np.arange(n)[np.asarray(part)] for part in split] for split in cv]
    if not splits:
        raise ValueError("cv holds no folds. A generator is spent after one use: make it a list.")
    sizes = sorted({len(test) for _, test in splits})
    copies = [np.bincount(train, minlength=n) for train, _ in splits]
    held = [np.pad(test, (0, sizes[-1] - len(test)), constant_values=n) for _, test in splits]
    return (jnp.asarray(np.array(copies)), jnp.asarray(np.array(held))), sizes


def c_path(fit: Callable[..., M], X: Any, y: Any, Cs: Any) -> M:
    """Fit a machine for each C in turn, each starting from the solution before it.

    Small steps in C make the fits after the first cheap. The function composes with `jit`, `vmap`
    and `grad`.

    Parameters
    ----------
    fit : callable
        A kernel machine's `fit_*` function with its kernel and settings bound. It is called as
        `fit(X, y, C=..., init=...)`.
    X : array-like, sparse matrix or pytree of arrays
        The n_samples training rows.
    y : array-like of shape (n_samples,)
        The labels or targets.
    Cs : array-like of shape (n_values,)
        The values of C, in the order in which to fit them.

    Returns
    -------
    machines : machine
        The machines, stacked along a leading axis as `jax.vmap` would stack them.

    References
    ----------
    - DeCoste and Wagstaff (2000). Alpha seeding for support vector machines. ACM SIGKDD Conference
      on Knowledge Discovery and Data Mining.

    Examples
    --------
    >>> from functools import partial
    >>> from jaxsvm import fit_svc, kernels
    >>> path = c_path(partial(fit_svc, kernels.Linear()), [[0], [2]], [0, 1], [0.125, 0.25, 10])
    >>> path.margin.tolist()
    [8.0, 4.0, 2.0]
    """
    Cs = as_array(Cs, "Cs")
    if Cs.ndim != 1 or not len(Cs):
        raise ValueError(f"Cs must be a vector of one value or more, got shape {Cs.shape}.")

    def follow(earlier: M, C: Array) -> tuple[M, M]:
        machine = fit(X, y, C=C, init=earlier)
        return machine, machine

    # A machine of zeros is a cold start, and lets one compiled fit serve every C.
    shapes = jax.eval_shape(lambda C: fit(X, y, C=C), Cs[0])
    return lax.scan(follow, jax.tree.map(jnp.zeros_like, shapes), Cs)[1]
