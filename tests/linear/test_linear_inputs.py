"""What the two exact and the two stochastic estimators all do with unusual and bad input."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxsvm import LinearSVC, LinearSVR, PrimalSVC, PrimalSVR

from reference import blobs, untidy

X, y = blobs()
CLASSIFIERS, REGRESSORS = [LinearSVC(), PrimalSVC()], [LinearSVR(), PrimalSVR()]
KERNELS = [PrimalSVC(kernel="rbf"), PrimalSVR(kernel="rbf")]


def each(*groups):
    return pytest.mark.parametrize("model", [model for group in groups for model in group], ids=str)


def scores(model, rows, targets, weights=None):
    model = clone(model).fit(rows, targets, weights)
    return model.decision_function(rows) if is_classifier(model) else model.predict(rows)


def excuses(model):
    if isinstance(model, PrimalSVC | PrimalSVR):
        reason = "a weighted row and its copies fall into different random batches"
        return {
            f"check_sample_weight_equivalence_on_{form}_data": reason
            for form in ("dense", "sparse")
        }
    return {}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@parametrize_with_checks(
    [LinearSVC(tol=1e-12), LinearSVR(tol=1e-12), PrimalSVC(), PrimalSVR()],
    expected_failed_checks=excuses,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@each(CLASSIFIERS, REGRESSORS, KERNELS)
def test_far_from_the_origin(model):
    model = clone(model).set_params(**{"gamma": 0.3} if hasattr(model, "gamma") else {})
    expected = scores(model, X, y)
    assert_allclose(scores(model, X + 1e8, y), expected, atol=0.01)
    assert_allclose(scores(model, (X + 1e4).astype("f4"), y), expected, atol=0.05)


@each(REGRESSORS)
def test_the_intercept_is_not_penalised(model):
    assert clone(model).fit(X, X[:, 0] + 1000).intercept_[0] == pytest.approx(1000, abs=0.1)


@each(CLASSIFIERS, REGRESSORS, KERNELS)
def test_a_weight_of_zero_deletes_the_row(model):
    deleted = clone(model).fit(X[20:], y[20:])
    weighted = clone(model).fit(X, y, np.arange(60) >= 20)
    assert_allclose(weighted.intercept_, deleted.intercept_, atol=1e-9)
    assert_allclose(weighted.predict(X), deleted.predict(X), atol=1e-9)


@each(CLASSIFIERS)
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_class_with_no_weight_keeps_its_column_and_is_never_predicted(model, class_weight):
    classes = np.arange(60) % 3
    rows, kept = X + 4 * classes[:, None], classes != 0
    model = clone(model).set_params(class_weight=class_weight)
    expected = model.fit(rows[kept], classes[kept]).predict(rows)
    assert_array_equal(model.fit(rows, classes, kept).predict(rows), expected)
    values = model.decision_function(rows)
    assert_allclose(values[:, 0], values[:, 1:].mean(1) - 1, atol=1e-5)


@each(CLASSIFIERS)
def test_label_types(model):
    positive = scores(model, X, y) > 0
    for labels in np.array(["a", "é"])[y], y > 0, y * 2.0 + 3, y + 2**40, pd.Categorical(y + 7):
        predicted = clone(model).fit(X, labels).predict(X)
        assert_array_equal(predicted, np.unique(labels)[positive * 1], strict=True)


@pytest.mark.slow_after_first
@each(CLASSIFIERS, REGRESSORS, KERNELS[:1])
@pytest.mark.parametrize("density", [1, 0.2])
def test_other_forms_of_X_give_the_same_result(model, density):
    rows = (4 * X).round() * (np.random.default_rng(0).random(X.shape) < density)
    forms = np.ndarray.tolist, pd.DataFrame, np.int8, untidy, sparse.csc_matrix, sparse.coo_array
    expected = scores(model, rows, y)
    for form in forms:
        assert_allclose(scores(model, form(rows), y), expected, atol=1e-9)


@pytest.mark.slow
@each([LinearSVC(loss="hinge"), LinearSVR(), PrimalSVC(tol=None, max_iter=20)])
def test_wide_sparse_rows_are_never_made_dense(model):
    rows = sparse.eye(10_000, 1_000_000, format="csr")
    tracemalloc.start()
    model = clone(model).fit(rows[:60], 2 * y - 1)
    predicted, (_, peak) = model.predict(rows), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_allclose(predicted[:60], 2 * y - 1, atol=0.02)
    assert peak < 60 * 1_000_000 * 8 / 2


@each(CLASSIFIERS, REGRESSORS)
def test_columns_must_keep_their_order(model):
    frame = pd.DataFrame(X, columns=list("abc"))
    model = clone(model).fit(frame, y)
    for name in {"predict", "decision_function", "score", "partial_fit"} & set(dir(model)):
        if hasattr(model, name):
            with pytest.raises(ValueError, match="same order"):
                getattr(model, name)(frame[list("cab")], *[y] * (name in ("score", "partial_fit")))


@each(CLASSIFIERS, REGRESSORS)
def test_a_failed_fit_names_its_cause_and_keeps_the_earlier_model(model):
    model = clone(model).fit(X, y)
    before, settings = model.coef_.copy(), model.get_params()
    cases = [
        ({}, dict(sample_weight=-np.ones(60)), "negative weight"),
        ({}, dict(sample_weight=np.zeros(60)), "weight is zero"),
        ({}, dict(X=1e200 * X[:, :2]), "overflow"),
        *((dict(C=C), {}, "C == ") for C in (0, np.nan, np.inf)),
        (dict(loss="log"), {}, "loss must be one of"),
        (dict(tol=-1), {}, "tol"),
    ]
    if is_classifier(model):
        cases += [({}, dict(sample_weight=y), "1 class"), ({}, dict(y=y + 0.5), "continuous")]
    else:
        cases += [(dict(epsilon=-1), {}, "epsilon"), ({}, dict(y=np.where(y, np.nan, 0)), "NaN")]
    for options, data, cause in cases:
        with pytest.raises(ValueError, match=cause):
            model.set_params(**settings | options).fit(**dict(X=X, y=y) | data)
        assert_array_equal(model.coef_, before)
        assert model.n_features_in_ == 3


@each(CLASSIFIERS)
def test_verbose_shows_progress(model, capsys):
    clone(model).fit(X, y)
    assert not capsys.readouterr().err
    clone(model).set_params(verbose=1).fit(X, y)
    assert "gap=" in (shown := capsys.readouterr().err) or "objective=" in shown
