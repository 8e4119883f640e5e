"""The examples in the docstrings of every module."""

import doctest
import importlib

import pytest

from tests.layout_test import FOLDERS, package_of
from tests.tiny_study import ROOT

WITH_EXAMPLES = [
    f"{package_of(path)}.{path.stem}".removesuffix(".__init__")
    for folder in FOLDERS.values()
    for path in sorted((ROOT / folder).rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testmod(importlib.import_module(module))
    assert result.attempted > 0
    assert result.failed == 0
