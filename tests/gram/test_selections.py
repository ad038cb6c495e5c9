"""A selection of rows is read without a copy of all rows, however the array is laid out."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import Linear
from jaxsvm.kernels.rows import take

X = np.random.default_rng(0).normal(size=(5000, 200))
LAYOUTS = {"by rows": X, "by columns": np.asfortranarray(X), "a view": np.c_[X, X][:, :200]}
each_layout = pytest.mark.parametrize("rows", LAYOUTS.values(), ids=LAYOUTS)


def with_peak(function):
    """Return the function's result, and the most bytes that it had allocated at once."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@each_layout
def test_taking_rows_copies_only_those(rows):
    found, peak = with_peak(lambda: take(rows, np.array([[7, 0], [len(X), -1]])))
    assert_array_equal(found, X[[[7, 0], [len(X) - 1, 0]]])
    assert peak < X.nbytes / 100


@each_layout
def test_the_diagonal_of_a_selection_is_computed_in_parts(rows):
    index = np.random.default_rng(1).permutation(len(X))[:4000]
    found, peak = with_peak(HostRows.of(Linear(), rows)[index].diagonal)
    assert_allclose(found, (X[index] ** 2).sum(1))
    assert peak < X.nbytes / 4
