import contextlib
import io
import json
import pickle
import zipfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline

from jaxsvm import SVC, LinearSVC, PrimalSVC, kernels, load, save
from jaxsvm.estimators import encoding
from jaxsvm.estimators.files import FORMAT

from reference import values
from saved_models import FOLDER, MODELS, X, y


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
    assert vars(loaded).keys() == vars(clone(loaded).fit(rows, targets)).keys()
    if hasattr(loaded, "classes_"):
        assert_array_equal(loaded.classes_, np.unique(targets), strict=True)
    if hasattr(loaded, "partial_fit"):
        assert loaded.steps_ < loaded.partial_fit(rows, targets).steps_
    elif "warm_start" in loaded.get_params():
        # Before format 6 the calibration ignored class weights, which a new fit corrects.
        corrected = file.stem == "SVC" and int(file.parent.name.removeprefix("format_")) < 6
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
    loaded = reloaded(model, path)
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
        dict(array_0=np.array([Announces()])),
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
    model = SVC().fit(X, y)
    save(model, path)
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
