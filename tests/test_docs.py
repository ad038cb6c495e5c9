"""The examples of the README and the manual run as written."""

import re
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("path", list(filter(code_of, PAGES)), ids=lambda path: path.name)
def test_examples_run_and_print_finite_numbers(path, capsys, monkeypatch, tmp_path):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(code_of(path)), {"__name__": __name__})
    pyplot.close("all")
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed) and "nan" not in printed
