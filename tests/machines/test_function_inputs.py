"""What the functions make of input that is invalid, changes later, or outgrows float32."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

import jaxsvm
from jaxsvm import Status, features, fit_multiclass, fit_svc, plot
from jaxsvm.kernels import RBF, Linear, Matern, Polynomial, Transformed
from jaxsvm.machines import checks
from jaxsvm.runtime.arrays import aligned_empty

from reference import blobs, compilations, signs

X, y = blobs()
THREE, ROW_7 = np.arange(60) % 3, np.arange(60) == 7
SPOILT = np.where(ROW_7[:, None], np.nan, X)
CLASSES = partial(fit_multiclass, y=THREE)
FITS = {
    "svc": partial(fit_svc, y=y),
    "nu_svc": partial(jaxsvm.fit_nu_svc, y=y),
    "svr": partial(jaxsvm.fit_svr, y=y),
    "nu_svr": partial(jaxsvm.fit_nu_svr, y=y),
    "quantile": partial(jaxsvm.fit_quantile, y=y),
    "one_class": jaxsvm.fit_one_class,
    "svdd": jaxsvm.fit_svdd,
    "dual": partial(jaxsvm.fit_dual, linear=y, lower=-1, upper=1),
    "ovr": CLASSES,
    "ovo": partial(CLASSES, strategy="ovo"),
    "crammer_singer": partial(CLASSES, strategy="crammer_singer"),
}
traced_svc = jax.jit(fit_svc)


@pytest.mark.parametrize("name", FITS)
def test_every_function_refuses_bad_values_that_are_known(name):
    for rows in (
        SPOILT,
        jnp.array(SPOILT),
        sparse.csr_array(SPOILT),
        np.nan_to_num(SPOILT, nan=1e99),
    ):
        with pytest.raises(ValueError, match=r"X holds NaN or infinity .* in row 7"):
            FITS[name](RBF(0.5), rows)
    for weight in -1, np.nan, np.inf:
        with pytest.raises(ValueError, match=r"sample_weight must be .*0 or more"):
            FITS[name](RBF(0.5), X, sample_weight=np.where(ROW_7, weight, 1))
    with pytest.raises(ValueError, match="kernel's right__gamma must be"):
        FITS[name](RBF(0.5) + Polynomial(3, -1.0), X)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        *(
            (name, dict(C=C), "C must be 0 or more")
            for name in ("svc", "ovo")
            for C in (-1, np.nan)
        ),
        ("svc", dict(y=y + 1), "2 labels from 1 to 2"),
        ("svc", dict(y=y - 1), "2 labels from -1 to 0"),
        ("svc", dict(y=THREE), "3 labels from 0 to 2"),
        ("svc", dict(y=X[:, 0]), "60 labels"),
        ("nu_svc", dict(y=THREE - 1), "3 labels from -1 to 1"),
        ("ovr", dict(y=THREE - 1), "labels 0 to 1, got -1"),
        ("ovr", dict(y=THREE + 0.5), "labels 0 to 2, got 0.5"),
        ("svr", dict(y=SPOILT[:, 0]), "y must be finite"),
        ("svr", dict(epsilon=-1.0 * ROW_7), "epsilon must be"),
        ("quantile", dict(quantile=1), "quantile must be strictly between"),
    ],
)
def test_a_known_label_or_setting_that_is_invalid_is_named(name, change, message):
    with pytest.raises(ValueError, match=message):
        FITS[name](RBF(0.5), X, **change)


@pytest.mark.slow
def test_traced_labels_that_are_not_two_classes_are_infeasible():
    for labels in y + 1.0, y - 1.0, 1.0 * THREE, X[:, 0]:
        assert traced_svc(RBF(0.5), X, labels).status == Status.INFEASIBLE
    assert traced_svc(RBF(0.5), X, 5.0 * y - 2).converged


def test_a_removed_row_may_have_a_third_label():
    kept = THREE != 1
    expected = svm.SVC(gamma=0.5).fit(X[kept], THREE[kept]).decision_function(X)
    machine = fit_svc(RBF(0.5), X, THREE, sample_weight=kept)
    assert_allclose(machine.decision_function(X), expected, atol=5e-3)


@pytest.mark.slow
def test_a_users_kernel_may_read_nan():
    machine = fit_svc(Transformed(RBF(0.5), lambda _, x: jnp.nan_to_num(x)), SPOILT, y)
    filled = np.nan_to_num(SPOILT)
    expected = svm.SVC(gamma=0.5).fit(filled, y).decision_function(filled)
    assert_allclose(machine.decision_function(SPOILT), expected, atol=5e-3)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["svc", "svdd", "ovo", "crammer_singer"])
def test_a_failed_fit_or_a_nan_row_predicts_no_label(name):
    no_label = 0 if name in ("svc", "svdd") else -1
    fit, predict = jax.jit(FITS[name]), jax.jit(lambda machine, rows: machine.predict(rows))
    kernel = RBF(0.5) if name == "svc" else Matern(0.5)
    machine, failed = fit(kernel, X), fit(kernel, SPOILT)
    for rows in SPOILT, np.where(ROW_7[:, None], -np.inf * (np.sign(X[:1])), X):
        assert_array_equal(predict(machine, rows), np.where(ROW_7, no_label, machine.predict(X)))
        with pytest.raises(ValueError, match="in row 7"):
            machine.predict(rows)
    assert_array_equal(predict(failed, X), no_label)
    with pytest.raises(ValueError, match="failed with the status NON_FINITE"):
        failed.predict(X)


@pytest.mark.slow
def test_only_the_failed_fit_of_a_stack_predicts_no_label_even_under_a_derivative():
    def predictions(Cs):
        return jax.vmap(lambda C: fit_svc(RBF(0.5), X, y, C=C))(Cs).predict(X)

    Cs, expected = jnp.array([1.0, -1.0]), signs(svm.SVC(gamma=0.5).fit(X, y).predict(X))
    for found in predictions(Cs), jax.jvp(predictions, (Cs,), (Cs,))[0]:
        assert_array_equal(found, [expected, 0 * expected])


@pytest.mark.slow
def test_plots_refuse_a_failed_fit():
    failed = traced_svc(RBF(0.5), SPOILT, 1.0 * y)
    for draw, given in (plot.boundary, failed), (plot.overlay, [failed]), (plot.tube, failed):
        with pytest.raises(ValueError, match="failed with the status NON_FINITE"):
            draw(given, X[:, :2], y)
    with pytest.raises(ValueError, match="failed with the status NON_FINITE"):
        plot.convergence(failed)
    diverged = jax.jit(partial(jaxsvm.fit_primal, epochs=1))(SPOILT[:, :2], y)
    with pytest.raises(ValueError, match="diverged"):
        plot.boundary(diverged, X[:, :2], y)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["svc", "svdd", "dual", "ovo", "crammer_singer"])
def test_a_traced_negative_weight_or_gamma_fails_the_fit(name):
    @jax.jit
    def status(weight, gamma):
        return FITS[name](RBF(0.5) + weight * Polynomial(1, gamma), X).status

    assert status(0.01, 1.0) == Status.CONVERGED
    assert status(-0.01, 1.0) == status(0.01, -1.0) == Status.NON_FINITE


def aligned(values):
    """JAX reads such an array in place."""
    array = aligned_empty(np.shape(values), np.float32)
    array[...] = values
    return array


@pytest.mark.slow
def test_a_fit_keeps_its_arguments_as_they_were_at_the_call():
    gammas, weights = np.array([0.2, 0.5, 1.0]), 1 + THREE
    expected = svm.SVC(gamma=1, C=2).fit(X * gammas**0.5, y, weights)
    for _ in range(5):
        given = gamma, rows, labels, own, C = [*map(aligned, (gammas, X, y, weights, 2))]
        # JAX starts the fit only once this slow argument is ready.
        tol = jnp.linalg.matrix_power(jnp.eye(500), 64)[0, 0] / 1000
        machine = fit_svc(RBF(gamma), rows, labels, C=C, sample_weight=own, tol=tol)
        for array in given:
            array[...] = 0
        found = machine.decision_function(X)
        assert_allclose(found, expected.decision_function(X * gammas**0.5), atol=5e-3)


def test_sharded_rows_are_copies(mesh):
    rows = aligned(blobs(64, 4)[0])
    expected, placed = rows.copy(), jaxsvm.shard_rows(mesh, rows)[0]
    rows[...] = 0
    assert_array_equal(placed, expected)


SECONDS = np.round(100 * X)
TIMES = 1.7e9 + SECONDS
PEER = svm.SVC(gamma=5e-5).fit(SECONDS, y).decision_function(SECONDS)


@pytest.mark.parametrize(
    ("rows", "gamma"),
    [
        (TIMES, 5e-5),
        (pd.DataFrame(TIMES), 5e-5),
        (TIMES.tolist(), 5e-5),
        pytest.param(TIMES.astype(int), 5e-5, marks=pytest.mark.slow),
        (1000 * TIMES.astype(int), 5e-11),
    ],
    ids=["array", "frame", "list", "integers", "milliseconds"],
)
def test_timestamps_are_centred_before_they_are_rounded(rows, gamma):
    assert_allclose(fit_svc(RBF(gamma), rows, y).decision_function(rows), PEER, atol=5e-3)
    for gram in RBF(gamma)(rows), features.similarity(RBF(gamma), rows, rows):
        assert_allclose(gram, rbf_kernel(SECONDS, gamma=5e-5), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernel"),
    [("svc", Linear()), *((name, RBF(5e-5)) for name in ("dual", "ovo", "crammer_singer"))],
)
def test_every_function_fits_timestamps_as_it_does_their_differences(name, kernel):
    near, far = (FITS[name](kernel, rows).decision_function(rows) for rows in (SECONDS, TIMES))
    assert_allclose(far, near, atol=1e-2)


@pytest.mark.slow
def test_timestamps_keep_their_digits_under_transforms_and_on_a_mesh(mesh):
    stack = jax.jit(jax.vmap(lambda C: fit_svc(RBF(5e-5), TIMES, y, C=C)))(jnp.ones(2))
    assert_allclose(stack.decision_function(TIMES), [PEER, PEER], atol=5e-3)
    machine = fit_svc(RBF(5e-5), TIMES, y, mesh=mesh)
    assert_allclose(machine.decision_function(TIMES), PEER, atol=5e-3)


@pytest.mark.parametrize(
    "fit",
    [
        jaxsvm.fit_primal,
        partial(fit_svc, Transformed(RBF(), lambda _, x: jnp.sin(x / 60))),
        partial(jaxsvm.tuning.cv_loss, partial(fit_svc, RBF(5e-5))),
    ],
    ids=["primal", "own kernel", "folds"],
)
def test_timestamps_that_cannot_be_centred_first_are_refused(fit):
    with pytest.raises(ValueError, match=r"Column 1 of X varies too little.*x64"):
        fit(np.c_[X[:, 0], TIMES[:, 0]], y)


@pytest.mark.parametrize(
    "column", [1.7e9 + 1e6 * X[:, 0], 1 + 1e-12 * X[:, 0], np.full(60, 1.7e9 + 1), SPOILT[:, 0]]
)
def test_rounding_that_changes_little_is_allowed(column):
    assert checks.check_digits(column[:, None], jnp.asarray(column[:, None])) is None


def test_an_estimators_machine_takes_timestamps_in_any_form():
    machine = jaxsvm.SVC(gamma=5e-5).fit(TIMES + 0.5, y).machine_
    assert_allclose(machine.decision_function(pd.DataFrame(TIMES + 0.5)), PEER, atol=5e-3)


def test_other_values_of_the_same_shapes_compile_nothing():
    fit_svc(RBF(0.5), X, y).predict(X)
    with compilations() as compiled:
        fit_svc(RBF(5e-5), TIMES, y).predict(TIMES)
    assert not compiled


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "labels", "cause"), [(X, y + 1, "one label"), (SPOILT, y, "NaN")])
def test_cv_loss_names_invalid_input(rows, labels, cause):
    with pytest.raises(ValueError, match=cause):
        jaxsvm.tuning.cv_loss(partial(fit_svc, RBF()), rows, labels)


@pytest.mark.slow
@pytest.mark.parametrize("max_class_size", [None, 23])
def test_a_machine_from_outside_jit_can_be_the_carry_of_a_scan(max_class_size):
    rows, labels = np.random.default_rng(0).normal(size=(66, 3)), np.arange(66) % 3
    options = dict(strategy="ovo", max_class_size=max_class_size)

    def refit(last, C):
        return fit_multiclass(RBF(0.5), rows, labels, C=C, init=last, **options), None

    last, _ = jax.lax.scan(refit, refit(None, 1.0)[0], np.array([2.0, 4.0]))
    assert_allclose(last.pairwise(rows), refit(None, 4.0)[0].pairwise(rows), atol=5e-3)
