"""Short problems: one compiled program on the whole of K, beside LIBSVM's solutions."""

from unittest.mock import Mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from jaxsvm.dual import chunked, host, short
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.gram.table import CHUNK, MOST_ROWS, table_of
from jaxsvm.kernels import RBF

from reference import all_coefficients, blobs, compilations, optimality_gap

MOST = 2048  # The most dense rows of a short problem.


@pytest.fixture
def tables(monkeypatch):
    """The rows of each table that was used. A fit that needs the decomposition method fails."""
    used = []
    monkeypatch.setattr(short, "table_of", lambda *a: used.append(a[0]) or table_of(*a))
    monkeypatch.setattr(host.HostDriver, "_decomposed", Mock(side_effect=AssertionError))
    return used


def classes(sizes, width=6, distance=2):
    random = np.random.default_rng(0)
    y = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    centres = distance * random.normal(size=(len(sizes), width)) / 2
    return random.normal(size=(len(y), width)) + centres[y], y


def assert_like_libsvm(kind, X, y, weights=None, atol=1e-4, **options):
    model = kind(**options).fit(X, y, weights)
    peer = getattr(svm, kind.__name__)(**options | dict(tol=1e-8)).fit(X, y, weights)
    method = "decision_function" if hasattr(peer, "decision_function") else "predict"
    assert_allclose(*(getattr(own, method)(X[:200]) for own in (model, peer)), atol=atol)
    return model


@pytest.mark.parametrize("n", [2, CHUNK - 1, CHUNK, CHUNK + 1, 1001, 1701, MOST])
def test_the_gap_holds_at_each_length(n, tables):
    X, y = blobs(n)
    coef = all_coefficients(SVC(gamma=0.5).fit(X, y), n)
    assert len(tables) == 1 and optimality_gap(rbf_kernel(X, gamma=0.5), y, coef, 1.0) <= 1e-3


@pytest.mark.parametrize(("form", "most"), [(np.array, MOST), (sparse.csr_array, MOST_ROWS)])
def test_one_more_row_makes_a_long_problem(form, most, tables):
    X, y = blobs(most + 1, 400)
    with pytest.raises(AssertionError):
        SVC().fit(form(X * (X > 2)), y)
    assert not tables


@pytest.mark.parametrize("context", [jax.disable_jit, jax.checking_leaks])
def test_a_fit_runs_at_once_while_the_caller_traces(context, tables):
    X, y = blobs()

    def shifted(value):
        with context():
            return value + SVC(tol=1e-7).fit(X, y).intercept_[0]

    assert_allclose(jax.jit(shifted)(0.0), svm.SVC(tol=1e-7).fit(X, y).intercept_[0], atol=1e-5)


