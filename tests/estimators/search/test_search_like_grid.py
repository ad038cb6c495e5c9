"""What `GridSearchCV` takes, `GradientSearchCV` takes, and its scores are the model's own."""

import os
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context, metrics, svm
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from threadpoolctl import threadpool_limits

from jaxsvm import SVC, SVDD, SVR, GradientSearchCV, LinearSVC, NuSVC, OneClassSVM, load, plot, save

from reference import blobs, routing_to

X, y = blobs(120)
GROUPS, WEIGHTS = np.arange(120) // 10, 1 + X[:, 1] ** 2
RARE = (np.arange(400) < 30).astype(int)
SKEWED = np.random.default_rng(0).normal(size=(400, 2)) + 1.2 * RARE[:, None]
FOLDS = StratifiedKFold(3, shuffle=True, random_state=0)


def search_of(estimator, **options):
    return GradientSearchCV(estimator, **dict(cv=FOLDS, max_evaluations=12) | options)


def own_score(search, X, y, **options):
    options = dict(cv=search.cv, scoring=search.scoring) | options
    return cross_val_score(search.best_estimator_, X, y, **options).mean()


def cost_of_misses(estimator, X, y):
    return -np.mean((estimator.predict(X) != y) * np.where(y, 10, 1))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "scoring",
    [
        "matthews_corrcoef",
        "recall",
        "jaccard",
        "neg_log_loss",
        metrics.make_scorer(metrics.fbeta_score, beta=2, pos_label=0),
        cost_of_misses,
    ],
)
def test_any_scorer_gives_the_models_own_score(scoring):
    model = SVC(tol=1e-8, probability=scoring == "neg_log_loss")
    search = search_of(model, scoring=scoring).fit(X, y)
    assert_allclose(search.best_score_, own_score(search, X, y), rtol=1e-5)
    assert search.score(X, y) == metrics.get_scorer(scoring)(search.best_estimator_, X, y)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("scoring", ["f1", "balanced_accuracy", cost_of_misses])
def test_class_weights_are_chosen_where_the_threshold_matters(scoring):
    search = search_of(SVC(), scoring=scoring, max_evaluations=30).fit(SKEWED, RARE)
    unweighted = clone(search).set_params(params=["C", "gamma"]).fit(SKEWED, RARE)
    weights = search.best_params_["class_weight"]
    assert weights[1] > 1.5 * weights[0] and search.best_score_ > unweighted.best_score_ + 0.02
    assert "class_weight" not in search_of(SVC()).fit(SKEWED, RARE).best_params_


def test_probabilities_keep_the_class_weights_and_the_score():
    plain = SVC(class_weight="balanced", tol=1e-8)
    calibrated = clone(plain).set_params(probability=True)
    recalls = [m.fit(SKEWED, RARE).predict(SKEWED[:30]).mean() for m in (plain, calibrated)]
    assert recalls[1] > recalls[0] - 0.15 > 0.5
    assert_array_equal(calibrated.predict(SKEWED), calibrated.predict_proba(SKEWED).argmax(1))
    search = search_of(calibrated, scoring="balanced_accuracy", max_evaluations=4).fit(SKEWED, RARE)
    assert_allclose(search.best_score_, own_score(search, SKEWED, RARE))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("scoring", ["f1", "f1_macro", "average_precision", "roc_auc"])
def test_a_named_score_takes_any_two_labels(scoring):
    named = search_of(SVC(), scoring=scoring).fit(X, np.array(["no", "yes"])[y])
    assert_allclose(named.best_score_, search_of(SVC(), scoring=scoring).fit(X, y).best_score_)


