"""Long dense rows that are mostly 0 are multiplied by their entries, with the same results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel

from jaxsvm import SVC
from jaxsvm.gram.accelerated import accelerated
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.gram.nonzeros import Nonzeros
from jaxsvm.kernels import RBF, Polynomial
from jaxsvm.kernels.rows import cast

from reference import all_coefficients, optimality_gap

GAMMAS = np.linspace(0.01, 0.2, 90)


def rows_of(n, lengths):
    random = np.random.default_rng(0)
    filled = random.permuted(np.arange(90) < np.resize(lengths, (n, 1)), axis=1)
    return filled * random.normal(size=(n, 90))


def sums_of(kernel, X):
    rows = accelerated(HostRows.of(cast(kernel, np.float64), X), np.float64)
    return rows.nonzeros is not None, rows[::-1].sums(rows[:200], np.cos(np.arange(200)))[::-1]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (RBF(0.1), lambda X: rbf_kernel(X, gamma=0.1)),
        (RBF(GAMMAS), lambda X: rbf_kernel(X * GAMMAS**0.5, gamma=1)),
        (2.0 * Polynomial(3, 0.1, 1.0), lambda X: 2 * polynomial_kernel(X, gamma=0.1)),
    ],
)
def test_empty_short_and_long_rows_give_the_true_sums(kernel, expected):
    X = rows_of(700, [0, 1, 3, 4, 5, 8, 9] * 9 + [32])
    listed, found = sums_of(kernel, X)
    assert listed
    assert_allclose(found, expected(X)[:, :200] @ np.cos(np.arange(200)), atol=1e-9)


@pytest.mark.parametrize(
    ("length", "outlier", "listed"),
    [(12, 1, True), (13, 1, False), (3, 1e6, False), ([3] * 99 + [33], 1, False)],
)
def test_rows_that_are_well_filled_or_far_from_the_origin_stay_dense(length, outlier, listed):
    X = rows_of(300, length)
    X[0] *= outlier
    gram = np.exp(-0.1 * ((X[:, None] - X[:200]) ** 2).sum(2))
    assert sums_of(RBF(0.1), X)[0] == listed
    assert_allclose(sums_of(RBF(0.1), X)[1], gram @ np.cos(np.arange(200)), atol=1e-9)


def test_a_long_fit_uses_them_and_is_optimal(monkeypatch):
    listings, listing = [], Nonzeros.listing
    monkeypatch.setattr(Nonzeros, "listing", lambda *a: listings.append(1) or listing(*a))
    X = rows_of(2300, [2, 6, 11])
    y = X[:, :30].sum(1) > 0.3
    coef = all_coefficients(SVC(gamma=0.1).fit(X, y), len(y))
    assert listings and optimality_gap(rbf_kernel(X, gamma=0.1), y, coef, 1.0) <= 2e-3
