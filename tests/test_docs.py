"""The examples of the README, the manual and the notebooks run as written."""

import json
import re
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parent.parent


def code_of(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    cells = json.loads(text)["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]


@pytest.mark.parametrize("path", list(filter(code_of, PAGES)), ids=lambda path: path.name)
def test_examples_run_and_print_finite_numbers(path, capsys):
    matplotlib.use("agg")
    exec("\n".join(code_of(path)), {"__name__": __name__})
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed) and "nan" not in printed