def test_several_scores_and_a_refit_of_ones_own():
    search = search_of(SVC(tol=1e-8), scoring=["accuracy", "roc_auc"], refit="roc_auc").fit(X, y)
    results = pd.DataFrame(search.cv_results_)
    assert search.best_score_ == results.mean_test_roc_auc.max()
    accuracy = results.mean_test_accuracy[search.best_index_]
    assert_allclose(accuracy, own_score(search, X, y, scoring="accuracy"))
    assert search.score(X, y) == metrics.roc_auc_score(y, search.decision_function(X))
    search = search_of(SVC(), refit=lambda found: found["param_C"].argmin()).fit(X, y)
    assert search.cv_results_["param_C"].min() == search.best_estimator_.C


def test_choices_each_get_a_descent(tmp_path):
    rings = (X**2).sum(1) > 3
    choices = [{"kernel": ["linear"]}, {"kernel": ["poly"], "degree": [1, 2]}]
    search = search_of(SVC(), choices=choices, bounds={"gamma": (0.01, 10)}).fit(X, rings)
    history = pd.DataFrame(search.history_)
    assert search.best_params_["degree"] == 2 and len(history) <= 12
    assert len(history[~history.start].groupby(["kernel", "degree"], dropna=False)) == 3
    assert history.gamma[history.kernel == "linear"].isna().all()
    assert_allclose(search.best_score_, own_score(search, X, rings))
    save(search, tmp_path / "search")
    assert_array_equal(load(tmp_path / "search").predict(X), search.predict(X))
    assert plot.surface(search, X, rings, params=["C", "gamma"], resolution=2).lines


def test_choices_alone_are_a_grid_and_may_set_earlier_steps():
    grid = {"pca__n_components": [1, 3], "svc__C": [0.01, 1], "svc__gamma": [0.5]}
    search = search_of(make_pipeline(PCA(), SVC(tol=1e-8)), choices=grid).fit(X, y)
    peer = GridSearchCV(make_pipeline(PCA(), svm.SVC(tol=1e-8)), grid, cv=FOLDS).fit(X, y)
    assert search.cv_results_["params"] == peer.cv_results_["params"]
    assert_allclose(search.cv_results_["mean_test_score"], peer.cv_results_["mean_test_score"])
    assert search.best_estimator_[0].n_components == search.best_params_["pca__n_components"]


def test_values_in_params_are_refused():
    with pytest.raises(ValueError, match=r"choices=.*bounds="):
        search_of(SVC(), params={"C": [0.01, 0.1]}).fit(X, y)


def test_an_integer_is_the_same_as_a_float():
    assert search_of(SVC(C=1)).fit(X, y).history_ == search_of(SVC(C=1.0)).fit(X, y).history_


def test_n_jobs_sets_the_threads_and_not_the_result():
    running, most, lock = set(), [], threading.Lock()

    def scorer(estimator, X, y):
        with lock:
            running.add(threading.get_ident())
        return estimator.score(X, y)

    def history(n_jobs):
        search = search_of(SVC(), scoring=scorer, n_jobs=n_jobs, max_evaluations=1, cv=20)
        running.clear()
        found = search.fit(X, y).history_
        most.append(len(running))
        return found

    with threadpool_limits(2):
        assert history(1) == history(None) == history(2)
    assert most == [1, 1, min(2, os.cpu_count())]


def test_a_steps_own_fit_arguments_leave_the_scores_unweighted():
    pipeline = make_pipeline(StandardScaler(), SVC(tol=1e-8))
    params = dict(svc__sample_weight=WEIGHTS, standardscaler__sample_weight=WEIGHTS[::-1])
    search = search_of(pipeline).fit(X, y, **params)
    assert_allclose(search.best_score_, own_score(search, X, y, params=params))
    rebuilt = clone(search.best_estimator_).fit(X, y, **params)
    assert_array_equal(search.decision_function(X), rebuilt.decision_function(X))


