import pickle

import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone, is_classifier
from sklearn.datasets import make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedKFold, cross_val_score

from jaxsvm import SVC, GradientSearchCV, kernels
from jaxsvm.kernels import RBF
from jaxsvm.tuning.folds import CrossValidation, Folds, Point

from reference import compilations, differences, signs

X, y = make_moons(250, noise=0.2, random_state=0)
FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)


def test_the_descent_climbs_from_a_poor_start_to_the_grids_score():
    search = GradientSearchCV(SVC(C=0.3, gamma=0.2)).fit(X, y)
    grid = {"C": 2.0 ** np.arange(-5, 10, 2), "gamma": 2.0 ** np.arange(-7, 4, 2)}
    peer = GridSearchCV(svm.SVC(), grid, cv=FOLDS).fit(X, y)
    assert search.history_[0]["score"] < peer.best_score_ - 0.08
    assert search.best_score_ >= peer.best_score_ - 0.01
    assert search.n_evaluations_ <= 30


def test_results_are_the_true_cross_validated_scores():
    estimator, labels = (
        SVC(class_weight="balanced", tol=1e-6),
        np.array(["a", "b"])[y * (X[:, 0] > 0)],
    )
    search = GradientSearchCV(estimator, max_evaluations=4).fit(X, labels)
    results = pd.DataFrame(search.cv_results_)
    for params, score in zip(results.params, results.mean_test_score, strict=True):
        peer = svm.SVC(class_weight="balanced", tol=1e-6, **params)
        assert_allclose(score, cross_val_score(peer, X, labels, cv=FOLDS).mean())
    assert search.best_score_ == results.mean_test_score.max()
    assert results.rank_test_score[search.best_index_] == 1
    assert list(pd.DataFrame(search.history_)) == ["C", "gamma", "loss", "score", "converged"]

    rebuilt = clone(estimator).set_params(**search.best_params_).fit(X, labels)
    assert_array_equal(search.decision_function(X), rebuilt.decision_function(X))
    assert_array_equal(search.predict(X), rebuilt.predict(X))
    assert search.score(X, labels) == rebuilt.score(X, labels)
    assert is_classifier(search) and search.classes_.tolist() == ["a", "b"]


def test_the_gradient_matches_differences_and_folds_start_warm(x64):
    rows, labels = make_moons(256, noise=0.2, random_state=0)
    held_out = 1.0 * (np.arange(256) % 5 == np.arange(5)[:, None])
    cross_validate = CrossValidation(
        Folds(rows, signs(labels), 1 - held_out, held_out), 1e-10, 10**7, 1000.0
    )

    def at(values):
        return cross_validate(Point(RBF(values[0]), values[1]))

    point = np.array([1.0, 2.0])
    cold, warm = at(point), at(point)
    assert warm.solutions.steps.sum() < cold.solutions.steps.sum() / 100
    gradient = [cold.gradient.kernel.gamma, cold.gradient.C]
    assert_allclose(gradient, differences(lambda values: at(values).loss, point), rtol=1e-4)


def test_a_second_search_compiles_nothing_and_repeats_the_first():
    first = GradientSearchCV(SVC(), max_evaluations=3).fit(X, y)
    with compilations() as compiled:
        assert clone(first).fit(X, y).history_ == first.history_
        GradientSearchCV(SVC(C=5)).fit(X[:240], y[:240])
    assert not compiled


def test_params_bounds_and_kernel_paths():
    options = dict(params=["kernel__gamma"], bounds={"kernel__gamma": (None, 0.2)})
    search = GradientSearchCV(SVC(kernel=RBF(0.1), C=3), **options).fit(X, y)
    assert search.best_params_ == {"kernel__gamma": pytest.approx(0.2)}
    assert search.best_estimator_.C == 3 and search.best_estimator_.kernel_.gamma <= 0.2


