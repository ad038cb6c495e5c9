"""One algorithm, two drivers: every formulation gives the same answer through both, in float64."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

import jaxsvm
from jaxsvm import Status
from jaxsvm.dual import short
from jaxsvm.dual.host import Policy
from jaxsvm.dual.layout import ONE_DEVICE
from jaxsvm.kernels import RBF, Linear, Precomputed
from jaxsvm.machines import expansion, outliers, svc, svr
from jaxsvm.machines.model import Model
from jaxsvm.machines.solving import Solver, Task

from reference import blobs

pytestmark = pytest.mark.usefixtures("x64")

KERNEL, NEW, TOL = RBF(0.5), blobs(seed=1)[0], 1e-9
# The function, its own arguments, its machine, and its QP.
FORMULATIONS = {
    "svc": (jaxsvm.fit_svc, dict(C=2.0), svc.Classifier, svc.svc_problem),
    "squared hinge": (
        lambda *data, **options: jaxsvm.fit_svc(*data, loss="squared_hinge", **options),
        dict(C=0.1),
        svc.Classifier,
        svc.SquaredHingeClassifier.problem_of,
    ),
    "nu svc": (jaxsvm.fit_nu_svc, dict(nu=0.7), svc.NuClassifier, svc.nu_svc_problem),
    "svr": (jaxsvm.fit_svr, dict(C=0.5, epsilon=0.2), svr.Regressor, svr.svr_problem),
    "nu svr": (jaxsvm.fit_nu_svr, dict(C=0.5, nu=0.4), svr.Regressor, svr.nu_svr_problem),
    "one class": (
        jaxsvm.fit_one_class,
        dict(nu=0.3),
        outliers.OneClass,
        outliers.one_class_problem,
    ),
    "svdd": (jaxsvm.fit_svdd, dict(nu=0.3), outliers.Ball, outliers.svdd_problem),
}
POLICIES = {
    "short": Policy(),
    "compiled blocks": Policy(short_rows=0),
    "numpy": Policy(compiles=False, short_rows=0, numpy_rows=np.inf),
}


def solver(kernel, X, max_steps=None, policy=None):
    task = Task(kernel, X, None, TOL, max_steps, 100, np.inf, ONE_DEVICE, policy)
    return Solver(task, lambda steps, gap: None)


def both(name, n, kernel=KERNEL, max_steps=None, policy=None, **changes):
    """The machines of the traced driver and of the host's. Some rows repeat, or have no weight."""
    fit, arguments, kind, statement = FORMULATIONS[name]
    X, y = (np.concatenate([part, part[: n // 10]]) for part in blobs(n - n // 10))
    weights = np.random.default_rng(0).choice([0, 0.5, 1, 2], n, p=[0.02, 0.3, 0.38, 0.3])
    targets = {} if issubclass(kind, outliers.OneClass) else dict(y=1.0 * y)
    if kind is svr.Regressor:
        targets["y"] += np.sin(X[:, 0])
    arguments = {key: np.float64(value) for key, value in (arguments | changes).items()}
    options = dict(sample_weight=weights, tol=TOL, max_steps=max_steps)
    traced = jax.jit(fit)(kernel, X, *targets.values(), **arguments, **options)
    with np.errstate(all="ignore"):
        given = arguments | targets | dict(weights=weights)
        return traced, solver(kernel, X, max_steps, policy).single(kind, statement, None, **given)


def assert_same(traced, hosted, values):
    assert traced.status == hosted.status == Status.CONVERGED
    for name in "dual_objective", "primal_objective", "slack":
        found = getattr(expansion.on_host(hosted), name)
        assert_allclose(found, getattr(traced, name), rtol=1e-7, atol=1e-6)
    new = expansion.like_own_rows(hosted, NEW)
    assert_allclose(Model.of(hosted, hosted.kernel).values(new), values, atol=1e-6)


@pytest.mark.parametrize("name", FORMULATIONS)
@pytest.mark.parametrize("policy", POLICIES)
def test_one_block(name, policy):
    traced, hosted = both(name, 60, policy=POLICIES[policy])
    assert_same(traced, hosted, traced.decision_function(NEW))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", FORMULATIONS)
@pytest.mark.parametrize("n", [1900, 5100], ids=["short", "float32 entries"])
def test_many_blocks(name, n):
    traced, hosted = both(name, n)
    assert_same(traced, hosted, traced.decision_function(NEW))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "sizes",
    [(5, 30, 12, 13), (20, 600, 580, 40), 7 * (720,)],
    ids=["batch", "mixed", "several tables"],
)
def test_pairs_of_classes(sizes):
    y = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    X, weights = blobs(len(y))[0] + y[:, None], 1.0 * (np.arange(len(y)) % 7)
    traced = jaxsvm.fit_multiclass(KERNEL, X, y, strategy="ovo", sample_weight=weights, tol=TOL)
    with np.errstate(all="ignore"):
        hosted = solver(KERNEL, X).pairs(svc.Classifier, y, weights, 1.0, None)
    assert_same(traced, hosted, traced.pairwise(NEW))
    assert_allclose(jax.jit(hosted.pairwise)(NEW), traced.pairwise(NEW), atol=1e-6)


@pytest.mark.parametrize("policy", ["short", "numpy"])
@pytest.mark.parametrize("k", [2, 4])
@pytest.mark.parametrize(
    ("kind", "peer", "setting"),
    [(svc.Classifier, svm.SVC(C=2), 2.0), (svc.NuClassifier, svm.NuSVC(nu=0.4), 0.4)],
    ids=["svc", "nu svc"],
)
def test_folds_that_are_solved_together_are_each_their_own_fit(kind, peer, setting, k, policy):
    X, y, weights = blobs()[0], np.arange(60) % k, np.r_[0.0, np.ones(59)]
    own = solver(KERNEL, X, policy=POLICIES[policy])
    weightings = weights * (np.arange(60) % 3 != np.arange(3)[:, None])
    if k == 2:
        whole = own.single(kind, kind.problem_of, None, 2.0 * y - 1, np.float64(setting), weights)
    else:
        whole = own.pairs(kind, y, weights, setting, None)
    peer.set_params(gamma=0.5, tol=TOL, decision_function_shape="ovo")
    refits = own.refits(whole, y, weights, setting, weightings)
    for machine, kept in zip(refits, weightings > 0, strict=True):
        expected = peer.fit(X[kept], y[kept]).decision_function(NEW)
        assert_allclose(Model.of(machine, KERNEL).values(NEW), expected, atol=1e-4)


@pytest.mark.parametrize(("k", "order"), [(2, "C"), (2, "F"), (3, "C")])
def test_the_decomposition_method_reads_a_precomputed_kernel_by_its_rows(k, order):
    y, weights = np.arange(2100) % k, 1.0 * (np.arange(2100) % 7 > 0)
    K = np.asarray(rbf_kernel(blobs(2100)[0] + y[:, None]), order=order)
    own = solver(Precomputed(), K, policy=Policy(short_rows=0))
    machine = own.pairs(svc.Classifier, y, weights, 1.0, None)
    kept = np.flatnonzero(weights)
    peer = svm.SVC(kernel="precomputed", tol=TOL, decision_function_shape="ovo")
    expected = peer.fit(K[kept][:, kept], y[kept]).decision_function(K[:50, kept])
    found = Model.of(machine, Precomputed()).values(K[:50])
    assert_allclose(found, expected if k > 2 else -expected[:, None], atol=1e-4)


def test_short_folds_share_one_matrix(monkeypatch):
    tables, table_of = [], short.table_of
    monkeypatch.setattr(short, "table_of", lambda *given: tables.append(1) or table_of(*given))
    jaxsvm.SVC(probability=True).fit(*blobs())
    assert len(tables) == 2


@pytest.mark.parametrize(
    ("name", "options", "status"),
    [
        ("svc", dict(max_steps=5), Status.OUT_OF_STEPS),
        ("svc", dict(kernel=Linear(), C=np.inf), Status.INFEASIBLE),
        ("svc", dict(kernel=RBF(-1.0)), Status.NON_FINITE),
        ("nu svc", dict(nu=1.5), Status.INFEASIBLE),
        ("svr", dict(epsilon=np.nan), Status.NON_FINITE),
    ],
)
def test_failures(name, options, status):
    assert [machine.status for machine in both(name, 60, **options)] == [status, status]
