"""`GradientSearchCV` on each estimator, kernel, score and kind of input."""

import subprocess
import sys
from copy import deepcopy
from functools import partial
from unittest.mock import Mock

import costly_kernel
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.base import clone, is_classifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.metrics import get_scorer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from jaxsvm import (
    SVC,
    SVDD,
    SVR,
    GradientSearchCV,
    LinearSVC,
    LinearSVR,
    NuSVC,
    NuSVR,
    OneClassSVM,
    fit_svc,
    kernels,
    tuning,
)
from jaxsvm.estimators import inputs
from jaxsvm.estimators.search import strategy, tunable
from jaxsvm.estimators.search.strategy import Strategy
from jaxsvm.gram import gradients
from jaxsvm.tuning import adjoint

from reference import blobs, compilations, differences

X, y = blobs()
THREE, TARGET = np.array(["a", "b", "c"])[np.digitize(X[:, 0], [0, 1])], np.sin(2 * X[:, 0]) + y
SUM_PATHS = "left__weight", "left__kernel__gamma", "right__width", "right__stretch"
EACH = ["nu", "gamma", "class_weight"]
POWERED = kernels.PoweredExponential(np.array([0.5, 1]), 1.2, np.array([[1, 0], [0.5, 1], [0, 1]]))
HASHED = sparse.csr_array(X * (abs(X) > 0.5))
HASHED = sparse.csr_array((HASHED.data, HASHED.indices * 10**8, HASHED.indptr), (60, 10**9))
FOLDS = KFold(3, shuffle=True, random_state=0)


class Cauchy(kernels.Kernel):
    columns: np.ndarray
    width: float = kernels.positive(1.0)
    stretch: float = 0.5

    def pair(self, a, b):
        return 1 / (1 + jnp.sum((a - b)[self.columns] ** 2) / self.width) + self.stretch**2 * a @ b


CAUCHY = Cauchy(np.array([2, 0]))


def check_gradient(strategy, *starts):
    trials, x = strategy._trials, strategy._space.point({}) + 0.1
    x = x.clip(strategy._space.limits[0] + 0.1, strategy._space.limits[1] - 0.1)
    gradient = trials.gradient(trials.run(x, None, False))
    expected = differences(lambda at: trials.run(at, None, False).loss, x)
    assert_allclose(gradient, expected, rtol=1e-4, atol=1e-8)
    assert abs(gradient).max() > 1e-4


