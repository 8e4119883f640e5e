"""Through the real `unbabel-comet`, with a small random checkpoint. `make comet` sets up its environment."""

import json
import pathlib
import subprocess

import numpy as np
import pandas as pd

from geomjax.experiments import cli
from tests.tiny_study import ROOT, table

PYTHON = ROOT / ".venv-comet/bin/python"


def test_every_translation_gets_the_score_that_comet_gives_it_alone(stored_study, tmp_path):
    def translations():
        rows = pd.read_parquet(stored_study / "sentences").drop_duplicates(["run", "step", "sentence"])
        return rows.merge(pd.read_parquet(stored_study / "test.parquet"))

    triples = translations().rename(columns={"source": "src", "hypothesis": "mt", "reference": "ref"})
    (tmp_path / "triples.json").write_text(triples[["src", "mt", "ref"]].to_json(orient="records"))
    subprocess.run([PYTHON, pathlib.Path(__file__).with_name("small_comet.py"), tmp_path], check=True)
    expected = np.array(json.loads((tmp_path / "scores.json").read_text()))
    assert expected.std() > 0.01

    model = tmp_path / "checkpoints/model.ckpt"
    assert cli.run(["score", f"--study={stored_study}", f"--comet={model}", f"--comet_python={PYTHON}"]) == 0
    np.testing.assert_allclose(translations().comet, expected, atol=1e-5)
    np.testing.assert_allclose(table(stored_study, "quality").comet, expected.reshape(6, 12).mean(1), atol=1e-5)
    assert cli.run(["report", f"--study={stored_study}", "--quality=comet"]) == 0
    assert set(table(stored_study, "correlations").quality) == {"comet"}
