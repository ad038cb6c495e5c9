import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import Status, fit_svc
from jaxsvm.kernels import RBF, Linear, Polynomial, Precomputed, Sigmoid

from reference import all_coefficients, blobs, dual_objective, optimality_gap, signs

pytestmark = pytest.mark.usefixtures("x64")

X, y = blobs()
NEW = blobs(20, seed=1)[0]
GRAM = rbf_kernel(X, gamma=0.5)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (Linear(), dict(kernel="linear")),
        (RBF(0.5), dict(gamma=0.5)),
        (Polynomial(2, 0.5, 1.0), dict(kernel="poly", degree=2, gamma=0.5, coef0=1.0)),
        (Sigmoid(0.02, 0.1), dict(kernel="sigmoid", gamma=0.02, coef0=0.1)),
    ],
)
def test_each_kernel_matches_scikit_learn(kernel, options):
    machine = fit_svc(kernel, X, y, C=3, tol=1e-9)
    peer = svm.SVC(C=3, tol=1e-9, **options).fit(X, y)
    assert machine.converged and machine.gap <= 1e-9 and machine.steps > 0
    assert_allclose(machine.decision_function(NEW), peer.decision_function(NEW), atol=1e-4)
    assert_allclose(machine.intercept, peer.intercept_[0], atol=1e-4)
    assert_array_equal(machine.predict(NEW), signs(peer.predict(NEW)))
    assert_array_equal(np.flatnonzero(machine.support), np.sort(peer.support_))


@pytest.mark.parametrize("seed", range(25))
def test_random_problems_reach_the_optimum(seed):
    random = np.random.default_rng(seed)
    X, y = blobs(seed=seed, distance=3 * random.random())
    X[:5] = X[5:10]
    C, gamma = 10 ** random.uniform(-2, 3), 10 ** random.uniform(-2, 1)
    weights, gram = random.integers(1, 4, 60), rbf_kernel(X, gamma=gamma)
    machine = fit_svc(RBF(gamma), X, y, C=C, sample_weight=weights, tol=1e-6)
    peer = svm.SVC(C=C, gamma=gamma, tol=1e-6).fit(X, y, weights)
    best = dual_objective(gram, all_coefficients(peer, 60))
    assert optimality_gap(gram, y, machine.dual_coef, C * weights) <= 1.001e-6
    assert dual_objective(gram, machine.dual_coef) >= best * (1 - 1e-5)

    squared = fit_svc(RBF(gamma), X, y, C=C, sample_weight=weights, tol=1e-6, loss="squared_hinge")
    assert optimality_gap(gram, y, squared.dual_coef, np.inf, 1 / (2 * C * weights)) <= 1.001e-6


@pytest.mark.parametrize(("loss", "power"), [("hinge", 1), ("squared_hinge", 2)])
def test_diagnostics_follow_their_definitions(loss, power):
    weights = np.arange(60) % 3
    machine = fit_svc(RBF(0.5), X, y, C=2, loss=loss, sample_weight=weights, tol=1e-10)
    coef = np.asarray(machine.dual_coef)
    slack = (weights > 0) * np.maximum(1 - signs(y) * (GRAM @ coef + machine.intercept), 0)
    primal = coef @ GRAM @ coef / 2 + 2 * weights @ slack**power
    assert_allclose(machine.slack, slack, atol=1e-12)
    assert_allclose(machine.margin, 2 / np.sqrt(coef @ GRAM @ coef))
    assert_allclose([machine.primal_objective, machine.dual_objective], primal, rtol=1e-9)
    assert_array_equal(machine.bounded, (slack > 1e-9) & (loss == "hinge"))
    assert_array_equal(machine.free, (coef != 0) & ~machine.bounded)


def test_a_linear_machine_has_a_plane_even_far_from_the_origin():
    near, far = (fit_svc(Linear(), X + shift, y, tol=1e-9) for shift in (0, 1e8))
    assert_allclose(NEW @ near.coef + near.intercept, near.decision_function(NEW))
    assert_allclose(far.decision_function(NEW + 1e8), near.decision_function(NEW), atol=1e-5)
    assert not hasattr(fit_svc(RBF(0.5), X, y), "coef")


