"""Programmes of a user's own, and the formulations that are stated with the same means."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, sparse
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

import jaxsvm
from jaxsvm import Status, fit_dual, kernels
from jaxsvm.dual.host import HostDriver
from jaxsvm.dual.layout import HostLayout
from jaxsvm.dual.problem import Budget
from jaxsvm.gram.evaluation import HostRows, OnHost
from jaxsvm.machines.dual import checked_terms, dual_problem

from reference import blobs, line, signs, slope

X, y = line()
NEW, LABELS = line(seed=1)[0], blobs()[1]
RBF, K = kernels.RBF(0.5), rbf_kernel(X, gamma=0.5)


pytestmark = pytest.mark.usefixtures("x64")


def programme(name, n=60, seed=0):
    """Random terms of this form, with boxes of every kind."""
    random = np.random.default_rng(seed)
    size = {"repeated rows": 3 * n // 2, "few rows": n // 2 + 1}.get(name, n)
    lower = random.uniform(-2, 0.2, size)
    terms = dict(linear=random.normal(size=size), lower=lower, total=None)
    terms["upper"] = lower + random.uniform(0.5, 3, size)
    terms["upper"][0] = lower[0]
    if name != "no sum":
        terms["diagonal"] = random.uniform(0.1, 1, size)
        terms["lower"][1::7], terms["upper"][2::5] = -np.inf, np.inf
    if "rows" in name:
        terms["rows"] = random.integers(n, size=size)
    if not name.startswith("no sum"):
        k = 7 if name == "many groups" else 2
        terms |= dict(groups=np.arange(size) % k, total=random.normal(size=k))
    return terms


FORMS = "no sum", "many groups", "repeated rows", "few rows", "no sum, with a diagonal"


def parts(gram, terms):
    """The Hessian, and the matrix of the sums."""
    rows = terms.get("rows", np.arange(len(gram)))
    hessian = gram[np.ix_(rows, rows)] + np.diag(terms.get("diagonal", 0 * rows))
    k = 0 if terms["total"] is None else np.size(terms["total"])
    return hessian, 1.0 * (terms.get("groups", 0 * rows) == np.arange(k)[:, None])


def by_scipy(gram, terms):
    (hessian, members), linear = parts(gram, terms), terms["linear"]
    total = terms["total"]
    found = optimize.minimize(
        lambda b: (b @ hessian @ b / 2 - linear @ b, hessian @ b - linear),
        0 * linear,
        jac=True,
        method="SLSQP",
        bounds=optimize.Bounds(terms["lower"], terms["upper"]),
        constraints=[optimize.LinearConstraint(members, total, total)] if len(members) else [],
        options=dict(ftol=1e-16, maxiter=2000),
    )
    return found.x, -found.fun


def assert_optimal(gram, terms, beta, multipliers, tol):
    (hessian, members), beta = parts(gram, terms), np.asarray(beta)
    assert ((terms["lower"] <= beta) & (beta <= terms["upper"])).all()
    np.testing.assert_allclose(members @ beta, terms["total"] if len(members) else [], atol=1e-9)
    residuals = terms["linear"] - hessian @ beta - np.asarray(multipliers) @ members
    assert residuals[beta < terms["upper"]].max() <= tol
    assert residuals[beta > terms["lower"]].min() >= -tol


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", FORMS)
def test_a_programme_has_scipys_solution(name):
    terms = programme(name)
    machine, (beta, objective) = fit_dual(RBF, X, **terms, tol=1e-10), by_scipy(K, terms)
    assert machine.converged
    assert_optimal(K, terms, machine.beta, machine.multipliers, 1e-9)
    coef = np.bincount(terms.get("rows", np.arange(60)), beta, 60)
    offset = np.mean(machine.multipliers) if machine.multipliers.size else 0
    expected = rbf_kernel(NEW, X, gamma=0.5) @ coef + offset
    np.testing.assert_allclose(machine.decision_function(NEW), expected, atol=1e-6)
    np.testing.assert_allclose([machine.primal_objective, machine.dual_objective], objective, 1e-8)
    np.testing.assert_array_equal(machine.support, abs(coef) > 1e-7)
    if "rows" in name:
        assert fit_dual(RBF, X, **terms, init=machine).steps == 0


@pytest.mark.parametrize("kernel", [RBF, kernels.Linear()], ids=["rbf", "linear"])
@pytest.mark.parametrize(("n", "scale"), [(60, 1), (60, 1e3), (1300, 1)])
@pytest.mark.parametrize("name", FORMS)
def test_the_host_reaches_the_optimum_by_every_method(name, n, scale, kernel):
    """Wide boxes call for Newton's method, and long problems for working sets."""
    rows, terms = line(n)[0], programme(name, n)
    terms |= {side: scale * terms[side] for side in ("lower", "upper")}
    built = dual_problem(
        OnHost(kernel), HostRows.of(kernel, rows), **checked_terms(n, float, **terms)
    )
    problem = replace(built, layout=HostLayout())
    driver = HostDriver(100, np.inf, lambda *_: None, keeps_weights=kernel is not RBF)
    found = driver.solve(problem, 0 * problem.linear, Budget(np.array(1e-5), np.array(10**6)))
    assert found.status == Status.CONVERGED
    gram = rbf_kernel(rows, gamma=0.5) if kernel is RBF else rows @ rows.T
    assert_optimal(gram, terms, found.coef, found.multipliers, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["no sum", "many groups"])
