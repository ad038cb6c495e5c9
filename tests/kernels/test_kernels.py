import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.metrics import pairwise

from jaxsvm import SVC, kernels
from jaxsvm.kernels import RBF, Laplacian, Linear, Polynomial, Precomputed, Sigmoid
from jaxsvm.kernels.product import product
from jaxsvm.machines.svc import Classifier, NuClassifier

from reference import blobs, slope

pytestmark = pytest.mark.usefixtures("x64")

A, B = blobs(7)[0], blobs(5, seed=1)[0]
GAMMAS = np.array([0.1, 0.5, 2.0])


class Rational(kernels.Kernel):
    width: float = kernels.positive(2.0)
    offset: float = -0.5
    power: int = kernels.static(2)

    def pair(self, a, b):
        return (1 + jnp.sum((a - b) ** 2) / self.width) ** -self.power + self.offset**2


RATIONAL = (1 + pairwise.euclidean_distances(A, B, squared=True) / 2) ** -2 + 0.25
MAP = np.array([[1, 0], [0.5, -1], [0, 2]])
MAPPED = ((A[:, None] - B) @ MAP) ** 2 @ GAMMAS[:2]
CASES = [
    (Linear(), A @ B.T),
    (Polynomial(3, 0.5, 1.0), pairwise.polynomial_kernel(A, B, 3, 0.5, 1.0)),
    (Sigmoid(0.2, -1.0), pairwise.sigmoid_kernel(A, B, 0.2, -1.0)),
    (RBF(0.7), pairwise.rbf_kernel(A, B, 0.7)),
    (RBF.from_sigma(2.0), pairwise.rbf_kernel(A, B, 1 / 8)),
    (RBF(GAMMAS), pairwise.rbf_kernel(A * GAMMAS**0.5, B * GAMMAS**0.5, 1.0)),
    (Rational(), RATIONAL),
    (kernels.PoweredExponential(0.7, 2.0), pairwise.rbf_kernel(A, B, 0.7)),
    (kernels.PoweredExponential(GAMMAS[:2], 1.2, MAP), np.exp(1e-4**0.6 - (MAPPED + 1e-4) ** 0.6)),
    (2 * RBF(0.7) + Linear() * Rational(), 2 * pairwise.rbf_kernel(A, B, 0.7) + A @ B.T * RATIONAL),
]


@pytest.mark.parametrize("degree", range(12))
def test_numpy_computes_powers_of_every_degree(degree):
    kernel = Polynomial(degree, 0.5, -0.2)
    expected = (0.5 * A @ B.T - 0.2) ** degree
    assert_allclose(kernel.gram(A, B), expected, rtol=1e-12)
    assert_allclose((kernel**5).gram(A, B), expected**5, rtol=1e-11)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("kernel", "expected"), CASES, ids=lambda case: type(case).__name__)
def test_gram_pair_and_diagonal_agree_with_the_formula(kernel, expected):
    assert_allclose(kernel(A, B), expected, rtol=1e-12)
    assert_allclose([[kernel.pair(a, b) for b in B] for a in A], expected, rtol=1e-12)
    assert_allclose(kernel.diagonal(kernel.prepare(A)), np.diag(kernel(A)), rtol=1e-12)
    assert pickle.loads(pickle.dumps(kernel)) == kernel


@pytest.mark.parametrize("kernel", [RBF(0.01), Linear(), Rational()])
@pytest.mark.parametrize("form", [np.ndarray.tolist, pd.DataFrame, lambda X: X.astype("u1")])
def test_other_forms_of_rows_give_the_same_gram(kernel, form):
    X = np.array([[0, 200], [17, 3], [20, 190]])
    assert_allclose(kernel(form(X)), kernel(X.astype(float)), rtol=1e-6)


