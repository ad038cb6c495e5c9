"""Pictures of how a fit or a search went, and of what a search found."""

from collections.abc import Sequence
from copy import copy
from itertools import product
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from sklearn.base import clone
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted

from jaxsvm.dual.problem import Budget
from jaxsvm.dual.traced import solve
from jaxsvm.estimators import inputs, outcome
from jaxsvm.estimators.auto.base import AutoEstimator
from jaxsvm.estimators.auto.cells import as_table
from jaxsvm.estimators.auto.columns import names_of, read
from jaxsvm.estimators.search import GradientSearchCV, scorers
from jaxsvm.kernels.parameters import fields
from jaxsvm.machines.crammer_singer import CrammerSinger
from jaxsvm.machines.ensembles import Multiclass
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.restoring import require_rows
from jaxsvm.plot import style
from jaxsvm.plot.style import Axes
from jaxsvm.plot.subject import Model
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.tuning.descent import Descent
from jaxsvm.tuning.learning import LearnedKernel

_BEYOND = 4  # The factor by which a surface reaches past the evaluations.
_STOPS = 32  # The number of points at which a solver's gap is read.


def surface(
    search: GradientSearchCV,
    X: Any,
    y: Any,
    *,
    params: Sequence[str] | None = None,
    resolution: int = 10,
    groups: Any = None,
    sample_weight: Any = None,
    legend: bool = True,
    ax: "Axes | None" = None,
) -> Axes:
    """Draw the cross-validated loss over two parameters, with a search's descent on it.

    It fits every fold at each point of a grid, so it costs several times as much as the search.
    Points where a fold does not converge are left blank. If the search has no seed, the folds are
    drawn anew.

    Parameters
    ----------
    search : GradientSearchCV
        A fitted search.
    X : array-like or sparse matrix of shape (n_samples, n_features)
        The rows that the search was fitted to.
    y : array-like of shape (n_samples,)
        Their labels or targets.
    params : sequence of str, default=None
        The two names to show. By default they are the first and the last tuned number. Any others
        stay at their best values.
    resolution : int, default=10
        The number of grid points along each axis.
    groups : array-like of shape (n_samples,), default=None
        The groups that were given to the search's `fit`.
    sample_weight : array-like of shape (n_samples,), default=None
        The weights that were given to the search's `fit`.
    legend : bool, default=True
        Whether to add a legend.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.
    """
    if not isinstance(search, GradientSearchCV):
        raise TypeError(f"search must be a GradientSearchCV, got {type(search).__name__}.")
    check_is_fitted(search)
    numbers = [name for name, value in search.best_params_.items() if isinstance(value, Real)]
    names = numbers[:1] + numbers[-1:] if params is None else list(params)
    if len(names) != 2 or len(set(names) & set(numbers)) != 2:
        raise ValueError(
            f"A surface needs two of the tuned numbers, which are {numbers}, got {names}. "
            "plot.convergence draws any search, and plot.relevances one gamma per feature."
        )
    # Other combinations of the choices have other surfaces.
    chosen = {name for one in search._grid() for name in one} & search.best_params_.keys()
    history = [
        row
        for row in search.history_
        if all(repr(row.get(name)) == repr(search.best_params_[name]) for name in chosen - {*names})
    ]
    path = np.array([[row[name] for name in names] for row in history])
    size, positive = inputs.count("resolution", resolution, minimum=2), path.min(0) > 0
    ticks = list(map(_ticks, names, path.T, positive, [size, size]))
    # A splitter without a seed would give each point other folds.
    folds = search._splits(X, np.ravel(y), groups=groups)
    fixed, data = copy(search).set_params(cv=folds), dict(X=X, y=y, sample_weight=sample_weight)
    losses = [_loss(fixed, dict(zip(names, at, strict=True)), data) for at in product(*ticks)]

    ax, heights = style.axes(ax), np.ma.masked_invalid(np.reshape(losses, (size, size)).T)
    for setter, logarithmic in zip((ax.set_xscale, ax.set_yscale), positive, strict=True):
        setter("log" if logarithmic else "linear")
    _draw_heights(ax, ticks, heights)
    _draw_path(ax, history, path, [search.best_params_[name] for name in names])
    ax.set(xlabel=style.literal(names[0]), ylabel=style.literal(names[1]))
    if legend:
        ax.legend(fontsize="small", framealpha=0.85)
    return ax


