"""A user's `Formulation` as an estimator, and the two that the manual builds."""

import gc
import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, sparse
from sklearn.base import ClassifierMixin, OutlierMixin, RegressorMixin, clone
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxsvm
from jaxsvm import Formulation, FormulationEstimator, GradientSearchCV, kernels
from jaxsvm.estimators.search import tunable
from jaxsvm.tuning import adjoint

from reference import blobs, compilations, line, slope

X, y = line()
NEW, LABELS = line(seed=1)[0], blobs()[1]
GRADES = np.digitize(y, [1, 2, 3])


class Huber(Formulation):
    C: float = 1.0
    ridge: float = 0.5
    total: float | None = kernels.static(0.0)
    tunable = "C", "ridge"

    def dual(self, X, y, weights):
        box = dict(lower=-self.C, upper=self.C, sample_weight=weights)
        return dict(linear=y, diagonal=self.ridge, total=self.total, **box)


class HuberSVR(RegressorMixin, FormulationEstimator):
    formulation = Huber


class SquaredHinge(Formulation):
    C: float = 1.0

    def dual(self, X, y, weights):
        box = dict(lower=np.where(y > 0, 0, -np.inf), upper=np.where(y > 0, np.inf, 0))
        return dict(linear=2 * y - 1, diagonal=0.5 / self.C, sample_weight=weights, **box)


class SquaredSVC(ClassifierMixin, FormulationEstimator):
    formulation = SquaredHinge


class UntraceableHuber(Huber):
    def dual(self, X, y, weights):
        terms = super().dual(X, y, weights)
        return terms | dict(upper=np.full(len(y), float(self.C)), diagonal=np.sqrt(self.ridge))


class UntraceableSVR(RegressorMixin, FormulationEstimator):
    formulation = UntraceableHuber


class Novelty(Formulation):
    nu: float = 0.3

    def dual(self, X, y, weights):
        return dict(linear=0, lower=0, upper=weights, total=self.nu * weights.sum())


class Detector(OutlierMixin, FormulationEstimator):
    formulation = Novelty


@pytest.fixture(scope="module")
def manual():
    """What the page defines, without the lines that use it."""
    page = (Path(__file__).parents[2] / "docs/formulations.md").read_text(encoding="utf-8")
    ranking, ordinal, _ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {"__name__": __name__}
    exec(ranking.partition("\nrandom =")[0] + ordinal, names)
    return names


def test_the_estimators_agree_with_independent_solutions():
    gram, options = rbf_kernel(X, gamma=0.5), dict(gamma=0.5, tol=1e-10)
    ridge = HuberSVR(C=np.inf, total=None, **options).fit(X, y)
    np.testing.assert_allclose(ridge.dual_coef_[0], np.linalg.solve(gram + np.eye(60) / 2, y), 1e-6)
    assert ridge.intercept_ == 0

    rows, signs = blobs()[0] * [1, 10, 1e3] + 50, 2 * LABELS - 1
    model = SquaredSVC(kernel="linear", C=2, tol=1e-9).fit(rows, np.array(["a", "b"])[LABELS])
    slack = np.maximum(1 - signs * model.decision_function(rows), 0)
    np.testing.assert_allclose(model.coef_[0], 4 * (signs * slack) @ rows, atol=1e-4)
    np.testing.assert_allclose(model.slack_, slack, atol=1e-9)
    assert abs(signs @ slack) < 1e-7
    assert set(model.predict(rows)) == {"a", "b"}

    expected = jaxsvm.OneClassSVM(nu=0.3, **options).fit(X).decision_function(NEW)
    np.testing.assert_allclose(
        Detector(**options).fit(X).decision_function(NEW), expected, atol=1e-6
    )


def test_the_manuals_ordinal_regression_is_the_primal_optimum(manual):
    model = manual["OrdinalSVM"](kernel="linear", C=0.5, tol=1e-9).fit(X, GRADES)
    signs = np.where(GRADES[:, None] > np.arange(3), 1, -1).reshape(-1, 1)
    margins = np.c_[signs * np.c_[X.repeat(3, 0), np.tile(np.eye(3), (60, 1))], np.eye(180)]
    costs, squares = np.r_[np.zeros(6), np.full(180, 0.5)], np.arange(186) < 3
    found = optimize.minimize(
        lambda v: (v[:3] @ v[:3] / 2 + costs @ v, squares * v + costs),
        np.r_[np.zeros(6), np.ones(180)],
        jac=True,
        method="SLSQP",
        bounds=[(None, None)] * 6 + [(0, None)] * 180,
        constraints=optimize.LinearConstraint(margins, 1),
        options=dict(ftol=1e-14, maxiter=500),
    )
    np.testing.assert_allclose(model.coef_[0], found.x[:3], atol=1e-6)
    np.testing.assert_allclose(model.primal_objective_, found.fun, 1e-8)
    assert (np.diff(model.multipliers_) < 0).all()
    assert model.score(X, GRADES) > 0.6


