"""Pickles that earlier releases wrote open with the outputs that they had."""

import json

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import SVC, load, save
from jaxsvm.io.legacy import Remainder

from saved_models import FOLDER, MACHINES, MODELS, X, attributes, outputs, y


def pickles(names):
    files = [file for file in sorted(FOLDER.glob("*/*.joblib")) if file.stem in names]
    return pytest.mark.parametrize("file", files, ids=lambda f: f"{f.parent.name}/{f.stem}")


def assert_same_outputs(model, rows, file, error):
    found, expected = outputs(model, rows), json.loads(file.with_suffix(".outputs").read_text())
    assert found.keys() == expected.keys()
    if "margin" in expected:
        # Where w is 0 but for rounding, 2 / ‖w‖ is only noise, so this compares ‖w‖².
        found["margin"], expected["margin"] = (
            4 / np.square(d["margin"]) for d in (found, expected)
        )
    for name, value in expected.items():
        if np.asarray(value).dtype.kind == "f":
            assert_allclose(found[name], value, rtol=error, atol=error, err_msg=name, strict=True)
        else:
            assert_array_equal(found[name], value, err_msg=name, strict=True)


@pickles(MODELS)
def test_an_estimator_opens_whole(file, tmp_path):
    model, rows, targets = MODELS[file.stem]
    loaded = joblib.load(file)
    assert repr(loaded) == repr(model)
    assert attributes(loaded) == attributes(clone(model).fit(rows, targets))
    assert_same_outputs(loaded, rows, file, 1e-9)
    save(loaded, tmp_path / "again", keep_rows=True)
    assert_same_outputs(load(tmp_path / "again"), rows, file, 1e-9)


@pytest.mark.slow_after_first
@pickles(MACHINES)
def test_a_machine_opens_whole(file):
    """These compute in float32, where the order of a sum with cancelling terms moves 5 digits."""
    assert_same_outputs(joblib.load(file), MACHINES[file.stem][1], file, 1e-4)


def test_a_compact_model_of_format_7_had_the_rows_of_a_function_kernel_in_the_order_of_x():
    model = SVC(kernel=rbf_kernel).fit(X, y)
    names = "support_", "support_vectors_", "n_support_", "dual_coef_", "intercept_"
    state = {name: value for name, value in vars(model).items() if not name.startswith("_m")}
    state |= {name: getattr(model, name) for name in names}
    state["_training_rows"] = X[np.sort(model.support_)]
    (loaded := SVC()).__setstate__(state | {"_compact": Remainder(model.intercept_[0])})
    assert_allclose(loaded.decision_function(X), model.decision_function(X), atol=1e-12)
