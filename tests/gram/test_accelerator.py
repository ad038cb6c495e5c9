"""The code for a GPU, on whatever device there is. Off a GPU, Pallas interprets its kernel."""

import re
from functools import partial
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
from jaxsvm.dual import backends, loops
from jaxsvm.dual.loops import descend_in_one_launch
from jaxsvm.dual.smo import Block
from jaxsvm.gram import programs
from jaxsvm.gram.accelerated import accelerated as on_devices
from jaxsvm.gram.cache import HostCache
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import RBF, Linear, Transformed
from jaxsvm.runtime import hardware
from jaxsvm.runtime.settings import own_settings
from jaxsvm.tuning import losses

import conditions
from reference import all_coefficients, blobs, optimality_gap


def gpu(megabytes=80_000):
    return SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": megabytes * 2**20})


@pytest.fixture(params=["bursts", "kernel"])
def accelerated(monkeypatch, request):
    """Programs are cached by shape, so those of the other sizes must go, before and after."""
    jax.clear_caches()
    interpreted = partial(descend_in_one_launch, interpret=True)
    loop = Mock(wraps=loops.in_bursts if request.param == "bursts" else interpreted)
    monkeypatch.setattr(loops, "on_any_device", loop)
    monkeypatch.setattr(hardware, "current", lambda: hardware.ACCELERATOR)
    yield
    jax.clear_caches()
    assert loop.called


def test_a_gpu_gets_its_own_sizes(monkeypatch):
    monkeypatch.setattr(hardware, "default_device", gpu)
    assert hardware.current() == hardware.ACCELERATOR._replace(memory=20_000)


def placements(monkeypatch, module, name):
    """The set that gains the devices of each result of this program."""
    found, program = set(), getattr(module, name)

    def watched(*arguments):
        result = program(*arguments)
        found.update(jax.tree.leaves(result)[0].devices())
        return result

    monkeypatch.setattr(module, name, watched)
    return found


@pytest.mark.slow_after_first
@pytest.mark.parametrize("width", [13, 130])
def test_an_estimator_takes_its_steps_on_the_cpu_and_its_products_on_the_device(monkeypatch, width):
    """On a CPU the wider rows would fill a cache on the host."""
    X, y = blobs(4200, width, distance=2 / width**0.5)
    monkeypatch.setattr(HostCache, "__init__", Mock(side_effect=AssertionError))
    steps = placements(monkeypatch, backends, "_compiled_smo")
    products = placements(monkeypatch, programs, "product_at")
    monkeypatch.setattr(hardware, "current", lambda: hardware.ACCELERATOR)
    with jax.default_device(jax.devices()[-1]):
        coef = all_coefficients(SVC(gamma=1 / width, tol=1e-6).fit(X, y), len(y))
    jax.clear_caches()
    assert (steps, products) == ({jax.devices("cpu")[0]}, {jax.devices()[-1]})
    assert steps != products
    assert optimality_gap(rbf_kernel(X, gamma=1 / width), y, coef, 1.0) <= 2e-6


@pytest.mark.parametrize("n", [2047, 2049])
def test_the_values_of_many_classes_are_summed_on_the_device(monkeypatch, n):
    X, y = blobs(2100, 13, distance=0)[0], np.arange(2100) % 5
    model = SVC(gamma=0.1, decision_function_shape="ovo").fit(X, y)
    products = placements(monkeypatch, programs, "product_at")
    monkeypatch.setattr(programs, "gram_at", Mock(side_effect=AssertionError))
    monkeypatch.setattr(hardware, "current", lambda: hardware.ACCELERATOR)
    with jax.default_device(jax.devices()[-1]):
        found = model.decision_function(X[:n])
    assert products == {jax.devices()[-1]}
    assert_allclose(found, conditions.expansions(model, X, y, X[:n]), atol=1e-10)


def test_a_round_moves_one_block_and_no_rows(monkeypatch):
    X, y = blobs(4200, 130, distance=2 / 130**0.5)
    moved = {"gram_at": [], "product_at": []}

    def watched(program, calls, *arguments):
        result, leaves = program(*arguments), jax.tree.leaves(arguments)
        calls.append((sum(a.nbytes for a in leaves if type(a) is np.ndarray), result.nbytes))
        return result

    for name, calls in moved.items():
        monkeypatch.setattr(programs, name, partial(watched, getattr(programs, name), calls))
    monkeypatch.setattr(jax, "device_put", copies := Mock(wraps=jax.device_put))
    monkeypatch.setattr(hardware, "current", lambda: hardware.ACCELERATOR)
    with jax.default_device(jax.devices()[-1]):
        SVC(gamma=1 / 130, C=0.1).fit(X, y)
    assert copies.call_count == 1
    assert np.all(np.max(moved["gram_at"], 0) <= [2**14, 2**22])
    assert np.all(np.max(moved["product_at"], 0) <= [2**17, 2**17])


