"""Pictures of a model's predictions: boundaries between classes, and a regressor's tube."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxsvm.machines.ensembles import Multiclass
from jaxsvm.machines.machine import Outcome
from jaxsvm.plot import style
from jaxsvm.plot.style import Axes
from jaxsvm.plot.subject import Subject, stacked_axes
from jaxsvm.sgd.fit import PrimalMachine

_SHADE = 0.13  # The opacity of a class's region.


def boundary(
    model: Any, X: Any, y: Any = None, *, legend: bool = True, ax: "Axes | None" = None
) -> Axes:
    """Draw the boundary f = 0, the dotted margins f = ±1, and the support vectors.

    With one feature, the vertical axis shows f. With several classes, each has its region and the
    margin where its own score is 1. An outlier detector gets contours of f in place of margins.
    Support vector clusters are shaded inside their contours, and those of k-means in their regions.

    Parameters
    ----------
    model : estimator or machine
        A fitted classifier, outlier detector or clustering. It may be an estimator, a Pipeline, a
        search, or the machine of a `fit_*` function.
    X : array-like of shape (n_samples, 1) or (n_samples, 2)
        The rows to show. They set the picture's extent. A Pipeline's support vectors are marked
        only if these are its training rows.
    y : array-like of shape (n_samples,), default=None
        The rows' classes, which are the predicted ones by default. An outlier detector uses them
        only if they are 1 and −1.
    legend : bool, default=True
        Whether to add a legend.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.
    """
    return draw_subject(_subject(model, X, y), style.axes(ax), legend)


def draw_subject(subject: Subject, ax: Axes, legend: bool) -> Axes:
    """Draw the picture of `boundary` on the subject's own grid."""
    classes = _scatter(ax, subject)
    inside = True if subject.ball is None or subject.scores is None else subject.scores >= 0
    for k, name in enumerate(classes):
        _shade(ax, subject, inside & (subject.predicted == name), style.colour(k))
    _draw_zeros(ax, subject, subject.borders(), "boundary", "black", "solid")

    scores: Any = subject.raw_scores(subject.grid) if subject.classifies else subject.scores
    if subject.classifies:
        sides = (
            np.moveaxis(scores, -1, 0)
            if scores.ndim > subject.predicted.ndim
            else [-scores, scores]
        )
        _draw_zeros(ax, subject, [side - 1 for side in sides], "margin", "black", "dotted")
    if subject.flat and scores is not None:
        _draw_scores(ax, subject, scores, classes)
    elif not (subject.classifies or subject.clusters):
        contours = ax.contour(*subject.ticks, scores, colors=".45", linewidths=0.6, linestyles="-")
        low, high = np.transpose([np.quantile(ticks, [0.05, 0.95]) for ticks in subject.ticks])
        for label in ax.clabel(
            contours, [level for level in contours.levels if level], fontsize="x-small"
        ):
            # The frame would cut a label that is next to it.
            label.set_visible(((low < label.get_position()) & (label.get_position() < high)).all())

    points, bounded, _ = subject.support()
    style.circle(ax, _placed(points), bounded)
    return _finish(ax, subject, legend)


def overlay(
    models: Any,
    X: Any,
    y: Any = None,
    *,
    labels: Sequence[Any] | None = None,
    legend: bool = True,
    ax: "Axes | None" = None,
) -> Axes:
    """Draw several models' boundaries over the same rows.

    Parameters
    ----------
    models : dict, list or machine
        A dict of models by label, a list of them, or the stack of machines that `jax.vmap` or
        `tuning.c_path` returns. Each is a model that `boundary` takes.
    X : array-like of shape (n_samples, 1) or (n_samples, 2)
        The rows to show.
    y : array-like of shape (n_samples,), default=None
        The rows' classes. By default they are those that the first model predicts.
    labels : sequence, default=None
        A name for each model, in place of its key or its position.
    legend : bool, default=True
        Whether to add a legend.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.
    """
    if isinstance(models, Outcome | PrimalMachine) and stacked_axes(models):
        models = [jax.tree.map(itemgetter(k), models) for k in range(stacked_axes(models)[0])]
    if not isinstance(models, Mapping | Sequence) or not models:
        raise ValueError("models must be a dict, a list or a stack of one fitted model or more.")
    if not isinstance(models, Mapping):
        models = {f"model {k + 1}": model for k, model in enumerate(models)}
    names = list(models if labels is None else labels)
    if len(names) != len(models):
        raise ValueError(f"There are {len(models)} models, and {len(names)} labels.")
    subjects, ax = [_subject(model, X, y) for model in models.values()], style.axes(ax)
    _scatter(ax, subjects[0], grey=True)
    for k, (subject, name) in enumerate(zip(subjects, names, strict=True)):
        _draw_zeros(
            ax, subject, subject.borders(), style.literal(name), style.colour(k), style.dash(k)
        )
    if subjects[0].flat:
        ax.set_yticks([])
    return _finish(ax, subjects[0], legend, upright="")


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


