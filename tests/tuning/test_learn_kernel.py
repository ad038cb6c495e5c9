"""`learn_kernel`, its leave-one-out loss, and the copies that it holds out together."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxsvm import SVR, plot
from jaxsvm.kernels import RBF, Kernel, Spectrum, Transformed, positive
from jaxsvm.runtime.settings import own_settings
from jaxsvm.tuning import copies, learn_kernel, left_out, table
from jaxsvm.tuning.examples import Examples, gram_matrix
from jaxsvm.tuning.learner import Learner
from jaxsvm.tuning.space import Family, Space, kernel_parameters

from reference import differences

ROWS = np.random.default_rng(0).normal(size=(900, 5))
X, NEW = ROWS[:120], ROWS[120:]


class Cauchy(Kernel):
    gamma: np.ndarray = positive()

    def pair(self, a, b):
        return 1 / (1 + jnp.sum(self.gamma * (a - b) ** 2))


def score(found, rows, target):
    model = SVR(kernel=found.kernel, C=0.5 / found.history[-1]["ridge"], loss="squared", epsilon=0)
    return model.fit(rows, target(rows)).score(NEW, target(NEW))


@pytest.mark.parametrize("groups", [None, np.arange(40) // 3])
def test_left_out_errors_are_those_of_separate_fits(groups):
    rows = X[:40]
    examples = Examples.of(rows, rows[:, 0] ** 2, 1.0 + np.arange(40) % 3, False, groups)
    gram = np.exp(-0.5 * ((rows[:, None] - rows) ** 2).sum(2))
    targets, weights = examples.targets[:, 0], examples.weights

    def error(k):
        rest = np.arange(40) != k if groups is None else groups != groups[k]
        matrix = np.pad(
            gram[rest][:, rest] + np.diag(0.2 / weights[rest]), (0, 1), constant_values=1
        )
        matrix[-1, -1] = 0
        found = np.r_[gram[k, rest], 1] @ np.linalg.solve(matrix, np.r_[targets[rest], 0])
        return weights[k] * (found - targets[k]) ** 2

    expected = [*map(error, range(40))]
    assert_allclose(left_out.on_host(RBF(0.5), 0.2, examples).errors, expected)
    with own_settings():
        assert_allclose(left_out.compiled(64, RBF(0.5), 0.2, examples).errors, expected)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("labelled", "groups"), [(False, None), (True, np.arange(40) // 3)])
def test_the_gradient_matches_differences(labelled, groups, compiles):
    kernel, random = RBF(np.full(5, 0.2)), np.random.default_rng(0)
    examples = Examples.of(X[:40], np.arange(40) % 3, 1 + X[:40, 1] ** 2, labelled, groups)
    family = Family(kernel, Space(kernel_parameters(kernel)))
    learner = Learner(family, examples, 1, random, np.inf, compiles=compiles)
    point, batch = random.normal(-1.5, 0.3, 6), np.arange(40)
    with own_settings():
        expected = differences(lambda at: learner.on_batch(at, batch)[0].sum(), point)
        assert_allclose(learner.on_batch(point, batch)[1](), expected, rtol=1e-4, atol=1e-7)


def test_a_users_kernel_is_learned_from_any_start():
    def target(rows):
        return np.sin(2 * rows[:, 1])

    start = Cauchy(np.full(5, 1e4))
    found = learn_kernel(start, X, target(X), steps=40)
    assert type(found.kernel) is Cauchy and found.kernel.gamma.argmax() == 1
    assert (
        score(found, X, target)
        > 0.9
        > score(learn_kernel(start, X, target(X), steps=0), X, target) + 0.1
    )
    stages = [text.get_text() for text in plot.convergence(found).child_axes[0].get_xticklabels()]
    assert stages == ["widths", "all fields", "all rows"]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.adam(0.1)])
def test_a_network_is_learned(optimizer):
    def target(rows):
        return np.sin(rows.sum(1))

    start = Transformed(RBF(), lambda params, x: x @ params["w"], {"w": np.eye(5)})
    found = learn_kernel(start, X, target(X), optimizer=optimizer)
    assert (
        score(found, X, target)
        > 0.85
        > score(learn_kernel(start, X, target(X), steps=0), X, target) + 0.2
    )


@pytest.mark.slow
@pytest.mark.parametrize("n", [1024, 1100])
def test_neighbours_show_the_fine_structure_of_a_long_table(n):
    rows = np.random.default_rng(0).uniform(size=(n, 2))
    found = learn_kernel(RBF(np.ones(2)), np.float32(rows), np.sin(60 * rows[:, 0]), steps=30)
    assert found.kernel.gamma[0] > 100 * found.kernel.gamma[1] and found.history[-1]["loss"] < 0.01


@pytest.mark.slow
def test_sparse_rows_and_text_are_learned_from():
    found = learn_kernel(RBF(np.ones(5)), sparse.csr_array(X), X[:, 3] > 0, steps=20)
    assert found.kernel.gamma.argmax() == 3
    words = ["".join(row) for row in np.random.default_rng(0).choice([*"abc"], (60, 8))]
    history = learn_kernel(
        2 * Spectrum(2), words, ["ab" in word for word in words], steps=5
    ).history
    assert history[-1]["loss"] < 0.8


def test_copies_do_not_drive_the_ridge_to_zero():
    noise = np.random.default_rng(1).normal(size=40)
    history = learn_kernel(RBF(), X[:40].repeat(3, 0), noise.repeat(3)).history
    assert history[-1]["loss"] > 0.85


def test_equal_rows_of_a_few_discrete_columns_are_no_copies():
    assert_array_equal(copies.first_copies(1.0 * (X[:, :3] > 0)), np.arange(120))
    assert_array_equal(copies.first_copies(np.r_[X, X[:2]])[120:], [0, 1])
    assert_array_equal(copies.near_copies(X), np.arange(120))
    assert_array_equal(copies.near_copies(np.r_[X, X + 0.01]), np.arange(240) % 120)


def test_the_tables_kernel_equals_its_plain_form():
    features = table.Features(np.array([0, 0, 1, 2, 2]), np.arange(5) % 2, np.arange(5) != 1)
    kernel, rows = table.start_for(X, features)
    family = Family(kernel, space := Space(kernel_parameters(kernel)))
    start = space.point({})
    kernel = family.kernel(start + np.random.default_rng(0).normal(0, 0.3, len(start)))
    rows = rows.astype(float)
    assert_allclose(gram_matrix(kernel.plain(5), rows[:, :5]), gram_matrix(kernel, rows), atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (RBF(), dict(y=X[1:, 0]), "y must have shape"),
        (RBF(), dict(X=X * np.nan), "X holds NaN"),
        (RBF(), dict(y=np.arange(120)), "task="),
        (RBF(), dict(sample_weight=np.zeros(120)), "2 rows with weight"),
        (RBF(), dict(steps=-1), "steps"),
        (RBF(), dict(groups=[1]), "groups must have shape"),
    ],
)
def test_bad_input_is_named(kernel, options, message):
    with pytest.raises(ValueError, match=message):
        learn_kernel(kernel, **dict(X=X, y=X[:, 0]) | options)
