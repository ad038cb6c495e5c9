"""The general programme: row map, diagonal term, two groups, and the solver's mechanics."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import Status
from jaxsvm.dual.algorithm import RUNNING, iterate, start
from jaxsvm.dual.cholesky import TiledMatrix, solve_semidefinite
from jaxsvm.dual.derivative import implicit
from jaxsvm.dual.feasible import project
from jaxsvm.dual.problem import Budget, Problem
from jaxsvm.dual.traced import cache_for, gram_of, solve
from jaxsvm.kernels import RBF
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.machines.svc import svc_problem
from jaxsvm.runtime.arrays import alternating

from reference import blobs, differences, optimality_gap

pytestmark = pytest.mark.usefixtures("x64")


def budget(tol):
    return Budget(jnp.array(tol), jnp.array(10**7, jnp.int32))


@jax.jit
def solved(problem):
    solution = solve(problem, jnp.zeros_like(problem.linear), budget(1e-10), 100)
    return implicit(100, problem, solution, jnp.array(1e-10))


def nu_regression(X, targets, gamma, C, nu, ridge=0.0):
    """Two variables per row, in two groups: the parts above and below the tube."""
    n = len(X)
    group = jnp.repeat(jnp.arange(2), n)
    return Problem(
        RBF(gamma),
        X,
        linear=jnp.tile(targets, 2),
        lower=-C * group,
        upper=C * (1 - group),
        totals=C * nu * n / 2 * jnp.array([1, -1]),
        diagonal=jnp.full(2 * n, ridge),
        row_map=jnp.tile(jnp.arange(n), 2),
        group=group,
    )


def noisy_wave(n):
    X = blobs(n)[0]
    return X, np.sin(X[:, 0]) + 0.3 * np.random.default_rng(1).normal(size=n)


@pytest.mark.slow
@pytest.mark.parametrize("n", [40, 900], ids=["one block", "many blocks"])
def test_row_map_and_two_groups_give_nu_regression(n):
    X, targets = noisy_wave(n)
    solution = solved(nu_regression(X, targets, 0.5, 2.0, 0.4))
    peer = svm.NuSVR(nu=0.4, C=2.0, gamma=0.5, tol=1e-8).fit(X, targets)
    predicted = rbf_kernel(X, X, 0.5) @ solution.coef.reshape(2, n).sum(0)
    assert solution.status == Status.CONVERGED
    assert_allclose(predicted + solution.multipliers.mean(), peer.predict(X), atol=1e-4)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("n", [40, 900], ids=["one block", "many blocks"])
@pytest.mark.parametrize("seed", range(4))
def test_random_programmes_meet_the_optimality_conditions(n, seed):
    random = np.random.default_rng(seed)
    X, targets = noisy_wave(n)
    live, group = random.random(2 * n) < 0.9, random.integers(2, size=2 * n)
    lower, upper = live * -random.random(2 * n), live * random.random(2 * n)
    diagonal, row_map = random.random(2 * n) / 10, random.integers(n, size=2 * n)
    linear, totals = random.normal(size=2 * n), random.normal(size=2)
    changes = dict(linear=linear, lower=lower, upper=upper, totals=totals)
    changes |= dict(diagonal=diagonal, row_map=row_map, group=group)
    solution = solved(dataclasses.replace(nu_regression(X, targets, 0.5, 2.0, 0.4), **changes))

    coef = np.asarray(solution.coef)
    excess = linear - rbf_kernel(X[row_map], gamma=0.5) @ coef - diagonal * coef
    excess -= np.asarray(solution.multipliers)[group]
    assert np.all((lower <= coef) & (coef <= upper))
    assert_allclose(np.bincount(group, coef), totals, atol=1e-11)
    assert excess[coef < upper].max() < 2e-10 and excess[coef > lower].min() > -2e-10


def test_unreachable_totals_are_infeasible():
    assert solved(nu_regression(*noisy_wave(40), 0.5, 2.0, 2.5)).status == Status.INFEASIBLE


@pytest.mark.slow
def test_derivatives_reach_every_part_of_the_programme():
    X, targets = noisy_wave(40)

    @jax.jit
    def outputs(point, upper_total):
        gamma, C, nu, ridge, stretch = point
        problem = nu_regression(X, stretch * targets, gamma, C, nu, ridge)
        totals = jnp.where(jnp.array([upper_total, False]), 5 * C, problem.totals)
        solution = solved(dataclasses.replace(problem, totals=totals))
        return jnp.concatenate([solution.coef, solution.multipliers]), solution.coef[:40]

    jacobian = jax.jit(jax.jacrev(outputs, has_aux=True))
    point = np.array([0.5, 2.0, 0.4, 0.01, 1.0])
    expected = differences(lambda p: outputs(p, False)[0], point)
    assert_allclose(jacobian(point, False)[0], expected, rtol=1e-4, atol=1e-4)

    # A small C leaves the first group with five bounded variables and no free one.
    point = np.array([0.5, 2.0**-7, 0.41, 0.01, 1.0])
    found, first_group = jacobian(point, True)
    assert set(first_group.tolist()) == {0, 2.0**-7}
    assert_allclose(found, differences(lambda p: outputs(p, True)[0], point), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_projection_is_feasible_and_leaves_feasible_points_alone(seed):
    problem = nu_regression(*noisy_wave(40), 0.5, 2.0, 0.4)
    random = np.random.default_rng(seed)
    coef, feasible = jax.jit(project)(problem, random.normal(size=80) * 10.0 ** (seed - 2))
    assert feasible and np.all((problem.lower <= coef) & (coef <= problem.upper))
    assert_allclose(coef.reshape(2, 40).sum(1), problem.totals)
    assert_allclose(jax.jit(project)(problem, coef)[0], coef, atol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "form", "cached"),
    [(5, np.asarray, False), (200, np.asarray, True), (16, SparseRows.of, True)],
    ids=["shrinking", "row cache", "sparse rows"],
)
def test_pauses_change_nothing_and_the_end_is_optimal(features, form, cached):
    X, y = blobs(4200, features, distance=1 / features**0.5)
    gamma, rows = 1 / features, jax.device_put(form(X))
    problem = svc_problem(RBF(gamma), rows, jnp.array(y, float), jnp.array(5.0), jnp.ones(len(y)))
    gram = gram_of(problem)
    first, cache = jax.jit(lambda: start(problem, gram, jnp.zeros(len(y))))(), cache_for(gram, 70)

    @jax.jit
    def advance(state, cache, iterations):
        def step(carry):
            return *iterate(problem, gram, *carry[:2], budget(1e-6)), carry[2] - 1

        def going(carry):
            return (carry[0].status == RUNNING) & (carry[2] > 0)

        return jax.lax.while_loop(going, step, (state, cache, iterations))[:2]

    whole, filled = advance(first, cache, 10**6)
    state, shrunk = first, False
    while state.status == RUNNING:
        state, cache = advance(state, cache, 1)
        shrunk |= state.steps > 0 and not state.decomposition.active.all()

    jax.tree.map(assert_array_equal, state, whole)
    assert optimality_gap(rbf_kernel(X, gamma=gamma), y, whole.coef, 5.0) <= 1e-6
    assert filled.written > len(filled.values) if cached else shrunk


@pytest.mark.parametrize("size", [7, 128, 1024])
def test_alternating_lists_each_weight_once_and_balances_every_stride(size):
    weights = np.random.default_rng(0).choice([-1.0, 0, 1], 900, p=[0.3, 0.3, 0.4])
    index = np.asarray(alternating(jnp.asarray(weights), size))
    listed = index[index < 900]
    assert len(set(listed)) == len(listed) == min(size, np.count_nonzero(weights))
    assert weights[listed].all()
    paired = listed[: 2 * min((weights > 0).sum(), (weights < 0).sum())]
    for stride in 1, 2, 8, 16:
        assert abs(weights[paired[::stride]].cumsum()).max() <= 1


def test_a_singular_system_is_solved_and_an_indefinite_one_is_nan():
    vectors = np.random.default_rng(0).normal(size=(8, 3)) / 2
    matrix, right = vectors @ vectors.T, vectors[:, :1].T
    checks = np.ones(1), np.zeros(8, bool)
    assert_allclose(
        solve_semidefinite(TiledMatrix.of(matrix), right, *checks) @ matrix, right, atol=1e-10
    )
    assert np.isnan(
        solve_semidefinite(TiledMatrix.of(matrix - np.eye(8) / 10), right, *checks)
    ).all()
    # Rows that only rounding makes dependent must not be dropped in silence.
    assert np.isnan(
        solve_semidefinite(TiledMatrix.of(matrix), right + 1, np.ones(1), np.ones(8, bool))
    ).all()
