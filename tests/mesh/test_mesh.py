"""The functions on four devices, against one device and the optimality conditions."""

import pickle
import re
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics.pairwise import rbf_kernel

import jaxsvm
from jaxsvm import Status, fit_multiclass, fit_primal, fit_svc, shard_rows, tuning
from jaxsvm.kernels import RBF, Precomputed

import exchanges
from reference import blobs, dual_objective, optimality_gap, primal_objective

pytestmark = pytest.mark.usefixtures("x64")

X, y = blobs()
NEW = blobs(7, seed=1)[0]


def held_out(fit, gamma, C):
    machine = fit(RBF(gamma), C=C, tol=1e-9)
    return (machine.decision_function(NEW) ** 2).sum(), machine.dual_objective


def with_gradient(fit):
    return jax.jit(jax.value_and_grad(partial(held_out, fit), (0, 1), has_aux=True))


def assert_close(found, expected, rtol=1e-6):
    jax.tree.map(partial(assert_allclose, rtol=rtol, atol=1e-8), found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "n", "options"),
    [
        (fit_svc, 1502, dict(cache_size=1)),  # too little to factor the free rows
        (jaxsvm.fit_nu_svr, 58, {}),
    ],
    ids=["many blocks", "two groups and two variables a row"],
)
def test_objectives_and_hypergradients_are_those_of_one_device(mesh, function, n, options):
    X, y = blobs(n)
    order = y.argsort()  # so that a device may see only one class
    X, y = X[order], y[order] + (function is not fit_svc) * X[order, 0]
    rows, targets, weights = shard_rows(mesh, X, y)
    spread = partial(function, X=rows, y=targets, sample_weight=weights, mesh=mesh, **options)
    expected = with_gradient(partial(function, X=X, y=y))(2.0, 8.0)
    assert_close(with_gradient(spread)(2.0, 8.0), expected)


@pytest.mark.slow
def test_a_sharded_cache_of_sparse_rows_reaches_the_optimum_and_resumes(mesh):
    X, y = blobs(2501, 16, distance=0.25)
    rows, labels, weights = shard_rows(mesh, sparse.csr_array(X), y)
    fit = partial(fit_svc, RBF(0.1), rows, labels, C=5, sample_weight=weights, cache_size=42)
    early = fit(tol=1e-6, max_steps=2000, mesh=mesh)
    assert early.status == Status.OUT_OF_STEPS
    machine = fit(tol=1e-6, init=np.asarray(early.dual_coef), mesh=mesh)
    coef = np.asarray(machine.dual_coef)
    assert machine.converged and not coef[2501:].any()
    assert optimality_gap(rbf_kernel(X, gamma=0.1), y, coef[:2501], 5.0) <= 1e-6
    assert machine.steps < fit(tol=1e-6, mesh=mesh).steps


@pytest.mark.slow
def test_failures_are_data_on_every_device(mesh):
    fit = partial(fit_svc, RBF(0.5), mesh=mesh)
    spoilt = np.where(np.arange(60)[:, None] == 59, np.nan, X)
    assert jax.jit(fit)(spoilt, y).status == Status.NON_FINITE
    assert jax.jit(fit)(X, y, sample_weight=np.r_[np.ones(59), -1]).status == Status.INFEASIBLE
    assert fit(np.r_[X[:59], X[:1]], y, C=np.inf).status == Status.INFEASIBLE
    long = np.full((1100, 3), np.nan), np.arange(1100) % 2
    assert jax.jit(fit_svc)(RBF(0.5), *long).status == Status.NON_FINITE
    # No variable is free, so the intercept lies between rows of two devices.
    assert_allclose(fit(X, y, C=1e-3).intercept, fit(X, y, C=1e-3, mesh=None).intercept)


@pytest.mark.slow
def test_a_precomputed_matrix_on_a_mesh_of_two_axes():
    gram = rbf_kernel(X, gamma=0.5)
    machine = fit_svc(Precomputed(), gram, y, tol=1e-8, mesh=jax.make_mesh((2, 2), ("a", "b")))
    assert optimality_gap(gram, y, machine.dual_coef, 1.0) <= 1e-8
    assert_allclose(
        machine.decision_function(gram[:1]), gram[:1] @ machine.dual_coef + machine.intercept
    )