@config_context(enable_metadata_routing=True)
def test_metadata_is_routed_in_a_nested_search():
    svc = SVC(tol=1e-8).set_fit_request(sample_weight=True)
    pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), svc)
    scorer = metrics.make_scorer(metrics.accuracy_score).set_score_request(sample_weight="worth")
    search = search_of(pipeline, cv=GroupKFold(3), scoring=scorer, max_evaluations=4)
    params = dict(groups=GROUPS, sample_weight=WEIGHTS, worth=WEIGHTS[::-1])
    assert_allclose(search.fit(X, y, **params).best_score_, own_score(search, X, y, params=params))
    expected = [
        clone(search)
        .fit(X[train], y[train], **{name: value[train] for name, value in params.items()})
        .score(X[test], y[test], params["worth"][test])
        for train, test in GroupKFold(2).split(X, y, GROUPS)
    ]
    options = dict(cv=GroupKFold(2), params=params, scoring=routing_to(scorer))
    assert_allclose(cross_val_score(search, X, y, **options), expected)


def test_weights_that_nothing_requests_keep_their_meaning():
    search = search_of(make_pipeline(StandardScaler(), SVC()), max_evaluations=2)
    expected = search.fit(X, y, sample_weight=WEIGHTS).history_
    with config_context(enable_metadata_routing=True):
        assert search.fit(X, y, sample_weight=WEIGHTS).history_ == expected


def test_transformed_targets_are_scored_in_their_own_units():
    inner = make_pipeline(StandardScaler(), SVR(tol=1e-8))
    model = TransformedTargetRegressor(inner, func=np.log, inverse_func=np.exp)
    targets = 1e4 * np.exp(np.sin(X[:, 0]) + 0.1 * X[::-1, 1])
    search = search_of(model, cv=GroupKFold(3), scoring="neg_mean_absolute_error")
    search.fit(X, targets, groups=GROUPS)
    assert_allclose(search.best_score_, own_score(search, X, targets, groups=GROUPS), rtol=1e-5)
    assert metrics.r2_score(targets, search.predict(X)) > 0.9
    assert search.best_estimator_.get_params()["regressor__svr__C"] < 1e3
    assert search.best_params_["regressor__svr__C"] == search.best_estimator_.regressor[-1].C


def test_a_lasso_is_tuned_to_drop_the_noise():
    rows = np.c_[X[:, 0], np.random.default_rng(1).normal(size=(120, 60))]
    search = search_of(LinearSVC("l1", C=20)).fit(rows, y)
    assert search.best_score_ > search.history_[0]["score"] + 0.03
    assert np.count_nonzero(search.best_estimator_.coef_) < 25


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", [OneClassSVM, SVDD])
def test_a_detector_is_tuned_with_labels(kind):
    angles = np.random.default_rng(0).uniform(0, 7, 200)
    inlier = np.arange(200) >= 12
    rows = np.c_[np.cos(angles), np.sin(angles)] * np.where(inlier, 1, 0.6)[:, None]
    labels = np.where(inlier, 1, -1)
    search = search_of(kind(tol=1e-8), scoring="roc_auc", max_evaluations=20).fit(rows, labels)
    assert_allclose(search.best_score_, own_score(search, rows, labels), atol=0.01)
    untuned = cross_val_score(kind(), rows, labels, cv=FOLDS, scoring="roc_auc").mean()
    assert search.best_score_ > 0.95 > untuned + 0.2


def test_an_error_of_the_users_own_is_not_taken_for_a_failed_fit():
    calls = []

    def tiring(rows):
        calls.append(rows)
        if len(calls) > 14:
            raise ValueError("my own step")
        return rows

    with pytest.raises(ValueError, match="my own step"):
        search_of(make_pipeline(FunctionTransformer(tiring), SVC()), n_jobs=1).fit(X, y)


@pytest.mark.parametrize("order", [1, -1])
def test_a_point_without_a_solution_ranks_last(order):
    with pytest.warns(ConvergenceWarning, match="no solution"):
        search = search_of(SVC(kernel="linear"), choices={"C": [1, np.inf][::order]}).fit(X, y)
    assert search.cv_results_["rank_test_score"].tolist() == [1, 2][::order]
    with pytest.raises(ValueError, match="not separable"):
        search.set_params(choices={"C": [np.inf]}).fit(X, y)


