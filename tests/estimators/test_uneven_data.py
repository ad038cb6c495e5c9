"""Cost follows the data: one large class, one long row or empty columns enlarge nothing else."""

import pickle
import time
import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer

from jaxsvm import SVC, SVDD, SVR, KernelKMeans, KernelPCA, load, save
from jaxsvm.gram import programs
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import (
    RBF,
    Laplacian,
    Normalized,
    Spectrum,
    Subsequence,
    SubsetTree,
    Transformed,
)
from jaxsvm.kernels.encoded import encode_sparse
from jaxsvm.kernels.rows import cast

import conditions
from reference import blobs, compilations, values

RANDOM = np.random.default_rng(0)


def peak_megabytes(work):
    """Of NumPy's arrays, which hold everything whose size follows the data."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def strings(*lengths):
    return ["".join(RANDOM.choice(list("acgt"), length)) for length in lengths]


def test_one_large_class_does_not_enlarge_the_other_pairs(tmp_path):
    y = np.r_[np.zeros(1100, int), np.repeat(np.arange(1, 30), 5)]
    X = blobs(len(y), 6)[0] + RANDOM.normal(size=(30, 6))[y] * 3
    model, peer = (kind(decision_function_shape="ovo", tol=1e-6) for kind in (SVC, svm.SVC))
    _, peak = peak_megabytes(lambda: model.fit(X, y))
    assert_allclose(model.decision_function(X), peer.fit(X, y).decision_function(X), atol=1e-4)
    save(model, tmp_path / "model")
    # Padded to the largest class, the coefficients alone would take 7.7 MB.
    assert max((tmp_path / "model").stat().st_size, len(pickle.dumps(model))) < 1e6 and peak < 60


def test_votes_are_counted_a_tile_at_a_time():
    y = np.arange(300) % 100
    X = blobs(300, 6)[0] + RANDOM.normal(size=(100, 6))[y] * 3
    new, model = np.tile(X, (20, 1)), SVC(break_ties=False, tol=1e-8).fit(X, y)
    found, peak = peak_megabytes(lambda: model.predict(new))
    assert peak < 150  # The values of all pairs on all rows are 238 MB.
    assert_array_equal(found, np.tile(svm.SVC(tol=1e-8).fit(X, y).predict(X), 20))


def test_a_large_prediction_of_several_classes_is_that_of_small_ones():
    y = np.arange(2400) % 9
    X = blobs(2400)[0] + y[:, None] / 4
    model = SVC(decision_function_shape="ovo").fit(X, y)
    expected = np.concatenate([model.decision_function(part) for part in np.split(X, 4)])
    assert_allclose(model.decision_function(X), expected, atol=1e-10)


@pytest.mark.parametrize("cache_size", [100, 5, 0.01], ids=["all cached", "some", "none"])
def test_one_long_sparse_row_costs_its_own_length(cache_size, tmp_path):
    short = sparse.random_array((1099, 50_000), density=4e-4, rng=0)
    X = sparse.vstack([short, sparse.random_array((1, 50_000), density=0.4, rng=1) / 40], "csr")
    y, model = np.arange(1100) % 2, SVC(gamma=0.1, tol=1e-6, cache_size=cache_size)
    found, peak = peak_megabytes(lambda: model.fit(X, y).decision_function(X))
    expected = svm.SVC(gamma=0.1, tol=1e-6).fit(sparse.csr_matrix(X), y).decision_function(X)
    assert_allclose(found, expected, atol=1e-5)
    save(model, tmp_path / "model")
    assert peak < 40 and (tmp_path / "model").stat().st_size < 2e6  # Padded, the rows are 270 MB.
    assert_array_equal(load(tmp_path / "model").decision_function(X), found)


@pytest.mark.parametrize(
    "model",
    [
        *(
            SVC(tol=1e-9, decision_function_shape="ovo"),  # Some votes are ties.
            SVC(kernel="linear", tol=1e-9, decision_function_shape="ovo"),
            SVR(kernel=Laplacian(0.3), tol=1e-9),
        ),
        *(SVDD(kernel="poly", coef0=1), KernelPCA(2, kernel="rbf", gamma="scale")),
        KernelKMeans(3, init=np.arange(20) % 3),
    ],
    ids=str,
)
def test_empty_columns_cost_nothing(model):
    texts, y = [f"w{k % 3} w{k % 5} and w{k}" for k in range(20)], np.arange(20) % 3
    X = HashingVectorizer(n_features=2**30).transform(texts)
    columns, places = np.unique(X.indices, return_inverse=True)
    narrow = sparse.csr_array((X.data, places, X.indptr)).toarray()
    wide = clone(model)
    found, peak = peak_megabytes(lambda: values(wide.fit(X, y), X))
    assert peak < 5
    if isinstance(wide.kernel_, RBF):
        assert wide.kernel_.gamma == pytest.approx(1)  # since the rows have unit length
    expected = clone(model).set_params(kernel=wide.kernel_).fit(narrow, y)
    assert_allclose(found, values(expected, narrow), atol=1e-3 if "SVDD" in str(model) else 1e-7)
    if model.kernel == "linear":
        coef, peak = peak_megabytes(lambda: wide.coef_.tocoo())
        assert peak < 5 and coef.nnz > 0
        assert_allclose(
            coef.data, expected.coef_[coef.row, columns.searchsorted(coef.col)], atol=1e-7
        )


def test_one_long_string_costs_its_own_length(tmp_path):
    texts, y = strings(*[30] * 199, 50_000), np.arange(200) % 2
    model = SVC(kernel=Normalized(Spectrum(3)), tol=1e-8)
    with compilations() as compiled:
        found, peak = peak_megabytes(lambda: model.fit(texts, y).decision_function(texts))
    counts = CountVectorizer(analyzer="char", ngram_range=(3, 3)).fit_transform(texts).toarray()
    unit = counts / np.linalg.norm(counts, axis=1, keepdims=True)
    peer = svm.SVC(kernel="linear", tol=1e-8).fit(unit, y)
    assert_allclose(found, peer.decision_function(unit), atol=1e-5)
    save(model, tmp_path / "model")
    assert not compiled and peak < 15 and (tmp_path / "model").stat().st_size < 1e6


def tree(leaves):
    return f"(S {' '.join(f'(N{k % 3} w{k % 5})' for k in range(leaves))})"


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("kernel", "X"),
    [
        (Normalized(Subsequence(2)), strings(5, 300, 0, 20, 40)),
        (SubsetTree(0.3), [tree(leaves) for leaves in (2, 40, 3, 1)] + [""]),
        (
            Transformed(RBF(0.01), lambda _, x: x[:200]),
            sparse.csr_array(
                RANDOM.random((5, 400)) * (np.arange(400) < [[3], [300], [0], [9], [9]])
            ),
        ),
    ],
    ids=["strings", "trees", "sparse"],
)
def test_compiled_kernels_take_rows_in_buckets_of_like_length(kernel, X, x64):
    rows = HostRows.of(cast(kernel, float), X if sparse.issparse(X) else encode_sparse(kernel, X))
    expected, some = jax.jit(kernel)(kernel._rows(X)), np.array([4, 1, 0])
    assert len(rows.buckets) == 2
    assert_allclose(rows.symmetric_gram(), expected)
    assert_allclose(rows[some].sums(rows, np.arange(5.0)), expected[some] @ np.arange(5.0))
    assert_allclose(rows[some].diagonal(), expected.diagonal()[some])


def test_each_call_on_long_strings_is_short_and_max_time_ends_them(monkeypatch):
    cells, gram = [], programs.gram

    def measured(kernel, A, B):
        cells.append(A[0].size * B[0].size)
        # The time runs out during the first call, however quick the machine is.
        monkeypatch.setattr(time, "monotonic", lambda: 1e18)
        return gram(kernel, A, B)

    monkeypatch.setattr(programs, "gram", measured)
    texts, y = strings(*[50] * 999, 300), np.arange(1000) % 3
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = SVC(kernel=Normalized(Subsequence(2)), max_time=1000).fit(texts, y)
    assert max(cells) <= 2**24 and sum(cells) < 6 * 2**24  # The whole matrix needs 153 such calls.
    assert np.isfinite(model.decision_function(texts[:2])).all()


@pytest.mark.parametrize("largest", [245, 247, 391])
def test_many_small_classes_beside_a_large_one_with_a_large_C(largest):
    y = np.r_[np.repeat(np.arange(14), 10), np.full(largest, 14)]
    X = np.random.default_rng(0).normal(size=(len(y), 2))
    model = SVC(C=100, gamma=0.5, tol=1e-6).fit(X, y)
    assert conditions.violation(model, X, y, np.ones(len(y))) <= 2e-6
