import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.kernel_approximation import Nystroem
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import features
from jaxsvm.kernels import RBF, Linear, Polynomial

from reference import blobs, differences

X, _ = blobs()
KEY = jax.random.key(0)
MAPS = {
    "similarity": lambda kernel: features.similarity(kernel, X, X[:8]),
    "nystroem": lambda kernel: features.nystroem(kernel, X, X[:8]),
    "fourier": lambda kernel: features.fourier(kernel, X, KEY, 7),
}


def test_similarity_is_the_kernel_against_each_landmark():
    assert_allclose(features.similarity(RBF(0.3), X, X[:8]), rbf_kernel(X, X[:8], 0.3), atol=1e-5)


def test_nystroem_gives_the_inner_products_of_scikit_learns(x64):
    peer = Nystroem(gamma=0.3, n_components=20, random_state=0).fit(X)
    ours, theirs = features.nystroem(RBF(0.3), X, peer.components_), peer.transform(X)
    assert_allclose(ours @ ours.T, theirs @ theirs.T, atol=1e-9)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "kernel", [RBF(0.3), RBF(1e-4), Linear(), Polynomial(2, 0.1, 1.0)], ids=str
)
@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-10), (np.float32, 1e-3)])
def test_nystroem_is_exact_on_its_landmarks_even_if_they_repeat(x64, kernel, dtype, error):
    rows = X.astype(dtype)
    mapped = features.nystroem(kernel, rows, np.r_[rows, rows])
    assert mapped.dtype == dtype
    assert_allclose(mapped @ mapped.T, kernel(X), atol=error)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [RBF(0.3), RBF(np.array([1, 0.1, 0])), 2 * RBF(0.3)], ids=str)
def test_fourier_approaches_the_kernel(kernel):
    mapped = features.fourier(kernel, X, KEY, 40_000)
    assert_allclose(mapped @ mapped.T, kernel(X), atol=0.04)
    assert_allclose(features.fourier(kernel, X[:5], KEY, 40_000), mapped[:5], atol=1e-6)


@pytest.mark.slow
def test_a_single_fourier_feature_is_unbiased():
    keys = jax.random.split(KEY, 40_000)
    mapped = jax.vmap(lambda key: features.fourier(RBF(0.3), X[:4], key, 1)[:, 0])(keys)
    assert_allclose(mapped.T @ mapped / len(keys), rbf_kernel(X[:4], gamma=0.3), atol=0.02)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", MAPS)
def test_derivatives_match_central_differences(x64, name):
    mapped = jax.jit(lambda p: MAPS[name](p[0] * RBF(p[1:])))
    point = jnp.array([1.5, 0.3, 0.2, 0.5])
    assert_allclose(jax.jacrev(mapped)(point), differences(mapped, point), atol=1e-6)


@pytest.mark.slow
def test_nystroem_has_a_derivative_where_eigenvalues_repeat():
    def total(gamma):
        return features.nystroem(RBF(gamma), X, np.r_[100 * X[:4], X[:1], X[:1]]).sum()

    assert np.isfinite(jax.grad(total)(0.5))


def test_bad_arguments_name_their_cause():
    with pytest.raises(ValueError, match="need an RBF kernel"):
        features.fourier(Polynomial(), X, KEY)
    with pytest.raises(ValueError, match="n_components"):
        features.fourier(RBF(), X, KEY, 0)
    with pytest.raises(ValueError, match="3 and of 2 features"):
        features.nystroem(RBF(), X, X[:, :2])
    with pytest.raises(TypeError, match="must be a Kernel"):
        features.similarity("rbf", X, X)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nystroem_survives_rounding_on_a_long_line(x64, dtype):
    rows = np.linspace(0, 100, 400, dtype=dtype)[:, None]
    mapped = features.nystroem(RBF(1.0), rows, rows)
    assert_allclose(mapped @ mapped.T, rbf_kernel(rows, gamma=1), atol=1e5 * np.finfo(dtype).eps)


def test_a_wild_landmark_leaves_the_other_rows_their_nystroem_features():
    landmarks = X[:8].copy()
    landmarks[0, 1] = 1e10
    mapped = np.asarray(features.nystroem(Linear(), X, landmarks))
    assert_allclose(mapped @ mapped.T, X @ X.T, atol=1e-3)
