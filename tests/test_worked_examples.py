"""Examples whose answers are known from elsewhere."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.datasets import load_iris, make_moons
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from jaxsvm import SVC, LinearSVC
from jaxsvm.kernels import RBF, Polynomial

from reference import blobs

# The support vectors published by G. Betancourt, "Las máquinas de soporte vectorial (SVMs)", for
# two spirals and σ = 1. The optima below are scikit-learn's on these rows, at tol=1e-9.
POSITIVE = [
    (0.0625, 2.0007),
    (2.5263, 1.2379),
    (0.3844, 0.3465),
    (-0.3321, -0.3822),
    (0.1254, -1.4875),
]
NEGATIVE = [(-0.0573, -1.5489), (-0.2136, -0.1409), (0.2116, 1.2649)]
AT_100 = [(-2.1932, -0.4391), (-1.6895, -0.4672), (-1.9075, -0.4692)]
ABOVE_100 = [(-1.3457, -0.6016)]


@pytest.mark.parametrize(
    ("C", "further", "objective", "intercept"),
    [
        (100, AT_100, 220.377, -0.0260),
        *((C, ABOVE_100, 242.246, -0.5466) for C in (1e3, 1e4, np.inf)),
    ],
)
def test_the_two_spiral_optimum(C, further, objective, intercept):
    X = np.array(POSITIVE + NEGATIVE + further)
    model = SVC(kernel=RBF.from_sigma(1.0), C=C, tol=1e-9).fit(X, np.arange(len(X)) < len(POSITIVE))
    assert model.dual_objective_ == pytest.approx(objective, abs=5e-4)
    assert model.intercept_[0] == pytest.approx(intercept, abs=5e-5)


def test_the_kernel_trick():
    X, y = blobs(features=2)
    lifted = np.c_[X[:, 0] ** 2, 2**0.5 * X[:, 0] * X[:, 1], X[:, 1] ** 2]
    explicit = SVC(kernel="linear", tol=1e-9).fit(lifted, y).decision_function(lifted)
    implicit = SVC(kernel=Polynomial(2, 1.0, 0.0), tol=1e-9).fit(X, y).decision_function(X)
    assert_allclose(implicit, explicit, atol=1e-6)


def test_iris_petals():
    X, species = load_iris(return_X_y=True)
    petals, labels = X[:100, 2:], species[:100].copy()
    for model in SVC(kernel="linear", C=1), LinearSVC(C=1, loss="hinge"):
        make_pipeline(StandardScaler(), model).fit(X[:, 2:], species == 2)
        assert model.intercept_[0] == pytest.approx(-2.85, abs=5e-3)

    hard = SVC(kernel="linear", C=np.inf)
    assert hard.fit(petals, labels).score(petals, labels) == 1
    labels[0] = 1
    with pytest.raises(ValueError, match="not separable"):
        hard.fit(petals, labels)
    assert SVC(kernel="linear").fit(petals, labels).score(petals, labels) == 0.99


POLY, NARROW = dict(kernel="poly", degree=3, coef0=1, C=5), dict(kernel="rbf", gamma=5, C=0.001)


@pytest.mark.parametrize(
    ("degree", "ours", "peer"),
    [
        (3, LinearSVC(C=10, loss="hinge"), svm.SVC(kernel="linear", C=10)),
        (1, SVC(**POLY), svm.SVC(**POLY)),
        (1, SVC(**NARROW), svm.SVC(**NARROW)),
    ],
    ids=["polynomial features", "polynomial kernel", "rbf"],
)
def test_the_moons(degree, ours, peer):
    X, y = make_moons(100, noise=0.15, random_state=42)
    steps = PolynomialFeatures(degree, include_bias=degree > 1), StandardScaler()
    scores = [make_pipeline(*steps, model).fit(X, y).decision_function(X) for model in (ours, peer)]
    assert_allclose(*scores, atol=0.01 * abs(scores[1]).max())
