"""A search over many parameters, which must not be scored on rows that they were fitted to."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import KFold, RepeatedKFold, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxsvm import SVC, GradientSearchCV
from jaxsvm.estimators.search import halves
from jaxsvm.kernels import RBF, Transformed

RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.normal(size=(200, 20)), RANDOM.normal(size=(2000, 20))
y, NEW_Y = (rows[:, 0] + RANDOM.normal(size=len(rows)) > 0 for rows in (X, NEW))
WEIGHTS = RANDOM.normal(size=(20, 8)) / 5


def layer(weights, row):
    return jnp.tanh(row @ weights)


MODEL = SVC(kernel=Transformed(RBF(), layer, WEIGHTS))


@pytest.mark.slow
@pytest.mark.parametrize("model", [MODEL, make_pipeline(StandardScaler(), MODEL)])
def test_the_score_does_not_flatter_and_the_network_is_learned(model):
    search = GradientSearchCV(model).fit(X, y)
    score = search.score(NEW, NEW_Y)
    assert search.best_score_ < score + 0.05 and score > MODEL.fit(X, y).score(NEW, NEW_Y) + 0.05
    again = clone(model).set_params(**search.best_params_).fit(X, y)
    assert_allclose(again.decision_function(NEW), search.decision_function(NEW), atol=1e-6)


@pytest.mark.slow
def test_the_score_of_many_gammas_does_not_flatter():
    rows, new = (np.c_[A, np.random.default_rng(1).normal(size=(len(A), 80))] for A in (X, NEW))
    search = GradientSearchCV(SVC(), ard=True).fit(rows, y)
    assert search.best_score_ < search.score(new, NEW_Y) + 0.05
    assert 0 in search.feature_relevances_.argsort()[-3:]


@pytest.mark.slow
def test_few_entries_descend_on_the_folds(monkeypatch):
    for limit, distinct in (160, 3), (159, 1):
        monkeypatch.setattr(halves, "_FEW", limit)
        search = GradientSearchCV(MODEL, params=["kernel__params"], max_evaluations=3).fit(X, y)
        assert len({step["kernel__params"].tobytes() for step in search.history_}) == distinct


@pytest.mark.parametrize(
    "cv", [KFold(), RepeatedKFold(n_repeats=3, random_state=0), ShuffleSplit(1, random_state=0)]
)
def test_no_fold_is_scored_on_the_half_that_its_weights_saw(cv):
    given = [*cv.split(X)]
    first, splits, others = halves.Halves.of(given + given[:1], len(X))
    for (train, test), (before, held), half in zip(splits, given, others, strict=False):
        assert_array_equal(train, before)
        assert {*test} <= {*held} and 4 * len(test) >= len(held)
        assert (first[test] == half).all()
    assert_array_equal(splits[-1][1], splits[0][1])
