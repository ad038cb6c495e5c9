"""Kernel PCA, CCA and ICA, against scikit-learn and their definitions."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse
from sklearn import decomposition
from sklearn.cross_decomposition import CCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import KernelCCA, KernelICA, KernelPCA, compact
from jaxsvm.kernels import RBF, Transformed
from jaxsvm.unsupervised import ica

import methods
from reference import blobs, slope

X, y = blobs()
NEW, LONG = blobs(5, seed=1)[0], blobs(600)[0]


def assert_same_up_to_sign(ours, theirs, atol=1e-7):
    assert_allclose(ours * np.sign((ours * theirs).sum(0)), theirs, atol=atol)


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(n_components=4, kernel="rbf", fit_inverse_transform=True, alpha=0.1),
        dict(n_components=4, kernel="poly", degree=2, gamma=0.3),
        dict(n_components=4, kernel="sigmoid"),
        dict(n_components=4, kernel="cosine", remove_zero_eig=True),
        dict(n_components=4, kernel=lambda a, b, p: (1 + a @ b) ** p, kernel_params={"p": 2}),
    ],
    ids=lambda options: str(options.get("kernel"))[:9],
)
def test_pca_is_scikit_learns(options):
    ours, peer = KernelPCA(**options), decomposition.KernelPCA(**options)
    assert_same_up_to_sign(ours.fit_transform(X), peer.fit_transform(X))
    assert_same_up_to_sign(ours.transform(NEW), peer.transform(NEW))
    assert_allclose(ours.eigenvalues_, peer.eigenvalues_)
    assert ours.gamma_ == peer.gamma_ and ours.get_params().keys() >= peer.get_params().keys()
    if ours.fit_inverse_transform:
        back = [model.inverse_transform(model.transform(NEW)) for model in (ours, peer)]
        assert_allclose(*back, atol=1e-7)


def test_the_inverse_transform_takes_the_mean_of_a_gamma_for_each_feature():
    options = dict(n_components=2, kernel="rbf", fit_inverse_transform=True)
    gammas = np.full(X.shape[1], 0.3)
    models = KernelPCA(**options, gamma=gammas), decomposition.KernelPCA(**options, gamma=0.3)
    back = [model.inverse_transform(model.fit(X).transform(NEW)) for model in models]
    assert_allclose(*back, atol=1e-7)
    listed = KernelPCA(**options | dict(kernel=RBF(gammas.tolist()))).fit(X)
    assert_allclose(listed.inverse_transform(listed.transform(NEW)), back[1], atol=1e-7)

    gammas[0] = 3
    model = KernelPCA(**options | dict(kernel=1.0 * RBF(gammas)))
    scores = model.fit_transform(X)
    ridge = KernelRidge(kernel="rbf", gamma=gammas.mean()).fit(scores, X)
    assert_allclose(model.inverse_transform(scores), ridge.predict(scores), atol=1e-7)


def test_the_inverse_transform_refuses_a_kernel_that_cannot_take_the_scores():
    network = Transformed(RBF(), lambda W, x: x @ W, np.eye(X.shape[1]))
    with pytest.raises(ValueError, match="applies the kernel to the scores"):
        KernelPCA(2, kernel=network, fit_inverse_transform=True).fit(X)


@pytest.mark.parametrize("cache_size", [1000, 0.1], ids=["stored", "recomputed"])
@pytest.mark.parametrize("gamma", [1e-4, 0.3, 30])
def test_a_few_components_of_many_rows(gamma, cache_size):
    ours = KernelPCA(4, kernel="rbf", gamma=gamma, cache_size=cache_size).fit(LONG)
    peer = decomposition.KernelPCA(4, kernel="rbf", gamma=gamma, eigen_solver="dense").fit(LONG)
    assert_allclose(ours.eigenvalues_, peer.eigenvalues_)
    assert_same_up_to_sign(ours.transform(NEW), peer.transform(NEW))


@pytest.mark.parametrize("rows", [X, LONG], ids=len)
def test_components_past_the_rank_are_zero(rows):
    scores = KernelPCA(4).fit(rows + 1e6).transform(NEW + 1e6)
    assert_same_up_to_sign(scores[:, :3], decomposition.PCA().fit(rows).transform(NEW))
    assert not scores[:, 3].any()
    assert not KernelPCA(4, kernel="rbf").fit(0 * rows).transform(NEW).any()


def test_pca_takes_sparse_and_precomputed_rows():
    expected = KernelPCA(4, kernel="rbf", gamma=0.3).fit(X).transform(NEW)
    wide = [sparse.hstack([rows, sparse.csr_array((len(rows), 2000))], "csr") for rows in (X, NEW)]
    assert_allclose(KernelPCA(4, kernel=RBF(0.3)).fit(wide[0]).transform(wide[1]), expected)
    model = KernelPCA(4, kernel="precomputed").fit(rbf_kernel(X, gamma=0.3))
    assert_allclose(model.transform(rbf_kernel(NEW, X, gamma=0.3)), expected)


def test_the_rounding_of_float32_input_is_no_component():
    rows = X.astype(np.float32)
    assert KernelPCA(kernel="precomputed").fit_transform(rows @ rows.T).shape == (60, 3)
    dependent = np.c_[X[:, :2], X[:, :2].sum(1)] + 20
    assert KernelICA(random_state=0).fit_transform(dependent.astype(np.float32)).shape == (60, 2)


def test_pca_says_what_went_wrong():
    with pytest.raises(ValueError, match="negative eigenvalue"):
        KernelPCA(kernel="sigmoid").fit(X)
    with pytest.raises(ValueError, match="Lower n_components"):
        KernelPCA().fit(np.zeros((20_000, 1)))
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        KernelPCA(4, kernel="rbf", max_iter=1).fit(LONG)


@pytest.mark.parametrize("n", [256, 257, 500])
def test_close_eigenvalues_are_found_without_a_warning(n):
    rows = np.arange(1.0 * n)[:, None]
    peer = decomposition.KernelPCA(2, kernel="rbf", eigen_solver="dense").fit(rows)
    assert_allclose(KernelPCA(2, kernel="rbf").fit(rows).eigenvalues_, peer.eigenvalues_, 1e-10)


def test_linear_cca_is_the_classical_one():
    Y = X @ [[1, 0, 2], [0, 1, 1], [0, 0, 0]] + blobs(seed=2)[0]
    model = KernelCCA(4, kernel="linear", alpha=1e-12).fit(X, Y)
    angles = linalg.subspace_angles(X - X.mean(0), Y - Y.mean(0))
    assert_allclose(model.correlations_, [*np.cos(angles)[::-1], 0])
    peer = CCA(3, tol=1e-14, max_iter=10**4).fit(X, Y).transform(X, Y)
    for ours, theirs in zip(model.transform(X, Y), peer, strict=True):
        assert_same_up_to_sign(ours[:, :3], theirs / theirs.std(0), atol=1e-4)


def test_cca_finds_on_new_rows_a_link_that_is_not_linear():
    (A, B), held_out = methods.linked_views(250, 0), methods.linked_views(250, 1)
    ours, peer = (
        methods.correlation(model.fit(A, B), *held_out) for model in (KernelCCA(1), CCA(1))
    )
    assert ours > 0.85 and abs(peer) < 0.3


def test_cca_views_may_have_their_own_kernels_but_not_their_own_lengths():
    model = KernelCCA(1, kernel="linear", kernel_y="rbf").fit(X[:, :1] ** 2, X[:, 0].tolist())
    assert model.correlations_[0] > 0.95
    with pytest.raises(ValueError, match="inconsistent numbers"):
        model.fit(X, X[:50])
    with pytest.raises(ValueError, match=r"second view.*NaN"):
        model.fit(X, np.nan * X)
    assert model.set_params(kernel_y=RBF(), kernel_y__gamma=2).get_params()["kernel_y__gamma"] == 2


def test_ica_beats_fast_ica_on_skewed_and_bimodal_sources():
    errors = []
    for seed in range(5):
        rows, mixing = methods.mixture(1000, 4, seed)
        models = (
            KernelICA(random_state=0),
            decomposition.FastICA(random_state=0, tol=1e-3),
        )
        errors.append([methods.amari(model.fit(rows).components_ @ mixing) for model in models])
    ours, peer = np.mean(errors, 0)
    assert ours < min(peer, 0.05)
    sources = models[0].transform(rows)
    assert_allclose(np.cov(sources.T, bias=True), np.eye(4), atol=1e-9)
    assert_allclose(models[0].inverse_transform(sources), rows, atol=1e-9)


def test_the_contrast_is_that_of_the_whole_gram_matrices_and_so_is_its_slope(x64):
    def exact(sources):
        grams = [rbf_kernel(column[:, None], gamma=0.5) for column in sources.T]
        centred = [(np.eye(60) - 1 / 60) @ gram @ (np.eye(60) - 1 / 60) for gram in grams]
        logs = [np.linalg.slogdet(np.eye(60) + K / 0.6)[1] for K in (*centred, sum(centred))]
        return (sum(logs[:-1]) - logs[-1]) / 2

    ours = jax.jit(jax.value_and_grad(lambda s: ica.contrast(s, y >= 0, RBF(0.5), 0.01, 24)))(X)
    assert_allclose(ours[0], exact(X), rtol=1e-4)
    assert_allclose(np.vdot(ours[1], X[::-1]), slope(exact, X, X[::-1]), rtol=1e-3)


def test_ica_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="rank of the centred rows, which is 3"):
        KernelICA(4).fit(np.c_[X, X])
    with pytest.raises(ValueError, match="past the limit of 1,024"):
        KernelICA().fit(blobs(200, 100)[0])
    with pytest.raises(ValueError, match="kernel on numbers"):
        KernelICA(kernel="precomputed").fit(X @ X.T)


@pytest.mark.parametrize("kernel", ["rbf", "poly", "precomputed"])
def test_a_pickle_of_pca_is_about_as_small_as_scikit_learns(kernel):
    rows = rbf_kernel(LONG) if kernel == "precomputed" else LONG + 100 * (kernel == "rbf")
    model = KernelPCA(2, kernel=kernel).fit(rows)
    stored = pickle.dumps(model)
    assert len(stored) < 1.2 * len(
        pickle.dumps(decomposition.KernelPCA(2, kernel=kernel).fit(rows))
    )
    loaded = pickle.loads(stored)
    for copy in loaded, compact(loaded), pickle.loads(pickle.dumps(loaded)):
        assert_allclose(copy.transform(rows[:5]), model.transform(rows[:5]), rtol=1e-12)


def test_a_pickle_of_cca_holds_no_gram_matrix():
    model = KernelCCA(1, kernel=rbf_kernel, max_rank=4).fit(LONG, LONG[:, :1] ** 2)
    stored = pickle.dumps(model)
    assert len(stored) < 5 * LONG.nbytes
    assert_allclose(pickle.loads(stored).transform(X), model.transform(X))
