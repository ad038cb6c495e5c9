"""`QuantileSVR`."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import optimize, sparse
from sklearn.base import clone
from sklearn.metrics import mean_pinball_loss

import jaxsvm
from jaxsvm import GradientSearchCV, QuantileSVR, plot
from jaxsvm.estimators.search import tunable
from jaxsvm.runtime.settings import enable_x64

from reference import line, slope

X, y = line()
NEW = line(seed=1)[0]


def fan(n, seed=0):
    """A wave whose noise grows to the right."""
    random = np.random.default_rng(seed)
    x = random.uniform(0, 4, n)
    return x[:, None], np.sin(2 * x) + 0.2 * x * random.normal(size=n)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_each_quantile_is_the_primal_optimum(form):
    rows, quantiles = X + 5, [0.81, 0.27]
    model = QuantileSVR(quantile=quantiles, kernel="linear", C=2, tol=1e-9).fit(form(rows), y)
    for k, q in enumerate(quantiles):
        costs = np.r_[np.zeros(4), np.repeat([2 * q, 2 * (1 - q)], 60)]
        found = optimize.minimize(
            lambda v, costs=costs: (
                v[:3] @ v[:3] / 2 + costs @ v,
                (np.arange(124) < 3) * v + costs,
            ),
            np.zeros(124),
            jac=True,
            method="SLSQP",
            bounds=[(None, None)] * 4 + [(0, None)] * 120,
            constraints=optimize.LinearConstraint(
                np.c_[rows, np.ones(60), np.eye(60), -np.eye(60)], y, y
            ),
            options=dict(ftol=1e-14, maxiter=500),
        )
        expected = rows @ found.x[:3] + found.x[3]
        np.testing.assert_allclose(model.predict(rows)[:, k], expected, atol=1e-6)
        np.testing.assert_allclose(
            (rows @ model.coef_.T + model.intercept_)[:, k], expected, atol=1e-6
        )
        np.testing.assert_allclose(model.slack_[k], abs(y - expected), atol=1e-6)
        np.testing.assert_allclose(model.primal_objective_[k], found.fun, 1e-7)


def test_quantiles_that_would_cross_are_sorted():
    quantiles, grid = [0.55, 0.45, 0.5], np.linspace(-1, 5, 200)[:, None]
    model = QuantileSVR(quantile=quantiles, C=100, gamma=5).fit(*fan(80))
    alone = np.transpose(
        [clone(model).set_params(quantile=q).fit(*fan(80)).predict(grid) for q in quantiles]
    )
    assert (alone[:, 0] < alone[:, 1]).any()
    np.testing.assert_allclose(model.predict(grid), np.sort(alone)[:, [2, 0, 1]], atol=1e-9)
    with enable_x64(True):
        np.testing.assert_allclose(model.machine_.predict(grid), model.predict(grid), atol=1e-9)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_an_interval_covers_its_share_of_new_rows(scale):
    (rows, targets), (new, truth) = fan(1500), fan(4000, 1)
    low, high = (
        QuantileSVR(quantile=[0.05, 0.95], C=scale).fit(rows, scale * targets).predict(new).T
    )
    assert ((low <= scale * truth) & (scale * truth <= high)).mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("quantile", [0, 1, [0.5, 1.5], [], [[0.5]], np.nan, "median"], ids=str)
def test_a_wrong_quantile_is_refused(quantile):
    with pytest.raises(ValueError, match="quantile"):
        QuantileSVR(quantile=quantile).fit(X, y)


def test_a_file_and_a_warm_start_keep_every_quantile(tmp_path):
    model = QuantileSVR(quantile=np.array([0.2, 0.7]), warm_start=True).fit(X, y)
    jaxsvm.save(model, tmp_path / "model.npz")
    copy = jaxsvm.load(tmp_path / "model.npz")
    np.testing.assert_array_equal(copy.predict(NEW), model.predict(NEW))
    assert model.steps_ > 0 and copy.fit(X, y).steps_ == 0


def test_the_searchs_gradient_matches_differences():
    def fitted(point):
        model = QuantileSVR(quantile=[0.21, 0.73], tol=1e-12, **point)
        return tunable.fit(model, tunable.Data(X, y, np.ones(len(y))))

    point = dict(C=2.0, gamma=0.5)
    f = fitted(point).model._values(NEW)
    found, by_gram = fitted(point).gradient(NEW, np.cos(f))
    found |= fitted(point).in_kernel(NEW, by_gram)
    expected = slope(lambda p: np.sin(fitted(p).model._values(NEW)).sum(), point, point, 1e-6)
    np.testing.assert_allclose(2 * found["C"] + 0.5 * found["gamma"], expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("quantile", [0.9, [0.1, 0.9]], ids=str)
def test_a_search_lowers_the_pinball_loss(quantile):
    (rows, targets), (new, truth), plain = fan(300), fan(3000, 1), QuantileSVR(quantile=quantile)
    search = GradientSearchCV(plain).fit(rows, 100 * targets)
    upper = (np.atleast_2d(m.predict(new).T)[-1] for m in (search, plain.fit(rows, 100 * targets)))
    tuned, untuned = (mean_pinball_loss(100 * truth, f, alpha=0.9) for f in upper)
    assert tuned < 0.8 * untuned


@pytest.mark.parametrize("quantile", [0.9, [0.9, 0.1, 0.5]], ids=str)
def test_the_tube_has_a_curve_for_each_quantile(quantile):
    model = QuantileSVR(quantile=quantile).fit(*fan(80))
    ax = plot.tube(model, *fan(80), ax=Figure().subplots())
    assert [curve.get_label() for curve in ax.lines] == [
        f"quantile {q}" for q in np.ravel(quantile)
    ]
    expected = model.predict(ax.lines[0].get_xdata()[:, None]).reshape(-1, len(ax.lines))
    np.testing.assert_allclose([curve.get_ydata() for curve in ax.lines], expected.T)
    assert plot.tube(model.fit(X[:, :2], y), X[:, :2], y, ax=Figure().subplots()).collections