@pytest.mark.slow
def test_precomputed_and_combined_kernels_agree():
    kernel = 2 * RBF(0.5) + Linear()
    direct, stored = (
        fit_svc(kernel, X, y, tol=1e-10),
        fit_svc(Precomputed(), kernel(X), y, tol=1e-10),
    )
    assert_allclose(stored.decision_function(kernel(NEW, X)), direct.decision_function(NEW))
    with pytest.raises(ValueError, match=r"expected shape \(20, 60\)"):
        stored.decision_function(kernel(NEW))


@pytest.mark.parametrize("C", [1.0, np.inf])
def test_a_weight_is_a_number_of_copies(C):
    weights = np.arange(60) % 3
    weighted = fit_svc(RBF(0.5), X, y, C=C, sample_weight=weights, tol=1e-11)
    copied = fit_svc(RBF(0.5), X.repeat(weights, 0), y.repeat(weights), C=C, tol=1e-11)
    assert_allclose(weighted.decision_function(NEW), copied.decision_function(NEW), atol=1e-7)
    assert np.isfinite(weighted.primal_objective)


def test_a_hard_margin_has_no_slack():
    machine = fit_svc(RBF(0.5), X, y, C=np.inf, tol=1e-9)
    assert machine.converged and machine.slack.max() < 1e-8
    assert_allclose(machine.primal_objective, machine.dual_objective)


def test_a_warm_start_saves_steps_and_changes_no_result():
    cold = fit_svc(RBF(0.5), X, y, C=2, tol=1e-9)
    for init in cold, cold.dual_coef:
        assert fit_svc(RBF(0.5), X, y, C=2, tol=1e-8, init=init).steps == 0
    other = fit_svc(RBF(2.0), X, 1 - y, C=50, sample_weight=np.arange(60) > 9)
    for init in other, 100 * np.ones(60), np.full(60, np.nan):
        warm = fit_svc(RBF(0.5), X, y, C=2, tol=1e-9, init=init)
        assert_allclose(warm.decision_function(NEW), cold.decision_function(NEW), atol=1e-7)
    small = fit_svc(RBF(0.5), X, y, C=0.01)
    assert (
        fit_svc(RBF(0.5), X, y, C=0.02, init=small).steps
        < fit_svc(RBF(0.5), X, y, C=0.02).steps / 4
    )


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        (dict(max_steps=5), Status.OUT_OF_STEPS),
        (dict(tol=np.nan), Status.OUT_OF_STEPS),
        (dict(tol=1e-30), Status.OUT_OF_STEPS),
        (dict(kernel=Polynomial(2, 1.0, 1.0), X=1000 * X), Status.OUT_OF_STEPS),
        (dict(kernel=Linear(), C=np.inf), Status.INFEASIBLE),
        (dict(X=X[np.arange(60) // 2], C=np.inf), Status.INFEASIBLE),
        (dict(C=-1), Status.INFEASIBLE),
        (dict(C=np.nan), Status.NON_FINITE),
        (dict(kernel=RBF(-0.5)), Status.NON_FINITE),
        (dict(X=np.where(X > 2, np.inf, X)), Status.NON_FINITE),
        (dict(y=np.where(np.arange(60) == 7, np.nan, y)), Status.NON_FINITE),
    ],
)
def test_a_failure_is_data(changes, status):
    machine = jax.jit(fit_svc)(**dict(kernel=RBF(0.5), X=X, y=y) | changes)
    assert machine.status == status and not machine.converged
    assert machine.steps <= changes.get("max_steps", np.inf)


def test_one_class_takes_the_finite_end_of_the_intercepts_interval():
    assert fit_svc(RBF(0.5), X, np.ones(60)).intercept == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(y=y[1:]), r"y must have shape \(60,\)"),
        (dict(y=y[:, None]), r"y must have shape \(60,\)"),
        (dict(sample_weight=np.ones(3)), "sample_weight must have shape"),
        (dict(init=np.ones(3)), "init must have shape"),
        (dict(C=np.ones(2)), "C must be one number"),
        (dict(X=X[:0], y=y[:0]), "no rows"),
        (dict(kernel=Precomputed(), X=GRAM[:, :40]), r"expected shape \(60, 60\)"),
    ],
)
def test_shapes_are_checked_when_traced(changes, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda arguments: fit_svc(**arguments))(dict(kernel=RBF(0.5), X=X, y=y) | changes)