def test_a_long_programme_is_solved_in_compiled_code(name):
    rows, terms = line(1300)[0], programme(name, 1300)
    machine = fit_dual(RBF, rows, **terms, tol=1e-6)
    assert machine.converged
    assert_optimal(rbf_kernel(rows, gamma=0.5), terms, machine.beta, machine.multipliers, 2e-6)


def assert_differences(function, point, seed=0):
    """Along a random direction in each argument by itself."""
    function, random = jax.jit(jax.value_and_grad(function)), np.random.default_rng(seed)
    gradient = function(point)[1]
    for name, value in point.items():
        direction = jax.tree.map(np.zeros_like, point) | {name: random.normal(size=np.shape(value))}
        expected = slope(lambda point: function(point)[0], point, direction, 1e-6)
        found = np.vdot(gradient[name], direction[name])
        assert abs(expected) > 1e-4, name
        np.testing.assert_allclose(found, expected, rtol=1e-4, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS[:4])
def test_every_term_has_its_derivative(name):
    terms = programme(name)
    # The width is an argument, so that a fixed variable stays fixed.
    lower, upper = terms.pop("lower"), terms.pop("upper")
    still = {key: terms.pop(key, None) for key in ("rows", "groups")}
    point = {key: value for key, value in terms.items() if value is not None}
    point |= dict(X=X, gamma=0.5, lower=0 * terms["linear"], upper=0 * terms["linear"])
    point["sample_weight"] = np.linspace(0.5, 2, 60)

    def loss(point):
        point = dict(total=None) | point
        kernel, rows = kernels.RBF(point.pop("gamma")), point.pop("X")
        point["upper"] = upper + point["lower"] + point["upper"] * (upper > lower)
        point["lower"] += lower
        machine = fit_dual(kernel, rows, **point, **still, tol=1e-11)
        return jnp.sin(machine.decision_function(NEW)).sum() + (machine.multipliers**2).sum()

    assert_differences(loss, point)


@pytest.mark.slow
def test_it_composes_with_vmap_and_hessian():
    terms = programme("repeated rows")

    def fit(scale):
        return fit_dual(
            kernels.RBF(scale), X, **terms | dict(total=scale * terms["total"]), tol=1e-11
        )

    def loss(scale):
        return (fit(scale).decision_function(NEW) ** 2).sum()

    stack = jax.vmap(fit)(jnp.array([0.3, 1.0]))
    np.testing.assert_allclose(stack.dual_coef[1], fit(1.0).dual_coef, atol=1e-9)
    gradient = jax.jit(jax.grad(loss))
    np.testing.assert_allclose(jax.jit(jax.hessian(loss))(0.5), slope(gradient, 0.5, 1, 1e-6), 1e-4)


