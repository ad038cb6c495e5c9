"""What is drawn is read back from the axes, and checked against scikit-learn's SVMs."""

import pickle
import subprocess
import sys
from functools import partial

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import jaxsvm
from jaxsvm import SVC, SVR, GradientSearchCV, LinearSVC, datasets, plot, tuning
from jaxsvm.kernels import RBF

from reference import blobs

matplotlib.use("agg")

X, y = blobs(features=2, distance=2.0)
x, t = X[:, :1], np.sin(X[:, 0]) + 0.2 * X[:, 1]
PEER = svm.SVC(gamma=0.5, tol=1e-8).fit(X, y)


@pytest.fixture(autouse=True)
def render_and_close():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


def curves(ax):
    """The points of each contour line, in the order of drawing."""
    sets = (c for c in ax.collections if isinstance(c, ContourSet) and not c.filled)
    return [np.concatenate(c.allsegs[0]) for c in sets if len(c.levels) == 1]


def marked(ax, label):
    (found,) = (c for c in ax.collections if c.get_label() == label)
    return np.asarray(found.get_offsets())


def line(ax, label):
    (found,) = (line for line in ax.lines if line.get_label() == label)
    return found.get_xydata()


def legend(ax):
    return [text.get_text().replace("\u200b", "") for text in ax.get_legend().get_texts()]


def assert_support_is_marked(ax, peer, points):
    index, order = np.sort(peer.support_), peer.support_.argsort()
    bounded = (abs(peer.dual_coef_) > 1 - 1e-9).any(0)[order]
    assert_allclose(marked(ax, "bounded support vector"), points[index[bounded]], atol=1e-5)
    assert_allclose(marked(ax, "margin support vector"), points[index[~bounded]], atol=1e-5)


@pytest.mark.parametrize(
    "fit",
    [
        lambda: SVC(gamma=0.5).fit(X, y),
        lambda: SVC(kernel=partial(rbf_kernel, gamma=0.5)).fit(X, y),
        lambda: jaxsvm.fit_svc(RBF(0.5), X, y),
    ],
    ids=["estimator", "callable", "machine"],
)
def test_the_boundary_margins_and_support_are_scikit_learns(fit):
    given = pyplot.subplots()[1]
    assert plot.boundary(fit(), X, y, ax=given) is given
    for points, level in zip(curves(given), [0, -1, 1], strict=True):
        assert_allclose(PEER.decision_function(points), level, atol=5e-3)
    assert_support_is_marked(given, PEER, X)
    assert_array_equal(marked(given, "class 1"), X[y == 1])


def test_a_pipeline_is_drawn_in_the_users_units_and_words():
    frame, labels = pd.DataFrame(100 * X, columns=["$ paid", "_age$^$"]), np.array(["a", "b"])[y]
    model, peer = (
        make_pipeline(StandardScaler(), m).fit(frame, labels) for m in (SVC(), svm.SVC())
    )
    ax = plot.boundary(model, frame, labels)
    on_boundary = pd.DataFrame(curves(ax)[0], columns=frame.columns)
    assert_allclose(peer.decision_function(on_boundary), 0, atol=5e-3)
    assert_support_is_marked(ax, peer[-1], 100 * X)
    assert ax.get_xlabel() == r"\$ paid" and legend(ax)[:2] == ["class a", "class b"]
    assert "margin support vector" not in legend(plot.boundary(model, frame[::-1], labels[::-1]))


@pytest.mark.parametrize(
    ("step", "rows"),
    [
        (FunctionTransformer(np.log), np.exp(2 * X)),
        (SimpleImputer(), np.where(np.arange(120).reshape(60, 2) == 5, np.nan, X)),
        (StandardScaler(), X.astype("f4") + 1000),
    ],
    ids=["logarithm", "missing", "float32"],
)
def test_a_pipeline_is_drawn_on_the_rows_that_it_takes(step, rows):
    model = make_pipeline(step, SVC()).fit(rows, y)
    ax = plot.boundary(model, rows, y)
    assert_array_equal(marked(ax, "margin support vector"), rows[model[-1].free_])


def test_labels_of_another_kind_are_refused_or_for_a_detector_ignored():
    detector = jaxsvm.OneClassSVM(nu=0.2).fit(X)
    assert_array_equal(marked(plot.boundary(detector, X, y), "outlier"), X[detector.predict(X) < 0])
    with pytest.raises(ValueError, match="none of the model's classes"):
        plot.boundary(SVC().fit(X, y.astype(str)), X, y)


