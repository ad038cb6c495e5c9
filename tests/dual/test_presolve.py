"""Repeated rows are solved for as one, and the result is an optimum of the problem as given."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

import jaxsvm
from jaxsvm.dual.derivative import implicit
from jaxsvm.dual.presolve import Presolve, first_equal
from jaxsvm.dual.problem import Problem
from jaxsvm.machines import solving

from reference import blobs, optimality_gap

random = np.random.default_rng(0)
DISTINCT, LABELS = blobs(25)
DRAWN = random.integers(25, size=1100)
X = DISTINCT[DRAWN]
y = np.where(random.random(1100) < 0.1, 1 - LABELS[DRAWN], LABELS[DRAWN])  # so a row may have both
WEIGHTS = random.choice([0, 0.1, 0.7, 1], 1100)


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
def test_the_values_are_libsvms(name):
    ours, theirs = (getattr(module, name)(gamma=0.5, tol=1e-9) for module in (jaxsvm, svm))
    method = "predict" if "SVR" in name else "decision_function"
    found, expected = (getattr(model.fit(X, y), method)(DISTINCT) for model in (ours, theirs))
    assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("spread", [False, True], ids=["one device", "mesh"])
def test_weighted_duplicates_are_optimal_and_start_a_later_fit(mesh, spread):
    model = jaxsvm.SVC(gamma=0.5, tol=1e-8, warm_start=True, mesh=mesh if spread else None)
    for C in 0.3, 0.6:
        coef = model.set_params(C=C).fit(X, y, WEIGHTS).machine_.dual_coef
        assert optimality_gap(rbf_kernel(X, gamma=0.5), y, coef, C * WEIGHTS) <= 2e-8
        assert abs(coef.sum()) < 1e-9 and (abs(coef) <= C * WEIGHTS).all()
        assert model.free_.sum() <= 50
    assert model.fit(X, y, WEIGHTS).steps_ == 0


def test_merging_many_blocks_changes_only_the_size(monkeypatch):
    rows, labels = (np.concatenate([part, part[:400]]) for part in blobs(1100))
    sizes, solve = [], solving.HostDriver.solve

    def spied(driver, problem, *rest):
        sizes.append(problem.size)
        return solve(driver, problem, *rest)

    monkeypatch.setattr(solving.HostDriver, "solve", spied)
    merged = jaxsvm.SVC(tol=1e-8).fit(rows, labels)
    monkeypatch.setattr(solving, "first_equal", lambda rows: np.arange(len(rows)))
    plain = jaxsvm.SVC(tol=1e-8).fit(rows, labels)
    assert sizes == [1100, 1500]
    assert_allclose(merged.decision_function(rows), plain.decision_function(rows), atol=1e-6)


def test_the_solution_has_the_derivative_that_a_search_needs(x64):
    def fitted(gamma):
        return jaxsvm.SVC(C=0.3, gamma=gamma, tol=1e-10).fit(X, y, WEIGHTS).machine_

    def offset(gamma):
        problem = replace(machine.problem, kernel=jaxsvm.kernels.RBF(gamma))
        return implicit(100, *jax.device_put((problem, machine.solution)), 1e-10).multipliers[0]

    machine, expected = fitted(0.5), (fitted(0.5001).offset - fitted(0.4999).offset) / 2e-4
    assert_allclose(jax.jit(jax.grad(offset))(0.5), expected, rtol=1e-4)


def test_a_free_sum_that_fills_its_duplicates_exactly_does_not_move_with_their_bounds(x64):
    rows, labels = np.arange(1100)[:, None] % 2, np.arange(1100) % 2
    machine = jaxsvm.SVC(kernel="linear", tol=1e-10).fit(rows, labels).machine_
    assert machine.support.sum() == 4 and not machine.free.any()

    def mass(C):
        problem = machine.problem
        problem = replace(problem, lower=C * problem.lower, upper=C * problem.upper)
        return implicit(100, *jax.device_put((problem, machine.solution)), 1e-10).coef @ labels

    assert_allclose(jax.jit(jax.value_and_grad(mass))(1.0), [2, 0], atol=1e-9)


def test_the_largest_nu_stays_feasible():
    rows, weights = DISTINCT[1 * (np.arange(1100) < 50)], np.full(1100, 0.1)
    model = jaxsvm.OneClassSVM(nu=1).fit(rows, sample_weight=weights)
    assert_allclose(model.dual_coef_[0], weights)


def test_a_hard_margin_on_wide_sparse_rows_needs_one_of_each():
    rows = sparse.random_array((25, 5000), density=0.002, format="csr", rng=0)
    model = jaxsvm.SVC(C=np.inf, gamma=0.5, tol=1e-8).fit(rows[DRAWN], LABELS[DRAWN])
    expected = svm.SVC(C=1e6, gamma=0.5, tol=1e-8).fit(rows.toarray(), LABELS)
    assert len(model.support_) == len(expected.support_)
    assert_allclose(model.decision_function(rows), expected.decision_function(rows.toarray()), 1e-5)


def test_rows_that_differ_by_too_little_for_their_keys_stay_apart():
    rows, ones = np.array([[1e30, 0], [1e30, 1], [1e30, 0], [1e30, 0]]), np.ones(4)
    problem = Problem(None, None, np.array([1.0, 1, -1, 1]), 0 * ones, ones, np.zeros(1))
    assert_array_equal(Presolve.of(problem, first_equal(rows)).place, [0, 1, 2, 0])
    assert_array_equal(first_equal(sparse.csr_array(rows)), [0, 1, 0, 0])


def test_variables_with_a_term_on_the_diagonal_stay_apart():
    ones, diagonal = np.ones(4), np.array([0, 0.5, 0.5, 0])
    problem = Problem(None, None, ones, 0 * ones, ones, np.zeros(1), diagonal)
    assert_array_equal(Presolve.of(problem, np.zeros(4, int)).place, [0, 1, 2, 0])
