"""LIBSVM's model files, in both directions, against LIBSVM's own library."""

import os
import pickle
import re
import tracemalloc
import warnings
from contextlib import suppress
from itertools import permutations, product
from threading import Thread

import numpy as np
import pandas as pd
import pytest
from libsvm import svmutil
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

from jaxsvm import (
    SVC,
    SVDD,
    SVR,
    AutoSVC,
    NuSVC,
    NuSVR,
    OneClassSVM,
    compact,
    kernels,
    load,
    read_libsvm,
    save,
    write_libsvm,
)

from libsvm_files import our_values, their_predictions, their_probabilities, their_values

random = np.random.default_rng(0)
MANY = np.tile([7, -2, 30, 4], 15)
TWO, TARGETS = np.where(MANY > 5, 9, 3), random.normal(size=60)
# LIBSVM writes eight digits of a vector, which hold these rows exactly.
X = (random.normal(size=(60, 3)) + 3 * np.c_[MANY > 5, MANY % 2, MANY < 0]).round(3)
NEW = 1 + 2 * random.normal(size=(20, 3))
CLOUD = 1 + 2 * random.normal(size=(500, 3))
KINDS = SVC, NuSVC, OneClassSVM, SVR, NuSVR  # They are in the order of LIBSVM's option -s.
KERNELS = "linear", "poly", "rbf", "sigmoid"
TASKS = [(kind, y) for kind in KINDS[:2] for y in (TWO, MANY)] + [(k, TARGETS) for k in KINDS[2:]]
SMALL = """svm_type c_svc
kernel_type rbf
gamma 0.5
nr_class 3
total_sv 3
rho 0.1 -0.2 0.3
label 5 -1 2
probA -1 -2 -3
probB 0.1 0.2 0.3
nr_sv 1 1 1
SV
1 0.5 1:1 3:2.5
-1 0.25 2:-1e-1
-0.5 -0.25 1:0.5 2:1.25
"""
WITHOUT_PROBABILITIES = re.sub("prob.*\n", "", SMALL)
REGRESSION = """svm_type nu_svr
kernel_type sigmoid
gamma 0.25
coef0 -0.5
nr_class 2
total_sv 3
rho 0.125
probA 0.7
SV
0.75 1:1.5 3:2.5
-1 2:-1e-1 4:0.375
0.25
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def trained(path, y, options, rows=X):
    svmutil.svm_save_model(str(path), svmutil.svm_train(y, rows, f"-q -g 0.1 -r 0.2 {options}"))
    return read_libsvm(path)


def from_text(path, text):
    path.write_bytes(text.encode())
    return read_libsvm(path)


def spread(columns, rows=X):
    """Sparse rows, with their three columns moved to these."""
    parts = rows.ravel(), np.tile(columns, 60), np.arange(61) * 3
    return sparse.csr_matrix(parts, (60, columns[-1] + 1))


def assert_same_values(model, path, rows=NEW):
    assert_allclose(our_values(model, rows), their_values(path, rows), rtol=0, atol=1e-10)


def assert_same_predictions(model, path, rows=NEW):
    assert_allclose(model.predict(rows), their_predictions(path, rows), rtol=0, atol=1e-10)


@pytest.mark.parametrize("kernel", range(4))
@pytest.mark.parametrize(("kind", "y"), TASKS)
def test_their_models_predict_the_same_at_any_width_and_go_back(path, kind, y, kernel):
    model = trained(path, y, f"-s {KINDS.index(kind)} -t {kernel}")
    assert type(model) is kind
    assert model.kernel == KERNELS[kernel]
    for rows in NEW, NEW[:, :2], np.c_[NEW, NEW]:
        assert_same_values(model, path, rows)
        assert_same_values(model, path, sparse.csr_matrix(rows))
    assert_same_predictions(model, path)
    write_libsvm(model, path)
    assert_same_values(model, path)
    assert_array_equal(our_values(read_libsvm(path), NEW), our_values(model, NEW))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.PositiveSpectrumWarning")
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("kind", "y"), TASKS)
def test_our_models_run_there_whole_or_compact(path, kind, y, kernel):
    shift = 5 if kernel in ("linear", "rbf") else 0  # These kernels move their origin.
    model = kind(kernel=kernel, gamma=0.03, coef0=0.2).fit(X + shift, y)
    write_libsvm(model, path)
    assert_same_values(model, path, NEW + shift)
    if kind in (SVC, NuSVC):
        model.set_params(break_ties=False)
    assert_same_predictions(model, path, NEW + shift)
    whole = path.read_bytes()
    write_libsvm(compact(model), path)
    assert path.read_bytes() == whole
    if kernel != "linear":
        for name in "support_vectors_", "dual_coef_", "intercept_", "n_support_":
            assert_array_equal(getattr(read_libsvm(path), name), getattr(model, name))


@pytest.mark.parametrize("kernel", [0, 2])
@pytest.mark.parametrize(("kind", "y"), TASKS)
def test_the_attributes_are_scikit_learns(path, kind, y, kernel):
    # With this nu some vector is free, so only one intercept is optimal.
    nu = {"nu": 0.47} if hasattr(kind, "nu") else {}
    model = trained(path, y, f"-s {KINDS.index(kind)} -t {kernel} -e 1e-6 -n 0.47")
    peer = getattr(svm, kind.__name__)(kernel=KERNELS[kernel], gamma=0.1, tol=1e-6, **nu).fit(X, y)
    names = ["dual_coef_", "support_vectors_", "n_support_"] if kernel else ["coef_"]
    for name in [*names, "intercept_", "classes_", "offset_"]:
        if hasattr(peer, name):
            # Both solvers keep the kernel in float32, and take the classes in different orders.
            assert_allclose(getattr(model, name), getattr(peer, name), atol=1e-3, err_msg=name)
    # scikit-learn sorts the labels, so a tied vote goes to another than in LIBSVM.
    votes = np.sort(peer.decision_function(NEW).round()) if y is MANY else None
    rows = NEW if votes is None else NEW[votes[:, -1] > votes[:, -2]]
    assert_allclose(model.predict(rows), peer.predict(rows), atol=1e-3)


@pytest.mark.parametrize(
    "model",
    [
        SVDD(gamma=0.3),
        SVDD(kernel=3 * kernels.RBF(0.3)),
        SVC(kernel=2 * kernels.Linear()),
        SVC(kernel=2 * (0.25 * kernels.Polynomial(2, 0.5, 1))),
        SVR(epsilon=100),
        SVR(epsilon=100, kernel="linear"),
    ],
)
def test_balls_multiples_and_models_without_vectors(path, model):
    write_libsvm(model.fit(X + 1, MANY), path)
    assert_same_values(model, path)
    assert_same_values(read_libsvm(path), path, np.c_[NEW, NEW])


@pytest.mark.parametrize("kernel", [0, 2])
def test_their_models_without_vectors(path, kernel):
    assert_same_values(trained(path, TARGETS, f"-s 3 -p 100 -t {kernel}"), path)


@pytest.mark.parametrize("spacing", [1, 5000])
def test_rows_far_from_zero_keep_their_digits(path, spacing):
    """LIBSVM subtracts two rows before it squares them. The wider spacing keeps them sparse."""
    columns = spacing * np.arange(3)
    rows, new = spread(columns, X.round(1) + 1e6), spread(columns, X[::-1] + 1e6)
    assert_same_values(trained(path, MANY, "-t 2", rows), path, new)
    write_libsvm(model := SVC(gamma=0.1).fit(rows, MANY), path)
    assert_same_values(model, path, new)
    assert_same_values(read_libsvm(path), path, sparse.hstack([new, X], format="csr"))


def test_columns_past_the_last_may_be_huge(path):
    assert_same_values(trained(path, MANY, "-t 2"), path, np.c_[NEW, 1e200 * NEW])


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [1, 2])
def test_enough_rows_to_compile(path, kernel):
    rows = np.random.default_rng(0).normal(size=(2000, 4))
    model = trained(path, rows[:, 0], f"-s 3 -p 0 -t {kernel}", rows[:, 1:].round(3))
    assert_same_values(model, path, np.r_[rows, -rows])


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_memory_follows_the_entries(path, kernel):
    rows = spread([0, 70_000, 2**31 - 2])
    fitted = SVC(kernel=kernel, gamma=0.1).fit(rows, MANY)
    tracemalloc.start()
    try:
        write_libsvm(fitted, path)
        model = read_libsvm(path)
        assert_same_values(fitted, path, rows)
        for new in rows, NEW, rows[:, :80_000]:
            assert_same_values(model, path, new)
        write_libsvm(model, path)
        assert_same_values(model, path, rows)
        assert_same_values(trained(path, MANY, f"-t {KERNELS.index(kernel)}"), path, rows)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("y", "atol"), [(TWO, 1e-7), (MANY, 1e-12)])
def test_their_probabilities(path, y, atol):
    """LIBSVM clips those of two classes at 1e-7."""
    model = trained(path, y, "-b 1")
    for _ in range(2):
        assert_allclose(model.predict_proba(NEW), their_probabilities(path, NEW), rtol=0, atol=atol)
        write_libsvm(model, path)
    assert_array_equal(read_libsvm(path).predict_proba(NEW), model.predict_proba(NEW))


def test_our_probabilities_for_two_classes_give_our_labels_without_b_too(path):
    model = SVC(probability=True, C=0.1).fit(X, np.where(X[:, 1] > 2, 9, 3))
    write_libsvm(model, path)
    assert_allclose(model.predict_proba(NEW), their_probabilities(path, NEW), rtol=0, atol=1e-7)
    assert_same_predictions(model, path, CLOUD)
    assert (model.predict(CLOUD) != model.set_params(probability=False).predict(CLOUD)).any()


@pytest.mark.parametrize(
    ("options", "key"), [("-s 0", "probB"), ("-s 2", "prob_density_marks"), ("-s 3 -t 0", "probA")]
)
def test_a_model_keeps_everything_through_files_and_fits_again(path, options, key):
    def line():
        return sorted(abs(float(v)) for v in re.search(f"{key} (.*)", path.read_text())[1].split())

    model, wide = trained(path, MANY, f"-b 1 {options}"), np.c_[NEW, NEW]
    expected = line()
    save(model, path)
    for copy in load(path), pickle.loads(pickle.dumps(model)), compact(model):
        assert_array_equal(copy.predict(wide), model.predict(wide))
        write_libsvm(copy, path)
        assert line() == expected
    assert_array_equal(clone(model).fit(X, TWO).predict(NEW), model.fit(X, TWO).predict(NEW))
    with pytest.raises(ValueError, match="6 features"):
        model.predict(wide)
    write_libsvm(model, path)
    assert (key in path.read_text()) == (key == "probB")


def test_tied_votes_go_as_in_libsvm_through_every_kind_of_file(path):
    model = trained(path, np.tile([5, 1, 9, 2, 7], 12), "-c 100")
    votes, expected = (
        np.sort(model.decision_function(CLOUD).round()),
        their_predictions(path, CLOUD),
    )
    assert (votes[:, -1] == votes[:, -2]).sum() > 20
    save(model, path)
    for copy in model, load(path), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict(CLOUD), expected)
        write_libsvm(copy, path)
        assert_array_equal(their_predictions(path, CLOUD), expected)
    write_libsvm(model.fit(X, np.tile([5, 1, 9, 2, 7], 12)), path)
    assert "label 1 2 5 7 9\n" in path.read_text()
    assert_same_predictions(model, path, CLOUD)


@pytest.mark.parametrize("labels", [(1, 2), (2, 1), *permutations([1, 2, 3])], ids=str)
def test_values_of_exactly_zero_go_as_in_libsvm(path, labels):
    k = len(labels)
    for rho in product(["-1", "0", "1"], repeat=k * (k - 1) // 2):
        text = f"svm_type c_svc\nkernel_type linear\nnr_class {k}\ntotal_sv 0\nnr_sv{' 0' * k}\n"
        text += f"rho {' '.join(rho)}\nlabel {' '.join(map(str, labels))}\nSV\n"
        assert_same_predictions(from_text(path, text), path, np.zeros((1, 1)))


@pytest.mark.parametrize(
    ("model", "rows", "y", "boundary"),
    [
        (SVC(break_ties=False), [[-1], [1]], [0, 1], [[0.0]]),
        (SVC(break_ties=False), [[-1], [1], [3]], [0, 1, 2], [[0.0], [2.0]]),
    ],
)
def test_our_values_of_exactly_zero_go_the_same_way_there(path, model, rows, y, boundary):
    write_libsvm(model.set_params(kernel="linear").fit(rows, y), path)
    assert (our_values(model, boundary).reshape(len(boundary), -1) == 0).any(1).all()
    assert_same_predictions(model, path, np.array(boundary))


def test_a_value_of_exactly_zero_is_an_outlier_as_in_libsvm(path):
    text = "svm_type one_class\nkernel_type linear\nnr_class 2\ntotal_sv 1\nrho 4\nSV\n1 1:2\n"
    model, rows = from_text(path, text), np.array([[1.0], [2], [3]])
    assert_same_predictions(model, path, rows)
    write_libsvm(model, path)
    assert_same_predictions(model, path, rows)


@pytest.mark.parametrize("kernel", range(4))
@pytest.mark.parametrize("has_feature_0", [True, False])
def test_features_numbered_from_0(path, kernel, has_feature_0):
    def numbered(rows):
        return [{j: value for j, value in enumerate(row) if value} for row in rows]

    theirs = svmutil.svm_train(MANY, numbered(X * [has_feature_0, 1, 1]), f"-q -t {kernel}")
    svmutil.svm_save_model(str(path), theirs)
    expected = svmutil.svm_predict([], numbered(CLOUD), theirs, "-q")[0]
    assert_array_equal(read_libsvm(path, zero_based=True).predict(CLOUD), expected)
    if has_feature_0:
        assert_array_equal(read_libsvm(path).predict(CLOUD), expected)
        with pytest.raises(ValueError, match=r"line \d+: .*zero_based=False"):
            read_libsvm(path, zero_based=False)
    else:
        assert_same_values(read_libsvm(path), path)
        assert_same_values(read_libsvm(path, zero_based=False), path)
    with pytest.raises(ValueError, match="zero_based must be one of"):
        read_libsvm(path, zero_based="yes")


@pytest.mark.parametrize(("kind", "y"), TASKS)
def test_a_precomputed_kernel(path, kind, y):
    def numbered(gram):
        return [dict(enumerate([number, *row])) for number, row in enumerate(gram, 1)]

    problem = svmutil.svm_problem(y, numbered(rbf_kernel(X)), isKernel=True)
    theirs = svmutil.svm_train(problem, f"-q -s {KINDS.index(kind)} -t 4")
    svmutil.svm_save_model(str(path), theirs)
    new, model = rbf_kernel(NEW, X), read_libsvm(path)
    nodes = (svmutil.gen_svm_nodearray(row, isKernel=True)[0] for row in numbered(new))
    expected = [svmutil.libsvm.svm_predict(theirs, row) for row in nodes]
    assert_array_equal(np.sort(model.support_) + 1, np.sort(theirs.get_sv_indices()))
    with_numbers = read_libsvm(path, zero_based=True).predict(np.c_[np.arange(20), new])
    save(model, path)
    for found in with_numbers, model.predict(new), load(path).predict(sparse.csr_array(new)):
        assert_allclose(found, expected, rtol=0, atol=1e-10)
    with pytest.raises(ValueError, match="one for each training row"):
        model.predict(new[:, : model.support_.max()])


@pytest.mark.parametrize("kind", ["nu_svr", "one_class"])
def test_the_lines_of_classes_that_e1071_writes_for_any_model(path, kind):
    text = REGRESSION.replace("nu_svr", kind).replace("probA 0.7", "label 0 0\nnr_sv 0 0")
    assert_same_predictions(from_text(path, text), path)


@pytest.mark.parametrize("weights", ["0.5 -1.25 3 ", ""])
def test_the_block_of_weights_that_thundersvm_writes(path, weights):
    text = WITHOUT_PROBABILITIES.replace("rbf\ngamma 0.5", "linear")
    model = from_text(path, text.replace("SV\n", f"coef \n{weights}\nSV \n"))
    path.write_text(text)
    assert_same_values(model, path)


def test_searches_float_labels_and_column_names(path):
    search = GridSearchCV(make_pipeline("passthrough", SVC()), {"svc__C": [2]}, cv=2)
    write_libsvm(search.fit(X, TWO.astype(float)), path)
    assert "label 9 3\n" in path.read_text()
    assert_same_values(search, path)
    with pytest.warns(UserWarning, match="no column names"):
        write_libsvm(SVC().fit(pd.DataFrame(X, columns=list("abc")), TWO), path)


@pytest.mark.parametrize(
    ("model", "rows", "y", "reason"),
    [
        (SVC(), X, TWO.astype(str), "label '3'"),
        (SVC(), X, TWO > 5, "label False"),
        (SVC(), X, TWO + 2**31 - 9, "label 2147483648"),
        (SVC(kernel=kernels.Laplacian()), X, TWO, "kernel Laplacian"),
        (SVC(kernel=kernels.RBF() + kernels.Linear()), X, TWO, "kernel Sum"),
        (SVC(kernel="precomputed"), X @ X.T, TWO, "precomputed"),
        (SVC(kernel=lambda A, B: A @ B.T), X, TWO, "a function"),
        (SVC(gamma=[1, 2, 3]), X, TWO, "gamma for each feature"),
        (SVC(kernel=kernels.RBF()), X[:, :, None], TWO, "rows of shape"),
        (SVC(class_weight={7: 0}), X, MANY, r"without weight: \[7\]"),
        (SVC(probability=True), X, MANY, "sharpened"),
        (SVDD(kernel="linear"), X, TWO, "SVDD with the linear"),
        (make_pipeline(StandardScaler(), SVC()), X, TWO, "preprocessing"),
        (TransformedTargetRegressor(SVR(), transformer=StandardScaler()), X, TWO, "preprocessing"),
        (GridSearchCV(SVC(), {"C": [1]}, cv=2, refit=False), X, TWO, "refit=False"),
        (SVR(), spread([0, 1, 2**31 - 1]), TARGETS, "features past"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(path, model, rows, y, reason):
    path.write_text("earlier")
    model.fit(rows, y)
    with pytest.raises(ValueError, match=reason):
        write_libsvm(model, path)
    assert path.read_text() == "earlier"


def test_a_failed_write_leaves_the_earlier_file(path, monkeypatch):
    def lines(model):
        yield "svm_type c_svc\n"
        raise KeyboardInterrupt

    model = from_text(path, SMALL)
    monkeypatch.setattr("jaxsvm.io.libsvm.conversion.lines", lines)
    with pytest.raises(KeyboardInterrupt):
        write_libsvm(model, path)
    assert [file.read_text() for file in path.parent.iterdir()] == [SMALL]


def test_a_read_model_is_a_compact_estimator(path):
    model = trained(path, MANY, "")
    assert model.score(X.astype(np.float32).tolist(), MANY) > 0.9
    assert "SVC" in model._repr_html_()
    assert not (model.dual_coef_.flags.writeable or model.intercept_.flags.writeable)
    with pytest.raises(AttributeError, match="compact"):
        _ = model.machine_
    with pytest.raises(ValueError, match="NaN"):
        model.predict([[0, 0, 0, np.nan]])


def test_other_estimators_are_refused(path):
    for model, error in (svm.SVC(), TypeError), (SVC(), NotFittedError), (AutoSVC(), ValueError):
        with pytest.raises(error):
            write_libsvm(model, path)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SMALL.replace("\n", "\r\n"),
        SMALL.replace("\n", "\r"),
        "\n" + SMALL.replace("\n", "  \n \n") + " ",
        SMALL.replace(" ", " \t"),
        "degree 3\n" + SMALL.replace("label 5", "label +5"),
    ],
)
def test_files_as_people_have_them(path, text):
    expected = from_text(path, SMALL).predict_proba(NEW)
    assert_array_equal(from_text(path, text).predict_proba(NEW), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("svm_type c_svc", "solver_type L2R_LR", "1: expected one of svm_type"),
        ("c_svc", "one_class", "4: nr_class must be 2"),
        ("rbf", "precomputed", "12: .*one entry, 0:row"),
        ("gamma 0.5", "", "11: .*no gamma"),
        ("gamma 0.5", "gamma 0,5", "3: expected a finite number"),
        ("gamma 0.5", "gamma 0.5\ndegree two", "4: expected an integer"),
        ("gamma 0.5", "gamma -1", "3: .*at least 0"),
        ("gamma 0.5", "gamma 1\ngamma 2", "4: .*on line 3"),
        ("nr_class 3", "nr_class 1", "4: .*at least 2"),
        ("nr_class 3", "nr_class 2000000000", "4: .*more than the file can hold"),
        ("total_sv 3", "total_sv 2000000000", "5: .*3 vectors follow, up to line 14"),
        ("total_sv 3", "total_sv 2", "5: .*3 vectors follow"),
        ("rho 0.1", "rho", "6: rho has 2 values"),
        ("label 5", "label 2", "7: .*twice"),
        ("probB 0.1 0.2 0.3", "", "11: .*no probB"),
        ("nr_sv 1", "nr_sv 2", "10: .*adds up to 4"),
        ("SV\n", "prob_density_marks 1\nSV\n", "11: .*no place"),
        ("1 0.5 1:1", "1 1:1", "12: too few"),
        ("1:1", "-1:1", "12: expected an integer"),
        ("1:1", "3:1", "12: indices must increase"),
        ("3:2.5", "2147483648:1", "12: expected an integer"),
        ("3:2.5", "3", "12: expected index:value"),
        *[("2.5", word, "12: expected a finite") for word in ("nan", "1e999", "2_5", "")],
    ],
)
def test_an_inconsistent_file_names_its_line(path, old, new, message):
    with pytest.raises(ValueError, match=f"line {message}"):
        from_text(path, SMALL.replace(old, new))


def test_every_truncation_is_noticed(path):
    for length in range(len(SMALL)):
        # A cut in the last vector may leave a whole model, which has fewer entries or digits.
        with warnings.catch_warnings(action="error"):
            in_last = length > SMALL.index("-0.5 -0")
            errors = (ValueError, UserWarning) if in_last else ValueError
            with pytest.raises(errors, match=r"line \d+.*truncated"):
                from_text(path, SMALL[:length])


def test_a_file_without_its_last_newline_is_read_with_a_warning(path):
    with pytest.warns(UserWarning, match="No newline ends line 12"):
        model = from_text(path, REGRESSION.removesuffix("\n") + " 2:1.5")
    assert_same_values(model, path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="It needs a named pipe.")
@pytest.mark.parametrize(
    ("start", "repeated", "message"),
    [
        ("", "\0", "1: .*limit of 10,000 characters"),
        ("", "+1 1:0.5 2:0.25\n", "1: expected one of svm_type"),
        ("", "\n", "10001: .*blank lines"),
        ("svm_type c_svc\nrho", " 1", "2: .*limit of 100,000,000 characters"),
        (SMALL, "1 1 1:1\n", "5: .*at least 4 vectors"),
    ],
    ids=["line", "data", "blank", "header", "vectors"],
)
def test_an_endless_file_is_refused(path, start, repeated, message):
    def feed():
        with suppress(BrokenPipeError), open(path, "w") as pipe:
            pipe.write(start)
            for _ in range(2**28 // (len(repeated) * 2**16)):
                pipe.write(repeated * 2**16)
            exhausted.append(True)

    os.mkfifo(path)
    exhausted, writer = [], Thread(target=feed)
    writer.start()
    with pytest.raises(ValueError, match=f"line {message}"):
        read_libsvm(path)
    writer.join()
    assert not exhausted


@pytest.mark.filterwarnings("ignore:No newline ends")
@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "text",
    [
        WITHOUT_PROBABILITIES,
        WITHOUT_PROBABILITIES.replace("rbf", "linear"),
        REGRESSION,
        REGRESSION.replace("nu_svr", "one_class").replace("probA 0.7\n", ""),
    ],
    ids=["rbf", "linear", "regression", "one class"],
)
def test_a_damaged_file_is_refused_or_means_what_it_does_to_libsvm(path, text):
    random, accepted, text = np.random.default_rng(0), 0, text.encode()
    pieces = [b"", b"\xff", b"\0", b"2147483647", b"nan", *(bytes([c]) for c in b"0139 :-+.e\n")]
    for _ in range(1000):
        damaged = bytearray(text)
        for place in random.integers(len(text), size=random.integers(1, 3)):
            damaged[place : place + random.integers(3)] = pieces[random.integers(len(pieces))]
        if random.random() < 0.2:
            lines = damaged.splitlines(keepends=True)
            target, source = random.integers(len(lines), size=2)
            lines[target : target + random.integers(2)] = [lines[source]] * random.integers(2)
            damaged = b"".join(lines)
        path.write_bytes(damaged)
        try:
            model = read_libsvm(path)
        except ValueError as error:
            assert re.search(r"line \d+: ", str(error))
            continue
        # LIBSVM would take a blank line for a vector.
        path.write_bytes(re.sub(rb"\n\s*\n", b"\n", damaged))
        # LIBSVM's rows have no feature 0.
        rows = np.c_[[0, 0], NEW[:2]] if re.search(rb"\s[-+]?0+:", damaged) else NEW[:2]
        assert_allclose(our_values(model, rows), their_values(path, NEW[:2]), atol=1e-10)
        accepted += 1
    assert accepted > 50


def test_switching_probabilities_off_gives_the_plain_labels_and_values(path):
    model = from_text(path, SMALL).set_params(probability=False)
    plain = from_text(path, WITHOUT_PROBABILITIES)
    assert_allclose(model.decision_function(NEW), plain.decision_function(NEW), rtol=0, atol=0)
    assert_same_values(model, path)


def test_a_subclass_with_its_own_predictions_is_refused(path):
    class Cautious(SVC):
        def predict(self, X):
            return self.decision_function(X) > 0.8

    with pytest.raises(TypeError, match="Cautious, which has its own predict"):
        write_libsvm(Cautious().fit(X, TWO), path)
