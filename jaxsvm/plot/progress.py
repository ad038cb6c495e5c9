"""How a solver, a trainer or a search came to its end."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.dual.problem import Budget
from jaxsvm.dual.traced import solve
from jaxsvm.estimators.auto.estimator import AutoEstimator
from jaxsvm.estimators.search import GradientSearchCV
from jaxsvm.machines.crammer_singer import CrammerSinger
from jaxsvm.machines.ensembles import Multiclass
from jaxsvm.machines.fitting import CACHE_SIZE
from jaxsvm.machines.machine import Machine
from jaxsvm.plot import style
from jaxsvm.plot.style import Axes
from jaxsvm.plot.subject import Model
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.tuning.descent import Descent

_STOPS = 32  # at which a solver's gap is read


def convergence(model: Any, *, label: str | None = None, ax: "Axes | None" = None) -> Axes:
    """Draw the curve that a fit drove down. Calls on the same axes add curves in new colours.

    Parameters
    ----------
    model : estimator, machine or Descent
        For a `GradientSearchCV` or a result of `tuning.descend`, the curve is the loss by
        evaluation. For a Primal estimator or a result of `fit_primal`, it is the objective by
        epoch. For a kernel estimator or machine, it is the gap (the maximal KKT violation) by SMO
        step. That comes from solving again from a cold start, at the cost of a few fits.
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
    if "xscale" not in names:
        ax.locator_params(axis="x", integer=True)
    if label is not None:
        lines[0].set_label(style.literal(label))
        ax.legend(fontsize="small")
    return ax


def _curves(given: Any) -> tuple[np.ndarray, np.ndarray, dict[str, str]]:
    if isinstance(given, Descent):
        losses = np.asarray(given.history)[: int(given.n_evaluations)]
        return _counted(losses, xlabel="Evaluation", ylabel="Loss")
    if isinstance(given, GradientSearchCV) and hasattr(given, "history_"):
        losses = np.array([row["loss"] if row["converged"] else np.nan for row in given.history_])
        return _counted(losses, xlabel="Evaluation", ylabel="Cross-validated loss")
    if isinstance(given, AutoEstimator) and hasattr(given, "history_"):
        losses = np.array([row["loss"] for row in given.history_ if row["stage"] != "validation"])
        return _counted(losses, xlabel="Step", ylabel="Leave-one-out loss")
    model = Model(given)
    history = getattr(model.last, "history" if model.functional else "history_", None)
    if history is not None:
        return _counted(np.asarray(history), xlabel="Epoch", ylabel="Objective", yscale="log")
    if model.machine is None:
        raise ValueError(
            f"{type(model.last).__name__} keeps no record of its progress. Draw a search, a kernel "
            "machine or a Primal estimator."
        )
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
def _gaps(machine: Machine | Multiclass, stops: Array) -> Array:
    """(stops, 2): the steps taken and the gap left under each limit, for each binary machine."""

    def of(binary: Machine) -> Array:
        def until(limit: Array) -> Array:
            cold = jnp.zeros_like(binary.solution.coef)
            found = solve(binary.problem, cold, Budget(binary.gap, limit), CACHE_SIZE)
            return jnp.stack([found.steps, found.gap])

        return lax.map(until, stops)

    return of(machine) if isinstance(machine, Machine) else machine._each(of)
