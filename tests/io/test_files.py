import contextlib
import io
import json
import pickle
import re
import tracemalloc
import zipfile
from functools import partial
from pathlib import Path

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import linen
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context, model_selection, svm
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline

import jaxsvm
from jaxsvm import SVC, GradientSearchCV, LinearSVC, PrimalSVC, kernels, load, save
from jaxsvm.io import encoding
from jaxsvm.io.files import FORMAT

from reference import values
from saved_models import FOLDER, MODELS, NAMES, WIDE, X, attributes, y


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def reloaded(model, path, **options):
    save(model, path)
    return load(path, **options)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "file", sorted(FOLDER.glob("*/*.npz")), ids=lambda file: f"{file.parent.name}/{file.stem}"
)
def test_the_files_of_every_format_open_whole(file):
    model, rows, targets = MODELS[file.stem]
    loaded = load(file)
    assert_allclose(
        values(loaded, rows), json.loads(file.with_suffix(".json").read_text()), atol=1e-9
    )
    assert repr(loaded) == repr(model)
    assert attributes(loaded) == attributes(clone(loaded).fit(rows, targets))
    if hasattr(loaded, "classes_"):
        assert_array_equal(loaded.classes_, np.unique(targets), strict=True)
    if hasattr(loaded, "partial_fit"):
        assert loaded.steps_ < loaded.partial_fit(rows, targets).steps_
    elif "warm_start" in loaded.get_params():
        # Before format 8 the calibration had its folds' scale and level, which a new fit corrects.
        corrected = file.stem == "SVC" and int(file.parent.name.removeprefix("format_")) < 8
        read = (lambda model, rows: model._values(rows)) if corrected else values
        saved = read(loaded, rows)
        again = loaded.set_params(warm_start=True).fit(rows, targets)
        assert_allclose(read(again, rows), saved, atol=1e-2)


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_comes_back_the_same(name, path):
    model, rows, targets = MODELS[name]
    assert (FOLDER / f"format_{FORMAT}" / f"{name}.npz").exists()
    assert repr(reloaded(model, path)) == repr(model)
    model = clone(model).fit(rows, targets)
    assert_array_equal(values(reloaded(model, path), rows), values(model, rows))
    loaded = reloaded(jaxsvm.keep_rows(model), path)
    assert_array_equal(values(loaded, rows), values(model, rows))
    if hasattr(model, "predict"):
        assert_array_equal(loaded.predict(rows), model.predict(rows), strict=True)
    assert repr(vars(loaded)) == repr(vars(model))
    jax.tree.map(assert_array_equal, *(getattr(each, "machine_", None) for each in (loaded, model)))
    assert list(path.parent.iterdir()) == [path]


def test_column_names_and_a_random_state_survive(path):
    frame = pd.DataFrame(X, columns=["a", "b", "ü"])
    loaded = reloaded(SVC(random_state=np.random.RandomState(3)).fit(frame, y), path)
    assert loaded.random_state.rand() == np.random.RandomState(3).rand()
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(frame[["b", "a", "ü"]])


class Cauchy(kernels.Kernel):
    width: float = kernels.positive(1.0)

    def pair(self, a, b):
        return 1 / (1 + jnp.sum((a - b) ** 2) / self.width)


def projected(params, x):
    return params["activation"](x * params["scale"])


def transformed(scale):
    return kernels.Transformed(kernels.RBF(), projected, dict(scale=scale, activation=jax.nn.relu))


def dot(A, B):
    return A @ B.T


@pytest.mark.parametrize(
    ("kernel", "again"),
    [
        (Cauchy(3.0) + kernels.Linear(), Cauchy() + kernels.Linear()),
        (transformed(np.arange(3.0)), transformed(np.zeros(3))),
        (dot, dot),
    ],
    ids=["class", "transformed", "function"],
)
def test_the_users_own_code_is_passed_in_again(kernel, again, path):
    model = SVC(kernel=kernel).fit(X, y)
    loaded = reloaded(model, path, kernel=again)
    assert_array_equal(loaded.decision_function(X), model.decision_function(X))
    assert loaded.kernel == kernel
    for wrong in None, np.inner:
        with pytest.raises(ValueError, match=r"load\(path, kernel="):
            load(path, kernel=wrong)


