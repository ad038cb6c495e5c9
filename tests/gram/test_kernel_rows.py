"""However the host comes by the rows of K, it has the same entries and reaches the same optimum."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import SVC, NuSVC
from jaxsvm.dual import host, on_demand
from jaxsvm.dual.host_cache import HostCache
from jaxsvm.dual.host_gram import HostGram
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import RBF, matrix
from jaxsvm.machines import solving as machines
from jaxsvm.runtime import workers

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
    X, y = blobs(2600, 400, distance=distance)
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


def test_pairs_of_sparse_classes_share_the_blocks_within_each_class(computed, monkeypatch):
    monkeypatch.setattr(machines, "_NUMPY_ROWS", 0)
    y = np.repeat(np.arange(5), [300, 280, 290, 310, 270])
    X = words(len(y)) + sparse.csr_array(np.eye(2000)[y + 5])
    options = dict(gamma=0.05, tol=1e-6, decision_function_shape="ovo")
    model = SVC(**options).fit(X, y)
    assert sum(computed) < 0.7 * len(y) ** 2
    expected = svm.SVC(**options).fit(X.toarray(), y).decision_function(X[:50].toarray())
    assert_allclose(model.decision_function(X[:50]), expected, atol=1e-4)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("kind", "tol"), [(SVC, 1e-3), (SVC, 1e-7), (NuSVC, 1e-7)])
def test_pairs_with_rows_on_demand_reach_libsvms_solution(kind, tol, monkeypatch):
    monkeypatch.setattr(machines, "_NUMPY_ROWS", 0)
    found, solve = [], on_demand.solve_batch
    monkeypatch.setattr(on_demand, "solve_batch", lambda *a: found.append(solve(*a)) or found[-1])
    y = np.repeat(np.arange(4), [200, 230, 170, 210])
    X, weights = RANDOM.normal(size=(len(y), 6)) + 2 * np.eye(6)[y], RANDOM.uniform(1, 2, len(y))
    options = dict(gamma=0.2, decision_function_shape="ovo")
    peer = getattr(svm, kind.__name__)(tol=1e-8, **options).fit(X, y, weights)
    model = kind(tol=tol, warm_start=True, **options).fit(X, y, weights)
    assert found and all((part.gap <= tol).all() for part in found)
    assert_allclose(model.decision_function(X), peer.decision_function(X), atol=max(5 * tol, 1e-4))
    cold = model.steps_
    assert model.fit(X, y, weights).steps_ < cold / 10


@pytest.fixture
def four_classes(monkeypatch):
    monkeypatch.setattr(machines, "_NUMPY_ROWS", 0)
    y = np.arange(800) % 4
    return np.random.default_rng(0).normal(size=(800, 6)) + np.eye(6)[y], y


@pytest.mark.parametrize("scale", [1e-22, 1e19])
def test_pairs_are_right_on_rows_past_the_range_of_float32(four_classes, scale):
    X, y = four_classes
    expected = svm.SVC(decision_function_shape="ovo").fit(X, y).decision_function(X)
    model = SVC(decision_function_shape="ovo").fit(scale * X, y)
    assert_allclose(model.decision_function(scale * X), expected, atol=1e-2)


def test_pairs_take_no_more_steps_once_time_is_up(four_classes, monkeypatch):
    calls, solve = [], on_demand._solve_some

    def counted(*arguments):
        calls.append(found := solve(*arguments))
        return found

    monkeypatch.setattr(workers, "cores", lambda: 1)
    monkeypatch.setattr(on_demand, "_CALL_WORK", 2**12)
    monkeypatch.setattr(on_demand, "_solve_some", on_demand.program(partial(solve.__wrapped__)))
    solve = on_demand._solve_some
    monkeypatch.setattr(on_demand, "_solve_some", counted)
    monkeypatch.setattr(on_demand, "time", SimpleNamespace(monotonic=lambda: len(calls) * 1e99))
    SVC(max_time=1e6).fit(*four_classes)
    stepped = sum(np.count_nonzero(found.steps) for _, found in calls)
    assert stepped == 1 and sum(int(n) for n, _ in calls) == 6
