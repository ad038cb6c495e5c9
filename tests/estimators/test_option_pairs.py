"""Each estimator's options, tried in pairs. Every result must keep the estimator's own promises."""

import pickle
from itertools import combinations, product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier, is_regressor

import jaxsvm

from reference import blobs, values

X, y = blobs(36, distance=2)
X, CLASSES = X + np.array([10, 20, 0]), np.arange(36) % 3
X[:, 2] += 3 * CLASSES
WEIGHTS = np.resize([1, 0, 2, 0.5, 1], 36)

KERNEL = dict(kernel=["linear", "poly", jaxsvm.kernels.Laplacian(0.3)], gamma=["auto", 0.3])
DATA = dict(sparse=[True], weighted=[True])
SOLVER = KERNEL | DATA | dict(warm_start=[True])
LABELS = dict(binary=[True], class_weight=["balanced", {0: 2}])
CLASSIFIER = dict(probability=[True], decision_function_shape=["ovo"], break_ties=[False])
OPTIONS = {
    "SVC": SOLVER | LABELS | CLASSIFIER,
    "NuSVC": SOLVER | LABELS | CLASSIFIER | dict(nu=[0.4]),
    "SVR": SOLVER | dict(epsilon=[0, 100]),
    "NuSVR": SOLVER | dict(nu=[1]),
    "QuantileSVR": SOLVER | dict(quantile=[[0.9, 0.1]]),
    "OneClassSVM": SOLVER | dict(nu=[0.05]),
    "SVDD": SOLVER | dict(nu=[0.05]),
    "LinearSVC": DATA | LABELS | dict(penalty=["l1"], loss=["hinge"], fit_intercept=[False]),
    "LinearSVR": DATA | dict(loss=["squared_epsilon_insensitive"], fit_intercept=[False]),
    "KernelKMeans": KERNEL | DATA | dict(n_clusters=[2], random_state=[0]),
    "KernelPCA": dict(
        kernel=["rbf", "poly", "cosine"],
        gamma=[0.3],
        n_components=[1, 50],
        fit_inverse_transform=[True],
        remove_zero_eig=[True],
    ),
}


def check(kind, *, sparse_rows, weighted, binary, **options):
    model = kind(**options)
    if "random_state" in model.get_params():
        model.set_params(random_state=0)
    labels = y if binary else CLASSES
    targets = labels if is_classifier(model) else X[:, 0] if is_regressor(model) else None
    weights = dict(sample_weight=WEIGHTS) if weighted else {}
    rows = sparse.csr_array(X) if sparse_rows else X
    found = values(model.fit(rows, targets, **weights), rows)
    assert np.isfinite(found).all()
    close = dict(rtol=1e-6, atol=1e-6 * abs(found).max(initial=1))
    for twin in jaxsvm.compact(model), pickle.loads(pickle.dumps(model)):
        assert_allclose(values(twin, X), found, **close)
    if sparse_rows:
        assert_allclose(values(clone(model).fit(X, targets, **weights), X), found, **close)
    if hasattr(model, "predict_proba") and options.get("break_ties", True):
        assert_array_equal(model.predict_proba(X).argmax(1), model.predict(X))
    if options.get("fit_inverse_transform"):
        back = model.inverse_transform(model.transform(X))
        assert ((back - X) ** 2).mean() <= X.var(0).mean()


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", OPTIONS)
def test_options_work_in_pairs(name):
    for names in combinations(OPTIONS[name], 2):
        for chosen in product(*(OPTIONS[name][key] for key in names)):
            options = dict(zip(names, chosen, strict=True))
            data = {key: options.pop(key, False) for key in ("weighted", "binary")}
            try:
                check(
                    getattr(jaxsvm, name), sparse_rows=options.pop("sparse", 0), **data, **options
                )
            except Exception as error:
                error.add_note(f"With {names} = {chosen}")
                raise
