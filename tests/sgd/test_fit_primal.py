"""The optax trainer, against the exact solvers, arithmetic by hand and central differences."""

from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsvm import LinearSVC, LinearSVR, features, fit_primal, fit_svc
from jaxsvm.kernels import RBF, Linear
from jaxsvm.runtime.arrays import aligned_empty

from reference import blobs, differences, line, primal_objective, signs

X, y = blobs()
WEIGHTS = np.arange(60) % 3 * 0.7


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "loss", ["hinge", "squared_hinge", "epsilon_insensitive", "squared_epsilon_insensitive"]
)
def test_it_comes_within_a_thousandth_of_the_optimum(loss):
    epsilon = None if "hinge" in loss else 0.1
    rows, targets = line() if epsilon else (X, y)
    rows, targets = rows * [1, 30, 0.1] + 20, targets + (1000 if epsilon else 0)
    exact = LinearSVR(C=2, loss=loss, epsilon=0.1) if epsilon else LinearSVC(C=2, loss=loss)
    exact.fit(rows, targets, WEIGHTS)
    machine = fit_primal(rows, targets, C=2, loss=loss, sample_weight=WEIGHTS)
    problem = rows, targets, 2 * WEIGHTS, 1 + ("squared" in loss), epsilon
    objective = primal_objective(machine.coef, machine.intercept, *problem)
    assert objective <= 1.001 * primal_objective(exact.coef_, exact.intercept_, *problem)
    assert machine.history[-1] == pytest.approx(objective, rel=1e-4)
    scores = rows @ machine.coef + machine.intercept
    assert_allclose(machine.decision_function(rows), scores, atol=1e-3)
    assert_allclose(machine.predict(rows), scores if epsilon else np.sign(scores), atol=1e-3)


def test_plain_descent_takes_the_steps_of_the_formula(x64):
    machine = fit_primal(X, y, C=2, optimizer=optax.sgd(0.5), batch_size=60, epochs=5)
    w, b = np.zeros(3), 0.0
    for _ in range(5):
        pull = signs(y) * (signs(y) * (X @ w + b) < 1) / 60
        w, b = w - 0.5 * (w / (2 * 60) - pull @ X), b + 0.5 * pull.sum()
    assert_allclose(np.r_[machine.coef, machine.intercept], np.r_[w, b], atol=1e-12)
    assert machine.steps == len(machine.history) == 5


