import bz2

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

import benchmark
import suite
from reference import all_coefficients, blobs, dual_objective, optimality_gap, signs

X, y = np.array([[0.5, 0], [0, 2]]), np.array([1, -1])
LIBSVM_TEXT = b"+1 1:0.5\n-1 2:2\n"


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("set.npz", lambda path: np.savez(path, X=X, y=y)),
        ("set", lambda path: path.write_bytes(LIBSVM_TEXT)),
        ("set.bz2", lambda path: path.write_bytes(bz2.compress(LIBSVM_TEXT))),
        ("set.data", lambda path: path.write_text("0.5,0,g\n0,2,h\n")),
    ],
)
def test_each_published_format_reads_the_same(tmp_path, name, write):
    write(tmp_path / name)
    rows, labels = suite.read(tmp_path, "set", "set.data")
    assert_array_equal(rows, X)
    assert_array_equal(labels, y)


def test_the_benchmarks_check_sees_an_unfinished_fit():
    rows, labels = blobs()
    model, gram = svm.SVC(C=2, gamma=0.5, tol=0.3).fit(rows, labels), rbf_kernel(rows, gamma=0.5)
    coef = all_coefficients(model, 60)
    objective, gap = benchmark.objective_and_gap(model, rows, signs(labels))
    assert_allclose(
        [objective, gap], [dual_objective(gram, coef), optimality_gap(gram, labels, coef, 2)]
    )
    assert gap > 0.1
