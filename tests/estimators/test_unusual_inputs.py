"""Faults that users of other SVM libraries have met, for each dual estimator that they concern."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning, PositiveSpectrumWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_predict

from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM, fit_svc, fit_svdd, fit_svr
from jaxsvm.kernels import RBF, Kernel, Laplacian, Linear
from jaxsvm.machines import fitting, solving

from reference import blobs, compilations, untidy, values

X, y = blobs()
THREE = np.arange(60) % 3
CLASSIFIERS, REGRESSORS, DETECTORS = [SVC(), NuSVC()], [SVR(), NuSVR()], [OneClassSVM(), SVDD()]
ALL = CLASSIFIERS + REGRESSORS + DETECTORS


def each(models):
    return pytest.mark.parametrize("model", models, ids=str)


def changed(model, **options):
    return clone(model).set_params(**options)


@pytest.mark.slow
@each(ALL)
def test_every_fit_ends_at_the_optimum_or_with_advice(model):
    cases = [
        (dict(kernel="poly", degree=2, gamma=0.5), np.c_[[0, 1, 2, 3], [3e4] * 4], [0, 0, 1, 1]),
        (dict(kernel="linear"), 1000 * X, y),
    ]
    # At its default nu, these classes leave a linear NuSVC no margin.
    model = changed(model, **dict(nu=0.7) if isinstance(model, NuSVC) else {})
    for options, rows, labels in cases:
        with warnings.catch_warnings(record=True, action="always") as caught:
            fitted = changed(model, **options).fit(rows, labels)
        assert np.isfinite(values(fitted, rows)).all()
        assert fitted.converged_ or "scaling X" in str(caught[-1].message)


@each(ALL)
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_far_from_the_origin(model, kernel):
    if kernel == "linear" and isinstance(model, OneClassSVM):
        # This plane does depend on the origin, so it must not be centred.
        ours, peer = (
            kind(kernel=kernel, tol=1e-8).fit(X + 9) for kind in (OneClassSVM, svm.OneClassSVM)
        )
        assert_allclose(ours.coef_, peer.coef_, rtol=1e-4)
        return
    model = changed(model, kernel=kernel, **dict(nu=0.7) if isinstance(model, NuSVC) else {})
    for labels in y, THREE if is_classifier(model) else y:
        rows = X + (labels is THREE) * 2 * np.eye(3)[THREE]
        expected = values(model.fit(rows, labels), rows)
        for moved, error in (rows + 1e8, 0.01), ((rows + 1e4).astype("f4"), 0.05):
            assert_allclose(values(model.fit(moved, labels), moved), expected, atol=error)


def test_a_huge_C_keeps_free_rows_on_the_tube():
    model = SVR(C=1e5, gamma=1e-3, tol=1e-6).fit(X, y)
    assert_allclose(abs(model.predict(X) - y)[model.free_], 0.1, atol=2e-6)


def test_no_hard_margin_and_no_hard_tube():
    with pytest.raises(ValueError, match=r"not separable.*finite C"):
        SVC(kernel="linear", C=np.inf).fit(X, THREE)
    with pytest.raises(ValueError, match=r"tube.*finite C"):
        SVR(kernel="linear", C=np.inf).fit(X, y)


@each([*(changed(model, tol=1e-12) for model in [*ALL, SVC(C=np.inf)]), SVR(C=np.inf, tol=1e-10)])
@pytest.mark.parametrize("weights", [np.arange(60) >= 20, 1 + np.arange(60) // 2 % 3])
def test_a_weight_is_a_number_of_copies(model, weights):
    rows, model = X + 2 * np.eye(3)[THREE], clone(model)
    expected = values(model.fit(rows.repeat(weights, 0), THREE.repeat(weights)), rows)
    assert_allclose(values(model.fit(rows, THREE, weights), rows), expected, atol=1e-7)
    assert_array_equal(rows[model.support_], model.support_vectors_)


@each([*CLASSIFIERS, SVC(probability=True), SVC(class_weight="balanced")])
@pytest.mark.parametrize("k", [3, 5])
def test_a_class_with_no_weight(model, k):
    classes = np.arange(60) % k
    rows, kept = X + 4 * classes[:, None], (classes != 0) & (classes != 3)
    expected = clone(model).fit(rows[kept], classes[kept]).predict(rows)
    model = clone(model).fit(rows, classes, kept)
    assert_array_equal(model.predict(rows), expected)
    scores = model.decision_function(rows)
    assert scores.shape == (60, k) and np.isfinite(scores).all() and (scores.argmin(1) == 0).all()


@each(ALL)
def test_bad_input_is_named_and_leaves_the_model_whole(model):
    model = clone(model).fit(X, y)
    before, settings = values(model, X), model.get_params()
    cases = [
        ({}, dict(sample_weight=y - 0.5), "negative weight"),
        ({}, dict(sample_weight=np.where(y, np.nan, 1)), "weight contains NaN"),
        ({}, dict(sample_weight=0 * y), "weight is zero"),
        ({}, dict(X=np.where(X > 2, np.nan, X)), "NaN"),
        (dict(kernel="precomputed"), dict(X=np.ones((60, 40))), r"expected shape \(60, 60\)"),
        (dict(max_time=-1), {}, "max_time"),
        *((dict(nu=nu), {}, "nu == ") for nu in (0, 1.5) if "nu" in settings),
        *((dict(C=C), {}, "C == ") for C in (0, np.nan) if "C" in settings),
        *((dict(epsilon=-1), {}, "epsilon") for _ in settings.keys() & {"epsilon"}),
    ]
    if is_classifier(model):
        cases += [({}, dict(sample_weight=y), "1 class"), ({}, dict(y=y + 0.5), "continuous")]
    for options, data, cause in cases:
        with pytest.raises(ValueError, match=cause):
            model.set_params(**settings | options).fit(**dict(X=X, y=y) | data)
        assert_array_equal(values(model, X), before)


def test_an_impossible_nu_is_refused_before_any_kernel_work():
    with pytest.raises(ValueError, match=r"largest feasible nu is 0\.2\."):
        NuSVC(nu=0.5, kernel=lambda A, B: 1 / 0).fit(X, np.arange(60) < 6)
    assert NuSVC(nu=0.2, probability=True).fit(X, np.arange(60) < 6).converged_


@each([SVC(), SVR()])
def test_duplicate_rows_are_twice_the_C(model):
    model = changed(model, gamma=0.5, tol=1e-10)
    expected = values(changed(model, C=2).fit(X, y), X)
    assert_allclose(values(model.fit(np.r_[X, X], np.r_[y, y]), X), expected, atol=1e-7)


def test_no_support_vectors():
    model = SVR(kernel="linear", epsilon=1).fit(X, 0.1 * (np.arange(60) == 59))
    assert_allclose(model.predict(X), 0.05)
    assert model.support_.shape == (0,) and model.dual_coef_.shape == (1, 0)


@pytest.mark.slow_after_first
@each(DETECTORS)
@pytest.mark.parametrize("nu", [1e-6, 1e-3, 1])
@pytest.mark.parametrize(
    ("rows", "gamma"), [(X, "scale"), (blobs(2400)[0], 50)], ids=["few", "apart"]
)
def test_a_tiny_or_full_nu(model, nu, rows, gamma):
    model = changed(model, nu=nu, gamma=gamma).fit(rows)
    scores = model.decision_function(rows)
    assert np.isfinite(scores).all() and (scores < 0).mean() <= nu
    assert_array_equal(model.predict(rows), np.where(scores >= 0, 1, -1))
    assert model.predict(rows[:1] + 100) == -1


@each(ALL)
def test_an_indefinite_kernel_warns(model):
    if isinstance(model, NuSVC):
        model = changed(model, nu=0.9)  # The default leaves this kernel no margin.
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = changed(model, kernel="sigmoid", gamma=0.05).fit(X + 3, y)
    assert caught[0].category is PositiveSpectrumWarning and caught[0].filename == __file__
    assert "not positive semi-definite" in str(caught[0].message)
    assert np.isfinite(values(model, X + 3)).all()


@each(CLASSIFIERS)
def test_tied_votes_follow_the_scores_and_survive_renaming(model):
    labels, names = np.arange(60) % 4, np.array(list("dcba"))
    rows, model = np.r_[X, blobs(400, seed=2)[0]], changed(model, tol=1e-9)
    predicted, scores = model.fit(X, labels).predict(rows), model.decision_function(rows)
    assert_array_equal(predicted, scores.argmax(1))
    assert (predicted != scores.round().argmax(1)).any()
    model.set_params(decision_function_shape="ovo").fit(X, names[labels])
    assert_array_equal(model.predict(rows), names[predicted])


@each(CLASSIFIERS)
def test_label_types(model):
    codes = clone(model).fit(X, THREE).predict(X)
    for labels in (
        np.array(["a", "b", "é"])[THREE],
        THREE * 2.0 + 3,
        THREE + 2**40,
        pd.Categorical(THREE),
    ):
        assert_array_equal(
            clone(model).fit(X, labels).predict(X), np.unique(labels)[codes], strict=True
        )


@each(ALL)
def test_precomputed_shapes(model):
    gram, given = rbf_kernel(X, gamma=0.5), changed(model, kernel="precomputed", tol=1e-9)
    with pytest.raises(ValueError, match=r"expected shape is \(20, 40\)"):
        given.fit(gram[:40, :40], y[:40]).predict(gram[:20, :20])
    expected = cross_val_predict(changed(model, gamma=0.5, tol=1e-9), X, THREE, cv=3)
    assert_allclose(cross_val_predict(given, gram, THREE, cv=3), expected, atol=1e-6)


@each(ALL)
def test_sparse_forms(model):
    expected = values(clone(model).fit(X, THREE), X)
    for form in untidy, sparse.csc_matrix, sparse.coo_array:
        assert_allclose(values(clone(model).fit(form(X), THREE), form(X)), expected, atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [SVC(), SVC(kernel="linear"), SVR(kernel="poly"), SVDD(), SVC(kernel=Laplacian(0.1))],
    ids=str,
)
def test_rows_that_stay_sparse_give_the_dense_result(model):
    rows = 3 * sparse.random_array((80, 2000), density=0.01, rng=0, format="csr")
    model = changed(model, tol=1e-10)
    expected = values(model.fit(rows[:60].toarray(), THREE), rows)
    model.fit(untidy(rows[:60].toarray()), THREE)
    assert not isinstance(model.machine_.rows, np.ndarray)
    for form in rows, rows.toarray(), untidy(rows.toarray()):
        assert_allclose(values(model, form), expected, atol=1e-7)
    assert_allclose(
        *(model.machine_.decision_function(form) for form in (rows, rows.toarray())), atol=1e-4
    )


@each(ALL)
def test_wide_sparse_rows_are_never_made_dense(model):
    rows = sparse.eye(10_000, 1_000_000, format="csr")
    tracemalloc.start()
    found, (_, peak) = values(clone(model).fit(rows[:60], y), rows), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100e6 and np.ptp(found[60:]) < 1e-12
    if type(model) is SVC:
        assert_allclose(found, np.r_[0.8647 * (2 * y - 1), np.zeros(9940)], atol=1e-4)


def test_a_row_too_long_to_pad_to_is_refused_by_the_functions():
    rows = sparse.vstack([sparse.eye(40_000, 10**6), np.arange(10**6)[None] < 10_000], "csr")
    with pytest.raises(ValueError, match="past the limit"):
        fit_svc(Linear(), rows, np.arange(40_001) % 2)


@each([*ALL, SVC(probability=True)])
def test_column_order(model):
    frame = pd.DataFrame(X, columns=list("abc"))
    model = clone(model).fit(frame, y)
    for name in (
        "predict",
        "decision_function",
        "score_samples",
        "predict_proba",
        "predict_log_proba",
    ):
        if hasattr(model, name):
            with pytest.raises(ValueError, match="same order"):
                getattr(model, name)(frame[list("cab")])


@each([*ALL, SVC(kernel="linear"), SVC(probability=True)])
def test_recompiling(model):
    clone(model).fit(X, THREE).predict(X)
    name = "C" if "C" in model.get_params() else "nu"
    with compilations() as compiled:
        for n, value in zip(
            range(50, 61, 2), [0.3, 0.4, np.float32(0.5), 0.6, 0.7, 0.8], strict=True
        ):
            changed(model, **{name: value}).fit(X[:n], THREE[:n]).predict(X[:n])
    assert not compiled


@each(DETECTORS)
def test_a_kernel_that_hardly_varies_still_finds_outliers(model):
    peer = svm.OneClassSVM(nu=0.1, gamma=1e-4, tol=1e-10).fit(X)
    found = changed(model, nu=0.1, gamma=1e-7).fit(X).predict(2 * X)
    assert (found != peer.predict(2 * X)).sum() <= 1 < (found < 0).sum()


@pytest.mark.parametrize("scale", [1e-2, 1e-6])
def test_a_balls_radius_follows_the_scale_of_the_rows(scale):
    radius = SVDD(kernel="linear", nu=0.11, tol=1e-9).fit(X).radius_
    assert SVDD(kernel="linear", nu=0.11).fit(scale * X).radius_ == pytest.approx(
        scale * radius, 0.01
    )
    assert fit_svdd(Linear(), scale * X, nu=0.11).radius == pytest.approx(scale * radius, 0.01)


class Encoder(Kernel):
    """Its `encode` is a feature map, and has nothing to do with text."""

    def encode(self, row):
        return 2 * row

    def pair(self, a, b):
        return self.encode(a) @ self.encode(b)


def test_a_method_named_encode_does_not_make_numbers_text():
    expected = SVC(kernel=4.0 * Linear(), tol=1e-9).fit(X, y).decision_function(X)
    assert_allclose(SVC(kernel=Encoder(), tol=1e-9).fit(X, y).decision_function(X), expected, 1e-6)
    assert_allclose(fit_svc(Encoder(), X.tolist(), y).decision_function(X), expected, atol=0.02)


def test_a_warning_reaches_a_caller_without_a_module_name():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        exec("model.fit(X, y)", dict(model=SVC(max_iter=1), X=X, y=y))


def test_functions_and_estimators_count_the_step_limit_by_variables(monkeypatch):
    for module in fitting, solving:
        monkeypatch.setattr(module, "default_max_steps", lambda variables: variables // 59)
    with pytest.warns(ConvergenceWarning):
        steps = SVR().fit(X[:59], y[:59]).steps_
    assert steps == fit_svr(RBF(), X[:59], y[:59], cache_size=59).steps == 2


class Matches(Kernel):
    def pair(self, a, b):
        return (a == b).sum()


@pytest.mark.slow
def test_a_kernel_of_integers_serves_a_long_fit():
    rows = np.random.default_rng(0).integers(4, size=(4500, 12))
    labels = rows[:, 0] > 1
    assert SVC(kernel=Matches()).fit(rows, labels).score(rows, labels) == 1


@pytest.mark.parametrize("model", [SVC(), SVR()], ids=["SVC", "SVR"])
def test_plain_arrays_are_checked_as_lists_are(model):
    """Arrays that need no conversion skip scikit-learn's `check_array`, and lists never do."""
    spoilt, infinite = np.where(X > 2, np.nan, X), np.where(y, np.inf, 0)
    for rows, targets in (spoilt, y), (X, infinite), (X, y[1:]), (X[:0], y[:0]), (X[:, 0], y):
        for form in np.asarray, np.ndarray.tolist:
            with pytest.raises(ValueError, match=r"NaN|infinity|inconsistent|0 sample|2D array"):
                clone(model).fit(form(rows), form(targets))
    fitted = clone(model).fit(pd.DataFrame(X, columns=[*"abc"]), y).fit(X[:, :2], y)
    assert fitted.n_features_in_ == 2 and not hasattr(fitted, "feature_names_in_")
    listed = clone(model).fit(X[:, :2].tolist(), y.tolist())
    assert_array_equal(values(fitted, X[:, :2]), values(listed, X[:, :2]))
    if is_classifier(model):
        with pytest.raises(ValueError, match="Unknown label type"):
            clone(model).fit(X, X[:, 0])
