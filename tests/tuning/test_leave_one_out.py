"""The estimates from one fit: `leave_one_out`, `influence` and `radius_margin`."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse
from sklearn.base import clone
from sklearn.datasets import make_moons
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM, fit_dual, fit_svc, fit_svr
from jaxsvm.kernels import RBF
from jaxsvm.runtime.settings import enable_x64
from jaxsvm.tuning import influence, leave_one_out, radius_margin

from reference import blobs, slope

X, y = blobs()
TARGET = np.sin(X[:, 0]) + X[:, 1] / 2
WEIGHTS = np.arange(60) % 7 / 3
EXACT = dict(gamma=0.3, tol=1e-11)
slow = pytest.mark.slow


def estimator(model, target, rows=X):
    """A function from the weights to the machine. An estimator compiles nothing to fit it."""
    return lambda sample_weight: clone(model).fit(rows, target, sample_weight).machine_


def refits(fit, weights, rows=X):
    """Each row's value from a fit without it, and whether every other row kept its place."""

    def places(machine):
        return np.sign(machine.dual_coef) * (1 + np.asarray(machine.free))

    whole, found, kept = places(fit(sample_weight=weights)), [], []
    for left_out in np.eye(len(rows), dtype=bool):
        machine = fit(sample_weight=weights * ~left_out)
        found.append(machine.decision_function(rows[left_out])[0])
        kept.append((places(machine) == whole)[~left_out].all())
    return np.array(found), np.array(kept)


def dual_regression(sample_weight):
    """Regression with a tube and no intercept, with the rows' variables in an order of its own."""
    box = dict(lower=np.repeat([0, -0.3], 60), upper=np.repeat([0.3, 0], 60), total=None)
    terms = dict(linear=np.r_[TARGET - 0.2, TARGET + 0.2], rows=np.arange(120) % 60, **box)
    return fit_dual(RBF(0.3), X, **terms, sample_weight=sample_weight, tol=1e-11)


FITS = {
    "hinge": estimator(SVC(C=1, **EXACT), y),
    "squared hinge": partial(fit_svc, RBF(0.3), X, y, loss="squared_hinge", tol=1e-11),
    "nu": estimator(NuSVC(nu=0.6, **EXACT), y),
    "epsilon": estimator(SVR(C=0.1, epsilon=0.2, **EXACT), TARGET),
    "nu regression": estimator(NuSVR(C=0.1, nu=0.4, **EXACT), TARGET),
    "closed tube": estimator(NuSVR(C=0.5, nu=1, **EXACT), TARGET),
    "one class": estimator(OneClassSVM(nu=0.5, **EXACT), None),
    "ball": estimator(SVDD(nu=0.7, kernel="poly", degree=2, coef0=1, **EXACT), None),
    "dual": dual_regression,
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", FITS)
def test_the_estimate_is_the_refit_if_no_other_row_changes_its_place(x64, name):
    machine, (found, kept) = FITS[name](sample_weight=WEIGHTS), refits(FITS[name], WEIGHTS)
    assert (kept & machine.free).any() and (kept & (WEIGHTS == 0)).any()
    assert (kept & machine.bounded).any() or not machine.bounded.any()
    assert_allclose(leave_one_out(machine)[kept], found[kept], atol=1e-6)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", FITS)
def test_the_influence_is_the_refits_change_if_no_other_row_changes_its_place(x64, name):
    fit, new = FITS[name], X[:7] + 0.5
    machine, kept = fit(sample_weight=WEIGHTS), refits(fit, WEIGHTS)[1]
    without = [fit(sample_weight=WEIGHTS * ~out)(new) for out in np.eye(60, dtype=bool)[kept]]
    assert_allclose(influence(machine, new).T[kept], np.array(without) - machine(new), atol=1e-6)


@slow
@pytest.mark.parametrize("C", [1, 10])
def test_the_influence_follows_refits_although_rows_cross_the_margin(C):
    (rows, labels), model = make_moons(300, noise=0.25, random_state=0), SVC(C=C, gamma=1, tol=1e-6)
    machine = fit_svc(RBF(1.0), rows, labels, C=C)
    real = [model.fit(rows, labels, 1 - out).decision_function(rows) for out in np.eye(300)]
    real = np.transpose(real - model.fit(rows, labels).decision_function(rows))
    assert np.corrcoef(real.ravel(), influence(machine, rows).ravel())[0, 1] > 0.85


@slow
def test_without_free_rows_the_influence_on_itself_is_the_leave_one_out_change(x64):
    C = 1e-3
    machine = fit_svc(RBF(0.3), X, np.arange(60) % 2, C=C, tol=1e-10)
    assert not machine.free.any()
    found = influence(machine, X)
    assert_allclose(found.diagonal(), leave_one_out(machine) - machine(X), atol=1e-9)
    stack = jax.vmap(lambda C: fit_svc(RBF(0.3), X, np.arange(60) % 2, C=C, tol=1e-10))(
        jnp.full(2, C)
    )
    assert_allclose(jax.jit(influence)(stack, X)[1], found, atol=1e-6)


@slow
def test_least_squares_is_exact_at_the_default_tol_up_to_the_memory_limit(x64):
    # There are two tiles of rows and two sizes of the system. Two rows are equal.
    rows, n = blobs(300)[0][np.r_[:2, 1:299]], 300
    target, weights = np.sin(rows[:, 0]) + np.arange(n) % 2, np.arange(n) % 50 / 25
    gram, ridges = rbf_kernel(rows, gamma=0.3), 1 / (2 * 5 * weights.clip(min=1e-9))

    def without(i):
        rest = (weights > 0) & (np.arange(n) != i)
        system = np.pad((gram + np.diag(ridges))[rest][:, rest], (0, 1), constant_values=1)
        system[-1, -1] = 0
        return np.append(gram[i, rest], 1) @ np.linalg.solve(system, np.append(target[rest], 0))

    fit = partial(fit_svr, RBF(0.3), rows, target, C=5, epsilon=0, loss="squared")
    machine, some = fit(sample_weight=weights), [0, 1, 2, 50, 150, 151, 270, 299]
    assert_allclose(np.asarray(leave_one_out(machine))[some], list(map(without, some)), atol=1e-6)
    assert np.isnan(leave_one_out(machine, cache_size=1)).all()


@pytest.mark.parametrize("tol", [1e-3, 1e-11])
def test_a_duplicate_takes_over_from_a_free_row(x64, tol):
    rows, labels = np.tile(X[:30], (2, 1)), np.tile(y[:30], 2)
    model = SVC(C=1e4, gamma=0.3, tol=tol).fit(rows, labels)
    assert not model.machine_.bounded.any()
    assert_allclose(leave_one_out(model.machine_), model.decision_function(rows), atol=1e-6)


@slow
@pytest.mark.parametrize("n_free", [0, 1])
def test_a_row_without_a_free_neighbour_hands_its_coefficient_over(x64, n_free):
    # The two sides of the tube balance, and the rows near it have room for any other's coefficient.
    target = np.linspace(-3, 3, 60)
    weights = np.where(abs(target) < 1, 3.0, 1.0)
    weights[0] += n_free / 2
    fit = estimator(SVR(C=1e-3, epsilon=0.3, **EXACT), target)
    machine = fit(weights)
    assert machine.free.sum() == n_free
    lone = machine.free if n_free else abs(target) > 1
    assert_allclose(leave_one_out(machine)[lone], refits(fit, weights)[0][lone], atol=1e-6)


@slow
def test_a_linear_kernel_with_few_features_in_float32_and_on_sparse_rows():
    model = SVC(kernel="linear", C=0.02, tol=1e-11)
    fit = estimator(model, y, X + 5)
    with enable_x64(True):
        found, kept = refits(fit, WEIGHTS, X + 5)
        machine = estimator(model, y, sparse.csr_array(X + 5))(WEIGHTS)
        assert (kept & machine.support).any()
        assert_allclose(leave_one_out(machine)[kept], found[kept], atol=1e-6)
    assert_allclose(leave_one_out(fit(WEIGHTS))[kept], found[kept], atol=1e-4)


@slow
def test_a_stack_has_each_machines_values_and_nan_for_a_failed_fit(x64):
    models = [SVC(C=C, **EXACT).fit(X, y) for C in (1, 10)]
    with pytest.warns(Warning, match="max_iter"):
        models.append(SVC(max_iter=2, **EXACT).fit(X, y))
    machines = [model.machine_ for model in models]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *machines)
    for estimate in leave_one_out, radius_margin:
        found = estimate(stack)
        assert_allclose(found[:2], [estimate(machine) for machine in machines[:2]], atol=1e-6)
        assert np.isfinite(found[:2]).all() and np.isnan(found[2]).all()


