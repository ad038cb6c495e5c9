"""The widget is driven from Python. `experiments/explore.py` drives it in a browser."""

import sys
from base64 import b64decode
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.datasets import make_blobs
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from jaxsvm import SVC, plot
from jaxsvm.plot import exploring, style, widget
from jaxsvm.plot.exploring import Points, visit
from jaxsvm.plot.subject import Sketch

from reference import blobs, compilations

X, y = blobs(features=2, distance=2.0)
THREE = make_blobs(61, centers=3, cluster_std=1.2, random_state=0)
KERNELS = "rbf", "poly", "linear"


@pytest.fixture
def explorer():
    return plot.explore(X, y)


def click(explorer, across, up):
    """Send the browser's message for a click at these shares of the image."""
    explorer.screen._handle_custom_msg({"at": [across, up]}, [])


def pixels(explorer):
    return imread(BytesIO(b64decode(explorer.screen.png)))[..., :3]


def shown(explorer):
    controls = explorer.kernel.value, explorer.C.value, explorer.gamma.value
    texts = explorer.screen.png, explorer.status.value
    return explorer.model, len(explorer.trail), len(explorer.data[0]), controls, texts


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_support_vectors_are_scikit_learns(explorer, kernel):
    explorer.C.value, explorer.gamma.value, explorer.kernel.value = 3, 0.5, kernel
    peer = svm.SVC(kernel=kernel, C=3, gamma=0.5, coef0=1, tol=1e-8).fit(X, y)
    assert_array_equal(np.sort(explorer.model.support_), np.sort(peer.support_))
    assert f"{len(peer.support_)} support vectors" in explorer.status.value
    assert explorer.gamma.disabled == (kernel == "linear")


def test_the_loss_is_a_smooth_hinge_on_scikit_learns_held_out_values(explorer):
    peer = svm.SVC(gamma=explorer.gamma.value, tol=1e-8)
    folds = PredefinedSplit(explorer.trail[-1].points.folds)
    f = cross_val_predict(peer, X, y, cv=folds, method="decision_function")
    loss = np.logaddexp(0, 4 * (1 - np.where(y == y.max(), f, -f))).mean() / 4
    assert_allclose(explorer.trail[-1].loss, loss, rtol=1e-3)


