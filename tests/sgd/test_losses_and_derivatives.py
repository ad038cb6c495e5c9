"""The logistic loss, a user's own, and derivatives from the optimality conditions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse
from sklearn import svm
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.multiclass import OneVsRestClassifier

from jaxsvm import PrimalSVC, PrimalSVR, fit_primal, load, save

from reference import blobs

X, y = blobs()
TARGET = X @ [1, -2, 0.5] + np.random.default_rng(0).normal(size=len(y))


def regression():
    return LogisticRegression(tol=1e-12, solver="newton-cholesky")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("loader", [load_iris, load_breast_cancer])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_logistic_loss_is_logistic_regression(loader, form, tmp_path):
    rows, labels = loader(return_X_y=True)
    save(PrimalSVC(loss="logistic").fit(form(rows), labels), tmp_path / "model.npz")
    model, peer = load(tmp_path / "model.npz"), OneVsRestClassifier(regression()).fit(rows, labels)
    assert_allclose(model.decision_function(rows), peer.decision_function(rows), atol=0.01)
    assert_allclose(model.predict_proba(rows), peer.predict_proba(rows), atol=0.01)
    assert not hasattr(PrimalSVC(), "predict_proba")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("loss", ["logistic", optax.losses.sigmoid_binary_cross_entropy])
def test_the_function_and_its_derivatives_are_logistic_regressions(loss, x64):
    labels = 1.0 * (y > 0)

    def values(C):
        return fit_primal(X, labels, C=C, loss=loss)(X)

    low, middle, high = (
        regression().fit(X, y, np.full(len(y), C)).decision_function(X) for C in (0.999, 1, 1.001)
    )
    assert_allclose(values(1.0), middle, atol=0.02)
    assert_allclose(jax.jacrev(values)(1.0), (high - low) / 2e-3, atol=1e-4)
    assert_allclose(jax.hessian(values)(1.0), (high - 2 * middle + low) / 1e-6, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["hinge", "epsilon_insensitive"])
def test_a_kinked_loss_has_the_derivative_of_libsvms_optimum(loss, x64):
    kind, targets = (svm.SVC, y) if loss == "hinge" else (svm.SVR, TARGET)

    def ours(point):
        return fit_primal(X * jnp.array([point[1], 1, 1]), targets, C=point[0], loss=loss)(X[:5])

    def theirs(point):
        model = kind(kernel="linear", C=point[0], tol=1e-12).fit(X * [point[1], 1, 1], targets)
        return X[:5] @ model.coef_[0] + model.intercept_

    point = np.array([0.3, 1.0])
    expected = [(theirs(point + step) - theirs(point - step)) / 2e-3 for step in 1e-3 * np.eye(2)]
    for derivative in jax.jacrev(ours), jax.jit(jax.jacfwd(ours)):
        assert_allclose(derivative(point).T, expected, rtol=0.02, atol=0.01)
    assert_allclose(jax.jvp(ours, [point], [point])[0], theirs(point), atol=2e-3)
    objective = jax.grad(lambda C: fit_primal(X, targets, C=C, loss=loss).history[-1])(0.3)
    machine = fit_primal(X, targets, C=0.3, loss=loss)
    assert_allclose(objective, (machine.history[-1] - (machine.coef**2).sum() / 2) / 0.3, rtol=0.02)


@pytest.mark.slow
def test_a_users_loss_with_kinks_is_fitted_but_has_no_derivative():
    def values(C):
        return fit_primal(X, np.where(y > 0, 1, -1), C=C, loss=optax.losses.hinge_loss)(X)

    assert_allclose(values(1.0), svm.SVC(kernel="linear").fit(X, y).decision_function(X), atol=0.1)
    assert np.isnan(jax.jacfwd(values)(1.0)).all()


@pytest.mark.slow
def test_a_users_loss_of_residuals_and_one_of_counts():
    def huber(f, y):
        return optax.losses.huber_loss(f, y, delta=1e3)

    def objective(w):
        sizes = abs(1e3 * (X @ w[:3] + w[3]) - 1e3 * TARGET)
        return (
            w[:3] @ w[:3] / 2 + np.where(sizes < 1e3, sizes**2 / 2, 1e3 * (sizes - 500)).sum() / 1e6
        )

    w = optimize.minimize(objective, np.zeros(4)).x
    model = PrimalSVR(loss=huber).fit(X, 1e3 * TARGET + 1e6)
    assert_allclose((model.predict(X) - 1e6) / 1e3, X @ w[:3] + w[3], atol=0.1)

    counts = np.random.default_rng(0).poisson(100 * np.exp(X[:, 0] / 4))
    found = fit_primal(X, counts, loss=lambda f, y: jnp.exp(f) - y * f).predict(X)
    assert_allclose(
        found, np.log(PoissonRegressor(alpha=1 / 60).fit(X, counts).predict(X)), atol=0.05
    )


def test_a_loss_must_give_a_number_for_each_row():
    with pytest.raises(ValueError, match="one number for each row"):
        PrimalSVC(loss=lambda f, y: jnp.mean((f - y) ** 2)).fit(X, y)
    with pytest.raises(ValueError, match="or a function"):
        PrimalSVR(loss="logistic").fit(X, TARGET)


@pytest.mark.slow
def test_a_loss_reads_its_outside_values_anew_and_is_differentiated_in_them(x64):
    def pinball(f, y):
        return jnp.maximum(level * (y - f), (level - 1) * (y - f))

    for level in 0.1, np.array(0.9), np.array(0.3):
        for model in fit_primal(X, TARGET, loss=pinball), PrimalSVR(loss=pinball).fit(X, TARGET):
            assert np.mean(model.predict(X) > TARGET) == pytest.approx(level, abs=0.08)

    def shifted(shift):
        return fit_primal(X, TARGET, loss=lambda f, y: (y + 2 * shift - f) ** 2).intercept

    assert_allclose([jax.grad(shifted)(1.0), jax.jit(jax.grad(shifted))(1.0)], 2)


@pytest.mark.slow
def test_the_derivative_in_float32_with_a_column_of_years():
    def first(C, shift):
        return fit_primal(X + np.array([shift, 0, 0]), y, C=C, loss="logistic").coef[0]

    assert_allclose(jax.grad(first)(1.0, 2000), jax.grad(first)(1.0, 0), rtol=0.01)
