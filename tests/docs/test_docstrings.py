"""The examples in the docstrings of both packages, each run in an empty namespace."""

import doctest
import importlib
import pkgutil

import pytest

import curvature
import optimizers


def docstrings_with_examples():
    for package in curvature, optimizers:
        inner = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for module in package, *(importlib.import_module(found.name) for found in inner):
            docstrings = doctest.DocTestFinder().find(module, globs={})
            yield from (docstring for docstring in docstrings if docstring.examples)


DOCSTRINGS = list(docstrings_with_examples())


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda docstring: docstring.name)
@pytest.mark.rotating
def test_the_examples_of_a_docstring_print_what_it_says(docstring):
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    messages = []
    assert not runner.run(docstring, out=messages.append).failed, "".join(messages)


def test_the_main_entry_points_have_examples():
    names = {docstring.name.rpartition(".")[2] for docstring in DOCSTRINGS}
    assert {"hvp", "gvp", "fvp", "conjugate_gradient", "eigenpairs", "trace", "check"} <= names
