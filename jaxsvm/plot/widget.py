"""The controls and the picture of `explore`. Only that function imports this module."""

import html
from base64 import b64encode
from io import BytesIO
from typing import Any

import anywidget
import ipywidgets
import numpy as np
import traitlets
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imsave

from jaxsvm.estimators.svc import SVC
from jaxsvm.plot import style
from jaxsvm.plot.exploring import Points, Visit, visit
from jaxsvm.plot.predictions import draw_subject
from jaxsvm.plot.subject import Sketch

_KERNELS = {"RBF": "rbf", "cubic": "poly", "linear": "linear"}
_RESOLUTION = 120  # The grid's points along each feature. A finer grid would slow every move.
_FLAT = 0.005  # The slope of the loss at which the arrow has half of its full length.


class Screen(anywidget.AnyWidget):
    """An image that reports each click, in shares of its size from the lower left corner."""

    png = traitlets.Unicode().tag(sync=True)  # It is encoded in base 64.
    _esm = """
    function render({ model, el }) {
      const image = el.appendChild(new Image());
      image.alt = "The boundary, and the way to a lower validation loss";
      image.style = "max-width: 100%; cursor: crosshair";
      image.onclick = ({ clientX, clientY }) => {
        const { left, bottom, width, height } = image.getBoundingClientRect();
        model.send({ at: [(clientX - left) / width, (bottom - clientY) / height] });
      };
      const show = () => (image.src = "data:image/png;base64," + model.get("png"));
      model.on("change:png", show);
      show();
    }
    export default { render };
    """


class Picture:
    """The boundary, beside the plane of C and gamma.

    Text is slow to draw, so the axes and the legend are drawn once, as a background for all moves.
    """

    def __init__(self, first: Visit, C: Any, gamma: Any) -> None:
        figure = Figure((9, 4.6), dpi=100, layout="constrained")
        self.canvas = FigureCanvasAgg(figure)
        self.ax, self.plane = figure.subplots(1, 2, width_ratios=[7, 4])
        draw_subject(Sketch(first.model, *first.points.data), self.ax, legend=False)
        # The frame stays as it is now, so that the picture never shifts under the mouse.
        self.ticks = np.linspace(self.ax.viewLim.min, self.ax.viewLim.max, _RESOLUTION).T
        self.ax.set_title("Click to add a point", fontsize="medium")
        self.plane.set_title("The arrow points to a lower loss", fontsize="medium")
        xlim, ylim = (10 ** np.array([slider.min - 1, slider.max + 1]) for slider in (C, gamma))
        self.plane.set(xscale="log", yscale="log", xlim=xlim, ylim=ylim, xlabel="C", ylabel="gamma")
        self.plane.set_box_aspect(1)
        self.plane.minorticks_off()
        self._draw_trail([first])
        # The legend lists both kinds of support vector, even if the first model lacks one.
        style.circle(self.ax, np.full((2, 2), np.nan), np.array([False, True]))
        keys = {a.get_label(): a for ax in figure.axes for a in ax.get_legend_handles_labels()[0]}
        place: dict[str, Any] = dict(loc="outside lower center", ncols=4, frameon=False)
        figure.legend(handles=keys.values(), fontsize="small", **place)
        self._clear()
        self.canvas.draw()
        self.background = self.canvas.copy_from_bbox(figure.bbox)

    def png(self, trail: list[Visit]) -> str:
        """Draw the last visit and the way to it, and encode the image in base 64."""
        self.canvas.restore_region(self.background)
        subject = Sketch(trail[-1].model, *trail[-1].points.data, self.ticks)
        try:
            draw_subject(subject, self.ax, legend=False)
            self._draw_trail(trail)
            for artist in self._artists():
                self.canvas.figure.draw_artist(artist)
        finally:
            self._clear()
        pixels, file = np.asarray(self.canvas.buffer_rgba()), BytesIO()
        imsave(file, pixels, format="png", pil_kwargs=dict(compress_level=1))
        return b64encode(file.getvalue()).decode()

    def point_at(self, shares: list[float]) -> np.ndarray | None:
        """Convert a click to the units of X, if it is on the axes of the boundary."""
        pixel = self.canvas.figure.transFigure.transform(shares)
        return (
            self.ax.transData.inverted().transform(pixel) if self.ax.bbox.contains(*pixel) else None
        )

    def _draw_trail(self, trail: list[Visit]) -> None:
        path, gradient = np.array([(v.model.C, v.model.gamma) for v in trail]), trail[-1].gradient
        best = path[np.argmin([v.loss for v in trail])]
        self.plane.plot(*path.T, ".-", color=".6", linewidth=0.8, label="visited")
        self.plane.plot(
            *best, "*", color=style.VERMILION, markersize=14, label="lowest loss so far"
        )
        self.plane.plot(*path[-1], "o", color="black", markersize=4)
        step = -gradient / (np.hypot(*gradient) + _FLAT)
        arrow = dict(arrowstyle="-|>", color="black", linewidth=1.5, shrinkA=0, shrinkB=0)
        # The size is that of the arrow's head, which shrinks with it.
        size = max(12 * np.hypot(*step), 1)
        self.plane.annotate("", path[-1] * 10**step, path[-1], arrowprops=arrow, size=size)

    def _artists(self) -> list[Any]:
        """List what a move draws, from the back to the front."""
        found = [a for ax in (self.ax, self.plane) for a in (*ax.collections, *ax.lines, *ax.texts)]
        return sorted(found, key=lambda artist: artist.zorder)

    def _clear(self) -> None:
        for artist in self._artists():
            artist.remove()


