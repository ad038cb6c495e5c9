"""What the pictures share. Colour never carries a meaning alone: a shape or a dash goes with it."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

# matplotlib is optional, and slow to import.
if TYPE_CHECKING:
    import matplotlib.axes

Axes: TypeAlias = "matplotlib.axes.Axes"

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
BLUE, VERMILION = "#0072B2", "#D55E00"
_COLOURS = BLUE, VERMILION, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555"
_MARKERS = "o^svDP<X>*"
_DASHES = "solid", "dashed", "dashdot", "dotted", (0, (6, 1, 1, 1, 1, 1))
_UNCROWDED = 400  # The most markers that are drawn at their full size.


def colour(k: int) -> str:
    return _COLOURS[k % len(_COLOURS)]


def marker(k: int) -> str:
    return _MARKERS[k % len(_MARKERS)]


def dash(k: int) -> Any:
    return _DASHES[k % len(_DASHES)]


def axes(ax: "Axes | None") -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def literal(text: Any) -> str:
    """Escape text. matplotlib reads `$` as mathematics, and hides labels that start with `_`."""
    return str(text).replace("$", r"\$").replace("_", "\N{ZERO WIDTH SPACE}_", 1)


def thinning(n: int) -> float:
    """Return the factor on the area of each of n markers that leaves the picture visible."""
    return min(_UNCROWDED / max(n, 1), 1) ** 0.8


def dots(n: int, area: float = 16) -> dict[str, Any]:
    """Return the arguments of `scatter` that size the markers of n rows."""
    return dict(s=area * thinning(n), linewidths=thinning(n))


def circle(ax: Axes, points: np.ndarray, bounded: np.ndarray) -> None:
    """Mark support vectors: a ring for one on the margin, and a square for one at its bound."""
    share = thinning(3 * len(points))
    look: dict[str, Any] = dict(
        s=100 * share, linewidths=0.9 * share**0.5, facecolors="none", zorder=3
    )
    kinds = ("margin", ~bounded, "o", "black"), ("bounded", bounded, "s", ".4")
    for kind, mask, shape, edge in kinds:
        if mask.any():
            label = f"{kind} support vector"
            ax.scatter(*points[mask].T, marker=shape, edgecolors=edge, label=label, **look)


def add_legend(ax: Axes) -> None:
    """Add a legend, beside the axes if the figure's layout leaves room for it there."""
    managed = getattr(ax.figure, "get_layout_engine", lambda: None)() is not None
    place: dict[str, Any] = dict(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    legend = ax.legend(fontsize="small", **place if managed else dict(loc="best", framealpha=0.85))
    handle: Any
    for handle in legend.legend_handles:
        # Markers that were thinned must still be told apart here.
        if hasattr(handle, "set_sizes"):
            handle.set_sizes(np.maximum(handle.get_sizes(), 16))
            handle.set_linewidth(np.maximum(handle.get_linewidth(), 0.9))