def test_every_point_of_a_surface_has_the_same_folds(monkeypatch):
    search = GradientSearchCV(SVC(), max_evaluations=2, random_state=None).fit(X, y)
    drawn = []
    monkeypatch.setattr(plot.diagnostics, "_ticks", lambda *_: np.ones(2))
    monkeypatch.setattr(plot.diagnostics, "_draw_heights", lambda ax, _, z: drawn.extend(z.ravel()))
    plot.surface(search, X, y, resolution=2)
    assert len(drawn) == 4 and len(set(drawn)) == 1


def test_other_rows_in_any_form_leave_the_support_vectors_in_place():
    model = SVC(gamma=0.5).fit(X, y)
    for rows in X[:20].tolist(), sparse.csr_array(X[:20]):
        assert_support_is_marked(plot.boundary(model, rows), PEER, X)


def test_margins_are_those_of_the_raw_values_under_calibration():
    model = SVC(gamma=0.5, probability=True).fit(X, y)
    boundary, lower, _ = curves(plot.boundary(model, X, y))
    assert_allclose(model.predict_proba(boundary), 0.5, atol=5e-3)
    assert_allclose(PEER.decision_function(lower), -1, atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("functional", [False, True])
def test_each_of_several_classes_has_its_margin(functional):
    labels = np.arange(60) % 3
    rows = X - 2 * y[:, None] + 3 * np.eye(3, 2)[labels]
    if functional:
        model = jaxsvm.fit_multiclass(RBF(0.5), rows, labels, strategy="ovo")
    else:
        model = SVC(gamma=0.5, decision_function_shape="ovo").fit(rows, labels)
    peer = svm.SVC(gamma=0.5, decision_function_shape="ovo", tol=1e-8).fit(rows, labels)
    ax = plot.boundary(model, rows, labels)
    assert len(curves(ax)) == 6 and legend(ax)[:3] == ["class 0", "class 1", "class 2"]
    assert_allclose(peer.decision_function(curves(ax)[3])[:, :2].min(1), 1, atol=2e-2)
    assert_support_is_marked(ax, peer, rows)


def test_one_feature_shows_f_and_where_it_crosses():
    ax = plot.boundary(LinearSVC(loss="hinge", C=100).fit([[0], [2]], [0, 1]), [[0], [2]])
    upright = [line.get_xdata()[0] for line in ax.lines if len(line.get_xdata()) == 2]
    assert_allclose(upright, [1, 0, 2], atol=1e-3)
    assert_allclose(line(ax, "$f(x)$") @ [1, -1], 1, atol=1e-3)


def test_a_detector_gets_contours_and_its_outliers():
    model, peer = (package.OneClassSVM(nu=0.2, gamma=0.2).fit(X) for package in (jaxsvm, svm))
    ax = plot.boundary(model, X)
    assert_allclose(peer.decision_function(curves(ax)[0]), 0, atol=1e-2)
    assert_array_equal(marked(ax, "outlier"), X[model.predict(X) < 0])
    assert len(ax.texts) > 3 and "margin" not in legend(ax)


def test_clusters_are_drawn_inside_their_contours_or_in_their_regions():
    rows = np.r_[X + 6 * y[:, None], [[-9, 15]]]
    model = jaxsvm.SupportVectorClustering(gamma=0.1, nu=0.2).fit(rows)
    ax = plot.boundary(model, rows)
    (contour,) = curves(ax)
    assert_allclose(model.svdd_.decision_function(contour), 0, atol=1e-3)
    assert_array_equal(marked(ax, "outlier"), rows[-1:])
    assert_array_equal(marked(ax, "cluster 0"), rows[:-1][y == model.labels_[0]])

    model = jaxsvm.KernelKMeans(2, kernel="linear", init=X[:2]).fit(X)
    edge = curves(plot.boundary(model, X))[0]
    distances = [np.hypot(*(edge - X[model.labels_ == k].mean(0)).T) for k in (0, 1)]
    assert_allclose(*distances, atol=0.05)


@pytest.mark.slow
def test_an_overlay_takes_a_dict_a_list_and_a_stack():
    Cs = [1.0, 30.0]
    models = [SVC(gamma=0.5, C=C).fit(X, y) for C in Cs]
    stack = tuning.c_path(partial(jaxsvm.fit_svc, RBF(0.5)), X, y, Cs)
    for ax in (
        plot.overlay(dict(zip(["_a", "b"], models, strict=True)), X, y),
        plot.overlay(models, X, y, labels=["_a", "b"]),
        plot.overlay(stack, X, y, labels=["_a", "b"]),
    ):
        assert legend(ax)[2:] == ["_a", "b"]
        for points, C in zip(curves(ax), Cs, strict=True):
            assert_allclose(
                svm.SVC(gamma=0.5, C=C).fit(X, y).decision_function(points), 0, atol=0.02
            )
    with pytest.raises(ValueError, match=r"stack of machines.*overlay"):
        plot.boundary(stack, X, y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "peer"),
    [
        (lambda: SVR(gamma=1.0, epsilon=0.2).fit(x, t), svm.SVR(gamma=1.0, epsilon=0.2, tol=1e-8)),
        (lambda: jaxsvm.fit_nu_svr(RBF(1.0), x, t, tol=1e-5), svm.NuSVR(gamma=1.0, tol=1e-8)),
    ],
)
def test_the_tubes_edges_pass_through_the_margin_support_vectors(fit, peer):
    ax, peer = plot.tube(fit(), x, t), peer.fit(x, t)
    middle, lower, upper = (line.get_xydata() for line in ax.lines)
    assert_allclose(middle[:, 1], peer.predict(middle[:, :1]), atol=5e-3)
    free = marked(ax, "margin support vector")
    widths = abs(free[:, 1] - peer.predict(free[:, :1]))
    assert_allclose(widths, (upper - lower)[:, 1].mean() / 2, atol=2e-3)
    assert_support_is_marked(ax, peer, np.c_[x, t])