def search_of(estimator, **options):
    return GradientSearchCV(estimator, **dict(cv=FOLDS) | options)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("estimator", "targets", "options", "names"),
    [
        (SVC(), y, dict(ard=True, scoring="roc_auc"), ["C", "gamma"]),
        (SVC(), THREE, dict(params=["gamma", "class_weight"]), ["gamma", "class_weight"]),
        (NuSVC(), y, dict(scoring="f1"), ["nu", "gamma"]),
        (SVR(), TARGET, {}, ["C", "epsilon", "gamma"]),
        (NuSVR(), TARGET, dict(scoring="neg_mean_absolute_error"), ["C", "nu", "gamma"]),
        (
            SVC(kernel=2.0 * kernels.RBF(0.5) + CAUCHY),
            y,
            dict(scoring=lambda f, y: jnp.exp(-y * f)),
            ["C", *(f"kernel__{path}" for path in SUM_PATHS)],
        ),
        (LinearSVC(), THREE, dict(params=["C", "class_weight"]), ["C", "class_weight"]),
        (LinearSVC(loss="hinge"), y, dict(params=["C", "class_weight"]), ["C", "class_weight"]),
        (
            LinearSVC(multi_class="crammer_singer"),
            THREE,
            dict(scoring="f1_macro"),
            ["C", "class_weight"],
        ),
        (LinearSVC("l1"), THREE, dict(params=["C", "class_weight"]), ["C", "class_weight"]),
        (NuSVC(), THREE, dict(params=EACH), EACH),
        (NuSVC(), y, dict(params=EACH), EACH),
        (OneClassSVM(), y, {}, ["nu", "gamma"]),
        (
            SVDD(kernel="poly", coef0=1),
            y,
            dict(scoring=lambda f, y: jnp.tanh(y * f)),
            ["nu", "gamma", "coef0"],
        ),
        (
            SVC(kernel=POWERED),
            y,
            {},
            ["C", *(f"kernel__{k}" for k in ("gamma", "power", "projection"))],
        ),
        (
            SVR(kernel=kernels.Matern() * kernels.Laplacian()),
            TARGET,
            dict(ard=True),
            ["C", "epsilon", "kernel__left__gamma", "kernel__right__gamma"],
        ),
        (SVDD(kernel=CAUCHY), y, {}, ["nu", "kernel__width", "kernel__stretch"]),
        (SVC(kernel=CAUCHY, cache_size=0.1), y, {}, ["C", "kernel__width", "kernel__stretch"]),
        (SVC(kernel="linear"), THREE, {}, ["C"]),
        (SVC(), y, dict(bounds={"C": (1e-4, 1e-2)}), ["C", "gamma"]),
        (LinearSVC(multi_class="crammer_singer", fit_intercept=False), y, {}, ["C"]),
        (LinearSVR(), TARGET, {}, ["C", "epsilon"]),
        (LinearSVR(loss="squared_epsilon_insensitive"), TARGET, {}, ["C", "epsilon"]),
    ],
)
def test_each_parameters_gradient_matches_differences(
    estimator, targets, options, names, monkeypatch
):
    monkeypatch.setattr(Strategy, "run", check_gradient)
    search = search_of(clone(estimator).set_params(tol=1e-11), refit=False, **options)
    assert list(search.fit(X, targets, sample_weight=1 + X[:, 1] ** 2).best_params_) == names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "rows"),
    [
        (make_pipeline(StandardScaler(), SVC(kernel=CAUCHY, tol=1e-11)), X),
        (SVC(kernel=2.0 * kernels.Precomputed(), tol=1e-11), rbf_kernel(X)),
        (SVC(kernel=kernels.Subsequence(2, 0.5), tol=1e-11), [f"{a:.3f}{b:.0f}" for a, b, _ in X]),
        (SVC(kernel=kernels.Matern() + kernels.Polynomial(2, coef0=1.0), tol=1e-11), HASHED),
    ],
    ids=["a matrix for each fold", "precomputed", "text", "a billion columns"],
)
def test_the_gradient_on_other_forms_of_rows(estimator, rows, monkeypatch):
    monkeypatch.setattr(Strategy, "run", check_gradient)
    assert len(search_of(estimator, refit=False).fit(rows, y).best_params_) > 1


