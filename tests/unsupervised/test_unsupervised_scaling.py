"""Wild rows, distant clusters and nearly flat kernels cost the unsupervised methods no digits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import make_moons
from sklearn.metrics import adjusted_rand_score

from jaxsvm import KernelCCA, KernelICA, KernelKMeans, KernelPCA, SupportVectorClustering

FLAWS = ["cell", "rows", "far clusters"]
CASES = [*((flaw, 1) for flaw in FLAWS), (None, 1e-9), (None, 1e-14), (None, 1e-20)]


def moons(flaw=None, n=250, noise=0.2):
    X = make_moons(n, noise=noise, random_state=0)[0]
    if flaw == "cell":
        X[0, 1] = 1e10
    if flaw == "rows":
        X[:3] *= [[1e10], [-1e13], [1e8]]
    if flaw == "far clusters":
        X[: n // 2, 0] += 1e8
    return X


def gram_less_one(X, gamma):
    return np.expm1(-gamma * cdist(X, X, "sqeuclidean"))


def centred(gram):
    gram = gram - gram.mean(0)
    return gram - gram.mean(1, keepdims=True)


def assert_same_but_for_signs(found, expected, share):
    signs = np.sign((found * expected).sum(0))
    assert_allclose(found * signs, expected, atol=share * abs(expected).max(), rtol=0)


@pytest.mark.parametrize(("n", "cache_size"), [(250, 200), (600, 1)], ids=["whole", "Lanczos"])
@pytest.mark.parametrize(("flaw", "gamma"), CASES)
def test_principal_components(flaw, gamma, n, cache_size):
    X = moons(flaw, n)
    values, vectors = np.linalg.eigh(centred(gram_less_one(X, gamma)))
    model = KernelPCA(2, kernel="rbf", gamma=gamma, cache_size=cache_size).fit(X)
    assert_allclose(model.eigenvalues_, values[:-3:-1], rtol=1e-10)
    assert_same_but_for_signs(model.transform(X), vectors[:, :-3:-1] * values[:-3:-1] ** 0.5, 1e-8)


@pytest.mark.parametrize("given", [False, True], ids=["k-means++", "given centres"])
@pytest.mark.parametrize(("flaw", "gamma"), CASES)
def test_k_means(flaw, gamma, given):
    X = moons(flaw)
    gram, starts = gram_less_one(X, gamma), [5, 60, 130, 200]
    model = KernelKMeans(4, gamma=gamma, init=X[starts] if given else "k-means++", random_state=0)
    model.fit(X)
    labels = gram[starts].argmax(0) if given else model.labels_
    for _ in range(50):
        shares = np.eye(4)[labels] / np.bincount(labels)
        distances = (shares * (gram @ shares)).sum(0) - 2 * gram @ shares
        labels = distances.argmin(1)
    assert_array_equal(model.labels_, labels)
    assert_array_equal(model.predict(X), labels)
    assert_allclose(model.inertia_, distances.min(1).sum(), rtol=1e-10)


@pytest.mark.parametrize(("flaw", "gamma"), CASES)
def test_canonical_correlation(flaw, gamma):
    X, Y = moons(flaw), moons() ** 2 + np.random.default_rng(0).normal(size=(250, 2)) / 4
    grams = [centred(gram_less_one(view, gamma)) for view in (X, Y)]
    # With a ridge, the first scores are eigenvectors of the product of the views' smoothers.
    a, b = (np.linalg.solve(K + 1e-3 * np.trace(K) * np.eye(250), K) for K in grams)
    values, vectors = np.linalg.eig(a @ b)
    expected = vectors[:, [values.real.argmax()]].real
    found = KernelCCA(1, gamma=gamma).fit(X, Y).transform(X)
    assert_same_but_for_signs(found, expected / expected.std(), 1e-8)


@pytest.mark.parametrize("features", [2, 20])
@pytest.mark.parametrize("flaw", [*FLAWS, "fill value"])
def test_the_default_width_of_contours(flaw, features):
    X = np.pad(moons(flaw), [(0, 0), (0, features - 2)])
    X[0, 1] = 1e20 if flaw == "fill value" else X[0, 1]
    reach = np.quantile(np.sort(cdist(X, X))[:, 8], 0.9)
    assert_allclose(SupportVectorClustering().fit(X).kernel_.gamma, 0.6 / reach**2, rtol=1e-10)


@pytest.mark.parametrize("flaw", FLAWS)
def test_contours_do_not_depend_on_how_far_the_distant_rows_are(flaw):
    X, near = moons(flaw, noise=0.05), moons(noise=0.05)
    moved = (near != X).any(1)
    near[moved, 0] += 20 if flaw == "far clusters" else 10 * np.arange(1, moved.sum() + 1)
    found, expected = (SupportVectorClustering(gamma=15).fit(rows).labels_ for rows in (X, near))
    assert adjusted_rand_score(found, expected) == 1
    assert found.max() > 0


@pytest.mark.parametrize("gamma", [1e-9, 1e-14])
def test_the_contour_of_a_nearly_flat_kernel_is_one_ball(gamma):
    assert not SupportVectorClustering(gamma=gamma).fit(moons()).labels_.any()


@pytest.mark.slow
@pytest.mark.parametrize("flaw", ["cell", "far clusters"])
def test_independent_components_keep_every_direction(flaw):
    X = moons(flaw)
    model = KernelICA(random_state=0).fit(X)
    sources = model.transform(X)
    assert_allclose(np.cov(sources.T, bias=True), np.eye(2), atol=1e-6)
    assert_allclose(model.inverse_transform(sources)[1:], X[1:], atol=1e-4)
