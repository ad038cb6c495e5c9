"""`PrimalSVC` and `PrimalSVR`: how close they come, their streams and their optimisers."""

import pickle
import tracemalloc

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import load_iris, make_moons
from sklearn.exceptions import ConvergenceWarning, PositiveSpectrumWarning
from sklearn.model_selection import cross_val_score

from jaxsvm import LinearSVC, LinearSVR, PrimalSVC, PrimalSVR
from jaxsvm.kernels import RBF, Linear
from jaxsvm.sgd import stream

from reference import blobs, compilations, line, primal_objective

X, y = blobs()
LONG_X, LONG_Y = blobs(20_000)


def excess(model, exact, *problem):
    ours, best = (primal_objective(m.coef_, m.intercept_, *problem) for m in (model, exact))
    return ours / best - 1


def streamed(model, rows, labels, size):
    for first in range(0, len(rows), size):
        model.partial_fit(rows[first : first + size], labels[first : first + size], [0, 1])
    return model


@pytest.mark.slow_after_first
@pytest.mark.parametrize("C", [1e-3, 1, 100])
@pytest.mark.parametrize("density", [1, 0.1])
def test_C_means_what_it_means_in_svc(C, density):
    rows, labels = blobs(1000, 20, distance=0.3)
    random = np.random.default_rng(0)
    rows = rows * (random.random(rows.shape) < density) * np.logspace(-1, 0, 20)
    weights, by_class = random.uniform(0.5, 2, 1000), {0: 1, 1: 1.2}
    exact = svm.SVC(kernel="linear", C=C, class_weight=by_class).fit(rows, labels, weights)
    model = PrimalSVC(C=C, class_weight=by_class).fit(rows, labels, weights)
    problem = rows, labels, C * weights * (1 + 0.2 * labels)
    assert excess(model, exact, *problem) < 0.005
    assert model.history_[-1] == pytest.approx(
        primal_objective(model.coef_, model.intercept_, *problem)
    )
    assert len(model.history_) == model.n_iter_ < 1000


@pytest.mark.slow_after_first
@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared_epsilon_insensitive"])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_regression_in_any_units(loss, scale):
    rows, targets = line()
    options, targets = dict(loss=loss, epsilon=0.1 * scale), scale * targets
    model, exact = (kind(**options).fit(rows, targets) for kind in (PrimalSVR, LinearSVR))
    assert excess(model, exact, rows, targets, 1, 1 + ("squared" in loss), 0.1 * scale) < 0.005


def test_each_class_is_trained_against_the_rest():
    rows, species = load_iris(return_X_y=True)
    model = PrimalSVC(loss="squared_hinge").fit(rows, species)
    exact = LinearSVC().fit(rows, species)
    assert_allclose(model.decision_function(rows), exact.decision_function(rows), atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "error"),
    [
        (dict(n_components=60), 0.1),
        (dict(n_components=60, kernel=RBF(1.0) + 1e-3 * Linear()), 0.1),
        (dict(n_components=2000, feature_map="fourier"), 0.3),
    ],
    ids=["nystroem", "kernel object", "fourier"],
)
def test_a_feature_map_approaches_the_kernel_machine(options, error):
    rows, labels = make_moons(400, noise=0.25, random_state=0)
    model = PrimalSVC(**dict(kernel="rbf", gamma=1.0) | options).fit(rows + 100, labels)
    exact = svm.SVC(gamma=1.0).fit(rows, labels).decision_function(rows)
    assert np.std(model.decision_function(rows + 100) - exact) < error / 3
    assert not hasattr(model, "coef_")


def test_tol_and_max_iter_decide_when_it_stops():
    epochs = [PrimalSVC(tol=tol).fit(LONG_X, LONG_Y).n_iter_ for tol in (1e-2, 1e-6)]
    assert epochs[0] < epochs[1]
    assert PrimalSVC(tol=None, max_iter=7).fit(X, y).n_iter_ == 7
    with pytest.warns(ConvergenceWarning, match="max_iter=7 .* raise max_iter"):
        assert PrimalSVC(max_iter=7).fit(X, y).n_iter_ == 7


@pytest.mark.slow
@pytest.mark.parametrize("size", [50, 2000])
def test_one_pass_over_a_stream_approaches_the_fit_on_all_of_it(size):
    exact = LinearSVC(loss="hinge", C=1e-3).fit(LONG_X, LONG_Y)
    model = streamed(PrimalSVC(C=1e-3), LONG_X, LONG_Y, size)
    assert excess(model, exact, LONG_X, LONG_Y, 1e-3) < 0.01
    assert len(model.history_) == 20_000 // size


