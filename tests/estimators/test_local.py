"""`LocalSVC` and `LocalSVR`."""

import os
import pickle
import signal
import time
from dataclasses import replace

import joblib
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxsvm import SVC, SVR, LocalSVC, LocalSVR, compact, kernels, load, save, to_onnx
from jaxsvm.estimators.local import first_pass, fitting
from jaxsvm.gram.accelerated import Accelerated
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.machines.local import Cell
from jaxsvm.machines.low_rank import LowRank
from jaxsvm.machines.partition import Partition

RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.normal(size=(2, 1000, 3))
SIGNAL, NEW_SIGNAL = (np.sin(3 * A[:, 0]) + A[:, 1] * A[:, 2] for A in (X, NEW))
TARGET = SIGNAL + 0.3 * RANDOM.normal(size=1000)
SMALL = dict(cell_size=200, gamma=1.0)


@pytest.fixture(autouse=True)
def reseeded():
    RANDOM.bit_generator.state = np.random.default_rng(1).bit_generator.state


def classes(values, k):
    return np.array(list("abcd"))[np.digitize(values, np.quantile(TARGET, np.arange(1, k) / k))]


@pytest.mark.parametrize(("k", "loss"), [(2, "hinge"), (2, "squared"), (4, "squared_hinge")])
def test_cells_classify_about_as_the_exact_machine(k, loss):
    y, truth = classes(TARGET, k), classes(NEW_SIGNAL, k)
    model = LocalSVC(loss=loss, **SMALL).fit(X, y)
    assert model.n_cells_ == 10 and model.n_samples_used_ == 1000 and model.converged_
    assert model.score(NEW, truth) > SVC(loss=loss, gamma=1).fit(X, y).score(NEW, truth) - 0.03
    assert_array_equal(model.support_vectors_, X[model.support_])


@pytest.mark.parametrize("loss", ["absolute", "squared"])
def test_cells_regress_about_as_the_exact_machine(loss):
    exact = SVR(loss=loss, gamma=1).fit(X, TARGET).score(NEW, NEW_SIGNAL)
    model = LocalSVR(loss=loss, **SMALL).fit(X, TARGET)
    assert model.score(NEW, NEW_SIGNAL) > exact - 0.02
    alone = replace(model._model, cells=[Cell()] * model.n_cells_).values(NEW)
    assert np.var(alone - NEW_SIGNAL) > 1.5 * np.var(model.predict(NEW) - NEW_SIGNAL)


def test_the_low_rank_model_sees_a_weak_effect_that_no_cell_can(monkeypatch):
    rows, new = RANDOM.normal(size=(2, 4000, 12))
    y = rows.sum(1) / 12 + RANDOM.normal(size=4000)

    def error():
        model = LocalSVR(C=0.01, gamma=0.01, loss="squared", cell_size=200).fit(rows, y)
        return np.var(model.predict(new) - new.sum(1) / 12)

    with_it = error()
    monkeypatch.setattr(
        LowRank, "solution", lambda self, ridge: (np.zeros((1, len(self.chosen))), np.zeros(1))
    )
    assert with_it < error() / 2


@pytest.mark.parametrize("kind", [LocalSVC, LocalSVR])
@pytest.mark.parametrize(("frequency", "noise", "C"), [(0.5, 1, 10 / 8), (6, 0, 10)])
def test_cells_get_a_lower_c_only_where_they_would_fit_noise(kind, frequency, noise, C):
    rows = RANDOM.normal(size=(4000, 3))
    y = np.sin(frequency * rows[:, 0]) + noise * RANDOM.normal(size=4000)
    model = kind(C=10, cell_size=400, gamma=1).fit(rows, y > 0 if kind is LocalSVC else y)
    assert max(abs(cell.model.coef).max() for cell in model._model.cells) == C


def test_a_calibration_and_the_last_fit_have_the_same_c(monkeypatch):
    costs = iter([0.5, 0.25])
    monkeypatch.setattr(fitting.LocalFit, "_cost_in_cells", lambda *_: next(costs))
    model = LocalSVC(probability=True, **SMALL).fit(X, TARGET > 0)
    assert max(abs(cell.model.coef).max() for cell in model._model.cells) == 0.5


def test_the_low_rank_model_solves_its_least_squares_problem():
    weights, rows = RANDOM.uniform(0.5, 2, 1000), HostRows.of(kernels.RBF(0.5), X)
    low_rank = LowRank(rows[np.r_[:20, :5]], 1)
    for part in np.s_[:300], np.s_[300:]:
        low_rank.add(rows[part], TARGET[part, None], weights[part])
    (coef,), (intercept,) = low_rank.solution(3.0)
    K = rbf_kernel(X, landmarks := X[np.r_[:20, :5][low_rank.chosen]], gamma=0.5)
    residuals = weights * (TARGET - K @ coef - intercept)
    assert len(coef) == 20 and abs(residuals.sum()) < 1e-2
    assert_allclose(K.T @ residuals, 3 * rbf_kernel(landmarks, gamma=0.5) @ coef, atol=1e-2)