def relevances(
    model: Any, *, names: Sequence[Any] | None = None, top: int = 20, ax: "Axes | None" = None
) -> Axes:
    """Draw how much each feature matters, largest first.

    Parameters
    ----------
    model : estimator or machine
        For an `AutoSVC` or `AutoSVR`, the bars are its `feature_relevances_`. They are shares of
        Σ gamma · variance for a search with `ard=True`, and for a fitted estimator, Pipeline or
        machine whose kernel has one gamma per feature.
    names : sequence, default=None
        A name for each feature. The default is the model's own name for it, or else its position.
    top : int, default=20
        The most features to show.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.
    """
    shares = getattr(model, "feature_relevances_", None)
    shares = _shares(Model(model)) if shares is None else shares
    names = _feature_names(model, len(shares)) if names is None else list(names)
    if len(names) != len(shares):
        raise ValueError(f"There are {len(shares)} features, and {len(names)} names.")
    order = np.argsort(-shares, kind="stable")[: inputs.count("top", top)]
    ax, places = style.axes(ax), -np.arange(len(order))
    ax.barh(places, shares[order], color=style.BLUE)
    ax.set_yticks(places, [style.literal(names[j]) for j in order])
    shown = "" if len(order) == len(shares) else f" (top {len(order)} of {len(shares)})"
    of = "the change when shuffled" if isinstance(model, AutoEstimator) else "gamma × variance"
    ax.set(xlabel=f"Relevance: share of {of}", ylabel=f"Feature{shown}")
    return ax


def explanation(
    model: Any, X: Any, *, row: int = 0, of: Any = None, top: int = 12, ax: "Axes | None" = None
) -> Axes:
    """Draw how each column moves one row's value away from the baseline, largest first.

    Parameters
    ----------
    model : AutoSVC or AutoSVR
        The fitted estimator, whose `explain` gives the bars.
    X : table of shape (n_queries, n_features)
        The raw table.
    row : int, default=0
        The position of the row in X.
    of : label, default=None
        With more than two classes, the class to explain. The default is the predicted one.
    top : int, default=12
        The most columns to show. One more bar holds the sum of the others.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.
    """
    if not isinstance(model, AutoEstimator):
        raise TypeError(
            f"plot.explanation takes an AutoSVC or AutoSVR, got {type(model).__name__}."
        )
    X = _safe_indexing(as_table(X), [row])
    parts, baseline, name = model.explain(X)[0], model.baseline_, "Prediction"
    if classes := getattr(model, "classes_", np.zeros(0)).tolist():
        k = 1
        if len(classes) > 2:
            k = classes.index(
                inputs.choice("of", model.predict(X)[0] if of is None else of, (*classes,))
            )
            parts, baseline = parts[:, k], baseline[k]
        name = style.literal(f"Decision value for {classes[k]}")
    values = [cells.array[0] for cells in read(model, X, reset=False)]
    texts = [f"{v:.6g}" if isinstance(v, float | np.floating) else str(v)[:30] for v in values]
    shown, rest = np.split(np.argsort(-abs(parts), kind="stable"), [inputs.count("top", top)])
    names = [f"{names_of(model)[j]} = {texts[j]}" for j in shown] + [f"{len(rest)} others"] * bool(
        len(rest)
    )
    bars = np.r_[parts[shown], parts[rest].sum()][: len(names)]

    ax, places = style.axes(ax), -np.arange(len(bars))
    colours = [style.VERMILION if bar > 0 else style.BLUE for bar in bars]
    ax.barh(places, bars, color=colours)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_yticks(places, map(style.literal, names))
    ax.set(
        xlabel="Contribution", title=f"{name}: {baseline + parts.sum():.4g}, from {baseline:.4g}"
    )
    return ax


