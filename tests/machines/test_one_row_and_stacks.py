"""A machine as a function of one row, a stack's indexing, and estimators under tracing."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsvm import (
    SVC,
    SVR,
    GradientSearchCV,
    LinearSVC,
    compact,
    fit_multiclass,
    fit_primal,
    fit_svc,
    fit_svdd,
)
from jaxsvm.kernels import RBF, OnColumns

from reference import blobs

X, y = blobs()
FITS = {
    "svc": lambda C: fit_svc(RBF(0.5), X, y, C=C),
    "svdd": lambda C: fit_svdd(RBF(0.5), X, nu=C / 4),
    "classes": lambda C: fit_multiclass(RBF(0.5), X, np.arange(len(X)) % 3, n_classes=3, C=C),
    "primal": lambda C: fit_primal(X, y, C=C),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", [*FITS, "stored"])
def test_grad_and_vmap_of_a_machine_on_one_row(name, x64):
    machine = FITS[name](1.0) if name in FITS else compact(SVC().fit(X, y)).machine_
    values = machine.decision_function(X)
    assert_allclose(jax.vmap(machine)(X), values, atol=1e-9)
    assert_array_equal(machine.predict([*X[3]]), machine.predict(X)[3], strict=True)
    steps = 1e-6 * np.eye(3)
    expected = (machine(X[0] + steps) - machine(X[0] - steps)) / 2e-6
    assert_allclose(jax.jacrev(machine)(X[0]).T, expected, atol=1e-6)


@pytest.mark.slow
def test_one_row_that_is_a_dict():
    machine = fit_svc(OnColumns(RBF(), "a"), dict(a=X, b=y), y)
    gradient = jax.grad(machine.decision_function)(dict(a=X[0], b=1.0))
    assert_allclose(gradient["a"], jax.grad(fit_svc(RBF(), X, y))(X[0]), atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS)
def test_a_stack_is_indexed_like_an_array(name):
    stack = jax.vmap(FITS[name])(np.array([0.5, 1.0, 2.0]))
    values = stack(X)
    assert_allclose([machine(X) for machine in stack], values, atol=1e-5)
    assert_allclose(stack[1:](X[0]), values[1:, 0], atol=1e-5)
    assert_allclose(jax.jit(lambda k: stack[k](X))(2), values[-1], atol=1e-5)
    with pytest.raises(TypeError, match="one machine"):
        stack[0][0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: SVC(C=a).fit(X, y), "fit_svc"),
        (lambda a: SVR(kernel=RBF(a)).fit(X, y), "fit_svr"),
        (lambda a: LinearSVC().fit(a * X, y), "fit_primal"),
        (lambda a: GradientSearchCV(SVC()).fit(a * X, y), "cv_loss"),
        (lambda a: SVC().fit(X, y).decision_function(a * X), "machine_"),
        (lambda a: LinearSVC().fit(X, y).predict(a * X), "machine_"),
    ],
)
def test_a_traced_estimator_names_the_function_to_use(call, message):
    for transform in jax.jit, jax.grad:
        with pytest.raises(TypeError, match=message):
            transform(call)(1.0)