@pytest.mark.parametrize("k", [2, 3])
def test_each_cell_meets_the_optimality_conditions_on_top_of_the_low_rank_model(k):
    y = np.unique(classes(TARGET, k), return_inverse=True)[1]
    model = LocalSVC(**SMALL).fit(X, y)._model
    for number, cell in enumerate(model.cells):
        rows, codes = model.vectors[cell.model.support], y[model.support[cell.model.support]]
        scores = model.shared.values(rows)
        first, second = np.triu_indices(k, 1)
        values = model._of_cell(number, rows, scores[:, first] - scores[:, second])
        coef = np.atleast_2d(cell.model.by_function(cell.model.coef))
        margins = np.where(codes[:, None] == first, values, -values).T
        assert_allclose(margins[(coef != 0) & (abs(coef) < 1 - 1e-9)], 1, atol=2e-3)
        assert (margins[abs(coef) >= 1] < 1 + 2e-3).all()


@pytest.mark.parametrize("n", [200, 201])
def test_one_cell_is_the_exact_machine(n):
    y = classes(TARGET[:n], 3)
    local = LocalSVC(probability=True, **SMALL).fit(X[:n], y).predict_proba(NEW)
    exact = SVC(probability=True, gamma=1, random_state=0).fit(X[:n], y).predict_proba(NEW)
    assert np.array_equal(local, exact) == (n == 200)
    found = LocalSVR(tol=1e-6, **SMALL).fit(X[:n], TARGET[:n]).predict(NEW)
    expected = svm.SVR(gamma=1, tol=1e-6).fit(X[:n], TARGET[:n]).predict(NEW)
    assert np.allclose(found, expected, atol=1e-4) == (n == 200)


@pytest.mark.parametrize(
    ("n", "noise", "exact"), [(1599, 0, False), (1600, 0, True), (1600, 1, False)]
)
def test_a_long_problem_with_few_support_vectors_is_solved_exactly(n, noise, exact):
    rows = RANDOM.normal(size=(n, 2)) + 4 * (np.arange(n) % 2)[:, None]
    y = rows.sum(1) + 10 * noise * RANDOM.normal(size=n) > 4
    rows, y = np.r_[rows, rows[:99]], np.r_[y, y[:99]]
    model = LocalSVC(cell_size=100, tol=1e-6).fit(rows, y)
    expected = svm.SVC(tol=1e-6).fit(rows, y).decision_function(rows)
    assert np.allclose(model.decision_function(rows), expected, atol=1e-4) == exact
    assert (model.n_cells_ == 1) == exact and model.n_samples_used_ == n + 99


def test_cells_take_over_if_the_pilot_has_misled(monkeypatch):
    monkeypatch.setattr(fitting.LocalFit, "has_few_support_vectors", lambda *_: True)
    model = LocalSVR(C=10, cell_size=32).fit(X, TARGET)
    assert model.n_cells_ > 1 and model.converged_


def test_predictions_do_not_jump_at_the_edges_of_cells():
    model = LocalSVR(**SMALL).fit(X, TARGET)
    line = np.linspace([-2, -2, -1], [2, 1.5, 2], 20_000)
    assert len([*model._model.partition.weights(model._model._points(line))]) > 3
    assert abs(np.diff(model.predict(line))).max() < 0.01
    assert_allclose([model.predict(row[None])[0] for row in NEW[:9]], model.predict(NEW)[:9], 1e-5)


@pytest.mark.parametrize("n", [101, 1000, 8000])
@pytest.mark.parametrize("ties", [False, True])
def test_every_point_is_in_a_full_cell_and_a_new_one_meets_few(n, ties):
    points = RANDOM.normal(size=(n, 3)).astype(np.float32)
    tree, cells = Partition.fitted(points.round() if ties else points, 100)
    assert_array_equal(np.unique(np.concatenate(cells)), np.arange(n))
    assert {len(set(cell)) for cell in cells} == {100}
    met = np.concatenate([index for _, index, _ in tree.weights(NEW)])
    assert len(set(met)) == 1000 and len(met) < (2000 if n > 101 else 3000)


