"""The estimators inside other people's code and settings."""

import copy
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import sklearn
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.ensemble import BaggingClassifier
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import accuracy_score, make_scorer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.metadata_routing import get_routing_for_object

import jaxsvm
from jaxsvm import SVC, GradientSearchCV, KernelPCA, LinearSVC, PrimalSVC, kernels, plot, tuning

import saved_models
from reference import blobs, routing_to, values

X, y = blobs()
WEIGHTS, THREE = np.linspace(0.1, 3, 60), np.arange(60) % 3


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.parametrize("name", [name for name in saved_models.MODELS if "Search" not in name])
def test_weights_are_requested_as_scikit_learns_own_estimators_do(name, routing):
    expected = get_routing_for_object(svm.SVC()).fit.requests["sample_weight"]
    own = get_routing_for_object(saved_models.MODELS[name][0])
    for method in own.fit, own.partial_fit, own.score:
        assert method.requests.get("sample_weight", expected) is expected


def test_routed_weights_reach_the_fit_and_the_score(routing):
    def scores(kind, wrap=lambda model: model):
        scaler, model = StandardScaler(), kind(gamma=0.5)
        if not hasattr(sklearn.utils.metadata_routing, "AutoRequestMixin"):
            scaler.set_fit_request(sample_weight=True)
            model.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        weighted = dict(sample_weight=WEIGHTS)
        scoring = routing_to(make_scorer(accuracy_score).set_score_request(sample_weight=True))
        return cross_val_score(
            make_pipeline(scaler, wrap(model)), X, y, params=weighted, scoring=scoring
        )

    assert_allclose(scores(SVC), scores(svm.SVC))
    assert_allclose(scores(SVC, partial(GradientSearchCV, max_evaluations=1)), scores(svm.SVC))


def test_requests_are_saved(routing, tmp_path):
    model = SVC().set_fit_request(sample_weight="cost").set_score_request(sample_weight=False)
    splitter = GroupKFold(2).set_split_request(groups="site")
    search = GradientSearchCV(model, cv=splitter, max_evaluations=1)
    jaxsvm.save(search.fit(X, y, cost=WEIGHTS, site=THREE), tmp_path / "search.npz")
    with sklearn.config_context(enable_metadata_routing=False):
        loaded = jaxsvm.load(tmp_path / "search.npz")
    assert str(loaded.get_metadata_routing()) == str(search.get_metadata_routing())
    assert loaded.fit(X, y, cost=WEIGHTS, site=THREE).best_score_ == search.best_score_


def test_a_grid_reaches_the_parameters_of_scikit_learns_kernel():
    grid = {"kernel__length_scale": [0.1, 3.0]}
    ours, theirs = (GridSearchCV(kind(kernel=Matern()), grid).fit(X, y) for kind in (SVC, svm.SVC))
    assert_allclose(*(search.cv_results_["mean_test_score"] for search in (ours, theirs)))
    with pytest.raises(ValueError, match="kernel__width"):
        SVC().set_params(kernel__width=1)


@pytest.mark.parametrize(
    ("rows", "read"),
    [
        ([{"x": row} for row in X], lambda rows: [row["x"] for row in rows]),
        (
            [np.tile(row[:, None], 1 + k % 2) for k, row in enumerate(X)],
            lambda A: [a[:, 0] for a in A],
        ),
        (pd.DataFrame(X, columns=[*"abc"]).assign(note="a", gap=np.nan), lambda A: A[[*"abc"]]),
    ],
    ids=["dicts", "ragged arrays", "frame"],
)
def test_a_function_gets_its_rows_untouched(rows, read):
    for model in SVC(probability=True, tol=1e-12), jaxsvm.SVDD(tol=1e-12):
        expected = values(clone(model).set_params(kernel=rbf_kernel).fit(X, y), X)
        model.set_params(kernel=lambda A, B: rbf_kernel(read(A), read(B))).fit(rows, y)
        assert_allclose(values(model, rows), expected, atol=1e-9)
        assert_allclose(values(jaxsvm.compact(model), rows), expected, atol=1e-9)


class Imputing(kernels.Kernel):
    def pair(self, a, b):
        return jnp.nan_to_num(a) @ jnp.nan_to_num(b)


def test_a_kernel_of_the_users_own_may_read_nan():
    rows = np.where(X > 1.5, np.nan, X)
    expected = SVC(kernel="linear", tol=1e-8).fit(np.nan_to_num(rows), y)
    found = SVC(kernel=Imputing(), tol=1e-8).fit(rows, y).decision_function(rows)
    assert_allclose(found, expected.decision_function(np.nan_to_num(rows)), atol=1e-6)
    with pytest.raises(ValueError, match="NaN"):
        SVC().fit(rows, y)


