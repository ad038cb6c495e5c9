import time
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from sklearn import svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import SVC, GradientSearchCV, NuSVC
from jaxsvm.dual.host import HostDriver
from jaxsvm.dual.layout import ONE_DEVICE
from jaxsvm.machines import calibration
from jaxsvm.machines.calibration import Calibration, held_out_values
from jaxsvm.runtime.settings import enable_x64

from reference import blobs

X, y = blobs()


@pytest.mark.parametrize("kind", [SVC, NuSVC])
@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        (np.c_[[0, 1, 2, 3]], [0, 0, 1, 1]),
        (np.c_[[0, 1, 2]], [0, 0, 1]),
        (X, np.arange(60) < 6),
        (X, np.arange(60) // 2 % 2),
    ],
    ids=["four rows", "a lone row", "one in ten", "noise"],
)
def test_the_probability_rises_with_f_and_all_outputs_agree(kind, rows, labels):
    model = kind(probability=True, **dict(nu=0.2) if kind is NuSVC else {}).fit(rows, labels)
    raw, chances = kind(**model.get_params() | dict(probability=False)), model.predict_proba(rows)
    f = raw.fit(rows, labels).decision_function(rows)
    with enable_x64(True):
        assert_allclose(model.machine_.decision_function(rows), f, atol=1e-8)
    slope, shift = np.polyfit(f, logit(chances[:, 1]), 1)
    assert slope > 0
    assert_allclose(chances[:, 1], expit(slope * f + shift))
    assert_allclose(model.decision_function(rows), logit(chances[:, 1]), atol=1e-9)
    assert_array_equal(model.predict(rows), model.classes_[chances.argmax(1)])


def test_with_more_classes_all_outputs_agree_on_tied_votes_too():
    model = SVC(probability=True).fit(X, np.arange(60) % 4)
    chances = model.predict_proba(X)
    assert_allclose(chances.sum(1), 1)
    assert_allclose(model.decision_function(X), np.log(chances))
    assert_array_equal(model.predict(X), chances.argmax(1))
    assert_array_equal(SVC(probability=True).fit(X, np.arange(60) % 4).predict_proba(X), chances)


def test_coupling_recovers_the_probabilities_behind_consistent_pairs():
    chances = np.random.default_rng(0).dirichlet(np.ones(5), 20)
    first, second = np.triu_indices(5, 1)
    odds = np.log(chances[:, first] / chances[:, second])
    assert_allclose(
        np.exp(Calibration(np.ones(10), np.zeros(10), 1).log_probabilities(odds)), chances
    )


def test_two_gaussians_get_the_odds_of_logistic_regression():
    rows, labels = blobs(1000, 1)
    model = SVC(kernel="linear", probability=True).fit(rows, labels)
    assert_allclose(
        model.predict_proba(rows),
        LogisticRegression(solver="newton-cholesky").fit(rows, labels).predict_proba(rows),
        atol=0.01,
    )


@pytest.mark.parametrize("C", [1e-4, 1e-3])
def test_a_small_c_does_not_make_the_probabilities_too_sure(C):
    """Nearly every row is then at its bound, and f grows with the number of rows."""
    labels = np.arange(600) % 4 == 0
    rows = np.random.default_rng(0).normal(size=(600, 1)) + 1.5 * labels[:, None]
    ours = SVC(kernel="linear", C=C, probability=True, tol=1e-8).fit(rows, labels)
    peer = LogisticRegression(solver="newton-cholesky").fit(rows, labels)
    assert_allclose(ours.predict_proba(rows), peer.predict_proba(rows), atol=0.02)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_narrow_kernel_does_not_make_them_too_sure(classes):
    """New rows then have nearly the intercept for their value, and that differs in the folds."""
    random = np.random.default_rng(0)
    labels = (classes * random.random(1200) ** 3).astype(int)
    rows = random.normal(size=(1200, 100)) + 0.3 * random.normal(size=(classes, 100))[labels]
    model = SVC(gamma=0.05, probability=True).fit(rows[:200], labels[:200])
    prior = np.tile(np.bincount(labels[:200]) / 200, (1000, 1))
    found, blind = (log_loss(labels[200:], p) for p in (model.predict_proba(rows[200:]), prior))
    assert found < blind


def test_the_held_out_log_loss_is_no_worse_than_scikit_learns():
    rows, digits = load_digits(return_X_y=True)
    models = SVC(probability=True), CalibratedClassifierCV(svm.SVC(), ensemble=False)
    chances = [model.fit(rows[:300], digits[:300]).predict_proba(rows[300:]) for model in models]
    assert log_loss(digits[300:], chances[0]) <= log_loss(digits[300:], chances[1])


