"""On badly scaled rows, a linear fit is at the optimum or warns, and beats the best constant."""

import warnings
from decimal import Decimal, localcontext
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from jaxsvm import LinearSVC, LinearSVR, PrimalSVC, PrimalSVR, fit_primal

from reference import blobs, line

exactly = np.vectorize(lambda number: Decimal(float(number)), otypes=[object])

MODELS = [
    LinearSVC(),
    LinearSVC(loss="hinge"),
    LinearSVC("l1"),
    LinearSVC("l1", "hinge"),
    LinearSVC(multi_class="crammer_singer"),
    LinearSVR(),
    LinearSVR(epsilon=0.2),
    LinearSVR(epsilon=0.2, loss="squared_epsilon_insensitive"),
]


class Programme:
    """min ½ Σ ridge · v² + Σ cost · ξ (or ξ²), where ξ = max(b − A v), to 120 digits."""

    def __init__(self, model, X, y, weights):
        n, features = X.shape
        rows = np.c_[X, np.ones(n)] if model.fit_intercept else X
        self.ridge = 1.0 * (np.arange(rows.shape[1]) < features)
        self.costs, self.squared = model.C * weights, np.full(n, "squared" in model.loss)
        if isinstance(model, LinearSVR):
            A = rows[:, None] * np.array([1, -1, 0])[:, None]
            b = exactly(np.outer(y, [1, -1, 0])) - exactly([model.epsilon, model.epsilon, 0])
        elif model.multi_class == "crammer_singer":
            own = np.eye(3)[y]
            A = np.einsum("ikc,ij->ikcj", own[:, None] - np.eye(3), rows).reshape(n, 3, -1)
            # Only the differences between the intercepts matter, so a ridge can hold the first.
            self.ridge = np.r_[np.ones(rows.shape[1]), self.ridge, self.ridge]
            b, self.squared = exactly(1 - own), np.zeros(n, bool)
        else:
            A, b = rows[:, None] * np.outer(2 * y - 1, [1, 0])[..., None], exactly([[1, 0]] * n)
            if model.penalty == "l1":
                A = np.r_[A, np.eye(features, rows.shape[1])[:, None] * [[1], [-1]]]
                b, self.ridge = np.r_[b, exactly(np.zeros((features, 2)))], 0 * self.ridge
                self.costs = np.r_[self.costs, np.ones(features)]
                self.squared = np.r_[self.squared, np.zeros(features, bool)]
        self.A, self.b = exactly(A), b
        self.ridge, self.costs = exactly(self.ridge), exactly(self.costs)

    def value_of(self, model):
        with localcontext(prec=120):
            v = exactly(np.atleast_2d(model.coef_))
            if model.fit_intercept:
                intercepts = exactly(model.intercept_)
                v = np.c_[v, intercepts - (len(v) > 1) * intercepts[0]]
            return self._value(v.ravel())

    def minimum(self):
        """By a primal-dual interior-point method."""
        with localcontext(prec=120):
            A, b, curvature = self.A, self.b, np.where(self.squared, 2 * self.costs, 0)
            v, xi = 0 * self.ridge, b.max(1) + abs(b).max() + 1
            slack = xi[:, None] - b
            alpha = (self.costs + curvature * xi)[:, None] + 0 * b
            left, floor = 1, Decimal("1e-40")
            while left > 1e-60 or (slack * alpha).sum() > xi @ self.costs / 10**20 + floor:
                ratio, aim = alpha / slack, (slack * alpha).mean() / 20 / slack
                total, mixed = curvature + ratio.sum(1), (ratio[..., None] * A).sum(1)
                by_xi = aim.sum(1) - np.where(self.squared, curvature * xi, self.costs)
                flat = A.reshape(-1, len(v))
                hessian = np.diag(self.ridge) + (flat.T * ratio.ravel()) @ flat
                hessian -= (mixed.T / total) @ mixed
                dv = solved(hessian, aim.ravel() @ flat - self.ridge * v - (by_xi / total) @ mixed)
                dxi = (by_xi - mixed @ dv) / total
                dslack = dxi[:, None] + A @ dv
                dalpha = aim - alpha - ratio * dslack
                t = 1 / max(1, -min((dslack / slack).min(), (dalpha / alpha).min()) * 100 / 95)
                t = Decimal(t)
                v, xi, slack, alpha = (
                    v + t * dv,
                    xi + t * dxi,
                    slack + t * dslack,
                    alpha + t * dalpha,
                )
                left *= 1 - t
            return self._value(v)

    def _value(self, v):
        xi = (self.b - self.A @ v).max(1)
        return float(self.ridge @ v**2 / 2 + self.costs @ np.where(self.squared, xi**2, xi))


def solved(matrix, vector):
    table = np.c_[matrix, vector]
    for k in range(len(table)):
        pivot = table[k] / table[k, k]
        table = table - np.outer(table[:, k], pivot)
        table[k] = pivot
    return table[:, -1]


