"""On wide sparse rows, coordinate descent reaches the optimum that other methods find."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize

from jaxsvm import LinearSVC, LinearSVR, load, save
from jaxsvm.linear import coordinates, newton, solver

RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.integers(0, 40, 900)
WORDS = np.minimum(RANDOM.zipf(1.2, LENGTHS.sum()), 10**9) % 3000
X = sparse.csr_array((np.ones(len(WORDS)), (np.arange(900).repeat(LENGTHS), WORDS)), (900, 3000))
X = sparse.csr_array(normalize(X.log1p().toarray()))
SCORES = X @ RANDOM.normal(size=(3000, 3)) + 0.3 * RANDOM.normal(size=(900, 3))
y, VALUES, WEIGHTS = SCORES[:, 0] > 0.3, 50 + 10 * SCORES[:, 0], RANDOM.uniform(0.2, 3, 900)
MODELS = [
    (LinearSVC, {}, y),
    (LinearSVC, dict(loss="hinge"), y),
    (LinearSVC, dict(penalty="l1"), y),
    (LinearSVR, dict(epsilon=1.0, C=10), VALUES),
    (LinearSVR, dict(epsilon=1.0, loss="squared_epsilon_insensitive"), VALUES),
]


@pytest.fixture
def without_newton(monkeypatch):
    monkeypatch.delattr(newton.LinearProblem, "_newton_step")


def scores(model):
    """Past the margin they are clipped, since with ‖w‖₁ several optima may differ there."""
    found = X @ model.coef_.ravel() + model.intercept_
    return found.clip(-1, 1) if hasattr(model, "classes_") else found


@pytest.mark.parametrize(("kind", "options", "targets"), MODELS)
def test_it_reaches_liblinears_weights(kind, options, targets, without_newton):
    options = options | dict(fit_intercept=False)
    peer = getattr(svm, kind.__name__)(tol=1e-8, max_iter=10**6, random_state=0, **options)
    ours = kind(tol=1e-9, **options).fit(X, targets, WEIGHTS)
    expected = scores(peer.fit(X, targets, WEIGHTS))
    assert ours.converged_
    assert_allclose(scores(ours), expected, atol=1e-3 * expected.std())


@pytest.mark.parametrize(("kind", "options", "targets"), MODELS)
def test_the_intercept_is_as_free_as_in_newtons_method(kind, options, targets, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(solver, "forked", lambda: True)
        patch.delattr(coordinates.CoordinateDescent, "iterates")
        expected = scores(kind(tol=1e-9, **options).fit(X, targets, WEIGHTS))
    monkeypatch.delattr(newton.LinearProblem, "_newton_step")
    found = scores(kind(tol=1e-9, **options).fit(X, targets, WEIGHTS))
    assert_allclose(found, expected, atol=1e-3 * expected.std())


@pytest.mark.parametrize(("kind", "options", "targets"), MODELS)
def test_newtons_method_goes_on_where_it_gives_up(kind, options, targets, monkeypatch):
    expected = scores(kind(tol=1e-9, **options).fit(X, targets))
    for name in "_SMOOTH_PASSES", "_KINKED_PASSES":
        monkeypatch.setattr(coordinates, name, -1)
    model = kind(tol=1e-9, **options).fit(X, targets)
    assert model.converged_
    assert_allclose(scores(model), expected, atol=1e-3 * expected.std())


@pytest.mark.parametrize(("kind", "options", "targets"), MODELS)
@pytest.mark.parametrize("n", [60, 90])
def test_short_rows_take_sweeps_only_if_they_repay_compiling(
    n, kind, options, targets, monkeypatch
):
    assert X[:60].nnz <= coordinates._FEW_KINKED < X[:90].nnz <= coordinates._FEW_SMOOTH
    options = options | dict(fit_intercept=False, C=10)
    ours = kind(tol=1e-9, **options)
    if n == 90 and (options.get("penalty") == "l1" or not ours.loss.startswith("squared")):
        monkeypatch.delattr(newton.LinearProblem, "_newton_step")
    else:
        monkeypatch.delattr(coordinates.CoordinateDescent, "iterates")
    peer = getattr(svm, kind.__name__)(tol=1e-8, max_iter=10**6, random_state=0, **options)
    found, expected = (scores(model.fit(X[:n], targets[:n]))[:n] for model in (ours, peer))
    assert_allclose(found, expected, atol=1e-3 * expected.std())


@pytest.mark.parametrize(("n", "hands_over"), [(90, True), (900, False)])
def test_only_short_rows_have_the_earlier_hand_over_to_newton(n, hands_over, monkeypatch):
    model = LinearSVC(loss="hinge", tol=1e-9)
    expected = scores(model.fit(X[:n], y[:n]))
    steps, newton_step = [], newton.LinearProblem._newton_step

    def counted(*arguments):
        steps.append(1)
        return newton_step(*arguments)

    monkeypatch.setattr(coordinates, "_CHEAP_PASSES", -1)
    monkeypatch.setattr(newton.LinearProblem, "_newton_step", counted)
    assert model.fit(X[:n], y[:n]).converged_
    assert bool(steps) == hands_over
    assert_allclose(scores(model), expected, atol=1e-3 * expected.std())


@pytest.mark.parametrize("stride", [2, 100], ids=["marked", "sorted"])
@pytest.mark.parametrize(
    ("kind", "options", "targets"),
    [*MODELS, (LinearSVC, dict(multi_class="crammer_singer"), SCORES.argmax(1))],
)
def test_empty_columns_change_no_digit_of_the_other_weights(kind, options, targets, stride):
    rows, targets = X[:90], targets[:90]
    spread = sparse.csr_array((rows.data, stride * rows.indices, rows.indptr), (90, 3000 * stride))
    used = np.unique(rows.indices)
    expected, found = (kind(**options).fit(form, targets) for form in (rows[:, used], spread))
    assert found.coef_.shape[-1] == 3000 * stride
    assert_array_equal(found.coef_[..., stride * used], expected.coef_)
    assert np.count_nonzero(found.coef_) == np.count_nonzero(expected.coef_)
    assert_array_equal(found.intercept_, expected.intercept_)


def test_the_solver_never_sees_an_empty_column(monkeypatch):
    widths, iterates = [], newton.LinearProblem.iterates

    def recorded(problem, *arguments):
        widths.append(problem.features)
        return iterates(problem, *arguments)

    monkeypatch.setattr(newton.LinearProblem, "iterates", recorded)
    LinearSVC().fit(X[:60], y[:60])
    assert widths == [len(np.unique(X[:60].indices))]


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("kind", "options", "targets"), MODELS)
def test_rows_without_any_entry_give_a_constant(kind, options, targets, intercept):
    model = kind(fit_intercept=intercept, **options).fit(sparse.csr_array((90, 7)), targets[:90])
    assert model.converged_
    assert_array_equal(model.coef_.ravel(), np.zeros(7))
    usual = np.median(targets[:90]) * intercept
    assert_allclose(model.predict(np.ones((2, 7))), usual, rtol=0.05)


def test_the_weights_lie_in_the_order_in_which_sparse_rows_read_them(tmp_path):
    for weights in None, 1.0 * (np.arange(60) % 4 > 0):
        model = LinearSVC().fit(X[:60], np.arange(60) % 4, weights)
        save(model, tmp_path / "model")
        assert model.coef_.T.flags.c_contiguous
        assert load(tmp_path / "model").coef_.T.flags.c_contiguous
        assert model.sparsify().densify().coef_.T.flags.c_contiguous


def test_classes_side_by_side_equal_those_fitted_alone_from_any_form():
    labels = SCORES.argmax(1)
    together = LinearSVC(penalty="l1").fit(X, labels)
    for k in range(3):
        alone = LinearSVC(penalty="l1").fit(X.toarray(), labels == k)
        assert_array_equal(together.coef_[k], alone.coef_[0])
    assert 0 < np.count_nonzero(together.coef_) < 0.1 * together.coef_.size


def test_newton_steps_on_the_support_save_most_sweeps_where_common_words_are_alike(monkeypatch):
    common = sparse.csr_array(1 + 0.1 * np.random.default_rng(1).normal(size=(900, 10)))
    rows = sparse.hstack([X, common], format="csr")
    quick = LinearSVC(penalty="l1").fit(rows, y)
    monkeypatch.setattr(coordinates, "_SETTLED", -1)
    slow = LinearSVC(penalty="l1").fit(rows, y)
    assert 2 * quick.n_iter_ < slow.n_iter_
    assert_allclose(quick.decision_function(rows), slow.decision_function(rows), atol=0.02)


@pytest.mark.parametrize("limit", [0, 1])
def test_max_iter_holds(limit):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert LinearSVC(loss="hinge", C=100, max_iter=limit).fit(X, y).n_iter_ == limit


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_an_overflow_is_an_error(penalty):
    with pytest.raises(ValueError, match="overflowed"):
        LinearSVC(penalty=penalty, C=1e300).fit(1e100 * X, y)


@pytest.mark.parametrize("scale", [1e-6, 1e3])
def test_rows_of_any_scale_converge(scale):
    assert LinearSVC(C=scale**-2).fit(scale * X, y).gap_ <= 1e-4
    assert LinearSVC().fit(scale * X, y).gap_ <= 1e-4


def test_rows_may_have_weights_that_all_but_vanish():
    weights = np.exp(-np.arange(900.0))
    expected = LinearSVC(tol=1e-9).fit(X[:40], y[:40], weights[:40])
    assert_allclose(scores(LinearSVC(tol=1e-9).fit(X, y, weights)), scores(expected), atol=1e-3)


def test_a_single_free_row_among_sparse_ones():
    rows = sparse.random(800, 3000, density=0.01, random_state=0, format="csr")
    targets = np.random.default_rng(0).lognormal(12, 0.5, 800)
    model = LinearSVR(C=1e-3).fit(rows, targets)
    assert model.intercept_[0] == pytest.approx(np.median(targets), rel=1e-2)
