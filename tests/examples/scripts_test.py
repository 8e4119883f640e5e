"""The scripts in examples/, each in a process of its own."""

import ast
import os
import subprocess
import sys

import pandas as pd
import pytest

from tests.tiny_study import ROOT

SCRIPTS = sorted((ROOT / "examples").glob("*.py"))


def run(name, *flags):
    done = subprocess.run(
        [sys.executable, ROOT / f"examples/{name}.py", *flags],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "orbax" not in done.stderr.lower()


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_each_is_short_and_imports_only_public_names(script):
    assert len(script.read_text().splitlines()) < 80
    imports = [node for node in ast.walk(ast.parse(script.read_text())) if isinstance(node, ast.ImportFrom)]
    assert {node.module for node in imports if node.module.startswith("geomjax.")} <= {"geomjax.models"}


def test_modular_addition_is_learnt(tmp_path):
    run("modular_addition", f"--out={tmp_path}", "--seeds=2", "--steps=500")
    assert pd.read_csv(tmp_path / "accuracy/variance.csv").estimate.iloc[-1] > 0.5


def test_seeds_learn_induction_and_are_compared(tmp_path):
    run("induction", f"--out={tmp_path}", "--seeds=4", "--steps=240")
    agreement = pd.read_csv(tmp_path / "similarity/similarity.csv").query("measure == 'agreement'")
    assert agreement.low.item() > agreement.floor_high.item()


def test_conditions_are_compared(tmp_path):
    run("conditions", f"--out={tmp_path}", "--seeds=3", "--steps=50")
    paired = pd.read_csv(tmp_path / "loss/paired.csv").set_index("condition")
    assert paired.estimate["learning_rate=0.01+dropout=0"] < 0


def test_a_penalty_shrinks_its_term(tmp_path):
    run("penalised_term", f"--out={tmp_path}", "--seeds=4", "--steps=60")
    assert pd.read_csv(tmp_path / "share/paired.csv").high.item() < 0


def test_others_checkpoints_get_a_report(files, tmp_path):
    (tmp_path / "text.txt").write_text("The cat saw a dog .\nA fox .\n")
    models = [f"--model={files / name}" for name in ("gpt2", "pruned-gpt2")]
    run("published_seeds", f"--out={tmp_path / 'out'}", f"--input={tmp_path / 'text.txt'}", *models)
    shares = pd.read_csv(tmp_path / "out/variance.csv")
    assert shares.estimate.sum() == pytest.approx(1, abs=1e-4)
    assert set(shares.n_runs) == {2}