@pytest.mark.slow
def test_the_manuals_ranking_is_liblinears_on_the_differences(manual, x64):
    from sklearn.svm import LinearSVC

    better, worse = y.argsort()[10:], y.argsort()[:-10]
    score = manual["fit_ranking"](kernels.Linear(), X, better, worse, C=2.0, tol=1e-10)
    differences = X[better] - X[worse]
    options = dict(loss="hinge", fit_intercept=False, tol=1e-12, max_iter=10**7, random_state=0)
    expected = LinearSVC(**options).fit(np.r_[differences, -differences], [1] * 50 + [0] * 50)
    np.testing.assert_allclose(score(NEW), expected.decision_function(NEW), atol=1e-6)


@pytest.mark.parametrize("factored", [True, False], ids=["factored", "by SMO"])
@pytest.mark.parametrize(
    "name", ["huber", "no sum", "squared hinge", "novelty", "ordinal", "numpy"]
)
def test_the_searchs_gradient_matches_differences(name, factored, manual, monkeypatch):
    model, targets = {
        "huber": (HuberSVR(), y),
        "no sum": (HuberSVR(total=None), y),
        "squared hinge": (SquaredSVC(), LABELS),
        "novelty": (Detector(nu=0.31), LABELS),
        "ordinal": (manual["OrdinalSVM"](C=3.0), GRADES),
        "numpy": (UntraceableSVR(), y),
    }[name]
    if name != "numpy":
        monkeypatch.setattr(adjoint, "_STEP", np.nan)  # Only NumPy code may need differences.
    if not factored:
        monkeypatch.setattr(adjoint, "_FACTORED", 0)
        monkeypatch.setattr(adjoint, "_RESIDUAL", 1e-10)
    data = tunable.Data(X, targets, np.linspace(0.5, 2, 60))
    point = {key: getattr(model, key) for key in model.formulation.tunable} | dict(gamma=0.5)

    def loss(point):
        own = clone(model).set_params(**point, tol=1e-12).fit(*data)
        return np.sin(own._values(NEW)).sum() + (own.multipliers_**2).sum()

    fit = tunable.fit(clone(model).set_params(**point, tol=1e-12), data)
    f = fit.model._values(NEW)
    found, by_gram = fit.gradient(NEW, np.cos(f), 2 * fit.model.multipliers_)
    found |= fit.in_kernel(NEW, by_gram)
    for key in point:
        expected = slope(loss, point, {other: 1.0 * (other == key) for other in point}, 1e-6)
        np.testing.assert_allclose(found[key], expected, 1e-4, err_msg=key)


def test_a_search_tunes_a_formulations_own_parameters():
    noisy = y + 30 * (np.arange(60) % 11 == 0)
    pipeline = make_pipeline(StandardScaler(), HuberSVR())
    search = GradientSearchCV(pipeline, cv=KFold(3), scoring="neg_mean_absolute_error").fit(
        X, noisy
    )
    assert set(search.best_params_) == {"hubersvr__C", "hubersvr__ridge", "hubersvr__gamma"}
    losses = [(row["start"], row["loss"]) for row in search.history_]
    assert min(loss for _, loss in losses) < min(loss for start, loss in losses if start)
    with compilations() as compiled:
        search.set_params(max_evaluations=3).fit(X[::-1], y[::-1])
    assert not compiled


@pytest.mark.slow
@pytest.mark.parametrize("model", [SquaredSVC(), Detector()], ids=repr)
def test_a_search_takes_classifiers_and_detectors(model):
    rows, labels = blobs(distance=3)
    rows[labels == 0] *= 3
    search = GradientSearchCV(model, scoring="roc_auc", max_evaluations=6).fit(rows, labels)
    assert search.best_score_ > 0.8


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_files_and_pickles_give_the_same_model(form, tmp_path):
    model = HuberSVR(C=3, kernel=kernels.Laplacian(0.2)).fit(form(X), y)
    jaxsvm.save(model, tmp_path / "model.npz")
    for copy in jaxsvm.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert type(copy) is HuberSVR and copy.C == 3 and copy.mesh is None
        np.testing.assert_array_equal(copy.predict(NEW), model.predict(NEW))


def test_a_file_names_the_class_that_it_lacks(tmp_path):
    def define(formulation):
        return type(
            "Passing", (RegressorMixin, FormulationEstimator), dict(formulation=formulation)
        )

    jaxsvm.save(define(Huber)().fit(X, y), tmp_path / "model.npz")
    jax.clear_caches(), gc.collect()
    with pytest.raises(ValueError, match=r"Passing\. Import or define"):
        jaxsvm.load(tmp_path / "model.npz")
    changed = define(SquaredHinge)
    with pytest.raises(ValueError, match=r"\['ridge', 'total'\], which it no longer takes"):
        jaxsvm.load(tmp_path / "model.npz")
    again = define(Huber)
    assert type(jaxsvm.load(tmp_path / "model.npz")) is again is not changed