def test_a_detectors_labels_may_be_0_and_1():
    search = search_of(OneClassSVM(), scoring="f1", max_evaluations=2)
    scores = [search.fit(X, labels).score(X, labels) for labels in (y, 2 * y - 1)]
    assert scores[0] == scores[1] == metrics.f1_score(2 * y - 1, search.predict(X))
    assert_array_equal(search.score_samples(X), search.best_estimator_.score_samples(X))


@pytest.mark.parametrize(
    "options", [{}, dict(scoring=["accuracy", "f1"], refit="f1"), dict(refit=False)]
)
def test_the_results_have_all_that_a_grid_search_has(options, tmp_path):
    grid = [{"C": [1.0], "gamma": [0.5]}, {"C": [2.0], "kernel": ["linear"]}]
    search = search_of(SVC(tol=1e-8), choices=grid, params=[], **options).fit(X, y)
    peer = GridSearchCV(svm.SVC(tol=1e-8), grid, cv=FOLDS, **options).fit(X, y)
    save(search, tmp_path / "search")
    for found in search, load(tmp_path / "search"):
        assert found.cv_results_.keys() == peer.cv_results_.keys()
        assert_array_equal(*(one.cv_results_["param_gamma"].mask for one in (found, peer)))
        assert all((found.cv_results_[f"mean_{part}_time"] > 0).all() for part in ("fit", "score"))
        assert all(hasattr(found, name) for name in vars(peer) if name[0] != "_" == name[-1])
        assert found.multimetric_ == peer.multimetric_
        assert (getattr(found, "refit_time_", 0) > 0) == bool(peer.refit)
        ours, theirs = (s.scorer_["f1"] if s.multimetric_ else s.scorer_ for s in (found, peer))
        model = SVC().fit(X, y)
        assert ours(model, X, y) == theirs(model, X, y)


def test_the_scorer_of_a_loss_is_its_negative():
    search = search_of(SVR(), scoring=lambda f, y: (f - y) ** 2, max_evaluations=1).fit(X, y)
    expected = -metrics.mean_squared_error(X[:, 1], search.predict(X), sample_weight=WEIGHTS)
    assert_allclose(search.scorer_(search.best_estimator_, X, X[:, 1], WEIGHTS), expected)
    assert_allclose(search.score(X, X[:, 1], WEIGHTS), expected)


@config_context(transform_output="pandas")
def test_the_folds_threads_keep_scikit_learns_settings():
    table = pd.DataFrame(X, columns=["a", "b", "c"])
    by_name = ColumnTransformer([("kept", "passthrough", ["a", "c"])])
    pipeline = make_pipeline(StandardScaler(), by_name, SVC(tol=1e-8))
    search = search_of(pipeline, max_evaluations=2, n_jobs=2).fit(table, y)
    assert_allclose(search.best_score_, own_score(search, table, y))


def test_the_folds_threads_obey_the_warning_filters_and_leave_them_alone():
    def scorer(estimator, X, y):
        warnings.warn("from a thread", stacklevel=1)
        warnings.filterwarnings("ignore", "left behind")
        return estimator.score(X, y)

    search = search_of(SVC(), scoring=scorer, max_evaluations=1, n_jobs=2)
    with pytest.raises(UserWarning, match="from a thread"):
        search.fit(X, y)
    warnings.filterwarnings("ignore", "from a thread")
    before = list(warnings.filters)
    search.fit(X, y)
    assert warnings.filters == before


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("choices", [None, {"nu": [0.18, 0.1]}])
def test_the_chosen_nu_is_feasible_on_all_rows(choices):
    """A fold of 1, 9 and 9 rows allows a nu of 0.2, and all rows allow only 1/6."""
    labels = np.repeat([0, 1, 2], [1, 11, 11])
    rows = X[23:46] + labels[:, None]
    search = GradientSearchCV(NuSVC(), choices=choices, max_evaluations=4).fit(rows, labels)
    assert 0.1 <= search.best_params_["nu"] <= 1 / 6
    peer = svm.NuSVC(tol=1e-10, **search.best_params_).fit(rows, labels)
    assert_array_equal(search.predict(rows), peer.predict(rows))


