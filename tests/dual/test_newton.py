"""Problems on which SMO stalls, and which Newton's method finishes in few steps."""

import badly_scaled
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import svm
from sklearn.datasets import load_breast_cancer
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import SVC, SVR, NuSVR, fit_svc, fit_svr
from jaxsvm.kernels import RBF, Linear

from reference import (
    all_coefficients,
    blobs,
    line,
    optimality_gap,
    primal_objective,
    signs,
    slope,
)


def ages_and_salaries(n):
    random = np.random.default_rng(0)
    X = np.c_[random.uniform(18, 60, n), random.uniform(15e3, 150e3, n)]
    return X, (X - X.mean(0)) @ [0.2, 4e-5] + random.logistic(size=n) > 0


def assert_optimal(model, X, y, epsilon=None):
    """By weak duality, equal objectives prove it, whatever found the two points."""
    coef = model.coef_.toarray() if sparse.issparse(model.coef_) else model.coef_
    primal = primal_objective(coef, model.intercept_, X, y, model.C, epsilon=epsilon)
    dual_coef = np.zeros(len(y), np.longdouble)
    dual_coef[model.support_] = sparse.csr_array(model.dual_coef_).toarray()[0]
    assert abs(dual_coef).max() <= model.C
    assert abs(dual_coef.sum()) <= 1e-12 * abs(dual_coef).sum()
    gain = dual_coef @ (signs(y) if epsilon is None else y - epsilon * np.sign(dual_coef))
    dual = gain - ((dual_coef @ (X - X.mean(0))) ** 2).sum() / 2
    assert_allclose(float(dual), primal, rtol=1e-4)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("n", [250, 50_000])
def test_a_linear_kernel_on_ages_and_salaries(n, form):
    X, y = ages_and_salaries(n)
    model = SVC(kernel="linear", max_iter=20_000).fit(form(X), y)
    assert_optimal(model, X, y)
    assert model.score(X, y) > 0.8


def test_raw_breast_cancer():
    X, y = load_breast_cancer(return_X_y=True)
    model = SVC(kernel="linear", C=100, max_iter=20_000).fit(X, y)
    assert_optimal(model, X, y)
    assert_allclose([model.dual_objective_, model.primal_objective_], 2892.09, rtol=1e-4)


@pytest.mark.parametrize("n", [200, 3000])
def test_a_regression_whose_coefficients_have_too_few_digits_for_f(n):
    X, y = line(n)
    X = X * [1e-2, 1e3, 1e7] + [0, 0, 1e8]
    model = SVR(kernel="linear", C=100).fit(X, 10 * y)
    assert_optimal(model, X, 10 * y, epsilon=0.1)
    assert_allclose(model.predict(X), X @ model.coef_[0] + model.intercept_, atol=1e-9)
    assert_allclose(abs(model.predict(X) - 10 * y)[model.free_], 0.1, atol=1e-3)


def test_tiny_targets_are_as_a_huge_C():
    X, y = line(200, 8)
    tiny = NuSVR(kernel="linear", max_iter=50_000, tol=1e-5).fit(X, 1e-6 * y)
    usual = NuSVR(kernel="linear", C=1e6, tol=1e-6).fit(X, y)
    assert_allclose(1e6 * tiny.predict(X), usual.predict(X), atol=0.002)


def test_each_pair_of_classes_is_finished():
    X, y = ages_and_salaries(300)
    labels = y + 2 * (np.arange(300) % 3 == 0) * ~y
    model = SVC(kernel="linear", decision_function_shape="ovo", max_iter=50_000).fit(X, labels)
    for pair, left_out in enumerate([2, 1, 0]):
        own = labels != left_out
        alone = SVC(kernel="linear").fit(X[own], labels[own])
        assert_allclose(model.decision_function(X)[:, pair], -alone.decision_function(X), atol=0.01)


def ill_conditioned(formulation, n=60):
    """A smooth kernel on noisy rows of two features, with a large C or a small margin."""
    X, y = blobs(n, 2)
    targets = X[:, 0] ** 2 + y if formulation.endswith("svr") else signs(y)
    return badly_scaled.Draw(formulation, "rbf", 0.2, X, targets, 1e6, 0.4, 0.1)


@pytest.mark.parametrize("formulation", ["svc", "svr", "nu_svr"])
def test_a_smooth_kernel_with_a_huge_C(formulation):
    problem = ill_conditioned(formulation)
    machine = badly_scaled.by_estimator(problem)
    assert badly_scaled.judge(problem, machine).violation <= 2e-3
    assert machine.steps < 300 * 60


@pytest.mark.slow
@pytest.mark.parametrize("formulation", ["svc", "svr", "nu_svr"])
def test_the_same_on_working_sets(formulation):
    """SMO alone takes over ten million steps."""
    problem = ill_conditioned(formulation, 1500)
    machine = badly_scaled.by_estimator(problem)
    assert badly_scaled.judge(problem, machine).violation <= 2e-3
    assert machine.steps < 3000 * 1500


@pytest.mark.slow_after_first
@pytest.mark.parametrize("formulation", ["squared_hinge", "svc", "nu_svr"])
def test_the_same_in_a_function(formulation, x64):
    problem = ill_conditioned(formulation)
    machine = badly_scaled.by_function(problem)
    assert badly_scaled.judge(problem, machine).violation <= 2e-3
    assert machine.steps < 300 * 60


@pytest.mark.slow
def test_a_small_cache_does_not_prevent_the_finish(x64):
    X, y = blobs(1500, 2)
    options = dict(C=1e5, cache_size=1)
    model, machine = SVC(gamma=0.2, **options).fit(X, y), fit_svc(RBF(0.2), X, y, **options)
    for coef in all_coefficients(model, 1500), machine.dual_coef:
        assert optimality_gap(rbf_kernel(X, gamma=0.2), y, coef, 1e5) <= 2e-3
    assert max(model.steps_, machine.steps) < 10**6


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.PositiveSpectrumWarning")
def test_smo_goes_on_where_the_kernel_is_indefinite():
    X, y = blobs(300, 2)
    gram = rbf_kernel(X, gamma=0.2) - 1e-6 * np.eye(300)
    model, peer = (kind(kernel="precomputed", C=1e4).fit(gram, y) for kind in (SVC, svm.SVC))
    assert optimality_gap(gram, y, all_coefficients(model, 300), 1e4) <= 2e-3
    assert model.steps_ < 3 * peer.n_iter_[0]


@pytest.mark.slow
@pytest.mark.parametrize("n", [250, 3000])
def test_the_function_takes_ages_and_salaries_in_float32(n):
    X, y = ages_and_salaries(n)
    machine, model = fit_svc(Linear(), X, y), SVC(kernel="linear", tol=1e-6).fit(X, y)
    assert machine.converged
    assert_allclose(machine.decision_function(X), model.decision_function(X), atol=0.02)


@pytest.mark.slow
def test_and_differentiates_on_raw_columns(x64):
    X, y = line()
    X = X * [0.1, 10, 1e5]

    def loss(scales):
        # The fit follows the columns' scales almost exactly, so the targets have one too.
        rows, targets = X * scales[:3], y * scales[3]
        return ((fit_svr(Linear(), rows, targets, tol=1e-9).predict(rows) - y / 2) ** 2).mean()

    direction = np.array([1.0, -2.0, 0.5, 1.0])
    found = jax.grad(loss)(np.ones(4)) @ direction
    assert_allclose(found, slope(loss, np.ones(4), direction), rtol=1e-4)
