"""The methods that go first on short dense rows reach the optimum, alone and in batches."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_wine
from sklearn.preprocessing import scale

from jaxsvm import LinearSVC, LinearSVR
from jaxsvm.linear import newton, solver, starts

from reference import blobs

WINE, CULTIVAR = load_wine(return_X_y=True)
MODELS = [
    LinearSVC(),
    LinearSVC(loss="hinge", class_weight={1: 3}),
    LinearSVC(loss="hinge", fit_intercept=False),
    LinearSVR(),
    LinearSVR(loss="squared_epsilon_insensitive", epsilon=0.3),
]


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_they_need_no_step_of_the_general_method_and_agree_with_it(model, monkeypatch):
    data = scale(WINE), CULTIVAR, np.arange(len(WINE)) % 4
    with monkeypatch.context() as patch:
        patch.delattr(newton.LinearProblem, "_newton_step")
        found = clone(model).fit(*data)
    assert found.converged_
    monkeypatch.setattr(starts, "_MOST_WORK", 0)
    assert_allclose(found.coef_, clone(model).set_params(tol=1e-11).fit(*data).coef_, atol=1e-3)


def test_an_interior_point_ends_near_enough_to_tell_the_rows_on_the_margin():
    rows, targets = load_diabetes(return_X_y=True)
    low, high = (LinearSVR(C=300 * np.exp(h), tol=1e-13).fit(rows, targets) for h in (-1e-4, 1e-4))
    expected = (abs(high.coef_).sum() - abs(low.coef_).sum()) / 2e-4
    (fit,) = LinearSVR(C=300)._fit(rows, targets, None)
    assert fit.slopes(np.sign(fit.coef), np.zeros(1))[0].sum() == pytest.approx(expected, rel=0.01)


def test_the_progress_bar_counts_their_steps(capsys):
    model = LinearSVC(loss="hinge", verbose=1).fit(*blobs())
    assert model.n_iter_ > 1 and f"{model.n_iter_}/{model.n_iter_}" in capsys.readouterr().err


@pytest.mark.parametrize("batch", [1, 500, solver.BATCH])
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_each_class_gets_its_own_solution_however_they_are_batched(loss, batch, monkeypatch):
    labels = np.arange(120) % 10 % 7
    rows = blobs(120, 8)[0] + 2 * np.eye(8)[labels]
    monkeypatch.setattr(solver, "BATCH", batch)
    ours = LinearSVC(loss=loss, tol=1e-10, fit_intercept=False).fit(rows, labels)
    peer = svm.LinearSVC(loss=loss, tol=1e-10, fit_intercept=False, max_iter=10**6)
    assert_allclose(ours.coef_, peer.fit(rows, labels).coef_, atol=1e-4)


@pytest.mark.parametrize("shape", [(4096, 3), (4097, 3), (512, 63), (513, 63)], ids=str)
def test_both_sides_of_their_limits_give_libsvms_objective(shape):
    rows, labels = blobs(*shape, distance=0.3)
    peer = svm.SVC(kernel="linear", C=0.1, tol=1e-6).fit(rows, labels)
    ours = LinearSVC(loss="hinge", C=0.1, tol=1e-9).fit(rows, labels)
    assert_allclose(ours.coef_, peer.coef_, atol=1e-3)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_the_general_method_solves_what_they_leave(loss, monkeypatch):
    expected = LinearSVC(loss=loss, tol=1e-10).fit(WINE, CULTIVAR).coef_
    monkeypatch.setattr(starts, "_STEPS", 2)
    assert_allclose(LinearSVC(loss=loss, tol=1e-10).fit(WINE, CULTIVAR).coef_, expected, atol=1e-4)
