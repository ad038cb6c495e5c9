"""Kernels on strings and trees, against enumeration."""

from collections import Counter
from itertools import combinations, product

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsvm import fit_svc
from jaxsvm.kernels import RBF, Normalized, Spectrum, Subsequence, SubsetTree, trees

from reference import slope

pytestmark = pytest.mark.usefixtures("x64")

RANDOM = np.random.default_rng(0)
SYMBOLS = ["a", "b", "\0", "é", "漢", "😀", "\ud800"]
STRINGS = ["", "a", "aaaaaaaa"] + [
    "".join(SYMBOLS[s] for s in RANDOM.geometric(0.45, n).clip(max=7) - 1) for n in range(2, 19)
]


def grown(depth):
    """A label and its children. Leaves and inner nodes share their labels."""
    children = RANDOM.integers(1, 3) if depth and RANDOM.random() < 0.3 * depth + 0.3 else 0
    return "A漢"[int(RANDOM.random() < 0.25)], tuple(grown(depth - 1) for _ in range(children))


def written(tree, tight=False):
    label, children = tree
    if tight:
        return f"({label}{''.join(written(child, True) for child in children)})"
    return f"({label} {' '.join(map(written, children))})" if children else label


FOREST = [grown(3) for _ in range(20)]
TREES = [written(tree, tight=k % 2) for k, tree in enumerate(FOREST)]


def substrings(text, k):
    return Counter(text[i : i + k] for i in range(len(text) - k + 1))


def subsequences(text, length, decay):
    weights = Counter()
    for places in combinations(range(len(text)), length):
        weights[tuple(text[i] for i in places)] += decay ** (places[-1] - places[0] + 1)
    return weights


def rooted(tree):
    """Every fragment at the root, with its number of productions."""
    label, children = tree
    options = [[((child[0], ()), 0), *rooted(child)] for child in children]
    for chosen in product(*options) if children else ():
        yield (label, tuple(part for part, _ in chosen)), 1 + sum(size for _, size in chosen)


def fragments(tree, decay):
    weights = Counter({fragment: decay ** (size / 2) for fragment, size in rooted(tree)})
    return sum((fragments(child, decay) for child in tree[1]), weights)


def gram(features):
    return np.array([[sum(a[key] * b[key] for key in a) for b in features] for a in features])


CASES = [
    *((Spectrum(k), STRINGS, [substrings(s, k) for s in STRINGS]) for k in (1, 3, 40)),
    *((Subsequence(n, 0.7), STRINGS, [subsequences(s, n, 0.7) for s in STRINGS]) for n in (1, 3)),
    (SubsetTree(0.6), TREES, [fragments(tree, 0.6) for tree in FOREST]),
]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("kernel", "X", "features"), CASES, ids=[str(case[0]) for case in CASES])
def test_values_equal_an_enumeration(kernel, X, features):
    expected, rows = gram(features), kernel.encode(X)
    assert expected.any() or kernel.k == 40
    assert_allclose(jax.jit(lambda k, rows: k(rows))(kernel, rows), expected)
    assert_allclose(
        jax.jit(lambda k, rows: k.diagonal(k.prepare(rows)))(kernel, rows), expected.diagonal()
    )
    # Encoded apart, they have another width and share no vocabulary.
    assert_allclose(
        jax.jit(lambda k, *both: k(*both))(kernel, rows, kernel.encode(X[2:5])), expected[:, 2:5]
    )


def test_trees_in_several_groups_and_runs(monkeypatch):
    monkeypatch.setattr(trees, "_PAIRS", 7 * 32**2)
    monkeypatch.setattr(trees, "_RUN", 3)
    assert_allclose(SubsetTree(0.6)(TREES), gram(CASES[-1][2]))


def test_brackets_may_have_any_spacing_and_a_root_no_label():
    forms = "(S (NP (D the) (N cat)) (VP (V sat)))", "(S(NP(D the)(N cat))(VP(V sat)))"
    forms += "\n( S\t(NP (D (the))(N(cat) ) ) (VP(V sat) ) ) ", f"( {forms[0]} )", " "
    assert_array_equal(SubsetTree(1.0)(forms)[0], [24, 24, 24, 24, 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "X"), [(lambda d: Subsequence(2, d), STRINGS), (SubsetTree, TREES)]
)
def test_the_decay_has_a_derivative_through_a_fit(make, X):
    rows, y = make(0.5).encode(X), np.arange(20) % 2

    def loss(decay):
        machine = fit_svc(Normalized(make(decay)), rows[:14], y[:14], C=3.0, tol=1e-10)
        return (machine.decision_function(X[14:]) ** 2).sum()

    both = jax.jit(jax.value_and_grad(loss))
    assert_allclose(both(0.6)[1], slope(lambda decay: both(decay)[0], 0.6, 1.0), rtol=1e-4)


@pytest.mark.slow
def test_second_derivatives_under_vmap():
    def value(decay):
        return SubsetTree(decay)(["(A (B b))"])[0, 0]  # 2 decay + decay²

    decays = np.array([0.0, 0.5])
    assert_allclose(jax.vmap(jax.grad(value))(decays), 2 + 2 * decays)
    assert_allclose(jax.vmap(jax.grad(jax.grad(value)))(decays), 2)


def test_any_container_of_strings_gives_the_same_rows():
    words = ["one", "", "thrée"]
    for form in tuple, np.array, pd.Series, pd.DataFrame, lambda w: np.array(w, "T"):
        assert_array_equal(Spectrum().encode(form(words)), Spectrum().encode(words))


@pytest.mark.parametrize(
    ("kernel", "X", "message"),
    [
        (SubsetTree(), ["(A b)", "(A (B b)"], r"row 1 has an unbalanced '\(' at position 0"),
        (SubsetTree(), ["(A b))"], r"row 0 has an unbalanced '\)' at position 5"),
        (SubsetTree(), ["(A b) (C d)"], "outside its brackets at position 6"),
        (SubsetTree(), ["plain words"], "outside its brackets at position 0"),
        (SubsetTree(), ["(A " * 10**6 + ")" * 10**6], "row 0 is past the limit of 4,096 nodes"),
        (Spectrum(), ["", "a" * 100_001], "Row 1 has 100,001 characters"),
        (Spectrum() + Subsequence(), ["a" * 20_001], "limit on the length, 20,000"),
        (Spectrum(), ["a" * 10**5] + [""] * 2000, "padded to the longest, which is row 0"),
        (Spectrum(), "one string", "a list of strings"),
        (Spectrum(), [], "at least one"),
        (Spectrum(), ["a", None], "row 1 is None"),
        (Spectrum(), np.ones((3, 2)), "a list of strings"),
        (Spectrum(0), ["a"], "k must be a whole number"),
        (Subsequence(2.5), ["a"], "length must be a whole number"),
        (Spectrum() + SubsetTree(), ["(A b)"], "one kind of object, encoded alike"),
        (Spectrum() * RBF(), ["a"], "one kind of object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(kernel, X, message):
    with pytest.raises(ValueError, match=message):
        kernel(X)


def test_a_tree_at_the_limit_of_depth():
    chain = "".join(f"(n{k} " for k in range(4095)) + "leaf" + ")" * 4095
    # From each node, a fragment of every length that fits.
    assert SubsetTree(1.0)([chain]).item() == 4095 * 4096 / 2