def test_n_samples_keeps_C_fixed_over_several_passes():
    rows, labels = np.tile(LONG_X[:2000], (10, 1)), np.tile(LONG_Y[:2000], 10)
    for n_samples, C in (2000, 1e-3), (None, 1e-2):
        model = streamed(PrimalSVC(C=1e-3, n_samples=n_samples), rows, labels, 2000)
        exact = LinearSVC(loss="hinge", C=C).fit(rows[:2000], labels[:2000])
        assert excess(model, exact, rows[:2000], labels[:2000], C) < 0.005


def test_partial_fit_keeps_the_optimisers_state_even_through_a_pickle():
    options = dict(optimizer=optax.adam(0.05), n_samples=60)
    whole, parts = PrimalSVC(**options, tol=None, max_iter=3).fit(X, y), PrimalSVC(**options)
    for _ in range(3):
        parts = pickle.loads(pickle.dumps(parts.partial_fit(X, y, [0, 1])))
        with pytest.raises(ValueError, match="pickling left out"):
            parts.partial_fit(X, y)
        parts.set_params(**options)
    assert_allclose(parts.history_, whole.history_)
    assert parts.steps_ == whole.steps_ == 12


@pytest.mark.slow
def test_an_optax_object_reaches_the_workers_of_cross_validation():
    model = PrimalSVC(optimizer=optax.adam(0.1), tol=None, max_iter=5)
    scores = [cross_val_score(model, X, y, cv=2, n_jobs=n, error_score="raise") for n in (1, 2)]
    assert_allclose(*scores)


def test_only_the_same_python_and_optax_load_an_unfitted_pickles_optimiser(monkeypatch):
    model = PrimalSVC(optimizer=optax.adam(0.05), tol=None, max_iter=3)
    stored = pickle.dumps(model)
    assert_allclose(pickle.loads(stored).fit(X, y).history_, model.fit(X, y).history_)
    monkeypatch.setattr("jaxsvm.estimators.optimizers._VERSIONS", ((3, 99), optax.__version__))
    with pytest.raises(ValueError, match="pickling left out"):
        pickle.loads(stored).fit(X, y)


def test_a_stream_of_single_rows_and_classes_that_come_late():
    model, classes = PrimalSVC(), np.arange(60) % 3
    rows = X - y[:, None] + 6 * np.eye(3)[classes]
    model.partial_fit(rows[1:2], [1], classes=[2, 1, 0])
    assert (model.predict(100 * rows) == 1).all()
    for row, label in zip(rows, classes, strict=True):
        model.partial_fit([row], [label])
    assert model.score(rows, classes) == 1


def test_a_stream_holds_no_rows():
    model = streamed(PrimalSVC(), LONG_X, LONG_Y, 2000)
    tracemalloc.start()
    for _ in range(5):
        streamed(model, LONG_X.copy(), LONG_Y, 2000)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < LONG_X.nbytes


@pytest.mark.parametrize("kind", [PrimalSVC, PrimalSVR])
def test_an_empty_batch_changes_nothing(kind):
    model = kind().fit(X, y)
    before = pickle.dumps(model)
    assert pickle.dumps(model.partial_fit(X, y, sample_weight=np.zeros(60))) == before


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (dict(X=np.where(X > 2, np.nan, X)), "NaN"),
        (dict(X=X[:, :2]), "2 features"),
        (dict(X=1e200 * X), "overflow"),
        (dict(X=1e12 * X), "diverged at step"),
        (dict(y=y + 1), "not in classes"),
        (dict(classes=[0, 1, 2]), "differs"),
        (dict(sample_weight=-np.ones(60)), "negative"),
    ],
)
def test_a_bad_batch_is_refused_and_leaves_the_model_as_it_was(batch, cause):
    model, twin = (PrimalSVC().partial_fit(X, y, [0, 1]) for _ in range(2))
    with pytest.raises(ValueError, match=cause):
        model.partial_fit(**dict(X=X, y=y) | batch)
    assert_array_equal(model.partial_fit(X, y).coef_, twin.partial_fit(X, y).coef_)


def test_a_bad_first_batch_leaves_no_trace():
    for options, batch, cause in [
        ({}, {}, "classes must be passed"),
        ({}, dict(classes=[1]), "1 class"),
        ({}, dict(classes=[0, 1], sample_weight=np.zeros(60)), "zero"),
        (dict(class_weight="balanced"), dict(classes=[0, 1]), "pass a dict"),
    ]:
        model = PrimalSVC(**options)
        with pytest.raises(ValueError, match=cause):
            model.partial_fit(X, y, **batch)
        assert vars(model) == vars(clone(model))


@pytest.mark.parametrize(
    "model",
    [
        PrimalSVC(loss="squared_hinge", optimizer=optax.sgd(0.1)),
        PrimalSVR(optimizer=optax.sgd(1e300), batch_size=60, max_iter=1),
    ],
)
def test_a_diverging_optimiser_names_the_step_and_advises_scaling(model):
    with pytest.raises(ValueError, match=r"diverged at step \d\b.*scaling"):
        model.fit(1000 * X, y)
    assert not hasattr(model, "coef_")


