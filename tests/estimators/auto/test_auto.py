"""`AutoSVC` and `AutoSVR`: raw tables, and the kernel that they learn."""

import pickle
from datetime import date

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context, svm
from sklearn.metrics import recall_score
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxsvm import SVC, AutoSVC, AutoSVR, fit_svc, kernels, load, plot, save
from jaxsvm.estimators.auto.columns import Columns
from jaxsvm.tuning import learner
from jaxsvm.tuning.learner import Examples, left_out
from jaxsvm.tuning.table import TableKernels

from reference import blobs, compilations, differences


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
    assert [*history.stage.unique()] == ["one gamma", "scales", "map", "all rows", "validation"]
    assert len(plot.convergence(model).lines[0].get_xdata()) == history.power.count()


@pytest.mark.slow
def test_without_the_learning_it_is_clearly_worse(monkeypatch):
    learned = AutoSVR().fit(TABLE, 1e6 * SIGNAL).score(NEW, 1e6 * NEW_SIGNAL)
    monkeypatch.setattr(learner, "STEPS", 0)
    assert learned > 0.9 > AutoSVR().fit(TABLE, SIGNAL).score(NEW, NEW_SIGNAL) + 0.3


def test_it_ends_as_an_exact_svm_whose_kernel_the_functions_take(model):
    columns, last = model.best_estimator_
    A, B = columns.transform(TABLE), columns.transform(NEW)
    assert type(last) is SVC and last.kernel_ is model.kernel_
    assert len(columns.get_feature_names_out()) == A.shape[1]
    with jax.enable_x64(True):
        gram, across = (np.asarray(model.kernel_(rows, A)) for rows in (A, B))
        machine = fit_svc(model.kernel_, A, SIGNAL > 0, C=last.C)
        assert_allclose(machine.decision_function(B), model.decision_function(NEW), atol=0.02)
    peer = svm.SVC(kernel="precomputed", C=last.C).fit(gram, SIGNAL > 0)
    assert_allclose(peer.decision_function(across), model.decision_function(NEW), atol=0.02)


@pytest.mark.slow
def test_a_map_is_learned_where_the_target_lies_across_the_columns():
    rows = np.random.default_rng(0).normal(size=(1400, 6))
    targets = np.sin(rows.sum(1))
    found = AutoSVR().fit(rows[:400], targets[:400])
    assert found.kernel_.projection is not None and found.score(rows[400:], targets[400:]) > 0.9


@pytest.mark.slow
def test_labels_of_noise_mostly_leave_one_gamma():
    def is_plain(seed):
        random = np.random.default_rng(seed)
        kernel = AutoSVC().fit(random.normal(size=(100, 8)), random.random(100) < 0.5).kernel_
        return kernel.projection is None and np.ptp(np.log(kernel.gamma)) < 0.1

    assert sum(map(is_plain, range(10))) >= 7


def test_other_forms_of_the_table_predict_the_same(model):
    expected = model.decision_function(NEW)
    narrow = NEW.astype({"income": "float32", "debt": "float32", "pets": "float32"})
    loose = NEW.astype(object).assign(since=[d if pd.isna(d) else d.date() for d in NEW.since])
    assert isinstance(loose.since[1], date)
    for table in narrow, loose, NEW.astype({"rooms": "float32", "town": "category"}):
        assert_allclose(model.decision_function(table), expected, atol=1e-4)


def test_ties_and_rounding_errors_do_not_make_the_features_jump():
    random = np.random.default_rng(0)
    tenths = random.integers(30, size=(500, 3)) * [1, 0, 1] // [1, 1, 10]
    rows = np.where(random.random((500, 3)) < 0.5, (tenths + 3) / 10, tenths * 0.1 + 0.1 + 0.2)
    columns = Columns().fit(rows)
    assert 1 not in columns.columns_
    assert_allclose(columns.transform(np.float32(rows)), columns.transform(rows), atol=1e-5)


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
def test_a_score_and_class_weights_move_the_threshold():
    rare = np.arange(400) < 30
    rows = np.random.default_rng(0).normal(size=(400, 2)) + rare[:, None]
    models = AutoSVC(), AutoSVC(scoring="balanced_accuracy")
    models += (AutoSVC(class_weight="balanced", probability=True),)
    plain, *others = (recall_score(rare, m.fit(rows, rare).predict(rows)) for m in models)
    assert min(others) > plain + 0.3
    assert_array_equal(models[2].predict_proba(rows).argmax(1), models[2].predict(rows))


