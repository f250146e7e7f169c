"""Imports point down the table in CONTRIBUTING.md."""

import ast
import inspect
import re
import sys
import typing

import pytest

import distclip
from ranks import ROOT, command

PACKAGE = ROOT / "distclip"
LAYERS = [
    "integrations",
    "_cli",
    "_selftest",
    "_diagnose",
    "top",
    "_in_backward",
    "_history",
    "_microbatches",
    "_step",
    "_rules",
    "functions",
    "_engine",
    "_reduce",
    "_layout",
    "_kernels",
    "_torch",
    "_util",
    "pickles",
]
# The files at the top that stand in another row than `Clipper`.
FILES = {"__init__": "integrations", "__main__": "_cli", "_audit": "_diagnose", "_pickles": "pickles"}
FILES |= {"_functions": "functions", "_gradient_clipper": "functions", "_report": "_history"}


def layer(module):
    first = [*module.split(".")[1:], "top"][0]
    return first if (PACKAGE / first).is_dir() else FILES.get(first, "top")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which this test would not see"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("name", LAYERS[:-1])  # An old pickle asks for classes of any row, as it is read.
def test_a_layer_imports_only_from_below(name):
    allowed = set(LAYERS[LAYERS.index(name) :])
    paths = [path for path in PACKAGE.glob("*.py") if layer(f"distclip.{path.stem}") == name]
    paths += (PACKAGE / name).rglob("*.py")
    ours = [(path.name, module) for path in paths for module in imports(path) if re.match(r"distclip\b", module)]
    assert paths and [pair for pair in ours if layer(pair[1]) not in allowed] == []


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS) - {"top", "functions", "pickles"}


def test_only_one_folder_communicates():
    collective = re.compile(
        r"(dist(ributed)?|accelerator)\.(all_|gather|broadcast|barrier|reduce|scatter|send|recv)\w*\("
        r"|\.redistribute\(|\.full_tensor\(|_c10d_functional"
    )
    assert {path.parent.name for path in PACKAGE.rglob("*.py") if collective.search(path.read_text("utf-8"))} == {
        "_reduce"
    }


def test_a_row_loads_nothing_from_the_rows_above_it():
    program = """
import sys, torch, distclip
def show():
    print(*{name for name, module in sys.modules.items() if name.startswith("distclip.") and module.__spec__})
layer = torch.nn.Linear(1, 1)
layer(torch.ones(1)).backward()
distclip.clip_grad_norm_(layer, 1), distclip.clip_grad_agc_(layer, 1), show()
distclip.Clipper(layer, 1).step(torch.optim.SGD(layer.parameters())), show()
"""
    for line, row in zip(command(sys.executable, "-c", program).splitlines()[-2:], ["functions", "top"], strict=True):
        assert min(LAYERS.index(layer(module)) for module in line.split()) == LAYERS.index(row)


@pytest.mark.parametrize("name", distclip.__all__)
def test_an_editor_can_read_each_public_name(name):
    definition = getattr(distclip, name)
    assert re.search(rf"(class|def) {name}\b", inspect.getsource(definition)) and name in dir(distclip)
    hints = typing.get_type_hints(definition)
    assert hints.keys() >= getattr(definition, "__annotations__", {}).keys()
    for member in vars(definition).values() if inspect.isclass(definition) else ():
        # The figure of `plot` is matplotlib's, which is optional.
        if inspect.isfunction(member) and not re.fullmatch(r"plot|_[a-z]\w*", member.__name__):
            typing.get_type_hints(member)


def test_each_folder_of_tests_is_named_for_a_part_of_the_package():
    parts = {path.stem.lstrip("_") for path in PACKAGE.iterdir()}
    folders = {path.parent.name for path in PACKAGE.parent.glob("tests/*/test_*.py")}
    assert folders - parts == {"project"}


def test_no_two_files_or_public_classes_share_a_name():
    paths = [path for path in PACKAGE.rglob("*.py") if path.name != "__init__.py"]
    classes = [name for path in paths for name in re.findall(r"^class ([A-Z]\w*)", path.read_text("utf-8"), re.M)]
    names = [path.name for path in paths] + classes
    assert {name for name in names if names.count(name) > 1} == set()