def test_a_regressor_of_two_features_is_drawn_in_colour():
    ax = plot.tube(SVR(gamma=0.5, tol=1e-6).fit(X, t), X, t)
    assert_support_is_marked(ax, svm.SVR(gamma=0.5, tol=1e-8).fit(X, t), X)


@pytest.mark.slow
def test_the_surface_is_the_cross_validated_loss_under_the_descent(monkeypatch):
    search = GradientSearchCV(SVC(tol=1e-6), scoring=lambda f, y: (f - y) ** 2, max_evaluations=9)
    drawn = []
    monkeypatch.setattr(plot.diagnostics, "_draw_heights", lambda ax, *grid: drawn.extend(grid))
    ax = plot.surface(search.fit(X, y), X, y, resolution=2)
    (Cs, gammas), heights = drawn
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    peer = svm.SVC(C=Cs[0], gamma=gammas[1], tol=1e-8)
    f = cross_val_predict(peer, X, y, cv=folds, method="decision_function")
    assert_allclose(heights[1, 0], np.mean((f - (2 * y - 1)) ** 2), rtol=1e-4)

    history = pd.DataFrame(search.history_)
    path = pd.concat([history[history.start].nsmallest(1, "loss"), history[~history.start]])
    assert_array_equal(line(ax, "descent"), path[["C", "gamma"]])
    assert_array_equal(plot.convergence(search).lines[0].get_ydata(), history.loss)
    monkeypatch.undo()
    assert len(plot.surface(search, X, y, resolution=2).figure.axes) == 2
    with pytest.raises(ValueError, match=r"two of the tuned numbers, which are \['C', 'gamma'\]"):
        plot.surface(search, X, y, params=["C", "C"])


@pytest.mark.slow
def test_relevances_are_sorted_and_named():
    frame = pd.DataFrame(X, columns=["low", "high"])
    shares = X.var(0) * [1, 3] / (X.var(0) @ [1, 3])
    for model, names in (
        (SVC(gamma=[1, 3]).fit(frame, y), ["high", "low"]),
        (jaxsvm.fit_svc(RBF(np.array([1.0, 3.0])), X, y), ["1", "0"]),
    ):
        ax = plot.relevances(model)
        assert_allclose([bar.get_width() for bar in ax.patches], shares[::-1], rtol=1e-5)
        assert [label.get_text() for label in ax.get_yticklabels()] == names
    search = GradientSearchCV(make_pipeline(StandardScaler(), SVC()), ard=True, max_evaluations=2)
    ax = plot.relevances(search.fit(frame, y), top=1)
    assert [bar.get_width() for bar in ax.patches] == [search.feature_relevances_.max()]
    assert ax.get_yticklabels()[0].get_text() in frame and "top 1 of 2" in ax.get_ylabel()