def test_probabilities_must_be_asked_for_before_the_fit():
    model = SVC().fit(X, y)
    assert not hasattr(model, "predict_proba")
    with pytest.raises(NotFittedError, match="probability=False"):
        model.set_params(probability=True).predict_proba(X)


def test_a_search_passes_on_its_estimators_probabilities():
    assert not hasattr(GradientSearchCV(SVC()), "predict_proba")
    search = GradientSearchCV(SVC(probability=True), max_evaluations=2).fit(X, y)
    assert_array_equal(search.predict_proba(X), search.best_estimator_.predict_proba(X))


def test_weights_that_add_up_to_one_give_the_same_probabilities():
    scaled = SVC(C=60, probability=True, tol=1e-9).fit(X, y, np.full(60, 1 / 60))
    plain = SVC(probability=True, tol=1e-9).fit(X, y)
    assert_allclose(scaled.predict_proba(X), plain.predict_proba(X), atol=1e-6)


def test_folds_that_run_out_of_time_warn():
    model = SVC(warm_start=True).fit(X, y).set_params(probability=True, max_time=1e-9)
    with pytest.warns(ConvergenceWarning, match="calibrates.*max_time"):
        model.fit(X, y)


def test_no_fold_is_begun_after_the_deadline(monkeypatch):
    solved, solve = [], HostDriver.solve
    monkeypatch.setattr(time, "monotonic", lambda: 0 if len(solved) < 2 else 100)
    monkeypatch.setattr(HostDriver, "solve", lambda *given: solved.append(1) or solve(*given))
    with pytest.warns(ConvergenceWarning, match="calibrates.*max_time"):
        SVC(probability=True, max_time=10).fit(*blobs(2100))
    assert len(solved) == 2


@pytest.mark.parametrize(("width", "k"), [(20, 2), (2, 2), (20, 3)])
def test_without_time_for_the_folds_probabilities_are_not_too_sure(width, k):
    random = np.random.default_rng(0)
    rows = random.normal(size=(3000, width))
    labels = np.digitize(rows[:, 0] + random.normal(size=3000), [-0.5, 0.5][3 - k :])
    model = SVC(C=10, warm_start=True, probability=True).fit(rows[:1000], labels[:1000])
    usual = log_loss(labels[1000:], model.predict_proba(rows[1000:]))
    with pytest.warns(ConvergenceWarning):
        model.set_params(max_time=1e-9).fit(rows[:1000], labels[:1000])
    assert log_loss(labels[1000:], model.predict_proba(rows[1000:])) < usual + 0.1


def test_scikit_learns_own_defaults_are_accepted():
    assert not hasattr(SVC(**svm.SVC().get_params()).fit(X, y), "predict_proba")


@pytest.mark.parametrize("kernel", ["rbf", "linear", "precomputed"])
@pytest.mark.parametrize("k", [2, 3, 9])
def test_held_out_values_are_each_folds_own_at_the_level_of_the_whole(kernel, k):
    # Rows around 0 keep 0 as their origin, which the machines of the folds must share.
    rows = rbf_kernel(X) if kernel == "precomputed" else X - np.median(X, 0)
    codes = np.arange(60) % k
    folds = np.r_[-1, np.arange(59) // 30]
    model = SVC(kernel=kernel, gamma=0.5, decision_function_shape="ovo")
    fits = [clone(model).fit(rows, codes, (folds >= 0) & (folds != fold)) for fold in range(3)]
    values = np.array([fit.decision_function(rows).reshape(60, -1) for fit in fits])
    in_pair = np.transpose([np.isin(codes, pair) for pair in combinations(range(k), 2)])
    levels = values.mean(1, keepdims=True, where=in_pair & (folds >= 0)[:, None])
    expected = (values - levels + levels[-1])[folds, np.arange(60)]
    tiles = held_out_values(dict(enumerate(fit._machine for fit in fits)), folds, codes, ONE_DEVICE)
    index, found = map(np.concatenate, zip(*tiles, strict=True))
    assert_array_equal(index, np.arange(1, 60))
    assert_allclose(found.reshape(59, -1), expected[1:], atol=1e-9)


def test_many_values_are_calibrated_in_tiles_and_sharpened_on_a_sample(monkeypatch):
    rows, labels = load_digits(return_X_y=True)
    whole = SVC(probability=True).fit(rows[:900], labels[:900])._calibration
    monkeypatch.setattr(calibration, "_VALUES", 45 * 50)
    tiled = SVC(probability=True).fit(rows[:900], labels[:900])._calibration
    assert_allclose(tiled[:2], whole[:2], atol=1e-6)
    assert tiled.sharpness != whole.sharpness
    assert tiled.sharpness == pytest.approx(whole.sharpness, rel=0.3)