def test_a_linear_machines_gradient_passes_over_empty_columns(monkeypatch):
    monkeypatch.setattr(Strategy, "run", check_gradient)
    rows = sparse.csr_array((HASHED.data, HASHED.indices // 10**7, HASHED.indptr), (60, 30))
    assert list(search_of(LinearSVC(tol=1e-11), refit=False).fit(rows, THREE).best_params_) == ["C"]


def test_a_stored_kernel_gives_the_search_of_one_that_each_fold_computes():
    def accuracy(estimator, rows, labels):
        assert estimator.support_vectors_.shape[1] == rows.shape[1] == 3
        return estimator.score(rows, labels)

    search = search_of(
        SVC(kernel=CAUCHY, tol=1e-9), params=["C", "kernel__width"], max_evaluations=4
    )
    found = (clone(search).set_params(scoring=own).fit(X, y) for own in (None, accuracy))
    assert_allclose(*(pd.DataFrame(one.history_).astype(float) for one in found), rtol=1e-5)


@pytest.mark.slow
def test_the_gradient_of_many_uneven_classes(monkeypatch):
    """Their pairs have two padded lengths, and the shorter ones fill more than one batch."""
    labels = np.repeat(np.arange(13), [400, *12 * [6]])
    rows = np.random.default_rng(0).normal(size=(472, 3)) + np.sin(labels[:, None] * [1, 2, 3])
    monkeypatch.setattr(Strategy, "run", check_gradient)
    search = search_of(SVC(tol=1e-10), cv=3, params=["C", "gamma", "class_weight"], refit=False)
    assert search.fit(rows, labels).n_evaluations_ > 15


@pytest.mark.parametrize(
    ("width", "gamma", "params", "stored"),
    [
        (232, "scale", None, False),
        (233, "scale", None, True),
        (233, "scale", ["C"], False),
        (233, 0.003, ["C"], True),
        (233, 1e-7, ["C"], False),
    ],
)
def test_the_folds_share_the_matrix_of_wide_rows(width, gamma, params, stored, monkeypatch):
    rows = blobs(60, width, distance=0.15)[0] * np.linspace(1, 2, 60)[:, None]
    monkeypatch.setattr(tunable, "gram_matrix", matrices := Mock(wraps=tunable.gram_matrix))
    options = dict(params=params, scoring="neg_mean_squared_error", max_evaluations=4)
    search = search_of(SVR(gamma=gamma, tol=1e-8), **options).fit(rows, y)
    assert matrices.called == stored
    for row in search.history_:
        peer = SVR(gamma=gamma, tol=1e-8)  # LIBSVM's float32 cache would spoil a flat K.
        peer.set_params(**{name: row[name] for name in search.best_params_})
        expected = cross_val_score(peer, rows, y, cv=FOLDS, scoring=options["scoring"])
        assert row["score"] == pytest.approx(expected.mean(), rel=1e-4)


def test_a_search_without_room_evaluates_its_one_point_at_once(monkeypatch):
    monkeypatch.setattr(strategy, "_learned_start", Mock(side_effect=AssertionError))
    search = search_of(SVC(), params=["C", "gamma"], bounds=dict(C=(2, 2), gamma=(0.5, 0.5)))
    expected = cross_val_score(svm.SVC(C=2, gamma=0.5), X, y, cv=FOLDS).mean()
    assert search.fit(X, y).best_score_ == pytest.approx(expected)


def test_a_costly_kernel_is_computed_about_once_for_each_evaluation_and_gradient():
    series = np.random.default_rng(0).normal(size=(67, 3)).cumsum(1)
    search, matrices = costly_kernel.counted_search(series, series[:, 0] * series[:, 2] > 0.5)
    assert search.n_evaluations_ == 8 and search.best_score_ > 0.75
    assert 8 < matrices < 40


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("estimator", "targets"),
    [(SVR(), TARGET), (SVC(kernel=CAUCHY), y), (NuSVC(), THREE), (LinearSVC(), y)],
    ids=["regression", "a user's kernel", "three classes", "linear"],
)
def test_a_second_search_on_other_rows_compiles_nothing(estimator, targets):
    search = search_of(estimator, max_evaluations=4).fit(X, targets)
    with compilations() as compiled:
        search.fit(2 * X[::-1], targets[::-1])
    assert not compiled and not search.history_[-1]["start"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("kind", "targets", "scoring"),
    [
        *((SVC, y + 1, name) for name in ("f1", "roc_auc", "average_precision")),
        *((SVC, THREE, name) for name in (None, "balanced_accuracy", "f1_macro", "f1_weighted")),
        (NuSVC, y, "accuracy"),
        *((SVR, TARGET, f"neg_{name}_error") for name in ("mean_squared", "root_mean_squared")),
        (SVR, TARGET, "neg_mean_absolute_error"),
        (NuSVR, TARGET, None),
    ],
)
def test_scores_are_scikit_learns_at_the_same_parameters(kind, targets, scoring):
    search = search_of(kind(tol=1e-7), scoring=scoring, max_evaluations=6).fit(X, targets)
    peer = getattr(svm, kind.__name__)(tol=1e-7, **search.best_params_)
    peer = peer.set_params(break_ties=True) if is_classifier(peer) else peer
    expected = cross_val_score(peer, X, targets, cv=FOLDS, scoring=scoring).mean()
    assert_allclose(search.best_score_, expected, rtol=1e-4)
    scorer = get_scorer(scoring or ("accuracy" if is_classifier(peer) else "r2"))
    assert_allclose(search.score(X, targets), scorer(peer.fit(X, targets), X, targets), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "targets", "factors"),
    [
        (SVC(), y, (1e3, 1)),
        (SVC(kernel=kernels.RBF()), y, (1e-3, 1)),
        (SVR(tol=1e-6), TARGET, (1e-3, 1e3)),
        (LinearSVR(), TARGET, (1e3, 1e3)),
    ],
)
def test_the_units_of_x_and_y_do_not_matter(estimator, targets, factors):
    plain = search_of(estimator).fit(X, targets)
    scaled = search_of(estimator).fit(factors[0] * X, factors[1] * targets)
    assert_allclose(scaled.best_score_, plain.best_score_, atol=0.005)