def test_an_optax_object_is_left_out_and_only_training_complains(path):
    model = PrimalSVC(optimizer=optax.adam(0.1)).partial_fit(X, y, [0, 1])
    loaded = reloaded(model, path)
    assert_array_equal(loaded.predict(X), model.predict(X))
    with pytest.raises(ValueError, match="left out"):
        loaded.partial_fit(X, y)
    loaded.set_params(optimizer=optax.adam(0.1))
    assert_array_equal(loaded.partial_fit(X, y).coef_, model.partial_fit(X, y).coef_)
    assert reloaded(PrimalSVC(optimizer=optax.sgd), path).optimizer == "sgd"


def test_foreign_things_are_pointed_to_joblib(path):
    for foreign in make_pipeline(SVC()), svm.SVC(), SVC(class_weight={object(): 1}):
        with pytest.raises(TypeError, match="joblib"):
            save(foreign, path)
    assert not list(path.parent.iterdir())


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    save(LinearSVC(C=3), path)

    def full_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(LinearSVC(C=4), path)
    assert load(path).C == 3 and list(path.parent.iterdir()) == [path]


def rewritten(path, **changes):
    with np.load(path) as arrays:
        contents = dict(arrays) | changes
    with open(path, "wb") as file:
        np.savez(file, **contents)


