"""A search descends the loss that suits its scorer, whatever the labels are called."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.metrics import make_scorer

from jaxsvm import SVC, GradientSearchCV, OneClassSVM
from jaxsvm.estimators.search import scorers
from jaxsvm.tuning import losses

from reference import blobs

X, y = blobs(120)
RARE_FIRST = ((y == 1) | (np.arange(120) % 3 > 0)).astype(int)


def descended(model, scoring, labels):
    search = GradientSearchCV(model, scoring=scoring, cv=3, max_evaluations=3).fit(X, labels)
    return [(step["loss"], step["score"]) for step in search.history_]


def nearest(scoring, classes):
    return scorers.nearest(scorers.metric_of(scoring, classes), classes)


@pytest.mark.parametrize(
    "names", [(0.0, 1.0), (False, True), ("a (rare)", "b"), ("a, b", "c"), ("microbe", "virus")]
)
def test_the_positive_class_may_have_any_label(names):
    # The named score takes the label 1 as positive, and here that is the first class.
    expected = descended(SVC(), "f1", RARE_FIRST + 1)
    scorer = make_scorer(metrics.f1_score, pos_label=names[0] or 0, zero_division=0)
    assert_allclose(descended(SVC(), scorer, np.array(names)[RARE_FIRST]), expected)


def test_a_detectors_outliers_may_be_the_positive_class():
    labels, split = 2 * RARE_FIRST - 1, [(np.arange(60), np.arange(60, 120))]
    scorer = make_scorer(metrics.f1_score, pos_label=-1)
    search = GradientSearchCV(OneClassSVM(), scoring=scorer, cv=split, max_evaluations=1)
    f = OneClassSVM(**search.fit(X, labels).best_params_).fit(X[:60]).decision_function(X[60:])
    shares, outliers = 1 / (1 + np.exp(4 * f / f.std())), labels[60:] < 0
    soft_f1 = 2 * shares[outliers].sum() / (shares.sum() + outliers.sum())
    assert_allclose(search.history_[0]["loss"], 1 - soft_f1)


@pytest.mark.parametrize("k", [None, 2, 3, 12])
def test_a_scorer_object_is_treated_as_its_name_is(k):
    if k is None:
        names = ["r2", "explained_variance", "d2_absolute_error_score"]
        kinds = "mean_squared", "root_mean_squared", "mean_absolute", "median_absolute"
        names += [f"neg_{kind}_error" for kind in kinds]
    else:
        names = ["accuracy", "balanced_accuracy", "matthews_corrcoef", "neg_log_loss"]
        names += ["recall_macro", "f1_micro"]
        names += [f"{a}_{b}" for a in ("f1", "precision", "jaccard") for b in ("macro", "weighted")]
        two = ["f1", "precision", "recall", "jaccard", "roc_auc", "average_precision"]
        names += two if k == 2 else ["roc_auc_ovo"]
    classes = k and np.arange(k)
    for name in names:
        found, expected = nearest(metrics.get_scorer(name), classes), nearest(name, classes)
        assert found[1:] == expected[1:], name


@pytest.mark.parametrize(
    ("scorer", "surrogate", "positive"),
    [
        (make_scorer(metrics.fbeta_score, beta=3, pos_label="a"), losses.f1, 0),
        (make_scorer(metrics.recall_score, pos_label="b"), losses.f1, 1),
        (
            make_scorer(metrics.f1_score, labels=["a"], average="macro", pos_label=None),
            losses.f1,
            0,
        ),
        (make_scorer(metrics.cohen_kappa_score), losses.f1_macro, None),
        (make_scorer(metrics.balanced_accuracy_score, adjusted=True), losses.balanced_error, None),
        (make_scorer(lambda y, found: 1 / 0), losses.error, None),
        (
            make_scorer(
                metrics.average_precision_score, response_method="decision_function", pos_label="a"
            ),
            losses.average_precision,
            0,
        ),
    ],
)
def test_a_scorers_options_count(scorer, surrogate, positive):
    classes = np.array(["a", "b"])
    assert nearest(scorer, classes).surrogate is surrogate
    assert scorers.metric_of(scorer, classes).positive == positive


def test_a_functions_name_does_not_tell_its_positive_class():
    def f1_of_zeros(estimator, X, y):
        return metrics.f1_score(y, estimator.predict(X), pos_label=0)

    assert nearest(f1_of_zeros, np.arange(2)).surrogate is losses.f1_macro