def test_an_epoch_sees_each_row_once_whatever_the_batch_size(x64):
    for size in 7, 59, 1000:
        rate = 1e-9 / -(-60 // size)
        machine = fit_primal(X, y, optimizer=optax.sgd(rate), batch_size=size, epochs=1)
        assert_allclose(machine.coef, 1e-9 * signs(y) @ X / 60, rtol=1e-6)


@pytest.mark.slow
def test_init_resumes_the_optimiser_and_the_shuffling():
    options = dict(
        optimizer=optax.adam(optax.cosine_decay_schedule(0.1, 24)), key=jax.random.key(1)
    )
    half = fit_primal(X, y, epochs=3, **options)
    both, whole = (
        fit_primal(X, y, epochs=3, init=half, **options),
        fit_primal(X, y, epochs=6, **options),
    )
    assert_allclose(np.r_[half.history, both.history], whole.history, rtol=1e-6)
    jax.tree.map(assert_allclose, both.opt_state, whole.opt_state)
    with pytest.raises(ValueError, match="another kind of optimizer"):
        fit_primal(X, y, init=half, optimizer=optax.sgd(0.1))


def test_the_default_optimiser_resumes_gently():
    trained = fit_primal(X, y)
    assert fit_primal(X, y, epochs=1, init=trained).history[0] < 1.01 * trained.history[-1]


@pytest.mark.slow
def test_an_optimiser_with_a_line_search(x64):
    machine = fit_primal(
        X, y, loss="squared_hinge", optimizer=optax.lbfgs(), batch_size=60, epochs=30
    )
    assert_allclose(machine.coef, LinearSVC(tol=1e-12).fit(X, y).coef_[0], atol=1e-6)


def test_vmap_over_C_weights_and_keys_equals_a_loop(x64):
    def fit(C, weights, key):
        return fit_primal(X, y, C=C, sample_weight=weights, key=key, epochs=20)

    lanes = (
        jnp.array([0.1, 10]),
        np.stack([WEIGHTS, WEIGHTS[::-1]]),
        jax.random.split(jax.random.key(0)),
    )
    stacked = jax.jit(jax.vmap(fit))(*lanes)
    expected = [fit(*lane).decision_function(X) for lane in zip(*lanes, strict=True)]
    assert_allclose(stacked.decision_function(X), expected, atol=1e-9)


@pytest.mark.slow
def test_the_derivative_agrees_with_the_duals_even_at_a_large_C(x64):
    held_out, labels = blobs(seed=1)

    def validation_loss(point, fit):
        gamma, C, weight = point
        rows, new = (features.nystroem(RBF(gamma), part, X[:10]) for part in (X, held_out))
        weights = jnp.where(y > 0, weight, 1)
        machine = fit(rows, y, C=C, sample_weight=weights, loss="squared_hinge")
        return jax.nn.softplus(-signs(labels) * machine.decision_function(new)).mean()

    def dual(*data, **options):
        return fit_svc(Linear(), *data, **options, tol=1e-10)

    exact = jax.jit(jax.grad(partial(validation_loss, fit=dual)))
    for batch_size, error in (None, 1e-4), (30, 0.05):
        fit = partial(fit_primal, batch_size=batch_size)
        gradient = jax.jit(jax.grad(partial(validation_loss, fit=fit)))
        for point in jnp.array([[0.3, 2.0, 1.5], [0.3, 100, 1.5]]):
            assert_allclose(gradient(point), exact(point), rtol=error)


@pytest.mark.slow
def test_the_derivative_is_that_of_the_training_that_was_done(x64):
    rows, targets = line()
    rows[:, 0] = 0  # its gradient is 0 throughout, where Adam's square root has no slope

    def intercept(point):
        C, epsilon, scale, shift = point
        options = dict(C=C, epsilon=epsilon, loss="squared_epsilon_insensitive", epochs=3)
        return fit_primal(scale * rows, targets + shift * rows[:, 1], **options).intercept

    point = jnp.array([0.5, 0.1, 1.0, 0.2])
    assert_allclose(jax.grad(intercept)(point), differences(intercept, point), atol=1e-7)


def test_divergence_is_data_and_the_weights_stay_finite():
    def fit(rate):
        return fit_primal(X, y, loss="squared_hinge", optimizer=optax.sgd(rate), epochs=80)

    machines = jax.vmap(fit)(jnp.array([0.01, 100, 1e38]))
    assert machines.diverged.tolist() == [False, True, True]
    assert machines.steps[0] == 80 > machines.steps[1] > machines.steps[2]
    assert np.isfinite(machines.coef).all()
    assert fit_primal(1e4 * X, y, loss="squared_hinge", optimizer=optax.sgd(1e3), epochs=1).diverged


def test_nan_counts_only_in_a_row_with_weight():
    spoilt = np.where(WEIGHTS[:, None] == 0, np.nan, X)
    clean = fit_primal(X, y, sample_weight=WEIGHTS)
    assert_array_equal(fit_primal(spoilt, y, sample_weight=WEIGHTS).coef, clean.coef)
    assert not clean.diverged
    with pytest.raises(ValueError, match="NaN or infinity"):
        fit_primal(spoilt, y)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "options",
    [
        dict(C=-1),
        dict(C=np.inf),
        dict(epsilon=-1),
        dict(sample_weight=0 * WEIGHTS),
        dict(sample_weight=WEIGHTS - 0.1),
    ],
)
def test_a_problem_without_a_solution_is_refused_or_if_traced_counts_as_diverged(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fit_primal(X, y, **options)
    lanes = jax.tree.map(lambda value: np.array([value], float), options)
    assert jax.vmap(partial(fit_primal, X, y, epochs=1))(**lanes).diverged.all()


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (X[:59], {}, "y must have shape"),
        (X[:, 0], {}, "must be a matrix"),
        (X, dict(loss="log"), "loss must be one of"),
        (X, dict(epochs=0), "epochs"),
        (X, dict(C=np.ones(2)), "C must be one number"),
    ],
)
def test_shapes_and_settings_are_checked(rows, options, cause):
    with pytest.raises(ValueError, match=cause):
        fit_primal(rows, y, **options)


@pytest.mark.parametrize("labels", [y + 1, np.arange(60) % 3, X[:, 0]])
def test_a_hinge_needs_two_classes(labels):
    with pytest.raises(ValueError, match="one label above 0"):
        fit_primal(X, labels)


@pytest.mark.slow
def test_traced_input_that_is_invalid_predicts_no_label():
    spoilt = np.where(np.arange(60)[:, None] == 5, np.nan, X)
    lanes = np.stack([X, spoilt, X, X]), np.stack([y, y, y + 1, np.arange(60) % 3])
    machines = jax.vmap(partial(fit_primal, epochs=2))(*lanes)
    assert machines.diverged.tolist() == [False, True, True, True]
    labels = jax.jit(type(machines).predict)(machines, spoilt)
    assert_array_equal(labels[0] == 0, np.arange(60) == 5)
    assert not labels[1:].any()
    sound, failed = (jax.tree.map(itemgetter(k), machines) for k in range(2))
    with pytest.raises(ValueError, match="NaN or infinity"):
        sound.predict(spoilt)
    with pytest.raises(ValueError, match="fit failed"):
        failed.predict(X)


def test_rows_that_change_after_the_call_do_not_change_the_result():
    rows = aligned_empty(X.shape, np.float32)  # JAX would read this one in place.
    expected = fit_primal(X, y).coef
    for _ in range(5):
        rows[:] = X
        machine = fit_primal(rows, y)
        rows[:] = 0
        assert_array_equal(machine.coef, expected)
