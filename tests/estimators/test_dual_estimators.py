"""The six dual estimators beside scikit-learn's, and inside its tools."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxsvm
from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM
from jaxsvm.kernels import Laplacian

from reference import blobs, values

X, y = blobs()
NEW = blobs(20, seed=1)[0]
CLASSES = np.arange(60) % 3
TASKS = [
    ("SVC", 2),
    ("SVC", 4),
    ("NuSVC", 2),
    ("NuSVC", 4),
    ("SVR", 0),
    ("NuSVR", 0),
    ("OneClassSVM", 0),
]
KERNELS = {
    "rbf": dict(gamma=0.4),
    "linear": dict(kernel="linear"),
    "poly": dict(kernel="poly", degree=2, coef0=1, gamma=0.3),
    "sigmoid": dict(kernel="sigmoid", gamma=0.01),
    "callable": dict(kernel=laplacian_kernel),
}


def random_problem(name, n_classes, seed):
    random = np.random.default_rng(seed)
    rows, labels = random.normal(size=(60, 3)), random.permutation(60) % max(n_classes, 1)
    rows += 1.5 * np.eye(4, 3)[labels] + 1
    targets = (
        labels * 3 if n_classes else np.sin(rows[:, 0]) + rows[:, 1] + random.normal(size=60) / 5
    )
    options = dict(C=random.uniform(0.5, 3)) if name in ("SVC", "SVR", "NuSVR") else {}
    options |= {} if name in ("SVC", "SVR") else dict(nu=random.uniform(0.75, 0.8))
    return rows, targets, random.uniform(0.5, 1.5, 60), options


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.PositiveSpectrumWarning")
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("name", "n_classes"), TASKS)
def test_values_and_attributes_match_scikit_learn(name, n_classes, kernel):
    rows, targets, weights, options = random_problem(name, n_classes, len(name + kernel))
    options |= KERNELS[kernel] | dict(tol=1e-10)
    ours, peer = (
        getattr(kind, name)(**options).fit(rows, targets, weights) for kind in (jaxsvm, svm)
    )
    for attribute in "support_", "n_support_", "shape_fit_", "fit_status_", "support_vectors_":
        assert_array_equal(getattr(ours, attribute), getattr(peer, attribute), strict=True)
    for attribute in "dual_coef_", "intercept_", "coef_", "offset_", "classes_", "class_weight_":
        assert hasattr(ours, attribute) == hasattr(peer, attribute)
        expected = getattr(peer, attribute, 0.0)
        assert_allclose(
            getattr(ours, attribute, 0.0),
            expected,
            atol=2e-3 * max(np.max(np.abs(expected)), 1),
            strict=True,
        )
    assert np.shape(ours.n_iter_) == np.shape(peer.n_iter_)
    assert_allclose(values(ours, NEW), values(peer, NEW), rtol=1e-3, atol=1e-3)
    assert_allclose(ours.primal_objective_, ours.dual_objective_, rtol=1e-6, atol=1e-8)
    if n_classes > 2:
        pairs = (model.set_params(decision_function_shape="ovo") for model in (ours, peer))
        assert_allclose(*(model.decision_function(NEW) for model in pairs), rtol=1e-3, atol=1e-3)
        assert_array_equal(ours.set_params(break_ties=False).predict(NEW), peer.predict(NEW))


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
def test_the_parameters_are_scikit_learns_but_for_the_listed_ones(name):
    ours, peer = getattr(jaxsvm, name)().get_params(), getattr(svm, name)().get_params()
    assert ours.keys() - peer.keys() <= {"loss", "max_time", "mesh", "warm_start", "probability"}
    assert {key for key in peer if ours[key] != peer[key]} <= {
        "cache_size",
        "break_ties",
        "probability",
    }


@pytest.mark.parametrize(("name", "n_classes"), TASKS)
def test_many_blocks_reach_libsvms_values(name, n_classes):
    rows = blobs(2400)[0]
    targets = (
        np.arange(2400) % n_classes if n_classes else np.sin(rows[:, 0]) + np.sin(np.arange(2400))
    )
    rows = rows + np.eye(4, 3)[targets] if n_classes else rows
    options = dict(nu=0.8) if name == "NuSVC" else {}
    ours, peer = (
        getattr(kind, name)(tol=1e-5, **options).fit(rows, targets) for kind in (jaxsvm, svm)
    )
    assert_allclose(values(ours, NEW), values(peer, NEW), atol=2e-3)


@pytest.mark.parametrize("model", [SVC(), SVR(), OneClassSVM(), SVDD()], ids=str)
def test_a_precomputed_kernel_and_a_kernel_object_give_one_model(model):
    model = clone(model).set_params(tol=1e-10)
    expected = values(clone(model).set_params(kernel=Laplacian(0.3)).fit(X, CLASSES), NEW)
    model.set_params(kernel="precomputed").fit(laplacian_kernel(X, gamma=0.3), CLASSES)
    assert_allclose(values(model, laplacian_kernel(NEW, X, 0.3)), expected, atol=1e-8)


def test_a_function_may_compare_any_objects():
    words = ["aaa", "aab", "abb", "bbb", "bb", "é"]

    def shared_letters(A, B):
        return [[sum(a.count(c) * b.count(c) for c in "abé") for b in B] for a in A]

    labels, new = [0, 0, 1, 1, 1, 2], ["ba", "éé"]
    ours = SVC(kernel=shared_letters, tol=1e-9).fit(words, labels)
    peer = svm.SVC(kernel="precomputed", tol=1e-9).fit(shared_letters(words, words), labels)
    expected = peer.decision_function(shared_letters(new, words))
    assert_allclose(ours.decision_function(new), expected, atol=1e-5)


def test_sparse_rows_give_sparse_attributes():
    ours, peer = (
        kind(kernel="linear", tol=1e-9).fit(sparse.csr_matrix(X), CLASSES)
        for kind in (SVC, svm.SVC)
    )
    for name in "support_vectors_", "dual_coef_", "coef_":
        assert_allclose(getattr(ours, name).toarray(), getattr(peer, name).toarray(), atol=1e-4)


def test_svdd_is_the_smallest_ball_even_where_the_diagonal_varies():
    rows, weights = X[:12] * [3, 1, 1] + 5, 1 + np.arange(12) % 3

    def distances(v):
        return ((rows - v[:3]) ** 2).sum(1)

    best = optimize.minimize(
        lambda v: v[3] + weights @ v[4:] / (0.3 * weights.sum()),
        np.r_[rows.mean(0), 50, np.zeros(12)],
        bounds=[(None, None)] * 4 + [(0, None)] * 12,
        constraints=dict(type="ineq", fun=lambda v: v[3] + v[4:] - distances(v)),
        tol=1e-12,
    )
    model = SVDD(kernel="linear", nu=0.3, tol=1e-10).fit(rows, sample_weight=weights)
    assert_allclose(np.r_[model.coef_[0], model.radius_**2], best.x[:4], atol=1e-5)
    assert_allclose([model.primal_objective_, model.dual_objective_], best.fun)
    assert_allclose(model.score_samples(rows), -distances(best.x), atol=1e-4)
    assert_allclose(model.intercept_, model.radius_**2 - (model.coef_**2).sum())

    inside, gram = model.decision_function(rows), rows @ rows.T
    model.set_params(kernel=lambda A, B: A @ B.T).fit(rows, sample_weight=weights)
    assert_allclose(model.decision_function(rows), inside, atol=1e-7)
    model.set_params(kernel="precomputed")
    assert_array_equal(model.fit_predict(gram, sample_weight=weights), np.where(inside < 0, -1, 1))
    with pytest.raises(ValueError, match="diagonal="):
        model.predict(gram)


def test_with_a_constant_diagonal_svdd_is_one_class():
    ball, plane = SVDD(nu=0.2, tol=1e-9).fit(X), svm.OneClassSVM(nu=0.2, tol=1e-9).fit(X)
    assert_allclose(ball.decision_function(NEW), plane.decision_function(NEW) * 2 / 12, atol=1e-6)


@pytest.mark.parametrize("kind", [OneClassSVM, SVDD])
def test_a_detectors_decision_is_exactly_its_score_less_its_offset(kind):
    model = kind(tol=1e-12).fit(X)
    assert_array_equal(model.decision_function(X), model.score_samples(X) - model.offset_)


FAMILY = [SVC(), NuSVC(nu=0.3), SVR(), NuSVR(), OneClassSVM(), SVDD()]


@pytest.mark.parametrize("model", FAMILY, ids=str)
def test_the_machine_can_be_compiled_and_takes_the_users_rows(model):
    model = clone(model).fit(X + 5, CLASSES)
    expected, method = values(model, NEW + 5), model.machine_.decision_function
    if hasattr(model, "classes_"):
        expected = model.set_params(decision_function_shape="ovo").decision_function(NEW + 5)
        method = model.machine_.pairwise
    assert_allclose(jax.jit(method)(NEW + 5), expected, rtol=1e-3, atol=1e-3)
    assert all(
        isinstance(leaf, np.ndarray | np.generic) for leaf in jax.tree.leaves(model.machine_)
    )
    assert_array_equal(
        np.flatnonzero(np.atleast_2d(model.free_ | model.bounded_).any(0)), np.sort(model.support_)
    )


@pytest.mark.parametrize("model", FAMILY, ids=str)
def test_a_warm_start_saves_steps_and_changes_no_result(model):
    cold = clone(model).set_params(gamma=0.51, tol=1e-4).fit(X, CLASSES)
    warm = clone(cold).set_params(gamma=0.5, warm_start=True).fit(X, CLASSES)
    assert warm.set_params(gamma=0.51).fit(X, CLASSES).steps_ < cold.steps_
    assert_allclose(values(warm, NEW), values(cold, NEW), atol=0.02)
    assert warm.fit(X, CLASSES).steps_ == 0
    fewer = (values(each.fit(X[:50], y[:50]), NEW) for each in (warm, cold))
    assert_allclose(*fewer, atol=0.02)


@pytest.mark.parametrize("model", FAMILY, ids=str)
def test_limits_end_a_fit_with_a_warning_and_a_usable_model(model):
    for limit, value in ("max_time", 1e-9), ("max_iter", 3):
        with pytest.warns(ConvergenceWarning, match=f"gap of .* raise {limit}"):
            stopped = clone(model).set_params(**{limit: value}).fit(X, CLASSES)
        assert not stopped.converged_ and np.isfinite(values(stopped, NEW)).all()


def excuses(model):
    if isinstance(model, NuSVC):
        return {"check_class_weight_classifiers": "its class weights leave no feasible nu"}
    return {}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@parametrize_with_checks(FAMILY, expected_failed_checks=excuses)
def test_scikit_learns_checks(estimator, check):
    if "equivalence" in repr(check):
        # These compare two fits to more digits than the default tol gives.
        estimator = clone(estimator).set_params(tol=1e-12)
    if isinstance(estimator, NuSVC) and "sparse_tag" in repr(check):
        # Its rows are mostly 0, and leave a margin only from about the default nu on.
        estimator = NuSVC()
    check(estimator)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: make_pipeline(StandardScaler(), model),
        lambda model: GridSearchCV(model, {"gamma": [0.1, 1]}, cv=2, n_jobs=2),
        lambda model: CalibratedClassifierCV(model, ensemble=False),
        OneVsRestClassifier,
    ],
    ids=["Pipeline", "GridSearchCV", "CalibratedClassifierCV", "OneVsRestClassifier"],
)
def test_inside_scikit_learns_tools(wrap):
    rows = X + 2 * np.eye(3)[CLASSES]
    ours, peer = (wrap(kind(tol=1e-9)).fit(rows, CLASSES) for kind in (SVC, svm.SVC))
    method = "decision_function" if hasattr(peer, "decision_function") else "predict_proba"
    assert_allclose(getattr(ours, method)(NEW), getattr(peer, method)(NEW), atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "kernel"),
    [
        (
            pd.DataFrame(X, columns=list("abc")),
            lambda A, B: rbf_kernel(A[["a", "b"]], B[["a", "b"]]),
        ),
        ((X > 0).astype(int), lambda A, B: np.eye(2)[A[:, None], B].sum(-1)),
        (np.where(X > 2, np.nan, X), lambda A, B: rbf_kernel(np.nan_to_num(A), np.nan_to_num(B))),
        (
            np.where(X > 0, "p", "n").tolist(),
            lambda A, B: np.equal(np.array(A)[:, None], B).sum(-1),
        ),
    ],
    ids=["column names", "integers", "missing values", "tokens"],
)
def test_a_function_gets_the_rows_as_they_are(rows, kernel, tmp_path):
    ours, peer = SVC(kernel=kernel, tol=1e-9).fit(rows, y), svm.SVC(kernel="precomputed", tol=1e-9)
    expected = peer.fit(kernel(rows, rows), y).decision_function(kernel(rows[:9], rows))
    jaxsvm.save(ours, tmp_path / "model")
    for model in ours, jaxsvm.load(tmp_path / "model", kernel=kernel):
        assert_allclose(model.decision_function(rows[:9]), expected, atol=1e-5)