@pytest.mark.parametrize("model", [SVC(), SVR()], ids=["classes", "targets"])
@pytest.mark.parametrize("routes", [False, True])
def test_a_number_of_folds_keeps_groups_together(model, routes):
    rows, held = np.c_[X, GROUPS], []

    def scorer(estimator, X, y):
        held.append(X[:, -1])
        return estimator.score(X, y)

    with config_context(enable_metadata_routing=routes):
        search_of(model, cv=4, scoring=scorer, max_evaluations=1).fit(rows, y, groups=GROUPS)
    assert len(held) == 4 and sum(map(len, held)) == len(y)
    assert sum(len(set(groups)) for groups in held) == len(set(GROUPS))


@config_context(enable_metadata_routing=True)
@pytest.mark.parametrize("asks", [True, None])
@pytest.mark.parametrize("refit", ["weighted", "plain"])
def test_each_scorer_gets_the_weights_that_it_requests(asks, refit):
    def accuracy(request):
        return metrics.make_scorer(metrics.accuracy_score).set_score_request(sample_weight=request)

    scoring = dict(weighted=accuracy(True), plain=accuracy(False), other=accuracy("worth"))
    grid, options = {"C": [1.0], "gamma": [0.5]}, dict(scoring=scoring, refit=refit, cv=FOLDS)
    params = dict(sample_weight=WEIGHTS**2 * (GROUPS > 0), worth=WEIGHTS[::-1])
    ours = GradientSearchCV(
        SVC(tol=1e-8).set_fit_request(sample_weight=asks), choices=grid, **options
    )
    peer = GridSearchCV(svm.SVC(tol=1e-8).set_fit_request(sample_weight=True), grid, **options)
    found, expected = (search.fit(X, y, **params).cv_results_ for search in (ours, peer))
    for name in scoring:
        assert_allclose(found[f"mean_test_{name}"], expected[f"mean_test_{name}"], err_msg=name)
    weights = WEIGHTS if refit == "weighted" else None
    expected = metrics.accuracy_score(y, peer.predict(X), sample_weight=weights)
    assert_allclose(ours.score(X, y, WEIGHTS), expected)


def test_a_loss_that_cannot_be_weighted_is_refused():
    search = search_of(SVC(), scoring=lambda f, y: ((f - y) ** 2).mean(), max_evaluations=1)
    with pytest.raises(ValueError, match="one number for all rows"):
        search.fit(X, y).fit(X, y, sample_weight=WEIGHTS)


@pytest.mark.parametrize("scoring", [cost_of_misses, metrics.make_scorer(metrics.max_error)])
def test_a_scorer_that_takes_no_weights_scores_the_weighted_fits(scoring):
    folds = list(StratifiedKFold(3).split(X, y))
    options = dict(choices={"C": [1.0]}, params=[], cv=folds, scoring=scoring)
    with pytest.warns(UserWarning, match="takes no sample_weight"):
        search = GradientSearchCV(SVC(gamma=0.5), **options).fit(X, y, sample_weight=WEIGHTS)
    peers = [(svm.SVC(gamma=0.5).fit(X[a], y[a], WEIGHTS[a]), b) for a, b in folds]
    assert_allclose(search.best_score_, np.mean([scoring(peer, X[b], y[b]) for peer, b in peers]))


def test_a_loss_of_one_number_skips_a_class_that_the_fold_never_saw():
    def each(f, y):
        return -f[np.arange(len(y)), y]

    labels, split = np.r_[np.arange(110) % 3, [3] * 10], [(np.arange(80), np.arange(80, 120))]
    found = [
        search_of(SVC(), scoring=loss, cv=split, max_evaluations=1).fit(X, labels).best_score_
        for loss in (each, lambda f, y: each(f, y).mean())
    ]
    assert_allclose(*found)
