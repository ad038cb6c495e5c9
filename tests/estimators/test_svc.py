import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_score

from jaxsvm import SVC, Status
from jaxsvm.kernels import RBF, Linear

from reference import all_coefficients, blobs, signs, slope

X, y = blobs()
NEW = blobs(20, seed=1)[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(gamma="auto", C=10, class_weight={"no": 3}),
        dict(kernel="linear", class_weight="balanced"),
        dict(kernel="poly", degree=2, coef0=1),
        dict(kernel=rbf_kernel),
    ],
)
def test_attributes_and_methods_match_scikit_learn(options):
    labels = np.where((y > 0) & (np.arange(60) > 10), "yes", "no")
    ours, peer = (kind(tol=1e-9, **options).fit(X, labels) for kind in (SVC, svm.SVC))
    for name in "classes_", "support_", "n_support_", "shape_fit_", "fit_status_":
        assert_array_equal(getattr(ours, name), getattr(peer, name))
    for name in "dual_coef_", "intercept_", "class_weight_", "support_vectors_", "coef_":
        assert hasattr(ours, name) == hasattr(peer, name)
        assert_allclose(getattr(ours, name, 0), getattr(peer, name, 0), atol=2e-3)
    assert_allclose(ours.decision_function(NEW), peer.decision_function(NEW), atol=1e-4)
    assert_array_equal(ours.predict(NEW), peer.predict(NEW))


def test_diagnostics_are_numpy_and_the_machine_takes_the_users_rows():
    model = SVC(tol=1e-9).fit(X + 5, y)
    decision = model.decision_function(X + 5)
    assert model.converged_ and model.status_ is Status.CONVERGED and model.gap_ <= 1e-9
    assert_allclose(model.kernel_.gamma, 1 / (3 * X.var()))
    assert_allclose(model.slack_, np.maximum(1 - signs(y) * decision, 0), atol=1e-12)
    assert_allclose(model.primal_objective_, model.dual_objective_)
    assert_array_equal(np.flatnonzero(model.free_ | model.bounded_), np.sort(model.support_))
    assert all(
        isinstance(leaf, np.ndarray | np.generic) for leaf in jax.tree.leaves(model.machine_)
    )

    assert_allclose(jax.jit(model.machine_.decision_function)(X + 5), decision, atol=1e-4)
    gradient = jax.grad(lambda rows: model.machine_.decision_function(rows).sum())(X + 5)
    assert_allclose(gradient.sum(1), slope(model.decision_function, X + 5, 1), atol=1e-4)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_far_from_the_origin(kernel):
    expected = SVC(kernel=kernel).fit(X, y).decision_function(X)
    for rows, tolerance in (X + 1e8, 0.01), ((X + 1e4).astype("f4"), 0.05):
        assert_allclose(
            SVC(kernel=kernel).fit(rows, y).decision_function(rows), expected, atol=tolerance
        )


@pytest.mark.parametrize("weights", [np.arange(60) >= 20, 1 + np.arange(60) % 3])
@pytest.mark.parametrize("C", [1, np.inf])
def test_a_weight_is_a_number_of_copies(weights, C):
    weighted = SVC(C=C, tol=1e-10).fit(X, y, weights)
    copied = SVC(C=C, tol=1e-10).fit(X.repeat(weights, 0), y.repeat(weights))
    assert_allclose(weighted.decision_function(NEW), copied.decision_function(NEW), atol=1e-7)
    assert_array_equal(X[weighted.support_], weighted.support_vectors_)


def test_contradictory_duplicates_give_no_opinion():
    model = SVC(gamma=0.5, tol=1e-10).fit(np.r_[X, X], np.r_[y, 1 - y])
    assert_allclose(model.decision_function(NEW), 0, atol=1e-9)


def test_a_huge_C_keeps_free_rows_on_the_margin():
    model = SVC(C=1e5, gamma=1e-3, tol=1e-6).fit(X, y)
    assert_allclose((signs(y) * model.decision_function(X))[model.free_], 1, atol=2e-6)


@pytest.mark.slow
def test_badly_scaled_rows_end_at_the_optimum_or_with_advice():
    rows = np.c_[[0, 1, 2, 3], [3e4] * 4, [0] * 4]
    assert (
        SVC(kernel="poly", degree=2, gamma=0.5).fit(rows, [0, 0, 1, 1]).score(rows, [0, 0, 1, 1])
        == 1
    )
    assert SVC(kernel="linear").fit(1000 * X, y).converged_
    with pytest.warns(ConvergenceWarning, match=r"gap of \d.*scaling X"):
        assert not SVC(kernel="poly", degree=2, gamma=1).fit(1e4 * X, y).converged_


def test_max_iter_and_an_unreachable_tol_warn():
    with pytest.warns(ConvergenceWarning, match="raise max_iter") as caught:
        model = SVC(max_iter=5).fit(X, y)
    assert (
        model.n_iter_.tolist() == [5] and model.fit_status_ == 1 and caught[0].filename == __file__
    )
    with pytest.warns(ConvergenceWarning, match="raise tol"):
        SVC(C=1e6, gamma=0.01, tol=1e-13).fit(X, y)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        pd.DataFrame,
        sparse.csc_array,
        sparse.coo_matrix,
        lambda X: X.astype("i1"),
    ],
)
def test_other_forms_of_rows_give_the_same_model(form):
    whole = np.round(3 * X)
    expected = SVC().fit(whole, y).decision_function(whole)
    assert_allclose(SVC().fit(form(whole), y).decision_function(form(whole)), expected, atol=1e-9)