def test_other_bad_arguments_are_named():
    with pytest.raises(ValueError, match="loss must be"):
        fit_svc(RBF(), X, y, loss="log")
    with pytest.raises(TypeError, match="must be a Kernel"):
        fit_svc("rbf", X, y)
    with pytest.raises(TypeError, match=r"y must .* numbers"):
        fit_svc(RBF(), X, ["a", "b"] * 30)


def test_other_forms_of_input_give_the_same_machine():
    whole = np.round(3 * X)
    expected = fit_svc(RBF(0.1), whole, y).dual_coef
    for rows, labels in (whole.tolist(), y.tolist()), (pd.DataFrame(whole), pd.Series(y > 0)):
        assert_array_equal(fit_svc(RBF(0.1), rows, labels).dual_coef, expected)
    assert_allclose(fit_svc(RBF(0.1), whole.astype(int), y).dual_coef, expected)


def test_sparse_rows_give_the_dense_rows_values():
    rows = X * (np.abs(X) > 0.5)
    expected = fit_svc(RBF(0.5), rows, y, tol=1e-10).decision_function(rows)
    machine = fit_svc(RBF(0.5), sparse.csr_array(rows), y, tol=1e-10)
    for form in rows, sparse.coo_matrix(rows):
        assert_allclose(machine.decision_function(form), expected, atol=1e-8)


def test_float32_rows_stay_float32_and_end_at_any_tol():
    rows, exact = (X + 1e3).astype("f4"), fit_svc(RBF(0.5), X, y).decision_function(X)
    for tol in 1e-3, 1e-12:
        machine = fit_svc(RBF(np.float64(0.5)), rows, y, C=np.float64(1), tol=tol)
        assert machine.converged == (tol == 1e-3) and machine.steps < 10_000
        assert machine.decision_function(rows).dtype == machine.dual_coef.dtype == np.float32
        assert_allclose(machine.decision_function(rows), exact, atol=3e-3)


def test_nested_vmap_over_everything_equals_a_loop():
    rows = np.stack([blobs(seed=seed)[0] for seed in range(3)])
    labels, weights = (
        np.stack([y, 1 - y, np.arange(60) < 20]),
        np.random.default_rng(0).integers(3, size=(3, 60)),
    )
    gammas, Cs = np.array([0.1, 0.5, 2.0]), np.array([0.5, np.inf])

    def fit(C, gamma, X, y, weights):
        return fit_svc(RBF(gamma), X, y, C=C, sample_weight=weights, tol=1e-9)

    sweep = jax.vmap(jax.vmap(fit, (None, 0, 0, 0, 0)), (0, None, None, None, None))
    machines = jax.jit(sweep)(Cs, gammas, rows, labels, weights)
    decisions = machines.decision_function(NEW)
    assert machines.converged.shape == (2, 3) and jnp.all(machines.converged)
    for i, j in np.ndindex(2, 3):
        alone = fit(Cs[i], gammas[j], rows[j], labels[j], weights[j])
        assert_allclose(decisions[i, j], alone.decision_function(NEW), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "C"), [("squared_hinge", 1), ("hinge", 1e8)])
def test_a_far_too_large_start_leaves_no_rounding_behind(loss, C):
    rows = X.astype("f4")
    cold = fit_svc(RBF(5.0), rows, y, C=C, loss=loss)
    for init in fit_svc(Linear(), rows, y, C=np.inf), 1e7 * signs(y):
        warm = fit_svc(RBF(5.0), rows, y, C=C, loss=loss, init=init)
        assert warm.converged
        assert_allclose(warm.decision_function(rows), cold.decision_function(rows), atol=5e-3)


def test_a_removed_row_may_hold_nan():
    weights = np.arange(60) >= 5
    holes = np.where(weights[:, None], X, np.nan), np.where(weights, y, np.nan)
    machines = (fit_svc(RBF(0.5), *data, sample_weight=weights) for data in (holes, (X, y)))
    assert_allclose(*(machine.decision_function(NEW) for machine in machines))
