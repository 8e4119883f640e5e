"""The programs of every analysis, as a GPU or a TPU would be given them."""

import shutil

import pytest

from geomjax import mapping
from geomjax.experiments import cli
from tests.experiments import every_analysis


@pytest.mark.parametrize("command", ["measure", "decompose", "dissect", "heads", "edit", "compress"])
def test_programs_lower_for_cuda_and_tpu_with_products_at_full_precision(command, stored_study, tmp_path, monkeypatch):
    every_analysis.set_up(tmp_path, monkeypatch)
    monkeypatch.setenv("GEOMJAX_CACHE", str(tmp_path / "cache"))  # A cached measurement would run no program.
    compiled_by_row, texts = mapping._compiled_by_row, {}

    def lowering_too(*key):
        def call(*arguments):
            if key not in texts:
                traced = compiled_by_row(*key).trace(*arguments)
                texts[key] = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
            return compiled_by_row(*key)(*arguments)

        return call

    monkeypatch.setattr(mapping, "_compiled_by_row", lowering_too)
    shutil.rmtree(stored_study / "measurements")
    measure = ["measure", f"--study={stored_study}"]
    assert cli.run(measure if command == "measure" else every_analysis.arguments(command)) == 0
    lines = [line for text in texts.values() for line in text.splitlines()]
    products = [line for line in lines if "dot_general" in line]
    assert len(products) > 10
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []
    assert not any("callback" in line for line in lines)
