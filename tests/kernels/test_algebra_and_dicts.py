"""Constants, powers, `Periodic` and `OnColumns`; rows that are dicts; asymmetric kernels."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import svm
from sklearn.gaussian_process.kernels import ExpSineSquared
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel

from jaxsvm import SVC, SVR, GradientSearchCV, KernelPCA, OneClassSVM, fit_svc, load, save
from jaxsvm.kernels import (
    RBF,
    Constant,
    Kernel,
    Linear,
    OnColumns,
    Periodic,
    Precomputed,
    Spectrum,
    positive,
)

from reference import blobs

X, y = blobs()
SINES = ExpSineSquared(1.0, 3.0)
CASES = [
    ((Linear() / 2 + 1) ** 3, polynomial_kernel(X, degree=3, gamma=0.5, coef0=1)),
    (2 + Constant(3.0) * RBF(0.5), 2 + 3 * rbf_kernel(X, gamma=0.5)),
    (Periodic(2.0, 3.0), SINES(X[:, :1]) * SINES(X[:, 1:2]) * SINES(X[:, 2:])),
    (
        OnColumns(Periodic(2.0, 3.0), 0) + OnColumns(RBF(), slice(1, 3)),
        SINES(X[:, :1]) + rbf_kernel(X[:, 1:], gamma=1),
    ),
    (OnColumns(Linear(), [True, False, True]), X[:, ::2] @ X[:, ::2].T),
]


@pytest.mark.parametrize(("kernel", "K"), CASES)
def test_values_fits_and_files(kernel, K, x64, tmp_path):
    assert_allclose(kernel(X), K, atol=1e-10)
    expected = svm.SVC(kernel="precomputed", tol=1e-8).fit(K, y).decision_function(K)
    for rows in X, sparse.hstack([sparse.csr_array(X), sparse.csr_array((len(X), 2000))], "csr"):
        save(SVC(kernel=kernel, tol=1e-8).fit(rows, y), tmp_path / "model.npz")
        assert_allclose(load(tmp_path / "model.npz").decision_function(rows), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [kernel for kernel, _ in CASES[:4]])
def test_derivatives_and_long_fits(kernel, x64):
    def margin(shift):
        return fit_svc(jax.tree.map(lambda a: a + shift, kernel), X, y, tol=1e-10).margin

    assert_allclose(
        jax.grad(margin)(0.0), (margin(1e-6) - margin(-1e-6)) / 2e-6, rtol=1e-3, atol=1e-6
    )
    rows = np.random.default_rng(0).normal(size=(2200, 3))
    K, labels = np.asarray(kernel(rows)), rows[:, 0] > 0
    expected = svm.SVC(kernel="precomputed").fit(K, labels).decision_function(K)
    assert_allclose(
        SVC(kernel=kernel).fit(rows, labels).decision_function(rows), expected, 0.02, 0.02
    )


def test_a_constant_joins_a_kernel_on_text():
    words = ["banana", "ananas"]
    assert_allclose(((Spectrum(2) + 1) ** 2)(words), (Spectrum(2)(words) + 1) ** 2)
    assert SVC(kernel=(Spectrum(2) + 1) ** 2).fit(words, [0, 1]).score(words, [0, 1]) == 1


@pytest.mark.slow
def test_a_search_refines_a_period_from_the_one_given():
    hours = np.random.default_rng(0).uniform(0, 100, (100, 1))
    search = GradientSearchCV(SVR(kernel=Periodic(period=[23.0]))).fit(
        hours, np.sin(hours[:, 0] * np.pi / 12)
    )
    assert search.best_params_["kernel__period"][0] == pytest.approx(24, abs=0.3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RBF() ** 0.5, "whole number"),
        (lambda: RBF() + -1, "constant must be one number, 0 or more"),
        (lambda: RBF() / -2, "0 or more"),
        (lambda: OnColumns(RBF(), [3])(X), r"\(3,\), in rows of shape \(3,\)"),
        (lambda: OnColumns(RBF(), "age")(X), "must be dicts"),
        (lambda: OnColumns(RBF(), []), "one or more"),
        (lambda: OnColumns(Precomputed(), [0]), "kernel on numbers"),
    ],
)
def test_bad_algebra_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


class ByGroup(Kernel):
    gamma: float = positive(1.0)

    def pair(self, a, b):
        similarities = jnp.eye(2) + 1
        distance = ((a["x"] - b["x"]) ** 2).sum()
        return similarities[a["group"], b["group"]] * jnp.exp(-self.gamma * distance)


GROUPS = np.arange(len(X)) % 3 // 2
ARRAYS, DICTS = (
    dict(x=X, group=GROUPS),
    [dict(group=int(g), x=[*x]) for x, g in zip(X, GROUPS, strict=True)],
)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("kernel", "K"),
    [
        (ByGroup(), (1 + (GROUPS[:, None] == GROUPS)) * rbf_kernel(X, gamma=1)),
        (OnColumns(RBF(), ["x", "group"]), rbf_kernel(np.c_[X, GROUPS], gamma=1)),
    ],
)
def test_rows_that_are_dicts(kernel, K, tmp_path):
    expected = svm.SVC(kernel="precomputed", tol=1e-8).fit(K, y).decision_function(K)
    for given, new in (ARRAYS, DICTS), (DICTS, ARRAYS):
        save(model := SVC(kernel=kernel, tol=1e-8).fit(given, y), tmp_path / "model.npz")
        for one in model, load(tmp_path / "model.npz", kernel=kernel):
            assert_allclose(one.decision_function(new), expected, atol=1e-5)
    for row, message in [
        (dict(x=[1, 2], group=0), "Row 0 .* shapes"),
        (dict(x=[1, 2, 3], group="a"), "'group' must hold numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict([row])
    with (
        pytest.raises(ValueError, match="had integers")
        if type(kernel) is ByGroup
        else nullcontext()
    ):
        model.predict([dict(x=[1, 2, 3], group=0.5)])
    with pytest.raises(TypeError, match="OnColumns"):
        SVC(kernel=RBF()).fit(DICTS, y)
    with pytest.raises(ValueError, match="DictVectorizer"):
        SVC().fit(DICTS, y)


@pytest.mark.slow
def test_dicts_in_the_search_the_machine_and_estimators_without_labels():
    search = GradientSearchCV(SVC(kernel=ByGroup(1e3)), max_evaluations=8).fit(ARRAYS, y)
    assert search.best_params_["kernel__gamma"] < 10 and search.score(ARRAYS, y) > 0.8
    found = search.best_estimator_.machine_.decision_function(ARRAYS)
    assert_allclose(found, search.decision_function(DICTS), atol=1e-3)
    kernel = OnColumns(RBF(), "x")
    found, expected = KernelPCA(2, kernel=kernel).fit(ARRAYS), KernelPCA(2, kernel=RBF()).fit(X)
    assert_allclose(found.transform(DICTS), expected.transform(X), atol=1e-8)
    found, expected = OneClassSVM(kernel=kernel).fit(ARRAYS), OneClassSVM(kernel=RBF()).fit(X)
    assert_allclose(found.score_samples(DICTS), expected.score_samples(X), atol=1e-2)


class Lopsided(Kernel):
    def pair(self, a, b):
        return jnp.exp(-((a - 0.5 * b) ** 2).sum())


def test_an_asymmetric_kernel_is_refused_and_rounding_is_not():
    K = rbf_kernel(X, 0.5 * X)
    for fit in (
        lambda: SVC(kernel=Lopsided() + RBF()).fit(X, y),
        lambda: SVC(kernel="precomputed").fit(K, y),
        lambda: SVC(kernel=lambda A, B: rbf_kernel(A, 0.5 * B)).fit(X, y),
        lambda: fit_svc(Lopsided(), X, y),
        lambda: fit_svc(Precomputed(), K, y),
    ):
        with pytest.raises(ValueError, match="not symmetric"):
            fit()
    assert SVC(kernel="precomputed").fit(rbf_kernel(X) + 1e-6 * K, y).converged_
