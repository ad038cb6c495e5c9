"""The layers, and the names that programs rely on."""

import ast
from pathlib import Path

import pytest

import public_api

ROOT = Path(__file__).parent.parent
LAYERS = [
    ["runtime"],
    ["kernels"],
    ["gram"],
    ["dual", "mesh"],
    ["machines"],
    ["linear"],
    ["sgd", "features"],
    ["unsupervised"],
    ["tuning"],
    ["estimators"],
    ["io"],
    ["plot", "datasets"],
    ["__init__"],
]
RANKS = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}
# The lowest layer that may import each.
OUTSIDE = {"sklearn": "estimators", "tqdm": "estimators", "matplotlib": "plot"}
SVMS = "sklearn.svm", "sklearnex", "libsvm"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", RANKS)
def test_imports_point_up_the_layers(part):
    paths = [*ROOT.glob(f"jaxsvm/{part}/**/*.py"), *ROOT.glob(f"jaxsvm/{part}.py")]
    assert paths
    for path in paths:
        for name in imports(path):
            package, *inner = name.split(".")
            needed = inner[0] if package == "jaxsvm" else OUTSIDE.get(package, part)
            # A class that is pickled needs the migrations, which import only when they run.
            assert name == "jaxsvm.io.legacy" or RANKS[needed] <= RANKS[part], (
                f"{path} imports {name}"
            )
            assert not name.startswith(SVMS), f"{path} imports another SVM"
            private = any(module.startswith("_") for module in inner[:-1])
            assert not private, f"{path} imports from a private module: {name}"


NUMPY_OR_JAX = (
    "algorithm",
    "optimality",
    "feasible",
    "newton",
    "certificate",
    "unfinished",
)


@pytest.mark.parametrize("name", NUMPY_OR_JAX)
def test_the_algorithm_never_calls_jax_itself(name):
    """On the host, one such call would compile anew for every length."""
    found = imports(ROOT / f"jaxsvm/dual/{name}.py")
    assert not [name for name in found if name.partition(".")[0] == "jax"]


def test_every_module_has_a_layer():
    package = ROOT / "jaxsvm"
    parts = {Path(path.relative_to(package).parts[0]).stem for path in package.rglob("*.py")}
    assert parts == RANKS.keys()


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned = (ROOT / "tests/public_api.txt").read_text(encoding="utf-8").splitlines()
    assert list(public_api.lines()) == pinned


def test_the_reference_lists_every_public_name():
    listed = (ROOT / "docs/reference.md").read_text(encoding="utf-8").split()
    listed = {name for name in listed if name.startswith("jaxsvm.")}
    for line in public_api.lines():
        path = line.partition("(")[0].partition(" ")[0]
        owner = path.rpartition(".")[0]
        assert path in listed or (owner in listed and owner.rpartition(".")[2][0].isupper()), path