@pytest.mark.parametrize("shape", [(2048, 256), (2049, 257)])
def test_a_part_of_k_is_computed_on_the_device(monkeypatch, shape):
    X = blobs(2100, 13)[0]
    blocks = placements(monkeypatch, programs, "gram_at")
    monkeypatch.setattr(hardware, "current", lambda: hardware.ACCELERATOR)
    with jax.default_device(jax.devices()[-1]):
        rows = on_devices(HostRows.of(RBF(np.float64(0.1)), X), np.float64)
        found = rows[: shape[0]].gram(rows[-shape[1] :])
    assert blocks == {jax.devices()[-1]}
    assert_allclose(found, rbf_kernel(X[: shape[0]], X[-shape[1] :], gamma=0.1), atol=1e-12)


def test_an_estimator_leaves_a_device_without_float64_for_the_cpu(monkeypatch):
    monkeypatch.setattr(hardware, "default_device", lambda: SimpleNamespace(platform="METAL"))
    with jax.default_device(jax.devices()[-1]), own_settings():
        assert jnp.zeros(1).devices() == {jax.devices("cpu")[0]}


@pytest.mark.slow
def test_an_accelerators_loop_keeps_two_groups_apart(accelerated):
    X, y = blobs(150, 11, distance=0.5)
    expected = svm.NuSVC(gamma=0.1, tol=1e-8).fit(X, y).decision_function(X)
    found = fit_nu_svc(RBF(0.1), X, y, tol=1e-5).decision_function(X)
    assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("narrow", "wide", "groups", "size"),
    [("f4", "f4", 1, 1024), ("f4", "f8", 2, 192), ("f8", "f8", 1, 32)],
)
def test_the_loop_suits_the_device_that_it_is_compiled_for(
    monkeypatch, x64, narrow, wide, groups, size
):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    low, high = np.ones(size, narrow), np.ones(size, wide)
    block = Block(np.diag(low), low, -high, high, np.ones((groups, size), bool))

    def lowered(platform):
        loop = jax.jit(lambda *given: loops.on_any_device(*given))
        traced = loop.trace(block, high, low, low[0], np.int32(9))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        return text.count("stablehlo.while"), text.count("custom_call @mosaic_gpu")

    monkeypatch.setattr(loops, "_runs_pallas", lambda: False)
    on_cpu = 1 + (groups > 1), 0  # There the groups take turns in a loop.
    assert (lowered("cpu"), lowered("cuda")) == (on_cpu, (2, 0))
    if jax.__version_info__ >= (0, 10):  # Pallas had another interface, which is never called.
        monkeypatch.setattr(loops, "_runs_pallas", lambda: True)
        assert (lowered("cpu"), lowered("cuda")) == (on_cpu, (0, 1))


class Own(jaxsvm.kernels.Kernel):
    scale: float

    def pair(self, a, b):
        return (self.scale * a @ b + 1) ** 2


class OwnGram(Own):
    def gram(self, A, B):
        return (self.scale * A @ B.T + 1) ** 2


X, y = blobs()
PROGRAMS = {
    "svc": lambda g: fit_svc(RBF(g), X, y).decision_function(X),
    "linear": lambda g: fit_svc(Linear(), g * X, y).intercept,
    "svr": lambda g: jaxsvm.fit_nu_svr(RBF(g), X, y).primal_objective,
    "one class": lambda g: jaxsvm.fit_one_class(RBF(g), X).primal_objective,
    "own kernel": lambda g: fit_svc(Own(g), X, y).decision_function(X),
    "own gram": lambda g: fit_svc(OwnGram(g), X, y).decision_function(X),
    "own function": lambda g: Transformed(RBF(), lambda W, x: x @ W, g * np.eye(3))(X),
    "losses": lambda g: losses.balanced_error(g * X[:, 0], y, jnp.ones(len(y))),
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
