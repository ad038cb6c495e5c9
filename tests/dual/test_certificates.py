"""A fit that says it has converged is optimal for the user's own rows, however they are scaled."""

import badly_scaled
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.datasets import make_moons
from sklearn.exceptions import ConvergenceWarning

from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM, Status, fit_svc, fit_svr
from jaxsvm.kernels import RBF, Linear, Polynomial
from jaxsvm.runtime.settings import enable_x64

from reference import all_coefficients, blobs, line, optimality_gap, signs, values

X, y = blobs()
MOONS, SIDES = make_moons(250, noise=0.2, random_state=0)


def rbf(A, B, gamma=1.0):
    return np.exp(-gamma * cdist(A, B, "sqeuclidean"))


def with_fill_value(rows):
    rows[0, 1] = 1e10


def with_wild_rows(rows):
    rows[:9] = 1e9 + rows[:9]


def with_distant_half(rows):
    rows[::2] += 1e8


def spoilt(change, rows=MOONS):
    change(rows := rows.copy())
    return rows


@pytest.mark.slow_after_first
@pytest.mark.parametrize("first", range(0, 280, 70))
def test_no_badly_scaled_draw_gets_a_false_certificate(first):
    # The squared hinge has no estimator, and its function takes seconds to compile.
    seeds = [seed for seed in range(first, first + 70) if first or seed % 7 != 1]
    certified, violations, resolvable = np.array([*map(badly_scaled.check_float64, seeds)]).T
    assert np.nanmax(violations) <= 2 * badly_scaled.TOL
    assert (resolvable > certified).sum() <= 1 and resolvable.sum() > 40


@pytest.mark.slow
@pytest.mark.parametrize("formulation", ["svc", "nu_svr", "svdd"])
def test_nor_does_any_in_float32(formulation):
    seeds = range(badly_scaled.FORMULATIONS.index(formulation), 700, 7)
    certified, violations, resolvable = np.array([*map(badly_scaled.check_float32, seeds)]).T
    assert np.nanmax(violations) <= 2 * badly_scaled.TOL
    assert (resolvable > certified).sum() <= 1 and resolvable.sum() > 10


@pytest.mark.parametrize("change", [with_fill_value, with_wild_rows, with_distant_half])
@pytest.mark.parametrize("model", [SVC(), NuSVC(), SVR(), NuSVR(), OneClassSVM(), SVDD()], ids=str)
def test_rows_far_away_spoil_no_others(model, change):
    rows, model = spoilt(change), clone(model).set_params(tol=1e-6)
    gram = rbf(rows, rows)
    expected = values(clone(model).set_params(kernel="precomputed").fit(gram, SIDES), gram)
    assert_allclose(values(model.set_params(gamma=1).fit(rows, SIDES), rows), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("change", [with_fill_value, with_wild_rows, with_distant_half])
def test_nor_in_a_long_fit_or_in_float32(change):
    rows, labels = make_moons(4200, noise=0.2, random_state=0)
    rows = spoilt(change, rows)
    coef = all_coefficients(SVC(gamma=1).fit(rows, labels), len(rows))
    assert optimality_gap(rbf(rows, rows), labels, coef, 1) <= 2e-3

    rows = spoilt(change).astype(np.float32)
    machine, gram = fit_svc(RBF(1.0), rows, SIDES), rbf(rows, rows)
    expected = SVC(kernel="precomputed", tol=1e-6).fit(gram, SIDES).decision_function(gram)
    assert machine.converged
    assert_allclose(machine.decision_function(rows), expected, atol=5e-3)


def test_a_nearly_flat_kernel_keeps_its_digits():
    """As gamma falls, the RBF kernel less 1 tends to the linear one, with C times 2 gamma."""
    expected = SVC(kernel="linear", C=2, tol=1e-6).fit(X, y).decision_function(X)
    flat = SVC(gamma=1e-14, C=1e14, tol=1e-6).fit(X, y)
    assert_allclose(flat.decision_function(X), expected, atol=1e-4)
    machine = fit_svc(RBF(1e-6), X, y, C=1e6)
    assert machine.converged
    assert_allclose(machine.decision_function(X), expected, atol=5e-3)


@pytest.mark.slow
def test_float32_says_when_it_cannot_show_the_gap():
    rows, kernel = (30 * X).astype(np.float32), Polynomial(2, 1.0, 1.0)
    machine = fit_svc(kernel, rows, y, C=100)
    assert machine.status == Status.OUT_OF_STEPS and machine.gap > 2e-3
    with enable_x64(True):
        assert fit_svc(kernel, rows.astype(float), y, C=100).converged


@pytest.mark.parametrize("steps", [1, 10, 100])
@pytest.mark.parametrize("kernel", ["linear", "poly"])
def test_an_unfinished_fit_is_no_worse_than_a_constant(kernel, steps):
    rows, labels = 100 * X, np.arange(60) % 3 == 0
    options = dict(kernel=kernel, gamma=0.01, C=100, max_iter=steps)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        hinge, tube = SVC(**options).fit(rows, labels), SVR(**options).fit(rows, X[:, 0] ** 2)
    losses = np.maximum(1 - signs(labels) * hinge.decision_function(rows), 0)
    assert losses.sum() <= 2 * labels.sum() + 1e-9

    def tube_loss(predictions):
        return np.maximum(abs(X[:, 0] ** 2 - predictions) - 0.1, 0).sum()

    assert tube_loss(tube.predict(rows)) <= min(map(tube_loss, X[:, 0] ** 2 + 0.1)) + 1e-9


def test_a_warning_gives_the_tolerance_that_was_used():
    rows, targets = line()
    with pytest.warns(
        ConvergenceWarning, match=r"above \d.*e-0\d, which is tol=0.001 on the scale"
    ):
        NuSVR(max_iter=5).fit(rows, 1e-6 * targets)


def test_an_impossible_fit_has_no_values():
    for options in dict(C=-1), dict(sample_weight=np.r_[-1e-9, np.ones(59)]):
        machine = jax.jit(fit_svc)(RBF(0.5), X, y, **options)
        assert np.isnan(machine.decision_function(X)).all()
        assert "status=INFEASIBLE" in repr(machine)


@pytest.mark.slow
def test_nor_has_a_linear_one_or_a_regression():
    assert np.isnan(jax.jit(fit_svc)(Linear(), X, y, C=-1).decision_function(X)).all()
    assert np.isnan(jax.jit(fit_svr)(RBF(0.5), X, y, epsilon=-1).predict(X)).all()


def test_sparse_rows_with_a_fill_value_give_the_dense_result():
    rows = np.c_[spoilt(with_fill_value), np.zeros((250, 2000))]
    dense, thin = (
        SVC(gamma=1, tol=1e-6).fit(form(rows), SIDES) for form in (np.array, sparse.csr_array)
    )
    assert_allclose(thin.decision_function(rows), dense.decision_function(rows), atol=1e-4)


@pytest.mark.slow
def test_rounding_that_the_updates_of_k_beta_have_gathered_is_seen():
    verdict = badly_scaled.check_float64(1597)
    assert not verdict.certified or verdict.violation <= 2 * badly_scaled.TOL