class Explorer(ipywidgets.VBox):
    """The widget. Its state is `trail`, the visits since the points or the kernel last changed."""

    def __init__(self, points: Points) -> None:
        # The slider of gamma follows the spread of the points, so that X may be in any units.
        usual = -round(np.log10(points.X.var(0).sum() or 1))
        classes = {str(label): k for k, label in enumerate(np.unique(points.y))}
        self.kernel = ipywidgets.Dropdown(options=_KERNELS, description="Kernel")
        self.C, self.gamma = _slider("C", 0, -2, 3), _slider("gamma", usual, usual - 3, usual + 2)
        self.label = ipywidgets.Dropdown(options=classes, description="Add to class")
        self.undo, self.reset = (ipywidgets.Button(description=name) for name in ("Undo", "Reset"))
        self.screen, self.status, self.error = Screen(), ipywidgets.HTML(), ipywidgets.HTML()
        self.trail, self._given = [visit(points, **self._settings)], len(points.y)
        self.picture = Picture(self.trail[0], self.C, self.gamma)
        self._show(self.trail)

        for control in self.kernel, self.C, self.gamma:
            control.observe(self._on_change, "value")
        self.screen.on_msg(self._on_click)
        self.undo.on_click(lambda _: self._keep(len(self._points.y) - 1))
        self.reset.on_click(lambda _: self._keep(self._given))
        rows = [self.kernel, self.C, self.gamma], [self.label, self.undo, self.reset]
        super().__init__([*map(ipywidgets.HBox, rows), self.screen, self.status, self.error])

    @property
    def model(self) -> SVC:
        """The fitted model in the picture."""
        return self.trail[-1].model

    @property
    def data(self) -> tuple[Any, np.ndarray]:
        """X and y, with the added points last."""
        return self._points.data

    @property
    def _points(self) -> Points:
        return self.trail[-1].points

    @property
    def _settings(self) -> dict[str, Any]:
        return dict(kernel=self.kernel.value, C=self.C.value, gamma=self.gamma.value)

    def _on_change(self, change: Any) -> None:
        # A control that is put back after an error agrees with the model, and needs no fit.
        if self._settings.items() <= self.model.get_params().items():
            return
        if not self._move(self._points, keep_trail=change.owner is not self.kernel):
            change.owner.value = change.old

    def _on_click(self, screen: Screen, message: dict[str, Any], buffers: Any) -> None:
        if (point := self.picture.point_at(message["at"])) is not None:
            self._move(self._points.plus(point, self.model.classes_[self.label.value]))

    def _keep(self, n: int) -> None:
        """Keep the first n points, and all that were given."""
        self._move(self._points.first(max(n, self._given)))

    def _move(self, points: Points, keep_trail: bool = False) -> bool:
        """Fit and show the points, and tell whether that worked. If not, show only the error."""
        try:
            self._show([*self.trail * keep_trail, visit(points, **self._settings)])
        except Exception as error:
            # A notebook would hide an exception that a callback raised.
            text = html.escape(f"That move was undone. {type(error).__name__}: {error}")
            self.error.value = f'<b style="color: {style.VERMILION}">{text}</b>'
            return False
        return True

    def _show(self, trail: list[Visit]) -> None:
        self.screen.png, self.status.value = self.picture.png(trail), _summary(trail[-1])
        self.trail, self.error.value = trail, ""
        self.gamma.disabled = self.model.kernel == "linear"
        self.undo.disabled = len(self._points.y) <= self._given

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Add the picture, for a viewer that cannot run widgets."""
        still = {"text/plain": f"Explorer of {self.model}", "image/png": self.screen.png}
        return super()._repr_mimebundle_(**options) | still


def _slider(name: str, start: int, low: int, high: int) -> Any:
    """Make a logarithmic slider from three powers of 10."""
    return ipywidgets.FloatLogSlider(10.0**start, min=low, max=high, step=0.1, description=name)


def _summary(last: Visit) -> str:
    names = ["C"] if last.model.kernel == "linear" else ["C", "gamma"]
    parts = [f"{len(last.model.support_)} support vectors among {len(last.points.y)} points."]
    parts.append(f"Validation loss: <b>{last.loss:.4f}</b>.")
    for name, slope in zip(names, last.gradient, strict=False):
        advice = "flat" if abs(slope) < 5e-5 else f"{'lower' if slope > 0 else 'raise'} {name}"
        parts.append(f"Slope in log {name}: <b>{slope:+z.4f}</b> ({advice}).")
    if not last.converged:
        parts.append("<br>The solver stopped early, so all this is rough. Lower C, or scale X.")
    return " ".join(parts)
