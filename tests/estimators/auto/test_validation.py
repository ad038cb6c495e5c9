"""What the Auto estimators do with held-out rows: scores, probabilities, thresholds, intervals."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.model_selection import TimeSeriesSplit

from jaxsvm import AutoSVC, AutoSVR, compact
from jaxsvm.estimators.auto.columns import Columns, read
from jaxsvm.estimators.auto.training import Training
from jaxsvm.machines.calibration import Calibration


def rare_events(n, seed):
    random = np.random.default_rng(seed)
    rows = random.normal(size=(n, 5))
    chances = expit(1.5 * rows[:, 0] - rows[:, 1] - 2.5)
    return rows, random.random(n) < chances, chances


def noisy_prices(n, seed):
    random = np.random.default_rng(seed)
    rows = random.uniform(size=(n, 5))
    return rows, 3 * rows[:, 0] * random.gamma(4, 1 / 4, n)


(X, y, _), (NEW, NEW_Y, CHANCES) = rare_events(500, 0), rare_events(4000, 1)


@pytest.fixture(scope="module")
def classifier():
    return AutoSVC().fit(X, y)


@pytest.fixture(scope="module")
def regressor():
    return AutoSVR().fit(*noisy_prices(500, 0))


def test_probabilities_are_calibrated_and_the_score_is_that_of_the_held_out_ones(classifier):
    assert abs(classifier.predict_proba(NEW)[:, 1] - CHANCES).mean() < CHANCES.std() / 3
    held_out = classifier.validation_predictions_
    assert classifier.best_score_ == np.mean(held_out.argmax(1) == y)
    assert abs(classifier.best_score_ - classifier.score(NEW, NEW_Y)) < 0.03
    assert not hasattr(compact(classifier), "validation_predictions_")


def test_a_score_moves_the_threshold_and_not_the_probabilities(classifier):
    model = AutoSVC(scoring="balanced_accuracy").fit(X, y)
    chances = model.predict_proba(NEW)[:, 1]
    assert_array_equal(chances, classifier.predict_proba(NEW)[:, 1])
    assert model.threshold_ < 0.3 and classifier.threshold_ == 0.5
    scores = [metrics.balanced_accuracy_score(NEW_Y, m.predict(NEW)) for m in (model, classifier)]
    assert scores[0] > scores[1] + 0.05
    for threshold in model.threshold_, 0.8:
        model.threshold_ = threshold
        assert_array_equal(model.best_estimator_.predict(NEW), chances > threshold)
        assert_allclose(model.decision_function(NEW), logit(chances) - logit(threshold), atol=1e-9)
    with pytest.raises(ValueError, match="threshold_"):
        model.threshold_ = 1


def test_class_weights_move_the_probabilities(classifier):
    model = AutoSVC(class_weight="balanced").fit(X, y)
    assert model.predict(NEW).mean() > 2 * classifier.predict(NEW).mean()
    assert_array_equal(model.predict_proba(NEW).argmax(1), model.predict(NEW))


def test_a_bent_sigmoid_recovers_the_link_of_a_squared_loss():
    random = np.random.default_rng(0)
    chances = expit(random.normal(-1.5, 1.3, 20_000))
    codes = (random.random(20_000) > chances).astype(int)
    found, logs = Calibration.pooled(2 * chances[:, None] - 1, codes, np.ones(20_000))
    straight = Calibration.fitted(
        [(np.arange(20_000), 2 * chances[:, None] - 1)], codes, np.ones(20_000)
    )
    errors = [
        abs(np.exp(c.log_probabilities(2 * chances[:, None] - 1)[:, 0]) - chances).mean()
        for c in (found, straight)
    ]
    assert errors[0] < errors[1] / 2 and np.allclose(np.exp(logs).sum(1), 1)


def test_copies_count_as_weights():
    counts = np.where(y, 4, 1)
    copied = np.random.default_rng(0).permutation(np.repeat(np.arange(500), counts))
    first, second = AutoSVC().fit(X[copied], y[copied]), AutoSVC().fit(X, y, 3.0 * counts)
    assert_allclose(first.predict_proba(NEW), second.predict_proba(NEW), atol=2e-3)
    assert_allclose(
        first.validation_predictions_, second.validation_predictions_[copied], atol=1e-6
    )


@pytest.mark.parametrize(
    ("named", "moves"),
    [(True, 0.03), (False, [0.03] * 3 + [0.01] * 2), (False, [0.3, 0, 0.3, 0, 0])],
)
def test_snapshots_of_customers_do_not_flatter(named, moves):
    customers = np.repeat(np.arange(100), 5)
    rows = X[customers] + np.random.default_rng(0).normal(size=(500, 5)) * moves
    model = AutoSVC(scoring="neg_log_loss").fit(
        rows, y[customers], groups=customers if named else None
    )
    loss = metrics.log_loss(NEW_Y, model.predict_proba(NEW))
    assert loss < 0.42 and abs(model.best_score_ + loss) < 0.1


@pytest.mark.parametrize("cv", [None, 3, TimeSeriesSplit(3)])
def test_no_group_or_copy_crosses_a_fold(cv):
    random = np.random.default_rng(0)
    origins, groups = random.integers(80, size=120), np.arange(120) // 2
    table = read(columns := Columns(), X[origins], reset=True)
    data = Training.of(columns, table, noise := random.normal(size=120), np.ones(120), groups)
    folds = data.folds(cv, (X[origins], noise, None), False, random)
    assert len(folds) == (5 if cv is None else 3)
    for train, held_out in ([data.firsts[part] for part in fold] for fold in folds):
        assert not set(origins[train]) & set(origins[held_out])
        if isinstance(cv, TimeSeriesSplit):
            assert train.max() < held_out.min()
        else:
            assert not set(groups[train]) & set(groups[held_out])


def test_intervals_cover_and_follow_the_noise(regressor):
    rows, prices = noisy_prices(4000, 1)
    for coverage in 0.5, 0.9:
        low, high = regressor.predict_interval(rows, coverage).T
        assert abs(np.mean((low <= prices) & (prices <= high)) - coverage) < 0.04
    widths = high - low
    assert widths[rows[:, 0] > 0.7].mean() > 2 * widths[rows[:, 0] < 0.3].mean() and low.min() >= 0
    with pytest.raises(ValueError, match="500 held-out rows"):
        regressor.predict_interval(rows, 0.9999)


def test_a_trend_goes_on_a_little_and_no_price_is_negative(regressor):
    rows = np.c_[[-0.2, 1, 1.2, 1e9], np.full((4, 4), 0.5)]
    below, end, beyond, wild = regressor.predict(rows)
    assert below == 0 and end + 0.25 < beyond <= wild < 5


@pytest.mark.slow
def test_the_score_chooses_the_mean_or_the_median():
    random = np.random.default_rng(0)
    claims = (random.random(500) < 0.2) * random.exponential(100, 500)
    assert_allclose(AutoSVR().fit(X, claims).predict(NEW).mean(), claims.mean(), rtol=0.1)
    assert AutoSVR(scoring="neg_mean_absolute_error").fit(X, claims).predict(NEW).mean() < 8


@pytest.mark.slow
def test_rows_in_time_order_are_scored_on_later_ones():
    walk = np.random.default_rng(0).normal(size=400).cumsum()
    table = pd.DataFrame({"day": pd.date_range("2020", periods=400)})
    shuffled, ordered = (AutoSVR(cv=cv).fit(table, walk) for cv in (5, TimeSeriesSplit(4)))
    assert shuffled.best_score_ > 0.9 > ordered.best_score_ + 0.2
    assert_array_equal(np.isnan(ordered.validation_predictions_), np.arange(400) < 80)


@pytest.mark.slow
def test_own_scores_get_the_rows_and_several_classes_get_thresholds():
    def cost(model, rows, labels):
        return -np.mean(abs(rows[:, 2]) * (model.predict(rows) != labels))

    labels = np.where(y, 1 + (X[:, 3] > 1), 0)
    model = AutoSVC(scoring=cost).fit(X, labels)
    wrong = (model.validation_predictions_ / model.threshold_).argmax(1) != labels
    assert_allclose(model.best_score_, -np.mean(abs(X[:, 2]) * wrong))
    thresholds = AutoSVC(scoring="balanced_accuracy").fit(X, labels).threshold_
    assert thresholds[0] > thresholds[1] > thresholds[2]
    own_loss = AutoSVC(scoring=lambda f, y: (1 - f * y) ** 2).fit(X, y)
    assert -0.6 < own_loss.best_score_ < 0
