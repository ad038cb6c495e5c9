"""The pure functions of `jaxsvm.tuning`, and the stand-ins for the scores."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics, svm
from sklearn.datasets import make_moons
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold

from jaxsvm import (
    Formulation,
    fit_multiclass,
    fit_one_class,
    fit_quantile,
    fit_svc,
    fit_svr,
    tuning,
)
from jaxsvm.kernels import RBF
from jaxsvm.runtime.settings import enable_x64
from jaxsvm.tuning import losses

from reference import blobs, differences, signs

X, y = blobs()
SPLITS = list(KFold(7, shuffle=True, random_state=0).split(X))


def test_cv_loss_is_that_of_separate_fits_and_has_their_gradient(x64):
    target, weights = np.sin(X[:, 0]), 1.0 + np.arange(60) % 3

    def ours(values):
        fit = partial(fit_svr, RBF(values[0]), C=values[1], tol=1e-10)
        return tuning.cv_loss(fit, X, target, cv=SPLITS, sample_weight=weights)

    def theirs(train, test):
        model = svm.SVR(gamma=0.5, C=0.3, tol=1e-10).fit(X[train], target[train], weights[train])
        return np.average((model.predict(X[test]) - target[test]) ** 2, weights=weights[test])

    point, both = np.array([0.5, 0.3]), jax.jit(jax.value_and_grad(ours))
    value, gradient = both(point)
    assert_allclose(value, np.mean([theirs(*split) for split in SPLITS]), rtol=1e-5)
    assert_allclose(gradient, differences(lambda at: both(at)[0], point), rtol=1e-4)


class WeightedMean:
    """A model that costs nothing to compile: the mean of the training targets."""

    def __init__(self, X, y, sample_weight):
        self.mean = jnp.average(y, weights=sample_weight)

    def decision_function(self, X):
        return self.mean + X[:, 0]


def loss_of_means(rows, target, **options):
    return tuning.cv_loss(WeightedMean, rows, target, loss=lambda f, y: (f - y) ** 2, **options)


@pytest.mark.parametrize(
    ("cv", "groups"), [(StratifiedKFold(7), None), (GroupKFold(4), np.arange(60) // 7)]
)
def test_cv_loss_takes_a_splitter_under_jit(cv, groups):
    splits = cv.split(X, y, groups)
    theirs = np.mean([np.mean((y[a].mean() + X[b, 0] - y[b]) ** 2) for a, b in splits])
    ours = partial(loss_of_means, cv=cv, groups=groups)
    # Only a stratified splitter needs to know y.
    found = jax.jit(partial(ours, target=y))(X) if groups is None else jax.jit(ours)(X, y)
    assert_allclose(found, theirs, rtol=1e-5)


@pytest.mark.parametrize("cv", [7, SPLITS], ids=["number", "pairs"])
def test_a_loss_of_one_number_sees_only_the_held_out_rows(cv):
    def of_all(rows, **options):
        return tuning.cv_loss(
            WeightedMean, rows, y, loss=lambda f, y: ((f - y) ** 2).mean(), cv=cv, **options
        )

    expected = jax.value_and_grad(partial(loss_of_means, target=y, cv=cv))(X)
    jax.tree.map(
        partial(assert_allclose, rtol=1e-5), jax.jit(jax.value_and_grad(of_all))(X), expected
    )
    with pytest.raises(ValueError, match="one number for all rows"):
        of_all(X, sample_weight=1 + y)


@pytest.mark.slow
def test_a_fold_that_float32_cannot_finish_names_x64():
    rows, labels = make_moons(120, noise=0.3, random_state=0)

    def loss(C):
        return tuning.cv_loss(partial(fit_svc, RBF(1.0), C=C), rows, labels, cv=splits)

    def theirs(train, test):
        model = svm.SVC(C=1000, gamma=1, tol=1e-8).fit(rows[train], labels[train])
        margins = signs(labels[test]) * model.decision_function(rows[test])
        return np.logaddexp(0, 4 * (1 - margins)).mean() / 4

    splits = list(KFold(5).split(rows))
    for call in loss, jax.grad(loss):
        with pytest.raises(FloatingPointError, match="jax_enable_x64"):
            call(1000.0)
    with enable_x64(True):
        assert_allclose(loss(1000.0), np.mean([theirs(*split) for split in splits]), rtol=1e-2)


@pytest.mark.slow
def test_cv_loss_takes_a_formulations_own_loss(x64):
    class Ridge(Formulation):
        def dual(self, X, y, weights):
            box = dict(lower=-np.inf, upper=np.inf, sample_weight=weights)
            return dict(linear=y, diagonal=0.1, **box)

        def loss(self, f, y, multipliers):
            return abs(f - y) + multipliers[0] ** 2

    def theirs(train, test):
        gram, ones = np.asarray(RBF(0.5)(X, X[train])), np.ones((len(train), 1))
        system = np.block([[gram[train] + 0.1 * np.eye(len(train)), ones], [ones.T, 0]])
        *beta, b = np.linalg.solve(system, np.r_[X[train, 0], 0])
        return abs(gram[test] @ beta + b - X[test, 0]).mean() + b**2

    found = tuning.cv_loss(partial(Ridge().fit, RBF(0.5), tol=1e-9), X, X[:, 0], cv=SPLITS)
    assert_allclose(found, np.mean([theirs(*split) for split in SPLITS]), rtol=1e-6)


def test_cv_loss_says_what_a_splitter_lacks():
    with pytest.raises(TypeError, match="StratifiedKFold failed without y, which is traced"):
        jax.jit(partial(loss_of_means, cv=StratifiedKFold()))(X, y)
    with pytest.raises(TypeError, match="groups, which is traced"):
        jax.jit(partial(loss_of_means, X, y, cv=GroupKFold(2)))(groups=y)
    with pytest.raises(ValueError, match="groups"):
        loss_of_means(X, y, cv=GroupKFold(2))
    with pytest.raises(ValueError, match="groups needs a splitter"):
        loss_of_means(X, y, groups=y)
    with pytest.raises(TypeError, match="cv must be"):
        loss_of_means(X, y, cv="5")


@pytest.mark.slow
def test_a_number_of_folds_deals_each_class_evenly():
    labels, fit = np.arange(60) // 20, partial(fit_multiclass, RBF(0.5), tol=1e-5)
    dealt = [(np.arange(60) % 4 != k, np.arange(60) % 4 == k) for k in range(4)]
    assert_allclose(*(tuning.cv_loss(fit, X, labels, cv=cv) for cv in (4, dealt)), rtol=1e-5)


@pytest.mark.slow
def test_a_quantiles_default_loss_is_the_pinball_loss():
    # With so small a C the prediction is the training targets' quantile.
    target, fit = np.sin(X[:, 0]), partial(fit_quantile, RBF(0.5), quantile=0.7, C=1e-8)

    def theirs(train, test):
        level = np.quantile(target[train], 0.7, method="inverted_cdf")
        return metrics.mean_pinball_loss(target[test], np.full(len(test), level), alpha=0.7)

    expected = np.mean([theirs(*split) for split in SPLITS])
    assert_allclose(tuning.cv_loss(fit, X, target, cv=SPLITS), expected, rtol=1e-5)


@pytest.mark.slow
def test_cv_loss_without_targets_needs_a_loss():
    fit = partial(fit_one_class, RBF(0.5), nu=0.3)
    peers = (svm.OneClassSVM(gamma=0.5, nu=0.3).fit(X[train]) for train, _ in SPLITS)
    means = [
        m.decision_function(X[test]).mean() for m, (_, test) in zip(peers, SPLITS, strict=True)
    ]
    assert_allclose(
        tuning.cv_loss(fit, X, cv=SPLITS, loss=jnp.negative), -np.mean(means), atol=3e-3
    )
    with pytest.raises(ValueError, match="Pass loss="):
        tuning.cv_loss(fit, X)


@pytest.mark.slow
def test_an_unconverged_fold_gives_nan_and_the_descent_lowers_the_loss():
    def loss(logs, max_steps=10**5):
        fit = partial(
            fit_svc, RBF(jnp.exp(logs["gamma"])), C=jnp.exp(logs["C"]), max_steps=max_steps
        )
        return tuning.cv_loss(fit, X, y)

    start = dict(gamma=2.0, C=0.0)
    assert np.isnan(jax.jit(loss, static_argnums=1)(start, 2))
    found = tuning.descend(loss, start)
    assert found.loss < 0.8 * found.history[0] and found.params["gamma"] < 0


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()])
def test_descend_keeps_to_bounds_under_vmap(optimizer):
    def lowest(centre):
        def loss(params):
            return 1 + (params[0] - centre) ** 2 + ((params[1]["b"] - 1) ** 2).sum()

        start, high = (0, {"b": np.zeros(2)}), (2.0, np.inf)
        return tuning.descend(loss, start, bounds=(-np.inf, high), optimizer=optimizer)

    found = jax.jit(jax.vmap(lowest))(jnp.array([-2.0, 3.0]))
    assert_allclose(found.params[0], [-2, 2], atol=0.3)
    assert_allclose(found.loss, [1, 2], atol=0.2)
    assert_allclose(np.isfinite(found.history).sum(1), found.n_evaluations)


def test_descend_backs_away_from_where_the_loss_fails():
    found = tuning.descend(lambda x: jnp.where(x < 2.4, 3 - x, jnp.nan), 0.0)
    assert 2.2 < found.params < 2.4


@pytest.mark.slow
def test_the_path_has_the_separate_fits_in_fewer_steps(x64):
    Cs, fit = np.geomspace(1, 3, 12), partial(fit_svc, RBF(0.5), tol=1e-5)
    path, cold = tuning.c_path(fit, X, y, Cs), [fit(X, y, C=C) for C in Cs]
    peers = [svm.SVC(C=C, gamma=0.5, tol=1e-6).fit(X, y).decision_function(X) for C in Cs]
    assert_allclose(path.decision_function(X), peers, atol=1e-3)
    assert path.steps[0] == cold[0].steps and path.steps.sum() < sum(m.steps for m in cold)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stand_in", "metric"),
    [
        (losses.f1, lambda y, f, **w: metrics.f1_score(y, signs(f), **w)),
        (losses.f1_macro, lambda y, f, **w: metrics.f1_score(y, signs(f), average="macro", **w)),
        (
            losses.f1_weighted,
            lambda y, f, **w: metrics.f1_score(y, signs(f), average="weighted", **w),
        ),
        (losses.roc_auc, metrics.roc_auc_score),
        (losses.average_precision, metrics.average_precision_score),
    ],
)
def test_a_stand_in_is_near_its_metric_when_f_is_sharp(stand_in, metric):
    random = np.random.default_rng(0)
    labels, weights = signs(random.random(2000) < 0.2), random.random(2000)
    f = 30 * (0.6 * labels + random.normal(size=2000))
    expected = metric(labels, f, sample_weight=weights)
    assert_allclose(1 - stand_in(*map(jnp.asarray, (f, labels, weights))), expected, atol=0.03)
