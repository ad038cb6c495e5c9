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

    Quantiles are drawn as a curve each, with a band between the lowest and the highest. With two
    features, f or the middle quantile and the targets are shown in colour, without the tube.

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
    (points, bounded, index), own = subject.support(), subject.machine or subject.last
    quantiles = np.atleast_1d(getattr(own, "quantile", []))
    if len(quantiles):
        # Nearly every row is a support vector, so only those on a curve are marked.
        points, bounded, index = points[~bounded], bounded[~bounded], index[~bounded]
        f = f.reshape(*subject.grid.shape[:-1], -1)
        f = f if subject.flat else f[..., quantiles.argsort()[len(quantiles) // 2]]
    if subject.flat:
        (x,) = subject.ticks
        epsilon = getattr(own, "epsilon", None) if epsilon is None else epsilon
        ax.scatter(subject.X, y, **style.dots(len(y)), color=style.BLUE, zorder=2.5, label="rows")
        curves = ax.plot(x, f, color="black", linewidth=1.3)
        curves[0].set_label("$f(x)$")
        if len(quantiles):
            for k, (curve, quantile) in enumerate(zip(curves, quantiles, strict=True)):
                curve.set(label=f"quantile {quantile:.3g}", linestyle=style.dash(k))
            ax.fill_between(x, f.min(1), f.max(1), color=style.VERMILION, alpha=0.15, linewidth=0)
        elif epsilon is not None:
            edges = f - float(epsilon), f + float(epsilon)
            ax.fill_between(x, *edges, color=style.VERMILION, alpha=0.15, linewidth=0)
            lines = ax.plot(x, np.transpose(edges), color="black", linestyle=":", linewidth=1.3)
            lines[0].set_label(rf"$f(x) \pm$ {epsilon:.3g}")
        # A formulation of the user's own keeps no targets, so y must be those of its rows.
        if len(index) and (hasattr(own, "targets") or len(y) == len(own.dual_coef)):
            points = np.c_[points, np.asarray(getattr(own, "targets", y))[index]]
        else:
            points, bounded = np.zeros((0, 2)), bounded[:0]
    else:
        filled = ax.contourf(*subject.ticks, f, 12, cmap="cividis", alpha=0.6)
        ax.figure.colorbar(filled, ax=ax, label="$f(x)$, and $y$ in the dots", location="top")
        look = style.dots(len(y), 22)
        look["linewidths"] *= 0.4
        ax.scatter(
            *subject.X.T, **look, edgecolors="black", facecolors=filled.to_rgba(y), label="rows"
        )
    style.circle(ax, points, bounded)
    subject.label(ax, "$y$")
    if legend:
        style.add_legend(ax)
    return ax
