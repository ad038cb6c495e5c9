"""Derivatives through `fit_svc`, against central differences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsvm import fit_svc, fit_svr, kernels
from jaxsvm.kernels import RBF, Linear, Polynomial, Precomputed, Sigmoid
from jaxsvm.runtime.settings import enable_x64

from reference import blobs, differences, signs, slope

pytestmark = pytest.mark.usefixtures("x64")

X, y = blobs()
NEW, NEW_LABELS = blobs(20, seed=1)


class Cauchy(kernels.Kernel):
    width: float = kernels.positive(2.0)

    def pair(self, a, b):
        return 1 / (1 + jnp.sum((a - b) ** 2) / self.width)


def held_out_loss(machine, rows=NEW):
    return jax.nn.softplus(-signs(NEW_LABELS) * machine.decision_function(rows)).mean()


def loss_of(inputs, labels=y, **options):
    return held_out_loss(fit_svc(y=labels, tol=1e-11, **inputs, **options))


def inputs_with(**changes):
    return dict(kernel=RBF(0.5), X=X, C=2.0, sample_weight=1.0 + np.arange(60) % 3) | changes


gradient_of = jax.jit(jax.grad(loss_of), static_argnames="loss")


def assert_each_leaf_matches(function, gradient, point):
    """Compares the gradient with a central difference along a random direction in each leaf."""
    leaves, structure = jax.tree.flatten(point)
    for i, partials in enumerate(jax.tree.leaves(gradient)):
        direction = np.random.default_rng(i).normal(size=np.shape(partials))
        along = structure.unflatten([direction if j == i else 0.0 for j in range(len(leaves))])
        expected = slope(function, point, along)
        assert_allclose(np.vdot(partials, direction), expected, rtol=1e-4, atol=1e-7)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("kernel", "loss"),
    [
        (RBF(0.5), "hinge"),
        (Linear(), "hinge"),
        (Sigmoid(0.05, 0.1), "hinge"),
        (
            0.5 * RBF(np.array([0.2, 0.5, 1.0])) + Polynomial(2, 0.1, 1.0) * Cauchy(),
            "squared_hinge",
        ),
    ],
)
def test_gradients_reach_the_kernel_C_the_weights_and_X(kernel, loss):
    inputs = inputs_with(kernel=kernel)
    assert_each_leaf_matches(partial(loss_of, loss=loss), gradient_of(inputs, loss=loss), inputs)


def test_hard_margin_and_zero_weights_have_finite_gradients():
    inputs = inputs_with(C=np.inf, sample_weight=1.0 * (np.arange(60) >= 20))
    gradient = gradient_of(inputs, loss="hinge")
    assert gradient["C"] == 0 and not gradient["sample_weight"].any()
    assert not gradient["X"][:20].any() and np.isfinite(gradient["X"]).all()
    expected = slope(lambda gamma: loss_of(inputs | dict(kernel=RBF(gamma))), 0.5, 1)
    assert_allclose(gradient["kernel"].gamma, expected, rtol=1e-4)


def test_only_bounded_rows_have_a_gradient_in_their_weight():
    inputs = inputs_with(sample_weight=np.arange(60) % 3.0)
    moves = gradient_of(inputs, loss="hinge")["sample_weight"] != 0
    machine = fit_svc(y=y, tol=1e-11, **inputs)
    # A row without weight would be bounded as soon as it had any, if it is inside the margin.
    inside = (2 * y - 1) * machine.decision_function(inputs["X"]) < 1
    assert np.array_equal(moves, machine.bounded | inside & (inputs["sample_weight"] == 0))


@pytest.mark.slow
def test_duplicate_rows_count_as_twice_the_C():
    half = np.arange(60) % 30
    single = inputs_with(X=X[half], C=2.0, sample_weight=1.0 * (np.arange(60) < 30))
    double = inputs_with(X=X[half], C=1.0, sample_weight=np.ones(60))
    # Start from an even split, which leaves both copies free and the system singular.
    init = fit_svc(y=y, tol=1e-11, **single).dual_coef[half] / 2
    function = partial(loss_of, init=init)
    once, twice = gradient_of(single, loss="hinge"), jax.grad(function)(double)
    assert_allclose(twice["kernel"].gamma, once["kernel"].gamma, rtol=1e-6)
    assert_allclose(twice["C"], 2 * once["C"], rtol=1e-6)
    assert_allclose(twice["X"][:30] + twice["X"][30:], once["X"][:30], atol=1e-8)
    # Parting the copies is a kink, where the two modes still agree.
    _, forward = jax.jvp(lambda X: function(double | dict(X=X)), (X[half],), (X,))
    assert_allclose(forward, np.vdot(twice["X"], X), rtol=1e-6)


def test_with_no_free_row_gradients_follow_the_midpoint():
    @jax.jit
    def line(C):
        machine = fit_svc(Linear(), np.array([[0.0], [1], [3], [7]]), [0, 0, 1, 1], C=C, tol=1e-10)
        return jnp.array([machine.coef[0], machine.intercept])

    values, slopes = jax.jvp(line, (0.01,), (1.0,))
    assert_allclose(values, [0.09, -0.315])
    assert_allclose(slopes, [9, -31.5])


def test_precomputed_has_a_gradient_for_symmetric_changes():
    def loss(gram):
        return held_out_loss(fit_svc(Precomputed(), gram, y, C=2, tol=1e-11), RBF(0.5)(NEW, X))

    gram, change = RBF(0.5)(X), X @ X.T
    assert_allclose(np.vdot(jax.grad(loss)(gram), change), slope(loss, gram, change), rtol=1e-4)


@pytest.mark.slow
def test_diagnostics_are_differentiable():
    @jax.jit
    def diagnostics(point):
        machine = fit_svc(RBF(point[0]), X, y, C=point[1], tol=1e-11)
        scalars = (
            machine.margin,
            machine.primal_objective,
            machine.dual_objective,
            machine.intercept,
        )
        return jnp.hstack([*scalars, machine.slack.sum(), machine.dual_coef])

    point = np.array([0.5, 2.0])
    assert_allclose(
        jax.jacfwd(diagnostics)(point), differences(diagnostics, point), rtol=1e-4, atol=1e-5
    )


def of_logs(logs, rows, labels=y, **options):
    return loss_of(
        dict(kernel=RBF(jnp.exp(logs[0])), X=rows, C=jnp.exp(logs[1])), labels, **options
    )


def test_second_derivatives_under_vmap():
    logs = np.log([[0.5, 3], [0.5, 3], [0.5, 0.01]])
    rows = np.stack([X, X[np.arange(60) % 30], X])  # plain, duplicate rows, no free row
    gradients = jax.jit(jax.vmap(jax.grad(of_logs)))
    hessians = jax.jit(jax.vmap(jax.hessian(of_logs)))(logs, rows)
    for lane, hessian in enumerate(hessians):
        expected = differences(lambda p, lane=lane: gradients(logs + p, rows)[lane], np.zeros(2))
        assert_allclose(hessian, expected, rtol=1e-4, atol=1e-7)
    expected = differences(lambda p: of_logs(p, X), logs[0])
    assert_allclose(gradients(logs, rows)[0], expected, rtol=1e-4)


@pytest.mark.slow
def test_second_derivatives_where_a_row_has_two_variables():
    def loss(gamma):
        return (fit_svr(RBF(gamma), X, X[:, 0], tol=1e-11).predict(X + 0.1) ** 2).sum()

    gradient = jax.jit(jax.grad(loss))
    expected = differences(lambda gamma: gradient(gamma[0]), np.array([0.5]))
    assert_allclose(jax.jit(jax.hessian(loss))(0.5), expected[0], rtol=1e-4)


@pytest.mark.slow
def test_reverse_over_reverse_outside_vmap_with_a_warm_start():
    Cs = np.array([0.5, 4.0])

    @jax.jit
    def total(gamma):
        init = fit_svc(RBF(2 * gamma), X, y)
        return jax.vmap(lambda C: loss_of(dict(kernel=RBF(gamma), X=X, C=C), init=init))(Cs).sum()

    step = 1e-4
    second = (total(0.5 + step) - 2 * total(0.5) + total(0.5 - step)) / step**2
    assert_allclose(jax.jit(jax.grad(jax.grad(total)))(0.5), second, rtol=1e-3)


@pytest.mark.slow
def test_a_failed_backward_solve_is_nan_in_its_own_lane_only():
    def loss(gamma, C, max_steps):
        # Stopped at once, with every row free, the sigmoid's system is indefinite.
        options = dict(C=C, max_steps=max_steps, init=signs(y) / 2, tol=1e-11)
        return held_out_loss(fit_svc(Sigmoid(gamma, 0.1), X, y, **options))

    lanes = np.array([0.05, 2.0, 0.05]), np.array([2.0, 2.0, -1.0]), np.array([10**5, 0, 10**5])
    good, indefinite, infeasible = jax.jit(jax.vmap(jax.grad(loss)))(*lanes)
    assert np.isnan(indefinite) and np.isnan(infeasible)
    assert_allclose(good, slope(lambda gamma: loss(gamma, 2.0, 10**5), 0.05, 1), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("cache_size", [1, 200], ids=["block solver", "factored"])
def test_a_large_free_set_in_many_blocks(cache_size):
    rows, labels = blobs(1200, distance=0.8)
    loss = jax.jit(
        jax.value_and_grad(partial(of_logs, rows=rows, labels=labels, cache_size=cache_size))
    )
    logs = np.log([8.0, 1.5])
    assert_allclose(loss(logs)[1], differences(lambda p: loss(p)[0], logs), rtol=1e-4)


@pytest.mark.slow
def test_float32_at_the_default_tol_is_within_a_per_cent():
    def loss(gamma, C):
        return held_out_loss(fit_svc(RBF(gamma), X, y, C=C))

    exact = gradient_of(inputs_with(sample_weight=np.ones(60)), loss="hinge")
    with enable_x64(False):
        rough = jax.grad(loss, (0, 1))(0.5, 2.0)
    assert rough[0].dtype == np.float32
    assert_allclose(rough, [exact["kernel"].gamma, exact["C"]], rtol=1e-2)


def test_weights_of_any_size_leave_the_squared_hinge_its_gradient():
    inputs = inputs_with(sample_weight=np.where(np.arange(60) % 7 == 0, 1e-18, 1.0))

    def loss(gamma):
        return loss_of(inputs | dict(kernel=RBF(gamma)), loss="squared_hinge")

    assert_allclose(jax.grad(loss)(0.5), slope(loss, 0.5, 1), rtol=1e-4)


def of_a_smooth_kernel(logs, tol):
    rows, labels = blobs(400, 2)
    machine = fit_svc(RBF(jnp.exp(logs[0])), rows, labels, C=jnp.exp(logs[1]), tol=tol)
    return held_out_loss(machine, NEW[:, :2]), machine.converged


@pytest.mark.slow
@pytest.mark.parametrize(("precise", "error"), [(True, 1e-3), (False, 0.1)], ids=["f64", "f32"])
def test_the_gradient_does_not_depend_on_where_smo_stopped(precise, error):
    points = np.random.default_rng(0).uniform(np.log([1e-4, 1]), np.log([1, 1e3]), (30, 2))
    gradient = jax.jit(jax.grad(of_a_smooth_kernel, has_aux=True))
    exact = np.array([gradient(point, 1e-9)[0] for point in points])
    with enable_x64(precise):
        found, converged = map(np.array, zip(*(gradient(p, 1e-3) for p in points), strict=True))
    errors = np.linalg.norm(found - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert converged.sum() >= 25 and errors[converged].max() < error


@pytest.mark.slow_after_first
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_a_weight_of_zero_has_its_one_sided_derivative(loss):
    removed = np.arange(60) < 12
    inputs = inputs_with(sample_weight=1.0 - removed)
    found = gradient_of(inputs, loss=loss)["sample_weight"][removed]
    at_zero = loss_of(inputs, loss=loss)
    nudged = (inputs | dict(sample_weight=1.0 - removed + 1e-6 * row) for row in np.eye(60)[:12])
    expected = [(loss_of(own, loss=loss) - at_zero) / 1e-6 for own in nudged]
    assert np.count_nonzero(found) >= 3
    assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_a_masked_lane_leaves_a_shared_parameter_its_gradient():
    def loss(scale, C):
        machine = fit_svc(Linear(), scale * X, y, C=C, tol=1e-11)
        return jnp.where(machine.converged, held_out_loss(machine), 0)

    def total(scale):
        return jax.vmap(loss, (None, 0))(scale, np.array([1, np.inf])).sum()

    assert_allclose(jax.grad(total)(0.5), slope(lambda scale: loss(scale, 1.0), 0.5, 1), rtol=1e-4)