def test_rows_may_be_images_or_pytrees():
    class Tagged(kernels.Kernel):
        table: jax.Array

        def pair(self, a, b):
            return self.table[a["tag"], b["tag"]] * jnp.vdot(a["x"], b["x"])

    table, tags = jnp.array([[1.0, 0.5], [0.5, 2.0]]), np.arange(7) % 2
    assert_allclose(Tagged(table)({"x": A, "tag": tags}), table[np.ix_(tags, tags)] * (A @ A.T))
    assert_allclose(RBF(0.5)(A.reshape(7, 3, 1)), RBF(0.5)(A))


def test_precomputed_rows_carry_their_index():
    assert_allclose(Precomputed()(B @ A.T, A @ A.T), B @ A.T)


def test_kernels_are_frozen_and_compare_by_value():
    assert RBF(GAMMAS) == RBF(jnp.array(GAMMAS)) != RBF(2 * GAMMAS)
    assert len({RBF(0.5), RBF(np.float32(0.5)), Sigmoid(0.5), Polynomial(2), Polynomial(3)}) == 4
    with pytest.raises(dataclasses.FrozenInstanceError):
        RBF().gamma = 2.0


def test_fields_are_leaves_unless_static():
    assert jax.tree.leaves(np.float64(3) * Polynomial(5, 0.5, 1.0) + Rational()) == [
        3,
        0.5,
        1,
        2,
        -0.5,
    ]


def test_only_positive_fields_are_unconstrained():
    kernel = 3.0 * Rational() + RBF(GAMMAS)
    free = kernels.unconstrain(kernel)
    assert_allclose(np.hstack(jax.tree.leaves(free)), [np.log(3), np.log(2), -0.5, *np.log(GAMMAS)])
    assert_allclose(kernels.constrain(free)(A), kernel(A))


def test_weights_are_learnable():
    gradient = jax.grad(lambda kernel: kernel(A, B).sum())(2.0 * Linear())
    assert_allclose(gradient.weight, (A @ B.T).sum())


def test_a_new_pair_replaces_the_parents_shortcuts():
    class Doubled(RBF):
        def pair(self, a, b):
            return 2 * super().pair(a, b)

    assert_allclose(Doubled(0.5)(A, B), 2 * RBF(0.5)(A, B))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: -1 * RBF(), "0 or more"),
        (lambda: RBF(np.ones(2))(A), "2 entries for 3 features"),
        (lambda: Polynomial(2, np.ones(2))(A), "2 entries for 3 features"),
        (lambda: Linear()(A, B[:, :2]), "3 and of 2 features"),
    ],
)
def test_bad_kernels_are_refused(bad, message):
    with pytest.raises(ValueError, match=message):
        bad()


def test_a_huge_gamma_in_float32_gives_the_identity():
    assert_allclose(RBF(np.float32(1e8))(A.astype("f4")), np.eye(7))


@pytest.mark.slow
def test_second_derivatives_hold_on_equal_rows():
    hessian = jax.hessian(lambda a: RBF(GAMMAS)(a[None], A[:1])[0, 0])(A[0])
    assert_allclose(hessian, -2 * np.diag(GAMMAS), atol=1e-12)


def test_tiled_product_and_its_gradient_equal_the_plain_ones():
    random = np.random.default_rng(0)
    X, Z, weights = blobs(700)[0], blobs(600, seed=1)[0], random.normal(size=600)
    wanted, columns = random.random(700) < 0.5, random.random(600) < 0.6

    @jax.jit
    def tiled(gamma):
        kernel = RBF(gamma)
        rows = kernel.prepare(X), kernel.prepare(Z)
        return product(kernel, *rows, jnp.array(weights), wanted=wanted, columns=columns)

    def plain(gamma):
        return wanted * (pairwise.rbf_kernel(X, Z, gamma) @ (weights * columns))

    assert_allclose(tiled(0.3), plain(0.3), atol=1e-11)
    assert_allclose(jax.grad(lambda g: tiled(g).sum())(0.3), slope(plain, 0.3, 1).sum(), rtol=1e-6)


