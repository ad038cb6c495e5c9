"""Derivatives where β is one optimum of many, as on rows of small integers with a round C."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsvm
from jaxsvm.kernels import Linear

pytestmark = pytest.mark.usefixtures("x64")

NEW = np.array([[0, 0], [1, 0], [0, 1], [2, 1], [0.5, 1.5]])
MIX = np.random.default_rng(0).normal(size=16)


def svc(X, y, C, **options):
    return jaxsvm.fit_svc(Linear(), X, y, C=C, **options)


def nu_svc(X, y, C, **options):
    return jaxsvm.fit_nu_svc(Linear(), X + y[:, None], y, nu=C / 4, **options)


def svr(X, y, C, **options):
    return jaxsvm.fit_svr(Linear(), X, y, C=C, epsilon=0.25, **options)


def one_class(X, y, C, **options):
    return jaxsvm.fit_one_class(Linear(), X + 1, nu=C / 4, **options)


def pairs(X, y, C, **options):
    return jaxsvm.fit_multiclass(Linear(), X, y, n_classes=2, strategy="ovo", C=C, **options)


def test_copies_that_fill_their_bounds_exactly_do_not_move_with_C():
    def at_one(C):
        machine = jaxsvm.fit_svc(Linear(), [[0]] * 3 + [[1]] * 3, [0] * 3 + [1] * 3, C=C)
        return machine.decision_function([[1]])[0]

    assert_allclose(jax.jit(jax.value_and_grad(at_one))(1.0), [1, 0], atol=1e-12)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("fit", [svc, nu_svc, svr, one_class, pairs])
def test_the_gradient_is_the_slope_wherever_both_sides_agree(fit):
    @jax.jit
    @jax.value_and_grad
    def outcome(t, direction, X, y, C):
        machine = fit(X, y, C + t * direction[0], sample_weight=1 + t * direction[1:], tol=1e-12)
        values = machine.decision_function(NEW).ravel()
        # A nu that leaves no margin has no solution, and so no slope.
        missing = jnp.where(machine.status == jaxsvm.Status.INFEASIBLE, jnp.nan, 0)
        return values @ MIX[: len(values)] + machine.dual_objective.sum() + missing

    random, step, smooth = np.random.default_rng(0), 1e-6, 0
    for case in range(200):
        X, y = 1.0 * random.integers(2 + case % 3 // 2, size=(12, 2)), np.arange(12) % 2
        y[4:] = X[4:].sum(1) + random.normal(size=8) / 2 > 1
        direction = np.r_[1.0, np.zeros(12)] if case % 2 else np.r_[0, random.normal(size=12)]
        problem = direction, X, y, random.choice([0.25, 0.5, 1.0])
        (before, _), (value, found), (after, _) = (outcome(t, *problem) for t in (-step, 0.0, step))
        if abs(after - 2 * value + before) < 1e-4 * step:
            smooth += 1
            assert_allclose(found, (after - before) / (2 * step), 1e-4, 1e-4, err_msg=str(problem))
    assert smooth >= 100