def test_truncated_damaged_and_foreign_files_say_so(path):
    save(LinearSVC().fit(X, y), path)
    whole = path.read_bytes()
    flipped = whole.replace(b"squared_hinge", b"squared_hingE")
    for content in b"", whole[:10], whole[:-30], flipped, b"+1 1:0.5\n", pickle.dumps(SVC()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated or damaged, or is not a file that"):
            load(path)
    for write in np.save, np.savez:
        with open(path, "wb") as file:
            write(file, X)
        with pytest.raises(ValueError, match="is not a file that"):
            load(path)


def test_a_newer_file_says_so(path):
    save(LinearSVC(), path)
    rewritten(path, jaxsvm_format=99)
    with pytest.raises(ValueError, match=r"format 99.*newer"):
        load(path)


def test_loading_runs_no_code_from_the_file(path, capsys):
    class Announces:
        def __reduce__(self):
            return print, ("ran",)

    for changes in (
        dict(arrays=np.array([Announces()])),
        dict(estimator=np.frombuffer(b'{"instance": ["print", {}]}', np.uint8)),
    ):
        save(LinearSVC().fit(X, y), path)
        rewritten(path, **changes)
        with pytest.raises(ValueError, match="damaged"):
            load(path)
    assert not capsys.readouterr().out


def test_a_function_with_other_parameters_is_refused(path):
    save(SVC(kernel=partial(rbf_kernel, gamma=0.5)).fit(X, y), path)
    with pytest.raises(ValueError, match="other values"):
        load(path, kernel=partial(rbf_kernel, gamma=50))


def test_numpys_own_strings_survive(path):
    model = LinearSVC().fit(X, y)
    model.classes_ = np.array(["a", "é"], np.dtypes.StringDType())
    assert_array_equal(reloaded(model, path).predict(X), model.predict(X), strict=True)


def test_a_renamed_field_of_the_users_kernel_is_named(path):
    save(SVC(kernel=Cauchy(3.0)).fit(X, y), path)
    renamed = type("Cauchy", (kernels.Kernel,), dict(__annotations__=dict(scale=float), scale=1.0))
    with pytest.raises(ValueError, match=r"Cauchy was saved with the fields \['width'\]"):
        load(path, kernel=renamed())


def test_a_saved_model_keeps_its_own_calibration(path):
    model, rows, targets = MODELS["SVC"]
    model = clone(model).fit(rows, targets)
    usual, model._calibration = model.predict_proba(rows), model._calibration._replace(trust=0.9)
    assert_array_equal(reloaded(model, path).predict_proba(rows), model.predict_proba(rows))
    assert not np.allclose(model.predict_proba(rows), usual)


def test_no_two_saved_classes_share_a_name():
    kinds = *encoding.ESTIMATORS, *encoding._RECORDS, *encoding._SPLITTERS
    assert len(encoding._CLASSES) == len(set(kinds))


def test_any_flipped_bit_gives_the_same_model_or_an_error(path):
    save(SVC().fit(X, y), path)
    model = load(path)
    whole, expected = np.fromfile(path, np.uint8), model.decision_function(X)
    opened = 0
    for bit in np.random.default_rng(0).integers(8 * len(whole), size=5000):
        damaged = whole.copy()
        damaged[bit // 8] ^= 1 << bit % 8
        damaged.tofile(path)
        with contextlib.suppress(ValueError):
            loaded, opened = load(path), opened + 1
            assert repr(vars(loaded)) == repr(vars(model))
            assert_array_equal(loaded.decision_function(X), expected)
    assert 0 < opened < 2500


def test_a_claim_of_a_huge_array_is_refused(path):
    save(SVC().fit(X, y), path)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, dict(descr="<f8", fortran_order=False, shape=(10**13,))
    )
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("array_99.npy", header.getvalue())
    with pytest.raises(ValueError, match="damaged"):
        load(path)


def test_saving_keeps_a_files_mode_and_names_a_path_that_is_wrong(path):
    path.touch(0o600)
    save(SVC(), path)
    assert path.stat().st_mode & 0o777 == 0o600
    for wrong, error in (path.parent / "no" / "model", FileNotFoundError), (path.parent, OSError):
        with pytest.raises(error) as raised:
            save(SVC(), wrong)
        assert raised.value.filename == str(wrong)
    assert list(path.parent.iterdir()) == [path]


def test_jaxs_own_types_come_back(path):
    params = dict(scale=jnp.array([1.5, 2, 3], jnp.bfloat16), key=jax.random.key(3, impl="rbg"))
    kernel = kernels.Transformed(
        kernels.RBF(jnp.bfloat16(0.5)), lambda p, x: p["scale"] * x, params
    )
    loaded = reloaded(SVC(kernel=kernel), path, kernel=kernel).kernel
    assert_array_equal(loaded.params["scale"], params["scale"], strict=True)
    assert loaded.kernel.gamma.dtype == jnp.bfloat16 and loaded.params["key"] == params["key"]


def test_rows_that_a_file_would_change_are_refused_at_saving(path):
    frame = pd.DataFrame(X, index=np.arange(12) + 5)
    model = SVC(kernel=lambda A, B: np.outer(A.index, B.index)).fit(frame, y)
    with pytest.raises(TypeError, match="joblib"):
        save(model, path)
    assert not path.exists()


def test_a_write_protected_file_is_left_alone(path):
    save(LinearSVC(C=3), path)
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="write-protected") as raised:
        save(LinearSVC(C=4), path)
    assert raised.value.filename == str(path)
    assert load(path).C == 3 and list(path.parent.iterdir()) == [path]


def test_the_true_error_shows_where_an_open_file_cannot_be_removed(path, monkeypatch):
    files, unlink = [], Path.unlink

    def full_disk(file, **arrays):
        files.append(file)
        raise OSError("No space left on device")

    def as_on_windows(self, **options):
        if not files[0].closed:
            raise PermissionError("The file is being used by another process")
        unlink(self, **options)

    monkeypatch.setattr(np, "savez", full_disk)
    monkeypatch.setattr(Path, "unlink", as_on_windows)
    with pytest.raises(OSError, match="No space"):
        save(LinearSVC(), path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("write", "first"),
    [(np.savez, "data"), (np.savez_compressed, "data"), (np.savez_compressed, "jaxsvm_format")],
)
def test_a_foreign_archive_is_refused_before_it_is_read(path, write, first):
    with open(path, "wb") as file:
        write(file, **{first: np.zeros(2**20)})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="is not a file that"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("part", "place", "value"),
    [("indices", 0, 2**30), ("indices", 0, -1), ("indptr", 1, 2**30), ("indptr", -1, 0)],
)
def test_a_sparse_matrix_with_a_wrong_index_is_refused(path, part, place, value):
    model = SVC().fit(WIDE, y)
    getattr(model.support_vectors_, part)[place] = value
    save(model, path)
    with pytest.raises(ValueError, match="damaged"):
        load(path)