@pytest.mark.slow
def test_a_weight_counts_as_copies_and_has_a_derivative_at_zero():
    weights, box = np.arange(60) % 3, dict(lower=-0.5, upper=0.7, diagonal=0.8, tol=1e-11)

    def values(weights):
        machine = fit_dual(RBF, X, linear=y, **box, sample_weight=weights)
        return machine.decision_function(NEW).sum()

    copies = fit_dual(RBF, X.repeat(weights, 0), linear=y.repeat(weights), **box)
    np.testing.assert_allclose(values(weights), copies.decision_function(NEW).sum(), 1e-9)
    expected = (values(weights + 1e-7 * (weights == 0)) - values(weights)) / 1e-7
    np.testing.assert_allclose(jax.grad(values)(1.0 * weights)[::3].sum(), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["no sum", "few rows"])
def test_a_mesh_gives_the_same_machine(name, mesh):
    terms = programme(name)
    machine = fit_dual(RBF, X, **terms, tol=1e-10, mesh=mesh)
    assert_optimal(K, terms, machine.beta, machine.multipliers, 1e-9)
    expected = fit_dual(RBF, X, **terms, tol=1e-10).decision_function(NEW)
    np.testing.assert_allclose(machine.decision_function(NEW), expected, atol=1e-7)


BAD_VALUES = [
    (dict(lower=np.where(np.arange(60) == 4, 2, -1)), "variable 4: lower is 2, and upper is 1"),
    (dict(total=61), "total is 61, .* at most 60"),
    (dict(total=[0, -31], groups=LABELS), "in group 1, .* at least -30"),
    (dict(diagonal=-1), "diagonal must be 0 or more"),
    (dict(rows=np.arange(60) + 1), "rows must be from 0 to 59, and holds 60"),
    (dict(groups=LABELS - 1, total=[0, 0]), "groups must be from 0"),
    (dict(total=None, lower=2), "No value lies"),
]
BAD_SHAPES = [
    (dict(linear=y[:5]), r"linear must be one number or have shape \(60,\)"),
    (dict(upper=np.ones((60, 1))), "upper must be one number"),
    (dict(total=[0, 0]), r"total must be one number or have shape \(1,\)"),
    (dict(total=[0, 0], groups=np.arange(60) % 3), r"shape \(3,\), one per group"),
    (dict(total=None, groups=LABELS), "total cannot be None"),
    (dict(rows=y), "rows must be integers"),
    (dict(rows=LABELS > 0), "rows must be integers"),
    (dict(rows=[]), "no variables"),
    (dict(groups=LABELS * 5000), "to 1023"),
    (dict(init=np.zeros(3)), "init must have shape"),
]


@pytest.mark.parametrize(("change", "message"), BAD_VALUES + BAD_SHAPES)
def test_bad_terms_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        fit_dual(RBF, X, **dict(linear=y, lower=-1, upper=1) | change)