def test_groups_reach_the_splitter_and_weightless_rows_do_not_count():
    groups, weights = np.arange(250) % 10, np.arange(250) < 200
    search = GradientSearchCV(SVC(tol=1e-9), cv=GroupKFold(5), max_evaluations=3)
    weighted = clone(search).fit(X, y, groups=groups, sample_weight=weights)
    removed = clone(search).fit(X[:200], y[:200], groups=groups[:200])
    assert_allclose(
        *(pd.DataFrame(s.history_).astype(float) for s in (weighted, removed)), rtol=1e-5
    )


@pytest.mark.parametrize(
    "optimizer", ["adam", optax.adam, optax.adam(0.5), lambda: optax.adam(0.5)]
)
def test_each_form_of_optimizer_takes_its_own_step(optimizer):
    search = GradientSearchCV(SVC(), optimizer=optimizer, max_evaluations=2).fit(X, y)
    assert_allclose(abs(np.log(search.history_[1]["C"])), 0.5, rtol=1e-4)


def test_a_pickle_leaves_an_optax_object_out():
    search = GradientSearchCV(SVC(), optimizer=optax.adam(0.5), max_evaluations=2).fit(X, y)
    loaded = pickle.loads(pickle.dumps(search))
    assert_array_equal(loaded.predict(X), search.predict(X))
    with pytest.raises(ValueError, match="pickling left out"):
        loaded.fit(X, y)


def test_limits_refit_and_progress(capsys):
    search = GradientSearchCV(SVC(), max_time=1e-9, refit=False, verbose=1).fit(X, y)
    assert search.n_evaluations_ == 1 and not hasattr(search, "predict")
    assert "accuracy=" in capsys.readouterr().err


def test_an_unconverged_fold_is_reported_and_does_not_steer():
    with pytest.warns(ConvergenceWarning, match="did not converge.*Nothing was tuned"):
        search = GradientSearchCV(SVC(max_iter=3), refit=False).fit(X, y)
    assert [row["converged"] for row in search.history_] == [False]


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, dict(X=np.where(X > 2, np.nan, X)), "NaN"),
        ({}, dict(X=np.where(X > 2, np.inf, X)), "infinity"),
        ({}, dict(X=X[:0], y=y[:0]), "0 sample"),
        ({}, dict(y=0 * y), "1 class"),
        ({}, dict(y=y[1:]), "inconsistent numbers of samples"),
        (dict(estimator__C=-1), {}, "C == -1"),
        (dict(estimator__gamma=-1), {}, "gamma == -1"),
        (dict(estimator__gamma=0), {}, "gamma must start"),
        (dict(params=["degree"]), {}, r"some of \['C', 'gamma'\]"),
        (dict(bounds={"C": (2, 1)}), {}, "bounds for C"),
        (dict(optimizer="adamant"), {}, "adamant"),
        (dict(optimizer="lbfgs"), {}, "line search"),
        (dict(optimizer=0.1), {}, "optimizer must be"),
        (dict(cv=[(np.flatnonzero(y), np.arange(9))]), {}, "training fold has only 1 class"),
        (dict(max_evaluations=0), {}, "max_evaluations"),
    ],
)
def test_bad_input_is_named_and_leaves_the_search_whole(options, data, message):
    search = GradientSearchCV(SVC(), max_evaluations=1).fit(X, y)
    before = search.decision_function(X)
    with pytest.raises(ValueError, match=message):
        search.set_params(**options).fit(**dict(X=X, y=y) | data)
    assert_array_equal(search.decision_function(X), before)


def test_a_kernel_may_have_integer_fields():
    class Selected(kernels.Kernel):
        columns: np.ndarray
        gamma: float = kernels.positive(1.0)

        def pair(self, a, b):
            return RBF(self.gamma).pair(a[self.columns], b[self.columns])

    ours, plain = (
        GradientSearchCV(SVC(kernel=kernel, tol=1e-9), max_evaluations=2, refit=False).fit(X, y)
        for kernel in (Selected(np.array([1, 0])), RBF(1.0))
    )
    assert ours.history_[1] == pytest.approx(plain.history_[1], rel=1e-5)
