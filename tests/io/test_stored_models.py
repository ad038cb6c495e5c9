"""What a pickle, a file and a compact copy hold, and what they can still do."""

import copy
import json
import os
import pickle
from functools import partial

import jax
import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.base import RegressorMixin, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsvm
from jaxsvm import SVC, SVDD, SVR, compact, keep_rows, kernels, tuning
from jaxsvm.estimators.steps import Steps

import saved_models
from reference import blobs, line, values

X, y = blobs(distance=2)
CLASSES = (np.arange(60) % 4 == 0) * 2 + y
PRECOMPUTED = kernels.Precomputed()
CASES = saved_models.MODELS | {
    "precomputed classes": (SVC(kernel="precomputed"), rbf_kernel(X), CLASSES),
    "scaled precomputed": (SVDD(kernel=2 * kernels.Precomputed()), rbf_kernel(X), None),
    "product of precomputed": (SVC(kernel=PRECOMPUTED * PRECOMPUTED), rbf_kernel(X), y),
    "function": (SVC(kernel=rbf_kernel), X, y),
    "function classes": (SVC(kernel=rbf_kernel), X, CLASSES),
    "function without support": (jaxsvm.SVR(kernel=rbf_kernel, epsilon=100), X, y),
    "function ball": (SVDD(kernel=rbf_kernel), X, None),
    "linear ball": (SVDD(kernel="linear"), X + 9, None),
    "linear quantiles": (jaxsvm.QuantileSVR(kernel="linear", quantile=[0.2, 0.7]), *line()),
    "linear components": (jaxsvm.KernelPCA(2, fit_inverse_transform=True), X + 9, None),
    "linear, many pairs": (SVC(kernel="linear"), np.tile(X, 30), np.arange(60) % 13),
    "narrow sparse": (SVC(), sparse.csr_matrix(X), CLASSES),
    "flat": (SVC(gamma=1e-9, C=1e7), X, y),
    "no support vector": (SVR(epsilon=99), X, y),
    "pipeline": (make_pipeline(StandardScaler(), SVC()), X, y),
    "targets": (TransformedTargetRegressor(SVR(), transformer=StandardScaler()), *line()),
    "grid": (GridSearchCV(SVC(), {"C": [1, 2]}, cv=2), X, y),
}
COMPILED = "Primal", "Auto", "KernelICA", "SVC_strings", "SVR_trees", "KernelPCA_strings"


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def saved_bytes(model, folder, **options):
    jaxsvm.save(model, folder / "model", **options)
    return (folder / "model").read_bytes()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * n.startswith(COMPILED)) for n in CASES]
)
def test_the_outputs_are_the_same(name, tmp_path):
    model, rows, targets = CASES[name]
    model = clone(model).fit(rows, targets)
    before = pickle.dumps(keep_rows(model))
    small = compact(model)
    copies = [small, compact(small), pickled(small), pickled(model)]
    if name in saved_models.MODELS:
        jaxsvm.save(small, tmp_path / "small.npz")
        copies.append(jaxsvm.load(tmp_path / "small.npz"))
    for method in (method for method in saved_models.METHODS if hasattr(model, method)):
        expected = getattr(model, method)(rows)
        for one in copies:
            found = getattr(one, method)(rows)
            if "linear" in repr(model) + name and expected.dtype.kind == "f":
                assert_allclose(found, expected, atol=1e-11, strict=True)
            else:
                assert_array_equal(found, expected, strict=True)
    if hasattr(model, "coef_"):
        assert abs(small.coef_ - model.coef_).max() < 1e-12 and type(small.coef_) is type(
            model.coef_
        )
    assert len(pickle.dumps(small)) <= len(before) == len(pickle.dumps(keep_rows(model)))


def rows_in(stored, rows):
    return [i for i, row in enumerate(rows) if row.tobytes() in stored]


@pytest.mark.parametrize("kernel", ["rbf", "linear", rbf_kernel], ids=["rbf", "linear", "function"])
def test_no_other_row_is_kept(kernel, tmp_path):
    rows, labels = blobs(400, distance=3)
    model = SVC(kernel=kernel).fit(rows, labels)
    support, origin = sorted(model.support_), model._machine.origin
    moved = rows - origin if np.any(origin) else rows[:0]
    assert rows_in(pickle.dumps(compact(model)), rows) == ([] if kernel == "linear" else support)
    for stored in pickle.dumps(model), saved_bytes(model, tmp_path):
        assert rows_in(stored, rows) == support and not rows_in(stored, moved)
    for stored in pickle.dumps(keep_rows(model)), saved_bytes(model, tmp_path, keep_rows=True):
        assert len({*rows_in(stored, rows), *rows_in(stored, moved)}) == len(rows)