def test_a_wrong_index_in_the_padded_rows_of_an_early_format_is_refused(path):
    path.write_bytes((FOLDER / "format_3" / "SVC_sparse.npz").read_bytes())
    with np.load(path) as arrays:
        name = re.search(rb'"indices": {"array": "(.+?)"', arrays["estimator"].tobytes())[
            1
        ].decode()
        indices = arrays[name]
    rewritten(path, **{name: indices + 2**30})
    with pytest.raises(ValueError, match="damaged"):
        load(path)


def test_the_pickled_optimiser_of_a_pickle_is_never_read_from_a_file(path):
    model = PrimalSVC()
    model._closures = None, np.frombuffer(pickle.dumps(1), np.uint8)
    save(model, path)
    with pytest.raises(ValueError, match="damaged"):
        load(path)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("KFold", dict(n_splits=3, shuffle=True, random_state=1)),
        ("RepeatedKFold", dict(n_splits=3, n_repeats=2, random_state=1)),
        ("ShuffleSplit", dict(n_splits=2, test_size=None, train_size=None, random_state=1)),
        ("TimeSeriesSplit", dict(n_splits=2, max_train_size=5, test_size=2, gap=1)),
        ("PredefinedSplit", dict(test_fold=np.arange(12) % 3)),
        ("LeaveOneOut", {}),
    ],
)
def test_a_splitter_is_saved_as_its_arguments(path, name, arguments):
    cv = getattr(model_selection, name)(**arguments)
    loaded = reloaded(GradientSearchCV(SVC(), cv=cv), path).cv
    np.testing.assert_equal(list(loaded.split(X)), list(cv.split(X)))
    with np.load(path) as arrays:
        saved = json.loads(arrays["estimator"].tobytes())["tree"]["instance"][1]["cv"]
    assert saved["instance"][1].keys() == arguments.keys()


def test_a_splitters_request_for_groups_survives(path):
    with config_context(enable_metadata_routing=True):
        cv = model_selection.GroupKFold(2).set_split_request(groups="sites")
        loaded = reloaded(GradientSearchCV(SVC(), cv=cv), path).cv
    assert loaded.get_metadata_routing().split.requests == {"groups": "sites"}


def with_flax(activation, seed=0):
    network = linen.Sequential([linen.Dense(4), activation, linen.Dense(2)])
    params = network.init(jax.random.key(seed), np.zeros(3, np.float32))
    return kernels.Transformed(kernels.RBF(), network.apply, params)


def called(network, x):
    return network(x)


def with_equinox(activation, seed=0):
    network = equinox.nn.MLP(3, 2, 4, 1, activation, key=jax.random.key(seed))
    return kernels.Transformed(kernels.RBF(), called, network)


def with_two_alike(activation, seed=0):
    return with_equinox(jnp.sin, seed) + with_equinox(activation, seed + 1)


def with_partial(activation, seed=0):
    return kernels.Transformed(
        kernels.RBF(), partial(lambda f, w, x: f(w * x), activation), X[seed]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "searched"),
    [(with_flax, False), (with_two_alike, False), (with_partial, False), (with_equinox, True)],
)
def test_a_network_is_saved_and_another_activation_is_refused(path, network, searched):
    model = SVC(kernel=network(jax.nn.silu))
    model = GradientSearchCV(model, cv=2, max_evaluations=2) if searched else model
    loaded = reloaded(model.fit(X, y), path, kernel=network(jax.nn.silu, seed=5))
    assert_array_equal(loaded.decision_function(X), model.decision_function(X))
    if searched:
        jax.tree.map(assert_array_equal, *(numbers(one.best_params_) for one in (loaded, model)))
    with pytest.raises(ValueError, match="other values"):
        load(path, kernel=network(jnp.tanh))


