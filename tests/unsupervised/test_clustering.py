"""Kernel k-means and support vector clustering, against scikit-learn and brute force."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import connected_components
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import KernelKMeans, SupportVectorClustering
from jaxsvm.kernels import Spectrum

from reference import blobs

X, NEW = blobs()[0], blobs(5, seed=1)[0]
SHAPES = {
    "rings": lambda seed: make_circles(250, noise=0.04, factor=0.4, random_state=seed),
    "moons": lambda seed: make_moons(250, noise=0.05, random_state=seed),
}


@pytest.mark.parametrize("seed", range(4))
def test_linear_k_means_is_scikit_learns_from_the_same_start(seed):
    start, weights = blobs(4, seed=seed)[0], 1 + np.arange(60) % 3
    ours = KernelKMeans(4, kernel="linear", init=start).fit(X, sample_weight=weights)
    peer = KMeans(4, init=start, tol=0).fit(X, sample_weight=weights)
    assert_array_equal(ours.labels_, peer.labels_)
    assert_array_equal(ours.predict(NEW), peer.predict(NEW))
    assert_allclose(ours.inertia_, peer.inertia_)


@pytest.mark.parametrize("cache_size", [1000, 1e-3], ids=["stored", "recomputed"])
def test_k_means_ends_where_each_row_is_nearest_its_own_mean(cache_size):
    model = KernelKMeans(4, gamma=0.3, random_state=0, cache_size=cache_size).fit(X)
    gram, shares = rbf_kernel(X, gamma=0.3), np.eye(4)[model.labels_] / np.bincount(model.labels_)
    distances = 1 - 2 * gram @ shares + np.diag(shares.T @ gram @ shares)
    assert_array_equal(distances.argmin(1), model.labels_)
    assert_allclose(distances.min(1).sum(), model.inertia_)
    given = KernelKMeans(4, kernel="precomputed", init=model.labels_).fit(gram)
    assert given.n_iter_ == 1
    assert_array_equal(given.predict(rbf_kernel(NEW, X, gamma=0.3)), model.predict(NEW))


def test_restarts_only_help():
    inertias = [KernelKMeans(4, n_init=n, random_state=0).fit(X).inertia_ for n in (1, 10)]
    assert inertias[1] < inertias[0]


@pytest.mark.parametrize("seed", range(3))
def test_k_means_separates_rings(seed):
    rows, ring = make_circles(250, noise=0.05, factor=0.3, random_state=seed)
    assert (
        adjusted_rand_score(ring, KernelKMeans(2, gamma=5, random_state=0).fit_predict(rows)) == 1
    )


def test_an_empty_cluster_is_refilled_or_reported():
    model = KernelKMeans(4, kernel="linear", init=np.r_[X[:3], [[99, 99, 99]]]).fit(X)
    assert len(set(model.labels_)) == 4
    with pytest.warns(ConvergenceWarning, match="only 2 were found"):
        KernelKMeans(4).fit(X[np.arange(60) % 2])
    with pytest.raises(ValueError, match="init must be"):
        KernelKMeans(4, init=X[:3]).fit(X)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", SHAPES)
def test_contours_separate_shapes_and_label_new_rows(shape, seed):
    (rows, truth), (new, new_truth) = SHAPES[shape](seed), SHAPES[shape](9)
    model = SupportVectorClustering().fit(1000 * rows)
    assert model.n_clusters_ == 2
    assert_array_equal(model.predict(1000 * rows), model.labels_)
    labels = np.r_[model.labels_, model.predict(1000 * new)]
    assert adjusted_rand_score(np.r_[truth, new_truth], labels) == 1


def test_neighbours_give_the_clusters_of_all_pairs():
    rows = make_blobs(60, centers=[[0, 0], [5, 0], [0, 5]], cluster_std=0.7, random_state=0)[0]
    model = SupportVectorClustering(gamma=0.5, nu=0.2, min_cluster_size=1).fit(rows)
    inside = model.svdd_.predict(rows) > 0
    a, b, t = rows[inside, None, None], rows[inside, None], np.linspace(0, 1, 33)[:, None]
    clear = model.svdd_.predict((a + t * (b - a)).reshape(-1, 2)).reshape(len(a), len(a), -1) > 0
    count, groups = connected_components(clear.all(2))
    assert model.n_clusters_ == count > 1
    assert adjusted_rand_score(groups, model.labels_[inside]) == 1


def test_clumps_of_equal_rows_inside_one_contour_are_one_cluster():
    rows = np.repeat([[0, 0], [0.5, 0], [1, 0], [9, 0]], 15, axis=0)
    assert_array_equal(SupportVectorClustering(gamma=0.3).fit_predict(rows), np.arange(60) >= 45)


def test_the_default_gamma_suits_rounded_and_repeated_rows():
    rows, truth = make_blobs(250, centers=[[0, 0], [10, 10]], random_state=0)
    assert adjusted_rand_score(truth, SupportVectorClustering().fit_predict(rows.round())) > 0.97
    model = SupportVectorClustering().fit(np.repeat(X[:4], 15, axis=0))
    assert model.predict(X[:4] + 1e-4).tolist() == [0, 1, 2, 3]


def test_a_table_gives_the_same_labels_without_a_warning():
    table, weights = pd.DataFrame(X, columns=list("abc")), np.arange(60) % 3
    model = KernelKMeans(4, kernel="linear", init=X[:4])
    assert_array_equal(*(model.fit(rows, sample_weight=weights).labels_ for rows in (X, table)))
    assert_array_equal(*(SupportVectorClustering().fit(r).svdd_.predict(r) for r in (X, table)))


def test_far_rows_are_outliers():
    rows, truth = SHAPES["moons"](0)
    far = [[3, 3], [-2, 2], [0.5, -2], [3, -2]]
    model = SupportVectorClustering().fit(np.r_[rows, far])
    assert model.n_clusters_ == 2 and adjusted_rand_score(truth, model.labels_[:250]) == 1
    assert model.labels_[250:].tolist() == [-1] * 4 and model.predict([[1e6, 0]]) == -1


@pytest.mark.parametrize("kernel", ["precomputed", rbf_kernel, Spectrum()])
def test_contours_need_a_kernel_between_the_rows(kernel):
    with pytest.raises(ValueError, match="KernelKMeans takes any kernel"):
        SupportVectorClustering(kernel=kernel).fit(X)
