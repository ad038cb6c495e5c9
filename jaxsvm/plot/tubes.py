"""A regressor's prediction, and the tube in which errors cost nothing."""

from typing import Any

import numpy as np

from jaxsvm.plot import style
from jaxsvm.plot.style import Axes
from jaxsvm.plot.subject import Subject


def tube(
    model: Any,
    X: Any,
    y: Any,
    *,
    epsilon: float | None = None,
    legend: bool = True,
    ax: "Axes | None" = None,
) -> Axes:
    """Draw f, the tube f ± epsilon, and the support vectors, which lie on or outside it.

    With two features, f and the targets are shown in colour, without the tube.

    Parameters
    ----------
    model : estimator or machine
        A fitted regressor. It may be an estimator, a Pipeline, a search, or the machine of a
        `fit_*` function.
    X : array-like of shape (n_samples, 1) or (n_samples, 2)
        The rows to show. They set the picture's extent. A Pipeline's support vectors are marked
        only if these are its training rows.
    y : array-like of shape (n_samples,)
        The rows' targets.
    epsilon : float, default=None
        The tube's half-width, which is the model's by default. A result of `fit_primal` has none of
        its own.
    legend : bool, default=True
        Whether to add a legend.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.
    """
    subject = Subject(model, X, y)
    if not subject.regresses:
        raise ValueError("Only a regressor has a tube. Draw this model with plot.boundary.")
    if subject.y is None:
        raise ValueError("A tube needs the targets y.")
    ax, f, y = style.axes(ax), subject.predicted, subject.y.astype(float)
    points, bounded, index = subject.support()
    if subject.flat:
        (x,), own = subject.ticks, subject.machine or subject.last
        epsilon = getattr(own, "epsilon", None) if epsilon is None else epsilon
        ax.scatter(subject.X, y, s=16, color=style.BLUE, zorder=2.5, label="rows")
        ax.plot(x, f, color="black", linewidth=1.3, label="$f(x)$")
        if epsilon is not None:
            edges = f - float(epsilon), f + float(epsilon)
            ax.fill_between(x, *edges, color=style.VERMILION, alpha=0.15, linewidth=0)
            lines = ax.plot(x, np.transpose(edges), color="black", linestyle=":", linewidth=1.3)
            lines[0].set_label(rf"$f(x) \pm$ {epsilon:.3g}")
        if len(index):
            points = np.c_[points, np.asarray(subject.machine.targets)[index]]
    else:
        filled = ax.contourf(*subject.ticks, f, 12, cmap="cividis", alpha=0.6)
        ax.figure.colorbar(filled, ax=ax, label="$f(x)$, and $y$ in the dots", location="top")
        look: dict[str, Any] = dict(s=22, edgecolors="black", linewidths=0.4, label="rows")
        ax.scatter(*subject.X.T, **look, facecolors=filled.to_rgba(y))
    style.circle(ax, points, bounded)
    subject.label(ax, "$y$")
    if legend:
        style.add_legend(ax)
    return ax