@slow
@pytest.mark.parametrize(
    ("estimate", "loss"), [(leave_one_out, "hinge"), (radius_margin, "squared_hinge")]
)
def test_the_gradient_is_that_of_central_differences(x64, estimate, loss):
    def objective(point):
        gamma, C, rows = point
        machine = fit_svc(RBF(gamma), rows, y, C=C, loss=loss, sample_weight=WEIGHTS, tol=1e-11)
        return jnp.log1p(estimate(machine) ** 2).sum()

    both, point = jax.jit(jax.value_and_grad(objective)), (np.array(0.3), np.array(2.0), X)
    gradient = both(point)[1]
    for along in (1, 0, 0 * X), (0, 1, 0 * X), (0, 0, blobs(seed=1)[0]):
        ours = sum(np.sum(part * step) for part, step in zip(gradient, along, strict=True))
        assert_allclose(ours, slope(lambda at: both(at)[0], point, along), rtol=1e-4)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("loss", ["hinge", "squared hinge"])
def test_the_radius_margin_bound_is_that_of_scipys_ball(x64, loss):
    machine, live = FITS[loss](sample_weight=WEIGHTS), WEIGHTS > 0
    gram = rbf_kernel(X[live], gamma=0.3) + np.diag((loss != "hinge") / (2 * WEIGHTS[live]))
    ball = optimize.minimize(
        lambda beta: (
            beta @ gram @ beta - beta @ gram.diagonal(),
            2 * gram @ beta - gram.diagonal(),
        ),
        np.full(len(gram), 1 / len(gram)),
        jac=True,
        bounds=optimize.Bounds(0, 1),
        constraints=dict(type="eq", fun=lambda beta: beta.sum() - 1),
        tol=1e-14,
    )
    coef = np.asarray(machine.dual_coef)[live]
    assert_allclose(radius_margin(machine), -ball.fun * coef @ gram @ coef, rtol=1e-6)


def test_other_machines_are_refused():
    several = SVC().fit(X, np.arange(60) % 3).machine_
    for machine in several, SVC().fit(X, y):
        with pytest.raises(TypeError, match="one kernel machine"):
            leave_one_out(machine)
    for machine in several, SVR().fit(X, TARGET).machine_:
        with pytest.raises(TypeError, match="binary kernel classifier"):
            radius_margin(machine)


@slow
def test_a_row_with_two_variables_that_are_not_zero_is_refused(x64):
    machine = dual_regression(WEIGHTS)
    both = replace(machine, solution=machine.solution._replace(coef=machine.beta + 0.01))
    with pytest.raises(ValueError, match="at most one variable"):
        leave_one_out(both)
    assert np.isnan(jax.jit(leave_one_out)(both)).all()
