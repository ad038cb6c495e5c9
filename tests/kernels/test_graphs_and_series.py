"""`WeisfeilerLehman` against a count of labels, and `GlobalAlignment` against its recursion."""

import math
import pickle
from collections import Counter
from functools import partial

import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.model_selection import cross_val_score

from jaxsvm import (
    SVC,
    GradientSearchCV,
    KernelKMeans,
    KernelPCA,
    PrimalSVC,
    fit_svc,
    load,
    save,
)
from jaxsvm.kernels import GlobalAlignment, Normalized, WeisfeilerLehman
from jaxsvm.kernels.encoded import encode_sparse
from jaxsvm.tuning import cv_loss, learn_kernel
from jaxsvm.tuning.examples import gram_matrix

RANDOM, Y = np.random.default_rng(0), np.arange(30) % 2


def random_graph(size, density):
    graph = nx.gnp_random_graph(size, density, seed=int(RANDOM.integers(10**6)))
    nx.set_node_attributes(graph, dict(enumerate(RANDOM.choice([*"CN"], size))), "label")
    return graph


GRAPHS = [random_graph(RANDOM.integers(6, 10), 0.15 + 0.5 * k) for k in Y]
SERIES = [np.sin(np.linspace(0, 4 + 5 * k, RANDOM.integers(8, 20))) for k in Y]
SERIES = [np.c_[one, 0.3 * RANDOM.normal(size=len(one))] for one in SERIES]


def counted(graphs, iterations):
    def counts(graph):
        labels, found = dict(graph.nodes(data="label")), Counter()
        for k in range(iterations + 1):
            found.update((k, label) for label in labels.values())
            labels = {v: str((labels[v], sorted(labels[u] for u in graph[v]))) for v in graph}
        return found

    all_counts = [*map(counts, graphs)]
    return np.array([[sum(a[key] * b[key] for key in a) for b in all_counts] for a in all_counts])


def aligned(series, sigma):
    def total(a, b):
        table = np.zeros((len(a) + 1, len(b) + 1))
        table[0, 0] = 1
        for i, j in np.ndindex(len(a), len(b)):
            g = math.exp(-np.sum((a[i] - b[j]) ** 2) / (2 * sigma**2))
            table[i + 1, j + 1] = g / (2 - g) * (table[i, j] + table[i, j + 1] + table[i + 1, j])
        return table[-1, -1]

    totals = np.array([[total(a, b) for b in series] for a in series])
    return totals / np.sqrt(np.outer(totals.diagonal(), totals.diagonal()))


def on_host(kernel, X):
    return gram_matrix(kernel, encode_sparse(kernel, X))


@pytest.mark.parametrize("iterations", [3, 0, 1])
def test_graphs_give_the_count_of_equal_labels(iterations):
    loop = random_graph(3, 1)
    loop.add_edge(0, 0)
    graphs = [*GRAPHS[:8], loop, nx.Graph(), random_graph(1, 0), random_graph(40, 0.1)]
    kernel, expected = WeisfeilerLehman(iterations), counted(graphs, iterations)
    assert_array_equal(on_host(kernel, graphs), expected)
    assert_array_equal(kernel(graphs[:3], graphs), expected[:3])


def test_every_form_of_a_graph_is_the_same_graph():
    edges, named = [(0, 1), (1, 2)], nx.Graph([("b", "a"), ("c", "b")])
    nx.set_node_attributes(named, dict(a=7, b=np.int64(8), c=8.0), "label")
    forms = [
        named,
        (edges, [7, 8, 8]),
        [np.array([*edges, (1, 0), (2, 1)]), np.array([8.0, 8.0, 7.0])],
        ({("x", "y"), ("y", "z")}, dict(z=7, y=8, x=8)),
    ]
    assert_array_equal(on_host(WeisfeilerLehman(2), pd.Series(forms)), 11)
    assert_array_equal(on_host(WeisfeilerLehman(1), [nx.path_graph(3), (edges, None)]), 14)
    assert_array_equal(on_host(WeisfeilerLehman(1, label=None), [named]), 14)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (nx.DiGraph([(0, 1)]), "directed"),
        (([(0, 2)], "ab"), "ends at 2"),
        (([(0, 1, 5)], "ab"), "pair of nodes"),
        (nx.karate_club_graph(), r"\['club'\], and no 'label'"),
        (([], [object()]), "a label must"),
        ("CCO", r"networkx graph or \(edges, labels\)"),
    ],
)
def test_a_bad_graph_is_named(graph, message):
    with pytest.raises(ValueError, match=f"Row 1 .*{message}"):
        SVC(kernel=WeisfeilerLehman()).fit([GRAPHS[0], graph], [0, 1])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("channels", [2, 1])
def test_series_give_the_plain_recursion(channels, x64):
    series = [one[:, :channels] for one in SERIES[:4]] + [np.zeros((n, channels)) for n in (1, 70)]
    expected = aligned(series, 0.7)
    assert_allclose(on_host(GlobalAlignment(0.7), series), expected, rtol=1e-10)
    assert_allclose(GlobalAlignment(0.7)(series[:2], series), expected[:2], rtol=1e-10)


@pytest.mark.slow
def test_every_form_of_a_series_is_the_same_series():
    series, kernel = [[1, 2, 0, 0], [2, 0, 0, 3], [1, 0]], GlobalAlignment(1.0)
    padded, expected = pd.DataFrame(map(pd.Series, series)), aligned([*map(np.array, series)], 1)
    for X in series, padded, padded.to_numpy()[..., None], kernel.encode(series):
        assert_allclose(kernel(X), expected, atol=1e-6)
    assert_allclose(jax.jit(lambda X: kernel(X))(padded.to_numpy()), expected, atol=1e-6)
    assert_allclose(kernel(np.array(series[:2])), expected[:2, :2], atol=1e-6)
    assert_allclose(kernel.pair(*series[1:]), expected[1, 2], atol=1e-6)
    with pytest.raises(TypeError, match="none in the series"):
        jax.grad(lambda X: kernel(X).sum())(padded.to_numpy())