@pytest.mark.parametrize(
    "whole",
    [
        jaxsvm.GradientSearchCV(SVC(), cv=2, max_evaluations=2),
        GridSearchCV(make_pipeline(SVC()), {"svc__C": [1]}, cv=2),
        pytest.param(jaxsvm.AutoSVC(), marks=pytest.mark.slow),
    ],
    ids=lambda whole: type(whole).__name__,
)
def test_an_estimator_around_an_svm_keeps_the_rows_only_if_asked(whole):
    def svm_of(fitted):
        return Steps(fitted.best_estimator_).last

    whole = clone(whole).fit(X, y)
    rows = svm_of(whole)._machine.rows
    others = np.delete(np.arange(len(X)), svm_of(whole).support_)
    assert len(others) and not rows_in(pickle.dumps(whole), [*rows[others], *X[others]])
    assert_array_equal(svm_of(pickled(keep_rows(whole))).slack_, svm_of(whole).slack_)
    assert not hasattr(svm_of(pickled(whole)), "slack_")


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix], ids=["dense", "sparse"])
@pytest.mark.parametrize("task", ["two classes", "four classes", "regression"])
@pytest.mark.parametrize("n", [200, 1000])
def test_it_is_about_as_large_as_scikit_learns(form, task, n, tmp_path):
    rows, labels = blobs(n)
    targets = {"two classes": labels, "four classes": labels + 2 * (rows[:, 1] > 0)}
    kinds = (SVC, svm.SVC) if task in targets else (SVR, svm.SVR)
    targets = targets.get(task, np.sin(3 * rows[:, 0]))
    ours, theirs = (kind(gamma=0.5).fit(form(rows), targets) for kind in kinds)
    limit = 1.2 * len(pickle.dumps(theirs))
    assert len(pickle.dumps(ours)) <= limit and len(saved_bytes(ours, tmp_path)) <= limit
    assert limit < len(pickle.dumps(keep_rows(ours)))
    if task == "two classes" and n == 1000:
        assert len(pickle.dumps(compact(ours))) <= len(pickle.dumps(theirs))


WITH_MACHINES = [
    name
    for name, (model, *_) in CASES.items()
    if "warm_start" in model.get_params(deep=False) and not name.startswith("Primal")
]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", WITH_MACHINES)
def test_a_stored_machine_has_the_same_values_and_derivatives(name, x64):
    model, rows, targets = CASES[name]
    model = clone(model).fit(rows, targets)
    rows = rbf_kernel(rows) if model.kernel is rbf_kernel else rows
    whole, stored = model.machine_, pickled(model).machine_
    for method in filter(partial(hasattr, whole), ("decision_function", "predict", "pairwise")):
        assert_allclose(getattr(stored, method)(rows), getattr(whole, method)(rows), atol=1e-9)
    for part in saved_models.ATTRIBUTES:
        if part in ("slack", "margin", "primal_objective", "dual_objective"):
            with pytest.raises(AttributeError, match="this model dropped"):
                getattr(stored, part)
        elif hasattr(whole, part):
            assert_allclose(getattr(stored, part), getattr(whole, part), atol=1e-9, err_msg=part)

    def slopes(machine):
        def total(machine, rows):
            return (machine.decision_function(rows) ** 2).sum()

        by_machine, by_rows = jax.grad(total, (0, 1), allow_int=True)(machine, rows + 0.01)
        return jax.tree.leaves(by_machine.kernel), by_rows

    if isinstance(rows, np.ndarray):
        jax.tree.map(partial(assert_allclose, rtol=1e-6, atol=1e-8), slopes(stored), slopes(whole))


