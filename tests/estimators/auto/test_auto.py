"""`AutoSVC` and `AutoSVR`: raw tables, and the kernel that they learn."""

import pickle
from copy import copy
from datetime import date

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxsvm import SVC, AutoSVC, AutoSVR, fit_svc, load, plot, save
from jaxsvm.runtime.settings import enable_x64
from jaxsvm.tuning import table as table_kernel

from reference import blobs, compilations


def households(n, seed):
    """Income on a log scale and the town tell the class. The other columns are noise."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "income": np.exp(random.normal(10, 2, n)),
            "town": random.choice(["01", "1", "Zoë", "nan"], n),
            "rooms": pd.Categorical(random.integers(1, 5, n)),
            "since": pd.Timestamp("2020") + pd.to_timedelta(random.integers(900, size=n), "D"),
            "pets": pd.array(random.integers(3, size=n), "Int64"),
            "debt": random.normal(size=n).clip(min=0) * 0.1,
            "id": [f"{seed}-{k}" for k in range(n)],
        }
    )
    signal = np.sin(np.log(table.income)) * np.where(table.town.isin(["01", "nan"]), 1, -1)
    table.loc[::9, ["pets", "debt", "rooms", "since"]] = None
    table.loc[3, "debt"] = 1e10
    return table, signal.to_numpy()


(TABLE, SIGNAL), (NEW, NEW_SIGNAL) = households(300, 0), households(1000, 1)
X, y = blobs()


@pytest.fixture(scope="module")
def model():
    return AutoSVC().fit(TABLE, np.where(SIGNAL > 0, "yes", "no"))


def test_a_raw_table_is_learned_and_its_columns_are_ranked(model):
    assert model.score(NEW, np.where(NEW_SIGNAL > 0, "yes", "no")) > 0.9
    assert model.feature_relevances_[:2].sum() > 0.9
    assert_allclose(model.feature_relevances_.sum(), 1)
    names = [label.get_text() for label in plot.relevances(model).get_yticklabels()]
    assert set(names[:2]) == {"income", "town"} and sorted(names) == sorted(TABLE)
    history = pd.DataFrame(model.history_)
    stages, ax = [*history.stage.unique()], plot.convergence(model)
    assert stages == ["one gamma", "columns", "scales", "map", "all rows", "validation"]
    assert len(ax.lines[0].get_xdata()) == history.power.count()
    assert [text.get_text() for text in ax.child_axes[0].get_xticklabels()] == stages[:-1]
    kinds = "numbers", "categories", "categories", "dates", "numbers", "numbers", "dropped"
    assert model.columns_["read as"].to_dict() == dict(zip(TABLE, kinds, strict=True))


@pytest.mark.slow
def test_without_the_learning_it_is_clearly_worse(monkeypatch):
    learned = AutoSVR().fit(TABLE, 1e6 * SIGNAL).score(NEW, 1e6 * NEW_SIGNAL)
    monkeypatch.setattr(table_kernel, "STEPS", 0)
    assert learned > 0.9 > AutoSVR().fit(TABLE, SIGNAL).score(NEW, NEW_SIGNAL) + 0.3


def test_it_ends_as_an_exact_svm_whose_kernel_the_functions_take(model):
    columns, last = model.best_estimator_
    A, B = columns.transform(TABLE), columns.transform(NEW)
    assert type(last) is SVC and last.kernel_ is model.kernel_
    assert len(columns.get_feature_names_out()) == A.shape[1]
    values = copy(last).set_params(probability=False).decision_function(B)
    with enable_x64(True):
        gram, across = (np.asarray(model.kernel_(rows, A)) for rows in (A, B))
        machine = fit_svc(model.kernel_, A, SIGNAL > 0, C=last.C, loss=last.loss)
        assert_allclose(machine.decision_function(B), values, atol=0.02)
    assert_allclose(
        across[:, last.support_] @ last.dual_coef_[0] + last.intercept_, values, atol=1e-6
    )
    # At the optimum of a squared loss, each coefficient is 2C times its row's error.
    errors = np.sign(SIGNAL) - gram[:, last.support_] @ last.dual_coef_[0] - last.intercept_
    assert_allclose(last.dual_coef_[0] / (2 * last.C), errors[last.support_], atol=2e-3)


@pytest.mark.slow
def test_a_map_is_learned_where_the_target_lies_across_the_columns():
    rows = np.random.default_rng(0).normal(size=(1400, 6))
    targets = np.sin(rows.sum(1))
    found = AutoSVR().fit(rows[:400], targets[:400])
    assert (
        found.kernel_.left.right.kernel.projection is not None
        and found.score(rows[400:], targets[400:]) > 0.9
    )


@pytest.mark.slow
def test_labels_of_noise_mostly_leave_one_gamma():
    def is_plain(seed):
        random = np.random.default_rng(seed)
        found = AutoSVC().fit(random.normal(size=(100, 8)), random.random(100) < 0.5)
        return np.ptp(np.log(found.kernel_.right.gamma)) < 0.1

    assert sum(map(is_plain, range(10))) >= 7


@pytest.mark.slow
def test_noise_does_not_narrow_the_terms_until_they_are_only_a_ridge():
    random = np.random.default_rng(0)
    rows = random.normal(size=(500, 12))
    found = AutoSVC().fit(rows, rows[:, 0] + 2 * random.normal(size=500) > 0)
    features = found.best_estimator_[0].transform(rows)
    assert np.mean(found.kernel_.left(features[:50], features[50:])) > 0.01


def test_other_forms_of_the_table_predict_the_same(model):
    expected = model.decision_function(NEW)
    narrow = NEW.astype({"income": "float32", "debt": "float32", "pets": "float32"})
    loose = NEW.astype(object).assign(since=[d if pd.isna(d) else d.date() for d in NEW.since])
    assert isinstance(loose.since[1], date)
    for table in narrow, loose, NEW.astype({"rooms": "float32", "town": "category"}):
        assert_allclose(model.decision_function(table), expected, atol=1e-4)


@pytest.mark.slow
def test_lists_integers_and_sparse_rows_give_the_same_model():
    rows = np.round(3 * X).astype(int)
    expected = AutoSVC().fit(rows.astype(float), y).decision_function(rows)
    for form in rows, rows.tolist(), sparse.csr_array(rows):
        assert_array_equal(AutoSVC().fit(form, y.tolist()).decision_function(form), expected)


def test_text_stays_text_and_unknown_values_are_harmless(model):
    names = model.best_estimator_[0].get_feature_names_out().tolist()
    assert {"town=01", "town=1", "town=nan", "rooms=1", "rooms (missing)"} <= set(names)
    assert not any(name.startswith("id") for name in names)
    strange = NEW[:3].assign(town=[None, "Oz", ""], income=[np.nan, -1e300, 1e300])
    assert np.isfinite(model.decision_function(strange)).all()


@pytest.mark.parametrize(
    ("options", "table", "labels", "message"),
    [
        ({}, TABLE.assign(debt=np.inf), SIGNAL > 0, "'debt' holds infinity"),
        ({}, TABLE, SIGNAL[1:] > 0, "inconsistent numbers"),
        ({}, TABLE, SIGNAL > 2, "1 class"),
        ({}, TABLE, (1e5 * SIGNAL).astype(int), "use AutoSVR"),
        (dict(cv=1), TABLE, SIGNAL > 0, "cv"),
        ({}, TABLE[:0], [], "0 sample"),
        (dict(scoring="acuracy"), TABLE, SIGNAL > 0, "acuracy"),
        (dict(max_time=-1), TABLE, SIGNAL > 0, "max_time"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_whole(model, options, table, labels, message):
    other = pickle.loads(pickle.dumps(model)).set_params(**options)
    with pytest.raises(ValueError, match=message):
        other.fit(table, labels)
    assert_array_equal(other.decision_function(NEW), model.decision_function(NEW))


def test_text_in_a_column_of_numbers_is_named(model):
    with pytest.raises(ValueError, match="'income' held numbers"):
        model.predict(NEW.assign(income="high"))


def test_it_is_saved_whole(model, tmp_path):
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_array_equal(loaded.decision_function(NEW), model.decision_function(NEW))
    assert_array_equal(loaded.feature_names_in_, TABLE.columns)
    assert len(loaded.history_) == len(model.history_)


@pytest.mark.slow
def test_hundreds_of_tiny_classes_are_fitted_however_short_the_time():
    random, labels = np.random.default_rng(0), np.repeat(np.arange(150), 4)
    rows, new = random.normal(size=(150, 10))[labels] + 0.2 * random.normal(size=(2, 600, 10))
    assert AutoSVC(max_time=1e-9).fit(rows, labels).score(new[::4], labels[::4]) > 0.9


def test_max_time_progress_and_no_compiling(capsys):
    with compilations() as compiled:
        hurried = AutoSVC(max_time=1e-9, verbose=1).fit(X, y)
    assert len(hurried.history_) == 1 and hurried.score(X, y) > 0.7 and not compiled
    assert "Learning the kernel" in capsys.readouterr().err


def test_contributions_add_up_and_are_drawn(model):
    parts = model.explain(NEW[:20])
    assert_allclose(parts.sum(1) + model.baseline_, model.decision_function(NEW[:20]), atol=1e-9)
    assert_allclose(model.explain(NEW[7:8]), parts[7:8], atol=1e-6)
    assert not parts[:, -1].any() and abs(parts[:, :2]).sum() > 0.8 * abs(parts).sum()
    ax = plot.explanation(model, NEW, row=7, top=2)
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert f"town = {NEW.town[7]}" in names and names[2] == "5 others"
    assert_allclose(sum(bar.get_width() for bar in ax.patches), parts[7].sum(), atol=1e-6)


def test_an_additive_target_is_explained_by_its_terms():
    rows = np.random.default_rng(0).normal(size=(300, 3))
    terms = np.c_[2 * rows[:, 0], abs(rows[:, 1]), 0 * rows[:, 2]]
    found = AutoSVR().fit(rows, terms.sum(1))
    assert abs(found.explain(rows[:50]) - (terms - terms.mean(0))[:50]).mean() < 0.05
    assert_allclose(found.feature_relevances_, terms.var(0) / terms.var(0).sum(), atol=0.04)


def test_several_classes_are_explained_each():
    found = AutoSVC().fit(X, np.digitize(X[:, 0], [-0.5, 0.5]))
    assert_allclose(
        found.explain(X[:4]).sum(1) + found.baseline_, found.decision_function(X[:4]), atol=1e-9
    )
    assert plot.explanation(found, X, of=2).get_title().startswith("Decision value for 2")


@pytest.mark.slow
def test_the_hour_and_the_weekday_of_a_timestamp_count():
    hours = np.random.default_rng(0).integers(20_000, size=1000)
    moments = pd.Timestamp("2020") + pd.to_timedelta(hours, "h")
    traffic = np.sin(moments.hour / 2) * (moments.day_of_week < 5)
    table = pd.DataFrame({"when": moments.astype(str)})
    assert AutoSVR().fit(table[:500], traffic[:500]).score(table[500:], traffic[500:]) > 0.95


@pytest.mark.slow
@parametrize_with_checks([AutoSVC(), AutoSVR()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_a_wild_target_does_not_set_the_scale():
    rows = np.random.default_rng(0).normal(size=(700, 8))
    targets = np.sin(2 * rows[:, 0]) + rows[:, 1]
    model = AutoSVR().fit(rows[:200], np.r_[1e4, targets[1:200]])
    assert model.score(rows[200:], targets[200:]) > 0.9


def test_scikit_learns_pandas_output_changes_nothing():
    table = pd.DataFrame({"size": X[:, 0], "colour": np.array(["red", "blue"])[y]})
    expected = AutoSVC().fit(table, pd.Series(y > 0, dtype=object)).decision_function(table)
    with config_context(transform_output="pandas"):
        model = AutoSVC().fit(table, y)
        assert_array_equal(model.decision_function(table), expected)
        assert_array_equal(model.best_estimator_.decision_function(table), expected)


def test_rare_classes_suit_a_score_that_needs_them_all():
    model = AutoSVC(scoring="neg_log_loss", probability=True, class_weight={3: 2})
    assert model.fit(X[:30], np.r_[2, 2, 2, 3, y[4:30]]).predict_proba(X).shape == (60, 4)
