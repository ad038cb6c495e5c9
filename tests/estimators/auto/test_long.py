"""The Auto estimators on long tables, and with little time."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsvm import SVR, AutoSVC, AutoSVR, LocalSVC, LocalSVR, load, save, to_onnx
from jaxsvm.estimators.auto import base, columns, fitting, validation
from jaxsvm.tuning import table

RANDOM = np.random.default_rng(0)
ALL = pd.DataFrame(RANDOM.normal(size=(1600, 3)), columns=[*"abc"])
SIGNAL = (np.sin(2 * ALL.a) + ALL.b).to_numpy()
NOISY = SIGNAL + 0.2 * RANDOM.normal(size=1600)
X, y, NEW = ALL[:800], NOISY[:800], ALL[800:]


@pytest.fixture(autouse=True)
def short_is_long(monkeypatch):
    in_cells = fitting.in_cells
    for module in base, validation:
        monkeypatch.setattr(module, "in_cells", lambda svm, **_: in_cells(svm, cell_size=200))
    monkeypatch.setattr(base, "_LONG", 799)
    monkeypatch.setattr(columns, "_CHUNK", 9000)
    monkeypatch.setattr(table, "STEPS", 0)


def test_more_features_than_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(columns, "_MOST", 10_000)
    with pytest.raises(ValueError, match=r"800 rows of \d+ features are past the limit of 10,000"):
        AutoSVR().fit(X, y)


def test_a_long_regression_gets_cells_and_keeps_its_features(tmp_path):
    model = AutoSVR().fit(X, y)
    step, svm = model.best_estimator_
    assert type(svm) is LocalSVR and svm.n_cells_ == 8 and model.n_samples_used_ == 800
    assert_allclose(svm.support_vectors_, step.transform(X)[svm.support_], atol=1e-6)
    assert abs(model.best_score_ - model.score(NEW, NOISY[800:])) < 0.02 < model.best_score_ - 0.9
    low, high = model.predict_interval(NEW).T
    assert 0.86 < np.mean((low < NOISY[800:]) & (NOISY[800:] < high)) < 0.95
    parts = model.explain(NEW[:5])
    assert_allclose(model.baseline_ + parts.sum(1), model.predict(NEW[:5]), atol=1e-6)
    assert model.feature_relevances_[2] < 0.02
    save(model, tmp_path / "model.npz")
    assert_array_equal(load(tmp_path / "model.npz").predict(NEW), model.predict(NEW))
    with pytest.raises(ValueError, match="exact=True"):
        to_onnx(model)


def test_a_long_classification_keeps_its_probabilities_and_its_classes_without_weight():
    labels, truth = np.digitize(y, [-0.5, 0.5]) + 1, np.digitize(SIGNAL[800:], [-0.5, 0.5]) + 1
    model = AutoSVC(class_weight={0: 0}).fit(ALL[:801], np.r_[labels, 0])
    assert type(model.best_estimator_[-1]) is LocalSVC and model.score(NEW, truth) > 0.9
    chances = model.predict_proba(NEW)
    assert chances.shape == (800, 4) and not chances[:, 0].any()
    assert_array_equal(chances.argmax(1), model.predict(NEW))


@pytest.mark.parametrize(("n", "exact"), [(799, False), (800, True)])
def test_a_shorter_table_or_exact_forbids_cells(n, exact):
    model = AutoSVR(exact=exact, cv=[]).fit(X[:n], y[:n])
    assert type(model.best_estimator_[-1]) is SVR and to_onnx(model).graph.node


def test_rows_that_there_is_no_time_to_read_are_left_out(monkeypatch):
    monkeypatch.setattr(base, "_LEAST_READ", 300)
    model = AutoSVC(max_time=1e-9).fit(X, np.r_[2, y[1:] > 0])
    assert model.n_samples_used_ == 300 and 0 in model.best_estimator_[-1].support_
    assert model.score(NEW, SIGNAL[800:] > 0) > 0.85


@pytest.mark.parametrize(
    ("seconds", "used"), [(1500, [100]), (10_000, [100, 205]), (1e6, [100, 800])]
)
def test_an_exact_fit_grows_as_far_as_its_time_allows(monkeypatch, seconds, used):
    """On this clock a fit of 100 rows takes 1,000 s, and the time grows as the power 2.5."""
    sizes, svm = [], SVR()
    clock = SimpleNamespace(monotonic=lambda: sum(1000 * (n / 100) ** 2.5 for n in sizes))
    monkeypatch.setattr(fitting, "time", clock)
    monkeypatch.setattr(fitting, "_PILOT", 100)
    monkeypatch.setattr(fitting, "_fit_exactly", lambda *given: sizes.append(len(given[3])))
    monkeypatch.setattr(SVR, "converged_", True, raising=False)
    _, rows = fitting.fit_in_time(svm, None, y, np.arange(800), seconds)
    assert sizes == used and len(rows) == used[-1] and clock.monotonic() < seconds