@pytest.mark.slow
@pytest.mark.parametrize("context", [False, True], ids=["typed rows", "set_mesh"])
def test_explicit_axes(mesh, context):
    rows, labels = jax.device_put((X, y), NamedSharding(mesh, PartitionSpec("rows")))

    @jax.jit
    def fitted(rows, labels):
        machine = fit_svc(RBF(0.5), rows, labels, tol=1e-8, mesh=mesh)
        return machine.dual_coef, machine.decision_function(rows) * labels

    with jax.set_mesh(mesh) if context else nullcontext():
        coef, values = jax.device_get(fitted(rows, labels))
    gram = rbf_kernel(X, gamma=0.5)
    assert optimality_gap(gram, y, coef, 1.0) <= 1e-8
    assert np.ptp((values - gram @ coef)[y > 0]) < 1e-12


def test_a_sweep_gives_each_device_lanes_of_its_own(mesh):
    def sweep(Cs, mesh):
        return jax.vmap(lambda C: fit_svc(RBF(0.5), X, y, C=C, tol=1e-8, mesh=mesh).dual_coef)(Cs)

    Cs = np.geomspace(0.1, 10, 5)
    program = jax.jit(partial(sweep, mesh=mesh)).lower(Cs).compile()
    assert exchanges.in_loops(program) == (0, 0) and "f64[2,60]" in program.as_text()
    for C, coef in zip(Cs, np.asarray(program(Cs)), strict=True):
        assert optimality_gap(rbf_kernel(X, gamma=0.5), y, coef, C) <= 1e-8


def test_a_sweep_over_weights_needs_no_jit_and_no_even_number_of_lanes(mesh):
    copies = np.random.default_rng(0).integers(0, 3, (5, 60)).astype(float)
    machines = jax.vmap(lambda w: fit_svc(RBF(0.5), X, y, sample_weight=w, mesh=mesh))(copies)
    for weights, coef in zip(copies, np.asarray(machines.dual_coef), strict=True):
        assert optimality_gap(rbf_kernel(X, gamma=0.5), y, coef, weights) <= 1e-3


@pytest.mark.slow
def test_folds_and_their_gradient_are_those_of_one_device(mesh):
    def loss(gamma, X, y, weights=None, mesh=None):
        fit = partial(fit_svc, RBF(gamma), tol=1e-9)
        return tuning.cv_loss(fit, X, y, sample_weight=weights, mesh=mesh)

    both = jax.jit(jax.value_and_grad(loss), static_argnames="mesh")
    *data, weights = shard_rows(mesh, X, y)
    gamma = weights.mean() / 2  # on the mesh, as it is after a step of a descent
    assert_close(both(gamma, *data, weights, mesh=mesh), both(0.5, X, y))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="set a mesh with automatic axes"):
        loss(0.5, X, y, mesh=mesh)


def test_folds_refuse_rows_that_are_split_over_explicit_axes(mesh):
    with jax.set_mesh(mesh):
        rows, labels, _ = shard_rows(mesh, X, y)
    for of_fit, of_folds in (mesh, None), (None, mesh):
        with pytest.raises(ValueError, match="explicit axes"):
            tuning.cv_loss(partial(fit_svc, RBF(), mesh=of_fit), rows, labels, mesh=of_folds)


@pytest.mark.slow
def test_each_class_against_the_rest_is_that_of_one_device(mesh):
    def score(gamma, mesh):
        machine = fit_multiclass(RBF(gamma), X, np.arange(60) % 3, C=gamma, tol=1e-9, mesh=mesh)
        return (machine.decision_function(NEW) ** 2).sum()

    both, gamma = jax.value_and_grad(score), shard_rows(mesh, X)[1].mean() / 2
    assert_close(both(gamma, mesh), both(0.5, None))


@pytest.mark.slow
def test_a_machine_is_not_tied_to_its_mesh(mesh):
    machine = fit_svc(RBF(0.5), X, y, mesh=mesh)
    expected = rbf_kernel(NEW, X, gamma=0.5) @ machine.dual_coef + machine.intercept
    assert_close(machine.decision_function(jax.device_put(NEW, jax.devices()[1])), expected)
    assert_close(pickle.loads(pickle.dumps(machine)).decision_function(NEW), expected)
    for devices in jax.devices()[:2], jax.devices()[::-1]:
        resumed = fit_svc(machine.kernel, X, y, init=machine, mesh=Mesh(devices, ("rows",)))
        assert resumed.converged and int(resumed.steps) < int(machine.steps)