@pytest.mark.parametrize("kind", [SVC, NuSVC, SVR, NuSVR, OneClassSVM])
@pytest.mark.parametrize("n", [131, 1801])
def test_each_formulation_reaches_libsvms_solution(kind, n, tables):
    X, y = classes([n // 2, n - n // 2], distance=1.5)
    y = y + np.sin(X[:, 0]) if kind in (SVR, NuSVR) else y
    assert_like_libsvm(kind, X, y, np.random.default_rng(0).uniform(1, 2, n), gamma=0.2, tol=1e-7)


def test_a_regression_may_fill_the_table_and_the_program(tables):
    X, _ = blobs(MOST_ROWS)
    assert 2 * len(X) == chunked.PLACES
    assert_like_libsvm(SVR, rbf_kernel(X), np.sin(X[:, 0]), atol=5e-3, kernel="precomputed")


@pytest.mark.parametrize(
    ("kind", "sizes", "n_tables"),
    [
        (SVC, 40 * [5], 1),
        (SVC, [700, 730, 570, 610], 1),
        (NuSVC, [700, 730, 570, 610], 1),
        (SVC, 36 * [120], 4),
        (SVC, [1100, *29 * [5]], 2),
    ],
    ids=["several calls", "long pairs", "two groups", "too many rows", "uneven"],
)
def test_pairs_of_classes_share_tables(kind, sizes, n_tables, tables):
    X, y = classes(sizes)
    weights = np.random.default_rng(0).uniform(1, 2, len(y))
    assert_like_libsvm(kind, X, y, weights, gamma=0.2, tol=1e-7, decision_function_shape="ovo")
    assert len(tables) == n_tables


def test_pairs_of_sparse_rows_reach_libsvms_solution(tables):
    y = np.arange(1200) % 5
    X = sparse.random_array((1200, 900), density=0.02, rng=0) + sparse.csr_array(np.eye(900)[y])
    assert_like_libsvm(SVC, X.tocsr(), y, gamma=0.05, tol=1e-7, decision_function_shape="ovo")


@pytest.mark.parametrize("sizes", [[900, 900], [600, 600, 600]])
def test_a_warm_start_takes_few_steps(sizes, tables):
    X, y = classes(sizes)
    model = SVC(warm_start=True).fit(X, y)
    cold, expected = model.steps_, model.decision_function(X)
    assert model.fit(X, y).steps_ < cold / 10
    assert_allclose(model.decision_function(X), expected, atol=1e-2)


@pytest.mark.parametrize("scale", [1e-22, 1e19])
def test_rows_may_be_past_the_range_of_float32(scale, tables):
    X, y = classes(4 * [200])
    expected = svm.SVC(decision_function_shape="ovo").fit(X, y).decision_function(X)
    model = SVC(decision_function_shape="ovo").fit(scale * X, y)
    assert_allclose(model.decision_function(scale * X), expected, atol=1e-2)


def test_one_program_serves_all_lengths_widths_kernels_and_numbers_of_classes():
    SVC().fit(*blobs())
    with compilations() as compiled:
        for sizes, width in ([3, 4], 1), ([300, 900], 70), (9 * [40], 5), ([900, 1100], 4):
            X, y = classes(sizes, width)
            SVC().fit(X, y), SVC(kernel="poly").fit(X, y), SVR().fit(X, y), OneClassSVM().fit(X)
    assert not compiled


def test_what_a_table_held_before_does_not_matter():
    expected = SVC().fit(*blobs(70)).dual_coef_
    with table_of(HostRows.of(RBF(), np.zeros((1, 1))), np.inf, np.arange(0)) as (table, _):
        table[: 2**16] = np.nan
    assert (SVC().fit(*blobs(70)).dual_coef_ == expected).all()


@pytest.mark.parametrize("kind", [SVC, NuSVC])
@pytest.mark.parametrize("sizes", [[900, 900], [600, 600, 600]])
def test_once_time_is_up_only_the_starting_rows_are_computed(kind, sizes, tables, monkeypatch):
    (X, y), entries, gram = classes(sizes), [], RBF.gram
    monkeypatch.setattr(RBF, "gram", lambda *a: entries.append((K := gram(*a)).size) or K)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = kind(max_time=1e-9, **(dict(nu=0.05) if kind is NuSVC else {})).fit(X, y)
    assert model.steps_ == 0 and np.isfinite(model.gap_) and sum(entries) < len(X) ** 2 / 8


@pytest.mark.parametrize(
    ("kind", "sizes", "chunk"),
    [
        (SVC, [*19 * [3], 9], CHUNK),
        (SVC, [*19 * [3], 1, 9], 8),
        pytest.param(NuSVC, 21 * [4], 8, marks=pytest.mark.slow),
    ],
)
def test_many_tiny_pairs_are_packed_densely(kind, sizes, chunk, monkeypatch):
    monkeypatch.setattr(chunked, "optimise", calls := Mock(wraps=chunked.optimise))
    X, y = classes(sizes)
    weights = np.random.default_rng(0).uniform(1, 2, len(y))
    assert_like_libsvm(kind, X, y, weights, gamma=0.2, tol=1e-7, decision_function_shape="ovo")
    assert {call.args[1] for call in calls.call_args_list} == {chunk}
