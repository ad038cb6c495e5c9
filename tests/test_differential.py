"""A short run of `differential.py`, and proof that its checks can fail."""

import numpy as np
import pytest
from sklearn import svm

import conditions
import differential
from reference import blobs


@pytest.mark.parametrize("seed", range(10))
def test_a_small_draw_agrees_with_scikit_learn(seed):
    differential.check(differential.Draw(seed, most_rows=256))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10, 70))
def test_a_draw_of_any_size_agrees_with_scikit_learn(seed):
    differential.check(differential.Draw(seed))


@pytest.mark.parametrize("kind", [svm.SVC, svm.NuSVC, svm.SVR, svm.NuSVR, svm.OneClassSVM])
def test_the_conditions_tell_libsvms_optimum_from_its_rough_fit(kind):
    X, y, weights = blobs()[0], np.arange(60) % 3, np.linspace(0.5, 2, 60)
    exact, rough = (
        conditions.violation(kind(gamma=0.5, tol=tol).fit(X, y, weights), X, y, weights)
        for tol in (1e-6, 0.3)
    )
    assert exact < 1e-5 and rough > 0.01