@pytest.mark.slow
def test_a_mesh_gives_the_same_model_and_is_not_saved(manual, mesh, tmp_path):
    rows, targets = line(1100)
    grades, model = np.digitize(targets, [1, 2, 3]), manual["OrdinalSVM"](tol=1e-5)
    spread = clone(model).set_params(mesh=mesh).fit(rows, grades)
    expected = model.fit(rows, grades).decision_function(NEW)
    np.testing.assert_allclose(spread.decision_function(NEW), expected, atol=1e-3)
    jaxsvm.save(spread, tmp_path / "model.npz")
    assert jaxsvm.load(tmp_path / "model.npz").mesh is None


@pytest.mark.slow
def test_a_formulation_is_a_pytree_with_a_gradient(x64):
    def loss(formulation):
        machine = formulation.fit(kernels.RBF(0.5), X, y, tol=1e-11)
        return jnp.sin(machine.decision_function(NEW)).sum()

    def by_estimator(formulation):
        model = HuberSVR(C=formulation.C, ridge=formulation.ridge, gamma=0.5, tol=1e-11)
        return np.sin(model.fit(X, y).predict(NEW)).sum()

    gradient, direction = jax.grad(loss)(Huber()), Huber(C=0.3, ridge=-1.0)
    expected = slope(by_estimator, Huber(), direction, 1e-6)
    np.testing.assert_allclose(0.3 * gradient.C - gradient.ridge, expected, 1e-4)


@pytest.mark.parametrize(
    "model", [HuberSVR(tol=1e-10), jaxsvm.QuantileSVR(tol=1e-10, C=10)], ids=["own", "quantile"]
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_checks(model):
    check_estimator(model)


def test_a_failed_fit_names_the_cause_and_keeps_the_model():
    model = HuberSVR().fit(X, y)
    expected = model.predict(NEW)
    for change, message in [
        (dict(C=-1), "bounds of variable 0"),
        (dict(total=1e3), "total is 1000"),
        (dict(ridge=np.nan), "diagonal contains NaN"),
        (dict(C=np.inf, ridge=0, kernel="linear"), "no minimum"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.set_params(**HuberSVR(**change).get_params()).fit(X, y)
        np.testing.assert_array_equal(model.predict(NEW), expected)
    with pytest.raises(ValueError, match="Only binary classification"):
        SquaredSVC().fit(X, GRADES)


@pytest.mark.parametrize(
    ("bases", "members", "message"),
    [
        ((Formulation,), dict(C=1.0, tunable=("C",)), "needs an annotation"),
        ((FormulationEstimator,), dict(formulation=Huber()), "must be a subclass"),
        ((FormulationEstimator, RegressorMixin), dict(formulation=Huber), "mixin before"),
    ],
)
def test_a_class_that_cannot_work_is_refused_where_it_is_defined(bases, members, message):
    with pytest.raises(TypeError, match=message):
        type("Wrong", bases, members)


class Forgetful(Formulation):
    C: float = 5.0

    def dual(self, X, y, weights):
        return dict(linear=y, lower=-self.C, upper=self.C)


class ForgetfulSVR(HuberSVR):
    formulation = Forgetful
    kernel = "poly"


def test_a_subclass_takes_its_own_formulations_parameters_and_its_own_defaults():
    parameters = ForgetfulSVR().get_params()
    assert (parameters["C"], parameters["kernel"]) == (5, "poly") and "ridge" not in parameters
    assert HuberSVR().get_params().items() >= dict(C=1, kernel="rbf", ridge=0.5).items()


def test_a_weight_is_a_number_of_copies_even_if_dual_ignores_the_weights(x64):
    kept, kernel = np.arange(len(y)) % 3, kernels.RBF(0.5)
    model = ForgetfulSVR(kernel=kernel, tol=1e-9)
    expected = clone(model).fit(X.repeat(kept, 0), y.repeat(kept)).predict(NEW)
    machine = jax.jit(lambda w: Forgetful().fit(kernel, X, y, sample_weight=w, tol=1e-9))(
        1.0 * kept
    )
    for found in machine.decision_function(NEW), model.fit(X, y, kept).predict(NEW):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("terms", [None, dict(linear=1), dict(linear=1, lower=0, upper=1, sum=0)])
def test_wrong_terms_name_the_formulation(terms, monkeypatch):
    monkeypatch.setattr(Forgetful, "dual", lambda *_: terms)
    with pytest.raises(TypeError, match=r"Forgetful\.dual must return a dict"):
        ForgetfulSVR().fit(X, y)
