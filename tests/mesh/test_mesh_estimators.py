"""The estimators on four devices."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import SVC, SVR, GradientSearchCV, PrimalSVC, load, save
from jaxsvm.dual import backends, host
from jaxsvm.gram import programs

from reference import all_coefficients, blobs, compilations, optimality_gap

X, y = blobs(2101)


@pytest.fixture
def used(monkeypatch):
    """The devices on which the host's programs ran: the kernel's products, and SMO."""
    seen = {"tile_product": set(), "_compiled_smo": set()}
    for name, devices in seen.items():
        module = programs if name == "tile_product" else backends

        def spy(*arguments, program=getattr(module, name), devices=devices):  # noqa: B008
            found = program(*arguments)
            devices.update(jax.tree.leaves(found)[0].devices())
            return found

        monkeypatch.setattr(module, name, spy)
    return seen


def test_rows_are_spread_and_the_model_outlives_its_mesh(mesh, used, tmp_path):
    model = SVC(gamma=0.5, tol=1e-6, mesh=mesh).fit(X, y)
    coef, gram = all_coefficients(model, len(y)), rbf_kernel(X, gamma=0.5)
    assert used["tile_product"] == set(jax.devices())
    assert optimality_gap(gram, y, coef, 1.0) <= 2e-6
    assert_allclose(model.decision_function(X), gram @ coef + model.intercept_, atol=1e-10)
    with compilations() as compiled:
        clone(model).set_params(C=2).fit(X[:-9], y[:-9]).predict(X)
    assert not compiled

    save(model, tmp_path / "model.npz")
    for copy in load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert copy.get_params()["mesh"] is None and model.mesh is mesh
        assert_array_equal(copy.predict(X), model.predict(X))
    resumed = copy.set_params(mesh=mesh, warm_start=True).fit(X, y)
    assert resumed.steps_ < model.steps_


def test_regression_on_three_devices_is_that_of_one():
    mesh, targets = jax.make_mesh((3,), ("rows",)), np.sin(X[:, 0]) + y
    with jax.set_mesh(mesh):
        found = SVR(tol=1e-7, mesh=mesh).fit(X, targets).predict(X)
    assert_allclose(found, SVR(tol=1e-7).fit(X, targets).predict(X), atol=1e-5)


@pytest.mark.slow
def test_long_pairs_of_classes_are_assigned_to_the_devices(mesh, used, monkeypatch):
    monkeypatch.setattr(host.Policy, "of_process", lambda: host.Policy(short_rows=0))
    rows, labels = blobs(3640)[0], np.arange(3640) % 7
    found = SVC(decision_function_shape="ovo", mesh=mesh).fit(rows, labels)
    assert used["tile_product"] == set(jax.devices())
    expected = clone(found).set_params(mesh=None).fit(rows, labels)
    assert_allclose(found.decision_function(rows), expected.decision_function(rows), atol=1e-10)


@pytest.mark.slow
def test_a_search_assigns_its_folds_to_the_devices(used, monkeypatch):
    mesh = jax.make_mesh((2,), ("rows",))
    monkeypatch.setattr(host.Policy, "of_process", lambda: host.Policy(short_rows=0))
    rows, labels = blobs(2100)
    options = dict(cv=2, max_evaluations=3)
    GradientSearchCV(SVC(mesh=mesh), refit=False, **options).fit(rows, labels)
    assert used["tile_product"] == set(mesh.devices)
    found = GradientSearchCV(SVC(mesh=mesh), **options).fit(X[:60], y[:60])
    expected = GradientSearchCV(SVC(), **options).fit(X[:60], y[:60])
    assert found.history_ == expected.history_ and found.best_estimator_.mesh == mesh


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "kernel"),
    [(X[:60], "rbf"), (sparse.random_array((60, 30), density=0.1, rng=0), "linear")],
    ids=["feature map", "sparse"],
)
def test_the_trainer_takes_the_same_steps(mesh, rows, kernel):
    options = dict(kernel=kernel, loss="squared_hinge", batch_size=15, max_iter=5, tol=None)
    with jax.set_mesh(mesh):
        found, expected = (PrimalSVC(mesh=m, **options).fit(rows, y[:60]) for m in (mesh, None))
    assert_allclose(found.history_, expected.history_, rtol=1e-6)
    assert_allclose(found.decision_function(rows), expected.decision_function(rows), atol=1e-6)


def test_a_mesh_must_be_one():
    with pytest.raises(TypeError, match=r"mesh must be a jax.sharding.Mesh"):
        SVC(mesh=4).fit(X, y)
