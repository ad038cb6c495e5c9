"""A large prediction of float32 rows is computed in float32, where that is well within `tol`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsvm import SVC, SVR, kernels

import conditions

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1500, 5))
TARGETS = np.sin(X[:, 0]) + RANDOM.normal(size=1500)
NEW = RANDOM.normal(size=(4000, 5)).astype(np.float32)


def errors(model, y, rows):
    found = getattr(model, "decision_function", model.predict)(rows)
    assert found.dtype == np.float64
    expected = conditions.expansions(model, X, y, rows.astype(float))
    return abs(found.reshape(expected.shape) - expected).max(1)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (SVR(gamma=0.2), TARGETS),
        (SVC(gamma=0.2, decision_function_shape="ovo"), np.arange(1500) % 4),
    ],
)
def test_only_many_rows_of_float32_are_rounded(model, y):
    model.fit(X, y)
    assert 1e-8 < errors(model, y, NEW).max() < model.tol / 2
    assert errors(model, y, NEW[:1024]).max() < 1e-10
    assert errors(model, y, NEW.astype(float)).max() < 1e-10


def test_a_low_tol_keeps_float64():
    assert errors(SVR(gamma=0.2, tol=1e-7).fit(X, TARGETS), TARGETS, NEW).max() < 1e-10


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("kernel", "C"),
    [
        (kernels.RBF(20.0), 100),
        (kernels.RBF(3.0), 30),
        (kernels.RBF(1.0), 10),
        (kernels.Matern(1.0, 0.5), 10),
        (kernels.PoweredExponential(5.0, 0.5), 100),
    ],
)
def test_rows_near_support_vectors_are_as_precise(kernel, C):
    model, rows = SVR(kernel=kernel, C=C).fit(X, 100 * TARGETS), NEW.copy()
    rows[1:101] = X[:100] + 1e-3 * NEW[:100]
    assert_allclose(model.predict(rows), model.predict(rows.astype(float)), 0, model.tol / 2)


@pytest.mark.parametrize("size", [300, 1e14])
def test_a_large_row_is_computed_again(size):
    model, rows = SVR(kernel="poly", gamma=0.2, C=0.1).fit(X, TARGETS), NEW.copy()
    rows[7] *= size
    found = model.predict(rows)
    assert_allclose(found[7], model.predict(rows[7:8].astype(float)), rtol=1e-10)
    assert 1e-8 < np.delete(errors(model, TARGETS, rows), 7).max() < model.tol
