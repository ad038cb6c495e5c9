"""A warm start on the last fit's rows and some more."""

from copy import deepcopy

import numpy as np
import pytest
from sklearn.base import clone

import jaxsvm

from reference import blobs, line, values

ROWS, TARGETS = line(410)
CASES = [
    (jaxsvm.SVC(C=10), *blobs(410)),
    (jaxsvm.SVC(C=10, decision_function_shape="ovo"), ROWS, np.digitize(TARGETS, [1.5, 2.5])),
    (jaxsvm.NuSVC(), *blobs(410)),
    (jaxsvm.SVR(C=10), ROWS, TARGETS),
    (jaxsvm.NuSVR(), ROWS, TARGETS),
    (jaxsvm.OneClassSVM(), ROWS, None),
    (jaxsvm.QuantileSVR(quantile=[0.1, 0.9]), ROWS, TARGETS),
]


@pytest.mark.parametrize(("model", "X", "y"), CASES, ids=[repr(case[0]) for case in CASES])
@pytest.mark.parametrize(("before", "after"), [(400, 410), (410, 400)])
def test_the_solution_is_kept_when_the_number_of_rows_changes(model, X, y, before, after):
    def fit(model, n, **options):
        return model.set_params(gamma=0.3, **options).fit(X[:n], None if y is None else y[:n])

    warm, cold = (
        fit(clone(model), before, warm_start=True, tol=1e-7),
        fit(clone(model), after, tol=1e-7),
    )
    # With no steps allowed, what is left is the start.
    begun = deepcopy(warm).set_params(max_iter=0)
    with pytest.warns(match="max_iter"):
        fit(begun, after)
    assert len(np.intersect1d(begun.support_, cold.support_)) > 0.85 * len(cold.support_)
    np.testing.assert_allclose(values(fit(warm, after), X), values(cold, X), atol=1e-4)
