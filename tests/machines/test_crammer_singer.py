"""`strategy="crammer_singer"`, against liblinear, SciPy, the conditions and central differences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn import datasets, svm
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import Status, fit_multiclass, kernels, plot, tuning

from reference import differences, slope

pytestmark = pytest.mark.usefixtures("x64")

fit = partial(fit_multiclass, strategy="crammer_singer", n_classes=4)
LINEAR, RBF = kernels.Linear(), kernels.RBF(0.5)


def clouds(n=24, seed=0):
    """Four overlapping classes in two features, away from the origin."""
    y, centres = np.arange(n) % 4, np.array([[2, 0], [0, 2], [-1, -1], [2, 2]])
    return centres[y] + np.random.default_rng(seed).normal(size=(n, 2)), y


X, y = clouds()
QUERIES = clouds(seed=1)[0]
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, 24)


def liblinear(X, y, C=1.0):
    settings = dict(multi_class="crammer_singer", fit_intercept=False, tol=1e-12, random_state=0)
    return svm.LinearSVC(C=C, max_iter=10**6, **settings).fit(X, y)


def optimality_gap(gram, y, machine, costs):
    """The largest violation of the optimality conditions, once feasibility has been asserted."""
    coef = np.asarray(machine.dual_coef, np.float64).T
    own = y[:, None] == np.arange(coef.shape[1])
    upper, ascent = np.where(own, np.reshape(costs, (-1, 1)), 0), own - gram @ coef
    assert np.all(coef <= upper)
    assert_allclose(coef.sum(1), 0, atol=1e-12 * abs(coef).max())
    return np.where(coef < upper, ascent - ascent.min(1, keepdims=True), 0).max()


def test_the_linear_kernel_matches_liblinear():
    machine, peer = fit(LINEAR, X, y, C=2, tol=1e-10), liblinear(X, y, 2)
    scores, own = peer.decision_function(X), np.eye(4)[y]
    slack = (scores + 1 - own).max(1) - (scores * own).sum(1)
    assert machine.converged
    assert_allclose(machine.coef, peer.coef_, atol=1e-6)
    assert_array_equal(machine.intercept, np.zeros(4))
    assert_array_equal(machine.predict(QUERIES), peer.predict(QUERIES))
    assert_allclose(machine.slack, slack, atol=1e-6)
    objectives = machine.primal_objective, machine.dual_objective
    assert_allclose(objectives, (peer.coef_**2).sum() / 2 + 2 * slack.sum(), rtol=1e-6)
    assert np.all(machine.bounded[slack > 1e-6])
    assert_allclose(slack[np.asarray(machine.free)], 0, atol=1e-6)


def test_weights_repeat_or_remove_rows_and_classes():
    weights = np.where(y == 1, 0, np.arange(24) % 3)
    rows, labels = np.where(weights[:, None] == 0, np.nan, X), np.where(weights == 0, 9, y)
    machine = fit(LINEAR, rows, labels, sample_weight=weights, tol=1e-10)
    peer = liblinear(X.repeat(weights, 0), y.repeat(weights))
    assert_allclose(machine.coef, np.insert(peer.coef_, 1, 0, axis=0), atol=1e-6)
    assert_array_equal(machine.predict(QUERIES), peer.predict(QUERIES))


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (dict(C=-1), Status.INFEASIBLE),
        (dict(C=np.inf), Status.INFEASIBLE),
        (dict(y=y + 1), Status.INFEASIBLE),
        (dict(sample_weight=WEIGHTS - 1), Status.INFEASIBLE),
        (dict(C=np.nan), Status.NON_FINITE),
        (dict(X=np.where(X > 3, np.nan, X)), Status.NON_FINITE),
    ],
)
def test_a_failed_fit_has_a_status_and_no_values(change, status):
    machine = jax.jit(fit)(LINEAR, **dict(X=X, y=y) | change)
    assert machine.status == status
    assert np.isnan(machine.decision_function(QUERIES)).all()


def test_a_start_saves_steps_and_does_not_change_the_answer():
    cold = fit(LINEAR, X, y, tol=1e-10)
    assert fit(LINEAR, X, y, tol=1e-10, init=cold).steps == 0
    wild = np.random.default_rng(0).normal(size=(4, 24))
    assert_allclose(fit(LINEAR, X, y, tol=1e-10, init=wild).coef, cold.coef, atol=1e-8)


def test_arguments_that_do_not_apply_are_refused(mesh):
    with pytest.raises(ValueError, match="one device"):
        fit(LINEAR, X, y, mesh=mesh)
    with pytest.raises(ValueError, match="max_class_size"):
        fit(LINEAR, X, y, max_class_size=6)


@pytest.mark.slow
def test_an_unfinished_fit_says_so_and_is_no_worse_than_a_constant():
    for limit in range(0, 12, 3):
        machine = fit(LINEAR, X, y, C=100, max_steps=limit)
        assert machine.steps <= limit
        assert machine.converged == (optimality_gap(X @ X.T, y, machine, 100) <= 1e-3)
        assert machine.primal_objective <= 100 * 24


@pytest.mark.slow
def test_the_rbf_kernel_matches_scipy_and_has_a_hard_margin():
    gram, own = rbf_kernel(X, gamma=0.5), np.eye(4)[y]
    hessian, sums = np.kron(gram, np.eye(4)), np.kron(np.eye(24), np.ones(4))
    peer = optimize.minimize(
        lambda coef: coef @ hessian @ coef / 2 - own.ravel() @ coef,
        np.zeros(96),
        jac=lambda coef: hessian @ coef - own.ravel(),
        bounds=optimize.Bounds(ub=(own * WEIGHTS[:, None]).ravel()),
        constraints=optimize.LinearConstraint(sums, 0, 0),
        method="SLSQP",
        options=dict(ftol=1e-16, maxiter=1000),
    )
    machine = fit(RBF, X, y, sample_weight=WEIGHTS, tol=1e-10)
    expected = rbf_kernel(QUERIES, X, gamma=0.5) @ peer.x.reshape(24, 4)
    assert_allclose(machine.decision_function(QUERIES), expected, atol=1e-6)
    hard = fit(RBF, X, y, C=np.inf, tol=1e-8)
    assert hard.converged
    assert optimality_gap(gram, y, hard, np.inf) <= 1e-8


class OnParts(kernels.Kernel):
    def pair(self, a, b):
        return a["first"] * b["first"] + a["second"] * b["second"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "form"),
    [
        (LINEAR, sparse.csr_array),
        (kernels.Precomputed(), lambda rows: rows @ X.T),
        (OnParts(), lambda rows: dict(first=rows[:, 0], second=rows[:, 1])),
    ],
)
def test_other_forms_of_rows(kernel, form):
    scores = fit(kernel, form(X), y, tol=1e-10).decision_function(form(QUERIES))
    assert_allclose(scores, liblinear(X, y).decision_function(QUERIES), atol=1e-6)


@pytest.mark.slow
def test_unscaled_rows_converge():
    rows, labels = datasets.load_wine(return_X_y=True)
    for C in 1, np.inf:
        machine = fit(LINEAR, rows, labels, n_classes=3, C=C, tol=1e-6)
        assert machine.converged
        assert optimality_gap(rows @ rows.T, labels, machine, C) <= 1e-6


def query_loss(kernel, rows, C, weights, **settings):
    machine = fit(kernel, rows, np.arange(len(rows)) % 4, C=C, sample_weight=weights, **settings)
    return jnp.sin(machine.decision_function(QUERIES)).sum()


def rbf_loss(point, **settings):
    gamma, *rest = point
    return query_loss(kernels.RBF(gamma), *rest, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_gradient_is_right_at_the_default_tol(dtype):
    point = 0.5, X, 2.0, WEIGHTS
    gradient = jax.jit(jax.grad(rbf_loss))(jax.tree.map(dtype, point))
    for k, part in enumerate(gradient):
        direction = [0.0] * 4
        direction[k] = np.random.default_rng(k).normal(size=part.shape)
        expected = slope(partial(rbf_loss, tol=1e-12), point, tuple(direction))
        assert_allclose(np.vdot(part, direction[k]), expected, rtol=1e-4)


@pytest.mark.slow
def test_gradients_under_vmap_with_duplicates_removed_rows_and_a_failure():
    rows, weights = np.tile(X[:12], (2, 1)), np.where(np.arange(24) % 5 == 0, 0, WEIGHTS)

    def loss(scale, weights, C, **settings):
        return query_loss(LINEAR, rows * scale, C, weights, **settings)

    gradient = jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2)), (None, None, 0)))
    point, Cs = (np.ones(2), weights), np.array([0.1, 3, -1])
    found = jax.tree.map(np.asarray, gradient(*point, Cs))
    for k, C in enumerate(Cs[:2]):
        # A weight of 0 can only rise, so the difference is centred just above it.
        direction = np.array([1, -2]), WEIGHTS, 0.5
        above = point[0], weights + 2e-7 * WEIGHTS, C
        expected = slope(lambda p: loss(*p, tol=1e-13), above, direction, 1e-7)
        along = sum(np.vdot(part[k], d) for part, d in zip(found, direction, strict=True))
        assert_allclose(along, expected, rtol=1e-4)
    assert np.isnan(found[0][2]).all()
    assert np.isnan(found[2][2])


@pytest.mark.slow
def test_the_hessian_matches_central_differences_without_a_cache():
    def loss(point, **settings):
        return rbf_loss((point[0], X, point[1], WEIGHTS), cache_size=0, **settings)

    point, step, tight = np.array([0.5, 2.0]), 1e-4, partial(loss, tol=1e-13)
    expected = [slope(partial(differences, tight), point, unit, step) for unit in np.eye(2)]
    assert_allclose(jax.jit(jax.hessian(loss))(point), expected, rtol=1e-4)


@pytest.mark.slow
def test_conjugate_gradients_take_over_in_a_small_cache():
    rows, labels = clouds(400)

    @jax.jit
    def value_and_slope(gamma):
        def scores(gamma):
            machine = fit(kernels.RBF(gamma), rows, labels, cache_size=5)
            return machine.decision_function(QUERIES), machine

        return jax.jvp(scores, (gamma,), (1.0,), has_aux=True)

    _, found, machine = value_and_slope(10.0)
    assert (machine.dual_coef < 0).sum() - machine.bounded.sum() > 256
    assert optimality_gap(rbf_kernel(rows, gamma=10), labels, machine, 1) <= 1e-9
    assert_allclose(found, slope(lambda g: value_and_slope(g)[0], 10.0, 1.0, 1e-4), atol=1e-6)


@pytest.mark.slow
def test_paths_folds_and_pictures_take_the_machine():
    tight = partial(fit, LINEAR, tol=1e-10)
    path = tuning.c_path(tight, X, y, [0.5, 2])
    assert_allclose(path.coef, [liblinear(X, y, C).coef_ for C in (0.5, 2)], atol=1e-6)
    assert path.intercept.shape == (2, 4)

    folds = [(np.arange(16), np.arange(16, 24))]
    found = tuning.cv_loss(tight, X, y, cv=folds, loss=lambda f, _: f[:, 0])
    assert_allclose(found, liblinear(X[:16], y[:16]).decision_function(X[16:])[:, 0].mean(), 1e-6)
    assert plot.boundary(tight(X, y), X, y, ax=Figure().subplots()).collections
