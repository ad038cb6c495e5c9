"""`LinearSVC` and `LinearSVR` reach the optimum that other methods find."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn import svm
from sklearn.datasets import load_iris, make_classification
from sklearn.exceptions import ConvergenceWarning

from jaxsvm import SVC, LinearSVC, LinearSVR
from jaxsvm.linear import starts

from reference import blobs, line, primal_objective, signs, violations

X, y = blobs()
IRIS, SPECIES = load_iris(return_X_y=True)
TIGHT = dict(tol=1e-12)
PEER = dict(tol=1e-10, max_iter=10**7, fit_intercept=False, random_state=0)


@pytest.fixture(autouse=True, params=["short methods first", "general method alone"])
def method(request, monkeypatch):
    if request.param == "general method alone":
        monkeypatch.setattr(starts, "_MOST_WORK", 0)


def random_problem(seed):
    """Long or wide, dense or sparse, with columns of unlike scales and rows of unlike weights."""
    random = np.random.default_rng(seed)
    n, features = [(200, 5), (40, 400), (150, 150), (500, 40)][seed % 4]
    rows, labels = blobs(n, features, seed, distance=0.4)
    rows = rows * 10 ** random.uniform(-1, 0.5, features)
    rows *= random.random(rows.shape) < [1, 0.1][seed // 4 % 2]
    return rows, labels, 10 ** random.uniform(-2, 1), random.uniform(0.2, 2, n)


def test_the_primal_objective_meets_the_kernel_solvers_dual():
    linear, dual = LinearSVC(loss="hinge", C=2, **TIGHT), SVC(kernel="linear", C=2, tol=1e-10)
    linear.fit(X, y), dual.fit(X, y)
    objective = primal_objective(linear.coef_, linear.intercept_, X, y, 2)
    assert objective == pytest.approx(dual.dual_objective_, rel=1e-10)
    assert_allclose(linear.decision_function(X), dual.decision_function(X), atol=1e-7)


@pytest.mark.parametrize("seed", range(8))
def test_the_hinge_reaches_libsvms_objective_within_the_reported_gap(seed):
    rows, labels, C, weights = random_problem(seed)
    peer = svm.SVC(kernel="linear", C=C, tol=1e-7).fit(rows, labels, weights)
    lower_bound = abs(peer.dual_coef_).sum() - (peer.coef_**2).sum() / 2
    for tol in 1e-2, 1e-4, 1e-10:
        ours = LinearSVC(loss="hinge", C=C, tol=tol).fit(rows, labels, weights)
        objective = primal_objective(ours.coef_, ours.intercept_, rows, labels, C * weights)
        assert ours.converged_ and ours.gap_ <= tol
        assert 1 - lower_bound / objective <= ours.gap_ + 1e-7


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_the_squared_hinge_meets_its_optimality_conditions(seed, penalty):
    rows, labels, C, weights = random_problem(seed)
    model = LinearSVC(penalty, C=C, **TIGHT).fit(rows, labels, weights)
    alpha = 2 * C * weights * signs(labels) * violations(model.decision_function(rows), labels)
    coef, pull = model.coef_[0], alpha @ rows
    expected = coef if penalty == "l2" else np.where(coef == 0, pull.clip(-1, 1), np.sign(coef))
    assert_allclose(np.r_[pull, alpha.sum()], np.r_[expected, 0], atol=1e-6 * abs(alpha).sum())


@pytest.mark.parametrize("seed", range(8))
def test_l1_with_the_hinge_equals_its_linear_programme(seed):
    rows, labels, C, weights = random_problem(seed)
    n, features = rows.shape
    signed = signs(labels)[:, None] * np.c_[rows, np.ones(n)]
    prices = np.r_[np.ones(features), 0]
    best = optimize.linprog(
        np.r_[prices, prices, C * weights], -np.c_[signed, -signed, np.eye(n)], -np.ones(n)
    )
    model = LinearSVC("l1", "hinge", C=C, tol=1e-9).fit(rows, labels, weights)
    losses = violations(model.decision_function(rows), labels)
    assert abs(model.coef_).sum() + C * weights @ losses == pytest.approx(best.fun, rel=1e-7)
    assert np.count_nonzero(model.coef_) < n


@pytest.mark.parametrize(
    "options",
    [
        dict(loss="hinge"),
        dict(penalty="l1", C=0.05),
        dict(class_weight={0: 0.5, 2: 4}),
        dict(multi_class="crammer_singer"),
        dict(multi_class="crammer_singer", class_weight={0: 0.5, 2: 4}),
    ],
    ids=str,
)
@pytest.mark.parametrize("labels", [SPECIES, SPECIES // 2 * 2], ids=["3 classes", "2 classes"])
def test_without_an_intercept_it_equals_liblinear(options, labels):
    rows = IRIS - 3
    ours = LinearSVC(fit_intercept=False, **TIGHT, **options).fit(rows, labels)
    peer = svm.LinearSVC(**PEER, **options).fit(rows, labels)
    assert_allclose(ours.coef_, peer.coef_, atol=1e-5)
    assert ours.intercept_ == peer.intercept_ == 0.0
    assert_array_equal(ours.predict(rows), peer.predict(rows))


def test_crammer_singer_with_intercepts_equals_its_quadratic_programme():
    rows, labels = IRIS[::5, 2:], SPECIES[::5]
    own = np.eye(3)[labels]

    def shortfalls(table):
        scores = np.c_[rows, np.ones(30)] @ table.reshape(3, 3)
        return 1 - own + scores - (own * scores).sum(1, keepdims=True)

    best = optimize.minimize(
        lambda v: v[:6] @ v[:6] / 2 + v[9:].sum(),
        np.zeros(39),
        constraints=dict(type="ineq", fun=lambda v: (v[9:, None] - shortfalls(v[:9])).ravel()),
        tol=1e-12,
    )
    model = LinearSVC(multi_class="crammer_singer", **TIGHT).fit(rows, labels)
    losses = shortfalls(np.r_[model.coef_.T.ravel(), model.intercept_]).max(1)
    assert (model.coef_**2).sum() / 2 + losses.sum() == pytest.approx(best.fun, rel=1e-8)
    assert_allclose(model.coef_.T.ravel(), best.x[:6], atol=1e-5)


@pytest.mark.parametrize("epsilon", [0, 0.3])
@pytest.mark.parametrize("C", [1e-3, 1, 100])
def test_regression_equals_libsvm_and_liblinear(C, epsilon):
    rows, targets = line()
    ours = LinearSVR(C=C, epsilon=epsilon, **TIGHT).fit(rows, targets)
    peer = svm.SVR(kernel="linear", C=C, epsilon=epsilon, tol=1e-9).fit(rows, targets)
    assert_allclose(ours.predict(rows), peer.predict(rows), atol=1e-3 if C == 100 else 1e-5)
    assert ours.coef_.shape == (3,) and ours.intercept_.shape == (1,)

    squared = dict(C=C, epsilon=epsilon, loss="squared_epsilon_insensitive")
    ours = LinearSVR(fit_intercept=False, **TIGHT, **squared).fit(rows, targets)
    assert_allclose(ours.coef_, svm.LinearSVR(**PEER, **squared).fit(rows, targets).coef_, 1e-5)


def test_with_no_free_support_vector_the_intercept_is_the_midpoint():
    model = LinearSVC(loss="hinge", C=0.01).fit([[0], [1], [3], [7]], [0, 0, 1, 1])
    assert_allclose([model.coef_[0, 0], model.intercept_[0]], [0.09, -0.315], atol=1e-6)


@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared_epsilon_insensitive"])
def test_a_tube_that_holds_every_target(loss):
    targets = 0.1 * (np.arange(60) == 59)
    assert_allclose(LinearSVR(epsilon=1, loss=loss).fit(X, targets).predict(X), 0.05)
    assert_allclose(LinearSVR(epsilon=1, loss=loss, fit_intercept=False).fit(X, targets).coef_, 0)


@pytest.mark.parametrize("scale", [1e-3, 1e3, 1e6])
def test_unscaled_rows_reach_the_optimum(scale):
    ours = LinearSVC(loss="hinge").fit(scale * X, y)
    scaled = LinearSVC(loss="hinge", C=scale**2, tol=1e-8).fit(X, y)
    objective = primal_objective(ours.coef_, ours.intercept_, scale * X, y)
    best = primal_objective(scaled.coef_ / scale, scaled.intercept_, scale * X, y)
    assert objective == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        LinearSVC(),
        LinearSVC(loss="hinge"),
        LinearSVC("l1"),
        LinearSVC(multi_class="crammer_singer"),
    ],
    ids=str,
)
def test_whole_weights_are_copies_and_a_class_may_have_none(model):
    classes = np.arange(60) % 3
    rows, model = X + 2 * np.eye(3)[classes], model.set_params(**TIGHT)
    for weights in np.arange(60) // 2 % 4, 1 * (classes != 0):
        repeated = model.fit(rows.repeat(weights, 0), classes.repeat(weights))
        expected, scores = repeated.predict(rows), repeated.decision_function(rows)
        model.fit(rows, classes, weights)
        assert_array_equal(model.predict(rows), expected)
        assert model.decision_function(rows).shape == (60, 3)
        if scores.ndim == 2:
            assert_allclose(model.decision_function(rows), scores, atol=1e-7)


def test_an_unfinished_fit_warns_with_its_gap():
    with pytest.warns(ConvergenceWarning, match="gap of .* max_iter.*scaling"):
        model = LinearSVC(loss="hinge", max_iter=2).fit(X, y)
    assert not model.converged_ and model.n_iter_ == 2
    with pytest.warns(ConvergenceWarning, match="rounding"):
        assert LinearSVC(loss="hinge", tol=1e-300).fit(*random_problem(3)[:2]).n_iter_ < 200


def test_sparse_coefficients_predict_the_same():
    model = LinearSVC("l1", C=0.01).fit(IRIS, SPECIES)
    coef, scores = model.coef_, model.decision_function(IRIS)
    assert model.sparsify().coef_.nnz == np.count_nonzero(coef) < 6
    assert_allclose(model.decision_function(IRIS), scores)
    assert_allclose(model.decision_function(sparse.csr_array(IRIS)), scores)
    assert_array_equal(model.densify().coef_, coef)


@pytest.mark.parametrize(("ours", "peer"), [(LinearSVC, svm.LinearSVC), (LinearSVR, svm.LinearSVR)])
def test_the_parameters_are_scikit_learns(ours, peer):
    assert ours().get_params() == peer().get_params()


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("scale", [1e-4, 1e-9])
def test_tiny_rows_still_get_their_weights(loss, scale):
    model = LinearSVC(loss=loss).fit(scale * X, y)
    pull = (2 if loss == "squared_hinge" else 1) * scale * signs(y) @ X
    assert_allclose(model.coef_[0], pull, rtol=1e-3)


@pytest.mark.parametrize(("scale", "tol"), [(1, 1e-8), (3e3, 1e-4)])
@pytest.mark.parametrize("shape", [(80, 300), (80, 301), (400, 400), (400, 401)])
def test_wide_dense_rows_give_libsvms_model(shape, scale, tol):
    """Past 300 columns, and more of them than rows, X Xᵀ is stored. Large rows do without it."""
    rows, labels = make_classification(*shape, random_state=0)
    peer = svm.SVC(kernel="linear", tol=1e-9).fit(rows, labels)
    model = LinearSVC(loss="hinge", tol=tol).fit(scale * rows, labels)
    assert_allclose(scale * model.coef_, peer.coef_, atol=1e-4)
    assert_allclose(model.intercept_, peer.intercept_, atol=1e-3)


def test_wide_dense_rows_take_few_steps():
    """Nearly all are at the margin, and inexact steps would find them a few at a time."""
    rows, labels = make_classification(400, 3000, n_informative=20, random_state=0)
    assert LinearSVC().fit(rows, labels).n_iter_ < 10
