"""The functions of the other formulations: values, derivatives, `vmap` and warm starts."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import Status, fit_multiclass, fit_nu_svc, fit_nu_svr, fit_one_class, fit_svdd, fit_svr
from jaxsvm.kernels import RBF, Linear, Polynomial, Precomputed
from jaxsvm.runtime.settings import enable_x64

from reference import blobs, differences

pytestmark = pytest.mark.usefixtures("x64")

X, y = blobs()
NEW = blobs(5, seed=1)[0]
THREE, TARGETS = np.arange(60) % 3, np.sin(X[:, 0]) + X[:, 1]
WEIGHTS = np.random.default_rng(0).uniform(0.5, 1.5, 60) * (np.arange(60) > 3)

# Each takes a kernel, rows, two parameters and a scale for the targets.
FITS = {
    "nu_svc": lambda k, X, a, b, s, **o: fit_nu_svc(k, X, y, nu=a, **o),
    "svr": lambda k, X, a, b, s, **o: fit_svr(k, X, s * TARGETS, epsilon=a / 2, C=b, **o),
    "nu_svr": lambda k, X, a, b, s, **o: fit_nu_svr(k, X, s * TARGETS, nu=a, C=b, **o),
    "one_class": lambda k, X, a, b, s, **o: fit_one_class(k, X, nu=a, **o),
    "svdd": lambda k, X, a, b, s, **o: fit_svdd(k, X, nu=a, **o),
    "ovr": lambda k, X, a, b, s, **o: fit_multiclass(k, X, THREE, C=b, **o),
    "ovo": lambda k, X, a, b, s, **o: fit_multiclass(k, X, THREE, C=b, strategy="ovo", **o),
}
PEERS = {
    "nu_svc": (svm.NuSVC(nu=0.43), y, "decision_function"),
    "svr": (svm.SVR(epsilon=0.215, C=2), TARGETS, "predict"),
    "nu_svr": (svm.NuSVR(nu=0.43, C=2), TARGETS, "predict"),
    "one_class": (svm.OneClassSVM(nu=0.43), y, "decision_function"),
    "ovo": (svm.SVC(C=2, decision_function_shape="ovo"), THREE, "decision_function"),
}


def fitted(name, **options):
    return FITS[name](
        RBF(0.5), X, 0.43, 2.0, 1.0, **dict(sample_weight=WEIGHTS, tol=1e-11) | options
    )


@pytest.mark.parametrize("name", PEERS)
def test_values_match_scikit_learn(name):
    peer, targets, method = PEERS[name]
    peer.set_params(gamma=0.5, tol=1e-9).fit(X[4:], targets[4:], WEIGHTS[4:])
    machine = fitted(name)
    found = machine.pairwise(NEW) if name == "ovo" else machine.decision_function(NEW)
    assert_allclose(found, getattr(peer, method)(NEW), atol=1e-5)
    assert_allclose(rbf_kernel(NEW, X, 0.5) @ machine.dual_coef.T + machine.intercept, found)
    assert_array_equal(np.flatnonzero(machine.support), np.sort(peer.support_) + 4)


def test_each_class_against_the_rest_is_a_binary_machine():
    peers = (svm.SVC(C=2, gamma=0.5, tol=1e-9).fit(X, c == THREE, WEIGHTS) for c in range(3))
    expected = np.transpose([peer.decision_function(NEW) for peer in peers])
    assert_allclose(fitted("ovr").decision_function(NEW), expected, atol=1e-5)
    assert_array_equal(fitted("ovr").predict(NEW), expected.argmax(1))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", FITS)
def test_the_gap_closes_and_a_warm_start_has_nothing_to_do(name):
    machine = fitted(name)
    assert machine.converged
    assert_allclose(machine.primal_objective, machine.dual_objective, rtol=1e-8)
    warm = fitted(name, init=machine.dual_coef, tol=1e-8)
    assert warm.steps == 0
    assert_allclose(warm.decision_function(NEW), machine.decision_function(NEW), atol=1e-7)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", FITS)
def test_derivatives_under_vmap_match_central_differences(name):
    def outputs(point):
        gamma, a, b, scale, stretch, tilt = point
        kernel = RBF(gamma) + Polynomial(2, 0.1, 1.0)
        options = dict(sample_weight=WEIGHTS * (1 + tilt * y), tol=1e-12)
        machine = FITS[name](kernel, X * jnp.array([stretch, 1, 1]), a, b, scale, **options)
        radius = machine.radius if name == "svdd" else 0
        return jnp.r_[machine.decision_function(NEW).ravel(), radius]

    points = jnp.array([[0.5, 0.43, 2.0, 1.0, 1.0, 0.1], [0.2, 0.61, 0.7, 2.0, 0.8, 0.3]])
    plain = jax.jit(outputs)
    expected = [differences(plain, point) for point in points]
    assert_allclose(jax.jit(jax.vmap(jax.jacrev(outputs)))(points), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["svr", "svdd", "ovo"])
def test_a_stack_of_linear_machines_has_its_planes(name):
    rows = jnp.stack([X, 2 * X + 9])
    stack = jax.vmap(lambda X: FITS[name](Linear(), X, 0.43, 2.0, 1.0))(rows)
    found = stack.pairwise(NEW).mT if name == "ovo" else stack.decision_function(NEW)
    products = stack.coef @ NEW.T
    products = 2 * products - (NEW**2).sum(1) if name == "svdd" else products
    assert_allclose(found, products + stack.intercept[..., None], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ovr", "ovo"])
def test_traced_labels_absent_classes_and_labels_that_do_not_fit(strategy):
    options = dict(n_classes=4, strategy=strategy, max_class_size=32, tol=1e-9)
    fit = partial(fit_multiclass, Precomputed(), rbf_kernel(X, gamma=0.5), **options)
    labels = np.stack([2 * y + 1, THREE, THREE + 2, np.arange(60) < 20])
    stack = jax.vmap(fit)(labels)
    overflow = Status.INFEASIBLE if strategy == "ovo" else Status.CONVERGED
    assert stack.status.tolist() == [
        Status.CONVERGED,
        Status.CONVERGED,
        Status.INFEASIBLE,
        overflow,
    ]
    scores = stack.decision_function(rbf_kernel(NEW, X, 0.5))[0]
    f = svm.SVC(gamma=0.5, tol=1e-9).fit(X, y).decision_function(NEW)
    assert_allclose(scores, np.c_[-abs(f) - 1, -f, -abs(f) - 1, f], atol=1e-5)


@pytest.mark.parametrize("name", ["nu_svc", "nu_svr", "one_class", "svdd"])
def test_an_impossible_nu_is_infeasible(name):
    def fit(nu):
        return FITS[name](RBF(0.5), X, nu, 2.0, 1.0, sample_weight=WEIGHTS, tol=1e-11)

    for nu in 1.5, -0.1:
        assert jax.jit(fit)(nu).status == Status.INFEASIBLE
        with pytest.raises(ValueError, match="nu must be from 0 to 1"):
            fit(nu)


def test_pairs_of_classes_work_in_one_precision_after_the_other():
    rows, labels = np.arange(7.0)[:, None], np.arange(7)
    with enable_x64(False):
        machine = fit_multiclass(RBF(1.0), rows, labels, strategy="ovo")
        assert machine.predict(rows).tolist() == labels.tolist()
    assert machine.predict(rows[:3]).tolist() == [0, 1, 2]


@pytest.mark.slow
def test_a_margin_as_narrow_as_tol_is_resolved_and_a_missing_one_is_reported():
    peer = svm.NuSVC(nu=0.2, gamma=0.1, tol=1e-12).fit(X, y)
    machine = fit_nu_svc(RBF(0.1), X, y, nu=0.2)
    assert machine.converged and machine.rho < 2e-3
    assert_allclose(machine.decision_function(X), peer.decision_function(X), atol=0.2)
    assert fit_nu_svc(RBF(0.1), X[np.arange(60) // 2], y, nu=0.2).status == Status.INFEASIBLE