@pytest.mark.slow
def test_a_thousand_steps_do_not_overflow():
    """With equal steps, every alignment counts 1, and their number is a Delannoy number."""

    def log_count(m, n):
        terms = (math.comb(m - 1, k) * math.comb(n - 1, k) * 2**k for k in range(min(m, n)))
        return math.log(sum(terms))

    expected = math.exp(log_count(1000, 960) - (log_count(1000, 1000) + log_count(960, 960)) / 2)
    found = GlobalAlignment(1.0)([np.ones(1000)], [np.ones(960), np.ones(1000)])
    assert_allclose(found, [[expected, 1]], rtol=0.02)


@pytest.mark.slow
def test_the_derivative_in_the_bandwidth_of_a_fit(x64):
    def margin(sigma):
        return fit_svc(GlobalAlignment(sigma), SERIES, Y, C=10, tol=1e-9).margin

    assert_allclose(jax.grad(margin)(1.0), (margin(1.0001) - margin(0.9999)) / 2e-4, rtol=1e-4)


def test_the_default_bandwidth_follows_the_unit_of_the_series():
    model = SVC(kernel=GlobalAlignment()).fit(SERIES, Y)
    assert_allclose(
        model.kernel_.sigma**2, np.vstack(SERIES).var(0).sum() * np.mean([*map(len, SERIES)])
    )
    moved = [1000 * one + [5, -1e5] for one in SERIES]
    found = SVC(kernel=GlobalAlignment()).fit(moved, Y).decision_function(moved)
    assert_allclose(found, model.decision_function(SERIES), atol=1e-6)
    with pytest.raises(ValueError, match="1 channels, and those of the fit had 2"):
        model.predict([np.ones(5)])


@pytest.mark.parametrize(
    ("series", "message"),
    [
        ([1, np.nan, 2], "NaN before its end"),
        ([], "shape"),
        ([[1, 2]], "number of channels"),
        ("ab", "Row 1"),
    ],
)
def test_a_bad_series_is_named(series, message):
    with pytest.raises(ValueError, match=message):
        SVC(kernel=GlobalAlignment()).fit([[1, 2], series], [0, 1])


CASES = pytest.mark.parametrize(
    ("kernel", "X"),
    [(Normalized(WeisfeilerLehman(2)), GRAPHS), (GlobalAlignment(), SERIES)],
    ids=["graphs", "series"],
)


@CASES
def test_an_estimator_is_scikit_learns_on_the_matrix_and_can_be_stored(kernel, X, tmp_path):
    model = SVC(kernel=kernel, tol=1e-8).fit(X[:20], Y[:20])
    K = on_host(model.kernel_, X)[:, :20]
    expected = svm.SVC(kernel="precomputed", tol=1e-8).fit(K[:20], Y[:20]).decision_function(K)
    save(model, tmp_path / "model.npz")
    for one in model, load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert_allclose(one.decision_function(X), expected, atol=1e-5)
    assert_allclose(
        model.decision_function(model.support_vectors_), expected[model.support_], atol=1e-5
    )


@pytest.mark.slow
@CASES
def test_the_functions_the_search_and_the_other_estimators(kernel, X):
    expected = SVC(kernel=kernel, tol=1e-6).fit(X, Y).decision_function(X[:5])
    assert_allclose(fit_svc(kernel, X, Y, tol=1e-5).decision_function(X[:5]), expected, atol=1e-3)
    assert cross_val_score(SVC(kernel=kernel, C=10), X, Y).mean() > 0.75
    assert GradientSearchCV(SVC(kernel=kernel + 1), max_evaluations=6).fit(X, Y).score(X, Y) > 0.9
    assert PrimalSVC(kernel=kernel, C=10).fit(X, Y).score(X, Y) > 0.9
    assert KernelPCA(2, kernel=kernel).fit(X).transform(X[:3]).shape == (3, 2)
    assert {*KernelKMeans(2, kernel=kernel, init=X[:2]).fit(X).predict(X)} == {0, 1}
    assert learn_kernel(1.0 * kernel, X, Y, steps=0).history[-1]["loss"] < 0.9


@pytest.mark.slow
def test_graphs_of_one_size_are_not_taken_for_encoded_rows():
    kernel, graphs = Normalized(WeisfeilerLehman(2)), [random_graph(8, 0.3) for _ in range(8)]
    assert_allclose(kernel.pair(*graphs[:2]), on_host(kernel, graphs)[0, 1], rtol=1e-5)
    with pytest.raises(TypeError, match="encode"):
        cv_loss(partial(fit_svc, kernel), graphs, Y[:8], cv=2)


@pytest.mark.slow
def test_an_array_of_series_in_the_functions():
    X, kernel = np.array([one[:8, 0] for one in SERIES]), GlobalAlignment(1.0)
    fit = partial(fit_svc, kernel)
    assert_allclose(cv_loss(fit, X, Y, cv=2), cv_loss(fit, kernel.encode(X), Y, cv=2), rtol=1e-4)
    machine = fit_svc(
        GlobalAlignment(), np.r_[X, 100 * X[:1]], np.r_[Y, 0], sample_weight=np.arange(31) < 30
    )
    assert_allclose(machine.kernel.sigma, (8 * X.var()) ** 0.5, rtol=1e-5)
    assert_allclose(jax.vmap(machine)(X), machine(X), atol=1e-5)