@pytest.mark.slow
def test_a_precomputed_or_called_kernel_has_only_c_to_tune():
    named = search_of(SVC(gamma=0.5, tol=1e-9), params=["C"], max_evaluations=4).fit(X, y)
    for kernel, rows in ("precomputed", rbf_kernel(X, gamma=0.5)), (kernels.RBF(0.5).__call__, X):
        search = search_of(SVC(kernel=kernel, tol=1e-9), max_evaluations=4).fit(rows, y)
        assert search.best_params_ == pytest.approx(named.best_params_, rel=1e-4)


def test_earlier_steps_are_fitted_in_each_fold_and_ard_follows_their_columns():
    rows = pd.DataFrame(np.c_[np.random.default_rng(1).normal(size=(60, 9)), X[:, 0]])
    rows = rows.add_prefix("x")
    pipeline = make_pipeline(
        FunctionTransformer(), StandardScaler(), SelectKBest(k=3), SVC(tol=1e-8)
    )
    search = search_of(pipeline, ard=True, max_evaluations=8).fit(rows, y)
    whole = search.best_estimator_[2].get_support(indices=True)
    last, scores, chosen = search.cv_results_["params"][-1], [], set()
    assert np.ptp(last["svc__gamma"]) > 0
    for train, test in FOLDS.split(rows):
        steps = clone(pipeline)[:-1].fit(rows.iloc[train], y[train])
        own, gammas = steps[2].get_support(indices=True), last["svc__gamma"]
        by_column = dict(zip(whole, gammas, strict=True))
        roots = np.sqrt([by_column.get(j, np.exp(np.log(gammas).mean())) for j in own])
        A, B = (roots * steps.transform(rows.iloc[part]) for part in (train, test))
        scores.append(
            svm.SVC(C=last["svc__C"], gamma=1, tol=1e-8).fit(A, y[train]).score(B, y[test])
        )
        chosen.add(tuple(own))
    assert len(chosen) > 1
    assert_allclose(search.history_[-1]["score"], np.mean(scores))
    rebuilt = clone(pipeline).set_params(**search.best_params_).fit(rows, y)
    assert_array_equal(search.decision_function(rows), rebuilt.decision_function(rows))


def test_ard_refuses_columns_that_it_cannot_match():
    pipeline = make_pipeline(SelectKBest(k=2), FunctionTransformer(np.tanh), SVC())
    with pytest.raises(ValueError, match="needs the columns' names"):
        search_of(pipeline, ard=True).fit(X, y)
    with pytest.raises(ValueError, match="ard=True needs the gamma"):
        search_of(LinearSVC(), ard=True).fit(X, y)


def test_a_fold_may_lack_a_class():
    labels = np.where(np.arange(60) == 0, 2, y)
    search = search_of(SVC(class_weight={2: 3}), max_evaluations=4).fit(X, labels)
    assert search.classes_.tolist() == [0, 1, 2] and search.best_score_ > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("last", [SVC(), LinearSVC()], ids=repr)