@pytest.mark.parametrize("optimizer", ["sgd", "rmsprop", optax.nadam, lambda: optax.adam(0.01)])
def test_an_optimiser_by_name_or_by_factory(optimizer):
    model = PrimalSVC(optimizer=optimizer, tol=None, max_iter=200).fit(X, y)
    assert excess(model, LinearSVC(loss="hinge").fit(X, y), X, y) < 0.005


@pytest.mark.parametrize("options", [{}, dict(kernel="rbf"), dict(optimizer="sgd")], ids=str)
def test_it_compiles_once(options):
    model = PrimalSVC(tol=None, max_iter=2, **options)
    model.fit(X, y).partial_fit(X, y).predict(X)
    with compilations() as compiled:
        for n, C in (50, 0.1), (55, np.float32(3)), (59, 100):
            clone(model).set_params(C=C, gamma=C).fit(X[:n], y[:n]).partial_fit(X, y).predict(X[:n])
    assert not compiled


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(kernel="precomputed"), "batch by batch"),
        (dict(kernel="poly", feature_map="fourier"), "need an RBF kernel"),
        (dict(kernel="poly", degree=1000, gamma=10), "NaN or infinity"),
        (dict(kernel="rbf", n_components=10**9, feature_map="fourier"), "limit"),
        (dict(feature_map="sketch"), "feature_map"),
        (dict(optimizer="adman"), "optimizer must be"),
        (dict(batch_size=0), "batch_size"),
    ],
)
def test_bad_settings_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        PrimalSVC(**options).fit(X, y)


def test_a_nearly_hard_margin_is_reached_or_warned_of():
    rows, species = (part[:100] for part in load_iris(return_X_y=True))
    with pytest.warns(ConvergenceWarning, match="LinearSVC"):
        PrimalSVC(C=1e4, max_iter=1000).fit(rows, species)


@pytest.mark.slow
@pytest.mark.parametrize("C", [1e4, 1e6], ids=["out of epochs", "stalled"])
def test_by_default_the_exact_solver_finishes_what_descent_cannot(C):
    rows, species = (part[:100] for part in load_iris(return_X_y=True))
    peer = svm.SVC(kernel="linear", C=C, tol=1e-8).fit(rows, species)
    assert_allclose(PrimalSVC(C=C).fit(rows, species).coef_, peer.coef_, atol=0.01)


def test_an_optimiser_that_carries_a_random_key():
    model = PrimalSVC(optimizer=optax.noisy_sgd(0.1, 1e-6, key=0), tol=None, max_iter=20).fit(X, y)
    assert model.partial_fit(X, y).score(X, y) > 0.7


def test_an_indefinite_kernel_warns():
    with pytest.warns(PositiveSpectrumWarning, match="not positive semi-definite"):
        PrimalSVC(kernel="sigmoid", gamma=0.05, tol=None, max_iter=2).fit(X + 3, y)


def test_features_that_are_mapped_once_or_left_out_change_nothing(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(600, 2))
    model = PrimalSVC(kernel="rbf", n_components=256, tol=None, max_iter=60)
    short = clone(model).fit(rows, labels := rows.prod(1) > 0)
    monkeypatch.setattr("jaxsvm.sgd.stream.MAPPED", 0)
    streamed = clone(model).fit(rows, labels)
    monkeypatch.setattr("jaxsvm.estimators.training._NEGLIGIBLE", 0)
    whole = model.fit(rows, labels)
    assert (short._map.size, whole._map.size) == (64, 256)
    assert_allclose(short.history_[-1], streamed.history_[-1], rtol=1e-4)
    assert_allclose(short.history_[-1], whole.history_[-1], rtol=0.01)


@pytest.mark.parametrize("n", [512, 2000])
def test_a_stream_estimates_its_objective_without_mapping_all_rows_again(n, monkeypatch):
    rows, counts, scores = np.random.default_rng(0).normal(size=(n, 3)), [], stream.scores
    monkeypatch.setattr(stream, "scores", lambda *a: counts.append(len(a[2])) or scores(*a))
    signs = np.sign(rows[:, 0])
    weights = np.where(np.arange(n) < 3, n, 1)
    model = PrimalSVC(kernel="rbf", n_components=32).partial_fit(rows, signs, [-1, 1], weights)
    assert counts == [512]
    losses = np.maximum(1 - signs * model.decision_function(rows), 0) @ weights
    expected = losses + np.square(model._state.weights.coef).sum() / 2
    assert model.history_[-1] == pytest.approx(expected, rel=0.15 if n > 512 else 1e-9)