def test_float32_keeps_distances_far_from_the_origin():
    far = (A + 1e4).astype("f4")
    assert_allclose(RBF(np.float32(0.5))(far), RBF(0.5)(A), atol=2e-3)


def test_a_combinations_pair_prepares_the_rows_of_its_parts():
    class Cosine(kernels.Kernel):
        def prepare(self, X):
            return X / jnp.linalg.norm(X, axis=1, keepdims=True)

        def pair(self, a, b):
            return a @ b

    expected = 2 * pairwise.cosine_similarity(A, B) + A @ B.T
    assert_allclose((2 * Cosine() + Linear()).pair(A[0], B[1]), expected[0, 1])


def test_kernels_inside_a_tuple_are_unconstrained_too():
    class Several(kernels.Kernel):
        parts: tuple

    free = kernels.unconstrain(Several((RBF(1.0), RBF.from_sigma([0.5**0.5]))))
    assert_allclose(np.hstack(jax.tree.leaves(free)), 0, atol=1e-12)


def test_float32_stays_float32_with_x64_on(x64):
    rows = np.ones((2, 3), np.float32)
    assert RBF(np.float32(0.5))(rows).dtype == RBF(0.5)(rows).dtype == np.float32


def test_classes_with_the_same_fields_never_share_a_compiled_program():
    """`jit` looks a program up by the structure of its arguments."""
    pairs = [
        (RBF(1.0), Laplacian(1.0)),
        (RBF() + RBF(), RBF() * RBF()),
        tuple(kind(None, None, None) for kind in (Classifier, NuClassifier)),
    ]
    for first, second in pairs:
        assert jax.tree.structure(first) != jax.tree.structure(second) and first != second


def test_a_mixins_methods_replace_the_parents_shortcuts_too():
    class CauchyPair:
        def pair(self, a, b):
            return 1 / (1 + self.gamma * jnp.sum((a - b) ** 2))

    class DoubledGram:
        def gram(self, A, B):
            return 2 * super().gram(A, B)

    class Cauchy(CauchyPair, RBF):
        pass

    class Doubled(DoubledGram, Linear):
        pass

    expected = 1 / (1 + 0.5 * pairwise.euclidean_distances(A, B, squared=True))
    assert_allclose(Cauchy(0.5)(A, B), expected)
    X, y = blobs()
    peer = svm.SVC(kernel=lambda A, B: 2 * A @ B.T, C=0.01, tol=1e-9).fit(X, y)
    found = SVC(kernel=Doubled(), C=0.01, tol=1e-9).fit(X, y).decision_function(A)
    assert_allclose(found, peer.decision_function(A), atol=1e-5)


@pytest.mark.parametrize("kernel", [RBF(), Linear() + RBF(), Rational()])
def test_two_vectors_are_not_taken_for_rows_of_one_feature(kernel):
    for a, b in (A[0], B[0]), (jnp.array(A[0]), B[0].tolist()):
        with pytest.raises(ValueError, match=r"kernel.pair\(a, b\)"):
            kernel(a, b)


def test_a_users_kernel_takes_vectors_of_indices_as_rows():
    class Lookup(kernels.Kernel):
        table: jax.Array

        def pair(self, a, b):
            return self.table[a, b]

    assert_allclose(Lookup(jnp.array(A @ A.T))([0, 2], [1, 3]), A[[0, 2]] @ A[[1, 3]].T)


def test_hooks_are_inherited_until_a_formula_is_replaced():
    class Named(kernels.Normalized):
        name: str = kernels.static("")

    class Halved(kernels.Normalized):
        def gram(self, A, B):
            return super().gram(A, B) / 2

    wrappers = RBF() + Linear(), 2 * RBF(), RBF() * RBF(), kernels.Normalized(RBF()), Named(RBF())
    for kernel in *wrappers, kernels.PoweredExponential(), kernels.Matern(), Polynomial():
        assert kernel._runs_in_numpy and kernel._keeps_sparse
    assert not Halved(RBF())._runs_in_numpy and Halved(RBF()).shift_invariant