def test_weights_are_copies_and_copies_are_merged():
    counts, y = RANDOM.integers(0, 4, 1000), classes(TARGET, 3)
    weighted = LocalSVC(cell_size=200).fit(X, y, counts)
    repeated = LocalSVC(cell_size=200).fit(X.repeat(counts, 0), y.repeat(counts))
    assert_allclose(weighted.decision_function(NEW), repeated.decision_function(NEW), atol=0.01)
    assert repeated.n_samples_used_ == counts.sum() and repeated.n_cells_ == weighted.n_cells_
    few = np.tile(X[:4], (500, 1)), np.tile(np.arange(4.0), 500) + RANDOM.normal(size=2000)
    assert_allclose(LocalSVR(**SMALL).fit(*few).predict(X[:4]), range(4), atol=0.2)


def test_cells_of_one_class_rare_classes_and_classes_without_weight():
    y = np.where(X[:, 0] > 1.5, "high", "low")
    y[:3], rows = ["lone", "off", "off"], np.r_[[[9, 9, 9]], X[1:]]
    model = LocalSVC(C=10, class_weight={"off": 0}, **SMALL).fit(rows, y)
    assert any(len(cell.classes) == 1 for cell in model._model.cells)
    assert model.score(NEW, np.where(NEW[:, 0] > 1.5, "high", "low")) > 0.97
    assert model.predict(rows[:1]) == ["lone"] and "off" not in model.predict(rows)
    chances = model.set_params(probability=True).fit(rows, y).predict_proba(NEW)
    assert chances.shape == (1000, 4) and not chances[:, 3].any()


@pytest.mark.parametrize("k", [2, 3])
def test_probabilities_are_as_good_as_the_exact_machines(k):
    y, truth = classes(TARGET, k), classes(NEW_SIGNAL + 0.3 * RANDOM.normal(size=1000), k)
    models = LocalSVC(probability=True, **SMALL), SVC(probability=True, gamma=1)
    ours, exact = (log_loss(truth, model.fit(X, y).predict_proba(NEW)) for model in models)
    assert ours < exact + 0.06


def test_probabilities_of_repeated_rows_whose_labels_differ():
    rows = RANDOM.integers(0, 4, (20_000, 4)) * 1.0
    chances = 1 / (1 + np.exp((rows[:, 1] - rows[:, 0]) / 2))
    model = LocalSVC(loss="squared", probability=True, cell_size=200)
    model.fit(rows, RANDOM.random(len(rows)) < chances)
    assert abs(model.predict_proba(rows)[:, 1] - chances).mean() < 0.05


def test_the_absolute_loss_stays_robust():
    y = np.r_[np.full(30, 1000), TARGET[30:]]
    exact = SVR(gamma=1).fit(X, y).score(NEW, NEW_SIGNAL)
    assert LocalSVR(**SMALL).fit(X, y).score(NEW, NEW_SIGNAL) > exact - 0.04


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_the_unit_of_the_rows_does_not_matter(unit):
    expected = LocalSVR(cell_size=200).fit(X, TARGET).predict(NEW)
    found = LocalSVR(cell_size=200).fit(unit * X, TARGET).predict(unit * NEW)
    assert abs(found - expected).mean() < 0.01


class RationalQuadratic(kernels.Kernel):
    width: float = 1.0

    def pair(self, a, b):
        return 1 / (1 + ((a - b) ** 2).sum() / self.width)


@pytest.mark.slow
def test_a_users_kernel_is_fitted_and_saved(tmp_path):
    model = LocalSVR(kernel=RationalQuadratic(), cell_size=200).fit(X, TARGET)
    assert model.score(NEW, NEW_SIGNAL) > 0.8
    save(model, tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz", kernel=RationalQuadratic())
    assert_array_equal(loaded.predict(NEW), model.predict(NEW))


@pytest.mark.parametrize(
    "kernel", ["linear", "poly", kernels.Matern() + kernels.Linear(), kernels.RBF(np.ones(3))]
)
def test_other_kernels(kernel):
    exact = SVR(kernel=kernel).fit(X, TARGET).score(NEW, NEW_SIGNAL)
    model = LocalSVR(kernel=kernel, cell_size=200).fit(X, TARGET)
    assert model.score(NEW, NEW_SIGNAL) > exact - 0.03


def test_wide_sparse_rows_and_rows_far_from_zero():
    expected = LocalSVR(**SMALL).fit(X, TARGET).score(NEW, NEW_SIGNAL)
    wide = (sparse.hstack([sparse.csr_array(A), sparse.csr_array((1000, 5000))]) for A in (X, NEW))
    for rows, new in wide, (X + 1e8, NEW + 1e8):
        assert abs(LocalSVR(**SMALL).fit(rows, TARGET).score(new, NEW_SIGNAL) - expected) < 0.02


def test_files_and_pickles(tmp_path):
    model = LocalSVC(probability=True, **SMALL).fit(X, classes(TARGET, 3))
    expected = model.predict_proba(NEW)
    save(compact(model), tmp_path / "model.npz")
    for copy in load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict_proba(NEW), expected)
    with pytest.raises(ValueError, match="made of cells"):
        to_onnx(model)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (dict(cell_size=3), "cell_size"),
        (dict(kernel="precomputed"), "Use SVR"),
        (dict(kernel=kernels.Spectrum()), "Use SVR"),
        (dict(loss="hinge"), "loss"),
        (dict(C=-1), "C"),
        (dict(max_time=0), "max_time"),
    ],
)
def test_bad_parameters_are_named(params, message):
    with pytest.raises(ValueError, match=message):
        LocalSVR(**SMALL | params).fit(X, TARGET)