@pytest.mark.parametrize(
    "model",
    [
        LinearSVC(),
        SVC(probability=True),
        pytest.param(PrimalSVC(tol=None, max_iter=9), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_a_class_without_weight_scores_low_on_the_scale_of_the_others(model):
    labels = np.r_[np.arange(57) % 3, 3, 3, 3]
    scores = clone(model).fit(X, labels, 1.0 * (labels < 3)).decision_function(10 * X)
    assert (scores[:, 3] < scores[:, :3].max(1)).all()
    assert abs(scores[:, 3]).max() <= abs(scores[:, :3]).max() + 1


def test_bagging_keeps_a_rare_class_on_the_scale_of_the_others():
    rows, labels = np.r_[X, X[:3] + 4], np.r_[y, 2, 2, 2]
    bag = BaggingClassifier(LinearSVC(), 40, random_state=0).fit(rows, labels)
    assert any(labels[sample].max() < 2 for sample in bag.estimators_samples_)
    assert -10 < bag.decision_function(rows)[:, 2].mean() < 0


def test_the_round_trip_through_components_keeps_the_mean():
    rows = X[:, :2] + [10, 20]
    linear = KernelPCA(fit_inverse_transform=True)
    assert_allclose(linear.inverse_transform(linear.fit_transform(rows)), rows, atol=1e-9)
    for options in (
        dict(n_components=1),
        dict(kernel="cosine"),
        dict(kernel="poly", degree=1, coef0=0),
    ):
        model = KernelPCA(fit_inverse_transform=True, **options)
        assert_allclose(
            model.inverse_transform(model.fit_transform(rows)).mean(0), [10.5, 20.5], 0.1
        )


@pytest.mark.slow
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, clone])
def test_a_copy_keeps_its_optimiser(duplicate):
    slow = optax.MultiSteps(optax.sgd(0.1), 2)
    for optimizer in optax.sgd(0.1), slow:
        model = PrimalSVC(optimizer=optimizer, tol=None, max_iter=20, random_state=0)
        twin = duplicate(model).fit(X, y)
        assert_array_equal(twin.coef_, model.fit(X, y).coef_)
        assert twin.score(X, y) > 0.7
        assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    assert duplicate(GradientSearchCV(SVC(), optimizer=slow, max_evaluations=6)).fit(X, y)


def test_a_copy_keeps_its_mesh(mesh):
    assert (
        copy.deepcopy(make_pipeline(SVC(mesh=mesh)))[0].mesh
        is copy.copy(SVC(mesh=mesh)).mesh
        is mesh
    )


@pytest.fixture
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "name", ["NuSVC", "SVC_strings", "PrimalSVC", "GradientSearchCV", "KernelICA"]
)
def test_estimators_work_under_a_callers_strict_settings(name, strict):
    model, rows, targets = saved_models.MODELS[name]
    with jax.debug_nans(True), jax.transfer_guard("disallow"):
        assert np.isfinite(values(clone(model).fit(rows, targets), rows)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["fit_svdd", "fit_multiclass_pairs", "fit_dual", "fit_crammer_singer", "fit_primal"]
)
def test_functions_work_under_strict_promotion(name, strict):
    fit, rows = saved_models.MACHINES[name]
    assert np.isfinite(saved_models.outputs(fit(), rows)["decision_function"]).all()


@pytest.mark.slow
def test_transformations_work_under_strict_promotion(strict):
    def loss(gamma):
        return tuning.cv_loss(
            lambda *data, **weights: jaxsvm.fit_svc(kernels.RBF(gamma), *data, **weights), X, y
        )

    assert np.isfinite(jax.vmap(jax.grad(loss))(jnp.array([0.5, 1.0]))).all()
    assert jaxsvm.features.nystroem(kernels.RBF(1.0), X, X[:5]).shape == (60, 5)


@pytest.mark.parametrize("name", ["coef_", "dual_coef_", "intercept_"])
def test_attributes_that_prediction_does_not_read_are_read_only(name):
    model = SVC(kernel="linear").fit(X, y)
    for each in model, jaxsvm.compact(model), pickle.loads(pickle.dumps(model, 4)):
        with pytest.raises(ValueError, match="read-only"):
            getattr(each, name, model.dual_coef_)[0] = 0


@pytest.mark.parametrize("model", [SVC(), LinearSVC(), KernelPCA()], ids=repr)
def test_text_for_a_model_of_numbers_names_what_takes_it(model):
    with pytest.raises(ValueError, match=r"Spectrum.*Subsequence"):
        model.fit(["spam", "ham"], [0, 1])
    with pytest.raises(ValueError, match="OneHotEncoder"):
        values(model.fit(X, y), [["red", 1, 2]])


def test_a_weight_of_zero_and_a_sum_give_kernels():
    first, second = kernels.RBF(0.5), kernels.Linear()
    assert sum([first, second]) == first + second
    model = SVC(kernel=sum(w * k for w, k in [(1, first), (0, second)])).fit(X, y)
    assert_allclose(values(model, X), values(SVC(gamma=0.5).fit(X, y), X), atol=1e-2)
    assert 1 + first == first + kernels.Constant(1)


def test_markers_leave_the_picture_of_many_rows_visible():
    rows, labels = blobs(3000, 2, distance=0.5)
    figure = Figure()
    ax = plot.boundary(SVC().fit(rows, labels), rows, labels, ax=figure.subplots(), legend=False)
    ax.set(xlim=(-3.5, 4), ylim=(-3.5, 4))
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    centre = np.asarray(canvas.buffer_rgba())[200:280, 270:370, :3].astype(int)
    grey = (np.ptp(centre, axis=2) < 20) & (centre.max(2) < 150)
    assert grey.mean() < 0.25