def targets_for(model, X, random):
    scores = X @ random.normal(size=(X.shape[1], 3)) + 0.5 * random.normal(size=(len(X), 3))
    if isinstance(model, LinearSVR):
        return scores[:, 0]
    classes = 3 if model.multi_class == "crammer_singer" else 2
    return np.r_[np.arange(classes), scores[classes:, :classes].argmax(1)]


FLAWS = "cell", "cells", "fill value", "rows", "far cluster", "columns", "C", "targets"


def badly_scaled(seed):
    """Each model meets each flaw in turn. Some draws also have a second flaw."""
    random = np.random.default_rng(seed)
    model = clone(MODELS[seed % 8]).set_params(fit_intercept=random.random() < 0.75)
    flaws = [FLAWS[(seed + seed // 8) % 8], *random.choice(FLAWS, int(random.random() < 0.3))]
    n, features = 24, random.integers(1, 4)
    X = random.normal(size=(n, features))
    y = targets_for(model, X, random)
    model.C = 10 ** random.uniform(*((3, 8) if "C" in flaws else (-2, 2)))

    def wild(*shape):
        return random.choice([-1, 1], shape) * 10 ** random.uniform(6, 15, shape)

    some = random.choice(n, 3, replace=False)
    if "columns" in flaws:
        X *= 10 ** random.uniform(-6, 9, features)
    if "cell" in flaws:
        X[some[0], 0] = wild()
    if "cells" in flaws:
        X[some, random.integers(features, size=3)] = wild(3)
    if "fill value" in flaws:
        X[some, 0] = wild()
    if "rows" in flaws:
        X[some[:2]] *= wild(2, 1)
    if "far cluster" in flaws:
        X[: random.integers(4, 20), 0] += 10 ** random.uniform(6, 10)
    if "targets" in flaws and isinstance(model, LinearSVR):
        y[some[:2]] = wild(2)
    kept = np.r_[np.arange(n), random.integers(n, size=random.choice([0, 6]))]
    weights = 10 ** (random.integers(2) * random.uniform(-1, 1, len(kept)))
    return model, X[kept], y[kept], weights, flaws


def fitted(model, X, y, weights):
    """Whether the fit warned, and its exact objective."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        model.fit(X, y, weights)
    assert model.converged_ != bool(caught)
    return bool(caught), Programme(model, X, y, weights).value_of(model)


def best_constant(model, X, y, weights):
    return Programme(model, 0 * X[:, :1], y, weights).minimum()


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 64))]
)
def test_the_reported_gap_is_true_on_badly_scaled_problems(seed):
    model, X, y, weights, _ = badly_scaled(seed)
    warned, value = fitted(model, X, y, weights)
    assert 1 - Programme(model, X, y, weights).minimum() / value <= model.gap_ + 1e-12
    if warned:
        assert abs(X).max() * model.C > 1e11
        assert value <= best_constant(model, X, y, weights) * (1 + 1e-9)


@pytest.mark.parametrize("size", [1e6, 1e10, 1e15])
@pytest.mark.parametrize("density", [1, 0.1])
@pytest.mark.parametrize("model", MODELS[:5], ids=str)
def test_a_huge_cell_on_its_own_side_changes_nothing(model, density, size):
    X, y = blobs(100, 20)
    X = X * (np.random.default_rng(0).random(X.shape) < density)
    model = clone(model).set_params(tol=1e-9)
    expected = model.fit(X[1:], y[1:]).decision_function(X[1:])
    column = abs(model.coef_).argmax()
    X[0, column] = size * np.sign(model.coef_[0, column]) * (2 * y[0] - 1)
    assert_allclose(model.fit(sparse.csr_array(X), y).decision_function(X[1:]), expected, atol=1e-3)


@pytest.mark.parametrize("rows", [[0], [0, 1, 2, 3]], ids=["one cell", "a fill value"])
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_huge_cells_that_hold_their_weight_near_zero_converge(model, rows):
    X, y = blobs(24, 2)
    y = np.arange(24) % 3 if getattr(model, "multi_class", "ovr") != "ovr" else y
    X[rows, 0] = -(2 * y[0] - 1) * (1e14 if len(rows) == 1 else 1e9)
    model, weights = clone(model), np.ones(24)
    warned, value = fitted(model, X, y, weights)
    assert not warned
    assert value == pytest.approx(Programme(model, X, y, weights).minimum(), rel=1e-4)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("size", [1e6, 1e15])
def test_a_huge_target_counts_no_more_than_any_outside_the_tube(size, fit_intercept):
    X, y = line()
    model = LinearSVR(epsilon=0.1, tol=1e-8, fit_intercept=fit_intercept)
    expected = model.fit(X, np.r_[100, 100, -100, y[3:]]).predict(X)
    assert_allclose(model.fit(X, np.r_[size, size, -size, y[3:]]).predict(X), expected, atol=1e-3)


def test_it_warns_where_the_intercept_cannot_hold_the_digits():
    X, y = blobs()
    with pytest.warns(ConvergenceWarning, match="rounding"):
        LinearSVC(loss="hinge").fit(X + 1e15, y)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_an_unfinished_fit_is_no_worse_than_the_best_constant(model, steps):
    X = np.random.default_rng(0).normal(size=(12, 1))
    y, weights = np.r_[0, 1, 2, np.ones(9, int)], np.ones(12)
    y = y if getattr(model, "multi_class", "ovr") != "ovr" else y.clip(max=1)
    model = clone(model).set_params(max_iter=steps, C=100)
    assert fitted(model, X, y, weights)[1] <= best_constant(model, X, y, weights) * (1 + 1e-9)


def with_wild_cell(side):
    """Row 1 is positive, and so is the weight of each column."""
    X, y = blobs()
    X[1, 0] = side * 1e10
    return X, y


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_descent_passes_over_a_huge_cell_on_its_own_side(form):
    X, y = with_wild_cell(1)
    exact, model = LinearSVC(loss="hinge").fit(X, y), PrimalSVC().fit(form(X), y)
    assert_allclose(model.coef_, exact.coef_, atol=0.05)
    assert_allclose(model.partial_fit(form(X), y).coef_, exact.coef_, atol=0.2)


def with_huge_rows(regression):
    """A positive row lies far out among the negative ones, and another far out across them."""
    X, y = line() if regression else blobs()
    X[[1, 3]] = 1e6 * np.array([[-1, -0.5, -0.2], [1, -2, 0.3]])
    return X, y


@pytest.mark.parametrize(
    ("model", "exact"),
    [
        (PrimalSVC(), LinearSVC(loss="hinge")),
        (PrimalSVC(loss="squared_hinge", C=3), LinearSVC(C=3)),
        (PrimalSVR(), LinearSVR(epsilon=0.1)),
    ],
    ids=str,
)
@pytest.mark.slow_after_first
def test_a_primal_estimator_reaches_the_optimum_with_huge_rows(model, exact):
    X, y = with_huge_rows(isinstance(model, PrimalSVR))
    weights = 1.0 + np.arange(60) % 3
    programme = Programme(exact, X, y, weights)
    model = clone(model).fit(X, y, weights)
    found = SimpleNamespace(coef_=model.coef_, intercept_=model.intercept_, fit_intercept=True)
    assert programme.value_of(found) == pytest.approx(programme.minimum(), rel=1e-4)
    assert model.history_[-1] == pytest.approx(programme.minimum(), rel=1e-4)


@pytest.mark.slow
def test_so_it_does_with_a_feature_map_and_with_a_class_that_has_no_weight():
    X, y = with_huge_rows(False)
    expected = LinearSVC(loss="hinge", tol=1e-8).fit(X, y).decision_function(X[4:])
    mapped = PrimalSVC(kernel="poly", degree=1, gamma=1.0, n_components=8).fit(X, y)
    assert_allclose(mapped.decision_function(X[4:]), expected, atol=0.02)
    three = PrimalSVC().fit(np.r_[X, X[:1]], np.r_[y, 2], np.r_[np.ones(60), 0])
    assert_allclose(three.decision_function(X[4:])[:, 1], expected, atol=0.02)


def test_a_stream_refuses_a_huge_cell_on_the_wrong_side_and_keeps_its_model():
    model = PrimalSVC().partial_fit(*blobs(), classes=[0, 1])
    before = model.coef_.copy()
    with pytest.raises(ValueError, match="1,000 times as large"):
        model.partial_fit(*with_wild_cell(-1))
    assert (model.coef_ == before).all() and model.n_iter_ == 1


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_fit_primal_finds_the_optimum_with_a_huge_cell_on_either_side(loss):
    tables, y = np.stack([with_wild_cell(side)[0] for side in (1, -1)]), blobs()[1]
    found = jax.vmap(lambda X: fit_primal(X, y, loss=loss).coef)(tables)
    assert_allclose(found, [LinearSVC(loss=loss).fit(X, y).coef_[0] for X in tables], atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["hinge", "squared_epsilon_insensitive"])
def test_fit_primal_says_that_it_cannot_fit_huge_rows_with_a_loss(loss):
    X, y = with_huge_rows("epsilon" in loss)
    with pytest.raises(ValueError, match="1,000 times as large"):
        fit_primal(X, y, loss=loss)
    weights = np.stack([np.ones(60), abs(X).max(1) < 1e3])
    machines = jax.vmap(lambda kept: fit_primal(X, y, loss=loss, sample_weight=kept))(weights)
    assert machines.diverged.tolist() == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e6, 1e15])
def test_a_huge_target_does_not_set_the_steps_of_descent(size):
    X, y = line()
    y[0] = size
    exact, machine = LinearSVR(epsilon=0.1).fit(X, y), fit_primal(X, y, loss="epsilon_insensitive")
    assert not machine.diverged
    assert_allclose(machine.coef, exact.coef_, atol=0.05)
    assert_allclose(PrimalSVR().fit(X, y).coef_, exact.coef_, atol=0.05)
