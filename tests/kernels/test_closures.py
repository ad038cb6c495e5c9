"""Kernels whose code reads values from outside them, as globals or through a closure."""

import pickle
import subprocess
import sys
from copy import deepcopy

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import svm

import jaxsvm
from jaxsvm import SVC, fit_svc
from jaxsvm.kernels import RBF, Kernel, Linear, Transformed, positive

from reference import blobs, compilations, slope

X, y = blobs()
NEW = blobs(20, seed=1)[0]
FIRST, SECOND = np.random.default_rng(0).normal(size=(2, 3, 2))
W, SCALE = FIRST, 1.0


def projected(_, x):
    return SCALE * x @ W


class InPair(Kernel):
    def pair(self, a, b):
        return jnp.exp(-jnp.sum(projected(None, a - b) ** 2))


class InPrepare(RBF):
    def prepare(self, X):
        return super().prepare(projected(None, X))


KERNELS = {
    "transformed": lambda: Transformed(RBF(), projected),
    "pair": InPair,
    "prepare": InPrepare,
    "nested": lambda: 0.5 * InPair() + 0.5 * Transformed(InPair(), unchanged),
}


def unchanged(_, x):
    return x


def peer(weights):
    return svm.SVC(gamma=1, tol=1e-6).fit(X @ weights, y).decision_function(NEW @ weights)


def estimator(kernel):
    return SVC(kernel=kernel).fit(X, y)


def function(kernel):
    return fit_svc(kernel, X, y)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("fit", [estimator, function])
def test_each_fit_reads_a_global_array_anew_and_keeps_it(name, fit, monkeypatch):
    kernel = KERNELS[name]()
    first = fit(kernel)
    monkeypatch.setitem(globals(), "W", SECOND)
    assert_allclose(first.decision_function(NEW), peer(FIRST), atol=5e-3)
    with compilations() as compiled:
        found = fit(kernel).decision_function(NEW)
    assert_allclose(found, peer(SECOND), atol=5e-3)
    assert not compiled
    assert getattr(first, "kernel_", kernel) == kernel


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformed", "pair"])
@pytest.mark.parametrize("fit", [estimator, function])
def test_so_it_does_a_global_number(name, fit, monkeypatch):
    first = fit(KERNELS[name]())
    monkeypatch.setitem(globals(), "SCALE", 0.3)
    assert_allclose(fit(KERNELS[name]()).decision_function(NEW), peer(0.3 * W), atol=5e-3)
    assert_allclose(first.decision_function(NEW[:7]), peer(W)[:7], atol=5e-3)


def test_a_global_function_may_be_compiled_anew():
    kernel = Transformed(RBF(), lambda _, x: network(x))
    for weights in FIRST, SECOND:
        network = jax.jit(lambda x, weights=weights: x @ weights.copy())
        assert_allclose(estimator(kernel).decision_function(NEW), peer(weights), atol=5e-3)


@pytest.mark.slow
def test_sparse_rows_and_a_loaded_model_read_the_present_array(monkeypatch):
    for weights in FIRST, SECOND:
        monkeypatch.setitem(globals(), "W", weights)
        rows = sparse.hstack([X, sparse.csr_array((60, 500))], "csr")
        model = SVC(kernel=Transformed(RBF(), first_columns)).fit(rows, y)
        new = sparse.hstack([NEW, sparse.csr_array((20, 500))], "csr")
        for fitted in model, pickle.loads(pickle.dumps(model)):
            assert_allclose(fitted.decision_function(new), peer(weights), atol=5e-3)


