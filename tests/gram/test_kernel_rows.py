"""However the host comes by the rows of K, it has the same entries and reaches the same optimum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import SVC
from jaxsvm.dual import host
from jaxsvm.gram.cache import HostCache, HostGram
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import RBF, matrix

from reference import all_coefficients, blobs, optimality_gap

RANDOM = np.random.default_rng(0)


@pytest.fixture
def computed(monkeypatch):
    """The sizes of the blocks of K that NumPy has evaluated."""
    sizes, block = [], HostRows.block

    def spy(*arguments):
        sizes.append((found := block(*arguments)).size)
        return found

    monkeypatch.setattr(HostRows, "block", spy)
    return sizes


def words(n, width=2000, each=30):
    """Rows in which a few columns are common, and most are rare."""
    places = np.arange(n).repeat(each), RANDOM.zipf(1.3, n * each) % width
    return sparse.csr_array(
        sparse.coo_array((RANDOM.random(n * each), places), (n, width)).toarray()
    )


@pytest.mark.parametrize("slots", [70, 300])
def test_a_cache_gives_the_true_entries_through_evictions_and_shrinking(slots, computed):
    X = RANDOM.normal(size=(300, 200))
    K, rows = rbf_kernel(X, gamma=0.01), HostRows.of(RBF(np.float64(0.01)), X)
    gram = HostGram(rows, K.diagonal(), 32, HostCache(slots, rows))
    for _ in range(60):
        index, wanted = RANDOM.choice(100, 32, replace=False), RANDOM.random(300) < RANDOM.random()
        weights = RANDOM.normal(size=32) * (RANDOM.random(32) < 0.7)
        assert_allclose(gram.block(index), K[np.ix_(index, index)], atol=1e-12)
        found = gram.product(None, wanted, index, weights)[1]
        assert_allclose(found, wanted * (K[:, index] @ weights), atol=1e-12)
    if slots == 300:
        assert sum(computed) < 2 * 100 * 300


@pytest.mark.parametrize(("distance", "most"), [(0.02, 0.8), (0.5, 0.5)])
def test_wide_rows_cost_less_than_their_whole_matrix(distance, most, computed):
    """Half of it if nearly all rows are support vectors, and otherwise only those rows."""
    X, y = blobs(4200, 400, distance=distance)
    model = SVC(gamma=1 / 400, C=10).fit(X, y)
    assert (len(model.support_) > 0.8 * len(y)) == (distance < 0.1)
    once = 3 * host.BLOCK * (host.BLOCK + 128)  # The first blocks, and the check in float64.
    assert sum(computed) - once / 2 < most * len(y) ** 2
    coef = all_coefficients(model, len(y))
    assert optimality_gap(rbf_kernel(X, gamma=1 / 400), y, coef, 10) <= 2e-3


@pytest.mark.parametrize("shape", [(5, 7), (300, 200)])
def test_sparse_products_equal_dense_ones(shape):
    A, B = map(words, shape)
    assert_allclose(matrix.sparse_dots(A, B), A.toarray() @ B.toarray().T, atol=1e-12)