def convergence(model: Any, *, label: str | None = None, ax: "Axes | None" = None) -> Axes:
    """Draw the curve that a fit drove down. Calls on the same axes add curves in new colours.

    Parameters
    ----------
    model : estimator, machine or Descent
        For a `GradientSearchCV` or a result of `tuning.descend`, the curve is the loss by
        evaluation. For an Auto estimator or a result of `tuning.learn_kernel`, it is the loss by
        step, with the stages marked. For a Primal estimator or a result of `fit_primal`, it is the
        objective by epoch. For a kernel estimator or machine, it is the gap (the maximal KKT
        violation) by SMO step. That comes from solving again from a cold start, at the cost of a
        few fits.
    label : str, default=None
        The curve's name in a legend.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.
    """
    x, y, names = _curves(model)
    ax = style.axes(ax)
    k = len({line.get_color() for line in ax.lines})
    look: dict[str, Any] = dict(color=style.colour(k), linestyle=style.dash(k), markersize=3)
    lines = ax.plot(x, y, marker=style.marker(k) if len(x) <= 100 else "", **look)
    ax.set(**names)
    # The stages of a second curve would write over those of the first.
    stages = [step["stage"] for step in _learning_steps(model)] * (k == 0)
    starts = {stage: stages.index(stage) + 0.5 for stage in stages}
    for start in starts.values():
        ax.axvline(start, color=style.colour(0), linewidth=0.5)
    if starts:
        top = ax.secondary_xaxis("top")
        top.set_ticks([*starts.values()], [*starts], fontsize="small", rotation=45, ha="left")
    if "xscale" not in names:
        ax.locator_params(axis="x", integer=True)
    if label is not None:
        lines[0].set_label(style.literal(label))
        ax.legend(fontsize="small")
    return ax


def _ticks(name: str, values: np.ndarray, positive: bool, size: int) -> np.ndarray:
    low, high = values.min(), values.max()
    if not positive:
        return np.linspace(low, high + (high == low), size)
    most = 1 if name.rpartition("__")[2] == "nu" else np.inf
    return np.geomspace(low / _BEYOND, min(high * _BEYOND, most), size)


def _loss(search: GradientSearchCV, point: dict[str, float], data: dict[str, Any]) -> float:
    """Evaluate the search's loss at a point, by a copy of the search with no room to move."""
    several = scorers.by_name(search.scoring, search.estimator)
    scoring = several.get(search.refit, next(iter(several.values())))
    pinned = clone(search).set_params(
        estimator=clone(search.estimator).set_params(**search.best_params_),
        params=list(point),
        bounds={name: (value, value) for name, value in point.items()},
        **dict(choices=None, ard=False, optimizer=None, max_evaluations=1, verbose=0),
        **dict(scoring=scoring, refit=False),
    )
    with outcome.silence():
        (found,) = pinned.fit(**data).history_
    reached = all(np.isclose(found[name], value, atol=0) for name, value in point.items())
    return found["loss"] if reached and found["converged"] else np.nan


def _draw_heights(ax: Axes, ticks: list[np.ndarray], heights: np.ma.MaskedArray) -> None:
    """Draw contours that crowd near the lowest loss, where the descent spends its time."""
    if heights.count() and np.ptp(heights) > 0:
        levels = heights.min() + np.ptp(heights) * np.linspace(0, 1, 11) ** 2.5
        from matplotlib.colors import BoundaryNorm

        filled = ax.contourf(
            *ticks, heights, levels, cmap="cividis_r", norm=BoundaryNorm(levels, 256)
        )
        ax.figure.colorbar(filled, ax=ax, label="Cross-validated loss", format="%.3g")


def _draw_path(ax: Axes, history: list[dict], path: np.ndarray, best: list[float]) -> None:
    starts = np.array([row.get("start", k == 0) for k, row in enumerate(history)])
    losses = np.array([row["loss"] if row["converged"] else np.inf for row in history])
    first = np.where(starts.cumprod(), losses, np.inf).argmin()
    look: dict[str, Any] = dict(markeredgecolor="black", markerfacecolor="white", color="black")
    ax.plot(*path[starts].T, "s", label="starts", **look)
    ax.plot(*np.r_[path[[first]], path[~starts]].T, "o-", markersize=4, label="descent", **look)
    look["markerfacecolor"] = style.VERMILION
    ax.plot(*best, "*", markersize=15, label="best score", **look)


