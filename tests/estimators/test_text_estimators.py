"""Estimators on lists of strings, against the same ones on the Gram matrix."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.model_selection import StratifiedKFold, cross_val_score

from jaxsvm import SVC, SVDD, SVR, GradientSearchCV, KernelKMeans, KernelPCA, PrimalSVC, load, save
from jaxsvm.kernels import Normalized, Spectrum, SubsetTree

from reference import compilations, values

RANDOM = np.random.default_rng(0)
y = np.arange(60) % 3
X = ["".join(RANDOM.choice(list("acgt"), RANDOM.integers(12))) + "acgtac"[k : k + 3] for k in y]
NEW = ["", "acg", "ü漢cgt", "ttgta" * 3]
KERNEL, FOLDS = Normalized(Spectrum(2)), StratifiedKFold(3, shuffle=True, random_state=0)
COUNTS = CountVectorizer(analyzer="char", ngram_range=(2, 2)).fit_transform(X + NEW)
GRAM, NEW_GRAM = np.split(cosine_similarity(COUNTS, COUNTS[:60]), [60])


@pytest.mark.parametrize("cache_size", [1000, 1e-3], ids=["stored", "recomputed"])
@pytest.mark.parametrize(("kind", "targets"), [(SVC, y), (SVC, y > 0), (SVR, 1.0 * y)])
def test_values_are_scikit_learns_on_the_counts(kind, targets, cache_size):
    model = kind(kernel=KERNEL, tol=1e-9, cache_size=cache_size).fit(X, targets)
    peer = getattr(svm, kind.__name__)(kernel="precomputed", tol=1e-9).fit(GRAM, targets)
    assert_allclose(values(model, NEW), values(peer, NEW_GRAM), atol=1e-5)
    assert model.support_vectors_.tolist() == [X[row] for row in model.support_]


@pytest.mark.parametrize("model", [SVC(probability=True), SVDD(nu=0.2), KernelPCA(2)], ids=str)
def test_text_gives_what_its_gram_matrix_does_also_from_a_file(model, tmp_path):
    save(clone(model).set_params(kernel=KERNEL).fit(pd.Series(X), y), tmp_path / "model")
    peer = clone(model).set_params(kernel="precomputed").fit(GRAM, y)
    assert_allclose(
        values(load(tmp_path / "model"), NEW[1:]), values(peer, NEW_GRAM[1:]), atol=5e-3
    )


@pytest.mark.slow
def test_the_trainer_approaches_the_kernel_machine():
    trained = PrimalSVC(kernel=KERNEL, random_state=0, tol=None, max_iter=200).fit(X, y > 0)
    peer = svm.SVC(kernel="precomputed").fit(GRAM, y > 0)
    assert np.mean(trained.predict(X) == peer.predict(GRAM)) >= 0.95


def test_cross_validation():
    peer = cross_val_score(svm.SVC(kernel="precomputed"), GRAM, y, cv=FOLDS)
    assert_allclose(cross_val_score(SVC(kernel=KERNEL), X, y, cv=FOLDS), peer)


def test_shorter_strings_compile_nothing_and_the_machine_takes_text():
    model = SVC(kernel=KERNEL).fit(np.array(X), y > 0)
    expected = model.decision_function(NEW)
    with compilations() as compiled:
        assert_allclose(model.decision_function(NEW[:2]), expected[:2])
    assert not compiled
    assert_allclose(model.machine_.decision_function(NEW), expected, atol=1e-5)


def test_k_means_starts_from_texts_in_a_table():
    table = pd.DataFrame({"text": X})
    model = KernelKMeans(3, kernel=KERNEL, init=table.iloc[:3]).fit(table)
    peer = KernelKMeans(3, kernel="precomputed", init=GRAM[:3].argmax(0)).fit(GRAM)
    assert_array_equal(model.labels_, peer.labels_)


def test_a_bad_row_is_named_and_leaves_the_model_whole():
    trees = [f"(S (N w{k % 2}) (V w{k}))" for k in range(20)]
    model = SVC(kernel=SubsetTree()).fit(trees, np.arange(20) % 2)
    with pytest.raises(ValueError, match=r"row 1200 .* position 0"):
        model.predict(trees * 60 + ["(S"])
    with pytest.raises(ValueError, match=r"row 1 .* position 5"):
        model.fit(["(A b)", "(A b))"], [0, 1])
    assert_array_equal(model.predict(["(S (N w1) (V new))", "(S (N w0) (V new))"]), [1, 0])


@pytest.mark.slow
def test_a_search_tunes_the_decay_and_keeps_it_at_most_1():
    words = RANDOM.integers(2, size=(60, 3))
    trees = [f"(S (A w{a}) (B w{b}) (C w{c}) (D w{k % 7}))" for k, (a, b, c) in enumerate(words)]
    # Only a fragment with two words tells the class, and a high decay favours those.
    labels, estimator = words[:, 0] ^ words[:, 1], SVC(kernel=Normalized(SubsetTree(0.01)))
    search = GradientSearchCV(estimator, cv=FOLDS, max_evaluations=9).fit(trees, labels)
    decays = search.cv_results_["param_kernel__kernel__decay"]
    assert decays.max() <= 1 and len(set(decays)) > 2
    assert search.best_score_ > 0.95 > search.history_[0]["score"]
