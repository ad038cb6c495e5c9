"""`compact`."""

import json
import os
import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsvm
from jaxsvm import SVC, SVDD, SVR, compact, kernels

import saved_models
from reference import blobs, line, values

X, y = blobs(distance=2)
CLASSES = (np.arange(60) % 4 == 0) * 2 + y
CASES = saved_models.MODELS | {
    "precomputed classes": (SVC(kernel="precomputed"), rbf_kernel(X), CLASSES),
    "scaled precomputed": (SVDD(kernel=2 * kernels.Precomputed()), rbf_kernel(X), None),
    "function": (SVC(kernel=rbf_kernel), X, y),
    "function classes": (SVC(kernel=rbf_kernel), X, CLASSES),
    "function without support": (jaxsvm.SVR(kernel=rbf_kernel, epsilon=100), X, y),
    "function ball": (SVDD(kernel=rbf_kernel), X, None),
    "linear ball": (SVDD(kernel="linear"), X + 9, None),
    "linear quantiles": (jaxsvm.QuantileSVR(kernel="linear", quantile=[0.2, 0.7]), *line()),
    "linear components": (jaxsvm.KernelPCA(2, fit_inverse_transform=True), X + 9, None),
    "narrow sparse": (SVC(), sparse.csr_matrix(X), CLASSES),
    "flat": (SVC(gamma=1e-9, C=1e7), X, y),
    "no support vector": (SVR(epsilon=99), X, y),
    "pipeline": (make_pipeline(StandardScaler(), SVC()), X, y),
    "targets": (TransformedTargetRegressor(SVR(), transformer=StandardScaler()), *line()),
    "grid": (GridSearchCV(SVC(), {"C": [1, 2]}, cv=2), X, y),
}
COMPILED = "Primal", "Auto", "KernelICA", "SVC_strings", "SVR_trees", "KernelPCA_strings"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * n.startswith(COMPILED)) for n in CASES]
)
def test_the_outputs_are_the_same(name, tmp_path):
    model, rows, targets = CASES[name]
    model = clone(model).fit(rows, targets)
    before = pickle.dumps(model)
    small = compact(model)
    copies = [small, compact(small), pickle.loads(pickle.dumps(small))]
    if name in saved_models.MODELS:
        jaxsvm.save(small, tmp_path / "small.npz")
        copies.append(jaxsvm.load(tmp_path / "small.npz"))
    for method in (method for method in saved_models.METHODS if hasattr(model, method)):
        expected = getattr(model, method)(rows)
        for copy in copies:
            found = getattr(copy, method)(rows)
            if "linear" in repr(model) + name and expected.dtype.kind == "f":
                assert_allclose(found, expected, atol=1e-11, strict=True)
            else:
                assert_array_equal(found, expected, strict=True)
    if hasattr(model, "coef_"):
        assert abs(small.coef_ - model.coef_).max() < 1e-12 and type(small.coef_) is type(
            model.coef_
        )
    assert len(pickle.dumps(small)) <= len(before) == len(pickle.dumps(model))


@pytest.mark.parametrize("kernel", ["rbf", "linear", rbf_kernel], ids=["rbf", "linear", "function"])
def test_no_other_row_is_kept(kernel):
    rows, labels = blobs(400, distance=3)
    model = SVC(kernel=kernel).fit(rows, labels)
    stored = pickle.dumps(compact(model))
    kept = [i for i, row in enumerate(rows) if row.tobytes() in stored]
    assert kept == ([] if kernel == "linear" else sorted(model.support_))
    origin = 0 if model._machine.origin is None else model._machine.origin
    assert not any(row.tobytes() in stored for row in rows - origin if np.any(origin))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix], ids=["dense", "sparse"])
def test_it_is_no_larger_than_scikit_learns(form):
    rows, labels = blobs(1000)
    ours, theirs = (kind(gamma=0.5).fit(form(rows), labels) for kind in (SVC, svm.SVC))
    assert len(pickle.dumps(compact(ours))) <= len(pickle.dumps(theirs)) < len(pickle.dumps(ours))


def test_what_needs_the_rows_says_so_until_the_next_fit():
    model = compact(SVC(kernel="linear", warm_start=True).fit(X, y))
    for name in "machine_", "slack_", "margin_", "dual_objective_", "support_", "dual_coef_":
        with pytest.raises(AttributeError, match="This SVC is compact"):
            getattr(model, name)
    model.predict(X)
    expected = SVC(kernel="linear").fit(X, 1 - y)
    assert_array_equal(model.fit(X, 1 - y).decision_function(X), expected.decision_function(X))
    assert_array_equal(model.slack_, expected.slack_)


def test_what_cannot_be_compacted_is_refused():
    with pytest.raises(NotFittedError):
        compact(SVC())
    with pytest.raises(TypeError, match="jaxsvm's, got SVC"):
        compact(svm.SVC().fit(X, y))
    mixed = SVC(kernel=kernels.Precomputed() * kernels.Precomputed()).fit(rbf_kernel(X), y)
    with pytest.raises(ValueError, match="Combine the matrices first"):
        compact(mixed)


@pytest.mark.parametrize(
    "file", sorted(saved_models.FOLDER.glob("*/compact/*.npz")), ids=os.path.basename
)
def test_the_compact_files_and_pickles_of_every_format_open_whole(file):
    rows = saved_models.MODELS[file.stem.removesuffix("_libsvm")][1]
    expected = json.loads(file.with_suffix(".json").read_text())
    for model in jaxsvm.load(file), joblib.load(file.with_suffix(".joblib")):
        assert_allclose(values(model, rows), expected, atol=1e-9)