def test_a_searchs_candidate_with_other_code_is_not_taken_for_its_kernel(path):
    kernel, other = with_partial(jnp.sin), with_partial(jnp.cos)
    with pytest.raises(TypeError, match="not part of"):
        save(GradientSearchCV(SVC(kernel=kernel), choices={"kernel": [kernel, other]}), path)


def numbers(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if not callable(leaf)]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("model", "rows", "targets"),
    [
        (SVC(), X, NAMES),
        (SVC(), WIDE, y),
        (PrimalSVC(n_components=5, max_iter=2, tol=None), X, y),
        (jaxsvm.KernelPCA(2), X, None),
        (jaxsvm.KernelCCA(), X, X[::-1]),
        (jaxsvm.SupportVectorClustering(), X, None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_code_under_the_same_name_is_refused_for_any_estimator(path, model, rows, targets):
    def kernel(power):
        class Cauchy(kernels.Kernel):
            def pair(self, a, b):
                return (1 + jnp.sum((a - b) ** 2)) ** -power

        return Cauchy()

    model = clone(model).set_params(kernel=kernel(1)).fit(rows, targets)
    for saved in model, jaxsvm.compact(model):
        loaded = reloaded(saved, path, kernel=kernel(1))
        assert_array_equal(values(loaded, rows), values(saved, rows))
        with pytest.raises(ValueError, match="other values"):
            load(path, kernel=kernel(2))


def test_the_second_views_function_is_checked_too(path):
    first, second = partial(rbf_kernel, gamma=0.5), partial(rbf_kernel, gamma=0.1)
    model = jaxsvm.KernelCCA(kernel=first, kernel_y=second).fit(X, X[::-1])
    loaded = reloaded(model, path, kernel=(first, second))
    assert_array_equal(loaded.transform(X, X), model.transform(X, X))
    with pytest.raises(ValueError, match="other values"):
        load(path, kernel=(first, first))


@pytest.mark.parametrize("kernel", [dot, transformed(np.arange(3.0))], ids=["function", "network"])
def test_a_file_of_format_7_with_the_users_code_opens(path, kernel):
    """It has a plain function's values as a matrix, and none of a `Kernel`."""
    model = SVC(kernel=kernel).fit(X, y)
    save(model, path, keep_rows=True)
    rewritten(path, jaxsvm_format=7, kernel_values=dot(X[:8], X[:8]) if kernel is dot else X[0, :0])
    assert_array_equal(load(path, kernel=kernel).decision_function(X), model.decision_function(X))


def test_a_float_among_the_params_comes_from_the_file_unless_it_was_static(path):
    def scaled(params, x):
        return params["scale"] * params["weights"] * x

    def kernel(scale):
        return kernels.Transformed(kernels.RBF(), scaled, dict(scale=scale, weights=X[0]))

    model = SVC(kernel=kernel(0.5)).fit(X, y)
    expected = model.decision_function(X)
    assert_array_equal(reloaded(model, path, kernel=kernel(3.0)).decision_function(X), expected)

    # A file of format 7 has only the arrays, as that of a kernel with a static integer does.
    model = SVC(kernel=kernel(2)).fit(X, y)
    save(model, path)
    rewritten(path, jaxsvm_format=7, kernel_values=np.zeros(0))
    loaded = reloaded(load(path, kernel=kernel(2.0)), path, kernel=kernel(2.0))
    assert_allclose(loaded.decision_function(X), model.decision_function(X), atol=1e-12)


def test_the_machine_cannot_be_replaced():
    model = SVC().fit(X, y)
    with pytest.raises(AttributeError, match="no setter"):
        model.machine_ = SVC().fit(X, 1 - y).machine_


@pytest.mark.parametrize("shape", [[10**13], [-1], [2, -3]])
def test_an_array_that_is_not_in_the_files_bytes_is_refused(path, shape):
    save(SVC().fit(X, y), path)
    with np.load(path) as entries:
        content = json.loads(entries["estimator"].tobytes())
    content["arrays"]["more"] = "<f8", shape, "C"
    rewritten(path, estimator=np.frombuffer(json.dumps(content).encode(), np.uint8))
    with pytest.raises(ValueError, match="damaged"):
        load(path)
