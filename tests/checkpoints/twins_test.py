"""Equal weights under two steps or seeds, as when a branch on the Hub serves the final weights."""

import pathlib
import shutil

import numpy as np
import pandas as pd
import pytest

import geomjax
from geomjax import stats
from geomjax.checkpoints.references import find_models
from geomjax.checkpoints.twins import refuse_twins
from geomjax.errors import InputError
from geomjax.experiments import cli
from tests.checkpoints.tiny_gpt2 import random_tensors, write_model


@pytest.fixture
def table(tmp_path, monkeypatch):
    """`copy` holds the weights of `final` under other names. `near` differs from it in one number."""
    monkeypatch.chdir(tmp_path)
    final = random_tensors(1)
    write_model(tmp_path / "early", random_tensors(0))
    write_model(tmp_path / "final", final)
    write_model(tmp_path / "copy", {name.removeprefix("transformer."): x for name, x in final.items()})
    write_model(tmp_path / "near", final | {"transformer.ln_f.bias": final["transformer.ln_f.bias"] + np.eye(4)[0]})
    (tmp_path / "text.txt").write_text("a b\n")

    def write(*rows):
        (tmp_path / "models.csv").write_text("\n".join(["task,run,step,model,shared_weights", *rows]))
        return "models.csv"

    return write


@pytest.mark.parametrize("twin", ["t,a,2,copy,", "t,b,3,copy,", "t,b,1,final,"])
@pytest.mark.parametrize(
    "command",
    [
        ["measure", "--study=out", "--models=models.csv", "--test=text.txt"],
        ["decompose", "--out=out", "--model=models.csv", "--input=text.txt", "--run=all", "--step=all"],
    ],
    ids=lambda command: command[0],
)
def test_a_command_refuses_twins_before_it_measures_any(table, command, twin, capsys):
    table("t,a,1,early,", twin, "t,a,3,final,")
    assert cli.run(command) == 2
    assert "has the same weights as" in capsys.readouterr().err
    assert not list(pathlib.Path().glob("out/*/*"))


def test_python_refuses_twins_in_a_table_or_a_list(table):
    for source in (table("t,a,1,copy,", "t,a,2,final,"), ["copy", "final"]):
        with pytest.raises(InputError, match=r"\(copy\) has the same weights as .*\(final\).*shared_weights"):
            geomjax.load_runs(source).measure(lambda model: 0.0)


def test_near_copies_other_tasks_and_a_declared_start_are_no_twins(table):
    rows = ["t,a,0,early,", "t,b,0,early,yes", "t,a,1,final,", "t,b,1,near,", "u,c,1,final,"]
    assert len(geomjax.load_runs(table(*rows)).measure(lambda model: 0.0)) == 5


def test_marians_files_are_compared_too(tmp_path):
    run = shutil.copytree(pathlib.Path(__file__).parent / "marian_scored/post-norm", tmp_path / "run")
    for step in (1, 2):
        shutil.copy(run / "model.npz", run / f"model.iter{step}.npz")
    with pytest.raises(InputError, match=r"step 1 .* same weights .* step 2"):
        refuse_twins(find_models(run, steps="all").models)


def test_heads_of_unrelated_models_are_not_pooled_by_number(table):
    runs = geomjax.load_runs(table("t,a,1,early,", "t,b,1,final,"))
    scores = runs.measure(lambda model: pd.DataFrame({"head": [0, 1], "score": [0.1, 0.9]}))
    with pytest.raises(stats.TableError, match="different weights"):
        stats.mean_interval(scores, value="score", run="run", by="head")
    assert len(stats.mean_interval(scores.rename(columns={"head": "rank"}), value="score", run="run", by="rank")) == 2