@pytest.mark.slow
def test_arguments_that_are_tied_to_one_device_come_to_the_mesh(mesh):
    def intercept(gamma, C, X, weights, mesh):
        options = dict(C=C, sample_weight=weights, tol=1e-9, max_steps=tied(10_000), mesh=mesh)
        return fit_svc(RBF(gamma), X, y, **options).intercept

    tied = partial(jax.device_put, device=jax.devices()[1])
    arguments, slopes = tied((0.5, 2.0, X, np.ones(60))), jax.grad(intercept, (0, 1, 2, 3))
    assert_close(slopes(*arguments, mesh), slopes(*arguments, None))
    lanes = tied(np.linspace(1, 2, 180).reshape(3, 60))
    sweep = jax.vmap(intercept, (None, None, None, 0, None))
    assert_close(sweep(*arguments[:3], lanes, mesh), sweep(*arguments[:3], lanes, None))
    folds = partial(tuning.cv_loss, partial(fit_svc, RBF(0.5), tol=1e-9), tied(X), tied(y))
    assert_close(folds(mesh=mesh), folds())


@pytest.mark.slow_after_first
@pytest.mark.parametrize("cache_size", [1000, 1e-4], ids=["pairs dealt", "rows spread"])
def test_pairs_of_classes_are_those_of_one_device(mesh, cache_size):
    fit = partial(fit_multiclass, RBF(0.5), X, np.arange(60) % 3, strategy="ovo", tol=1e-9)
    found, expected = fit(mesh=mesh, cache_size=cache_size), fit()
    assert found.converged
    assert_close(found.pairwise(NEW), expected.pairwise(NEW))


@pytest.mark.slow
def test_the_primal_trainer_on_whole_batches_and_on_shuffled_ones(mesh):
    def objective(C, mesh):
        options = dict(loss="squared_hinge", batch_size=60, epochs=50)
        return fit_primal(X, y, C=C, mesh=mesh, **options).history[-1]

    both = jax.value_and_grad(objective)
    assert_close(both(2.0, mesh), both(2.0, None))
    machine = fit_primal(X, y, mesh=mesh)
    best = dual_objective(X @ X.T, fit_svc(jaxsvm.kernels.Linear(), X, y).dual_coef)
    assert primal_objective(machine.coef, machine.intercept, X, y) < 1.005 * best


@pytest.mark.slow
def test_memory_falls_with_the_devices_and_exchanges_do_not_grow_with_the_rows():
    programs = {
        (n, devices): exchanges.compiled_fit(n, 256, devices, cache_size=4096)
        for n, devices in [(2**18, 2), (2**18, 4), (2**19, 4)]
    }
    two, four = (exchanges.memory(programs[2**18, devices]) for devices in (2, 4))
    assert two > 4096 * 2**20 / 2 and four < 0.52 * two
    short, long = (exchanges.in_loops(programs[n, 4]) for n in (2**18, 2**19))
    assert short == long and short.bytes > 1024 * 256 * 4
    assert max(exchanges.sizes(programs[2**19, 4].as_text())) < 2 * 1024 * 256 * 4


@pytest.mark.slow
def test_the_hypergradient_gathers_no_whole_array(mesh):
    def loss(gamma, rows, labels):
        machine = fit_svc(RBF(gamma), rows, labels, cache_size=16, mesh=mesh)
        return (machine.decision_function(jnp.ones((8, 3))) ** 2).sum()

    rows, labels, _ = shard_rows(mesh, *blobs(40_028))
    text = jax.jit(jax.grad(loss)).lower(0.5, rows, labels).compile().as_text()
    assert "[10007,3]" in text and not re.search(r"\[(\d+,)*400[23]\d[],]", text)


def test_shard_rows_pads_with_weight_zero(mesh):
    rows, labels, weights = shard_rows(mesh, X[:5].tolist(), y[:5], sample_weight=np.arange(1, 6))
    assert [part.data.shape for part in rows.addressable_shards] == [(2, 3)] * 4
    assert_array_equal(rows[:5], X[:5])
    assert_array_equal(labels[:5], y[:5])
    assert_array_equal(weights, [1, 2, 3, 4, 5, 0, 0, 0])


@pytest.mark.slow
def test_a_mesh_that_does_not_fit_is_refused(mesh):
    with pytest.raises(ValueError, match=r"4 devices cannot share X's 59 rows.*shard_rows"):
        fit_svc(RBF(), X[:59], y[:59], mesh=mesh)
    with pytest.raises(TypeError, match=r"mesh must be a jax.sharding.Mesh"):
        fit_svc(RBF(), X, y, mesh=jax.devices())
    with jax.set_mesh(jax.make_mesh((2,), ("other",))), pytest.raises(ValueError, match="one mesh"):
        fit_svc(RBF(), X, y, mesh=mesh)
    with pytest.raises(ValueError, match="only one of them"):
        tuning.cv_loss(partial(fit_svc, RBF(), mesh=mesh), X, y, mesh=mesh)
    with pytest.raises(ValueError, match=r"same rows.*\[60, 59\]"):
        shard_rows(mesh, X, y[:59])