@pytest.mark.parametrize("data", [(X, y), THREE], ids=["two classes", "three classes"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_gradient_matches_central_differences(kernel, data):
    def at(step):
        return visit(Points.checked(*data), kernel, *np.exp(step) * [0.7, 0.3])

    slopes = [(at(step).loss - at(-step).loss) / 2e-3 for step in 1e-3 * np.eye(2)]
    assert_allclose(at(np.zeros(2)).gradient, slopes, rtol=3e-3, atol=1e-5)


def test_the_arrow_and_the_advice_lead_to_a_lower_loss(explorer):
    explorer.C.value = 0.1
    assert "(raise C)" in explorer.status.value
    explorer.picture._draw_trail(explorer.trail)
    (arrow,) = explorer.picture.plane.texts
    explorer.C.value, explorer.gamma.value = np.power(arrow.xy, 0.1) * np.power(arrow.xyann, 0.9)
    assert explorer.trail[-1].loss < explorer.trail[1].loss


def test_the_trail_lasts_while_the_loss_is_the_same_function(explorer):
    explorer.C.value, explorer.gamma.value = 10, 3
    assert [v.model.C for v in explorer.trail] == [1, 10, 10]
    explorer.kernel.value = "poly"
    assert len(explorer.trail) == 1
    explorer.C.value = 1
    click(explorer, 0.3, 0.5)
    assert len(explorer.trail) == 1


def test_a_click_on_a_drawn_point_lands_on_its_coordinates():
    rows = np.array([[100, -3], [110, -1], [104, -2.5], [160, 2], [150, 3]])
    explorer = plot.explore(rows, [0, 0, 0, 1, 1])
    image = pixels(explorer)[::-1]
    up, across = np.nonzero(abs(image - to_rgb(style.BLUE)).max(2) < 0.02)
    # Of the blue markers, the one at (110, -1) is the highest.
    top = up > up.max() - 8
    explorer.label.label = "1"
    click(explorer, across[top].mean() / image.shape[1], up[top].mean() / image.shape[0])
    assert (abs(explorer.data[0][-1] - rows[1]) < 0.01 * np.ptp(rows, axis=0)).all()
    assert explorer.data[1][-1] == 1 and explorer.model.shape_fit_ == (6, 2)


def test_a_click_beside_the_axes_does_nothing(explorer):
    before = shown(explorer)
    click(explorer, 0.01, 0.5)
    click(explorer, 0.85, 0.5)
    assert shown(explorer) == before


def test_a_new_point_keeps_the_folds_and_the_frame_and_compiles_nothing(explorer):
    folds, frame = explorer.trail[-1].points.folds, explorer.picture.ax.axis()
    with compilations() as compiled:
        for across in 0.1, 0.3, 0.55:
            click(explorer, across, 0.9)
    assert not compiled and len(explorer.data[0]) == 63
    assert_array_equal(explorer.trail[-1].points.folds[:60], folds)
    assert explorer.picture.ax.axis() == frame


def test_undo_and_reset_remove_only_added_points(explorer):
    pictures = [explorer.screen.png]
    for across in 0.2, 0.3, 0.4:
        click(explorer, across, 0.5)
        pictures.append(explorer.screen.png)
    explorer.undo.click()
    assert explorer.screen.png == pictures[2] != pictures[3]
    explorer.reset.click()
    assert explorer.screen.png == pictures[0] and explorer.undo.disabled
    explorer.undo.click()
    assert_array_equal(explorer.data[0], X)


@pytest.mark.parametrize("stage", ["visit", "imsave"])
def test_an_error_is_shown_and_leaves_the_earlier_state(explorer, monkeypatch, stage):
    def fail(*arguments, **options):
        raise ValueError("1 < 2")

    before = shown(explorer)
    with monkeypatch.context() as patch:
        patch.setattr(widget, stage, fail)
        explorer.C.value, explorer.kernel.value = 10, "linear"
        click(explorer, 0.3, 0.5)
    assert shown(explorer) == before and not explorer.gamma.disabled
    assert "ValueError: 1 &lt; 2" in explorer.error.value
    explorer.reset.click()
    assert explorer.screen.png == before[-1][0] and not explorer.error.value


def test_a_fit_that_runs_out_of_time_says_so(monkeypatch):
    monkeypatch.setattr(exploring, "_PATIENCE", 1e-9)
    explorer = plot.explore(*make_blobs(600, centers=2, cluster_std=5, random_state=0))
    explorer.C.value = 1000
    assert "stopped early" in explorer.status.value


def test_a_data_frame_with_three_named_classes():
    frame = pd.DataFrame(THREE[0], columns=["length", "width"])
    explorer = plot.explore(frame, pd.Series(["ash", "beech", "oak"])[THREE[1]])
    explorer.label.label = "beech"
    click(explorer, 0.3, 0.5)
    assert explorer.data[1][-1] == "beech" and explorer.picture.ax.get_xlabel() == "length"
    assert explorer.model.score(*explorer.data) > 0.7


@pytest.mark.parametrize("data", [(X, y), THREE], ids=["two classes", "three classes"])
def test_a_sketch_has_the_models_own_regions(data):
    model = SVC().fit(*data)
    sketch = Sketch(model, *data, np.linspace([-4, -3], [4, 6], 40).T)
    predicted = model.predict(sketch.grid.reshape(-1, 2)).reshape(40, 40)
    assert_array_equal(sketch.predicted, predicted)
    assert_array_equal(sketch.borders()[-1] > 0, predicted == model.classes_[-1])


def test_four_points_in_lists_are_enough():
    explorer = plot.explore([[0, 0], [1, 1], [0, 1], [1, 0]], [True, True, False, False])
    assert np.isfinite(explorer.trail[-1].gradient).all()


def test_gamma_follows_the_units_of_x(explorer):
    assert_allclose(plot.explore(1000 * X, y).trail[-1].loss, explorer.trail[-1].loss, rtol=1e-3)


def test_the_default_set_has_a_picture_for_static_viewers():
    bundle = plot.explore()._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in bundle
    assert b64decode(bundle["image/png"]).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("rows", "labels", "message"),
    [
        (X, None, "both X and y"),
        (None, y, "both X and y"),
        (np.c_[X, X], y, "2 columns, got 4"),
        (X[:, :1], y, "2 columns, got 1"),
        (X * np.nan, y, "NaN"),
        (X, y[1:], "inconsistent numbers"),
        (X, X[:, 0], "continuous"),
        (X, ["a"] * 60, "2 classes or more"),
        (X, ["a"] * 59 + ["b"], "class b has 1"),
    ],
)
def test_bad_input_names_its_cause(rows, labels, message):
    with pytest.raises(ValueError, match=message):
        plot.explore(rows, labels)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "jaxsvm.plot.widget")
    monkeypatch.setitem(sys.modules, "anywidget", None)
    with pytest.raises(ModuleNotFoundError, match="needs anywidget"):
        plot.explore()
