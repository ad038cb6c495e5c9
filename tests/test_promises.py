"""The promises of docs/design.md that cut across the library."""

import gc
import signal
import subprocess
import sys
import threading
import time
import weakref

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import SVC, GradientSearchCV, NuSVC, fit_svc
from jaxsvm.kernels import RBF
from jaxsvm.runtime.settings import enable_x64

from reference import all_coefficients, blobs, compilations, dual_objective, optimality_gap

X, y = blobs()
LONG_X, LONG_Y = blobs(4200)  # too long for NumPy alone, so that the fit starts in float32


def two_distant_clouds():
    """Centring cannot help here, and float32 keeps no digit of the distances in the small cloud."""
    return LONG_X + 1e4 * (np.arange(4200) < 30)[:, None]


@pytest.mark.parametrize(
    ("rows", "C", "gamma", "tol"),
    [
        (LONG_X, 1, 0.5, 1e-3),
        (LONG_X, 1, 0.5, 1e-9),
        (LONG_X, 3e3, 0.02, 1e-3),
        (LONG_X, 10, 1e4, 1e-3),
        (two_distant_clouds(), 10, 0.5, 1e-3),
    ],
    ids=["plain", "tight tol", "huge C", "huge gamma", "distant rows"],
)
def test_the_answer_is_the_optimum_in_float64(rows, C, gamma, tol):
    ours, peer = (kind(C=C, gamma=gamma, tol=tol).fit(rows, LONG_Y) for kind in (SVC, svm.SVC))
    gram, coef = rbf_kernel(rows, gamma=gamma), all_coefficients(ours, 4200)
    assert optimality_gap(gram, LONG_Y, coef, C) <= 2 * tol
    best = dual_objective(gram, all_coefficients(peer, 4200))
    assert dual_objective(gram, coef) >= best * (1 - 1e-5)
    assert_allclose(ours.decision_function(rows), gram @ coef + ours.intercept_, atol=1e-5)


def test_predictions_follow_a_refit_and_keep_no_machine_alive():
    model = SVC(tol=1e-9)
    for labels in y, np.arange(60) % 3:
        expected = svm.SVC(tol=1e-9).fit(X, labels).decision_function(X)
        model.fit(X, labels)
        for rows in slice(None), slice(1):
            assert_allclose(model.decision_function(X[rows]), expected[rows], atol=1e-5)
    machine = weakref.ref(model.machine_)
    del model
    gc.collect()
    assert machine() is None


def test_a_hard_margin_beyond_one_block():
    with pytest.raises(ValueError, match="not separable"):
        SVC(kernel="linear", C=np.inf).fit(LONG_X, LONG_Y)
    # This margin is too thin for float32 to tell from none.
    rows = LONG_X.copy()
    rows[:, 0] = (abs(rows[:, 0]) * (np.arange(4200) >= 200) + 5e-4) * (2 * LONG_Y - 1)
    assert SVC(kernel="linear", C=np.inf).fit(rows, LONG_Y).score(rows, LONG_Y) == 1


@pytest.fixture
def interruptible():
    """A process started in the background inherits SIGINT as ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def search_at_one_c(model):
    return GradientSearchCV(model, bounds={"C": (1, 1)})


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("wrap", "classes"), [(clone, 2), (clone, 3), (search_at_one_c, 2)])
def test_ctrl_c_stops_a_fit_that_would_run_for_minutes(wrap, classes, interruptible):
    # With three classes, two pairs are quick and the last is not.
    labels = np.arange(300_000) % classes
    rows = blobs(len(labels), distance=0)[0] + (classes > 2) * 9 * (labels == 0)[:, None]
    model = wrap(SVC(gamma=1)).fit(X, labels[:60])
    before = model.decision_function(X)
    interrupt = threading.Timer(1, signal.raise_signal, [signal.SIGINT])
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        interrupt.start()
        model.fit(rows, labels)
    assert_array_equal(model.decision_function(X), before)
    assert time.monotonic() - began < 5


@pytest.mark.slow
def test_memory_follows_the_budget():
    n, features, cache_size = 100_000, 200, 1000

    def loss(gamma, X, y):
        return fit_svc(RBF(gamma), X, y, cache_size=cache_size).decision_function(X).sum()

    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(), (n, features), (n,)]]
    memory = jax.jit(jax.grad(loss)).lower(*shapes).compile().memory_analysis()
    copy_of_X = 4 * n * features  # the Gram matrix would be 500 of these
    assert memory.temp_size_in_bytes < cache_size * 2**20 + 8 * copy_of_X


@pytest.mark.slow
def test_importing_changes_nothing_global():
    script = """
import os, jax
before = dict(jax.config.values), dict(os.environ)
import sklearn.base
before = before[0], dict(os.environ)
import jaxsvm
from jaxsvm import *
assert (dict(jax.config.values), dict(os.environ)) == before
jax.config.update("jax_num_cpu_devices", 3)  # an error once a backend has started
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_estimators_give_float64_and_leave_x64_alone():
    plain = SVC().fit(X, y)
    assert not jax.config.jax_enable_x64
    with enable_x64(True):
        expected = SVC().fit(X, y).decision_function(X)
    assert_array_equal(plain.decision_function(X), expected, strict=True)
    assert expected.dtype == plain.dual_coef_.dtype == plain.margin_.dtype == np.float64


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "labels"), [(X, y), (LONG_X, LONG_Y)], ids=["short", "long"])
def test_an_estimator_compiles_once(rows, labels):
    # A tight fit has programs in float64, and a nearly flat kernel has its own.
    for gamma in 0.01, 0.8:
        SVC(C=10 / gamma, gamma=gamma, tol=1e-8).fit(rows, labels)
    SVC().fit(rows, labels).predict(rows)
    changes = [
        (0.01, "scale", 1e-3),
        (2, 1, 1e-8),
        (np.float32(3), np.float64(0.1), 1e-3),
        (1e3, 0.01, 1e-3),
    ]
    with compilations() as compiled:
        for fewer, (C, gamma, tol) in enumerate(changes):
            part = slice(3 * fewer, None)
            clone(SVC(C=C, gamma=gamma, tol=tol)).fit(rows[part], labels[part]).predict(rows[part])
        assert not compiled
        jax.jit(lambda value: value + 1)(0)
        assert compiled


@pytest.mark.slow
def test_the_same_call_gives_the_same_result_whatever_is_compiled_already():
    rows, labels, weights = LONG_X.copy(), LONG_Y.copy(), np.ones(4200)
    jax.clear_caches()
    first, second = (SVC(C=10).fit(rows, labels, weights) for _ in range(2))
    assert_array_equal(first.dual_coef_, second.dual_coef_)
    assert_array_equal(rows, LONG_X)
    assert_array_equal(labels, LONG_Y)
    assert (weights == 1).all()

    before = first.decision_function(X)
    rows[:] = 0
    assert_array_equal(first.decision_function(X), before)


def test_pairs_that_share_a_batch_keep_their_own_steps():
    # Classes 0 and 1 overlap, so only their pair needs a finer gap.
    labels = np.arange(60) % 3
    rows, model = X + 9 * (labels == 2)[:, None], NuSVC(nu=0.3, gamma=0.01)
    apart = clone(model).fit(rows - 9 * (labels == 0)[:, None], labels)
    assert model.fit(rows, labels).n_iter_[2] == apart.n_iter_[2]
    assert model.n_iter_[0] > 10 * apart.n_iter_[0]
