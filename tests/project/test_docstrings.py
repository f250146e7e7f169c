"""Each public name has an example in its docstring, and the example prints what it shows."""

import doctest

import pytest
import torch

import distclip

SHOWN_BY_ITS_FUNCTION = {"Audit"}


def examples_of(name):
    """The docstrings of a function, or of a class and its methods. They may use `torch` and `distclip`."""
    return doctest.DocTestFinder().find(getattr(distclip, name), name, globs={"torch": torch, "distclip": distclip})


@pytest.mark.parametrize("name", [name for name in distclip.__all__ if name not in SHOWN_BY_ITS_FUNCTION])
def test_a_public_name_has_an_example(name):
    assert any(docstring.examples for docstring in examples_of(name))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", distclip.__all__)
def test_an_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    differences = []
    for docstring in examples_of(name):
        doctest.DocTestRunner(verbose=False).run(docstring, out=differences.append)
    assert not differences, "".join(differences)
