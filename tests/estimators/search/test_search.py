import itertools
import pickle

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone, is_classifier
from sklearn.datasets import make_classification, make_moons
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedKFold, cross_val_score
from sklearn.utils import shuffle

from jaxsvm import SVC, SVR, GradientSearchCV, NuSVC
from jaxsvm.kernels import RBF

from reference import compilations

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
    history = pd.DataFrame(search.history_)
    assert list(history) == ["C", "gamma", "loss", "score", "converged", "start"]
    assert history.start.tolist() == [True, False, False, False]

    rebuilt = clone(estimator).set_params(**search.best_params_).fit(X, labels)
    assert_array_equal(search.decision_function(X), rebuilt.decision_function(X))
    assert_array_equal(search.predict(X), rebuilt.predict(X))
    assert search.score(X, labels) == rebuilt.score(X, labels)
    assert is_classifier(search) and search.classes_.tolist() == ["a", "b"]


@pytest.mark.slow
def test_a_kernel_far_more_local_than_the_datas_scale_is_found():
    rows = np.random.default_rng(0).uniform(size=(250, 2)) * [1, 0.01]
    assert GradientSearchCV(SVC()).fit(rows, (20 * rows[:, 0]).astype(int) % 2).best_score_ > 0.85


def test_ard_switches_off_a_feature_of_noise():
    rows = np.c_[X, np.random.default_rng(0).normal(scale=4, size=250)]
    one, each = (GradientSearchCV(SVC(), ard=ard).fit(rows, y) for ard in (False, True))
    best, last = (each.history_[k]["gamma"] * rows.var(0) for k in (each.best_index_, -1))
    assert_allclose(each.feature_relevances_, best / best.sum())
    assert best[2] < best[0] / 2 and last[2] < 0.1 * last.sum()
    assert each.best_score_ > one.best_score_ and not hasattr(one, "feature_relevances_")
    assert len(pd.DataFrame(each.cv_results_)) == len(pd.DataFrame(each.history_))


@pytest.mark.slow
def test_ard_is_hardly_hurt_by_forty_columns_of_noise():
    rows, labels = make_classification(
        4600,
        45,
        n_informative=5,
        n_redundant=0,
        n_clusters_per_class=4,
        shuffle=False,
        random_state=0,
    )
    rows, labels = shuffle(rows, labels, random_state=0)

    def accuracy(width, ard):
        search = GradientSearchCV(SVC(), ard=ard).fit(rows[:600, :width], labels[:600])
        return search.score(rows[600:, :width], labels[600:])

    assert accuracy(5, True) - 0.02 < accuracy(45, True) > accuracy(45, False) + 0.05


def test_ard_keeps_together_the_features_that_matter_alike():
    rows = np.random.default_rng(0).normal(size=(250, 8))
    search = GradientSearchCV(SVC(), ard=True).fit(rows, (rows**2).sum(1) + X[::-1, 1] > 7.6)
    assert np.ptp(np.log(search.best_params_["gamma"] * rows.var(0))) < 0.5


def test_the_descent_finds_what_no_start_does():
    """Only the held-out loss knows that these values should be a fifth of the targets."""
    search = GradientSearchCV(SVR(), scoring=lambda f, y: (f - y / 5) ** 2)
    history = pd.DataFrame(search.fit(X, X[:, 0] - 0.5).history_)
    assert history.loss[~history.start].min() < history.loss[history.start].min() / 4


@pytest.mark.slow
def test_nu_stays_feasible_for_skewed_classes():
    search = GradientSearchCV(NuSVC(), max_evaluations=8).fit(X, X[:, 0] > 1.7)
    assert search.cv_results_["param_nu"].max() < 2 * (X[:, 0] > 1.7).mean()
    assert search.best_score_ > 0.95


@pytest.mark.slow
def test_a_second_search_compiles_nothing_and_repeats_the_first():
    first = GradientSearchCV(SVC(), max_evaluations=3).fit(X, y)
    with compilations() as compiled:
        assert clone(first).fit(X, y).history_ == first.history_
        GradientSearchCV(SVC(C=5)).fit(X[:240], y[:240])
    assert not compiled


@pytest.mark.parametrize(("limit", "stays"), [(250, True), (249, False)])
def test_only_a_search_on_few_rows_is_kept_on_the_cpu(limit, stays, monkeypatch):
    cpu, other, used = jax.devices("cpu")[0], jax.devices()[-1], set()

    def loss(f, y):
        used.add(jax.default_device.value)
        return (f - y) ** 2

    monkeypatch.setattr("jaxsvm.estimators.search.estimator.FEW_ROWS", limit)
    with jax.default_device(other):
        GradientSearchCV(SVC(), params=["C"], scoring=loss, max_evaluations=1).fit(X, y)
    assert used == {cpu if stays else other}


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
    assert_allclose(abs(np.diff(np.log(search.cv_results_["param_C"]))), 0.5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["lbfgs", "rprop", "polyak_sgd"])
def test_optimizers_that_want_the_loss_itself_lower_it(optimizer):
    search = GradientSearchCV(SVC(C=0.3, gamma=0.2), optimizer=optimizer, max_evaluations=5)
    losses = pd.DataFrame(search.fit(X, y).history_).loss
    assert len(losses) == 5 and losses.min() < 0.9 * losses[0]


def test_ctrl_c_keeps_the_best_so_far():
    calls = itertools.count()

    def loss(f, y):
        if next(calls) == 17:
            raise KeyboardInterrupt
        return optax.losses.hinge_loss(f, y)

    search = GradientSearchCV(SVC(), scoring=loss)
    with pytest.raises(KeyboardInterrupt):
        search.fit(X, y)
    assert search.n_evaluations_ == 3
    assert search.best_score_ == -min(row["loss"] for row in search.history_)
    with pytest.raises(NotFittedError):
        search.predict(X)
    assert search.best_params_["C"] == search.best_estimator_.fit(X, y).C
    assert (search.predict(X) == y).mean() > 0.9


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
    assert not any(row["converged"] for row in search.history_) and search.n_evaluations_ <= 4


@pytest.mark.slow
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
        (dict(params=["degree"]), {}, r"some of \['C', 'gamma', 'class_weight'\]"),
        (dict(bounds={"C": (2, 1)}), {}, "bounds for C"),
        (dict(optimizer="adamant"), {}, "adamant"),
        (dict(bounds={"C": 2}), {}, "bounds for C"),
        (dict(scoring="acuracy"), {}, "acuracy"),
        (dict(scoring=f1_score), {}, "make_scorer"),
        (dict(scoring=["f1", "accuracy"]), {}, "refit must be one of"),
        (dict(scoring=lambda f, y: f[:2]), {}, "one for each row"),
        (dict(scoring="roc_auc"), dict(y=np.arange(250) % 3), "is for 2 classes"),
        (dict(choices={"degree": [2, 3]}), {}, "2 combinations"),
        (dict(choices={"colour": [2]}), {}, "colour"),
        (dict(n_jobs=0), {}, "n_jobs"),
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