@pytest.mark.parametrize(
    ("model", "targets"),
    [
        (SVC(C=5), y),
        (SVC(C=5, class_weight={1: 3}), CLASSES),
        (jaxsvm.NuSVC(nu=0.3), y),
        (jaxsvm.NuSVC(nu=0.2), CLASSES),
        (SVR(), X[:, 0]),
        (jaxsvm.NuSVR(), X[:, 0]),
        (jaxsvm.OneClassSVM(), None),
        (SVDD(), None),
        (jaxsvm.QuantileSVR(quantile=[0.2, 0.7]), X[:, 0]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_stored_model_starts_as_warm_as_the_one_in_memory(model, targets):
    model = clone(model).set_params(tol=1e-6).fit(X, targets)
    cold, warm = model.steps_, dict(warm_start=True, tol=1e-3)
    assert pickled(model).set_params(**warm).fit(X, targets).steps_ == 0 < cold
    warm |= {name: 1.1 * getattr(model, name) for name in ("C", "nu") if hasattr(model, name)}
    stored, whole = (one.set_params(**warm).fit(X, targets) for one in (pickled(model), model))
    assert stored.steps_ <= 1.2 * whole.steps_ + 2
    assert_allclose(stored._values(X), whole._values(X), atol=1e-2)


class Bands(jaxsvm.Formulation):
    """A regression whose loss is the mean of four tubes, with a variable for each side."""

    def dual(self, X, y, weights):
        n, widths = len(y), np.linspace(0, 1, 4)
        upper = np.tile(np.repeat([0.25, 0], 4), n)
        linear = (y[:, None] - np.r_[widths, -widths]).ravel()
        return dict(linear=linear, lower=upper - 0.25, upper=upper, rows=np.arange(n).repeat(8))


class BandedSVR(RegressorMixin, jaxsvm.FormulationEstimator):
    formulation = Bands


def test_a_stored_formulation_starts_warm_with_several_variables_a_row():
    model = BandedSVR(tol=1e-6).fit(X, 3 * np.sin(X[:, 0]))
    warm = pickled(model).set_params(warm_start=True, tol=1e-3).fit(X, 3 * np.sin(X[:, 0]))
    assert warm.steps_ == 0 < model.steps_


def test_a_stored_machine_of_many_classes_is_as_small_as_its_model():
    model = pickled(SVC().fit(blobs(240)[0], np.arange(240) % 60))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(model.machine_))
    assert size < 2 * model.dual_coef_.nbytes


@pytest.mark.slow
def test_a_stored_machine_can_be_compiled_and_can_start_a_function():
    model = SVC(gamma=0.5, tol=1e-5).fit(X, y)
    machine = pickled(model).machine_
    found = jax.jit(lambda machine, rows: machine.decision_function(rows))(machine, X)
    assert_allclose(found, model.decision_function(X), atol=1e-5)
    assert jaxsvm.fit_svc(kernels.RBF(0.5), X, y, init=machine).steps == 0 < model.steps_


def test_what_needs_a_dropped_row_says_so(tmp_path):
    model = SVC().fit(X, y)
    stored = pickled(model)
    for refused in (
        lambda: stored.slack_,
        lambda: tuning.leave_one_out(stored.machine_),
        lambda: tuning.radius_margin(stored.machine_),
        lambda: keep_rows(stored),
        lambda: jaxsvm.save(stored, tmp_path / "model", keep_rows=True),
        lambda: pickled(jaxsvm.KernelPCA(2).fit(X)).X_fit_,
    ):
        with pytest.raises(ValueError, match=r"this model dropped.*keep_rows"):
            refused()
    assert_array_equal(stored.bounded_, model.bounded_, strict=True)
    assert_array_equal(stored.free_, model.free_, strict=True)
    for whole in copy.copy(model), copy.deepcopy(model), pickled(keep_rows(model)), model:
        assert_array_equal(whole.slack_, model.slack_)
    assert not hasattr(pickled(pickled(keep_rows(model))), "slack_")


@pytest.mark.slow
def test_workers_send_the_rows_back_only_if_asked():
    for model, kept in (SVC(), False), (keep_rows(SVC()), True):
        found = cross_validate(model, X, y, cv=2, n_jobs=2, return_estimator=True)
        assert [hasattr(one, "slack_") for one in found["estimator"]] == [kept, kept]


def test_a_newer_pickle_says_so():
    with pytest.raises(ValueError, match=r"format 99.*newer"):
        SVC().__setstate__(SVC().__getstate__() | {"_format": 99})


def test_what_needs_the_rows_says_so_until_the_next_fit():
    model = compact(SVC(kernel="linear", warm_start=True).fit(X, y))
    for name in "machine_", "slack_", "margin_", "dual_objective_", "support_", "dual_coef_":
        with pytest.raises(AttributeError, match="this model dropped"):
            getattr(model, name)
    model.predict(X)
    expected = SVC(kernel="linear").fit(X, 1 - y)
    assert_array_equal(model.fit(X, 1 - y).decision_function(X), expected.decision_function(X))
    assert_array_equal(model.slack_, expected.slack_)


def test_what_cannot_be_compacted_is_refused():
    with pytest.raises(NotFittedError):
        compact(SVC())
    with pytest.raises(TypeError, match="jaxsvm's, got SVC"):
        compact(svm.SVC().fit(X, y))


@pytest.mark.parametrize(
    "file", sorted(saved_models.FOLDER.glob("*/compact/*.npz")), ids=os.path.basename
)
def test_the_compact_files_and_pickles_of_every_format_open_whole(file):
    rows = saved_models.MODELS[file.stem.removesuffix("_libsvm")][1]
    expected = json.loads(file.with_suffix(".json").read_text())
    for model in jaxsvm.load(file), joblib.load(file.with_suffix(".joblib")):
        assert_allclose(values(model, rows), expected, atol=1e-9)
