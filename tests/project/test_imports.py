"""Imports point down the table in CONTRIBUTING.md."""

import ast
import re

import pytest

from ranks import ROOT

PACKAGE = ROOT / "distclip"
LAYERS = [
    "integrations",
    "_cli",
    "_selftest",
    "top",
    "_diagnose",
    "_history",
    "_loop",
    "_rules",
    "_engine",
    "_reduce",
    "_layout",
    "_kernels",
    "_torch",
    "_util",
]


def layer(module):
    first = [*module.split(".")[1:], "top"][0]
    return first if (PACKAGE / first).is_dir() else "top"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which this test would not see"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_imports_only_from_below(name):
    allowed = set(LAYERS[LAYERS.index(name) :])
    top = set(PACKAGE.glob("*.py")) - {PACKAGE / "__main__.py"}
    paths = list(top if name == "top" else (PACKAGE / name).rglob("*.py"))
    ours = [(path.name, module) for path in paths for module in imports(path) if re.match(r"distclip\b", module)]
    assert paths and [pair for pair in ours if layer(pair[1]) not in allowed] == []


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS) - {"top"}


def test_only_one_folder_communicates():
    collective = re.compile(
        r"(dist(ributed)?|accelerator)\.(all_|gather|broadcast|barrier|reduce|scatter|send|recv)\w*\("
        r"|\.redistribute\(|\.full_tensor\(|_c10d_functional"
    )
    assert {path.parent.name for path in PACKAGE.rglob("*.py") if collective.search(path.read_text("utf-8"))} == {
        "_reduce"
    }