@pytest.mark.parametrize(
    "labels",
    [
        y > 0,
        y * 2.0 + 3,
        y + 2**40,
        np.array(["b", "é"])[y],
        pd.Categorical.from_codes(y, ["a", "b"]),
    ],
)
def test_labels_keep_their_type(labels):
    model, classes = SVC().fit(X, labels), np.unique(np.asarray(labels))
    assert_array_equal(model.predict(NEW), classes[SVC().fit(X, y).predict(NEW)])
    assert model.predict(NEW).dtype == model.classes_.dtype


def changed(values, value):
    values = np.array(values, float)
    values.flat[3] = value
    return values


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, dict(X=changed(X, np.nan)), "NaN"),
        ({}, dict(X=changed(X, np.inf)), "infinity"),
        ({}, dict(X=X[:0], y=y[:0]), "0 sample"),
        ({}, dict(X=X[:, :2], y=0 * y), "1 class"),
        ({}, dict(y=y[1:]), "inconsistent numbers of samples"),
        ({}, dict(y=y + 0.5), "continuous"),
        ({}, dict(sample_weight=y), "1 class"),
        ({}, dict(sample_weight=0 * y), "weight is zero"),
        ({}, dict(sample_weight=changed(y + 1, -1)), "negative weight"),
        ({}, dict(sample_weight=changed(y + 1, np.nan)), "sample_weight contains NaN"),
        ({}, dict(sample_weight=y[1:]), "sample_weight must have shape"),
        (dict(C=0), {}, "C == 0"),
        (dict(C=np.nan), {}, "C == nan"),
        (dict(gamma=-1), {}, "gamma == -1"),
        (dict(gamma=[1, -1, 1]), {}, "Negative.*gamma"),
        (dict(gamma=[1, 1]), {}, "2 entries for 3 features"),
        (dict(gamma="wide"), {}, "gamma must be"),
        (dict(kernel=Linear() + RBF(-1.0)), {}, "kernel__right__gamma == -1"),
        (dict(kernel="gauss"), {}, "kernel must be"),
        (dict(kernel="precomputed"), {}, r"expected shape \(60, 60\)"),
        (dict(kernel="poly", degree=2, gamma=1e200), {}, "NaN or infinity"),
        (dict(kernel="linear", C=np.inf), {}, "not separable.*finite C"),
        (dict(class_weight={0: -1}), {}, "class_weight"),
        (dict(tol=0), {}, "tol == 0"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_whole(options, data, message):
    model = SVC().fit(X, y)
    before = model.decision_function(NEW)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(**dict(X=X, y=y) | data)
    assert_array_equal(model.decision_function(NEW), before)


def test_prediction_checks_its_rows():
    with pytest.raises(NotFittedError):
        SVC().predict(X)
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(ValueError, match="same order"):
        SVC().fit(frame, y).predict(frame[list("cba")])
    with pytest.raises(ValueError, match=r"expected shape is \(20, 60\)"):
        SVC(kernel="precomputed").fit(X @ X.T, y).predict(NEW @ NEW.T)


def test_cross_validation_slices_a_precomputed_kernel():
    scores = cross_val_score(SVC(kernel="precomputed"), rbf_kernel(X, gamma=0.5), y)
    assert_array_equal(scores, cross_val_score(svm.SVC(gamma=0.5), X, y))


def test_one_gamma_per_feature_is_a_scaling():
    gammas = np.array([0.1, 0.5, 2.0])
    peer = svm.SVC(gamma=1, tol=1e-9).fit(X * gammas**0.5, y)
    ours = SVC(gamma=gammas, tol=1e-9).fit(X, y)
    assert_allclose(all_coefficients(ours, 60), all_coefficients(peer, 60), atol=1e-4)


def test_paths_reach_into_a_kernel_without_changing_it():
    kernel = 2.0 * RBF(0.5) + Linear()
    model = clone(SVC(kernel=kernel)).set_params(kernel__left__kernel__gamma=3.0, C=2)
    assert model.kernel == 2.0 * RBF(3.0) + Linear() and kernel.left.kernel.gamma == 0.5
    assert model.get_params()["kernel__left__weight"] == 2.0
    assert SVC().set_params(**model.get_params()).kernel == model.kernel
    with pytest.raises(ValueError, match="kernel__width"):
        model.set_params(kernel__width=1)


def test_a_pickle_predicts_the_same():
    model = SVC().fit(X, y)
    assert_array_equal(
        pickle.loads(pickle.dumps(model)).decision_function(NEW), model.decision_function(NEW)
    )


def test_verbose_shows_the_gap(capsys):
    SVC(verbose=True).fit(X, y)
    assert "gap=" in capsys.readouterr().err


def test_the_model_keeps_its_own_copy_of_a_kernel():
    gammas = np.ones(3)
    model = SVC(kernel=RBF(gammas)).fit(X, y)
    before = model.decision_function(NEW)
    gammas *= 9
    assert_array_equal(model.decision_function(NEW), before)


def test_the_machine_keeps_the_digits_of_distant_rows():
    model = SVC().fit(X + 1e8, y)
    expected = model.decision_function(X + 1e8)
    assert_allclose(model.machine_.decision_function(X + 1e8), expected, atol=1e-4)


def test_an_overflow_in_prediction_is_an_error():
    with pytest.raises(ValueError, match="NaN or infinity"):
        SVC(kernel="poly", degree=2).fit(X, y).predict(1e200 * NEW)
