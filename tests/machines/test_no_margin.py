"""A nu that is too small for the classes' overlap has the optimum w = 0, and so gives no model."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.optimize import linprog
from sklearn.exceptions import ConvergenceWarning

from jaxsvm import GradientSearchCV, NuSVC, Status, fit_nu_svc
from jaxsvm.kernels import Linear

from reference import blobs, signs

X, y = blobs(distance=1.5)


@pytest.fixture(scope="module")
def lowest_nu():
    """The largest share of the weight at which the two classes' reduced hulls still meet."""
    balance = signs(y) * np.c_[X, np.ones(60)].T
    return -linprog(-np.ones(60), A_eq=balance, b_eq=np.zeros(4), bounds=(0, 1)).fun / 60


def test_the_estimator_refuses_it_and_keeps_its_model(lowest_nu):
    model = NuSVC(nu=1.05 * lowest_nu, kernel="linear").fit(X, y)
    before = model.decision_function(X)
    with pytest.raises(ValueError, match=r"no margin.*Raise nu"):
        model.set_params(nu=0.95 * lowest_nu).fit(X, y)
    assert_array_equal(model.decision_function(X), before)
    with pytest.raises(ValueError, match="no margin"):
        model.fit(np.r_[X, X[:30] + 20], np.r_[y, np.full(30, 2)])


@pytest.mark.slow
def test_the_function_gives_a_failed_status_and_no_labels(lowest_nu):
    nus = lowest_nu * np.array([0, 0.1, 0.5, 0.95, 1.1])
    machines = jax.vmap(lambda nu: fit_nu_svc(Linear(), X, y, nu=nu))(nus)
    assert machines.status.tolist() == [Status.INFEASIBLE] * 4 + [Status.CONVERGED]
    assert (machines.predict(X) != 0).any(1).tolist() == [False] * 4 + [True]


@pytest.mark.slow
def test_a_search_passes_over_it(lowest_nu):
    with pytest.warns(ConvergenceWarning, match="had no solution"):
        search = GradientSearchCV(NuSVC(nu=lowest_nu / 4, kernel="linear")).fit(X, y)
    assert search.best_params_["nu"] > lowest_nu and search.best_estimator_.converged_


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*had no solution")
def test_a_search_finds_a_margin_between_classes_that_nearly_coincide():
    search = GradientSearchCV(NuSVC(kernel="linear")).fit(*blobs(200, distance=0.2))
    assert search.best_params_["nu"] > 0.5 and search.best_estimator_.converged_