def test_a_tuned_text_pipeline_predicts_the_same_in_a_new_process(last, tmp_path):
    random = np.random.default_rng(0)
    texts = [
        " ".join([*(f"w{k}" for k in random.integers(10**6, size=40)), f"é{label}", f"é{label}"])
        for label in y
    ]
    pipeline = make_pipeline(TfidfVectorizer(), last)
    untouched = deepcopy(pipeline)
    search = search_of(pipeline, max_evaluations=6).fit(texts, y)
    assert search.best_score_ > 0.9 and joblib.hash(pipeline) == joblib.hash(untouched)
    joblib.dump((search, texts, search.decision_function(texts)), tmp_path / "search")
    script = (
        "import sys, joblib; search, texts, f = joblib.load(sys.argv[1]); "
        "assert (search.decision_function(texts) == f).all()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "search"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SVR, NuSVR])
def test_tiny_and_constant_targets(kind):
    search = search_of(kind(), max_evaluations=4)
    scores = [search.fit(X, unit * TARGET).score(X, unit * TARGET) for unit in (1, 1e-5)]
    assert scores[0] > 0.8 and abs(scores[1] - scores[0]) < 0.005
    assert_allclose(search.fit(X, 0 * TARGET + 2).predict(X), 2)


def test_a_numpy_loss_and_bounds_of_another_length_are_explained():
    with pytest.raises(ValueError, match="NumPy code has no gradient"):
        search_of(SVC(), scoring=lambda f, y: np.square(np.asarray(f) - y)).fit(X, y)
    with pytest.raises(ValueError, match="bounds for gamma must have 1"):
        search_of(SVC(), bounds={"gamma": ([1, 1], [2, 2])}).fit(X, y)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_tiles_and_a_system_too_large_to_factor_give_the_same_gradient(form, monkeypatch):
    monkeypatch.setattr(inputs, "dense_if_narrow", lambda rows: rows)
    model = NuSVR(gamma=np.array([0.3, 0.5, 1]), C=10, tol=1e-9)
    fit = tunable.fit(model, tunable.Data(form(X[:40]), TARGET[:40], np.ones(40)))

    def gradient():
        by_name, by_gram = fit.gradient(X[40:], TARGET[40:])
        return by_name["weights"], fit.in_kernel(X[40:], by_gram)["gamma"]

    expected = gradient()
    monkeypatch.setattr(adjoint, "_FACTORED", 0)
    monkeypatch.setattr(adjoint, "_RESIDUAL", 1e-9)
    monkeypatch.setattr(gradients, "_TILE", 7)
    by_weights, by_gamma = gradient()
    assert_allclose(by_weights, expected[0], atol=1e-5)
    assert_allclose(by_gamma, expected[1], rtol=1e-4)

    def loss(gamma):
        other = NuSVR(gamma=gamma, C=10, tol=1e-11).fit(X[:40], TARGET[:40])
        return other.predict(X[40:]) @ TARGET[40:]

    assert_allclose(by_gamma, differences(loss, model.gamma), rtol=1e-4)


@pytest.mark.slow
def test_the_search_descends_the_objective_of_cv_loss(x64, monkeypatch):
    def loss(logs):
        C, gamma = jnp.exp(logs)
        fit = partial(fit_svc, kernels.RBF(gamma), C=C, tol=1e-10)
        return tuning.cv_loss(fit, X, y, cv=list(FOLDS.split(X)))

    def check(strategy, *starts):
        trial = strategy._trials.run(np.array([1.0, -1.0]), None, False)
        value, gradient = jax.value_and_grad(loss)(trial.x)
        assert_allclose([trial.loss, *strategy._trials.gradient(trial)], [value, *gradient], 1e-6)

    monkeypatch.setattr(Strategy, "run", check)
    assert search_of(SVC(tol=1e-10)).fit(X, y).n_evaluations_ == 1