@pytest.mark.slow
def test_convergence_shows_the_gap_of_shorter_fits_down_to_the_fits_own():
    model = SVC(gamma=0.5).fit(X, y)
    ax = plot.convergence(model, label="dual")
    steps, gaps = line(ax, "dual").T
    assert gaps[0] > 1 and np.nanmin(gaps) <= model.gap_
    for limit, gap in zip(steps[:8], gaps[:8], strict=True):
        assert_allclose(jaxsvm.fit_svc(RBF(0.5), X, y, max_steps=int(limit)).gap, gap, rtol=1e-4)

    trained = jaxsvm.fit_primal(X, y, epochs=5)
    assert_array_equal(plot.convergence(trained).lines[0].get_ydata(), trained.history)
    found = tuning.descend(lambda v: 1 + v**2, 3.0)
    assert len(plot.convergence(found).lines[0].get_ydata()) == found.n_evaluations


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda m: plot.boundary(m, np.c_[X, X], y), ValueError, "X has 4.*PCA"),
        (lambda m: plot.boundary(m, X, y[1:]), ValueError, "inconsistent numbers"),
        (lambda m: plot.boundary(m, x, y), ValueError, "expecting 2 features"),
        (lambda m: plot.boundary(SVC(), X, y), NotFittedError, "not fitted"),
        (lambda m: plot.boundary(jaxsvm.LinearSVR().fit(X, t), X), ValueError, "plot.tube"),
        (lambda m: plot.tube(m, X, y), ValueError, "plot.boundary"),
        (lambda m: plot.overlay(m, X, y), ValueError, "a dict, a list or a stack"),
        (lambda m: plot.overlay([m], X, y, labels="ab"), ValueError, "1 models, and 2 labels"),
        (lambda m: plot.relevances(m), ValueError, "ard=True"),
        (lambda m: plot.convergence(m), ValueError, "LinearSVC keeps no record"),
        (lambda m: plot.surface(m, X, y), TypeError, "must be a GradientSearchCV"),
    ],
)
def test_what_cannot_be_drawn_is_named_and_leaves_no_figure(draw, error, message):
    with pytest.raises(error, match=message):
        draw(LinearSVC().fit(X, y))
    assert not pyplot.get_fignums()


@pytest.mark.slow
def test_importing_the_package_does_not_need_matplotlib():
    code = "import sys; sys.modules['matplotlib'] = None; import jaxsvm; print(jaxsvm.plot.tube)"
    assert b"tube" in subprocess.check_output([sys.executable, "-c", code])


def test_two_spirals_are_archimedean_mirror_images():
    rows, labels = datasets.make_two_spirals(201, turns=3, radius=2)
    assert np.bincount(labels).tolist() == [101, 100]
    assert_allclose(rows[1::2], -rows[:-1:2], atol=1e-12)
    arm = rows[::2] @ [1, 1j]
    assert_allclose(np.exp(1j * np.pi * 3 * abs(arm)), arm / abs(arm))
    assert abs(arm).max() == pytest.approx(2)
    noisy = [datasets.make_two_spirals(201, noise=0.1, random_state=0)[0] for _ in range(2)]
    assert_array_equal(*noisy)
    assert (noisy[0] - datasets.make_two_spirals(201)[0]).std() == pytest.approx(0.1, rel=0.1)
    with pytest.raises(ValueError, match="noise"):
        datasets.make_two_spirals(noise=-1)


@pytest.mark.parametrize(
    ("draw", "model", "rows", "targets"),
    [
        (plot.boundary, SVC(), X, y),
        (plot.boundary, SVC(kernel="linear"), X + 5, np.arange(len(y)) % 3),
        (plot.tube, jaxsvm.NuSVR(), x, t),
    ],
)
def test_a_stored_model_gives_the_same_picture(draw, model, rows, targets):
    stored = pickle.loads(pickle.dumps(model.fit(rows, targets)))
    pictures = []
    for one in model, stored:
        figure, ax = pyplot.subplots(figsize=(3, 2))
        draw(one, rows, targets, ax=ax)
        figure.canvas.draw()
        pictures.append(np.asarray(figure.canvas.buffer_rgba()))
    assert_array_equal(*pictures)
    with pytest.raises(ValueError, match="this model dropped"):
        plot.convergence(stored)