def _subject(model: Any, X: Any, y: Any) -> Subject:
    subject = Subject(model, X, y)
    if subject.regresses:
        raise ValueError("A regressor has no boundary. Draw it with plot.tube.")
    return subject


def _scatter(ax: Axes, subject: Subject, grey: bool = False) -> np.ndarray:
    """Draw the rows by class, and give the model's own classes in the order of their colours."""
    y = subject.call("predict", subject.X) if subject.y is None else subject.y
    if subject.clusters:
        own, classes = y, np.setdiff1d(np.union1d(subject.last.labels_, y), [-1])
        names = [f"cluster {name}" for name in classes]
        if (y == -1).any():
            across, up = _placed(subject.X[y == -1]).T
            ax.scatter(across, up, 16, "black", marker="x", label="outlier")
    elif not subject.classifies:
        classes, names = np.array([1, -1]), ["inlier", "outlier"]
        own = y if np.isin(y, classes).all() else subject.call("predict", subject.X)
    elif not subject.functional or isinstance(subject.last, Multiclass):
        known = (
            np.arange(len(subject.last.present)) if subject.functional else subject.last.classes_
        )
        if not np.isin(y, known).any():
            raise ValueError(f"y holds none of the model's classes, which are {known.tolist()}.")
        classes = np.union1d(known, y)
        own, names = y, [f"class {name}" for name in classes]
    else:
        classes, own = np.array([-1, 1]), np.where(y > 0, 1, -1)
        names = [f"class {', '.join(map(str, np.unique(y[own == side])))}" for side in classes]
    for k, (value, name) in enumerate(zip(classes, names, strict=True)):
        if (own == value).any():
            look = style.dots(len(y))
            look.update(marker=style.marker(k), label=style.literal(name))
            colour = ("black", ".6")[k % 2] if grey else style.colour(k)
            ax.scatter(*_placed(subject.X[own == value]).T, color=colour, zorder=2.5, **look)
    return classes


def _placed(points: np.ndarray) -> np.ndarray:
    """Give rows of one feature a height of 0."""
    return np.pad(points, [(0, 0), (0, 2 - points.shape[1])])


def _shade(ax: Axes, subject: Subject, inside: np.ndarray, colour: str) -> None:
    if subject.flat:
        look: dict[str, Any] = dict(color=colour, linewidth=0, transform=ax.get_xaxis_transform())
        ax.fill_between(subject.ticks[0], 0, 1, where=inside.tolist(), alpha=_SHADE, **look)
    elif inside.any():
        ax.contourf(*subject.ticks, inside, [0.5, 1.5], colors=[colour], alpha=_SHADE)


def _draw_zeros(
    ax: Axes, subject: Subject, fields: list[np.ndarray], label: str, colour: str, dash: Any
) -> None:
    """Draw where each field on the grid changes its sign, under one entry of the legend."""
    look: dict[str, Any] = dict(color=colour, linestyle=dash, linewidth=1.3)
    ax.plot([], [], label=label, **look)
    for field in fields:
        if subject.flat:
            (ticks,), before = subject.ticks, np.flatnonzero(np.diff(field > 0))
            shares = field[before] / (field[before] - field[before + 1])
            for x in ticks[before] + shares * (ticks[1] - ticks[0]):
                ax.axvline(x, **look)
        elif field.min() < 0 < field.max():
            lines: dict[str, Any] = dict(colors=colour, linestyles=[dash], linewidths=1.3)
            ax.contour(*subject.ticks, field, [0], zorder=3.5, **lines)


def _draw_scores(ax: Axes, subject: Subject, scores: np.ndarray, classes: np.ndarray) -> None:
    if scores.ndim == 1:
        ax.plot(subject.ticks[0], scores, color=".4", label="$f(x)$")
        return
    for name, column in zip(getattr(subject.last, "classes_", classes), scores.T, strict=False):
        k = classes.tolist().index(name)
        ax.plot(subject.ticks[0], column, color=style.colour(k), linestyle=style.dash(k))


def _finish(ax: Axes, subject: Subject, legend: bool, upright: str = "$f(x)$") -> Axes:
    subject.label(ax, upright)
    if not subject.flat:
        ax.set_ylim(*subject.ticks[1, [0, -1]])
    if legend:
        style.add_legend(ax)
    return ax
