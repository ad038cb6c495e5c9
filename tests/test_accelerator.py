"""The code for a GPU, on whatever device there is. Off a GPU, Pallas interprets its kernel."""

import re
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

import jaxsvm
from jaxsvm import SVC, features, fit_nu_svc, fit_primal, fit_svc, tuning
from jaxsvm.dual import pallas
from jaxsvm.dual.pallas import descend_in_one_launch
from jaxsvm.dual.smo import Block
from jaxsvm.kernels import RBF, Linear, hardware

from reference import all_coefficients, blobs, optimality_gap


def gpu(megabytes=80_000):
    return SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": megabytes * 2**20})


@pytest.fixture
def accelerated(monkeypatch):
    """Programs are cached by shape, so those of the other sizes must go, before and after."""
    jax.clear_caches()
    launch = Mock(wraps=descend_in_one_launch)
    monkeypatch.setattr(pallas, "descend_in_one_launch", launch)
    monkeypatch.setattr(hardware, "current", lambda: hardware.ACCELERATOR._replace(one_launch=True))
    yield
    jax.clear_caches()
    assert launch.called


def test_a_gpu_gets_its_own_sizes_and_the_kernel_only_on_request(monkeypatch):
    monkeypatch.setattr(hardware, "default_device", gpu)
    monkeypatch.delenv("JAXSVM_PALLAS", raising=False)
    assert hardware.current() == hardware.ACCELERATOR._replace(memory=20_000)
    monkeypatch.setenv("JAXSVM_PALLAS", "1")
    assert hardware.current().one_launch


@pytest.mark.slow
def test_an_estimator_reaches_the_optimum_with_a_gpus_sizes_and_kernel(accelerated):
    X, y = blobs(4200, 13, distance=0.5)
    coef = all_coefficients(SVC(gamma=0.1, tol=1e-6).fit(X, y), len(y))
    assert optimality_gap(rbf_kernel(X, gamma=0.1), y, coef, 1.0) <= 2e-6


@pytest.mark.slow
def test_the_kernel_keeps_two_groups_apart(accelerated):
    X, y = blobs(100, 11, distance=0.5)
    expected = svm.NuSVC(gamma=0.1, tol=1e-8).fit(X, y).decision_function(X)
    found = fit_nu_svc(RBF(0.1), X, y, tol=1e-5).decision_function(X)
    assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("narrow", "wide", "groups"), [("f4", "f4", 1), ("f4", "f8", 2), ("f8", "f8", 1)]
)
def test_the_kernel_lowers_to_one_call_for_cuda(monkeypatch, x64, narrow, wide, groups):
    monkeypatch.setattr(hardware, "default_device", gpu)
    low, high = np.ones(1024, narrow), np.ones(1024, wide)
    block = Block(np.diag(low), low, -high, high, [low > 0] * groups)
    traced = jax.jit(descend_in_one_launch).trace(block, high, low, low[0], np.int32(9))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 1 and "stablehlo.while" not in text


class Own(jaxsvm.kernels.Kernel):
    scale: float

    def pair(self, a, b):
        return (self.scale * a @ b + 1) ** 2


X, y = blobs()
PROGRAMS = {
    "svc": lambda g: fit_svc(RBF(g), X, y).decision_function(X),
    "linear": lambda g: fit_svc(Linear(), g * X, y).intercept,
    "svr": lambda g: jaxsvm.fit_nu_svr(RBF(g), X, y).primal_objective,
    "one class": lambda g: jaxsvm.fit_one_class(RBF(g), X).primal_objective,
    "own kernel": lambda g: fit_svc(Own(g), X, y).decision_function(X),
    "folds": lambda g: tuning.cv_loss(
        lambda *data, **given: jaxsvm.fit_multiclass(RBF(g), *data, n_classes=2, **given), X, y
    ),
    "primal": lambda g: fit_primal(g * X, y, loss="squared_hinge").decision_function(X),
    "maps": lambda g: features.nystroem(RBF(g), X, X[:9]),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_product_has_full_precision_and_none_calls_the_host(name):
    text = jax.jit(jax.grad(lambda g: jnp.sum(PROGRAMS[name](g)))).lower(0.5).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []
    assert "callback" not in text
