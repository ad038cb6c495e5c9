"""The entries that docstrings share reach every public object."""

import inspect
import re

import pytest

import jaxsvm


@pytest.mark.parametrize("name", jaxsvm.__all__)
def test_no_name_of_an_entry_is_left_and_each_parameter_is_described(name):
    value = getattr(jaxsvm, name)
    members = [part for key, part in inspect.getmembers(value) if not key.startswith("_")]
    for part in value, *members:
        assert not re.search(r"(?m)^ *\$\w+", inspect.getdoc(part) or "")
    if hasattr(value, "get_params"):
        described = " ".join(re.findall(r"(?m)^(\w.*) : ", inspect.getdoc(value)))
        assert inspect.signature(value).parameters.keys() <= set(re.findall(r"\w+", described))