def _shares(model: Model) -> np.ndarray:
    rows = getattr(model.machine, "rows", None)
    gammas = [
        np.ravel(field.value)
        for field in (fields(model.machine.kernel) if model.machine else ())
        if field.path.endswith("gamma") and np.ndim(field.value)
    ]
    if not gammas or len(gammas[0]) != np.prod(getattr(rows, "shape", ())[1:]):
        raise ValueError(
            "Relevances need one gamma for each feature of dense rows. Fit "
            "GradientSearchCV(SVC(), ard=True), or a kernel whose gamma is a vector."
        )
    found = sum(gammas) * np.var(np.asarray(rows), 0).ravel()
    return found / (found.sum() or 1)


def _feature_names(model: Any, count: int) -> list[Any]:
    if getattr(model, "refit", True) is not False and not isinstance(model, AutoEstimator):
        steps = Model(model).steps
        if steps.transforms and (names := steps.column_names(count)) != list(range(count)):
            return names
    given = getattr(model, "feature_names_in_", ())
    return list(given if len(given) == count else range(count))


def _learning_steps(given: Any) -> list[dict[str, Any]]:
    history = getattr(given, "history_", []) if isinstance(given, AutoEstimator) else []
    history = given.history if isinstance(given, LearnedKernel) else history
    return [step for step in history if step["stage"] not in ("validation", "result")]


def _curves(given: Any) -> tuple[np.ndarray, np.ndarray, dict[str, str]]:
    if isinstance(given, Descent):
        losses = np.asarray(given.history)[: int(given.n_evaluations)]
        return _counted(losses, xlabel="Evaluation", ylabel="Loss")
    if isinstance(given, GradientSearchCV) and hasattr(given, "history_"):
        losses = np.array([row["loss"] if row["converged"] else np.nan for row in given.history_])
        return _counted(losses, xlabel="Evaluation", ylabel="Cross-validated loss")
    if steps_taken := _learning_steps(given):
        losses = np.array([step["loss"] for step in steps_taken])
        return _counted(losses, xlabel="Step", ylabel="Leave-one-out loss")
    model = Model(given)
    history = getattr(model.last, "history" if model.functional else "history_", None)
    if history is not None:
        return _counted(np.asarray(history), xlabel="Epoch", ylabel="Objective", yscale="log")
    if model.machine is None:
        raise ValueError(
            f"{type(model.last).__name__} keeps no record of its progress. Draw a search, an exact "
            "kernel machine or a Primal estimator."
        )
    require_rows(model.machine, "plot.convergence")
    if isinstance(model.machine, CrammerSinger):
        raise ValueError("A Crammer-Singer machine takes no SMO steps, so it has no such curve.")
    most = np.max(getattr(model.machine, "binaries", model.machine).steps)
    with model.precision():
        # Rounding sends another solve down another path, which may be longer.
        stops = np.geomspace(1, 2.0 * max(most, 1), _STOPS).clip(max=2**31 - 1)
        steps, gaps = np.asarray(_gaps(model.machine, stops.astype(np.int32))).T
    names = dict(xlabel="SMO steps", ylabel="Optimality gap", xscale="log", yscale="log")
    # A gap of 0 has no place on the axis.
    return steps, np.where(gaps > 0, gaps, np.nan), names


def _counted(values: np.ndarray, **names: str) -> tuple[np.ndarray, np.ndarray, dict[str, str]]:
    return 1 + np.arange(len(values)), values, names


@bounded_jit
def _gaps(machine: Machine | Multiclass, stops: Values) -> Array:
    """Return the steps and the gap under each limit, as (stops, 2) for each binary machine."""

    def of(binary: Machine) -> Array:
        def until(limit: Array) -> Array:
            cold = jnp.zeros_like(binary.solution.coef)
            found = solve(binary.problem, cold, Budget(binary.gap, limit), CACHE_SIZE)
            return jnp.stack([found.steps, found.gap])

        return lax.map(until, stops)

    return of(machine) if isinstance(machine, Machine) else machine._each(of)
