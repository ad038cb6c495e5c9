"""Kernels of distances, kernels around other kernels, and sparse rows."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics import pairwise

from jaxsvm import SVC, fit_svc
from jaxsvm.kernels import (
    RBF,
    Laplacian,
    Linear,
    Matern,
    Normalized,
    Polynomial,
    Precomputed,
    Transformed,
)

from reference import blobs, differences

X, y = blobs()
NEW = blobs(20, seed=1)[0]
W = np.random.default_rng(0).normal(size=(3, 2))
GAMMAS = np.array([0.2, 0.5, 1.0])


def layer(params, x):
    return params["activation"](x.ravel() @ params["weights"])


def network(weights=W):
    return Transformed(RBF(0.5), layer, dict(weights=weights, activation=jnp.tanh))


KNOWN = [
    (Laplacian(0.3), lambda A, B: pairwise.laplacian_kernel(A, B, 0.3)),
    (Laplacian(GAMMAS), lambda A, B: pairwise.laplacian_kernel(A * GAMMAS, B * GAMMAS, 1)),
    *(
        (Matern(GAMMAS, nu), gp.Matern((2 * GAMMAS) ** -0.5, nu=nu))
        for nu in (0.5, 1.5, 2.5, np.inf)
    ),
    (Normalized(Linear()), pairwise.cosine_similarity),
    (network(), lambda A, B: pairwise.rbf_kernel(np.tanh(A @ W), np.tanh(B @ W), 0.5)),
]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("kernel", "reference"), KNOWN, ids=lambda value: type(value).__name__)
def test_each_form_of_a_kernel_gives_the_known_values(x64, kernel, reference):
    rows = np.r_[X, np.zeros((1, 3))]
    expected = reference(rows, rows)
    assert_allclose(kernel(rows), expected, atol=1e-9)
    assert_allclose(kernel(sparse.csr_array(rows)), expected, atol=1e-9)
    assert_allclose(kernel.pair(rows[0], rows[1]), expected[0, 1], atol=1e-9)
    assert_allclose(kernel.diagonal(kernel.prepare(jnp.array(rows))), np.diag(expected), atol=1e-9)
    ours = SVC(kernel=kernel, tol=1e-9).fit(X, y).decision_function(NEW)
    assert_allclose(
        ours, svm.SVC(kernel=reference, tol=1e-9).fit(X, y).decision_function(NEW), atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [Laplacian, *(lambda g, nu=nu: Matern(g, nu) for nu in (0.5, 1.5, 2.5))]
)
def test_the_gradient_at_a_distance_of_zero(make):
    rows = blobs(4, 50)[0][[0, 0, 1, 2]]
    by_gamma, by_rows = jax.grad(lambda g, rows: make(g)(rows)[0, 1], (0, 1))(0.3, rows)
    assert by_gamma == 0 and not by_rows.any()


@pytest.mark.slow
def test_derivatives_of_a_fit_reach_every_new_kernel(x64):
    def output(point):
        distances = Laplacian(point[0]) + Matern(point[1], 0.5) + Matern(point[1], 2.5)
        kernel = distances + Normalized(Polynomial(2, point[2], 1.0)) + network(point[3] * W)
        rows = np.r_[X[:59], X[:1]] * point[4]
        return fit_svc(kernel, rows, y, C=0.1, tol=1e-12).decision_function(NEW).sum()

    point = jnp.array([0.3, 0.4, 0.5, 1.0, 1.0])
    assert_allclose(
        jax.jit(jax.grad(output))(point), differences(jax.jit(output), point), rtol=1e-4
    )


@pytest.mark.slow
def test_transformed_keeps_what_is_no_array_static_under_every_transform():
    kernel = network(jnp.array(W))
    assert len(jax.tree.leaves(kernel)) == 2
    gradient = jax.grad(lambda kernel: kernel(X).sum())(kernel)
    assert gradient.params["activation"] is jnp.tanh and gradient.params["weights"].shape == W.shape
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf, 2 * leaf]), kernel)
    assert_allclose(jax.vmap(lambda kernel: kernel(X))(stack)[0], kernel(X), atol=1e-6)
    assert kernel == network(jnp.array(W)) != network(2 * jnp.array(W))


def test_transformed_sees_images_once_each_in_the_dtype_of_its_params():
    seen = []

    def summary(weights, image):
        assert image.dtype == weights.dtype == np.float32 and image.shape == (3, 1)
        jax.debug.callback(lambda _: seen.append(1), image)
        return image[:, 0] @ weights

    model = SVC(kernel=Transformed(RBF(0.5), summary, W.astype("f4")), tol=1e-6)
    model = clone(model).fit(X[..., None], np.arange(60) % 3)
    assert len(seen) == 64  # with the padding
    expected = svm.SVC(gamma=0.5, tol=1e-6).fit(X @ W, np.arange(60) % 3).decision_function(NEW @ W)
    assert_allclose(model.decision_function(NEW[..., None]), expected, atol=1e-3)


def test_a_fitted_transformed_kernel_pickles():
    model = SVC(kernel=Transformed(RBF(0.5), layer, dict(weights=W, activation=abs))).fit(X, y)
    assert_allclose(
        pickle.loads(pickle.dumps(model)).decision_function(X), model.decision_function(X)
    )


def test_kernels_that_cannot_exist_are_refused():
    with pytest.raises(ValueError, match="Normalise the matrix"):
        SVC(kernel=Normalized(Precomputed())).fit(X @ X.T, y)
    with pytest.raises(ValueError, match="nu must be"):
        Matern(1.0, nu=2)(X)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [(5, 130), (130, 70)])
def test_sparse_products_and_their_derivative(x64, shapes):
    A, B = (sparse.random_array((n, 300), density=0.05, rng=n) for n in shapes)
    gammas = np.linspace(0.1, 1, 300)
    assert_allclose(Linear()(A, B), (A @ B.T).toarray(), atol=1e-12)
    slopes = [
        jax.grad(lambda g, A=A, B=B: RBF(g)(A, B).sum())(gammas)
        for A, B in [(A, B), (A.toarray(), B.toarray())]
    ]
    assert_allclose(*slopes, atol=1e-10)
