"""`loss=` on `SVC` and `SVR`, and the direct method that finishes the squared losses."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import SVC, SVR, GradientSearchCV, fit_svc, kernels, load, save, tuning
from jaxsvm.dual import direct
from jaxsvm.runtime.settings import enable_x64

from reference import blobs

X, y = blobs()
WEIGHTS, THREE = np.arange(60) % 4 / 2, np.arange(60) % 3
EXACT = dict(kernel="linear", C=0.7, tol=1e-8)


@pytest.mark.parametrize(
    ("model", "peer", "targets"),
    [
        (SVC(loss="squared", **EXACT), RidgeClassifier(alpha=1 / 1.4), y),
        (SVR(loss="squared", epsilon=0, **EXACT), Ridge(alpha=1 / 1.4), X[:, 0] ** 2),
        (
            SVC(loss="squared_hinge", **EXACT),
            svm.LinearSVC(C=0.7, dual=False, intercept_scaling=1e4, tol=1e-12),
            y,
        ),
    ],
)
def test_a_linear_kernel_gives_the_linear_model_of_that_loss(model, peer, targets):
    model, peer = (one.fit(X, targets, sample_weight=WEIGHTS) for one in (model, peer))
    assert_allclose(model.coef_.ravel(), peer.coef_.ravel(), atol=1e-5)
    assert_allclose(model.intercept_, peer.intercept_, atol=1e-5)
    assert_allclose(model.primal_objective_, model.dual_objective_, rtol=1e-6)


@pytest.mark.parametrize("loss", ["squared_hinge", "squared"])
def test_each_pair_is_its_own_fit_and_is_stored_whole(loss, tmp_path):
    options = dict(loss=loss, gamma=0.5, tol=1e-8, decision_function_shape="ovo")
    model, pair = SVC(**options).fit(X, THREE), SVC(**options).fit(X[THREE < 2], THREE[THREE < 2])
    assert_allclose(model.decision_function(X)[:, 0], -pair.decision_function(X), atol=1e-6)
    save(model, tmp_path / "model")
    for stored in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(stored.decision_function(X), model.decision_function(X))
        assert stored.set_params(warm_start=True, tol=1e-6).fit(X, THREE).steps_ == 0


def test_least_squares_keeps_every_row_in_its_own_class():
    model = SVC(loss="squared", C=10).fit(X, y)
    assert_array_equal(model.n_support_, np.bincount(y))
    assert_allclose(model.slack_, 1 - (2 * y - 1) * model.decision_function(X), atol=1e-9)
    assert model.slack_.min() < 0


@pytest.mark.parametrize("model", [SVC(loss="absolute"), SVR(loss="hinge"), SVC(loss=["hinge"])])
def test_an_unknown_loss_is_named(model):
    with pytest.raises(ValueError, match="loss must be"):
        model.fit(X, y)


@pytest.mark.parametrize(
    "model",
    [
        SVR(loss="squared", epsilon=0),
        SVR(loss="squared", epsilon=0.1),
        SVC(loss="squared"),
        SVC(loss="squared_hinge"),
    ],
)
@pytest.mark.slow_after_first
def test_a_long_fit_at_a_large_c_ends_by_the_direct_method(model, monkeypatch):
    random = np.random.default_rng(0)
    rows, weights = random.normal(size=(2600, 3)), random.uniform(0.5, 2, 2600)
    targets = np.sign(rows[:, 0] + 3 * random.normal(size=2600))
    model.set_params(C=300, gamma=1.0).fit(rows, targets, sample_weight=weights)
    coef = np.zeros(2600)
    coef[model.support_] = model.dual_coef_[0]
    errors = targets - rbf_kernel(rows, gamma=1.0) @ coef - model.intercept_
    errors -= errors.clip(-(tube := getattr(model, "epsilon", 0)), tube)
    errors *= (errors * targets > 0) | (model.loss == "squared")
    # SMO would stop at errors near `tol`.
    assert_allclose(coef / (600 * weights), errors, atol=1e-7)
    assert model.converged_ and abs(coef.sum()) < 1e-4

    with pytest.warns(ConvergenceWarning, match="max_iter"):
        monkeypatch.setattr(direct, "is_due", lambda *_: False)
        model.set_params(max_iter=2 * model.steps_).fit(rows, targets, sample_weight=weights)


def test_the_direct_method_starts_though_its_estimate_wavers(monkeypatch):
    rows, labels = blobs(2600)
    answers = iter([False, True])
    monkeypatch.setattr(direct, "is_due", lambda *_: next(answers, False))
    model = SVC(loss="squared", C=30, gamma=1.0).fit(rows, labels)
    errors = np.where(labels == model.classes_[1], 1, -1) - model.decision_function(rows)
    assert_allclose(model.dual_coef_[0] / 60, errors[model.support_], atol=1e-7)


@pytest.mark.slow
def test_smo_goes_on_if_the_direct_method_gives_up(monkeypatch):
    rows, labels = blobs(2600)
    expected = SVC(loss="squared", C=30, gamma=1.0).fit(rows, labels).decision_function(X)
    monkeypatch.setattr(direct, "_SUPPORTS", 0)
    model = SVC(loss="squared", C=30, gamma=1.0).fit(rows, labels)
    assert_allclose(model.decision_function(X), expected, atol=2e-3)


@pytest.mark.slow
def test_the_function_has_least_squares_with_exact_derivatives_and_left_out_values():
    def fitted(C, weights=None):
        options = dict(loss="squared", tol=1e-10, sample_weight=weights)
        return fit_svc(kernels.RBF(0.5), X, y, C=C, **options)

    def value(C):
        return fitted(C).decision_function(X[:1])[0]

    with enable_x64(True):
        assert_allclose(jax.grad(value)(2.0), (value(2.001) - value(1.999)) / 0.002, rtol=1e-4)
        without = fitted(2.0, 1.0 * (np.arange(60) != 7)).decision_function(X[7:8])
        assert_allclose(tuning.leave_one_out(fitted(2.0))[7], without[0], atol=1e-7)


@pytest.mark.slow
def test_the_search_tunes_a_squared_loss_in_any_units():
    targets = np.sin(2 * X[:, 0])
    small, large = (GradientSearchCV(SVR(loss="squared")).fit(X, k * targets) for k in (1, 1e6))
    assert_allclose(large.best_score_, small.best_score_, atol=0.01)
    assert small.best_score_ > GradientSearchCV(SVR()).fit(X, targets).best_score_ - 0.05
    assert GradientSearchCV(SVC(loss="squared_hinge")).fit(X, y).best_score_ > 0.7