def test_max_time_progress_and_no_compiling(capsys):
    with compilations() as compiled:
        hurried = AutoSVC(max_time=1e-9, verbose=1).fit(X, y)
    assert len(hurried.history_) == 1 and hurried.score(X, y) > 0.7 and not compiled
    assert "Learning the kernel" in capsys.readouterr().err


@pytest.mark.slow
def test_the_learning_looks_at_no_more_rows_of_a_longer_table(monkeypatch):
    sizes = []

    def spied(kernel, ridge, examples):
        sizes.append(len(examples.rows))
        return left_out(kernel, ridge, examples)

    monkeypatch.setattr(learner, "left_out", spied)
    monkeypatch.setattr(learner, "SAMPLE", 20)
    AutoSVC().fit(*blobs(500))
    assert max(sizes) == 40 and len(sizes) < 250


def test_left_out_errors_are_those_of_separate_fits():
    weights, kernel = 1.0 + np.arange(60) % 3, kernels.RBF(0.5)
    examples = Examples.of(X, X[:, 0] ** 2, weights, labelled=False)
    gram, targets = np.exp(-0.5 * ((X[:, None] - X) ** 2).sum(2)), examples.targets[:, 0]

    def error(k):
        rest = np.arange(60) != k
        matrix = np.pad(
            gram[rest][:, rest] + np.diag(0.2 / weights[rest]), (0, 1), constant_values=1
        )
        matrix[-1, -1] = 0
        return (
            np.r_[gram[k, rest], 1] @ np.linalg.solve(matrix, np.r_[targets[rest], 0]) - targets[k]
        )

    assert_allclose(left_out(kernel, 0.1, examples).errors, np.square([*map(error, range(60))]))


@pytest.mark.parametrize("width", [3, 1])
@pytest.mark.parametrize("labelled", [False, True])
def test_the_learners_gradient_matches_differences(labelled, width):
    random, rows = np.random.default_rng(0), X[:, :width]
    family = TableKernels(rows, np.arange(width), np.zeros(width, int))
    examples = Examples.of(rows, np.arange(60) % 3 * y, 1 + X[:, 1] ** 2, labelled)
    objective = learner.Learner(family, examples, 1, random, np.inf)._objective
    point = family.start(0) + 0.1 * random.normal(size=len(family.start(0)))
    expected = differences(lambda at: objective(at)[0], point)
    assert_allclose(objective(point)[1](), expected, rtol=1e-4, atol=1e-9)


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


def test_every_kind_of_time_is_a_number_and_numerals_get_a_warning():
    days = pd.to_timedelta(np.arange(40), "D")
    moments = pd.Timestamp("2020") + days
    table = pd.DataFrame(
        {
            "durations": pd.Series(days.to_pytimedelta(), dtype=object),
            "periods": moments.to_period("D"),
            "zoned": moments.tz_localize("Etc/GMT+5"),
            "clock": (pd.Timestamp("2020") + days / 100).time,
        }
    )
    columns = Columns().fit(table)
    found = columns.transform(table)[:, columns.kinds_ == "value"]
    assert_allclose(found, scale(np.c_[(np.arange(40.0),) * 4]))


@pytest.mark.parametrize("marks", [",.", ".,"])
def test_numbers_that_are_written_as_text_are_numbers(marks):
    amounts = np.r_[np.random.default_rng(0).uniform(-50, 3000, 40).round(2), np.nan, np.nan]
    texts = [f"{amount:,}".translate(str.maketrans(",.", marks)) for amount in amounts[:40]]
    table, expected = pd.DataFrame({"a": [*texts, "?", " "]}), pd.DataFrame({"a": amounts})
    columns = Columns().fit(table)
    assert_array_equal(columns.transform(table), Columns().fit_transform(expected))
    assert_array_equal(columns.transform(table), columns.transform(expected))
    # Numerals that repeat may be codes, and stay categories.
    assert set(Columns().fit(pd.DataFrame({"a": texts[:9] * 4})).kinds_) == {"category"}


def test_scikit_learns_pandas_output_changes_nothing():
    table = pd.DataFrame({"size": X[:, 0], "colour": np.array(["red", "blue"])[y]})
    expected = AutoSVC().fit(table, y).decision_function(table)
    with config_context(transform_output="pandas"):
        model = AutoSVC().fit(table, y)
        assert_array_equal(model.decision_function(table), expected)
        assert_array_equal(model.best_estimator_.decision_function(table), expected)


def test_rare_classes_suit_a_score_that_needs_them_all():
    model = AutoSVC(scoring="neg_log_loss", probability=True, class_weight={3: 2})
    assert model.fit(X[:30], np.r_[2, 2, 2, 3, y[4:30]]).predict_proba(X).shape == (60, 4)