def test_with_no_time_a_first_chunk_gives_the_low_rank_model(monkeypatch, capsys):
    monkeypatch.setattr(first_pass, "CHUNK", 400)
    model = LocalSVC(max_time=1e-9, verbose=True, cell_size=200).fit(X, TARGET > 0)
    assert model.n_samples_used_ == 400 and model.score(NEW, NEW_SIGNAL > 0) > 0.7
    assert not model.converged_
    assert "400/1000" in (bars := capsys.readouterr().err) and "4/4" in bars


def test_cells_shrink_to_what_the_time_allows():
    now = time.monotonic()
    pace = fitting._Pace(now - 1000, now + 1000, 50 * 1500**2)
    assert [pace.size(4096, left) for left in (5, 50, 10**6)] == [4096, 1024, 128]
    assert fitting._Pace(now - 1000, now - 500, 1).size(4096, 1) == 0


def test_cells_that_get_no_rows_leave_the_low_rank_model(monkeypatch):
    monkeypatch.setattr(fitting._Pace, "size", lambda *_: 0)
    model = LocalSVR(**SMALL).fit(X, TARGET)
    assert not model.converged_ and model.score(NEW, NEW_SIGNAL) > 0.5


def test_an_exact_fit_that_runs_out_of_time_names_the_local_one():
    with pytest.warns(UserWarning, match="LocalSVC is much quicker"):
        SVC(max_time=1e-9).fit(X, TARGET > 0)


@pytest.mark.parametrize("probability", [False, True])
def test_an_exact_fit_computes_little_of_k_after_its_time(monkeypatch, probability):
    """The clock is the count of the entries of K, at the rate that the solver assumes."""
    rows, clock = RANDOM.normal(size=(40_000, 3)), [0.0]
    y = rows[:, 0] + RANDOM.normal(size=40_000) > 0

    def timed(sums):
        def counted(self, columns, weights):
            clock[0] += 1e-9 * len(self) * len(columns)
            return sums(self, columns, weights)

        return counted

    for kind in HostRows, Accelerated:
        monkeypatch.setattr(kind, "sums", timed(kind.sums))
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    with pytest.warns(UserWarning, match="max_time"):
        SVC(max_time=0.9, probability=probability).fit(rows, y)
    assert 0.9 < clock[0] < 1


def test_the_workers_do_not_change_the_model_and_get_only_their_rows(monkeypatch):
    expected = LocalSVR(n_jobs=2, **SMALL).fit(X, TARGET).predict(NEW)
    sizes, fit_cell = [], fitting.fit_cell

    def measured(*arguments):
        sizes.append(len(pickle.dumps(arguments)))
        return fit_cell(*arguments)

    monkeypatch.setattr(fitting, "fit_cell", measured)
    assert_array_equal(LocalSVR(n_jobs=1, **SMALL).fit(X, TARGET).predict(NEW), expected)
    assert len(sizes) == 10 and max(sizes) < X.nbytes / 2


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_model_though_a_worker_is_killed(monkeypatch):
    expected, size = LocalSVR(**SMALL).fit(X, TARGET).predict(NEW), fitting._Pace.size
    options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with Client(**options) as client, joblib.parallel_config(backend="dask"):
        before = set(client.run(os.getpid).values())

        def killing(pace, whole, cells_left):
            if cells_left == 5:
                os.kill(min(before), signal.SIGKILL)
            return size(pace, whole, cells_left)

        monkeypatch.setattr(fitting._Pace, "size", killing)
        assert_array_equal(LocalSVR(**SMALL).fit(X, TARGET).predict(NEW), expected)
        client.wait_for_workers(2)
        assert set(client.run(os.getpid).values()) != before


@pytest.mark.slow
@parametrize_with_checks(
    [
        LocalSVC(tol=1e-9),
        LocalSVR(tol=1e-9),
        LocalSVC(cell_size=32, tol=1e-9),
        LocalSVR(cell_size=32, tol=1e-9),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)