@pytest.mark.slow
@pytest.mark.parametrize("change", [BAD_VALUES[k][0] for k in (0, 1, 4, 6)])
def test_bad_terms_that_are_traced_give_a_status(change):
    machine = jax.jit(partial(fit_dual, RBF, X))(**dict(linear=y, lower=-1, upper=1) | change)
    assert machine.status == Status.INFEASIBLE
    assert np.isnan(machine.decision_function(NEW)).all()


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_a_classifier_without_intercept_is_liblinears(loss):
    rows, options = blobs()[0] + 3, dict(C=2, loss=loss, fit_intercept=False, tol=1e-10)
    expected = svm.LinearSVC(**options, max_iter=10**7, random_state=0).fit(rows, LABELS)
    for given in rows, sparse.csr_array(rows):
        machine = jaxsvm.fit_svc(kernels.Linear(), given, LABELS, **options)
        assert machine.intercept == 0
        np.testing.assert_allclose(machine.coef, expected.coef_[0], atol=1e-6)
    np.testing.assert_allclose(machine.primal_objective, machine.dual_objective, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_least_squares_svm_is_a_linear_solve(fit_intercept):
    options = dict(C=3, epsilon=0, loss="squared", fit_intercept=fit_intercept, tol=1e-10)
    machine = jaxsvm.fit_svr(RBF, X, y, **options)
    border = np.full((60, 1), 1.0 * fit_intercept)
    system = np.block([[K + np.eye(60) / 6, border], [border.T, 1 - fit_intercept]])
    expected = np.linalg.solve(system, np.append(y, 0))
    np.testing.assert_allclose(np.append(machine.dual_coef, machine.intercept), expected, atol=1e-8)
    errors = y - K @ expected[:60] - expected[60]
    objective = expected[:60] @ K @ expected[:60] / 2 + 3 * errors @ errors
    np.testing.assert_allclose([machine.primal_objective, machine.dual_objective], objective, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["absolute", "squared"])
def test_a_tube_of_its_own_for_each_row(loss):
    widths, side = np.linspace(0, 1, 60), np.repeat([1, -1], 60)
    machine = jaxsvm.fit_svr(RBF, X, y, C=2, epsilon=widths, loss=loss, tol=1e-10)
    limit, ridge = (2, 0) if loss == "absolute" else (np.inf, 1 / 4)
    terms = dict(linear=np.r_[y - widths, y + widths], rows=np.tile(np.arange(60), 2), total=0)
    terms |= dict(lower=np.where(side > 0, 0, -limit), upper=np.where(side > 0, limit, 0))
    beta, objective = by_scipy(K, terms | dict(diagonal=np.full(120, ridge)))
    np.testing.assert_allclose(K @ machine.dual_coef, K @ (beta[:60] + beta[60:]), atol=1e-6)
    np.testing.assert_allclose(machine.primal_objective, objective, 1e-8)
    outside = np.maximum(abs(y - machine.predict(X)) - widths, 0)
    np.testing.assert_allclose(machine.slack, outside, atol=1e-9)


@pytest.mark.slow
def test_a_quantile_has_scipys_solution_and_its_share_of_the_rows():
    machine = jaxsvm.fit_quantile(RBF, X, y, quantile=0.8, C=2, tol=1e-10)
    beta, objective = by_scipy(K, dict(linear=y, lower=-0.4, upper=1.6, total=0))
    np.testing.assert_allclose(K @ machine.dual_coef, K @ beta, atol=1e-6)
    np.testing.assert_allclose(machine.primal_objective, objective, 1e-8)
    errors = y - machine.predict(X)
    assert (errors < -1e-8).mean() <= 0.8 <= (errors < 1e-8).mean()
    assert machine.quantile == pytest.approx(0.8)
    for wrong in 0.0, 1.0, 1.5, -1.0:
        assert jax.jit(jaxsvm.fit_quantile)(RBF, X, y, quantile=wrong).status == Status.INFEASIBLE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "point"),
    [
        (jaxsvm.fit_quantile, dict(y=y, quantile=0.3)),
        (partial(jaxsvm.fit_svr, loss="squared"), dict(y=y, epsilon=np.linspace(0.1, 1, 60))),
        (partial(jaxsvm.fit_svc, y=signs(LABELS), fit_intercept=False), {}),
    ],
    ids=["quantile", "squared", "without intercept"],
)
def test_the_formulations_have_their_derivatives(fit, point):
    def loss(point):
        point = dict(point)
        machine = fit(kernels.RBF(point.pop("gamma")), **point, tol=1e-11)
        return jnp.sin(machine.decision_function(NEW)).sum()

    assert_differences(loss, point | dict(X=X, gamma=0.5, C=2.0, sample_weight=np.ones(60)))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("term", ["linear", "diagonal"])
def test_a_term_that_is_not_finite_ends_the_fit(term, value):
    terms = dict(linear=y.copy(), lower=-1, upper=1, diagonal=np.ones(len(y)))
    terms[term][0] = value
    with pytest.raises(ValueError, match=f"{term} must not hold {value}"):
        fit_dual(RBF, X, **terms)
    assert jax.jit(fit_dual)(RBF, X, **terms).status == Status.NON_FINITE


@pytest.mark.parametrize(
    ("terms", "empty"), [(dict(groups=LABELS + 1), 0), (dict(groups=LABELS, total=[0, 0, 0]), 2)]
)
def test_a_group_without_variables_is_refused(terms, empty):
    with pytest.raises(ValueError, match=f"Group {empty} has no variable"):
        fit_dual(RBF, X, linear=y, lower=-1, upper=1, **terms)