def first_columns(_, x):
    return x[:3] @ W


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "model",
    [
        SVC(kernel=KERNELS["transformed"]()),
        SVC(kernel=InPair()),
        SVC(kernel=InPrepare()),
        jaxsvm.KernelPCA(2, kernel=KERNELS["transformed"]()),
        jaxsvm.PrimalSVC(kernel=KERNELS["transformed"](), random_state=0),
        jaxsvm.GradientSearchCV(SVC(kernel=KERNELS["transformed"]()), cv=2, max_evaluations=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_an_estimators_float64_leaves_the_users_array_alone(model, monkeypatch):
    monkeypatch.setitem(globals(), "W", FIRST.copy())
    model.fit(X, y)
    getattr(model, "predict", getattr(model, "transform", None))(X)
    product = jnp.ones((3, 3)) @ W
    assert product.dtype == np.float32
    assert_allclose(product[0], W.sum(0), rtol=1e-6)


def scaled_rows(g):
    return Transformed(RBF(), lambda _, x: x * g)


def scaled_pair(g):
    class Scaled(Kernel):
        def pair(self, a, b):
            return jnp.exp(-jnp.sum((g * (a - b)) ** 2))

    return Scaled()


def scaled_prepare(g):
    class Scaled(RBF):
        def prepare(self, X):
            return super().prepare(g * X)

    return Scaled()


def reference_values(g):
    return svm.SVC(gamma=float(g) ** 2, tol=1e-12).fit(X, y).decision_function(NEW)


@pytest.mark.slow
@pytest.mark.parametrize("make", [scaled_rows, scaled_pair, scaled_prepare])
def test_transforms_reach_a_value_that_the_kernel_closes_over(x64, make):
    def values(g):
        return fit_svc(make(g), X, y, tol=1e-10).decision_function(NEW)

    expected = slope(reference_values, 0.7, 1.0, step=1e-3)
    assert_allclose(jax.jvp(values, (0.7,), (1.0,))[1], expected, atol=1e-3)
    assert_allclose(jax.grad(jax.jit(lambda g: values(g).sum()))(0.7), expected.sum(), rtol=1e-3)
    found = jax.vmap(values)(jnp.array([0.7, 1.2]))
    assert_allclose(found, [*map(reference_values, (0.7, 1.2))], atol=1e-5)


@pytest.mark.slow
def test_a_stack_of_machines_keeps_the_values_that_were_mapped_over():
    stack = jax.vmap(lambda g: fit_svc(scaled_rows(g), X, y))(jnp.array([0.7, 1.2]))
    assert_allclose(stack.decision_function(NEW), [*map(reference_values, (0.7, 1.2))], atol=5e-3)


@pytest.mark.slow
def test_they_reach_it_with_several_classes_on_a_mesh(x64, mesh):
    def total(g):
        machine = jaxsvm.fit_multiclass(scaled_rows(g), X, np.arange(60) % 3, tol=1e-10, mesh=mesh)
        return jnp.sin(machine.decision_function(NEW)).sum()

    assert_allclose(jax.grad(total)(0.7), slope(total, 0.7, 1.0), rtol=1e-4)


def test_a_python_float_in_params_has_a_gradient():
    kernel = Transformed(Linear(), lambda p, x: p["scale"] * x[: p["n"]], dict(scale=3.0, n=2))
    found = jax.grad(lambda kernel: kernel(X).sum())(kernel).params
    assert_allclose(found["scale"], 2 * 3 * (X[:, :2] @ X[:, :2].T).sum(), rtol=1e-5)
    assert found["n"] == 2


def branching(params, x):
    return x @ params["weights"] if params["rate"] < 0.5 else 0 * x


@pytest.mark.slow_after_first
@pytest.mark.parametrize("fit", [estimator, function])
def test_a_function_may_still_branch_on_a_python_float(fit):
    model = fit(Transformed(RBF(), branching, dict(weights=FIRST, rate=0.1)))
    assert_allclose(model.decision_function(NEW), peer(FIRST), atol=5e-3)
    loaded = pickle.loads(pickle.dumps(model))
    assert_allclose(loaded.decision_function(NEW), peer(FIRST), atol=5e-3)


@pytest.mark.slow
def test_a_class_that_is_sent_to_a_worker_keeps_its_fields():
    class Gaussian(Kernel):
        gamma: float = positive(1.0)

        def pair(self, a, b):
            return jnp.exp(-self.gamma * jnp.sum((a - b) ** 2))

    code = (
        "import pickle, sys; model, X, y = pickle.load(sys.stdin.buffer);"
        "pickle.dump(model.fit(X, y).decision_function(X), sys.stdout.buffer)"
    )
    sent = cloudpickle.dumps((SVC(kernel=Gaussian(0.1)), X, y))
    found = subprocess.run(
        [sys.executable, "-c", code], input=sent, capture_output=True, check=True
    )
    expected = svm.SVC(gamma=0.1).fit(X, y).decision_function(X)
    assert_allclose(pickle.loads(found.stdout), expected, atol=5e-3)


@pytest.mark.slow
def test_a_search_tunes_a_kernel_that_closes_over_a_key_and_an_array():
    key = jax.random.key(0)

    def closing(_, x):
        return x @ (FIRST * jax.random.bernoulli(key, 1.0, FIRST.shape))

    def search(kernel, rows):
        options = dict(params=["kernel__kernel__gamma"], cv=2, max_evaluations=3)
        return jaxsvm.GradientSearchCV(SVC(kernel=kernel), **options).fit(rows, y)

    found = search(Transformed(RBF(), closing), X)
    expected = search(Transformed(RBF(), unchanged), X @ FIRST)
    assert_allclose(found.decision_function(X), expected.decision_function(X @ FIRST), atol=1e-3)


@pytest.mark.parametrize("copied", [jaxsvm.compact, deepcopy])
def test_a_copy_keeps_the_values_that_the_fit_read(copied, monkeypatch):
    model = SVC(kernel=Transformed(RBF(), projected, None)).fit(X, y)
    expected = model.decision_function(NEW)
    monkeypatch.setitem(globals(), "W", SECOND)
    assert_allclose(copied(model).decision_function(NEW), expected)
    assert_allclose(jax.jit(model.machine_.decision_function)(NEW), expected, atol=1e-4)


class WithConstants(Kernel):
    gamma: float = positive(0.5)

    def pair(self, a, b):
        return jnp.exp(-self.gamma * jnp.sum(np.array([1.0, 2.0, 3.0]) * (a - b) ** 2))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "fitted",
    [lambda kernel: SVC(kernel=kernel).fit(X, y).kernel_, lambda k: fit_svc(k, X, y).kernel],
    ids=["estimator", "function"],
)
def test_a_fitted_kernel_has_only_the_leaves_of_the_given_one(fitted):
    halved = jax.tree.map(lambda a, b: (a + b) / 4, fitted(WithConstants()), WithConstants())
    assert_allclose(halved(X), WithConstants(0.25)(X), atol=1e-6)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "scaled", [lambda p, x: np.sqrt(p["s"]) * x, lambda p, x: 2 * x if p["s"] > 0 else x]
)
def test_a_float_whose_value_is_needed_stays_static(scaled):
    model = SVC(kernel=Transformed(RBF(0.1), scaled, dict(s=4.0, unused=np.ones(1))), tol=1e-6)
    expected = svm.SVC(gamma=0.4, tol=1e-6).fit(X, y).decision_function(NEW)
    assert_allclose(model.fit(X, y).decision_function(NEW), expected, atol=1e-4)
    search = jaxsvm.GradientSearchCV(model, cv=2, max_evaluations=3).fit(X, y)
    assert search.best_estimator_.kernel_.params["s"] == 4
